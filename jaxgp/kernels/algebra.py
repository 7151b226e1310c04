"""Sums and products of kernels."""

import math
import numbers
from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.kernels.base import Footprint, Kernel
from jaxgp.pytrees import PyTree, pytree, row_count


@pytree
class Constant(Kernel):
    """k(x, x') = variance. A number that is added to or multiplies a kernel becomes this."""

    variance: Any

    def check(self, x: PyTree) -> None:
        checks.require_positive("A number combined with a kernel", self.variance, zero=True)

    def cast_inputs(self, x: PyTree, dtype: Any) -> PyTree:
        return checks.cast(x, dtype)

    def features(self, x: PyTree) -> Array:
        return jnp.full(row_count(x), self.variance)

    def cross(self, a: Array, b: Array) -> Array:
        return jnp.broadcast_to(a[:, None], (len(a), len(b)))

    def diagonal(self, a: Array) -> Array:
        return a


def as_kernel(other: Any) -> Kernel:
    if isinstance(other, Kernel):
        return other
    if isinstance(other, numbers.Real):
        return Constant(float(other))
    if getattr(other, "shape", None) == ():
        return Constant(other)
    raise InputError(f"A kernel combines with a kernel or one number, not with {other!r}.")


@pytree
class _Combination(Kernel):
    left: Kernel
    right: Kernel

    def combine(self, a: Array, b: Array) -> Array:
        raise NotImplementedError

    def widen(self, values: Array, identity: Array) -> Array:
        """A scalar kernel's values, to be combined with another kernel's blocks."""
        raise NotImplementedError

    @property
    def scalar(self) -> bool:
        return self.left.scalar and self.right.scalar

    def output_shape(self, x: PyTree) -> tuple[int, ...] | None:
        shapes = [kernel.output_shape(x) for kernel in (self.left, self.right)]
        known = [shape for shape in shapes if shape is not None]
        if len({math.prod(shape) for shape in known}) > 1:
            raise InputError(f"Kernels with outputs shaped {shapes} cannot be combined.")
        return known[0] if known else None

    def with_real_hyperparameters(self) -> Self:
        left, right = (k.with_real_hyperparameters() for k in (self.left, self.right))
        return replace(self, left=left, right=right)

    def check(self, x: PyTree) -> None:
        self.left.check(x)
        self.right.check(x)

    def listed(self, name: str, x: list[Any]) -> PyTree:
        x = self.left.listed(name, x)
        return self.right.listed(name, x) if isinstance(x, list) else x

    def pinned(self, x: PyTree) -> Self:
        return replace(self, left=self.left.pinned(x), right=self.right.pinned(x))

    def checked(self, x: PyTree) -> Self:
        self.output_shape(x)
        return replace(self, left=self.left.checked(x), right=self.right.checked(x))

    def sensitivity(self, x: PyTree) -> Array:
        return jnp.maximum(self.left.sensitivity(x), self.right.sensitivity(x))

    def data_leaves(self) -> PyTree:
        return self.left.data_leaves(), self.right.data_leaves()

    def cast_inputs(self, x: PyTree, dtype: Any) -> PyTree:
        return self.right.cast_inputs(self.left.cast_inputs(x, dtype), dtype)

    def footprint(self, x: PyTree) -> Footprint:
        a, b = self.left.footprint(x), self.right.footprint(x)
        return Footprint(a.pair + b.pair, a.point + b.point, min(a.tile, b.tile))

    def features(self, x: PyTree) -> PyTree:
        return self.left.features(x), self.right.features(x)

    def cross(self, a: PyTree, b: PyTree) -> Array:
        if self.left.scalar or self.right.scalar:
            return self.combine(self.left.cross(a[0], b[0]), self.right.cross(a[1], b[1]))
        return jnp.einsum("ncmc->nmc", self.cross_blocks(a, b)).mean(-1)

    def diagonal(self, a: PyTree) -> Array:
        if self.left.scalar or self.right.scalar:
            return self.combine(self.left.diagonal(a[0]), self.right.diagonal(a[1]))
        return jnp.einsum("ncc->nc", self.diagonal_blocks(a)).mean(-1)

    def cross_blocks(self, a: PyTree, b: PyTree) -> Array:
        return self._join(
            k.cross(u, v)[:, None, :, None] if k.scalar else k.cross_blocks(u, v)
            for k, u, v in zip((self.left, self.right), a, b, strict=True)
        )

    def diagonal_blocks(self, a: PyTree) -> Array:
        return self._join(
            k.diagonal(u)[:, None, None, None] if k.scalar else k.diagonal_blocks(u)[:, :, None]
            for k, u in zip((self.left, self.right), a, strict=True)
        )[:, :, 0]

    def _join(self, parts: Any) -> Array:
        parts = list(parts)
        c = max(part.shape[-1] for part in parts)
        identity = jnp.eye(c, dtype=parts[0].dtype)[None, :, None, :]
        return self.combine(*(p if p.shape[-1] == c else self.widen(p, identity) for p in parts))


@pytree
class Sum(_Combination):
    """The kernel of the sum of two independent GPs."""

    def combine(self, a: Array, b: Array) -> Array:
        return a + b

    def widen(self, values: Array, identity: Array) -> Array:
        return values * identity


@pytree
class Product(_Combination):
    """The elementwise product. A scalar factor scales whole blocks, so `2 * kernel` doubles all."""

    def combine(self, a: Array, b: Array) -> Array:
        return a * b

    def widen(self, values: Array, identity: Array) -> Array:
        return values
