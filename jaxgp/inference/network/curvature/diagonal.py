"""The diagonal of H."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.compiling import compiled
from jaxgp.inference.network.curvature.base import Curvature, white_noise
from jaxgp.inference.network.linearised import LinearModel, Loss
from jaxgp.jacobians import structured
from jaxgp.jacobians.blocks import Jacobian
from jaxgp.jacobians.weights import Leafwise
from jaxgp.linalg.tiling import pairwise
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, is_traced, one_row, pytree


@pytree
class Diagonal(Curvature):
    """The exact diagonal of H, at about the cost of c backward passes over the data.

    Attributes:
        values, precision: The diagonals of H and of Δ, (p,).
    """

    values: Any = None
    precision: Any = None
    name: ClassVar[str] = "diagonal"

    def fitted(self, model: LinearModel, data: Observations) -> Self:
        return self._with_loss(model, data)[0]

    def _with_loss(self, model: LinearModel, data: Observations) -> tuple[Self, Loss]:
        values, loss = diagonal_and_loss(model, data)
        return self.holding(model, values), loss

    def holding(self, model: LinearModel, values: Array) -> Self:
        """From the diagonal of H itself."""
        return replace(self, values=values, precision=model.precision)

    def updated(self, model: LinearModel, new: Batch) -> Self:
        return replace(self, values=self.values + diagonal_and_loss(model, new)[0])

    def determined(self) -> Array:
        """γ = tr(HΣ), the weights that the data determines. A diagonal counts too many."""
        return (self.values / (self.values + self.precision)).sum()

    def row_limit(self, model: LinearModel, x: PyTree, outputs: int) -> float:
        return model.row_limit(x, outputs=outputs)

    @compiled
    def log_det(self) -> Array:
        return jnp.log1p(self.values / self.precision).sum()

    def _error(self) -> Array:
        """Zero, or NaN where `log_det` would not be finite. NumPy finds that sooner."""
        arrays: Any = jnp if is_traced(self) else np
        with np.errstate(all="ignore"):
            return 0 * (arrays.asarray(self.values) / arrays.asarray(self.precision)).max()

    def rescaled(self, model: LinearModel, factor: Array) -> Self:
        return self.holding(model, factor * self.values)

    @compiled
    def solve(self, model: LinearModel, vectors: Array) -> Array:
        return self._scaled(model, vectors, 1 / (self.values + self.precision), white=False)

    def sample(self, model: LinearModel, key: Array, count: int) -> Array:
        scale = jax.lax.rsqrt(self.values + self.precision)
        return self._scaled(model, white_noise(model, key, count), scale, white=True)

    def marginals(self, model: LinearModel, x: PyTree) -> tuple[Array, None]:
        jacobian, variances = self._aligned(model, x)
        return jacobian.marginals(variances), None

    def joint(self, model: LinearModel, x1: PyTree, x2: PyTree) -> Array:
        def limit_fn(x: PyTree) -> float:
            pair = Jacobian.pair_size(*jax.eval_shape(self._aligned, model, one_row(x)))
            rows = self.row_limit(model, x, model.outputs(x))
            return min(rows, math.sqrt(model.row_limit(x, extra=pair)))

        def tile_fn(a: PyTree, b: PyTree) -> Array:
            (left, variances), (right, _) = self._aligned(model, a), self._aligned(model, b)
            return left.compact().gram(right.compact(), variances)

        return pairwise(tile_fn, x1, None if x2 is x1 else x2, min(map(limit_fn, (x1, x2))))

    def _aligned(self, model: LinearModel, x: PyTree) -> tuple[Jacobian, Leafwise]:
        """J in a basis in which Σ is diagonal, and that diagonal."""
        variances = model.network.split(1 / (self.values + self.precision))
        return structured.jacobian(model.network, x), variances

    def _scaled(self, model: LinearModel, vectors: Array, scale: Array, *, white: bool) -> Array:
        """Weight vectors, scaled in that basis. `white` noise looks alike in every basis."""
        return scale[None] * vectors


def diagonal_and_loss(model: LinearModel, data: Observations) -> tuple[Array, Loss]:
    """The diagonal of H, (p,), and from the same pass over the data the loss and its gradient."""
    limit = model.row_limit(data.example, outputs=model.turns(data.example)[0])
    return model.total(data, _term, limit=limit)


def _term(batch: Batch, model: LinearModel) -> PyTree:
    return model.with_loss(batch, Jacobian.squared_sum)
