"""Derivatives are right, second ones too, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgp
from jaxgp.linalg.spectral import psd_sqrt
from tests.marks import quick_only
from tests.networks import normal

X, NOISE = normal(0, 6, 2), jaxgp.Gaussian(0.2)
LABELS, Y, WEIGHTS = np.arange(6) % 2, normal(1, 6), normal(2, 2)


def limit(limit_fn, activation, **options):
    return lambda: limit_fn(jaxgp.MLP((4, 4), activation=activation), **options)


@pytest.mark.parametrize("inputs", [1, 20])
@pytest.mark.parametrize(("nu", "expected"), [(1.5, 3), (2.5, 5 / 3), (None, 1)])
def test_the_variance_of_a_stationary_process_s_slope(nu, expected, inputs):
    kernel, x = jaxgp.Matern(nu=nu) if nu else jaxgp.RBF(), normal(0, inputs)
    mixed = jax.jacfwd(jax.grad(lambda a, b: kernel(a[None], b[None])[0, 0]), 1)
    assert_allclose(jax.jit(mixed)(x, x.copy()), expected * np.eye(inputs), atol=1e-12)


LIMITS = {
    "relu nngp": limit(jaxgp.nngp_kernel, "relu"),
    "erf ntk": limit(jaxgp.ntk_kernel, "erf"),
    "tanh nngp": limit(jaxgp.nngp_kernel, "tanh"),
    "equal norms": limit(jaxgp.nngp_kernel, "erf", input_norm=1.0),
}


@pytest.mark.parametrize("name", quick_only(LIMITS, "relu nngp", "erf ntk"))
def test_a_limit_s_mixed_derivative_at_equal_inputs(name):
    kernel, h = LIMITS[name](), 1e-4 if "relu" in name else 1e-3
    radius_fn = lambda t: 1 if "norms" in name else 1 + t / 3
    point_fn = lambda t: radius_fn(t) * jnp.array([[jnp.cos(t), jnp.sin(t)]])
    k = lambda s, t: kernel(point_fn(s), point_fn(t))[0, 0]
    expected = (k(h, h) - 2 * k(h, -h) + k(-h, -h)) / (4 * h * h)
    assert_allclose(jax.jit(jax.jacfwd(jax.grad(k), 1))(0.0, 0.0), expected, rtol=2e-4)


def slope(fn, argument):
    """`jax.jacfwd` for two numbers, without the `vmap` that is slow to trace."""
    return lambda s, t: jax.jvp(fn, (s, t), (1.0 - argument, 1.0 * argument))[1]


@pytest.mark.slow
def test_two_derivatives_in_each_input_give_the_variance_of_the_curvature():
    model = jaxgp.MLP((4,), activation="tanh", weight_variance=1.0, bias_variance=1.0)
    kernel, at = jaxgp.nngp_kernel(model), 0.7
    fn = lambda s, t: kernel(s[None, None], t[None, None])[0, 0]
    for argument in (0, 0, 1, 1):
        fn = slope(fn, argument)
    # The curvature of one unit is w² tanh″(w x + b), for standard normal w and b.
    nodes, weights = np.polynomial.hermite_e.hermegauss(300)
    value = np.tanh(nodes[:, None] * at + nodes[None])
    squares = (nodes[:, None] ** 2 * 2 * value * (1 - value**2)) ** 2
    fn, expected = jax.jit(fn), weights @ squares @ weights / (2 * np.pi)
    assert_allclose(fn(at, at), expected, rtol=1e-8)
    assert_allclose(fn(at - 1e-3, at + 1e-3), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
def test_a_series_has_second_derivatives_in_either_mode(outer):
    kernel, h = jaxgp.nngp_kernel(jaxgp.MLP((4,), activation="tanh")), 1e-3
    fn = lambda t: (kernel(X + t * normal(3, 6, 2)) ** 2).mean()
    expected = (fn(h) - 2 * fn(0.0) + fn(-h)) / h**2
    assert_allclose(jax.jit(outer(jax.grad(fn)))(0.0), expected, rtol=2e-5)


def gp(likelihood, y, **options):
    options["approximation"] = "laplace"
    return lambda t: jaxgp.condition(jaxgp.RBF(t, 3.0), X, y, likelihood, **options).log_evidence()


def network(t, likelihood=NOISE, y=Y, **options):
    apply_fn = lambda w, x: jnp.tanh(x @ w)
    return jaxgp.dnn2gp(apply_fn, WEIGHTS, t * X, y, likelihood, prior_precision=t, **options)


def quantile(t):
    draws = t * normal(3, 20, 1) + t**2
    return jaxgp.SampledPrediction(draws, NOISE).interval(0.8)[1][0]


FUNCTIONS = {
    "bernoulli": gp(jaxgp.Bernoulli(), LABELS),
    "categorical": gp(jaxgp.Categorical(3), np.arange(6) % 3),
    "inducing": gp(NOISE, Y, method="inducing", inducing=X[[0, 1, 2, 2]]),
    "inducing classifier": gp(jaxgp.Bernoulli(), LABELS, method="inducing", inducing=X[:3]),
    "matern": lambda t: jaxgp.condition(jaxgp.Matern(t, nu=0.5), X, Y, NOISE).log_evidence(),
    "refitted classifier": lambda t: network(t, jaxgp.Bernoulli(), LABELS).refit().log_evidence(),
    "kronecker": lambda t: network(t, method="kronecker").log_evidence(refit=True),
    "lowrank": lambda t: network(t, method="lowrank").log_evidence(),
    "iterative mean": lambda t: (
        jaxgp.condition(jaxgp.RBF(t), X, Y, NOISE, method="iterative", tolerance=1e-12)
        .predict(X[:1] + 1, variance=False)
        .mean[0]
    ),
    "quantile": quantile,
    "root at repeated eigenvalues": lambda t: psd_sqrt(
        jnp.eye(2) + (t - 0.8) * jnp.array([[0.0, 1.0], [1.0, 0.0]])
    )[0].sum(),
}


@pytest.mark.parametrize("name", quick_only(FUNCTIONS, "bernoulli", "inducing", "quantile"))
def test_first_and_second_derivatives_equal_finite_differences(name):
    fn, h = FUNCTIONS[name], 1e-3
    below, at, above = (fn(0.8 + step) for step in (-h, 0, h))
    first, second = jax.jit(jax.value_and_grad(jax.grad(fn)))(0.8)
    assert_allclose(first, (above - below) / (2 * h), rtol=1e-4)
    assert_allclose(second, (above - 2 * at + below) / h**2, rtol=1e-4)


@pytest.mark.parametrize(
    "evidence_fn",
    [gp(NOISE, Y, method="iterative"), lambda t: network(t, method="matrix_free").log_evidence()],
    ids=["iterative", "matrix_free"],
)
@pytest.mark.slow
def test_an_evidence_from_random_probes_has_no_second_derivative(evidence_fn):
    with pytest.raises(jaxgp.InputError, match="no second derivative"):
        jax.jit(jax.hessian(evidence_fn))(0.8)


WINDOWS = {
    "pooled": jaxgp.ConvNet((2, 2), pooling="avg", readout="global_avg"),
    "flattened": jaxgp.ConvNet((2, 2), kernel_size=2, padding="VALID", activation="leaky_relu"),
}


@pytest.mark.parametrize("name", quick_only(WINDOWS, "flattened"))
def test_a_convolutional_limit_s_gradient_equals_finite_differences(name):
    kernel, (x, other, step) = jaxgp.ntk_kernel(WINDOWS[name]), normal(3, 3, 2, 4, 4, 2)
    loss_fn = jax.jit(lambda x: (kernel(x, other) * normal(4, 2, 2)).sum())
    expected = (loss_fn(x + 1e-6 * step) - loss_fn(x - 1e-6 * step)) / 2e-6
    assert_allclose(np.vdot(jax.grad(loss_fn)(x), step), expected, rtol=1e-6)
    assert_allclose(jax.jvp(loss_fn, (x,), (step,))[1], expected, rtol=1e-6)


@pytest.mark.slow
def test_kronecker_has_no_derivative_in_inputs_whose_eigenvalues_repeat():
    def variance(x, noise):
        problem = lambda w, x: x @ w, WEIGHTS, x, np.zeros(2), jaxgp.Gaussian(noise)
        return (
            jaxgp.dnn2gp(*problem, prior_precision=1.0, method="kronecker")
            .predict(X[:1])
            .variance[0]
        )

    assert np.isnan(jax.jit(jax.grad(variance))(np.eye(2), 1.0)).all()
    assert_allclose(jax.jit(jax.grad(variance, 1))(np.eye(2), 1.0), (X[0] ** 2).sum() / 4)
