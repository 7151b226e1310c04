"""Root finding in one dimension."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def bisect(fn: Callable[[Array], Array], lower: Array, upper: Array, steps: int = 64) -> Array:
    """Where an elementwise `fn` crosses zero, between a bound where it is negative and the other.

    The bounds say nothing of how that point moves, so it is differentiated implicitly.
    """
    lower, upper = lax.stop_gradient((lower, upper))

    def solve(fn: Callable[[Array], Array], _: Array) -> Array:
        def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bounds[0] + bounds[1]) / 2
            below = fn(middle) < 0
            return jnp.where(below, middle, bounds[0]), jnp.where(below, bounds[1], middle)

        return lax.fori_loop(0, steps, halve, (lower, upper))[0]

    def tangent_solve(line_fn: Callable[[Array], Array], b: Array) -> Array:
        slope = line_fn(jnp.ones_like(b))
        return b / jnp.where(slope == 0, jnp.inf, slope)

    return lax.custom_root(fn, lower, solve, tangent_solve)
