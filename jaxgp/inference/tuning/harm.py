"""Whether `tune` has made an approximate classifier worse than the plain network.

Such a curvature overstates the variance, which flattens the probabilities, and its evidence does
not see that. Doubt about the rows that it was trained on costs about as much on unseen ones, so
those rows serve as the check.
"""

import functools
from typing import Any

import numpy as np
from jax import Array

from jaxgp.compiling import compiled
from jaxgp.errors import InputError
from jaxgp.inference import room
from jaxgp.inference.process import Process
from jaxgp.jacobians.view import View
from jaxgp.linalg.factor import variances_of
from jaxgp.linalg.tiling import map_rows
from jaxgp.observations import Batch, Stream

_CHECKED_ROWS = 500
_HARMLESS = 0.02  # nats a row
_CALIBRATE = (
    'The evidence does not mend the variance that method="{}" overstates, {}. Instead of tune, '
    "call calibrate(posterior, x, y) with a few hundred held-out rows."
)


def rows_to_check(process: Process, data: Any) -> Batch:
    """Some of the training rows: from all over the arrays, or of a stream's first batch."""
    if process.data is None and data is None:
        reason = "and the result can be checked only if you pass the batches as data="
        raise InputError(_CALIBRATE.format(process.method.name, reason))
    if process.defers_covariance(process.example):
        reason = "and with so many outputs the result cannot be checked"
        raise InputError(_CALIBRATE.format(process.method.name, reason))
    held = room.compact(process).observations(data)
    batch = (next(iter(held)) if isinstance(held, Stream) else held).whole()
    return batch.take(np.arange(0, batch.rows, -(-batch.rows // _CHECKED_ROWS)))


def require_harmless(tuned: Process, rows: Batch) -> None:
    """Refuse a fit whose probabilities suit these rows worse than those of its mean alone.

    It does not call `predict`, which would run a frozen backbone on the rows again.
    """
    own, bare = map(float, _losses(tuned, rows))
    if own > bare + _HARMLESS:
        reason = (
            "so the tuned probabilities are worse than the plain network's: their NLL on training "
            f"rows is {own:.3f}, against {bare:.3f}"
        )
        raise InputError(_CALIBRATE.format(tuned.method.name, reason))


@compiled
def _losses(process: Process, rows: Batch) -> tuple[Array, Array]:
    """The mean NLL of the posterior's probabilities, and of those of its mean alone."""
    likelihood, view = rows.likelihood, View.of(rows.x)
    moments_fn = functools.partial(process.moments, likelihood=likelihood)
    f, covariance, *_ = map_rows(moments_fn, view, process.row_limit(view, variance=True))
    variances = variances_of(covariance)
    coupling = likelihood._coupling(f, variances, lambda: covariance)
    own = -likelihood.log_predictive(rows.y, f, variances, coupling)
    return rows.weighted(own).sum() / rows.copies(), rows.loss(f) / rows.copies()
