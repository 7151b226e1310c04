"""Maximising an objective over positive hyperparameters, on a grid or by quasi-Newton steps."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.likelihoods import Likelihood
from jaxgp.pytrees import PyTree

Factors = dict[str, PyTree]
"""For each hyperparameter, the logarithms of the factors that multiply its present value."""

Hyperparameters = dict[str, tuple[PyTree, PyTree]]
"""For each name: its present value, and arrays in the shapes of the factors that it gets."""

Objective = Callable[[Factors], tuple[Any, Factors]]
"""The log evidence and its gradient. NaN marks a point where the arithmetic cannot be trusted."""

_MAX_ITERATIONS = 200
_MAX_RESTARTS = 6
_PROBE, _MOST_PROBES = 1e-3, 12  # the step that measures a curvature, and for how many factors
_NOISIEST = 2.0  # nats: a value further than this from what the gradients imply is no rounding
_STEEP = 0.5  # nats for each factor of e; a search that ends on such a slope has not converged


class Axis(NamedTuple):
    """One hyperparameter's grid: the values, and the log factors that reach them."""

    values: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, name: str, values: Any, present: PyTree) -> "Axis":
        """A hyperparameter that is one number takes the values; any other is multiplied by them."""
        values = np.unique(np.asarray(checks.as_array(f"grid[{name!r}]", values), float))
        checks.require_positive(f"grid[{name!r}]", values)
        if not values.size:
            raise InputError(f"grid[{name!r}] has no values.")
        flat = np.asarray(ravel_pytree(present)[0], float)
        if flat.size == 1:
            checks.require_positive(f"To be tuned on a grid, {name}", flat)
        return cls(values, np.log(values / (flat[0] if flat.size == 1 else 1)))


def scaled(value: Array, log_factor: Array) -> Array:
    """value · exp(log_factor), where an infinite value stays out of the derivative."""
    finite = jnp.isfinite(value)
    return jnp.where(finite, jnp.where(finite, value, 0) * jnp.exp(log_factor), value)


def log_ratio(new: Any, old: Any) -> np.ndarray:
    """The log factor from `old` to `new`: zero where there is none, as for 0 and inf."""
    with np.errstate(all="ignore"):
        logs = np.log(np.asarray(new, float) / np.asarray(old, float))
    return np.where(np.isfinite(logs), logs, 0).astype(old.dtype)


def scaled_likelihood(likelihood: Likelihood, factors: Factors) -> Likelihood:
    """The likelihood with each hyperparameter that is named in `factors` multiplied by its own."""
    tuned = likelihood._hyperparameters().items()
    values: dict[str, Any] = {
        k: scaled(value, factors[k]) for k, (value, _) in tuned if k in factors
    }
    return replace(likelihood, **values)


def with_log_prior(objective_fn: Objective, log_prior: Any, values: Factors) -> Objective:
    """The objective plus the user's function of the hyperparameters, if there is one."""
    if log_prior is None:
        return objective_fn
    prior_fn = jax.jit(jax.value_and_grad(functools.partial(log_prior_at, log_prior, values)))
    return lambda factors: jax.tree.map(np.add, objective_fn(factors), prior_fn(factors))


def log_prior_at(log_prior: Any, values: Factors, factors: Factors) -> Array:
    """That function at these factors on the values. A name that only one array has is no list."""
    moved = values | {
        name: jax.tree.map(scaled, values[name], jax.tree.broadcast(logs, values[name]))
        for name, logs in factors.items()
    }
    for name in moved.keys() - {"prior_precision"}:
        if isinstance(moved[name], list) and len(moved[name]) == 1:
            moved[name] = moved[name][0]
    return jnp.sum(log_prior(moved))


class Found(NamedTuple):
    """How a search ended: its factors, the value there, and what the user should be told."""

    factors: Factors
    value: float
    doubts: tuple[str, ...] = ()


class Peak(NamedTuple):
    """The best posterior that tuning reached.

    Attributes:
        process: None if no candidate had a finite evidence.
        doubts: What the user should be told.
        all_noise: Whether it fits the targets no better than a model that ignores the inputs.
    """

    process: Any = None
    doubts: tuple[str, ...] = ()
    all_noise: bool = False


def maximise(
    objective_fn: Objective, start: Factors, grid: Mapping[str, Axis], dtype: Any
) -> Found:
    """The best factors: over the grid for the names in it, and freely from `start` for the rest."""
    free = {name: factors for name, factors in start.items() if name not in grid}
    results = []
    for point in itertools.product(*(range(len(axis.values)) for axis in grid.values())):
        fixed = {
            name: jax.tree.map(lambda leaf, v=axis.factors[k]: np.full_like(leaf, v), start[name])
            for (name, axis), k in zip(grid.items(), point, strict=True)
        }
        results.append((*_climb(objective_fn, free, fixed, dtype), point))
    value, factors, slope, point = max(
        results, key=lambda result: np.nan_to_num(result[0], nan=-np.inf)
    )
    doubts = [
        f"The best {name}, {axis.values[k]:g}, is at the edge of its grid. Extend the grid."
        for (name, axis), k in zip(grid.items(), point, strict=True)
        if len(axis.values) > 1 and k in (0, len(axis.values) - 1)
    ]
    if slope > _STEEP:
        doubts.append(
            f"Tuning stopped while the evidence was still rising, by {slope:.2g} nats for each "
            "factor of e. It may have no maximum (as for noiseless data), or need more precision."
        )
    return Found(factors, value, tuple(doubts))


class _Point(NamedTuple):
    """The objective and its gradient at a place, which is all the free log factors as a vector."""

    value: float
    place: np.ndarray
    gradient: np.ndarray


_Evaluate = Callable[[np.ndarray], _Point]


def _climb(
    objective_fn: Objective, free: Factors, fixed: Factors, dtype: Any
) -> tuple[float, Factors, float]:
    """Maximise over the `free` factors, with the `fixed` ones held where they are.

    Returns the highest value found, all the factors there, and the slope if the search stopped
    short of a peak, or else zero. Factors are flattened in NumPy, which compiles nothing.
    """
    leaves, structure = jax.tree.flatten(free)
    stops = np.cumsum([leaf.size for leaf in leaves], dtype=int)
    origin = np.concatenate([np.zeros(0), *map(np.ravel, leaves)])

    def factors_at(place: np.ndarray) -> Factors:
        parts = zip(np.split(place.astype(dtype), stops), leaves, strict=False)
        return jax.tree.unflatten(structure, [a.reshape(leaf.shape) for a, leaf in parts]) | fixed

    def evaluate(place: np.ndarray) -> _Point:
        value, gradients = objective_fn(factors_at(place))
        slopes = map(np.ravel, jax.tree.leaves({name: gradients[name] for name in free}))
        return _Point(float(value), place.copy(), np.concatenate([np.zeros(0), *slopes]))

    if leaves:
        best, slope = _ascend(evaluate, origin, np.dtype(dtype) == np.float64)
    else:
        best, slope = evaluate(origin), 0.0
    return best.value if np.isfinite(best.value) else -np.inf, factors_at(best.place), slope


def _ascend(evaluate_fn: _Evaluate, origin: np.ndarray, precise: bool) -> tuple[_Point, float]:
    """The highest point that L-BFGS reaches, and the slope there if it is short of a peak.

    From a poor start the values span many orders of magnitude, and L-BFGS's memory of them makes it
    stop early. So it starts afresh for as long as that pays, from a survey of the place it reached.
    """
    best, units, noise = _Point(-np.inf, origin, 0 * origin), np.ones_like(origin), 0.0
    walled = False  # whether the last search met a place where the arithmetic cannot be trusted

    def smoothed(place: np.ndarray) -> _Point:
        """The point, with its value replaced by the one that the gradients imply, if near.

        Gradients keep more digits than values, so they can see a gain that rounding hides.
        """
        point = evaluate_fn(place)
        expected = _expected(best, point)
        return point._replace(value=expected) if abs(expected - point.value) < noise else point

    def negative(step: np.ndarray, start: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, walled
        point = smoothed(start + units * step)
        if not np.isfinite(point.value) or not np.isfinite(point.gradient).all():
            # A finite wall, unlike an infinite one, lets the line search step back.
            walled = True
            return (abs(best.value) + 100 if np.isfinite(best.value) else 0.0), 0 * origin
        best = point if point.value >= best.value else best
        return -point.value, -units * point.gradient

    ftol, gtol = (1e-9, 1e-7) if precise else (1e-6, 1e-3)
    options = {"maxiter": _MAX_ITERATIONS, "ftol": ftol, "gtol": gtol}
    for attempt in range(_MAX_RESTARTS):
        before, walled = best, False
        scipy.optimize.minimize(
            negative, 0 * origin, (best.place,), "L-BFGS-B", jac=True, options=options
        )
        stalled = attempt and not best.value > before.value + 0.1
        if stalled or np.abs(best.gradient).max() < _STEEP / 10:
            break
        units, noise = _survey(evaluate_fn, best)
        if np.abs(units * best.gradient).max() < _STEEP / 20:
            break
    # Beside a sharp peak a steep slope is worth nothing, so it counts in the survey's units.
    gains = units * best.gradient
    k = np.abs(gains).argmax()
    if abs(gains[k]) < (_STEEP / 5 if walled else _STEEP):
        return best, 0.0
    descends = smoothed(best.place + 0.02 * units * gains / abs(gains[k])).value < best.value
    return best, 0.0 if descends and not walled else abs(best.gradient[k])


def _expected(start: _Point, end: _Point) -> float:
    """The value at `end` that the two gradients imply, by the trapezoid rule."""
    with np.errstate(invalid="ignore"):
        return start.value + float((start.gradient + end.gradient) @ (end.place - start.place)) / 2


def _survey(evaluate_fn: _Evaluate, point: _Point) -> tuple[np.ndarray, float]:
    """Measure the objective around `point`, to start the next search in better units.

    A period can be a thousand times as sharply determined as a variance. Steps of one length for
    both are so short that the rounding of float32 hides their gain, and the search stalls. So this
    returns a unit for each factor, which is the step of at most 1 that costs about a nat. It also
    returns the noise in the values, judged by how far they stray from what the gradients imply.
    """
    units, noise = np.ones_like(point.place), 0.0
    for k in np.argsort(-np.abs(point.gradient))[:_MOST_PROBES]:
        moved = evaluate_fn(point.place + _PROBE * (np.arange(len(units)) == k))
        if not np.isfinite(moved.value):  # an untrusted place, whose gradient is a mere zero
            continue
        units[k] = np.fmax(abs(moved.gradient[k] - point.gradient[k]) / _PROBE, 1) ** -0.5
        noise = np.fmax(noise, abs(moved.value - _expected(point, moved)))
    return units, min(_NOISIEST, 3 * noise)
