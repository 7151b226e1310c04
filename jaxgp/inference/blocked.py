"""Exact GP regression that holds one triangle of the factor, and never the kernel matrix."""

import functools
import math
import os
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.errors import InputError
from jaxgp.inference import systems
from jaxgp.inference.exact import ExactPosterior
from jaxgp.inference.observations import Batch
from jaxgp.inference.systems import NoiseSystem
from jaxgp.kernels.base import Kernel
from jaxgp.kernels.disk import tile_folder
from jaxgp.linalg.blocked import BlockedCholesky
from jaxgp.linalg.tiling import tiles
from jaxgp.pytrees import pytree, take_rows, under_trace

_TILE = 2048
_TILES_IN_FLIGHT = 8


def tile_points(n: int, g: int, elements: float) -> int:
    """The points a tile, when each has g rows in the matrix and tiles may use `elements`."""
    return tiles(n, min(_TILE, math.sqrt(elements / _TILES_IN_FLIGHT)) / g)[0]


def triangle_elements(n: int, g: int) -> float:
    return n * g * (n * g + min(n * g, _TILE) / 4) / 2


@pytree
class Blocked(NoiseSystem):
    factor: BlockedCholesky

    @property
    def error(self) -> Array:
        return self.factor.error

    def matrix_log_det(self) -> Array:
        return self.factor.log_det()

    def solve(self, columns: Array) -> Array:
        return self.factor.solve(columns)

    def split(self, columns: Array) -> tuple[Array, Array]:
        return (self.factor.whiten(columns),) * 2


@pytree
class BlockedPosterior(ExactPosterior):
    """What `condition(method="blocked")` returns."""

    system: Blocked

    @classmethod
    def fit(
        cls,
        kernel: Kernel,
        data: Batch,
        jitter: Array,
        shape: tuple[int, ...],
        cache: str | os.PathLike[str] | None,
        progress: bool,
    ) -> Self:
        g = 1 if kernel.scalar else math.prod(shape)
        points = tile_points(data.rows, g, kernel.memory_budget / data.y.dtype.itemsize)
        folder = None
        if cache is not None:
            folder = tile_folder(cache, kernel, data.x, (data.likelihood, jitter, points))
        system = _factorise(kernel, data, jitter, points, folder=folder, progress=progress)
        return cls.solved(kernel, data, jitter, shape, system)

    def _updated(self, new: Batch) -> Self:
        data, tiles = self.data.joined(new), self.system.factor.tiles
        points = tiles.shape[1] // (1 if self.kernel.scalar else self.y.shape[1])
        whole_rows = len(self.y) // points
        known = tiles[: whole_rows * (whole_rows + 1) // 2]
        system = _factorise(self.kernel, data, self.jitter, points, known=known)
        return self.solved(self.kernel, data, self.jitter, self.output_shape, system)


def _factorise(kernel: Kernel, data: Batch, jitter: Array, points: int, **options: Any) -> Blocked:
    if under_trace(kernel, data):
        raise InputError('method="blocked" runs on the host, so it cannot be traced. Use "dense".')
    noise = systems.noise_rows(kernel, data.likelihood, data.y.shape) + jitter
    tile_fn = functools.partial(_tile, kernel, data.x, noise, points)
    shape = jax.ShapeDtypeStruct((points * noise.shape[1],) * 2, noise.dtype)
    factor = BlockedCholesky.of(tile_fn, -(-data.rows // points), shape, **options)
    return Blocked(data.y.shape[1] // noise.shape[1], factor)


@functools.partial(jax.jit, static_argnums=3)
def _tile(kernel: Kernel, x: Any, noise: Array, points: int, i: int, j: int) -> Array:
    """Tile (i, j) of K + σ²I, continued past the last point by the identity."""
    n, g = noise.shape
    rows, columns = (k * points + jnp.arange(points) for k in (i, j))
    a, b = (take_rows(x, jnp.minimum(numbers, n - 1)) for numbers in (rows, columns))
    tile = systems.gram_matrix(kernel, a, b).reshape(points * g, points * g)
    real_rows, real_columns = jnp.repeat(rows < n, g), jnp.repeat(columns < n, g)
    diagonal = jnp.where(real_rows, noise[jnp.minimum(rows, n - 1)].ravel(), 1) * (i == j)
    return jnp.where(real_rows[:, None] & real_columns[None, :], tile, 0) + jnp.diag(diagonal)
