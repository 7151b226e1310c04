"""A chosen GP, conditioned on all of a table's rows: exactly, or through inducing points."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg

import jaxgp
from jaxgp.recipe.choice import Choice, Table

INDUCING = 2000
_TILE = 2**17  # entries of a kernel's matrix that are computed together, within the caches
_STRIP = 1024  # rows in one product or solve


class _Fit(NamedTuple):
    """For the targets that share one noise. Their mean is k(x, anchors) · coefficients."""

    coefficients: np.ndarray
    lower: np.ndarray  #: the factor of the anchors' matrix, with the noise if the fit is exact
    inner: np.ndarray | None  #: for inducing points, that of their whitened values' precision
    evidence: float  #: or with inducing points its lower bound

    def explained(self, cross: np.ndarray) -> np.ndarray:
        """The prior variance that the data takes away, (m,)."""
        features = _whitened(self.lower, cross.T)
        left = 0 if self.inner is None else _whitened(self.inner, features) ** 2
        return (features**2 - left).sum(0)


@dataclass(frozen=True)
class Solution:
    """It works in the units of the choice's `inputs` and `targets`."""

    choice: Choice
    anchors: np.ndarray
    fits: list[_Fit]

    @classmethod
    def of(cls, choice: Choice, table: Table, inducing: int | None = None) -> Self:
        x, y = choice.inputs.apply(table.x), choice.targets.apply(table.y)
        groups = zip(choice.noise, np.split(y, len(choice.noise), 1), strict=True)
        fits = [_fitted(choice, x, own, table.weights, noise, inducing) for noise, own in groups]
        return cls(choice, x[:inducing].copy(), fits)

    def __call__(self, x: np.ndarray, *, variance: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The latent mean (m, c) at a user's x; and if it is wanted, its variance by noise."""
        means, variances = [], []
        for rows in _strips(len(x), _STRIP):
            cross = _matrix(self.choice, tile := self.choice.inputs.apply(x[rows]), self.anchors)
            means.append(np.hstack([cross @ fit.coefficients for fit in self.fits]))
            explained = [
                fit.explained(cross) if variance else np.zeros(len(tile)) for fit in self.fits
            ]
            variances.append(self.choice.kernel.diag(tile)[:, None] - np.transpose(explained))
        return np.vstack(means), np.vstack(variances).clip(0)

    def posterior(self, table: Table, dtype: Any) -> Any:
        """The same GP as a posterior, on inputs that `choice.inputs` has been applied to."""
        from jaxgp.inference.calibration import Calibration  # which imports JAX

        choice, options = self.choice, dict[str, Any]()
        x, y = choice.inputs.apply(table.x), choice.targets.apply(table.y)
        if table.classifies:
            y, options["mean"] = y + choice.offsets, choice.offsets[0]
        if (table.weights != 1).any():
            options["weights"] = table.weights
        if self.fits[0].inner is not None:
            options |= {"method": "inducing", "inducing": self.anchors.astype(dtype)}
        noise = jaxgp.Gaussian(choice.noise.reshape((1, -1) if choice.noise.size > 1 else ()))
        kernel = choice.kernel.kernel(x.shape[1])
        posterior = jaxgp.condition(kernel, x.astype(dtype), y.astype(dtype), noise, **options)
        if not table.classifies:
            return posterior
        labels = jaxgp.Categorical(y.shape[1])
        calibration = Calibration(choice.variance, choice.temperature, classifier=labels)
        return type(posterior)(replace(posterior._process, calibration=calibration))


def _fitted(
    choice: Choice, x: np.ndarray, y: np.ndarray, weights: Any, noise: float, inducing: int | None
) -> _Fit:
    noises, anchors = noise / weights, x[:inducing]
    matrix = _matrix(choice, anchors, anchors)
    matrix[np.diag_indices(len(matrix))] += noises if inducing is None else _jitter(matrix)
    lower = scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    cost = weights.sum() * np.log(2 * np.pi * noise)  # twice the evidence's, for each target
    if inducing is None:
        alpha = scipy.linalg.cho_solve((lower, True), y, check_finite=False)
        cost += np.log(lower.diagonal() ** 2 / noises).sum()
        return _Fit(alpha, lower, None, -((y * alpha).sum() + y.shape[1] * cost) / 2)
    curvature, pull = np.zeros_like(lower), np.zeros((len(lower), y.shape[1]))
    for rows in _strips(len(x), _STRIP):
        roots = noises[rows, None] ** -0.5
        features = _whitened(lower, (roots * _matrix(choice, x[rows], anchors)).T)
        curvature += features @ features.T
        pull += features @ (roots * y[rows])
    inner = scipy.linalg.cholesky(curvature + np.eye(len(lower)), lower=True)
    whitened = scipy.linalg.cho_solve((inner, True), pull)
    cost += 2 * np.log(inner.diagonal()).sum() + choice.kernel.diag(x) @ (1 / noises)
    misfit = (y**2 / noises[:, None]).sum() - (pull * whitened).sum()
    evidence = -(misfit + y.shape[1] * (cost - curvature.trace())) / 2
    return _Fit(_whitened(lower, whitened, "T"), lower, inner, evidence)


def _jitter(matrix: np.ndarray) -> float:
    """Just more than rounding has taken from the eigenvalues of the inducing points' matrix."""
    values = np.linalg.eigvalsh(matrix)
    return 2 * max(-values[0], 0) + 10 * np.finfo(float).eps * values[-1]


def _strips(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _matrix(choice: Choice, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    matrix = np.empty((len(a), len(b)))
    for rows in _strips(len(a), max(64, _TILE // len(b))):
        matrix[rows] = choice.kernel(a[rows], b)
    return matrix


def _whitened(lower: np.ndarray, columns: np.ndarray, trans: str = "N") -> np.ndarray:
    return scipy.linalg.solve_triangular(lower, columns, trans, lower=True, check_finite=False)
