"""Format 1 kept a limit as a list of layers. Here that list is a model, read like any other."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxgp import layers as ours

_WIDTH = 4


class Weighted(NamedTuple):
    """A dense layer, or with a window a convolution. Each tuple has an entry a position axis."""

    bias: bool
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[Any, ...]


class Pool(NamedTuple):
    window: Any
    strides: Any
    padding: str


class Collapse(NamedTuple):
    """The end of the position axes: averaged over, or else flattened into the channels."""

    averaged: bool


class Norm(NamedTuple):
    epsilon: float


class Sum(NamedTuple):
    branch: tuple[Any, ...]
    shortcut: tuple[Any, ...]


class LayerList(nn.Module):
    """The layers, the number of outputs, and whether inputs may lack their channel axis."""

    layers: tuple[Any, ...]
    outputs: int
    implied_channel: bool

    @property
    def wide_outputs(self) -> int:
        """Every layer counted as wide, even one that a skip tied to the outputs."""
        return self.outputs

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.implied_channel and x.ndim == 1 + len(self.layers[0].window):
            x = x[..., None]
        return _applied(self.layers, x, _WIDTH, raw=True)[0]


def _applied(layers: Any, x: Array, width: int, raw: bool) -> tuple[Array, bool]:
    """The layers' result, and whether that is still `raw`: made without weights."""
    for layer in layers:
        match layer:
            case Weighted(bias, ()):
                x, raw = nn.Dense(width, bias)(x), False
            case Weighted(bias, window, strides, dilation, padding):
                pads: Any = padding[0] if isinstance(padding[0], str) else padding
                x, raw = nn.Conv(width, window, strides, pads, 1, dilation, use_bias=bias)(x), False
            case Pool():
                x = ours.AvgPool(*layer)(x)
            case Collapse(averaged):
                x = (ours.GlobalAvgPool if averaged else ours.Flatten)()(x)
            case Norm(epsilon):
                x = nn.LayerNorm(epsilon, use_bias=False, use_scale=False)(x)
            case Sum(branch, shortcut):
                size = x.shape[-1] * (1 + raw)
                after = _applied(branch, x, size, raw)[0]
                x, raw = _applied(shortcut, x, size, raw)
                # A layer cannot be added to the input, but side by side they give the sum's kernel.
                x = math.sqrt(2) * jnp.concatenate([x, x, after], -1) if raw else x + after
                raw = False
            case _:
                x = layer(x)
    return x, raw
