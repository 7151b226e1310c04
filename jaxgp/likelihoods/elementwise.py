"""Likelihoods under which each output is observed on its own."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import entr, ndtr
from jax.scipy.stats import multivariate_normal, norm
from jax.typing import DTypeLike

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.likelihoods.base import Likelihood, Shape, require_valid, shrunk
from jaxgp.linalg.derivatives import safe_sqrt
from jaxgp.linalg.factor import variances_of
from jaxgp.linalg.quadrature import expected_softplus, log_expectation
from jaxgp.pytrees import is_traced, pytree, static


@pytree
class Elementwise(Likelihood):
    """A likelihood under which each output has a target of its own, so that Λ is diagonal.

    A subclass gives `losses`, and gets `nll` and `root` from it. Each method here acts on every
    element alone. Where there are several outputs, a target of NaN is missing, and counts for
    nothing: `losses` then sees 1 in its place.
    """

    _form = "diagonal"
    _wanted: ClassVar[str] = ""  # the targets that it supports, in words for an error

    def losses(self, f: Array, y: Array) -> Array:
        """The negative log likelihood of each target, (n, c), with all its constants."""
        raise NotImplementedError(f"{type(self).__name__} must define losses(f, y).")

    def scale(self, f: Array) -> Array:
        """The root of the curvature of each loss, (n, c), if you have one that does not need y.

        Without it the curvature is the second derivative of `losses`, which must then be convex.
        For a loss that is not, give the root of Fisher's information.
        """
        raise NotImplementedError

    def supports(self, y: Any) -> Any:
        """Which targets can occur, such as `y > 0`. Others are refused. By default all can."""
        return True

    def nll(self, f: Array, y: Array) -> Array:
        return self._summed(lambda y: self.losses(f, y), y)

    def root(self, f: Array, y: Array) -> Array:
        return jax.vmap(jnp.diag)(self._observed_scale(f, y))

    def log_predictive(self, y: Array, f: Array, variance: Array, covariance: Any) -> Array:
        """The sum over the outputs of a quadrature on each one's own marginal."""
        return self._summed(lambda y: log_expectation(lambda u: self.losses(u, y), f, variance), y)

    def _targets(self, y: Any, shape: Shape, dtype: DTypeLike) -> Array:
        """As NaN means missing here, an unsupported target becomes infinite under a trace."""
        y = super()._targets(y, shape, dtype)
        if (supported := self.supports(y if is_traced(y) else np.asarray(y))) is True:
            return y
        valid = supported | ~self._observed(y)
        wanted = self._wanted or f"values that {self._name()} supports"
        require_valid(y, valid, wanted, labels=self._classifies)
        return jnp.where(valid, y, jnp.inf) if is_traced(valid) else y

    def _observed(self, y: Any) -> Any:
        if y.shape[1] == 1:
            return np.ones(y.shape, bool)
        return ~jnp.isnan(y) if is_traced(y) else ~np.isnan(np.asarray(y))

    def _summed(self, fn: Callable[[Array], Array], y: Array) -> Array:
        """Each row's sum of `fn(y)`. A missing target adds zero, and an unsupported one NaN."""
        seen = self._observed(y)
        known = jnp.where(seen, jnp.where(jnp.isinf(y), jnp.nan, y), 1)
        return jnp.where(seen, fn(known), 0).sum(-1)

    def _needs_convexity(self) -> bool:
        # A subclass may also use the name for one of its numbers.
        return type(self).scale is Elementwise.scale or not callable(self.scale)

    def _second_derivative(self, f: Array, y: Array) -> Array:
        return jax.grad(lambda f: self._residual(f, y).sum())(f)

    def _observed_scale(self, f: Array, y: Array) -> Array:
        """The diagonal of L, (n, c), which is zero where a target is missing."""
        if not self._needs_convexity():
            return jnp.where(self._observed(y), self.scale(f), 0)
        curvature = self._second_derivative(f, y)
        convex = curvature >= -100 * jnp.finfo(f.dtype).eps
        return jnp.where(convex, safe_sqrt(curvature), jnp.nan)

    def _stepping(self) -> Likelihood:
        return _Stepping(self) if self._fisher else self

    def _root_times(self, f: Array, y: Array, u: Array) -> Array:
        return self._observed_scale(f, y) * u

    def _of_outputs(self, numbers: Array) -> Self | None:
        """None if a field has several numbers, since they might belong to particular outputs."""
        shared = all(leaf.size == 1 for leaf in jax.tree.leaves(self))
        return replace(self, columns=None) if shared else None

    def _coupling(self, f: Array, variance: Array, covariance_fn: Callable[[], Any]) -> Any:
        return covariance_fn() if self._quadratic else None

    def _epistemic(self, f: Array, variance: Array, coupling: Any) -> Array:
        return jax.jvp(lambda f: self.moments(f)[0], (f,), (jnp.ones_like(f),))[1] ** 2 * variance


@pytree
class _Stepping(Elementwise):
    """A loss with the size of its second derivative as Λ, which only a search for the mode sees.

    Fisher's information takes no notice of y, so far from the targets its steps are tiny.
    """

    inner: Elementwise
    _canonical = True

    def losses(self, f: Array, y: Array) -> Array:
        return self.inner.losses(f, y)

    def _targets(self, y: Any, shape: Shape, dtype: DTypeLike) -> Array:
        return self.inner._targets(y, shape, dtype)

    def _observed_scale(self, f: Array, y: Array) -> Array:
        return safe_sqrt(jnp.abs(self._second_derivative(f, y)))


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
    _quadratic = _canonical = True
    _noise = "noise_variance", 1

    @property
    def _per_example(self) -> bool:  # type: ignore[override]
        return jnp.ndim(self.noise_variance) == 2 and len(self.noise_variance) > 1

    def _fitted_to(self, shape: Shape, dtype: DTypeLike) -> Self:
        """The noise becomes one number, or else a matrix that broadcasts against (n, c)."""
        noise = checks.as_array("noise_variance", self.noise_variance)
        checks.require_positive("noise_variance", noise, zero=True, inf=True)
        n, c = shape[0], math.prod(shape[1:])
        if noise.shape == (n,) == shape[1:] and n > 1:
            raise InputError(
                f"noise_variance has shape ({n},), which could be one an example or one an output. "
                f"Shape it ({n}, 1) or (1, {c})."
            )
        shapes = {shape[1:]: (1, c), (n,): (n, 1), shape: (n, c), (1,): (), (): ()}
        shapes |= {same: same for same in [(1, c), (n, 1), (n, c)]}
        if noise.shape not in shapes:
            raise InputError(
                f"noise_variance has shape {noise.shape}, but must be one number, one for each of "
                f"the {c} outputs or one for each of the {n} examples."
            )
        noise = checks.as_reals(checks.positive_or_nan(noise).reshape(shapes[noise.shape]), dtype)
        if noise.shape[:1] != (n,):
            checks.require_positive("A noise_variance that all examples share", noise, zero=True)
        return replace(self, noise_variance=noise, gaps=False)

    def _observed(self, y: Any) -> Any:
        noise = self.noise_variance
        if jnp.ndim(noise) < 2:
            return super()._observed(y)
        return super()._observed(y) & (jnp if is_traced(noise) else np).not_equal(noise, np.inf)

    def _noting_gaps(self, y: Array) -> Self:
        return replace(self, gaps=True) if checks.known_false(self._observed(y)) else self

    @property
    def _alike_for_outputs(self) -> bool:  # type: ignore[override]
        return not self.gaps and jnp.shape(self.noise_variance)[1:] in ((), (1,))

    def _joined(self, rows: Any, new: Self, new_rows: int) -> Self:
        if new is self:
            return self
        rows = len(self.noise_variance) if self._per_example else rows
        if is_traced(rows):
            raise InputError(
                "New rows with a noise of their own need the number of old ones, which is traced "
                "here. Close over the posterior, or leave out likelihood=."
            )
        old, added = (jnp.atleast_2d(part.noise_variance) for part in (self, new))
        c = max(old.shape[1], added.shape[1])
        parts = jnp.broadcast_to(old, (int(rows), c)), jnp.broadcast_to(added, (new_rows, c))
        return replace(self, noise_variance=jnp.concatenate(parts))

    def _take(self, rows: Any) -> Self:
        return (
            replace(self, noise_variance=self.noise_variance[rows]) if self._per_example else self
        )

    def _of_outputs(self, numbers: Array) -> Self:
        noise = self.noise_variance
        noise = jnp.take_along_axis(noise, numbers, 1) if noise.shape[1:] > (1,) else noise
        return replace(self, noise_variance=noise, columns=None)

    def _finite_noise(self, f: Array) -> Array:
        """The noise, (n, c), with 1 where it is infinite, so that no derivative is NaN."""
        noise = self.moments(f)[1]
        return jnp.where(jnp.isinf(noise), 1, noise) if jnp.ndim(self.noise_variance) else noise

    def losses(self, f: Array, y: Array) -> Array:
        variance = self._finite_noise(f)
        return 0.5 * ((f - y) ** 2 / variance + jnp.log(2 * jnp.pi * variance))

    def scale(self, f: Array) -> Array:
        return jax.lax.rsqrt(self._finite_noise(f))

    def moments(self, f: Array) -> tuple[Array, Array]:
        return f, jnp.broadcast_to(jnp.asarray(self.noise_variance, f.dtype), f.shape)

    def log_predictive(self, y: Array, f: Array, variance: Array, covariance: Any) -> Array:
        """Exact: the noise adds to the covariance."""
        noise, seen = self._finite_noise(f), jnp.asarray(self._observed(y))
        if covariance is None:
            return self._summed(lambda y: norm.logpdf(y, f, jnp.sqrt(variance + noise)), y)
        # A missing target stands alone at its mean, with the variance that gives it a density of 1.
        total = jnp.where(seen[:, :, None] & seen[:, None, :], covariance, 0)
        total += jax.vmap(jnp.diag)(jnp.where(seen, noise, 1 / (2 * jnp.pi)))
        return jnp.asarray(jax.vmap(multivariate_normal.logpdf)(jnp.where(seen, y, f), f, total))

    def _cdf(self, y: Array, f: Array, variance: Array | None, coupling: Any) -> Array:
        return ndtr((y - f) / jnp.sqrt(self.moments(f)[1] + (0 if variance is None else variance)))


@pytree
class Bernoulli(Elementwise):
    """Labels 0 and 1, or soft ones between, with P(y = 1) = sigmoid(f): one logit a label."""

    _link = "sigmoid"
    _classifies = _canonical = True
    _wanted = "the labels 0 and 1, or probabilities"

    def supports(self, y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def losses(self, f: Array, y: Array) -> Array:
        return _cross_entropy(jax.nn.softplus, f, y)

    def _expected_nll(self, f: Array, covariance: Array, y: Array) -> Array:
        softplus_fn = lambda f: expected_softplus(f, variances_of(covariance).clip(0))
        return self._summed(lambda y: _cross_entropy(softplus_fn, f, y), y)

    def scale(self, f: Array) -> Array:
        # In logs, so that a confident logit gives zero and a finite derivative.
        return jnp.exp(0.5 * (jax.nn.log_sigmoid(f) + jax.nn.log_sigmoid(-f)))

    def moments(self, f: Array) -> tuple[Array, Array]:
        return jax.nn.sigmoid(f), self.scale(f) ** 2

    def log_predictive(self, y: Array, f: Array, variance: Array, covariance: Any) -> Array:
        """By the probit rule, so that it agrees with a prediction's `probabilities`."""
        return -self.nll(shrunk(f, variance), y)

    def _probit(self, f: Array, variance: Array, coupling: None) -> Array:
        return shrunk(f, variance)

    def _entropy(self, p: Array) -> Array:
        """That of each example's labels together, from probabilities shaped like the outputs."""
        return (entr(p) + entr(1 - p)).reshape(len(p), -1).sum(1)


def _cross_entropy(softplus_fn: Callable[[Array], Array], f: Array, y: Array) -> Array:
    """softplus(f) − y f, taken from the side of the likelier label, where nothing cancels."""
    against = jnp.where(y > 0.5, -f, f)
    return softplus_fn(against) - jnp.where(y > 0.5, 1 - y, y) * against
