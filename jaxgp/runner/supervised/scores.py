"""Scores and figures of forecasts, all in the user's units."""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from jaxgp.data import Dataset
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import analysis, plots
from jaxgp.runner.supervised.forecast import LEVEL, Forecast
from jaxgp.runner.supervised.problem import Problem

TITLES = {"dnn2gp": "DNN2GP", "nngp": "NNGP", "ntk": "NTK", "rbf": "RBF GP"}
MOST_TARGETS = 4
MOST_CLASSES = 20
MOST_POINTS = 500
_DEVIATIONS = NormalDist().inv_cdf((1 + LEVEL) / 2)


def baseline(problem: Problem) -> Forecast:
    """What the training targets say alone: their mean and spread, or the classes' frequencies."""
    y, rows = problem.train.y, (len(problem.scored), 1)
    if (classes := problem.encoding.classes) is not None:
        counts = np.bincount(y, minlength=len(classes)) + 1  # so that no class is impossible
        return {"probabilities": np.tile(counts / counts.sum(), rows)}
    return {"mean": np.tile(y.mean(axis=0), rows), "std": np.tile(y.std(axis=0), rows)}


def score(result: Forecast, y: np.ndarray) -> dict[str, float]:
    """Error, negative log likelihood an example, and calibration."""
    means = {name: float(values.mean()) for name, values in _by_row(result, y).items()}
    if "probabilities" in result:
        return means | {"ece": float(analysis.metrics.ece(result["probabilities"], y))}
    return means | {"rmse": math.sqrt(means["rmse"])}


def standard_errors(result: Forecast, y: np.ndarray) -> dict[str, float]:
    """Of the scores that are means over the rows, and of the RMSE to first order.

    A share counts one more hit and one more miss, or a few rows that all hit would have no error.
    """
    if len(y) < 2:
        return {}
    errors = {}
    for name, values in _by_row(result, y).items():
        if name in ("accuracy", "coverage"):
            values = np.append(values, [0, 1])
        errors[name] = float(values.std(ddof=1)) / len(values) ** 0.5
    if errors.get("rmse"):
        errors["rmse"] /= 2 * score(result, y)["rmse"]
    return errors


def _by_row(result: Forecast, y: np.ndarray) -> dict[str, np.ndarray]:
    """What the scores are means of; for the RMSE, its square."""
    if (chances := result.get("probabilities")) is not None:
        observed = np.arange(chances.shape[1])[None] == y[:, None]
        return {
            "accuracy": chances.argmax(axis=1) == y,
            "nll": -np.log(np.maximum(chances[observed], np.finfo(float).tiny)),
            "brier": ((chances - observed) ** 2).sum(axis=1) / (2 if chances.shape[1] == 2 else 1),
        }
    errors = y.reshape(len(y), -1) - result["mean"]
    surprise = errors / result["std"]
    nll = 0.5 * surprise**2 + np.log(result["std"]) + 0.5 * math.log(2 * math.pi)
    return {
        "rmse": (errors**2).mean(axis=1),
        "nll": nll.sum(axis=1),
        "coverage": (np.abs(surprise) <= _DEVIATIONS).mean(axis=1),
    }


def curve_inputs(problem: Problem) -> np.ndarray | None:
    """For regression on one input, a grid that reaches well beyond the data."""
    x = problem.train.x
    if problem.encoding.classes is not None or x.shape[1] > 1 or not np.ptp(x):
        return None
    return np.linspace(x.min() - np.ptp(x) / 3, x.max() + np.ptp(x) / 3, 300)[:, None]


def draw_curves(run: Run, problem: Problem, curves: Mapping[str, Forecast]) -> None:
    """Each method's mean and interval over the one input."""
    from jaxgp.plots.theme import literal

    train, grid = problem.train, curve_inputs(problem)
    assert grid is not None
    targets = train.targets[:MOST_TARGETS]
    caption = "Predictive means with 95% intervals for a new observation; dots are training rows."
    shape = (2, 2) if (len(targets), len(curves)) == (1, 4) else (len(targets), len(curves))
    shared = "all" if len(targets) == 1 else "row"
    title = "Bands: 95% of new observations"
    with run.figure(
        "predictions", caption, *shape, title=title, squeeze=False, sharey=shared
    ) as axes:
        for at, row in enumerate(axes.reshape(len(targets), -1)):
            y = train.y.reshape(len(train), -1)[:, at]
            for ax, (method, result), color in zip(row, curves.items(), plots.COLORS, strict=False):
                mean, std = result["mean"][:, at], result["std"][:, at]
                plots.band(
                    grid, mean, std, data=(train.x, y), deviations=_DEVIATIONS, color=color, ax=ax
                )
                ax.set(title=TITLES[method], xlabel=literal(train.features[0]))
                ax.set(ylabel=literal(targets[at]), ylim=(y.min() - np.ptp(y), y.max() + np.ptp(y)))


def draw_parity(run: Run, data: Dataset, results: Mapping[str, Forecast]) -> None:
    """Each method's predictions against the observations."""
    from jaxgp.plots.theme import literal

    targets, some = (
        data.targets[:MOST_TARGETS],
        slice(None, None, math.ceil(len(data) / MOST_POINTS)),
    )
    caption = "Predictions with 95% intervals against the observations; the dotted line is perfect."
    shape = (len(targets), len(results))
    title = "Bars: 95% of new observations"
    with run.figure(
        "predictions", caption, *shape, title=title, squeeze=False, sharey="row"
    ) as axes:
        for at, (row, target) in enumerate(zip(axes, map(literal, targets), strict=True)):
            y = data.y.reshape(len(data), -1)[some, at]
            for ax, (method, result), color in zip(
                row, results.items(), plots.COLORS, strict=False
            ):
                mean, std = result["mean"][some, at], result["std"][some, at]
                plots.parity(y, mean, std, deviations=_DEVIATIONS, color=color, ax=ax)
                ax.set(title=TITLES[method], xlabel=f"observed {target}", ylabel="predicted")


def draw_confusion(run: Run, data: Dataset, results: Mapping[str, Forecast]) -> None:
    """Each method's counts of right and wrong answers."""
    if data.classes is None or len(data.classes) > MOST_CLASSES:
        return
    caption = "Rows counted by their observed class and their most probable one."
    with run.figure("predictions", caption, 1, len(results), squeeze=False) as axes:
        for ax, (method, result) in zip(axes.flat, results.items(), strict=True):
            plots.confusion(data.y, result["probabilities"].argmax(axis=1), data.classes, ax=ax)
            ax.set_title(TITLES[method])


def draw_calibration(run: Run, data: Dataset, results: Mapping[str, Forecast]) -> None:
    """Stated against observed frequencies, for every method."""
    caption = "Calibration. A method on the dotted line is right as often as it claims to be."
    with run.figure("calibration", caption) as ax:
        for method, result in results.items():
            plots.calibration(*_frequencies(result, data.y), label=TITLES[method], ax=ax)
        ax.legend()


def _frequencies(result: Forecast, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if (chances := result.get("probabilities")) is None:
        levels = np.linspace(0.05, 0.95, 10)
        surprise = np.abs(y.reshape(len(y), -1) - result["mean"]) / result["std"]
        reach = [NormalDist().inv_cdf((1 + level) / 2) for level in levels]
        return levels, np.array([np.mean(surprise <= limit) for limit in reach])
    confidence, right = chances.max(axis=1), chances.argmax(axis=1) == y
    groups = np.array_split(np.argsort(confidence), np.clip(len(y) // 10, 1, 10))
    stated, observed = np.array([(confidence[at].mean(), right[at].mean()) for at in groups]).T
    return stated, observed
