"""Tuning the prior and the noise by evidence while the network trains.

Alternating training and tuning alone is not enough. Tuning holds the network's features fixed, so
from a weak prior it follows an overfitted network downhill: on the red wine data the evidence falls
with every round. Candidates are therefore compared by their evidence after retraining: first along
a ladder of priors from strong to weak, then over rounds of tuning. The evidence often dips for
several rounds before it rises, so all are run, and the best is kept.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
from jax import Array

from jaxgp import checks
from jaxgp.errors import ConvergenceWarning, InputError, NumericalError, PrecisionWarning
from jaxgp.inference.network.curvature import METHODS
from jaxgp.inference.network.dnn2gp import dnn2gp
from jaxgp.inference.network.posterior import NetworkPosterior
from jaxgp.inference.tuning.tune import by_evidence
from jaxgp.likelihoods import Likelihood, require_likelihood
from jaxgp.pytrees import PyTree
from jaxgp.training.loop import progress_bar
from jaxgp.training.map import train_map

PAST_THE_PEAK = 10.0  # nats; under priors so strong that nothing is learnt, the evidence is flat


class TunedFit(NamedTuple):
    """The result of `train_and_tune`.

    Attributes:
        posterior: The DNN2GP of the trained network. Its `params`, `prior_precision` and
            `likelihood` are the final ones.
        log_evidence: The highest so far, after each round.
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
    weights: Any = None,
    over: str | Sequence[str] | None = None,
    per_layer: bool | None = None,
    method: str = "auto",
    prior_scales: Sequence[float] = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03),
    rounds: int = 15,
    steps: int = 500,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    progress: bool = False,
    memory_budget: int | None = None,
) -> TunedFit:
    """Train a network, and choose its prior and noise by the evidence after training.

    The first round trains from `params` under each multiple of the prior, from strong to weak,
    until the evidence has clearly peaked. Later rounds go on from the best of those: each tunes
    the prior and trains further. The likelihood's numbers, such as its noise, are tuned after every
    training, and the network with the highest evidence is returned.
    This is a loop on the host.

    Args:
        prior_precision, likelihood: Where the hyperparameters start.
        over, per_layer: What to tune, as in `tune`.
        method, memory_budget: The curvature, as in `dnn2gp`.
        prior_scales: The first round's multiples of `prior_precision`, if that is tuned.
        rounds: How many rounds, the first included.
        steps: The most steps in each training.
        prior_mean, subset, weights, optimizer, batch_size, key, progress: As in `train_map`.
    """
    checks.require_choice("method", method, ("auto", *(kind.name for kind in METHODS)))
    require_likelihood(likelihood)
    known = ["prior_precision", *_numbers(likelihood)]
    names = known if over is None else [over] if isinstance(over, str) else list(over)
    if not names or not set(names) <= set(known):
        raise InputError(f"over takes names among {known}, but got {names}.")
    shared = {"prior_mean": prior_mean, "subset": subset, "weights": weights}
    training = shared | {"optimizer": optimizer, "steps": steps, "batch_size": batch_size}
    curvature = shared | {"method": method, "memory_budget": memory_budget}
    recipe = Recipe(apply_fn, x, y, likelihood, names, key, training, curvature, per_layer)
    return recipe.fit(params, prior_precision, prior_scales, rounds, progress=progress)


def _numbers(likelihood: Likelihood) -> dict[str, Any]:
    """Its fields that `tune` reaches."""
    names = (one.name for one in fields(likelihood) if not one.metadata.get("static"))
    return {name: value for name in names if (value := getattr(likelihood, name)) is not None}


class Candidate(TypedDict):
    """A trained network and its hyperparameters, in a plain form that a run folder can keep."""

    params: PyTree
    prior: PyTree
    numbers: dict[str, Any]  #: of the likelihood
    evidence: float


@dataclass(frozen=True)
class Recipe:
    """The search of `train_and_tune`, which the command shares.

    Attributes:
        over: The names to tune, if any.
        training, curvature: Further arguments of `train_map` and of `dnn2gp`.
        step_fn: Takes an attempt's name and the function that makes it. It may keep the result.
        checkpoint_fn: From that name to the file for its training's checkpoint.
    """

    apply_fn: Callable[..., Any]
    x: Any
    y: Any
    likelihood: Any
    over: Sequence[str]
    key: Array | None
    training: dict[str, Any]
    curvature: dict[str, Any]
    per_layer: bool | None = None
    step_fn: Callable[..., Candidate] = lambda name, compute_fn: compute_fn()
    checkpoint_fn: Callable[[str], Any] = lambda name: None

    def fit(
        self, params: PyTree, prior: PyTree, scales: Any, rounds: int, *, progress: bool = False
    ) -> TunedFit:
        """The ladder of priors and then the rounds. The arguments are those of `train_and_tune`."""
        rounds = checks.require_count("rounds", rounds)
        checks.require_positive("prior_scales", scales)
        if np.ndim(scales) != 1 or not len(scales):
            raise InputError(f"prior_scales must list at least one number, but is {scales!r}.")
        numbers = _numbers(self.likelihood)
        best = Candidate(params=params, prior=prior, numbers=numbers, evidence=-math.inf)
        tunes_prior = "prior_precision" in self.over
        best = self._climb_ladder(best, scales if tunes_prior else [1.0], progress)
        evidences, latest = [best["evidence"]], best
        for at in progress_bar(progress, range(rounds - 1 if self.over else 0), desc="rounds"):
            try:
                latest = self._attempt(f"round {at}", latest, 2 + at, retune=tunes_prior)
            except NumericalError:
                break
            best = max(best, latest, key=lambda candidate: candidate["evidence"])
            evidences.append(best["evidence"])
        padded = np.pad(evidences, (0, rounds - len(evidences)), "edge")
        return TunedFit(self._posterior(best), padded)

    def _climb_ladder(self, start: Candidate, scales: Any, progress: bool) -> Candidate:
        """Train from the same start under ever weaker priors, handing on the noise."""
        best = latest = start
        scales = sorted(set(map(float, scales)), reverse=True)
        for scale in progress_bar(progress, scales, desc="priors"):
            prior = jax.tree.map(lambda precision: precision * scale, start["prior"])  # noqa: B023
            try:
                rung = start | {"prior": prior, "numbers": latest["numbers"]}
                latest = self._attempt(f"scale {scale}", rung)
            except NumericalError:  # a prior may be too stiff for the optimiser, or too weak
                if best is not start:
                    break
                if scale == scales[-1]:
                    raise
            if latest["evidence"] < best["evidence"] - PAST_THE_PEAK:
                break
            best = max(best, latest, key=lambda candidate: candidate["evidence"])
        return best

    def _attempt(
        self, name: str, start: Candidate, draw: int = 0, *, retune: bool = False
    ) -> Candidate:
        """Train from `start`, with its prior tuned first if `retune`, and then tune the noise."""

        def compute() -> Candidate:
            ready = self._tuned(start, ["prior_precision"]) if retune else start
            params = train_map(
                *self._problem(ready),
                prior_precision=ready["prior"],
                key=self._key(draw) if draw else self.key,
                checkpoint=self.checkpoint_fn(name),
                **self.training,
            ).params
            noise = [name for name in self.over if name != "prior_precision"]
            return self._tuned(ready | {"params": params}, noise)

        # Most candidates are discarded. The one that is kept warns again when it is rebuilt.
        with warnings.catch_warnings(action="ignore", category=PrecisionWarning):
            return self.step_fn(name, compute)

    def _tuned(self, start: Candidate, over: list[str]) -> Candidate:
        """The same network with those hyperparameters tuned, and with its evidence."""
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            posterior = self._posterior(start)
            if over:
                data = self.x if self.y is None else None
                layers = self.per_layer if "prior_precision" in over else None
                posterior = by_evidence(posterior, over, None, data, refit=False, per_layer=layers)
        return Candidate(
            params=posterior.params,
            prior=posterior.prior_precision,
            numbers=_numbers(posterior.likelihood),
            evidence=float(posterior.log_evidence()),
        )

    def _posterior(self, candidate: Candidate) -> NetworkPosterior:
        problem, prior = self._problem(candidate), candidate["prior"]
        return dnn2gp(*problem, prior_precision=prior, key=self._key(1), **self.curvature)

    def _problem(self, candidate: Candidate) -> tuple[Any, Any, Any, Any, Any]:
        likelihood = replace(self.likelihood, **candidate["numbers"])
        return self.apply_fn, candidate["params"], self.x, self.y, likelihood

    def _key(self, number: int) -> Array | None:
        return None if self.key is None else jax.random.fold_in(self.key, number)
