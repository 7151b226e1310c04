"""Everything between a user's table and a posterior, in both directions."""

import json
from dataclasses import asdict, dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from jaxgp.data import Standardizer
from jaxgp.data.layout import Layout
from jaxgp.inference.posterior import Posterior

ENCODING_FILE = "encoding.json"
POSTERIOR_FILE = "posterior.safetensors"
FILLED = "Missing inputs are filled with the means of the training rows"

Forecast = dict[str, np.ndarray]
"""Predictions in the user's units. For regression, `(m, c)` arrays `mean`, `std`, `latent_std`,
`lower` and `upper`. For classification, `(m, classes)` `probabilities`."""


def deviations(level: float = 0.95) -> float:
    """How many standard deviations an interval of this level reaches either side of the mean."""
    return NormalDist().inv_cdf((1 + level) / 2)


@dataclass(frozen=True)
class Encoding:
    """What a run learnt from its training rows, apart from the posterior.

    Attributes:
        precision: the floating type that the posterior works in.
        layout: how a file's columns become inputs.
        inputs, targets: from the user's units to the posterior's.
        classes: the labels of a classifier; None for regression.
        fill: what stands for each input where it is missing. None if that is refused.
        options: what the config said of how files are written, which holds for later ones too.
    """

    VERSION = 3

    precision: str
    layout: Layout
    inputs: Standardizer
    targets: Standardizer
    classes: tuple[str, ...] | None
    fill: np.ndarray | None
    options: dict[str, str]

    @property
    def outputs(self) -> int:
        """The number of a network's outputs. Two classes need only one logit."""
        if self.classes is None:
            return len(self.layout.targets)
        return 1 if len(self.classes) == 2 else len(self.classes)

    def to_json(self, method: str) -> str:
        """The text of `encoding.json`, for the posterior of `method`."""
        document = {"version": self.VERSION, "method": method, **asdict(self)}
        return json.dumps(document, indent=1, default=np.ndarray.tolist) + "\n"

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        """The inverse of `to_json`, from its parsed text."""
        arrays = lambda side: {name: np.array(values) for name, values in document[side].items()}
        inputs, targets = Standardizer(**arrays("inputs")), Standardizer(**arrays("targets"))
        layout = TypeAdapter(Layout).validate_python(document["layout"])
        classes = document["classes"] and tuple(document["classes"])
        fill = document["fill"] and np.array(document["fill"], float)
        precision, options = document["precision"], document["options"]
        return cls(precision, layout, inputs, targets, classes, fill, options)

    def filled(self, x: np.ndarray) -> np.ndarray:
        """`(m, d)` inputs in the user's units, without the NaN of their gaps."""
        return x if self.fill is None else np.where(np.isnan(x), self.fill, x)

    def standardised(self, x: np.ndarray) -> np.ndarray:
        """The posterior's inputs, from the user's."""
        return self.inputs.apply(self.filled(x)).astype(self.precision)

    def forecast(self, posterior: Posterior, x: np.ndarray) -> Forecast:
        """Predict at inputs in the user's units."""
        prediction = posterior.predict(self.standardised(x))
        table = lambda values: np.asarray(values, dtype=np.float64).reshape(len(x), -1)
        if self.classes is None:
            parts = prediction.mean, prediction.epistemic, prediction.aleatoric
            return self.in_units(*map(table, parts))
        chances = table(prediction.probabilities)
        return {
            "probabilities": np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances
        }

    def in_units(self, mean: np.ndarray, latent: np.ndarray, noise: np.ndarray) -> Forecast:
        """A regression's forecast, from the posterior's mean and the two parts of its variance."""
        mean, std = self.targets.undo(mean), np.sqrt(latent + noise) * self.targets.scale
        result = {"mean": mean, "std": std, "latent_std": np.sqrt(latent) * self.targets.scale}
        return result | {"lower": mean - deviations() * std, "upper": mean + deviations() * std}

    def columns(self, result: Forecast, y: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The columns of a CSV file, led by the observed values `y` if they are known."""
        if self.classes is not None:
            labels, chances = np.array(self.classes, dtype=object), result["probabilities"]
            observed = {} if y is None else {"observed": labels[y]}
            each = {f"p({label})": chance for label, chance in zip(labels, chances.T, strict=True)}
            return observed | {"predicted": labels[chances.argmax(axis=1)]} | each
        fields = result if y is None else {"observed": y} | result
        return {
            name if self.outputs == 1 else f"{target} {name}": values[:, at]
            for at, target in enumerate(self.layout.targets)
            for name, values in fields.items()
        }
