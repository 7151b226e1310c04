"""Running a kernel's public calls: compiled, refused if too large, and checked to be finite."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks
from jaxgp.compiling import compiled_with
from jaxgp.errors import InputError, NumericalError
from jaxgp.kernels import tiled
from jaxgp.linalg import memory, sharding
from jaxgp.linalg.factor import matmul
from jaxgp.linalg.spectral import gaussian_draws
from jaxgp.pytrees import PyTree, row_count

_SMALLER = "Take fewer rows at a time, or use kernel.matvec or kernel_on_disk."


def evaluate(
    method: Callable[..., Array], kernel: Any, *batches: PyTree, mesh: Mesh | None = None
) -> Array:
    """`method(kernel, *batches)`, compiled, for one of `tiled`'s functions and prepared batches.

    With a `mesh`, each device takes an equal share of the first batch's rows.
    """
    mesh = None if mesh is None else sharding.flat_mesh(mesh)
    first, last, devices = batches[0], batches[-1], 1 if mesh is None else mesh.size
    if method in (tiled.matrix, tiled.block_matrix):
        whole = method is tiled.block_matrix
        n, m = (row_count(x) * (tiled.outputs(kernel, x) if whole else 1) for x in (first, last))
        what = f"A kernel matrix of {n:,} × {m:,}"
        memory.require_room(what, n * m, tiled.dtype(kernel, first), _SMALLER, devices)
    if row_count(first) % devices:
        raise InputError(
            f"x1 has {row_count(first)} rows, which {devices} devices cannot share equally. Pass a "
            f"multiple of {devices}."
        )
    return _finite(*_evaluate(method, mesh, kernel, *batches))


def sample(kernel: Any, key: Array, x: PyTree, count: int) -> Array:
    """`count` joint draws from the prior at prepared inputs, as (count, n, c)."""
    n, c = row_count(x), tiled.outputs(kernel, x)
    elements = 4.0 * (n * (1 if kernel.scalar else c)) ** 2 + 2.0 * count * n * c
    what = f"Drawing {count:,} functions at {n:,} points"
    memory.require_room(what, elements, tiled.dtype(kernel, x), "Take fewer points.")
    return _finite(*_sample(kernel, key, x, count))


@compiled_with(static_argnums=(0, 1))
def _evaluate(
    method: Callable[..., Array], mesh: Mesh | None, kernel: Any, *batches: PyTree
) -> tuple[Array, Array]:
    if mesh is None:
        result = method(kernel, *batches)
    else:
        share_fn = lambda own, kernel, x2: method(kernel, own, x2)
        result = sharding.map_shards(share_fn, mesh, batches[0], kernel, batches[-1])
    # Half a row's mean cannot overflow, so it shows the same as a flag for each entry would.
    rows = result.reshape(len(result), -1)
    halves = matmul(rows, jnp.full(rows.shape[1], 1 / (2 * rows.shape[1] + 1), rows.dtype))
    return result, jnp.isfinite(halves).all()


@compiled_with(static_argnums=3)
def _sample(kernel: Any, key: Array, x: PyTree, count: int) -> tuple[Array, Array]:
    n, c = row_count(x), tiled.outputs(kernel, x)
    if kernel.scalar:
        draws = gaussian_draws(key, tiled.matrix(kernel, x), count * c).reshape(count, c, n).mT
    else:
        draws = gaussian_draws(key, tiled.block_matrix(kernel, x).reshape(n * c, n * c), count)
    return draws.reshape(count, n, c), jnp.isfinite(draws).all()


def _finite(result: Array, ok: Array) -> Array:
    """`result`, unless `ok` shows that it has values which are not finite."""
    if checks.known_false(ok):
        raise NumericalError(
            f"The kernel is not finite in {result.dtype} although its inputs are. Scale the inputs "
            "or the variances down, or use a wider floating type for more precision and range."
        )
    return result
