"""What a model and its parameters reveal, without an input, of each layer's kind and place."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax

from jaxgp.errors import InputError
from jaxgp.layers import Residual
from jaxgp.models.base import Stack

Path = tuple[str, ...]


def fan_in(model: Any, params: Any, layer: Path, kernel: tuple[int, ...], bias: Any) -> int:
    """How many inputs a unit sums, given the shapes of the kernel and of the bias, if any.

    That is the size of all the kernel's axes but the last only if the last alone indexes units.
    A bias has the shape of the units, so it settles this; without one the layer's class must.
    """
    if bias is not None:
        known = len(kernel) >= 2 and bias == kernel[-1:]
    elif len(kernel) == 2:
        known = class_name(model, params, layer) != "Einsum"
    else:
        stacked = any(re.match("Scan|Vmap", name) for name in layer)  # these add a leading axis
        known = class_name(model, params, layer) == "Conv" and not stacked
    if not known:
        raise InputError(
            f"The fan-in of {'/'.join((*layer, 'kernel'))!r}, of shape {kernel}, is unknown: it "
            "is not recognisably a Dense or Conv layer's. Attention, ConvLocal and scanned layers "
            "lay their axes out otherwise. Pass a batch of inputs as x, to read it from the graph."
        )
    return math.prod(kernel[:-1])


def in_order(name: Path) -> str:
    """A sort key under which layers_2 comes before layers_10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), "/".join(name))


def require_order(model: Any, params: Any, layers: Sequence[Path]) -> None:
    """Refuse sorted layers unless each module that holds several applies them in that order."""
    for first, second in itertools.pairwise(layers):
        shared = next(i for i, name in enumerate((*first, None)) if second[i : i + 1] != (name,))
        owner = _module_at(model, params, first[:shared])
        if not (isinstance(owner, Stack) or type(owner) in (nn.Sequential, Residual)):
            raise InputError(
                f"Variances by layer need the layers' order, but a {type(model).__name__} does "
                f"not show whether it applies {'/'.join(first)!r} or {'/'.join(second)!r} first. "
                "Pass a batch of inputs as x, to read it from the graph."
            )


def class_name(model: Any, params: Any, layer: Path) -> str:
    module = _module_at(model, params, layer)
    if module is not None:
        return type(module).__name__
    # A layer made in a compact method exists only during a call, but Flax names it by its class.
    automatic = re.fullmatch(r"(\w+)_\d+", layer[-1] if layer else "")
    return automatic[1] if automatic else ""


def _module_at(model: Any, params: Any, path: Path) -> Any:
    """The submodule whose parameters lie at ``path``, if fields and ``setup`` lead to it."""
    if not isinstance(model, nn.Module) or not isinstance(params, Mapping):
        return None
    whole = "params" in params
    module = model.bind(params if whole else {"params": params})
    for name in path[whole:]:
        module = _child(module, name)
    return module


def _child(module: Any, name: str) -> Any:
    """Flax calls a submodule by its attribute, with its index or key after an underscore."""
    for attribute in (name, name.rpartition("_")[0]):
        for child in jax.tree.leaves(getattr(module, attribute, None)):
            if isinstance(child, nn.Module) and child.name == name:
                return child
    return None
