"""Turn an architecture and an input shape into steps that carry only the covariances needed.

Sizes are worked out from the input forward, and needs from the output backward. Flattening needs
each position with itself. A convolution needs the pairs that its taps read, so it adds no new
offsets. A pooling window widens them by its own size, and only global pooling needs every pair.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxgp.errors import InputError
from jaxgp.kernels.infinite import steps
from jaxgp.kernels.infinite.architecture import Collapse, Layer, Norm, Pool, Sum, Weighted, walk
from jaxgp.kernels.infinite.closed_forms import Rectifier
from jaxgp.kernels.infinite.moments import Moments
from jaxgp.kernels.infinite.positions import PADDED, Pairs, read_pairs, window_taps
from jaxgp.layers import AvgPool

Sizes = tuple[int, ...]
# From the pairs wanted of a layer, its steps and the pairs that it wants in turn.
Builder = Callable[[Pairs], tuple[list[steps.Step], Pairs]]

_LONGEST_BLOCK = 12
_MOST_FUSED = 12


class Plan(NamedTuple):
    chain: steps.Chain
    pairs: Pairs  #: of the input, whose covariances start the chain
    widest: int  #: the most pairs of positions that any step holds
    needs_mean: bool


@functools.lru_cache(maxsize=64)
def plan(layers: tuple[Layer, ...], sizes: Sizes) -> Plan:
    """The steps for inputs whose position axes have the given sizes."""
    seen: list[Pairs] = []
    build, left = _sequence(layers, sizes, seen)
    if left:
        raise InputError(
            f"The model's outputs keep position axes of sizes {left}, so they are not independent "
            "in the limit: put jaxgp.layers.Flatten() or GlobalAvgPool() before the last layer."
        )
    chain, pairs = build(Pairs())
    needs_mean = any(isinstance(layer, Norm) for layer in walk(layers))
    return Plan(_rolled(chain), pairs, max(math.prod(p.shape) for p in seen), needs_mean)


def _sequence(layers: Sequence[Layer], sizes: Sizes, seen: list[Pairs]) -> tuple[Builder, Sizes]:
    builders = []
    for layer in layers:
        builder, sizes = _layer(layer, sizes, seen)
        builders.append(builder)

    def build(pairs: Pairs) -> tuple[list[steps.Step], Pairs]:
        chain: list[steps.Step] = []
        for builder in reversed(builders):
            more, pairs = builder(pairs)
            seen.append(pairs)
            chain = more + chain
        return chain, pairs

    return build, sizes


def _layer(layer: Layer, sizes: Sizes, seen: list[Pairs]) -> tuple[Builder, Sizes]:
    if isinstance(layer, Moments):
        return lambda pairs: ([steps.Activate(layer, pairs)], pairs), sizes
    if isinstance(layer, Norm):
        return lambda pairs: ([steps.Normalise(layer.epsilon, pairs)], pairs), sizes
    if isinstance(layer, Collapse):
        needed = Pairs.every if layer.averaged else Pairs.same
        return lambda _: ([steps.Average(len(sizes))], needed(sizes)), ()
    if isinstance(layer, Sum):
        return _residual(layer, sizes, seen)
    if isinstance(layer, Pool):
        window, strides = AvgPool(layer.window, layer.strides, layer.padding).geometry(len(sizes))
        geometry = [(w, s, 1, layer.padding) for w, s in zip(window, strides, strict=True)]
        return _windowed(sizes, geometry, [], pooled=True)
    return _weighted(layer, sizes)


def _weighted(layer: Weighted, sizes: Sizes) -> tuple[Builder, Sizes]:
    affine: list[steps.Step] = [steps.Affine(layer.bias)]
    if not layer.window:
        return lambda pairs: (affine, pairs), sizes
    if len(layer.window) != len(sizes):
        raise InputError(
            f"A Conv with a {layer.window} filter needs inputs of shape (n, *positions, channels) "
            f"with {len(layer.window)} position axes, but its input has {len(sizes)}."
        )
    geometry = list(zip(layer.window, layer.strides, layer.dilation, layer.padding, strict=True))
    return _windowed(sizes, geometry, affine, pooled=False)


def _windowed(
    sizes: Sizes, geometry: Sequence[tuple], after: list[steps.Step], pooled: bool
) -> tuple[Builder, Sizes]:
    taps = [window_taps(size, *axis) for size, axis in zip(sizes, geometry, strict=True)]
    if any((table == PADDED).all() for table in taps):
        raise InputError(
            f"x is too small for the model: a {tuple(axis[0] for axis in geometry)} window does "
            f"not fit the {sizes} positions that reach it."
        )

    def build(pairs: Pairs) -> tuple[list[steps.Step], Pairs]:
        reads = [read_pairs(*axis, pooled) for axis in zip(pairs.axes, taps, strict=True)]
        axes = [{pair for row in rows for pair in row if PADDED not in pair} for rows in reads]
        needed = Pairs(tuple(tuple(sorted(axis or {(0, 0)})) for axis in axes), sizes)
        return [*_windows(needed, reads, taps), *after], needed

    return build, tuple(map(len, taps))


def _windows(source: Pairs, reads: Sequence, taps: Sequence[np.ndarray]) -> list[steps.Step]:
    """A step for each axis, from the pairs and the positions that its outputs read."""
    windows: list[steps.Step] = []
    for axis, (pairs, rows, table) in enumerate(zip(source.axes, reads, taps, strict=True)):
        where = {pair: index for index, pair in enumerate(pairs)}
        indices = tuple(
            tuple(where.get(pair, PADDED) for pair in tap) for tap in zip(*rows, strict=True)
        )
        windows.append(steps.Window(axis, len(pairs), indices, tuple(map(tuple, table.T.tolist()))))
    return windows


def _residual(layer: Sum, sizes: Sizes, seen: list[Pairs]) -> tuple[Builder, Sizes]:
    builders, outputs = zip(
        *(_sequence(path, sizes, seen) for path in (layer.branch, layer.shortcut)), strict=True
    )
    if outputs[0] != outputs[1]:
        raise InputError(
            f"Residual's branch gives {outputs[0]} positions and its skip path {outputs[1]}; "
            "match them, or pass shortcut= layers that do."
        )

    def build(pairs: Pairs) -> tuple[list[steps.Step], Pairs]:
        paths = [builder(pairs) for builder in builders]
        needed = paths[0][1] | paths[1][1]
        chains = tuple(_rolled(_narrowed(needed, wanted) + chain) for chain, wanted in paths)
        return [steps.Add(chains)], needed

    return build, outputs[0]


def _narrowed(source: Pairs, wanted: Pairs) -> list[steps.Step]:
    if source == wanted:
        return []
    reads = [[(pair,) for pair in axis] for axis in wanted.axes]
    return _windows(source, reads, [np.arange(size)[:, None] for size in source.sizes])


def _rolled(chain: list[steps.Step]) -> steps.Chain:
    """The chain with each run of a repeated block turned into a loop."""
    rolled: list[steps.Step] = []
    while chain:
        count, length = max(
            ((_repeats(chain, length), length) for length in range(1, _LONGEST_BLOCK + 1)),
            key=lambda run: (run[0] - 1) * run[1],
        )
        block = steps.Chain(tuple(chain[:length]))
        rolled.append(steps.Repeat(block, count, _fusible(block, count)) if count > 1 else chain[0])
        chain = chain[count * length :]
    return steps.Chain(tuple(rolled))


def _repeats(chain: list[steps.Step], length: int) -> int:
    count = 1
    while chain[count * length : (count + 1) * length] == chain[:length]:
        count += 1
    return count


def _fusible(block: steps.Chain, count: int) -> bool:
    """Only a rectifier is so cheap that a pass over memory for each layer would show."""
    cheap = all(
        isinstance(step, steps.Affine) or isinstance(getattr(step, "activation", None), Rectifier)
        for step in block.steps
    )
    return cheap and count <= _MOST_FUSED
