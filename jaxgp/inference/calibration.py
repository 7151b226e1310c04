"""What corrects a posterior's predictions: `calibrate`'s numbers, and `conformal`'s scores."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxgp.pytrees import pytree


@pytree
class Calibration:
    """A latent function m + e, with m its mean, becomes (m + √variance · e) / temperature.

    Attributes:
        variance: The factor on the posterior covariance.
        temperature: For a classifier; otherwise 1.
        noise: The factor on the variance of a regression's noise at new points; otherwise 1.
        scores: From `conformal`: those of the held-out rows, ascending, (n, targets).
        classifier: The likelihood at new points, if the fit was a regression on class labels.
    """

    variance: Any = 1
    temperature: Any = 1
    noise: Any = 1
    scores: Array | None = None
    classifier: Any = None

    def mean(self, mean: Array) -> Array:
        return mean / self.temperature

    def covariance(self, covariance: Any) -> Any:
        return None if covariance is None else covariance * (self.variance / self.temperature**2)

    def spread(self, deviations: Array) -> Array:
        """√variance · e."""
        return deviations * jnp.sqrt(jnp.asarray(self.variance, deviations.dtype))

    def likelihood(self, likelihood: Any) -> Any:
        return self.classifier or (likelihood and likelihood._noisier(self.noise))
