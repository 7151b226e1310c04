"""A network linearised in its weights, and the sums over data that define its posterior."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.compiling import compiled, compiled_with
from jaxgp.jacobians import structured
from jaxgp.jacobians.blocks import Jacobian
from jaxgp.jacobians.network import Network
from jaxgp.jacobians.prior import Prior
from jaxgp.jacobians.view import MANY_OUTPUTS, OUTPUTS_A_TURN, View
from jaxgp.kernels import tiled
from jaxgp.kernels.finite import JacobianKernel
from jaxgp.linalg import backend, memory, newton
from jaxgp.linalg.tiling import isolated, sum_rows, tiles
from jaxgp.observations import Batch, Observations
from jaxgp.observations.batch import Term, scanned_sum
from jaxgp.pytrees import PyTree, Static, pytree, static

# Beyond this a tile's memory is mapped afresh in every call, which outweighs its larger products.
_CPU_TILE_BYTES = 2**25

Loss = tuple[Array, Array]
"""Σ ℓ, and its gradient Σ Jᵀr."""


@pytree
class Sampling:
    """H is estimated from `count` random directions an example, which follow from its number."""

    seed: Array
    count: int = static()

    def signs(self, rows: Array, columns: Array, outputs: int, dtype: Any) -> Array:
        """ε, (n, c, k), with E Σₖ εεᵀ = I. Signs vary less than normal numbers would."""
        key = jax.random.fold_in(jax.random.key(self.seed), 1)

        def draw_fn(row: Array, column: Array) -> Array:
            own = jax.random.fold_in(jax.random.fold_in(key, row), column)
            return jax.random.rademacher(own, (outputs,), dtype) / self.count**0.5

        return jax.vmap(jax.vmap(draw_fn, (None, 0), 1), (0, None))(rows, columns)


@pytree
class LinearModel:
    """f(x) + J(x)·shift: the network linearised at its weights w*, and evaluated at w* + shift.

    A curvature of your own needs `precision`, and `sum` or `curvature_products`.
    """

    kernel: JacobianKernel
    prior_mean: PyTree
    shift: Array | None
    sampling: Sampling | None = None

    @property
    def network(self) -> Network:
        return self.kernel.network

    @compiled
    def prior(self) -> Prior:
        return Prior.create(self.network, self.kernel.prior_precision, self.prior_mean)

    @property
    def precision(self) -> Array:
        """The diagonal of the prior's Δ, (p,). It is `inf` for a weight that is frozen."""
        return self.prior().precision

    def outputs(self, x: PyTree) -> int:
        """c, for examples like x."""
        return tiled.outputs(self.kernel, x)

    def account(self, x: PyTree) -> memory.Account:
        """The memory that tiles may take."""
        return tiled.account(self.kernel, x)

    def jacobian(self, x: PyTree) -> Array:
        """J(x), (m, c, p)."""
        return structured.jacobian(self.network, x).dense()

    def weights(self) -> Array:
        """w* + shift, (p,)."""
        return self.network.weights() + (0 if self.shift is None else self.shift)

    def __call__(self, x: PyTree) -> Array:
        """The linear model's outputs, (m, c)."""
        if self.shift is None:
            return self.network(x)
        return jnp.add(*self.network.jvp(x, self.shift))

    def primed(self, x: PyTree) -> PyTree:
        """x, with the work of any frozen backbone done once."""
        return structured.primed(self.network, x, self.account(x).elements)

    # H = Σ (LᵀJ)ᵀ(LᵀJ). Each column of L is a direction, which costs a backward pass.

    def directions(self, batch: Batch, f: Array, columns: Array | None = None) -> Array:
        """L, (n, c, k), or those of its columns; if it is sampled, L ε. Any beyond are zero."""
        if self.sampling is not None:
            count = self.sampling.count
            columns = jnp.arange(count, dtype=jnp.int32) if columns is None else columns
            u = self.sampling.signs(batch.row_numbers(), columns, f.shape[1], f.dtype)
            u = jnp.where(columns[None, None] < count, u, 0)
        elif columns is None:
            return batch.rooted(batch.likelihood._thin_root(f, batch.y))
        else:
            u = jax.nn.one_hot(columns, f.shape[1], dtype=f.dtype).T[None].repeat(len(f), 0)
        return jax.vmap(batch.root_times, (None, 2), 2)(f, u)

    def turns(self, x: PyTree) -> tuple[int, int]:
        """How many directions an example takes at once, and in how many turns."""
        cost = structured.cost(self.network, x)
        count = cost.outputs if self.sampling is None else self.sampling.count
        if self.sampling is None and count <= MANY_OUTPUTS:
            return count, 1
        size, starts = tiles(count, self.outputs_a_turn(x))
        return size, len(starts)

    def outputs_a_turn(self, x: PyTree) -> int:
        """How many of an example's many outputs have room for their Jacobians together."""
        cost = structured.cost(self.network, x)
        room = self.account(x).elements / (cost.structured(1, squared=True) - cost.fixed)
        return int(max(1, min(OUTPUTS_A_TURN, room / 2)))

    def sum(self, data: Observations, term_fn: Callable[..., PyTree], *settings: Any) -> PyTree:
        """Σ `term_fn(W, *settings)` over tiles of the data, for (k, p) arrays whose WᵀW sum to H.

        It is compiled for each `term_fn` and each value of the settings, so define that once.
        """
        size = self.turns(data.example)[0]
        extra = 3 * size * self.network.size
        limit = self.row_limit(data.example, outputs=size, squared=False, extra=extra)
        return data.sum(_rows_term, self, Static((term_fn, *settings)), limit=limit)

    def over_directions(self, batch: Batch, term_fn: Callable[[Jacobian], PyTree]) -> PyTree:
        """The sum of `term_fn(LᵀJ)` over the `turns`."""
        size, turns = self.turns(batch.x)

        def turn_fn(start: Array | None) -> PyTree:
            columns = None if start is None else start + jnp.arange(size, dtype=jnp.int32)
            return term_fn(self._pulled(batch, lambda one, f: self.directions(one, f, columns))[1])

        if turns == 1:
            return turn_fn(None)
        starts = size * jnp.arange(turns, dtype=jnp.int32)
        return sum_rows(lambda start, _: turn_fn(start[0]), starts, 1)

    def with_loss(self, batch: Batch, term_fn: Callable[[Jacobian], PyTree]) -> tuple[PyTree, Loss]:
        """`over_directions`, and with one more backward pass the batch's `loss_and_gradient`."""
        if self.turns(batch.x)[1] > 1:
            return self.over_directions(batch, term_fn), _loss_term(batch, self)

        def left_fn(batch: Batch, f: Array) -> Array:
            return jnp.concatenate([self.directions(batch, f), batch.residual(f)[..., None]], -1)

        f, both = self._pulled(batch, left_fn)
        parts = both.mapped(lambda a: a[:, :-1]), both.mapped(lambda a: a[:, -1:])
        # Each reader would otherwise compute the gradients again, fused into its own layout.
        sums, gradient = isolated(lambda root, residual: (term_fn(root), residual.sum()), *parts)
        return sums, (batch.loss(f), gradient)

    def total(self, data: Observations, term_fn: Term, *args: PyTree, limit: float) -> PyTree:
        """Σ `term_fn(tile, self, *args)`, in one loop that reuses its memory if that is as fast."""
        slow = structured.cost(self.network, x := data.example).convolves or self.turns(x)[1] > 1
        if slow or limit >= data.rows or not (isinstance(data, Batch) and backend.on_cpu()):
            return data.sum(term_fn, self, *args, limit=limit)
        return _looped_sum(term_fn, tiles(data.rows, limit)[0], data, (self, *args))

    def mixed(self, batch: Batch) -> Jacobian:
        """uᵀLᵀJ for one fixed, irregular u: zero only where it is in every direction."""

        def left_fn(batch: Batch, f: Array) -> Array:
            u = jnp.sin(jnp.arange(1, f.size + 1, dtype=f.dtype)).reshape(f.shape)
            return batch.root_times(f, u)[..., None]

        return self._pulled(batch, left_fn)[1]

    def _pulled(
        self, batch: Batch, left_fn: Callable[[Batch, Array], Array]
    ) -> tuple[Array, Jacobian]:
        """f, and UᵀJ from the same forward pass, for the (n, c, k) U = `left_fn(batch, f)`."""
        network, line = self.network, batch.likelihood._line(self.outputs(batch.x))
        moved = None if self.shift is None else network.jvp(batch.x, self.shift)[1]

        def row_fn(example: View, row: Array, f: Array) -> Array:
            if line is not None:
                return jnp.asarray(line[None], f.dtype)
            return left_fn(batch.row(row), (f if moved is None else f + moved[row])[None])[0].T

        f, jacobian = structured.pulled_back(network, batch.x, row_fn)
        f = f if moved is None else f + moved
        if line is None:
            return f, jacobian
        lengths = (left_fn(batch, f) * line.astype(f.dtype)[None, :, None]).sum(1)
        return f, jacobian.mapped(lambda a: a * jnp.expand_dims(lengths, range(2, a.ndim)))

    def row_limit(
        self,
        x: PyTree,
        *,
        passes: int = 0,
        outputs: int = 0,
        squared: bool = True,
        extra: float = 0,
        sums: float = 0,
    ) -> float:
        """The rows that fit the budget.

        Each has its passes, a Jacobian of so many outputs (see `Cost.structured`) and `extra`
        elements. `sums` are the elements that a tile adds to, beside weight vectors.
        """
        cost = structured.cost(self.network, x)
        elements = self.account(x).elements
        if backend.on_cpu() and not extra:
            # Each tile also reads and writes whole weight vectors, which its rows must outweigh.
            frozen = sum(map(jnp.size, self.network.frozen)) * (View.of(x).known is None)
            vectors = 8 * (max(1, passes) * self.network.size + frozen + sums)
            elements = min(elements, max(_CPU_TILE_BYTES / self.network.dtype.itemsize, vectors))
        jacobian = outputs and cost.structured(outputs, squared=squared)
        return elements / ((1 + 2 * passes) * cost.forward + jacobian + extra)

    def loss_and_gradient(self, data: Observations) -> Loss:
        return data.sum(_loss_term, self, limit=self.row_limit(data.example, passes=1))

    def gradient(self, loss_gradient: Array) -> Array:
        """g = Σ Jᵀr + Δw, with zeros for frozen weights."""
        prior = self.prior()
        return jnp.where(prior.free, loss_gradient, 0) + prior.gradient(self.weights())

    def curvature_products(self, data: Observations, vectors: Array) -> Array:
        """H v for each row v of (k, p), from one forward and one backward pass each."""
        limit = self.row_limit(data.example, passes=len(vectors))
        return data.sum(_product_term, self, vectors, limit=limit)

    def whitened_products(self, data: Observations, vectors: Array) -> Array:
        """(I + S H S) v, with S = Δ^(−1/2)."""
        scale = self.prior().scale[None]
        return vectors + scale * self.curvature_products(data, scale * vectors)

    def directional(self, x: PyTree, vectors: Array) -> Array:
        """J(x) v for each row of (k, p), as (k, m, c)."""
        pushed = self.network.push(x, vectors, self.row_limit(x, passes=len(vectors)))
        return jnp.moveaxis(pushed, 2, 0)

    def objectives_along(self, data: Observations, move: Array) -> Array:
        """The penalised loss at each of Newton's trial lengths along `move`."""
        losses = data.sum(_line_term, self, move, limit=self.row_limit(data.example, passes=2))
        return losses + _line_penalties(self, move)


@compiled_with(hasty=True, static_argnums=(0, 1))
def _looped_sum(term_fn: Term, size: int, batch: Batch, args: Any) -> PyTree:
    return scanned_sum(lambda *arguments: isolated(term_fn, *arguments), size, batch, args)


def _rows_term(batch: Batch, model: LinearModel, term: Static) -> PyTree:
    term_fn, *settings = term.value
    dense_fn = lambda jacobian: term_fn(jax.lax.collapse(jacobian.dense(), 0, 2), *settings)
    return model.over_directions(batch, dense_fn)


def _loss_term(batch: Batch, model: LinearModel) -> tuple[Array, Array]:
    f = model(batch.x)
    return batch.loss(f), model.network.vjp(batch.x)[1](batch.residual(f))


def _product_term(batch: Batch, model: LinearModel, vectors: Array) -> Array:
    f, pull_fn = model(batch.x), model.network.vjp(batch.x)[1]
    root_fn = lambda u: batch.root_times(f, u)
    transposed_fn = jax.vjp(root_fn, f)[1]

    def product(vector: Array) -> Any:
        return pull_fn(root_fn(*transposed_fn(model.network.jvp(batch.x, vector)[1])))

    return jax.vmap(product)(vectors)


def _line_term(batch: Batch, model: LinearModel, move: Array) -> Array:
    f, df = model(batch.x), model.network.jvp(batch.x, move)[1]
    return jax.vmap(lambda t: batch.loss(f + t * df))(newton.trial_lengths(f.dtype))


@compiled
def _line_penalties(model: LinearModel, move: Array) -> Array:
    penalty_fn = lambda t: model.prior().penalty(model.weights() + t * move)
    return jax.lax.map(penalty_fn, newton.trial_lengths(move.dtype))
