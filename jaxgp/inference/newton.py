"""What the Newton searches for a mode share: the choice of step, and when to stop."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

MAX_STEPS = 100


def trial_lengths(dtype: DTypeLike) -> Array:
    """Step lengths 1, 1/2, … and 0, tried at once: the latent function is linear in the step."""
    return jnp.asarray(np.append(0.5 ** np.arange(30), 0), dtype)


class Progress(NamedTuple):
    """The state of a search. `decrement` is what its last full step promised to gain, in nats."""

    decrement: Array
    objective: Array
    steps: Array

    @classmethod
    def start(cls, dtype: DTypeLike) -> "Progress":
        return cls(jnp.full((), jnp.inf, dtype), jnp.zeros((), dtype), jnp.int32(0))

    @property
    def converged(self) -> Array:
        """Convergence is quadratic, so the step after a promise this small ends at rounding."""
        return self.decrement <= _rounding(self.objective)

    @property
    def going(self) -> Array:
        return (self.decrement > _rounding(self.objective)) & (self.steps < MAX_STEPS)

    def advance(self, decrement: Array, objectives: Array) -> tuple["Progress", Array]:
        """The next progress and the step to take, given the objective at each trial length."""
        lengths = trial_lengths(objectives.dtype)
        objectives = jnp.where(jnp.isnan(objectives), jnp.inf, objectives)
        # Near the mode the objectives differ by rounding alone, and the full step is right.
        best = jnp.argmax(objectives <= objectives.min() + _rounding(objectives[-1]))
        return Progress(decrement, objectives[best], self.steps + 1), lengths[best]


def _rounding(objective: Array) -> Array:
    return 16 * jnp.finfo(objective.dtype).eps * (1 + jnp.abs(objective))
