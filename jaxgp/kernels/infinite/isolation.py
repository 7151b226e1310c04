"""Keep XLA's CPU compiler from fusing a computation with its neighbours."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def isolated(fn: Callable[..., Any], *arguments: Any) -> Any:
    """`fn(*arguments)`, reading its arguments from memory and writing its results there.

    A slice at a computed index, once fused into a loop over pairs, stops that loop from being
    vectorised, and a layer fused into a window is computed again for every tap. JAX 0.10 fuses
    through an optimisation barrier, but never into a conditional.
    """
    if jax.default_backend() != "cpu":
        return fn(*arguments)
    traced = jax.jit(fn)

    def never(*arguments: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, traced.eval_shape(*arguments))

    return lax.cond(lax.optimization_barrier(True), traced, never, *arguments)
