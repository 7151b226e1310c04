"""The prior under which a finite network's kernels tend to its infinite-width limits."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp

from jaxgp.errors import InputError
from jaxgp.models.base import layer_variances


def matching_precision(
    model: Any, params: Any, *, weight_variance: Any = None, bias_variance: Any = None
) -> Any:
    """The inverse of each weight's initial variance: fan-in/σw² for weights, 1/σb² for biases.

    Whatever starts at a fixed value is frozen by an infinite precision: biases where σb² = 0, and
    the scale and offset of a normalisation layer.

    Args:
        model: A jaxgp model, or a ``flax.linen.Sequential`` of the layers that have a limit.
        params: Its parameters, as ``model.init`` returns them.
        weight_variance: σw², one number or one for each dense and convolutional layer, in order.
            Defaults to a jaxgp model's own, and must be given for any other.
        bias_variance: σb², likewise.

    Returns:
        A pytree like ``params`` with a scalar for each array, to pass as ``prior_precision``.
    """
    leaves, structure = jax.tree.flatten_with_path(params)
    names = [_names(path) for path, _ in leaves]
    layers = sorted((name[:-1] for name in names if name[-1:] == ("kernel",)), key=_in_order)
    weights, biases = layer_variances(model, len(layers), weight_variance, bias_variance)

    def precision(name: tuple[str, ...], leaf: jax.Array) -> Any:
        if name[-1:] == ("kernel",):
            return _divide(math.prod(leaf.shape[:-1]), weights[layers.index(name[:-1])])
        if name[-1:] == ("bias",) and name[:-1] in layers:
            return _divide(1.0, biases[layers.index(name[:-1])])
        if name[-1:] in (("scale",), ("bias",)):
            return math.inf
        raise InputError(
            f"params holds {'/'.join(name)!r}, which belongs to no dense, convolutional or "
            "normalisation layer of Flax; write this network's prior_precision out instead."
        )

    return jax.tree.unflatten(structure, map(precision, names, (leaf for _, leaf in leaves)))


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _in_order(name: tuple[str, ...]) -> str:
    """Flax numbers layers as they are applied; padding makes layers_2 sort before layers_10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), "/".join(name))


def _divide(count: float, variance: Any) -> Any:
    if isinstance(variance, jax.core.Tracer):
        return jnp.where(variance > 0, count / jnp.where(variance > 0, variance, 1), jnp.inf)
    return count / float(variance) if variance > 0 else math.inf
