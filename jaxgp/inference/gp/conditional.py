"""The covariance at new points that is left once a system R has explained its share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.inference.gp import systems
from jaxgp.inference.gp.systems import System
from jaxgp.inference.posterior import cancellation
from jaxgp.kernels.base import Kernel, times_identity
from jaxgp.pytrees import PyTree, row_count


def conditional_marginals(
    kernel: Kernel, anchors: PyTree, system: System, x: PyTree, c: int, relative: Any = None
) -> tuple[Array, Array]:
    """Each point's posterior covariance, and the rounding error of its variances (m, c)."""
    cross = systems.gram_matrix(kernel, anchors, x)
    reduction = system.reduction(cross, joint=False)
    if kernel.scalar:
        variances = jnp.broadcast_to(kernel.variances(x)[:, None], (row_count(x), c))
        prior = variances if reduction.ndim == 2 else jax.vmap(jnp.diag)(variances)
    else:
        prior = kernel.block_variances(x)
        variances, reduction = jnp.einsum("mcc->mc", prior), reduction.reshape(prior.shape)
    return prior - reduction, cancellation(variances, relative) + system.reduction_error(cross)


def conditional_joint(kernel: Kernel, anchors: PyTree, system: System, x: PyTree) -> Array:
    """(m, c, m, c), or (m, 1, m, 1) where all outputs are alike."""
    reduction = system.reduction(systems.gram_matrix(kernel, anchors, x), joint=True)
    prior = systems.gram_matrix(kernel, x)
    return (times_identity(prior, reduction.shape[1]) if kernel.scalar else prior) - reduction
