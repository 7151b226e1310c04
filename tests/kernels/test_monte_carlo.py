from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgp
from jaxgp.layers import Flatten

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(7, 3))
MODEL = jaxgp.MLP((16,), 2, "erf", weight_variance=(1.7, 0.8), bias_variance=0.3)
LIMITS = {"nngp": jaxgp.nngp_kernel, "ntk": jaxgp.ntk_kernel}


def assert_within_error(kernel, x, expected):
    estimate, error = kernel(x), kernel.standard_error(x)
    assert error.max() < 0.03 * np.abs(expected).max()
    np.testing.assert_array_less(np.abs(estimate - expected), 4.5 * error)


@pytest.mark.parametrize("kind", LIMITS)
def test_one_hidden_layer_has_no_bias_at_any_width(kind):
    kernel = jaxgp.monte_carlo_kernel(MODEL, KEY, kind=kind, draws=2000)
    assert_within_error(kernel, X, LIMITS[kind](MODEL)(X))
    np.testing.assert_allclose(kernel.diag(X), np.diag(kernel(X)), rtol=1e-12)


def test_standard_errors_are_the_scatter_between_keys():
    def estimate(key):
        kernel = jaxgp.monte_carlo_kernel(MODEL, key, draws=5)
        return kernel(X), kernel.standard_error(X)

    estimates, errors = jax.jit(jax.vmap(estimate))(jax.random.split(KEY, 2000))
    scatter, stated = np.var(estimates, axis=0), np.mean(np.square(errors), axis=0)
    np.testing.assert_allclose(stated.sum(), scatter.sum(), rtol=0.1)  # n for n − 1 is 20% off


def test_max_pooling_has_only_a_monte_carlo_kernel():
    def pool(x):
        return nn.max_pool(x, (2,), (2,))

    model = nn.Sequential([nn.Conv(32, (1,)), pool, Flatten(), nn.Dense(1)])
    variances = {"weight_variance": 2.0, "bias_variance": 0.0}  # not what Flax initialises with
    x = np.array([[[1.0], [0.0]], [[-1.0], [0.0]], [[2.0], [-2.0]]])
    with pytest.raises(jaxgp.InputError, match="monte_carlo_kernel"):
        jaxgp.nngp_kernel(model, **variances)(x)
    # A channel gives max(w, 0), max(−w, 0) and 2|w|, with w ~ N(0, 2).
    expected = np.array([[2.0, 0, 4], [0, 2, 4], [4, 4, 16]])
    kernel = jaxgp.monte_carlo_kernel(model, KEY, draws=500, **variances)
    np.testing.assert_allclose(kernel(x), expected, atol=4.5 * kernel.standard_error(x).max())
    assert kernel.standard_error(x).max() < 0.25


@pytest.mark.slow
def test_a_dense_layer_is_integrated_out_only_where_it_alone_gives_the_outputs():
    def kernel(*layers):
        return jaxgp.monte_carlo_kernel(
            nn.Sequential(layers), KEY, draws=20000, weight_variance=1.5, bias_variance=0.0
        )

    linear, dense = X @ X.T / 3, nn.Dense(3)
    np.testing.assert_allclose(kernel(dense)(X), 1.5 * linear, rtol=1e-12)
    assert_within_error(kernel(dense, lambda f: 2 * f), X, 6 * linear)
    # For a Gaussian d × d matrix of variance s, E[W² (W²)ᵀ] = s² (d² + 2) I.
    assert_within_error(kernel(dense, dense), X, 0.25 * 11 * linear)


def test_normalisation_keeps_its_initial_scale():
    model = nn.Sequential([nn.Dense(8), nn.LayerNorm(epsilon=0.0), nn.Dense(1)])
    kernel = jaxgp.monte_carlo_kernel(model, KEY, draws=3, weight_variance=1.5, bias_variance=0.2)
    np.testing.assert_allclose(kernel.diag(X), 1.7, rtol=1e-6)


def test_any_weights_can_be_drawn_from_a_prior_precision():
    model = SimpleNamespace(
        init=lambda key, x: {"table": jnp.zeros((3, 20)), "gain": jnp.array(3.0)},
        apply=lambda params, x: params["gain"] * params["table"][x],
    )
    precision = {"table": 4.0, "gain": np.inf}
    kernel = jaxgp.monte_carlo_kernel(model, KEY, draws=500, prior_precision=precision)
    tokens = np.array([0, 1, 0])
    assert_within_error(kernel, tokens, 2.25 * (tokens[:, None] == tokens[None, :]))


@pytest.mark.slow
def test_conditioning_and_tiles_see_the_same_networks():
    kernel, y = jaxgp.monte_carlo_kernel(MODEL, KEY, draws=5), np.sin(X[:4, 0])
    gram = np.asarray(kernel(X))
    np.testing.assert_allclose(kernel(X, memory_budget=20_000), gram, rtol=1e-12)
    mean = jaxgp.condition(kernel, X[:4], y, jaxgp.Gaussian(0.1)).predict(X[4:]).mean
    expected = gram[4:, :4] @ np.linalg.solve(gram[:4, :4] + 0.1 * np.eye(4), y)
    np.testing.assert_allclose(mean, expected, rtol=1e-9)


def test_gradient_in_the_variances_with_no_bias():
    def total(weight_variance):
        model = jaxgp.MLP((8, 8), bias_variance=0.0)
        return jaxgp.monte_carlo_kernel(model, KEY, draws=3, weight_variance=weight_variance)(
            X
        ).sum()

    value, slope = jax.jit(jax.value_and_grad(total))(1.5)
    assert slope == pytest.approx(3 * value / 1.5)  # three ReLU layers are homogeneous


@pytest.mark.parametrize("kind", LIMITS)
def test_float32_stays_float32(kind):
    kernel = jaxgp.monte_carlo_kernel(MODEL, KEY, kind=kind)
    assert jax.eval_shape(kernel.__call__, X.astype("float32")).dtype == "float32"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"kind": "gp"}, "kind must be"),
        (MODEL, {"draws": 1}, "draws, for a standard error"),
        (MODEL, {"weight_variance": -1.0}, "weight_variance must be"),
        (MODEL, {"weight_variance": (1.0, 1.0, 1.0)}, "each of the 2 dense"),
        (MODEL, {"weight_variance": 1.0, "prior_precision": 1.0}, "not both"),
        (MODEL, {"prior_precision": {"other": 1.0}}, "prefix"),
        (nn.Dense(2), {}, "weight_variance must be given"),
        (jnp.sin, {}, "init and apply"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(jaxgp.InputError, match=message):
        jaxgp.monte_carlo_kernel(model, KEY, **options).standard_error(X)
