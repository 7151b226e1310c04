"""Every call keeps its budget, or refuses before it allocates."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgp
from jaxgp.inference.tuning import network as network_tuning
from jaxgp.linalg import backend, memory
from tests.inference.test_dnn2gp import model_l
from tests.networks import normal

NOISE, KEY, MANY = jaxgp.Gaussian(0.1), jax.random.key(0), np.zeros(3_000_000)


def product(w, x):
    return x @ w


def test_a_vocabulary_of_classes_is_refused_at_once_or_taken_in_turns():
    readout, x = normal(0, 4, 50_257), normal(1, 8, 4)

    def fit(x, method):
        problem = lambda w, x: x @ w @ readout, np.eye(4), x, np.arange(8), jaxgp.Categorical()
        return jaxgp.dnn2gp(*problem, prior_precision=1.0, method=method, memory_budget=2e9)

    with pytest.raises(jaxgp.BudgetError, match="50,257 outputs"):
        fit(x, "function")
    with pytest.warns(jaxgp.InputWarning, match="Pass curvature_samples"):
        compiled = jax.jit(lambda x: fit(x, "auto").log_evidence()).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e9


@pytest.mark.slow
def test_many_draws_keep_the_budget():
    x, options = normal(0, 5, 900), {"prior_precision": 1.0, "method": "diagonal"}
    posterior = jaxgp.dnn2gp(
        product, np.zeros(900), x, x[:, 0], NOISE, memory_budget=4e6, **options
    )
    for sample_fn in (type(posterior).sample, type(posterior).sample_network):
        compiled = jax.jit(sample_fn, static_argnums=3).lower(posterior, KEY, x, 10_000).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 4e6
        assert_allclose(compiled(posterior, KEY, x).var(0), posterior.predict(x).variance, 0.06)


def test_an_update_keeps_the_budget_of_the_fit():
    x, budget = normal(0, 6000, 2), {"memory_budget": 1e8}
    options = {"prior_precision": 1.0, "method": "function"} | budget
    for posterior in (
        jaxgp.condition(jaxgp.RBF(), x[:4], x[:4, 0], NOISE, **budget),
        jaxgp.dnn2gp(product, np.zeros(2), x[:4], x[:4, 0], NOISE, **options),
    ):
        with pytest.raises(jaxgp.BudgetError, match=r"6,004 .* memory_budget is 100 MB"):
            posterior.update(x, x[:, 0])


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxgp.RBF()(MANY),
        lambda: jaxgp.RBF().sample(KEY, MANY),
        lambda: model_l().covariance(MANY),
        lambda: model_l().sample(KEY, MANY, len(MANY)),
        lambda: jaxgp.condition(jaxgp.RBF(), [0.0], [0.0], NOISE).sample(KEY, MANY),
        lambda: jaxgp.analysis.infinite_ensemble(jaxgp.RBF(), jaxgp.RBF(), MANY, MANY),
    ],
)
def test_a_result_too_large_for_the_machine_is_refused(call):
    with pytest.raises(jaxgp.BudgetError, match="3,000,000"):
        call()


def test_tuning_takes_another_route_where_no_eigendecomposition_is_possible(monkeypatch):
    monkeypatch.setattr(network_tuning, "LARGEST_EIGENPROBLEM", 0)
    monkeypatch.delattr(network_tuning.spectral, "spectrum_of")
    assert_allclose(jaxgp.tune(model_l(), over="prior_precision").prior_precision, 1.25, rtol=1e-5)


def test_a_container_s_limit_and_a_default_budget_count(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=dict)])
    monkeypatch.setattr(memory, "CONTAINER_LIMITS", [tmp_path / "limit", tmp_path / "absent"])
    (tmp_path / "limit").write_text("max\n")
    assert memory.available(None) > 1e9
    (tmp_path / "limit").write_text("123456789\n")
    assert memory.available(None) == 123456789
    with memory.budgeted(5e6):
        assert (memory.available(None), memory.available(7e6)) == (5e6, 7e6)


def test_an_accelerator_gets_large_tiles_from_what_it_has_free(monkeypatch):
    statistics = {"bytes_limit": 80e9, "bytes_in_use": 60e9}
    monkeypatch.setattr(
        jax, "local_devices", lambda: [SimpleNamespace(memory_stats=statistics.copy)]
    )

    def tiles(budget):
        return memory.Account(budget, np.float32).reserve("A fit", "dense", lambda _: 2.5e8)

    with backend.assuming("gpu"):
        assert (tiles(70e9), tiles(None)) == (2**35, 2**33)
    with backend.assuming("cpu"):
        assert tiles(70e9) == 2**30
