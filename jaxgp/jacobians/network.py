"""A user's network as a function of one flat vector of weights."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial, keystr

from jaxgp import checks, inputs
from jaxgp.errors import InputError, InputWarning
from jaxgp.linalg.factor import in_full_precision
from jaxgp.linalg.tiling import map_rows, sum_rows
from jaxgp.pytrees import (
    Fixed,
    PyTree,
    is_traced,
    one_row,
    owned,
    pytree,
    row_count,
    static,
    take_rows,
)
from jaxgp.tracing import inspection
from jaxgp.tracing.discovery import PRODUCTS, Site, find_layers
from jaxgp.tracing.program import Program, run_quickly
from jaxgp.tracing.snapshot import ChangedFunctionError, Snapshot

Leafwise: TypeAlias = dict[int, Array]
"""A flat vector or a scalar for each active leaf of `params`, by the leaf's position."""

_PROBE_ROWS = 4


@pytree
class Network(Fixed):
    """`apply_fn(params, x)`, and which p of its weights are active.

    Attributes:
        apply_fn: A `Snapshot` of the user's function, with any state that they bound to it.
        indices: For each partly active leaf, the flat positions of its active weights.
        active: The positions of the active leaves. None stands for "the last layer" until `at`
            has seen an input to find it with.
    """

    apply_fn: Partial
    params: PyTree
    indices: dict[int, Array]
    active: tuple[int, ...] | None = static()

    def __post_init__(self) -> None:
        if not isinstance(self.apply_fn.func, Snapshot):
            object.__setattr__(self, "apply_fn", self._calling(Snapshot(self.apply_fn.func)))

    @classmethod
    def create(cls, apply_fn: Callable[..., Any], params: PyTree, subset: Any = None) -> "Network":
        """Check the arguments. `subset` is "last_layer", or a prefix of booleans and masks."""
        if not callable(apply_fn) or hasattr(apply_fn, "apply"):
            raise InputError(
                f"apply_fn must be a function of (params, x), such as model.apply, but is a "
                f"{type(apply_fn).__name__}."
            )
        check_params(params)
        apply_fn = apply_fn if isinstance(apply_fn, Partial) else Partial(apply_fn)
        return cls(owned(apply_fn), owned(params), *_select(params, subset))

    def at(self, x: PyTree) -> "Network":
        """This network for inputs like x: its function pinned, and "last_layer" resolved."""
        network = replace(self, apply_fn=self._calling(self._pinned(x)))
        if self.active is not None:
            return network
        return replace(network, active=jax.eval_shape(_last_layer, network, one_row(x)).active)

    def _calling(self, fn: Snapshot) -> Partial:
        return Partial(fn, *self.apply_fn.args, **self.apply_fn.keywords)

    def _pinned(self, x: PyTree) -> Snapshot:
        rows, fn = inspection.BATCH, self.apply_fn
        batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), x)
        try:
            return Snapshot.of(fn.func).pinned(*fn.args, self.params, batch, **fn.keywords)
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
        return jnp.result_type(*self.leaves)

    @property
    def sizes(self) -> dict[int, int]:
        """The number of active weights in each active leaf."""
        assert self.active is not None, "call `at` first"
        leaves = self.leaves
        return {i: jnp.size(self.indices.get(i, leaves[i])) for i in self.active}

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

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
        stops = np.cumsum(list(self.sizes.values()))[:-1]
        return dict(zip(self.sizes, jnp.split(flat, stops, axis=-1), strict=True))

    def weights(self) -> Array:
        """The (p,) active weights."""
        return self.join(self.pick(self.params))

    def with_parts(self, parts: Leafwise) -> "Network":
        leaves, structure = jax.tree.flatten(self.params)
        for i, part in parts.items():
            whole = leaves[i].ravel().at[self.indices[i]].set(part) if i in self.indices else part
            leaves[i] = whole.reshape(leaves[i].shape)
        return replace(self, params=jax.tree.unflatten(structure, leaves))

    def with_weights(self, weights: Array) -> "Network":
        return self.with_parts(self.split(weights))

    # The function.

    def __call__(self, x: PyTree) -> Array:
        """The (n, c) outputs, in full precision. A pytree of them is joined in leaf order."""
        return run_quickly(_outputs, self, x)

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
        program, rows = self._pinned(x).program, inspection.BATCH
        shapes = [program.shape(result) for result in program.results]
        if not shapes or any(shape[:1] != (rows,) for shape in shapes):
            raise InputError(
                f"apply_fn must return one row an example, but for {rows} it gave {shapes}."
            )
        return shapes[0][1:] if len(shapes) == 1 else (sum(math.prod(s[1:]) for s in shapes),)

    def check(self, x: PyTree) -> Array:
        """Raise unless each example's outputs depend on that example alone; traced, a flag."""
        self.output_shape(x)
        suspect = inspection.mixing_operation(self._pinned(x).program)
        independent = _independent(self, x, provoke=suspect is not None)
        if checks.known_false(independent):
            where = "" if suspect is None else f" (see {suspect})"
            raise InputError(
                f"The network's output for one example depends on the rest of the batch{where}, as "
                "with batch normalisation or dropout in training mode. Pass apply_fn in evaluation "
                "mode, and scale inputs by fixed numbers."
            )
        return independent

    def warn_of_link(self, x: PyTree, likelihood: Any) -> None:
        """Warn if the network ends in a link function, which `likelihood` would apply again."""
        if likelihood.link and (link := inspection.final_link(self._pinned(x).program)):
            warnings.warn(
                f"The network already ends in {link}, and {type(likelihood).__name__} applies "
                f"{likelihood.link} to its outputs again. Pass the network without that last step.",
                InputWarning,
                stacklevel=4,
            )

    # The structure.

    def trace(self, x: PyTree) -> tuple[Program, list[Site], set[int]]:
        """The program of (leaves, one example), its active layers, and what depends on x."""
        leaves, structure = jax.tree.flatten(self.params)

        def one_fn(leaves: list[Array], x: PyTree) -> Array:
            return _outputs(replace(self, params=jax.tree.unflatten(structure, leaves)), x)[0]

        program = Program(one_fn, leaves, one_row(x))
        data = program.downstream(range(len(leaves), len(leaves) + len(jax.tree.leaves(x))))
        active = range(len(leaves)) if self.active is None else self.active
        layers = find_layers(program, (i for i in active if leaves[i].size), data)
        return program, layers, data


@jax.jit
@in_full_precision
def _outputs(network: Network, x: PyTree) -> Array:
    outputs = jax.tree.leaves(network.apply_fn(network.params, x))
    flat = [leaf.reshape(row_count(x), -1) for leaf in outputs]
    return jnp.concatenate(flat, axis=1).astype(network.dtype)


@jax.jit(static_argnames="provoke")
def _independent(network: Network, x: PyTree, *, provoke: bool) -> Array:
    """Whether a few rows give the same outputs together as alone.

    Zero weights, or rows that are alike, can hide a dependence. `provoke` takes both away.
    """
    network, x = jax.lax.stop_gradient((network, inputs.spread_rows(x, _PROBE_ROWS)))
    if provoke:
        network = replace(network, params=jax.tree.map(_awakened, network.params))
        x = inputs.varied_rows(x)
    together = _outputs(network, x)
    alone = jax.vmap(_outputs, (None, 0))(network, take_rows(x, np.s_[:, None]))[:, 0]
    spread = jnp.nanmax(together, 0, keepdims=True) - jnp.nanmin(together, 0, keepdims=True)
    spread = spread if provoke else spread.max()  # a suspect must not hide beside a large output
    # Far above float32's rounding. Equal rows have no spread, and go by their size alone.
    tolerance = 0.01 * spread + jnp.where(spread.max() > 0, 3e-5, 0.01) * jnp.nanmax(
        jnp.abs(together)
    )
    return ~(jnp.abs(together - alone) > tolerance).any()


def _awakened(weights: Array) -> Array:
    """An array that is nearly all zeros, such as a new read-out, at the size of other weights."""
    size = math.prod(weights.shape[:-1]) ** -0.5 if weights.size else 0
    pattern = jnp.cos(jnp.arange(weights.size, dtype=weights.dtype)).reshape(weights.shape)
    asleep = jnp.abs(weights).max(initial=0) < 0.1 * size
    return jnp.where(asleep, size * pattern, weights)


def _last_layer(network: Network, x: PyTree) -> Network:
    program, sites, data = network.trace(x)
    weights = program.downstream(range(len(network.leaves))) - data
    products = [
        operation
        for operation in program.operations
        if operation.name in PRODUCTS
        and weights.intersection(operation.inputs)
        and operation.outputs[0] in data
    ]
    if not sites or products[-1] is not sites[-1].operation:
        raise InputError(
            'subset="last_layer" needs a plain dense or convolutional layer at the end, but this '
            "network's last weights are tied, scaled or otherwise transformed. Pass a pytree of "
            "booleans that marks the weights to use."
        )
    weight, bias = sites[-1].layout[:2]
    return replace(network, active=(weight,) if bias is None else tuple(sorted((weight, bias))))


def check_params(params: PyTree) -> None:
    advice = "Bind state that is no weight with jax.tree_util.Partial(apply_fn, state) instead."
    leaves = jax.tree.leaves_with_path(params)
    if not leaves:
        raise InputError(f"params holds no weights: it is {params!r}.")
    for path, leaf in leaves:
        if "'batch_stats'" in keystr(path):
            raise InputError(
                f"params holds a batch_stats collection, which is not weights. {advice}"
            )
        if not checks.is_floating(leaf):
            kind = getattr(leaf, "dtype", type(leaf).__name__)
            raise InputError(f"params{keystr(path)} is {kind}, not floating point. {advice}")
    checks.require_finite("params", params)


def spread(name: str, prefix: PyTree, params: PyTree) -> PyTree:
    """A pytree prefix of `params`, with a scalar or an array of the leaf's shape at every leaf."""
    try:
        tree = jax.tree.broadcast(prefix, params)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name} must be a scalar or a pytree prefix of params. Its structure is "
            f"{jax.tree.structure(prefix)}, and that of params is {jax.tree.structure(params)}."
        ) from error

    def fit(path: Any, value: Any, leaf: Any) -> Any:
        got, shape = np.shape(value), np.shape(leaf)
        if got in ((), shape):
            return value
        if len(got) == len(shape) and all(a in (1, b) for a, b in zip(got, shape, strict=True)):
            return (jnp if is_traced(value) else np).broadcast_to(value, shape)
        raise InputError(f"{name}{keystr(path)} has shape {got}, but its weights have {shape}.")

    return jax.tree.map_with_path(fit, tree, params)


def _select(params: PyTree, subset: Any) -> tuple[dict[int, Array], tuple[int, ...] | None]:
    if isinstance(subset, str):
        checks.require_choice("subset", subset, ("last_layer",))
        return {}, None
    if is_traced(subset):
        raise InputError("subset decides array shapes, so it cannot be traced: close over it.")
    tree = spread("subset", True if subset is None else subset, params)
    masks = [np.asarray(mask) for mask in jax.tree.leaves(tree)]
    if any(mask.dtype != bool for mask in masks):
        raise InputError("subset must hold booleans: True for the weights to use.")
    sizes = map(np.size, jax.tree.leaves(params))
    active = tuple(
        i for i, (mask, n) in enumerate(zip(masks, sizes, strict=True)) if n and mask.any()
    )
    if not active:
        raise InputError("subset picks no weights.")
    return {i: jnp.asarray(np.flatnonzero(masks[i])) for i in active if not masks[i].all()}, active
