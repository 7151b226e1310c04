"""The evidence of a DNN2GP posterior as a function of its prior precision and noise.

There are three routes, from cheapest to most general:

1. One eigendecomposition, after which a candidate costs time linear in its size. This serves an
   exact method with one factor on the prior and one on the noise, while H stays fixed in shape.
2. Rescaling the curvature, with no new sums over the data.
3. Fitting it again, when Λ moves with the mode or the noise differs between outputs.

The matrix-free method has only a noisy estimate of its evidence, and takes fixed-point steps.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import checks
from jaxgp.errors import InputError, NumericalError
from jaxgp.inference import modes, search, starts
from jaxgp.inference.curvature.full import Full
from jaxgp.inference.curvature.function import Function
from jaxgp.inference.curvature.matrix_free import MatrixFree
from jaxgp.inference.network_posterior import NetworkPosterior
from jaxgp.inference.observations import Observations
from jaxgp.inference.search import Factors
from jaxgp.jacobians.network import spread
from jaxgp.likelihoods import Gaussian
from jaxgp.linalg.factor import TRUSTED_ERROR, add_diagonal, matmul
from jaxgp.linalg.spectral import eigenvalues, eigh_psd
from jaxgp.pytrees import PyTree

_MAX_RESTARTS = 3
_NOTHING_LEARNT = 0.01  # log det B, below which the data has left the prior as it was


class NetworkTuner:
    """What `tune` needs of a DNN2GP posterior: its values, their factors, and the objective."""

    def __init__(
        self, posterior: NetworkPosterior, data: Any, *, refit: bool, per_layer: bool | None
    ) -> None:
        if per_layer:
            precision = spread("prior_precision", posterior.prior_precision, posterior.params)
            posterior = replace(
                posterior, kernel=replace(posterior.kernel, prior_precision=precision)
            )
        self.posterior, self.refit, self._data = posterior, refit, data
        self.gaussian = isinstance(posterior.likelihood, Gaussian)
        self.values: dict[str, PyTree] = {"prior_precision": posterior.prior_precision}
        one = jnp.zeros((), posterior.dtype)
        each = jax.tree.map(lambda _: one, posterior.prior_precision)
        self.factors: dict[str, PyTree] = {"prior_precision": one if per_layer is False else each}
        if isinstance(posterior.likelihood, Gaussian):
            self.values["noise_variance"] = posterior.likelihood.noise_variance
            self.factors["noise_variance"] = posterior.likelihood.tunable_noise()
        if refit:
            self.posterior = posterior.refit(data=data)
        self.shift = self.posterior.shift  # the last mode, from which the next search starts

    def best(self, start: Factors, grid: dict[str, search.Axis]) -> tuple[Any, tuple[str, ...]]:
        """The tuned posterior, or None if no evidence could be computed; and any doubts."""
        if isinstance(self.posterior.curvature, MatrixFree):
            if grid or jnp.size(start.get("noise_variance", 0)) > 1:
                raise InputError(
                    'method="matrix_free" is tuned by fixed-point steps: no grid, and one noise.'
                )
            found = search.fixed_point(self._mackay_step, start)
            return self.result(found.factors), found.doubts
        has_data = self.posterior.y is not None or self._data is not None
        tuned, found = self._climb(start, grid)
        for _ in range(_MAX_RESTARTS if has_data and not grid else 0):
            if (restart := self._restart(tuned, found, start)) is None:
                break
            self.posterior, self.shift = restart, restart.shift
            other, again = self._climb(start, grid)
            if other is None or not (again.value > found.value + 0.01 or self._is_stale(found)):
                break
            tuned, found = other, again
        return tuned, found.doubts

    def is_all_noise(self, tuned: NetworkPosterior) -> bool:
        return bool(tuned.curvature.log_det() < _NOTHING_LEARNT)

    def _climb(self, start: Factors, grid: dict[str, search.Axis]) -> tuple[Any, search.Found]:
        found = search.maximise(self._objective(start), start, grid, self.posterior.dtype)
        return self.result(found.factors) if np.isfinite(found.value) else None, found

    def _is_stale(self, found: search.Found) -> bool:
        """Whether H grew so much beside the prior that what rounding took from it now matters."""
        growth = sum(-min(map(np.min, jax.tree.leaves(logs))) for logs in found.factors.values())
        return growth + math.log(jnp.finfo(self.posterior.dtype).eps) > math.log(1e-4)

    def _restart(self, tuned: Any, found: search.Found, start: Factors) -> NetworkPosterior | None:
        """A new fit to search on from, if this search began too far from the data's units."""
        if tuned is None:
            return None
        model = tuned.model
        if self.refit and self.gaussian and "prior_precision" in start and self.is_all_noise(tuned):
            # All of the targets' variance went to the noise. Offer as much to the network.
            power = float(tuned.likelihood.noise_variance.mean())
            x = starts.sample_of(tuned.example if tuned.x is None else tuned.x)
            model = replace(model, kernel=starts.in_units(model.kernel, x, power))
        elif not self._is_stale(found):
            return None
        data = self._observations(tuned)
        restart = tuned.refitted(model, data)
        if not restart.ok:
            return None
        return modes.at_mode(restart, data) if self.refit else restart

    def _mackay_step(self, factors: Factors) -> Factors:
        candidate: Any = self.result(factors)
        products = candidate.model.curvature_products(
            self._observations(candidate), candidate.curvature.draws
        )
        self.shift = candidate.shift
        return _mackay_changes(candidate, products, factors)

    def _objective(self, start: Factors) -> search.Objective:
        single = all(
            sum(leaf.size for leaf in jax.tree.leaves(logs)) == 1 for logs in start.values()
        )
        curvature = self.posterior.curvature
        usable = (
            curvature.exact and self.gaussian
            if self.refit
            else isinstance(curvature, Full | Function)
        )
        if single and usable:
            reads_targets = self.refit and isinstance(curvature, Function)
            y = self._observations(self.posterior).whole().y if reads_targets else None
            spectrum = _spectrum(self.posterior, y, self.refit)
            return lambda factors: _spectral_objective(factors, spectrum)
        return self._general_objective

    def result(self, factors: Factors) -> NetworkPosterior:
        candidate = self._candidate(factors, self.shift)
        return modes.at_mode(candidate, self._observations(candidate)) if self.refit else candidate

    def _observations(self, candidate: NetworkPosterior) -> Observations:
        return candidate.observations(self._data)

    def _candidate(self, factors: Factors, shift: Array | None) -> NetworkPosterior:
        """The posterior with other hyperparameters, at the given weights."""
        base = self.posterior
        candidate, noise_factor = _with_factors(base, factors), factors.get("noise_variance")
        model, curvature = replace(candidate.model, shift=shift), None
        if (self.gaussian or not self.refit) and (noise_factor is None or noise_factor.size == 1):
            log_noise = (
                jnp.zeros((), base.dtype) if noise_factor is None else noise_factor.reshape(())
            )
            curvature = base.curvature.rescaled(model, jnp.exp(-log_noise))
            if curvature is not None and not self.refit:
                return _rescaled(replace(candidate, curvature=curvature), base, log_noise)
        return base.refitted(model, self._observations(candidate), curvature)

    def _general_objective(self, factors: Factors) -> tuple[Array, Factors]:
        def evidence(factors: Factors, shift: Array | None) -> Array:
            candidate = self._candidate(factors, shift)
            return checks.nan_unless(
                candidate.curvature.error < TRUSTED_ERROR, candidate.log_evidence()
            )

        if not self.refit:
            return jax.value_and_grad(evidence)(factors, self.shift)
        try:
            mode = self.result(factors)
        except NumericalError:
            return jnp.asarray(jnp.nan), factors
        if not mode.ok:
            return jnp.asarray(jnp.nan), factors
        self.shift = mode.shift
        if self.gaussian:  # the mode maximises the rest, so its own movement adds no slope
            return jax.value_and_grad(evidence)(factors, mode.shift)
        # Λ follows the mode, whose derivative is −Σ ∂g/∂θ.
        value, (direct, in_mode) = jax.value_and_grad(evidence, (0, 1))(factors, mode.shift)
        pull = modes.solve(mode, self._observations(mode), in_mode, rough=1e-4)
        return value, jax.tree.map(
            jnp.subtract, direct, _prior_slope(factors, self.posterior, mode.shift, pull)
        )


@jax.jit
def _scaled_values(posterior: NetworkPosterior, factors: Factors) -> tuple[PyTree, Any]:
    precision, likelihood = posterior.prior_precision, posterior.likelihood
    if "prior_precision" in factors:
        logs = jax.tree.broadcast(factors["prior_precision"], precision)
        precision = jax.tree.map(search.scaled, precision, logs)
    if isinstance(likelihood, Gaussian) and "noise_variance" in factors:
        noise = search.scaled(likelihood.noise_variance, factors["noise_variance"])
        likelihood = replace(likelihood, noise_variance=noise)
    return precision, likelihood


def _with_factors(posterior: NetworkPosterior, factors: Factors) -> NetworkPosterior:
    """New hyperparameters, with every sum still that of the old ones."""
    precision, likelihood = _scaled_values(posterior, factors)
    return replace(
        posterior,
        kernel=replace(posterior.kernel, prior_precision=precision),
        likelihood=likelihood,
    )


@jax.jit
def _loss_parts(posterior: NetworkPosterior) -> tuple[Array, Array]:
    """The squared errors in a Gaussian loss, and nc / 2; for another, the loss and 0."""
    if not isinstance(posterior.likelihood, Gaussian):
        return posterior.loss, jnp.zeros_like(posterior.loss)
    half = posterior.rows.astype(posterior.dtype) * math.prod(posterior.output_shape) / 2
    return posterior.loss - half * jnp.log(
        2 * jnp.pi * posterior.likelihood.noise_variance
    ).mean(), half


def _loss_change(squares: Array, half: Array, log_noise: Array) -> Array:
    return squares * jnp.expm1(-log_noise) + half * log_noise


def _rescaled(
    candidate: NetworkPosterior, base: NetworkPosterior, log_noise: Array
) -> NetworkPosterior:
    squares, half = _loss_parts(base)
    return replace(
        candidate,
        ok=candidate.ok & (candidate.curvature.error < 1),
        loss=base.loss + _loss_change(squares, half, log_noise),
        loss_gradient=base.loss_gradient * jnp.exp(-log_noise),
    )


@jax.jit
@jax.grad
def _prior_slope(factors: Factors, posterior: NetworkPosterior, shift: Array, pull: Array) -> Array:
    model = replace(_with_factors(posterior, factors).model, shift=shift)
    return jnp.vdot(model.prior().gradient(model.weights()), pull)


@jax.jit
def _mackay_changes(posterior: Any, products: Array, factors: Factors) -> Factors:
    """MacKay's updates δ ← γ / ‖w‖² and σ² ← ‖y − f‖² / (nc − γ), as changes of the log factors.

    γ = E[zᵀHz] counts the weights that the data determines, from the draws z.
    """
    prior, weights = posterior.model.prior(), posterior.model.weights()
    determined = (posterior.curvature.draws * products).mean(0)

    def by_factor(values: Array) -> PyTree:
        """`values`, summed over the weights that each factor scales."""

        def total(factors: Factors) -> Array:
            precision = _with_factors(posterior, factors).model.prior().precision
            return jnp.vdot(values, jnp.log(jnp.where(prior.free, precision, 1)))

        return jax.grad(total)(factors)["prior_precision"]

    def change(gamma: Array, size: Array) -> Array:
        return jnp.where(size > 0, jnp.log(jnp.maximum(gamma, size / 10) / size), 0)

    changes = {}
    if "prior_precision" in factors:
        sizes = by_factor(prior.offset(weights) * prior.gradient(weights))
        changes["prior_precision"] = jax.tree.map(change, by_factor(determined), sizes)
    if "noise_variance" in factors:
        squares, half = _loss_parts(posterior)
        changes["noise_variance"] = -change(2 * half - determined.sum(), 2 * squares)
    return changes


class _Spectrum(NamedTuple):
    eigenvalues: Array  #: of Δ^(−1/2) H Δ^(−1/2)
    projections: Array  #: the squares of Δ^(1/2) w in that basis if refitting, else zeros
    loss: Array
    squares: Array
    half: Array
    penalty: Array


def _spectrum(posterior: NetworkPosterior, y: Any, refit: bool) -> _Spectrum:
    if refit:
        values, projections = _projections(posterior, y)
    else:
        values = eigenvalues(_whitened_curvature(posterior))
        # Only the true Hessian may have negative ones.
        values = values if posterior.options.hessian else jnp.maximum(values, 0)
        projections = jnp.zeros_like(values)
    squares, half = _loss_parts(posterior)
    return _Spectrum(values, projections, posterior.loss, squares, half, _penalty(posterior))


@jax.jit
def _penalty(posterior: NetworkPosterior) -> Array:
    return posterior.model.prior().penalty(posterior.model.weights())


@jax.jit
def _whitened_curvature(posterior: NetworkPosterior) -> Array:
    curvature: Any = posterior.curvature
    factor = curvature.factor if isinstance(curvature, Full) else curvature.system.factor
    return add_diagonal(factor.matrix(), -1)


@jax.jit
def _projections(posterior: NetworkPosterior, y: Any) -> tuple[Array, Array]:
    curvature: Any = posterior.curvature
    values, vectors = eigh_psd(_whitened_curvature(posterior))
    if isinstance(curvature, Full):
        prior = posterior.model.prior()
        return values, matmul(prior.scale * prior.gradient(posterior.model.weights()), vectors) ** 2
    # At the mode w is a combination of the Jacobian's rows, with the residuals as weights.
    errors = posterior.means(curvature.anchors) - y
    return values, values * matmul(curvature.system.push(errors)[:, 0], vectors) ** 2


@jax.jit
@jax.value_and_grad
def _spectral_objective(factors: Factors, spectrum: _Spectrum) -> Array:
    zero = jnp.zeros_like(spectrum.loss)
    log_prior, log_noise = (
        jax.tree.leaves(factors.get(name, zero))[0].reshape(())
        for name in ("prior_precision", "noise_variance")
    )
    alpha, tau = jnp.exp(log_prior), jnp.exp(-log_noise)
    loss = spectrum.loss + _loss_change(spectrum.squares, spectrum.half, log_noise)
    log_det = jnp.log1p(tau / alpha * spectrum.eigenvalues).sum()
    gap = (
        0.5
        * (alpha - tau) ** 2
        * (spectrum.projections / (alpha + tau * spectrum.eigenvalues)).sum()
    )
    return -loss - alpha * spectrum.penalty - 0.5 * log_det + gap
