"""Read a Flax model as the little that its infinite-width limit depends on.

Widths and variances are left out, so models that differ only in those share compiled code.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import flax.linen as nn

from jaxgp import layers as ours
from jaxgp.errors import InputError
from jaxgp.kernels.infinite.activations import NoLimitError, limit_of
from jaxgp.kernels.infinite.moments import Moments
from jaxgp.models.base import Stack
from jaxgp.models.mlp import MLP
from jaxgp.models.width import weighted_layers

Padding = str | tuple[int, int]


@dataclass(frozen=True)
class Weighted:
    """A dense layer, or with a window a convolution. Each tuple has an entry a position axis."""

    bias: bool
    window: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[Padding, ...] = ()


@dataclass(frozen=True)
class Pool:
    window: int | tuple[int, ...]
    strides: int | tuple[int, ...] | None
    padding: str


@dataclass(frozen=True)
class Collapse:
    """The end of the position axes: averaged over, or else flattened into the channels."""

    averaged: bool


@dataclass(frozen=True)
class Norm:
    epsilon: float


@dataclass(frozen=True)
class Sum:
    branch: tuple["Layer", ...]
    shortcut: tuple["Layer", ...]


Layer = Weighted | Pool | Collapse | Norm | Sum | Moments


@dataclass(frozen=True)
class Architecture:
    """The layers, the number of outputs, and whether inputs may lack their channel axis."""

    layers: tuple[Layer, ...]
    outputs: int
    implied_channel: bool

    def example_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """One example as (*positions, channels)."""
        rank = len(getattr(self.layers[0], "window", ())) if self.implied_channel else 0
        return (*shape, 1) if len(shape) == rank else shape


def read(model: Any) -> Architecture:
    """The architecture of a jaxgp model or a `Sequential`; `NoLimitError` names what has none."""
    if not isinstance(model, Stack | nn.Sequential):
        raise NoLimitError(
            model, "only jaxgp's models and flax.linen.Sequential show the layers they apply"
        )
    modules = model.stack() if isinstance(model, Stack) else [model]
    if isinstance(model, MLP):
        modules = [ours.Flatten(), *modules]
    weighted = list(weighted_layers(modules))
    if len({id(layer) for layer in weighted}) < len(weighted):
        raise NoLimitError(model, "it applies one layer twice, and so shares weights")
    layers, units = _read_all(modules, _Units(gaussian=False, centred=False))
    if not (units.gaussian and units.centred):
        raise InputError(
            "The model's outputs are not Gaussian in the limit: end it with a Dense layer, or "
            "with a Conv and a GlobalAvgPool."
        )
    if units.normalised:
        raise InputError(
            "A LayerNorm acts on the model's outputs, which stay few in the limit and so are not "
            "Gaussian once normalised: remove it, or put a Dense layer after it."
        )
    implied_channel = isinstance(model, Stack) and isinstance(layers[0], Weighted)
    return Architecture(layers, int(weighted[-1].features), implied_channel)


def walk(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Every layer in order, those inside residuals too."""
    for layer in layers:
        yield from walk(layer.branch + layer.shortcut) if isinstance(layer, Sum) else [layer]


class _Units(NamedTuple):
    """What is known of a layer's units in the limit."""

    gaussian: bool  #: they are independent copies of one Gaussian process
    centred: bool  #: their mean is zero, whatever the input of the enclosing branch
    normalised: bool = False  #: a LayerNorm has acted on them since their weighted layer


def _read_all(modules: Sequence[Any], units: _Units) -> tuple[tuple[Layer, ...], _Units]:
    layers: tuple[Layer, ...] = ()
    for module in modules:
        more, units = _read_one(module, units)
        layers += more
    return layers, units


def _read_one(module: Any, units: _Units) -> tuple[tuple[Layer, ...], _Units]:
    kind = type(module)  # exact types: a subclass may compute anything
    if kind is nn.Sequential:
        return _read_all(module.layers, units)
    if kind is ours.Residual:
        return _read_residual(module, units)
    if kind in (nn.Dense, nn.Conv):
        layer = _read_conv(module) if kind is nn.Conv else Weighted(bool(module.use_bias))
        return (layer,), _Units(gaussian=True, centred=True)
    if kind is ours.AvgPool:
        return (Pool(_frozen(module.window), _frozen(module.strides), module.padding),), units
    if kind is ours.GlobalAvgPool:
        return (Collapse(averaged=True),), units
    if kind is ours.Flatten:
        return (Collapse(averaged=False),), units._replace(gaussian=False)
    if kind is nn.LayerNorm:
        if _frozen(module.reduction_axes) not in (-1, (-1,)):
            raise NoLimitError(module, "it must normalise over the channels alone")
        return (Norm(float(module.epsilon)),), units._replace(normalised=True)
    if kind is nn.Dropout and (module.deterministic or module.rate == 0):
        return (), units
    if isinstance(module, nn.Module) or not callable(module):
        raise NoLimitError(module, "see the list of supported layers in the manual")
    moments = limit_of(module)
    if not units.gaussian:
        raise NoLimitError(
            module,
            "its input is not Gaussian here. An activation must follow a Dense or Conv layer, "
            "with only pooling, LayerNorm or residuals between",
        )
    return (moments,), _Units(gaussian=False, centred=False)


def _read_residual(module: Any, units: _Units) -> tuple[tuple[Layer, ...], _Units]:
    branch, after = _read_all(module.layers, units._replace(centred=False))
    shortcut, skipped = _read_all(module.shortcut, units)
    if not (after.gaussian and after.centred):
        raise NoLimitError(
            module, "its branch must end in Dense or Conv to be independent of the skip path"
        )
    normalised = after.normalised or skipped.normalised
    return (Sum(branch, shortcut),), skipped._replace(normalised=normalised)


def _read_conv(conv: nn.Conv) -> Weighted:
    window = _per_axis(conv.kernel_size, 1)
    rank = len(window)
    plain = set(_per_axis(conv.input_dilation, rank)) == {1} and conv.feature_group_count == 1
    if not plain or conv.mask is not None:
        raise NoLimitError(conv, "it has groups, a mask or a dilated input")
    layer = Weighted(
        bool(conv.use_bias),
        window,
        _per_axis(conv.strides, rank),
        _per_axis(conv.kernel_dilation, rank),
    )
    padding: Any = conv.padding
    if isinstance(padding, str):
        if padding not in ("SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL"):
            raise NoLimitError(conv, f"its padding is {padding!r}")
        return replace(layer, padding=(padding,) * rank)
    sides = [
        _per_axis(side, 2) for side in ([padding] * rank if isinstance(padding, int) else padding)
    ]
    return replace(layer, padding=tuple((low, high) for low, high in sides))


def _per_axis(value: Any, rank: int) -> tuple[int, ...]:
    value = 1 if value is None else value
    return (value,) * rank if isinstance(value, int) else tuple(map(int, value))


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, Sequence) else value
