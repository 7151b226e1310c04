"""Factorisations of symmetric matrices that say how far they can be trusted."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg import backend
from jaxgp.linalg.rounding import LARGEST_ERROR
from jaxgp.linalg.tiling import pairwise, slice_rows, tiles
from jaxgp.pytrees import F, pytree, row_count


def in_full_precision(fn: F) -> F:
    """`fn`, with full precision for a user's products in it, those of derivative rules included."""

    @functools.wraps(fn)
    def precise_fn(*arguments: Any, **keywords: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return fn(*arguments, **keywords)

    return cast(F, precise_fn)


def matmul(a: Array, b: Array) -> Array:
    """A product in full precision: accelerators otherwise round float32 operands to fewer bits."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Array | np.ndarray) -> Array:
    """`jnp.einsum` in full precision."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def outer_square(rows: Array) -> Array:
    """A Aᵀ. On a CPU a large one is tiled, which halves the work by symmetry."""
    limit = 512 if backend.on_cpu() and len(rows) > 1024 else len(rows)
    return pairwise(lambda a, b: matmul(a, b.T), rows, None, limit)


def inner(a: Array, b: Array) -> Array:
    """Aᵀ B. In float64 a CPU is twice as fast if a wide A is transposed beforehand."""
    if b is a and a.shape[1] > 1024:
        return outer_square(a.T)
    ahead = backend.on_cpu() and a.dtype == jnp.float64 and min(a.shape[1], b.shape[1]) >= 48
    return matmul(lax.optimization_barrier(a.T) if ahead else a.T, b)


def each_matrix(fn: Callable[..., Any], *stacks: Any) -> Any:
    """`jax.vmap(fn)(*stacks)`, for a function that factorises or solves.

    On a CPU it is a loop. A batched solve there waits for XLA's threads while it holds one of them,
    so as many solves as there are cores wait for ever (JAX 0.10).
    """
    if not backend.on_cpu() or row_count(stacks) == 1:
        return jax.vmap(fn)(*stacks)
    return lax.map(lambda one: fn(*one), stacks)


def add_diagonal(matrix: Array, values: Any) -> Array:
    index = jnp.arange(matrix.shape[-1])
    return matrix.at[..., index, index].add(values, unique_indices=True, indices_are_sorted=True)


def as_blocks(marginals: Array) -> Array:
    """(m, c, c), from each point's matrix or from its diagonal. `variances_of` goes back."""
    return marginals if marginals.ndim == 3 else jax.vmap(jnp.diag)(marginals)


def variances_of(marginals: Array) -> Array:
    """(m, c), from each point's (m, c, c) covariance, or from that diagonal itself."""
    return marginals if marginals.ndim == 2 else jnp.einsum("mcc->mc", marginals)


@pytree
class Cholesky:
    """A = L Lᵀ for a positive definite A.

    Attributes:
        lower: L, which is NaN if A was not positive definite.
        error: The relative error that rounding may leave in a solve: a few machine epsilons over
            the smallest eigenvalue of A scaled to a unit diagonal.
    """

    lower: Array
    error: Array

    @classmethod
    def of(cls, matrix: Array) -> "Cholesky":
        lower = lax.linalg.cholesky(matrix.mT, symmetrize_input=False)  # see `_solve_lower`
        return _with_error(lower, jnp.diagonal(matrix))

    def with_error(self, error: Array) -> "Cholesky":
        """This factor, of a matrix that rounding had already changed by `error`."""
        return replace(self, error=jnp.maximum(self.error, jnp.minimum(error, LARGEST_ERROR)))

    def matrix(self) -> Array:
        """A, again."""
        return outer_square(self.lower)

    def extended(self, beside: Array, corner: Array) -> "Cholesky":
        """The factor of [[A, beside], [besideᵀ, corner]], for k new rows at cost n²k."""
        left = self.whiten(beside).T
        right = lax.linalg.cholesky(corner - outer_square(left), symmetrize_input=False)
        lower = (
            jnp.pad(self.lower, (0, len(right))).at[len(beside) :].set(jnp.hstack([left, right]))
        )
        return _with_error(lower, jnp.append((self.lower**2).sum(1), jnp.diagonal(corner)))

    def plus_outer(self, columns: Array) -> "Cholesky":
        """The factor of A + U Uᵀ, for U of shape (n, k) at cost n²k.

        Each panel of L's columns is rotated with U so that U vanishes in the panel's own rows.
        """
        size, starts = tiles(len(columns), max(64, columns.shape[1]))
        if len(starts) < 4:
            return self.of(self.matrix() + outer_square(columns))

        def rotate(state: tuple[Array, Array], start: Array) -> tuple[tuple[Array, Array], None]:
            lower, u = state
            panel = lax.dynamic_slice_in_dim(lower, start, size, axis=1)
            v = _solve_lower(
                slice_rows(panel, start, size), slice_rows(u, start, size), transpose=False
            )
            left, right = (jnp.linalg.cholesky(add_diagonal(outer_square(a), 1)) for a in (v, v.T))
            below = jnp.arange(len(u))[:, None] >= start + jnp.arange(size + 1)[None, :]
            turned = _solve_lower(left, (panel + matmul(u, v.T)).T, transpose=False).T
            rest = _solve_lower(right, (u - matmul(panel, v)).T, transpose=False).T
            lower = lax.dynamic_update_slice_in_dim(
                lower, jnp.where(below[:, :-1], turned, 0), start, 1
            )
            return (lower, jnp.where(below[:, -1:], rest, 0)), None

        lower = lax.scan(rotate, (self.lower, columns), jnp.asarray(starts))[0][0]
        return _with_error(lower, (lower**2).sum(1))

    def log_det(self) -> Array:
        return 2 * jnp.log(jnp.diagonal(self.lower)).sum()

    def whiten(self, b: Array) -> Array:
        """L⁻¹ b, whose squares sum to bᵀA⁻¹b."""
        return _solve_lower(self.lower, b, transpose=False)

    def colour(self, b: Array) -> Array:
        """L⁻ᵀ b, which has covariance A⁻¹ if b is white noise."""
        return _solve_lower(self.lower, b, transpose=True)

    def solve(self, b: Array) -> Array:
        return self.colour(self.whiten(b))


def _solve_lower(lower: Array, b: Array, *, transpose: bool) -> Array:
    """L⁻¹ b or L⁻ᵀ b, solved transposed: LAPACK reads by columns, so that copies nothing."""
    dtype = jnp.result_type(lower, b)
    upper, rows = lower.T.astype(dtype), b.reshape(len(b), math.prod(b.shape[1:])).T.astype(dtype)
    return lax.linalg.triangular_solve(upper, rows, transpose_a=transpose).T.reshape(b.shape)


def _with_error(lower: Array, diagonal: Array) -> Cholesky:
    fixed = Cholesky(lax.stop_gradient(lower), jnp.zeros(()))
    return Cholesky(lower, rounding_error(fixed.solve, lax.stop_gradient(diagonal)))


def rounding_error(solve_fn: Callable[[Array], Array], diagonal: Array) -> Array:
    """Two steps of inverse iteration find the order of the smallest eigenvalue, at cost n²."""
    scale = jnp.sqrt(diagonal)

    def step(_: int, vector: Array) -> Array:
        return scale * solve_fn(scale * vector / jnp.linalg.norm(vector))

    start = jnp.asarray(np.random.default_rng(0).normal(size=len(scale)), scale.dtype)
    return 4 * jnp.finfo(scale.dtype).eps * jnp.linalg.norm(lax.fori_loop(0, 2, step, start))
