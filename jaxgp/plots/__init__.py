"""Figures. Every plot draws on `ax=` (or on new axes) and returns it."""

from jaxgp.plots.basic import band, calibration, confusion, curve, draws, matrix, parity
from jaxgp.plots.theme import COLORS, style

__all__ = [
    "COLORS",
    "band",
    "calibration",
    "confusion",
    "curve",
    "draws",
    "matrix",
    "parity",
    "style",
]
