"""The classic kernels. Each flattens an example to a vector of d inputs."""

import functools
import math
import warnings
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp import checks, inputs
from jaxgp.errors import InputError, InputWarning
from jaxgp.kernels import tiled
from jaxgp.kernels.base import Kernel, normal_sum
from jaxgp.linalg.derivatives import not_negative
from jaxgp.linalg.factor import matmul
from jaxgp.linalg.tiling import map_rows, tiles
from jaxgp.pytrees import PyTree, pytree, static

_FEW_INPUTS = 16  # up to here, differences cost no more than a matrix product
_FAR = 256  # length scales from the origin, where a phase in float32 has four digits left


def flatten_examples(x: PyTree) -> Array:
    """A batch as one (n, d) array."""
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(x)], axis=1)


def _check_scale(name: str, value: Any, x: PyTree | None = None, *, zero: bool = False) -> None:
    """Require one positive number or, given `x`, one for each of its inputs."""
    checks.require_positive(name, value, zero=zero)
    shape = checks.as_array(name, value).shape
    d = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x))
    if shape != () and (x is None or shape != (d,)):
        wanted = "one number" + ("" if x is None else f", or one for each of the {d} inputs")
        raise InputError(f"{name} must be {wanted}, but has shape {shape}.")


@jax.custom_jvp
def _input_by_input(a: Array, b: Array, scale: Array) -> Array:
    """The (n, m) sums Σ ((a − b) · scale)², from (d, n, 1), (d, 1, m) and (d, 1, 1).

    They are written as d additions, which a CPU fuses into one pass, as it does no reduction.
    """
    squares = (((u - v) * s) ** 2 for u, v, s in zip(a, b, scale, strict=True))
    return sum(squares, jnp.zeros((a.shape[1], b.shape[2]), a.dtype))


@_input_by_input.defjvp
def _input_by_input_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The derivative as one reduction, since a gradient would compile several for each input."""
    scaled, change = jax.jvp(lambda a, b, scale: (a - b) * scale, primals, tangents)
    return _input_by_input(*primals), 2 * (scaled * change).sum(0)


def _squared_distances(kernel: "_Stationary", a: Array, b: Array, *, smooth: bool) -> Array:
    """‖(a − b) / lengthscale‖².

    Points are subtracted before they are scaled, which is exact however far out they lie. The
    matrix product cancels near zero, which only a smooth kernel forgives.
    """
    scale = 1 / kernel._lengths(a.shape[1])[None]
    if a.shape[1] <= _FEW_INPUTS:
        return _input_by_input(a.T[:, :, None], b.T[:, None, :], scale.T[:, :, None])

    def by_differences() -> Array:
        row_fn = jax.checkpoint(lambda row: (((b - row[None, :]) * scale) ** 2).sum(1))
        rows = tiled.account(kernel, a).rows(4 * b.size)
        return lax.map(row_fn, a, batch_size=int(max(1, min(8, rows))))

    if not smooth:
        return by_differences()
    centre = lax.stop_gradient(a.mean(0, keepdims=True))
    u, v = (a - centre) * scale, (b - centre) * scale
    rows, columns = (u * u).sum(1), (v * v).sum(1)

    def by_product() -> Array:
        return not_negative(rows[:, None] + columns[None, :] - 2 * matmul(u, v.T))

    # Its error is eps · ‖u‖², which is too much for points many length scales from their centre.
    near = jnp.maximum(rows.max(), columns.max()) < 0.1 / jnp.finfo(a.dtype).eps ** 0.5
    return lax.cond(near, by_product, by_differences)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern(nu: float, squares: Array) -> Array:
    """The Matérn correlation of smoothness `nu`, as a function of the squared distance s²."""
    # The square root has no derivative at zero, and its higher ones overflow next to it.
    apart = squares > jnp.finfo(squares.dtype).eps ** 2 / 4
    s = jnp.where(apart, jnp.sqrt(jnp.where(apart, squares, 1)), 0)
    if nu < 0:  # minus twice the derivative of the next one up, taken as zero on the cusp
        return jnp.where(apart, jnp.exp(-s) / jnp.where(apart, s, 1), 0)
    polynomials: dict[float, Any] = {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + squares / 3}
    return polynomials[nu] * jnp.exp(-s)


@_matern.defjvp
def _matern_jvp(nu: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """In s², each one's derivative is a multiple of the next rougher one, at s = 0 too."""
    if nu < 0:
        return jax.jvp(functools.partial(_matern.fun, nu), primals, tangents)
    slope = _matern(nu - 1, *primals) / (-6 if nu == 2.5 else -2)
    return _matern(nu, *primals), slope * tangents[0]


@jax.custom_jvp
def _turns(rows: Array, frequencies: Array, scales: Array) -> Array:
    """The phases rows @ frequencies, in turns of 2π, give or take whole numbers.

    Far from the origin, as at a timestamp, float32 rounds away the fraction that matters. There
    each number is split into two halves of 12 bits, whose products are exact and can be reduced.
    """
    turns = matmul(rows, frequencies)
    if turns.dtype == jnp.float64:
        return turns

    def halves(values: Array) -> tuple[Array, Array]:
        high = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=11)
        return high, values - high

    def add_input(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        products = (u[:, None] * v[None] for u in halves(pair[0]) for v in halves(pair[1]))
        return total + sum(product - jnp.rint(product) for product in products), None

    far = ((rows / scales[None]) ** 2).sum(1).max() > _FAR**2
    exact_fn = lambda: lax.scan(add_input, jnp.zeros_like(turns), (rows.T, frequencies))[0]
    return lax.cond(far, exact_fn, lambda: turns)


@_turns.defjvp
def _turns_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _turns(*primals), jax.jvp(matmul, primals[:2], tangents[:2])[1]


@pytree
class _Classic(Kernel):
    """A kernel on examples flattened to vectors, with a variance and perhaps a length scale."""

    def _listed(self, name: str, x: list[Any]) -> PyTree:
        """Refuse a list of vectors, and warn of any other list, which is taken as parts.

        These kernels take any pytree, so the wrong reading would give an answer too.
        """
        error = inputs.ambiguous_list(name, x)
        if x[0].ndim == 1:
            raise error
        warnings.warn(f"{error} It is taken as parts.", InputWarning, stacklevel=5)
        return x

    def _with_reals(self) -> Self:
        names = vars(self).keys() & {"lengthscale", "variance", "alpha", "period"}
        reals = {name: checks.as_array(name, getattr(self, name)) * 1.0 for name in sorted(names)}
        return replace(self, **checks.positive_or_nan(reals))

    def features(self, x: PyTree) -> Array:
        return flatten_examples(x)


@pytree
class _Stationary(_Classic):
    """A kernel that depends only on the distance between two inputs, in length scales.

    A subclass declares `variance`, after any argument that it takes before that.
    """

    lengthscale: Any = 1.0
    if TYPE_CHECKING:
        variance: Any = field(init=False)

    def _check(self, x: PyTree) -> None:
        _check_scale("lengthscale", self.lengthscale, x)
        _check_scale("variance", self.variance)

    def diagonal(self, a: Array) -> Array:
        return jnp.full(len(a), self.variance, a.dtype)

    def _lengths(self, size: int) -> Array:
        """The length scale of each of so many features."""
        return jnp.broadcast_to(jnp.asarray(self.lengthscale), (size,))

    def _stretch(self, key: Array, size: int, dtype: Any) -> Array | int:
        """The factors that turn `size` normal frequencies into draws from its spectrum."""
        return 1

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        """Random Fourier features. Each draw has its own, so their covariance is unbiased.

        Where the budget cannot hold all their frequencies, it is a sum of draws with fewer.
        """
        rows = self.features(x)
        size, starts = tiles(size, tiled.account(self, x).rows(16 * (rows.shape[1] + 2 * outputs)))
        draw_fn = functools.partial(self._fourier_draw, rows, outputs, size)
        return draw_fn(key) if len(starts) == 1 else normal_sum(draw_fn, key, len(starts))

    def _fourier_draw(self, rows: Array, outputs: int, size: int, key: Array) -> Array:
        """One (n, outputs) draw: `size` random cosines and sines, with normal weights."""
        keys = jax.random.split(key, 3)
        scales = self._lengths(rows.shape[1])
        frequencies = jax.random.normal(keys[0], (rows.shape[1], size), rows.dtype)
        frequencies *= self._stretch(keys[1], size, rows.dtype) / (2 * math.pi * scales[:, None])
        weights = jax.random.normal(keys[2], (2, size, outputs), rows.dtype)

        def tile_fn(rows: Array) -> Array:
            phases = 2 * math.pi * _turns(rows, frequencies, scales)
            return matmul(jnp.cos(phases), weights[0]) + matmul(jnp.sin(phases), weights[1])

        limit = tiled.account(self, rows).rows(6 * size + 2 * rows.shape[1])
        return jnp.sqrt(self.variance / size) * map_rows(tile_fn, rows, limit)


@pytree
class RBF(_Stationary):
    """k(x, x') = variance · exp(−r²/2), with r = ‖(x − x') / lengthscale‖.

    `lengthscale` is one number, or one for each input.
    """

    variance: Any = 1.0

    def cross(self, a: Array, b: Array) -> Array:
        squares = _squared_distances(self, a, b, smooth=True)
        return self.variance * jnp.exp(-0.5 * squares)


@pytree
class Matern(_Stationary):
    """The Matérn kernel of smoothness `nu`: 0.5, 1.5 or 2.5.

    With s = √(2ν) ‖(x − x') / lengthscale‖ it is variance · exp(−s) times 1, 1 + s or
    1 + s + s²/3. `lengthscale` is one number, or one for each input.
    """

    variance: Any = 1.0
    nu: float = static(default=2.5)
    _on_cusp: bool = static(default=False, saved=False, kw_only=True, repr=False)

    def _check(self, x: PyTree) -> None:
        super()._check(x)
        checks.require_choice("nu", self.nu, (0.5, 1.5, 2.5))

    def _differentiable(self, order: int) -> Self:
        """Its highest derivative has a cusp, which a matrix product would round too coarsely."""
        if order > self.nu:
            raise InputError(
                f"The operator takes derivatives of order {order}, but functions from a Matérn "
                f"kernel with nu={self.nu} have only {int(self.nu)}. Raise nu, or use RBF."
            )
        return replace(self, _on_cusp=order + 1 > self.nu)

    def cross(self, a: Array, b: Array) -> Array:
        squares = _squared_distances(self, a, b, smooth=self.nu > 1 and not self._on_cusp)
        return self.variance * _matern(self.nu, 2 * self.nu * squares)

    def _stretch(self, key: Array, size: int, dtype: Any) -> Array:
        """The spectrum is Student's t with 2ν degrees of freedom: a normal over a scaled χ."""
        squares = jax.random.normal(key, (int(2 * self.nu), size), dtype) ** 2
        return lax.rsqrt(squares.mean(0, keepdims=True))


@pytree
class RationalQuadratic(_Stationary):
    """k(x, x') = variance · (1 + r² / 2α)^−α, with r as for `RBF`: a mixture of length scales.

    As `alpha` grows it becomes the RBF.
    """

    alpha: Any = 1.0
    variance: Any = 1.0

    def _check(self, x: PyTree) -> None:
        super()._check(x)
        _check_scale("alpha", self.alpha)

    def cross(self, a: Array, b: Array) -> Array:
        squares = _squared_distances(self, a, b, smooth=True)
        return self.variance * jnp.exp(-self.alpha * jnp.log1p(squares / (2 * self.alpha)))

    def _stretch(self, key: Array, size: int, dtype: Any) -> Array:
        return jnp.sqrt(jax.random.gamma(key, self.alpha, (1, size), dtype) / self.alpha)


@pytree
class Periodic(_Stationary):
    """k(x, x') = variance · exp(−2 Σ sin²(π (x − x') / period) / lengthscale²), over the inputs.

    `lengthscale` and `period` are each one number, or one for each input. It is the RBF kernel of
    the inputs wound round circles.
    """

    period: Any = 1.0
    variance: Any = 1.0

    def _check(self, x: PyTree) -> None:
        super()._check(x)
        _check_scale("period", self.period, x)

    def features(self, x: PyTree) -> Array:
        rows = flatten_examples(x)
        period = jnp.broadcast_to(jnp.asarray(self.period, rows.dtype).reshape(1, -1), rows.shape)
        angles = 2 * math.pi * lax.rem(rows, period) / period  # exact, however far out x lies
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)

    def _lengths(self, size: int) -> Array:
        return jnp.tile(super()._lengths(size // 2), 2)

    def cross(self, a: Array, b: Array) -> Array:
        return self.variance * jnp.exp(-0.5 * _squared_distances(self, a, b, smooth=True))


@pytree
class Linear(_Classic):
    """k(x, x') = variance · x·x', with one variance or one for each input.

    There is no intercept: `Linear(s) + s` is the kernel of Bayesian linear regression with one.
    """

    variance: Any = 1.0

    def _check(self, x: PyTree) -> None:
        _check_scale("variance", self.variance, x, zero=True)

    def cross(self, a: Array, b: Array) -> Array:
        return matmul(a * jnp.asarray(self.variance).reshape(1, -1), b.T)

    def diagonal(self, a: Array) -> Array:
        return (a * a * jnp.asarray(self.variance).reshape(1, -1)).sum(1)

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        rows = flatten_examples(x) * jnp.sqrt(self.variance).reshape(1, -1)
        return matmul(rows, jax.random.normal(key, (rows.shape[1], outputs), rows.dtype))
