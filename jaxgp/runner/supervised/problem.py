"""A config's data, split and put in the units that the models work in."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

import jaxgp
from jaxgp.data import Dataset, Standardizer, load_dataset, read_table, standard_split
from jaxgp.data.catalog import IMAGE_SETS
from jaxgp.data.dataset import numbered_names
from jaxgp.data.layout import Layout
from jaxgp.data.sheet import listing
from jaxgp.errors import InputError
from jaxgp.runner.schema import Data

FEWEST_ROWS = 3
INITIAL_NOISE_SHARE = 0.5
ENCODING_VERSION = 3
FILLED = "Missing inputs are filled with the means of the training rows"


@dataclass(frozen=True)
class Encoding:
    """Everything between a user's table and a model: columns, units and class labels.

    Attributes:
        fill: What stands for each input where it is missing. None if that is refused.
        options: What the config said of how files are written, which holds for later ones too.
    """

    layout: Layout
    inputs: Standardizer
    targets: Standardizer
    classes: tuple[str, ...] | None
    fill: np.ndarray | None = None
    options: dict[str, str] = field(default_factory=dict)

    @property
    def outputs(self) -> int:
        """The number of latent functions. Two classes need only one logit."""
        if self.classes is None:
            return len(self.layout.targets)
        return 1 if len(self.classes) == 2 else len(self.classes)

    def to_json(self, **extra: Any) -> str:
        """The text of `encoding.json`."""
        document = {"version": ENCODING_VERSION, **extra, **asdict(self)}
        return json.dumps(document, indent=1, default=np.ndarray.tolist) + "\n"

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Encoding:
        """The inverse of `to_json`, from its parsed text."""
        inputs, targets = (
            Standardizer(np.array(document[side]["mean"]), np.array(document[side]["scale"]))
            for side in ("inputs", "targets")
        )
        classes = document["classes"] and tuple(document["classes"])
        fill = np.array(document["fill"], float) if document.get("fill") else None
        options = document.get("options", {})
        return cls(Layout(**document["layout"]), inputs, targets, classes, fill, options)


@dataclass(frozen=True)
class Problem:
    """Training rows, and the rows to score: held-out ones or, failing those, the same."""

    train: Dataset
    scored: Dataset
    held_out: bool
    encoding: Encoding


@dataclass(frozen=True)
class Observed:
    """The training rows in the models' units, and the noise variance to start from."""

    x: np.ndarray
    y: np.ndarray
    classes: int | None
    noise: np.ndarray | None = None
    tune_noise: bool = False

    @classmethod
    def of(cls, problem: Problem, dtype: str, noise_variance: float | None, tune: bool) -> Observed:
        """A `noise_variance` that is given is in the user's units, and is never tuned."""
        encoding = problem.encoding
        x = encoding.inputs.apply(problem.train.x).astype(dtype)
        if encoding.classes is not None:
            return cls(x, problem.train.y, len(encoding.classes))
        y = encoding.targets.apply(problem.train.y.reshape(len(x), -1))
        noise = INITIAL_NOISE_SHARE * y.var(axis=0)
        if noise_variance is not None:
            noise = np.full_like(noise, noise_variance) / encoding.targets.scale**2
        noise = noise.reshape(() if noise.size == 1 else (1, -1))
        return cls(x, y.astype(dtype), None, noise, tune and noise_variance is None)

    def likelihood(self, noise: Any) -> Any:
        """Gaussian with this noise, or else the likelihood of the classes."""
        if self.classes is None:
            return jaxgp.Gaussian(np.asarray(noise, self.x.dtype))
        return jaxgp.Bernoulli() if self.classes == 2 else jaxgp.Categorical(self.classes)


def load_problem(data: Data, seed: int, *, classification: bool) -> Problem:
    """Read and split the data, and fill and standardise it by the training rows alone."""
    split = seed % 10_000 if data.split is None else data.split
    test: Dataset | None
    if data.name in IMAGE_SETS:
        train, test = (
            _flat(load_dataset(data.name, "train")),
            _flat(load_dataset(data.name, "test")),
        )
    else:
        train, test = _split(_read(data, classification), split, data.test_fraction)
    if (train.classes is not None) != classification:
        task = "regression" if classification else "classification"
        raise InputError(f'Data set {data.name!r} needs task = "{task}".')
    if data.train_rows is not None and data.train_rows < len(train):
        train = train.take(np.random.RandomState(split).permutation(len(train))[: data.train_rows])
    _require_something_to_learn(train)
    fill = None
    if not data.strict and data.name not in IMAGE_SETS:
        fill = np.ma.masked_invalid(train.x).mean(0).filled(0)
        train, test = _filled(train, fill), None if test is None else _filled(test, fill)
    identity = Standardizer(np.zeros(()), np.ones(()))
    # Pixels share their units already, and a pixel that is nearly always black would explode.
    scale_inputs = data.standardize and data.name not in IMAGE_SETS
    scale_targets = data.standardize and not classification
    encoding = Encoding(
        train._layout or _plain_layout(train),
        Standardizer.fit(train.x) if scale_inputs else identity,
        Standardizer.fit(train.y.reshape(len(train), -1)) if scale_targets else identity,
        train.classes,
        fill,
        data.model_dump(include={"separator", "decimal", "encoding", "sheet"}, exclude_none=True),
    )
    return Problem(train, train if test is None else test, test is not None, encoding)


def _read(data: Data, classification: bool) -> Dataset:
    if data.path is not None:
        options: dict[str, Any] = {"strict": False} | data.file_options()
        return read_table(data.path, classification=classification, **options)
    return _numbered(load_dataset(str(data.name)))


def _filled(data: Dataset, fill: np.ndarray) -> Dataset:
    marked = data._layout is not None and bool(data._layout.gaps)
    notes = [f"{FILLED}, and marked by a further input."] * marked
    return replace(data, x=np.where(np.isnan(data.x), fill, data.x), notes=(*data.notes, *notes))


def _split(data: Dataset, split: int, fraction: float) -> tuple[Dataset, Dataset | None]:
    if fraction == 0:
        return data, None
    train_rows, test_rows = standard_split(len(data), split, test_fraction=fraction)
    return data.take(np.sort(train_rows)), data.take(np.sort(test_rows))


def _numbered(data: Dataset) -> Dataset:
    return data if data.rows is not None else replace(data, rows=np.arange(1, len(data) + 1))


def _flat(images: Dataset) -> Dataset:
    return _numbered(replace(images, x=images.x.reshape(len(images), -1)))


def _plain_layout(data: Dataset) -> Layout:
    inputs = data.features or numbered_names("pixel ", data.x.shape[1])
    return Layout((*inputs, *data.targets), inputs, data.targets, named=bool(data.features))


def _require_something_to_learn(train: Dataset) -> None:
    if len(train) < FEWEST_ROWS:
        raise InputError(
            f"There are {len(train)} training rows; at least {FEWEST_ROWS} are needed."
        )
    spread = np.ptp(train.y.reshape(len(train), -1), axis=0)
    if constant := [name for name, width in zip(train.targets, spread, strict=True) if not width]:
        raise InputError(
            f"The target {listing(constant)} has one value in every training row, so there is "
            "nothing to learn. Is it the right column?"
        )
