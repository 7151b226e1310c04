"""A posterior's predictions in the user's units, as plain arrays and as table columns."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgp.runner.supervised.problem import Encoding

LEVEL = 0.95

Forecast = dict[str, np.ndarray]
"""For regression, `(m, c)` arrays `mean`, `std`, `latent_std`, `lower` and `upper`. For
classification, `(m, classes)` `probabilities`."""


def forecast(posterior: Any, encoding: Encoding, x: np.ndarray, dtype: str) -> Forecast:
    """Predict at inputs in the user's units."""
    prediction = posterior.predict(encoding.inputs.apply(x).astype(dtype))

    def table(values: Any) -> np.ndarray:
        return np.asarray(values, dtype=np.float64).reshape(len(x), -1)

    if encoding.classes is not None:
        chances = table(prediction.probabilities)
        both = np.hstack([1 - chances, chances]) if encoding.outputs == 1 else chances
        return {"probabilities": both}
    scaler, latent = encoding.targets, table(prediction.epistemic)
    lower, upper = prediction.interval(LEVEL)
    return {
        "mean": scaler.undo(table(prediction.mean)),
        "std": np.sqrt(latent + table(prediction.aleatoric)) * scaler.scale,
        "latent_std": np.sqrt(latent) * scaler.scale,
        "lower": scaler.undo(table(lower)),
        "upper": scaler.undo(table(upper)),
    }


def columns(result: Forecast, encoding: Encoding, y: np.ndarray | None = None) -> dict[str, Any]:
    """The columns of a CSV file, led by the observed values `y` if they are known."""
    if encoding.classes is not None:
        labels, chances = np.array(encoding.classes, dtype=object), result["probabilities"]
        observed = {} if y is None else {"observed": labels[y]}
        each = {f"p({label})": chance for label, chance in zip(labels, chances.T, strict=True)}
        return observed | {"predicted": labels[chances.argmax(axis=1)]} | each
    targets = encoding.layout.targets
    fields = {} if y is None else {"observed": y.reshape(len(y), -1)}
    fields |= {name: result[name] for name in ("mean", "std", "latent_std", "lower", "upper")}
    return {
        name if len(targets) == 1 else f"{target} {name}": values[:, at]
        for at, target in enumerate(targets)
        for name, values in fields.items()
    }
