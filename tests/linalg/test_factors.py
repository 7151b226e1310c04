"""Factorisations, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxgp.linalg import spectral
from jaxgp.linalg.blocked import BlockedCholesky
from jaxgp.linalg.factor import Cholesky, inner
from jaxgp.linalg.spectral import whitening
from tests.networks import normal

seeds = st.integers(0, 2**16)


def with_spectrum(seed, values):
    basis = np.linalg.qr(normal(seed, len(values), len(values)))[0]
    return basis * values @ basis.T


@given(seeds)
def test_a_factor_solves_and_gains_rows(seed):
    matrix, b = with_spectrum(seed, np.geomspace(0.1, 10, 6)), normal(seed, 6, 2)
    factor = jax.jit(lambda a: Cholesky.of(a[:4, :4]).extended(a[:4, 4:], a[4:, 4:]))(matrix)
    tile_fn = lambda i, j: jnp.asarray(matrix[2 * i : 2 * i + 2, 2 * j : 2 * j + 2])
    for one in (factor, BlockedCholesky.of(tile_fn, 3, jax.ShapeDtypeStruct((2, 2), float))):
        assert_allclose(one.solve(b), np.linalg.solve(matrix, b), atol=1e-12)
        assert_allclose(one.log_det(), np.linalg.slogdet(matrix)[1], atol=1e-12)


@given(seeds, st.floats(1, 6))
def test_a_float32_factor_s_error_covers_that_of_its_solves(seed, decades):
    matrix = np.float32(with_spectrum(seed, np.logspace(-decades, 0, 20)))
    factor, b = jax.jit(Cholesky.of)(matrix), np.float32(normal(seed + 1, 20))
    expected = np.linalg.solve(np.float64(matrix), b)
    assert np.linalg.norm(factor.solve(b) - expected) < factor.error * np.linalg.norm(expected)


@given(seeds, st.floats(-20, 20))
def test_whitening_a_singular_matrix_keeps_its_range(seed, decades):
    matrix = 10**decades * with_spectrum(seed, np.r_[np.geomspace(1e-8, 1, 5), 0, 0])
    whitener, uncertainty = map(np.asarray, jax.jit(whitening)(matrix))
    features = whitener @ matrix
    assert_allclose(features.T @ features, matrix, atol=1e-13 * 10**decades)
    assert (uncertainty < 1e-6).sum() == 5


def test_a_factor_takes_a_low_rank_update():
    a, u = normal(0, 270, 270), normal(1, 270, 3)
    matrix = a @ a.T + np.eye(270)
    lower = jax.jit(lambda matrix, u: Cholesky.of(matrix).plus_outer(u).lower)(
        jnp.asarray(matrix), u
    )
    assert_allclose(lower, np.linalg.cholesky(matrix + u @ u.T), atol=1e-10)


def test_a_large_factor_gives_its_matrix_back():
    lower = np.tril(np.random.default_rng(0).normal(size=(1031, 1031)))
    assert_allclose(jax.jit(Cholesky.matrix)(Cholesky(lower, 0.0)), lower @ lower.T, atol=1e-11)


def test_a_middling_gram_matrix_is_whole():
    columns = np.random.default_rng(0).normal(size=(5, 257))
    assert_allclose(jax.jit(lambda a: inner(a, a))(columns), columns.T @ columns, atol=1e-13)


def test_lapack_has_one_thread_only_for_small_matrices_and_only_meanwhile():
    def threads():
        return {one["num_threads"] for one in spectral._libraries().select(user_api="blas").info()}

    if not threads():
        pytest.skip("this BLAS has no setting for its threads")
    with threadpoolctl.threadpool_limits(2):
        with spectral.few_threads([np.eye(3), np.eye(700)]):
            assert threads() == {2}
        with spectral.few_threads([np.eye(3)]):
            assert threads() == {1}
        assert threads() == {2}
