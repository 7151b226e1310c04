"""Which pairs of positions a covariance array holds, and how a window maps them.

A covariance array is (*pairs, n, m): one axis for each position axis of the network, along which
lies a fixed list of pairs (p, p'), then the two tiles' points. Convolution and pooling act on each
axis separately, so each axis has a list of its own. The points come last so that all arithmetic
runs over long contiguous rows, whatever the lists are.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

AxisPairs = tuple[tuple[int, int], ...]
PADDED = -1  #: the position that a tap reads when it falls on zero padding

_NUMPY_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


@dataclass(frozen=True)
class Pairs:
    """The pairs listed along each axis, among `sizes` positions. A listed p also has (p, p)."""

    axes: tuple[AxisPairs, ...] = ()
    sizes: tuple[int, ...] = ()

    @classmethod
    def same(cls, sizes: tuple[int, ...]) -> "Pairs":
        return cls(tuple(tuple((p, p) for p in range(size)) for size in sizes), sizes)

    @classmethod
    def every(cls, sizes: tuple[int, ...]) -> "Pairs":
        return cls(
            tuple(tuple(itertools.product(range(size), range(size))) for size in sizes), sizes
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def is_diagonal(self) -> bool:
        return all(p == q for axis in self.axes for p, q in axis)

    def __or__(self, other: "Pairs") -> "Pairs":
        axes = zip(self.axes, other.axes, strict=True)
        return Pairs(tuple(tuple(sorted({*a, *b})) for a, b in axes), self.sizes)

    def spread(self, values: Array, side: int, start: int = 0) -> Array:
        """Values at positions, whose axes begin at `start`, at each pair's first or second."""
        for axis, pairs in enumerate(self.axes, start):
            values = take(values, [pair[side] for pair in pairs], axis)
        return values

    def variances(self, covariances: Array) -> Array:
        """The entries (p, p) for every position; one that is not listed gets another's."""
        for axis, (pairs, size) in enumerate(zip(self.axes, self.sizes, strict=True)):
            where = {p: index for index, (p, q) in enumerate(pairs) if p == q}
            filler = min(where.values())
            covariances = take(covariances, [where.get(p, filler) for p in range(size)], axis)
        return covariances


def take(values: Array, indices: Sequence[int], axis: int) -> Array:
    """Index one axis; by a broadcast where that does it, since a broadcast never needs memory."""
    everything, copies = np.arange(values.shape[axis]), len(indices) // values.shape[axis]
    if np.array_equal(indices, np.repeat(everything, copies)):
        return jnp.repeat(values, copies, axis)
    if np.array_equal(indices, np.tile(everything, copies)):
        return jnp.tile(values, [copies if i == axis else 1 for i in range(values.ndim)])
    return jnp.take(values, np.asarray(indices, np.int32), axis, mode="clip")


def window_taps(
    size: int, window: int, stride: int, dilation: int, padding: str | tuple[int, int]
) -> np.ndarray:
    """The input position that each tap of each output reads, (outputs, window), as Flax pads."""
    span = (window - 1) * dilation + 1
    if padding in _NUMPY_MODES:
        padded = np.pad(np.arange(size), ((span - 1) // 2, span // 2), _NUMPY_MODES[padding])  # type: ignore[call-overload, index]
    else:
        if padding == "CAUSAL":
            padding = (span - 1, 0)
        elif isinstance(padding, str):
            padding = lax.padtype_to_pads((size,), (span,), (stride,), padding)[0]
        padded = np.pad(np.arange(size), padding, constant_values=PADDED)
    return padded[
        np.arange(0, len(padded) - span + 1, stride)[:, None] + np.arange(0, span, dilation)
    ]


def read_pairs(outputs: AxisPairs, taps: np.ndarray, pooled: bool) -> list[AxisPairs]:
    """For each output pair, the input pairs that it averages.

    A convolution's taps have independent weights, so only like taps meet. Pooling sums the taps
    themselves, so all meet all.
    """
    rows = taps.tolist()
    meet = itertools.product if pooled else zip
    return [tuple(meet(rows[p], rows[q])) for p, q in outputs]
