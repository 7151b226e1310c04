"""Rows that are held as arrays, and sums over them a tile at a time."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import checks, frames
from jaxgp.compiling import compiled, compiled_with
from jaxgp.errors import InputError
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg.derivatives import safe_sqrt
from jaxgp.linalg.tiling import slice_rows, sum_rows, tiles
from jaxgp.pytrees import (
    PyTree,
    is_traced,
    join_rows,
    pytree,
    static,
    take_rows,
    under_trace,
)

Term = Callable[..., PyTree]
"""`term_fn(batch, *args)`, a batch's share of a sum. It is compiled by identity: define it once."""


@pytree
class Batch:
    """Training rows that are checked and cast: inputs x, flat targets y and their likelihood.

    Attributes:
        fresh: False for a row that is padding, or that another tile has counted. None for all true.
        numbers: Each row's place in the whole data set. None for 0, 1, 2, …
        columns: The names of x's columns, if it was a data frame.
        weights: How many copies each row stands for. None for one each.
        ragged: Whether examples differ in shape, as only those of a stream can.
    """

    x: PyTree
    y: Array
    likelihood: Likelihood
    fresh: Array | None = None
    numbers: Array | None = None
    columns: frames.Columns = static(default=None)
    weights: Array | None = None
    ragged: ClassVar[bool] = False

    @property
    def rows(self) -> int:
        return len(self.y)

    @property
    def count(self) -> Any:
        """The rows that count."""
        if self.fresh is None:
            return self.rows
        return self.fresh.sum() if is_traced(self.fresh) else int(np.asarray(self.fresh).sum())

    @property
    def example(self) -> PyTree:
        """Inputs from which the shape of one can be read."""
        return self.x

    def row_numbers(self) -> Array:
        return jnp.arange(self.rows, dtype=jnp.int32) if self.numbers is None else self.numbers

    def weighing(self, weights: Any, dtype: Any) -> Self:
        """With a user's `weights` for its rows, checked."""
        if weights is None:
            return self
        weights = checks.as_array("weights", weights)
        if weights.shape not in ((self.rows,), (self.rows, 1)):
            raise InputError(
                f"weights must hold a number for each of the {self.rows} rows, but has shape "
                f"{weights.shape}."
            )
        checks.require_positive("weights", weights, zero=True)
        weights = checks.as_reals(checks.positive_or_nan(weights.ravel()), dtype)
        return replace(self, weights=weights)

    def require_summable(self, what: str) -> None:
        """Refuse rows whose count and noise could not be told from the sums that `what` keeps."""
        self.likelihood._require_complete(self.y, what)
        if self.weights is not None and self.likelihood._per_example:
            raise InputError(
                f"Rows have both weights and a noise of their own, which {what} cannot take. "
                "Divide each row's noise by its weight instead."
            )

    def counted(self, values: Array) -> Array:
        """`values`, with zeros in the rows that are not `fresh`."""
        return _by_row(values, self.fresh)

    def weighted(self, values: Array) -> Array:
        """Each row's share of a sum, from that of one copy."""
        return _by_row(self.counted(values), self.weights)

    def rooted(self, values: Array) -> Array:
        """`weighted`, for values whose squares are summed."""
        roots = None if self.weights is None else safe_sqrt(self.weights)
        return _by_row(self.counted(values), roots)

    def copies(self) -> Any:
        """The rows that it stands for."""
        return self.count if self.weights is None else self.counted(self.weights).sum()

    def loss(self, f: Array) -> Array:
        return self.weighted(self.likelihood.nll(f, self.y)).sum()

    def residual(self, f: Array) -> Array:
        return self.weighted(self.likelihood._residual(f, self.y))

    def root(self, f: Array) -> Array:
        return self.rooted(self.likelihood.root(f, self.y))

    def root_times(self, f: Array, u: Array) -> Array:
        return self.rooted(self.likelihood._root_times(f, self.y, u))

    def joined(self, other: "Batch") -> "Batch":
        """These rows, followed by those of `other`."""
        x, y, weights = _joined(self, other)
        likelihood = self.likelihood._joined(self.rows, other.likelihood, other.rows)
        joined = replace(self, x=x, y=y, likelihood=likelihood._noting_gaps(y), weights=weights)
        if self.fresh is None:
            return joined
        fresh, numbers = _with_more(self.fresh, other.y)
        return replace(joined, fresh=fresh, numbers=numbers)

    def take(self, rows: Any) -> "Batch":
        x, y, weights = take_rows((self.x, self.y, self.weights), rows)
        return Batch(x, y, self.likelihood._take(rows), weights=weights)

    def row(self, k: Array) -> "Batch":
        """The targets of row k alone, which keeps its number and its weight."""
        fresh, numbers = take_rows((self.fresh, self.row_numbers()), k[None])
        return replace(replace(self, x=None).take(k[None]), fresh=fresh, numbers=numbers)

    # What all observations have.

    def constant(self) -> Self:
        """These observations, passing no derivative."""
        return jax.lax.stop_gradient(self)

    def whole(self) -> "Batch":
        """All the rows as one batch."""
        return self

    def inputs_at(self, numbers: Array) -> PyTree:
        """The inputs of the rows with those numbers."""
        return take_rows(self.x, numbers)

    def sum(self, term_fn: Term, *args: PyTree, limit: float) -> PyTree:
        """Σ `term_fn(tile, *args)` over tiles of at most `limit` rows.

        Outside a trace the tiles are called from Python: XLA's CPU loops run convolutions slower.
        """
        size, starts = tiles(self.rows, limit)
        if len(starts) == 1:
            return _term(term_fn, self, args)
        if under_trace(self, args):
            return scanned_sum(term_fn, size, self, args)
        # As NumPy's integers, since `compiled` counts the work again for each value of Python's.
        places = zip(starts, size * np.arange(len(starts)), strict=True)
        return total(_tile_term(term_fn, size, self, *place, args) for place in places)


def _by_row(values: Array, factors: Array | None) -> Array:
    if factors is None:
        return values
    return values * factors.astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1))


def joined_rows(*parts: Batch) -> tuple[PyTree, Array, Array | None]:
    """Their x, y and weights, one after another."""
    targets = parts[0].likelihood._in_one_form([part.y for part in parts])
    given = [part.weights for part in parts if part.weights is not None]
    weights = (
        jnp.ones(part.rows, given[0].dtype) if given and part.weights is None else part.weights
        for part in parts
    )
    return join_rows(*zip((part.x for part in parts), targets, weights, strict=True))


_joined = compiled(joined_rows)


@compiled
def _with_more(fresh: Array, y: Array) -> tuple[Array, Array]:
    fresh = jnp.concatenate([fresh, jnp.ones(len(y), bool)])
    return fresh, jnp.cumsum(fresh, dtype=jnp.int32) - 1


@compiled_with(static_argnums=0)
def _term(term_fn: Term, batch: Batch, args: tuple[PyTree, ...]) -> PyTree:
    return term_fn(batch, *args)


def _rows_term(term_fn: Term, batch: Batch, rows: Array, fresh: Array, args: Any) -> PyTree:
    """The term of one tile: some neighbouring `rows`, of which only the `fresh` ones count."""
    whole = batch.x, batch.y, batch.row_numbers(), batch.weights
    x, y, numbers, weights = slice_rows(whole, rows[0], len(rows))
    fresh = fresh if batch.fresh is None else fresh & batch.fresh[rows]
    return term_fn(
        Batch(x, y, batch.likelihood._take(rows), fresh, numbers, weights=weights), *args
    )


@compiled_with(static_argnums=(0, 1))
def _tile_term(
    term_fn: Term, size: int, batch: Batch, start: Any, first_new: Any, args: Any
) -> PyTree:
    rows = start + jnp.arange(size)
    return _rows_term(term_fn, batch, rows, rows >= first_new, args)


@compiled_with(static_argnums=(0, 1))
def scanned_sum(term_fn: Term, size: int, batch: Batch, args: Any) -> PyTree:
    """`Batch.sum` as one compiled loop."""
    tile_fn = functools.partial(_rows_term, term_fn, batch, args=args)
    return sum_rows(tile_fn, jnp.arange(batch.rows), size)


@jax.jit  # it runs for every tile, so it is worth optimising however small it is
def _add(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, a, b)


def total(terms: Iterable[PyTree]) -> PyTree:
    """Their sum. The next tile is queued before the host waits, so the device is never idle.

    Without the wait, every tile would be queued at once, each with a result in memory.
    """
    return functools.reduce(lambda so_far, term: _add(jax.block_until_ready(so_far), term), terms)
