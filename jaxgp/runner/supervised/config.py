"""The keys of the `regression` and `classification` tasks."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from jaxgp.runner.schema import Count, Data, Index, Model, Positive, Section, Study

Method = Literal["dnn2gp", "nngp", "ntk", "rbf"]


def _distinct(methods: list[Method]) -> list[Method]:
    if len(set(methods)) < len(methods):
        raise ValueError("name each method once")
    return methods


class Training(Section):
    """How the network is trained."""

    steps: Count = 1000
    """The most steps in each round."""
    learning_rate: Positive | None = None
    """Trains by plain Adam at this rate, in place of `train_map`'s default."""
    batch_size: Count | None = None
    prior_precision: Positive | None = None
    """One precision for all weights; by default, that of the model's variances."""


class Tuning(Section):
    """How hyperparameters are fitted to the evidence."""

    rounds: Index = 4
    """Times that the network is trained and then tuned; 0 keeps every hyperparameter as given."""
    rows: Count = 1000
    """The most rows that the kernel GPs are tuned on."""


class Posterior(Section):
    """The size and form of the posteriors."""

    method: Literal["auto", "function", "full", "kronecker", "diagonal", "lowrank"] = "auto"
    kernel_rows: Count = 5000
    """Kernel GPs are left out when the training rows, times the logits, exceed this."""


class Supervised(Study):
    """What the two tasks share."""

    methods: Annotated[list[Method], Field(min_length=1), AfterValidator(_distinct)] = [
        "dnn2gp",
        "nngp",
        "rbf",
    ]
    """The first is saved for `jaxgp predict`."""
    data: Data
    model: Model = Model()
    training: Training = Training()
    tuning: Tuning = Tuning()
    posterior: Posterior = Posterior()
