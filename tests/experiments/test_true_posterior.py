"""The sampler's model, against the network whose posterior it claims to be."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import jaxgp
from experiments import nuts
from tests.networks import normal

PRIOR = nuts.Model((3.0, 2.0), (1.5, 0.5), 0.1)
X, Y, NEW = normal(0, 6, 1), normal(1, 6), normal(2, 3, 1)


def readout_kernel(position, x):
    """From the jaxgp model with this hidden layer."""
    model = jaxgp.MLP((position.shape[1],), 1, "erf", *PRIOR[:2])
    params = model.init(jax.random.key(0), x)
    params["params"]["Dense_0"] = {"kernel": 3**0.5 * position[:1], "bias": 1.5**0.5 * position[1]}
    prior = jaxgp.matching_precision(model, params)
    kernel = jaxgp.jacobian_kernel(model.apply, params, prior_precision=prior, subset="last_layer")
    return np.asarray(kernel(x))


@pytest.mark.parametrize("width", [2, 9])  # fewer units than points, and more
def test_integrating_out_the_readout_gives_its_gp(width):
    position = np.asarray(normal(3, 2, width))
    k = readout_kernel(position, np.concatenate([X, NEW]))
    noisy, cross = k[:6, :6] + 0.1 * np.eye(6), k[:6, 6:]
    density = jax.jit(jax.value_and_grad(lambda position: PRIOR.log_density(position, X, Y)))
    value, slope = jax.device_get(density(position))
    expected = multivariate_normal(cov=noisy).logpdf(Y) - 0.5 * np.sum(position**2)
    assert value - 3 * np.log(2 * np.pi * 0.1) == pytest.approx(expected, rel=1e-10)
    step = 1e-6 * normal(4, 2, width)
    change = (density(position + step)[0] - density(position - step)[0]) / 2
    assert np.vdot(slope, step) == pytest.approx(float(change), rel=1e-6)

    mean, variance = jax.jit(PRIOR.predict)(position, X, Y, NEW)
    assert_allclose(mean, cross.T @ np.linalg.solve(noisy, Y), rtol=1e-9)
    assert_allclose(variance, np.diag(k[6:, 6:] - cross.T @ np.linalg.solve(noisy, cross)), 1e-9)


@pytest.mark.slow
def test_the_chains_of_one_unit_agree_with_quadrature():
    model = PRIOR._replace(noise_variance=1.0)
    run = lambda key: nuts.chain(key, model, X, Y, NEW, width=1, warmup=200, draws=2000)
    chains = nuts.Chains(
        *map(np.stack, zip(*map(run, jax.random.split(jax.random.key(0))), strict=True))
    )
    line = np.linspace(-6, 6, 101)
    grid = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2, 1)
    both = jax.jit(jax.vmap(lambda p: (model.log_density(p, X, Y), *model.predict(p, X, Y, NEW))))
    logs, means, variances = map(np.asarray, both(grid))
    weights = np.exp(logs) / np.exp(logs).sum()
    mean, spread = weights @ means, weights @ (means - weights @ means) ** 2

    with jax.numpy_rank_promotion("allow"):  # BlackJAX relies on it
        found = chains.diagnostics()
    assert found["R-hat"] < 1.02
    assert (np.abs(chains.moments()[0] - mean) < 4 * np.sqrt(spread / found["ESS"])).all()
    assert_allclose(chains.moments()[1], spread + weights @ variances, rtol=4 / found["ESS"] ** 0.5)
