"""Convergence with width, and the phase diagram. Each function draws on `ax` and returns it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps, patheffects
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxgp.errors import InputError
from jaxgp.plots.basic import curve
from jaxgp.plots.theme import DATA_COLOR, SEQUENTIAL, axes_or_new

if TYPE_CHECKING:
    from jaxgp.analysis import KernelComparison, Rate, WidthComparison

_QUANTITIES = {
    "relative_error": "relative error of the kernel",
    "alignment": "centred alignment with the limit",
    "mean_distance": "distance between posterior means",
    "std_distance": "distance between posterior deviations",
    "movement": "relative change of the kernel in training",
}
_LIMITS = {"nngp": "read-out vs NNGP", "ntk": "whole vs NTK"}


def width_curve(
    widths: ArrayLike,
    mean: ArrayLike,
    error: ArrayLike | None = None,
    *,
    rate: Rate | None = None,
    label: str = "",
    log: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """A quantity against log width, on a `log` scale itself, with the line that `rate` fitted."""
    ax = curve(widths, mean, error, label=label, ax=ax)
    ticks = np.sort(np.asarray(widths))
    if rate is not None and np.isfinite(rate.exponent):
        drawn = ax.containers[-1]
        doubt = f" ± {rate.standard_error:.1g}" if np.isfinite(rate.standard_error) else ""
        drawn.set_label(f"{label}, slope {rate.exponent:.2f}{doubt}".removeprefix(", "))
        drawn[0].set_linestyle("none")
        fitted = rate.constant * ticks.astype(float) ** rate.exponent
        ax.plot(ticks, fitted, color=drawn[0].get_color(), linewidth=1)
    ax.set(xscale="log", yscale="log" if log else "linear", xlabel="width")
    ax.set_xticks(ticks, [str(tick) for tick in ticks])
    ax.set_xticks([], minor=True)
    return ax


def width_comparison(
    comparison: WidthComparison,
    quantity: str = "relative_error",
    *,
    stage: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One quantity from `compare_widths` against width: its mean over seeds and standard error.

    `quantity` is `"relative_error"`, `"alignment"`, `"mean_distance"`, `"std_distance"` or
    `"movement"`. `stage` is `"initial"` or `"trained"`; by default, each that has the quantity.
    """
    if quantity not in _QUANTITIES:
        raise InputError(f"quantity must be one of {', '.join(_QUANTITIES)}; got {quantity!r}.")
    stages = ("initial", "trained") if stage is None else (stage,)
    found = [
        (name, limit, kernel)
        for name in stages
        for limit, kernel in _stage(comparison, name).items()
        if getattr(kernel, quantity) is not None
    ]
    if not found:
        raise InputError(f"This comparison has no {quantity}: it needs targets, or train=True.")
    ax, log = axes_or_new(ax), quantity != "alignment"
    for name, limit, kernel in found:
        values = getattr(kernel, quantity)
        seeds = values.shape[1]
        error = values.std(1, ddof=1) / np.sqrt(seeds) if seeds > 1 else None
        rate = kernel.rate if (quantity, name) == ("relative_error", "initial") else None
        label = _LIMITS[limit] + (", trained" if name == "trained" else "")
        width_curve(
            comparison.widths, values.mean(1), error, rate=rate, label=label, log=log, ax=ax
        )
    ax.set(ylabel=_QUANTITIES[quantity])
    ax.legend()
    return ax


def width_spectra(
    comparison: WidthComparison,
    limit: str = "ntk",
    *,
    stage: str = "initial",
    ax: Axes | None = None,
) -> Axes:
    """The finite kernels' eigenvalues, averaged over seeds, beside those of `"nngp"` or `"ntk"`."""
    kernel = _stage(comparison, stage).get(limit)
    if kernel is None:
        raise InputError(f"This comparison has no limit {limit!r} at stage {stage!r}.")
    ax = axes_or_new(ax)
    ranks = np.arange(1, len(kernel.limit_spectrum) + 1)
    shades = colormaps[SEQUENTIAL](np.linspace(0.9, 0.15, len(comparison.widths)))
    for width, values, shade in zip(comparison.widths, kernel.spectrum, shades, strict=True):
        ax.plot(ranks, values.mean(0), color=shade, label=f"width {width}")
    ax.plot(ranks, kernel.limit_spectrum, color=DATA_COLOR, linestyle="--", label=limit.upper())
    # A narrow network's kernel has low rank, and its rounding errors would set the scale.
    largest = kernel.limit_spectrum[0]
    ax.set(xscale="log", yscale="log", xlabel="rank", ylabel="eigenvalue")
    ax.set_ylim(max(kernel.limit_spectrum[-1] / 30, largest * 1e-10), largest * 3)
    ax.legend()
    return ax


def _stage(comparison: WidthComparison, stage: str) -> dict[str, KernelComparison]:
    if stage not in ("initial", "trained"):
        raise InputError(f"stage must be 'initial' or 'trained'; got {stage!r}.")
    return getattr(comparison, stage)


def phase_diagram(
    weight_variances: ArrayLike,
    bias_variances: ArrayLike,
    values: ArrayLike,
    *,
    critical: tuple[ArrayLike, ArrayLike] | None = None,
    limits: tuple[float, float] | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """`values`, shaped (bias variances, weight variances), as a map over σw² and σb².

    `critical` is a line `(weight variances, bias variances)` to draw on top, and `limits` are the
    ends of the colour scale. An arrow on the scale shows that some values lie below it.
    """
    weights, biases, values = (np.asarray(a) for a in (weight_variances, bias_variances, values))
    if values.shape != (biases.size, weights.size):
        raise InputError(
            f"values must have a row for each bias variance and a column for each weight variance, "
            f"{(biases.size, weights.size)}; got shape {values.shape}."
        )
    ax = axes_or_new(ax)
    mesh = ax.pcolormesh(weights, biases, values, shading="nearest", cmap=SEQUENTIAL)
    if limits is not None:
        mesh.set_clim(*limits)
    below = values.min() < mesh.get_clim()[0]
    ax.figure.colorbar(mesh, ax=ax, label=label, extend="min" if below else "neither")
    if critical is not None:
        outline = [patheffects.withStroke(linewidth=3, foreground=DATA_COLOR)]
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())  # the line may leave the map
        ax.plot(*critical, color="white", path_effects=outline)
    ax.set(xlabel="weight variance σw²", ylabel="bias variance σb²")
    return ax
