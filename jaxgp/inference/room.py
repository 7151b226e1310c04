"""Spare rows, which let a posterior grow and keep its shapes, and so its compiled code.

They follow the real rows and repeat them, so a user's function only ever sees real inputs. They
have no weight in any sum, and are rows of the identity in a factor. Whatever holds a row for each
example has a method `rearranged(rows)`, which picks those rows, and makes spare ones for numbers
beyond its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.compiling import compiled
from jaxgp.errors import InputError
from jaxgp.pytrees import PyTree, is_traced, take_rows

_SPARE = 128
_SPARE_VALUES = 1024  # rows of a factor
_LARGEST_FACTOR = 8192  # beyond which compiling is not what an update costs


def room_for(rows: int, each: int) -> int:
    """The spare rows worth keeping, where an example takes `each` rows of a factor, if any."""
    spare = max(rows // 8, min(_SPARE, _SPARE_VALUES // max(1, each)))
    return spare * ((rows + spare) * each <= _LARGEST_FACTOR)


def real_count(fresh: Array) -> Any:
    """A Python number, unless the marks are traced."""
    return fresh.sum() if is_traced(fresh) else int(np.asarray(fresh).sum())


def settled_order(fresh: Array, added: int, size: int) -> Any:
    """The order that moves the last `added` rows from behind the spare ones to before them."""
    arrays, rows = jnp if is_traced(fresh) else np, np.arange(size, dtype=np.int32)
    old = real_count(fresh) - added
    later = arrays.where(rows < old + added, rows - old + len(fresh) - added, rows - added)
    return arrays.where(rows < old, rows, later).astype(np.int32)


@compiled
def rearranged(parts: tuple[Any, ...], rows: Array) -> tuple[Any, ...]:
    return tuple(part.rearranged(rows) for part in parts)


def real_rows(tree: PyTree, fresh: Array | None) -> PyTree:
    """Without its spare rows. They are dropped on the host, where that compiles nothing."""
    if fresh is None:
        return tree
    require_known_count(fresh)
    rows = slice(real_count(fresh))
    if is_traced(tree):
        return take_rows(tree, rows)
    return jax.device_put(take_rows(jax.device_get(tree), rows))


def require_known_count(fresh: Array) -> None:
    """Refuse to drop the spare rows where their number is traced, since a shape cannot be."""
    if is_traced(fresh):
        raise InputError(
            "A posterior that is updated repeatedly keeps spare rows, and as an argument of a "
            "traced function it cannot tell which are its training rows. Read them outside and "
            "pass them in, close over the posterior, or pass posterior.compact()."
        )
