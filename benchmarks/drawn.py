"""Rows whose shapes are drawn by a seed. Every side imports this module, so it uses NumPy alone.

Each range is cut into as many parts as a kind has shapes, equal on a log scale, and each part is
drawn from once. Choices are dealt out evenly. So every seed reaches both ends of every range.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from rows import ROWS, Row, laplace_torch, same_curvature, tangents

SHAPES = 6  #: of each kind
DTYPES = ["float32", "float64"]


def _draws(rng: np.random.Generator, **spans: tuple[int, int] | list) -> Iterator[dict]:
    """For each shape, a whole number from each range and an item of each list."""

    def column(span):
        if isinstance(span, list):
            return [span[k % len(span)] for k in rng.permutation(SHAPES)]
        low, high = span
        shares = (rng.permutation(SHAPES) + rng.random(SHAPES)) / SHAPES
        return [int(low * ((high + 1) / low) ** share) for share in shares]

    for values in zip(*map(column, spans.values()), strict=True):
        yield dict(zip(spans, values, strict=True))


def _sides(draw: dict, parts: int, scale: float = 1) -> tuple[int, int, int]:
    """n; m, or 0 if square; and a size for `nt.batch`, to whose multiples both are rounded down.

    The shorter side has so many `parts`. They are few, since each pair of batches is compiled.
    """
    sides = [int(draw[side] * scale) for side in ("n" if draw["square"] else "nm")]
    batch = min(sides) // parts
    n, m, *_ = *(side - side % batch for side in sides), 0
    if n == m:  # by rounding
        m += batch if m < 1500 * scale else -batch
    return n, m, batch


def _limits(rng: np.random.Generator, use: str = "") -> Iterator[Row]:
    ranges = {"n": (600, 2500), "m": (600, 2500), "inputs": (8, 800), "depth": (2, 9)}
    for draw in _draws(rng, **ranges, work=["nngp", "ntk"], dtype=DTYPES, square=[True, False]):
        n, m, batch = _sides(draw, 2)
        yield Row(
            "", "relu", draw["work"], n, draw["dtype"], draw["depth"], m=m, use=use,
            example=(draw["inputs"],), settings=tangents(0, batch),
        )  # fmt: skip


def _mlp(draw: dict) -> dict:
    sizes = draw["inputs"], *[draw["width"]] * draw["depth"], draw["outputs"]
    return {"example": sizes[:1], "layers": tuple(itertools.pairwise(sizes))}


def _convolutional(draw: dict) -> dict:
    """Two unpadded convolutions, each with max pooling, and a dense hidden layer."""
    size, colours, channels = draw["filter"], draw["colours"], draw["channels"]
    last = draw["last_side"]
    side = 2 * (2 * last + size - 1) + size - 1
    filters = (size, size, colours, channels), (size, size, channels, 2 * channels)
    dense = itertools.pairwise((2 * channels * last**2, draw["width"], draw["outputs"]))
    return {"example": (side, side, colours), "layers": (*filters, *dense)}


def _kernels(rng: np.random.Generator) -> Iterator[Row]:
    ranges = {"n": (400, 2000), "m": (400, 2000), "inputs": (8, 800), "width": (32, 512)}
    ranges |= {"depth": (1, 4), "outputs": (1, 12), "activation": ["relu", "tanh", "gelu"]}
    for draw in _draws(rng, **ranges, work=["mean", "blocks"], dtype=DTYPES, square=[True, False]):
        n, m, batch = _sides(draw, 3, draw["outputs"] ** -0.5 if draw["work"] == "blocks" else 1)
        yield Row(
            "", "drawn", draw["work"], n, draw["dtype"], m=m, activation=draw["activation"],
            settings=tangents(0, batch, implementation=3), **_mlp(draw),
        )  # fmt: skip


def _posteriors(rng: np.random.Generator, phase: str, **ranges: tuple[int, int]) -> Iterator[Row]:
    """Four MLPs and two convolutional networks. The second kind has a quarter of the rows."""
    ranges |= {"inputs": (8, 800), "depth": (1, 4), "outputs": (1, 12), "dtype": DTYPES}
    ranges |= {"filter": [3, 5], "colours": [1, 3], "channels": (4, 12), "last_side": (2, 5)}
    models = list(itertools.product([_mlp, _mlp, _convolutional], ["kronecker", "diagonal"]))
    for draw in _draws(rng, **ranges, model=models):
        shape_fn, method = draw["model"]
        n = draw["n"] // (1 if shape_fn is _mlp else 4)
        row = Row("", "drawn", method, n, draw["dtype"], timed=(phase,), **shape_fn(draw))
        if phase == "fit":
            # Curvlinops fits far more slowly than either of the others.
            backends = [name for name in same_curvature(row) if name != "CurvlinopsGGN"]
            batches = (500, 2000, 8000) if shape_fn is _mlp else (100, 400, 1600)
            settings = sum((laplace_torch(name, *batches) for name in backends), ())
        else:
            row = replace(row, m=draw["m"])
            settings = laplace_torch("CurvlinopsGGN", 4, 16) + laplace_torch("AsdlGGN", 8, 32, 200)
        yield replace(row, settings=settings)


KINDS = {
    "limits": _limits,
    "gradients": lambda rng: _limits(rng, "slope"),
    "kernels": _kernels,
    "fits": lambda rng: _posteriors(rng, "fit", n=(2000, 20_000), width=(32, 512)),
    "predictions": lambda rng: _posteriors(
        rng, "predict", n=(400, 800), m=(50, 200), width=(32, 128)
    ),
}

_MLP = _mlp({"inputs": 100, "width": 128, "depth": 2, "outputs": 10})
USUAL = [
    Row("limits", "relu", "ntk", 1000, depth=5, example=(100,)),
    Row("gradients", "relu", "ntk", 1000, depth=5, example=(100,), use="slope"),
    Row("kernels", "drawn", "mean", 1000, **_MLP),
    Row("fits", "drawn", "kronecker", 10_000, timed=("fit",), **_MLP),
    Row("predictions", "drawn", "kronecker", 1000, timed=("predict",), m=10_000, **_MLP),
]  #: whose memory is compared with that at ten times the points


def drawn(kind: str, seed: int) -> list[Row]:
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    return [replace(row, name=f"{kind}-{k}@{seed}") for k, row in enumerate(KINDS[kind](rng))]


def tenfold(row: Row) -> Row:
    return replace(row, name=f"{row.name}-tenfold", n=10 * row.n, m=10 * row.m)


def named(name: str) -> Row:
    """A fixed row, or a drawn one."""
    shape, _, seed = name.partition("@")
    rows = drawn(shape.split("-")[0], int(seed)) if seed else [*ROWS, *USUAL, *map(tenfold, USUAL)]
    return next(row for row in rows if row.name == name)


def described(row: Row) -> str:
    points = f"{row.n} × {row.m}" if row.m and not row.timed else str(row.m or row.n)
    sizes = ["×".join(map(str, row.example))]
    sizes += [f"{s[3]} of {s[0]}×{s[1]}" if len(s) == 4 else str(s[1]) for s in row.layers]
    model = f"{sizes[0]} inputs, depth {row.depth}" if row.depth else " → ".join(sizes)
    return f"{row.work}, {points} points, {model}, {row.activation}, {row.dtype}"


def data_bytes(row: Row) -> int:
    """Of the arguments and results that grow with the points. A gradient has two matrices."""
    elements = (row.n + row.m) * math.prod(row.example)
    if row.timed:
        elements += row.m * row.outputs * (1 + row.outputs)
    else:
        elements += row.n * (row.m or row.n) * (2 if row.use else 1)
    return elements * np.dtype(row.dtype).itemsize
