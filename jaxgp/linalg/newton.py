"""Newton's method with a line search, for the mode of a convex objective."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgp.linalg.iterative import iterate

MAX_STEPS = 100
State = TypeVar("State")


def trial_lengths(dtype: DTypeLike) -> Array:
    """Step lengths 1, 1/2, … and 0, tried at once: the latent function is linear in the step."""
    return jnp.asarray(np.append(0.5 ** np.arange(30), 0), dtype)


class Proposal(NamedTuple):
    """A Newton step, the gain in nats that it promises, and the objective at each trial length."""

    move: Array
    gain: Array
    objectives: Array


def minimise(
    propose_fn: Callable[[State], Proposal],
    move_fn: Callable[[State, Array], State],
    start: State,
    dtype: DTypeLike,
) -> tuple[State, Array]:
    """The state at the minimum, and whether that was reached. It is not differentiable."""

    def step(carry: "tuple[_Progress, State]") -> "tuple[_Progress, State]":
        progress, state = carry
        move, gain, objectives = propose_fn(state)
        progress, length = progress.advance(gain, objectives)
        return progress, move_fn(state, length * move)

    progress, state = iterate(lambda carry: carry[0].going, step, (_Progress.start(dtype), start))
    return state, progress.converged


class _Progress(NamedTuple):
    """The state of a search. `decrement` is what its last full step promised to gain, in nats."""

    decrement: Array
    objective: Array
    steps: Array

    @classmethod
    def start(cls, dtype: DTypeLike) -> "_Progress":
        return cls(jnp.full((), jnp.inf, dtype), jnp.zeros((), dtype), jnp.int32(0))

    @property
    def converged(self) -> Array:
        """Convergence is quadratic, so the step after a promise this small ends at rounding."""
        return self.decrement <= rounding(self.objective)

    @property
    def going(self) -> Array:
        return (self.decrement > rounding(self.objective)) & (self.steps < MAX_STEPS)

    def advance(self, decrement: Array, objectives: Array) -> tuple["_Progress", Array]:
        """The next progress and the step to take, given the objective at each trial length."""
        lengths = trial_lengths(objectives.dtype)
        objectives = jnp.where(jnp.isnan(objectives), jnp.inf, objectives)
        # Near the mode the objectives differ by rounding alone, and the full step is right.
        best = jnp.argmax(objectives <= objectives.min() + rounding(objectives[-1]))
        return _Progress(decrement, objectives[best], self.steps + 1), lengths[best]


def rounding(objective: Array) -> Array:
    """A change of the objective that is too small to be seen."""
    return 16 * jnp.finfo(objective.dtype).eps * (1 + jnp.abs(objective))
