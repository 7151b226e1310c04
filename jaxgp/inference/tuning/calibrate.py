"""`calibrate`: a posterior's predictions, fitted to held-out data."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
import scipy.optimize
from jax import Array

from jaxgp.compiling import compiled
from jaxgp.errors import InputError, NumericalError
from jaxgp.inference.calibration import Calibration
from jaxgp.inference.posterior import Posterior
from jaxgp.likelihoods import Likelihood
from jaxgp.pytrees import PyTree, under_trace

P = TypeVar("P", bound=Posterior)
_FACTORS = np.arange(-24.0, 17, 2)  # the logarithms that are scanned, for a variance
_TEMPERATURES = np.arange(-4.0, 4.5, 0.5)
_CHANCE = 2.0  # nats: the 95% interval of a likelihood ratio
_SHARE = 0.01


def calibrate(
    posterior: P, x: PyTree = None, y: Any = None, *, likelihood: Likelihood | None = None
) -> P:
    """The posterior whose predictions best fit these held-out rows. Its training data is not read.

    It fits a factor on the latent covariance, with a temperature for a classifier or a factor on
    Gaussian noise, and keeps them as `calibration`. This is a host-side driver.

    Familiar rows can hardly tell those two apart, but only the covariance grows on unfamiliar ones.
    So of the fits within 2 nats and 1% of the best loss, it takes the one whose temperature is
    changed least. For a regression it is 0.01 nats a row, and the covariance.

    Args:
        x, y: Rows that the posterior and its network have not seen. A few hundred will do.
            Without them, an exact posterior's `leave_one_out` stands in. The network has seen those
            rows, so only the covariance is fitted, and changed least within 2 nats of the best.
        likelihood: Their Gaussian noise, if it is known. It then gets no factor.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"calibrate takes a posterior, but got a {type(posterior).__name__}.")
    if under_trace(posterior, x, y, likelihood):
        raise InputError("calibrate runs on the host: call it outside jit, vmap and grad.")
    posterior = replace(posterior, calibration=None)
    if left_out := x is None and y is None and likelihood is None:
        prediction, y = posterior.leave_one_out(), posterior.compact().observations(None).whole().y
    elif x is None or y is None:
        raise InputError("calibrate needs both x and y of the held-out rows, or no other argument.")
    else:
        prediction = posterior.predict(x, likelihood=likelihood)
    observed, moments = prediction.observed(), prediction.latent()
    y, dtype = observed.targets(y, prediction.mean.shape, posterior.dtype), posterior.dtype

    def loss_fn(*logs: float) -> float:
        loss = float(_loss(Calibration(*np.exp(logs).astype(dtype)), observed, y, *moments))
        return loss if np.isfinite(loss) else np.inf

    variance_fn = lambda log: loss_fn(log, 0.0, 0.0)
    logs: tuple[float, ...]
    if left_out:
        logs = _nearest_zero(variance_fn, _FACTORS, lambda best: _CHANCE), 0.0, 0.0
    elif observed.classifies:
        # The variance that the probit rule sees is searched, as it moves least with the other.
        logs_fn = lambda held, free: (free + 2 * held, held, 0.0)
        logs = _least_changed(loss_fn, logs_fn, _TEMPERATURES, lambda best: _SHARE * best)
    elif observed.quadratic and likelihood is None:
        logs_fn = lambda held, free: (held, 0.0, free)
        logs = _least_changed(loss_fn, logs_fn, _FACTORS, lambda best: _SHARE * len(y))
    else:
        logs = _minimum(variance_fn, _FACTORS)[0], 0.0, 0.0
    if not np.isfinite(loss_fn(*logs)):
        raise NumericalError("No calibration gives these rows a finite loss. Check the scale of y.")
    return replace(posterior, calibration=jax.device_put(Calibration(*np.exp(logs).astype(dtype))))


@compiled
def _loss(calibration: Calibration, likelihood: Any, y: Array, f: Array, *spreads: Any) -> Array:
    variance, coupling = map(calibration.covariance, spreads)
    observed = calibration.likelihood(likelihood)
    return -observed.log_predictive(y, calibration.mean(f), variance, coupling).sum()


def _least_changed(
    loss_fn: Callable[..., float],
    logs_fn: Callable[[float, float], tuple[float, ...]],
    scan: np.ndarray,
    slack_fn: Callable[[float], float],
) -> tuple[float, ...]:
    """The logs whose held one is nearest zero, among the fits about as good as the best."""

    @functools.cache
    def profile(held: float) -> tuple[float, float]:
        return _minimum(lambda free: loss_fn(*logs_fn(held, free)), _FACTORS)

    held = _nearest_zero(lambda held: profile(held)[1], scan, slack_fn)
    return logs_fn(held, profile(held)[0])


def _nearest_zero(
    fn: Callable[[float], float], scan: np.ndarray, slack_fn: Callable[[float], float]
) -> float:
    place, best = _minimum(fn, scan)
    limit = best + min(_CHANCE, slack_fn(best))
    if fn(0.0) <= limit or not np.isfinite(best):
        return 0.0
    return scipy.optimize.bisect(lambda place: fn(place) - limit, 0.0, place, xtol=1e-3)


def _minimum(fn: Callable[[float], float], scan: np.ndarray) -> tuple[float, float]:
    """Its place and value. A scan comes first, as the loss has plateaus and may have two dips."""
    values = [fn(place) for place in scan.tolist()]
    at = int(np.lexsort((np.abs(scan), np.array(values)))[0])
    bounds = scan[max(at - 1, 0)], scan[min(at + 1, len(scan) - 1)]
    with np.errstate(invalid="ignore"):
        found = scipy.optimize.minimize_scalar(fn, bounds=bounds, options={"xatol": 1e-3})
    return (float(found.x), found.fun) if found.fun < values[at] else (float(scan[at]), values[at])
