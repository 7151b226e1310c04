"""One look for every figure, readable without colour vision."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes

# The palette of Okabe and Ito (2008), with its faint yellow last.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
LINE_STYLES = ("-", "--", "-.", ":")
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"
DATA_COLOR = "#222222"
GUIDE_COLOR = "#777777"


def style() -> AbstractContextManager[None]:
    """A context in which new figures get jaxgp's look. It changes no setting outside itself."""
    settings: dict[Any, Any] = {
        "axes.prop_cycle": mpl.rcsetup.cycler(color=COLORS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": "medium",
        "figure.constrained_layout.use": True,
        "font.size": 10,
        "image.cmap": SEQUENTIAL,
        "legend.fontsize": "small",
        "legend.frameon": False,
        "savefig.dpi": 130,
    }
    return mpl.rc_context(settings)


def axes_or_new(ax: Axes | None) -> Axes:
    """The given axes, or those of a new pyplot figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    with style():
        return pyplot.subplots()[1]


def series_style(index: int) -> dict[str, Any]:
    """Colour, marker and dashes of the `index`-th curve, so that no curve relies on colour."""
    return {
        "color": COLORS[index % len(COLORS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
    }


def literal(text: str) -> str:
    """`text` escaped so that Matplotlib does not read dollar signs as mathematics."""
    return text.replace("$", r"\$")
