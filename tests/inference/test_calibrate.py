import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxgp
from tests.inference.test_dnn2gp import fitted, line
from tests.marks import quick_only
from tests.networks import normal

KEY = jax.random.key(0)


def overconfident(method="full"):
    """Logits that are four times those from which the labels are drawn."""
    truth, x = normal(0, 3, 4), normal(1, 3200, 3)
    y = np.argmax(x @ truth + np.random.default_rng(2).gumbel(size=(len(x), 4)), 1)
    problem = lambda w, x: x @ w, 4 * truth, x[:200], y[:200], jaxgp.Categorical()
    return jaxgp.dnn2gp(*problem, prior_precision=1e4, method=method), x[200:], y[200:], truth


@pytest.mark.parametrize("method", quick_only(["full", "kronecker", "function"], "kronecker"))
def test_it_recovers_the_probabilities_that_made_the_labels(method):
    posterior, x, y, truth = overconfident(method)
    true = -special.log_softmax(x @ truth, 1)[np.arange(len(y)), y][1500:].mean()
    calibrated = jaxgp.calibrate(posterior, x[:1500], y[:1500])
    assert jaxgp.metrics.nll(posterior.predict(x[1500:]), y[1500:]) > 1.5 * true
    assert jaxgp.metrics.nll(calibrated.predict(x[1500:]), y[1500:]) < 1.02 * true
    assert_allclose(calibrated.log_evidence(), posterior.log_evidence())


def test_a_regression_gets_the_noise_and_variance_of_its_errors():
    batches = [([1.0, 2.0], [1.0, 2.0])]  # which are not given again
    posterior = jaxgp.dnn2gp(
        line, np.array(5 / 6), batches, None, jaxgp.Gaussian(), prior_precision=1.0, method="full"
    )
    x = 4 * normal(0, 20_000)
    y = 5 / 6 * x + np.sqrt(9 * x**2 / 6 + 0.25) * normal(1, 20_000)
    calibrated = jaxgp.calibrate(posterior, x, y)
    found = calibrated.calibration
    assert_allclose([found.variance, found.noise, found.temperature], [9, 0.25, 1], rtol=0.15)
    scale = np.sqrt(found.variance * x**2 / 6 + found.noise)
    assert_allclose(calibrated.predict(x).log_prob(y), stats.norm.logpdf(y, 5 / 6 * x, scale))
    known = jaxgp.calibrate(posterior, x, y, likelihood=jaxgp.Gaussian(0.25)).calibration
    assert_allclose([known.variance, known.noise], [9, 1], rtol=0.05)


def test_every_result_at_an_input_is_calibrated_alike():
    posterior, x, y, _ = overconfident()
    calibrated, new = jaxgp.calibrate(posterior, x[:500], y[:500]), x[:2]
    s, t = calibrated.calibration.variance, calibrated.calibration.temperature
    assert t > 1.5
    mean = np.asarray(posterior.predict(new).mean)
    assert_allclose(calibrated.predict(new).mean, mean / t)
    assert_allclose(calibrated.predict(new, variance=False).mean, mean / t)
    assert_allclose(calibrated.covariance(new), posterior.covariance(new) * s / t**2)
    assert_allclose(calibrated.influence(new), posterior.influence(new) / t)
    for draws_fn in (
        lambda one: one.sample(KEY, new)[0],
        lambda one: one.sample_functions(KEY)(new)[0],
        lambda one: one.sample_network(KEY, new)[0],
    ):
        assert_allclose(draws_fn(calibrated), (mean + s**0.5 * (draws_fn(posterior) - mean)) / t)
    assert calibrated.update(new, y[:2], refit=True).calibration.temperature == t
    assert jaxgp.tune(calibrated, grid={"prior_precision": [1e-9, 1, 1e9]}).calibration is None
    assert jaxgp.calibrate(calibrated, x[:500], y[:500]).calibration.temperature == t


@pytest.mark.parametrize("kind", quick_only(["bernoulli", "poisson", "categorical"], "poisson"))
def test_it_is_no_worse_on_the_rows_that_it_saw(kind):
    posterior, dense, x = fitted(kind)
    before, after = (
        jaxgp.metrics.nll(one.predict(x + 1), dense.y)
        for one in (posterior, jaxgp.calibrate(posterior, x + 1, dense.y))
    )
    assert after < before


def test_without_held_out_rows_it_goes_to_within_two_nats_of_the_best_left_out_fit():
    x = normal(0, 80, 2)
    posterior = jaxgp.condition(jaxgp.RBF(1.0, 100.0), x, x[:, 0] > 0, jaxgp.Bernoulli())
    left, sign = posterior.leave_one_out(), np.sign(x[:, 0])

    def loss(factor):
        return np.logaddexp(0, -sign * left.mean / np.sqrt(1 + factor * left.variance * np.pi / 8))

    factor = jaxgp.calibrate(posterior).calibration.variance
    best = min(loss(other).sum() for other in np.geomspace(1e-9, 10, 200))
    assert factor < 1
    assert_allclose(loss(factor).sum(), best + 2, atol=0.01)


def test_bad_input_is_named():
    posterior, x, y, _ = overconfident()
    with pytest.raises(jaxgp.InputError, match="takes a posterior"):
        jaxgp.calibrate(posterior.kernel, x, y)
    with pytest.raises(jaxgp.InputError, match="rows"):
        jaxgp.calibrate(posterior, x, y[:5])
    with pytest.raises(jaxgp.InputError, match="both x and y"):
        jaxgp.calibrate(posterior, x)
    with pytest.raises(jaxgp.InputError, match="host"):
        jax.jit(lambda: jaxgp.calibrate(posterior, x, y))()
