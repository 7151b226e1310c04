import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import jaxgp
from jaxgp.linalg.quadrature import expected_softplus
from tests.inference.oracle import KINDS, observed
from tests.inference.test_leave_one_out import correlated
from tests.marks import quick_only
from tests.networks import normal

X, NEW = normal(0, 12, 2), normal(1, 8, 2)
WIDE = jaxgp.RBF(1.5, 25.0)


def fit(kernel, x, y, likelihood, **options):
    return jaxgp.condition(kernel, x, y, likelihood, approximation="variational", **options)


@given(mean=st.floats(-50, 50), scale=st.floats(0.01, 100))
def test_the_expected_softplus_is_its_integral(mean, scale):
    integrand = lambda z: np.logaddexp(0, mean + scale * z) * stats.norm.pdf(z)
    bends = np.clip((np.array([-20, 0, 20]) - mean) / scale, -11, 11)
    expected = integrate.quad(integrand, -12, 12, points=bends, epsabs=1e-11)[0]
    assert_allclose(expected_softplus(jnp.array(mean), jnp.array(scale**2)), expected, atol=1e-7)


def test_it_is_the_top_of_the_bound_over_all_gaussians():
    x, y, kernel = X[:5], np.array([1, 0, 0, 1, 1]), jaxgp.RBF(1.0, 4.0)
    root, lower = np.linalg.cholesky(kernel(x)), np.tril_indices(5)
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)

    def moments(theta):
        factor = np.eye(5)
        factor[lower] += theta[5:]
        kl = (theta[:5] ** 2).sum() + (factor**2).sum() - 5 - np.log(np.diag(factor) ** 2).sum()
        return 0.5 + root @ theta[:5], ((root @ factor) ** 2).sum(1), kl / 2

    def loss(theta):
        mean, variance, kl = moments(theta)
        f = mean + np.sqrt(variance) * nodes[:, None]
        return kl + weights @ (np.logaddexp(0, f) - y * f).sum(1) / weights.sum()

    best = optimize.minimize(loss, np.zeros(20), method="SLSQP", tol=1e-13)
    posterior = fit(kernel, x, y, jaxgp.Bernoulli(), mean=0.5)
    assert_allclose(posterior.log_evidence(), -best.fun, rtol=1e-8)
    assert_allclose(posterior.predict(x).mean, moments(best.x)[0], atol=1e-4)
    assert_allclose(posterior.predict(x).variance, moments(best.x)[1], rtol=1e-4)


def chain_probabilities(kernel, y, classes, steps=12_000):
    """By elliptical slice sampling (Murray, Adams and MacKay, 2010) of f at X and NEW together."""
    rng, both = np.random.default_rng(0), np.concatenate([X, NEW])
    root = np.linalg.cholesky(kernel(both) + 1e-9 * np.eye(len(both)))
    logits_fn = lambda f: np.c_[0 * f, f] if classes == 1 else f
    fit_fn = lambda f: special.log_softmax(logits_fn(f), 1)[np.arange(len(y)), y].sum()
    f, total = np.zeros((len(both), classes)), 0
    for _ in range(steps):
        other, level = root @ rng.normal(size=f.shape), fit_fn(f) + np.log(rng.uniform())
        angle = rng.uniform(0, 2 * np.pi)
        low, high = angle - 2 * np.pi, angle
        while fit_fn(trial := f * np.cos(angle) + other * np.sin(angle)) < level:
            low, high = (angle, high) if angle < 0 else (low, angle)
            angle = rng.uniform(low, high)
        f = trial
        total += special.softmax(logits_fn(f), 1)[len(X) :]
    return total[:, -classes:] / steps


@pytest.mark.parametrize("classes", quick_only([1, 3], 1))
def test_it_is_close_to_mcmc_where_laplace_is_not(classes):
    likelihood = jaxgp.Bernoulli() if classes == 1 else jaxgp.Categorical()
    y = np.digitize(X[:, 0], [0] if classes == 1 else [-0.6, 0.2])
    truth = chain_probabilities(WIDE, y, classes)
    variational, laplace = (
        np.abs(prediction.probabilities.reshape(truth.shape) - truth).mean()
        for name in ("variational", "laplace")
        for posterior in [jaxgp.condition(WIDE, X, y, likelihood, approximation=name)]
        for prediction in [posterior.predict(NEW).monte_carlo(jax.random.key(0), 20_000)]
    )
    assert variational < min(0.03, laplace / 2)


@pytest.mark.parametrize("kind", quick_only(KINDS[1:], "categorical"))
def test_inducing_at_every_point_equals_dense(kind):
    likelihood, y = observed(kind, 6, 3)
    kernel = 0.1 * correlated() + jaxgp.RBF(0.5) if kind == "categorical" else jaxgp.RBF()
    dense = fit(kernel, X[:6], y, likelihood)
    sparse = fit(kernel, X[:6], y, likelihood, method="inducing", inducing=X[:6])
    assert_allclose(sparse.log_evidence(), dense.log_evidence(), rtol=1e-6)
    assert_allclose(sparse.predict(NEW).mean, dense.predict(NEW).mean, atol=1e-4)
    assert_allclose(sparse.covariance(NEW), dense.covariance(NEW), atol=1e-4)
    fewer = fit(kernel, X[:6], y, likelihood, method="inducing", inducing=X[:3])
    assert fewer.log_evidence() < dense.log_evidence()


METHODS = {"dense": {}, "inducing": {"method": "inducing", "inducing": X[:4]}}


@pytest.mark.parametrize("method", quick_only(METHODS))
def test_gradients_under_jit_equal_differences(method):
    def total(lengthscale):
        kernel = jaxgp.RBF(lengthscale, 4.0)
        posterior = fit(kernel, X, X[:, 0] > 0, jaxgp.Bernoulli(), **METHODS[method])
        return posterior.log_evidence() + posterior.predict(NEW).probabilities[0]

    expected = (total(1.001) - total(0.999)) / 0.002
    assert_allclose(jax.jit(jax.grad(total))(1.0), expected, rtol=1e-3)


@pytest.mark.parametrize("method", quick_only(METHODS, "dense"))
def test_tuning_ends_at_the_top_of_the_bound(method):
    x = normal(0, 60, 2)
    y = np.sin(2 * x[:, 0]) + 0.5 * normal(1, 60) > 0
    tuned = jaxgp.tune(fit(jaxgp.RBF(), x, y, jaxgp.Bernoulli(), **METHODS[method]))
    for a, b in [(1.2, 1), (0.8, 1), (1, 1.2), (1, 0.8)]:
        kernel = jaxgp.RBF(a * tuned.kernel.lengthscale, b * tuned.kernel.variance)
        other = fit(kernel, x, y, jaxgp.Bernoulli(), **METHODS[method])
        assert other.log_evidence() < tuned.log_evidence()


def test_float32_an_update_and_a_known_matrix_give_the_same_fit():
    y, likelihood = np.digitize(X[:, 0], [-0.6, 0.2]), jaxgp.Categorical(3)
    expected = fit(WIDE, X, y, likelihood).predict(NEW).probabilities
    for posterior in (
        fit(WIDE, np.float32(X), y, likelihood),
        fit(WIDE, X, y, likelihood, gram=WIDE(X)),
        fit(WIDE, X[:8], y[:8], likelihood).update(X[8:], y[8:]),
    ):
        assert_allclose(posterior.predict(NEW).probabilities, expected, atol=2e-3)
