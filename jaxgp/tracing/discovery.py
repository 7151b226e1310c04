"""Find the dense and convolutional layers of any network, from what it computes.

An array counts as a layer's weights only if it has exactly one use, as it is or transposed, as an
operand of a product or convolution with something that depends on the input. Weights that are
shared, masked, normalised or used inside a loop fail that test, and get ordinary gradients.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.tracing.program import Operation, Program

PRODUCTS = ("dot_general", "conv_general_dilated")
_SHIFTS = ("add", "reshape", "slice", "convert_element_type")


class Layout(NamedTuple):
    """How a layer's weights lie in `params`: transposed by `axes` they are an (i, o) matrix."""

    weight: int  #: the leaf that holds the weights
    bias: int | None  #: the leaf that holds one bias for each of the o units, if there is one
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    fan_out: int

    def to_matrix(self, flat: Any) -> Any:
        """(size,) in the leaf's order, as (i, o)."""
        return flat.reshape(self.shape).transpose(self.axes).reshape(-1, self.fan_out)

    def to_flat(self, matrices: Any) -> Any:
        """(..., i, o), as (..., size) in the leaf's order."""
        leading = matrices.shape[:-2]
        arranged = matrices.reshape(-1, *(self.shape[axis] for axis in self.axes))
        return arranged.transpose(0, *(np.argsort(self.axes) + 1).tolist()).reshape(*leading, -1)


class Site(NamedTuple):
    """Where a layer acts in a program. It maps t positions from i inputs to o units."""

    layout: Layout
    operation: Operation
    source: int  #: the value that the layer reads
    source_axes: tuple[int, ...]  #: these transpose it to (positions..., inputs...)
    result_axes: tuple[int, ...]  #: these transpose its result to (positions..., units...)

    @property
    def result(self) -> int:
        return self.operation.outputs[0]

    def inputs(self, source: Array) -> Array:
        """(t, i): for a convolution, the patch under the filter at each position."""
        source = source.transpose(self.source_axes)
        if self.operation.name == "conv_general_dilated":
            window = [self.layout.shape[axis] for axis in self.layout.axes[:-2]]
            source = _patches(source, window, self.operation.params)
        return source.reshape(-1, math.prod(self.layout.shape) // self.layout.fan_out)

    def units(self, result: Any) -> Any:
        """(t, o), from an array shaped like the layer's result."""
        return result.transpose(self.result_axes).reshape(-1, self.layout.fan_out)


def find_layers(program: Program, leaves: Iterable[int], data: set[int]) -> list[Site]:
    """The layers among `leaves`, in the order they run. `data` holds what depends on the input."""
    leaves = list(leaves)
    sites = [site for leaf in leaves if (site := _as_layer(program, leaf, data))]
    others = set(leaves) - {site.layout.weight for site in sites}
    forms = {_rearranged(program, leaf)[-1]: leaf for leaf in others}
    origins = {value: leaf for value, leaf in forms.items() if program.only_use(value)}
    sites = [_with_bias(program, site, origins) for site in sites]
    return sorted(sites, key=lambda site: site.result)


def feeds_readout(program: Program, hidden: Site, last: Site) -> bool:
    """Whether `last` gives the outputs, and each of its inputs depends on one unit of `hidden`.

    The derivative of output c in unit o is then W[o, c] times a slope that all outputs share.
    """
    shape, reached = program.shape(hidden.result), program.downstream([hidden.result])
    plain = math.prod(shape) == hidden.layout.fan_out and program.shape(last.source) == shape
    in_order = [
        axes == tuple(sorted(axes))
        for axes in (hidden.result_axes, last.source_axes, last.result_axes)
    ]
    if not (plain and all(in_order) and last.operation.name == "dot_general"):
        return False
    after = program.downstream([last.result])

    def harmless(operation: Operation) -> bool:
        read, made = reached.intersection(operation.inputs), operation.outputs
        if not after.intersection(made):
            return operation.is_elementwise() and all(program.shape(v) == shape for v in made)
        # Beyond the read-out, the outputs may only be shifted and given another shape.
        once = sum(value in reached for value in operation.inputs) == 1 and read <= after
        kept = operation.name in _SHIFTS and not operation.params.get("dimensions")
        kept |= operation.name == "squeeze"
        return once and kept and program.avals[made[0]].size == last.layout.fan_out

    others = (op for op in program.operations if op is not last.operation)
    sized = program.avals[last.result].size == last.layout.fan_out
    return sized and all(harmless(op) for op in others if reached.intersection(op.inputs))


def _as_layer(program: Program, leaf: int, data: set[int]) -> Site | None:
    value, axes = leaf, tuple(range(len(program.shape(leaf))))
    while (use := program.only_use(value)) and use.name == "transpose":
        value, axes = use.outputs[0], tuple(axes[axis] for axis in use.params["permutation"])
    if use is None or use.name not in PRODUCTS:
        return None
    side = use.inputs.index(value)
    source = use.inputs[1 - side]
    if source not in data or program.avals[source].dtype != program.avals[leaf].dtype:
        return None
    read = _product_axes if use.name == "dot_general" else _convolution_axes
    if (found := read(use, side, len(axes), len(program.shape(source)))) is None:
        return None
    fan_in_axes, unit_axes, source_axes, result_axes = found
    fan_out = math.prod(program.shape(value)[axis] for axis in unit_axes)
    order = tuple(axes[axis] for axis in (*fan_in_axes, *unit_axes))
    layout = Layout(leaf, None, program.shape(leaf), order, fan_out)
    return Site(layout, use, source, tuple(source_axes), tuple(result_axes))


def _product_axes(use: Operation, side: int, weight_rank: int, source_rank: int) -> Any:
    contracted, batch = use.params["dimension_numbers"]
    if batch[0]:
        return None
    units = [axis for axis in range(weight_rank) if axis not in contracted[side]]
    positions = [axis for axis in range(source_rank) if axis not in contracted[1 - side]]
    # A product lays out its left operand's free axes first.
    result = np.roll(np.arange(len(units) + len(positions)), 0 if side else -len(units)).tolist()
    return contracted[side], units, (*positions, *contracted[1 - side]), result


def _convolution_axes(use: Operation, side: int, weight_rank: int, source_rank: int) -> Any:
    if side == 0 or use.params["feature_group_count"] * use.params["batch_group_count"] > 1:
        return None
    source, weight, result = use.params["dimension_numbers"]
    channels_last = lambda spec: (spec[0], *spec[2:], spec[1])
    return (*weight[2:], weight[1]), weight[:1], channels_last(source), channels_last(result)


def _patches(images: Array, window: list[int], params: dict[str, Any]) -> Array:
    """(batch, positions..., offsets × channels). Slices, as XLA's own extraction is slow on CPU."""
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, step - 1) for (low, high), step in edges), (0, 0, 0)]
    images = lax.pad(images, jnp.zeros((), images.dtype), padding)

    def offsets(axis: int) -> Iterator[slice]:
        step, length = params["rhs_dilation"][axis], images.shape[axis + 1]
        for tap in range(window[axis]):
            stop = length - (window[axis] - 1 - tap) * step
            yield slice(tap * step, stop, params["window_strides"][axis])

    taps = itertools.product(*map(offsets, range(len(window))))
    return jnp.concatenate([images[:, *tap] for tap in taps], axis=-1)


_REARRANGEMENTS = ("transpose", "reshape", "squeeze", "broadcast_in_dim")


def _rearranged(program: Program, value: int) -> list[int]:
    """`value` and its successive forms, for as long as their one use only moves elements about."""
    chain = [value]
    while (use := program.only_use(chain[-1])) and use.name in _REARRANGEMENTS:
        chain.append(use.outputs[0])
    return chain


def _follow(program: Program, labels: np.ndarray, chain: list[int]) -> np.ndarray:
    """Where the elements of the first value in `chain` lie in its last."""
    for value, following in itertools.pairwise(chain):
        use, shape = program.uses[value][0], program.shape(following)
        assert use is not None
        if use.name == "broadcast_in_dim":
            kept = dict(zip(use.params["broadcast_dimensions"], labels.shape, strict=True))
            labels = np.broadcast_to(
                labels.reshape([kept.get(a, 1) for a in range(len(shape))]), shape
            )
        elif use.name == "squeeze":
            labels = labels.reshape(shape)
        else:
            order = use.params.get("permutation") or use.params.get("dimensions")
            labels = (labels.transpose(order) if order else labels).reshape(shape)
    return labels


def _with_bias(program: Program, site: Site, origins: dict[int, int]) -> Site:
    """Attach the leaf, if any, whose only use is to add its element k to the layer's unit k."""
    chain, shape = _rearranged(program, site.result), program.shape(site.result)
    use = program.only_use(chain[-1])
    if use is None or use.name != "add" or program.avals[use.outputs[0]].size != math.prod(shape):
        return site
    leaf = origins.get(use.inputs[1 - use.inputs.index(chain[-1])])
    if leaf is None or program.avals[leaf].size != site.layout.fan_out:
        return site
    units = np.empty(math.prod(shape), int)
    units[site.units(np.arange(units.size).reshape(shape))] = np.arange(site.layout.fan_out)
    elements = np.arange(site.layout.fan_out).reshape(program.shape(leaf))
    added = _follow(program, elements, _rearranged(program, leaf))
    if (_follow(program, units.reshape(shape), chain) != added).any():
        return site
    return site._replace(layout=site.layout._replace(bias=leaf))
