"""What users call on any kernel, and the kernels that every kernel makes: sums, products, `on`.

A subclass states only its mathematics: see `contract.py`.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.kernels import arguments, evaluation, tiled
from jaxgp.kernels.contract import Covariance, Footprint
from jaxgp.linalg.tiling import sum_rows
from jaxgp.pytrees import PyTree, pytree, row_count, static


@pytree
class Kernel(Covariance):
    """A covariance function: an immutable pytree whose hyperparameters are differentiable leaves.

    Users call `kernel(x1, x2)`, `diag`, `blocks` and `sample`. A subclass declares its
    hyperparameters as a dataclass does, but needs no decorator. It gives `cross` and `diagonal`,
    and `features` for work that is done once a point. One whose outputs are correlated sets
    `scalar` false and gives `cross_blocks` and `diagonal_blocks` too.

    Attributes:
        memory_budget: Bytes of working memory beside the result. Any value gives the same answer.
    """

    def __call__(
        self,
        x1: PyTree,
        x2: PyTree = None,
        *,
        memory_budget: int | None = None,
        mesh: Mesh | None = None,
    ) -> Array:
        """The (n, m) matrix k(x1, x2); for several outputs, the mean over them.

        With a `mesh`, each device computes and holds its own rows, so their number must divide n.
        """
        return self._evaluate(tiled.matrix, memory_budget, mesh, x1=x1, x2=x2)

    def diag(self, x: PyTree, *, memory_budget: int | None = None) -> Array:
        """The (n,) diagonal of `kernel(x)`, without the matrix."""
        return self._evaluate(tiled.variances, memory_budget, x=x)

    def blocks(
        self,
        x1: PyTree,
        x2: PyTree = None,
        *,
        memory_budget: int | None = None,
        mesh: Mesh | None = None,
    ) -> Array:
        """The (n, c, m, c) covariances between all outputs."""
        return self._evaluate(tiled.block_matrix, memory_budget, mesh, x1=x1, x2=x2)

    def matvec(self, x1: PyTree, x2: PyTree, v: Any) -> Array:
        """The product of `blocks(x1, x2)` with v, (m, c), as (n, c), without holding the matrix.

        A scalar kernel takes any (m, ...). The DNN2GP kernel forms no Jacobian either.
        """
        kernel, x1, x2 = arguments.read(self, x1=x1, x2=x2)
        v = checks.as_inputs("v", checks.as_array("v", v))
        m, c = row_count(x2), tiled.outputs(kernel, x2)
        if len(v) != m or not (kernel.scalar or v.size == m * c):
            raise InputError(
                f"v must have shape ({m}, {c}), one row for each in x2, but has {v.shape}."
            )
        columns = checks.as_reals(v, tiled.dtype(kernel, x1)).reshape(m, -1, 1)
        return evaluation.evaluate(tiled.apply, kernel, x1, x2, columns).reshape(-1, *v.shape[1:])

    def sample(self, key: Array, x: PyTree, count: int = 1) -> Array:
        """Joint draws from the prior, (count, n, c). A singular matrix needs no jitter."""
        kernel, x = arguments.read(self, x=x)
        return evaluation.sample(kernel, key, x, checks.require_count("count", count))

    def on(self, columns: int | slice | Sequence[int]) -> "Kernel":
        """This kernel on some of the inputs' columns: places along their last axis."""
        if isinstance(columns, slice):
            bounds = columns.start, columns.stop, columns.step
            return OnColumns(self, bounds, True, memory_budget=self.memory_budget)
        places = np.atleast_1d(columns)
        if places.ndim > 1 or not places.size or places.dtype.kind not in "iu":
            raise InputError(
                f"on takes the numbers of some columns, or a slice, but got {columns!r}. For a "
                "data frame's names pass frame.columns.get_indexer(names)."
            )
        return OnColumns(self, tuple(places.tolist()), memory_budget=self.memory_budget)

    def __add__(self, other: Any) -> "Kernel":
        return Sum(self, as_kernel(other), memory_budget=self.memory_budget)

    def __mul__(self, other: Any) -> "Kernel":
        return Product(self, as_kernel(other), memory_budget=self.memory_budget)

    __radd__, __rmul__ = __add__, __mul__
    __array_ufunc__ = None  # so that `numpy_scalar * kernel` reaches __rmul__

    def _evaluate(
        self,
        method: Callable[..., Array],
        memory_budget: int | None,
        mesh: Mesh | None = None,
        **given: PyTree,
    ) -> Array:
        """Check and cast the `given` batches, and run `method`, one of `tiled`'s, on them."""
        if len(given) == 2 and (given["x2"] is None or given["x2"] is given["x1"]):
            del given["x2"]
        kernel, *batches = arguments.read(arguments.with_budget(self, memory_budget), **given)
        shapes = [kernel.output_shape(x) for x in batches]
        if shapes[0] != shapes[-1] and (method is tiled.matrix or isinstance(kernel, _Combination)):
            raise InputError(
                f"The outputs have shape {shapes[0]} at x1 and {shapes[-1]} at x2, so they do not "
                "pair up. Only the blocks of a network's own kernel can be taken between those."
            )
        return evaluation.evaluate(method, kernel, *batches, mesh=mesh)


@pytree
class Constant(Kernel):
    """k(x, x') = variance. A number that is added to or multiplies a kernel becomes this."""

    variance: ArrayLike

    _any_length = True

    def _check(self, x: PyTree) -> None:
        checks.require_positive("A number combined with a kernel", self.variance, zero=True)

    def _cast(self, x: PyTree, dtype: DTypeLike) -> PyTree:
        return checks.cast(x, dtype)

    def features(self, x: PyTree) -> Array:
        return jnp.full(row_count(x), self.variance)

    def cross(self, a: Array, b: Array) -> Array:
        return jnp.broadcast_to(a[:, None], (len(a), len(b)))

    def diagonal(self, a: Array) -> Array:
        return a

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        scale = jnp.sqrt(self.features(x))[:, None]
        return scale * jax.random.normal(key, (1, outputs), scale.dtype)


def as_kernel(other: Any) -> Kernel:
    """The other operand of `+` or `*` as a kernel: a number becomes a `Constant`."""
    if isinstance(other, Kernel):
        return other
    if isinstance(other, numbers.Real):
        return Constant(float(other))
    if getattr(other, "shape", None) == ():
        return Constant(other)
    raise InputError(f"A kernel combines with a kernel or one number, not with {other!r}.")


@pytree
class _Combination(Kernel):
    """Two kernels joined value by value. Each hook asks both of them.

    Its features are the pair of theirs. If neither is scalar, their blocks are joined before the
    mean over the outputs is taken, since the mean of a product is not the product of the means.
    """

    left: Kernel
    right: Kernel

    def _combine(self, a: Array, b: Array) -> Array:
        """Join the two kernels' values. Among blocks, a scalar kernel's are (n, 1, m, 1)."""
        raise NotImplementedError

    @property
    def scalar(self) -> bool:
        return self.left.scalar and self.right.scalar

    @property
    def _any_length(self) -> bool:
        return self.left._any_length and self.right._any_length

    def output_shape(self, x: PyTree) -> tuple[int, ...] | None:
        shapes = [kernel.output_shape(x) for kernel in (self.left, self.right)]
        known = [shape for shape in shapes if shape is not None]
        if len({math.prod(shape) for shape in known}) > 1:
            raise InputError(f"Kernels with outputs shaped {shapes} cannot be combined.")
        return known[0] if known else None

    def _with_reals(self) -> Self:
        return replace(self, left=self.left._with_reals(), right=self.right._with_reals())

    def _check(self, x: PyTree) -> None:
        self.left._check(x)
        self.right._check(x)

    def _listed(self, name: str, x: list[Any]) -> PyTree:
        x = self.left._listed(name, x)
        return self.right._listed(name, x) if isinstance(x, list) else x

    def _pinned(self, x: PyTree) -> Self:
        return replace(self, left=self.left._pinned(x), right=self.right._pinned(x))

    def _checked(self, x: PyTree) -> Self:
        self.output_shape(x)
        return replace(self, left=self.left._checked(x), right=self.right._checked(x))

    def _differentiable(self, order: int) -> Self:
        left, right = self.left._differentiable(order), self.right._differentiable(order)
        return replace(self, left=left, right=right)

    def _for_fit(self, x: PyTree) -> Self:
        left, right = self.left._for_fit(x), self.right._for_fit(x)
        same = left is self.left and right is self.right
        return self if same else replace(self, left=left, right=right)

    def _sensitivity(self, x: PyTree) -> Array:
        return jnp.maximum(self.left._sensitivity(x), self.right._sensitivity(x))

    def _cast(self, x: PyTree, dtype: DTypeLike) -> PyTree:
        return self.right._cast(self.left._cast(x, dtype), dtype)

    def _footprint(self, x: PyTree) -> Footprint:
        a, b = self.left._footprint(x), self.right._footprint(x)
        return Footprint(
            a.pair + b.pair, a.point + b.point, min(a.tile, b.tile), max(a.outputs, b.outputs)
        )

    def features(self, x: PyTree) -> PyTree:
        return self.left.features(x), self.right.features(x)

    def cross(self, a: PyTree, b: PyTree) -> Array:
        if self.left.scalar or self.right.scalar:
            return self._combine(self.left.cross(a[0], b[0]), self.right.cross(a[1], b[1]))
        return jnp.einsum("ncmc->nmc", self.cross_blocks(a, b)).mean(-1)

    def diagonal(self, a: PyTree) -> Array:
        if self.left.scalar or self.right.scalar:
            return self._combine(self.left.diagonal(a[0]), self.right.diagonal(a[1]))
        return jnp.einsum("ncc->nc", self.diagonal_blocks(a)).mean(-1)

    def cross_blocks(self, a: PyTree, b: PyTree) -> Array:
        def part(k: Any, u: PyTree, v: PyTree) -> Array:
            return k.cross(u, v)[:, None, :, None] if k.scalar else k.cross_blocks(u, v)

        return self._combine(*map(part, (self.left, self.right), a, b))

    def diagonal_blocks(self, a: PyTree) -> Array:
        def part(k: Any, u: PyTree) -> Array:
            return k.diagonal(u)[:, None, None] if k.scalar else k.diagonal_blocks(u)

        left, right = map(part, (self.left, self.right), a)
        return self._combine(left[:, :, None], right[:, :, None])[:, :, 0]


@pytree
class Sum(_Combination):
    """The kernel of the sum of two independent GPs."""

    def _combine(self, a: Array, b: Array) -> Array:
        if a.shape == b.shape:
            return a + b
        scalar, blocks = sorted((a, b), key=lambda values: values.size)
        return tiled.times_identity(scalar[:, 0, :, 0], blocks.shape[-1]) + blocks

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        left, right = jax.random.split(key)
        return self.left.path(left, x, outputs, size) + self.right.path(right, x, outputs, size)


@pytree
class Product(_Combination):
    """The elementwise product. A scalar factor scales whole blocks, so `2 * kernel` doubles all."""

    def _combine(self, a: Array, b: Array) -> Array:
        return a * b

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        """A sum of products of the two kernels' independent draws.

        One such product has the right covariance but is not normal, which a sum of many nearly is.
        A constant factor only scales the other's draw.
        """
        for constant, other in ((self.left, self.right), (self.right, self.left)):
            if isinstance(constant, Constant):
                return jnp.sqrt(constant.variance) * other.path(key, x, outputs, size)

        def term_fn(key: Array) -> Array:
            left, right = (
                kernel.path(own, x, 1 if kernel.scalar and not self.scalar else outputs, size)
                for kernel, own in zip((self.left, self.right), jax.random.split(key), strict=True)
            )
            return left * right

        return normal_sum(term_fn, key, math.isqrt(size))


@pytree
class OnColumns(Kernel):
    """The kernel that `on` makes. Each hook hands the chosen columns to the one inside."""

    kernel: Any
    _columns: tuple[Any, ...] = static()
    _sliced: bool = static(default=False)  # whether those are the bounds of a slice

    def _inner_inputs(self, x: PyTree) -> Any:
        if getattr(x, "ndim", 0) < 2:
            raise InputError("A kernel on chosen columns needs x as one array, (n, ..., columns).")
        size, columns = x.shape[-1], self._columns
        places = range(size)[slice(*columns)] if self._sliced else columns
        if not places or not all(-size <= place < size for place in places):
            chosen = slice(*columns) if self._sliced else list(columns)
            raise InputError(f"The kernel is on the columns {chosen}, but x has {size}.")
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(shape=(*x.shape[:-1], len(places)))
        return x[..., np.array(places)]

    @property
    def scalar(self) -> bool:
        return self.kernel.scalar

    def output_shape(self, x: PyTree) -> tuple[int, ...] | None:
        return self.kernel.output_shape(self._inner_inputs(x))

    def features(self, x: PyTree) -> PyTree:
        return self.kernel.features(self._inner_inputs(x))

    def cross(self, a: PyTree, b: PyTree) -> Array:
        return self.kernel.cross(a, b)

    def diagonal(self, a: PyTree) -> Array:
        return self.kernel.diagonal(a)

    def cross_blocks(self, a: PyTree, b: PyTree) -> Array:
        return self.kernel.cross_blocks(a, b)

    def diagonal_blocks(self, a: PyTree) -> Array:
        return self.kernel.diagonal_blocks(a)

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        return self.kernel.path(key, self._inner_inputs(x), outputs, size)

    def _listed(self, name: str, x: list[Any]) -> PyTree:
        return checks.as_array(name, x)

    def _with_reals(self) -> Self:
        return replace(self, kernel=self.kernel._with_reals())

    def _pinned(self, x: PyTree) -> Self:
        return replace(self, kernel=self.kernel._pinned(self._inner_inputs(x)))

    def _check(self, x: PyTree) -> None:
        self.kernel._check(self._inner_inputs(x))

    def _checked(self, x: PyTree) -> Self:
        return replace(self, kernel=self.kernel._checked(self._inner_inputs(x)))

    def _differentiable(self, order: int) -> Self:
        return replace(self, kernel=self.kernel._differentiable(order))

    def _for_fit(self, x: PyTree) -> Self:
        kernel = self.kernel._for_fit(self._inner_inputs(x))
        return self if kernel is self.kernel else replace(self, kernel=kernel)

    def _footprint(self, x: PyTree) -> Footprint:
        return self.kernel._footprint(self._inner_inputs(x))

    def _sensitivity(self, x: PyTree) -> Array | float:
        return self.kernel._sensitivity(self._inner_inputs(x))


def normal_sum(draw_fn: Callable[[Array], Array], key: Array, count: int) -> Array:
    """The sum of `count` independent draws, scaled to the covariance of one."""
    return sum_rows(lambda one, _: draw_fn(one[0]), jax.random.split(key, count), 1) / count**0.5
