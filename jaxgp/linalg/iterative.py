"""Preconditioned conjugate gradients, for a matrix known only through its products.

`jax.scipy.sparse.linalg.cg` reports no residual and must be traced whole. This one reports its
residual and, outside a trace, steps from Python, so a product may stream data from the host.
"""

import time
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxgp.checks import known_false
from jaxgp.errors import ConvergenceWarning
from jaxgp.pytrees import is_traced, pytree

State = TypeVar("State")
Operator = Callable[[Array], Array]


def iterate(
    going_fn: Callable[[State], Array], step_fn: Callable[[State], State], state: State
) -> State:
    """A while loop: in Python for as long as the condition is concrete, then `lax.while_loop`."""
    while not is_traced(going := going_fn(state)):
        if not going:
            return state
        state = step_fn(state)
    return lax.while_loop(going_fn, step_fn, state)


def default_tolerance(dtype: DTypeLike) -> float:
    return 1e-10 if dtype == jnp.float64 else 1e-4


@pytree
class Convergence:
    """How an iterative solve ended.

    Attributes:
        residual: The largest ‖b − A x‖ / ‖b‖ over the right-hand sides.
    """

    residual: Array
    tolerance: Array
    iterations: Array

    @property
    def converged(self) -> Array:
        return self.residual <= self.tolerance

    def report(self, what: str, remedy: str) -> None:
        if known_false(self.converged):
            warnings.warn(
                f"{what} stopped at a relative residual of {float(self.residual):.2g} after "
                f"{int(self.iterations)} iterations, short of {float(self.tolerance):.2g}. {remedy}",
                ConvergenceWarning,
                stacklevel=4,
            )


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    energy: Array  # rᵀ M⁻¹ r
    relative: Array
    count: Array


def conjugate_gradients(
    product_fn: Operator,
    b: Array,
    *,
    precondition_fn: Operator = lambda residual: residual,
    tolerance: float | Array,
    max_iterations: int,
    seconds: float | None = None,
) -> tuple[Array, Convergence]:
    """Solve A x = b for each row of b, (k, size), with A symmetric positive definite.

    Both functions map (k, size) to (k, size). The solution is differentiated implicitly. `seconds`
    limits the wall time, outside a trace.
    """
    deadline = time.monotonic() + (seconds or float("inf"))

    def solve(product_fn: Operator, b: Array) -> tuple[Array, tuple[Array, Array]]:
        norms = jnp.linalg.norm(b, axis=1)

        def going(state: _State) -> Array:
            unfinished = _unfinished(state, tolerance, max_iterations)
            return unfinished & (time.monotonic() < deadline)

        def step(state: _State) -> _State:
            state = _advance(state, product_fn(state.direction), norms, tolerance)
            return _turn(state, precondition_fn(state.residual))

        state = iterate(going, step, _turn(_start(b, norms), precondition_fn(b)))
        # The recurrence drifts from the true residual in the last digits, so report the true one.
        residual = _relative(b - product_fn(state.solution), norms).max()
        return state.solution, (residual, state.count.astype(b.dtype))

    if is_traced(b):
        solution, (residual, count) = lax.custom_linear_solve(
            product_fn, b, solve, symmetric=True, has_aux=True
        )
    else:
        solution, (residual, count) = solve(product_fn, b)
    residual, count = lax.stop_gradient((residual, count))
    return solution, Convergence(residual, jnp.asarray(tolerance, b.dtype), count.astype(jnp.int32))


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(1, keepdims=True)


def _ratio(a: Array, b: Array) -> Array:
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


@jax.jit
def _relative(residual: Array, norms: Array) -> Array:
    return _ratio(jnp.linalg.norm(residual, axis=1), norms)


@jax.jit
def _start(b: Array, norms: Array) -> _State:
    zeros = jnp.zeros_like(b)
    return _State(zeros, b, zeros, zeros[:, :1], _relative(b, norms), jnp.int32(0))


@jax.jit
def _unfinished(state: _State, tolerance: Array, max_iterations: Array) -> Array:
    return (state.relative.max() > tolerance / 2) & (state.count < max_iterations)


@jax.jit
def _advance(state: _State, product: Array, norms: Array, tolerance: Array) -> _State:
    length = _ratio(state.energy, _dot(state.direction, product))
    length = jnp.where(state.relative[:, None] > tolerance / 100, length, 0)  # finished rows rest
    residual = state.residual - length * product
    return state._replace(
        solution=state.solution + length * state.direction,
        residual=residual,
        relative=_relative(residual, norms),
        count=state.count + 1,
    )


@jax.jit
def _turn(state: _State, preconditioned: Array) -> _State:
    energy = _dot(state.residual, preconditioned)
    direction = preconditioned + _ratio(energy, state.energy) * state.direction
    return state._replace(direction=direction, energy=energy)
