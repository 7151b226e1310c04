"""Taking one row out of a GP's posterior, by the route that suits its solver."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.inference.gp import systems
from jaxgp.inference.gp.conditional import prior_marginals
from jaxgp.inference.gp.systems import Projected
from jaxgp.inference.removal import Removal, whole_marginals, without_sites
from jaxgp.jacobians.view import View
from jaxgp.kernels import tiled
from jaxgp.linalg.factor import as_blocks, einsum, matmul, variances_of
from jaxgp.linalg.rounding import difference_errors
from jaxgp.observations import Batch
from jaxgp.pytrees import PyTree


def removal(process: Any, tile: Batch) -> Removal:
    """`Process.removal`: from R itself under Gaussian noise, and otherwise from each row's site."""
    system, c = process.method.system, process.outputs
    if _inverts_noise(process):
        return _by_precision(process, tile)
    f, marginals, errors, _ = process.moments(View(tile.x), None)
    residual, root = process.method.sites(tile, f, marginals)
    covariance = whole_marginals(marginals, c)
    if not isinstance(system, Projected):
        return without_sites(f, covariance, residual, root, errors)
    spanned = whole_marginals(system.remaining(_cross(process, tile.x)), c)
    removed = without_sites(f, spanned, residual, root)  # a row has no say in the rest
    return removed._replace(covariance=removed.covariance + covariance - spanned, errors=errors)


def _by_precision(process: Any, tile: Batch) -> Removal:
    """A row's own block of (K + σ²I)⁻¹ is the precision of its target given the others.

    Nothing cancels in that, however small the noise is. But a noise that is far above the latent
    variance cannot be taken off again, so for such a target the posterior itself is widened.
    """
    system, c = process.method.system, process.outputs
    total = jnp.linalg.inv(whole_marginals(system.reduction(_units(process, tile)), c))
    surprise = einsum("ncd,nd->nc", total, process.method.coefficients[tile.row_numbers()])
    noise = tile.likelihood.moments(tile.y)[1] + process.method.jitter
    plain = tile.y - surprise, total - as_blocks(noise)
    prior = variances_of(prior_marginals(process.kernel, tile.x, c, whole=False))
    drowned = noise > 4 * prior

    def widened() -> tuple[Array, Array]:
        f, marginals, *_ = process.moments(View(tile.x), None)
        gain = whole_marginals(marginals, c) / jnp.where(noise > 0, noise, 1)[:, None]
        own = drowned[..., None] & jnp.eye(c, dtype=bool)[None]
        mean = jnp.where(drowned, f - einsum("ncd,nd->nc", gain, surprise), plain[0])
        return mean, jnp.where(own, matmul(gain, total), plain[1])

    mean, covariance = lax.cond(drowned.any(), widened, lambda: plain)
    errors = difference_errors(prior + jnp.where(drowned, 0, noise))
    return Removal(mean, covariance, -surprise, jnp.zeros(tile.rows, mean.dtype), errors)


def shifts(process: Any, x: PyTree, tile: Batch, weights: Array) -> Array:
    """`Process.shifts`. What multiplies the weights depends on the route that `removal` took."""
    system = process.method.system
    if _inverts_noise(process):
        pulls = system.reduction(_cross(process, x), _units(process, tile))
    elif isinstance(system, Projected):
        pulls = system.remaining(_cross(process, x), _cross(process, tile.x))
    else:
        pulls = process.joint(x, tile.x)
    if pulls.shape[1] < weights.shape[1]:  # the outputs are alike
        return pulls[..., 0] * weights.T[None]
    return einsum("mcnd,nd->mcn", pulls, weights)


def first_order(process: Any) -> Array:
    """The weights for `shifts` that give the slope in each row's own weight, from α = −r."""
    alpha, solver = process.method.coefficients, process.method
    return -alpha * process.problem.noise(solver.jitter) if _inverts_noise(process) else -alpha


def _inverts_noise(process: Any) -> bool:
    """Whether R is (K + σ²I)⁻¹ over every target."""
    exact = process.likelihood._quadratic and not isinstance(process.method.system, Projected)
    return exact and not process.likelihood.gaps and process.data.weights is None


def _cross(process: Any, x: PyTree) -> Array:
    return systems.gram_matrix(process.kernel, process.anchors, x)


def _units(process: Any, tile: Batch) -> Array:
    """The tile's columns of the identity, in the form of a kernel's matrix."""
    n, c = process.method.coefficients.shape
    units = jax.nn.one_hot(tile.row_numbers(), n, dtype=process.dtype, axis=0)
    return units if process.kernel.scalar else tiled.times_identity(units, c)
