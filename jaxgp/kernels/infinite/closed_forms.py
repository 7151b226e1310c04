"""Activations whose Gaussian expectations have closed forms."""

import functools
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.kernels.infinite.moments import (
    NO_POSITIONS,
    Moments,
    polynomial,
    rounding,
    safe_reciprocal,
    safe_sqrt,
)
from jaxgp.kernels.infinite.positions import Pairs


@dataclass(frozen=True)
class Rectifier(Moments):
    """`left`·x below zero and `right`·x above: ReLU, leaky ReLU, abs and the identity.

    With cos θ the correlation, ReLU has E[φ'φ'] = (π − θ)/2π and
    E[φφ] = √(q1 q2) sin θ / 2π + k E[φ'φ']. The others add a linear function to a multiple of it.
    """

    left: float = 0.0
    right: float = 1.0

    def moments(
        self, q1: Array, q2: Array, k: Array, pairs: Pairs = NO_POSITIONS
    ) -> tuple[Array, Array]:
        bend = (self.right - self.left) ** 2 / (2 * math.pi)
        s1, s2 = safe_sqrt(q1), safe_sqrt(q2)
        rho = k * pairs.spread(safe_reciprocal(s1), 0) * pairs.spread(safe_reciprocal(s2), 1)
        positive = rho > 0
        gap = 1 - jnp.where(positive, rho, -rho)
        # θ has a square-root cusp at gap = 0, which would blow rounding error up to its root.
        sine = safe_sqrt(gap * (2 - gap), 2 * rounding(k))
        acute = sine * polynomial([bend * c for c in _angle_over_sine(rho.dtype.itemsize)], gap)
        slopes = jnp.where(positive, bend * math.pi - acute, acute) + self.left * self.right
        return pairs.spread(bend * s1, 0) * pairs.spread(s2, 1) * sine + k * slopes, slopes

    def diagonal(self, q: Array) -> tuple[Array, Array]:
        gain = (self.left**2 + self.right**2) / 2
        return gain * q, jnp.full_like(q, gain)

    def mean(self, q: Array) -> Array:
        return (self.right - self.left) * safe_sqrt(q / (2 * math.pi))


@functools.cache
def _angle_over_sine(itemsize: int) -> list[float]:
    """θ / sin θ as a polynomial in 1 − cos θ on [0, 1], to rounding error.

    A CPU evaluates `arccos` one number at a time, whereas a polynomial is vectorised and fuses
    with the rest of the layer. The nearest singularity, at 2, makes each degree gain 3 + √8.
    """

    def ratio(gap: np.ndarray) -> np.ndarray:
        return 2 * np.arcsin(np.sqrt(gap / 2)) / np.sqrt(gap * (2 - gap))

    fit = np.polynomial.Chebyshev.interpolate(ratio, 18 if itemsize == 8 else 8, domain=[0, 1])
    return np.real(fit.convert(kind=np.polynomial.Polynomial).coef).tolist()


@dataclass(frozen=True)
class Erf(Moments):
    """E[φφ] = (2/π) atan(2k/r) and E[φ'φ'] = 4/(π r), with r² = (1 + 2 q1)(1 + 2 q2) − 4k²."""

    def moments(
        self, q1: Array, q2: Array, k: Array, pairs: Pairs = NO_POSITIONS
    ) -> tuple[Array, Array]:
        root = _shifted_root(2 * pairs.spread(q1, 0), 2 * pairs.spread(q2, 1), 2 * k)
        return 2 / math.pi * jnp.arctan(2 * k / root), 4 / math.pi / root

    def mean(self, q: Array) -> Array:
        return jnp.zeros_like(q)


@dataclass(frozen=True)
class Gelu(Moments):
    """x Φ(x), with Φ the normal distribution function. E[φ'φ'] is the derivative of E[φφ] in k."""

    def moments(
        self, q1: Array, q2: Array, k: Array, pairs: Pairs = NO_POSITIONS
    ) -> tuple[Array, Array]:
        q1, q2 = pairs.spread(q1, 0), pairs.spread(q2, 1)
        root = _shifted_root(q1, q2, k)
        orthant = 1 / 4 + jnp.arctan(k / root) / (2 * math.pi)
        values = (k * k / root + q1 * q2 * root) / ((1 + q1) * (1 + q2))
        slopes = k / root * (1 / (1 + q1) + 1 / (1 + q2) + 1 / root**2)
        return k * orthant + values / (2 * math.pi), orthant + slopes / (2 * math.pi)

    def mean(self, q: Array) -> Array:
        return q / jnp.sqrt(2 * math.pi * (1 + q))


def _shifted_root(q1: Array, q2: Array, k: Array) -> Array:
    """√((1 + q1)(1 + q2) − k²), arranged so that rounding cannot take it below 1."""
    return jnp.sqrt(1 + q1 + q2 + jnp.maximum(q1 * q2 - k * k, 0))


@dataclass(frozen=True)
class Sinusoid(Moments):
    """E[cos u cos v] = exp(−(q1 + q2)/2) cosh k, and E[sin u sin v] has sinh in its place."""

    cosine: bool = False

    def moments(
        self, q1: Array, q2: Array, k: Array, pairs: Pairs = NO_POSITIONS
    ) -> tuple[Array, Array]:
        middle = (pairs.spread(q1, 0) + pairs.spread(q2, 1)) / 2
        cosines = (jnp.exp(k - middle) + jnp.exp(-k - middle)) / 2  # cosh alone would overflow
        sines = cosines * jnp.tanh(k)
        return (cosines, sines) if self.cosine else (sines, cosines)

    def mean(self, q: Array) -> Array:
        return jnp.exp(-q / 2) * self.cosine
