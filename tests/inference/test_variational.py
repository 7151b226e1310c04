import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgp
from jaxgp.inference.network.step_gp import step_gp
from jaxgp.inference.network.variational import dnn2gp_vi, variational_posterior
from jaxgp.training import (
    VariationalFit,
    map_objective,
    oggn_step,
    train_variational,
    variational_state,
    voggn_step,
)
from jaxgp.training.natural import draw_weights

rng = np.random.default_rng(0)
X, X_TEST, LABELS = rng.normal(size=(8, 2)), rng.normal(size=(3, 2)), np.arange(8) % 3
WEIGHTS, PRIOR = rng.normal(size=10), rng.uniform(0.5, 2, 10)
CURVATURE = np.cov(rng.normal(size=(10, 30))) * 20
KEY = jax.random.key(0)


def network(w, x):
    return jnp.tanh(x @ w[:4].reshape(2, 2)) @ w[4:].reshape(2, 3)


jacobian = jax.jit(jax.jacrev(network))


def objective(**options):
    options = {"prior_precision": PRIOR, "prior_mean": 0.3} | options
    return map_objective(network, WEIGHTS, X, LABELS, jaxgp.Categorical(), **options)


def gauss_newton(w):
    p = np.asarray(jax.nn.softmax(network(w, X)))
    hessians = p[:, :, None] * (np.eye(3) - p[:, None, :])
    return np.einsum("ncp,ncd,ndq->pq", jacobian(w, X), hessians, jacobian(w, X))


def pushed(covariance, w=WEIGHTS):
    return np.einsum("mcp,pq,ndq->mcnd", jacobian(w, X_TEST), covariance, jacobian(w, X_TEST))


@pytest.mark.parametrize("sampled", [True, False])
@given(rate=st.floats(0.01, 1), frozen=st.booleans())
def test_the_gp_of_a_step_has_the_next_iterate_as_its_posterior(sampled, rate, frozen):
    prior = np.where(frozen & (np.arange(10) == 2), np.inf, PRIOR)
    batch = objective(prior_precision=prior).take(np.arange(5))
    state = variational_state(batch, CURVATURE)
    if sampled:
        new, _ = voggn_step(batch, state, KEY, rate, samples=3)
        gp = step_gp(batch, state, rate, key=KEY, samples=3)
    else:
        (new, _), gp = oggn_step(batch, state, rate), step_gp(batch, state, rate)
    free = np.ix_(*[np.isfinite(prior)] * 2)
    covariance = np.zeros((10, 10))
    covariance[free] = np.linalg.inv((np.asarray(new.curvature) + np.diag(prior))[free])
    np.testing.assert_allclose(gp.weight_mean, new.mean, atol=1e-10)
    np.testing.assert_allclose(gp.weight_covariance, covariance, atol=1e-10)


def test_the_gp_of_a_step_has_the_prior_and_data_of_the_theorem():
    state = variational_state(objective(), CURVATURE)
    gp = step_gp(objective(prior_mean=0.0), state, 0.4)
    old = CURVATURE + np.diag(PRIOR)
    v = np.linalg.inv(0.6 * old + 0.4 * np.diag(PRIOR))
    m = 0.6 * v @ old @ WEIGHTS
    np.testing.assert_allclose(gp.kernel.blocks(X_TEST), pushed(v), atol=1e-12)
    np.testing.assert_allclose(gp.prior_mean(X_TEST), np.asarray(jacobian(WEIGHTS, X_TEST)) @ m)
    covariance = np.linalg.inv(np.linalg.inv(v) + 0.4 * gauss_newton(WEIGHTS))
    information = np.einsum("ncp,nc->p", jacobian(WEIGHTS, X), gp.weighted_targets[0])
    mean = covariance @ (np.linalg.solve(v, m) + information)
    np.testing.assert_allclose(gp.covariance(X_TEST), pushed(covariance), atol=1e-12)
    np.testing.assert_allclose(gp.mean(X_TEST), np.asarray(jacobian(WEIGHTS, X_TEST)) @ mean)


@pytest.mark.slow
def test_oggn_ends_at_the_laplace_posterior():
    problem = network, WEIGHTS, X, LABELS, jaxgp.Categorical()
    fit = train_variational(
        *problem, method="oggn", rate=0.3, prior_precision=PRIOR / 4, prior_mean=0.3
    )
    posterior = variational_posterior(fit)
    laplace = np.linalg.inv(gauss_newton(fit.params) + np.diag(PRIOR / 4))
    np.testing.assert_allclose(posterior.covariance(X_TEST), pushed(laplace, fit.params), atol=1e-8)
    assert posterior.stationarity_gap() < 1e-12


@pytest.mark.parametrize("method", ["full", "diagonal"])
def test_dnn2gp_vi_averages_the_curvature_over_draws(method):
    state = variational_state(objective(), np.diag(CURVATURE))
    posterior = dnn2gp_vi(VariationalFit(objective(), state), KEY, samples=3, method=method)
    mean = np.mean([gauss_newton(w) for w in draw_weights(objective(), state, KEY, 3)], axis=0)
    precision = (mean if method == "full" else np.diag(np.diag(mean))) + np.diag(PRIOR)
    np.testing.assert_allclose(
        posterior.covariance(X_TEST), pushed(np.linalg.inv(precision)), atol=1e-10
    )


def test_dnn_vi_runs_the_network_and_the_linearised_predictive_does_not():
    # f = w²x at w = 1 with weight variance 1
    problem = map_objective(
        lambda w, x: w**2 * x,
        np.ones(1),
        np.ones(1),
        [1.0],
        jaxgp.Gaussian(1.0),
        prior_precision=0.25,
    )
    posterior = variational_posterior(
        VariationalFit(problem, variational_state(problem, np.array([0.75])))
    )
    linear, sampled = (
        posterior.predict(np.ones(1)),
        posterior.predict_network(KEY, np.ones(1), 50_000),
    )
    np.testing.assert_allclose([linear.mean, linear.variance], [[1], [4]])
    np.testing.assert_allclose([sampled.mean, sampled.variance], [[2], [6]], rtol=0.05)


def test_a_fit_from_a_stream_gives_the_posterior_of_all_its_rows():
    batches = [(X[:4], LABELS[:4]), (X[4:], LABELS[4:])]
    fit = train_variational(
        network,
        WEIGHTS,
        batches,
        None,
        jaxgp.Categorical(),
        key=KEY,
        steps=3,
        prior_precision=PRIOR,
        prior_mean=0.3,
    )
    streamed, whole = (
        dnn2gp_vi(f, KEY, samples=3) for f in (fit, VariationalFit(objective(), fit.state))
    )
    np.testing.assert_allclose(streamed.log_evidence(), whole.log_evidence(), rtol=1e-12)


def test_what_cannot_fit_or_has_no_gp_is_refused():
    state = variational_state(objective(), np.ones(10))
    with pytest.raises(jaxgp.BudgetError, match="diagonal"):
        dnn2gp_vi(VariationalFit(objective(), state), KEY, memory_budget=1000)
    with pytest.raises(jaxgp.InputError, match="VOGN keeps"):
        step_gp(objective(), state, 0.1)
