"""Quantiles that have no closed form, and the thresholds of conformal prediction."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.likelihoods import Likelihood
from jaxgp.likelihoods.counts import Counts
from jaxgp.linalg.factor import as_blocks, matmul
from jaxgp.linalg.quadrature import normal_rule
from jaxgp.linalg.scalar import bisect
from jaxgp.linalg.spectral import psd_sqrt
from jaxgp.linalg.tiling import map_rows

_POINTS = 2048  # quasi-random ones, for a class's probability
_TILE = 2**22  # of their values


def quantiles_of_y(
    likelihood: Likelihood, cdf_fn: Callable[[Array], Array], centre: Array, tails: Array
) -> list[Array]:
    """Where `cdf_fn`, (m, k), reaches each of the tails. The search is in asinh(y − centre)."""
    counts = isinstance(likelihood, Counts)
    centre, reach = (0 * centre, 22) if counts else (centre, 60)
    ends, found = jnp.full_like(centre, reach), []
    for tail in tails:
        miss_fn = lambda t, tail=tail: cdf_fn(centre + jnp.sinh(t)) - tail
        found.append(centre + jnp.sinh(bisect(miss_fn, -ends, ends, 32 if counts else 64)))
    return [jnp.abs(jnp.round(y)) for y in found] if counts else found


def quantiles_of_chances(likelihood: Likelihood, f: Array, marginals: Array, tails: Array) -> Array:
    """Those of each class's probability, (tails, m, c), for Gaussian logits with mean f."""
    nodes = jnp.asarray(normal_rule(f.shape[1], _POINTS)[0], f.dtype)

    def row_fn(mean: Array, covariance: Array) -> Array:
        chances = likelihood.moments(mean[None] + matmul(nodes, psd_sqrt(covariance)))[0]
        return jnp.quantile(chances, tails, axis=0)

    tile_fn = lambda tile: jax.vmap(row_fn)(tile[0], as_blocks(tile[1]))
    return map_rows(tile_fn, (f, marginals), _TILE / nodes.size).swapaxes(0, 1)


def threshold(scores: Any, level: Any) -> Array:
    """The ⌈(n + 1) · level⌉-th smallest of each column's n scores, or infinity if there is none.

    The scores ascend, and those of missing targets come last as NaN.
    """
    counts = (~jnp.isnan(scores)).sum(0)
    # Without the slack, the rounding of 0.9 could raise a whole rank by one.
    places = (counts + 1) * (level * (1 - 2 * jnp.finfo(scores.dtype).eps))
    ranks = jnp.ceil(places).astype(int)
    found = jnp.take_along_axis(scores, ranks[None] - 1, 0, mode="clip")[0]
    return jnp.where(ranks <= counts, found, jnp.inf)
