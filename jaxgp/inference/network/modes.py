"""Moving a DNN2GP posterior to the mode of its linearised model."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import NumericalError
from jaxgp.inference.network.curvature.base import Curvature
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.rounding import Fault
from jaxgp.linalg import newton
from jaxgp.linalg.derivatives import implicit_root
from jaxgp.linalg.factor import TRUSTED_ERROR, TRUSTED_SHIFT
from jaxgp.linalg.iterative import conjugate_gradients
from jaxgp.observations import Observations
from jaxgp.pytrees import is_traced, under_trace

_MAX_ITERATIONS = 2000
_UNSETTLED = Fault(
    "Refitting cannot find the mode to within a fraction of a standard deviation at {} precision.",
    "Standardise x and y, or use float64.",
)
_REFINEMENTS = 2


class Movable(Protocol):
    """What these functions need of a network's posterior."""

    @property
    def model(self) -> LinearModel: ...
    @property
    def curvature(self) -> Curvature: ...
    @property
    def ok(self) -> Array: ...
    def gradient(self) -> Array: ...
    def refitted(self, model: LinearModel, data: Observations, curvature: Any = None) -> Self: ...


P = TypeVar("P", bound=Movable)


def solve(
    posterior: Movable,
    data: Observations | None,
    vectors: Array,
    rough: float | None = None,
) -> Array:
    """(H + Δ)⁻¹ v with the exact H, for one v or for each row of (k, p).

    Only the weight-space factor is used directly. The others precondition conjugate gradients; for
    function space that takes a step or two, and repairs the cancellation in its formula. `rough` is
    a loose tolerance, which need not be met.
    """
    model, curvature, rows = posterior.model, posterior.curvature, jnp.atleast_2d(vectors)
    if curvature.is_direct(model):
        return curvature.solve(model, rows).reshape(vectors.shape)
    assert data is not None
    scale = model.prior().scale[None]
    tolerance = rough or _tolerance(posterior)
    solution, convergence, _ = conjugate_gradients(
        functools.partial(model.whitened_products, data),
        whitened := scale * rows,
        precondition_fn=preconditioner(posterior),
        tolerance=tolerance,
        max_iterations=_MAX_ITERATIONS,
    )
    if rough is None:
        # A residual r leaves the mode within ‖r‖ posterior standard deviations.
        harmless = jnp.maximum(100 * tolerance, 0.01 / jnp.linalg.norm(whitened))
        convergence = replace(convergence, tolerance=harmless)
        convergence.report("The exact solve", "Raise prior_precision, or use float64.")
        if is_traced(convergence):
            solution = checks.nan_unless(convergence.converged, solution)
    return (scale * solution).reshape(vectors.shape)


def preconditioner(posterior: Movable) -> Callable[[Array], Array]:
    """The curvature's Σ, for weights in units of their prior's standard deviation."""
    fixed = lax.stop_gradient((posterior.model, posterior.curvature))
    return functools.partial(_precondition, *fixed)


def _tolerance(posterior: Movable) -> float:
    return 1e-10 if posterior.model.network.dtype == jnp.float64 else 1e-4


@compiled
def _precondition(model: LinearModel, curvature: Curvature, residuals: Array) -> Array:
    prior = model.prior()
    root = jnp.sqrt(jnp.where(prior.free, prior.precision, 0))[None]
    return jnp.where(prior.free[None], root * curvature.solve(model, root * residuals), residuals)


def at_mode(posterior: P, data: Observations) -> P:
    """Newton's method from the present weights. The mode is differentiated implicitly."""
    if data.likelihood.quadratic:
        return _gaussian_mode(posterior, data)
    fixed_data = data.constant()
    mode, converged = _search(lax.stop_gradient(posterior), fixed_data)
    if checks.known_false(converged | ~mode.ok):
        raise NumericalError(
            f"Newton's method found no mode of the linearised model in {newton.MAX_STEPS} steps at "
            f"{mode.model.network.dtype} precision. Raise prior_precision, or use float64."
        )
    if is_traced(posterior):

        def gradient_fn(shift: Array) -> Array:
            model = replace(posterior.model, shift=shift)
            return model.gradient(model.loss_and_gradient(data)[1])

        assert mode.model.shift is not None
        shift = implicit_root(
            gradient_fn, mode.model.shift, functools.partial(solve, mode, fixed_data)
        )
        mode = posterior.refitted(replace(posterior.model, shift=shift), data)
    elif not mode.curvature.is_exact(mode.model):
        mode = mode.refitted(mode.model, data)
    return replace(mode, ok=mode.ok & converged)  # type: ignore[type-var]


def _gaussian_mode(posterior: P, data: Observations) -> P:
    """One step reaches the mode but for rounding. After a long one, further steps repair that."""
    for attempt in range(1 + _REFINEMENTS):
        gradient = posterior.gradient()
        step = -solve(posterior, data, gradient)
        posterior = _moved(posterior, data, step, keep_curvature=True)
        if under_trace(step):
            return posterior
        length = math.sqrt(abs(float(jnp.vdot(gradient, step))))  # in standard deviations
        error = (
            1.0 if attempt else max(10 * _tolerance(posterior), float(posterior.curvature.error))
        )
        if not length * error > TRUSTED_SHIFT:
            return posterior
        if not posterior.curvature.doubt(posterior.model) < TRUSTED_ERROR:  # which is reported
            return posterior
    # The step's length is shared among all the directions that it moves in.
    _UNSETTLED.report(np.asarray(length / (3 * TRUSTED_SHIFT), posterior.model.network.dtype))
    return posterior


def _search(start: P, data: Observations) -> tuple[P, Array]:
    # An approximate curvature only preconditions the steps, so it need not follow them.
    lazy = not start.curvature.is_exact(start.model)

    def propose(posterior: P) -> newton.Proposal:
        gradient = posterior.gradient()
        move = -solve(posterior, data, gradient, rough=1e-2 if lazy else 1e-3)
        objectives = posterior.model.objectives_along(data, move)
        return newton.Proposal(move, -0.5 * jnp.vdot(gradient, move), objectives)

    if start.model.shift is None:  # a traced loop must end with the structure that it began with
        start = replace(start, shift=jnp.zeros_like(start.gradient()))  # type: ignore[type-var]
    move_fn = lambda posterior, step: _moved(posterior, data, step, keep_curvature=lazy)
    return newton.minimise(propose, move_fn, start, start.model.network.dtype)


def _moved(posterior: P, data: Observations, step: Array, *, keep_curvature: bool) -> P:
    model = posterior.model
    model = replace(model, shift=step if model.shift is None else model.shift + step)
    return posterior.refitted(model, data, posterior.curvature if keep_curvature else None)
