"""A user's network as a function of one flat vector of weights.

Kernels, posteriors and trainers all see `apply_fn(params, x)` through a `Network`. It gives (n, c)
outputs whatever their shapes were, and takes a (p,) vector of the active weights whatever pytree
they came in. It also checks, once, that an example's outputs depend on that example alone.
"""

import abc
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxgp import checks, inputs
from jaxgp.compiling import compiled, compiled_with
from jaxgp.errors import InputError
from jaxgp.jacobians.graph import Graph
from jaxgp.jacobians.view import View, plain
from jaxgp.jacobians.weights import Leafwise, check_params, select
from jaxgp.linalg.factor import in_full_precision
from jaxgp.linalg.tiling import map_rows, sum_rows
from jaxgp.pytrees import (
    Fixed,
    PyTree,
    Static,
    is_traced,
    one_row,
    owned,
    pytree,
    row_count,
    static,
    take_rows,
    under_trace,
)
from jaxgp.tracing import inspection
from jaxgp.tracing.discovery import PRODUCTS
from jaxgp.tracing.program import Program, run_quickly
from jaxgp.tracing.snapshot import ChangedFunctionError, Snapshot

_PROBE_ROWS = 3


class Conversion(abc.ABC):
    """A function made from another library's model, which is compared with that model once."""

    compared: bool = False

    @abc.abstractmethod
    def compare(self, frozen: PyTree, params: PyTree, x: PyTree) -> None:
        """Raise unless the two agree on these arguments."""


@pytree
class Network(Fixed):
    """`apply_fn(params, x)`, and which p of its weights are active. x may be a `View`.

    Attributes:
        apply_fn: A `Snapshot` of the user's function, with any state that they bound to it.
        indices: For each partly active leaf, the flat positions of its active weights.
        active: The positions of the active leaves. None stands for "the last layer" until `at`
            has seen an input to find it with.
        precision: The floating type that it computes in, once that is settled. Frozen arrays are
            held in their own type if it is narrower.
    """

    apply_fn: Partial
    params: PyTree
    indices: dict[int, Array]
    active: tuple[int, ...] | None = static()
    precision: np.dtype | None = static(default=None, saved=False)

    def __post_init__(self) -> None:
        if not isinstance(self.apply_fn.func, Snapshot):
            object.__setattr__(self, "apply_fn", self._calling(Snapshot(self.apply_fn.func)))

    @classmethod
    def create(cls, apply_fn: Callable[..., Any], params: PyTree, subset: Any = None) -> "Network":
        """Check and copy a user's arguments. `subset` is as in `jacobian_kernel`."""
        if not callable(apply_fn) or hasattr(apply_fn, "apply"):
            raise InputError(
                f"apply_fn must be a function of (params, x), such as model.apply, but is a "
                f"{type(apply_fn).__name__}."
            )
        check_params(params)
        apply_fn = apply_fn if isinstance(apply_fn, Partial) else Partial(apply_fn)
        return cls(owned(apply_fn), owned(params), *select(params, subset))

    def at(self, x: PyTree) -> "Network":
        """This network for inputs like x: its function pinned, and "last_layer" resolved."""
        self.compare_conversions(x)
        network = replace(self, apply_fn=self._calling(self._pinned(x)))
        if self.active is not None:
            return network
        network = replace(network, active=_last_layer.eval_shape(network, one_row(x)).value)
        return network if self.precision is None else network.cast_to(self.precision)

    def compare_conversions(self, x: PyTree) -> None:
        """Have each `Conversion` that the function calls compared with its source, on x.

        Left alone it would see only tracers, and be compared on made-up inputs. If it is the
        function itself, it is asked directly. Otherwise the function is run on a few rows.
        """
        fn, x = self.apply_fn, plain(x)
        snapshot = Snapshot.of(fn.func)
        callees = (one.func if isinstance(one, Partial) else one for one in snapshot.callees)
        waiting = [one for one in callees if isinstance(one, Conversion) and not one.compared]
        shapes_only = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))
        if not waiting or shapes_only or is_traced(x):
            return
        if isinstance(snapshot.original, Conversion):
            snapshot.original.compare(fn.args[0], self.params, x)
        elif not under_trace(self):
            fn(self.params, checks.cast(inputs.spread_rows(x, _PROBE_ROWS), self.dtype))
            for one in waiting:  # one under a vmap saw only tracers, and always will
                one.compared = True

    def cast_to(self, dtype: np.dtype) -> "Network":
        """This network computing in `dtype`; `checks.cast` calls this and casts no leaf itself.

        Frozen arrays of a narrower type, such as a backbone in bfloat16, stay in it to save memory.
        """

        def frozen(leaf: Any) -> Any:
            narrow = checks.is_floating_array(leaf) and leaf.dtype.itemsize < dtype.itemsize
            return checks.cast(leaf, leaf.dtype if narrow else dtype)

        leaves, structure = jax.tree.flatten(self.params)
        active = set(self.active or ())
        leaves = [checks.cast(w, dtype) if i in active else frozen(w) for i, w in enumerate(leaves)]
        apply_fn, indices = jax.tree.map(frozen, (self.apply_fn, self.indices))
        params = jax.tree.unflatten(structure, leaves)
        return Network(apply_fn, params, indices, self.active, dtype)

    def _calling(self, fn: Snapshot) -> Partial:
        """`fn` with the arguments that are bound to `apply_fn`."""
        return Partial(fn, *self.apply_fn.args, **self.apply_fn.keywords)

    def _pinned(self, x: PyTree, rows: int = inspection.BATCH) -> Snapshot:
        """The function, traced on so many `rows` like those of x, in the network's precision."""

        def used(leaf: Any) -> Any:
            floating = checks.is_floating(leaf) and self.precision is not None
            return jax.ShapeDtypeStruct(np.shape(leaf), self.precision) if floating else leaf

        x, fn, params = plain(x), self.apply_fn, self.params
        arguments, keywords = jax.tree.map(used, ((*fn.args, params), fn.keywords))
        batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), x)
        try:
            return Snapshot.of(fn.func).pinned(*arguments, batch, **keywords)
        except ChangedFunctionError:
            raise
        except Exception as error:
            listed = f" {inputs.LIST_REMEDY}" * inputs.is_array_list(x)
            raise InputError(
                f"apply_fn(params, x) failed for x of shape {jax.tree.map(jnp.shape, x)}. It must "
                f"take a batch of any size, and be in evaluation mode.{listed} "
                f"{type(error).__name__}: {error}"
            ) from error

    # The weights.

    @property
    def leaves(self) -> list[Array]:
        return jax.tree.leaves(self.params)

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(*self.leaves) if self.precision is None else self.precision

    @property
    def sizes(self) -> dict[int, int]:
        """The number of active weights in each active leaf."""
        assert self.active is not None, "call `at` first"
        leaves = self.leaves
        return {i: jnp.size(self.indices.get(i, leaves[i])) for i in self.active}

    @property
    def size(self) -> int:
        """p, the number of active weights."""
        return sum(self.sizes.values())

    @property
    def frozen(self) -> list[Array]:
        """The arrays that are bound to the function, and the leaves with no active weight."""
        idle = [leaf for i, leaf in enumerate(self.leaves) if i not in self.sizes]
        return [*jax.tree.leaves(self.apply_fn), *idle]

    def pick(self, tree: PyTree) -> Leafwise:
        """The active part of a tree that holds a scalar or a whole array for each leaf."""
        leaves = jax.tree.leaves(tree)
        chosen = range(len(leaves)) if self.active is None else self.active
        flat = {i: jnp.ravel(leaves[i]) for i in chosen if jnp.ndim(leaves[i])}
        flat = {i: v[self.indices[i]] if i in self.indices else v for i, v in flat.items()}
        return {i: flat[i] if i in flat else jnp.asarray(leaves[i]) for i in chosen}

    def join(self, parts: Leafwise) -> Array:
        """One (..., p) array from a part for each leaf. A scalar part fills its leaf."""
        return jnp.concatenate(
            [parts[i] if parts[i].ndim else jnp.full(n, parts[i]) for i, n in self.sizes.items()],
            -1,
        )

    def split(self, flat: Array) -> Leafwise:
        """The inverse of `join`: the part of a (..., p) array that belongs to each active leaf."""
        stops = np.cumsum(list(self.sizes.values()))[:-1]
        return dict(zip(self.sizes, jnp.split(flat, stops, axis=-1), strict=True))

    def weights(self) -> Array:
        """The (p,) active weights."""
        return self.join(self.pick(self.params))

    def with_parts(self, parts: Leafwise) -> "Network":
        """This network with other active weights in some leaves: a flat vector for each."""
        leaves, structure = jax.tree.flatten(self.params)
        for i, part in parts.items():
            whole = leaves[i].ravel().at[self.indices[i]].set(part) if i in self.indices else part
            leaves[i] = whole.reshape(leaves[i].shape)
        return replace(self, params=jax.tree.unflatten(structure, leaves))

    def with_weights(self, weights: Array) -> "Network":
        """This network with other (p,) active weights."""
        return self.with_parts(self.split(weights))

    # The function.

    def __call__(self, x: PyTree) -> Array:
        """The (n, c) outputs, in full precision. A pytree of them is joined in leaf order."""
        view = View.of(x)
        if view.known is None:
            return view.chosen(run_quickly(_outputs, self, view.x))
        return view.chosen(_from_known(self, view))

    def primed(self, x: PyTree, limit: float = math.inf) -> View:
        """A view of x that carries what the frozen start of the network makes of it.

        The start runs on `limit` rows at a time. Later calls on the view skip it.
        """
        return _primed(self, View.of(x), int(min(limit, row_count(x))))

    @in_full_precision
    def jvp(self, x: PyTree, direction: Array) -> tuple[Array, Array]:
        """The outputs and J v, both (n, c)."""
        return jax.jvp(lambda w: self.with_weights(w)(x), (self.weights(),), (direction,))

    @in_full_precision
    def vjp(self, x: PyTree) -> tuple[Array, Callable[[Array], Array]]:
        """The outputs, and the function from u, (n, c), to Jᵀu, (p,)."""
        outputs, pull_fn = jax.vjp(lambda w: self.with_weights(w)(x), self.weights())
        return outputs, in_full_precision(lambda u: pull_fn(u)[0])

    def push(self, x: PyTree, vectors: Array, limit: float) -> Array:
        """J v for each row of (k, p), as (n, c, k), `limit` examples at a time."""
        tile_fn = jax.vmap(lambda tile, v: self.jvp(tile, v)[1], (None, 0), out_axes=2)
        return map_rows(lambda tile: tile_fn(tile, vectors), x, limit)

    def pull(self, x: PyTree, cotangents: Array, limit: float) -> Array:
        """Jᵀu for each u in (n, c, k), as (k, p), `limit` examples at a time."""

        def tile_fn(tile: tuple[PyTree, Array], fresh: Array) -> Array:
            return jax.vmap(self.vjp(tile[0])[1], 2)(jnp.where(fresh[:, None, None], tile[1], 0))

        return sum_rows(tile_fn, (x, cotangents), limit)

    def output_shape(self, x: PyTree) -> tuple[int, ...]:
        """The shape of one example's outputs."""
        if isinstance(x, View) and x.outputs is not None:
            return x.outputs.shape[-1:]
        program, rows = self._pinned(x).program, inspection.BATCH
        shapes = [program.shape(result) for result in program.results]
        if not shapes or any(shape[:1] != (rows,) for shape in shapes):
            raise InputError(
                f"apply_fn must return one row an example, but for {rows} it gave {shapes}."
            )
        return shapes[0][1:] if len(shapes) == 1 else (sum(math.prod(s[1:]) for s in shapes),)

    def check(self, x: PyTree) -> Array | np.bool_:
        """Raise unless each example's outputs depend on that example alone.

        Under a trace the answer is not known yet, so it is returned as a flag too.
        """
        self.output_shape(x := plain(x))
        if _surely_independent.eval_shape(self, one_row(x)).value:
            return np.True_
        independent, cause = _independent(self, x)
        if checks.known_false(independent):
            where = "" if cause.value is None else f" (see {cause.value})"
            raise InputError(
                f"The network's output for one example depends on the rest of the batch{where}, as "
                "with batch normalisation or dropout in training mode. Pass apply_fn in evaluation "
                "mode, and scale by fixed numbers."
            )
        return independent

    def refuse_link(self, x: PyTree, likelihood: Any) -> None:
        """Raise if the network ends in a link function, and `likelihood` applies one as well."""
        if likelihood._link and (link := inspection.final_link(self._pinned(x).program)):
            raise InputError(
                f"The network already ends in {link}, and {type(likelihood).__name__} applies "
                f"{likelihood._link} to its outputs again. Pass the network without that last step."
            )

    # The structure.

    def graph(self, x: PyTree) -> Graph:
        """Its operations on one example like those of x."""
        leaves, structure = jax.tree.flatten(self.params)

        def one_fn(leaves: list[Array], x: PyTree) -> Array:
            return _outputs(replace(self, params=jax.tree.unflatten(structure, leaves)), x)[0]

        active = range(len(leaves)) if self.active is None else self.active
        program = Program(one_fn, leaves, one_row(plain(x)))
        return Graph(program, len(leaves), [i for i in active if leaves[i].size])


def each_row(x: PyTree) -> PyTree:
    """x as n batches of one row each, (n, 1, ...), for `vmap` to map over."""
    return take_rows(x, np.s_[:, None])


@compiled_with(static_argnames="limit")
@in_full_precision
def _primed(network: Network, view: View, limit: int) -> View:
    graph = network.graph(view)
    known_fn = jax.vmap(lambda row: graph.program.evaluate((network.leaves, row), graph.handed))
    return replace(view, known=tuple(map_rows(lambda x: known_fn(each_row(x)), view.x, limit)))


@jax.jit
@in_full_precision
def _from_known(network: Network, view: View) -> Array:
    """The (n, c) outputs, from what the frozen start has already made of each row."""
    graph = network.graph(view)
    row_fn = lambda row: graph.run(network.leaves, row, {}, ())[graph.result]
    return jax.vmap(row_fn)(each_row(view))


@jax.jit
@in_full_precision
def _outputs(network: Network, x: PyTree) -> Array:
    """The (n, c) outputs of the user's function, with every array in the network's type."""
    apply_fn, params = checks.cast((network.apply_fn, network.params), network.dtype)
    return _joined(jax.tree.leaves(apply_fn(params, x)), row_count(x), network.dtype)


def _joined(outputs: list[Array], rows: int, dtype: np.dtype) -> Array:
    """The leaves of the outputs as one (rows, c) array."""
    return jnp.concatenate([leaf.reshape(rows, -1) for leaf in outputs], axis=1).astype(dtype)


@jax.jit
def _surely_independent(network: Network, x: PyTree) -> Static:
    many, one = (network._pinned(x, rows).program for rows in (inspection.BATCH, 1))
    return Static(inspection.keeps_rows_apart(many, one))


@compiled
def _independent(network: Network, x: PyTree) -> tuple[Array, Static]:
    """Whether each example's outputs are its own, and the operation to blame if they are not.

    The graph settles what it can, and a trial on a few rows the rest. Zero weights, or rows that
    are alike, can hide a dependence from a trial, so both are taken away if there is a suspect.
    """
    many, few = (network._pinned(x, rows).program for rows in (inspection.BATCH, _PROBE_ROWS))
    if cause := inspection.batch_dependence(many, few):
        return jnp.array(False), Static(cause)
    network, x = jax.lax.stop_gradient((network, inputs.spread_rows(x, _PROBE_ROWS)))
    if suspect := inspection.mixing_operation(many):
        network = replace(network, params=jax.tree.map(_awakened, network.params))
        x = inputs.spread_rows(inputs.varied_rows(x), _PROBE_ROWS)
    kept = np.array([1, 2] if suspect else [1])  # one of them may hold the batch's maximum
    return _passes_trial(network, few, x, kept), Static(suspect and str(suspect))


def _passes_trial(network: Network, program: Program, x: PyTree, kept: np.ndarray) -> Array:
    """Whether rows give the same outputs together as alone, and the `kept` in other company.

    Alone, they are rounded differently, so the first comparison must allow for the largest output.
    The second runs the very same code twice, and so can hold each output to its own size.
    """
    fn, params = checks.cast((network.apply_fn, network.params), network.dtype)

    def batch_fn(x: PyTree) -> Array:
        results = program.evaluate((fn.args, params, x, fn.keywords), program.results, looped=True)
        return _joined(results, _PROBE_ROWS, network.dtype)

    def batches(own: Array, other: Array) -> Array:
        return jnp.stack([own, *(other[:0:-1].at[row].set(own[row]) for row in kept)])

    outputs = jax.lax.map(batch_fn, jax.tree.map(batches, x, inputs.varied_rows(x)))
    together, beside_others = outputs[0], outputs[1 + np.arange(len(kept)), kept]
    alone = jax.vmap(_outputs, (None, 0))(network, each_row(take_rows(x, np.s_[::2])))[:, 0]
    spread, size = jnp.nanmax(together, 0) - jnp.nanmin(together, 0), jnp.nanmax(abs(together), 0)
    # Far above the rounding. Equal rows have no spread, and go by their size alone.
    eps = inspection.coarsest_rounding(program)
    share = jnp.maximum(jnp.where(spread.max() > 0, 3e-5, 0.01), 4 * eps)
    differs = abs(together[::2] - alone) > 0.01 * spread.max() + share * size.max()
    moved = abs(together[kept] - beside_others) > (0.01 * spread + share * size)[None]
    return ~(differs.any() | moved.any())


def _awakened(weights: Array) -> Array:
    """`weights`, or a fixed pattern of the usual size if they are all close to zero.

    A read-out that starts at zero would hide from the trial whatever comes before it.
    """
    size = math.prod(weights.shape[:-1]) ** -0.5 if weights.size else 0
    pattern = jnp.cos(jnp.arange(weights.size, dtype=weights.dtype)).reshape(weights.shape)
    asleep = jnp.abs(weights).max(initial=0) < 0.1 * size
    return jnp.where(asleep, size * pattern, weights)


@jax.jit
def _last_layer(network: Network, x: PyTree) -> Static:
    """The leaves of the weights and biases in the last product of weights with the input."""
    graph = network.graph(x)
    program, (layers, _) = graph.program, graph.found
    weights = program.downstream(range(len(network.leaves))) - graph.data
    products = [
        operation
        for operation in program.operations
        if operation.name in PRODUCTS
        and weights.intersection(operation.inputs)
        and operation.outputs[0] in graph.data
    ]
    sites = [site for sites in layers for site in sites]
    last = next((s.layout for s in sites if products and s.operation is products[-1]), None)
    if last is None or sum(site.layout.weight == last.weight for site in sites) > 1:
        raise InputError(
            'subset="last_layer" needs a plain dense or convolutional layer at the end, but this '
            "network's last weights are tied, scaled or otherwise transformed. Pass a function of "
            "the path, or a pytree of booleans, that marks the weights to use."
        )
    return Static(tuple(sorted(leaf for leaf in last[:2] if leaf is not None)))
