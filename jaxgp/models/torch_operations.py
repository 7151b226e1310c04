"""Operations of PyTorch, written in JAX to take the place of torchax's own.

Those differ from PyTorch's in their values or their derivatives, or hide a layer from
`tracing.discovery`. The arguments are PyTorch's, with JAX's arrays for tensors.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.nn import functional
from torchax.ops.ops_registry import all_aten_ops

from jaxgp.pytrees import F

aten = torch.ops.aten
REPLACEMENTS: dict[Any, Callable[..., Array]] = {}


def _replaces(*operations: Any) -> Callable[[F], F]:
    def register(fn: F) -> F:
        for operation in operations:
            REPLACEMENTS[operation] = REPLACEMENTS[getattr(operation, "default", operation)] = fn
        return fn

    return register


@_replaces(aten.embedding)
def _embedding(
    table: Array, rows: Array, padding_idx: int = -1, by_frequency: bool = False, *_: Any
) -> Array:
    """As in PyTorch, the padding's row takes no derivative."""
    if by_frequency:
        raise NotImplementedError("With scale_grad_by_freq, a gradient is not the derivative.")
    found = jnp.take(table, rows, axis=0)
    return jnp.where((rows == padding_idx)[..., None], jax.lax.stop_gradient(found), found)


@_replaces(aten.embedding_renorm_)
def _renormalise(*_: Any) -> NoReturn:
    raise NotImplementedError("With max_norm, it changes its own weights as it runs.")


@_replaces(aten.addmm)
def _addmm(bias: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    return (a @ b if alpha == 1 else alpha * (a @ b)) + (bias if beta == 1 else beta * bias)


@_replaces(functional.scaled_dot_product_attention, aten.scaled_dot_product_attention)
def _attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """A query that may see no key, as with left padding, gives zero and not NaN."""
    if dropout_p:
        raise NotImplementedError("It drops attention weights, even in evaluation mode.")
    if enable_gqa:
        key, value = (jnp.repeat(a, query.shape[-3] // a.shape[-3], -3) for a in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask: Any = np.tril(np.ones(scores.shape[-2:], bool)) if is_causal else attn_mask
    if mask is None:
        return jax.nn.softmax(scores) @ value
    if mask.dtype != bool:
        scores, mask = scores + mask.astype(scores.dtype), mask > -jnp.inf
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min))
    return jnp.where(mask.any(-1, keepdims=True), weights @ value, 0)


@_replaces(aten.convolution)
def _convolution(x: Array, weights: Array, bias: Array | None, *options: Any) -> Array:
    """A transposed convolution is taken one group at a time."""
    convolve_fn, (*geometry, groups) = all_aten_ops[aten.convolution].func, options
    if groups == 1 or not geometry[3]:
        return convolve_fn(x, weights, bias, *options)
    split = lambda a, axis: a.reshape(*a.shape[:axis], groups, -1, *a.shape[axis + 1 :])
    group_fn = jax.vmap(lambda *parts: convolve_fn(*parts, *geometry, 1), (1, 0, 0), 1)
    result = group_fn(split(x, 1), split(weights, 0), None if bias is None else split(bias, 0))
    return jax.lax.collapse(result, 1, 3)


def _average_pool(
    d: int,
    x: Array,
    window: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """A window that hangs over the edge is divided by only the places that it covers."""
    window, stride, padding = (
        np.resize(a, d).tolist() for a in (window, stride or window, padding)
    )
    sides, counts = [(0, 0)] * (x.ndim - d), np.ones((), int)
    for n, k, s, p in zip(x.shape[-d:], window, stride, padding, strict=True):
        starts = np.arange(-p, n + p - k + (s if ceil_mode else 1), s)
        starts = starts[starts < n]
        low, high = (-p, n + p) if count_include_pad else (0, n)
        counts = counts[..., None] * (np.minimum(starts + k, high) - np.maximum(starts, low))
        sides.append((p, max(p, int(starts[-1]) + k - n)))
    ones = [1] * (x.ndim - d)
    sums = jax.lax.reduce_window(x, 0.0, jax.lax.add, ones + window, ones + stride, sides)
    return sums / (
        divisor_override or (counts.astype(x.dtype) if np.ptp(counts) else counts.item(0))
    )


def _adaptive_max_pool(d: int, x: Array, sizes: Any, return_indices: bool = False) -> Array:
    """The gradient goes to the first of equal values, as in PyTorch. `max` would share it out."""
    for axis, size in zip(range(-1, -d - 1, -1), np.resize(sizes, d).tolist()[::-1], strict=True):
        n, size = x.shape[axis], size or x.shape[axis]
        bounds = ((k * n // size, math.ceil((k + 1) * n / size)) for k in range(size))
        places = [a + jax.lax.slice_in_dim(x, a, b, 1, axis).argmax(axis) for a, b in bounds]
        x = jnp.take_along_axis(x, jnp.stack(places, axis), axis)
    return x


for d in (1, 2, 3):
    _replaces(getattr(aten, f"avg_pool{d}d"))(functools.partial(_average_pool, d))
    _replaces(getattr(functional, f"adaptive_max_pool{d}d"))(
        functools.partial(_adaptive_max_pool, d)
    )


# At a kink, JAX and PyTorch choose different slopes. Blank pixels and zero biases land on one.


@_replaces(aten.clamp, aten.clamp_min)
def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


@_replaces(aten.hardtanh)
def _hardtanh(x: Array, low: float = -1.0, high: float = 1.0) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


_replaces(aten.abs)(lambda x: jnp.abs(x) if jnp.iscomplexobj(x) else x * jnp.sign(x))
_replaces(aten.hardsigmoid)(lambda x: _hardtanh(x, -3, 3) / 6 + 0.5)
_replaces(aten.hardswish)(lambda x: x * (_hardtanh(x, -3, 3) / 6 + 0.5))
_replaces(aten.leaky_relu)(lambda x, slope=0.01: jnp.where(x > 0, x, slope * x))
_replaces(functional.logsigmoid)(jax.nn.log_sigmoid)
