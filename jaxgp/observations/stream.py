"""Batches that are read from the host, one after another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, frames, inputs
from jaxgp.errors import InputError
from jaxgp.likelihoods import Likelihood
from jaxgp.observations.batch import Batch, Term, total
from jaxgp.observations.shards import Shards
from jaxgp.pytrees import PyTree, join_rows, row_count, take_rows


@dataclass(frozen=True)
class Stream:
    """A re-iterable of (x, y) batches, read afresh for every sum.

    Attributes:
        sizes: The rows in each batch, when they were first counted.
        mesh: Devices over which each batch is spread, if any.
    """

    batches: Iterable[Any]
    likelihood: Likelihood
    example: PyTree
    output_shape: tuple[int, ...]
    dtype: Any
    sizes: tuple[int, ...]
    columns: frames.Columns
    mesh: Mesh | None = None

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    def __iter__(self) -> Iterator[Batch | Shards]:
        for first, batch in self._on_host():
            if self.mesh is not None:
                yield Shards.create(batch, self.mesh, self.dtype, first)
            else:
                numbers = jnp.asarray(np.arange(first, first + batch.rows, dtype=np.int32))
                yield replace(batch, x=checks.cast(batch.x, self.dtype), numbers=numbers)

    def constant(self) -> Self:
        return replace(self, likelihood=jax.lax.stop_gradient(self.likelihood))

    def whole(self) -> Batch:
        parts = ((checks.cast(batch.x, self.dtype), batch.y) for _, batch in self._on_host())
        x, y = join_rows(*parts)
        return Batch(x, y, self.likelihood, columns=self.columns)

    def inputs_at(self, numbers: Array) -> PyTree:
        """For ascending `numbers`."""
        wanted = np.asarray(numbers)
        parts = (
            take_rows(batch.x, wanted[(wanted >= first) & (wanted < first + batch.rows)] - first)
            for first, batch in self._on_host()
        )
        return checks.cast(jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts), self.dtype)

    def sum(self, term_fn: Term, *args: PyTree, limit: float) -> PyTree:
        return total(batch.sum(term_fn, *args, limit=limit) for batch in self)

    def _on_host(self) -> Iterator[tuple[int, Batch]]:
        """The number of each batch's first row, and the batch: checked, but not yet placed."""
        first = 0
        for x, y in _checked(self.batches, self.columns):
            inputs.require_alike({"the first batch": self.example, "x": x})
            rows = row_count(x)
            y = self.likelihood.targets(y, (rows, *self.output_shape), self.dtype)
            yield first, Batch(x, y, self.likelihood.take(slice(first, first + rows)))
            first += rows
        if first != self.rows:
            raise InputError(
                f"The batches held {self.rows} rows at first, and {first} when read again. Pass a "
                "list, or an object whose __iter__ starts afresh."
            )


def survey(batches: Any, columns: frames.Columns = None) -> tuple[PyTree, Any, tuple[int, ...]]:
    """From one pass: the first batch's inputs and targets as they were given, and every size."""
    first, sizes = None, []
    for index, pair in enumerate(_pairs(batches)):
        first = first or pair
        columns = columns or frames.columns_of(pair[0])
        sizes.append(row_count(_inputs_of(index, pair, columns)))
    if first is None:
        raise InputError("x has no rows: the batches are empty.")
    return first[0], first[1], tuple(sizes)


def _checked(batches: Any, columns: frames.Columns) -> Iterator[tuple[PyTree, Any]]:
    for index, pair in enumerate(_pairs(batches)):
        yield _inputs_of(index, pair, columns), pair[1]


def _inputs_of(index: int, pair: Any, columns: frames.Columns) -> PyTree:
    name = f"x of batch {index}"
    return inputs.training_inputs(frames.aligned(name, pair[0], columns), pair[1], name)


def _pairs(batches: Any) -> Iterator[Any]:
    wanted = "With y=None, x must be a re-iterable of (x, y) batches, such as a list"
    if not isinstance(batches, Iterable) or isinstance(batches, Iterator | np.ndarray | Array):
        raise InputError(f"{wanted}, but it is a {type(batches).__name__}.")
    for index, batch in enumerate(batches):
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(f"{wanted}, but batch {index} is not a pair.")
        yield batch
