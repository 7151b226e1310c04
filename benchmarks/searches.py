"""A search for the prior precision that needs fewer evaluations than the peers' own tuners."""

import math
from collections.abc import Callable

import scipy.optimize

RANGE = (1.0, 100.0)


def brent(loss_fn: Callable[[float], float]) -> float:
    """The precision in `RANGE` with the least loss, to about 3%."""
    found = scipy.optimize.minimize_scalar(
        lambda log: loss_fn(math.exp(log)),
        bounds=[math.log(end) for end in RANGE],
        options={"xatol": 0.03},
    )
    return math.exp(found.x)
