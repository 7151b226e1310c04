"""Taking one row out of a GP's posterior, by the route that suits its solver."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.inference.gp import systems
from jaxgp.inference.gp.systems import Projected
from jaxgp.inference.removal import Removal, whole_marginals, without_sites
from jaxgp.kernels.base import times_identity
from jaxgp.linalg.factor import einsum
from jaxgp.observations import Batch
from jaxgp.pytrees import PyTree


def removal(posterior: Any, tile: Batch) -> Removal:
    system, c = posterior.solver.system, posterior.problem.outputs
    if _inverts_noise(posterior):
        # The row's own block of (K + σ²I)⁻¹ is its precision given the others. Nothing cancels in
        # that, however small the noise is.
        total = jnp.linalg.inv(whole_marginals(system.reduction(_units(posterior, tile)), c))
        surprise = einsum("ncd,nd->nc", total, posterior.solver.coefficients[tile.row_numbers()])
        noise = jax.vmap(jnp.diag)(tile.likelihood.moments(tile.y)[1] + posterior.jitter)
        return Removal(tile.y - surprise, total - noise, -surprise, jnp.zeros(tile.rows, bool))
    f, (marginals, errors) = posterior.mean_and_marginals(tile.x)
    residual, root = posterior.solver.sites(tile, f, marginals)
    covariance = whole_marginals(marginals, c)
    if not isinstance(system, Projected):
        return without_sites(f, covariance, residual, root, errors)
    spanned = whole_marginals(system.remaining(_cross(posterior, tile.x)), c)
    removed = without_sites(f, spanned, residual, root)  # a row has no say in the rest
    return removed._replace(covariance=removed.covariance + covariance - spanned)


def shifts(posterior: Any, x: PyTree, tile: Batch, weights: Array) -> Array:
    system = posterior.solver.system
    if _inverts_noise(posterior):
        pulls = system.reduction(_cross(posterior, x), _units(posterior, tile))
    elif isinstance(system, Projected):
        pulls = system.remaining(_cross(posterior, x), _cross(posterior, tile.x))
    else:
        pulls = posterior.joint(x, tile.x)
    if pulls.shape[1] < weights.shape[1]:  # the outputs are alike
        return pulls[..., 0] * weights.T[None]
    return einsum("mcnd,nd->mcn", pulls, weights)


def _inverts_noise(posterior: Any) -> bool:
    exact = posterior.likelihood.quadratic and not isinstance(posterior.solver.system, Projected)
    return exact and not posterior.likelihood.gaps


def _cross(posterior: Any, x: PyTree) -> Array:
    return systems.gram_matrix(posterior.kernel, posterior.anchors, x)


def _units(posterior: Any, tile: Batch) -> Array:
    """The tile's columns of the identity, in the form of a kernel's matrix."""
    n, c = posterior.solver.coefficients.shape
    units = jax.nn.one_hot(tile.row_numbers(), n, dtype=posterior.dtype, axis=0)
    return units if posterior.kernel.scalar else times_identity(units, c)
