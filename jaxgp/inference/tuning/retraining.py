"""Tuning the prior and the noise by evidence while the network trains."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.inference.network.curvature import METHODS
from jaxgp.inference.network.dnn2gp import dnn2gp
from jaxgp.inference.network.posterior import NetworkPosterior
from jaxgp.inference.tuning.tune import tune
from jaxgp.likelihoods import Gaussian, Likelihood
from jaxgp.pytrees import PyTree
from jaxgp.training.loop import progress_bar
from jaxgp.training.map import train_map


class TunedFit(NamedTuple):
    """The result of `train_and_tune`.

    Attributes:
        posterior: The DNN2GP of the trained network. Its `params`, `prior_precision` and
            `likelihood` are the final ones.
        log_evidence: After each round's training.
    """

    posterior: NetworkPosterior
    log_evidence: np.ndarray


def train_and_tune(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: Any,
    y: Any,
    likelihood: Likelihood,
    *,
    prior_precision: PyTree = 1.0,
    prior_mean: PyTree = None,
    subset: Any = None,
    over: str | Sequence[str] | None = None,
    per_layer: bool | None = None,
    method: str = "auto",
    rounds: int = 15,
    steps: int = 500,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    progress: bool = False,
    memory_budget: int | None = None,
) -> TunedFit:
    """Alternate `train_map` with `tune`, so that the features adapt to the hyperparameters.

    Each round trains on from the last one's weights, with a fresh optimiser state, and then
    maximises the evidence at those weights. The last round only trains, so the weights belong to
    the hyperparameters that come with them. This is a loop on the host.

    Args:
        prior_precision, likelihood: Where the hyperparameters start.
        over, per_layer: What to tune, as in `tune`.
        method, memory_budget: The curvature, as in `dnn2gp`. It is fitted once a round.
        rounds: How many times to train.
        steps: The most steps in each round.
        prior_mean, subset, optimizer, batch_size, key, progress: As in `train_map`.
    """
    rounds = checks.require_count("rounds", rounds)
    checks.require_choice("method", method, ("auto", *METHODS))
    _check_names(over, likelihood)
    evidences = []
    for index in progress_bar(progress, range(rounds), desc="rounds"):
        shared = {"prior_precision": prior_precision, "prior_mean": prior_mean, "subset": subset}
        shared["key"] = None if key is None else jax.random.fold_in(key, index)
        training = {"optimizer": optimizer, "steps": steps, "batch_size": batch_size}
        params = train_map(apply_fn, params, x, y, likelihood, **shared, **training).params
        posterior = dnn2gp(
            apply_fn, params, x, y, likelihood, method=method, memory_budget=memory_budget, **shared
        )
        evidences.append(float(posterior.log_evidence()))
        if index < rounds - 1:
            stream = x if y is None else None
            tuned = tune(posterior, over=over, data=stream, refit=False, per_layer=per_layer)
            prior_precision, likelihood = tuned.prior_precision, tuned.likelihood
    return TunedFit(posterior, np.array(evidences))


def _check_names(over: Any, likelihood: Likelihood) -> None:
    """`tune` checks them too, but only after a round of training."""
    known = ["prior_precision", *["noise_variance"] * isinstance(likelihood, Gaussian)]
    names = known if over is None else [over] if isinstance(over, str) else list(over)
    if not names or not set(names) <= set(known):
        raise InputError(f"over takes names among {known}, but got {names}.")
