"""What is measured. Both sides import this module, so it uses NumPy alone."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

WEIGHT_VARIANCE, BIAS_VARIANCE = 1.7, 0.1
MLP_SIZES = (784, 256, 256, 10)


@dataclass(frozen=True)
class Row:
    """One piece of work.

    Attributes:
        network: "relu" or "tanh" (fully connected), "flatten" or "global_avg" (convolutional), or
            the finite "mlp" or "lenet".
        kernel: "nngp" or "ntk" for a limit; "blocks" or "mean" for a finite network.
        target: The ratio to the peer that is aimed for.
        settings: The peer's settings that are tried; its fastest counts. Each is a batch size for
            `nt.batch` (0 for none) and, for a finite network, an `implementation`.
    """

    name: str
    network: str
    kernel: str
    n: int
    dtype: str = "float32"
    depth: int = 0
    equal_norms: bool = False
    target: float | None = None
    settings: tuple[tuple[int, int], ...] = ((0, 0),)

    def inputs(self) -> np.ndarray:
        shape = (784,) if self.network in ("relu", "tanh", "mlp") else (28, 28, 1)
        x = np.random.default_rng(0).standard_normal((self.n, *shape))
        if self.equal_norms:
            x *= 28 / np.linalg.norm(x, axis=1, keepdims=True)
        return x.astype(self.dtype)

    def weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The kernel and bias of each layer of a finite network."""
        lenet = [(5, 5, 1, 6), (5, 5, 6, 16), (256, 120), (120, 84), (84, 10)]
        rng = np.random.default_rng(1)
        return [
            (
                rng.normal(0, math.sqrt(2 / math.prod(shape[:-1])), shape).astype(self.dtype),
                rng.normal(0, 0.1, shape[-1]).astype(self.dtype),
            )
            for shape in (lenet if self.network == "lenet" else itertools.pairwise(MLP_SIZES))
        ]

    def product_flops(self) -> float | None:
        """Operations in the matrix products over pairs, on one triangle; None if there are none."""
        if self.network in ("relu", "tanh"):
            return self.n**2 * 784
        if self.network in ("flatten", "global_avg"):
            return None
        shapes = [kernel.shape for kernel, _ in self.weights()]
        dense = [shape for shape in shapes if len(shape) == 2]
        # The last layer's output factor is the identity, and needs no product.
        by_output = sum(units for _, units in dense[:-1]) + sum(
            math.prod(shape) + shape[-1] for shape in shapes if len(shape) > 2
        )
        outputs = 100 if self.kernel == "blocks" else 10
        return self.n**2 * (sum(fan_in for fan_in, _ in dense) + outputs * by_output)

    def compared(self) -> np.ndarray:
        """The points whose covariances are compared: a dozen, from the first to the last."""
        return np.linspace(0, self.n - 1, 12).astype(int)


def _batches(*sizes: int) -> tuple[tuple[int, int], ...]:
    return tuple((size, 0) for size in sizes)


ROWS = [
    *(
        Row(
            f"relu-{kernel}-{dtype}",
            "relu",
            kernel,
            4000,
            dtype,
            10,
            False,
            target,
            _batches(0, 1000),
        )
        for dtype, target in (("float32", 15), ("float64", 8))
        for kernel in ("nngp", "ntk")
    ),
    Row("relu-equal-norms", "relu", "ntk", 4000, "float64", 100, True, 25),
    *(
        Row(f"tanh-{dtype}", "tanh", "nngp", 500, dtype, 3, False, 100, _batches(0, 50))
        for dtype in ("float32", "float64")
    ),
    Row("conv-flattened", "flatten", "ntk", 200, depth=3, target=8, settings=_batches(0, 20)),
    Row("conv-pooled", "global_avg", "ntk", 16, depth=3, target=8, settings=_batches(0, 4)),
    Row("mlp-blocks", "mlp", "blocks", 500, target=4, settings=((0, 3), (100, 3))),
    Row("mlp-mean", "mlp", "mean", 2000, target=4, settings=((0, 3), (500, 3))),
    Row("lenet-blocks", "lenet", "blocks", 200, target=2, settings=((0, 1), (0, 3))),
    Row("mlp-mean-10000", "mlp", "mean", 10_000, settings=()),
]


def tanh_reference(x: np.ndarray, depth: int) -> np.ndarray:
    """The tanh NNGP of a few points by a fine 2-D trapezoid rule, good to rounding error."""
    z = np.linspace(-9, 9, 241)
    weights = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
    x = x.astype(float)
    k = WEIGHT_VARIANCE * x @ x.T / x.shape[1] + BIAS_VARIANCE
    for _ in range(depth):
        s = np.sqrt(np.diag(k))
        rho = np.clip(k / np.outer(s, s), -1, 1)[..., None, None]
        v = s[:, None, None] * (rho * z[:, None] + np.sqrt(1 - rho**2) * z)
        mean = np.einsum("ia,ijab,b->ij", weights * np.tanh(s[:, None] * z), np.tanh(v), weights)
        k = WEIGHT_VARIANCE * mean + BIAS_VARIANCE
    return k
