"""Activations whose Gaussian expectations have closed forms."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erf, erfc
from numpy.polynomial import Chebyshev, Polynomial

from jaxgp.limits.activations.moments import Moments, correlation_error, polynomial
from jaxgp.limits.positions import NO_POSITIONS, Pairs
from jaxgp.linalg.derivatives import not_negative, safe_sqrt
from jaxgp.pytrees import is_traced


@dataclass(frozen=True)
class Rectifier(Moments):
    """`left`·x below zero and `right`·x above: ReLU, leaky ReLU, abs and the identity.

    With ρ the correlation and α = arccos |ρ|, ReLU has 2π E[φ'φ'] = π − α or α, by the sign of ρ,
    and 2π E[φφ] = π max(k, 0) + √(q1 q2)(sin α − α cos α). The others add a linear function to a
    multiple of it.

    Attributes:
        middle: The slope that JAX takes at zero, if not `jax.nn`'s: 0 for ReLU, and else `right`.
    """

    left: Any = 0.0
    right: Any = 1.0
    middle: float | None = None

    def __call__(self, h: Array) -> Array:
        return h * jnp.where(h < 0, self.left, jnp.where(h > 0, self.right, self.slope_at_zero))

    @property
    def slope_at_zero(self) -> Any:
        usual = self.right if is_traced(self.left) or self.left else 0.0
        return usual if self.middle is None else self.middle

    def mean_slope(self, q: Array) -> Array:
        return jnp.where(q == 0, self.slope_at_zero, (self.left + self.right) / 2).astype(q.dtype)

    @property
    def smoothness(self) -> float:
        return math.inf if self.left == self.right else 0

    def moments(
        self, q1: Array, q2: Array, k: Array, pairs: Pairs = NO_POSITIONS
    ) -> tuple[Array, Array]:
        bend, straight = (self.right - self.left) ** 2 / (2 * math.pi), self.left * self.right
        a, b = (
            (pairs.spread(s, side), pairs.spread(reciprocal(s), side))
            for side, s in enumerate(map(safe_sqrt, (q1, q2)))
        )
        values, slopes = (bend * part for part in _arc_cosine(a, b, k))
        if is_traced(straight) or straight:
            return values + straight * k, slopes + straight
        return values, slopes

    def diagonal(self, q: Array) -> tuple[Array, Array]:
        gain = (self.left**2 + self.right**2) / 2
        return gain * q, jnp.full_like(q, gain)

    def mean(self, q: Array) -> Array:
        return (self.right - self.left) * safe_sqrt(q / (2 * math.pi))


Side = tuple[Array, Array]  #: a standard deviation, and its reciprocal


def reciprocal(x: Array) -> Array:
    """1/x, and zero at zero."""
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


def _correlation(a: Side, b: Side, k: Array) -> tuple[Array, Array, Array]:
    """ρ, 1 − |ρ|, and whether rounding cannot explain that gap.

    α has a square-root cusp at a gap of 0, which would blow rounding error up to its root. The
    stand-in for zero is too small to show, and keeps the root's derivatives finite.
    """
    rho = k * (a[1] * b[1])
    apart = (gap := 1 - jnp.abs(rho)) > correlation_error(k)
    return rho, jnp.where(apart, gap, (correlation_error(k) / 32) ** 2), apart


@jax.custom_jvp
def _arc_cosine(a: Side, b: Side, k: Array) -> tuple[Array, Array]:
    """2π times ReLU's moments."""
    rho, gap, _ = _correlation(a, b, k)
    sine, ratio = _sine(gap), polynomial(_angle_over_sine(rho.dtype.itemsize), gap)
    values = (a[0] * b[0] * sine) * (1 - (1 - gap) * ratio) + math.pi / 2 * (k + jnp.abs(k))
    return values, jnp.where(rho >= 0, math.pi - sine * ratio, sine * ratio)


@_arc_cosine.defjvp
def _arc_cosine_jvp(primals: Any, tangents: Any) -> Any:
    """In closed form, which is far shorter than the polynomial's derivative."""
    (a, b, k), (da, db, dk) = primals, tangents
    (values, slopes), (rho, gap, apart) = _arc_cosine(a, b, k), _correlation(a, b, k)
    sine, growth = _sine(gap), da[0] * a[1] + db[0] * b[1]
    turn = jnp.where(apart, 1 / sine, 0) * (dk * (a[1] * b[1]) - rho * growth)
    return (values, slopes), (slopes * dk + (a[0] * b[0] * sine) * growth, turn)


def _sine(gap: Array) -> Array:
    return jnp.sqrt(gap * (2 - gap))


@functools.cache
def _angle_over_sine(itemsize: int) -> list[float]:
    """α / sin α as a polynomial in t = 1 − cos α, to rounding error.

    A CPU evaluates `arccos` one number at a time, whereas a polynomial is vectorised and fuses
    with the rest of the layer. The nearest singularity, at 2, makes each degree gain 3 + √8.
    """
    series = Polynomial([2**j / math.comb(2 * j, j) / (2 * j + 1) for j in range(60)])
    fit = series.convert(kind=Chebyshev, domain=[0, 1]).cutdeg(19 if itemsize == 8 else 8)
    return np.real(fit.convert(kind=Polynomial).coef).tolist()


@dataclass(frozen=True)
class Erf(Moments):
    """E[φφ] = (2/π) atan(2k/r) and E[φ'φ'] = 4/(π r), with r² = (1 + 2 q1)(1 + 2 q2) − 4k²."""

    def __call__(self, h: Array) -> Array:
        return erf(h)

    def closed_form(self, q1: Array, q2: Array, k: Array) -> tuple[Array, Array]:
        root = _shifted_root(2 * q1, 2 * q2, 2 * k)
        return 2 / math.pi * jnp.arctan(2 * k / root), 4 / math.pi / root

    def mean(self, q: Array) -> Array:
        return jnp.zeros_like(q)


@dataclass(frozen=True)
class Gelu(Moments):
    """x Φ(x), with Φ the normal distribution function. E[φ'φ'] is the derivative of E[φφ] in k."""

    def __call__(self, h: Array) -> Array:
        return h * erfc(-h / math.sqrt(2)) / 2  # `ndtr` has operations that cannot be read

    def closed_form(self, q1: Array, q2: Array, k: Array) -> tuple[Array, Array]:
        root = _shifted_root(q1, q2, k)
        orthant = 1 / 4 + jnp.arctan(k / root) / (2 * math.pi)
        values = (k * k / root + q1 * q2 * root) / ((1 + q1) * (1 + q2))
        slopes = k / root * (1 / (1 + q1) + 1 / (1 + q2) + 1 / root**2)
        return k * orthant + values / (2 * math.pi), orthant + slopes / (2 * math.pi)

    def mean(self, q: Array) -> Array:
        return q / jnp.sqrt(2 * math.pi * (1 + q))


def _shifted_root(q1: Array, q2: Array, k: Array) -> Array:
    """√((1 + q1)(1 + q2) − k²), arranged so that rounding cannot take it below 1."""
    return jnp.sqrt(1 + q1 + q2 + not_negative(q1 * q2 - k * k))


@dataclass(frozen=True)
class Sinusoid(Moments):
    """E[cos u cos v] = exp(−(q1 + q2)/2) cosh k, and E[sin u sin v] has sinh in its place.

    With a `phase` b, sin(u + b) is cos b sin u + sin b cos u, whose two terms are uncorrelated.
    """

    cosine: bool = False
    phase: Any = None

    def __call__(self, h: Array) -> Array:
        return (jnp.cos if self.cosine else jnp.sin)(h + (0 if self.phase is None else self.phase))

    def given(self, *parameters: Array) -> Moments:
        return replace(self, phase=parameters[0]) if parameters else self

    def closed_form(self, q1: Array, q2: Array, k: Array) -> tuple[Array, Array]:
        middle = (q1 + q2) / 2
        cosines = (jnp.exp(k - middle) + jnp.exp(-k - middle)) / 2  # cosh alone would overflow
        sines = cosines * jnp.tanh(k)
        if self.phase is not None:
            turned = (cosines - sines) * jnp.sin(jnp.asarray(self.phase, k.dtype)) ** 2
            sines, cosines = sines + turned, cosines - turned
        return (cosines, sines) if self.cosine else (sines, cosines)

    def mean(self, q: Array) -> Array:
        phase = jnp.asarray(0 if self.phase is None else self.phase, q.dtype)
        return jnp.exp(-q / 2) * (jnp.cos(phase) if self.cosine else jnp.sin(phase))
