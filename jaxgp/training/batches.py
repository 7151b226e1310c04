"""The order in which a trainer sees its data: all at once, in minibatches, or from a stream.

A batch is a function of the step's number alone, so a resumed run sees what a whole one sees.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, frames, inputs
from jaxgp.errors import InputError
from jaxgp.likelihoods import Gaussian, Likelihood, require_likelihood
from jaxgp.linalg import sharding
from jaxgp.pytrees import PyTree, row_count, under_trace
from jaxgp.training.objective import Objective, map_objective, unplaced_objective

Draw: TypeAlias = tuple[Objective, np.ndarray | None]
"""An objective, and the rows of it that the compiled step is to take, or None for all."""


@dataclass(frozen=True)
class InMemory:
    """Arrays: whole if `size` is None, or else `size` rows at a time from shuffled epochs."""

    objective: Objective
    size: int | None = None
    seed: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return len(self.objective.y)

    @property
    def full_batch(self) -> bool:
        return self.size is None

    @property
    def per_epoch(self) -> int:
        return -(-self.count // (self.size or self.count))

    def draws(self, start: int) -> Iterator[Draw]:
        """Epochs are joined end to end, so every batch has one shape and no row is left out."""
        if self.size is None:
            yield from itertools.repeat((self.objective, None))
            return
        epoch, skip = divmod(start * self.size, self.count)
        queue = self._order(epoch)[skip:]
        while True:
            if len(queue) < self.size:
                epoch += 1
                queue = np.concatenate([queue, self._order(epoch)])
            yield self.objective, queue[: self.size]
            queue = queue[self.size :]

    def partition(self) -> Iterator[Draw]:
        """Every row once."""
        if self.size is None:
            return iter([(self.objective, None)])
        parts = np.array_split(np.arange(self.count, dtype=np.int32), self.per_epoch)
        return ((self.objective, rows) for rows in parts)

    def _order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([epoch, *self.seed]).permutation(self.count).astype(np.int32)


@dataclass(frozen=True)
class Stream:
    """A re-iterable of (x, y), in its own order. `objective` holds its first batch."""

    objective: Objective
    source: Iterable[Any]
    count: int
    per_epoch: int
    output_shape: tuple[int, ...]
    full_batch: ClassVar[bool] = False

    @classmethod
    def create(cls, source: Any, likelihood: Any, create_fn: Callable[..., Objective]) -> Self:
        pairs = read_batches(source)
        x, y = next(pairs, (None, None))
        if x is None:
            raise InputError("The iterable of batches is empty.")
        sizes = [row_count(x), *(row_count(later) for later, _ in pairs)]
        # Noise for each example is shaped by the whole stream, so it is fitted after counting.
        first = create_fn(x, y, Gaussian() if isinstance(likelihood, Gaussian) else likelihood)
        first = replace(first, x=checks.cast(first.x, first.network.dtype))
        shape = first.network.output_shape(first.x)
        likelihood = replace(likelihood, columns=first.likelihood.columns)
        likelihood = likelihood if isinstance(likelihood, Gaussian) else first.likelihood
        likelihood = likelihood.fitted_to((sum(sizes), *shape), first.network.dtype)
        return cls(replace(first, likelihood=likelihood), source, sum(sizes), len(sizes), shape)

    def draws(self, start: int) -> Iterator[Draw]:
        epochs = itertools.chain.from_iterable(self.partition() for _ in itertools.count())
        return itertools.islice(epochs, start % self.per_epoch, None)

    def partition(self) -> Iterator[Draw]:
        dtype, seen = self.objective.network.dtype, 0
        for x, y in read_batches(self.source):
            rows = row_count(x)
            likelihood = self.objective.likelihood.take(np.s_[seen : seen + rows])
            y = likelihood.targets(y, (rows, *self.output_shape), dtype)
            x, share = checks.cast(x, dtype), jnp.asarray(self.count / rows, dtype)
            yield replace(self.objective, x=x, y=y, likelihood=likelihood, share=share), None
            seen += rows
        if seen != self.count:
            raise InputError(
                f"The batches held {self.count} rows at first and {seen} in a later pass. Pass a "
                "list, or an object whose __iter__ starts afresh."
            )


class Spread:
    """The same batches, with the rows of each shared out over the devices of a mesh."""

    def __init__(self, inner: InMemory | Stream, mesh: Mesh) -> None:
        self.inner, self.mesh, self.objective = inner, sharding.flat_mesh(mesh), inner.objective
        self.count, self.per_epoch, self.full_batch = inner.count, inner.per_epoch, inner.full_batch
        self._whole = self.objective.spread(self.mesh) if self.full_batch else None

    def draws(self, start: int) -> Iterator[Draw]:
        return itertools.starmap(self._place, self.inner.draws(start))

    def partition(self) -> Iterator[Draw]:
        return itertools.starmap(self._place, self.inner.partition())

    def _place(self, objective: Objective, rows: np.ndarray | None) -> Draw:
        return self._whole or objective.take(rows).spread(self.mesh), None


Batches: TypeAlias = InMemory | Stream | Spread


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
    require_likelihood(likelihood)
    if under_trace(
        params, None if y is None else x, y, likelihood, key, prior_precision, prior_mean
    ):
        raise InputError(
            "A trainer loops on the host, so it cannot run inside jit, vmap or grad. Use its pure "
            "step there, such as jaxgp.training.map_step."
        )

    def create(x: PyTree, y: Any, likelihood: Likelihood) -> Objective:
        prior = {"prior_precision": prior_precision, "prior_mean": prior_mean}
        create_fn = map_objective if mesh is None else unplaced_objective
        return create_fn(apply_fn, params, x, y, likelihood, subset=subset, **prior)

    batches: InMemory | Stream
    if y is None:
        if batch_size is not None:
            raise InputError("batch_size is for arrays; an iterable of batches sets its own.")
        batches = Stream.create(x, likelihood, create)
    else:
        batches = _in_memory(create(x, y, likelihood), batch_size, key)
    return batches if mesh is None else Spread(batches, mesh)


def _in_memory(objective: Objective, batch_size: int | None, key: Array | None) -> InMemory:
    if batch_size is None or checks.require_count("batch_size", batch_size) >= len(objective.y):
        return InMemory(objective)
    if key is None:
        raise InputError("Minibatches are drawn at random: pass key=jax.random.key(seed).")
    return InMemory(objective, int(batch_size), tuple(jax.random.key_data(key).tolist()))


def read_batches(source: Any, columns: frames.Columns = None) -> Iterator[tuple[PyTree, Any]]:
    """The (x, y) pairs of a re-iterable, with x checked. Frames follow `columns`, or the first."""
    for index, (x, y) in enumerate(pairs_of(source)):
        name, columns = f"x of batch {index}", columns or frames.columns_of(x)
        yield inputs.training_inputs(frames.aligned(name, x, columns), y, name), y


def pairs_of(source: Any) -> Iterator[Any]:
    wanted = "With y=None, x must be a re-iterable of (x, y) batches, such as a list"
    if not isinstance(source, Iterable) or isinstance(source, Iterator | np.ndarray | Array):
        raise InputError(f"{wanted}, but it is a {type(source).__name__}.")
    for index, batch in enumerate(source):
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(f"{wanted}, but batch {index} is not a pair.")
        yield batch
