"""Student's t, the negative binomial and a learnt variance, against SciPy and dense NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import jaxgp
from jaxgp import Heteroscedastic, InputError, NegativeBinomial, Prediction, StudentT
from tests.marks import quick_only

RNG = np.random.default_rng(0)
X = np.linspace(-2, 2, 12)[:, None]
REALS, COUNTS = np.sin(X[:, 0]) + 0.3 * RNG.standard_t(2, 12), RNG.negative_binomial(2, 0.3, 12)
GRAM = np.exp(-((X - X.T) ** 2) / 2)

# The likelihood, its targets, their distribution given (n, c) outputs, and the diagonal of Λ.
CASES = {
    "student": (
        StudentT(3.0, 0.4),
        REALS,
        lambda f: stats.t(3, f[:, 0], 0.4),
        lambda f: np.full_like(f, 4 / (6 * 0.4**2)),
    ),
    "negative binomial": (
        NegativeBinomial(2.0),
        COUNTS,
        lambda f: stats.nbinom(2, 2 / (2 + np.exp(f[:, 0]))),
        lambda f: 2 * np.exp(f) / (2 + np.exp(f)),
    ),
    "heteroscedastic": (
        Heteroscedastic(0.3),
        REALS,
        lambda f: stats.norm(f[:, 0], np.sqrt(0.3 * np.exp(f[:, 1]))),
        lambda f: np.c_[np.exp(-f[:, 1]) / 0.3, np.full(len(f), 0.5)],
    ),
}


def log_density(distribution, y):
    return (getattr(distribution, "logpmf", None) if y.dtype.kind == "i" else distribution.logpdf)(
        y
    )


def features(params, x):
    """A linear network whose kernel is `GRAM`, for x that numbers the rows."""
    return jnp.asarray(np.linalg.cholesky(GRAM))[x] @ params


def fitted(name, route, likelihood=None):
    y, likelihood = CASES[name][1], likelihood or CASES[name][0]
    if route == "network":
        start = np.zeros((12, 1 + (name == "heteroscedastic")))
        problem = features, start, np.arange(12), y, likelihood
        return jaxgp.dnn2gp(*problem, prior_precision=1.0, method="full").refit(), np.arange(12)
    options = {"method": "inducing", "inducing": X} if route == "inducing" else {}
    return jaxgp.condition(jaxgp.RBF(), X, y, likelihood, **options), X


ROUTES = ["student dense", "negative binomial network", "heteroscedastic dense"]


@pytest.mark.parametrize("case", quick_only([*ROUTES, "student inducing"], ROUTES[0]))
def test_the_posterior_is_at_the_mode_with_fisher_s_information(case):
    name, route = case.rsplit(" ", 1)
    (_, y, distribution_fn, fisher_fn), root = CASES[name], np.linalg.cholesky(GRAM)
    loss_fn = lambda u: u @ u / 2 - log_density(distribution_fn(root @ u.reshape(12, -1)), y).sum()
    found = optimize.minimize(loss_fn, np.zeros(12 + 12 * (name == "heteroscedastic")), tol=1e-9)
    f = root @ found.x.reshape(12, -1)
    inner = [np.eye(12) + root.T * fisher @ root for fisher in fisher_fn(f).T]
    posterior, x = fitted(name, route)
    prediction = posterior.predict(x)
    assert_allclose(prediction.mean.reshape(f.shape), f, atol=2e-5)
    variances = [np.diag(root @ np.linalg.solve(one, root.T)) for one in inner]
    assert_allclose(prediction.variance.reshape(f.shape).T, variances, 1e-4)
    evidence = -found.fun - sum(np.linalg.slogdet(one)[1] for one in inner) / 2
    assert_allclose(posterior.log_evidence(), evidence, 1e-5)


@pytest.mark.slow
def test_the_mode_has_its_true_derivative():
    def mean_fn(scale):
        posterior, x = fitted("student", "dense", StudentT(3.0, scale))
        return (posterior.predict(x, variance=False).mean ** 2).sum()

    slope = (mean_fn(0.41) - mean_fn(0.39)) / 0.02
    assert_allclose(jax.jit(jax.grad(mean_fn))(0.4), slope, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "route", "field"),
    [("negative binomial", "network", "dispersion"), ("heteroscedastic", "dense", "noise_factor")],
)
@pytest.mark.filterwarnings("ignore:.*all noise")  # as twelve rows with outliers may be
def test_tune_reaches_the_peak_of_the_evidence(name, route, field):
    tuned = jaxgp.tune(fitted(name, route)[0], over=field)
    evidence_fn = lambda log: fitted(name, route, type(tuned.likelihood)(np.exp(log)))[
        0
    ].log_evidence()
    best = optimize.minimize_scalar(lambda log: -float(evidence_fn(log)), bounds=(-4, 3))
    assert_allclose(getattr(tuned.likelihood, field), np.exp(best.x), 2e-3)


@given(st.floats(0.5, 200), st.floats(-3, 3), st.floats(-3, 2))
def test_student_s_predictive_density_is_the_convolution(df, log_distance, log_spread):
    y, spread, noise = 10**log_distance, 10**log_spread, stats.t(df)
    grid = np.unique(
        [np.sinh(np.linspace(-12, 12, 20_001)) * a + b for a, b in [(1e-3 * spread, 0), (0.1, y)]]
    )
    logs = noise.logpdf(y - grid) + stats.norm.logpdf(grid, 0, spread)
    expected = np.log(integrate.trapezoid(np.exp(logs - logs.max()), grid)) + logs.max()
    prediction = Prediction(np.zeros(1), np.full(1, spread**2), StudentT(np.array(df), np.ones(())))
    assert_allclose(prediction.log_prob([y]), [expected], 1e-5, 1e-5)


@pytest.mark.parametrize("name", quick_only(CASES, "heteroscedastic"))
def test_predictions_agree_with_many_draws(name):
    likelihood, y, distribution_fn, _ = CASES[name]
    c, y = 1 + (name == "heteroscedastic"), np.full_like(y[:1], 2)  # which the draws reach
    mean, covariance = np.array([1.5, -0.5])[:c], np.array([[0.5, 0.3], [0.3, 0.8]])[:c, :c]
    draws = stats.qmc.MultivariateNormalQMC(mean, covariance, seed=0).random(2**11)
    prediction = Prediction(mean[None], np.diag(covariance)[None], likelihood, covariance[None])
    for one in prediction, jaxgp.SampledPrediction(draws[:, None], likelihood):
        expected = special.logsumexp(log_density(distribution_fn(draws), y)) - np.log(2**11)
        assert_allclose(one.log_prob(y), [expected], 1e-3)
        for end, tail in zip(one.interval(0.9, observed=True), (0.05, 0.95), strict=True):
            below, upto = (distribution_fn(draws).cdf(end.item() - h).mean() for h in (1e-6, 0))
            assert below - 1e-3 < tail < upto + 1e-3
    assert_allclose(prediction.aleatoric.ravel(), distribution_fn(mean[None]).var())


def test_each_class_s_probability_has_an_interval():
    mean, root = np.array([1.0, 0.5, -1.0]), RNG.normal(size=(3, 3))
    covariance = root @ root.T
    prediction = Prediction(
        mean[None], np.diag(covariance)[None], jaxgp.Categorical(), covariance[None]
    )
    chances = special.softmax(mean + RNG.normal(size=(200_000, 3)) @ root.T, 1)
    below = [(chances < end).mean(0) for end in np.asarray(prediction.interval(0.8))]
    assert_allclose(below, [[0.1] * 3, [0.9] * 3], atol=0.006)


def test_large_numbers_lose_nothing_in_float32():
    f, y = np.float32([[0.5], [3.0]]), np.float32([[2], [15]])
    counts = Prediction.certain(f, NegativeBinomial(1e7)).likelihood.nll(f, y)
    reals = Prediction.certain(f, StudentT(1e7, 10.0)).likelihood.nll(f, y)
    assert_allclose(counts, -stats.poisson.logpmf(y, np.exp(f))[:, 0], atol=1e-4)
    assert_allclose(reals, -stats.norm.logpdf(y, f, 10)[:, 0], atol=1e-4)


def test_the_last_axis_holds_means_and_then_log_variances():
    means, logs, y = RNG.normal(size=(3, 4, 2))
    expected = stats.norm.logpdf(y, means, np.exp(logs / 2)).sum(1)
    for outputs in np.hstack([means, logs]), np.stack([means, logs], 2):
        prediction = Prediction.certain(outputs, Heteroscedastic())
        assert_allclose(prediction.log_prob(y), expected)
        assert_allclose(jaxgp.metrics.rmse(prediction, y), np.sqrt(np.mean((means - y) ** 2)))


@pytest.mark.parametrize(
    ("outputs_fn", "message"),
    [
        (lambda h: {"mean": h, "log_variance": h}, "not a dict"),
        (lambda h: h, "a mean and a log variance"),
        (lambda h: jnp.tile(h, 4), r"targets of shape \(12, 2\)"),
    ],
)
def test_outputs_that_are_no_such_pair_are_refused(outputs_fn, message):
    problem = lambda w, x: outputs_fn(w * x), np.ones(()), X, REALS, Heteroscedastic()
    with pytest.raises(InputError, match=message):
        jaxgp.dnn2gp(*problem, prior_precision=1.0)


def test_what_has_no_meaning_is_refused():
    with pytest.raises(InputError, match="df must be positive"):
        jaxgp.condition(jaxgp.RBF(), X, REALS, StudentT(0))
    with pytest.raises(InputError, match="needs a convex loss"):
        jaxgp.condition(jaxgp.RBF(), X, REALS, StudentT(), approximation="variational")


@pytest.mark.slow
@pytest.mark.parametrize("dispersion", [0.3, 20.0])
def test_large_counts_have_their_quantiles_in_float32(dispersion):
    means = np.float32([1e2, 2e3, 1e4, 1e6])
    with jax.enable_x64(False):
        prediction = jaxgp.Prediction.certain(np.log(means), jaxgp.NegativeBinomial(dispersion))
        found = prediction.interval(0.95, observed=True)
    expected = stats.nbinom.interval(0.95, dispersion, dispersion / (dispersion + means))
    assert_allclose(found, expected, 2e-3, 1)
