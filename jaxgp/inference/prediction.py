"""What a posterior says at m new points: of the latent function f, and of the observation y."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri

from jaxgp import checks
from jaxgp.compiling import compiled, compiled_with
from jaxgp.errors import InputError
from jaxgp.likelihoods import Categorical, Likelihood
from jaxgp.linalg.factor import einsum
from jaxgp.linalg.quadrature import log_sum_exp
from jaxgp.linalg.scalar import bisect
from jaxgp.linalg.spectral import psd_sqrt
from jaxgp.pytrees import Owner, is_traced, pytree


class _Predictive(Owner):
    """What Gaussian and sampled predictions share."""

    likelihood: Likelihood | None
    mean: Array

    @property
    def probabilities(self) -> Array:
        raise NotImplementedError

    @property
    def entropy(self) -> Array:
        """The entropy of the class probabilities in nats: (m,), or one for each label."""
        return _entropy(self._classifier(), self.probabilities)

    def log_prob(self, y: Any) -> Array:
        """The log predictive density, or probability, of each example's target, (m,)."""
        return self._log_prob(self.observed().targets(y, self.mean.shape, self.mean.dtype))

    def interval(self, level: float = 0.95, *, latent: bool = False) -> tuple[Array, Array]:
        """The central interval that holds `level` of the probability, as (lower, upper).

        It is for y, noise included, under a Gaussian likelihood, and for the probability or rate
        under a Bernoulli or Poisson one. With `latent` it is for f.
        """
        if not is_traced(level) and not 0 < level < 1:
            raise InputError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")
        tails = (1 - level) / 2, (1 + level) / 2
        likelihood = None if latent else self.observed()
        if likelihood is not None and likelihood.form != "diagonal":
            name = type(likelihood).__name__
            raise InputError(f"{name} has no interval for y. Pass latent=True.")
        noise = self.aleatoric if likelihood is not None and likelihood.quadratic else None
        lower, upper = (self._quantile(tail, noise) for tail in tails)
        if likelihood is None or likelihood.quadratic:
            return lower, upper
        return likelihood.moments(lower)[0], likelihood.moments(upper)[0]

    @property
    def aleatoric(self) -> Array:
        raise NotImplementedError

    def _log_prob(self, y: Array) -> Array:
        raise NotImplementedError

    def _quantile(self, probability: float, noise: Array | None) -> Array:
        raise NotImplementedError

    def _flat(self, array: Array) -> Array:
        return array.reshape(len(self.mean), -1)

    def observed(self) -> Likelihood:
        if self.likelihood is None:
            raise InputError(
                "This prediction is of the latent outputs alone. Noise that was given for each "
                "training example is unknown at new points: call predict(x, likelihood=Gaussian("
                "noise_variance)). Class probabilities need every logit: leave out outputs=."
            )
        return self.likelihood

    def _classifier(self) -> Likelihood:
        if not self.observed().classifies:
            name = type(self.observed()).__name__
            raise InputError(f"Class probabilities need Bernoulli or Categorical, not {name}.")
        return self.observed()


@pytree
class Prediction(_Predictive):
    """A Gaussian over the latent outputs at each point.

    Attributes:
        mean: (m, ...), shaped like the latent function's output.
        variance: The latent variance, shaped alike. None after `predict(x, variance=False)`.
        output_covariance: (m, c, c) between each point's outputs, or None if they are independent.
            For more than 256 outputs of a network, it is computed each time that it is read.
        ok: (m,), from a posterior: false for the rows of which a plain call warns or that it
            refuses. It is how a caller's `jit` can tell.
    """

    mean: Array
    variance: Any
    likelihood: Likelihood | None
    output_covariance: Any = field(default=None, repr=False)
    _coupling: Array | None = field(default=None, repr=False)  # see `Likelihood.coupling`
    ok: Array | None = field(default=None, repr=False)

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        return value() if name == "output_covariance" and callable(value) else value

    @classmethod
    def certain(cls, outputs: Any, likelihood: Likelihood) -> "Prediction":
        """The prediction of a plain network, which takes its outputs to be exact."""
        outputs = checks.as_inputs("outputs", outputs)
        dtype = checks.common_dtype(outputs)
        mean = checks.cast(outputs, dtype).astype(dtype)
        return cls(mean, jnp.zeros_like(mean), likelihood.fitted_to(mean.shape, dtype))

    @property
    @compiled
    def epistemic(self) -> Array:
        """The variance of y that more data would remove: that of E[y | f], to first order in f."""
        if self.likelihood is None:
            return self._variance().reshape(self.mean.shape)
        likelihood, f = self.likelihood, self._flat(self.mean)
        if likelihood.form == "diagonal":
            slope = jax.jvp(lambda f: likelihood.moments(f)[0], (f,), (jnp.ones_like(f),))[1]
            return (slope**2 * self._variance()).reshape(self.mean.shape)
        if self._coupling is not None and isinstance(likelihood, Categorical):
            return likelihood.probability_variance(*self.latent()).reshape(self.mean.shape)
        slope = jax.vmap(jax.jacfwd(lambda f: likelihood.moments(f[None])[0][0]))(f)
        variance = einsum("mca,mab,mcb->mc", slope, self._covariance(), slope)
        return jnp.maximum(variance, 0).reshape(self.mean.shape)

    @property
    @compiled
    def aleatoric(self) -> Array:
        """The variance of y at the mean of f: σ², π(1 − π), or the Poisson rate."""
        return self.observed().moments(self._flat(self.mean))[1].reshape(self.mean.shape)

    @property
    @compiled
    def probabilities(self) -> Array:
        """Class probabilities by the centred probit rule. For one logit, that of the label 1."""
        likelihood = self._classifier()
        return likelihood.moments(likelihood.probit(*self.latent()))[0].reshape(self.mean.shape)

    def monte_carlo(self, key: Array, count: int = 1000) -> "SampledPrediction":
        """The same prediction as `count` draws a point, for what has no closed form."""
        return self._draw(key, checks.require_count("count", count))

    @compiled_with(static_argnums=2)
    def _draw(self, key: Array, count: int) -> "SampledPrediction":
        f = self._flat(self.mean)
        noise = jax.random.normal(key, (count, *f.shape), f.dtype)
        if (covariance := self.output_covariance) is None:
            offsets = jnp.sqrt(self._variance())[None] * noise
        else:
            offsets = einsum("mcd,kmd->kmc", jax.vmap(psd_sqrt)(covariance), noise)
        draws = (f[None] + offsets).reshape(count, *self.mean.shape)
        return SampledPrediction(draws, self.likelihood)

    def _variance(self) -> Array:
        if self.variance is None:
            raise InputError("This needs the variance, but predict was called with variance=False.")
        return self._flat(self.variance)

    def _covariance(self) -> Array:
        covariance = self.output_covariance
        return jax.vmap(jnp.diag)(self._variance()) if covariance is None else covariance

    @compiled
    def latent(self) -> tuple[Array, Array, Any]:
        f, variance = self._flat(self.mean), self._variance()
        if self._coupling is not None:
            return f, variance, self._coupling
        return f, variance, self.observed().coupling(f, variance, lambda: self.output_covariance)

    @compiled
    def _log_prob(self, y: Array) -> Array:
        return self.observed().log_predictive(y, *self.latent())

    @compiled
    def _quantile(self, probability: float, noise: Array | None) -> Array:
        variance = self._variance().reshape(self.mean.shape) + (0 if noise is None else noise)
        return self.mean + ndtri(jnp.asarray(probability, self.mean.dtype)) * jnp.sqrt(variance)


@pytree
class SampledPrediction(_Predictive):
    """An equal mixture over k draws of the latent outputs, with the interface of `Prediction`.

    It serves Monte Carlo integration, a network under weight draws, and an ensemble.

    Attributes:
        draws: (k, m, ...).
    """

    draws: Array
    likelihood: Likelihood | None

    @property
    def mean(self) -> Array:  # type: ignore[override]
        return self.draws.mean(0)

    @property
    def variance(self) -> Array:
        return self.draws.var(0)

    @property
    @compiled
    def epistemic(self) -> Array:
        """The variance of E[y | f] over the draws."""
        return self.variance if self.likelihood is None else self._moments()[0].var(0)

    @property
    @compiled
    def aleatoric(self) -> Array:
        """The mean of Var[y | f] over the draws."""
        return self._moments()[1].mean(0)

    @property
    @compiled
    def probabilities(self) -> Array:
        self._classifier()
        return self._moments()[0].mean(0)

    @property
    @compiled
    def mutual_information(self) -> Array:
        """The part of the entropy that comes from disagreement between the draws, (m,)."""
        each = jax.vmap(lambda p: _entropy(self._classifier(), p))(self._moments()[0])
        return jnp.maximum(self.entropy - each.mean(0), 0)

    def _moments(self) -> tuple[Array, Array]:
        mean, variance = jax.vmap(lambda f: self.observed().moments(self._flat(f)))(self.draws)
        return mean.reshape(self.draws.shape), variance.reshape(self.draws.shape)

    @compiled
    def _log_prob(self, y: Array) -> Array:
        losses = jax.vmap(lambda f: self.observed().nll(self._flat(f), y))(self.draws)
        return log_sum_exp(-losses) - jnp.log(len(losses))

    @compiled
    def _quantile(self, probability: float, noise: Array | None) -> Array:
        if noise is None:
            return jnp.quantile(self.draws, jnp.asarray(probability, self.draws.dtype), axis=0)
        scale = jnp.sqrt(noise)
        return bisect(
            lambda y: ndtr((y[None] - self.draws) / scale[None]).mean(0) - probability,
            self.draws.min(0) - 10 * scale,
            self.draws.max(0) + 10 * scale,
        )


@compiled
def _entropy(likelihood: Likelihood, probabilities: Array) -> Array:
    return likelihood.entropy(probabilities)
