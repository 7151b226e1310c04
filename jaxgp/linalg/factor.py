"""Factorisations of symmetric matrices that say how far they can be trusted."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxgp.checks import known_false
from jaxgp.errors import NumericalError, PrecisionWarning
from jaxgp.linalg.tiling import pairwise
from jaxgp.pytrees import is_traced, pytree

TRUSTED_ERROR = 0.02
"""The estimated relative rounding error above which a result draws a `PrecisionWarning`."""


def matmul(a: Array, b: Array) -> Array:
    """A product in full precision: accelerators otherwise round float32 operands to fewer bits."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` in full precision."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def outer_square(rows: Array) -> Array:
    """A Aᵀ. On a CPU a large one is tiled, which halves the work by symmetry."""
    limit = 512 if jax.default_backend() == "cpu" and len(rows) > 1024 else len(rows)
    return pairwise(lambda a, b: matmul(a, b.T), rows, None, limit)


def add_diagonal(matrix: Array, values: Any) -> Array:
    index = jnp.arange(matrix.shape[-1])
    return matrix.at[..., index, index].add(values, unique_indices=True, indices_are_sorted=True)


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
        lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return cls(lower, _rounding_error(*lax.stop_gradient((lower, jnp.diagonal(matrix)))))

    @property
    def ok(self) -> Array:
        """False also where a pivot is positive by rounding alone."""
        return self.error < 1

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
    return solve_triangular(lower, b, lower=True, trans="T" if transpose else "N")


def _rounding_error(lower: Array, diagonal: Array) -> Array:
    """Two steps of inverse iteration find the order of the smallest eigenvalue, at cost n²."""
    scale = jnp.sqrt(diagonal)
    vector = jnp.cos(jnp.arange(len(scale), dtype=scale.dtype) ** 2)
    for _ in range(2):
        half = _solve_lower(lower, scale * vector / jnp.linalg.norm(vector), transpose=False)
        vector = scale * _solve_lower(lower, half, transpose=True)
    return 4 * jnp.finfo(lower.dtype).eps * jnp.linalg.norm(vector)


def report_factorisation(error: Array, what: str, remedy: str) -> None:
    """Raise if a factorisation failed, and warn if rounding has spoiled it. Silent under a trace."""
    if is_traced(error):
        return
    worst = float(np.max(error))
    if error.dtype != np.float64:
        remedy = f'{remedy}, or use float64: jax.config.update("jax_enable_x64", True)'
    if known_false(worst < 1):
        raise NumericalError(
            f"{what} is singular, or not positive definite, at {error.dtype} precision. "
            f"To mend it, {remedy}."
        )
    if worst > TRUSTED_ERROR:
        warnings.warn(
            f"{what} is too ill-conditioned for {error.dtype} precision: rounding may change the "
            f"results by {worst:.0%}. To mend it, {remedy}.",
            PrecisionWarning,
            stacklevel=3,
        )


@jax.custom_jvp
def psd_sqrt(matrix: Array) -> Array:
    """The symmetric square root of a positive semidefinite matrix, singular or not.

    Eigenvalues that rounding made negative count as zero, so no jitter is needed.
    """
    return _roots(matrix)[0]


@psd_sqrt.defjvp
def _psd_sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The derivative of eigh divides by gaps between eigenvalues; that of the root only by sums.
    root, values, vectors = _roots(primals[0])
    sums = values[:, None] + values[None, :]
    rotated = matmul(vectors.T, matmul(tangents[0], vectors)) / jnp.where(sums > 0, sums, jnp.inf)
    return root, matmul(vectors, matmul(rotated, vectors.T))


def _roots(matrix: Array) -> tuple[Array, Array, Array]:
    values, vectors = eigh_psd(matrix)
    values = jnp.sqrt(values)
    return matmul(vectors * values[None, :], vectors.T), values, vectors


@jax.custom_jvp
def eigh_psd(matrix: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues, none negative, and eigenvectors of a semidefinite matrix.

    Its derivative does not turn the eigenvectors within a repeated eigenvalue, where that of
    `jnp.linalg.eigh` is NaN. Dead units and constant inputs make such repeats common.
    """
    values, vectors = jnp.linalg.eigh(matrix)
    return jnp.maximum(values, 0), vectors


@eigh_psd.defjvp
def _eigh_psd_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    values, vectors = eigh_psd(primals[0])
    rotated = matmul(vectors.T, matmul((tangents[0] + tangents[0].T) / 2, vectors))
    gaps = values[None, :] - values[:, None]
    distinct = jnp.abs(gaps) > 100 * jnp.finfo(gaps.dtype).eps * values[-1]
    turn = matmul(vectors, rotated / jnp.where(distinct, gaps, jnp.inf))
    return (values, vectors), (jnp.diagonal(rotated), turn)


def gaussian_draws(key: Array, covariance: Array, count: int) -> Array:
    """`count` zero-mean draws, (count, size), with a covariance that may be singular."""
    noise = jax.random.normal(key, (count, len(covariance)), covariance.dtype)
    return matmul(noise, psd_sqrt(covariance))
