"""The interface that every posterior has."""

import functools
import warnings
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp import checks
from jaxgp.errors import InputError, NumericalError, PrecisionWarning
from jaxgp.inference.observations import Batch
from jaxgp.inference.prediction import Prediction
from jaxgp.kernels.base import Kernel, require_alike
from jaxgp.likelihoods import Gaussian, Likelihood, require_likelihood
from jaxgp.linalg.factor import TRUSTED_ERROR
from jaxgp.linalg.spectral import gaussian_draws
from jaxgp.linalg.tiling import map_rows
from jaxgp.pytrees import PyTree, is_traced, pytree, row_count, static


@pytree
class Posterior:
    """A Gaussian process after it has seen data: an immutable pytree.

    A subclass gives `mean`, `marginals` and `joint` on one tile of prepared inputs.

    Attributes:
        kernel: The prior kernel.
        ok: False if fitting failed under a trace, where nothing can raise. Results are then NaN.
        example: One training input, as a batch, against which new inputs are checked.
        output_shape: The shape of one example's latent outputs.
    """

    kernel: Kernel
    likelihood: Likelihood
    ok: Array
    example: PyTree
    output_shape: tuple[int, ...] = static()

    def predict(
        self, x: PyTree, variance: bool = True, *, likelihood: Likelihood | None = None
    ) -> Prediction:
        """The latent mean and variance at each row of x.

        `likelihood` says how the new points are observed, if not as the training points were.
        """
        x = self.inputs(x)
        prediction, finite, trusted = _predict(
            self, x, self.observing(x, likelihood), bool(variance)
        )
        self.require_finite(finite)
        if checks.known_false(trusted):
            warnings.warn(
                "Some variances are so small a part of the prior's that float32 precision cannot "
                'resolve them. Use float64: jax.config.update("jax_enable_x64", True).',
                PrecisionWarning,
                stacklevel=2,
            )
        return prediction

    def covariance(self, x: PyTree) -> Array:
        """The joint latent covariance, (m, c, m, c)."""
        self._check_resolution(x)
        return self.finite(_covariance(self, self.inputs(x)))

    def sample(self, key: Array, x: PyTree, count: int = 1) -> Array:
        """Joint draws of the latent function, (count, m, ...)."""
        self._check_resolution(x)
        return self.finite(_sample(self, key, self.inputs(x), self.draw_count(count)))

    def log_evidence(self, refit: bool = False) -> Array:
        """log p(y | x), a total with all its constants."""
        raise NotImplementedError

    def update(self, x: PyTree, y: Any, *, likelihood: Likelihood | None = None) -> Self:
        """The posterior that has seen these rows too. It equals a fit to all the rows at once.

        `likelihood` gives the new rows' Gaussian noise, if not that of the old. A network is not
        retrained. Factorisations are extended rather than made again wherever the old rows' share
        of them stays the same.
        """
        self.require_finite(self.ok)
        x = self.inputs(x)
        if likelihood is not None and not all(
            isinstance(v, Gaussian) for v in (likelihood, self.likelihood)
        ):
            raise InputError(
                "update takes a likelihood only to give Gaussian noise to a regression."
            )
        if (likelihood := self.observing(x, likelihood)) is None:
            raise InputError(
                "The noise was given by example: pass likelihood=Gaussian(...) for the new rows."
            )
        y = likelihood.targets(y, (row_count(x), *self.output_shape), self.dtype)
        return self._updated(Batch(x, y, likelihood)).reported()

    # What a subclass gives.

    def _updated(self, new: Batch) -> Self:
        raise NotImplementedError

    def reported(self) -> Self:
        """This posterior, after raising or warning if its arithmetic went wrong."""
        raise NotImplementedError

    def mean(self, x: PyTree) -> Array:
        """(m, c)."""
        raise NotImplementedError

    def marginals(self, x: PyTree) -> tuple[Array, Array | None]:
        """(m, c, c), or (m, c) for independent outputs; and what it was subtracted from, if any."""
        raise NotImplementedError

    def joint(self, x: PyTree) -> Array:
        """(m, c, m, c)."""
        raise NotImplementedError

    def row_limit(self, x: PyTree, *, variance: bool) -> float:
        """How many new points fit in the memory budget at once."""
        raise NotImplementedError

    def draws(self, key: Array, x: PyTree, count: int) -> Array:
        """Zero-mean joint draws, (count, m, c)."""
        joint = self.joint(x)
        m, c = joint.shape[:2]
        return gaussian_draws(key, joint.reshape(m * c, m * c), count).reshape(count, m, c)

    # What subclasses share.

    @property
    def dtype(self) -> Any:
        return self.kernel.dtype(self.example)

    def draw_count(self, count: int) -> int:
        return checks.require_count("count", count)

    def _check_resolution(self, x: PyTree) -> None:
        """A joint covariance cancels where its diagonal does, of which `predict` warns."""
        if self.dtype != jnp.float64 and not is_traced(self, x):
            self.predict(x)

    def inputs(self, x: PyTree) -> PyTree:
        """New inputs, checked and in the posterior's floating type."""
        x = checks.as_inputs("x", x)
        require_alike({"the training inputs": self.example, "x": x})
        self.kernel.check(x := self.kernel.cast_inputs(x, self.dtype))
        return x

    def observing(self, x: PyTree, likelihood: Likelihood | None) -> Likelihood | None:
        """The likelihood at new points, or None if only the training points' noise is known."""
        if likelihood is not None:
            require_likelihood(likelihood, noiseless=True)
            return likelihood.fitted_to((row_count(x), *self.output_shape), self.dtype)
        unknown = isinstance(self.likelihood, Gaussian) and self.likelihood.per_example
        return None if unknown else self.likelihood

    def means(self, x: PyTree) -> Array:
        return map_rows(self.mean, x, self.row_limit(x, variance=False))

    def shaped(self, flat: Array) -> Array:
        """(..., c) in the shape of the latent outputs, and NaN if fitting failed."""
        return checks.nan_unless(self.ok, flat.reshape(flat.shape[:-1] + self.output_shape))

    def finite(self, result: Array) -> Array:
        self.require_finite(jnp.isfinite(result).all())
        return result

    def require_finite(self, finite: Array) -> None:
        if checks.known_false(self.ok):
            raise NumericalError(
                "This posterior failed while it was fitted under a trace (its `ok` is false). Fit "
                "it outside jit to learn why."
            )
        if checks.known_false(finite):
            raise NumericalError(
                f"The result is not finite at {self.dtype} precision. Check that x is on the scale "
                "of the training inputs."
            )


@functools.partial(jax.jit, static_argnums=3)
def _predict(
    posterior: Posterior, x: PyTree, likelihood: Likelihood | None, variance: bool
) -> tuple[Prediction, Array, Any]:
    if not variance:
        mean = posterior.shaped(posterior.means(x))
        return Prediction(mean, None, likelihood), jnp.isfinite(mean).all(), True
    mean, (marginals, prior) = map_rows(
        lambda tile: (posterior.mean(tile), posterior.marginals(tile)),
        x,
        posterior.row_limit(x, variance=True),
    )
    variances = marginals if marginals.ndim == 2 else jnp.einsum("mcc->mc", marginals)
    trusted: Any = True
    if prior is not None and mean.dtype != jnp.float64:
        trusted = ~(TRUSTED_ERROR * variances < 4 * jnp.finfo(mean.dtype).eps * prior).any()
    correlated = marginals.ndim == 3 and mean.shape[1] > 1
    prediction = Prediction(
        posterior.shaped(mean),
        posterior.shaped(jnp.maximum(variances, 0)),
        likelihood,
        checks.nan_unless(posterior.ok, marginals) if correlated else None,
    )
    return prediction, jnp.isfinite(mean).all() & jnp.isfinite(variances).all(), trusted


@jax.jit
def _covariance(posterior: Posterior, x: PyTree) -> Array:
    return checks.nan_unless(posterior.ok, posterior.joint(x))


@functools.partial(jax.jit, static_argnums=3)
def _sample(posterior: Posterior, key: Array, x: PyTree, count: int) -> Array:
    return posterior.shaped(posterior.means(x)[None] + posterior.draws(key, x, count))
