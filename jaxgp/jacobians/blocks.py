"""A Jacobian (n, c, p) held as blocks of columns, and the products that inference needs of it.

V stands for a diagonal covariance of the weights, given as a scalar or a vector for each leaf.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Protocol, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.jacobians.weights import Leafwise
from jaxgp.linalg import backend
from jaxgp.linalg.factor import einsum, inner, matmul
from jaxgp.linalg.tiling import isolated, map_rows
from jaxgp.pytrees import pytree, row_count, static
from jaxgp.tracing.discovery import Layout, Piece

Piecewise: TypeAlias = dict[Piece, Array]
Mixing: TypeAlias = Callable[[Array], Array]  #: a linear map of (n, c, ...) arrays along c

_FEW_OUTPUTS = 16


def total(terms: Iterable[Array]) -> Array:
    """The sum of arrays, without the leading zero that `sum` would add to the program."""
    return functools.reduce(operator.add, terms)


def over_outputs(values: Array) -> Array:
    """The sum over axis 1. A CPU fuses a few additions with what they read, but no reduction."""
    if not backend.on_cpu() or values.shape[1] > _FEW_OUTPUTS:
        return values.sum(1)
    return total(jnp.unstack(values, axis=1))


def _scaled(values: Array, variance: Array) -> Array:
    """`values` times a scalar, or times a vector along their last axis."""
    return values * variance.reshape((1,) * (values.ndim - 1) + (-1,))


class Block(Protocol):
    """The columns of J that belong to one piece of the weights, and to that layer's biases.

    Each kind of block holds them in its own factored form, and takes its share of the products
    that `Jacobian` adds up.
    """

    @property
    def piece(self) -> Piece:
        """The weights whose columns these are."""

    @property
    def positions(self) -> int:
        """t, the number of places in one example at which the weights act."""
        return 1

    def explicit(self) -> list["Explicit"]:
        """The same columns written out: those of the weights, and then those of any biases."""

    def crowded(self) -> bool:
        """Whether it has so many positions that `gram` costs less on its `explicit` form."""
        return False

    def multiplied(self, outputs: int) -> int:
        """The columns that `marginals` and `squared_sum` write out, if it had so many outputs."""
        return 0

    def pair_size(self, variances: Leafwise) -> int:
        """The array elements that `gram` holds for each pair of examples, with `trace`."""
        return 1

    def gram(self, other: Any, variances: Leafwise, *, trace: bool) -> Array:
        """Its share of `Jacobian.gram`. `other` is the same kind of block, at other inputs."""

    def marginals(self, variances: Leafwise) -> Array:
        """Its share of J(x) V J(x)ᵀ for each example, (n, c, c)."""

    def squared_sum(self) -> Piecewise:
        """The sum of the squares in each of its columns, in the order of the weights' leaf."""

    def sum(self) -> Piecewise:
        """The sum of each of its columns, in the order of the weights' leaf."""

    def mapped(self, fn: Mixing) -> Self:
        """The block of U J, where `fn` multiplies each example's outputs by its own U."""


@pytree
class Explicit(Block):
    """Columns that are written out, as (n, c, size)."""

    values: Array
    where: Piece = static()

    @property
    def piece(self) -> Piece:
        return self.where

    def explicit(self) -> list["Explicit"]:
        return [self]

    def gram(self, other: "Explicit", variances: Leafwise, *, trace: bool) -> Array:
        a, b, variance = self.values, other.values, self.where.of(variances)
        a, factor = (_scaled(a, variance), 1) if variance.ndim else (a, variance)
        if trace:
            return factor * matmul(a.reshape(len(a), -1), b.reshape(len(b), -1).T)
        return factor * _row_products(a, b)

    def marginals(self, variances: Leafwise) -> Array:
        return matmul(_scaled(self.values, self.where.of(variances)), self.values.mT)

    def squared_sum(self) -> Piecewise:
        return {self.where: (self.values**2).sum((0, 1))}

    def sum(self) -> Piecewise:
        return {self.where: self.values.sum((0, 1))}

    def mapped(self, fn: Mixing) -> Self:
        return replace(self, values=fn(self.values))


@pytree
class Layer(Block):
    """A layer's columns as Σₜ aₜ ⊗ bₜ for its weights and Σₜ bₜ for its bias, never multiplied out.

    A plain dense layer has one position t. A convolution has one for each place of its filter, and
    a layer in a sequence model one for each token.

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
    def piece(self) -> Piece:
        return self.layout.weights

    @property
    def positions(self) -> int:
        return self.inputs.shape[1]

    def uniform(self, variances: Leafwise) -> bool:
        """Whether the weights share one variance, and the biases another."""
        return not any(variances[leaf].ndim for leaf in self.layout[:2] if leaf is not None)

    def crowded(self) -> bool:
        """Whether `gram` costs less on written-out columns than on pairs of positions.

        Pairs cost t² for each unit, and the columns i. `growth` is how many times larger the
        columns are than their factors. Where it is large, pairs may take 16 times the arithmetic,
        since they save so much memory.
        """
        (_, c, t, o), i = self.gradients.shape, self.layout.fan_in
        growth = c * i * o / (self.inputs.size / self.inputs.shape[0] + c * t * o)
        return t > 1 and (growth <= 1 or t**2 > i * (1 if growth <= 4 else 16))

    def multiplied(self, outputs: int) -> int:
        """All i · o, or none: pairs of positions cost t² a weight, and writing it out c t + c²."""
        t = self.positions
        return self.layout.fan_in * self.layout.fan_out * (t > 1 and t**2 > outputs * (t + outputs))

    def pair_size(self, variances: Leafwise) -> int:
        held = (self.inputs.size + 2 * self.gradients.size) // self.inputs.shape[0]
        return self.positions**2 + 1 + held * (not self.uniform(variances))

    def bias(self) -> list[Explicit]:
        """The biases' columns Σₜ bₜ, in a list that is empty if the layer has none."""
        return [Explicit(self.gradients.sum(2), piece) for piece in self.layout.biases]

    def products(self) -> Array:
        """The weights' columns, (n, c, i, o)."""
        if self.positions == 1:
            return self.inputs[..., None] * self.gradients
        return einsum("nti,ncto->ncio", self.inputs, self.gradients)

    def explicit(self) -> list[Explicit]:
        return [Explicit(self.layout.to_flat(self.products()), self.piece), *self.bias()]

    def gram(self, other: "Layer", variances: Leafwise, *, trace: bool) -> Array:
        """(a·a' v + v_bias)(b b'ᵀ), summed over pairs of positions."""
        if not self.uniform(variances):
            return self._gram_by_weight(other, variances, trace=trace)
        inputs = variances[self.layout.weight] * _row_products(self.inputs, other.inputs)
        if self.layout.bias is not None:
            inputs += variances[self.layout.bias]
        if trace and self.merged is not None and other.merged is not None:
            return over_pairs(inputs, self.merged, other.merged, trace=True)
        return over_pairs(inputs, self.gradients, other.gradients, trace=trace)

    def _gram_by_weight(self, other: "Layer", variances: Leafwise, *, trace: bool) -> Array:
        """`gram` with a variance for each weight, under which a·a' differs from unit to unit."""
        if self.positions * other.positions > 1:
            pairs = zip(self.explicit(), other.explicit(), strict=True)
            return total(a.gram(b, variances, trace=trace) for a, b in pairs)
        units = self._unit_covariances(self.inputs * other.inputs.swapaxes(0, 1), variances)
        weighted = units[:, :, None, :] * self.gradients[:, None, :, 0]
        return einsum(
            "nmco,mco->nm" if trace else "nmco,mdo->ncmd", weighted, other.gradients[:, :, 0]
        )

    def _unit_covariances(self, products: Array, variances: Leafwise) -> Array:
        """Σᵢ aᵢa'ᵢ vᵢₒ + v_bias, (n, m, o) or (n, m, 1), from aᵢa'ᵢ, (n, m, i)."""
        variance = self.piece.of(variances)
        if variance.ndim:
            units = einsum("nmi,io->nmo", products, self.layout.to_matrix(variance))
        else:
            units = variance * products.sum(-1, keepdims=True)
        return total([units, *(b.of(variances).reshape(1, 1, -1) for b in self.layout.biases)])

    def marginals(self, variances: Leafwise) -> Array:
        """By the cheapest of four routes, each of which gives the same (n, c, c).

        With one position, each unit's variance weighs its b bᵀ. With a few and one variance, the
        products of the inputs mix the positions. With many, the columns are written out. In
        between, each pair of positions has a covariance for each unit.
        """
        a, b, (n, c, t, _) = self.inputs, self.gradients, self.gradients.shape
        if t == 1:
            return matmul(b[:, :, 0] * self._unit_covariances(a**2, variances), b[:, :, 0].mT)
        variance = self.piece.of(variances)
        if not variance.ndim and not self.crowded():
            mixed = einsum("nst,ncto->ncso", variance * matmul(a, a.mT), b)
        elif self.multiplied(c):
            return total(block.marginals(variances) for block in self.explicit())
        else:
            pairs = (a[:, :, None] * a[:, None]).reshape(n, t * t, -1)
            plain = replace(self, layout=self.layout._replace(bias=None))
            units = plain._unit_covariances(pairs, variances).reshape(n, 1, t, t, -1)
            mixed = (units * b[:, :, None]).sum(3)
        own = matmul(mixed.reshape(n, c, -1), b.reshape(n, c, -1).mT)
        return total([own, *(block.marginals(variances) for block in self.bias())])

    def squared_sum(self) -> Piecewise:
        a, b = self.inputs, self.gradients
        if self.positions == 1:
            units = over_outputs(b[:, :, 0] ** 2)
            weights = inner(a[:, 0] ** 2, units)
            sums = {piece: units.sum(0) for piece in self.layout.biases}
            return sums | {self.piece: self.layout.to_flat(weights)}
        if self.multiplied(b.shape[1]):
            columns = einsum("ncto,nti->ncoi", b, a)  # in the order that a CPU makes them
            squares = (columns.reshape(-1, b.shape[3] * a.shape[2]) ** 2).sum(0)
            weights = squares.reshape(b.shape[3], -1).T
        else:
            units = over_outputs(b[:, :, :, None] * b[:, :, None])
            weights = jnp.maximum(einsum("nsti,nsto->io", a[:, :, None] * a[:, None], units), 0)
        sums = {self.piece: self.layout.to_flat(weights)}
        return sums | {block.piece: (block.values**2).sum((0, 1)) for block in self.bias()}

    def sum(self) -> Piecewise:
        a, b = (jax.lax.collapse(side, 0, 2) for side in (self.inputs, self.gradients.sum(1)))
        rows = jax.lax.optimization_barrier(b.reshape(len(self.inputs), -1).sum(0))  # as long rows
        sums = {piece: rows.reshape(self.positions, -1).sum(0) for piece in self.layout.biases}
        return sums | {self.piece: self.layout.to_flat(inner(a, b))}

    def mapped(self, fn: Mixing) -> Self:
        return replace(self, gradients=fn(self.gradients), merged=None)


def _row_products(a: Array, b: Array) -> Array:
    """All inner products along the last axes, as one plain matrix product."""
    flat = matmul(a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]).T)
    return flat.reshape(a.shape[:-1] + b.shape[:-1])


def over_pairs(weights: Array, b: Array, d: Array, *, trace: bool) -> Array:
    """Σₛₜ weights[s, t] bₛ dₜᵀ for each pair of examples, with `weights` of shape (n, s, m, t)."""
    if trace:
        b, d = (g.swapaxes(1, 2).reshape(len(g), g.shape[2], -1) for g in (b, d))
        return (weights * _row_products(b, d)).sum((1, 3))
    return (weights[:, None, :, :, None, :] * _row_products(b, d)).sum((2, 5))


@pytree
class Jacobian:
    """J = ∂f/∂w for n examples. Every array in it has the examples on its leading axis."""

    blocks: tuple[Block, ...]

    @property
    def outputs(self) -> int:
        """c, the number of rows that each example has."""
        return jax.eval_shape(self.blocks[0].explicit)[0].values.shape[1]

    @property
    def layers(self) -> list[Layer]:
        """The blocks of dense, convolutional and embedding layers, but for tied ones."""
        return [block for block in self.blocks if isinstance(block, Layer)]

    def compact(self) -> "Jacobian":
        """The same Jacobian with its `crowded` layers written out, ready for `gram`."""
        return self._written({block.piece for block in self.blocks if block.crowded()})

    def _written(self, pieces: set[Piece]) -> "Jacobian":
        """The same Jacobian with the blocks of those pieces written out."""
        parts = (block.explicit() if block.piece in pieces else [block] for block in self.blocks)
        return Jacobian(tuple(block for part in parts for block in part))

    def dense(self) -> Array:
        """The whole (n, c, p) array."""
        return joined({b.piece: b.values for b in block.explicit()} for block in self.blocks)

    def mapped(self, fn: Mixing) -> "Jacobian":
        """U J, where `fn` multiplies each example's outputs, on axis 1, by its own matrix U."""
        return Jacobian(tuple(block.mapped(fn) for block in self.blocks))

    def sum(self) -> Array:
        """The (p,) sum of all its rows."""
        return joined(block.sum() for block in self.blocks)

    def squared_sum(self) -> Array:
        """The (p,) diagonal of JᵀJ."""
        return joined(block.squared_sum() for block in self.blocks)

    def marginals(self, variances: Leafwise) -> Array:
        """J(x) V J(x)ᵀ for each example, (n, c, c)."""
        return total(block.marginals(variances) for block in self.blocks)

    def gram(self, other: "Jacobian", variances: Leafwise, *, trace: bool = False) -> Array:
        """J V J'ᵀ as (n, c, m, d) or, with `trace`, summed over equal outputs as (n, m).

        Inputs of other lengths may have other layers multiplied out. The two are then made alike,
        and no more rows are written out at once than the other side has.
        """
        ours, theirs = (
            {block.piece for block in side.blocks if isinstance(block, Explicit)}
            for side in (self, other)
        )
        if theirs - ours:
            gram_fn = lambda rows: rows._written(theirs).gram(other, variances, trace=trace)
            return map_rows(gram_fn, self, row_count(other))
        if ours - theirs:
            flipped = other.gram(self, variances, trace=trace)
            return flipped.T if trace else flipped.transpose(2, 3, 0, 1)
        partners = {block.piece: block for block in other.blocks}
        return total(a.gram(partners[a.piece], variances, trace=trace) for a in self.blocks)

    def pair_size(self, variances: Leafwise) -> int:
        """The elements that `gram` holds for each pair of examples, when it traces."""
        return 2 + sum(block.pair_size(variances) for block in self.blocks)


def joined(parts: Iterable[Piecewise]) -> Array:
    """One (..., p) array from the values of all the pieces, in the order of the weights."""
    merged: Piecewise = functools.reduce(operator.or_, parts)
    arrays = [merged[piece] for piece in sorted(merged)]
    if arrays[0].ndim > 1:
        return jnp.concatenate(arrays, axis=-1)
    # With their last sums fused into it, joining vectors can take longer than making them.
    return isolated(jnp.concatenate, arrays)
