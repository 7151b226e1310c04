"""The evidence of a DNN2GP posterior as a function of its prior precision and noise.

There are three routes, from cheapest to most general:

1. One eigendecomposition, after which a candidate costs time linear in its size. This serves an
   exact method with one factor on the prior and one on the noise, while H stays fixed in shape.
2. Rescaling the curvature, with no new sums over the data.
3. Fitting it again, when Λ moves with the mode or the noise differs between outputs.

An approximate curvature's evidence can peak far from the exact one's, and the matrix-free method
has only a noisy estimate. Those take the fixed-point steps of `mackay` where they need to.

The first two routes rescale sums that were rounded in the units of the first fit. So a search that
travels far is repeated from a new fit.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import InputError, NumericalError
from jaxgp.inference import room
from jaxgp.inference.network import modes
from jaxgp.inference.network.curvature.diagonal import Diagonal
from jaxgp.inference.network.process import NetworkProcess
from jaxgp.inference.tuning import mackay, search, spectral, starts
from jaxgp.inference.tuning.mackay import values_of, with_factors
from jaxgp.inference.tuning.search import Factors, Found, Peak
from jaxgp.jacobians.view import plain
from jaxgp.jacobians.weights import spread
from jaxgp.linalg.rounding import TRUSTED_ERROR
from jaxgp.linalg.spectral import largest_eigenproblem
from jaxgp.observations import Stream

_MAX_RESTARTS = 3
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


def hyperparameters(
    process: NetworkProcess, per_layer: bool | None
) -> tuple[NetworkProcess, search.Hyperparameters]:
    """The process with its prior in the form that `per_layer` asks for, and that prior by name."""
    kernel, precision = process.kernel, process.kernel.prior_precision
    if per_layer:
        precision = spread("prior_precision", precision, kernel.network.params)
        process = replace(process, kernel=replace(kernel, prior_precision=precision))
    one = np.zeros(())
    factors = one if per_layer is False else jax.tree.map(lambda _: one, precision)
    return process, {"prior_precision": (precision, factors)}


def highest(
    process: NetworkProcess,
    start: Factors,
    grid: dict[str, search.Axis],
    log_prior: Any,
    data: Any,
    refit: bool,
) -> Peak:
    """Search from the present values, and again from new fits for as long as that may do better."""
    process = replace(process, offset=None)
    process = modes.refit(process, data) if refit else process
    best = _Search(process, start, data, refit, log_prior).run(grid)
    if grid or not best.has_data or best.counted:
        return best.peak
    if refit and process.likelihood._quadratic and "prior_precision" in start:
        kernel, likelihood, far = _in_units(process, data)
        if far or best.peak.all_noise:
            likelihood = likelihood if "noise_variance" in start else process.likelihood
            place = best.peak.process or process
            best = best.again(replace(place, kernel=kernel, likelihood=likelihood))
    for _ in range(_MAX_RESTARTS):
        if not best.stale or (other := best.again(best.peak.process)) is best:
            break
        best = other
    return best.peak


def _in_units(process: NetworkProcess, data: Any) -> tuple[Any, Any, bool]:
    """A kernel and a likelihood that suit the targets, and whether its own are far from those."""
    rows = process.observations(data)
    first = next(iter(rows)) if isinstance(rows, Stream) else rows
    power, (likelihood, *_) = starts.signal_and_noise(process.likelihood, first)
    x = starts.sample_of(room.real_rows(process, plain(rows.example)))
    kernel: Any = starts.in_units(process.kernel, x, power)
    old = process.kernel.prior_precision, process.likelihood
    logs = jax.tree.map(search.log_ratio, (kernel.prior_precision, likelihood), old)
    return kernel, likelihood, max(np.abs(part).max() for part in jax.tree.leaves(logs)) > _FAR


@dataclass
class _Search:
    """One search, over factors on the hyperparameters of the fit `base`.

    Attributes:
        start: Log factors of zero, for the names to tune.
        data, refit, log_prior: As in `tune`.
        shift: The last candidate's mode, from which the next one's is sought.
        peak: The result, once it has `run`.
        counted: Whether `mackay` found that, and not the curvature's own evidence.
        stale: Whether it lies so far from `base` that rounding may have misled the search.
    """

    base: NetworkProcess
    start: Factors
    data: Any
    refit: bool
    log_prior: Any
    shift: Array | None = None
    peak: Peak = field(default_factory=Peak)
    counted: bool = False
    stale: bool = False

    @property
    def has_data(self) -> bool:
        return self.base.data is not None or self.data is not None

    def run(self, grid: dict[str, search.Axis]) -> "_Search":
        self.shift = self.base.shift
        found = self._climb(grid)
        if np.isfinite(found.value):
            tuned, error = self._posterior(found.factors), self._magnified_rounding(found.factors)
            misled = not self.has_data and error > 1e-2
            self.peak = Peak(tuned, found.doubts + (_STALE,) * misled, self._is_all_noise(tuned))
            self.stale = error > 1e-4 and not self.counted
        return self

    def again(self, place: NetworkProcess) -> "_Search":
        """The better of this search and one from a new fit with the hyperparameters of `place`."""
        rows = place.observations(self.data)
        if not (fit := place.at(place.model, rows)).ok:
            return self
        fit = modes.at_mode(fit, rows) if self.refit else fit
        other = _Search(fit, self.start, self.data, self.refit, self.log_prior).run({})
        old, new = self.peak.process, other.peak.process
        if new is None or old is None or self.stale or not old.ok:
            return self if new is None else other
        # A search from far off can misjudge its own value, so the results are compared.
        return other if self._height(new) > self._height(old) + 0.01 else self

    def _height(self, process: NetworkProcess) -> Array:
        prior = self.log_prior and search.log_prior_at(self.log_prior, values_of(process), {})
        return process.log_evidence() + (0 if prior is None else prior)

    def _climb(self, grid: dict[str, search.Axis]) -> Found:
        """By the curvature's own evidence or, where that would mislead, by the exact counts."""
        base, method = self.base, self.base.method
        if method._pool and grid:
            raise InputError('method="matrix_free" is tuned by fixed-point steps, and on no grid.')
        if method._pool and _reshapes_loss(base, self.start):
            raise InputError(
                'method="matrix_free" can tune no likelihood but a Gaussian. Pass '
                'over="prior_precision".'
            )
        # A diagonal in any basis counts too many weights, which harms the noise. The others count
        # too few, which harms the prior as well.
        overcounts, noisy = isinstance(method, Diagonal), "noise_variance" in self.start
        misleads = base.likelihood._quadratic and method.approximates and (noisy or not overcounts)
        can_count = self.has_data and not grid
        # A refit can hide an overcount, by shrinking the weights until few seem determined.
        hidden = self.refit and base.model.network.size > float(base.output_count()) / 2
        if not (method._pool or (misleads and can_count and (hidden or not overcounts))):
            objective_fn, start = self._objective()
            objective_fn = search.with_log_prior(objective_fn, self.log_prior, values_of(base))
            found = search.maximise(objective_fn, start, grid, base.dtype)
            if not (misleads and overcounts and _counts_most(self._posterior(found.factors))):
                return found
            if not can_count:
                remedy = "leave out grid=" if grid else "pass the batches as data="
                raise InputError(_OVERCOUNTED.format(method.name, remedy))
        self.counted = True
        return mackay.search(self._posterior, self.data, self.start, self.log_prior)

    def _is_all_noise(self, tuned: NetworkProcess) -> bool:
        if float(_log_det(tuned.method)) < _NOTHING_LEARNT:
            return True
        enough = tuned.data is not None and int(tuned.rows) >= _ENOUGH_ROWS
        misleads = self.counted and tuned.method.approximates
        return enough and self.refit and not misleads and starts.is_all_noise(tuned)

    def _magnified_rounding(self, factors: Factors) -> float:
        """The relative error of the sums of `base`, once these factors have rescaled them.

        The squared errors were added to the loss's constants, and a factorised H to the identity.
        """
        factorised = self.base.method._whitened() is not None
        names = ["noise_variance", *["prior_precision"] * factorised]
        least = (min(map(np.min, jax.tree.leaves(factors.get(name, 0.0)))) for name in names)
        return math.exp(min(0, math.log(jnp.finfo(self.base.dtype).eps) - float(sum(least))))

    def _objective(self) -> tuple[search.Objective, Factors]:
        """The cheapest route that serves, and the factors to climb it from."""
        base, start, factor = self.base, self.start, self.base.method._whitened()
        single = sum(leaf.size for leaf in jax.tree.leaves(start)) == len(start)
        usable = single and factor is not None and len(factor.lower) <= largest_eigenproblem()
        if self.refit:  # the eigenbasis gives the mode only for an exact regression
            usable = usable and base.method._exact and base.likelihood._quadratic
        reads_targets = usable and self.refit and not base.method._direct
        rows = base.observations(self.data) if reads_targets else None
        if not usable or _reshapes_loss(base, start) or (rows and rows.ragged):
            return self._general_objective, start
        spectrum = spectral.spectrum_of(base, rows and rows.whole().y, self.refit)
        start = spectral.scanned(spectrum, start) if self.refit and not self.log_prior else start
        return lambda factors: spectral.objective(factors, spectrum), start

    def _posterior(self, factors: Factors) -> NetworkProcess:
        """The candidate with those factors: at its own mode, if that is asked for."""
        candidate = candidate_at(factors, self.shift, self.base, self.data, self.refit)
        if self.refit:
            candidate = modes.at_mode(candidate, candidate.observations(self.data))
            self.shift = candidate.shift if candidate.ok else self.shift
        return candidate

    def _general_objective(self, factors: Factors) -> tuple[Any, Factors]:
        """The evidence and its gradient, by rescaling or fitting the curvature."""
        base, data = self.base, self.data
        # A stream is read on the host, so its sums cannot be compiled as a whole.
        slopes_fn, moved_fn = _SLOPES if data is not None else _COMPILED_SLOPES
        try:
            if self.refit and not (mode := self._posterior(factors)).ok:
                return math.nan, factors
        except NumericalError:
            return math.nan, factors
        value, (slopes, *in_mode) = slopes_fn(factors, self.shift, base, data, self.refit)
        if in_mode:  # Λ follows the mode, whose derivative is −Σ ∂g/∂θ
            pull = modes.hessian_solve(mode, mode.observations(data), in_mode[0])
            moved = moved_fn(factors, base, data, self.shift, pull)
            slopes = jax.tree.map(jnp.subtract, slopes, moved)
        return value, slopes


def _reshapes_loss(process: NetworkProcess, factors: Factors) -> bool:
    """Whether the factors reach a likelihood whose sums, unlike a Gaussian's, do not rescale."""
    return not process.likelihood._quadratic and bool(factors.keys() - {"prior_precision"})


def candidate_at(
    factors: Factors, shift: Array | None, base: NetworkProcess, data: Any, refit: bool
) -> NetworkProcess:
    """The posterior with other hyperparameters, at the given weights."""
    candidate, noise_factor = with_factors(base, factors), factors.get("noise_variance")
    model, curvature = replace(candidate.model, shift=shift), None
    one_noise = noise_factor is None or noise_factor.size == 1
    keeps_shape = (base.likelihood._quadratic or not refit) and not _reshapes_loss(base, factors)
    if one_noise and keeps_shape:
        log_noise = np.zeros((), base.dtype) if noise_factor is None else noise_factor.reshape(())
        curvature = base.method.rescaled(model, jnp.exp(-log_noise))
        if curvature is not None and not refit:
            return _rescaled(replace(candidate, method=curvature), base, log_noise)
    return base.at(model, candidate.observations(data), curvature)


def _slopes(factors: Factors, shift: Array | None, base: Any, data: Any, refit: bool) -> Any:
    """A candidate's evidence, and its gradients in the factors and, if it has one, in the mode.

    A Gaussian's mode maximises all of the evidence that depends on it, so it adds no slope.
    """

    def evidence(factors: Factors, shift: Array | None) -> Array:
        candidate = candidate_at(factors, shift, base, data, refit)
        trusted = candidate.method._error() < TRUSTED_ERROR
        return checks.nan_unless(trusted, candidate.log_evidence())

    in_mode = refit and not base.likelihood._quadratic
    return jax.value_and_grad(evidence, (0, 1) if in_mode else (0,))(factors, shift)


@compiled
def _log_det(curvature: Any) -> Array:
    return curvature.log_det()


@compiled
def _counts_most(process: Any) -> Array:
    """Whether the curvature's γ is over half of nc. Below that, its noise is at most doubled."""
    return process.method.determined() > spectral.loss_parts(process)[1]


@compiled
def _rescaled(candidate: NetworkProcess, base: NetworkProcess, log_noise: Any) -> NetworkProcess:
    """The candidate with the sums of `base`, as they are under that factor on its noise."""
    squares, half = spectral.loss_parts(base)
    return replace(
        candidate,
        ok=candidate.ok & (candidate.method._error() < 1),
        loss=base.loss + (squares * jnp.expm1(-log_noise) + half * log_noise),
        loss_gradient=base.loss_gradient * jnp.exp(-log_noise),
    )


@jax.grad
def _gradient_slope(factors: Factors, base: Any, data: Any, shift: Array, pull: Array) -> Array:
    """How gᵀ`pull` follows the factors, for the gradient g of the training objective at `shift`."""
    candidate = with_factors(base, factors)
    model = replace(candidate.model, shift=shift)
    gradient = model.prior().gradient(model.weights())
    if _reshapes_loss(base, factors):
        gradient += model.loss_and_gradient(candidate.observations(data))[1]
    return jnp.vdot(gradient, pull)


_SLOPES = _slopes, _gradient_slope
_COMPILED_SLOPES = compiled(_slopes, static_argnums=4), compiled(_gradient_slope)
