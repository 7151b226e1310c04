"""Newton's method with a line search, for the mode of an objective."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgp.linalg.iterative import iterate

MAX_STEPS = 100
_MAX_ROUGH_STEPS = 2000
State = TypeVar("State")


def trial_lengths(dtype: DTypeLike) -> Array:
    """Step lengths 1, 1/2, … and 0, tried at once: the latent function is linear in the step."""
    return jnp.asarray(np.append(0.5 ** np.arange(30), 0), dtype)


class Proposal(NamedTuple):
    """A Newton step, the gain in nats that it promises, and the objective at each trial length."""

    move: Array
    gain: Array
    objectives: Array


class _Search(NamedTuple):
    state: Any
    gain: Array  #: what the last whole step promised, in nats
    objective: Array
    steps: Array


def minimise(
    propose_fn: Callable[[State], Proposal],
    move_fn: Callable[[State, Array], State],
    start: State,
    dtype: DTypeLike,
    rough: bool = False,
) -> tuple[State, Array]:
    """The state at the minimum, and whether that was reached. It is not differentiable.

    It stops after a step that promised no more than rounding hides. Convergence is quadratic, so
    that step ends at the minimum to full precision.

    Args:
        propose_fn: The Newton step from a state.
        move_fn: The state after a step, which is a multiple of the proposed one.
        rough: Whether the steps have another curvature than the Hessian. Convergence is then
            linear, so it takes more of them and ends with half of the digits.
    """
    most = _MAX_ROUGH_STEPS if rough else MAX_STEPS

    def going(search: _Search) -> Array:
        return (search.gain > rounding(search.objective)) & (search.steps < most)

    def step(search: _Search) -> _Search:
        move, gain, objectives = propose_fn(search.state)
        objectives = jnp.where(jnp.isnan(objectives), jnp.inf, objectives)
        # Near the mode the objectives differ by rounding alone, and the full step is right.
        best = jnp.argmax(objectives <= objectives.min() + rounding(objectives[-1]))
        state = move_fn(search.state, trial_lengths(objectives.dtype)[best] * move)
        return _Search(state, gain, objectives[best], search.steps + 1)

    first = _Search(start, jnp.full((), jnp.inf, dtype), jnp.zeros((), dtype), jnp.int32(0))
    last = iterate(going, step, first)
    return last.state, last.gain <= rounding(last.objective)


def rounding(objective: Array) -> Array:
    """A change of the objective that is too small to be seen."""
    return 16 * jnp.finfo(objective.dtype).eps * (1 + jnp.abs(objective))
