"""Loops over tiles of rows, so that memory follows the result and not an intermediate.

Every tile has the same shape, so its work compiles once. Where the size does not divide the rows,
the last tile moves back and overlaps the one before: no padded row ever reaches a user's function.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg import backend
from jaxgp.pytrees import PyTree, row_count, take_rows

DEFAULT_MEMORY_BUDGET = 2**30
"""Bytes of working memory that a tiled computation may use beside its result."""


def tiles(rows: int, limit: float) -> tuple[int, np.ndarray]:
    """The size and starts of the fewest equal tiles, of at most `limit` rows, that cover `rows`."""
    count = -(-rows // max(1, int(min(limit, rows))))
    size = -(-rows // count)
    return size, np.minimum(np.arange(count) * size, rows - size)


def slice_rows(tree: PyTree, start: Array | int, size: int) -> PyTree:
    """`size` rows of every leaf, from a `start` that may be traced."""
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), tree)


def isolated(fn: Callable[..., Any], *arguments: Any) -> Any:
    """`fn(*arguments)`, reading its arguments from memory and writing its results there.

    A slice at a computed index, once fused into a loop over pairs, stops that loop from being
    vectorised, and a layer fused into a window is computed again for every tap. JAX 0.10 fuses
    through an optimisation barrier, but never into a conditional.
    """
    if not backend.on_cpu():
        return fn(*arguments)
    traced = jax.jit(fn)

    def never(*arguments: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, traced.eval_shape(*arguments))

    return lax.cond(lax.optimization_barrier(True), traced, never, *arguments)


def _recomputed(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A loop's body that a gradient runs again, so that it need store only the arguments."""
    return jax.checkpoint(fn, prevent_cse=False)


def map_rows(fn: Callable[[PyTree], PyTree], x: PyTree, limit: float) -> PyTree:
    """`fn(x)` for a function that treats rows alike, `limit` rows at a time."""
    rows = row_count(x)
    size, starts = tiles(rows, limit)
    if len(starts) == 1:
        return fn(x)
    tile_fn = jax.jit(fn)
    from_start = _recomputed(lambda start: isolated(tile_fn, slice_rows(x, start, size)))

    def step(result: PyTree, start: Array) -> tuple[PyTree, None]:
        tile = from_start(start)
        write = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0)
        return jax.tree.map(write, result, tile), None

    shapes = jax.eval_shape(tile_fn, slice_rows(x, 0, size))
    empty = jax.tree.map(lambda s: jnp.zeros((rows, *s.shape[1:]), s.dtype), shapes)
    return lax.scan(step, empty, jnp.asarray(starts))[0]


_HOST_TILES = (1, 8, 40, 200, 1000)
_MOST_HOST_ROWS = 20_000  # beyond which the calls cost more than compiling for this size


def from_host(fn: Callable[[PyTree], PyTree], x: PyTree, limit: float) -> PyTree:
    """`fn(x)` for concrete rows, on tiles of one of five sizes, so that few sizes are compiled.

    A short tile is filled up with repeats of the last row.
    """
    rows = row_count(x)
    overhead = min(32, limit / 8)  # what a call costs, in rows
    sizes = (max(1, int(min(size, limit))) for size in _HOST_TILES)
    size = min(sizes, key=lambda size: (-(-rows // size) * (size + overhead), -size))
    spread = any(isinstance(a, Array) and len(a.devices()) > 1 for a in jax.tree.leaves(x))
    if size == rows or rows > _MOST_HOST_ROWS or spread:
        return fn(x)
    x, numbers = jax.device_get(x), np.arange(-(-rows // size) * size).clip(max=rows - 1)
    parts = [jax.device_get(fn(take_rows(x, tile))) for tile in numbers.reshape(-1, size)]
    return jax.device_put(jax.tree.map(lambda *tiles: np.concatenate(tiles)[:rows], *parts))


def sum_rows(fn: Callable[[PyTree, Array], PyTree], x: PyTree, limit: float) -> PyTree:
    """Σ `fn(tile, fresh)`, where `fresh` is false for the rows that an earlier tile has counted."""
    size, starts = tiles(row_count(x), limit)
    if len(starts) == 1:
        return fn(x, jnp.ones(size, bool))

    @jax.jit
    @jax.checkpoint
    def tile_fn(k: Array) -> PyTree:
        start = jnp.asarray(starts)[k]
        return fn(slice_rows(x, start, size), start + jnp.arange(size) >= k * size)

    order = jnp.arange(len(starts))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(tile_fn, order[0]))
    return lax.scan(
        lambda total, k: (jax.tree.map(jnp.add, total, tile_fn(k)), None), zeros, order
    )[0]


def pairwise(
    fn: Callable[[PyTree, PyTree], Array],
    a: PyTree,
    b: PyTree | None,
    limit: float,
    longest: float = 0,
) -> Array:
    """`fn(a, b)`, from tiles of at most `limit` rows a side.

    `fn` returns (n, m) or (n, c, m, d). With `b=None` it is taken to be symmetric: only the tiles
    on and above the diagonal are computed, and each is written twice. Beside a short side,
    a tile of as many pairs may have up to `longest` rows.
    """
    symmetric = b is None
    b = a if symmetric else b
    n, m = row_count(a), row_count(b)
    limit = max(limit, min(longest, limit**2 / min(n, m)))
    (height, tops), (width, lefts) = tiles(n, limit), tiles(m, limit)
    if len(tops) == len(lefts) == 1:
        return fn(a, b)
    places = np.array(
        [(i, j) for i, j in np.ndindex(len(tops), len(lefts)) if not symmetric or i <= j]
    )
    tile_fn = jax.jit(fn)
    at_corner = _recomputed(
        lambda i, j: isolated(tile_fn, slice_rows(a, i, height), slice_rows(b, j, width))
    )
    shape = jax.eval_shape(tile_fn, slice_rows(a, 0, height), slice_rows(b, 0, width))
    c, d = (1, 1) if shape.ndim == 2 else shape.shape[1::2]

    def step(result: Array, where: tuple[Array, ...]) -> tuple[Array, None]:
        corner, start, fresh = where
        tile = at_corner(*corner).reshape(height * c, width * d)
        if symmetric:  # on the diagonal, the second write repeats all of the first
            mirrored = jnp.where(corner[0] == corner[1], n * c, fresh[::-1])
            result = _written(result, tile.T, start[::-1], mirrored)
        return _written(result, tile, start, fresh), None

    corners, scale = np.stack([tops[places[:, 0]], lefts[places[:, 1]]], 1), np.array([[c, d]])
    where = corners, corners * scale, places * np.array([[height, width]]) * scale
    result = lax.scan(
        step, jnp.zeros((n * c, m * d), shape.dtype), jax.tree.map(jnp.asarray, where)
    )[0]
    return result if shape.ndim == 2 else result.reshape(n, c, m, d)


@jax.custom_jvp
def _written(matrix: Array, tile: Array, start: Array, fresh: Array) -> Array:
    """`matrix` with a tile at `start`. Another tile has its rows and columns before `fresh`."""
    return lax.dynamic_update_slice(matrix, tile, tuple(start))


@_written.defjvp
def _written_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Adds each entry once. To undo overwriting, a gradient would copy the matrix each time."""
    _, tile, start, fresh = primals
    rows, columns = (start[k] + jnp.arange(tile.shape[k]) >= fresh[k] for k in range(2))
    change = jnp.where(rows[:, None] & columns[None], tangents[1], 0)
    window = lax.ScatterDimensionNumbers((0, 1), (), (0, 1))
    total = lax.scatter_add(tangents[0], start, change, window, unique_indices=True, mode="clip")
    return _written(*primals), total
