"""Moving a DNN2GP posterior to the mode of its linearised model."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import NumericalError
from jaxgp.inference.network.curvature.base import Curvature
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.network.process import NetworkProcess
from jaxgp.linalg import newton
from jaxgp.linalg.derivatives import implicit_root
from jaxgp.linalg.iterative import conjugate_gradients
from jaxgp.linalg.rounding import TRUSTED_ERROR, TRUSTED_SHIFT, Fault
from jaxgp.observations import Observations, stepping_for
from jaxgp.pytrees import is_traced, under_trace

_MAX_ITERATIONS = 2000
_UNSETTLED = Fault(
    "Refitting cannot find the mode to within a fraction of a standard deviation at {} precision.",
    "Standardise x and y, or use float64.",
)
_REFINEMENTS = 2


def solve(
    process: NetworkProcess,
    data: Observations | None,
    vectors: Array,
    rough: float | None = None,
) -> Array:
    """(H + Δ)⁻¹ v with the exact H, for one v or for each row of (k, p).

    Only the weight-space factor is used directly. The others precondition conjugate gradients; for
    function space that takes a step or two, and repairs the cancellation in its formula. `rough` is
    a loose tolerance, which need not be met.
    """
    model, curvature, rows = process.model, process.method, jnp.atleast_2d(vectors)
    if curvature._direct:
        return curvature.solve(model, rows).reshape(vectors.shape)
    assert data is not None
    scale = model.prior().scale[None]
    tolerance = rough or _tolerance(process)
    solution, convergence, _ = conjugate_gradients(
        functools.partial(model.whitened_products, data),
        whitened := scale * rows,
        precondition_fn=preconditioner(process),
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


def hessian_solve(process: NetworkProcess, data: Observations, vector: Array) -> Array:
    """`solve` for one vector, roughly, with the linear model's true Hessian at its mode."""
    if not data.likelihood._fisher:
        return solve(process, data, vector, rough=1e-4)
    model, scale = process.model, process.model.prior().scale
    gradient_fn = functools.partial(_gradient_at, model, data)
    slope_fn = lambda rows: jax.jvp(gradient_fn, [model.shift], [scale * rows[0]])[1]
    found = conjugate_gradients(
        lambda rows: (scale * slope_fn(rows))[None],
        (scale * vector)[None],
        precondition_fn=preconditioner(process),
        tolerance=1e-4,
        max_iterations=_MAX_ITERATIONS,
    )
    return scale * found.solution[0]


def _gradient_at(model: LinearModel, data: Observations, shift: Array) -> Array:
    model = replace(model, shift=shift)
    return model.gradient(model.loss_and_gradient(data)[1])


def preconditioner(process: NetworkProcess) -> Callable[[Array], Array]:
    """The curvature's Σ, for weights in units of their prior's standard deviation."""
    if process.method._pool:  # a few draws make no preconditioner
        return lambda residuals: residuals
    fixed = lax.stop_gradient((process.model, process.method))
    return functools.partial(_precondition, *fixed)


def _tolerance(process: NetworkProcess) -> float:
    """The relative residual at which an exact solve stops."""
    return 1e-10 if process.model.network.dtype == jnp.float64 else 1e-4


@compiled
def _precondition(model: LinearModel, curvature: Curvature, residuals: Array) -> Array:
    prior = model.prior()
    root = jnp.sqrt(jnp.where(prior.free, prior.precision, 0))[None]
    solved = root * curvature.solve(model, root * residuals)
    return jnp.where(prior.free[None], solved, residuals)


def at_mode(process: NetworkProcess, data: Observations) -> NetworkProcess:
    """Newton's method from the present weights. The mode is differentiated implicitly."""
    if data.likelihood._quadratic:
        return _gaussian_mode(process, data)
    fixed_data, rough = data.constant(), data.likelihood._fisher
    mode, converged = _search(lax.stop_gradient(process), fixed_data)
    if checks.known_false(converged | ~mode.ok):
        raise NumericalError(
            "Newton's method found no mode of the linearised model at "
            f"{mode.model.network.dtype} precision. Raise prior_precision, or use float64."
        )
    if is_traced(process):
        assert mode.model.shift is not None
        gradient_fn = functools.partial(_gradient_at, process.model, data)
        solve_fn = functools.partial(solve, mode, stepping_for(fixed_data))
        shift = implicit_root(gradient_fn, mode.model.shift, solve_fn, rough=rough)
        mode = process.at(replace(process.model, shift=shift), data)
    elif rough or not mode.method._exact:
        mode = mode.at(mode.model, data)
    return replace(mode, ok=mode.ok & converged)


def _gaussian_mode(process: NetworkProcess, data: Observations) -> NetworkProcess:
    """One step reaches the mode but for rounding. After a long one, further steps repair that."""
    for attempt in range(1 + _REFINEMENTS):
        gradient = process.gradient()
        step = -solve(process, data, gradient)
        process = _moved(process, data, step, keep_curvature=True)
        if under_trace(step):
            return process
        length = math.sqrt(abs(float(jnp.vdot(gradient, step))))  # in standard deviations
        error = 1.0 if attempt else max(10 * _tolerance(process), float(process.method._error()))
        if not length * error > TRUSTED_SHIFT:
            return process
        if not process.method._whole_error(process.model) < TRUSTED_ERROR:  # which is reported
            return process
    # The step's length is shared among all the directions that it moves in.
    _UNSETTLED.report(np.asarray(length / (3 * TRUSTED_SHIFT), process.model.network.dtype))
    return process


def _search(start: NetworkProcess, data: Observations) -> tuple[NetworkProcess, Array]:
    """The process at the mode, by Newton's method, and whether that converged."""
    # An approximate curvature only preconditions the steps, so it need not follow them.
    lazy, rough = not start.method._exact, data.likelihood._fisher
    if rough:
        data = stepping_for(data)
        start = start.at(start.model, data, start.method if lazy else None)

    def propose(process: NetworkProcess) -> newton.Proposal:
        gradient = process.gradient()
        move = -solve(process, data, gradient, rough=1e-2 if lazy else 1e-3)
        objectives = process.model.objectives_along(data, move)
        return newton.Proposal(move, -0.5 * jnp.vdot(gradient, move), objectives)

    if start.model.shift is None:  # a traced loop must end with the structure that it began with
        start = replace(start, shift=jnp.zeros_like(start.gradient()))
    move_fn = lambda process, step: _moved(process, data, step, keep_curvature=lazy)
    return newton.minimise(propose, move_fn, start, start.model.network.dtype, rough)


def _moved(
    process: NetworkProcess, data: Observations, step: Array, *, keep_curvature: bool
) -> NetworkProcess:
    model = process.model
    model = replace(model, shift=step if model.shift is None else model.shift + step)
    return process.at(model, data, process.method if keep_curvature else None)


def with_offset(process: NetworkProcess, data: Observations | None) -> NetworkProcess:
    """Under Gaussian noise: with the step to the mode as its `offset`."""
    return replace(process, offset=-solve(process, data, process.gradient()))


def refit(process: NetworkProcess, data: Any = None) -> NetworkProcess:
    """`at_mode` on the rows that it kept, or on `data`, with any failure reported."""
    process.require_linear_model()
    return at_mode(process, process.observations(data)).reported()
