"""The RBF, Matérn and linear kernels. Each flattens an example to a vector of d inputs."""

import functools
import math
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.kernels.base import Kernel
from jaxgp.linalg.factor import matmul
from jaxgp.pytrees import PyTree, pytree, static

_FEW_INPUTS = 16  # up to here, differences cost no more than a matrix product


def flatten_examples(x: PyTree) -> Array:
    """A batch as one (n, d) array."""
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(x)], axis=1)


def _real(name: str, value: Any) -> Any:
    return checks.positive_or_nan(checks.as_array(name, value) * 1.0)


def _check_scale(name: str, value: Any, x: PyTree | None = None, *, zero: bool = False) -> None:
    """Require one positive number or, given `x`, one for each of its inputs."""
    checks.require_positive(name, value, zero=zero)
    shape = checks.as_array(name, value).shape
    d = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x))
    if shape != () and (x is None or shape != (d,)):
        wanted = "one number" + ("" if x is None else f", or one for each of the {d} inputs")
        raise InputError(f"{name} must be {wanted}, but has shape {shape}.")


def _squared_distances(a: Array, b: Array, *, smooth: bool) -> Array:
    """‖a − b‖². The matrix product cancels near zero, which only a smooth kernel forgives."""
    if a.shape[1] <= _FEW_INPUTS:
        squares = ((u[:, None] - v[None, :]) ** 2 for u, v in zip(a.T, b.T, strict=True))
        return functools.reduce(jnp.add, squares)
    if not smooth:
        return _summed_differences(a, b)
    centre = jax.lax.stop_gradient(a.mean(0, keepdims=True))
    a, b = a - centre, b - centre
    rows, columns = (a * a).sum(1), (b * b).sum(1)

    def by_product(a: Array, b: Array) -> Array:
        return jnp.maximum(rows[:, None] + columns[None, :] - 2 * matmul(a, b.T), 0)

    # Its error is eps · ‖a‖², which is too much for points many length scales from their centre.
    near = jnp.maximum(rows.max(), columns.max()) < 0.1 / jnp.finfo(a.dtype).eps ** 0.5
    return jax.lax.cond(near, by_product, _summed_differences, a, b)


def _summed_differences(a: Array, b: Array) -> Array:
    row_fn = jax.checkpoint(lambda row: ((b - row[None, :]) ** 2).sum(1))
    return jax.lax.map(row_fn, a, batch_size=8)


@pytree
class _Stationary(Kernel):
    lengthscale: Any = 1.0
    variance: Any = 1.0

    def with_real_hyperparameters(self) -> Self:
        lengthscale = _real("lengthscale", self.lengthscale)
        return replace(self, lengthscale=lengthscale, variance=_real("variance", self.variance))

    def check(self, x: PyTree) -> None:
        _check_scale("lengthscale", self.lengthscale, x)
        _check_scale("variance", self.variance)

    def features(self, x: PyTree) -> Array:
        return flatten_examples(x) / jnp.asarray(self.lengthscale).reshape(1, -1)

    def diagonal(self, a: Array) -> Array:
        return jnp.full(len(a), self.variance, a.dtype)


@pytree
class RBF(_Stationary):
    """k(x, x') = variance · exp(−r²/2), with r = ‖(x − x') / lengthscale‖.

    `lengthscale` is one number, or one for each input.
    """

    def cross(self, a: Array, b: Array) -> Array:
        return self.variance * jnp.exp(-0.5 * _squared_distances(a, b, smooth=True))


@pytree
class Matern(_Stationary):
    """The Matérn kernel of smoothness `nu`: 0.5, 1.5 or 2.5.

    With s = √(2ν) ‖(x − x') / lengthscale‖ it is variance · exp(−s) times 1, 1 + s or
    1 + s + s²/3. `lengthscale` is one number, or one for each input.
    """

    nu: float = static(default=2.5)

    def check(self, x: PyTree) -> None:
        super().check(x)
        checks.require_choice("nu", self.nu, (0.5, 1.5, 2.5))

    def cross(self, a: Array, b: Array) -> Array:
        squares = 2 * self.nu * _squared_distances(a, b, smooth=self.nu > 1)
        apart = squares > 0  # the square root has no derivative at zero
        s = jnp.where(apart, jnp.sqrt(jnp.where(apart, squares, 1)), 0)
        polynomial = {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + squares / 3}[self.nu]
        return self.variance * polynomial * jnp.exp(-s)


@pytree
class Linear(Kernel):
    """k(x, x') = variance · x·x', with one variance or one for each input.

    There is no intercept: `Linear(s) + s` is the kernel of Bayesian linear regression with one.
    """

    variance: Any = 1.0

    def with_real_hyperparameters(self) -> Self:
        return replace(self, variance=_real("variance", self.variance))

    def check(self, x: PyTree) -> None:
        _check_scale("variance", self.variance, x, zero=True)

    def features(self, x: PyTree) -> Array:
        return flatten_examples(x)

    def cross(self, a: Array, b: Array) -> Array:
        return matmul(a * jnp.asarray(self.variance).reshape(1, -1), b.T)

    def diagonal(self, a: Array) -> Array:
        return (a * a * jnp.asarray(self.variance).reshape(1, -1)).sum(1)
