"""Likelihoods under which each output is observed on its own."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import entr, gammaln
from jax.scipy.stats import multivariate_normal, norm
from jax.typing import DTypeLike

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.likelihoods.base import Likelihood, whole_numbers
from jaxgp.linalg.factor import variances_of
from jaxgp.linalg.quadrature import expected_softplus
from jaxgp.pytrees import is_traced, pytree, static


@pytree
class Elementwise(Likelihood):
    """A likelihood under which the outputs are independent, so that Λ is diagonal.

    Where there are several outputs, a target of NaN is missing, and counts for nothing.
    """

    form: ClassVar[str] = "diagonal"

    def losses(self, f: Array, y: Array) -> Array:
        """ℓ for each output, (n, c)."""
        raise NotImplementedError

    def scale(self, f: Array) -> Array:
        """The diagonal of L, (n, c), where the outputs are observed."""
        raise NotImplementedError

    def observed(self, y: Any) -> Any:
        """Whether each target counts, (n, c). It is concrete if y is."""
        if y.shape[1] == 1:
            return np.ones(y.shape, bool)
        return ~jnp.isnan(y) if is_traced(y) else ~np.isnan(np.asarray(y))

    def require_complete(self, y: Any, what: str) -> None:
        if checks.known_false(self.observed(y)):
            raise InputError(
                f"y has missing values (NaN, or an infinite noise), which {what} cannot take. Pass "
                "all the rows as arrays, or leave those rows out."
            )

    def _summed(self, losses_fn: Callable[[Array], Array], y: Array) -> Array:
        seen = self.observed(y)
        known = jnp.where(seen, jnp.where(jnp.isinf(y), jnp.nan, y), 0)
        return jnp.where(seen, losses_fn(known), 0).sum(-1)

    def nll(self, f: Array, y: Array) -> Array:
        return self._summed(functools.partial(self.losses, f), y)

    def observed_scale(self, f: Array, y: Array) -> Array:
        return jnp.where(self.observed(y), self.scale(f), 0)

    def root(self, f: Array, y: Array) -> Array:
        return jax.vmap(jnp.diag)(self.observed_scale(f, y))

    def root_times(self, f: Array, y: Array, u: Array) -> Array:
        return self.observed_scale(f, y) * u

    def of_outputs(self, numbers: Array) -> Self:
        return replace(self, columns=None)

    def _whole(self, y: Array, stop: float, wanted: str) -> Array:
        """`whole_numbers`. As NaN means missing here, a traced fault becomes infinite."""
        seen, arrays = self.observed(y), jnp if is_traced(y) else np
        checked = whole_numbers(arrays.where(seen, y, 0), stop, wanted)
        return jnp.where(jnp.isnan(checked), jnp.inf, y) if is_traced(y) else y


@pytree
class Gaussian(Elementwise):
    """y = f + noise.

    `noise_variance` is one number, one an output (c,), one an example (n,), or one for each (n, c).
    Where n = c, say which by shaping it (1, c) or (n, 1). An example's noise may be infinite, which
    marks its target as missing.

    Attributes:
        gaps: Whether some training targets are known to be missing. It is set from them.
    """

    noise_variance: Any = 1.0
    gaps: bool = static(default=False, kw_only=True, repr=False)
    quadratic: ClassVar[bool] = True

    @property
    def per_example(self) -> bool:
        return jnp.ndim(self.noise_variance) == 2 and len(self.noise_variance) > 1

    def fitted_to(self, output_shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        noise = checks.as_array("noise_variance", self.noise_variance)
        checks.require_positive("noise_variance", noise, zero=True, inf=True)
        n, c = output_shape[0], math.prod(output_shape[1:])
        if noise.shape == (n,) == output_shape[1:] and n > 1:
            raise InputError(
                f"noise_variance has shape ({n},), which could be one an example or one an output. "
                f"Shape it ({n}, 1) or (1, {c})."
            )
        shapes = {output_shape[1:]: (1, c), (n,): (n, 1), output_shape: (n, c), (1,): (), (): ()}
        shapes |= {shape: shape for shape in [(1, c), (n, 1), (n, c)]}
        if noise.shape not in shapes:
            raise InputError(
                f"noise_variance has shape {noise.shape}, but must be one number, one for each of "
                f"the {c} outputs or one for each of the {n} examples."
            )
        noise = checks.as_reals(checks.positive_or_nan(noise).reshape(shapes[noise.shape]), dtype)
        if noise.shape[:1] != (n,):
            checks.require_positive("A noise_variance that all examples share", noise, zero=True)
        return replace(self, noise_variance=noise, gaps=False)

    def observed(self, y: Any) -> Any:
        noise = self.noise_variance
        if jnp.ndim(noise) < 2:
            return super().observed(y)
        return super().observed(y) & (jnp if is_traced(noise) else np).not_equal(noise, np.inf)

    def noting_gaps(self, y: Array) -> Self:
        return replace(self, gaps=True) if checks.known_false(self.observed(y)) else self

    @property
    def alike_for_outputs(self) -> bool:
        return not self.gaps and jnp.shape(self.noise_variance)[1:] in ((), (1,))

    def joined(self, rows: Any, new: Self, new_rows: int) -> Self:
        if new is self:
            return self
        rows = len(self.noise_variance) if self.per_example else rows
        if is_traced(rows):
            raise InputError(
                "New rows with a noise of their own need the number of old ones, which is traced "
                "here. Close over the posterior, or leave out likelihood=."
            )
        old, added = (jnp.atleast_2d(part.noise_variance) for part in (self, new))
        c = max(old.shape[1], added.shape[1])
        parts = jnp.broadcast_to(old, (int(rows), c)), jnp.broadcast_to(added, (new_rows, c))
        return replace(self, noise_variance=jnp.concatenate(parts))

    def hyperparameters(self) -> dict[str, tuple[Array, Array]]:
        """A noise for each output is tuned as such, but noise by example gets one factor."""
        noise = self.noise_variance
        return {"noise_variance": (noise, noise[0, 0] if self.per_example else noise)}

    def take(self, rows: Any) -> Self:
        return replace(self, noise_variance=self.noise_variance[rows]) if self.per_example else self

    def of_outputs(self, numbers: Array) -> Self:
        noise = self.noise_variance
        noise = jnp.take_along_axis(noise, numbers, 1) if noise.shape[1:] > (1,) else noise
        return replace(self, noise_variance=noise, columns=None)

    def _finite_noise(self, f: Array) -> Array:
        noise = self.moments(f)[1]
        return jnp.where(jnp.isinf(noise), 1, noise) if jnp.ndim(self.noise_variance) else noise

    def losses(self, f: Array, y: Array) -> Array:
        variance = self._finite_noise(f)
        return 0.5 * ((f - y) ** 2 / variance + jnp.log(2 * jnp.pi * variance))

    def scale(self, f: Array) -> Array:
        return jax.lax.rsqrt(self._finite_noise(f))

    def moments(self, f: Array) -> tuple[Array, Array]:
        return f, jnp.broadcast_to(jnp.asarray(self.noise_variance, f.dtype), f.shape)

    def coupling(self, f: Array, variance: Array, covariance_fn: Callable[[], Any]) -> Any:
        return covariance_fn()

    def log_predictive(self, y: Array, f: Array, variance: Array, coupling: Any) -> Array:
        noise, seen = self._finite_noise(f), jnp.asarray(self.observed(y))
        if coupling is None:
            return self._summed(lambda y: norm.logpdf(y, f, jnp.sqrt(variance + noise)), y)
        # A missing target stands alone at its mean, with the variance that gives it a density of 1.
        total = jnp.where(seen[:, :, None] & seen[:, None, :], coupling, 0)
        total += jax.vmap(jnp.diag)(jnp.where(seen, noise, 1 / (2 * jnp.pi)))
        return jnp.asarray(jax.vmap(multivariate_normal.logpdf)(jnp.where(seen, y, f), f, total))


@pytree
class Bernoulli(Elementwise):
    """Labels 0 and 1, with P(y = 1) = sigmoid(f): one logit a label."""

    link: ClassVar[str] = "sigmoid"
    classifies: ClassVar[bool] = True

    def targets(self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._whole(super().targets(y, output_shape, dtype), 2, "the labels 0 and 1")

    def losses(self, f: Array, y: Array) -> Array:
        return jax.nn.softplus((1 - 2 * y) * f)

    def expected_nll(self, f: Array, covariance: Array, y: Array) -> Array:
        variance = variances_of(covariance).clip(0)
        return self._summed(lambda y: expected_softplus((1 - 2 * y) * f, variance), y)

    def scale(self, f: Array) -> Array:
        # In logs, so that a confident logit gives zero and a finite derivative.
        return jnp.exp(0.5 * (jax.nn.log_sigmoid(f) + jax.nn.log_sigmoid(-f)))

    def moments(self, f: Array) -> tuple[Array, Array]:
        return jax.nn.sigmoid(f), self.scale(f) ** 2

    def entropy(self, probabilities: Array) -> Array:
        return (
            (entr(probabilities) + entr(1 - probabilities)).reshape(len(probabilities), -1).sum(1)
        )


@pytree
class Poisson(Elementwise):
    """Counts, with rate exp(f)."""

    link: ClassVar[str] = "exp"

    def targets(self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._whole(super().targets(y, output_shape, dtype), np.inf, "counts 0, 1, 2, …")

    def losses(self, f: Array, y: Array) -> Array:
        return jnp.exp(f) - y * f + gammaln(y + 1)

    def expected_nll(self, f: Array, covariance: Array, y: Array) -> Array:
        half = variances_of(covariance) / 2
        return self._summed(lambda y: self.losses(f + half, y) + y * half, y)

    def scale(self, f: Array) -> Array:
        return jnp.exp(f / 2)

    def moments(self, f: Array) -> tuple[Array, Array]:
        return jnp.exp(f), jnp.exp(f)
