"""Choosing a kernel and a noise by closed-form leave-one-out. Classes are regressed on as codes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.optimize
import scipy.special

from jaxgp.data import Standardizer
from jaxgp.recipe.kernels import Candidate
from jaxgp.recipe.relevance import input_factors

TUNING_ROWS = 1000
_RELEVANCE_ROWS = 500
_NOISES = 10 ** np.arange(-6, 1.6, 0.25)  # as shares of the kernel's mean variance
_LEVELS = 12  # a column of no more values than this is discrete
_NEARLY = 1.002  # the largest noise whose squared error is within this of the least is taken


def _standardizer(values: np.ndarray, weights: np.ndarray, *, apart: bool = True) -> Standardizer:
    """To a weighted variance of 1: in each column, or unless `apart` on average."""
    mean = np.average(values, 0, weights)
    variances = np.average((values - mean) ** 2, 0, weights)
    variances = variances if apart else np.full_like(variances, variances.mean())
    constant = variances <= (1e-13 * mean) ** 2
    return Standardizer(mean, np.where(constant, np.maximum(1, abs(mean)), np.sqrt(variances)))


def _observations(rows: np.ndarray, copies: np.ndarray, inputs: int, *, labels: bool) -> np.ndarray:
    """How many observations each distinct row stands for: its copies, if chance could make them.

    That takes discrete targets. The row's inputs must also recur with other targets, or else be
    discrete in a table that is mostly copies. Any other copy tells nothing of a new row.
    """
    discrete = [len(np.unique(column)) <= _LEVELS for column in rows.T] if copies.max() > 1 else []
    if not discrete or not (labels or all(discrete[inputs:])):
        return np.ones(len(rows))
    _, places, counts = np.unique(rows[:, :inputs], False, True, True, axis=0)
    crowded = all(discrete) and copies.mean() >= 2
    return np.where(crowded | (counts[places.ravel()] > 1), copies, 1)


def _patches(x: np.ndarray, rows: int, size: int) -> np.ndarray:
    """A mask of so many rows, in groups of neighbours.

    Those are as dense as the whole table, so they show detail that scattered rows take for noise.
    """
    taken = np.full(len(x), len(x) <= rows)
    while (count := min(size, min(rows, len(x)) - taken.sum())) > 0:
        distances = np.where(taken, np.inf, ((x - x[taken.argmin()]) ** 2).sum(1))
        taken[np.argpartition(distances, count)[:count]] = True
    return taken


@dataclass(frozen=True)
class Table:
    """The distinct training rows in a shuffled order, each with the weight of all its copies.

    Attributes:
        y: (n, c): the targets, or a one-hot code for each label.
        weights: Scaled so that the median observation has 1.
        copies: How often each row was given. Weights that are all whole numbers count as copies.
        counts: The observations among those, of which one is left out at a time.
        inputs: Takes x to a mean squared norm of 1, and a regression's by its relevance.
        bias: The variance of a first layer's bias that suits those inputs.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    copies: np.ndarray
    counts: np.ndarray
    classifies: bool
    inputs: Standardizer
    bias: float = 1.0

    @classmethod
    def of(
        cls, x: Any, y: Any, weights: Any = None, classes: int = 0, *, apart: bool = True
    ) -> Self:
        """`apart` says whether x's columns have units of their own, as pixels do not."""
        y = np.eye(classes)[y] if classes else np.reshape(y, (len(x), -1))
        weights = np.ones(len(x)) if weights is None else weights
        both, places = np.unique(np.hstack([x, y], dtype=float)[weights > 0], False, True, axis=0)
        weights, order = weights[weights > 0], np.random.default_rng(0).permutation(len(both))
        copies = np.bincount(places.ravel(), None if (weights % 1).any() else weights)[order]
        counts = _observations(both[order], copies, x.shape[1], labels=bool(classes))
        weights = np.bincount(places.ravel(), weights)[order]
        weights = weights / np.median(weights / counts)
        x, y = np.split(both[order], [x.shape[1]], 1)
        inputs = _standardizer(x, weights, apart=apart)
        inputs = replace(inputs, scale=inputs.scale * x.shape[1] ** 0.5)
        if classes or not apart:
            return cls(x, y, weights, copies, counts, bool(classes), inputs)
        few = _patches(inputs.apply(x), _RELEVANCE_ROWS, 10)
        some, targets = inputs.apply(x[few]), _standardizer(y, weights).apply(y[few])
        factors = np.max([input_factors(some, one, weights[few]) for one in targets.T], 0)
        power = np.average(((inputs.apply(x) * factors) ** 2).sum(1), weights=weights) or 1.0
        inputs = replace(inputs, scale=inputs.scale * power**0.5 / factors)
        return cls(x, y, weights, copies, counts, False, inputs, float(1 / power))


@dataclass(frozen=True)
class Choice:
    """A GP of mean zero from a table's `inputs` to its `targets`.

    Attributes:
        noise: Its variance there, for each target or for all, (c,) or (1,).
        loss: What it was chosen by: a mean over the rows that were left out.
        nll: That of those rows, in the targets' own units or of their labels.
        temperature, variance: A classifier's `Calibration`, which makes logits of its outputs.
    """

    kernel: Candidate
    inputs: Standardizer
    targets: Standardizer
    noise: np.ndarray
    loss: float
    nll: float
    temperature: float | None = None
    variance: float = 1.0

    @property
    def offsets(self) -> np.ndarray:
        """(1, c): what a classifier adds to the GP, for the classes' frequencies."""
        return (self.targets.mean / self.targets.scale)[None]

    def log_chances(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """(m, classes), from its (m, classes) means and their (m, 1) variance: the probit rule."""
        assert self.temperature is not None
        mean, spread = mean + self.offsets, self.variance * variance * (1 - 1 / mean.shape[1])
        return scipy.special.log_softmax(
            mean / np.sqrt(self.temperature**2 + np.pi / 8 * spread), 1
        )


def choose(
    table: Table,
    candidates: Sequence[Candidate],
    *,
    rows: int = TUNING_ROWS,
    noise: float | None = None,
    least: float = 0.0,
) -> Choice:
    """The candidate, and the noise, with the least leave-one-out error on so many of the rows.

    Args:
        noise: The noise variance in the targets' own units, if that is known.
        least: The least noise to try, as a share of the kernel's variance.
    """
    targets = _standardizer(table.y, table.weights, apart=not table.classifies)
    some = slice(rows) if table.classifies else _patches(table.inputs.apply(table.x), rows, 40)
    by_row = "x", "y", "weights", "copies", "counts"
    few = replace(table, **{name: getattr(table, name)[some] for name in by_row})
    tried = (_tried(few, one, targets, noise, _NOISES[least <= _NOISES]) for one in candidates)
    return min(tried, key=lambda found: found[0])[1]()


def _tried(
    table: Table, kernel: Candidate, targets: Standardizer, known: Any, shares: np.ndarray
) -> tuple[float, Callable[[], Choice]]:
    """A kernel's loss at its best noise, and the function that completes its `Choice`."""
    x, y, mean_fn = table.inputs.apply(table.x), targets.apply(table.y), _mean_over(table)
    matrix = kernel(x, x)
    noises = shares * matrix.diagonal().mean()
    errors, latent = _left_out(
        matrix, y, table.weights, table.counts, noises
    )  # (noises, n, c or 1)
    squares = (errors**2).mean(2, keepdims=True) if table.classifies else errors**2
    totals = latent + noises[:, None, None]
    if known is None:
        amplitudes, losses = mean_fn(squares / totals).clip(1e-24), mean_fn(squares) + 1e-24
    else:
        amplitudes = known / targets.scale**2 / noises[:, None]
    variances = amplitudes[:, None] * totals
    nlls = mean_fn(squares / variances + np.log(2 * np.pi * variances)) / 2
    losses = np.log(losses) if known is None else 2 * nlls
    near = losses <= losses.min(0) + np.log(_NEARLY)
    best = len(noises) - 1 - near[::-1].argmax(0), np.arange(losses.shape[1])
    loss, gains = float(losses[best].mean()), np.sqrt(amplitudes[best])
    nll = float((nlls[best] + np.log(targets.scale)).sum())
    scaled = replace(targets, scale=targets.scale * gains)
    choice = Choice(kernel, table.inputs, scaled, noises[best[0]], loss, nll)
    if not table.classifies:
        return loss, lambda: choice
    k = best[0][0]
    return loss, functools.partial(_tempered, choice, table, (y - errors[k]) / gains, latent[k])


def _mean_over(table: Table) -> Callable[[np.ndarray], np.ndarray]:
    """The weighted mean over the last axis but one."""
    return functools.partial(np.matmul, table.weights / table.weights.sum())


def _left_out(
    matrix: np.ndarray, y: np.ndarray, weights: np.ndarray, counts: np.ndarray, noises: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(noises, n, c or 1): each row's errors and latent variance without one of its `counts`."""
    roots = np.sqrt(weights)[:, None]
    values, vectors = np.linalg.eigh(roots * matrix * roots.T)
    unfitted = noises / (values.clip(0)[:, None] + noises)  # of each eigenvector, by noise
    parts = unfitted[:, :, None] * (vectors.T @ (roots * y))[:, None]
    residuals = np.tensordot(vectors, parts, 1) / roots[:, None]
    spare, share = vectors**2 @ unfitted, 1 / counts[:, None]
    left = 1 - share + share * spare  # 1 less the leverage of what is taken out
    variances = noises * (vectors**2 @ (1 - unfitted)) / weights[:, None] / left
    return (residuals / left[..., None]).swapaxes(0, 1), variances.T[..., None]


def _tempered(choice: Choice, table: Table, mean: np.ndarray, variance: np.ndarray) -> Choice:
    """With the calibration that suits these predictions of the rows that were left out.

    One more row of no known class keeps the temperature above zero where none is misclassified.
    """
    mean_fn, doubt = _mean_over(table), 1 / (table.weights.sum() + 1)
    labels, unit = (1 - doubt) * table.y + doubt / table.y.shape[1], 1 / choice.targets.scale[0]
    at_fn = lambda logs: replace(
        choice, temperature=float(unit * np.exp(logs[0])), variance=float(np.exp(logs[1]))
    )
    nll_fn = lambda logs, y: -mean_fn(y * at_fn(logs).log_chances(mean, variance)).sum()
    loss_fn = lambda logs: nll_fn(logs, labels) + doubt * (logs[1] / 1.5) ** 2 / 2
    bounds = [(-6, 3), (-8, 8)]
    logs = scipy.optimize.minimize(loss_fn, [-1.5, -1.0], method="L-BFGS-B", bounds=bounds).x
    return replace(at_fn(logs), nll=float(nll_fn(logs, table.y)))
