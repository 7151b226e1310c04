"""Real targets whose noise has heavy tails, or a variance that is learnt.

Neither loss is convex, so Λ is Fisher's information. Given Gaussian outputs, each target is a
mixture of normal distributions, from which its density and its intervals both follow.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, ndtr
from jax.typing import DTypeLike

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.likelihoods.base import Likelihood, Shape, log_rising, without_ones
from jaxgp.likelihoods.elementwise import Elementwise
from jaxgp.linalg.derivatives import safe_rsqrt
from jaxgp.linalg.factor import as_blocks
from jaxgp.linalg.quadrature import log_sum_exp, normal_grid
from jaxgp.pytrees import pytree, static

_PARTS = 257


class _Mixture(NamedTuple):
    """Normal distributions for each target. Every array broadcasts to (parts, n, k)."""

    log_weights: Array
    means: Array
    log_variances: Array

    @classmethod
    def of(cls, log_weights: Array, means: Array, latent: Array, log_noise: Array) -> "_Mixture":
        """With the variance `latent`, (n, k), added to each part's noise."""
        log_latent = jnp.log(latent.clip(jnp.finfo(latent.dtype).tiny))
        return cls(log_weights, means, jnp.logaddexp(log_latent[None], log_noise))

    def log_density(self, y: Array) -> Array:
        losses = self._standard(y) ** 2 + self.log_variances + math.log(2 * math.pi)
        return log_sum_exp(self.log_weights - losses / 2)

    def cdf(self, y: Array) -> Array:
        return (jnp.exp(self.log_weights) * ndtr(self._standard(y))).sum(0)

    def _standard(self, y: Array) -> Array:
        return (y[None] - self.means) * jnp.exp(-self.log_variances / 2)


@pytree
class StudentT(Elementwise):
    """y = f + scale · t, with `df` degrees of freedom. An outlier then hardly moves the fit.

    Each is one number, or one an output. The variance of y is infinite unless `df` is above 2.
    """

    df: Any = 4.0
    scale: Any = 1.0
    _noise = "scale", 2
    _convex = False

    def _fitted_to(self, shape: Shape, dtype: DTypeLike) -> Self:
        return self._with_shared(math.prod(shape[1:]), dtype)

    def losses(self, f: Array, y: Array) -> Array:
        df = jnp.asarray(self.df)
        constant = jnp.log(self.scale) + jnp.log(jnp.pi * df) / 2 - log_rising(df / 2, 0.5)
        return (df + 1) / 2 * jnp.log1p(((y - f) / self.scale) ** 2 / df) + constant

    def _needs_convexity(self) -> bool:
        return False

    def _observed_scale(self, f: Array, y: Array) -> Array:
        root = jnp.sqrt((self.df + 1) / (self.df + 3)) / self.scale
        return jnp.where(self._observed(y), jnp.asarray(root, f.dtype), 0)

    def _spread(self, f: Array) -> Array:
        return jnp.broadcast_to(jnp.asarray(self.scale, f.dtype) ** 2, f.shape)

    def moments(self, f: Array) -> tuple[Array, Array]:
        ratio = self.df / jnp.where(self.df > 2, self.df - 2, 1)
        return f, jnp.where(self.df > 2, ratio * self._spread(f), jnp.inf)

    def log_predictive(self, y: Array, f: Array, variance: Array, covariance: Any) -> Array:
        """The sum over the outputs, each on its own marginal."""
        return self._summed(lambda y: self._mixture(y, f, variance).log_density(y), y)

    def _cdf(self, y: Array, f: Array, variance: Array | None, coupling: Any) -> Array:
        if variance is not None:
            return self._mixture(f, f, variance).cdf(y)
        df = jnp.broadcast_to(self.df, f.shape)
        tail = betainc(df / 2, 0.5, df / (df + ((y - f) / self.scale) ** 2)) / 2
        return jnp.where(y < f, tail, 1 - tail)

    def _mixture(self, y: Array, f: Array, variance: Array) -> _Mixture:
        """The noise's precision has a gamma distribution, summed on an even grid in its log.

        The grid reaches down to the precisions that would explain y, however far out that is.
        """
        half, spread = jnp.broadcast_to(self.df / 2, f.shape), self._spread(f)
        width = 8 / jnp.sqrt(half)
        low = -jnp.log1p((y - f) ** 2 / spread / (2 * half)) - width - 25 / half
        low, high = jax.lax.stop_gradient((low, jnp.log1p(width + 25 / half)))
        shares = jnp.asarray(np.linspace(0, 1, _PARTS)[:, None, None], f.dtype)
        logs = low[None] + shares * (high - low)[None]
        log_weights = jax.nn.log_softmax(half[None] * (logs - jnp.expm1(logs)), axis=0)
        return _Mixture.of(log_weights, f[None], variance, jnp.log(spread)[None] - logs)


@pytree
class Heteroscedastic(Likelihood):
    """Gaussian noise whose variance is learnt: each target has two outputs, a mean and a log s.

    The outputs' last axis holds the means and then their s. So one target takes outputs (n, 2),
    and k take (n, 2k) or (n, k, 2). A pair of arrays `(means, s)` will do too. Intervals and the
    two parts of the variance of y have the shape of the targets.

    Attributes:
        noise_factor: The noise variance is this times exp(s): one number, or one a target.
        width: How many means the last axis holds. It is set from the outputs.
        target_shape: That of one example's targets. It is set from them.
    """

    noise_factor: Any = 1.0
    width: int | None = static(default=None, kw_only=True, repr=False)
    target_shape: Shape | None = static(default=None, kw_only=True, repr=False)
    _noise = "noise_factor", 1
    _convex = False

    def latent_shape(self, y: Any) -> Shape:
        return (*without_ones(y.shape[1:]), 2)

    def _fitted_to(self, shape: Shape, dtype: DTypeLike) -> Self:
        *_, last = without_ones(shape[1:]) or (1,)
        if last % 2:
            raise InputError(
                "Heteroscedastic needs a mean and a log variance for each target on the last axis, "
                f"but the outputs have shape {shape}."
            )
        return replace(self._with_shared(math.prod(shape[1:]) // 2, dtype), width=last // 2)

    def _prepare(
        self, y: Any, shape: Shape, dtype: DTypeLike, rows: int | None = None
    ) -> tuple[Self, Array]:
        likelihood, targets = super()._prepare(y, shape, dtype, rows)
        return replace(likelihood, target_shape=likelihood._read(y, shape[0]).shape[1:]), targets

    def _targets(self, y: Any, shape: Shape, dtype: DTypeLike) -> Array:
        if without_ones((y := self._read(y, shape[0])).shape[1:]) != _of_targets(shape):
            raise InputError(
                f"y has shape {y.shape}, but outputs of shape {shape} stand for targets of shape "
                f"{(len(y), *_of_targets(shape))}: their last axis holds means, then log variances."
            )
        return checks.as_reals(y.reshape(len(y), -1), dtype)

    def _shaped(self, values: Array, shape: Shape) -> Array:
        own = self.target_shape
        fits = own is not None and math.prod(own) == values.shape[1]
        return values.reshape(len(values), *(own if fits else _of_targets(shape)))  # type: ignore[misc]

    def _halves(self, outputs: Any) -> tuple[Array, Array]:
        """From (n, c) to the entries of the means and of the log variances, each (n, k)."""
        pairs = outputs.reshape(len(outputs), -1, 2, self.width or outputs.shape[1] // 2)
        return pairs[:, :, 0].reshape(len(outputs), -1), pairs[:, :, 1].reshape(len(outputs), -1)

    def _normal(self, f: Array) -> tuple[Array, Array]:
        """The targets' means and log variances."""
        mean, s = self._halves(f)
        return mean, s + jnp.log(self.noise_factor)

    def nll(self, f: Array, y: Array) -> Array:
        mean, s = self._normal(f)
        return 0.5 * ((y - mean) ** 2 * jnp.exp(-s) + s + math.log(2 * math.pi)).sum(1)

    def root(self, f: Array, y: Array) -> Array:
        return as_blocks(self._root_times(f, y, jnp.ones_like(f)))

    def _root_times(self, f: Array, y: Array, u: Array) -> Array:
        s = self._normal(f)[1].reshape(len(f), -1, self.width or f.shape[1] // 2)
        return jnp.stack([jnp.exp(-s / 2), jnp.full_like(s, 0.5**0.5)], 2).reshape(f.shape) * u

    def moments(self, f: Array) -> tuple[Array, Array]:
        mean, s = self._normal(f)
        return mean, jnp.exp(s)

    def _epistemic(self, f: Array, variance: Array, coupling: Any) -> Array:
        return self._halves(variance)[0]

    def log_predictive(self, y: Array, f: Array, variance: Array, covariance: Any) -> Array:
        """The sum over the targets, each on the joint marginal of its own two outputs."""
        return self._mixture(f, variance, covariance).log_density(y).sum(1)

    def _cdf(self, y: Array, f: Array, variance: Array | None, coupling: Any) -> Array:
        if variance is not None:
            return self._mixture(f, variance, coupling).cdf(y)
        mean, s = self._normal(f)
        return ndtr((y - mean) * jnp.exp(-s / 2))

    def _mixture(self, f: Array, variance: Array, covariance: Array | None) -> _Mixture:
        """Given s the mean is still Gaussian, so only s is summed over."""
        (mean, s), (of_mean, of_s) = self._normal(f), self._halves(variance)
        slope, inverse = jnp.zeros_like(mean), safe_rsqrt(of_s)
        if covariance is not None:
            rows, columns = (one[0] for one in self._halves(np.arange(f.shape[1])[None]))
            slope = covariance[:, rows, columns] * inverse
        nodes, log_weights = normal_grid(9, _PARTS, f.dtype)
        means, logs = mean[None] + nodes * slope[None], s[None] + nodes * (of_s * inverse)[None]
        return _Mixture.of(log_weights, means, of_mean - slope**2, logs)


def _of_targets(shape: Shape) -> Shape:
    """The shape of one example's targets, without ones, from that of all the outputs."""
    *others, last = without_ones(shape[1:])
    return without_ones((*others, last // 2))
