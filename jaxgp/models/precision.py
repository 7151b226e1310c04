"""The prior under which a finite network's kernels tend to its infinite-width limits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.models.base import layer_variances, variances
from jaxgp.models.inspection import fan_in, in_order, require_order


def matching_precision(
    model: Any, params: Any, *, weight_variance: Any = None, bias_variance: Any = None
) -> Any:
    """The inverse of each weight's initial variance: fan-in/σw² for weights, 1/σb² for biases.

    Whatever starts at a fixed value is frozen by an infinite precision: biases where σb² = 0, and
    the scale and offset of a normalisation layer. A layer whose fan-in cannot be told, such as
    attention or ``ConvLocal``, is refused by name.

    Args:
        model: A Linen module of dense, convolutional and normalisation layers.
        params: Its parameters, as ``model.init`` returns them.
        weight_variance: σw², one number or one for each dense and convolutional layer, in order.
            Only a jaxgp model or a ``flax.linen.Sequential`` shows that order. Defaults to a jaxgp
            model's own, and must be given for any other.
        bias_variance: σb², likewise.

    Returns:
        A pytree like ``params`` with a scalar for each array, to pass as ``prior_precision``.
    """
    leaves, structure = jax.tree.flatten_with_path(params)
    names = [_names(path) for path, _ in leaves]
    layers = sorted((name[:-1] for name in names if name[-1:] == ("kernel",)), key=in_order)
    shapes = {name: np.shape(leaf) for name, (_, leaf) in zip(names, leaves, strict=True)}
    if any(map(np.ndim, variances(model, len(layers), weight_variance, bias_variance))):
        require_order(model, params, layers)
    weights, biases = layer_variances(model, len(layers), weight_variance, bias_variance)

    def precision(name: tuple[str, ...]) -> Any:
        if name[-1:] == ("kernel",):
            count = fan_in(model, params, name[:-1], shapes[name], shapes.get((*name[:-1], "bias")))
            return _divide(count, weights[layers.index(name[:-1])])
        if name[-1:] == ("bias",) and name[:-1] in layers:
            return _divide(1.0, biases[layers.index(name[:-1])])
        if name[-1:] in (("scale",), ("bias",)):
            return math.inf
        raise InputError(
            f"params holds {'/'.join(name)!r}, which belongs to no dense, convolutional or "
            "normalisation layer of Flax; write this network's prior_precision out instead."
        )

    return jax.tree.unflatten(structure, map(precision, names))


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _divide(count: float, variance: Any) -> Any:
    if isinstance(variance, jax.core.Tracer):
        variance = checks.positive_or_nan(variance)
        return jnp.where(variance == 0, jnp.inf, count / jnp.where(variance == 0, 1, variance))
    return count / float(variance) if variance > 0 else math.inf
