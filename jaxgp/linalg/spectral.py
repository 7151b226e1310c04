"""Functions of positive semidefinite matrices that may be singular, with finite derivatives."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # JAX's LAPACK, which threadpoolctl finds only once it is loaded
import threadpoolctl
from jax import Array

from jaxgp.errors import BudgetError
from jaxgp.linalg import backend, memory
from jaxgp.linalg.derivatives import corrected
from jaxgp.linalg.factor import add_diagonal, matmul

_LOCK, _libraries = threading.RLock(), functools.cache(threadpoolctl.ThreadpoolController)


def largest_eigenproblem() -> int:
    """The most rows that can be decomposed before the workspace overflows a 32-bit count.

    LAPACK's has 2n² numbers. cuSOLVER's is larger, and overflows near 23,000 rows.
    """
    return 22_000 if backend.platform() == "gpu" else 32_766


def require_eigenproblem(what: str, size: int, dtype: Any) -> None:
    """Refuse a matrix that is too large to decompose."""
    _require_size(what, size)
    memory.require_room(what, 6.0 * size**2, dtype, "Take fewer rows.")


def _require_size(what: str, size: int) -> None:
    if size > largest_eigenproblem():
        raise BudgetError(
            f"{what} is more than an eigendecomposition can take, which on a "
            f"{backend.platform().upper()} is {largest_eigenproblem():,} rows. Take fewer points."
        )


@jax.custom_jvp
def eigh_psd(matrix: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues, none negative, and the eigenvectors.

    Its derivative does not turn the eigenvectors within a repeated eigenvalue, where that of
    `jnp.linalg.eigh` is NaN. Dead units and constant inputs make such repeats common.
    """
    _require_size(f"A matrix of {matrix.shape[-1]:,} rows", matrix.shape[-1])
    values, vectors = jnp.linalg.eigh(matrix)
    return jnp.maximum(values, 0), vectors


@eigh_psd.defjvp
def _eigh_psd_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    values, vectors = eigh_psd(primals[0])
    rotated = _rotated(tangents[0], vectors)
    gaps = values[None, :] - values[:, None]
    turn = matmul(vectors, rotated / jnp.where(jnp.abs(gaps) > _resolution(values), gaps, jnp.inf))
    return (values, vectors), (jnp.diagonal(rotated), turn)


@contextmanager
def few_threads(matrices: list[Array]) -> Iterator[None]:
    """Keep LAPACK to one thread while it decomposes these, if they are too small to need more.

    Once woken, its other threads spin for a tenth of a second, which halves the speed of XLA's
    next products. The caller must wait for its results inside.
    """
    small = all(matrix.size <= 600**2 for matrix in matrices)
    with _LOCK, _libraries().limit(limits=1 if small else None, user_api="blas"):
        yield


def after(earlier: Array, matrix: Array) -> Array:
    """`matrix`, which is not ready until `earlier` is, and is NaN if that is not finite.

    XLA starts independent eigendecompositions together. On a CPU each then asks LAPACK for every
    core, and they take several times as long as one after another.
    """
    return matrix + 0 * jax.lax.stop_gradient(earlier.ravel()[0])


def rayleigh_errors(matrix: Array, values: Array, vectors: Array) -> Array:
    """What `eigh_psd` lost of each eigenvalue, as a share of the largest, by Rayleigh quotients."""
    matrix, values, vectors = jax.lax.stop_gradient((matrix, values, vectors))
    return ((vectors * matmul(matrix, vectors)).sum(0) - values) / (values[-1] + 1e-30)


@jax.custom_jvp
def without_repeats(values: Array) -> Array:
    """Ascending eigenvalues as they are, but with a NaN derivative where a large one repeats.

    A repeated eigenvalue has no derivative of its own, and `eigh_psd` would give an arbitrary one.
    """
    return values


@without_repeats.defjvp
def _without_repeats_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values = without_repeats(*primals)
    gaps = jnp.diff(values, prepend=-jnp.inf)
    repeated = (gaps <= _resolution(values)) & (values > 0.01 * values[-1])
    return values, jnp.where(repeated, jnp.nan, 1).astype(values.dtype) * tangents[0]


def eigenvalues(matrix: Array) -> Array:
    """Of a symmetric matrix, outside a trace. On a CPU, JAX would find the vectors as well."""
    if not backend.on_cpu() and len(matrix) <= largest_eigenproblem():
        return jnp.linalg.eigvalsh(matrix)
    return jnp.asarray(scipy.linalg.eigvalsh(np.asarray(matrix).T, check_finite=False))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def psd_sqrt(matrix: Array, resolved: bool = False) -> Array:
    """The symmetric root. Eigenvalues that rounding made negative count as zero: no jitter.

    With `resolved`, so do those that it cannot tell from zero, whose roots would magnify it.
    """
    roots, vectors = _root_spectrum(matrix, resolved)
    return matmul(vectors * roots[None, :], vectors.T)


def _root_spectrum(matrix: Array, resolved: bool) -> tuple[Array, Array]:
    values, vectors = eigh_psd(matrix)
    return jnp.sqrt(jnp.where(values <= resolved * _resolution(values), 0, values)), vectors


@psd_sqrt.defjvp
def _psd_sqrt_jvp(resolved: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The X with S X + X S = dA. As a solve, its own derivatives hold at repeated values too."""
    root = psd_sqrt(primals[0], resolved)
    roots, vectors = _root_spectrum(jax.lax.stop_gradient(primals[0]), resolved)
    sums = roots[:, None] + roots[None, :]

    def solve(_: Any, b: Array) -> Array:
        rotated = matmul(vectors.T, matmul(b, vectors)) / jnp.where(sums > 0, sums, jnp.inf)
        return matmul(vectors, matmul(rotated, vectors.T))

    product_fn = lambda x: matmul(root, x) + matmul(x, root)
    step = (tangents[0] + tangents[0].T) / 2
    return root, jax.lax.custom_linear_solve(product_fn, step, solve, symmetric=True)


def whitening(matrix: Array) -> tuple[Array, Array]:
    """W with W A Wᵀ = I, and the relative error that rounding may leave in each row's square.

    A direction in which A is no larger than the rounding of its entries is scaled as if it were
    just that large, so W A Wᵀ is less than one there.
    """
    info, size = jnp.finfo(matrix.dtype), jax.lax.stop_gradient(jnp.diagonal(matrix).max())
    size = jnp.where(size > 0, size, jnp.inf)  # so that a zero matrix gets a zero W
    matrix = matrix / size
    fixed = jax.lax.stop_gradient(matrix)
    # A decomposition errs by eps times the largest eigenvalue. A second one, of the matrix roughly
    # whitened by the first, resolves the small eigenvalues as well as the entries do.
    values, vectors = eigh_psd(fixed)
    rough = (vectors * jax.lax.rsqrt(values + _resolution(values).clip(info.eps))[None, :]).T
    values, vectors = jnp.linalg.eigh(matmul(rough, matmul(fixed, rough.T)))
    rows = matmul(vectors.T, rough)
    lengths = jnp.linalg.norm(rows, axis=1)
    rows, values = rows / lengths[:, None], values / lengths**2
    noise = jnp.maximum(info.eps * jnp.linalg.norm(jnp.diagonal(fixed)).clip(1) / 2, -values.min())
    floored = jnp.maximum(values, 2 * noise)
    rows = rows * jax.lax.rsqrt(floored)[:, None]
    # Any W serves, so the derivatives may be those of a Cholesky factor in this fixed basis.
    moved = jnp.linalg.cholesky(add_diagonal(matmul(rows, matmul(matrix - fixed, rows.T)), 1))
    whitener = corrected(jax.scipy.linalg.solve_triangular(moved, rows, lower=True), rows)
    return whitener / jnp.sqrt(size), jnp.where(values < floored, 1, noise / floored / 4)


def gaussian_draws(key: Array, covariance: Array, count: int) -> Array:
    """`count` zero-mean draws, (count, size)."""
    noise = jax.random.normal(key, (count, len(covariance)), covariance.dtype)
    return matmul(noise, psd_sqrt(covariance))


def _rotated(matrix: Array, vectors: Array) -> Array:
    """The symmetric part of `matrix` in the basis of `vectors`."""
    return matmul(vectors.T, matmul((matrix + matrix.T) / 2, vectors))


def _resolution(values: Array) -> Array:
    """The gap below which ascending eigenvalues cannot be told apart."""
    return 10 * jnp.finfo(values.dtype).eps * values[-1]
