"""The kernel of Lf for a linear operator L, which is L applied to each input of f's kernel."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxgp import checks
from jaxgp.compiling import compiled_with
from jaxgp.errors import InputError
from jaxgp.kernels import arguments, tiled
from jaxgp.kernels.base import Kernel
from jaxgp.kernels.contract import Footprint
from jaxgp.kernels.stencils import Operator, Outline, Stencil
from jaxgp.linalg.tiling import map_rows
from jaxgp.pytrees import PyTree, is_traced, pytree
from jaxgp.tracing.snapshot import Snapshot


@pytree
class OperatorKernel(Kernel):
    """The kernel that `operator_kernel` makes. Its features are the operator's stencils."""

    kernel: Kernel
    _operator: Operator

    @property
    def _outline(self) -> Outline:
        return self._operator.outline

    @property
    def scalar(self) -> bool:
        return self.kernel.scalar and (not self._outline or math.prod(self._outline.shape) == 1)

    def output_shape(self, x: PyTree) -> tuple[int, ...] | None:
        self = self if self._outline else self._pinned(x)
        return self._outline.shape or self.kernel.output_shape(self._example(x))

    def features(self, x: PyTree) -> Stencil:
        return self._operator.stencil(x)

    def cross_blocks(self, a: Stencil, b: Stencil) -> Array:
        kernel, applied = self._inner(self._copies**2), self._operator.applied

        def columns_fn(left: PyTree) -> Array:
            values = applied(lambda right: tiled.matrix(kernel, right, left), b)
            return values.reshape(-1, values.shape[-1]).T

        blocks = applied(columns_fn, a)
        return blocks.reshape(*blocks.shape[:2], len(b.points), -1)

    def diagonal_blocks(self, a: Stencil) -> Array:
        rows = jax.tree.map(lambda leaf: leaf[:, None], a)
        return jax.vmap(lambda row: self.cross_blocks(row, row)[0, :, 0])(rows)

    def cross(self, a: Stencil, b: Stencil) -> Array:
        return jnp.einsum("ncmc->nmc", self.cross_blocks(a, b)).mean(-1)

    def diagonal(self, a: Stencil) -> Array:
        return jnp.einsum("ncc->nc", self.diagonal_blocks(a)).mean(-1)

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        """The operator, applied to a draw of f."""
        kernel, draws = self._inner(self._copies), outputs if self.scalar else 1
        draw_fn = lambda points: kernel.path(key, points, draws, size)
        tile_fn = lambda x: self._operator.applied(draw_fn, self.features(x)).reshape(-1, outputs)
        return map_rows(tile_fn, x, tiled.row_limit(self, x) / draws)

    def _listed(self, name: str, x: list[Any]) -> PyTree:
        return self.kernel._listed(name, x)

    def _with_reals(self) -> Self:
        return replace(self, kernel=self.kernel._with_reals())

    def _pinned(self, x: PyTree) -> Self:
        self = replace(self, _operator=self._operator.pinned(x))
        kernel = self.kernel._pinned(points := self._points(x)[0])
        if (outputs := tiled.outputs(kernel, points)) > 1:
            raise InputError(f"f must give one number, but its kernel has {outputs} outputs.")
        return replace(self, kernel=kernel)

    def _check(self, x: PyTree) -> None:
        self.kernel._check(self._points(x)[0])

    def _checked(self, x: PyTree) -> Self:
        points, linear = self._points(x)
        kernel = self.kernel._checked(points)
        kernel._differentiable(self._outline.order)
        kernel = checks.nan_unless(linear.all(), kernel) if is_traced(linear) else kernel
        return replace(self, kernel=kernel)

    def _for_fit(self, x: PyTree) -> Self:
        if self.kernel._for_fit(self._points(x)[0]) is not self.kernel:
            raise InputError(
                "An operator on a sampled limit cannot be fitted, as it has no nugget to cover "
                "that limit's error. Use monte_carlo_kernel, which is positive semidefinite."
            )
        return self

    def _differentiable(self, order: int) -> Self:
        return replace(self, kernel=self.kernel._differentiable(order + self._outline.order))

    def _footprint(self, x: PyTree) -> Footprint:
        """A tile holds f's matrix, which tiles itself. The diagonal holds all of f's work."""
        own, q = tiled.footprint(self.kernel, example := self._example(x)), self._outline.points
        point = own.point + tiled.feature_size(self.kernel, example)
        point = self._outline.size + self._copies**2 * q * (2 * point + q * own.pair)
        outputs = math.prod(self._outline.shape)
        return Footprint(4 * (q * self._copies) ** 2 + outputs**2, point, own.tile / q)

    def _sensitivity(self, x: PyTree) -> Array | float:
        """That of f's kernel, times the factor by which a difference cancels."""
        own = tiled.sensitivity(self.kernel, points := self._points(x)[0])
        if self._outline.points == 1:
            return own
        sums = abs(tiled.features(self, x).weights[0]).sum(2)
        terms = (sums**2).mean() * tiled.variances(self.kernel, points).mean()
        return own * jnp.maximum(1, terms / abs(tiled.variances(self, x)).mean())

    @property
    def _copies(self) -> int:
        """How many arrays stand for each of f's, when the operator acts on one input."""
        order, c = self._outline.order, math.prod(self._outline.shape)
        return 4**order * c * self._outline.inputs ** (order - 1) if order else c

    def _inner(self, copies: int) -> Kernel:
        """The kernel of f, ready to be differentiated, with its share of the budget."""
        kernel = self.kernel._differentiable(self._outline.order)
        return arguments.with_budget(kernel, self.memory_budget // (2 * copies) + 1)

    def _example(self, x: PyTree) -> PyTree:
        """A batch of one point for f, of which only the shapes count."""
        return self._operator.unflattened(np.zeros(self._outline.inputs, tiled.dtype(self, x)))

    def _inner_inputs(self, x: PyTree) -> PyTree:
        return self._points(x)[0]

    def _points(self, x: PyTree) -> tuple[PyTree, Array]:
        """All the points at which f is evaluated, and for each row whether it enters linearly."""
        limit = tiled.account(self, x).rows(8 * self._outline.size)
        points, linear = _tried(self._operator, x, int(limit))
        if checks.known_false(linear):
            raise InputError(
                "operator(f, x) must be linear in f, and finite, but is not at row "
                f"{np.argmin(linear)} of x. Move terms without f to the targets, and linearise "
                "any others about a guess at f."
            )
        return points, linear


@compiled_with(static_argnums=2)
def _tried(operator: Operator, x: PyTree, limit: int) -> tuple[PyTree, Array]:
    def tile_fn(x: PyTree) -> tuple[Array, Array]:
        return (stencil := operator.stencil(x)).points, operator.agrees(x, stencil)

    points, linear = map_rows(tile_fn, x, limit)
    return operator.unflattened(points), linear


def operator_kernel(kernel: Kernel, operator: Callable[..., Any]) -> OperatorKernel:
    """The kernel of `operator(f, x)`, where f is a GP with the given `kernel`.

    Use it to observe or predict derivatives, differences and integrals. Of a `jacobian_kernel` or
    an NTK, it is the tangent kernel of a physics-informed network's residuals.

    Args:
        kernel: Any kernel of one output. It stays reachable as `.kernel`.
        operator: Takes `f`, a function from one point to a number, and one row of x. It gives a
            number, or an array of correlated outputs, and must be linear in `f`. It may
            differentiate `f`, and evaluate it anywhere.

    Raises:
        InputError: When it first meets an input, if the operator is not linear, or takes more
            derivatives than the kernel's functions have.
    """
    if not isinstance(kernel, Kernel) or not callable(operator):
        raise InputError(
            "operator_kernel takes a jaxgp kernel and a function of (f, x), but got a "
            f"{type(kernel).__name__} and a {type(operator).__name__}."
        )
    fn = operator if isinstance(operator, Partial) else Partial(operator)
    held = Operator(Partial(Snapshot.of(fn.func), *fn.args, **fn.keywords))
    return OperatorKernel(kernel, held, memory_budget=kernel.memory_budget)
