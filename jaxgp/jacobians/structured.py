"""Per-example Jacobians: layer by layer, or dense by forward or reverse differentiation."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.jacobians.blocks import Explicit, Jacobian, Layer, over_outputs
from jaxgp.jacobians.network import Network
from jaxgp.linalg.factor import einsum, in_full_precision
from jaxgp.linalg.tiling import map_rows
from jaxgp.pytrees import PyTree, Static, one_row, row_count, take_rows
from jaxgp.tracing.discovery import feeds_readout


@jax.jit
@in_full_precision
def jacobian(network: Network, x: PyTree, left: Array | None = None) -> Jacobian:
    """J(x), or leftᵀ J(x) for `left` of shape (n, c, k), with its layers in factored form.

    One backward pass for each output gives the derivatives in every layer's units, found by adding
    zeros to them, and the ordinary gradients of all other weights.
    """
    network = network.at(x)
    program, sites, _ = network.trace(x)
    factored = {leaf for site in sites for leaf in site.layout[:2]}
    others = {
        i: part.ravel() for i, part in network.pick(network.params).items() if i not in factored
    }

    def blocks_of(example: PyTree, cotangents: Array | None) -> list[Explicit | Layer]:
        def run(nudges: dict[int, Array], others: dict[int, Array]) -> tuple[Array, list[Array]]:
            arguments = network.with_parts(others).leaves + jax.tree.leaves(example)
            values = program.run(arguments, nudges)
            return values[program.result], [site.inputs(values[site.source]) for site in sites]

        avals = {site.result: program.avals[site.result] for site in sites}
        zeros = {value: jnp.zeros(aval.shape, aval.dtype) for value, aval in avals.items()}
        outputs, pull_fn, inputs = jax.vjp(run, zeros, others, has_aux=True)
        rows = jnp.eye(len(outputs), dtype=outputs.dtype) if cotangents is None else cotangents.T
        units, gradients = jax.vmap(pull_fn)(rows)
        layers = [
            Layer(a, jax.vmap(site.units)(units[site.result]), site.layout)
            for site, a in zip(sites, inputs, strict=True)
        ]
        return [*layers, *(Explicit(values, leaf) for leaf, values in gradients.items())]

    blocks = jax.vmap(blocks_of)(take_rows(x, np.s_[:, None]), left)
    if left is None and len(sites) > 1 and feeds_readout(program, *sites[-2:]):
        hidden, readout = len(sites) - 2, sites[-1].layout
        weights = readout.to_matrix(network.leaves[readout.weight])
        blocks[hidden] = _merged(blocks[hidden], weights)
    return Jacobian(tuple(part for block in blocks for part in _masked(block, network.indices)))


def _merged(layer: Any, readout: Array) -> Layer:
    """For b = W[o, c] s[o], the one row s ‖W[o]‖ has the same products summed over outputs."""
    squares = (readout**2).sum(1, keepdims=True)
    directions = readout * jax.lax.rsqrt(jnp.where(squares > 0, squares, 1))
    merged = over_outputs(layer.gradients * directions.T[None, :, None])
    return replace(layer, merged=merged[:, None])


def _masked(block: Explicit | Layer, indices: dict[int, Array]) -> list[Any]:
    """The columns of a partly active layer, without forming those of its other weights."""
    if isinstance(block, Explicit) or not indices.keys() & block.layout[:2]:
        return [block]
    layout = block.layout
    bias = [Explicit(b.values[..., indices.get(b.leaf, np.s_[:])], b.leaf) for b in block.bias()]
    if layout.weight not in indices:
        return [Layer(block.inputs, block.gradients, layout._replace(bias=None)), *bias]
    index = jnp.unravel_index(indices[layout.weight], layout.shape)
    arranged = [index[axis] for axis in layout.axes], [layout.shape[axis] for axis in layout.axes]
    row, unit = jnp.divmod(jnp.ravel_multi_index(*arranged, mode="clip"), layout.fan_out)
    values = einsum("ntk,nctk->nck", block.inputs[..., row], block.gradients[..., unit])
    return [Explicit(values, layout.weight), *bias]


@in_full_precision
def reverse_jacobian(network: Network, x: PyTree) -> Jacobian:
    """The dense Jacobian from c backward passes an example."""
    one_fn = jax.jacrev(lambda weights, example: network.with_weights(weights)(example)[0])
    dense = jax.vmap(one_fn, (None, 0))(network.weights(), take_rows(x, np.s_[:, None]))
    return _from_dense(network, dense)


def forward_jacobian(network: Network, x: PyTree, elements: float) -> Jacobian:
    """The dense Jacobian from p forward passes, as many at once as fit in `elements`."""
    p = network.size
    column_fn = jax.vmap(lambda k: network.jvp(x, jax.nn.one_hot(k, p, dtype=network.dtype))[1])
    limit = elements / (2 * p + row_count(x) * cost(network, x).forward)
    return _from_dense(network, jnp.moveaxis(map_rows(column_fn, jnp.arange(p), limit), 0, -1))


def _from_dense(network: Network, dense: Array) -> Jacobian:
    return Jacobian(tuple(Explicit(values, leaf) for leaf, values in network.split(dense).items()))


class Cost(NamedTuple):
    """Array elements held for each example."""

    forward: int  #: by a forward pass
    structured: int  #: by `jacobian`, and by multiplying out its layers of several positions
    outputs: int  #: c


def cost(network: Network, x: PyTree) -> Cost:
    return _cost.eval_shape(network, one_row(x)).value


@jax.jit
def _cost(network: Network, x: PyTree) -> Static:
    program, _, data = network.at(x).trace(x)
    forward = sum(op.size() for op in program.operations if data.intersection(op.outputs))
    c = program.shape(program.result)[0]
    shapes = jacobian.eval_shape(network, x)
    layers = shapes.layers
    products = sum(math.prod(layer.layout.shape) for layer in layers if layer.positions > 1)
    held = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    return Static(Cost(forward + 1, (1 + c) * forward + 2 * held + 2 * c * products, c))
