"""Evidence sweeps, decision surfaces, and kernels and uncertainties sorted by class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxgp.errors import InputError
from jaxgp.plots.basic import matrix
from jaxgp.plots.theme import (
    COLORS,
    DATA_COLOR,
    DIVERGING,
    GUIDE_COLOR,
    MARKERS,
    SEQUENTIAL,
    axes_or_new,
    literal,
    series_style,
)

if TYPE_CHECKING:
    from jaxgp.analysis.sweeps import Sweep


def evidence_sweep(sweeps: Sweep | Sequence[Sweep], *, ax: Axes | None = None) -> Axes:
    """The negative log evidence of a `sweep`, with its errors on a second scale.

    Several sweeps over the same values are averaged, and shaded by one standard error.
    """
    runs: Sequence[Sweep] = [sweeps] if hasattr(sweeps, "over") else sweeps  # type: ignore[assignment, list-item]
    values = runs[0].values
    if any(not np.array_equal(run.values, values) for run in runs):
        raise InputError("sweeps must all be over the same values to be averaged.")
    ax = axes_or_new(ax)
    twin, order = ax.twinx(), np.argsort(values)
    curves = [
        (ax, "−log evidence", [-run.log_evidence for run in runs]),
        (twin, "test error", [run.test_error for run in runs if run.test_error is not None]),
        (twin, "train error", [run.train_error for run in runs]),
    ]
    lines = []
    for index, (side, label, rows) in enumerate(curves):
        if rows:
            mean, look = np.mean(rows, 0)[order], series_style(index)
            lines += side.plot(values[order], mean, label=label, markersize=3, **look)
        if len(rows) > 1:
            error = np.std(rows, 0, ddof=1)[order] / np.sqrt(len(rows))
            side.fill_between(
                values[order], mean - error, mean + error, fc=look["color"], alpha=0.15
            )
    best = values[np.argmax(np.mean([run.log_evidence for run in runs], 0))]
    ax.axvline(best, color=GUIDE_COLOR, linestyle=":")
    ax.set(xscale="log", xlabel=runs[0].over.replace("_", " "), ylabel="−log evidence")
    twin.set(ylabel="error")
    if len(runs) > 1:
        note = f"bands: one standard error of {len(runs)} sweeps"
        ax.annotate(
            note, (0.5, 0.98), xycoords="axes fraction", ha="center", va="top", size="small"
        )
    twin.spines["right"].set_visible(True)
    twin.legend(
        handles=lines, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=1
    )
    return ax


def surface(
    x1: ArrayLike,
    x2: ArrayLike,
    values: ArrayLike,
    *,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    limits: tuple[float, float] | None = None,
    diverging: bool = False,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A quantity over two inputs, such as a class probability.

    `values` has an entry for each point of `numpy.meshgrid(x1, x2)`, flat or not. `data` is a pair
    of inputs (n, 2) and integer labels to draw on top, and `limits` the ends of the colour scale.
    """
    shape = np.size(x2), np.size(x1)
    if np.size(values) != shape[0] * shape[1]:
        raise InputError(f"values has shape {np.shape(values)}, but the grid has {shape}.")
    ax = axes_or_new(ax)
    colours = DIVERGING if diverging else SEQUENTIAL
    mesh = ax.pcolormesh(x1, x2, np.reshape(values, shape), cmap=colours, clim=limits)
    ax.figure.colorbar(mesh, ax=ax, label=label)
    if data is not None:
        points, labels = np.asarray(data[0]), np.ravel(data[1])
        for index, value in enumerate(np.unique(labels)):
            fill, edge = ("white", DATA_COLOR) if index % 2 else (DATA_COLOR, "white")
            marker = MARKERS[index % len(MARKERS)]
            across, up = points[labels == value].T
            ax.scatter(across, up, s=12, marker=marker, fc=fill, ec=edge, lw=0.5)
    return ax


def by_class(
    values: ArrayLike,
    labels: ArrayLike,
    *,
    names: Sequence[str] | None = None,
    square: bool = False,
    signed: bool = False,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A matrix with a row an example, such as GP means, with the rows grouped by integer label.

    With `square`, as for a kernel, the columns are grouped too. `names` has a name for each label.
    """
    values, labels = np.asarray(values), np.ravel(labels)
    if values.ndim != 2 or any(size != len(labels) for size in values.shape[: 1 + square]):
        raise InputError(f"values has shape {values.shape}, but there are {len(labels)} labels.")
    order = np.argsort(labels, kind="stable")
    values = values[np.ix_(order, order)] if square else values[order]
    ax = matrix(values, signed=signed, label=label, ax=ax)
    ax.images[-1].set_interpolation("nearest")
    classes, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    middles = starts + (counts - 1) / 2
    ticks = [literal(names[k]) if names else str(k) for k in classes]
    ax.set_yticks(middles, ticks)
    if square:
        ax.set_xticks(middles, ticks, rotation=90 if max(map(len, ticks)) > 3 else 0)
    return ax


def uncertainty_parts(
    epistemic: ArrayLike, aleatoric: ArrayLike, *, floor: float = 1e-8, ax: Axes | None = None
) -> Axes:
    """Each example's epistemic variance against its aleatoric one, both summed over the outputs.

    The scales are logarithmic, and a value below `floor` is drawn at it.
    """
    parts = [np.asarray(part) for part in (aleatoric, epistemic)]
    if parts[0].shape != parts[1].shape:
        raise InputError(f"epistemic has shape {parts[1].shape}, but aleatoric {parts[0].shape}.")
    across, up = (np.maximum(part.reshape(len(part), -1).sum(1), floor) for part in parts)
    ax = axes_or_new(ax)
    ax.scatter(across, up, s=7, color=COLORS[0], linewidths=0)
    ends = [across.min(), across.max()]
    ax.plot(ends, ends, color=GUIDE_COLOR, linestyle=":")
    ax.set(xscale="log", yscale="log", xlabel="aleatoric variance", ylabel="epistemic variance")
    ax.set_xlim(left=min(ax.get_xlim()[0], across.max() / 100))  # or the ticks' labels overlap
    return ax
