"""What the library's networks share: a list of layers, and the variances they start from."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxgp import checks
from jaxgp.compiling import compiled_with
from jaxgp.errors import InputError
from jaxgp.pytrees import is_traced
from jaxgp.tracing.snapshot import is_plain_model

Layer = Callable[[jax.Array], jax.Array]
Variance = float | Sequence[float]
Own = tuple[bool, bool]  #: whether the weights, and whether the biases, have the model's own prior


class Stack(nn.Module):
    """A network that is a list of layers, and carries the variances of its weights.

    Subclasses have the fields ``weight_variance`` and ``bias_variance``.
    """

    def __post_init__(self) -> None:
        # Lists, as a config file gives them, would make the module unhashable.
        for field in dataclasses.fields(self):
            if isinstance(value := getattr(self, field.name), list | np.ndarray):
                object.__setattr__(self, field.name, tuple(np.asarray(value).tolist()))
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(x.shape[0], *self.example_shape(x.shape[1:]))
        for layer in self.stack():
            x = layer(x)
        return x

    @nn.nowrap
    def init(self, rngs: Any, *arguments: Any, **keywords: Any) -> Any:
        """Flax's, but compiled as a whole rather than one operation at a time."""
        arrays = all(hasattr(one, "dtype") for one in (rngs, *arguments))
        if keywords or len(arguments) != 1 or not (is_plain_model(self) and arrays):
            return super().init(rngs, *arguments, **keywords)
        return _init(self, rngs, np.zeros((1, *arguments[0].shape[1:]), arguments[0].dtype))

    @nn.nowrap
    def stack(self) -> list[Layer]:
        """The layers, in the order they are applied."""
        raise NotImplementedError

    @nn.nowrap
    def example_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in which the first layer takes an example of this `shape`: by default, flat."""
        return (math.prod(shape),)


@compiled_with(static_argnums=0)
def _init(model: Stack, key: jax.Array, x: Any) -> Any:
    return nn.Module.init(model, key, x)


def initialisers(model: Stack, count: int) -> Iterator[dict[str, Any]]:
    """Keyword arguments that give each of ``count`` layers N(0, σw²/fan-in) and N(0, σb²)."""
    for weight, bias in zip(*layer_variances(model, count), strict=True):
        yield {
            "kernel_init": nn.initializers.variance_scaling(weight, "fan_in", "normal"),
            "bias_init": nn.initializers.normal(bias**0.5),
        }


def variances(model: Any, count: int | None, weight_variance: Any, bias_variance: Any) -> list[Any]:
    """σw² and σb², checked: each a scalar or ``(count,)``, by default the model's own."""
    given = {"weight_variance": weight_variance, "bias_variance": bias_variance}
    for name, value in given.items():
        if value is None and not isinstance(model, Stack):
            raise InputError(
                f"{name} must be given for {type(model).__name__}: only jaxgp's own models "
                "carry their variances. Flax's default initialisers have weight_variance=1.0 "
                "and bias_variance=0.0."
            )
        given[name] = _checked(name, getattr(model, name) if value is None else value, count)
    return list(given.values())


def chosen_prior(model: Any, weight: Any, bias: Any, precision: Any) -> tuple[dict[str, Any], Own]:
    """The fields that state a kernel's prior, checked: the two variances, or else the precision.

    Whichever is not used is None. A jaxgp model fills in a variance that is not given. For any
    other it stays None and is marked as the model's own, to be read once there is an input.
    """
    model = getattr(model, "__self__", model)
    if precision is None and isinstance(model, Stack):
        count = sum(isinstance(one, nn.Dense | nn.Conv) for one in model.stack())
        weight, bias = variances(model, count, weight, bias)
    elif precision is not None and (weight is not None or bias is not None):
        raise InputError(
            "Give prior_precision, or weight_variance and bias_variance, but not both."
        )
    checks.require_positive("prior_precision", precision, inf=True)
    given = {"weight_variance": weight, "bias_variance": bias}
    fields = {name: v if v is None else _checked(name, v, None) for name, v in given.items()}
    own = precision is None and weight is None, precision is None and bias is None
    return fields | {"prior_precision": precision}, own


def layer_variances(
    model: Any, count: int, weight_variance: Any = None, bias_variance: Any = None
) -> list[list[Any]]:
    """σw² and σb² as two lists with an entry for each of ``count`` layers."""
    return [
        list(value) if np.ndim(value) else [value] * count
        for value in variances(model, count, weight_variance, bias_variance)
    ]


def _checked(name: str, value: Any, count: int | None) -> Any:
    """A variance as one number, or as an array with one for each of ``count`` layers."""
    array = checks.as_array(name, value)
    if array.ndim > 1 or (count is not None and array.shape not in ((), (count,))):
        raise InputError(
            f"{name} must be one number, or one for each of the {count or ''} dense, "
            f"convolutional and embedding layers; got shape {array.shape}."
        )
    checks.require_positive(name, array, zero=True)
    if is_traced(array):
        return array
    return np.asarray(array, float) if array.ndim else float(array)


def check_sizes(name: str, sizes: Any) -> None:
    """Refuse anything but a sequence of positive integers."""
    if not isinstance(sizes, Sequence) or not all(
        isinstance(size, int | np.integer) and size > 0 for size in sizes
    ):
        raise InputError(f"{name} must hold positive integers, such as (64, 64); got {sizes!r}.")


def dense_layers(
    hidden: Sequence[int], outputs: int, activation: Layer, inits: Iterator[dict[str, Any]]
) -> list[Layer]:
    """Dense layers with the activation between them."""
    checks.require_count("outputs", outputs)
    layers: list[Layer] = []
    for width in hidden:
        layers += [nn.Dense(width, **next(inits)), activation]
    return [*layers, nn.Dense(outputs, **next(inits))]
