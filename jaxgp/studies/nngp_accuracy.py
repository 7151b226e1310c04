"""Test accuracy of deep NNGPs on MNIST and CIFAR-10, beside published figures."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import plots
from jaxgp.runner.schema import Fraction, Study
from jaxgp.studies import _lee


class Row(_lee.DeepMLP):
    """One network on one data set."""

    data: _lee.Images = _lee.Images()
    method: Literal["auto", "dense", "blocked"] = "auto"
    """`blocked` holds only one triangle of the kernel matrix."""
    published: Fraction | None = None
    """An accuracy to show beside ours."""

    @property
    def label(self) -> str:
        return f"{self.data.name} {self.data.train}, {self.activation}, depth {self.depth}"


class Config(Study):
    rows: Annotated[list[Row], Field(min_length=1)] = [Row()]


def run(config: Config, run: Run) -> None:
    numbered = run.progress(list(enumerate(config.rows, 1)), "rows")
    scores = [
        run.step(f"row {number}", partial(_measure, row, run.show_progress))
        for number, row in numbered
    ]
    pairs = list(zip(config.rows, scores, strict=True))
    run.metrics({f"{i}: {row.label}": score for i, (row, score) in enumerate(pairs, 1)})
    table = [
        {"data": row.data.name, "train": row.data.train}
        | row.model_dump(exclude={"data", "method", "published"})
        | score
        | {"published": row.published}
        for row, score in pairs
    ]
    run.table("accuracy", table, "Test accuracy of the NNGP")

    caption = "Test accuracy, with two binomial standard errors, beside the published figure."
    with run.figure("accuracy", caption, size=(7, 1.2 + 0.35 * len(table))) as ax:
        labels = [row.label for row in config.rows]
        ours, error, published = (
            np.array([line[key] for line in table], float)
            for key in ("accuracy", "standard_error", "published")
        )
        places = np.arange(len(table))
        ax.errorbar(ours, places, xerr=2 * error, fmt="o", capsize=2, label="measured")
        ax.plot(published, places, "x", color=plots.COLORS[1], label="published", zorder=3)
        ax.set_yticks(places, labels)
        ax.set(xlabel="test accuracy", ylim=(len(table) - 0.5, -0.5))
        ax.legend()


def _measure(row: Row, progress: bool) -> dict[str, Any]:
    train, test = row.data.load()
    posterior, noise = _lee.fit(row.kernel(train), train, row.method, progress)
    accuracy = _lee.accuracy(posterior, test)
    error = float(np.sqrt(accuracy * (1 - accuracy) / len(test)))
    return {"noise_variance": noise, "accuracy": accuracy, "standard_error": error}
