"""MacKay's fixed-point steps, which reach the exact evidence's maximum without computing it.

At that maximum δ = γ / ‖w‖² and σ² = ‖y − f‖² / (nc − γ), where γ = tr(HΣ) counts the weights that
the data determines. The true γ is below nc. An approximate curvature's own count need not be, and
its evidence then takes nearly all of y for noise. So γ is estimated from the exact H.

Draw whitened weights ε from the prior and noise z for each target, and solve for the posterior draw
that they make. How far each weight moves from ε gives its share of γ, and how much of z is left
unfitted gives nc − γ. Both are found directly, since either may be a small part of nc.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgp.compiling import compiled
from jaxgp.inference.network import modes
from jaxgp.inference.network.curvature.matrix_free import SOLVE_COPIES, pulled_noise, target_noise
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.network.process import NetworkProcess
from jaxgp.inference.tuning.search import (
    Factors,
    Found,
    log_prior_at,
    maximise,
    scaled,
    scaled_likelihood,
)
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg.iterative import conjugate_gradients
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, Static

_PROBED_TARGETS = 8192  # over all probes. A count γ from k probes is out by about √(2γ / k).
_FEWEST_PROBES, _MOST_PROBES = 4, 32
_TOLERANCE = 0.1  # times √(nc). A residual r biases a count by at most ‖r‖².
# The counts settle long before the residual is small, so each round takes only so many steps of
# conjugate gradients, and the next goes on from there.
_ITERATIONS = 100
_MAX_ROUNDS = 40
_SETTLED = 0.02
# nc − γ grows up to as fast as σ² itself, and a whole step would then swing for ever.
_NOISE_DAMPING = 2 / 3


def with_factors(process: NetworkProcess, factors: Factors) -> NetworkProcess:
    """New hyperparameters, with every sum still that of the old ones."""
    precision, likelihood = _scaled(process.kernel.prior_precision, process.likelihood, factors)
    kernel = replace(process.kernel, prior_precision=precision)
    return replace(process, kernel=kernel, likelihood=likelihood)


def values_of(process: NetworkProcess) -> Factors:
    """Its hyperparameters, by name."""
    values = {name: value for name, (value, _) in process.likelihood._hyperparameters().items()}
    return values | {"prior_precision": process.kernel.prior_precision}


@compiled
def _scaled(precision: PyTree, likelihood: Likelihood, factors: Factors) -> tuple[PyTree, Any]:
    if "prior_precision" in factors:
        logs = jax.tree.broadcast(factors["prior_precision"], precision)
        precision = jax.tree.map(scaled, precision, logs)
    return precision, scaled_likelihood(likelihood, factors)


def search(
    candidate_fn: Callable[[Factors], NetworkProcess], data: Any, start: Factors, log_prior: Any
) -> Found:
    """Step from `start` until the factors settle. `candidate_fn` fits the posterior with some."""
    factors, moves = start, None
    for _ in range(_MAX_ROUNDS):
        candidate = candidate_fn(factors)
        counts, sizes, moves = _counts(candidate, candidate.observations(data), factors, moves)
        changes = _changes(candidate, counts, sizes, log_prior)
        factors = jax.tree.map(jnp.add, factors, changes)
        if (largest := float(jnp.abs(ravel_pytree(changes)[0]).max())) < _SETTLED:
            return Found(factors, 0.0)
    doubt = f"Tuning stopped after {_MAX_ROUNDS} rounds, with a value moving by {largest:.0%}."
    return Found(factors, 0.0, (doubt,))


def _counts(
    process: NetworkProcess, data: Observations, factors: Factors, moves: Array | None
) -> tuple[Factors, Factors, Array]:
    """For each factor a count and the sum of squares that it should equal; and the new `moves`.

    Those are how far the weights have moved from ε.
    """
    model, targets = process.model, float(process.output_count())
    room = model.account(data.example).rows(SOLVE_COPIES * model.network.size)
    wanted = min(max(_FEWEST_PROBES, _PROBED_TARGETS / targets), _MOST_PROBES)
    count = max(1, int(min(process.method._pool or wanted, room)))
    prior_key, noise_key = jax.random.split(process.method.key)
    keys, limit = jax.random.split(noise_key, count), model.row_limit(data.example, passes=count)

    scale = model.prior().scale[None]
    start = jax.random.rademacher(prior_key, (count, model.network.size), scale.dtype)
    pull = data.sum(pulled_noise, model, keys, limit=limit)
    moves = jnp.zeros_like(start) if moves is None else moves
    moves += conjugate_gradients(
        functools.partial(model.whitened_products, data),
        scale * (pull - model.curvature_products(data, scale * (start + moves))) - moves,
        precondition_fn=modes.preconditioner(process),
        norms=jnp.full(count, math.sqrt(targets), scale.dtype),
        tolerance=_TOLERANCE,
        max_iterations=_ITERATIONS,
    ).solution

    counts, sizes = {}, {}
    if (name := "prior_precision") in factors:
        counts[name], sizes[name] = _prior_sums(process, -(start * moves).mean(0), factors)
    if (noise := factors.get(name := "noise_variance")) is not None:
        draws, apart = scale * (start + moves), Static(noise.size > 1)
        sums = data.sum(_noise_sums, model, keys, draws, apart, limit=limit)
        counts[name], sizes[name] = (part.reshape(noise.shape) for part in sums)
    return counts, sizes, moves


def _changes(process: NetworkProcess, counts: Factors, sizes: Factors, log_prior: Any) -> Factors:
    """The step in the log factors: to the peak of the evidence as it would be at fixed counts."""
    signs = {name: -1 if name == "noise_variance" else 1 for name in counts}
    times_fn = lambda tree, by: {k: jax.tree.map(lambda v, k=k: by[k] * v, tree[k]) for k in tree}
    changes = times_fn(logs := jax.tree.map(_log_ratio, counts, sizes), signs)
    if log_prior is not None:

        def evidence_fn(changes: Factors) -> Array:
            part_fn = lambda t, peak, size: (size * (jnp.exp(peak) * t - jnp.exp(t))).sum() / 2
            parts = jax.tree.map(part_fn, times_fn(changes, signs), logs, sizes)
            return sum(jax.tree.leaves(parts), log_prior_at(log_prior, values_of(process), changes))

        objective_fn = jax.jit(jax.value_and_grad(evidence_fn))
        changes = maximise(objective_fn, jax.device_get(changes), {}, process.dtype).factors
    return times_fn(changes, {"prior_precision": 1, "noise_variance": _NOISE_DAMPING})


def _log_ratio(count: Array, size: Array) -> Array:
    """An estimated count may be near zero or below it, so a step down is at most tenfold."""
    return jnp.where(size > 0, jnp.log(jnp.maximum(count, size / 10) / size), 0)


@compiled
def _prior_sums(process: NetworkProcess, determined: Array, factors: Factors) -> PyTree:
    prior, weights = process.model.prior(), process.model.weights()

    def by_factor(values: Array) -> PyTree:
        """`values`, summed over the weights that each factor scales."""

        def total(factors: Factors) -> Array:
            precision = with_factors(process, factors).model.precision
            return jnp.vdot(values, jnp.log(jnp.where(prior.free, precision, 1)))

        return jax.grad(total)(factors)["prior_precision"]

    sizes = by_factor(prior.offset(weights) * prior.gradient(weights))
    return by_factor(determined), sizes


def _noise_sums(
    batch: Batch, model: LinearModel, keys: Array, draws: Array, by_output: Static
) -> tuple[Array, Array]:
    """The batch's share of nc − γ and of ‖y − f‖² / σ², in all or for each output."""
    f = model(batch.x)
    root = batch.root_times(f, jnp.ones_like(f))  # 1 / σ, or zero where nothing is observed

    def left_fn(key: Array, draw: Array) -> Array:
        noise = target_noise(batch, f, key)
        return noise * (noise - root * model.network.jvp(batch.x, draw)[1])

    copies = batch.weighted(jnp.ones_like(f)) - 1  # the further ones, of which none is fitted
    parts = jax.vmap(left_fn)(keys, draws).mean(0) + copies, (batch.residual(f) / root) ** 2
    left, squares = (jnp.where(root > 0, a, 0).sum(0 if by_output.value else None) for a in parts)
    return left, squares
