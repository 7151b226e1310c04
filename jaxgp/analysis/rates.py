"""The power of the width at which an error falls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgp import checks
from jaxgp.errors import InputError


class Rate(NamedTuple):
    """error ≈ constant × width^exponent, with the standard error of the exponent."""

    exponent: float
    standard_error: float
    constant: float


def convergence_rate(widths: Sequence[int] | np.ndarray, errors: Any) -> Rate:
    """The least-squares line through log error against log width.

    `errors` is (widths,) or (widths, seeds). The standard error comes from the scatter about the
    line, so it counts curvature as well as noise. Whatever the points cannot settle is NaN: the
    line with one width or an error of zero, and its uncertainty with two points.
    """
    sizes, errors = (np.asarray(a, float) for a in (widths, errors))
    checks.require_positive("widths", sizes)
    checks.require_positive("errors", errors, zero=True)
    if sizes.ndim != 1 or errors.shape[:1] != sizes.shape:
        raise InputError(
            f"errors must have a row for each width, but has shape {errors.shape} where widths has "
            f"shape {sizes.shape}."
        )
    if len(set(sizes)) < 2 or not errors.all():
        return Rate(np.nan, np.nan, np.nan)
    u, v = np.repeat(np.log(sizes), errors[0].size), np.log(errors).ravel()
    slope, intercept = np.polyfit(u, v, 1)
    scatter = np.sum((v - slope * u - intercept) ** 2) / (len(u) - 2) if len(u) > 2 else np.nan
    return Rate(float(slope), float(np.sqrt(scatter / len(u) / u.var())), float(np.exp(intercept)))


def as_widths(widths: Any) -> list[int]:
    """A non-empty list of positive whole numbers."""
    if np.ndim(widths) != 1 or len(widths) == 0:
        raise InputError(f"widths must be a list such as (16, 64, 256), but is {widths!r}.")
    return [checks.require_count("each of widths", width) for width in np.asarray(widths).tolist()]
