"""What becomes of a result that rounding has moved: it is passed, warned of, or refused.

Each row of a result has a *doubt*: its estimated error, as a multiple of the error that is trusted.
That is 2% of a variance, or a tenth of a standard deviation for a mean. A doubt above 1 draws a
warning. One above `GROSS` raises; under a trace, where nothing can, it makes the row NaN.
"""

import warnings
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.errors import NumericalError, PrecisionWarning
from jaxgp.linalg.factor import TRUSTED_ERROR
from jaxgp.pytrees import is_traced

GROSS = 5
_WIDER = 'or use float64: jax.config.update("jax_enable_x64", True).'


class Fault(NamedTuple):
    """One way in which rounding spoils a result, and what to do about it."""

    cause: str
    remedy: str

    def report(self, doubts: Array | np.ndarray, *, refuse: bool = True) -> None:
        """Raise or warn, if the doubts are concrete and call for it."""
        if is_traced(doubts):
            return
        values, cause = np.asarray(doubts), self.cause.format(doubts.dtype)
        if refuse and (lost := np.flatnonzero(values > GROSS)).size:
            rows = f" That is so in {lost.size} of {values.size} rows, first in row {lost[0]}."
            raise NumericalError(f"{cause}{rows * (values.size > 1)} {self.remedy}")
        if (values > 1).any():
            warnings.warn(f"{cause} {self.remedy}", PrecisionWarning, stacklevel=4)


MEANS = Fault(
    "Some means are moved by rounding at {} precision, by over a tenth of a standard deviation.",
    f"Subtract their means from y and x, raise the noise variance, {_WIDER}",
)
VARIANCES = Fault(
    "Some variances are so small a part of the prior's that {} precision cannot resolve them.",
    f"Standardise x, raise the noise variance, predict with variance=False, {_WIDER}",
)
REMOVALS = Fault(
    "Some rows are fitted so closely that {} precision spoils what is left without them.",
    f"Raise the noise variance or the prior precision, {_WIDER}",
)


def variance_doubts(variances: Array, errors: Array) -> Array:
    """(m,), from the (m, c) variances and their rounding errors."""
    return jnp.where(errors > 0, errors / (TRUSTED_ERROR * jnp.maximum(variances, 0)), 0).max(1)


def unless_gross(doubts: Array, rows: Array) -> Array:
    """`rows`, with NaN in those whose doubt is gross."""
    return jnp.where(doubts.reshape(-1, *[1] * (rows.ndim - 1)) > GROSS, jnp.nan, rows)
