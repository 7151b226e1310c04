"""Scores of predictions against held-out targets, public as `jaxgp.metrics`.

Every score is a scalar and works under `jit`. `nll` and `coverage` need a predictive
distribution, so they take a prediction. The others also take a plain array of means or of class
probabilities, which lets an ensemble or another library be scored by the same code.

Probabilities with one entry for each target are read as P(y = 1). Otherwise their last axis
runs over the classes and the targets are integer labels. With a label for each token or pixel, a
score is over all the labels but those that the prediction's likelihood ignores.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgp import checks, frames
from jaxgp.compiling import compiled, compiled_with
from jaxgp.errors import InputError
from jaxgp.likelihoods import Bernoulli, Categorical, Heteroscedastic
from jaxgp.likelihoods.counts import Counts
from jaxgp.pytrees import is_local

__all__ = ["accuracy", "auroc", "brier", "coverage", "ece", "nll", "rmse"]


def nll(prediction: Any, y: ArrayLike) -> Array:
    """Mean negative log predictive density of an example, or of each class label, in nats."""
    log_probs, likelihood = prediction.log_prob(y), getattr(prediction, "likelihood", None)
    if not isinstance(likelihood, Categorical):
        return -jnp.mean(log_probs)
    targets = likelihood._targets(y, prediction.mean.shape, prediction.mean.dtype)
    return -log_probs.sum() / likelihood._observed(targets).sum()


def rmse(prediction: Any, y: ArrayLike) -> Array:
    """Root mean squared error of the latent mean, over all examples and outputs."""
    mean = _finite("prediction", prediction.mean if _is_prediction(prediction) else prediction)
    if isinstance(likelihood := getattr(prediction, "likelihood", None), Heteroscedastic):
        mean = likelihood._shaped(likelihood._halves(mean.reshape(len(mean), -1))[0], mean.shape)
    y = _shaped_like(mean, _aligned(prediction, y))
    _refuse_whole_targets(prediction, y, "rmse scores the mean of the logit or log rate")
    return jnp.sqrt(jnp.mean((mean - y) ** 2))


def coverage(prediction: Any, y: ArrayLike, level: float = 0.95) -> Array:
    """Share of y inside `prediction.interval(level)`, where that is an interval for y."""
    lower, upper = prediction.interval(level)
    y = _shaped_like(lower, _aligned(prediction, y))
    if getattr(prediction, "_scores", None) is None or prediction.likelihood._classifies:
        _refuse_whole_targets(
            prediction, y, "coverage scores the interval of a probability or rate"
        )
    return jnp.mean((lower <= y) & (y <= upper), dtype=lower.dtype)


def accuracy(prediction: Any, y: ArrayLike) -> Array:
    """Share of the labels that are the most probable class. Logits will do, one for each class."""
    return _accuracy(*_class_table(prediction, y))


@compiled
def _accuracy(scores: Array, labels: Array, counted: Array) -> Array:
    return jnp.mean(scores.argmax(axis=1) == labels, dtype=scores.dtype, where=counted)


def brier(prediction: Any, y: ArrayLike) -> Array:
    """Mean of Σₖ (πₖ − [y = k])². For two classes it is half that, the usual (π₁ − y)²."""
    return _brier(*_probability_table(prediction, y))


@compiled
def _brier(probabilities: Array, labels: Array, counted: Array) -> Array:
    classes = probabilities.shape[1]
    errors = probabilities - jax.nn.one_hot(labels, classes, dtype=probabilities.dtype)
    return jnp.mean(jnp.sum(errors**2, axis=1), where=counted) / (2 if classes == 2 else 1)


def ece(prediction: Any, y: ArrayLike, bins: int = 15) -> Array:
    """Expected calibration error of the most probable class.

    Examples are grouped by confidence into `bins` equal intervals (a, b] of (0, 1]. The score
    is |accuracy − mean confidence| in each, weighted by the interval's share of the examples.
    """
    if bins < 1:
        raise InputError(f"bins must be at least 1; got {bins}.")
    return _ece(*_probability_table(prediction, y), bins)


@compiled_with(static_argnums=3)
def _ece(probabilities: Array, labels: Array, counted: Array, bins: int) -> Array:
    confidence = probabilities.max(axis=1)
    excess = jnp.where(counted, confidence - (probabilities.argmax(axis=1) == labels), 0)
    interval = jnp.clip(jnp.ceil(confidence * bins).astype(int) - 1, 0, bins - 1)
    return jnp.abs(jax.ops.segment_sum(excess, interval, bins)).sum() / counted.sum()


def auroc(familiar: ArrayLike, unfamiliar: ArrayLike) -> Array:
    """Area under the ROC curve for telling unfamiliar inputs by a higher uncertainty score.

    It is the probability that a random `unfamiliar` score exceeds a random `familiar` one,
    with ties counted as a half. Sorting makes the cost m log m.
    """
    return _auroc(_finite("familiar", familiar), _finite("unfamiliar", unfamiliar))


@compiled
def _auroc(low: Array, high: Array) -> Array:
    low = jnp.sort(low.ravel())
    below = jnp.searchsorted(low, high, side="left") + jnp.searchsorted(low, high, side="right")
    return jnp.mean(below, dtype=low.dtype) / (2 * len(low))


def _is_prediction(value: Any) -> bool:
    return hasattr(value, "log_prob")


def _refuse_whole_targets(prediction: Any, y: Array, scored: str) -> None:
    """A simulation's true rates or logits can be scored, but labels and counts cannot."""
    likelihood = getattr(prediction, "likelihood", None)
    if isinstance(likelihood, Bernoulli | Counts) and checks.known_false((y % 1).any()):
        raise InputError(f"{scored}, but y holds labels or counts. Score those with nll.")


def _aligned(prediction: Any, y: Any) -> Any:
    """Targets in a data frame, in the order of the prediction's own columns."""
    columns = getattr(getattr(prediction, "likelihood", None), "columns", None)
    return frames.aligned("y", y, columns or frames.columns_of(prediction))


def _arrays(values: Any) -> Any:
    """NumPy where that will do, since it compiles nothing."""
    return np if isinstance(values, np.ndarray) or is_local(values) else jnp


def _finite(name: str, values: Any) -> Array:
    """`values` as a floating array, refused if it is empty or not finite."""
    values = checks.as_array(name, values)
    if values.size == 0:
        raise InputError(f"{name} is empty; a score needs at least one example.")
    checks.require_finite(name, values)
    return _arrays(values).asarray(values, jnp.result_type(values, float))


def _shaped_like(reference: Array, y: ArrayLike) -> Array:
    """`y` in the shape of `reference`. The two may differ only in axes of length one."""
    y = _finite("y", y)
    if y.squeeze().shape != reference.squeeze().shape:
        raise InputError(f"y has shape {y.shape}, but the prediction has {reference.shape}.")
    return y.reshape(reference.shape)


def _counted(prediction: Any, labels: Array) -> Array:
    """Whether each label is scored: all are but those that the likelihood ignores."""
    ignore = getattr(getattr(prediction, "likelihood", None), "ignore", None)
    return _arrays(labels).ones(labels.shape, bool) if ignore is None else labels != ignore


def _class_table(prediction: Any, y: ArrayLike) -> tuple[Array, Array, Array]:
    """Scores (m, classes), integer labels (m,), and whether each of those counts."""
    given = prediction.probabilities if _is_prediction(prediction) else prediction
    scores, y = _finite("prediction", given), _finite("y", _aligned(prediction, y))
    one_of_many = isinstance(getattr(prediction, "likelihood", None), Categorical)
    if one_of_many and y.shape == scores.shape:
        if checks.known_false((y % 1 == 0).all() & (y.sum(-1) == 1).all()):
            raise InputError("y must hold labels or one-hot rows. Score soft labels with nll.")
        y = y.argmax(-1)
    if scores.size == y.size and not one_of_many:
        scores = _arrays(scores).stack([1 - scores, scores], axis=-1)
    labels, classes = _shaped_like(scores[..., 0], y).ravel(), scores.shape[-1]
    counted = _counted(prediction, labels)
    labels = labels * counted
    if checks.known_false(((labels >= 0) & (labels < classes) & (labels % 1 == 0)).all()):
        raise InputError(f"y must hold integer labels from 0 to {classes - 1}.")
    return scores.reshape(-1, classes), labels.astype(int), counted


def _probability_table(prediction: Any, y: ArrayLike) -> tuple[Array, Array, Array]:
    """`_class_table`, for a score that needs probabilities and cannot take logits."""
    table, labels, counted = _class_table(prediction, y)
    # The slack admits probabilities that were computed or stored in half precision.
    if checks.known_false(
        (table >= -1e-2).all() & (abs(table.sum(axis=1, dtype=np.float32) - 1) <= 1e-2).all()
    ):
        raise InputError(
            "prediction must hold probabilities, between 0 and 1 and summing to 1 over the "
            "classes; apply softmax or sigmoid to logits first."
        )
    return table, labels, counted
