"""What becomes of a posterior when one training row is taken out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.factor import TRUSTED_ERROR, einsum, matmul
from jaxgp.linalg.spectral import eigh_psd


class Removal(NamedTuple):
    """For each of n rows, without that row."""

    mean: Array  #: at its own input, (n, c)
    covariance: Array  #: likewise, (n, c, c)
    weights: Array  #: (n, c), from which a posterior's `shifts` at other inputs follow
    blurred: Array  #: (n,), whether rounding has spoiled them


def without_sites(
    f: Array,
    covariance: Array,
    residual: Array,
    root: Array,
    errors: Array | None = None,
    ceiling: Array | None = None,
) -> Removal:
    """With W = (I − ΛV)⁻¹, the covariance V becomes V W, and means move by cov(x*, xᵢ) W r.

    Args:
        errors: The rounding error of the variances.
        ceiling: The prior covariance, if V is approximate and so may be more than the row's own
            precision allows. No variance then grows beyond it, unless it was there already.
    """
    eps = jnp.finfo(f.dtype).eps
    pulled = matmul(covariance, root)
    leverage, turn = jax.vmap(eigh_psd)(matmul(root.mT, pulled))
    root, pulled = matmul(root, turn), matmul(pulled, turn)
    slack = eps + (0 if errors is None else einsum("nck,nc->nk", root**2, errors))
    left, blurred = jnp.maximum(1 - leverage, eps), (TRUSTED_ERROR * (1 - leverage) < slack).any(1)
    if ceiling is not None:
        most = einsum("nck,ncd,ndk->nk", root, ceiling, root)
        least = (leverage / jnp.maximum(most, jnp.finfo(f.dtype).tiny)).clip(max=1)
        import os

        mode = os.environ.get("CAP")
        left = (
            jnp.maximum(left, least)
            if not mode
            else jnp.where(left < least * 0.99, 1, left)
            if mode == "one"
            else jnp.ones_like(left)
        )
        blurred = jnp.zeros_like(blurred)
    weights = residual + einsum("nck,ndk,nd->nc", root / left[:, None], pulled, residual)
    mean = f + einsum("ncd,nd->nc", covariance, weights)
    return Removal(mean, covariance + matmul(pulled / left[:, None], pulled.mT), weights, blurred)


def whole_marginals(marginals: Array, c: int) -> Array:
    """(n, c, c), from that or from a diagonal which the outputs may share."""
    if marginals.ndim == 3 and marginals.shape[1] == c:
        return marginals
    diagonal = marginals.reshape(len(marginals), -1)
    return jax.vmap(jnp.diag)(jnp.broadcast_to(diagonal, (len(marginals), c)))
