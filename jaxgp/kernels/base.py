"""The kernel contract.

A subclass states the mathematics on one tile. This module checks the arguments, settles the
floating type, and tiles the work under the memory budget. Sums and products are part of the
contract, since every kernel makes them.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, frames, inputs
from jaxgp.errors import InputError
from jaxgp.kernels import evaluation
from jaxgp.linalg import backend, memory
from jaxgp.linalg.factor import einsum, matmul
from jaxgp.linalg.tiling import DEFAULT_MEMORY_BUDGET, map_rows, pairwise
from jaxgp.pytrees import Extensible, PyTree, one_row, pytree, row_count, static, take_rows


class Footprint(NamedTuple):
    """The working memory of a kernel, in array elements, from which tile sizes follow."""

    pair: float = 4  #: for each pair of points in a tile
    point: float = 0  #: for each point, while its features are computed
    tile: float = 1024  #: the most rows a side that are worth taking on a CPU, for its caches
    outputs: float = 3  #: for each further pair of outputs, in blocks


@pytree
class Kernel(Extensible):
    """A covariance function: an immutable pytree whose hyperparameters are differentiable leaves.

    Users call `kernel(x1, x2)`, `diag`, `blocks` and `sample`. A subclass declares its
    hyperparameters as a dataclass does, but needs no decorator. It gives `cross` and `diagonal`,
    and `features` for work that is done once a point. One whose outputs are correlated sets
    `scalar` false and gives `cross_blocks` and `diagonal_blocks` too.

    Attributes:
        memory_budget: Bytes of working memory beside the result. Any value gives the same answer.
    """

    memory_budget: int = static(default=DEFAULT_MEMORY_BUDGET, kw_only=True)

    # What users call.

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
        return self._evaluate("matrix", memory_budget, mesh, x1=x1, x2=x2)

    def diag(self, x: PyTree, *, memory_budget: int | None = None) -> Array:
        """The (n,) diagonal of `kernel(x)`, without the matrix."""
        return self._evaluate("variances", memory_budget, x=x)

    def blocks(
        self,
        x1: PyTree,
        x2: PyTree = None,
        *,
        memory_budget: int | None = None,
        mesh: Mesh | None = None,
    ) -> Array:
        """The (n, c, m, c) covariances between all outputs."""
        return self._evaluate("block_matrix", memory_budget, mesh, x1=x1, x2=x2)

    def matvec(self, x1: PyTree, x2: PyTree, v: Any) -> Array:
        """The product of `blocks(x1, x2)` with v, (m, c), as (n, c), without holding the matrix.

        A scalar kernel takes any (m, ...). The DNN2GP kernel forms no Jacobian either.
        """
        kernel, x1, x2 = self.read(x1=x1, x2=x2)
        v = checks.as_inputs("v", checks.as_array("v", v))
        m, c = row_count(x2), kernel.outputs(x2)
        if len(v) != m or not (kernel.scalar or v.size == m * c):
            raise InputError(
                f"v must have shape ({m}, {c}), one row for each in x2, but has {v.shape}."
            )
        columns = checks.as_reals(v, kernel.dtype(x1)).reshape(m, -1, 1)
        return evaluation.evaluate("apply", kernel, x1, x2, columns).reshape(-1, *v.shape[1:])

    def sample(self, key: Array, x: PyTree, count: int = 1) -> Array:
        """Joint draws from the prior, (count, n, c). A singular matrix needs no jitter."""
        kernel, x = self.read(x=x)
        return evaluation.sample(kernel, key, x, checks.require_count("count", count))

    def __add__(self, other: Any) -> "Kernel":
        return Sum(self, as_kernel(other), memory_budget=self.memory_budget)

    def __mul__(self, other: Any) -> "Kernel":
        return Product(self, as_kernel(other), memory_budget=self.memory_budget)

    __radd__, __rmul__ = __add__, __mul__
    __array_ufunc__ = None  # so that `numpy_scalar * kernel` reaches __rmul__

    # What a subclass gives.

    @property
    def scalar(self) -> bool:
        """Whether the outputs are independent and alike, so that a block is k·I."""
        return True

    def output_shape(self, x: PyTree) -> tuple[int, ...] | None:
        """The shape of one example's outputs, or None for a kernel that serves any."""
        return None

    def check(self, x: PyTree) -> None:
        """Raise `InputError` if the hyperparameters or the inputs do not suit this kernel."""

    @property
    def any_length(self) -> bool:
        """Whether examples may differ in their lengths, if `output_shape` takes them."""
        return False

    @property
    def pairs_any_outputs(self) -> bool:
        """Whether `cross_blocks` takes two sides with different numbers of outputs."""
        return False

    def footprint(self, x: PyTree) -> Footprint:
        return Footprint()

    def features(self, x: PyTree) -> PyTree:
        """Whatever can be computed once a point: a pytree with a leading axis of rows."""
        return x

    def cross(self, a: PyTree, b: PyTree) -> Array:
        """(n, m), from the features of two tiles."""
        raise NotImplementedError

    def diagonal(self, a: PyTree) -> Array:
        """(n,), from the features of one tile."""
        raise NotImplementedError

    def cross_blocks(self, a: PyTree, b: PyTree) -> Array:
        """(n, c, m, c), for a kernel that is not scalar."""
        raise NotImplementedError

    def diagonal_blocks(self, a: PyTree) -> Array:
        """(n, c, c), for a kernel that is not scalar."""
        raise NotImplementedError

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        """(n, outputs): at x, the draw from the prior that `key` stands for.

        One that is approximate has `size` random features or units.
        """
        raise InputError(
            f"{type(self).__name__} cannot draw whole functions, as it has no method `path`. Give "
            "it one, or draw at fixed points with sample(key, x)."
        )

    # What inference calls: pure and tiled, on prepared arguments.

    def read(self, *others: PyTree, **batches: PyTree) -> tuple[Any, ...]:
        """`prepare`, for batches as a user gives them: lists of rows, and frames in any order."""
        (first, x), *rest = batches.items()
        columns = frames.columns_of(x)
        alone = [other for other in batches.values() if not inputs.is_array_list(other)]
        if inputs.is_array_list(x) and alone:
            x = inputs.new_inputs(first, x, checks.as_inputs("x2", alone[0]))
        elif inputs.is_array_list(x):
            x = self.listed(first, x)
        x = checks.as_inputs(first, x)
        later = {
            name: inputs.new_inputs(name, other, x, columns, first, self.try_fn)
            for name, other in rest
        }
        return self._prepared(others, {first: x} | later)

    @property
    def try_fn(self) -> Callable[[PyTree], Any] | None:
        """For `inputs.require_alike`."""
        if not self.any_length:
            return None
        dtype = jnp.result_type(
            float, *filter(checks.is_floating, jax.tree.leaves(self.data_leaves()))
        )
        return lambda x: self.output_shape(self.cast_inputs(take_rows(x, slice(1)), dtype))

    def prepare(self, *others: PyTree, **batches: PyTree) -> tuple[Any, ...]:
        """The kernel and the named batches, checked and in one floating type with `others`."""
        batches = {name: checks.as_inputs(name, x) for name, x in batches.items()}
        inputs.require_alike(batches)
        return self._prepared(others, batches)

    def _prepared(self, others: PyTree, batches: dict[str, PyTree]) -> tuple[Any, ...]:
        dtype = checks.common_dtype(self.data_leaves(), batches, others)
        kernel = checks.cast(self.with_real_hyperparameters(), dtype)
        prepared = [kernel.cast_inputs(x, dtype) for x in batches.values()]
        kernel = kernel.pinned(prepared[0])
        for x in prepared:
            kernel = kernel.checked(x)
        return kernel, *prepared

    def listed(self, name: str, x: list[Any]) -> PyTree:
        """How to read a list of arrays of one shape when nothing else says: here, as a pytree."""
        return x

    def pinned(self, x: PyTree) -> Self:
        """This kernel with any function of the user's pinned to its graph on inputs like x."""
        return self

    def with_real_hyperparameters(self) -> Self:
        """`RBF(1, 2)` and `RBF([1.0, 2.0])` as they were meant: floating arrays.

        Here, that is a whole number in a field which is declared `float`, so that `tune` finds it.
        """
        declared = (field.name for field in fields(self) if field.type in (float, "float"))
        whole = [name for name in declared if isinstance(getattr(self, name), numbers.Integral)]
        reals: Any = {name: float(getattr(self, name)) for name in whole}
        return replace(self, **reals) if reals else self

    def checked(self, x: PyTree) -> Self:
        """This kernel after `check`. One whose check may be traced turns itself to NaN here."""
        self.check(x)
        return self

    def sensitivity(self, x: PyTree) -> Array | float:
        """How many machine epsilons its values are out by, between inputs as close as x's."""
        return 1.0

    def data_leaves(self) -> PyTree:
        """The leaves that have a say in the floating type: weights do, hyperparameters do not."""
        return None

    def cast_inputs(self, x: PyTree, dtype: Any) -> PyTree:
        """Integers count as real numbers, unless a subclass has another use for them."""
        return checks.as_reals(x, dtype)

    def with_budget(self, memory_budget: int | None) -> Self:
        if memory_budget is None:
            return self
        checks.require_positive("memory_budget", memory_budget)
        return replace(self, memory_budget=int(memory_budget))

    def outputs(self, x: PyTree) -> int:
        return math.prod(self.output_shape(x) or ())

    def matrix(self, x1: PyTree, x2: PyTree = None) -> Array:
        return self._tiled(self.cross, x1, x2, 1)

    def block_matrix(self, x1: PyTree, x2: PyTree = None, features: Any = (None, None)) -> Array:
        """`features` are those of each side, where they have been computed already."""
        if self.scalar:
            return times_identity(self.matrix(x1, x2), self.outputs(x1))
        pairs = self.outputs(x1) * self.outputs(x1 if x2 is None else x2)
        return self._tiled(self.cross_blocks, x1, x2, pairs, features)

    def apply(self, x1: PyTree, x2: PyTree, v: Array) -> Array:
        """K v, from (m, c, k) to (n, c, k), a strip of K at a time."""
        m, c, _ = v.shape

        def strip_fn(tile: PyTree) -> Array:
            if self.scalar:
                return matmul(self.matrix(tile, x2), v.reshape(m, -1)).reshape(-1, *v.shape[1:])
            return einsum("ncmd,mdk->nck", self.block_matrix(tile, x2), v)

        return map_rows(strip_fn, x1, self.account(x1).rows(4 * m * (1 if self.scalar else c * c)))

    def variances(self, x: PyTree) -> Array:
        return map_rows(lambda t: self.diagonal(self.features(t)), x, self.row_limit(x))

    def block_variances(self, x: PyTree) -> Array:
        return map_rows(lambda t: self.diagonal_blocks(self.features(t)), x, self.row_limit(x))

    def row_limit(self, x: PyTree) -> float:
        """How many rows can have their features and diagonal computed at once."""
        footprint = self.footprint(x)
        return self.account(x).rows(2 * (footprint.pair + footprint.point + self.feature_size(x)))

    def dtype(self, x: PyTree) -> Any:
        return jnp.result_type(jnp.float32, *filter(checks.is_floating, jax.tree.leaves((self, x))))

    def account(self, x: PyTree) -> memory.Account:
        return memory.Account(self.memory_budget, self.dtype(x))

    def feature_size(self, x: PyTree) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(self.features, one_row(x))))

    def all_features(self, x: PyTree) -> PyTree:
        return map_rows(self.features, x, self.row_limit(x))

    def _tiled(
        self,
        fn: Callable[..., Array],
        x1: PyTree,
        x2: PyTree,
        output_pairs: int,
        made: Any = (None, None),
    ) -> Array:
        sides, budget = [x1] if x2 is None else [x1, x2], self.account(x1).elements
        footprint = Footprint(*map(max, zip(*map(self.footprint, sides), strict=True)))
        sizes = [self.feature_size(x) for x in sides]
        pair = footprint.pair + footprint.outputs * (output_pairs - 1)
        limit, longest = math.sqrt(budget / 2 / pair), budget / 4 / (footprint.pair + max(sizes))
        if backend.on_cpu():
            limit = min(limit, footprint.tile / math.sqrt(output_pairs))
        held = sum(row_count(x) * size for x, size in zip(sides, sizes, strict=True))
        made = [
            self.all_features(x) if features is None and held <= budget / 2 else features
            for x, features in zip(sides, made, strict=False)
        ]
        # Features that are too many to keep are computed for each tile.
        late = [x for x, features in zip(sides, made, strict=True) if features is None]
        longest = min([longest, *(self.row_limit(x) / 2 for x in late)])
        a, b, *_ = *(x if f is None else f for x, f in zip(sides, made, strict=True)), None
        ready_fn = lambda tile, side: self.features(tile) if made[side] is None else tile
        tile_fn = lambda a, b: fn(ready_fn(a, 0), ready_fn(b, -1))
        return pairwise(tile_fn, a, b, min(limit, longest), longest)

    def _evaluate(
        self, method: str, memory_budget: int | None, mesh: Mesh | None = None, **given: PyTree
    ) -> Array:
        if len(given) == 2 and (given["x2"] is None or given["x2"] is given["x1"]):
            del given["x2"]
        kernel = self.with_budget(self.memory_budget if memory_budget is None else memory_budget)
        kernel, *batches = kernel.read(**given)
        shapes = [kernel.output_shape(x) for x in batches]
        if shapes[0] != shapes[-1] and (method == "matrix" or not kernel.pairs_any_outputs):
            raise InputError(
                f"The outputs have shape {shapes[0]} at x1 and {shapes[-1]} at x2, so they do not "
                "pair up. Only the blocks of a network's own kernel can be taken between those."
            )
        return evaluation.evaluate(method, kernel, *batches, mesh=mesh)


def times_identity(matrix: Array, c: int) -> Array:
    """The (n, c, m, c) blocks k·I."""
    return matrix[:, None, :, None] * jnp.eye(c, dtype=matrix.dtype)[None, :, None, :]


@pytree
class Constant(Kernel):
    """k(x, x') = variance. A number that is added to or multiplies a kernel becomes this."""

    variance: Any

    @property
    def any_length(self) -> bool:
        return True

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

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        scale = jnp.sqrt(self.features(x))[:, None]
        return scale * jax.random.normal(key, (1, outputs), scale.dtype)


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

    @property
    def any_length(self) -> bool:
        return self.left.any_length and self.right.any_length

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
        return Footprint(
            a.pair + b.pair, a.point + b.point, min(a.tile, b.tile), max(a.outputs, b.outputs)
        )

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

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        left, right = jax.random.split(key)
        return self.left.path(left, x, outputs, size) + self.right.path(right, x, outputs, size)


@pytree
class Product(_Combination):
    """The elementwise product. A scalar factor scales whole blocks, so `2 * kernel` doubles all."""

    def combine(self, a: Array, b: Array) -> Array:
        return a * b

    def widen(self, values: Array, identity: Array) -> Array:
        return values

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        """Products of independent draws have the right covariance, and a sum of many is normal."""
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


def normal_sum(draw_fn: Callable[[Array], Array], key: Array, count: int) -> Array:
    """The sum of `count` independent draws, scaled to the covariance of one."""
    keys = jax.random.split(key, count)
    zeros = jnp.zeros_like(jax.eval_shape(draw_fn, keys[0]))
    total = jax.lax.scan(lambda total, key: (total + draw_fn(key), None), zeros, keys)[0]
    return total / math.sqrt(count)
