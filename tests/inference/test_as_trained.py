"""`error_bars`, `exact=True`, `conformal` and `log_prior`, against dense NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxgp
from jaxgp import Gaussian, InputError
from tests.marks import quick_only

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(40, 3)), RNG.normal(size=(19, 3))
TRUE = np.array([1.0, -2.0, 0.5])
Y, TRUTH = (x @ TRUE + 0.3 * RNG.normal(size=len(x)) for x in (X, NEW))
STOPPED = TRUE + 0.2  # weights that are short of any mode


def line(params, x):
    return x @ params


def evidence(precision, noise):
    return stats.multivariate_normal(np.zeros(40), X @ X.T / precision + noise * np.eye(40)).logpdf(
        Y
    )


def peak(fn, size=2):
    options = {"xatol": 1e-7, "fatol": 1e-12}
    loss_fn = lambda logs: -fn(*np.exp(logs))
    return np.exp(
        optimize.minimize(loss_fn, np.zeros(size), method="Nelder-Mead", options=options).x
    )


def network(method="full", **options):
    return jaxgp.dnn2gp(
        line, STOPPED, X, Y, Gaussian(0.1), prior_precision=2.0, method=method, **options
    )


@pytest.fixture(scope="module")
def bars():
    return jaxgp.error_bars(line, STOPPED, X, Y)


def spread_around_stopped(x, y, precision, noise):
    covariance = np.linalg.inv(x.T @ x / noise + precision * np.eye(3))
    step = covariance @ x.T @ y / noise - STOPPED
    return covariance + np.outer(step, step)


def test_error_bars_are_the_posterior_s_spread_around_the_network(bars):
    precision, noise = peak(evidence)
    assert_allclose(
        [bars.prior_precision, bars.likelihood.noise_variance], [precision, noise], 1e-4
    )
    expected, prediction = spread_around_stopped(X, Y, precision, noise), bars.predict(NEW)
    assert_allclose(prediction.mean, NEW @ STOPPED)
    assert_allclose(prediction.variance, np.diag(NEW @ expected @ NEW.T), 1e-4)


@pytest.mark.slow
def test_every_result_follows_that_spread(bars):
    numbers = bars.prior_precision, bars.likelihood.noise_variance
    expected = spread_around_stopped(X, Y, *numbers)
    assert_allclose(bars.weight_covariance(), expected)
    assert_allclose(bars.covariance(NEW)[:, 0, :, 0], NEW @ expected @ NEW.T)
    assert_allclose(np.cov(bars.sample_weights(jax.random.key(0), 40_000).T), expected, 0.04)
    grown = bars.update(NEW, TRUTH, refit=False).weight_covariance()
    assert_allclose(grown, spread_around_stopped(np.r_[X, NEW], np.r_[Y, TRUTH], *numbers))
    streamed = jaxgp.error_bars(line, STOPPED, [(X[:20], Y[:20]), (X[20:], Y[20:])], None)
    assert_allclose(streamed.weight_covariance(), expected, 1e-3)


@pytest.mark.slow
def test_a_classifier_is_calibrated_on_rows_that_are_left_or_held_out():
    problem = line, 20 * TRUE + [0, 0, 30], X, Y > 0, jaxgp.Bernoulli()
    assert jaxgp.error_bars(*problem).calibration.temperature == 1
    with pytest.raises(InputError, match="held_out="):
        jaxgp.error_bars(*problem, method="diagonal")
    held_out = NEW, TRUTH > 0
    prediction = jaxgp.error_bars(*problem, method="diagonal", held_out=held_out).predict(NEW)
    plain = jaxgp.Prediction.certain(line(problem[1], NEW), jaxgp.Bernoulli())
    assert jaxgp.metrics.nll(prediction, TRUTH > 0) < jaxgp.metrics.nll(plain, TRUTH > 0)


@pytest.mark.slow
def test_repeated_rows_and_float32_leave_a_close_fit_its_error_bars():
    x = np.float32(np.random.default_rng(1).normal(size=(40, 3)))
    y = np.float32(x @ TRUE + 1e-3 * Y[::-1])
    features_fn = lambda params, x: (
        jnp.hstack([x, jnp.sin(x[:, :1] * np.arange(60.0)[None])]) @ params
    )
    params = np.r_[TRUE, np.zeros(60)]
    expected = jaxgp.error_bars(features_fn, params, x, y).predict(NEW).variance
    with jax.enable_x64(False):
        posterior = jaxgp.error_bars(features_fn, np.float32(params), np.r_[x, x], np.r_[y, y])
        variance = posterior.predict(np.float32(NEW)).variance
    assert variance.dtype == np.float32
    assert_allclose(variance, expected, 0.02)


def test_only_the_ratios_of_weights_count_where_the_noise_is_chosen(bars):
    heavy = jaxgp.error_bars(line, STOPPED, X, Y, weights=np.full(40, 100.0))
    assert_allclose(heavy.predict(NEW).interval(), bars.predict(NEW).interval(), 1e-6)


@pytest.mark.slow
def test_a_network_that_is_another_in_float64_stays_in_float32():
    drawn_fn = lambda params, x: x @ jax.random.normal(jax.random.key(0), (3, 3)) @ params
    with jax.enable_x64(False):
        mixing = np.asarray(jax.random.normal(jax.random.key(0), (3, 3)))
        data = np.float32(np.linalg.solve(mixing, STOPPED)), np.float32(X), np.float32(Y)
        found, expected = (
            jaxgp.error_bars(apply_fn, *data).predict(np.float32(NEW)).variance
            for apply_fn in (drawn_fn, lambda params, x: x @ mixing @ params)
        )
    assert_allclose(found, expected, 0.01)


@pytest.mark.slow
def test_an_approximation_with_held_out_rows_finds_the_likelihood_s_numbers():
    options = {"method": "diagonal", "held_out": (NEW, TRUTH)}
    noise = jaxgp.error_bars(line, TRUE, X, Y, **options).likelihood.noise_variance
    assert_allclose(noise, np.mean((NEW @ TRUE - TRUTH) ** 2))
    x = np.random.default_rng(1).uniform(size=(600, 1)) + 3
    y = np.random.default_rng(2).negative_binomial(20, 20 / (20 + np.exp(x)))
    options["held_out"] = x[:100], y[:100]
    counts = jaxgp.error_bars(
        line, np.eye(1), x[100:], y[100:], jaxgp.NegativeBinomial(), **options
    )
    assert 15 < counts.likelihood.dispersion < 27


def test_error_bars_guesses_neither_labels_nor_variances():
    with pytest.raises(InputError, match="may be labels"):
        jaxgp.error_bars(line, STOPPED, X, Y > 0)
    with_deviation = lambda params, x: (line(params, x), jnp.full(len(x), 0.3))
    with pytest.raises(InputError, match="not deviations"):
        jaxgp.error_bars(with_deviation, TRUE, X, Y, jaxgp.Heteroscedastic())


@pytest.mark.parametrize("method", quick_only(["diagonal", "matrix_free", "kernel"], "diagonal"))
def test_exact_gives_the_true_variance_and_first_order_influence(method):
    covariance, mean = np.linalg.inv(X.T @ X / 0.1 + 2 * np.eye(3)), STOPPED
    if method == "kernel":
        mean = covariance @ X.T @ Y / 0.1
        posterior = jaxgp.condition(
            jaxgp.Linear(0.5), X, Y, Gaussian(0.1), method="inducing", inducing=2
        )
    else:
        posterior = network(method)
    variances = np.diag(NEW @ covariance @ NEW.T)[:2]
    assert not np.allclose(posterior.predict(NEW[:2]).variance, variances, 0.01)
    prediction = posterior.predict(NEW[:2], exact=True)
    assert_allclose(prediction.variance, variances, 1e-6)
    assert_allclose(prediction.mean, NEW[:2] @ mean, 1e-6)
    expected = NEW[:2] @ covariance @ X.T * (X @ mean - Y) / 0.1
    assert_allclose(posterior.influence(NEW[:2], exact=True)[:, 0], expected, 1e-5, 1e-8)


def test_a_conformal_interval_is_the_ranked_score_times_the_deviation(bars):
    held_out = bars.predict(NEW)
    deviations = np.sqrt(held_out.epistemic + held_out.aleatoric)
    scores = np.sort(abs(TRUTH - held_out.mean) / deviations)
    posterior = jaxgp.conformal(bars, NEW, TRUTH)
    interval_fn = jax.jit(lambda posterior, level: posterior.predict(NEW).interval(level))
    for level, rank in {0.5: 10, 0.51: 11, 0.9: 18, 0.95: 19}.items():
        lower, upper = interval_fn(posterior, level)
        assert_allclose(
            [held_out.mean - lower, upper - held_out.mean], [scores[rank - 1] * deviations] * 2
        )
    assert np.isinf(interval_fn(posterior, 0.96)).all()
    for call in (jaxgp.tune, jaxgp.calibrate, lambda p: p.refit(), lambda p: p.update(X, Y)):
        with pytest.raises(InputError, match="void the guarantee"):
            call(posterior)
    with pytest.raises(InputError, match="the training rows"):
        jaxgp.conformal(bars, X, Y)


@pytest.mark.parametrize("classes", quick_only([2, 3], 3))
def test_a_set_holds_the_labels_that_are_probable_enough(classes):
    y, truth = (np.digitize(one, [0, 1][: classes - 1]) for one in (Y, TRUTH))
    likelihood = jaxgp.Categorical() if classes > 2 else jaxgp.Bernoulli()
    params = TRUE[:, None] * [-1, 0, 1] if classes > 2 else TRUE
    posterior = jaxgp.dnn2gp(line, params, X, y, likelihood, prior_precision=1.0)
    chances = np.asarray(posterior.predict(NEW).probabilities)
    chances = chances if classes > 2 else np.c_[1 - chances, chances]
    least = np.sort(chances[np.arange(19), truth])[-18]
    prediction = jaxgp.conformal(posterior, NEW, truth).predict(NEW)
    assert (prediction.sets(0.9) == (chances >= least - 1e-12)).all()
    assert prediction.sets(0.99).all()
    if classes > 2:
        hot = np.eye(3)[truth]
        assert (jaxgp.conformal(posterior, NEW, hot).predict(NEW).sets() == prediction.sets()).all()
        assert jaxgp.metrics.accuracy(prediction, hot) == np.mean(chances.argmax(1) == truth)
    with pytest.raises(InputError, match="conformal"):
        posterior.predict(NEW).sets()


@pytest.mark.parametrize("route", quick_only(["kernel", "full", "matrix_free"], "kernel"))
def test_a_log_prior_adds_to_the_evidence(route):
    name, power = ("variance", -1) if route == "kernel" else ("prior_precision", 1)
    prior_fn = lambda a, noise: -2 * (power * jnp.log(a) - 2) ** 2 - 8 * jnp.log(noise) ** 2
    expected = peak(lambda a, noise: evidence(a**power, noise) + float(prior_fn(a, noise)))
    if route == "kernel":
        start = jaxgp.condition(jaxgp.Linear().on(slice(3)), X, Y, Gaussian())
    else:
        start = network(route, **{"draws": 200} if route == "matrix_free" else {})
    tuned = jaxgp.tune(
        start, log_prior=lambda values: prior_fn(values[name], values["noise_variance"])
    )
    found = tuned.kernel.kernel.variance if route == "kernel" else tuned.prior_precision
    tolerance = 0.05 if route == "matrix_free" else 1e-4  # its counts are estimated
    assert_allclose([found, tuned.likelihood.noise_variance], expected, tolerance)
    with pytest.raises(InputError, match="noise_variance"):
        jaxgp.tune(start, log_prior=lambda values: values["noise"])
