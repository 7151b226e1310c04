"""Training data as something to sum over, whether it is arrays or a stream of batches."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.kernels.base import require_alike
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg.tiling import slice_rows, sum_rows, tiles
from jaxgp.pytrees import PyTree, is_traced, pytree, row_count

Term = Callable[..., PyTree]
"""`term_fn(batch, *args)`, a batch's share of a sum. It is compiled by identity: define it once."""


@pytree
class Batch:
    """Prepared rows. `weight` is 0 for a row that another tile has counted, and otherwise 1."""

    x: PyTree
    y: Array
    likelihood: Likelihood
    weight: Array | None = None

    @property
    def rows(self) -> int:
        return len(self.y)

    @property
    def example(self) -> PyTree:
        """Inputs from which the shape of one can be read."""
        return self.x

    def weighted(self, values: Array) -> Array:
        if self.weight is None:
            return values
        return values * self.weight.astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1))

    def loss(self, f: Array) -> Array:
        return self.weighted(self.likelihood.nll(f, self.y)).sum()

    def residual(self, f: Array) -> Array:
        return self.weighted(self.likelihood.residual(f, self.y))

    def root(self, f: Array) -> Array:
        return self.weighted(self.likelihood.root(f, self.y))

    def whole(self) -> "Batch":
        return self

    def sum(self, term_fn: Term, *args: PyTree, limit: float) -> PyTree:
        """Σ `term_fn(tile, *args)` over tiles of at most `limit` rows.

        Outside a trace the tiles are called from Python: XLA's CPU loops run convolutions slower.
        """
        size, starts = tiles(self.rows, limit)
        if len(starts) == 1:
            return _term(term_fn, self, args)
        if is_traced(self, args):
            return _scanned_sum(term_fn, size, self, args)
        places = enumerate(starts.tolist())
        return _total(_tile_term(term_fn, size, self, at, k * size, args) for k, at in places)


@functools.partial(jax.jit, static_argnums=0)
def _term(term_fn: Term, batch: Batch, args: tuple[PyTree, ...]) -> PyTree:
    return term_fn(batch, *args)


def _rows_term(
    term_fn: Term, batch: Batch, rows: Array, fresh: Array, args: tuple[PyTree, ...]
) -> PyTree:
    x, y = slice_rows((batch.x, batch.y), rows[0], len(rows))
    weight = fresh if batch.weight is None else fresh & batch.weight[rows]
    return term_fn(Batch(x, y, batch.likelihood.take(rows), weight), *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tile_term(
    term_fn: Term, size: int, batch: Batch, start: int, first_new: int, args: Any
) -> PyTree:
    rows = start + jnp.arange(size)
    return _rows_term(term_fn, batch, rows, rows >= first_new, args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scanned_sum(term_fn: Term, size: int, batch: Batch, args: tuple[PyTree, ...]) -> PyTree:
    tile_fn = functools.partial(_rows_term, term_fn, batch, args=args)
    return sum_rows(tile_fn, jnp.arange(batch.rows), size)


@jax.jit
def _add(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, a, b)


def _total(terms: Iterable[PyTree]) -> PyTree:
    # Waiting for the previous sum keeps one tile in flight, so results never queue up in memory.
    return functools.reduce(lambda total, term: _add(jax.block_until_ready(total), term), terms)


@dataclass(frozen=True)
class Stream:
    """A re-iterable of (x, y) batches, read afresh on the host for every sum."""

    batches: Iterable[Any]
    likelihood: Likelihood
    example: PyTree
    output_shape: tuple[int, ...]
    dtype: Any
    rows: int

    def __iter__(self) -> Iterator[Batch]:
        seen = 0
        for x, y in read_batches(self.batches):
            require_alike({"the first batch": self.example, "x": x})
            n = row_count(x)
            y = self.likelihood.targets(y, (n, *self.output_shape), self.dtype)
            yield Batch(checks.cast(x, self.dtype), y, self.likelihood.take(slice(seen, seen + n)))
            seen += n
        if seen != self.rows:
            raise InputError(
                f"The batches held {self.rows} rows at first, and {seen} when read again."
            )

    def whole(self) -> Batch:
        x, y = jax.tree.map(lambda *parts: jnp.concatenate(parts), *((b.x, b.y) for b in self))
        return Batch(x, y, self.likelihood)

    def sum(self, term_fn: Term, *args: PyTree, limit: float) -> PyTree:
        return _total(batch.sum(term_fn, *args, limit=limit) for batch in self)


Observations = Batch | Stream


def read_batches(batches: Any) -> Iterator[tuple[PyTree, Any]]:
    """The (x, y) pairs of a re-iterable, with x checked."""
    if isinstance(batches, Iterator):
        raise InputError(
            "The batches are read several times, but a generator or iterator can be read once. Pass "
            "a list, or an object whose __iter__ starts afresh."
        )
    if hasattr(batches, "shape"):
        raise InputError("y is None, so x must be a re-iterable of (x, y) batches, not an array.")
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(
                f"Each batch must be a pair (x, y), but one is a {type(batch).__name__}."
            )
        yield checks.as_inputs("x", batch[0]), batch[1]


def survey(batches: Any) -> tuple[PyTree, int]:
    """The first batch's inputs and the number of rows in all."""
    first, rows = None, 0
    for x, _ in read_batches(batches):
        first, rows = x if first is None else first, rows + row_count(x)
    if first is None:
        raise InputError("x has no rows: the batches are empty.")
    return first, rows
