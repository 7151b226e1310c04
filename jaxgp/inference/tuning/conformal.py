"""`conformal`: intervals and sets of labels whose coverage is guaranteed."""

from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxgp import checks, inputs
from jaxgp.errors import InputError
from jaxgp.inference.posterior import Posterior
from jaxgp.likelihoods import Categorical, Likelihood
from jaxgp.pytrees import PyTree, is_traced, under_trace

P = TypeVar("P", bound=Posterior)


def conformal(posterior: P, x: PyTree, y: Any, *, likelihood: Likelihood | None = None) -> P:
    """The posterior whose predictions' `interval(level)` and `sets(level)` have that coverage.

    This is split conformal prediction. It holds on average over rows that are exchangeable with
    these, for each target on its own, however wrong the model is. An interval is the mean plus or
    minus a multiple of the predicted standard deviation, and a set holds the labels that are
    probable enough. With under level / (1 − level) rows they are infinite, or hold every label.

    Args:
        x, y: Rows that took no part in training, stopping, tuning or calibrating.
        likelihood: Their Gaussian noise, as in `predict`, if each row has its own.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"conformal takes a posterior, but got a {type(posterior).__name__}.")
    prediction = posterior.predict(x, likelihood=likelihood)
    observed, process = prediction._observed(), posterior._process
    y = observed._targets(y, prediction.mean.shape, process.dtype)
    if isinstance(observed, Categorical) and observed.per_position:
        raise InputError(
            "conformal takes one label an example: its positions are not exchangeable."
        )
    if observed._classifies and not is_traced(y) and (np.asarray(y) % 1 > 0).any():
        raise InputError("conformal needs the true label of each row, but y holds probabilities.")
    if isinstance(observed, Categorical) and checks.is_floating(y):  # one-hot rows
        y = y.argmax(-1)
    if not under_trace(posterior, x) and _are_training_inputs(posterior, x):
        raise InputError("These are the training rows, which guarantee nothing. Hold some out.")
    calibration = replace(process.correction, scores=prediction._scores_of(y))
    return type(posterior)(replace(process, calibration=calibration))


def _are_training_inputs(posterior: Posterior, x: PyTree) -> bool:
    ours, theirs = posterior.x, posterior._inputs(x)
    if ours is None or inputs.example_shapes(ours) != inputs.example_shapes(theirs):
        return False
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, ours, theirs)))
