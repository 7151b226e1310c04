"""Root finding and Gaussian integrals in one dimension."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp


def bisect(fn: Callable[[Array], Array], lower: Array, upper: Array) -> Array:
    """Where an elementwise `fn` crosses zero, between a bound where it is negative and the other.

    The bounds say nothing of how that point moves, so it is differentiated implicitly.
    """
    lower, upper = lax.stop_gradient((lower, upper))

    def solve(fn: Callable[[Array], Array], _: Array) -> Array:
        def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bounds[0] + bounds[1]) / 2
            below = fn(middle) < 0
            return jnp.where(below, middle, bounds[0]), jnp.where(below, bounds[1], middle)

        return lax.fori_loop(0, 64, halve, (lower, upper))[0]

    def tangent_solve(line_fn: Callable[[Array], Array], b: Array) -> Array:
        slope = line_fn(jnp.ones_like(b))
        return b / jnp.where(slope == 0, jnp.inf, slope)

    return lax.custom_root(fn, lower, solve, tangent_solve)


def log_expectation(loss_fn: Callable[[Array], Array], mean: Array, variance: Array) -> Array:
    """log E[exp(−loss(f))] for f ~ N(mean, variance) and a convex loss.

    The Gauss-Hermite nodes sit on the integrand's own peak, which for a large count is far
    narrower than the Gaussian.
    """
    scale = jnp.sqrt(variance)

    def energy(z: Array) -> Array:
        return loss_fn(mean + scale * z) + z**2 / 2

    reach = jnp.minimum(jnp.abs(jax.grad(energy)(jnp.zeros_like(mean))), 1e4)
    peak = lax.stop_gradient(bisect(jax.grad(energy), -reach, reach))
    width = lax.stop_gradient(lax.rsqrt(jax.grad(jax.grad(energy))(peak)))
    nodes, weights = (jnp.asarray(a, mean.dtype) for a in np.polynomial.hermite_e.hermegauss(48))
    terms = jnp.log(weights) + nodes**2 / 2 - jax.vmap(energy)(peak + width * nodes)
    return logsumexp(terms) + jnp.log(width / np.sqrt(2 * np.pi).item())
