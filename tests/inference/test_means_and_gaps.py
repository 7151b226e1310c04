"""Prior means, missing outputs, covariances between two sets, and updates that move the mean."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgp
from tests.inference.oracle import Dense
from tests.inference.test_dnn2gp import fitted, model_l
from tests.marks import quick_only
from tests.networks import ROWS, linearised, network, normal

X, Y, NEW = normal(0, 8, 2), normal(1, 8, 2), normal(2, 3, 2)
NOISE = jaxgp.Gaussian(0.2)
METHODS = {name: {"method": name} for name in ("dense", "blocked", "iterative", "inducing")}
METHODS["inducing"]["inducing"] = X[:4]


@pytest.mark.parametrize("method", quick_only(METHODS, "dense"))
def test_a_prior_mean_is_taken_from_the_targets_and_added_back(method):
    mean_fn = lambda x: 3 + jnp.sin(x)
    given = jaxgp.condition(jaxgp.RBF(), X, Y, NOISE, mean=mean_fn, **METHODS[method])
    centred = jaxgp.condition(jaxgp.RBF(), X, Y - mean_fn(X), NOISE, **METHODS[method])
    for change_fn in (
        lambda one, _: one,
        lambda one, shift: one.update(NEW + 1, Y[:3] - shift * mean_fn(NEW + 1)),
        lambda one, _: jaxgp.tune(one, grid={"variance": [1e-3, 5, 1e5]}, over="variance"),
    ):
        a, b = change_fn(given, 0), change_fn(centred, 1)
        assert_allclose(a.predict(NEW).mean, b.predict(NEW).mean + mean_fn(NEW), rtol=1e-6)
        assert_allclose(a.log_evidence(), b.log_evidence(), rtol=1e-6)


def test_a_count_far_from_the_data_has_the_prior_mean_and_its_mode_is_stationary():
    y = np.arange(8)
    posterior = jaxgp.condition(jaxgp.RBF(), X, y, jaxgp.Poisson(), mean=1.5)
    f = posterior.predict(X).mean
    assert_allclose(f - 1.5, jaxgp.RBF()(X) @ (y - np.exp(f)), atol=1e-7)
    assert_allclose(posterior.predict(NEW + 50).mean, 1.5)


@pytest.mark.parametrize(
    ("mean", "words"),
    [(np.ones(3), "shape"), (np.nan, "mean"), (lambda x: x[0], "each row"), (np.sin, "jax.numpy")],
)
def test_a_bad_mean_is_named(mean, words):
    with pytest.raises(jaxgp.InputError, match=words):
        jaxgp.condition(jaxgp.RBF(), X, Y, NOISE, mean=mean)


@pytest.mark.parametrize("method", quick_only(["dense", "inducing"], "dense"))
@pytest.mark.parametrize("marked", ["nan", "inf"])
def test_an_output_that_half_of_the_rows_lack_is_the_gp_of_the_rest(marked, method):
    y, noise = Y.copy(), np.full(Y.shape, 0.2)
    (y if marked == "nan" else noise)[::2, 1] = float(marked)
    fit = lambda x, y, noise: jaxgp.condition(jaxgp.RBF(), x, y, noise, **METHODS[method])
    both = fit(X, y, NOISE if marked == "nan" else jaxgp.Gaussian(noise))
    apart = fit(X, Y[:, 0], NOISE), fit(X[1::2], Y[1::2, 1], NOISE)
    assert_allclose(both.log_evidence(), sum(one.log_evidence() for one in apart))
    for k, one in enumerate(apart):
        assert_allclose(both.predict(NEW).mean[:, k], one.predict(NEW).mean)
        assert_allclose(both.predict(NEW).variance[:, k], one.predict(NEW).variance)


def test_missing_outputs_may_arrive_in_an_update_and_be_tuned():
    y = np.sin(X)
    y[5:, 1] = np.nan
    whole = jaxgp.condition(jaxgp.RBF(), X, y, NOISE)
    updated = jaxgp.condition(jaxgp.RBF(), X[:5], y[:5], NOISE).update(X[5:], y[5:])
    assert_allclose(updated.covariance(NEW), whole.covariance(NEW), atol=1e-12)
    assert_allclose(updated.log_evidence(), whole.log_evidence())
    assert jaxgp.tune(whole, over="lengthscale").log_evidence() > whole.log_evidence()


@pytest.mark.parametrize("method", ["function", "full"])
def test_a_network_learns_nothing_from_a_missing_output(method):
    (apply_fn, params, x), y = network("mlp"), normal(3, ROWS, 3)
    gaps = normal(4, ROWS, 3) > 0.5
    dense = Dense("gaussian", *linearised("mlp"), y, 0.7, np.where(gaps, 1e18, 0.2))
    problem = apply_fn, params, x, np.where(gaps, np.nan, y), NOISE
    posterior = jaxgp.dnn2gp(*problem, prior_precision=0.7, method=method)
    assert_allclose(posterior.covariance(x), dense.covariance(), atol=1e-9)
    constants = gaps.sum() * 0.5 * np.log(2 * np.pi * 1e18)
    assert_allclose(posterior.log_evidence(refit=True), dense.refitted().evidence() + constants)


@pytest.mark.parametrize("method", ["gp", "function", "kronecker"])
def test_the_covariance_of_two_sets_is_a_corner_of_their_joint_one(method):
    posterior = jaxgp.condition(jaxgp.RBF(), X, Y, NOISE) if method == "gp" else None
    posterior = posterior or fitted(method=method)[0]
    joint = posterior.covariance(np.concatenate([NEW, X]))
    assert_allclose(jax.jit(posterior.covariance)(NEW, X), joint[:3, :, 3:], atol=1e-12)


@pytest.mark.parametrize("method", ["function", "full"])
def test_an_update_that_refits_moves_the_mean(method):
    updated = model_l(method).update([3.0], [30.0], refit=True)
    assert_allclose(updated.predict([1.0]).mean, [(1 + 4 + 90) / 15])


def test_a_likelihood_that_is_not_convex_is_named():
    cauchy = jaxgp.ConvexLikelihood(lambda f, y: jnp.log1p((f - y) ** 2).sum())
    (apply_fn, params, x), y = network("mlp"), 9 + normal(3, ROWS, 3)
    with pytest.raises(jaxgp.JaxgpError, match="not convex"):
        jaxgp.condition(jaxgp.RBF(), x, y, cauchy)
    with pytest.raises(jaxgp.JaxgpError, match="not convex"):
        jaxgp.dnn2gp(apply_fn, params, x, y, cauchy, prior_precision=1.0)
