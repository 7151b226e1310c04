"""The evidence of a DNN2GP posterior as a function of its prior precision and noise.

There are three routes, from cheapest to most general:

1. One eigendecomposition, after which a candidate costs time linear in its size. This serves an
   exact method with one factor on the prior and one on the noise, while H stays fixed in shape.
2. Rescaling the curvature, with no new sums over the data.
3. Fitting it again, when Λ moves with the mode or the noise differs between outputs.

An approximate curvature's evidence can peak far from the exact one's, and the matrix-free method
has only a noisy estimate. Those take the fixed-point steps of `mackay` where they need to.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import InputError, NumericalError
from jaxgp.inference.network import modes
from jaxgp.inference.network.curvature.diagonal import Diagonal
from jaxgp.inference.network.posterior import NetworkPosterior
from jaxgp.inference.tuning import mackay, search, spectral, starts
from jaxgp.inference.tuning.evidence import Evidence, Peak
from jaxgp.inference.tuning.search import Factors
from jaxgp.jacobians.view import plain
from jaxgp.jacobians.weights import spread
from jaxgp.linalg.factor import TRUSTED_ERROR
from jaxgp.linalg.spectral import largest_eigenproblem
from jaxgp.observations import Observations, Stream, refuse_data
from jaxgp.pytrees import PyTree

_FAR = 5.0  # a log factor beyond which a start is in other units than the data
_ENOUGH_ROWS = 10  # to tell a constant and noise from a trend
_NOTHING_LEARNT = 0.01  # log det B, below which the data has left the prior as it was
_OVERCOUNTED = (
    'The evidence of method="{}" counts more determined weights than these rows support, and so '
    "takes signal for noise. The exact count needs the rows and a free search: {}, or leave the "
    'noise as it is with over="prior_precision".'
)
_STALE = (
    "The hyperparameters moved so far that rounding in the first fit may have misled the search. "
    "Pass the batches as data=, or fit again from the tuned values and tune that."
)


class NetworkEvidence(Evidence):
    """The prior has one factor, or one for each of its values."""

    def __init__(
        self, posterior: NetworkPosterior, data: Any, *, refit: bool, per_layer: bool | None
    ) -> None:
        if posterior.kept_y is not None:
            refuse_data(data)
        if per_layer:
            precision = spread("prior_precision", posterior.prior_precision, posterior.params)
            kernel = replace(posterior.kernel, prior_precision=precision)
            posterior = replace(posterior, kernel=kernel)
        self.refit, self._data, self.gaussian = refit, data, posterior.likelihood.quadratic
        self._has_data = posterior.kept_y is not None or data is not None
        self._counted = False  # whether `mackay` found the result, and not its own evidence
        one, precision = jnp.zeros((), posterior.dtype), posterior.prior_precision
        factors = one if per_layer is False else jax.tree.map(lambda _: one, precision)
        super().__init__(posterior, {"prior_precision": precision}, {"prior_precision": factors})
        if refit:
            self.posterior = posterior.refit(data=data)
        self.shift = self.posterior.shift  # the last mode, from which the next search starts

    def climb(self, start: Factors, grid: dict[str, search.Axis]) -> search.Found:
        posterior, noisy = self.posterior, "noise_variance" in start
        if posterior.curvature.pool and grid:
            raise InputError('method="matrix_free" is tuned by fixed-point steps, and on no grid.')
        # A diagonal in any basis counts too many weights, which harms the noise. The others count
        # too few, which harms the prior as well.
        overcounts = isinstance(posterior.curvature, Diagonal)
        misleads = self.gaussian and posterior.approximates and (noisy or not overcounts)
        can_count = self._has_data and not grid
        # A refit can hide an overcount, by shrinking the weights until few seem determined.
        hidden = self.refit and posterior.model.network.size > float(posterior.output_count()) / 2
        if posterior.curvature.pool or (misleads and can_count and (hidden or not overcounts)):
            return self._by_counts(start)
        found = search.maximise(*self._objective(start), grid, posterior.dtype)
        if misleads and overcounts and _counts_most(self.result(found.factors)):
            if can_count:
                return self._by_counts(start)
            remedy = "leave out grid=" if grid else "pass the batches as data="
            raise InputError(_OVERCOUNTED.format(posterior.method, remedy))
        misled = not self._has_data and self._is_stale(found, tolerance=1e-2)
        return found._replace(doubts=(*found.doubts, _STALE)) if misled else found

    def _by_counts(self, start: Factors) -> search.Found:
        def candidate_fn(factors: Factors) -> NetworkPosterior:
            candidate = self.result(factors)
            self.shift = candidate.shift
            return candidate

        self._counted = True
        return mackay.search(candidate_fn, self._data, start, _with_factors)

    def restart(self, best: Peak, start: Factors, grid: Any, attempt: int) -> Factors | None:
        """From a new fit, if the last search began too far from the data's units."""
        if grid or not self._has_data or self._counted:
            return None
        found, tuned = best
        movable = self.refit and self.gaussian and "prior_precision" in start
        far = movable and not attempt and self._starts_far_off()
        if far or (movable and tuned is not None and self.is_all_noise(tuned)):
            kernel, likelihood = self._in_units(tuned := tuned or self.posterior)
            likelihood = likelihood if "noise_variance" in start else tuned.likelihood
            tuned = replace(tuned, kernel=kernel, likelihood=likelihood)
        elif tuned is None or not self._is_stale(found):
            return None
        data = self._observations(tuned)
        if not (fit := tuned.refitted(tuned.model, data)).ok:
            return None
        self.posterior = modes.at_mode(fit, data) if self.refit else fit
        self.shift = self.posterior.shift
        return start

    def prefers(self, new: Peak, old: Peak) -> bool:
        """A search from far off can misjudge its own value, so the results are compared."""
        if self._is_stale(old.found) or not old.posterior.ok:
            return True
        return bool(new.posterior.log_evidence() > old.posterior.log_evidence() + 0.01)

    def is_all_noise(self, tuned: NetworkPosterior) -> bool:
        if float(_log_det(tuned.curvature)) < _NOTHING_LEARNT:
            return True
        few = tuned.kept_y is None or int(tuned.rows) < _ENOUGH_ROWS
        if few or not self.refit or (self._counted and tuned.approximates):
            return False
        evidence, outputs = float(tuned.log_evidence()), math.prod(tuned.output_shape)
        return starts.is_all_noise(evidence, tuned.observations(None).whole(), outputs)

    def _in_units(self, posterior: NetworkPosterior) -> tuple[Any, Any]:
        """A kernel and a likelihood whose variances suit the targets."""
        data = self._observations(posterior)
        first = next(iter(data)) if isinstance(data, Stream) else data
        power, (likelihood, *_) = starts.signal_and_noise(posterior.likelihood, first)
        x = starts.sample_of(plain(data.example) if posterior.kept_y is None else posterior.x)
        return starts.in_units(posterior.kernel, x, power), likelihood

    def _starts_far_off(self) -> bool:
        kernel, likelihood = self._in_units(self.posterior)
        pairs = (
            (kernel.prior_precision, likelihood),
            (self.posterior.prior_precision, self.posterior.likelihood),
        )
        logs = jax.tree.leaves(jax.tree.map(search.log_ratio, *pairs))
        return max(np.abs(part).max() for part in logs) > _FAR

    def _is_stale(self, found: search.Found, tolerance: float = 1e-4) -> bool:
        """Whether the factors magnify what rounding took from the sums that they rescale.

        The squared errors were added to the loss's constants, and a factorised H to the identity.
        """
        factorised = self.posterior.curvature.whitened() is not None
        names = ["noise_variance", *["prior_precision"] * factorised]
        logs = (jax.tree.leaves(found.factors.get(name, 0.0)) for name in names)
        growth = -sum(min(float(np.min(leaf)) for leaf in leaves) for leaves in logs)
        return growth + math.log(jnp.finfo(self.posterior.dtype).eps) > math.log(tolerance)

    def _objective(self, start: Factors) -> tuple[search.Objective, Factors]:
        """The cheapest one that serves, and the factors to climb it from."""
        single = all(
            sum(leaf.size for leaf in jax.tree.leaves(logs)) == 1 for logs in start.values()
        )
        curvature = self.posterior.curvature
        factor = curvature.whitened()
        usable = factor is not None and len(factor.lower) <= largest_eigenproblem()
        spectral_mode = curvature.is_exact(self.posterior.model) and self.gaussian
        reads_targets = self.refit and not curvature.is_direct(self.posterior.model)
        if spectral_mode and reads_targets:
            spectral_mode = not self._observations(self.posterior).ragged
        if single and usable and (not self.refit or spectral_mode):
            y = self._observations(self.posterior).whole().y if reads_targets else None
            spectrum = spectral.spectrum_of(self.posterior, y, self.refit)
            start = spectral.scanned(spectrum, start) if self.refit else start
            return lambda factors: spectral.objective(factors, spectrum), start
        return self._general_objective, start

    def result(self, factors: Factors) -> NetworkPosterior:
        candidate = _candidate(factors, self.shift, self.posterior, self._data, self.refit)
        return modes.at_mode(candidate, self._observations(candidate)) if self.refit else candidate

    def _observations(self, candidate: NetworkPosterior) -> Observations:
        return candidate.observations(self._data)

    def _general_objective(self, factors: Factors) -> tuple[Array, Factors]:
        def evidence(shift: Array | None, in_mode: bool = False) -> tuple[Array, Any]:
            fn = _compiled_slopes if self._data is None else _slopes  # a stream is read on the host
            return fn(factors, shift, self.posterior, self._data, self.refit, in_mode)

        if not self.refit:
            return evidence(self.shift)
        try:
            mode = self.result(factors)
        except NumericalError:
            return jnp.asarray(jnp.nan), factors
        if not mode.ok:
            return jnp.asarray(jnp.nan), factors
        self.shift = mode.shift
        if self.gaussian:  # the mode maximises the rest, so its own movement adds no slope
            return evidence(mode.shift)
        # Λ follows the mode, whose derivative is −Σ ∂g/∂θ.
        value, (direct, in_mode) = evidence(mode.shift, True)
        pull = modes.solve(mode, self._observations(mode), in_mode, rough=1e-4)
        return value, jax.tree.map(
            jnp.subtract, direct, _prior_slope(factors, self.posterior, mode.shift, pull)
        )


def _candidate(
    factors: Factors, shift: Array | None, base: NetworkPosterior, data: Any, refit: bool
) -> NetworkPosterior:
    """The posterior with other hyperparameters, at the given weights."""
    candidate, noise_factor = _with_factors(base, factors), factors.get("noise_variance")
    model, curvature = replace(candidate.model, shift=shift), None
    one_noise = noise_factor is None or noise_factor.size == 1
    if (base.likelihood.quadratic or not refit) and one_noise:
        log_noise = np.zeros((), base.dtype) if noise_factor is None else noise_factor.reshape(())
        curvature = base.curvature.rescaled(model, jnp.exp(-log_noise))
        if curvature is not None and not refit:
            return _rescaled(replace(candidate, curvature=curvature), base, log_noise)
    return base.refitted(model, candidate.observations(data), curvature)


def _slopes(
    factors: Factors, shift: Array | None, base: Any, data: Any, refit: bool, in_mode: bool
) -> tuple[Array, Any]:
    """A candidate's evidence and its gradient in the factors; with `in_mode`, in the shift too."""

    def evidence(factors: Factors, shift: Array | None) -> Array:
        candidate = _candidate(factors, shift, base, data, refit)
        trusted = candidate.curvature.error < TRUSTED_ERROR
        return checks.nan_unless(trusted, candidate.log_evidence())

    return jax.value_and_grad(evidence, (0, 1) if in_mode else 0)(factors, shift)


_compiled_slopes = compiled(_slopes, static_argnums=(4, 5))


@compiled
def _log_det(curvature: Any) -> Array:
    return curvature.log_det()


@compiled
def _counts_most(posterior: Any) -> Array:
    """Whether a `Diagonal`'s γ is over half of nc. Below that, its noise is at most doubled."""
    values, precision = posterior.curvature.values, posterior.curvature.precision
    return (values / (values + precision)).sum() > spectral.loss_parts(posterior)[1]


@compiled
def _scaled_values(posterior: NetworkPosterior, factors: Factors) -> tuple[PyTree, Any]:
    precision = posterior.prior_precision
    if "prior_precision" in factors:
        logs = jax.tree.broadcast(factors["prior_precision"], precision)
        precision = jax.tree.map(search.scaled, precision, logs)
    return precision, search.scaled_likelihood(posterior.likelihood, factors)


def _with_factors(posterior: NetworkPosterior, factors: Factors) -> NetworkPosterior:
    """New hyperparameters, with every sum still that of the old ones."""
    precision, likelihood = _scaled_values(posterior, factors)
    return replace(
        posterior,
        kernel=replace(posterior.kernel, prior_precision=precision),
        likelihood=likelihood,
    )


def _loss_change(squares: Array, half: Array, log_noise: Array) -> Array:
    return squares * jnp.expm1(-log_noise) + half * log_noise


@compiled
def _rescaled(
    candidate: NetworkPosterior, base: NetworkPosterior, log_noise: Any
) -> NetworkPosterior:
    squares, half = spectral.loss_parts(base)
    return replace(
        candidate,
        ok=candidate.ok & (candidate.curvature.error < 1),
        loss=base.loss + _loss_change(squares, half, log_noise),
        loss_gradient=base.loss_gradient * jnp.exp(-log_noise),
    )


@compiled
@jax.grad
def _prior_slope(factors: Factors, posterior: NetworkPosterior, shift: Array, pull: Array) -> Array:
    model = replace(_with_factors(posterior, factors).model, shift=shift)
    return jnp.vdot(model.prior().gradient(model.weights()), pull)
