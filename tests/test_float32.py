"""In float32, whatever the units and the origin, a result is near float64's or is refused."""

import os
import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import poisson

import jaxgp
from tests.marks import quick_only
from tests.networks import normal

ROWS, KEY = 200, jax.random.key(0)


def network(p, x):
    return jnp.tanh(x @ p["w"] + p["b"][None]) @ p["v"] + p["c"][None]


@dataclass
class Problem:
    """One regression, and a network that fits it, in the given units and from the given origin."""

    seed: int
    x_scale: np.ndarray | float = 1.0
    x_shift: np.ndarray | float = 0.0  # in units of the scale, as is y's
    y_scale: float = 1.0
    y_shift: float = 0.0
    noise: float = 0.1

    def predictions(self, name, dtype):
        """Both types are given the same numbers: those that float32 holds."""
        rng, given = np.random.default_rng(self.seed), lambda a: np.float32(a).astype(dtype)
        u, (w, b, v) = (
            rng.normal(size=(ROWS + 20, 3)),
            (rng.normal(size=s) / 2 for s in [(3, 8), 8, (8, 1)]),
        )
        y = np.tanh(u[:ROWS] @ w + b) @ v + self.noise**0.5 * rng.normal(size=(ROWS, 1))
        scale, shift = np.broadcast_to(self.x_scale, 3), np.broadcast_to(self.x_shift, 3)
        x, y = given((u + shift) * scale), given((y + self.y_shift) * self.y_scale)
        kind, method = name.split()[:2]
        options = {"method": method} | {
            "inducing": {"inducing": x[:12]},
            "lowrank": {"rank": 36},
        }.get(method, {})
        data, power = (x[:ROWS], y, jaxgp.Gaussian(self.noise * self.y_scale**2)), self.y_scale**2
        if kind == "network":
            params = {"w": w / scale[:, None], "b": b - shift @ w, "v": v * self.y_scale}
            params = jax.tree.map(given, params | {"c": np.array([self.y_shift * self.y_scale])})
            prior = {"w": 1.0, "b": 1.0, "v": 1 / power, "c": 1 / power}
            posterior = jaxgp.dnn2gp(network, params, *data, prior_precision=prior, **options)
            posterior = posterior.refit() if name.endswith("refitted") else posterior
        else:
            kernel = {
                "rbf": lambda: jaxgp.RBF(given(2 * scale), power),
                "linear": lambda: jaxgp.Linear(given(power / scale**2)) + power,
                "nngp": lambda: power * jaxgp.nngp_kernel(jaxgp.MLP((4,), activation="erf")),
                "ntk": lambda: power * jaxgp.ntk_kernel(jaxgp.MLP((4, 4))),
            }[kind]()
            posterior = jaxgp.condition(kernel, *data, **options)
        return posterior.predict(x[ROWS:])

    def assert_matches_float64(self, name, narrow):
        wide = self.predictions(name, np.float64)
        assert narrow.mean.dtype == np.float32
        assert_allclose(narrow.variance, wide.variance, rtol=0.05)
        assert (np.abs(narrow.mean - wide.mean) < 0.25 * np.sqrt(wide.variance)).all()


METHODS = [
    f"network {m}" for m in ("function", "full", "kronecker", "diagonal", "lowrank", "inducing")
]
METHODS += ["network full refitted", "linear dense", "nngp dense", "ntk dense"]
METHODS += [f"rbf {method}" for method in ("dense", "blocked", "iterative", "inducing")]
every_method = pytest.mark.parametrize(
    "name", quick_only(METHODS, "network kronecker", "rbf dense")
)
scales = st.just(1.0) | st.floats(-4, 6).map(lambda power: 10**power)
shifts = st.just(0.0) | st.floats(0, 6).map(lambda power: 10**power)
for_each_input = lambda strategy: st.tuples(strategy, strategy, strategy).map(np.array)
seeds, noises = st.integers(0, 2**16), st.sampled_from([0.1, 0.01])


@every_method
@settings(max_examples=40)
@given(
    st.builds(
        Problem, seeds, for_each_input(scales), for_each_input(shifts), scales, shifts, noises
    )
)
def test_any_units_match_float64_warn_or_are_refused(name, problem):
    try:
        narrow = problem.predictions(name, np.float32)
    except (jaxgp.PrecisionWarning, jaxgp.ConvergenceWarning, jaxgp.NumericalError):
        return
    problem.assert_matches_float64(name, narrow)


@pytest.mark.slow
def test_an_iterative_solve_is_not_stopped_early_by_targets_far_from_zero():
    problem = Problem(0, y_shift=1000.0)
    with warnings.catch_warnings(action="ignore"):  # with a warning or without, the mean is right
        problem.assert_matches_float64(
            "rbf iterative", problem.predictions("rbf iterative", np.float32)
        )


@every_method
@settings(max_examples=6)
@given(seed=seeds, noise=noises)
def test_a_well_scaled_problem_draws_no_warning(name, seed, noise):
    problem = Problem(seed, noise=noise)
    problem.assert_matches_float64(name, problem.predictions(name, np.float32))


@pytest.mark.slow
@settings(max_examples=8)
@given(st.builds(Problem, seeds, scales, shifts, scales, shifts))
def test_matrix_free_is_within_its_sampling_error_or_warns(problem):
    try:
        narrow = problem.predictions("network matrix_free", np.float32)
    except (jaxgp.PrecisionWarning, jaxgp.ConvergenceWarning, jaxgp.NumericalError):
        return
    ratios = narrow.variance / problem.predictions("network full", np.float64).variance
    assert np.abs(np.log(ratios)).max() < 5 * np.sqrt(2 / 32)


@pytest.mark.slow
def test_kronecker_on_raw_protein_rows_is_refused():
    if "JAXGP_DATA" not in os.environ:
        pytest.skip("needs the protein data: set JAXGP_DATA")
    data = jaxgp.data.load_dataset("protein")
    x, y = np.float32(data.x[:500]), np.float32(data.y[:500])
    params = {"w": normal(0, 9, 8) / x.std(0)[:, None] / 3, "b": np.zeros(8), "v": normal(1, 8, 1)}
    params = jax.tree.map(np.float32, params | {"c": np.zeros(1)})
    with pytest.raises(jaxgp.NumericalError, match='"kronecker" is too ill-conditioned'):
        jaxgp.dnn2gp(
            network, params, x, y, jaxgp.Gaussian(), prior_precision=1.0, method="kronecker"
        )


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [1, 20])
@pytest.mark.parametrize("kind", [jaxgp.RBF, jaxgp.Matern])
def test_a_stationary_kernel_far_from_the_origin_is_as_at_the_origin(kind, inputs):
    near = np.float32(3584 * np.arange(30)[:, None] * np.ones(inputs))
    kernel = kind(11_800.0 * inputs**0.5)
    assert_allclose(kernel(near + np.float32(1.7e9)), kernel(np.float64(near)), atol=1e-5)


def test_targets_far_from_zero_warn_when_fitted_and_are_not_predicted():
    x = np.float32(normal(0, 100))
    with pytest.warns(jaxgp.PrecisionWarning, match="Subtract their means"):
        posterior = jaxgp.condition(jaxgp.RBF(), x, np.float32(1e6 + x), jaxgp.Gaussian(0.01))
    draw_fn = lambda: posterior.sample_functions(KEY)
    for call in (lambda: posterior.predict(x), posterior.leave_one_out, draw_fn):
        with pytest.raises(jaxgp.NumericalError, match="Some means"):
            call()
    assert np.isnan(jax.jit(lambda: posterior.predict(x).mean)()).all()


LINE = np.linspace(-3, 3, 400, dtype=np.float32)


def dense_variances(x, noise, new):
    """Of a unit RBF kernel, in NumPy's float64."""
    kernel_fn = lambda a, b: np.exp(-((np.float64(a)[:, None] - np.float64(b)[None]) ** 2) / 2)
    cross = kernel_fn(x, new)
    solved = np.linalg.solve(kernel_fn(x, x) + np.diag(noise * np.ones(len(x))), cross)
    return 1 - (cross * solved).sum(0)


@jax.jit
def traced(noise, new):
    posterior = jaxgp.condition(jaxgp.RBF(), LINE, np.sin(LINE), jaxgp.Gaussian(noise))
    return posterior, posterior.predict(new), posterior.covariance(new)


@given(noise=st.floats(-6, -2).map(lambda power: 10**power))
def test_under_jit_a_variance_is_right_or_flagged_and_nan_if_grossly_out(noise):
    new = np.float32([-4.5, -1, 0, 0.7, 4.5, 8])
    _, prediction, covariance = traced(noise, new)
    errors = np.abs(prediction.variance / dense_variances(LINE, noise, new) - 1)
    assert (errors[prediction.ok] < 0.05).all()
    exact = dense_variances(LINE, noise, new)
    assert not ((errors > 0.2) & (errors * exact > 0.05 * (exact + noise))).any()
    assert not np.isnan(errors[prediction.ok]).any()
    assert np.isnan(covariance).all() or np.isfinite(errors).all()
    assert prediction.ok.all() or noise < 3e-3


def test_a_plain_call_raises_where_a_traced_one_gives_nan():
    new = np.float32([-4.5, -1, 0, 0.7, 4.5, 8])
    posterior, prediction, _ = traced(1.5e-5, new)
    assert posterior.ok
    assert np.isnan(prediction.variance).tolist() == [False, True, True, True, False, False]
    for call in (posterior.predict, posterior.covariance, lambda x: posterior.sample(KEY, x)):
        with pytest.raises(jaxgp.NumericalError, match="3 of 6 rows, first in row 1"):
            call(new)
    posterior = traced(3e-6, new)[0]
    assert not posterior.ok
    assert np.isnan(posterior.log_evidence())
    with pytest.raises(jaxgp.NumericalError, match="float32 precision"):
        jaxgp.condition(jaxgp.RBF(), LINE, np.sin(LINE), jaxgp.Gaussian(3e-6))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxgp.PrecisionWarning", "ignore::jaxgp.ConvergenceWarning")
def test_what_tune_finds_can_be_predicted_from():
    x = np.float32(np.linspace(-2, 2, 100))
    y = np.float32(x + 0.1 * normal(1, 100))
    tuned = jaxgp.tune(jaxgp.condition(jaxgp.RBF(), x, y, jaxgp.Gaussian(0.1)))
    kernel, noise = jax.tree.map(np.float64, (tuned.kernel, tuned.likelihood.noise_variance))
    exact = jaxgp.condition(kernel, np.float64(x), y, jaxgp.Gaussian(noise)).predict(x)
    assert_allclose(tuned.predict(x).variance + noise, exact.variance + noise, rtol=0.02)


def test_without_noise_a_variance_of_zero_is_an_answer():
    x = LINE[::100]
    posterior = jaxgp.condition(jaxgp.RBF(), x, np.sin(x), jaxgp.Gaussian(0.0))
    with warnings.catch_warnings(action="ignore", category=jaxgp.PrecisionWarning):
        prediction = posterior.predict(x)
    assert_allclose(prediction.mean, np.sin(x), atol=1e-6)
    assert_allclose(prediction.variance, 0, atol=1e-6)


@pytest.mark.parametrize("large", [1e5, 1e8, 1e14])
def test_a_very_noisy_row_is_left_out_as_in_float64(large):
    x, noise = LINE[::10], np.where(np.arange(40) == 17, large, 0.01)
    y, rest = np.float32(np.sin(x) + noise**0.5 * normal(0, 40)), np.arange(40) != 17
    left = jaxgp.condition(jaxgp.RBF(), x, y, jaxgp.Gaussian(noise)).leave_one_out()
    other = jaxgp.condition(jaxgp.RBF(), np.float64(x[rest]), y[rest], jaxgp.Gaussian(0.01))
    assert_allclose(left.variance[17], dense_variances(x[rest], 0.01, x[17:18])[0], rtol=1e-3)
    assert_allclose(left.mean[17], other.predict(x[17:18]).mean[0], atol=1e-4)


def test_variances_that_are_lost_are_not_left_out():
    posterior = traced(1.5e-5, LINE[:6])[0]
    with pytest.raises(jaxgp.NumericalError, match="Some variances"):
        posterior.leave_one_out()


@pytest.mark.slow
def test_a_network_s_small_variances_are_found_without_cancelling():
    features = np.float32(np.tanh(LINE[:, None] * normal(0, 1, 500) + normal(1, 1, 500)))
    x, new, y = features[::2], features[1::40], np.sin(LINE[::2])
    problem = lambda w, x: x @ w, np.zeros(500, np.float32), x, y, jaxgp.Gaussian(0.02)
    posterior = jaxgp.dnn2gp(*problem, prior_precision=1.0, method="function")

    def expected(x, new):
        precision = np.float64(x).T @ np.float64(x) / 0.02 + np.eye(500)
        return (new.T * np.linalg.solve(precision, new.T)).sum(0)

    with pytest.raises(jaxgp.NumericalError, match="Some variances"):
        posterior.covariance(new)
    for predict_fn in (posterior.predict, jax.jit(posterior.predict)):
        assert_allclose(predict_fn(new).variance, expected(x, new), rtol=0.01)
    assert_allclose(posterior.leave_one_out().variance[0], expected(x[1:], x[:1]), rtol=0.01)


@pytest.mark.slow
def test_kronecker_fails_under_jit_where_a_plain_call_refuses():
    def fit(x):
        problem = lambda w, x: x @ w, np.zeros((3, 1), np.float32), x, x[:, 1:2], jaxgp.Gaussian()
        return jaxgp.dnn2gp(*problem, prior_precision=1.0, method="kronecker")

    near = np.float32(normal(0, 200, 3))
    with pytest.raises(jaxgp.NumericalError, match='"kronecker" is too ill-conditioned'):
        fit(near + 5000)
    assert [bool(jax.jit(fit)(x).ok) for x in (near, near + 5000)] == [True, False]


def test_functions_are_drawn_at_timestamps_as_at_the_origin():
    near, count = np.float32(512 * np.arange(30)), 400
    x, kernel = near + np.float32(1.7e9), jaxgp.RBF(2000.0)
    posterior = jaxgp.condition(kernel, x, np.sin(near / 2000), jaxgp.Gaussian(1e-3))
    paths = posterior.sample_functions(KEY, count, size=32)
    expected = dense_variances(near / 2000, 1e-3, near / 2000)
    assert_allclose(paths(x).var(0), expected, rtol=5 * np.sqrt(2 / count))
    slopes = jax.grad(lambda x: paths(x).mean(0).sum())(x)
    assert_allclose(2000 * slopes[3:-3], np.cos(near / 2000)[3:-3], atol=0.05)


@pytest.mark.parametrize("sampled", [False, True])
def test_very_unlikely_targets_have_a_finite_log_probability(sampled):
    rng = np.random.default_rng(0)
    mean, y = np.float32(rng.normal(size=3)), np.float32(10 ** rng.uniform(8, 12, (40, 3)))
    prediction = jaxgp.Prediction(mean, np.full(3, 0.3, np.float32), jaxgp.Poisson())
    prediction = prediction.monte_carlo(KEY) if sampled else prediction
    found = np.array([prediction.log_prob(row) for row in y])
    assert np.isfinite(found).all()
    if sampled:
        logs = poisson.logpmf(np.float64(y)[:, None], np.exp(np.float64(prediction.draws)))
        assert_allclose(found, logsumexp(logs, 1) - np.log(1000), rtol=1e-5)


def test_float64_timestamps_are_refused_if_rounding_merges_them():
    x = 1.7e9 + np.arange(100.0)
    with jax.enable_x64(False), pytest.raises(jaxgp.NumericalError, match="varies by only 99"):
        jaxgp.condition(jaxgp.RBF(), x, np.zeros(100), jaxgp.Gaussian())


def test_a_column_far_from_zero_is_named():
    x = np.float32(normal(0, 20, 2) + np.array([0, 1e6]))
    problem = lambda w, x: x @ w, np.zeros(2, np.float32), x, np.zeros(20), jaxgp.Gaussian()
    with pytest.warns(jaxgp.PrecisionWarning, match="Column 1 of x"):
        jaxgp.dnn2gp(*problem, prior_precision=1.0, method="diagonal")
