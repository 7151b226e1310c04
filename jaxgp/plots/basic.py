"""Predictions, draws, kernels and curves. Each function draws on `ax` and returns it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxgp.errors import InputError
from jaxgp.plots.theme import (
    COLORS,
    DATA_COLOR,
    DIVERGING,
    GUIDE_COLOR,
    SEQUENTIAL,
    axes_or_new,
    literal,
    series_style,
)


def _vectors(**arrays: ArrayLike) -> list[np.ndarray]:
    """Arrays shaped `(m,)` or `(m, 1)` as vectors of one length."""
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    first = next(iter(shapes.values()))[:1]
    if not first or any(shape not in (first, (*first, 1)) for shape in shapes.values()):
        raise InputError(f"Expected one value a point, shaped (m,) or (m, 1); got {shapes}.")
    return [np.ravel(np.asarray(array)) for array in arrays.values()]


def band(
    x: ArrayLike,
    mean: ArrayLike,
    std: ArrayLike,
    *,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    deviations: float = 2.0,
    label: str | None = None,
    color: str = COLORS[0],
    ax: Axes | None = None,
) -> Axes:
    """A predictive mean over one input, shaded `deviations` standard deviations either side.

    `data` is a pair `(x, y)` of observations to draw on top.
    """
    x, mean, std = _vectors(x=x, mean=mean, std=std)
    order = np.argsort(x)
    x, mean, reach = x[order], mean[order], deviations * std[order]
    ax = axes_or_new(ax)
    ax.fill_between(x, mean - reach, mean + reach, color=color, alpha=0.22, linewidth=0)
    ax.plot(x, mean, color=color, label=label)
    if data is not None:
        seen_x, seen_y = _vectors(x=data[0], y=data[1])
        ax.scatter(seen_x, seen_y, s=6, color=DATA_COLOR, linewidths=0, zorder=3)
    ax.set_xlim(x[0], x[-1])
    return ax


def draws(
    x: ArrayLike, samples: ArrayLike, *, color: str | None = None, ax: Axes | None = None
) -> Axes:
    """Function draws over one input; `samples` is `(count, m)` or `(count, m, 1)`."""
    ax = axes_or_new(ax)
    for index, sample in enumerate(np.asarray(samples)):
        inputs, values = _vectors(x=x, sample=sample)
        order = np.argsort(inputs)
        shade = color or COLORS[index % len(COLORS)]
        ax.plot(inputs[order], values[order], color=shade, linewidth=1.1, alpha=0.85)
    return ax


def matrix(
    values: ArrayLike, *, signed: bool = False, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """A kernel or any other matrix as an image with a colour bar, centred on 0 if `signed`."""
    values = np.asarray(values)
    if values.ndim != 2:
        raise InputError(f"values must be a matrix, got shape {values.shape}.")
    ax = axes_or_new(ax)
    image = ax.imshow(values, cmap=DIVERGING if signed else SEQUENTIAL, aspect="auto")
    if signed:
        limit = np.nanmax(np.abs(values))
        image.set_clim(-limit, limit)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def curve(
    x: ArrayLike,
    mean: ArrayLike,
    error: ArrayLike | None = None,
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A measured curve with optional error bars; each call on `ax` gets its own look."""
    x, mean = _vectors(x=x, mean=mean)
    spread = None if error is None else _vectors(x=x, error=error)[1]
    ax = axes_or_new(ax)
    look = series_style(len(ax.containers))
    ax.errorbar(x, mean, spread, label=label, markersize=4, capsize=2, linewidth=1.3, **look)
    return ax


def parity(
    observed: ArrayLike,
    mean: ArrayLike,
    std: ArrayLike,
    *,
    deviations: float = 2.0,
    color: str = COLORS[0],
    ax: Axes | None = None,
) -> Axes:
    """Predictions against observations, with bars of `deviations` standard deviations."""
    observed, mean, std = _vectors(observed=observed, mean=mean, std=std)
    ax = axes_or_new(ax)
    ax.vlines(observed, mean - deviations * std, mean + deviations * std, color=color, alpha=0.25)
    ax.scatter(observed, mean, s=9, color=color, linewidths=0, zorder=3)
    ax.axline((observed[0], observed[0]), slope=1, color=GUIDE_COLOR, linestyle=":")
    ax.set(xlabel="observed", ylabel="predicted")
    return ax


def calibration(
    stated: ArrayLike, observed: ArrayLike, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """How often predictions came true against how often they claimed to; ideal is the diagonal."""
    ax = axes_or_new(ax)
    if not ax.containers:
        ax.plot([0, 1], [0, 1], color=GUIDE_COLOR, linestyle=":", linewidth=1)
    curve(stated, observed, label=label, ax=ax)
    ax.set(xlabel="stated probability", ylabel="observed frequency")
    return ax


def confusion(
    observed: ArrayLike, predicted: ArrayLike, classes: Sequence[str], *, ax: Axes | None = None
) -> Axes:
    """Counts of each pair of observed and predicted class; both are indices into `classes`."""
    observed, predicted = _vectors(observed=observed, predicted=predicted)
    counts = np.zeros((len(classes), len(classes)), dtype=int)
    np.add.at(counts, (observed, predicted), 1)
    ax = axes_or_new(ax)
    ax.imshow(counts, cmap="Blues", vmin=0)
    size = "medium" if len(classes) <= 5 else "xx-small"
    for row, column in zip(*np.nonzero(counts), strict=True):
        count = counts[row, column]
        shade = "white" if 2 * count > counts.max() else DATA_COLOR
        ax.text(float(column), float(row), str(count), ha="center", va="center", c=shade, size=size)
    names = [literal(name) for name in classes]
    ax.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 6 else 0)
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="predicted", ylabel="observed")
    return ax
