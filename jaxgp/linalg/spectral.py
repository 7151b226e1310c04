"""Functions of positive semidefinite matrices that may be singular, with finite derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from jaxgp.linalg.factor import matmul


@jax.custom_jvp
def eigh_psd(matrix: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues, none negative, and the eigenvectors.

    Its derivative does not turn the eigenvectors within a repeated eigenvalue, where that of
    `jnp.linalg.eigh` is NaN. Dead units and constant inputs make such repeats common.
    """
    values, vectors = jnp.linalg.eigh(matrix)
    return jnp.maximum(values, 0), vectors


@eigh_psd.defjvp
def _eigh_psd_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    values, vectors = eigh_psd(primals[0])
    rotated = _rotated(tangents[0], vectors)
    gaps = values[None, :] - values[:, None]
    turn = matmul(vectors, rotated / jnp.where(jnp.abs(gaps) > _resolution(values), gaps, jnp.inf))
    return (values, vectors), (jnp.diagonal(rotated), turn)


def eigenvalues(matrix: Array) -> Array:
    """Of a symmetric matrix, outside a trace. On a CPU, JAX would find the vectors as well."""
    if jax.default_backend() != "cpu":
        return jnp.linalg.eigvalsh(matrix)
    return jnp.asarray(scipy.linalg.eigvalsh(np.asarray(matrix).T, check_finite=False))


def psd_sqrt(matrix: Array) -> Array:
    """The symmetric root. Eigenvalues that rounding made negative count as zero: no jitter."""
    return _spectral(_sqrt, matrix)


def inverse_sqrt(matrix: Array) -> Array:
    """The symmetric root of the pseudo-inverse, leaving out what is only rounding."""
    return _spectral(_inverse_sqrt, matrix)


def gaussian_draws(key: Array, covariance: Array, count: int) -> Array:
    """`count` zero-mean draws, (count, size)."""
    noise = jax.random.normal(key, (count, len(covariance)), covariance.dtype)
    return matmul(noise, psd_sqrt(covariance))


# Each gives f at the eigenvalues, and its divided differences (f(a) − f(b)) / (a − b) in a form
# that holds at a = b too.


def _sqrt(values: Array) -> tuple[Array, Array]:
    roots = jnp.sqrt(values)
    sums = roots[:, None] + roots[None, :]
    return roots, 1 / jnp.where(sums > 0, sums, jnp.inf)


def _inverse_sqrt(values: Array) -> tuple[Array, Array]:
    kept = values > _resolution(values)
    roots, differences = _sqrt(values)
    inverses = 1 / jnp.where(kept, roots, jnp.inf)
    cubes = inverses**3
    one_kept = cubes[:, None] + cubes[None, :]
    both_kept = -inverses[:, None] * inverses[None, :] * differences
    return inverses, jnp.where(kept[:, None] & kept[None, :], both_kept, one_kept)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _spectral(fn: Callable[[Array], tuple[Array, Array]], matrix: Array) -> Array:
    values, vectors = eigh_psd(matrix)
    return matmul(vectors * fn(values)[0][None, :], vectors.T)


@_spectral.defjvp
def _spectral_jvp(fn: Any, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, vectors = eigh_psd(primals[0])
    results, differences = fn(values)
    slope = matmul(vectors, matmul(differences * _rotated(tangents[0], vectors), vectors.T))
    return matmul(vectors * results[None, :], vectors.T), slope


def _rotated(matrix: Array, vectors: Array) -> Array:
    return matmul(vectors.T, matmul((matrix + matrix.T) / 2, vectors))


def _resolution(values: Array) -> Array:
    return 10 * jnp.finfo(values.dtype).eps * values[-1]
