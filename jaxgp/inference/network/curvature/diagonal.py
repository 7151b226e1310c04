"""Curvatures that are diagonal: in the weights themselves, or in each layer's own eigenbasis."""

import math
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.errors import InputError
from jaxgp.inference.network.curvature.base import Curvature, Problem, white_noise
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.options import Options
from jaxgp.jacobians import structured
from jaxgp.jacobians.blocks import Explicit, Jacobian, Layer
from jaxgp.jacobians.network import Leafwise
from jaxgp.linalg.factor import LARGEST_DOUBT, inner_square, matmul, outer_square
from jaxgp.linalg.spectral import eigh_psd, rayleigh_errors, without_repeats
from jaxgp.linalg.tiling import pairwise
from jaxgp.observations import Batch, Observations, Term
from jaxgp.pytrees import PyTree, compiled, is_traced, one_row, pytree, static
from jaxgp.tracing.discovery import Layout


@pytree
class Diagonal(Curvature):
    """The exact diagonal of H, at about the cost of c backward passes over the data."""

    values: Array
    precision: Array

    @classmethod
    def fit(cls, model: LinearModel, data: Observations, options: Options) -> Self:
        return cls.fit_with_loss(model, data, options)[0]

    @classmethod
    def fit_with_loss(
        cls, model: LinearModel, data: Observations, options: Options
    ) -> tuple[Self, tuple[Array, Array]]:
        values, loss = _sum(_diagonal_term, model, data)
        return cls(values, model.prior().precision), loss

    def updated(self, model: LinearModel, new: Batch, rows: Array) -> Self:
        return replace(self, values=self.values + _sum(_diagonal_term, model, new)[0])

    @classmethod
    def elements(cls, problem: Problem, options: Options) -> float:
        return 8.0 * problem.network.size

    @compiled
    def log_det(self) -> Array:
        return jnp.log1p(self.values / self.precision).sum()

    def rescaled(self, model: LinearModel, factor: Array) -> Self:
        return replace(self, values=factor * self.values, precision=model.prior().precision)

    @compiled
    def solve(self, model: LinearModel, vectors: Array) -> Array:
        scaled = self._rotate(model, vectors, back=False) / (self.values + self.precision)[None]
        return self._rotate(model, scaled, back=True)

    def sample(self, model: LinearModel, key: Array, count: int) -> Array:
        scale = jax.lax.rsqrt(self.values + self.precision)
        return self._rotate(model, scale[None] * white_noise(model, key, count), back=True)

    def marginals(self, model: LinearModel, x: PyTree) -> tuple[Array, None]:
        return self._jacobian(model, x).marginals(self._variances(model)), None

    def joint(self, model: LinearModel, x: PyTree) -> Array:
        variances = self._variances(model)
        pair = jax.eval_shape(self._jacobian, model, one_row(x)).pair_size(variances)
        limit = min(model.row_limit(x, jacobian=True), math.sqrt(model.row_limit(x, extra=pair)))

        def tile_fn(a: PyTree, b: PyTree) -> Array:
            return (
                self._jacobian(model, a)
                .compact()
                .gram(self._jacobian(model, b).compact(), variances)
            )

        return pairwise(tile_fn, x, None, limit)

    def _variances(self, model: LinearModel) -> Leafwise:
        return model.network.split(1 / (self.values + self.precision))

    def _jacobian(self, model: LinearModel, x: PyTree) -> Jacobian:
        """J in the basis in which this curvature is diagonal."""
        return structured.jacobian(model.network, x)

    def _rotate(self, model: LinearModel, vectors: Array, *, back: bool) -> Array:
        """Weight vectors into that basis, or back."""
        return vectors


def _sum(term_fn: Term, model: LinearModel, data: Observations) -> PyTree:
    return data.sum(term_fn, model, limit=model.row_limit(data.example, jacobian=True))


def _diagonal_term(batch: Batch, model: LinearModel) -> PyTree:
    jacobian, loss = model.jacobian_and_loss(batch)
    return jacobian.squared_sum(), loss


@pytree
class Basis:
    """The eigenvectors of one layer's two Kronecker factors, as columns, and A's eigenvalues.

    Attributes:
        errors: The `rayleigh_errors` of A and of G. None in a file that did not keep them.
    """

    inputs: Array
    units: Array
    input_values: Array
    layout: Layout = static()
    errors: tuple[Array, Array] | None = None

    def doubt(self, values: np.ndarray, precision: float) -> float:
        """The relative error of a variance, given this layer's flat eigenvalues and its prior.

        It is a mean over the eigenvectors: for inputs like the training ones, or for a random one.
        """
        values = self.layout.to_matrix(values).astype(float)
        if self.errors is None or not values[-1, -1] > 0:
            return 0.0
        a, g = values[:, -1], values[-1]

        def moved(spectrum: np.ndarray, vectors: Array, lost: Array) -> np.ndarray:
            squares = np.asarray(vectors) ** 2  # each entry of the factor was rounded as well
            diagonal = squares @ (spectrum / spectrum[-1]).astype(squares.dtype)
            return np.abs(np.asarray(lost)) + np.finfo(squares.dtype).eps * (diagonal @ squares)

        of_a, of_g = map(moved, (a, g), (self.inputs, self.units), self.errors)
        errors, variances = np.outer(of_a, g) + np.outer(a, of_g), 1 / (values + precision)
        seen, unseen = (values + errors) * variances, variances * g[None]
        return max(np.vdot(w, errors * variances) / (w.sum() or 1) for w in (seen, unseen))


@pytree
class Kronecker(Diagonal):
    """Each dense or convolutional layer's block of H as A ⊗ G, and its bias's block as G.

    A is the mean of a aᵀ over examples and positions, and G the sum of b Λ bᵀ. In their eigenbases
    the block is diagonal, so the prior is added exactly and can change without new factors. Weights
    that belong to no such layer, or to a partly masked one, keep their exact diagonal.
    """

    bases: tuple[Basis, ...]

    @classmethod
    def fit_with_loss(
        cls, model: LinearModel, data: Observations, options: Options
    ) -> tuple[Self, tuple[Array, Array]]:
        shapes = structured.jacobian.eval_shape(model.network, one_row(data.example))
        variances = jax.eval_shape(type(model.kernel).weight_variances, model.kernel)
        if not all(layer.uniform(variances) for layer in shapes.layers):
            raise InputError(
                'method="kronecker" needs one prior_precision for each layer\'s weights and one '
                'for its biases, but got an array. Use scalars, or method="diagonal".'
            )
        sums, loss = _sum(_factor_term, model, data)
        layouts = tuple(layer.layout for layer in shapes.layers)
        values, bases = _diagonalise(layouts, model, *sums, data.rows)
        return cls(values, model.prior().precision, bases), loss

    @compiled
    def updated(self, model: LinearModel, new: Batch, rows: Array) -> Self:
        """The factors' sums are rebuilt from their eigendecompositions, and added to."""
        factors, others = _sum(_factor_term, model, new)[0]
        values = model.network.split(self.values)
        for k, basis in enumerate(self.bases):
            a, layout = basis.input_values, basis.layout
            g = layout.to_matrix(values[layout.weight])[-1] / jnp.where(a[-1] > 0, a[-1], 1)
            g = g if layout.bias is None else values[layout.bias]
            old = (
                outer_square(basis.inputs * jnp.sqrt(rows * a)[None]),
                outer_square(basis.units * jnp.sqrt(g)[None]),
            )
            factors[k] = factors[k][0] + old[0], factors[k][1] + old[1]
        others = {leaf: added + values[leaf] for leaf, added in others.items()}
        layouts = tuple(basis.layout for basis in self.bases)
        values, bases = _diagonalise(layouts, model, factors, others, rows + new.rows)
        return replace(self, values=values, bases=bases)

    def doubt(self, model: LinearModel) -> Array:
        """Found in NumPy, since only the host reports it and compiling it would take a second."""
        if is_traced(error := self.error):
            return error
        sizes = model.network.sizes
        starts = dict(zip(sizes, np.cumsum([0, *sizes.values()]), strict=False))
        values, precision, worst = np.asarray(self.values), np.asarray(self.precision), 0.0
        for basis in self.bases:
            start, size = starts[basis.layout.weight], sizes[basis.layout.weight]
            worst = max(worst, basis.doubt(values[start : start + size], precision[start]))
        return error + np.asarray(min(worst, LARGEST_DOUBT), error.dtype)

    @classmethod
    def elements(cls, problem: Problem, options: Options) -> float:
        layers = structured.jacobian.eval_shape(problem.network, one_row(problem.example)).layers
        sides = [array.shape[-1] for layer in layers for array in (layer.inputs, layer.gradients)]
        return super().elements(problem, options) + 4.0 * sum(side**2 for side in sides)

    def _jacobian(self, model: LinearModel, x: PyTree) -> Jacobian:
        jacobian = structured.jacobian(model.network, x)
        layers = [
            Layer(
                _times(layer.inputs, basis.inputs),
                _times(layer.gradients, basis.units),
                layer.layout,
            )
            for layer, basis in zip(jacobian.layers, self.bases, strict=True)
        ]
        return Jacobian((*layers, *(b for b in jacobian.blocks if isinstance(b, Explicit))))

    def _rotate(self, model: LinearModel, vectors: Array, *, back: bool) -> Array:
        parts = model.network.split(vectors)
        for basis in self.bases:
            left, right = (basis.inputs, basis.units.T) if back else (basis.inputs.T, basis.units)
            layout = basis.layout
            matrices = jax.vmap(layout.to_matrix)(parts[layout.weight])
            parts[layout.weight] = layout.to_flat(
                jax.vmap(matmul, (None, 0))(left, _times(matrices, right))
            )
            if layout.bias is not None:
                parts[layout.bias] = matmul(parts[layout.bias], right)
        return model.network.join(parts)


def _times(array: Array, matrix: Array) -> Array:
    return matmul(array.reshape(-1, len(matrix)), matrix).reshape(array.shape)


def _factor_term(batch: Batch, model: LinearModel) -> PyTree:
    """Each layer's two factors and the other weights' diagonal; and the loss and its gradient."""
    jacobian, loss = model.jacobian_and_loss(batch)

    def square(array: Array) -> Array:
        return inner_square(array.reshape(-1, array.shape[-1]))

    factors = [
        (square(batch.weighted(layer.inputs)) / layer.positions, square(layer.gradients))
        for layer in jacobian.layers
    ]
    others = (block.squared_sum() for block in jacobian.blocks if isinstance(block, Explicit))
    return (factors, {leaf: values for part in others for leaf, values in part.items()}), loss


@jax.jit(static_argnames="layouts")
def _diagonalise(
    layouts: tuple[Layout, ...],
    model: LinearModel,
    factors: list[tuple[Array, Array]],
    others: Leafwise,
    rows: int,
) -> tuple[Array, tuple[Basis, ...]]:
    values, bases = dict(others), []
    for layout, (inputs, units) in zip(layouts, factors, strict=True):
        inputs = inputs / rows
        (a, input_basis), (g, unit_basis) = eigh_psd(inputs), eigh_psd(units)
        errors = rayleigh_errors(inputs, a, input_basis), rayleigh_errors(units, g, unit_basis)
        a = without_repeats(a)
        values[layout.weight] = layout.to_flat(jnp.outer(a, g))
        if layout.bias is not None:
            values[layout.bias] = g
        bases.append(Basis(input_basis, unit_basis, a, layout, errors))
    return model.network.join(values), tuple(bases)
