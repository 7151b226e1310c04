"""The true posterior of a regression network with one hidden layer, by the No-U-Turn sampler.

Given the hidden layer, the network is a Bayesian linear model. So the read-out is integrated out
exactly, the sampler moves the hidden layer alone, and each of its draws gives a Gaussian
prediction. Their mixture is the posterior predictive. Nothing here uses jaxgp, which it judges.
"""

import functools
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.diagnostics import ess_bulk, rhat
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import erf


class Model(NamedTuple):
    """An erf network's σw² and σb², for the hidden layer and the read-out, and the noise."""

    weight_variance: tuple[float, float]
    bias_variance: tuple[float, float]
    noise_variance: float

    def features(self, position, x):
        """What multiplies standard normal read-out weights. `position` is standard normal too."""
        weights, biases = position[:-1], position[-1:]
        scale = jnp.sqrt(self.weight_variance[0] / x.shape[1])
        units = erf(scale * x @ weights + jnp.sqrt(self.bias_variance[0]) * biases)
        units *= jnp.sqrt(self.weight_variance[1] / units.shape[1])
        return jnp.hstack([units, jnp.full((len(x), 1), jnp.sqrt(self.bias_variance[1]))])

    def log_density(self, position, x, y):
        """log p(position, y), up to a constant."""
        design, y = (a / jnp.sqrt(self.noise_variance) for a in (self.features(position, x), y))
        return _log_marginal(design, y) - 0.5 * jnp.sum(position**2)

    def predict(self, position, x, y, new):
        """The mean and variance of f at new points, for one hidden layer."""
        design, y = (a / jnp.sqrt(self.noise_variance) for a in (self.features(position, x), y))
        features = self.features(position, new)
        if design.shape[1] < len(y):
            whiten = _whitener(design.T @ design)
            white = whiten(features.T)
            return whiten(design.T @ y) @ white, jnp.sum(white**2, 0)
        whiten = _whitener(design @ design.T)
        white = whiten(design @ features.T)
        return whiten(y) @ white, jnp.sum(features**2, 1) - jnp.sum(white**2, 0)


def _factor(gram):
    return jnp.linalg.cholesky(gram + jnp.eye(len(gram)))


def _whitener(gram):
    return functools.partial(solve_triangular, _factor(gram), lower=True)


@jax.custom_jvp
def _log_marginal(design, y):
    """log N(y | 0, I + Φ Φᵀ), up to a constant."""
    return _log_marginal_and_slopes(design, y)[0]


@_log_marginal.defjvp
def _log_marginal_jvp(primals, tangents):
    value, *slopes = _log_marginal_and_slopes(*primals)
    return value, sum(map(jnp.vdot, slopes, tangents))


def _log_marginal_and_slopes(design, y):
    """From the smaller Gram matrix. The closed form halves the cost of differentiating a factor."""
    narrow = design.shape[1] < len(y)
    factor = _factor(design.T @ design if narrow else design @ design.T)
    solve = functools.partial(jax.scipy.linalg.cho_solve, (factor, True))
    solved = solve(design.T).T if narrow else solve(design)  # (I + Φ Φᵀ)⁻¹ Φ
    weights = y @ solved
    residual = y - design @ weights
    value = -0.5 * y @ residual - jnp.log(jnp.diag(factor)).sum()
    return value, jnp.outer(residual, weights) - solved, -residual


class Chains(NamedTuple):
    """Each array begins with (chains, draws)."""

    means: np.ndarray
    variances: np.ndarray
    divergent: np.ndarray
    leapfrogs: np.ndarray

    def moments(self, chains=slice(None)):
        """The mean and variance of f under the mixture."""
        means, variances = self.means[chains], self.variances[chains]
        return means.mean((0, 1)), means.var((0, 1)) + variances.mean((0, 1))

    def diagnostics(self):
        """The worst over all the predicted means and variances.

        Units can swap places and signs, so chains need not agree on the weights themselves.
        """
        predicted = np.concatenate([self.means, self.variances], -1)
        return {
            "R-hat": float(rhat(predicted).max()),
            "ESS": float(ess_bulk(predicted).min()),
            "divergences": int(self.divergent.sum()),
            "leapfrogs": float(self.leapfrogs.mean()),
        }


@functools.partial(jax.jit, static_argnames=("width", "warmup", "draws"))
def chain(key, model, x, y, new, *, width, warmup, draws):
    """One chain's part of `Chains`, started from a draw of the prior."""
    start_key, warmup_key, key = jax.random.split(key, 3)
    log_density = functools.partial(model.log_density, x=x, y=y)
    rate = 0.9 if width > 8 else 0.97  # few units make sharp bends, where longer steps diverge
    adaptation = blackjax.window_adaptation(blackjax.nuts, log_density, target_acceptance_rate=rate)
    start = jax.random.normal(start_key, (x.shape[1] + 1, width))
    (state, settings), _ = adaptation.run(warmup_key, start, warmup)
    sampler = blackjax.nuts(log_density, **settings)

    def step(state, key):
        state, info = sampler.step(key, state)
        prediction = model.predict(state.position, x, y, new)
        return state, (*prediction, info.is_divergent, info.num_integration_steps)

    return jax.lax.scan(step, state, jax.random.split(key, draws))[1]
