"""A network linearised in its weights, and the sums over data that define its posterior."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.jacobians import structured
from jaxgp.jacobians.blocks import Jacobian
from jaxgp.jacobians.network import Network
from jaxgp.jacobians.prior import Prior
from jaxgp.kernels.finite import JacobianKernel
from jaxgp.linalg import backend, newton
from jaxgp.linalg.factor import einsum
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, compiled, pytree, take_rows

# Beyond this a tile's memory is mapped afresh in every call, which outweighs its larger products.
_CPU_TILE_BYTES = 2**26


@pytree
class LinearModel:
    """f(x) + J(x)·shift: the network linearised at its weights w*, and evaluated at w* + shift."""

    kernel: JacobianKernel
    prior_mean: PyTree
    shift: Array | None

    @property
    def network(self) -> Network:
        return self.kernel.network

    @compiled
    def prior(self) -> Prior:
        return Prior.create(self.network, self.kernel.prior_precision, self.prior_mean)

    def weights(self) -> Array:
        return self.network.weights() + (0 if self.shift is None else self.shift)

    def __call__(self, x: PyTree) -> Array:
        if self.shift is None:
            return self.network(x)
        return jnp.add(*self.network.jvp(x, self.shift))

    def weighted_jacobian(self, batch: Batch) -> Jacobian:
        """Lᵀ J, whose Gram matrix is the batch's share of H."""
        return structured.jacobian(self.network, batch.x, batch.thin_root(self(batch.x)))

    def jacobian_and_loss(self, batch: Batch) -> tuple[Jacobian, tuple[Array, Array]]:
        """Lᵀ J, and with one more backward pass the batch's share of `loss_and_gradient`."""
        # Example by example, as the Jacobian runs it, so that XLA shares the forward pass.
        f = jax.vmap(self)(take_rows(batch.x, np.s_[:, None]))[:, 0]
        left = jnp.concatenate([batch.thin_root(f), batch.residual(f)[..., None]], -1)
        both = structured.jacobian(self.network, batch.x, left)
        gradient = both.of_outputs(slice(-1, None)).sum()
        return both.of_outputs(slice(-1)), (batch.loss(f), gradient)

    def row_limit(
        self, x: PyTree, *, passes: int = 0, jacobian: bool = False, extra: float = 0
    ) -> float:
        """The rows that fit the budget, each with its passes, a Jacobian and `extra` elements."""
        cost = structured.cost(self.network, x)
        elements = self.kernel.account(x).elements
        if backend.on_cpu() and not extra:
            # Each tile also reads and writes whole weight vectors, which its rows must outweigh.
            vectors = 8 * max(1, passes) * self.network.size
            elements = min(elements, max(_CPU_TILE_BYTES / self.network.dtype.itemsize, vectors))
        return elements / ((1 + 2 * passes) * cost.forward + jacobian * cost.structured + extra)

    def loss_and_gradient(self, data: Observations) -> tuple[Array, Array]:
        """Σ ℓ and Σ Jᵀr."""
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


def _loss_term(batch: Batch, model: LinearModel) -> tuple[Array, Array]:
    f = model(batch.x)
    return batch.loss(f), model.network.vjp(batch.x)[1](batch.residual(f))


def _product_term(batch: Batch, model: LinearModel, vectors: Array) -> Array:
    root, pull_fn = batch.root(model(batch.x)), model.network.vjp(batch.x)[1]

    def product(vector: Array) -> Any:
        pushed = einsum("nck,nc->nk", root, model.network.jvp(batch.x, vector)[1])
        return pull_fn(einsum("nck,nk->nc", root, pushed))

    return jax.vmap(product)(vectors)


def _line_term(batch: Batch, model: LinearModel, move: Array) -> Array:
    f, df = model(batch.x), model.network.jvp(batch.x, move)[1]
    return jax.vmap(lambda t: batch.loss(f + t * df))(newton.trial_lengths(f.dtype))


@jax.jit
def _line_penalties(model: LinearModel, move: Array) -> Array:
    penalty_fn = lambda t: model.prior().penalty(model.weights() + t * move)
    return jax.lax.map(penalty_fn, newton.trial_lengths(move.dtype))
