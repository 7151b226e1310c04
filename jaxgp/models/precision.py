"""The prior under which a finite network's kernels tend to its infinite-width limits."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.jacobians.prior import checked_precision
from jaxgp.jacobians.weights import paths, spread
from jaxgp.models.adapters import as_function
from jaxgp.models.base import layer_variances, variances
from jaxgp.models.inspection import class_name, fan_in, in_order, require_order
from jaxgp.pytrees import PyTree, one_row
from jaxgp.tracing.program import Program
from jaxgp.tracing.roles import Role, find_roles, require_known


def matching_precision(
    model: Any,
    params: PyTree = None,
    x: PyTree = None,
    *,
    weight_variance: Any = None,
    bias_variance: Any = None,
) -> PyTree:
    """The inverse of each weight's initial variance: fan-in/σw² for weights, 1/σb² for biases.

    An embedding has a fan-in of 1. Whatever starts at a fixed value is frozen by an infinite
    precision: biases where σb² = 0, gains, and the scale and offset of a normalisation layer. An
    array whose role is not clear is refused.

    Args:
        model: A Linen, NNX or Equinox module, or any `apply_fn(params, x)`.
        params: Its weights, unless the module holds them.
        x: A batch of inputs, on which each array's part is read from what the model computes.
            Without one only Linen's dense, convolutional and normalisation layers are known, by
            their names.
        weight_variance: σw², one number or one for each layer in the order they run. Defaults to a
            jaxgp model's own, and must be given for any other.
        bias_variance: σb², likewise.

    Returns:
        A pytree like the weights with a scalar for each array, to pass as `prior_precision`.
    """
    owner = getattr(model, "__self__", model)
    if x is None and params is not None:
        return _by_names(owner, params, weight_variance, bias_variance)
    apply_fn, params = as_function(model, params)
    if x is None or params is None:
        raise InputError("matching_precision needs this model's params, and a batch of inputs x.")
    x = one_row(checks.cast(checks.as_inputs("x", x), checks.common_dtype(params)))
    roles = find_roles(
        Program(lambda *both: apply_fn(*both), params, x), len(jax.tree.leaves(params))
    )
    return precision_of(roles, params, *variances(owner, None, weight_variance, bias_variance))


def precision_of(roles: Sequence[Role], params: PyTree, weight: Any, bias: Any) -> PyTree:
    """`matching_precision`, once the arrays' roles are known."""
    require_known(roles, paths(params))
    roles = [role for role in roles if role.drawn]
    count = 1 + max((role.layer for role in roles), default=-1)
    by_layer = layer_variances(None, count, weight, bias)
    leaves, structure = jax.tree.flatten(params)
    precisions = [math.inf] * len(leaves)
    for role in roles:
        precisions[role.leaf] = _divide(role.fan_in, by_layer[role.is_bias][role.layer])
    return jax.tree.unflatten(structure, precisions)


def chosen_precision(
    roles: Sequence[Role], params: PyTree, weight: Any, bias: Any, precision: PyTree
) -> PyTree:
    """Each array's precision in a kernel that holds either the two variances or a `precision`."""
    if precision is None:
        return precision_of(roles, params, weight, bias)
    return spread("prior_precision", checked_precision(precision, params), params)


def _by_names(model: Any, params: PyTree, weight_variance: Any, bias_variance: Any) -> PyTree:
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
        scaled = (*name[:-1], "scale") in shapes or "Norm" in class_name(model, params, name[:-1])
        if name[-1:] in (("scale",), ("bias",)) and scaled:
            return math.inf
        raise InputError(
            f"params holds {'/'.join(name)!r}, which belongs to no dense, convolutional or "
            "normalisation layer of Flax. Pass a batch of inputs as x, to read it from the graph."
        )

    return jax.tree.unflatten(structure, map(precision, names))


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _divide(count: float, variance: Any) -> Any:
    if isinstance(variance, jax.core.Tracer):
        variance = checks.positive_or_nan(variance)
        return jnp.where(variance == 0, jnp.inf, count / jnp.where(variance == 0, 1, variance))
    return count / float(variance) if variance > 0 else math.inf
