"""Natural-gradient steps on a Gaussian q(w) = N(μ, Σ): VOGN, VOGGN and OGGN.

With Σ⁻¹ = S + Δ and a rate β, each of them takes the step

    S ← (1 − β) S + β H,    μ ← μ − β (S + Δ)⁻¹ (g + Δ(μ − m))

for a gradient g and a curvature H of the data term (Khan et al. 2019, arXiv 1906.01930). The
algebra is done on I + Δ^(−1/2) S Δ^(−1/2), which stays finite where Δ is infinite.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.jacobians.network import Network
from jaxgp.jacobians.structured import jacobian
from jaxgp.jacobians.view import View
from jaxgp.linalg.factor import einsum
from jaxgp.observations import Batch, Term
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


@functools.partial(jax.jit, static_argnames="samples")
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
    return _sampled_step(_squared_gradients, objective, state, key, rate, samples, momentum)


@functools.partial(jax.jit, static_argnames="samples")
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
    return _sampled_step(_gauss_newton, objective, state, key, rate, samples, 0.0)


@jax.jit
def oggn_step(
    objective: Objective, state: VariationalState, rate: float | Array
) -> tuple[VariationalState, Array]:
    """An OGGN step: VOGGN at μ, with no draws. Its fixed point is the Laplace posterior.

    Returns the new state and the MAP loss at the old mean.
    """
    require_rank(state, 2)
    loss, gradient, curvature = _terms(_gauss_newton, objective, state.mean)
    return _update(objective, state, gradient, curvature, rate, 0.0), loss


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


def _gauss_newton(batch: Batch, objective: Objective, weights: Array) -> tuple[Array, ...]:
    network = objective.network.with_weights(weights)
    outputs, loss, gradient = _first_order(batch, network)
    rows = jacobian(network, View.of(batch.x, batch.root(outputs))).dense()
    return loss, gradient, einsum("ncp,ncq->pq", rows, rows)


def _squared_gradients(batch: Batch, objective: Objective, weights: Array) -> tuple[Array, ...]:
    network = objective.network.with_weights(weights)
    outputs, loss, gradient = _first_order(batch, network)
    squares = jacobian(network, View.of(batch.x, batch.residual(outputs)[..., None])).squared_sum()
    return loss, gradient, squares


def _first_order(batch: Batch, network: Network) -> tuple[Array, Array, Array]:
    """The outputs, the loss and its gradient."""
    outputs, pull_fn = network.vjp(batch.x)
    return outputs, batch.loss(outputs), pull_fn(batch.residual(outputs))


def _terms(term_fn: Term, objective: Objective, weights: Array) -> tuple[Array, ...]:
    """The MAP loss, g and H at `weights`."""
    loss, gradient, curvature = objective.total(term_fn, weights)
    return loss + objective.prior.penalty(weights), gradient, curvature


def _mean_over_draws(fn: Callable, draws: Array) -> tuple[Array, ...]:
    """The mean of `fn(draw)`, holding one result at a time."""
    if len(draws) == 1:  # on a CPU, convolutions are slower inside a loop
        return fn(draws[0])

    def add(total: tuple, draw: Array) -> tuple[tuple, None]:
        return jax.tree.map(lambda a, b: a + b / len(draws), total, fn(draw)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, draws[0])), draws)[0]


def _sampled_step(
    term_fn: Term,
    objective: Objective,
    state: VariationalState,
    key: Array,
    rate: float | Array,
    samples: int,
    momentum: float,
) -> tuple[VariationalState, Array]:
    draws = draw_weights(objective, state, key, samples)
    terms_fn = functools.partial(_terms, term_fn, objective)
    loss, gradient, curvature = _mean_over_draws(terms_fn, draws)
    # KL(q ‖ prior) is the expected penalty, which `loss` holds, plus these two terms.
    root = whitened_root(objective.prior.scale, state.curvature)
    loss += jnp.log(root if root.ndim == 1 else jnp.diag(root)).sum()
    loss -= objective.prior.free.sum(dtype=loss.dtype) / 2
    return _update(objective, state, gradient, curvature, rate, momentum), loss


def _update(
    objective: Objective,
    state: VariationalState,
    gradient: Array,
    curvature: Array,
    rate: float | Array,
    momentum: float,
) -> VariationalState:
    prior = objective.prior
    rate, keep = (jnp.asarray(value, gradient.dtype) for value in (rate, momentum))
    curvature = (1 - rate) * state.curvature + rate * curvature
    gradient = keep * state.gradient + (1 - keep) * gradient
    root = whitened_root(prior.scale, curvature)
    pull = prior.scale * (gradient + prior.gradient(state.mean))
    move = pull / root**2 if root.ndim == 1 else cho_solve((root, True), pull)
    return VariationalState(state.mean - rate * prior.scale * move, curvature, gradient)


def require_rank(state: VariationalState, rank: int) -> None:
    if state.curvature.ndim != rank:
        raise InputError(
            "VOGN keeps a (p,) curvature, and VOGGN and OGGN a (p, p) one; this state has shape "
            f"{state.curvature.shape}."
        )
