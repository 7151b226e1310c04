"""Likelihoods written as an outsider would write them, on documented names alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import jaxgp
from jaxgp import Elementwise, Likelihood


class Gamma(Elementwise):
    """Positive targets, with mean exp(f) and variance exp(f)² / concentration."""

    concentration: float = 1.0

    def losses(self, f, y):
        k = self.concentration
        return k * (y * jnp.exp(-f) + f - jnp.log(k * y)) + jnp.log(y) + gammaln(k)

    def moments(self, f):
        return jnp.exp(f), jnp.exp(2 * f) / self.concentration

    def supports(self, y):
        return y > 0


RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(30, 2)), RNG.normal(size=(3, 2))
Y = RNG.gamma(6.0, np.exp(X @ [0.8, -0.5]) / 6.0)


def linear(w, x):
    return x @ w


def density(y, f, k):
    return stats.gamma.pdf(y, k, scale=np.exp(f) / k)


def laplace(k):
    """The mode, covariance and log evidence of the linear model under a standard normal prior."""
    w = np.zeros(2)
    for _ in range(50):
        ratio = k * Y * np.exp(-X @ w)
        precision = X.T * ratio @ X + np.eye(2)
        w = w - np.linalg.solve(precision, X.T @ (k - ratio) + w)
    fit = stats.gamma.logpdf(Y, k, scale=np.exp(X @ w) / k).sum() - w @ w / 2
    return w, np.linalg.inv(precision), fit - np.linalg.slogdet(precision)[1] / 2


def as_gp(likelihood, y=Y):
    return jaxgp.condition(jaxgp.Linear(1.0), X, y, likelihood)


def as_network(likelihood):
    return jaxgp.dnn2gp(linear, laplace(2.0)[0], X, Y, likelihood, prior_precision=1.0)


def test_it_trains_a_network():
    fit = jaxgp.train_map(linear, np.zeros(2), X, Y, Gamma(2.0))
    assert_allclose(fit.params, laplace(2.0)[0], atol=1e-6)


@pytest.mark.parametrize("fit_fn", [as_gp, as_network])
def test_it_is_fitted_and_predicts_under_jit(fit_fn):
    @jax.jit
    def answers(likelihood):
        posterior = fit_fn(likelihood)
        prediction = posterior.predict(NEW)
        return posterior.log_evidence(), prediction.interval(0.9), prediction.log_prob(Y[:3])

    evidence, interval, log_prob = answers(Gamma(2.0))
    w, covariance, expected = laplace(2.0)
    mean, spread = NEW @ w, np.sqrt((NEW @ covariance * NEW).sum(1))
    assert_allclose(evidence, expected, rtol=1e-9)
    assert_allclose(interval, np.exp(stats.norm.interval(0.9, mean, spread)), rtol=1e-8)
    average_fn = lambda z: density(Y[:3], mean + spread * z, 2.0) * stats.norm.pdf(z)
    assert_allclose(log_prob, np.log(integrate.quad_vec(average_fn, -9, 9)[0]), rtol=1e-7)


@pytest.mark.parametrize("fit_fn", [as_gp, as_network])
def test_tune_finds_its_field(fit_fn):
    best = optimize.minimize_scalar(lambda k: -laplace(k)[2], bounds=(1, 30), method="bounded")
    tuned = jaxgp.tune(fit_fn(Gamma(2)), over="concentration")
    assert_allclose(tuned.likelihood.concentration, best.x, rtol=2e-5)


def test_tune_finds_its_field_at_the_network_s_own_weights():
    f = X @ laplace(2.0)[0]

    def loss_fn(k):
        precision = k * X.T * (Y * np.exp(-f)) @ X + np.eye(2)
        return np.linalg.slogdet(precision)[1] / 2 - np.log(density(Y, f, k)).sum()

    best = optimize.minimize_scalar(loss_fn, bounds=(1, 30), method="bounded")
    tuned = jaxgp.tune(as_network(Gamma(2.0)), over="concentration", refit=False)
    assert_allclose(tuned.likelihood.concentration, best.x, rtol=2e-5)


def test_tune_refuses_a_field_that_the_kernel_has_too():
    class Clashing(Gamma):
        variance: float = 1.0

    with pytest.raises(jaxgp.InputError, match="both have a hyperparameter 'variance'"):
        jaxgp.tune(as_gp(Clashing()))


def test_its_numbers_may_differ_between_outputs_and_targets_may_be_missing():
    k, f, y = np.array([[2.0, 9.0]]), X[:2], np.array([[0.5, 2.0], [np.nan, 1.0]])
    prediction = jaxgp.Prediction.certain(f, Gamma(k))
    assert_allclose(prediction.log_prob(y), np.nansum(np.log(density(y, f, k)), 1))
    assert np.isfinite(jax.grad(lambda k: Gamma(k).nll(f, y).sum())(k)).all()


def test_a_target_that_it_does_not_support_is_refused_or_under_jit_gives_nan():
    with pytest.raises(jaxgp.InputError, match="values that Gamma supports, but row 0 holds -1"):
        as_gp(Gamma(), np.r_[-1, Y[1:]])
    prediction = jaxgp.Prediction.certain(np.zeros(2), Gamma())
    assert_allclose(jax.jit(prediction.log_prob)(np.array([1.0, -1.0])), [-1, np.nan])


def test_a_loss_that_is_not_convex_is_named():
    class Cauchy(Elementwise):
        scale: float = 0.1

        def losses(self, f, y):
            return jnp.log1p(((y - f) / self.scale) ** 2)

    with pytest.raises(jaxgp.NumericalError, match="Cauchy is not convex"):
        as_network(Cauchy())


def test_one_target_may_have_several_outputs():
    class Difference(Likelihood):
        def latent_shape(self, y):
            return (2,)

        def nll(self, f, y):
            return (f[:, 0] - f[:, 1] - y[:, 0]) ** 2 / 2

        def moments(self, f):
            return f[:, :1] - f[:, 1:], jnp.ones((len(f), 1))

    prediction = as_gp(Difference()).predict(NEW)
    covariance = np.linalg.inv(X.T @ X + np.eye(2) / 2)  # of the difference of two weight vectors
    assert_allclose(prediction.mean @ np.array([1, -1]), NEW @ covariance @ X.T @ Y)
    assert_allclose(prediction.epistemic[:, 0], (NEW @ covariance * NEW).sum(1))


def test_likelihoods_and_predictions_show_only_documented_names():
    def shown(value):
        names = {name for name in dir(value) if not name.startswith("_")}
        return names - {field.name for field in dataclasses.fields(value)}

    contract = {"nll", "root", "moments", "log_predictive", "latent_shape"}
    for likelihood in (jaxgp.Categorical(), jaxgp.ConvexLikelihood(linear)):
        assert shown(likelihood) == contract
    for likelihood in (jaxgp.Gaussian(), jaxgp.Bernoulli(), jaxgp.Poisson()):
        assert shown(likelihood) == contract | {"losses", "scale", "supports"}
    assert shown(jaxgp.Prediction.certain(Y, Gamma())) == {
        *("certain", "epistemic", "aleatoric", "probabilities", "entropy"),
        *("log_prob", "interval", "sets", "monte_carlo"),
    }


def test_a_file_keeps_its_static_fields_and_knows_its_loss(tmp_path):
    def binomial(weight):
        class Binomial(Elementwise):
            trials: int = 1

            def losses(self, f, y):
                return weight * (self.trials * jax.nn.softplus(f) - y * f)

        return Binomial

    counts, own = np.minimum(np.round(Y), 10), binomial(1)
    jaxgp.save(path := tmp_path / "file", posterior := as_gp(own(10), counts))
    loaded = jaxgp.load(path, like=own())
    assert loaded.likelihood.trials == 10
    assert_allclose(*(one.predict(NEW).log_prob(counts[:3]) for one in (loaded, posterior)))
    with pytest.raises(jaxgp.InputError, match="predicts differently"):
        jaxgp.load(path, like=binomial(2)())


def test_another_loss_cannot_inherit_closed_forms():
    with pytest.raises(jaxgp.InputError, match="would keep its closed forms"):
        type("Probit", (jaxgp.Bernoulli,), {"losses": Gamma.losses})
