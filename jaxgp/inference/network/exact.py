"""A few points' variances and influence under the exact curvature, whichever one was fitted.

Both follow from Σ J(x)ᵀ, which conjugate gradients find with the fitted curvature to guide them.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.inference import predicting
from jaxgp.inference.network import modes
from jaxgp.inference.network.curvature.matrix_free import SOLVE_COPIES
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.network.process import NetworkProcess
from jaxgp.inference.process import Moments
from jaxgp.jacobians.view import View
from jaxgp.linalg import memory, rounding
from jaxgp.linalg.factor import einsum
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, row_count


def predicted(process: NetworkProcess, data: Observations, view: View) -> predicting.Rows:
    """As `predicting.predicted` gives."""
    gradients, directions = _solved(process, data, view)
    products = process.model.curvature_products(data, directions)
    rows = _finished(process, view, gradients, directions, products)
    process.require_finite(rows.finite)
    rounding.VARIANCES.report(rows.variance_doubts)
    return rows


def influence(process: NetworkProcess, batch: Batch, x: PyTree) -> Array:
    """J(x) Σ Jᵢᵀ rᵢ, (m, c, n)."""
    directions = _solved(process, batch, x)[1]
    return _first_order(process, batch, directions).reshape(row_count(x), -1, batch.rows)


def _solved(process: NetworkProcess, data: Observations, x: PyTree) -> tuple[Array, Array]:
    """J(x) and J(x) Σ, each (m c, p)."""
    count = row_count(x) * process.model.outputs(x)
    what, each = f"An exact solve for {count:,} values", SOLVE_COPIES * process.model.network.size
    memory.require_room(what, count * each, process.dtype, "Take fewer at a time.")
    gradients = _gradients(process.model, x)
    return gradients, modes.solve(process, data, gradients)


@compiled
def _gradients(model: LinearModel, x: PyTree) -> Array:
    return lax.collapse(model.jacobian(x), 0, 2)


@compiled
def _finished(
    process: NetworkProcess, view: View, gradients: Array, directions: Array, products: Array
) -> predicting.Rows:
    """With the solve's residual r, (j + r)ᵀ x falls short of the variance by at most rᵀΔ⁻¹r."""
    prior = process.model.prior()
    pulled = products + jnp.where(prior.free, prior.precision, 0)[None] * directions
    each_fn = lambda rows: rows.reshape(row_count(view), -1, rows.shape[1])
    marginals = einsum("mcp,mdp->mcd", each_fn(2 * gradients - pulled), each_fn(directions))
    marginals = process.widened((marginals + marginals.mT) / 2, view)
    errors = (each_fn(prior.scale[None] * (gradients - pulled)) ** 2).sum(2)
    moments = Moments(process.mean(view), marginals, errors)
    return predicting.finished(process, view, moments)


@compiled
def _first_order(process: NetworkProcess, batch: Batch, directions: Array) -> Array:
    """vᵀ Jᵢᵀ rᵢ for each of k directions v, (k, n)."""
    moved = process.model.directional(batch.x, directions)
    shifts = einsum("knc,nc->kn", moved, batch.residual(process.means(batch.x)))
    return checks.nan_unless(process.ok, process.correction.mean(shifts))
