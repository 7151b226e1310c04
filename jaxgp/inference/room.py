"""Spare rows, which let a posterior grow and keep its shapes, and so its compiled code.

They follow the real rows and repeat them, so a user's function only ever sees real inputs. To the
rest of the package they are rows of a `Batch` that do not count, like the padding of any tile.

Only this module makes, moves and drops them. A class whose field has a row for each training
example declares it with `by_row`. A spare row is zero there, or the identity's in a `Cholesky`.
"""

import dataclasses
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import inputs
from jaxgp.compiling import compiled
from jaxgp.errors import InputError
from jaxgp.inference.process import Process
from jaxgp.jacobians.view import View
from jaxgp.linalg.factor import Cholesky, add_diagonal
from jaxgp.observations import Batch
from jaxgp.pytrees import PyTree, is_traced, row_count, take_rows, under_trace

P = TypeVar("P", bound=Process)
_SPARE = 128
_SPARE_VALUES = 1024  # rows of a factor
_LARGEST_FACTOR = 8192  # beyond which compiling is not what an update costs


def by_row(axis: int = 0, *, saved: bool = True, **options: Any) -> Any:
    """A field whose arrays have a row for each training example, along that axis."""
    return dataclasses.field(metadata={"rows": axis, "saved": saved}, **options)


def before_update(process: P, x: PyTree) -> P:
    """With spare rows for x if it seems to grow in a loop, and otherwise with none."""
    if is_traced(_fresh(process)):
        return process
    alike = inputs.example_shapes(x) == inputs.example_shapes(process.example)
    looping = (process.grown or row_count(x) == 1) and alike and not under_trace(process, x)
    if not looping or (spare := _worth_keeping(process)) < 4 * row_count(x):
        return compact(process)
    if process.data.count + row_count(x) <= process.data.rows:
        return process
    rows = np.arange(process.data.count + spare, dtype=np.int32)
    return _rearranged(replace(process, grown=True), rows)


def after_update(before: Process, after: P) -> P:
    """With the new rows, which were joined on behind the spare ones, in the place of some of those.

    Under a trace the number of spare rows is unknown, so none is used up and the shapes grow.
    """
    if (fresh := _fresh(after)) is None:
        return after
    held, added = before.data.rows, after.data.rows - before.data.rows
    rows = np.arange(held + added * is_traced(_fresh(before)), dtype=np.int32)
    arrays, old = jnp if is_traced(fresh) else np, after.data.count - added
    later = arrays.where(rows < old + added, rows - old + held, rows - added)
    return _rearranged(after, arrays.where(rows < old, rows, later).astype(np.int32))


def compact(process: P) -> P:
    """Without spare rows."""
    if _fresh(process) is None:
        return process
    with jax.ensure_compile_time_eval():
        process = _rearranged(process, np.arange(_known_count(process), dtype=np.int32))
    return replace(process, data=replace(process.data, fresh=None))


def real_rows(process: Process, tree: PyTree) -> PyTree:
    """Its x or y without the spare rows. They are dropped on the host, which compiles nothing."""
    if _fresh(process) is None:
        return tree
    rows = slice(_known_count(process))
    if is_traced(tree):
        return take_rows(tree, rows)
    return jax.device_put(take_rows(jax.device_get(tree), rows))


def _fresh(process: Process) -> Array | None:
    """Which of its rows are real, or None if all are."""
    return process.data.fresh if isinstance(process.data, Batch) else None


def _known_count(process: Process) -> int:
    """The number of real rows, which is to be a shape and so must not be traced."""
    if is_traced(_fresh(process)):
        raise InputError(
            "A posterior that is updated repeatedly keeps spare rows, and as an argument of a "
            "traced function it cannot tell which are its training rows. Read them outside and "
            "pass them in, close over the posterior, or pass posterior.compact()."
        )
    return process.data.count


def _worth_keeping(process: Process) -> int:
    """How many spare rows: fewer the more rows of a factor each example takes."""
    data, method = process.data, process.method
    if not isinstance(data, Batch) or method.memory_budget or not method.grows_in_place:
        return 0
    parts = filter(_axes, jax.tree.leaves(method, is_leaf=lambda node: bool(_axes(node))))
    held = jax.tree.leaves(list(parts), is_leaf=lambda node: isinstance(node, Cholesky))
    sizes = (one.lower.size // one.lower.shape[-1] for one in held if isinstance(one, Cholesky))
    each = max(sizes, default=0) // data.rows
    spare = max(data.count // 8, min(_SPARE, _SPARE_VALUES // max(1, each)))
    return spare * ((data.count + spare) * each <= _LARGEST_FACTOR)


def _axes(node: Any) -> dict[str, int]:
    """The fields of a node that were declared `by_row`, with their axes."""
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return {field.name: field.metadata["rows"] for field in fields if "rows" in field.metadata}


def _rearranged(process: P, rows: Any) -> P:
    """With those of its rows, in that order. A number beyond its own makes a spare one."""
    data, method = _picked(process.observations().whole(), process.method, rows)
    return replace(process, data=data, method=method, likelihood=data.likelihood)


@compiled
def _picked(data: Batch, method: Any, rows: Array) -> tuple[Batch, Any]:
    def pick(value: Any, axis: int) -> Any:
        if isinstance(value, Cholesky):
            return replace(value, lower=_picked_factor(value.lower, rows, data.rows))
        if isinstance(value, View):  # its inputs repeat, and its directions are zero
            return View.of(take_rows(value, rows % data.rows), pick(value.outputs, 0))
        return jax.tree.map(lambda leaf: jnp.take(leaf, rows, axis, fill_value=0), value)

    def visit(node: Any) -> Any:
        is_child = lambda other: other is not node
        if jax.tree_util.all_leaves([node]):
            return node
        node = jax.tree.map(visit, node, is_leaf=is_child)
        own = {name: pick(getattr(node, name), axis) for name, axis in _axes(node).items()}
        return replace(node, **own) if own else node

    fresh = rows < data.rows if data.fresh is None else pick(data.fresh, 0)
    return replace(data.take(rows % data.rows), fresh=fresh, columns=data.columns), visit(method)


def _picked_factor(lower: Array, rows: Array, held: int) -> Array:
    """L, or a stack of them. It stays triangular because the real rows keep their order."""
    each = lower.shape[-1] // held
    rows = (rows[:, None] * each + jnp.arange(each, dtype=rows.dtype)[None]).ravel()
    picked = jnp.take(jnp.take(lower, rows, -2, fill_value=0), rows, -1, fill_value=0)
    return add_diagonal(picked, jnp.broadcast_to(rows >= lower.shape[-1], picked.shape[:-1]))
