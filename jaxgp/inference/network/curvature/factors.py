"""One layer's two Kronecker factors: how they are summed, and their eigenbases."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.inference.network.curvature.base import Sizes
from jaxgp.jacobians import structured
from jaxgp.jacobians.blocks import Layer, Piecewise
from jaxgp.jacobians.tables import Lookup
from jaxgp.jacobians.weights import Leafwise
from jaxgp.linalg.factor import einsum, inner, matmul, outer_square
from jaxgp.linalg.spectral import after, eigh_psd, rayleigh_errors, without_repeats
from jaxgp.pytrees import pytree, static, under_trace
from jaxgp.tracing.discovery import Layout

_WIDE = 512  # inputs, from which A may be kept as the rows that it is the square of
_FEW_ROWS = 0.75  # as a share of the inputs
# The most units of a read-out that keep a whole G, which would be a c × c array.
_WHOLE_UNITS, _WHOLE_SAMPLED_UNITS = 4096, 1024


class Plan(NamedTuple):
    """How a layer's factors are held while they are summed.

    Attributes:
        rows: If not zero, A is RᵀR and these are the rows of R: one for each position of the data.
        counts: Whether A is a diagonal, as an embedding's is: how often each row is looked up.
        diagonal: Whether only the diagonal of G is kept.
    """

    layout: Layout
    rows: int
    counts: bool
    diagonal: bool

    @property
    def elements(self) -> int:
        i, o = self.layout.fan_in, self.layout.fan_out
        return i * (1 if self.counts else self.rows or i) + o * (1 if self.diagonal else o)

    def sums(
        self, layer: Layer, counted: Array, turns: int, numbers: Array, live: Array | None
    ) -> tuple[Array, Array]:
        """The share of some examples, which have those numbers and are `counted` so many times.

        Each of the `turns` adds an equal part of A.
        `live`, (n, t), marks the positions that are not padding. None stands for all.
        """
        a, b = layer.inputs, layer.gradients.reshape(-1, self.layout.fan_out)
        weights, t = counted[:, None] / turns, layer.positions
        each = 1 / t if live is None else live / live.sum(1, b.dtype, keepdims=True)
        if self.counts:
            shares = jnp.broadcast_to(weights * each, a.shape)
            inputs = jax.ops.segment_sum(shares.ravel(), a.ravel(), self.layout.fan_in)
        elif self.rows:
            places = jnp.zeros((self.rows // t, *a.shape[1:]), a.dtype)
            rows = a * jnp.sqrt(weights * each / turns)[..., None]
            inputs = places.at[numbers].add(rows).reshape(self.rows, -1)
        else:
            inputs = inner(a := jax.lax.collapse(a * jnp.sqrt(weights * each)[..., None], 0, 2), a)
        return inputs, (b**2).sum(0) if self.diagonal else inner(b, b)


def plans_for(sizes: Sizes, samples: int | None) -> tuple[Plan, ...]:
    """A plan for each layer. `samples` is `curvature_samples`."""
    network, x = sizes.network, sizes.example
    # The thin form has no derivative where inputs repeat, so it is not taken under a trace.
    thin = not sizes.ragged and not under_trace(network, x)
    widest = _WHOLE_SAMPLED_UNITS if samples else _WHOLE_UNITS
    readouts = {sizes.outputs, *network.output_shape(x)}
    return tuple(
        Plan(
            layer.layout,
            thin * _thin_rows(layer, sizes.rows, 0),
            isinstance(layer, Lookup),
            layer.layout.fan_out > widest and layer.layout.fan_out in readouts,
        )
        for layer in structured.cost(network, x).shapes.layers
    )


def _thin_rows(layer: Layer, examples: int, old: int) -> int:
    """The rows that so many examples add to the `old` ones, if all are few enough to keep; or 0."""
    rows, i = examples * layer.positions, layer.layout.fan_in
    return rows * (not isinstance(layer, Lookup) and i >= _WIDE and rows + old <= _FEW_ROWS * i)


@pytree
class Basis:
    """The eigenvectors of the two factors, as columns, and A's eigenvalues.

    Attributes:
        inputs: (i, r). With r < i, A is zero in all other directions. None for a diagonal.
        units: (o, o), or None for a diagonal.
        errors: The `rayleigh_errors` of A and of G. None if they were not kept.
    """

    inputs: Array | None
    units: Array | None
    input_values: Array
    layout: Layout = static()
    errors: tuple[Array, Array] | None = None

    @classmethod
    def of(cls, plan: Plan, inputs: Array, units: Array, rows: Array) -> tuple[Self, Piecewise]:
        """From the sums over so many rows. It gives the block's eigenvalues too."""
        layout, span = plan.layout, None
        if plan.rows:
            span, triangle = jnp.linalg.qr(inputs.T)
            inputs = outer_square(triangle)
        a, left, of_a = _decomposed(inputs / rows)
        g, right, of_g = _decomposed(after(a, units))
        a = a if left is None else without_repeats(a)
        left = left if span is None else _times(span, left)
        errors = None if of_a is None or of_g is None else (of_a, of_g)
        matrix = jnp.outer(jnp.pad(a, (layout.fan_in - len(a), 0)), g)
        values = {layout.weights: layout.to_flat(matrix)} | dict.fromkeys(layout.biases, g)
        return cls(left, right, a, layout, errors), values

    @property
    def rank(self) -> int:
        return len(self.input_values)

    @property
    def counts(self) -> bool:
        return self.inputs is None

    @property
    def thin(self) -> bool:
        return self.rank < self.layout.fan_in

    def plan(self, layer: Layer, examples: int, thin: bool) -> Plan:
        """The plan by which to sum that many further examples, to be added to these factors."""
        rows = thin * _thin_rows(layer, examples, self.rank)
        return Plan(self.layout, rows, self.counts, self.units is None)

    def plus(
        self, plan: Plan, sums: tuple[Array, Array], values: Leafwise, rows: Array
    ) -> tuple[Array, Array]:
        """`sums`, plus the sums over `rows` examples from which this basis and `values` came."""
        a, layout = self.input_values, self.layout
        g = self._kept(layout.weights.of(values))[a.argmax()] / jnp.where(a.max() > 0, a.max(), 1)
        g = layout.biases[0].of(values) if layout.biases else g
        units = sums[1] + _composed(self.units, g)
        if plan.rows and self.inputs is not None:
            return jnp.concatenate([(self.inputs * jnp.sqrt(rows * a)[None]).T, sums[0]]), units
        return sums[0] + _composed(self.inputs, rows * a), units

    def _kept(self, flat: Array) -> Array:
        """(r, o), from a value for each of the layer's weights."""
        return self.layout.to_matrix(flat)[-self.rank :]

    def aligned(self, layer: Layer, variances: Leafwise) -> list[Layer]:
        """The layer in this basis. Its variances are entered as those of new leaves."""
        layout, own = self.layout, self.layout.weights.of(variances)

        def entered(values: Array) -> int:
            variances[number := max(variances) + 1] = values
            return number

        def plain(rows: int, values: Array, bias: int | None) -> Layout:
            return Layout(entered(values), bias, (rows, layout.fan_out), (0, 1), layout.fan_out)

        bias = entered(layout.biases[0].of(variances)) if layout.biases else None
        a, b = _times(layer.inputs, self.inputs), _times(layer.gradients, self.units)
        inside = type(layer)(a, b, plain(self.rank, self._kept(own).ravel(), bias))
        if self.inputs is None or not self.thin:
            return [inside]
        prior = plain(layout.fan_in, layout.to_matrix(own)[0, 0], None)
        outside = layer.inputs - _times(a, self.inputs.T)
        return [inside, replace(layer, inputs=outside, layout=prior, merged=None)]

    def scaled(self, vectors: Leafwise, scales: Leafwise, *, white: bool) -> Piecewise:
        """The layer's part of (k, p) vectors, scaled along the eigenvectors."""
        layout, skipped = self.layout, white and not self.thin
        left, right = (None if m is None else m.T for m in (self.inputs, self.units))
        scale, given = layout.weights.of(scales), layout.weights.of(vectors)
        matrices = jax.vmap(layout.to_matrix)(given)
        inside = matrices if skipped else _times(matrices.mT, self.inputs).mT
        turned = _times(
            self._kept(scale)[None] * _times(inside, None if white else self.units), right
        )
        if self.thin:  # the rest of each vector has the prior's scale
            rest = layout.to_matrix(scale)[0, 0]
            matrices = rest * matrices + _times((turned - rest * inside).mT, left).mT
        else:
            matrices = _times(turned.mT, left).mT
        parts = {layout.weights: layout.to_flat(matrices)}
        for piece in layout.biases:
            rotated = _times(piece.of(vectors), None if white else self.units)
            parts[piece] = _times(piece.of(scales)[None] * rotated, right)
        return parts

    def error(self, values: Any, precision: Any, arrays: Any) -> Any:
        """The relative error of a variance, given this layer's flat eigenvalues and its prior.

        It is a mean over the eigenvectors: for inputs like the training ones, or for a random one.
        `arrays` is NumPy, or under a trace `jax.numpy`.
        """
        if self.errors is None:
            return 0.0
        values = self.layout.to_matrix(values)[-self.rank :].astype(float)
        a, g = values[:, -1], values[-1]
        positive_fn = lambda total: arrays.where(total > 0, total, 1)
        times_fn = np.einsum if arrays is np else einsum  # BLAS would leave its threads spinning

        def moved(spectrum: Any, vectors: Array | None, lost: Array) -> Any:
            squares = arrays.asarray(vectors) ** 2  # each entry of the factor was rounded as well
            shares = (spectrum / positive_fn(spectrum[-1])).astype(squares.dtype)
            entries = times_fn("i,ik->k", times_fn("ik,k->i", squares, shares), squares)
            return abs(arrays.asarray(lost)) + np.finfo(squares.dtype).eps * entries

        of_a, of_g = map(moved, (a, g), (self.inputs, self.units), self.errors)
        errors, variances = arrays.outer(of_a, g) + arrays.outer(a, of_g), 1 / (values + precision)
        seen, unseen = (values + errors) * variances, variances * g[None]
        means = ((w * errors * variances).sum() / positive_fn(w.sum()) for w in (seen, unseen))
        return arrays.maximum(*means)


def _decomposed(factor: Array) -> tuple[Array, Array | None, Array | None]:
    """The eigenvalues, the eigenvectors and the errors of a matrix, or of a diagonal."""
    if factor.ndim == 1:
        return factor, None, None
    values, vectors = eigh_psd(factor)
    return values, vectors, rayleigh_errors(factor, values, vectors)


def _composed(vectors: Array | None, values: Array) -> Array:
    return values if vectors is None else outer_square(vectors * jnp.sqrt(values)[None])


def _times(array: Array, matrix: Array | None) -> Array:
    """Along the last axis. None stands for the identity."""
    if matrix is None:
        return array
    return matmul(array.reshape(-1, len(matrix)), matrix).reshape(*array.shape[:-1], -1)
