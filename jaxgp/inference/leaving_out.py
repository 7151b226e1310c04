"""Each training row left out in turn, with no new fit: `leave_one_out` and `influence`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.inference import predicting, room
from jaxgp.inference.predicting import Rows
from jaxgp.inference.prediction import Prediction
from jaxgp.inference.process import Moments, Process
from jaxgp.inference.removal import Removal
from jaxgp.kernels import tiled
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg import memory, rounding
from jaxgp.linalg.tiling import map_rows
from jaxgp.observations import Batch
from jaxgp.pytrees import PyTree, row_count

P = TypeVar("P", bound=Process)


def with_rows(process: P, data: Any) -> tuple[P, Batch]:
    """The process without spare rows, and its training rows, if there is room to leave them out."""
    process = room.compact(process)
    batch, c = process.observations(data).whole(), math.prod(process.output_shape)
    what = f"Leaving out each of {batch.rows:,} rows of {c:,} outputs"
    remedy = "Each needs its outputs' whole covariance, so fit fewer rows or outputs."
    memory.require_room(what, (3.0 * batch.rows + 8) * c**2, process.dtype, remedy)
    return process, batch


def predictions(process: Process, batch: Batch) -> Prediction:
    """For each row, the prediction from all the others."""
    _, rows, likelihood = _reported_removal(process, batch)
    rounding.VARIANCES.report(rows.variance_doubts)
    rounding.MEANS.report(rows.mean_doubts)
    return Prediction(rows.mean, rows.variance, likelihood, rows.covariance, ok=rows.ok)


def influence(process: Process, batch: Batch, x: PyTree) -> Array:
    """How the mean at x moves without each row, (m, c, n)."""
    removal = _reported_removal(process, batch)[0]
    return shifts(process, x, batch, removal.weights, removal.doubts)


def _reported_removal(process: Process, batch: Batch) -> tuple[Removal, Rows, Likelihood]:
    """`_removal`, by the careful route if need be, after raising or warning for its doubts."""
    doubts_fn = lambda found: jnp.maximum(found[0].doubts, found[1].variance_doubts)
    found = predicting.carefully(process, lambda one: _removal(one, batch), doubts_fn)
    process.finite(found[0]._replace(doubts=None))
    rounding.REMOVALS.report(found[0].doubts)
    return found


def _over_rows(process: Process, batch: Batch, fn: Callable[[Batch], Any], extra: int = 0) -> Any:
    """`fn` of tiles of the training rows, each of which may hold `extra` elements more."""
    limit = process.row_limit(batch.x, variance=True) / 2
    limit = min(limit, tiled.account(process.kernel, batch.x).rows(2 * extra + 1))
    tile_fn = lambda rows: fn(replace(batch.take(rows), numbers=rows))
    return map_rows(tile_fn, batch.row_numbers(), limit)


@compiled
def _removal(process: Process, batch: Batch) -> tuple[Removal, Rows, Likelihood]:
    """The removal of every row, the predictions that it leaves, and their calibrated likelihood."""
    removal = _over_rows(process, batch, process.removal).settled()
    moments = Moments(removal.mean, removal.covariance, removal.errors)
    rows = predicting.finished(process, process.example, moments, removal.doubts)
    return removal, rows, process.correction.likelihood(batch.likelihood)


@compiled
def shifts(process: Process, x: PyTree, batch: Batch, weights: Array, doubts: Any = None) -> Array:
    """`Process.shifts` for all the rows, calibrated."""
    weights = weights if doubts is None else rounding.unless_gross(doubts, weights)

    def tile_fn(tile: Batch) -> Array:
        return jnp.moveaxis(process.shifts(x, tile, weights[tile.row_numbers()]), 2, 0)

    extra = 3 * row_count(x) * math.prod(process.shape_at(x)) * weights.shape[1]
    moved = jnp.moveaxis(_over_rows(process, batch, tile_fn, extra), 0, 2)
    return checks.nan_unless(process.ok, process.correction.mean(moved))
