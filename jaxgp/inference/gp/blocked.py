"""Exact GP regression that holds one triangle of the factor, and never the kernel matrix."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.errors import InputError
from jaxgp.inference.gp import systems
from jaxgp.inference.gp.solver import Objective, Problem, Solver, noise_solution
from jaxgp.inference.gp.systems import NoiseSystem
from jaxgp.kernels import tiled
from jaxgp.kernels.base import Kernel
from jaxgp.kernels.disk import tile_folder
from jaxgp.linalg.blocked import BlockedCholesky
from jaxgp.linalg.factor import matmul
from jaxgp.linalg.tiling import tiles
from jaxgp.observations import Batch
from jaxgp.pytrees import PyTree, pytree, static, take_rows, under_trace

_TILE = 2048
_TILES_IN_FLIGHT = 8
_STRIPS_IN_FLIGHT = 12


@pytree
class Blocked(Solver):
    """It runs on the host. `cache` and `progress` are `condition`'s, and serve one solve only."""

    jitter: Any = 0.0
    cache: str | os.PathLike[str] | None = static(default=None, saved=False)
    progress: bool = static(default=False, saved=False)
    name: ClassVar[str] = "blocked"
    grows_in_place: ClassVar[bool] = False

    def elements(self, problem: Problem) -> float | None:
        size = problem.data.rows * problem.coupled
        return size * (size + min(size, _TILE) / 4) / 2 if problem.has_one_matrix else None

    def solved(self, problem: Problem) -> Self:
        kernel, data, folder = problem.kernel, problem.data, None
        side = min(_TILE, math.sqrt(tiled.account(kernel, data.x).rows(_TILES_IN_FLIGHT)))
        points = tiles(data.rows, side / problem.coupled)[0]
        if self.cache is not None:
            weights = () if data.weights is None else (data.weights,)
            rest = data.likelihood, self.jitter, points, *weights
            folder = tile_folder(self.cache, kernel, data.x, rest)
        return self._factorised(problem, points, folder=folder, progress=self.progress)

    def extended(self, problem: Problem, old: Problem, new: Batch) -> Self:
        """The rows of tiles that the old points filled completely are kept."""
        tiles = self.system.factor.tiles
        points = tiles.shape[1] // old.coupled
        full = old.data.rows // points
        return self._factorised(problem, points, known=tiles[: full * (full + 1) // 2])

    def _factorised(self, problem: Problem, points: int, **options: Any) -> Self:
        """The solution, with so many points to a tile. The options are `BlockedCholesky.of`'s."""
        if under_trace(problem.kernel, problem.data):
            raise InputError(
                'method="blocked" runs on the host, so it cannot be traced. Use "dense".'
            )
        y, g = problem.centred, problem.coupled
        noise = problem.noise(self.jitter)
        tile_fn = functools.partial(_tile, problem.kernel, problem.data.x, noise, points)
        shape = jax.ShapeDtypeStruct((points * g, points * g), noise.dtype)
        factor = BlockedCholesky.of(tile_fn, -(-len(y) // points), shape, **options)
        system = NoiseSystem(problem.outputs // g, factor=factor)
        fields = noise_solution(system, y, system.apply(y), y.size, problem.surplus(self.jitter))
        return replace(self, cache=None, progress=False, **fields)

    def objective(self, problem_fn: Callable[[PyTree], Problem]) -> Objective:
        """The factor has no derivative, so the gradient is summed from strips of the inverse."""

        def objective_fn(settings: PyTree) -> tuple[Array, PyTree]:
            solved = self.solved(problem := problem_fn(settings))
            each = _STRIPS_IN_FLIGHT * problem.data.rows * problem.coupled**2
            limit = tiled.account(problem.kernel, problem.data.x).rows(each)
            slope = problem.data.sum(_strip_slope, settings, problem_fn, solved, limit=limit)
            return solved.trusted_evidence(), slope

        return objective_fn


@functools.partial(jax.grad, argnums=1)
def _strip_slope(tile: Batch, settings: PyTree, problem_fn: Any, solved: Blocked) -> Array:
    """A tile's columns' share of d evidence = ½ Σ (ααᵀ − A⁻¹) ∘ dA, with A = K + σ²I."""
    problem, system = problem_fn(settings), solved.system
    noise, g = problem.noise(solved.jitter).reshape(-1, 1), problem.coupled
    columns = (g * tile.row_numbers()[:, None] + jnp.arange(g)[None]).ravel()
    identity = jax.nn.one_hot(columns, len(noise), dtype=noise.dtype).T
    alpha = solved.coefficients.reshape(len(noise), -1)
    weights = matmul(alpha, alpha[columns].T) - system.repeats * system.solve(identity)
    strip = systems.gram_matrix(problem.kernel, problem.data.x, tile.x).reshape(identity.shape)
    shares = (weights * (strip + noise * identity)).sum(0)
    surplus = problem.surplus(solved.jitter)[tile.row_numbers()]
    return tile.counted(0.5 * shares.reshape(-1, g).sum(1) + surplus).sum()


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
