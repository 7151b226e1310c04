"""Batches that are read from the host, one after another."""

import math
from collections.abc import Callable, Iterable, Iterator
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
from jaxgp.observations.batch import Batch, Term, joined_rows, total
from jaxgp.observations.shards import Shards
from jaxgp.pytrees import PyTree, join_rows, row_count, take_rows

Shapes = tuple[tuple[PyTree, float], ...]
"""One example of each shape, and the total weight of the rows that have that shape."""


@dataclass(frozen=True)
class Stream:
    """A re-iterable of (x, y) or (x, y, weights) batches, read afresh for every sum.

    Attributes:
        example: Some inputs of the largest shape.
        shape_fn: The shape of one example's outputs, from a batch of cast inputs.
        sizes, shapes: The rows in each batch and their `Shapes`, as `survey` found them.
        mesh: Devices over which each batch is spread, if any.
    """

    batches: Iterable[Any]
    likelihood: Likelihood
    example: PyTree
    shape_fn: Callable[[PyTree], tuple[int, ...]]
    dtype: Any
    sizes: tuple[int, ...]
    shapes: Shapes
    columns: frames.Columns
    mesh: Mesh | None = None

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    @property
    def ragged(self) -> bool:
        return len(self.shapes) > 1

    def output_shape(self, x: PyTree) -> tuple[int, ...]:
        return self.shape_fn(checks.cast(take_rows(x, slice(1)), self.dtype))

    def output_count(self) -> float:
        """The outputs of all the rows together, each counted by its weight."""
        return sum(rows * math.prod(self.output_shape(x)) for x, rows in self.shapes)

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
        self._require_one_shape("as one array", "Pad all the batches to one length.")
        return replace(self.parts()[0], numbers=None)

    def parts(self) -> list[Batch]:
        """All the rows, as one batch for each shape of example."""
        groups: dict[str, list[Batch]] = {}
        for first, batch in self._on_host():
            numbers: Any = np.arange(first, first + batch.rows, dtype=np.int32)
            batch = replace(batch, x=checks.cast(batch.x, self.dtype), numbers=numbers)
            groups.setdefault(str(inputs.example_shapes(batch.x)), []).append(batch)
        parts = []
        for group in groups.values():
            x, y, weights = joined_rows(*group)
            numbers = join_rows(*(batch.numbers for batch in group))
            likelihood = self.likelihood._take(numbers)
            parts.append(Batch(x, y, likelihood, None, numbers, self.columns, weights))
        return parts

    def _require_one_shape(self, purpose: str, remedy: str) -> None:
        if self.ragged:
            raise InputError(
                f"This needs rows {purpose}, but the batches differ in shape. {remedy}"
            )

    def inputs_at(self, numbers: Array) -> PyTree:
        """For ascending `numbers`."""
        self._require_one_shape("to pick from", "Pass the inducing inputs themselves.")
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
        first, usual = 0, self.output_shape(self.example)
        for _, x, y, weights in _read(self.batches, self.columns):
            inputs.require_alike({"another batch": self.example, "x": x}, self.output_shape)
            rows, shape = row_count(x), self.output_shape(x) if self.ragged else usual
            likelihood = self.likelihood._take(slice(first, first + rows))
            if shape != usual:
                likelihood._fitted_to((rows, *shape), self.dtype)  # which may refuse them
            y = likelihood._targets(y, (rows, *shape), self.dtype)
            batch = Batch(x, y, likelihood).weighing(weights, self.dtype)
            batch.require_summable("batches")
            yield first, batch
            first += rows
        if first != self.rows:
            raise InputError(
                f"The batches held {self.rows} rows at first, and {first} when read again. Pass a "
                "list, or an object whose __iter__ starts afresh."
            )


def survey(
    batches: Any, columns: frames.Columns = None
) -> tuple[PyTree, Any, tuple[int, ...], Shapes]:
    """One pass over the batches.

    Returns x and y, as they were given, of the first batch with the largest examples; the rows in
    each batch; and their `Shapes`.
    """
    largest: Any = (-1, None, None)
    sizes = []
    shapes: dict[str, tuple[PyTree, float]] = {}
    for given, x, y, weights in _read(batches, columns):
        sizes.append(row_count(x))
        name = str(inputs.example_shapes(x))
        example, rows = shapes.get(name) or (take_rows(x, slice(1)), 0)
        shapes[name] = example, rows + (sizes[-1] if weights is None else float(weights.sum()))
        size = sum(leaf.size for leaf in jax.tree.leaves(example))
        largest = (size, given, y) if size > largest[0] else largest
    if not sizes:
        raise InputError("x has no rows: the batches are empty.")
    return largest[1], largest[2], tuple(sizes), tuple(shapes.values())


def _read(batches: Any, columns: frames.Columns) -> Iterator[tuple[PyTree, PyTree, Any, Any]]:
    """Each batch's x as it was given, its x checked, its y, and its weights or None.

    Frames are put in the order of `columns`, or else in that of the first frame.
    """
    wanted = "With y=None, x must be a re-iterable of (x, y) batches, such as a list"
    if not isinstance(batches, Iterable) or isinstance(batches, Iterator | np.ndarray | Array):
        raise InputError(f"{wanted}, but it is a {type(batches).__name__}.")
    for index, batch in enumerate(batches):
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise InputError(f"{wanted}, but batch {index} is not a pair.")
        (x, y, *third), name = batch, f"x of batch {index}"
        weights = checks.as_array(f"The weights of batch {index}", *third) if third else None
        if third and not checks.is_floating(weights):  # which may be a loader's row numbers
            raise InputError(
                f"{wanted}, but batch {index} is not a pair. A third part must be the rows' "
                "weights, as floating numbers."
            )
        columns = columns or frames.columns_of(x)
        yield x, inputs.training_inputs(frames.aligned(name, x, columns), y, name), y, weights
