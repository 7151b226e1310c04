"""What a row is, and the fixed ones. Every side imports this module, so it uses NumPy alone."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

WEIGHT_VARIANCE, BIAS_VARIANCE = 1.7, 0.1
PRIOR_PRECISION = 10.0
SIZES = {"mlp": (784, 256, 256, 10), "regressor": (8, 50, 50, 1)}
RIDGE = 0.01  #: of the gradient rows, as a share of the kernel's mean diagonal
ROUNDS, LOOP_NOISE, LENGTHSCALE = 100, 0.1, 3.0
WIDTH, ACCURACY = 256, 0.05  #: of the network whose gaps are predicted, and of sampling them
LENET = ((5, 5, 1, 6), (5, 5, 6, 16), (256, 120), (120, 84), (84, 10))
LENET_POSITIONS = (24 * 24, 8 * 8, 1, 1, 1)
PRETRAINED = ("resnet", "minilm")  #: PyTorch modules, for which jaxgp needs the extra `torch`
TORCH_BACKENDS = ("BackPackGGN", "CurvlinopsGGN", "AsdlGGN")


@dataclass(frozen=True)
class Row:
    """One piece of work.

    Attributes:
        network: "relu" or "tanh" (fully connected), "flatten", "global_avg" or "myrtle"
            (convolutional), a finite one of `SIZES`, "lenet", "drawn" for that of `layers`, one of
            `PRETRAINED`, "matern", or "script" for a whole process.
        work: A kernel: "nngp" or "ntk" for a limit, "blocks" or "mean" for a finite network. Or a
            method of `dnn2gp`.
        timed: For a posterior, which of "fit", "tune" and "predict" are inside the clock.
        use: "gradient" of a kernel-ridge loss, "slope" of a weighted sum of a kernel's entries, or
            the "gaps" of a finite network from its limits; or, made only once, "loop", "sizes" or
            "script".
        n, m: The training points, and the new ones. A kernel is between the two, if there are any.
        target, first_target: The ratio to the peer that is aimed for, warm and in a first call.
        seconds: The time that is aimed for, where there is no peer.
        settings: The peers and their settings that are tried; the fastest counts.
    """

    name: str
    network: str
    work: str
    n: int
    dtype: str = "float32"
    depth: int = 0
    equal_norms: bool = False
    timed: tuple[str, ...] = ()
    m: int = 0
    use: str = ""
    example: tuple[int, ...] = ()  #: the shape of an input, if not the usual one
    layers: tuple[tuple[int, ...], ...] = ()  #: the shapes of a drawn network's weights
    activation: str = "relu"  #: of a finite network
    target: float | None = None
    first_target: float | None = None
    seconds: float | None = None
    settings: tuple[dict, ...] = ()

    @property
    def once(self) -> bool:
        return self.use in ("loop", "sizes", "script")

    @property
    def outputs(self) -> int:
        """Of a finite network. One is for regression, and more are for classes."""
        return {"minilm": 2, "resnet": 10}.get(self.network) or self.shapes()[-1][-1]

    def inputs(self) -> np.ndarray:
        """The n training points, and then the m new ones."""
        if self.network == "minilm":
            return np.random.default_rng(0).integers(1000, 30_000, (self.n + self.m, 32))
        flat = {"relu": 784, "tanh": 784, "matern": 8} | {name: SIZES[name][0] for name in SIZES}
        shape = (flat[self.network],) if self.network in flat else (28, 28, 1)
        shape = {"myrtle": (32, 32, 3), "resnet": (64, 64, 3)}.get(self.network, shape)
        x = np.random.default_rng(0).standard_normal((self.n + self.m, *(self.example or shape)))
        if self.equal_norms:
            x *= 28 / np.linalg.norm(x, axis=1, keepdims=True)
        return x.astype(self.dtype)

    def sides(self) -> tuple[np.ndarray, np.ndarray | None]:
        """A kernel's two arguments."""
        x = self.inputs()
        return x[: self.n], x[self.n :] if self.m else None

    def targets(self) -> np.ndarray:
        """Labels; or noise of variance 1, which for the regressor is on its own outputs."""
        rng = np.random.default_rng(2)
        if self.outputs > 1:
            return rng.integers(self.outputs, size=self.n)
        if self.network != "regressor":
            return rng.standard_normal((self.n, 1), self.dtype)
        *hidden, (kernel, bias) = self.weights()
        x = self.inputs()[: self.n]
        for weights, biases in hidden:
            x = np.maximum(x @ weights + biases, 0)
        return x @ kernel + bias + rng.standard_normal((self.n, 1), self.dtype)

    def ridge_problem(self) -> tuple[np.ndarray, ...]:
        """The support points and their one-hot labels; then the same of the targets."""
        y = np.eye(10, dtype=self.dtype)[np.arange(self.n + self.m) % 10] - 0.1
        x = self.inputs()
        return x[: self.n], y[: self.n], x[self.n :], y[self.n :]

    def growing_data(self) -> tuple[np.ndarray, ...]:
        """Inputs and targets, of which the last `ROUNDS` come one at a time; and the candidates."""
        x, candidates = np.split(self.inputs(), [self.n])
        return x, np.sin(x).sum(1, keepdims=True), candidates

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of each layer's weights in a finite network."""
        if self.network in SIZES:
            return tuple(itertools.pairwise(SIZES[self.network]))
        return self.layers or LENET

    def weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The kernel and bias of each layer of a finite network."""
        rng = np.random.default_rng(1)
        return [
            (
                rng.normal(0, math.sqrt(2 / math.prod(shape[:-1])), shape).astype(self.dtype),
                rng.normal(0, 0.1, shape[-1]).astype(self.dtype),
            )
            for shape in self.shapes()
        ]

    def compared(self, points: int = 0) -> np.ndarray:
        """Those of so many points, or of the new ones, whose results are compared."""
        count = 2 if self.network == "resnet" else 12
        return np.linspace(0, (points or self.m) - 1, count).astype(int)


def same_curvature(row: Row) -> tuple[str, ...]:
    """The backends of laplace-torch that fit the same approximation as jaxgp; the last is quick."""
    if row.work != "kronecker" or (row.network not in PRETRAINED and len(row.shapes()[0]) == 2):
        return TORCH_BACKENDS
    # BackPACK has other factors for a convolution, and ASDL for a dense layer on a sequence.
    return ("CurvlinopsGGN",) if row.network == "minilm" else ("CurvlinopsGGN", "AsdlGGN")


def neighbours(row: Row, settings: tuple[dict, ...]) -> tuple[dict, ...]:
    """These settings, and the Laplace libraries' with other backends, batch sizes and threads."""
    found = list(settings)
    backends = same_curvature(row) if "fit" in row.timed else TORCH_BACKENDS
    for setting in (s for s in settings if s["peer"] in ("laplace-torch", "laplax")):
        variants = [setting]
        if "backend" in setting:
            found.append(setting | {"threads": 1})
            variants = [setting | {"backend": name} for name in backends]
        sizes = [max(1, int(setting["batch"] * factor)) for factor in (0.25, 1, 4, 16)]
        found += [variant | {"batch": size} for variant in variants for size in sizes]
    return tuple(setting for k, setting in enumerate(found) if setting not in found[:k])


def tangents(*batch_sizes: int, **others: int) -> tuple[dict, ...]:
    """neural-tangents with each size for `nt.batch`, where 0 is no batching."""
    return tuple({"peer": "neural-tangents", "batch": size, **others} for size in batch_sizes)


def laplace_torch(backend: str, *batch_sizes: int, **others: object) -> tuple[dict, ...]:
    return tuple(
        {"peer": "laplace-torch", "backend": backend, "batch": size, **others}
        for size in batch_sizes
    )


def _laplax(*batch_sizes: int, **others: object) -> tuple[dict, ...]:
    return tuple({"peer": "laplax", "batch": size, **others} for size in batch_sizes)


def _phases(network: str, method: str, n: int, m: int, fit: tuple, predict: tuple) -> list[Row]:
    """A row for the fit and one for m predictions, each from its target and settings."""
    phases = {"fit": (0, *fit), "predict": (m, *predict)}
    return [
        Row(f"{network}-{method}-{phase}", network, method, n, timed=(phase,), m=m, target=target,
            settings=settings)
        for phase, (m, target, settings) in phases.items()
    ]  # fmt: skip


_EVERYTHING = ("fit", "tune", "predict")
_LOOP = {"n": 200 + ROUNDS, "m": 200, "dtype": "float64", "use": "loop"}

# fmt: off
ROWS = [
    Row("readme", "script", "", 0, "float64", use="script"),
    Row("three-gps", "script", "", 0, "float64", use="script"),
    Row("wine", "script", "", 0, "float64", use="script", seconds=10),
    Row("wine-again", "script", "", 0, "float64", use="script"),
    *(
        Row(f"estimator-{call}-{task}", "script", "", 0, use="script", seconds=seconds)
        for call, seconds in (("first", 5), ("again", 1))
        for task in ("regressor", "classifier")
    ),
    Row("loop-dnn2gp", "regressor", "function", **_LOOP),
    *(
        Row(f"loop-matern-{n}", "matern", "", **_LOOP | {"n": n + ROUNDS}, target=1,
            settings=({"peer": "botorch"}, {"peer": "botorch", "threads": 1}))
        for n in (200, 1000)
    ),
    Row("loop-matern-tuned", "matern", "", **_LOOP, timed=("tune",)),
    Row("sizes", "regressor", "function", 200, "float64", m=500, use="sizes"),
    *(
        Row(f"gradient-{name}", network, "ntk", n, depth=depth, m=m, use="gradient",
            example=(8, 8, 3), target=2, first_target=1, settings=tangents(0))
        for name, network, depth, n, m in (
            ("flattened", "flatten", 3, 100, 1000),
            ("myrtle", "myrtle", 4, 40, 100),  # the peer keeps every layer of every pair
        )
    ),
    Row("relu-equal-norms", "relu", "ntk", 4000, "float64", 100, True, target=25,
        settings=tangents(0)),
    *(
        Row(f"tanh-{dtype}", "tanh", "nngp", 500, dtype, 3, target=100, settings=tangents(*sizes))
        for dtype, sizes in (("float32", (50, 0)), ("float64", (0, 50)))
    ),
    Row("conv-flattened", "flatten", "ntk", 200, depth=3, target=8, settings=tangents(20, 0)),
    Row("conv-pooled", "global_avg", "ntk", 16, depth=3, target=8, settings=tangents(0, 4)),
    Row("myrtle-5", "myrtle", "ntk", 8, depth=4, target=10, settings=tangents(2, 4)),
    Row("finite-width", "relu", "", 100, depth=10, use="gaps", target=50,
        settings=({"peer": "sampling"},)),
    Row("lenet-blocks", "lenet", "blocks", 200, target=2,
        settings=tangents(0, implementation=3) + tangents(0, implementation=1)),
    Row("mlp-function", "mlp", "function", 250, timed=("fit", "predict"), m=200, target=100,
        settings=laplace_torch("AsdlGGN", 125)),
    *_phases("resnet", "kronecker", 100, m=6,
             fit=(1.5, laplace_torch("AsdlGGN", 50)), predict=(20, laplace_torch("AsdlGGN", 1))),
    *_phases("minilm", "kronecker", 500, m=200,
             fit=(1.5, laplace_torch("CurvlinopsGGN", 25, 50)),
             predict=(20, laplace_torch("CurvlinopsGGN", 2))),
    Row("full", "regressor", "full", 10_000, timed=_EVERYTHING, m=1000, target=5,
        settings=_laplax(4, tuner="own") + laplace_torch("BackPackGGN", 1000, tuner="own")),
    Row("full-brent", "regressor", "full", 10_000, timed=_EVERYTHING, m=1000, target=3,
        settings=laplace_torch("BackPackGGN", 1000, tuner="brent") + _laplax(4, tuner="brent")),
]
# fmt: on
