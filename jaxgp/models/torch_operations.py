"""Running a PyTorch module on JAX's arrays, through torchax.

Some of torchax's operations differ from PyTorch's, in their values or their derivatives, or hide a
layer from `tracing.discovery`. Their replacements are in the second half of this file.
"""

import copy
import functools
import math
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax
from jax import Array
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from torchax.ops.ops_registry import all_aten_ops

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.pytrees import F, PyTree

aten = torch.ops.aten


class ConversionError(InputError):
    """A PyTorch module cannot be run in JAX, or computes something else there."""


def named_tensors(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def filled(structure: Any, tensors: dict[str, Any]) -> Any:
    """A copy of the module with these tensors, so that nothing one call stores reaches the next."""
    hollow = named_tensors(structure)
    if missing := hollow.keys() - tensors.keys():
        raise InputError(f"params lacks {sorted(missing)}, which from_torch gave.")
    return copy.deepcopy(structure, {id(old): tensors[name] for name, old in hollow.items()})


def forward(module: Any, x: PyTree) -> Any:
    """The module's outputs. Of a Hugging Face result, they are its logits or its hidden states."""
    result = module(**x) if isinstance(x, dict) else module(*(x if isinstance(x, tuple) else [x]))
    if not hasattr(result, "to_tuple"):  # which marks a Hugging Face result
        return result
    if "logits" in result:
        return result["logits"]
    if "start_logits" in result:
        return torch.stack([result["start_logits"], result["end_logits"]], 1)
    if sum("logits" in name for name in result) > 1 or "loss" in result:
        raise InputError(
            f"{type(module).__name__} gives {list(result)}, and it is not clear which to use. "
            "Wrap it in a module that returns the ones you want."
        )
    return result[0]


def in_jax(call_fn: Callable[..., Any], structure: Any, arrays: dict[str, Any], x: PyTree) -> Any:
    """`call_fn(module, x)`, for the module with these arrays, from JAX's arrays to JAX's arrays."""
    tensors, x = _ENVIRONMENT.j2t_iso((jax.tree.map(jnp.asarray, arrays), x))
    module = filled(structure, tensors)
    try:
        with (
            _ENVIRONMENT,
            torch.no_grad(),
            jax.numpy_rank_promotion("allow"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Explicitly requested dtype.*int64")  # for indices
            return _ENVIRONMENT.t2j_iso(call_fn(module, x))
    except InputError:
        raise
    except Exception as error:
        paths = {id(part): path for path, part in module.named_modules()}
        owners = (id(at.f_locals.get("self")) for at, _ in traceback.walk_tb(error.__traceback__))
        path = ["", *(paths[owner] for owner in owners if owner in paths)][-1]
        traced = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        raise ConversionError(
            f"{label(module, path)} cannot be run in JAX"
            + ", where no branch or shape may depend on a tensor's values" * traced
            + f". {type(error).__name__}: {error}"
        ) from error


def label(module: Any, path: str) -> str:
    """A submodule as an error names it."""
    kind = type(module.get_submodule(path)).__name__
    return f"The submodule {path!r} ({kind})" if path else f"The module {kind}"


def as_array(tensor: Any) -> Array:
    """A copy, in the same type."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks
        return checks.cast(tensor.float().numpy(), jnp.bfloat16)
    values = tensor.numpy()
    return checks.cast(values, jax.dtypes.canonicalize_dtype(values.dtype))


class _Environment(torchax.tensor.Environment):
    def t2j_iso(self, tensors: Any) -> Any:
        """Tensors that the module holds as plain attributes, or makes as it runs, are constants."""

        def wrapped(tensor: Any) -> Any:
            if isinstance(tensor, torchax.tensor.Tensor | torchax.view.View):
                return tensor
            with torch.utils._mode_utils.no_dispatch(), torch._C.DisableTorchFunction():
                return tensor if tensor.ndim == 0 else self.j2t_iso(jnp.asarray(as_array(tensor)))

        return super().t2j_iso(tree_map_only(torch.Tensor, wrapped, tensors))

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """A blank tensor is made in JAX, since it may be written to, or start a recurrent layer."""
        if func in (torch.zeros, torch.ones, torch.empty):
            kwargs = {"device": "jax", **(kwargs or {})}
        return super().dispatch(func, types, args, kwargs)

    def get_and_rotate_prng_key(self, generator: Any = None) -> NoReturn:
        raise NotImplementedError("It draws random numbers, even in evaluation mode.")


with jax.ensure_compile_time_eval():
    _ENVIRONMENT = _Environment()


def _replaces(*operations: Any) -> Callable[[F], F]:
    """Run a function of JAX's arrays in the place of those operations."""

    def register(fn: F) -> F:
        def call(*arguments: Any, **keywords: Any) -> Any:
            arguments, keywords = _ENVIRONMENT.t2j_iso((arguments, keywords))
            return _ENVIRONMENT.j2t_iso(fn(*arguments, **keywords))

        for operation in operations:
            for one in (operation, getattr(operation, "default", operation)):
                _ENVIRONMENT.override_op_definition(one, call)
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
        _ENVIRONMENT.get_and_rotate_prng_key()
    if enable_gqa:
        key, value = (jnp.repeat(a, query.shape[-3] // a.shape[-3], -3) for a in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = np.tri(*scores.shape[-2:], dtype=bool) if is_causal else attn_mask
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
    for axis, size in zip(range(-d, 0), np.resize(sizes, d).tolist(), strict=True):
        n, size = x.shape[axis], size or x.shape[axis]
        bounds = ((k * n // size, math.ceil((k + 1) * n / size)) for k in range(size))
        x = jnp.stack([jax.lax.slice_in_dim(x, *ends, 1, axis).max(axis) for ends in bounds], axis)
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
