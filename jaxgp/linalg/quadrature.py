"""Integrals over Gaussians."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp, ndtr
from jax.scipy.stats import norm

from jaxgp.linalg.scalar import bisect
from jaxgp.linalg.tiling import isolated

_NODES = 256


def log_sum_exp(terms: Array) -> Array:
    """log Σ exp over the first axis, which stays finite however large the terms are.

    XLA may compute a term twice, for the largest and for the sum, and round it differently. Beside
    1e9 in float32 that difference alone overflows, so the terms are put in memory first.
    """
    return isolated(functools.partial(logsumexp, axis=0), lax.optimization_barrier(terms))


def log_expectation(loss_fn: Callable[[Array], Array], mean: Array, variance: Array) -> Array:
    """log E[exp(−loss(f))] for each element of f ~ N(mean, variance), and a convex loss.

    `loss_fn` acts on each element alone. The Gauss-Hermite nodes sit on the integrand's own peak,
    which for a large count is far narrower than the Gaussian.
    """
    scale = jnp.sqrt(variance)

    def energy(z: Array) -> Array:
        return loss_fn(mean + scale * z) + z**2 / 2

    slope_fn = jax.grad(lambda z: energy(z).sum())
    reach = jnp.minimum(jnp.abs(slope_fn(jnp.zeros_like(mean))), 1e4)
    peak = lax.stop_gradient(bisect(slope_fn, -reach, reach))
    width = lax.stop_gradient(lax.rsqrt(jax.grad(lambda z: slope_fn(z).sum())(peak)))
    nodes, weights = (jnp.asarray(a, mean.dtype) for a in np.polynomial.hermite_e.hermegauss(48))
    term_fn = lambda node, weight: jnp.log(weight) + node**2 / 2 - energy(peak + width * node)
    return log_sum_exp(jax.vmap(term_fn)(nodes, weights)) + jnp.log(width / math.sqrt(2 * np.pi))


@functools.cache
def normal_rule(size: int, least: int = _NODES) -> tuple[np.ndarray, np.ndarray]:
    """Nodes (k, size) and weights (k,) for a standard normal vector. Cubics come out exactly."""
    if size == 1:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES // 2)
        return nodes[weights > 1e-20, None], weights[weights > 1e-20] / weights.sum()
    from scipy.stats import qmc  # which is slow to import

    count = max(least, 1 << (4 * size).bit_length())
    half = qmc.MultivariateNormalQMC(np.zeros(size), seed=0).random(count // 2)
    values, vectors = np.linalg.eigh(half.T @ half / len(half))
    half = half @ (vectors / np.sqrt(values)) @ vectors.T
    return np.concatenate([half, -half]), np.full(count, 1 / count)


def normal_grid(reach: float, count: int, dtype: Any) -> tuple[Array, Array]:
    """Evenly spaced nodes for a standard normal, and the logs of their weights, each (count, 1, 1).

    They suit an integrand with a sharp step, which Gauss-Hermite nodes are too sparse for.
    """
    nodes = np.linspace(-reach, reach, count)[:, None, None]
    weights = np.exp(-(nodes**2) / 2)
    return jnp.asarray(nodes, dtype), jnp.asarray(np.log(weights / weights.sum()), dtype)


def expected_softplus(mean: Array, variance: Array) -> Array:
    """E log(1 + exp f) for Gaussian f, to about 1e-10 however wide that is.

    It is E max(f − l, 0) for a logistic l, which is a normal variable times twice a Kolmogorov one.
    Gauss-Hermite nodes would step over the bend of a wide f.
    """
    sizes, terms = np.exp(np.linspace(-1.6, 1.4, 32)), np.arange(1, 40)[:, None]
    squared = (terms * sizes) ** 2  # for the series of Kolmogorov's density, in the log of the size
    weights = ((-1) ** (terms + 1) * squared * np.exp(-2 * squared)).sum(0)
    squares, weights = (
        part.astype(mean.dtype).reshape(-1, *[1] * mean.ndim)
        for part in (4 * sizes**2, weights / weights.sum())
    )
    scale = jnp.sqrt(variance[None] + squares)
    z = mean[None] / scale
    return (weights * scale * (norm.pdf(z) + z * ndtr(z))).sum(0)
