"""The keys of the `regression` and `classification` tasks."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from jaxgp.runner.schema import (
    Activation,
    Count,
    DatasetName,
    Index,
    Model,
    Positive,
    Section,
    Some,
    Study,
)

Method = Literal["dnn2gp", "nngp", "ntk", "rbf"]


def _existing_file(value: str, info: ValidationInfo) -> str:
    """Make a path absolute, counting from the config's folder."""
    path = ((info.context or {}).get("folder", Path()) / Path(value).expanduser()).resolve()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return str(path)


def _columns(value: Any) -> list[str | int]:
    columns = value if isinstance(value, list) else [value]
    if not all(type(column) in (str, int) for column in columns):
        raise ValueError(f"columns are given by name, or by number from 1; got {value!r}")
    return columns


File = Annotated[str, AfterValidator(_existing_file)]
Columns = Annotated[list[str | int], BeforeValidator(_columns)]


class Data(Section):
    """A named data set or a file, and how to split it. `read_table` explains the file's options."""

    name: DatasetName | None = None
    path: File | None = None
    target: Columns | None = None
    features: Columns | None = None
    ignore: Columns | None = None
    categorical: Columns | None = None
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | Count | None = None
    encoding: str | None = None
    sheet: str | None = None
    date_order: Literal["DMY", "MDY", "YMD"] | None = None
    strict: bool | None = None
    """Refuse missing values, in the file and in those to predict, and new labels in those."""
    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    split: Annotated[int, Field(ge=0, le=10_000)] | None = None
    """Which random split to use; by default, the one numbered by the seed."""
    train_rows: Count | None = None
    """Train on at most this many of the training rows."""
    standardize: bool = True

    def file_options(self) -> dict[str, Any]:
        """The arguments of `read_table` that were given."""
        others = {"name", "path", "test_fraction", "split", "train_rows", "standardize"}
        return self.model_dump(exclude=others, exclude_none=True)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.name is None) == (self.path is None):
            raise ValueError("give either path (your own file) or name (a named data set)")
        if self.name is not None and (options := self.file_options()):
            raise ValueError(f"{', '.join(options)} can be set for a path, but not for a name")
        return self


class Network(Model):
    activation: Activation = "erf"


class Training(Section):
    """Each training of the network. What is not given is left to `train_map`."""

    steps: Count | None = None
    learning_rate: Positive | None = None
    """Trains by plain Adam at this rate."""
    batch_size: Count | None = None


class Tuning(Section):
    """How hyperparameters are chosen."""

    enabled: bool = True
    prior_scales: Some[Positive] = [10.0, 3.0, 1.0, 0.3, 0.1, 0.03]
    """The network is trained under these multiples of the model's prior precision."""
    rounds: Index = 2
    """How many times the best of those is tuned layer by layer and trained further."""
    rows: Count = 1000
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
    """Beyond so many training rows, kernel GPs take inducing points."""

    def options(self) -> dict[str, Any]:
        """The arguments of `dnn2gp`, without a `rank` or `draws` that the method has no use for."""
        size = {"lowrank": "rank", "matrix_free": "draws"}.get(self.method, "inducing")
        return self.model_dump(include={"method", "inducing", size}, exclude_none=True)


class Config(Study):
    """The keys of both tasks."""

    methods: Some[Method] | None = None
    """The best is saved for `jaxgp predict`. `chosen_methods` has the default."""
    prior_precision: Positive | None = None
    """Fixes one precision for all the network's weights."""
    data: Data
    model: Network | None = None
    """Without it the NNGP and the NTK are those of ReLU networks whose depth is chosen."""
    training: Training = Training()
    tuning: Tuning = Tuning()
    posterior: Posterior = Posterior()
    noise_variance: Positive | None = None
    """In the target's own units, squared. By default it is tuned."""

    @property
    def chosen_methods(self) -> list[Method]:
        """By default a network is trained only if the config says something of one."""
        said = self.model or self.prior_precision or self.training.model_dump(exclude_none=True)
        trains = said or self.posterior.method != "auto"
        return self.methods or (["dnn2gp", "nngp", "rbf"] if trains else ["nngp", "ntk", "rbf"])

    @property
    def network(self) -> Network:
        return self.model or Network()

    @model_validator(mode="after")
    def _no_noise_on_labels(self) -> Self:
        if self.task == "classification" and self.noise_variance is not None:
            raise ValueError("noise_variance can be set for regression, but not for classification")
        return self
