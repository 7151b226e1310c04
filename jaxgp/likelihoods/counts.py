"""Likelihoods for counts, whose mean is exp(f)."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc, gammainc, gammaincc, gammaln
from jax.typing import DTypeLike

from jaxgp.likelihoods.base import Shape, log_rising
from jaxgp.likelihoods.elementwise import Elementwise
from jaxgp.linalg.factor import variances_of
from jaxgp.linalg.quadrature import normal_grid
from jaxgp.pytrees import pytree


@pytree
class Counts(Elementwise):
    """What they share. A subclass also gives `_at_most`."""

    _link = "exp"
    _wanted = "counts 0, 1, 2, …"

    def supports(self, y: Any) -> Any:
        return (y >= 0) & (y % 1 == 0)

    def _at_most(self, count: Array, f: Array) -> Array:
        raise NotImplementedError

    def _cdf(self, y: Array, f: Array, variance: Array | None, coupling: Any) -> Array:
        count = jax.lax.stop_gradient(jnp.floor(y).clip(0))
        if variance is None:
            return jnp.where(y < 0, 0, self._at_most(count, f))
        nodes, log_weights = normal_grid(5, 101, f.dtype)
        each = jax.vmap(self._at_most, (None, 0))(count, f[None] + nodes * jnp.sqrt(variance)[None])
        return jnp.where(y < 0, 0, (jnp.exp(log_weights) * each).sum(0))


@pytree
class Poisson(Counts):
    """Counts, with rate exp(f)."""

    _canonical = True

    def losses(self, f: Array, y: Array) -> Array:
        return jnp.exp(f) - y * f + gammaln(y + 1)

    def _expected_nll(self, f: Array, covariance: Array, y: Array) -> Array:
        half = variances_of(covariance) / 2
        return self._summed(lambda y: self.losses(f + half, y) + y * half, y)

    def scale(self, f: Array) -> Array:
        return jnp.exp(f / 2)

    def moments(self, f: Array) -> tuple[Array, Array]:
        return jnp.exp(f), jnp.exp(f)

    def _at_most(self, count: Array, f: Array) -> Array:
        return gammaincc(count + 1, jnp.exp(f))


@pytree
class NegativeBinomial(Counts):
    """Counts with mean μ = exp(f) and variance μ + μ² / dispersion. Λ is Fisher's information.

    `dispersion` is one number, or one an output. As it grows this becomes `Poisson`.
    """

    dispersion: Any = 1.0

    def _fitted_to(self, shape: Shape, dtype: DTypeLike) -> Self:
        return self._with_shared(math.prod(shape[1:]), dtype)

    def losses(self, f: Array, y: Array) -> Array:
        k, odds = jnp.asarray(self.dispersion), f - jnp.log(self.dispersion)
        constant = gammaln(y + 1) - log_rising(k, y)
        return k * jax.nn.softplus(odds) + y * jax.nn.softplus(-odds) + constant

    def scale(self, f: Array) -> Array:
        return jnp.exp((f - jax.nn.softplus(f - jnp.log(self.dispersion))) / 2)

    def moments(self, f: Array) -> tuple[Array, Array]:
        return jnp.exp(f), jnp.exp(f) + jnp.exp(2 * f) / self.dispersion

    def _at_most(self, count: Array, f: Array) -> Array:
        k = jnp.broadcast_to(self.dispersion, f.shape)
        # Rounding ruins the beta function of a large count, where the gamma limit is close.
        large = count > jnp.maximum(10 * k, 1e-4 / jnp.finfo(f.dtype).eps)
        limit = gammainc(k, (count + (k + 1) / 2) * jax.nn.softplus(odds := jnp.log(k) - f))
        return jnp.where(large, limit, betainc(k, count + 1, jax.nn.sigmoid(odds)))
