"""Training the network, with its prior and noise chosen by the evidence.

Alternating training and tuning alone is not enough. Tuning holds the network's features fixed, so
from a weak prior it follows an overfitted network downhill: on the red wine data the evidence falls
with every round. Candidates are therefore compared by their evidence after retraining: first along
a ladder of priors from strong to weak, then in rounds of tuning that are kept only if they help.
"""

from __future__ import annotations

import math
import warnings
from typing import Any, TypedDict

import numpy as np

import jaxgp
from jaxgp.errors import ConvergenceWarning, NumericalError, PrecisionWarning
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import jax, optax
from jaxgp.runner.supervised.config import Supervised
from jaxgp.runner.supervised.problem import Observed

FULL_BATCH_STEPS = 1000
PAST_THE_PEAK = 10.0  # nats; under priors so strong that nothing is learnt, the evidence is flat


class Candidate(TypedDict):
    """A trained network and its hyperparameters, in the plain form that a step can keep."""

    params: Any
    prior: Any
    noise: Any
    evidence: float


def fit_network(model: Any, data: Observed, config: Supervised, run: Run) -> Any:
    """The DNN2GP posterior of the best candidate."""
    search = _Search(model, data, config, run)
    best = search.climb_ladder()
    for at in range(config.tuning.rounds if search.tunable else 0):
        candidate = search.attempt(f"round {at}", best, retune=search.tune_prior)
        if candidate["evidence"] <= best["evidence"]:
            break
        best = candidate
    return search.posterior(best)


class _Search:
    def __init__(self, model: Any, data: Observed, config: Supervised, run: Run) -> None:
        self.model, self.data, self.config, self.run = model, data, config, run
        self.init_key, self.batch_key = jax.random.split(jax.random.key(config.seed))
        self.posterior_key = jax.random.fold_in(self.batch_key, 1)
        self.tune_prior = config.tuning.enabled and config.prior_precision is None
        self.tunable = self.tune_prior or data.tune_noise
        rate = config.training.learning_rate
        self.optimizer = None if rate is None else optax.adam(rate)
        self.found_one = False

    def climb_ladder(self) -> Candidate:
        """Train from the same start under ever weaker priors, handing on the noise."""
        params = self.model.init(self.init_key, self.data.x[:1])
        base = self.config.prior_precision or jaxgp.matching_precision(self.model, params)
        scales = self.config.tuning.prior_scales if self.tune_prior else [1.0]
        best = latest = Candidate(
            params=params, prior=base, noise=self.data.noise, evidence=-math.inf
        )
        for scale in sorted(set(scales), reverse=True):
            prior = jax.tree.map(lambda precision: precision * scale, base)  # noqa: B023
            latest = self.attempt(f"scale {scale}", latest | {"params": params, "prior": prior})
            if latest["evidence"] < best["evidence"] - PAST_THE_PEAK:
                break
            best = max(best, latest, key=lambda candidate: candidate["evidence"])
        return best

    def attempt(self, name: str, start: Candidate, *, retune: bool = False) -> Candidate:
        """One resumable step. After a sound candidate, a failure only ends the search."""

        def compute() -> Candidate:
            try:
                return self._train(name, self._tuned(start, "prior_precision") if retune else start)
            except NumericalError:
                if not self.found_one:
                    raise
                return start | {"evidence": -math.inf}

        candidate = self.run.step(name, compute)
        self.found_one = True
        return candidate

    def posterior(self, candidate: Candidate) -> Any:
        prior, likelihood = self._hyperparameters(candidate)
        return jaxgp.dnn2gp(
            *(self.model.apply, candidate["params"], self.data.x, self.data.y, likelihood),
            prior_precision=prior,
            key=self.posterior_key,
            **self.config.posterior.model_dump(exclude={"kernel_rows"}),
        )

    def _hyperparameters(self, candidate: Candidate) -> tuple[Any, Any]:
        """In one type, whatever made them, so that all candidates share their compiled code."""
        prior = jax.tree.map(lambda leaf: np.asarray(leaf, self.data.x.dtype), candidate["prior"])
        return prior, self.data.likelihood(candidate["noise"])

    def _train(self, name: str, start: Candidate) -> Candidate:
        training, (prior, likelihood) = self.config.training, self._hyperparameters(start)
        fit = jaxgp.train_map(
            *(self.model.apply, start["params"], self.data.x, self.data.y, likelihood),
            prior_precision=prior,
            optimizer=self.optimizer,
            steps=training.steps or (None if training.batch_size else FULL_BATCH_STEPS),
            batch_size=training.batch_size,
            key=self.batch_key,
            progress=self.run.show_progress,
            checkpoint=self.run.step_file(f"{name} training").with_suffix(".npz"),
        )
        trained = start | {"params": fit.params}
        return self._tuned(trained, "noise_variance" if self.data.tune_noise else None)

    def _tuned(self, start: Candidate, over: str | None) -> Candidate:
        # Most candidates are discarded. The one that is kept warns again when it is rebuilt.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PrecisionWarning)
            warnings.simplefilter("ignore", ConvergenceWarning)
            posterior = self.posterior(start)
            if over is not None:
                posterior = jaxgp.tune(posterior, over=over, refit=False)
        return Candidate(
            params=posterior.params,
            prior=posterior.prior_precision,
            noise=getattr(posterior.likelihood, "noise_variance", None),
            evidence=float(posterior.log_evidence()),
        )
