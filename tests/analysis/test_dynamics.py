import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm

import jaxgp
from jaxgp.analysis import infinite_ensemble, linearised_network

RNG = np.random.default_rng(0)
X, X_TEST, Y = RNG.normal(size=(6, 3)), RNG.normal(size=(4, 3)), RNG.normal(size=(6, 2))
NNGP, NTK = jaxgp.RBF(1.5, 0.7), jaxgp.RBF(1.1, 2.0)


@pytest.fixture(scope="module")
def ensemble():
    return infinite_ensemble(NNGP, NTK, X, Y)


def linear(w, x):
    return x @ w


def joint_system():
    """df/dt = −M (f − y) on the training and test rows together, and the prior covariance."""
    both = np.concatenate([X, X_TEST])
    drift = np.zeros((10, 10))
    drift[:, :6] = NTK(both, X)
    return drift, np.asarray(NNGP(both)), np.concatenate([Y, np.zeros((4, 2))])


def assert_moves_like(ensemble, propagator, **schedule):
    _, prior, y = joint_system()
    covariance = (propagator @ prior @ propagator.T)[6:, 6:]
    mean = (y - propagator @ y)[6:]
    np.testing.assert_allclose(ensemble.mean(X_TEST, **schedule), mean, atol=1e-10)
    np.testing.assert_allclose(ensemble.covariance(X_TEST, **schedule), covariance, atol=1e-10)
    np.testing.assert_allclose(
        ensemble.variance(X_TEST, **schedule), np.diag(covariance), atol=1e-10
    )


@given(st.floats(0, 50))
def test_flow_solves_the_differential_equation(ensemble, time):
    assert_moves_like(ensemble, expm(-time * joint_system()[0]), time=time)


@given(st.integers(0, 200), st.floats(1e-6, 0.99))
def test_steps_equal_the_iteration_up_to_the_largest_rate(ensemble, steps, share):
    rate = share * float(ensemble.max_learning_rate)
    propagator = np.linalg.matrix_power(np.eye(10) - rate * joint_system()[0], steps)
    assert_moves_like(ensemble, propagator, steps=steps, learning_rate=rate)


def test_training_curve_of_one_point():
    x, y = np.ones((1, 2)), np.ones(1)  # Θ = x·x = 2
    ensemble = infinite_ensemble(jaxgp.Linear(), jaxgp.Linear(), x, y)
    network = linearised_network(linear, np.zeros(2), x, y)
    for outputs_fn in (ensemble.mean, network.outputs):
        assert outputs_fn(x, time=1.0) == pytest.approx([0.864665], abs=1e-6)
        assert outputs_fn(x, steps=10, learning_rate=0.1) == pytest.approx([0.892626], abs=1e-6)


def test_endless_training_with_a_ridge_is_kernel_ridge_regression():
    mean = infinite_ensemble(NNGP, NTK, X, Y, ridge=0.3).mean(X_TEST, time=np.inf)
    expected = NTK(X_TEST, X) @ np.linalg.solve(NTK(X) + 0.3 * np.eye(6), Y)
    np.testing.assert_allclose(mean, expected, rtol=1e-10)


def test_duplicate_inputs_end_at_their_average_target_with_a_warning():
    x, y = X[[0, 0, 1, 2, 3, 4]], Y
    ensemble = infinite_ensemble(NNGP, NTK, x, y)
    average = y[:2].mean(0)
    np.testing.assert_allclose(ensemble.mean(x[:4], time=1e4)[0], average, atol=1e-9)
    with pytest.warns(jaxgp.PrecisionWarning, match="singular"):
        np.testing.assert_allclose(ensemble.mean(x[:4], time=np.inf)[0], average, atol=1e-9)


def test_an_array_of_times_adds_its_axes(ensemble):
    times = np.array([[0.0, 0.5, np.inf]])
    means, covariances = ensemble.mean(X_TEST, time=times), ensemble.covariance(X_TEST, time=times)
    assert (means.shape, covariances.shape) == ((1, 3, 4, 2), (1, 3, 4, 4))
    np.testing.assert_allclose(means[0, 1], ensemble.mean(X_TEST, time=0.5), atol=1e-12)
    np.testing.assert_allclose(covariances[0, 0], NNGP(X_TEST), atol=1e-12)


def test_the_derivative_in_time_is_the_flow():
    def mean(time):
        return infinite_ensemble(NNGP, NTK, X, Y).mean(X, time=time)

    value, slope = jax.jit(lambda t: jax.jvp(mean, (t,), (1.0,)))(0.4)
    np.testing.assert_allclose(slope, NTK(X) @ (Y - value), atol=1e-10)


def test_float32_stays_float32():
    x, y = X.astype("float32"), Y.astype("float32")
    mean = infinite_ensemble(NNGP, NTK, x, y).mean(x, time=0.4)
    assert mean.dtype == jnp.float32
    np.testing.assert_allclose(mean, Y - expm(-0.4 * np.asarray(NTK(X))) @ Y, atol=1e-5)


def test_linearised_network_follows_gradient_descent_on_the_tangent_model():
    def apply_fn(params, x):
        return jnp.tanh(x @ params["a"]) @ params["b"]

    params = {"a": RNG.normal(size=(3, 5)), "b": RNG.normal(size=(5, 2))}
    precision, ridge, rate = {"a": 3.0, "b": 0.5}, 0.2, 0.02

    def tangent_model(change, x):
        return sum(jax.jvp(lambda p: apply_fn(p, x), (params,), (change,)))

    @jax.jit
    @jax.grad
    def gradient(change):
        penalty = sum(precision[name] * (change[name] ** 2).sum() for name in change)
        return (((tangent_model(change, X) - Y) ** 2).sum() + ridge * penalty) / 2

    change = jax.tree.map(np.zeros_like, params)
    for _ in range(25):
        change = jax.tree.map(lambda w, g, d: w - rate * g / d, change, gradient(change), precision)

    network = linearised_network(apply_fn, params, X, Y, prior_precision=precision, ridge=ridge)
    outputs = network.outputs(X_TEST, steps=[0, 25], learning_rate=rate)
    np.testing.assert_allclose(outputs[0], apply_fn(params, X_TEST), atol=1e-12)
    np.testing.assert_allclose(outputs[1], tangent_model(change, X_TEST), atol=1e-10)


def test_a_diverging_rate_is_an_error_outside_jit_and_nan_inside(ensemble):
    def mean(rate):
        return ensemble.mean(X_TEST, steps=5, learning_rate=rate)

    rate = 1.01 * float(ensemble.max_learning_rate)
    with pytest.raises(jaxgp.NumericalError, match="diverges at learning_rate"):
        mean(rate)
    assert np.isnan(jax.jit(mean)(rate)).all()


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({}, "Give time"),
        ({"steps": 3}, "Give time"),
        ({"time": 1.0, "steps": 3, "learning_rate": 0.1}, "Give time"),
        ({"time": -1.0}, "time must be"),
        ({"time": np.nan}, "time must be"),
        ({"steps": 2.5, "learning_rate": 0.1}, "steps must be whole"),
        ({"steps": 2, "learning_rate": [0.1, 0.2]}, "learning_rate must be one number"),
    ],
)
def test_bad_schedules_are_named(ensemble, schedule, message):
    with pytest.raises(jaxgp.InputError, match=message):
        ensemble.mean(X_TEST, **schedule)


def test_bad_data_is_named(ensemble):
    with pytest.raises(jaxgp.InputError, match=r"^y "):
        infinite_ensemble(NNGP, NTK, X, Y[:5])
    with pytest.raises(jaxgp.InputError, match="ntk must be a kernel"):
        infinite_ensemble(NNGP, np.eye(6), X, Y)
    with pytest.raises(jaxgp.InputError, match="An example in x has shape"):
        ensemble.mean(X_TEST[:, :2], time=1.0)


def test_swapped_limits_are_refused():
    model = jaxgp.MLP((4,))
    for nngp in (jaxgp.nngp_kernel(model), jaxgp.monte_carlo_kernel(model, jax.random.key(0))):
        with pytest.raises(jaxgp.InputError, match="pass the NNGP first"):
            infinite_ensemble(jaxgp.ntk_kernel(model), nngp, X, Y)
