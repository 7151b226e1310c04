"""A Jacobian (n, c, p) held as blocks of columns, and the products that inference needs of it.

V stands for a diagonal covariance of the weights, given as a scalar or a vector for each leaf.
"""

import functools
import operator
from collections.abc import Iterable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxgp.jacobians.network import Leafwise
from jaxgp.linalg import backend
from jaxgp.linalg.factor import einsum, matmul
from jaxgp.linalg.tiling import isolated
from jaxgp.pytrees import pytree, static
from jaxgp.tracing.discovery import Layout

_FEW_OUTPUTS = 16


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def over_outputs(values: Array) -> Array:
    """The sum over axis 1. A CPU fuses a few additions with what they read, but no reduction."""
    if not backend.on_cpu() or values.shape[1] > _FEW_OUTPUTS:
        return values.sum(1)
    return _total(jnp.unstack(values, axis=1))


def _scaled(values: Array, variance: Array) -> Array:
    return values * variance.reshape((1,) * (values.ndim - 1) + (-1,))


@pytree
class Explicit:
    """One leaf's columns, written out as (n, c, size)."""

    values: Array
    leaf: int = static()

    def columns(self) -> Leafwise:
        return {self.leaf: self.values}

    def gram(self, other: "Explicit", variances: Leafwise, *, trace: bool) -> Array:
        a, b, variance = self.values, other.values, variances[self.leaf]
        a, factor = (_scaled(a, variance), 1) if variance.ndim else (a, variance)
        if trace:
            return factor * matmul(a.reshape(len(a), -1), b.reshape(len(b), -1).T)
        return factor * _row_products(a, b)

    def marginals(self, variances: Leafwise) -> Array:
        return matmul(_scaled(self.values, variances[self.leaf]), self.values.mT)

    def squared_sum(self) -> Leafwise:
        return {self.leaf: (self.values**2).sum((0, 1))}

    def sum(self) -> Leafwise:
        return {self.leaf: self.values.sum((0, 1))}

    def of_outputs(self, outputs: slice) -> "Explicit":
        return replace(self, values=self.values[:, outputs])


@pytree
class Layer:
    """A layer's columns as Σₜ aₜ ⊗ bₜ for its weights and Σₜ bₜ for its bias, never multiplied out.

    A plain dense layer has one position t; a convolution has one for each place of its filter.

    Attributes:
        inputs: a, (n, t, i).
        gradients: b, (n, c, t, o): the derivatives of the outputs in the layer's units.
        merged: If known, (n, 1, t, o) with the same Σ_c b b' as b has, at a c-th of the cost.
    """

    inputs: Array
    gradients: Array
    layout: Layout = static()
    merged: Array | None = None

    @property
    def positions(self) -> int:
        return self.inputs.shape[1]

    def uniform(self, variances: Leafwise) -> bool:
        """Whether the weights share one variance, and the biases another."""
        return not any(variances[leaf].ndim for leaf in self.layout[:2] if leaf is not None)

    def bias(self) -> list[Explicit]:
        leaf = self.layout.bias
        return [] if leaf is None else [Explicit(self.gradients.sum(2), leaf)]

    def products(self) -> Array:
        """The weights' columns, (n, c, i, o)."""
        if self.positions == 1:
            return self.inputs[..., None] * self.gradients
        return einsum("nti,ncto->ncio", self.inputs, self.gradients)

    def explicit(self) -> list[Explicit]:
        return [Explicit(self.layout.to_flat(self.products()), self.layout.weight), *self.bias()]

    def columns(self) -> Leafwise:
        return {block.leaf: block.values for block in self.explicit()}

    def gram(self, other: "Layer", variances: Leafwise, *, trace: bool) -> Array:
        """(a·a' v + v_bias)(b b'ᵀ), summed over pairs of positions."""
        if not self.uniform(variances):
            return self._gram_by_weight(other, variances, trace=trace)
        inputs = variances[self.layout.weight] * _row_products(self.inputs, other.inputs)
        if self.layout.bias is not None:
            inputs += variances[self.layout.bias]
        b, d = self.gradients, other.gradients
        if trace:
            if self.merged is not None and other.merged is not None:
                b, d = self.merged, other.merged
            b, d = (g.swapaxes(1, 2).reshape(len(g), self.positions, -1) for g in (b, d))
            return (inputs * _row_products(b, d)).sum((1, 3))
        return (inputs[:, None, :, :, None, :] * _row_products(b, d)).sum((2, 5))

    def _gram_by_weight(self, other: "Layer", variances: Leafwise, *, trace: bool) -> Array:
        """With a variance for each weight, a·a' differs from unit to unit."""
        if self.positions > 1:
            pairs = zip(self.explicit(), other.explicit(), strict=True)
            return _total(a.gram(b, variances, trace=trace) for a, b in pairs)
        units = self._unit_covariances(self.inputs * other.inputs.swapaxes(0, 1), variances)
        weighted = units[:, :, None, :] * self.gradients[:, None, :, 0]
        return einsum(
            "nmco,mco->nm" if trace else "nmco,mdo->ncmd", weighted, other.gradients[:, :, 0]
        )

    def _unit_covariances(self, products: Array, variances: Leafwise) -> Array:
        """Σᵢ aᵢa'ᵢ vᵢₒ + v_bias, (n, m, o) or (n, m, 1), from aᵢa'ᵢ, (n, m, i)."""
        variance = variances[self.layout.weight]
        if variance.ndim:
            units = einsum("nmi,io->nmo", products, self.layout.to_matrix(variance))
        else:
            units = variance * products.sum(-1, keepdims=True)
        if self.layout.bias is None:
            return units
        return units + variances[self.layout.bias].reshape(1, 1, -1)

    def marginals(self, variances: Leafwise) -> Array:
        if self.positions > 1:
            return _total(block.marginals(variances) for block in self.explicit())
        gradients = self.gradients[:, :, 0]
        return matmul(gradients * self._unit_covariances(self.inputs**2, variances), gradients.mT)

    def squared_sum(self) -> Leafwise:
        if self.positions > 1:
            weights = (self.products() ** 2).sum((0, 1))
            sums = {block.leaf: (block.values**2).sum((0, 1)) for block in self.bias()}
        else:
            units = over_outputs(self.gradients[:, :, 0] ** 2)
            weights = matmul(self.inputs[:, 0].T ** 2, units)
            sums = {block.leaf: units.sum(0) for block in self.bias()}
        return sums | {self.layout.weight: self.layout.to_flat(weights)}

    def sum(self) -> Leafwise:
        weights = einsum("nti,nto->io", self.inputs, self.gradients.sum(1))
        sums = {self.layout.weight: self.layout.to_flat(weights)}
        return functools.reduce(operator.or_, (block.sum() for block in self.bias()), sums)

    def of_outputs(self, outputs: slice) -> "Layer":
        return Layer(self.inputs, self.gradients[:, outputs], self.layout)


def _row_products(a: Array, b: Array) -> Array:
    """All inner products along the last axes, as one plain matrix product."""
    flat = matmul(a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]).T)
    return flat.reshape(a.shape[:-1] + b.shape[:-1])


@pytree
class Jacobian:
    """J = ∂f/∂w for n examples. Every array in it has the examples on its leading axis."""

    blocks: tuple[Explicit | Layer, ...]

    @property
    def outputs(self) -> int:
        first = self.blocks[0]
        return (first.gradients if isinstance(first, Layer) else first.values).shape[1]

    @property
    def layers(self) -> list[Layer]:
        return [block for block in self.blocks if isinstance(block, Layer)]

    def compact(self) -> "Jacobian":
        """Multiply out the layers with so many positions that pairs of them cost more."""
        blocks: list[Explicit | Layer] = []
        for block in self.blocks:
            crowded = isinstance(block, Layer) and block.positions**2 > block.inputs.shape[-1]
            blocks += block.explicit() if isinstance(block, Layer) and crowded else [block]
        return replace(self, blocks=tuple(blocks))

    def dense(self) -> Array:
        """The whole (n, c, p) array."""
        return _in_leaf_order(block.columns() for block in self.blocks)

    def of_outputs(self, outputs: slice) -> "Jacobian":
        return Jacobian(tuple(block.of_outputs(outputs) for block in self.blocks))

    def sum(self) -> Array:
        """The (p,) sum of all its rows."""
        return _in_leaf_order(block.sum() for block in self.blocks)

    def squared_sum(self) -> Array:
        """The (p,) diagonal of JᵀJ."""
        return _in_leaf_order(block.squared_sum() for block in self.blocks)

    def marginals(self, variances: Leafwise) -> Array:
        """J(x) V J(x)ᵀ for each example, (n, c, c)."""
        return _total(block.marginals(variances) for block in self.blocks)

    def gram(self, other: "Jacobian", variances: Leafwise, *, trace: bool = False) -> Array:
        """J V J'ᵀ as (n, c, m, c) or, with `trace`, summed over equal outputs as (n, m)."""
        pairs = zip(self.blocks, other.blocks, strict=True)
        return _total(a.gram(b, variances, trace=trace) for a, b in pairs)  # type: ignore[arg-type]

    def pair_size(self, variances: Leafwise) -> int:
        """The elements that `gram` holds for each pair of examples, when it traces."""
        size = 2
        for block in self.blocks:
            size += block.positions**2 + 1 if isinstance(block, Layer) else 1
            if isinstance(block, Layer) and not block.uniform(variances):
                size += (block.inputs.size + 2 * block.gradients.size) // block.inputs.shape[0]
        return size


def _in_leaf_order(parts: Iterable[Leafwise]) -> Array:
    merged: Leafwise = functools.reduce(operator.or_, parts)
    arrays = [merged[leaf] for leaf in sorted(merged)]
    if arrays[0].ndim > 1:
        return jnp.concatenate(arrays, axis=-1)
    # With their last sums fused into it, joining vectors can take longer than making them.
    return isolated(jnp.concatenate, arrays)
