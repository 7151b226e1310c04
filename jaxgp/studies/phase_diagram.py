"""NNGP accuracy over the weight and bias variances, beside the critical line."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from jaxgp.data import Dataset
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import analysis, plots
from jaxgp.runner.schema import Activation, Counts, NonNegative, Positive, Section, Study
from jaxgp.studies import _lee

_NEAR_BEST = 0.02  # the band is the settings whose accuracy is within this of the best
_COLOURED = 0.1  # the colours span this much below the best accuracy, or the ridge would not show


class Grid(Section):
    weight_variance: Annotated[list[Positive], Field(min_length=2, max_length=2)] = [0.1, 5.0]
    bias_variance: Annotated[list[NonNegative], Field(min_length=2, max_length=2)] = [0.0, 2.0]
    points: Annotated[list[Annotated[int, Field(ge=2)]], Field(min_length=2, max_length=2)] = [
        15,
        6,
    ]
    """How many evenly spaced values to take between the ends of each range."""


class Config(Study):
    data: _lee.Images = _lee.Images(train=500, test=500)
    activations: Annotated[list[Activation], Field(min_length=1)] = ["tanh", "relu"]
    depths: Counts = [3, 20, 100]
    grid: Grid = Grid()


def run(config: Config, run: Run) -> None:
    train, test = config.data.load()
    ranges = config.grid.weight_variance, config.grid.bias_variance
    weights, biases = (
        np.linspace(low, high, count)
        for (low, high), count in zip(ranges, config.grid.points, strict=True)
    )
    maps = {}
    for name, depth in run.progress(
        list(itertools.product(config.activations, config.depths)), "maps"
    ):
        model = _lee.DeepMLP(depth=depth, activation=name)
        maps[name, depth] = run.step(
            f"{name} {depth}", partial(_map, model, train, test, weights, biases)
        )

    summary = {key: _summarise(key[0], values, weights, biases) for key, values in maps.items()}
    run.metrics({f"{name} {depth}": values for (name, depth), values in summary.items()})
    rows = [
        {"activation": name, "depth": depth} | values for (name, depth), values in summary.items()
    ]
    run.table("bands", rows, f"The band of settings within {_NEAR_BEST} of the best accuracy")
    rows = [
        {
            "activation": name,
            "depth": depth,
            "weight_variance": w,
            "bias_variance": b,
            "accuracy": a,
        }
        for (name, depth), values in maps.items()
        for (b, w), a in zip(itertools.product(biases, weights), values.ravel(), strict=True)
    ]
    run.table("accuracy", rows, "Test accuracy at every setting", show=False)

    fine = biases[0] + np.ptp(biases) * np.linspace(0, 1, 60) ** 3  # the line bends sharply at zero
    best = max(values.max() for values in maps.values())
    draw = partial(plots.phase_diagram, limits=(best - _COLOURED, best), label="test accuracy")
    shape = len(config.activations), len(config.depths)
    caption = "Test accuracy, and the critical line between order (left) and chaos (right)"
    with run.figure("phase_diagram", caption, *shape, squeeze=False, title=caption) as axes:
        for ax, ((name, depth), values) in zip(axes.flat, maps.items(), strict=True):
            critical = analysis.critical_weight_variance(name, fine), fine
            draw(weights, biases, values, critical=critical, ax=ax)
            ax.set_title(f"{name}, depth {depth}")


def _map(
    model: _lee.DeepMLP, train: Dataset, test: Dataset, weights: np.ndarray, biases: np.ndarray
) -> np.ndarray:
    def accuracy(weight: float, bias: float) -> float:
        kernel = model.kernel(train, weight_variance=weight, bias_variance=bias)
        return _lee.accuracy(_lee.fit(kernel, train)[0], test)

    return np.array([[accuracy(weight, bias) for weight in weights] for bias in biases])


def _summarise(
    activation: str, accuracies: np.ndarray, weights: np.ndarray, biases: np.ndarray
) -> dict[str, Any]:
    band = accuracies >= accuracies.max() - _NEAR_BEST
    critical = np.asarray(analysis.critical_weight_variance(activation, biases))
    return {
        "best_accuracy": accuracies.max(),
        "share_of_grid": band.mean(),
        "distance_from_line": np.abs(weights[None, :] - critical[:, None])[band].mean(),
    }
