"""Derivatives that plain differentiation of the code would get wrong."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres

from jaxgp.errors import InputError

Operator = Callable[[Array], Array]


@jax.custom_jvp
def corrected(formula: Array, value: Array) -> Array:
    """`value`, with the derivatives of `formula`, from which it differs only by rounding."""
    return value


@corrected.defjvp
def _corrected_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return corrected(*primals), tangents[0]


def not_negative(formula: Array) -> Array:
    """A quantity that only rounding makes negative, clipped at zero.

    It keeps the derivatives of `formula`, which `jnp.maximum` would lose at zero.
    """
    return corrected(formula, jnp.maximum(formula, 0))


def safe_sqrt(x: Array, floor: float = 0.0) -> Array:
    """√x, and zero with a zero derivative up to `floor`."""
    small = x <= floor
    return jnp.where(small, 0, jnp.sqrt(jnp.where(small, 1, x)))


def safe_rsqrt(x: Array) -> Array:
    """1/√x, and zero at zero."""
    return jnp.where(x <= 0, 0, lax.rsqrt(jnp.where(x <= 0, 1, x)))


def linear_map(fn: Callable[[Any], Any], transposed_fn: Callable[[Any], Any], x: Any) -> Any:
    """`fn(x)`, whose gradients go back through `transposed_fn`. Neither may close over a tracer."""
    mapped = jax.custom_jvp(fn)

    @mapped.defjvp
    def rule(primals: Any, tangents: Any) -> Any:
        result = mapped(*primals)
        return result, jax.linear_transpose(transposed_fn, result)(*tangents)[0]

    return mapped(x)


def implicit_root(
    residual_fn: Operator,
    root: Array,
    solve_fn: Operator,
    transposed_fn: Operator | None = None,
    *,
    rough: bool = False,
) -> Array:
    """`root`, after one more Newton step, with all its derivatives in what `residual_fn` reads.

    Args:
        residual_fn: Is zero at `root`, which was found without derivatives.
        solve_fn: Multiplies by the inverse of its Jacobian there. It is never differentiated.
        transposed_fn: The same for the transpose, if the Jacobian is not symmetric.
        rough: Whether those two only approximate the inverse. They then precondition GMRES, and
            the root stays where it is.
    """

    def solved(near_fn: Operator, jacobian_fn: Operator, b: Array) -> Array:
        if not rough:
            return near_fn(b)
        size = jnp.linalg.norm(b) + jnp.finfo(b.dtype).tiny  # it has absolute thresholds too
        limits: Any = {"tol": jnp.finfo(b.dtype).eps ** 0.6, "restart": 30, "maxiter": 10}
        solution = gmres(jacobian_fn, b / size, M=near_fn, solve_method="incremental", **limits)
        return size * solution[0]

    def tangent_solve(jacobian_fn: Operator, b: Array) -> Array:
        return lax.custom_linear_solve(
            jacobian_fn,
            b,
            functools.partial(solved, solve_fn),
            transposed_fn and functools.partial(solved, transposed_fn),
            symmetric=transposed_fn is None,
        )

    step_fn = lambda fn, x: x if rough else x - solve_fn(fn(x))
    return lax.custom_root(residual_fn, root, step_fn, tangent_solve)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def first_order_only(value: Array, refusal: str) -> Array:
    """`value`, which may be differentiated once. A second time raises with `refusal`."""
    return value


@first_order_only.defjvp
def _first_order_jvp(refusal: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    @jax.custom_jvp
    def one(value: Array) -> Array:
        return jnp.ones_like(value)

    @one.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise InputError(refusal)

    return primals[0], one(primals[0]) * tangents[0]
