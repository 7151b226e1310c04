"""`calibrate`: a posterior's predictions, fitted to held-out data.

A few hundred familiar rows often say nothing about the factor on the covariance, and rows without
an error say nothing about the temperature. The likelihood alone would then run off to an error bar
of no width, so each number has a log-normal prior around 1.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
import scipy
from jax import Array

from jaxgp.compiling import compiled
from jaxgp.errors import InputError, NumericalError
from jaxgp.inference import room
from jaxgp.inference.calibration import Calibration
from jaxgp.inference.posterior import Posterior
from jaxgp.likelihoods import Likelihood
from jaxgp.pytrees import PyTree, under_trace

P = TypeVar("P", bound=Posterior)
# The priors' standard deviations, of the logarithms. A noise is often a mere guess, and an
# approximate curvature often overstates the covariance a hundredfold.
_WIDTHS = {"variance": 1.5, "temperature": 0.5, "noise": 3.0}
_APPROXIMATE_WIDTH = 3.0
_SCAN = np.arange(-16.0, 17, 2)  # in those standard deviations


def calibrate(
    posterior: P, x: PyTree = None, y: Any = None, *, likelihood: Likelihood | None = None
) -> P:
    """The posterior whose predictions best fit these held-out rows. Its training data is not read.

    It fits a factor on the latent covariance, with a temperature for a classifier or a factor on
    a regression's noise, and keeps them as `calibration`. Each has a prior that holds it near 1
    unless the rows show otherwise. This is a host-side driver.

    Args:
        x, y: Rows that the posterior and its network have not seen. A few hundred will do.
            Without them, an exact posterior's `leave_one_out` stands in. The network has seen those
            rows, so only the covariance is fitted.
        likelihood: Their Gaussian noise, if it is known. It then gets no factor.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"calibrate takes a posterior, but got a {type(posterior).__name__}.")
    if under_trace(posterior, x, y, likelihood):
        raise InputError("calibrate runs on the host: call it outside jit, vmap and grad.")
    posterior._process.refuse_conformal("calibrate")
    posterior = type(posterior)(process := replace(posterior._process, calibration=None))
    approximate = process.method.approximates
    weights = None
    widths = {"variance": _APPROXIMATE_WIDTH if approximate else _WIDTHS["variance"]}
    if x is None and y is None and likelihood is None:
        if approximate:
            raise InputError(
                "Without held-out rows calibrate leaves one row out at a time, which an "
                "approximate curvature cannot do faithfully. Pass x and y of unseen rows."
            )
        prediction, y = posterior.leave_one_out(), posterior.y
        weights = room.compact(process).data.weights
    elif x is None or y is None:
        raise InputError("calibrate needs both x and y of the held-out rows, or no other argument.")
    else:
        prediction = posterior.predict(x, likelihood=likelihood)
        if prediction._observed()._classifies:
            widths["temperature"] = _WIDTHS["temperature"]
        elif prediction._observed()._noise and likelihood is None:
            widths["noise"] = _WIDTHS["noise"]
    return fitted(posterior, prediction, y, widths, weights)


def fitted(
    posterior: P, prediction: Any, y: Any, widths: dict[str, float], weights: Any = None
) -> P:
    """The posterior with those of its numbers that have `widths` fitted to its prediction of y."""
    process, observed, moments = posterior._process, prediction._observed(), prediction._latent()
    y = observed._targets(y, prediction.mean.shape, process.dtype)

    def calibration_at(place: np.ndarray) -> Calibration:
        logs = dict(zip(widths, place * list(widths.values()), strict=True))
        factors = np.exp([logs.get(name, 0.0) for name in _WIDTHS])
        return Calibration(*factors.astype(process.dtype))

    def loss_fn(place: np.ndarray) -> float:
        loss = float(_loss(calibration_at(place), observed, y, weights, *moments))
        return loss + place @ place / 2 if np.isfinite(loss) else np.inf

    best = _minimum(loss_fn, len(widths))
    return type(posterior)(replace(process, calibration=jax.device_put(calibration_at(best))))


@compiled
def _loss(
    calibration: Calibration, likelihood: Any, y: Array, weights: Any, f: Array, *spreads: Any
) -> Array:
    variance, coupling = map(calibration.covariance, spreads)
    observed = calibration.likelihood(likelihood)
    logs = observed.log_predictive(y, calibration.mean(f), variance, coupling)
    return -(logs if weights is None else weights * logs).sum()


def _minimum(loss_fn: Callable[[np.ndarray], float], size: int) -> np.ndarray:
    """Where the loss is least. A scan comes first, as it has plateaus and may have two dips."""
    start = min(map(np.array, itertools.product(_SCAN, repeat=size)), key=loss_fn)
    if not np.isfinite(loss_fn(start)):
        raise NumericalError("No calibration gives these rows a finite loss. Check the scale of y.")
    options = {"initial_simplex": start + np.eye(size + 1, size), "xatol": 1e-3, "fatol": np.inf}
    return scipy.optimize.minimize(loss_fn, start, method="Nelder-Mead", options=options).x
