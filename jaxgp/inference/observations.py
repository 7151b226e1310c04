"""Training data as something to sum over: arrays, arrays spread over devices, or a stream."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, frames
from jaxgp.errors import InputError
from jaxgp.inputs import require_alike
from jaxgp.likelihoods import Gaussian, Likelihood
from jaxgp.linalg import sharding
from jaxgp.linalg.tiling import slice_rows, sum_rows, tiles
from jaxgp.pytrees import (
    PyTree,
    is_traced,
    join_rows,
    pytree,
    row_count,
    static,
    take_rows,
    under_trace,
)
from jaxgp.training.batches import pairs_of, read_batches

Term = Callable[..., PyTree]
"""`term_fn(batch, *args)`, a batch's share of a sum. It is compiled by identity: define it once."""


@pytree
class Batch:
    """Prepared rows.

    Attributes:
        fresh: False for a row that is padding, or that another tile has counted. None for all true.
        numbers: Each row's place in the whole data set. None for 0, 1, 2, …
    """

    x: PyTree
    y: Array
    likelihood: Likelihood
    fresh: Array | None = None
    numbers: Array | None = None

    @property
    def rows(self) -> int:
        return len(self.y)

    @property
    def example(self) -> PyTree:
        """Inputs from which the shape of one can be read."""
        return self.x

    def row_numbers(self) -> Array:
        return jnp.arange(self.rows, dtype=jnp.int32) if self.numbers is None else self.numbers

    def weighted(self, values: Array) -> Array:
        """`values`, with zeros in the rows that must not count."""
        if self.fresh is None:
            return values
        return values * self.fresh.astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1))

    def loss(self, f: Array) -> Array:
        return self.weighted(self.likelihood.nll(f, self.y)).sum()

    def residual(self, f: Array) -> Array:
        return self.weighted(self.likelihood.residual(f, self.y))

    def root(self, f: Array) -> Array:
        return self.weighted(self.likelihood.root(f, self.y))

    def thin_root(self, f: Array) -> Array:
        return self.weighted(self.likelihood.thin_root(f, self.y))

    def joined(self, other: "Batch") -> "Batch":
        x, y = join_rows((self.x, self.y), (other.x, other.y))
        return Batch(x, y, joined_likelihood(self.likelihood, self.rows, other))

    # What all observations have.

    def constant(self) -> Self:
        """These observations, passing no derivative."""
        return jax.lax.stop_gradient(self)

    def whole(self) -> "Batch":
        return self

    def inputs_at(self, numbers: Array) -> PyTree:
        return take_rows(self.x, numbers)

    def sum(self, term_fn: Term, *args: PyTree, limit: float) -> PyTree:
        """Σ `term_fn(tile, *args)` over tiles of at most `limit` rows.

        Outside a trace the tiles are called from Python: XLA's CPU loops run convolutions slower.
        """
        size, starts = tiles(self.rows, limit)
        if len(starts) == 1:
            return _term(term_fn, self, args)
        if under_trace(self, args):
            return _scanned_sum(term_fn, size, self, args)
        places = enumerate(starts.tolist())
        return _total(_tile_term(term_fn, size, self, at, k * size, args) for k, at in places)


def joined_likelihood(likelihood: Likelihood, rows: Any, new: Batch) -> Likelihood:
    """The likelihood of `rows` old examples and then the new ones."""
    if new.likelihood is likelihood or not isinstance(likelihood, Gaussian):
        return likelihood
    assert isinstance(new.likelihood, Gaussian)
    if likelihood.per_example:
        rows = len(likelihood.noise_variance)
    elif is_traced(rows):
        raise InputError(
            "New rows with a noise of their own need the number of old ones, which is traced here. "
            "Close over the posterior, or leave out likelihood=."
        )
    noises = [jnp.atleast_2d(part.noise_variance) for part in (likelihood, new.likelihood)]
    c = max(noise.shape[1] for noise in noises)
    parts = [
        jnp.broadcast_to(noise, (int(n), c))
        for noise, n in zip(noises, (rows, new.rows), strict=True)
    ]
    return replace(likelihood, noise_variance=jnp.concatenate(parts))


@functools.partial(jax.jit, static_argnums=0)
def _term(term_fn: Term, batch: Batch, args: tuple[PyTree, ...]) -> PyTree:
    return term_fn(batch, *args)


def _rows_term(term_fn: Term, batch: Batch, rows: Array, fresh: Array, args: Any) -> PyTree:
    x, y, numbers = slice_rows((batch.x, batch.y, batch.row_numbers()), rows[0], len(rows))
    fresh = fresh if batch.fresh is None else fresh & batch.fresh[rows]
    return term_fn(Batch(x, y, batch.likelihood.take(rows), fresh, numbers), *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tile_term(
    term_fn: Term, size: int, batch: Batch, start: int, first_new: int, args: Any
) -> PyTree:
    rows = start + jnp.arange(size)
    return _rows_term(term_fn, batch, rows, rows >= first_new, args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scanned_sum(term_fn: Term, size: int, batch: Batch, args: Any) -> PyTree:
    tile_fn = functools.partial(_rows_term, term_fn, batch, args=args)
    return sum_rows(tile_fn, jnp.arange(batch.rows), size)


@jax.jit
def _add(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, a, b)


def _total(terms: Iterable[PyTree]) -> PyTree:
    # Waiting for the previous sum keeps one tile in flight, so results never queue up in memory.
    return functools.reduce(lambda total, term: _add(jax.block_until_ready(total), term), terms)


@pytree
class Shards:
    """Rows spread over a flat mesh. Each device sums over its own, and the sums are then added."""

    x: PyTree
    y: Array
    numbers: Array
    likelihood: Likelihood
    first: int  #: the number of the first row
    example: PyTree
    rows: int = static()
    mesh: Mesh = static()

    @classmethod
    def create(
        cls, x: PyTree, y: Array, likelihood: Likelihood, mesh: Mesh, dtype: Any, first: int = 0
    ) -> Self:
        numbers = sharding.shard_rows(sharding.padded_rows(len(y), mesh), mesh, dtype)
        example = checks.cast(take_rows(x, slice(1)), dtype)
        x_shards, y_shards = sharding.shard_rows((x, y), mesh, dtype)
        return cls(x_shards, y_shards, numbers, likelihood, first, example, len(y), mesh)

    def constant(self) -> Self:
        return jax.lax.stop_gradient(self)

    def whole(self) -> Batch:
        x, y = self._gathered((self.x, self.y), np.arange(self.rows))
        return Batch(x, y, self.likelihood)

    def inputs_at(self, numbers: Array) -> PyTree:
        return self._gathered(self.x, numbers)

    def _gathered(self, tree: PyTree, numbers: Any) -> PyTree:
        return jax.jit(take_rows, out_shardings=jax.NamedSharding(self.mesh, sharding.WHOLE))(
            tree, numbers
        )

    def sum(self, term_fn: Term, *args: PyTree, limit: float) -> PyTree:
        return _sharded_sum(term_fn, tiles(len(self.y) // self.mesh.size, limit)[0], self, args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sharded_sum(term_fn: Term, size: int, shards: Shards, args: Any) -> PyTree:
    def own_sum(own: PyTree, likelihood: Likelihood, first: Array, args: Any) -> PyTree:
        x, y, numbers = own
        likelihood = likelihood.take(jnp.minimum(numbers, shards.rows - 1))
        batch = Batch(
            x, y, likelihood, numbers < shards.rows, numbers + first.astype(numbers.dtype)
        )
        return _scanned_sum(term_fn, size, batch, args)

    rows = shards.x, shards.y, shards.numbers
    return sharding.sum_shards(own_sum, shards.mesh, rows, shards.likelihood, shards.first, args)


@dataclass(frozen=True)
class Stream:
    """A re-iterable of (x, y) batches, read afresh on the host for every sum."""

    batches: Iterable[Any]
    likelihood: Likelihood
    example: PyTree
    output_shape: tuple[int, ...]
    dtype: Any
    rows: int
    mesh: Mesh | None = None
    columns: frames.Columns = None

    def _read(self) -> Iterator[tuple[PyTree, Array, Likelihood, int]]:
        seen = 0
        for x, y in read_batches(self.batches, self.columns):
            require_alike({"the first batch": self.example, "x": x})
            n = row_count(x)
            y = self.likelihood.targets(y, (n, *self.output_shape), self.dtype)
            yield x, y, self.likelihood.take(slice(seen, seen + n)), seen
            seen += n
        if seen != self.rows:
            raise InputError(
                f"The batches held {self.rows} rows at first, and {seen} when read again."
            )

    def __iter__(self) -> Iterator[Batch | Shards]:
        for x, y, likelihood, seen in self._read():
            if self.mesh is None:
                numbers = jnp.asarray(np.arange(seen, seen + len(y), dtype=np.int32))
                yield Batch(checks.cast(x, self.dtype), y, likelihood, None, numbers)
            else:
                yield Shards.create(x, y, likelihood, self.mesh, self.dtype, seen)

    def constant(self) -> Self:
        return replace(self, likelihood=jax.lax.stop_gradient(self.likelihood))

    def whole(self) -> Batch:
        x, y = join_rows(*((checks.cast(x, self.dtype), y) for x, y, _, _ in self._read()))
        return Batch(x, y, self.likelihood)

    def inputs_at(self, numbers: Array) -> PyTree:
        """For ascending `numbers`."""
        wanted = np.asarray(numbers)
        parts = (
            take_rows(x, wanted[(wanted >= seen) & (wanted < seen + len(y))] - seen)
            for x, y, _, seen in self._read()
        )
        return checks.cast(jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts), self.dtype)

    def sum(self, term_fn: Term, *args: PyTree, limit: float) -> PyTree:
        return _total(batch.sum(term_fn, *args, limit=limit) for batch in self)


Observations = Batch | Shards | Stream


def survey(batches: Any) -> tuple[PyTree, Any, int]:
    """The first batch's inputs and targets, as they were given, and the number of rows in all."""
    rows = sum(row_count(x) for x, _ in read_batches(batches))
    if not rows:
        raise InputError("x has no rows: the batches are empty.")
    x, y = next(pairs_of(batches))
    return x, y, rows


def probe(x: PyTree) -> PyTree:
    """A few rows of checked inputs, to stand for a batch that no one device may hold."""
    return take_rows(checks.as_inputs("x", x), slice(4))


def refuse_data(data: Any) -> None:
    if data is not None:
        raise InputError(
            "data is only for giving the training batches again, and this posterior holds its "
            "training data already. Leave it out; to add rows, use update."
        )
