"""What a kernel states: its mathematics on one tile of inputs.

`arguments.py` and `tiled.py` build everything else from these methods, and `base.Kernel` offers
that to users. A kernel from outside jaxgp needs only `cross` and `diagonal`. The methods with an
underscore are hooks for jaxgp's own kernels, which only those two modules call, and kernels that
hold another. Each has a default that suits a kernel on arrays of real numbers.
"""

import numbers
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, ClassVar, NamedTuple, Self

from jax import Array
from jax.typing import DTypeLike

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.linalg.tiling import DEFAULT_MEMORY_BUDGET
from jaxgp.pytrees import Extensible, Fixed, PyTree, pytree, static


class Footprint(NamedTuple):
    """The working memory of a kernel, in array elements, from which tile sizes follow."""

    pair: float = 4  #: for each pair of points in a tile
    point: float = 0  #: for each point, while its features are computed
    tile: float = 1024  #: the most rows a side that are worth taking on a CPU, for its caches
    outputs: float = 3  #: for each further pair of outputs, in blocks


@pytree
class Nugget(Fixed):
    """White noise in a kernel. It is in its `diagonal`, and so in k(x), but never in its `cross`.

    Attributes:
        share: Of each variance.
        size: That share of the mean variance, on the rows that it was found for.
    """

    share: Array
    size: Array


@pytree
class Covariance(Extensible):
    """The methods that a subclass of `Kernel` gives. Only `cross` and `diagonal` are required."""

    memory_budget: int = static(default=DEFAULT_MEMORY_BUDGET, kw_only=True)

    def __init_subclass__(cls, **options: Any) -> None:
        """A user's kernel with new mathematics must not inherit the draws of the old."""
        super().__init_subclass__(**options)
        changed = vars(cls).keys() & {"cross", "features"} and "path" not in vars(cls)
        if changed and not cls.__module__.startswith("jaxgp."):
            cls.path = Covariance.path  # type: ignore[method-assign]

    def cross(self, a: PyTree, b: PyTree) -> Array:
        """The (n, m) covariances between two tiles, from their `features`."""
        raise NotImplementedError

    def diagonal(self, a: PyTree) -> Array:
        """The (n,) variances of one tile, from its `features`."""
        raise NotImplementedError

    def features(self, x: PyTree) -> PyTree:
        """Whatever can be computed once a point: a pytree with a leading axis of rows."""
        return x

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        """(n, outputs): at x, the draw from the prior that `key` stands for.

        One that is approximate has `size` random features or units.
        """
        raise InputError(
            f"{type(self).__name__} cannot draw whole functions, as it has no method `path`. Give "
            "it one, or draw at fixed points with sample(key, x)."
        )

    @property
    def scalar(self) -> bool:
        """Whether the outputs are independent and alike, so that a block is k·I.

        A kernel that says False also gives `cross_blocks(a, b)`, (n, c, m, c), and
        `diagonal_blocks(a)`, (n, c, c).
        """
        return True

    def output_shape(self, x: PyTree) -> tuple[int, ...] | None:
        """The shape of one example's outputs, or None for a kernel that serves any."""
        return None

    # How it takes its arguments, in the order that `arguments.prepare` asks.

    @property
    def _any_length(self) -> bool:
        """Whether two batches may have examples of different lengths, as sequences do."""
        return False

    def _listed(self, name: str, x: list[Any]) -> PyTree:
        """Read a list of arrays of one shape, when no other argument shows what it means.

        It may be the rows of one array, or a pytree of parts. By default it is a pytree.
        """
        return x

    def _with_reals(self) -> Self:
        """This kernel with floating hyperparameters, as `RBF(1, 2)` and `RBF([1.0, 2.0])` mean.

        By default that converts whole numbers in fields declared `float`, so that `tune` finds
        them.
        """
        declared = (field.name for field in fields(self) if field.type in (float, "float"))
        whole = [name for name in declared if isinstance(getattr(self, name), numbers.Integral)]
        reals: Any = {name: float(getattr(self, name)) for name in whole}
        return replace(self, **reals) if reals else self

    def _cast(self, x: PyTree, dtype: DTypeLike) -> PyTree:
        """x in that floating type. Integers count as reals, unless a subclass indexes by them."""
        return checks.as_reals(x, dtype)

    def _pinned(self, x: PyTree) -> Self:
        """This kernel with any function of the user's pinned to its graph on inputs like x."""
        return self

    def _check(self, x: PyTree) -> None:
        """Raise `InputError` if the hyperparameters or the inputs do not suit this kernel."""

    def _checked(self, x: PyTree) -> Self:
        """This kernel, after `_check` and any check that is too slow to repeat for each prediction.

        If such a check fails under a trace, where it cannot raise, the kernel's values become NaN.
        """
        self._check(x)
        return self

    def _differentiable(self, order: int) -> Self:
        """This pinned kernel, in a form whose derivatives of that order in each input are right.

        It raises `InputError`, with the cause, if they do not exist at x = x'.
        """
        return self

    def _for_fit(self, x: PyTree) -> Self:
        """This kernel, with a `Nugget` for x if its entries have errors of their own."""
        return self

    _inner_inputs: ClassVar[Any] = None
    """For one that only adapts its field `kernel`: a method from x to the inputs that that sees."""

    # What it costs, and shortcuts for `tiled`.

    def _footprint(self, x: PyTree) -> Footprint:
        """The working memory that it needs for examples like those of x."""
        return Footprint()

    def _sensitivity(self, x: PyTree) -> Array | float:
        """How many machine epsilons its values are out by, between inputs as close as x's."""
        return 1.0

    def _averaged(self) -> Self:
        """This kernel, or a cheaper one that has only its `cross` and `diagonal`."""
        return self

    def _over_outputs(self, mean_fn: Callable[..., Array], *sides: PyTree) -> Array:
        """`mean_fn(*sides)`, where `mean_fn` averages over the outputs of one or two batches.

        A kernel with very many outputs may call it on a few at a time, and add up the results.
        """
        return mean_fn(*sides)

    def _product(self, x1: PyTree, x2: PyTree, v: Array) -> Array | None:
        """`tiled.apply`, if the kernel has a quicker way than through its matrix."""
        return None
