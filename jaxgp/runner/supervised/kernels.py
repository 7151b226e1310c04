"""The kernel GPs that the network is compared with, tuned by the evidence."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import jaxgp
from jaxgp.runner.supervised.config import Method, Supervised
from jaxgp.runner.supervised.problem import Observed


def fit_kernel(method: Method, model: Any, data: Observed, config: Supervised) -> Any:
    """Tune on a random share of the rows, as a candidate costs their number cubed; then use all."""
    kernel, names = _start(method, model, data)
    likelihood = data.likelihood(data.noise)
    if config.tuning.enabled:
        order = np.random.RandomState(config.seed).permutation(len(data.x))
        rows = np.sort(order[: config.tuning.rows])
        tuned = jaxgp.tune(
            jaxgp.condition(kernel, data.x[rows], data.y[rows], likelihood),
            over=names + ["noise_variance"] * data.tune_noise,
        )
        if len(rows) == len(data.x):
            return tuned
        kernel, likelihood = tuned.kernel, tuned.likelihood
    return jaxgp.condition(kernel, data.x, data.y, likelihood)


def _start(method: Method, model: Any, data: Observed) -> tuple[Any, list[str]]:
    """The kernel to start from, and the names of its hyperparameters."""
    if method == "rbf":
        # At this length scale, typical pairs of rows are neither equal nor unrelated.
        lengthscale = math.sqrt(data.x.var(axis=0).sum()) or 1.0
        variance = 1.0 if data.classes else float(np.mean(data.y**2))
        return jaxgp.RBF(lengthscale, variance), ["lengthscale", "variance"]
    # One variance a layer lets the length scale and the amplitude move apart.
    layers, names = (
        np.ones(len(model.hidden) + 1, data.x.dtype),
        ["weight_variance", "bias_variance"],
    )
    limit_fn: Any = jaxgp.nngp_kernel if method == "nngp" else jaxgp.ntk_kernel
    return limit_fn(model, **{name: getattr(model, name) * layers for name in names}), names
