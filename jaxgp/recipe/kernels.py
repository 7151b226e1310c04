"""The kernels to choose among. Their inputs are centred, and have a mean squared norm of 1."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

import jaxgp


class Candidate(Protocol):
    """A kernel whose variance on such inputs is near 1."""

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray: ...

    def diag(self, a: np.ndarray) -> np.ndarray: ...

    def kernel(self, inputs: int) -> Any:
        """The same as a jaxgp kernel, for so many inputs."""


def directions(x: np.ndarray, bias: float) -> tuple[np.ndarray, np.ndarray]:
    """The norms and unit vectors of the rows, each with one more input that stands for a bias."""
    rows = np.hstack([x, np.full((len(x), 1), bias**0.5)])
    norms = np.linalg.norm(rows, axis=1)
    return norms, rows / norms[:, None]


def rectified(cosines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cosines after a wide ReLU layer, and their slopes in those before."""
    cosines = np.where(cosines > 1 - 1e-14, 1, cosines.clip(-1))  # a cusp would magnify rounding
    slopes = np.arccos(-cosines) / np.pi
    return np.sqrt(1 - cosines**2) / np.pi + slopes * cosines, slopes


@dataclass(frozen=True)
class Relu:
    """The "nngp" or "ntk" of a ReLU network with so many hidden layers and a first bias."""

    limit: str
    depth: int
    bias: float

    @property
    def _gain(self) -> float:
        return 1 / (1 + self.bias) / (1 + self.depth * (self.limit == "ntk"))

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        (rows, u), (columns, v) = directions(a, self.bias), directions(b, self.bias)
        cosines = tangent = u @ v.T
        for _ in range(self.depth):
            cosines, slopes = rectified(cosines)
            tangent = tangent * slopes + cosines if self.limit == "ntk" else cosines
        return tangent * np.outer(self._gain * rows, columns)

    def diag(self, a: np.ndarray) -> np.ndarray:
        return ((a**2).sum(1) + self.bias) / (1 + self.bias)

    def kernel(self, inputs: int) -> Any:
        weights = np.r_[inputs, np.full(self.depth - 1, 2), 2 * self._gain]
        biases = np.r_[self.bias, np.zeros(self.depth)]
        limit_fn = jaxgp.ntk_kernel if self.limit == "ntk" else jaxgp.nngp_kernel
        return limit_fn(jaxgp.MLP((1,) * self.depth), weight_variance=weights, bias_variance=biases)


@dataclass(frozen=True)
class Rbf:
    lengthscale: float

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        squares = (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T
        return np.exp(squares.clip(0) * (-0.5 / self.lengthscale**2))

    def diag(self, a: np.ndarray) -> np.ndarray:
        return np.ones(len(a))

    def kernel(self, inputs: int) -> Any:
        return jaxgp.RBF(self.lengthscale)


@dataclass(frozen=True)
class Given:
    """Any of jaxgp's scalar kernels, which computes in the floating type `dtype`."""

    given: Any
    dtype: Any

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(self.given(a.astype(self.dtype), b.astype(self.dtype)), float)

    def diag(self, a: np.ndarray) -> np.ndarray:
        return np.asarray(self.given.diag(a.astype(self.dtype)), float)

    def kernel(self, inputs: int) -> Any:
        return self.given


def usual(name: str, bias: float) -> list[Candidate]:
    """The candidates of "nngp", "ntk" or "rbf"."""
    if name == "rbf":
        return [Rbf(2.0**power) for power in range(-4, 5)]
    return [Relu(name, depth, bias) for depth in (1, 3)]
