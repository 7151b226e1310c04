import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgp
from jaxgp.analysis import critical_weight_variance, signal_propagation

Z = np.linspace(-9, 9, 361)
WEIGHTS = np.exp(-(Z**2) / 2) / np.exp(-(Z**2) / 2).sum()


def tanh_layers(weight, bias, depth):
    """The variance and the covariance of two inputs at each layer, by the trapezoid rule."""
    history = [(1.0, 0.5)]
    for _ in range(depth):
        q, k = history[-1]
        u = np.sqrt(q) * Z[:, None]
        v = k / q * u + np.sqrt(max(q - k * k / q, 0)) * Z[None, :]
        moments = WEIGHTS @ np.tanh(u[:, 0]) ** 2, WEIGHTS @ (np.tanh(u) * np.tanh(v)) @ WEIGHTS
        history.append(tuple(bias + weight * moment for moment in moments))
    return np.transpose(history)


@pytest.mark.slow
@pytest.mark.parametrize(("weight", "ordered"), [(1.0, True), (4.5, False)])
def test_tanh_fixed_points_and_depths_match_a_deep_recursion(weight, ordered):
    result = signal_propagation("tanh", weight, 0.1)
    q, k = tanh_layers(weight, 0.1, 200)
    assert (result.slope < 1) == ordered
    assert result.variance == pytest.approx(q[-1], rel=1e-10)
    assert result.correlation == pytest.approx(k[-1] / q[-1], rel=1e-8)
    for values, depth, layer in [(q, result.variance_depth, 15), (k, result.correlation_depth, 70)]:
        steps = np.diff(values)
        assert depth == pytest.approx(1 / np.log(steps[layer] / steps[layer + 1]), rel=2e-3)


def test_the_critical_line_of_tanh():
    line = critical_weight_variance("tanh", [0, 0.05, 0.5, 2])
    np.testing.assert_allclose(line, [1, 1.761, 2.843, 4.266], atol=5e-4)


@given(st.floats(0.001, 5))
def test_the_slope_is_one_on_the_critical_line(bias):
    result = signal_propagation("erf", critical_weight_variance("erf", bias), bias)
    assert result.slope == pytest.approx(1, abs=1e-10)
    assert result.correlation_depth > 1e6


def test_relu_in_each_regime():
    np.testing.assert_allclose(critical_weight_variance("relu", [0, 0.05, 0.5, 2]), 2)
    weights, biases = np.array([1.0, 2.0, 3.0]), np.array([[0.0], [0.3]])
    result = signal_propagation("relu", weights, biases, initial_variance=1.7)
    np.testing.assert_allclose(result.variance, [[0, 1.7, np.inf], [0.6, np.inf, np.inf]])
    np.testing.assert_allclose(result.slope, [weights / 2] * 2)
    np.testing.assert_allclose(result.correlation, 1)
    np.testing.assert_allclose(result.variance_depth[1], [1 / np.log(2), np.inf, 1 / np.log(1.5)])


def test_any_function_has_a_critical_line():
    leaky = critical_weight_variance(lambda x: jnp.maximum(x, 0.5 * x), 0.0)
    assert leaky == pytest.approx(2 / 1.25)
    # Halving tanh's argument is quartering both variances.
    slow = critical_weight_variance(lambda x: jnp.tanh(x / 2), 4 * 0.5)
    assert slow == pytest.approx(4 * 2.843, abs=2e-3)


def test_the_initial_variance_picks_between_fixed_points():
    result = signal_propagation("gelu", 3.0, 0.0, initial_variance=[0.01, 10.0])
    np.testing.assert_array_equal(result.variance, [0, np.inf])


def test_gradients_are_those_of_the_fixed_points():
    def fixed(weight):
        result = signal_propagation("erf", weight, 0.1)
        return jnp.stack([result.variance, result.correlation, result.correlation_depth])

    differences = (fixed(4.0 + 1e-5) - fixed(4.0 - 1e-5)) / 2e-5
    np.testing.assert_allclose(jax.jit(jax.jacrev(fixed))(4.0), differences, rtol=1e-6)


def test_float32_stays_float32():
    line = critical_weight_variance("erf", np.float32([0, 0.5]))
    assert line.dtype == "float32"
    np.testing.assert_allclose(line, [np.pi / 4, critical_weight_variance("erf", 0.5)], rtol=1e-4)


def test_inaccurate_integrals_draw_a_warning():
    with pytest.warns(jaxgp.PrecisionWarning, match="numerical integrals"):
        signal_propagation("tanh", 1e4, 0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("tanh", -1.0, 0.1), "weight_variance must be"),
        (("tanh", 1.0, np.nan), "bias_variance must be"),
        (("tanh", [1.0, 2.0], [1.0, 2.0, 3.0]), "must broadcast"),
        (("tanh", [], 1.0), "no values"),
        (("tan", 1.0, 1.0), "activation must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(jaxgp.InputError, match=message):
        signal_propagation(*arguments)
