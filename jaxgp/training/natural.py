"""Natural-gradient steps on a Gaussian q(w) = N(μ, Σ): VOGN, VOGGN and OGGN.

With Σ⁻¹ = S + Δ and a rate β, each of them takes the step

    S ← (1 − β) S + β H,    μ ← μ − β (S + Δ)⁻¹ (g + Δ(μ − m))

for a gradient g and a curvature H of the data term (Khan et al. 2019, arXiv 1906.01930). The
algebra is done on I + Δ^(−1/2) S Δ^(−1/2), which stays finite where Δ is infinite.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.jacobians.structured import jacobian
from jaxgp.jacobians.view import View
from jaxgp.linalg.factor import einsum
from jaxgp.linalg.tiling import sum_rows
from jaxgp.observations import Batch
from jaxgp.pytrees import Static
from jaxgp.training.objective import Objective


class VariationalState(NamedTuple):
    """q(w) = N(mean, (curvature + Δ)⁻¹), over the p active weights in leaf order.

    Attributes:
        mean: μ, (p,).
        curvature: S: (p,) for VOGN, and (p, p) for VOGGN and OGGN.
        gradient: The running mean of g that momentum keeps, (p,).
    """

    mean: Array
    curvature: Array
    gradient: Array


def variational_state(objective: Objective, curvature: Array) -> VariationalState:
    """The state centred on the objective's weights, with a (p,) or (p, p) `curvature`."""
    mean = objective.network.weights()
    if jnp.shape(curvature) not in (mean.shape, mean.shape * 2):
        raise InputError(
            f"curvature must have shape {mean.shape} or {mean.shape * 2}, but has "
            f"{jnp.shape(curvature)}."
        )
    return VariationalState(mean, jnp.asarray(curvature, mean.dtype), jnp.zeros_like(mean))


def vogn_step(
    objective: Objective,
    state: VariationalState,
    key: Array,
    rate: float | Array,
    *,
    samples: int = 1,
    momentum: float = 0.0,
) -> tuple[VariationalState, Array]:
    """A VOGN step: H is the sum of squared per-example gradients, at `samples` draws from q.

    The squares come from each layer's factors, so a draw costs about two gradients. `momentum`
    replaces the gradient by its running mean. Returns the new state and an estimate of the old
    one's negative evidence lower bound.
    """
    require_rank(state, 1)
    return natural_step(objective, state, key, rate, samples, momentum)


def voggn_step(
    objective: Objective,
    state: VariationalState,
    key: Array,
    rate: float | Array,
    *,
    samples: int = 1,
) -> tuple[VariationalState, Array]:
    """A VOGGN step: H is the whole Gauss-Newton matrix Σᵢ JᵀΛJ, at `samples` draws from q.

    It costs samples·n·c·p² + p³, and returns what `vogn_step` returns.
    """
    require_rank(state, 2)
    return natural_step(objective, state, key, rate, samples, 0.0)


def oggn_step(
    objective: Objective, state: VariationalState, rate: float | Array
) -> tuple[VariationalState, Array]:
    """An OGGN step: VOGGN at μ, with no draws. Its fixed point is the Laplace posterior.

    Returns the new state and the MAP loss at the old mean.
    """
    require_rank(state, 2)
    return natural_step(objective, state, None, rate, 1, 0.0)


@functools.partial(jax.jit, static_argnames="samples")
def natural_step(
    objective: Objective, state: VariationalState, key: Any, rate: Any, samples: int, momentum: Any
) -> tuple[VariationalState, Array]:
    """The step of all three. A diagonal S makes it VOGN, and no `key` makes it OGGN."""
    prior, diagonal = objective.prior, Static(state.curvature.ndim == 1)

    def terms_fn(draw: Array, _: Array) -> tuple[Array, Array, Array]:
        loss, gradient, curvature = objective.total(_data_terms, draw[0], diagonal)
        return loss + prior.penalty(draw[0]), gradient, curvature

    draws = state.mean[None] if key is None else draw_weights(objective, state, key, samples)
    loss, gradient, curvature = (total / len(draws) for total in sum_rows(terms_fn, draws, 1))
    if key is not None:
        # KL(q ‖ prior) is the expected penalty, which `loss` holds, plus these two terms.
        root = whitened_root(prior.scale, state.curvature)
        loss += jnp.log(root if root.ndim == 1 else jnp.diag(root)).sum()
        loss -= prior.free.sum(dtype=loss.dtype) / 2
    rate, keep = (jnp.asarray(value, gradient.dtype) for value in (rate, momentum))
    curvature = (1 - rate) * state.curvature + rate * curvature
    gradient = keep * state.gradient + (1 - keep) * gradient
    root = whitened_root(prior.scale, curvature)
    pull = prior.scale * (gradient + prior.gradient(state.mean))
    move = pull / root**2 if root.ndim == 1 else cho_solve((root, True), pull)
    return VariationalState(state.mean - rate * prior.scale * move, curvature, gradient), loss


@functools.partial(jax.jit, static_argnames="count")
def draw_weights(objective: Objective, state: VariationalState, key: Array, count: int) -> Array:
    """`count` draws from q, (count, p)."""
    checks.require_count("samples", count)
    scale = objective.prior.scale
    root = whitened_root(scale, state.curvature)
    noise = jax.random.normal(key, (count, len(scale)), scale.dtype)
    if root.ndim == 1:
        return state.mean[None] + noise * (scale / root)[None]
    return state.mean[None] + scale[None] * solve_triangular(root, noise.T, lower=True, trans=1).T


def whitened_root(scale: Array, curvature: Array) -> Array:
    """The Cholesky factor of I + D S D with D = diag(scale); for a diagonal S, its diagonal."""
    if curvature.ndim == 1:
        return jnp.sqrt(1 + scale**2 * curvature)
    identity = jnp.eye(len(scale), dtype=scale.dtype)
    return jnp.linalg.cholesky(identity + jnp.outer(scale, scale) * curvature)


def _data_terms(batch: Batch, objective: Objective, weights: Array, diagonal: Static) -> tuple:
    """A batch's loss, g and H. H is its squared gradients, or else its Gauss-Newton matrix."""
    network = objective.network.with_weights(weights)
    outputs, pull_fn = network.vjp(batch.x)
    if diagonal.value:
        each = batch.rooted(batch.likelihood._residual(outputs, batch.y))
        curvature = jacobian(network, View.of(batch.x, each[..., None])).squared_sum()
    else:
        rows = jacobian(network, View.of(batch.x, batch.root(outputs))).dense()
        curvature = einsum("ncp,ncq->pq", rows, rows)
    return batch.loss(outputs), pull_fn(batch.residual(outputs)), curvature


def require_rank(state: VariationalState, rank: int) -> None:
    """Refuse a state whose curvature has another number of axes than the step needs."""
    if state.curvature.ndim != rank:
        raise InputError(
            "VOGN keeps a (p,) curvature, and VOGGN and OGGN a (p, p) one; this state has shape "
            f"{state.curvature.shape}."
        )
