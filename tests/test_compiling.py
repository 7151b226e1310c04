"""How hard a call is compiled follows from its work, and changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgp.compiling import compiled, work
from tests.networks import normal


def test_work_counts_each_round_of_a_loop_and_one_branch_of_a_choice():
    def of(fn):
        return work(jax.make_jaxpr(fn)(np.ones(1000)))

    assert of(lambda x: jnp.sin(x) * x) == 2000
    assert of(lambda x: jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=7)[0]) == 7000
    assert of(lambda x: jax.lax.cond(True, jnp.sin, lambda x: jnp.cos(x) * x, x)) == 2000


@pytest.mark.parametrize("rounds", [1, 2000, 300_000])
def test_every_effort_compiles_once_and_gives_numpy_s_result(rounds, compilations):
    x = normal(0, 1000)
    fn = compiled(lambda x: jax.lax.fori_loop(0, rounds, lambda _, y: y / 2 + x, x))
    for scale in (1, 2):
        assert_allclose(fn(scale * x), scale * x * (2 - 0.5**rounds))
    assert len(compilations) == 1
