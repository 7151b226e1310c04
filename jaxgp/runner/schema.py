"""The parts that every task's config is built from."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_serializer,
    model_validator,
)

import jaxgp
from jaxgp.data.catalog import DATASETS, TEXTS

if TYPE_CHECKING:
    from flax import linen

Count = Annotated[int, Field(gt=0)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Counts = Annotated[list[Count], Field(min_length=1)]
Positives = Annotated[list[Positive], Field(min_length=1)]

Activation = Literal[
    "relu", "leaky_relu", "abs", "erf", "gelu", "gelu_tanh", "sin", "cos", "tanh", "sigmoid",
    "silu", "softplus", "elu",
]  # fmt: skip

if TYPE_CHECKING:
    DatasetName = str
else:
    DatasetName = Literal[tuple(name for name in DATASETS if name not in TEXTS)]


def _existing_file(value: str, info: ValidationInfo) -> str:
    """Make a path absolute, counting from the config's folder."""
    base = (info.context or {}).get("folder", Path.cwd())
    path = (base / Path(value).expanduser()).resolve()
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


class Section(BaseModel):
    """A table of a config: no unknown keys, no conversion between types, no NaN or infinity."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keep_task_defaults(cls, given: Any) -> Any:
        """Setting one key of a table leaves the task's own defaults for its other keys."""
        if not isinstance(given, dict):
            return given
        merged = dict(given)
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section) and isinstance(given.get(name), dict):
                merged[name] = field.default.model_dump(exclude_unset=True) | given[name]
        return merged


class Study(Section):
    """The keys that every task has. A task's `Config` adds its own."""

    task: str
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds everything random."""
    precision: Literal["auto", "float32", "float64"] = "auto"
    """`auto` is float64, except on a TPU."""
    memory_budget: Positive | None = None
    """Bytes for any one posterior. By default, what the device or its container has."""
    repeats: Count = 1
    """Runs the task with this many consecutive seeds."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Runs the task for every combination of these keys' values."""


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

    @model_serializer(mode="wrap")
    def _as_in_format_1(self, dump_fn: Any) -> dict[str, Any]:
        """Keys that it lacked are left out unless set, so that its unfinished runs resume."""
        later = ("sheet", "date_order", "strict")
        return {k: v for k, v in dump_fn(self).items() if v is not None or k not in later}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.name is None) == (self.path is None):
            raise ValueError("give either path (your own file) or name (a named data set)")
        if self.name is not None and (options := self.file_options()):
            raise ValueError(f"{', '.join(options)} can be set for a path, but not for a name")
        return self


class Model(Section):
    """A fully connected network, and the prior that its initialisation stands for."""

    hidden: Counts = [50]
    activation: Activation = "tanh"
    weight_variance: Positive = 1.5
    bias_variance: NonNegative = 0.1

    def build(self, outputs: int, **changes: Any) -> linen.Module:
        """The `jaxgp.MLP`, with any of its fields replaced by `changes`."""
        fields = self.model_dump(include=set(Model.model_fields)) | changes
        return jaxgp.MLP(outputs=outputs, **fields)
