"""Convolutions and poolings in equal forms that XLA's CPU backend runs faster.

Its convolution is up to thirty times slower than a matrix product when the image is smaller than
the filter, as in the last stages of a ResNet on small images, and several times slower when there
are few channels. Inside a loop, as over tiles, it is up to sixty times slower unless the channels
come last, and its derivatives are slow in any case. The derivative of its windowed maximum visits
one element at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg import backend
from jaxgp.linalg.tiling import isolated

_GROWTH = 8  # how many times larger than its filters the matrix for a whole image may be
_FEW_CHANNELS = 8
_NARROW = 2**15  # elements of the matrix that maps a whole row of an image to a row of outputs
_MOST_TAPS = 49  # each is a slice to compile
_MOST_PATCHES = 2**24  # elements; a larger batch, as in training, is not worth their memory


def faster_form(
    name: str, shapes: list[tuple[int, ...]], params: dict[str, Any], looped: bool
) -> Callable[..., Array] | None:
    """A function to run in the place of this primitive, if there is a better one here.

    `looped` says that it is likely to be differentiated inside a loop.
    """
    if not backend.on_cpu():
        return None
    if name == "conv_general_dilated" and not is_grouped(params):
        axes, source = _folded_axes(shapes[0], shapes[1], params), params["dimension_numbers"][0]
        patched = bool((looped or axes) and patch_elements(name, shapes, params))
        # A folded matrix is made again for every tile, so one that outgrows its filters loses.
        axes = _folded_axes(shapes[0], shapes[1], params, growth=1) if patched else axes
        if patched or axes or source[1] != len(source) - 1:
            folded_fn = functools.partial(_folded_convolution, axes=axes, patched=patched)
            return functools.partial(_channels_last, folded_fn, params)
    if name != "reduce_window_max" or not _is_small(params):
        return None
    window, padding = params["window_dimensions"], params["padding"]
    if window == params["window_strides"] and not np.any(padding):
        return functools.partial(tiled_maximum, window=window)
    return lambda x: _sliding_maximum(x, window, params["window_strides"], padding)


def is_grouped(params: dict[str, Any]) -> bool:
    """Whether a convolution splits its channels or its batch into groups."""
    return params["feature_group_count"] * params["batch_group_count"] > 1


def patch_elements(name: str, shapes: list[tuple[int, ...]], params: dict[str, Any]) -> int:
    """The size of the patches, if this is a convolution that may be run as their product."""
    if name != "conv_general_dilated" or not backend.on_cpu() or is_grouped(params):
        return 0
    images, filters = shapes
    stop = len(filters) - _folded_axes(images, filters, params, growth=1)
    taps = math.prod(filters[axis] for axis in params["dimension_numbers"][1][2:stop])
    made = np.divide(params["lhs_dilation"], params["window_strides"]).prod()
    size = math.ceil(math.prod(images) * made * taps)
    return size * (size <= _MOST_PATCHES and taps <= _MOST_TAPS)


def patches(images: Array, window: list[int], params: dict[str, Any]) -> Array:
    """Each output position's window, as (batch, positions..., offsets × channels).

    It is made of slices, since XLA's own extraction is slow on a CPU.
    """
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, step - 1) for (low, high), step in edges), (0, 0, 0)]
    images = lax.pad(images, jnp.zeros((), images.dtype), padding)

    for axis in reversed(range(len(window))):  # one at a time makes fewer and longer copies
        step, stride = params["rhs_dilation"][axis], params["window_strides"][axis]
        span = images.shape[axis + 1] - (window[axis] - 1) * step
        starts = range(0, window[axis] * step, step)
        taps = [lax.slice_in_dim(images, at, at + span, stride, axis + 1) for at in starts]
        images = jnp.concatenate(taps, axis=-1)
    return images


def _channels_last(
    convolve_fn: Callable[..., Array], params: dict[str, Any], images: Array, filters: Array
) -> Array:
    """`convolve_fn` of (batch, positions..., channels) and (offsets..., inputs, outputs)."""
    source, weight, result = params["dimension_numbers"]
    images = images.transpose(source[0], *source[2:], source[1])
    filters = filters.transpose(*weight[2:], weight[1], weight[0])
    outputs = convolve_fn(images, filters, params)
    return outputs.transpose(np.argsort([result[0], *result[2:], result[1]]).tolist())


def _folded_axes(
    images: tuple[int, ...], filters: tuple[int, ...], params: dict[str, Any], growth: int = _GROWTH
) -> int:
    """How many of a convolution's last position axes are better taken as channels.

    All of them, if the image is so small that most of a filter falls outside it, and the matrix for
    the whole image is at most `growth` times the filters. The last one, if rows are short and have
    few channels. Otherwise none.
    """
    source, weight, _ = params["dimension_numbers"]
    if len(images) == 2:
        return 0
    sizes, window = [images[a] for a in source[2:]], [filters[a] for a in weight[2:]]
    channels = filters[weight[0]] * filters[weight[1]]
    made = np.ceil(np.divide(sizes, params["window_strides"]))  # which the backward pass convolves
    whole = math.prod(sizes) * made.prod() * math.prod(params["lhs_dilation"]) * channels
    if whole <= max(_NARROW, growth * math.prod(filters)) and any(made < window):
        return len(sizes)
    row = sizes[-1] ** 2 * params["lhs_dilation"][-1] * channels
    return int(row <= _NARROW and filters[weight[1]] <= _FEW_CHANNELS and window[-1] > 1)


def _folded_convolution(
    images: Array, filters: Array, params: dict[str, Any], axes: int, patched: bool
) -> Array:
    """The convolution with its last `axes` position axes, if any, as channels of banded filters.

    If `patched`, it is one matrix product of those filters with the patches along the other axes.
    """
    kept = images.ndim - 2 - axes
    made: list[int] = []
    for axis in reversed(range(kept, kept + axes)):
        taps = _taps(images.shape[axis + 1], filters.shape[axis], axis, params)
        filters = jnp.einsum(
            "...tio,txy->...xiyo", filters, taps.astype(filters.dtype), precision="highest"
        )
        filters = filters.reshape(*filters.shape[:axis], math.prod(filters.shape[-4:-2]), -1)
        made.insert(0, taps.shape[2])
    images = images.reshape(*images.shape[: kept + 1], filters.shape[-2])
    arithmetic = {name: params[name] for name in ("precision", "preferred_element_type")}
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    geometry = {name: params[name][:kept] for name in names}
    if kept and not patched:
        last, first = (0, kept + 1, *range(1, kept + 1)), (kept + 1, kept, *range(kept))
        numbers = lax.ConvDimensionNumbers(last, first, last)
        outputs = lax.conv_general_dilated(
            images, filters, dimension_numbers=numbers, **geometry, **arithmetic
        )
    else:
        rows = patches(images, list(filters.shape[:-2]), geometry)
        outputs = jnp.dot(rows, filters.reshape(-1, filters.shape[-1]), **arithmetic)
    return outputs.reshape(*outputs.shape[:-1], *made, outputs.shape[-1] // math.prod(made))


def _taps(size: int, window: int, axis: int, params: dict[str, Any]) -> np.ndarray:
    """(tap, input position, output position): whether that tap joins those positions."""
    low, high = params["padding"][axis]
    places = low + params["lhs_dilation"][axis] * np.arange(size)
    offsets = params["rhs_dilation"][axis] * np.arange(window)
    starts = np.arange(0, places[-1] + 1 + high - offsets[-1], params["window_strides"][axis])
    return offsets[:, None, None] + starts[None, None, :] == places[None, :, None]


def _is_small(params: dict[str, Any]) -> bool:
    """Whether a pooling's windows are small, and nothing is dilated."""
    dilation = max(params["base_dilation"] + params["window_dilation"], default=1)
    return max(params["window_dimensions"], default=0) <= 4 and dilation == 1


def _sliding_maximum(x: Array, window: Any, strides: Any, padding: Any) -> Array:
    """Max pooling over windows that overlap or are padded, one axis at a time from the last."""
    least = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    x = lax.pad(x, jnp.asarray(least, x.dtype), [(low, high, 0) for low, high in padding])
    for axis in reversed(range(x.ndim)):
        stop, side = x.shape[axis] - window[axis] + 1, range(window[axis])
        taps = (lax.slice_in_dim(x, k, stop + k, strides[axis], axis) for k in side)
        x = functools.reduce(lambda a, b: jnp.where((b > a) | jnp.isnan(b), b, a), taps)
    return x


def tiled_maximum(x: Array, window: tuple[int, ...]) -> Array:
    """Max pooling over windows that lie side by side. Elements beyond the last one are dropped.

    As in XLA's own pooling, the first of equal elements takes the whole derivative.
    """
    x = x[*(slice(size - size % side) for size, side in zip(x.shape, window, strict=True))]
    axes: list[int] = []
    for axis, side in enumerate(window):
        if side > 1:  # one axis at a time, which is all that a sharded array allows
            at = axis + len(axes)
            x = x.reshape(*x.shape[:at], x.shape[at] // side, side, *x.shape[at + 1 :])
            axes.append(at + 1)
    return _maximum(x, tuple(axes))


def _elements(windows: Array, axes: tuple[int, ...]) -> list[Array]:
    """The elements of the windows that lie along `axes`, in order."""
    parts = [windows]
    for removed, axis in enumerate(axes):
        parts = [piece for part in parts for piece in jnp.unstack(part, axis=axis - removed)]
    return parts


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _maximum(windows: Array, axes: tuple[int, ...]) -> Array:
    return functools.reduce(jnp.maximum, _elements(windows, axes))


@_maximum.defjvp
def _maximum_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Fused into what reads it, each of these would be computed again for every tap or element.
    pool_fn = lambda windows: (_maximum(windows, axes), _winners(lax.stop_gradient(windows), axes))
    maximum, winners = isolated(pool_fn, primals[0])
    return maximum, isolated(lambda slope: slope, jnp.where(winners > 0, tangents[0], 0).sum(axes))


def _winners(windows: Array, axes: tuple[int, ...]) -> Array:
    """One at the first maximum of each window, and zero elsewhere: a CPU reads booleans slowly.

    The derivative of `max` looks for the elements equal to the result, and is NaN when XLA computes
    them again with other rounding. Comparisons always name one.
    """
    best, *later = _elements(windows, axes)
    winner = jnp.zeros_like(best, jnp.int32)
    for index, other in enumerate(later, 1):
        winner, best = jnp.where(other > best, index, winner), jnp.maximum(best, other)
    sides = [size if axis in axes else 1 for axis, size in enumerate(windows.shape)]
    order = np.arange(len(later) + 1, dtype=np.int32).reshape(sides)
    return (jnp.expand_dims(winner, axes) == order).astype(windows.dtype)
