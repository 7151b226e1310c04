"""Training a network to the mode of its posterior."""

import math
import warnings
from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from jaxgp.compiling import compiled
from jaxgp.errors import ConvergenceWarning, InputError, NumericalError
from jaxgp.likelihoods import Likelihood
from jaxgp.pytrees import PyTree
from jaxgp.training import loop
from jaxgp.training.batches import Batches
from jaxgp.training.descent import AdamThenLbfgs, AnnealedAdam, OptaxDescent
from jaxgp.training.objective import Objective, read_problem


class Fit(NamedTuple):
    """The result of `train_map`.

    Attributes:
        params: The trained weights, in the floating type that they shared with x.
        losses: The objective before each step; with minibatches, its estimate from that batch.
        loss: The objective at `params`, on all the data.
        gradient_norm: The norm of its gradient there.
        converged: Whether the default full-batch optimiser stopped early because it could lower
            the loss no further. Other optimisers take all their steps, and give None.
    """

    params: PyTree
    losses: np.ndarray
    loss: float
    gradient_norm: float
    converged: bool | None


def train_map(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: Any,
    y: Any,
    likelihood: Likelihood,
    *,
    prior_precision: PyTree = 1.0,
    prior_mean: PyTree = None,
    subset: Any = None,
    weights: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
    progress: bool = False,
    checkpoint: str | PathLike | None = None,
    mesh: Mesh | None = None,
) -> Fit:
    """Minimise Σᵢ ℓ(yᵢ, f(xᵢ)) + ½ (w − m)ᵀΔ(w − m): a sum over the data, not a mean.

    This is a loop on the host. For `jit` or `vmap`, use `map_objective` and `map_step`.

    Args:
        apply_fn: The network, `apply_fn(params, x)` on a batch.
        params: The initial weights, any pytree.
        x: Inputs, an array or a pytree of arrays; or, with `y=None`, a re-iterable of (x, y).
        y: Targets.
        likelihood: Gives the loss ℓ.
        prior_precision: Δ: a positive scalar, or a pytree prefix of `params` holding scalars or
            arrays. `inf` holds a weight at its initial value.
        prior_mean: m, in the same forms. Zero by default.
        subset: The weights to train, as in `dnn2gp`. A frozen backbone runs once on arrays.
        weights: How many copies each row stands for, as in `dnn2gp`.
        optimizer: Any Optax optimiser. A new optimiser object compiles anew, so build it once.
            The default is Adam and then L-BFGS or, with minibatches, Adam on a cosine schedule.
        steps: The most steps to take. By default 5,000, or 20 epochs if that is more.
        batch_size: Rows in a minibatch. By default every step sees them all.
        key: Shuffles the minibatches.
        progress: Show a progress bar, on a terminal or in a notebook.
        checkpoint: A file to keep the state in, every 20 seconds and at the end. If it exists, the
            same call resumes from it and ends with the numbers of an uninterrupted run.
        mesh: Devices over which to share out the rows of every batch. Each holds all the weights.
            With several processes, every one passes the same arguments.

    Raises:
        NumericalError: If the loss stops being finite. A finite loss that ends well above where
            it began draws a `ConvergenceWarning`.
    """
    prior = prior_precision, prior_mean, subset
    problem = read_problem(apply_fn, params, x, y, likelihood, *prior, weights)
    batches = Batches.of(problem, batch_size, key, mesh).primed()
    steps = batches.steps(steps)
    algorithm = _descent(optimizer, batches.size is None and batches.stream is None, steps)
    state, losses = loop.run(algorithm, batches, steps, progress, checkpoint)
    total = None
    for draw in batches.epoch():
        params, total = _add_share(total, algorithm, state, *draw)
    loss, gradient = jax.device_get(total)
    norm = math.hypot(*map(np.linalg.norm, gradient.values()))
    converged = bool(algorithm.finished(state)) if isinstance(algorithm, AdamThenLbfgs) else None
    fit = Fit(params, losses, float(loss), norm, converged)
    _report_divergence(fit, batches.per_epoch)
    return fit


def _descent(optimizer: Any, full_batch: bool, steps: int) -> loop.Algorithm:
    """The user's optimiser, or the default that suits the batches."""
    if optimizer is None and full_batch:
        return AdamThenLbfgs(AnnealedAdam(0.02, min(500, steps // 5)))
    if optimizer is None:
        return AnnealedAdam(0.003, steps)
    if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
        raise InputError(
            f"optimizer must be an Optax optimiser, such as optax.adam(1e-3), but is {optimizer!r}."
        )
    return OptaxDescent(optimizer, full_batch)


@compiled
def _add_share(total: Any, algorithm: Any, state: PyTree, objective: Objective, rows: Any) -> Any:
    """The params in `state`, and the running `total` of the loss and gradient with one more batch.

    Each batch estimates the whole objective, so the whole is their mean weighted by size.
    """
    weights, batch = algorithm.weights(state, objective), objective.take(rows)
    share = jax.tree.map(lambda term: term / batch.share, jax.value_and_grad(batch.loss)(weights))
    return objective.at(weights).params, share if total is None else optax.tree.add(total, share)


def _report_divergence(fit: Fit, per_epoch: int) -> None:
    """Raise if the result is not finite, and warn if its loss is well above the first ones."""
    if not np.isfinite([fit.loss, fit.gradient_norm]).all():
        raise NumericalError(
            f"Training diverged: it ends with loss {fit.loss} and gradient norm "
            f"{fit.gradient_norm}. Lower the learning rate, or standardise x and y."
        )
    # The margin allows for the noise of minibatches, and for jitter about a mode.
    first = fit.losses[0] if per_epoch == 1 else fit.losses[:2].max()
    enough = per_epoch == 1 or len(fit.losses) >= 10  # to tell a rise from an easy first batch
    if enough and fit.loss > first + abs(first) + 1:
        warnings.warn(
            f"Training diverged: the loss rose from {fit.losses[0]:.4g} to {fit.loss:.4g}. Lower "
            "the learning rate; the loss is a sum, so its gradient is n times that of a mean.",
            ConvergenceWarning,
            stacklevel=3,
        )
