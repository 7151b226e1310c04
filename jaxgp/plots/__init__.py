"""Figures. Every plot draws on `ax=` (or on new axes) and returns it."""

from jaxgp.plots.basic import band, calibration, confusion, curve, draws, matrix, parity
from jaxgp.plots.dnn2gp import by_class, evidence_sweep, surface, uncertainty_parts
from jaxgp.plots.theme import COLORS, style
from jaxgp.plots.width import phase_diagram, width_comparison, width_curve, width_spectra

__all__ = [
    "COLORS",
    "band",
    "by_class",
    "calibration",
    "confusion",
    "curve",
    "draws",
    "evidence_sweep",
    "matrix",
    "parity",
    "phase_diagram",
    "style",
    "surface",
    "uncertainty_parts",
    "width_comparison",
    "width_curve",
    "width_spectra",
]
