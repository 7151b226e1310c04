"""Rows spread over the devices of a mesh."""

import functools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, frames
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg import sharding
from jaxgp.linalg.tiling import tiles
from jaxgp.observations.batch import Batch, Term, scanned_sum
from jaxgp.pytrees import PyTree, pytree, static, take_rows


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
    columns: frames.Columns = static()
    weights: Array | None = None
    ragged: ClassVar[bool] = False

    @classmethod
    def create(cls, batch: Batch, mesh: Mesh, dtype: Any, first: int = 0) -> Self:
        """From a batch whose inputs may still be on the host."""
        batch.require_summable("a mesh")
        numbers = sharding.shard_rows(sharding.padded_rows(batch.rows, mesh), mesh, dtype)
        example = checks.cast(take_rows(batch.x, slice(4)), dtype)
        x, y, weights = sharding.shard_rows((batch.x, batch.y, batch.weights), mesh, dtype)
        layout = batch.rows, mesh, batch.columns
        return cls(x, y, numbers, batch.likelihood, first, example, *layout, weights)

    def copies(self) -> Any:
        return self.rows if self.weights is None else self.sum(Batch.copies, limit=math.inf)

    def constant(self) -> Self:
        return jax.lax.stop_gradient(self)

    def whole(self) -> Batch:
        x, y, weights = self._gathered((self.x, self.y, self.weights), np.arange(self.rows))
        return Batch(x, y, self.likelihood, columns=self.columns, weights=weights)

    def inputs_at(self, numbers: Array) -> PyTree:
        return self._gathered(self.x, numbers)

    def _gathered(self, tree: PyTree, numbers: Any) -> PyTree:
        # Explicit axes cannot index rows that are spread, so there they are gathered first.
        first_fn = sharding.gathered if self.mesh.explicit_axes else lambda tree, _: tree
        whole = jax.NamedSharding(self.mesh, sharding.WHOLE)
        take_fn = lambda tree, numbers: take_rows(first_fn(tree, self.mesh), numbers)
        return jax.jit(take_fn, out_shardings=whole)(tree, numbers)

    def sum(self, term_fn: Term, *args: PyTree, limit: float) -> PyTree:
        return _sharded_sum(term_fn, tiles(len(self.y) // self.mesh.size, limit)[0], self, args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sharded_sum(term_fn: Term, size: int, shards: Shards, args: Any) -> PyTree:
    def own_sum(own: PyTree, likelihood: Likelihood, first: Array, args: Any) -> PyTree:
        x, y, numbers, weights = own
        likelihood = likelihood._take(jnp.minimum(numbers, shards.rows - 1))
        fresh, numbers = numbers < shards.rows, numbers + first.astype(numbers.dtype)
        batch = Batch(x, y, likelihood, fresh, numbers, weights=weights)
        return scanned_sum(term_fn, size, batch, args)

    rows = shards.x, shards.y, shards.numbers, shards.weights
    return sharding.sum_shards(own_sum, shards.mesh, rows, shards.likelihood, shards.first, args)
