"""Per-example Jacobians: layer by layer, or dense by forward or reverse differentiation.

For a layer z = a W, the derivative of an output in W is the outer product a ⊗ b, where b is its
derivative in z. `jacobian` runs the network's graph once for each example to collect every layer's
a, and differentiates it to collect the b. Those two factors are far smaller than their product, and
`blocks.py` works with them as they are.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.jacobians.blocks import Block, Explicit, Jacobian, Layer, over_outputs
from jaxgp.jacobians.graph import Graph
from jaxgp.jacobians.network import Network, each_row
from jaxgp.jacobians.tables import Lookup, Tied
from jaxgp.jacobians.view import View
from jaxgp.linalg.factor import einsum, in_full_precision
from jaxgp.linalg.tiling import map_rows
from jaxgp.pytrees import PyTree, Static, one_row, row_count
from jaxgp.tracing.discovery import Piece, Sites, feeds_readout
from jaxgp.tracing.program import Place, Program, walk


@jax.jit
def jacobian(network: Network, x: PyTree) -> Jacobian:
    """J(x), (n, c, p), with its layers in factored form. A `View` gives only its own outputs."""
    return _with_outputs(network, x)[1]


def outputs(network: Network, x: PyTree) -> Array:
    """`network(x)`, computed as `jacobian` computes it, so that XLA can share the work."""
    return View.of(x).chosen(_with_outputs(network, x)[0])


@jax.jit
def _with_outputs(network: Network, x: PyTree) -> tuple[Array, Jacobian]:
    return pulled_back(network, x, _chosen)


def _chosen(example: View, row: Array, f: Array) -> Array:
    """The `left_fn` of `pulled_back` that gives J itself, for the outputs that are wanted."""
    return example.cotangents(f)


@in_full_precision
def pulled_back(
    network: Network, x: PyTree, left_fn: Callable[[View, Array, Array], Array]
) -> tuple[Array, Jacobian]:
    """The (n, c) outputs f, and the Jacobian U J, for a (k, c) matrix U of each example's own.

    U is `left_fn(example, row, f)`, where `row` is the example's place in x. One backward pass for
    each row of U gives the derivatives in every layer's units, found by adding zeros to them, and
    the ordinary gradients of all other weights.
    """
    network, view = network.at(x), View.of(x)
    graph = network.graph(x)
    layers, dense = factored_layers(network, graph)
    sites = [site for layer in layers for site in layer]
    weights = network.pick(network.params)
    others = {i: weights[i].ravel() for i in dense}

    def blocks_of(example: View, row: Array) -> tuple[Array, list[Block]]:
        def run(nudges: dict[Place, Array], others: dict[int, Array]) -> tuple[Array, Any]:
            wanted = [site.place(site.source) for site in sites]
            leaves = network.with_parts(others).leaves
            values = graph.run(leaves, example, nudges, wanted, looped=True)
            return values[graph.result], values

        zeros = {site.place(site.result): site.zeros() for site in sites}
        outputs, pull_fn, values = jax.vjp(run, zeros, others, has_aux=True)
        units, gradients = jax.vmap(pull_fn)(left_fn(example, row, outputs))
        found = [block for own in layers for block in _layers(own, values, units, outputs.dtype)]
        explicit = (Explicit(part, Piece(i)) for i, part in gradients.items())
        return outputs, [*_tied(found), *explicit]

    f, blocks = jax.vmap(blocks_of)(each_row(view), jnp.arange(row_count(view)))
    if left_fn is _chosen and view.outputs is None and _ends_plainly(graph, layers):
        hidden = next(k for k, b in enumerate(blocks) if b.piece == layers[-2][0].layout.weights)
        readout = layers[-1][0].layout
        blocks[hidden] = _merged(blocks[hidden], readout.to_matrix(network.leaves[readout.weight]))
    return f, Jacobian(tuple(part for block in blocks for part in _masked(block, network.indices)))


def factored_layers(network: Network, graph: Graph) -> tuple[list[Sites], dict[int, str]]:
    """The layers that stay factored, and why each other active leaf gets ordinary gradients."""
    layers, dense = graph.found[0], dict(graph.found[1])
    layouts = [(sites[0].layout, sites[0].looks_up) for sites in layers]
    special = {layout.weight for layout, looks_up in layouts if looks_up or layout.slices > 1}
    masked = {one.weight for one, _ in layouts if network.indices.keys() & one[:2]} & special
    for layout, _ in layouts:
        leaves = (leaf for leaf in layout[:2] if leaf is not None and layout.weight in masked)
        dense.update(dict.fromkeys(leaves, "partly masked"))
    return [sites for sites in layers if sites[0].layout.weight not in masked], dense


def _layers(sites: Sites, values: Any, units: Any, dtype: Any) -> list[Layer]:
    """For one example, the block of each layer in a stack, with the positions of all its sites.

    `values` has what the sites read, and `units` the derivatives in what they give, by place.
    """
    a = [site.by_layer(site.inputs, values[site.place(site.source)]) for site in sites]
    b = [
        jax.vmap(functools.partial(site.by_layer, site.units))(units[site.place(site.result)])
        for site in sites
    ]
    inputs, gradients = jnp.concatenate(a, 1), jnp.concatenate(b, 2, dtype)
    if sites[0].looks_up:
        kind, gradients = Lookup, jnp.where(inputs[None, ..., None] < 0, 0, gradients)
    else:
        kind, inputs = Layer, inputs.astype(dtype)  # type: ignore[assignment]
    layouts = (sites[0].layout._replace(part=k) for k in range(len(inputs)))
    return [kind(inputs[one.part], gradients[:, one.part], one) for one in layouts]


def _tied(layers: list[Layer]) -> list[Block]:
    """The layers, with a read-out and the embedding whose table it shares as one block."""
    tables = {layer.piece: layer for layer in layers if isinstance(layer, Lookup)}
    blocks: dict[Piece, Block] = {}
    for layer in layers:
        if layer is not tables.get(layer.piece, layer):
            blocks[layer.piece] = Tied(tables[layer.piece], layer)
        blocks.setdefault(layer.piece, layer)
    return list(blocks.values())


def _ends_plainly(graph: Graph, layers: list[Sites]) -> bool:
    """Whether the last two layers are used once each, outside any loop, as `feeds_readout` asks."""
    sites = [site for layer in layers for site in layer]
    leaves, last = [site.layout.weight for site in sites], sites[-2:]
    once = all(leaves.count(s.layout.weight) == 1 and not (s.sliced or s.looks_up) for s in last)
    return len(last) == 2 and once and feeds_readout(graph.program, *last)


def _merged(layer: Any, readout: Array) -> Layer:
    """The last hidden layer, with a cheaper form of its gradients for sums over the outputs.

    Under a `readout` W, (o, c), they are b[c, o] = W[o, c] s[o] for slopes s that all outputs
    share. So Σ_c b b' = s s' ‖W[o]‖², which is the product of the single rows s ‖W[o]‖.
    """
    squares = (readout**2).sum(1, keepdims=True)
    directions = readout * jax.lax.rsqrt(jnp.where(squares > 0, squares, 1))
    merged = over_outputs(layer.gradients * directions.T[None, :, None])
    return replace(layer, merged=merged[:, None])


def _masked(block: Block, indices: dict[int, Array]) -> list[Any]:
    """The columns of a partly active layer, without forming those of its other weights."""
    if not isinstance(block, Layer) or not indices.keys() & block.layout[:2]:
        return [block]
    layout = block.layout
    bias = [
        replace(b, values=b.values[..., indices.get(b.piece.leaf, slice(None))])
        for b in block.bias()
    ]
    if layout.weight not in indices:
        return [Layer(block.inputs, block.gradients, layout._replace(bias=None)), *bias]
    index = jnp.unravel_index(indices[layout.weight], layout.shape)
    arranged = [index[axis] for axis in layout.axes], [layout.shape[axis] for axis in layout.axes]
    row, unit = jnp.divmod(jnp.ravel_multi_index(*arranged, mode="clip"), layout.fan_out)
    values = einsum("ntk,nctk->nck", block.inputs[..., row], block.gradients[..., unit])
    return [Explicit(values, layout.weights), *bias]


@in_full_precision
def reverse_jacobian(network: Network, x: PyTree) -> Jacobian:
    """The dense Jacobian from c backward passes an example."""
    one_fn = jax.jacrev(lambda weights, example: network.with_weights(weights)(example)[0])
    dense = jax.vmap(one_fn, (None, 0))(network.weights(), each_row(x))
    return _from_dense(network, dense)


def forward_jacobian(network: Network, x: PyTree, elements: float) -> Jacobian:
    """The dense Jacobian from p forward passes, as many at once as fit in `elements`."""
    p = network.size
    column_fn = jax.vmap(lambda k: network.jvp(x, jax.nn.one_hot(k, p, dtype=network.dtype))[1])
    limit = elements / (2 * p + row_count(x) * cost(network, x).forward)
    return _from_dense(network, jnp.moveaxis(map_rows(column_fn, jnp.arange(p), limit), 0, -1))


def _from_dense(network: Network, dense: Array) -> Jacobian:
    """An (n, c, p) array as a `Jacobian`, with a block for each leaf."""
    return Jacobian(tuple(Explicit(part, Piece(i)) for i, part in network.split(dense).items()))


@dataclass(frozen=True, eq=False)
class Cost:
    """The array elements that passes through a network hold for each example, to size tiles by."""

    forward: int  #: by a forward pass
    fixed: int  #: by `jacobian`, for any number of outputs
    each: int  #: by `jacobian`, for each output
    known: int  #: by `Network.primed`, or zero if that is not worth it
    outputs: int  #: c
    shapes: Jacobian  #: of one output of one example
    dense: dict[int, str]  #: why each leaf that belongs to no layer does not
    convolves: bool  #: whether `jacobian` leaves XLA a convolution, which a loop would slow

    def structured(self, outputs: int, *, squared: bool = False) -> int:
        """The elements that `jacobian` holds for one example with so many `outputs`.

        With `squared`, that includes what its `marginals` or its `squared_sum` then need.
        """
        size = self.fixed + outputs * self.each
        for block in self.shapes.blocks if squared else ():
            written, t = block.multiplied(outputs), block.positions
            pairs = (t > 1) * t * sum(leaf.size for leaf in jax.tree.leaves(block))
            size += 2 * outputs * written if written else pairs
        return size


def cost(network: Network, x: PyTree) -> Cost:
    """The `Cost` of examples like those of x. It is traced once for each shape, and never run."""
    return _cost.eval_shape(network, one_row(x)).value


@jax.jit
def _cost(network: Network, x: PyTree) -> Static:
    network, view = network.at(x), View.of(x)
    graph = network.graph(x)
    start, rest = graph.size(graph.start) * (view.known is None), graph.size(graph.rest)
    one = replace(view, outputs=jax.ShapeDtypeStruct((1, 1), jnp.int32))  # type: ignore[arg-type]
    shapes = jacobian.eval_shape(network, one_row(one))
    inputs = sum(layer.inputs.size for layer in shapes.layers)
    each = rest + 2 * (sum(leaf.size for leaf in jax.tree.leaves(shapes)) - inputs)
    each += graph.largest_patches()
    known, forward = graph.worth_keeping() * (view.known is None), start + rest + 1
    c = math.prod(network.output_shape(x))
    dense = factored_layers(network, graph)[1]
    operations = walk(Program(jacobian, network, one_row(one)).operations)
    convolves = any(operation.name == "conv_general_dilated" for operation in operations)
    return Static(Cost(forward, forward + 2 * inputs, each, known, c, shapes, dense, convolves))


@jax.jit
def _may_prime(network: Network, x: PyTree) -> Static:
    """Whether the frozen start is worth keeping. This traces less than `cost` does."""
    return Static(bool(network.graph(x).worth_keeping()))


def primed(network: Network, x: PyTree, elements: float) -> PyTree:
    """`network.primed(x)` if that saves work, and fits in a quarter of so many `elements`."""
    if View.of(x).known is not None or not _may_prime.eval_shape(network, one_row(x)).value:
        return x
    own = cost(network, x)
    fits = 0 < row_count(x) * own.known <= elements / 4
    return network.primed(x, max(1, elements / 2 / own.forward)) if fits else x
