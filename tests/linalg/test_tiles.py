"""Tiles, in memory and on disk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgp.linalg.disk import TileFolder
from jaxgp.linalg.tiling import map_rows, pairwise, sum_rows
from tests.networks import normal

X = normal(0, 7, 2)


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_any_tile_size_gives_one_result(size):
    a, b = jnp.asarray(X), jnp.asarray(normal(1, 5, 2))
    assert_allclose(pairwise(lambda u, v: u @ v.T, a, b, size), X @ np.asarray(b).T, atol=1e-14)
    outer = pairwise(lambda u, v: jnp.tensordot(u, v, 0), a, None, size)
    assert_allclose(outer, np.multiply.outer(X, X))
    assert_allclose(map_rows(jnp.sin, a, size), np.sin(X))
    assert_allclose(sum_rows(lambda rows, fresh: fresh @ rows, a, size), X.sum(0))


@pytest.mark.parametrize("square", [True, False])
def test_derivatives_count_overlapping_tiles_once(square):
    blocks_fn = lambda u, v: jnp.sin(jnp.tensordot(u, v, 0))
    whole_fn = lambda x: blocks_fn(x, x if square else x[:5] ** 2)
    tiled_fn = lambda x: pairwise(blocks_fn, x, None if square else x[:5] ** 2, 3)
    for mode in (jax.jacfwd, jax.jacrev):
        assert_allclose(mode(tiled_fn)(X), mode(whole_fn)(X), atol=1e-14)


def test_tiles_are_shared_across_rounding_but_not_across_other_values(tmp_path):
    folder_fn = lambda sample: TileFolder.create(tmp_path, X, np.float32(sample)).path
    assert folder_fn([1, 2]) == folder_fn([1 + 1e-6, 2]) != folder_fn([1.01, 2])
