"""A curvature that is diagonal in each layer's own eigenbasis."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.compiling import compiled_with
from jaxgp.errors import InputError
from jaxgp.inference.network.curvature.base import Sizes
from jaxgp.inference.network.curvature.diagonal import Diagonal
from jaxgp.inference.network.curvature.factors import Basis, Plan, plans_for
from jaxgp.inference.network.linearised import LinearModel, Loss
from jaxgp.jacobians import structured
from jaxgp.jacobians.blocks import Block, Explicit, Jacobian, Layer, Piecewise, joined
from jaxgp.jacobians.tables import Lookup
from jaxgp.jacobians.weights import Leafwise
from jaxgp.kernels.finite import warn_of_large, weight_variances
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg.rounding import LARGEST_ERROR
from jaxgp.linalg.spectral import after, few_threads
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, Static, is_traced, pytree, under_trace
from jaxgp.tracing.discovery import Piece


class _Sums(NamedTuple):
    factors: list[tuple[Array, Array]]  #: each layer's A and G, as its `Plan` says
    others: Piecewise  #: the diagonal for the other weights
    rows: Array  #: those with a target that is observed


@pytree
class Kronecker(Diagonal):
    """Each layer's block of H as A ⊗ G, and its bias's block as G.

    A is the mean of a aᵀ over examples and positions, and G the sum of b Λ bᵀ. In their eigenbases
    the block is diagonal, so the prior is added exactly and can change without new factors. Weights
    that belong to no layer, or to a tied or partly masked one, keep their exact diagonal.

    Padding adds nothing to H, so the mean leaves it out, as it does rows without any target.

    Attributes:
        bases: Each layer's factors. A new fit keeps to these layers, so that the two evidences
            can be compared.
        rows: The total weight of the rows that the mean is over.
    """

    bases: Any = None
    rows: Any = None
    name: ClassVar[str] = "kronecker"

    def _with_loss(self, model: LinearModel, data: Observations) -> tuple[Self, Loss]:
        plans = plans_for(Sizes.of(model, data), self.curvature_samples)
        if self.bases is None:
            _require_factors(model, data.example)
        else:
            own = {basis.layout.weights: basis.layout for basis in self.bases}
            kept = (plan for plan in plans if plan.layout.weights in own)
            plans = tuple(plan._replace(layout=own[plan.layout.weights]) for plan in kept)
        sums, loss = _sum(model, data, plans)
        return replace(self, precision=model.precision)._holding(plans, sums), loss

    def _holding(self, plans: tuple[Plan, ...], sums: _Sums) -> Self:
        with few_threads(jax.tree.leaves(sums.factors)):
            values, bases = jax.block_until_ready(_diagonalise(plans, sums))
        return replace(self, values=values, bases=bases, rows=sums.rows)

    def updated(self, model: LinearModel, new: Batch) -> Self:
        """The factors' sums are rebuilt from their eigendecompositions, and added to."""
        shapes = structured.cost(model.network, new.x).shapes
        layers = jax.eval_shape(lambda shapes: _divided(shapes, self.bases)[0], shapes)
        thin = not under_trace(model.network, new.x)
        pairs = zip(self.bases, layers, strict=True)
        plans = tuple(basis.plan(layer, new.rows, thin) for basis, layer in pairs)
        # Rows are laid side by side by their numbers, which must start at zero for that.
        sums = _sum(model, new, plans, first=new.row_numbers()[0])[0]
        return self._holding(plans, _with_old(plans, model, self, sums))

    def _whole_error(self, model: LinearModel) -> Array:
        """Found in NumPy outside a trace, since compiling it would take a second."""
        error, sizes = self._error(), model.network.sizes
        arrays: Any = jnp if is_traced(error, self) else np
        stops = np.cumsum(list(sizes.values()))[:-1]
        values, precision = (
            dict(zip(sizes, arrays.split(arrays.asarray(flat), stops), strict=True))
            for flat in (self.values, self.precision)
        )
        worst = 0.0
        for basis in self.bases:
            piece: Any = basis.layout.weights
            own = basis.error(piece.of(values), piece.of(precision)[0], arrays)
            worst = arrays.fmax(worst, own)
        return error + arrays.asarray(arrays.minimum(worst, LARGEST_ERROR), error.dtype)

    def elements(self, sizes: Sizes) -> float:
        factors = sum(plan.elements for plan in plans_for(sizes, self.curvature_samples))
        return super().elements(sizes) + 4.0 * factors

    def _aligned(self, model: LinearModel, x: PyTree) -> tuple[Jacobian, Leafwise]:
        jacobian, variances = super()._aligned(model, x)
        layers, blocks = _divided(jacobian, self.bases)
        for layer, basis in zip(layers, self.bases, strict=True):
            blocks += basis.aligned(layer, variances)
        return Jacobian(tuple(blocks)), variances

    def _scaled(self, model: LinearModel, vectors: Array, scale: Array, *, white: bool) -> Array:
        parts, scales = model.network.split(vectors), model.network.split(scale)
        done: Piecewise = {}
        for basis in self.bases:
            done |= basis.scaled(parts, scales, white=white)
        rest = parts.keys() - {piece.leaf for piece in done}
        return joined([done, {Piece(i): scales[i][None] * parts[i] for i in rest}])


def _require_factors(model: LinearModel, x: PyTree) -> None:
    """Refuse a prior that the factors cannot hold, and warn of large arrays that get none."""
    cost = structured.cost(model.network, x)
    variances = jax.eval_shape(weight_variances, model.kernel)
    if not all(layer.uniform(variances) for layer in cost.shapes.layers):
        raise InputError(
            'method="kronecker" needs one prior_precision for each layer\'s weights and one '
            'for its biases, but got an array. Use scalars, or method="diagonal".'
        )
    network = model.network
    factored = {leaf for layer in cost.shapes.layers for leaf in layer.layout[:2]}
    usual = lambda i: "partly masked" if i in network.indices else "an embedding tied to a read-out"
    reasons = {i: cost.dense.get(i, usual(i)) for i in network.sizes if i not in factored}
    warn_of_large(network, reasons, 'keep only their diagonal under method="kronecker"')


def _divided(jacobian: Jacobian, kept: Sequence[Plan | Basis]) -> tuple[list[Layer], list[Block]]:
    """The layers whose factors are `kept`, and all other blocks.

    The factors may be for fewer layers than the Jacobian has, or for fewer of their biases.
    """
    blocks = {block.piece: block for block in jacobian.blocks}

    def layer_of(one: Plan | Basis) -> Layer:
        block = blocks.pop(one.layout.weights)
        if one.counts and isinstance(block, Explicit):
            return Lookup.of_every_row(block, one.layout)
        if not isinstance(block, Layer):
            raise InputError(
                f"The weights of shape {one.layout.shape} have Kronecker factors, but for inputs "
                'of this shape they are not a layer. Pad the inputs, or use method="diagonal".'
            )
        return block

    layers, layouts = list(map(layer_of, kept)), [one.layout for one in kept]
    pairs = list(zip(layers, layouts, strict=True))
    loose = [bias for layer, layout in pairs if layout.bias is None for bias in layer.bias()]
    return [replace(layer, layout=layout) for layer, layout in pairs], [*blocks.values(), *loose]


def _sum(model: LinearModel, data: Observations, plans: tuple[Plan, ...], first: Any = 0) -> Any:
    """The `_Sums` and the loss of all the data, whose rows are numbered from `first`."""
    x, sums = data.example, sum(plan.elements for plan in plans)
    outputs = model.turns(x)[0]
    squared = len(plans) < sum(
        b.positions > 1 for b in structured.cost(model.network, x).shapes.blocks
    )
    limit = model.row_limit(x, outputs=outputs, squared=squared, sums=sums)
    return model.total(data, _term, Static(plans), first, limit=limit)


def _term(batch: Batch, model: LinearModel, plans: Static, first: Array) -> Any:
    """The batch's `_Sums`; and its loss and the gradient of that."""
    turns = model.turns(batch.x)[1]
    seen = jnp.asarray(batch.likelihood._observed(batch.y)).reshape(batch.rows, -1).any(1)
    counted = batch.weighted(seen.astype(model.network.dtype))

    def live_fn(jacobian: Jacobian) -> list[Array | None]:
        return _live(_divided(jacobian, plans.value)[0], batch.likelihood)

    # One turn has only some of the outputs, which may not reach every position.
    live = live_fn(model.mixed(batch)) if turns > 1 else None

    def term_fn(jacobian: Jacobian) -> _Sums:
        layers, others = _divided(jacobian, plans.value)
        factors = [
            plan.sums(layer, counted, turns, batch.row_numbers() - first, own)
            for plan, layer, own in zip(plans.value, layers, live or live_fn(jacobian), strict=True)
        ]
        squares = (block.squared_sum() for block in others)
        return _Sums(factors, functools.reduce(dict.__or__, squares, {}), counted.sum() / turns)

    return model.with_loss(batch, term_fn)


def _live(layers: list[Layer], likelihood: Likelihood) -> list[Array | None]:
    """For each layer, which of its positions are not padding, (n, t); or None for all.

    Padding is where the loss has no curvature, in any layer with that many positions. A network of
    convolutions with one label has none: its pixels that lose a max pool or a ReLU count as usual.
    """
    spread = [layer for layer in layers if layer.positions > 1]
    on_tokens = any(len(layer.layout.shape) == 2 for layer in spread)
    if not (on_tokens or getattr(likelihood, "per_position", False)):
        return [None] * len(layers)
    reached: dict[int, Any] = collections.defaultdict(bool)
    for layer in spread:
        reached[layer.positions] |= (layer.gradients != 0).any((1, 3))
    live = {t: some | ~some.any(1, keepdims=True) for t, some in reached.items()}
    return [live.get(layer.positions) for layer in layers]


@compiled_with(static_argnames="plans")
def _with_old(plans: tuple[Plan, ...], model: LinearModel, old: Kronecker, sums: _Sums) -> _Sums:
    """The `sums` of new rows, plus those from which `old` was made."""
    values = model.network.split(old.values)
    factors = [
        basis.plus(plan, added, values, old.rows)
        for basis, plan, added in zip(old.bases, plans, sums.factors, strict=True)
    ]
    others = {piece: added + piece.of(values) for piece, added in sums.others.items()}
    return _Sums(factors, others, sums.rows + old.rows)


@compiled_with(static_argnames="plans")
def _diagonalise(plans: tuple[Plan, ...], sums: _Sums) -> tuple[Array, tuple[Basis, ...]]:
    """The eigenvalues of the whole approximation, (p,), and each layer's eigenvectors."""
    found: list[tuple[Basis, Piecewise]] = []
    for plan, (inputs, units) in zip(plans, sums.factors, strict=True):
        if found:
            last, values = found[-1]
            inputs = after(values[last.layout.weights], inputs)
        found.append(Basis.of(plan, inputs, units, jnp.where(sums.rows > 0, sums.rows, 1)))
    return joined([sums.others, *(values for _, values in found)]), tuple(b for b, _ in found)
