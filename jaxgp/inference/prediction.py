"""What a posterior says at m new points: of the latent function f, and of the observation y."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from jaxgp import checks
from jaxgp.compiling import compiled, compiled_with
from jaxgp.errors import InputError
from jaxgp.inference import intervals
from jaxgp.likelihoods import Categorical, Likelihood
from jaxgp.linalg.factor import einsum
from jaxgp.linalg.quadrature import log_sum_exp
from jaxgp.linalg.spectral import psd_sqrt
from jaxgp.pytrees import Owner, is_traced, pytree


class _Predictive(Owner):
    """What Gaussian and sampled predictions share. A subclass gives the names declared here."""

    likelihood: Likelihood | None
    mean: Array
    probabilities: Array
    aleatoric: Array
    _log_prob: Callable[[Array], Array]  # of prepared targets
    _of_latent: Callable[[Array], Any]  # the quantiles of f at some tails
    _of_y: Callable[[Array], Any]  # those of y
    _of_chances: Callable[[Array], Any]  # those of a softmax's probabilities

    @property
    def entropy(self) -> Array:
        """The entropy of the class probabilities in nats: (m,), or one for each label."""
        return _entropy(self._classifier(), self.probabilities)

    def log_prob(self, y: Any) -> Array:
        """The log predictive density, or probability, of each example's target, (m,)."""
        return self._log_prob(self._observed()._targets(y, self.mean.shape, self.mean.dtype))

    def interval(
        self, level: float = 0.95, *, latent: bool = False, observed: bool = False
    ) -> tuple[Array, Array]:
        """The central interval that holds `level` of the probability, as (lower, upper).

        Under `Gaussian`, `StudentT` and `Heteroscedastic` it is for y, noise included. Otherwise it
        is for the mean of y given f: a rate, or each class's probability. After `conformal` it is
        for y, unless that is a label.

        Args:
            latent: Make it the interval for f.
            observed: Make it that for y, as for a new count.
        """
        tails = _tails(level, self.mean.dtype)
        if latent and observed:
            raise InputError("An interval is either latent or observed. Pass one of the two.")
        lower, upper = self._of_latent(tails) if latent else self._ends(level, tails, observed)
        return lower, upper

    def _ends(self, level: float, tails: Array, observed: bool) -> Any:
        if observed or (likelihood := self._observed())._noise:
            return self._of_y(tails)
        if isinstance(likelihood, Categorical):
            return self._of_chances(tails)
        if likelihood._form != "diagonal":
            raise InputError(f"{likelihood._name()} has no interval for y. Pass latent=True.")
        a, b = (self._shaped(likelihood.moments(self._flat(f))[0]) for f in self._of_latent(tails))
        return jnp.minimum(a, b), jnp.maximum(a, b)  # as the mean may fall with f

    def _flat(self, array: Array) -> Array:
        """As a likelihood takes it: (m, c)."""
        return array.reshape(len(self.mean), -1)

    def _shaped(self, array: Array) -> Array:
        """Values for each target, (m, k), as users get them."""
        return (self.likelihood or Likelihood())._shaped(array, self.mean.shape)

    def _observed(self) -> Likelihood:
        """The likelihood, for a question about y that cannot be answered without one."""
        if self.likelihood is None:
            raise InputError(
                "This prediction is of the latent outputs alone. Noise that was given for each "
                "training example is unknown at new points: call predict(x, likelihood=Gaussian("
                "noise_variance)). Class probabilities need every logit: leave out outputs=."
            )
        return self.likelihood

    def _classifier(self) -> Any:
        """The likelihood, if it is `Bernoulli` or `Categorical`."""
        if not self._observed()._classifies:
            name = type(self._observed()).__name__
            raise InputError(f"Class probabilities need Bernoulli or Categorical, not {name}.")
        return self._observed()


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
    _coupling: Array | None = field(default=None, repr=False)  # see `Likelihood._coupling`
    ok: Array | None = field(default=None, repr=False)
    _scores: Array | None = field(default=None, repr=False)  # see `Calibration.scores`

    def __getattribute__(self, name: str) -> Any:
        """A covariance that is too large to keep is held as the function that computes it."""
        value = object.__getattribute__(self, name)
        return value() if name == "output_covariance" and callable(value) else value

    @classmethod
    def certain(cls, outputs: Any, likelihood: Likelihood) -> "Prediction":
        """The prediction of a plain network, which takes its outputs to be exact."""
        outputs = checks.as_inputs("outputs", outputs)
        dtype = checks.common_dtype(outputs)
        mean = checks.cast(outputs, dtype).astype(dtype)
        return cls(mean, jnp.zeros_like(mean), likelihood._fitted_to(mean.shape, dtype))

    @property
    @compiled
    def epistemic(self) -> Array:
        """The variance of y that more data would remove: that of E[y | f], to first order in f."""
        if self.likelihood is None:
            return self._shaped(self._variance())
        f, variance = self._flat(self.mean), self._variance()
        coupling = None if self.likelihood._form == "diagonal" else self._latent()[2]
        return self._shaped(self.likelihood._epistemic(f, variance, coupling))

    @property
    @compiled
    def aleatoric(self) -> Array:  # type: ignore[override]
        """The variance of y at the mean of f: σ², π(1 − π), the Poisson rate, and so on."""
        return self._shaped(self._observed().moments(self._flat(self.mean))[1])

    @property
    @compiled
    def probabilities(self) -> Array:  # type: ignore[override]
        """Class probabilities by the centred probit rule. For one logit, that of the label 1."""
        likelihood = self._classifier()
        return self._shaped(likelihood.moments(likelihood._probit(*self._latent()))[0])

    def sets(self, level: float = 0.95) -> Array:
        """After `conformal`: which labels are in a set that holds the true one with that chance.

        It is boolean, with the labels on the last axis: (m, classes), or (m, 2) for one logit. A
        set may be empty.
        """
        _tails(level, self.mean.dtype)
        if self._classifier() and self._scores is None:
            raise InputError("sets needs a posterior from jaxgp.conformal(posterior, x, y).")
        return self._sets(level)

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

    @compiled
    def _latent(self) -> tuple[Array, Array, Any]:
        """The flat mean and variance, and what the likelihood needs of the covariance."""
        f, variance = self._flat(self.mean), self._variance()
        if self._coupling is not None:
            return f, variance, self._coupling
        return f, variance, self._observed()._coupling(f, variance, lambda: self.output_covariance)

    @compiled
    def _log_prob(self, y: Array) -> Array:
        return self._observed().log_predictive(y, *self._latent())

    @compiled
    def _of_latent(self, tails: Array) -> list[Array]:
        deviation = jnp.sqrt(self._variance()).reshape(self.mean.shape)
        return [self.mean + z * deviation for z in ndtri(tails)]

    @compiled
    def _of_y(self, tails: Array) -> list[Array]:
        likelihood, f, variance = self._observed(), self._flat(self.mean), self._variance()
        centre, noise = likelihood.moments(f)
        if likelihood._quadratic:
            return [self._shaped(f + z * jnp.sqrt(variance + noise)) for z in ndtri(tails)]
        cdf_fn = lambda y: likelihood._cdf(y, *self._latent())
        return list(map(self._shaped, intervals.quantiles_of_y(likelihood, cdf_fn, centre, tails)))

    def _of_chances(self, tails: Array) -> list[Array]:
        covariance = self.output_covariance
        marginals = self._variance() if covariance is None else covariance
        return _chances(self._observed(), self.mean, marginals, tails)

    # Conformal prediction.

    def _ends(self, level: float, tails: Array, observed: bool) -> Any:
        if self._scores is None or self._observed()._classifies:
            return super()._ends(level, tails, observed)
        return self._conformal_ends(level)

    @compiled
    def _scores_of(self, y: Array) -> Array:
        """How surprising each prepared target is, (m, k), or NaN where it is missing."""
        seen, y = self._flat(jnp.asarray(self._observed()._observed(y))), self._flat(y)
        if self._observed()._classifies:
            labels = jnp.where(seen, y, 0).astype(int)[..., None]
            scores = jnp.take_along_axis(self._label_scores(), labels, 2)[..., 0]
        else:
            centre, width = self._centre_and_width()
            scores = jnp.where(y == centre, 0, jnp.abs(y - centre) / width)
        return jnp.sort(jnp.where(seen, scores, jnp.nan), axis=0)

    def _centre_and_width(self) -> tuple[Array, Array]:
        f, likelihood = self._flat(self.mean), self._observed()
        width = jnp.sqrt(self._flat(self.epistemic) + likelihood._spread(f))
        return likelihood.moments(f)[0], width

    def _label_scores(self) -> Array:
        """−log p of every label, (m, k, labels). Unlike 1 − p it has no ties from rounding."""
        logits = self._classifier()._probit(*self._latent())
        if isinstance(self.likelihood, Categorical):
            return -jax.nn.log_softmax(logits)[:, None]
        return jax.nn.softplus(jnp.stack([logits, -logits], 2))

    @compiled
    def _conformal_ends(self, level: float) -> tuple[Array, Array]:
        (centre, width), most = self._centre_and_width(), intervals.threshold(self._scores, level)
        half = jnp.where(jnp.isinf(most)[None], jnp.inf, most[None] * width)
        return self._shaped(centre - half), self._shaped(centre + half)

    @compiled
    def _sets(self, level: float) -> Array:
        inside = self._label_scores() <= intervals.threshold(self._scores, level)[None, :, None]
        return inside[:, 0] if inside.shape[1] == 1 else inside.reshape(*self.mean.shape, 2)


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
    def aleatoric(self) -> Array:  # type: ignore[override]
        """The mean of Var[y | f] over the draws."""
        return self._moments()[1].mean(0)

    @property
    @compiled
    def probabilities(self) -> Array:  # type: ignore[override]
        self._classifier()
        return self._moments()[0].mean(0)

    @property
    @compiled
    def mutual_information(self) -> Array:
        """The part of the entropy that comes from disagreement between the draws, (m,)."""
        each = jax.vmap(lambda p: _entropy(self._classifier(), p))(self._moments()[0])
        return jnp.maximum(self.entropy - each.mean(0), 0)

    def _moments(self) -> tuple[Array, Array]:
        """The mean and variance of y under each draw."""
        moments_fn = lambda f: jax.tree.map(self._shaped, self._observed().moments(self._flat(f)))
        return jax.vmap(moments_fn)(self.draws)

    @compiled
    def _log_prob(self, y: Array) -> Array:
        losses = jax.vmap(lambda f: self._observed().nll(self._flat(f), y))(self.draws)
        return log_sum_exp(-losses) - jnp.log(len(losses))

    @compiled
    def _of_latent(self, tails: Array) -> list[Array]:
        return list(jnp.quantile(self.draws, tails, axis=0))

    @compiled
    def _of_y(self, tails: Array) -> list[Array]:
        likelihood, centre = self._observed(), self._flat(self._moments()[0].mean(0))
        each_fn = jax.vmap(lambda y, f: likelihood._cdf(y, self._flat(f), None, None), (None, 0))
        cdf_fn = lambda y: each_fn(y, self.draws).mean(0)
        return list(map(self._shaped, intervals.quantiles_of_y(likelihood, cdf_fn, centre, tails)))

    @compiled
    def _of_chances(self, tails: Array) -> list[Array]:
        return list(jnp.quantile(self._moments()[0], tails, axis=0))


def _tails(level: Any, dtype: Any) -> Any:
    """The probabilities below the two ends of a central interval."""
    if not is_traced(level) and not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")
    return (jnp if is_traced(level) else np).asarray([(1 - level) / 2, (1 + level) / 2], dtype)


@compiled
def _chances(likelihood: Likelihood, mean: Array, marginals: Array, tails: Array) -> list[Array]:
    found = intervals.quantiles_of_chances(
        likelihood, mean.reshape(len(mean), -1), marginals, tails
    )
    return list(found.reshape(len(tails), *mean.shape))


@compiled
def _entropy(likelihood: Any, probabilities: Array) -> Array:
    return likelihood._entropy(probabilities)
