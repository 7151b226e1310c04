"""The order in which a trainer sees its data: all at once, in minibatches, or from a stream.

A batch is a function of the step's number alone, so a resumed run sees what a whole one sees.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.jacobians import structured
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg import sharding
from jaxgp.linalg.tiling import DEFAULT_MEMORY_BUDGET
from jaxgp.observations import Stream, placed
from jaxgp.pytrees import PyTree, under_trace
from jaxgp.training.objective import Objective, read_problem

Draw: TypeAlias = tuple[Objective, np.ndarray | None]
"""An objective, and the rows of it that the compiled step is to take, or None for all."""


@dataclass(frozen=True)
class InMemory:
    """Arrays: whole if `size` is None, or else `size` rows at a time from shuffled epochs.

    With a `mesh`, minibatches are taken on the host and then shared out over its devices.
    """

    objective: Objective
    size: int | None = None
    seed: tuple[int, ...] = ()
    mesh: Mesh | None = None

    @property
    def count(self) -> int:
        return len(self.objective.y)

    @property
    def full_batch(self) -> bool:
        return self.size is None

    @property
    def per_epoch(self) -> int:
        return -(-self.count // (self.size or self.count))

    def primed(self) -> Self:
        """With the work of any frozen backbone done once."""
        if self.mesh is not None:
            return self
        network, data = self.objective.network, self.objective.data
        x = structured.primed(network, data.x, DEFAULT_MEMORY_BUDGET / network.dtype.itemsize)
        return replace(self, objective=replace(self.objective, data=replace(data, x=x)))

    def draws(self, start: int) -> Iterator[Draw]:
        """Epochs are joined end to end, so every batch has one shape and no row is left out."""
        if self.size is None:
            yield from itertools.repeat(self._whole)
            return
        epoch, skip = divmod(start * self.size, self.count)
        queue = self._order(epoch)[skip:]
        while True:
            if len(queue) < self.size:
                epoch += 1
                queue = np.concatenate([queue, self._order(epoch)])
            yield self._draw(queue[: self.size])
            queue = queue[self.size :]

    def partition(self) -> Iterator[Draw]:
        """Every row once."""
        if self.size is None:
            return iter([self._whole])
        parts = np.array_split(np.arange(self.count, dtype=np.int32), self.per_epoch)
        return map(self._draw, parts)

    @functools.cached_property
    def _whole(self) -> Draw:
        return self._draw(None)

    def _draw(self, rows: np.ndarray | None) -> Draw:
        if self.mesh is None:
            return self.objective, rows
        taken = self.objective.take(rows)
        return replace(taken, data=placed(taken.data, taken.network.dtype, self.mesh)), None

    def _order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([epoch, *self.seed]).permutation(self.count).astype(np.int32)


@dataclass(frozen=True)
class Streamed:
    """The batches of a stream, in their own order. `objective` holds the first."""

    objective: Objective
    stream: Stream
    full_batch: ClassVar[bool] = False

    @property
    def count(self) -> int:
        return self.stream.rows

    @property
    def per_epoch(self) -> int:
        return len(self.stream.sizes)

    @property
    def mesh(self) -> Mesh | None:
        return self.stream.mesh

    def primed(self) -> Self:
        return self

    def draws(self, start: int) -> Iterator[Draw]:
        epochs = itertools.chain.from_iterable(self.partition() for _ in itertools.count())
        return itertools.islice(epochs, start % self.per_epoch, None)

    def partition(self) -> Iterator[Draw]:
        for batch in self.stream:
            share = jnp.asarray(self.count / batch.rows, self.stream.dtype)
            yield replace(self.objective, data=batch, share=share), None


Batches: TypeAlias = InMemory | Streamed


def make_batches(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: Any,
    y: Any,
    likelihood: Likelihood,
    *,
    batch_size: int | None,
    key: Array | None,
    prior_precision: PyTree,
    prior_mean: PyTree,
    subset: Any,
    mesh: Mesh | None,
) -> Batches:
    """Check a trainer's arguments. With `y=None`, `x` is a re-iterable of (x, y)."""
    if under_trace(
        params, None if y is None else x, y, likelihood, key, prior_precision, prior_mean
    ):
        raise InputError(
            "A trainer loops on the host, so it cannot run inside jit, vmap or grad. Use its pure "
            "step there, such as jaxgp.training.map_step."
        )
    objective, data = read_problem(
        apply_fn, params, x, y, likelihood, prior_precision, prior_mean, subset
    )
    dtype, mesh = objective.network.dtype, None if mesh is None else sharding.flat_mesh(mesh)
    if isinstance(data, Stream):
        if batch_size is not None:
            raise InputError("batch_size is for arrays; an iterable of batches sets its own.")
        return Streamed(replace(objective, data=next(iter(data))), replace(data, mesh=mesh))
    objective = replace(objective, data=placed(data, dtype) if mesh is None else data)
    if batch_size is None or checks.require_count("batch_size", batch_size) >= data.rows:
        return InMemory(objective, mesh=mesh)
    if key is None:
        raise InputError("Minibatches are drawn at random: pass key=jax.random.key(seed).")
    return InMemory(objective, int(batch_size), tuple(jax.random.key_data(key).tolist()), mesh)
