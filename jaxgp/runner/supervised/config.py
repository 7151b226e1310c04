"""The keys of the `regression` and `classification` tasks."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from jaxgp.runner.schema import Count, Data, Index, Model, Positive, Positives, Section, Study

Method = Literal["dnn2gp", "nngp", "ntk", "rbf"]


def _distinct(methods: list[Method]) -> list[Method]:
    if len(set(methods)) < len(methods):
        raise ValueError("name each method once")
    return methods


class Training(Section):
    """Each training of the network. What is not given is left to `train_map`."""

    steps: Count | None = None
    learning_rate: Positive | None = None
    """Trains by plain Adam at this rate."""
    batch_size: Count | None = None


class Tuning(Section):
    """How hyperparameters are fitted to the evidence."""

    enabled: bool = True
    prior_scales: Positives = [10.0, 3.0, 1.0, 0.3, 0.1, 0.03]
    """The network is trained under these multiples of the model's prior precision."""
    rounds: Index = 2
    """How many times the best of those is tuned layer by layer and trained further."""
    rows: Count = 500
    """The most rows that the kernel GPs are tuned on."""


class Posterior(Section):
    """The size and form of the posteriors."""

    method: Literal[
        "auto", "function", "full", "kronecker", "diagonal", "lowrank", "inducing", "matrix_free"
    ] = "auto"
    rank: Count = 100
    inducing: Count | None = None
    draws: Count = 32
    kernel_rows: Count = 5000
    """Kernel GPs are left out when the training rows, times the logits, exceed this."""


class Supervised(Study):
    """What the two tasks share."""

    methods: Annotated[list[Method], Field(min_length=1), AfterValidator(_distinct)] = [
        "dnn2gp",
        "nngp",
        "rbf",
    ]
    """The best is saved for `jaxgp predict`."""
    prior_precision: Positive | None = None
    """Fixes one precision for all the network's weights."""
    data: Data
    model: Model = Model(activation="erf")
    training: Training = Training()
    tuning: Tuning = Tuning()
    posterior: Posterior = Posterior()
