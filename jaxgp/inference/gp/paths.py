"""A GP's draws as functions: g(x) − k(x, X) R (g(X) + noise) about the mean, for a prior draw g.

That is Matheron's rule, as Wilson et al. (2020, arXiv 2002.09309) use it.
"""

from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.compiling import compiled_with
from jaxgp.inference.gp.systems import Projected
from jaxgp.jacobians.view import View
from jaxgp.kernels import arguments, tiled
from jaxgp.kernels.base import Kernel
from jaxgp.linalg.factor import einsum
from jaxgp.linalg.tiling import map_rows
from jaxgp.pytrees import PyTree

Drawn = tuple[Array, Array]
"""The seeds of the prior draws, (count, 2), and each one's R (g(X) + noise), (n, c, count)."""


@compiled_with(static_argnums=(2, 3))
def drawn(process: Any, key: Array, count: int, size: int) -> Drawn:
    """`Process.drawn`: the one solve that each draw needs, whatever x it is asked for later."""
    prior_key, noise_key = jax.random.split(key)
    seeds, system = jax.random.bits(prior_key, (count, 2), jnp.uint32), process.method.system
    values = jnp.moveaxis(_prior(process, seeds, process.anchors, size), 0, 2)
    if isinstance(system, Projected):
        return seeds, system.explain(values, noise_key)
    noise, data = jax.random.normal(noise_key, values.shape, values.dtype), process.observations()
    apply_fn = jax.vmap(system.apply, 2, 2)
    if data.likelihood._quadratic:
        variance = data.likelihood.moments(values[..., 0])[1] + process.method.jitter
        if data.weights is not None:
            variance /= data.weights[:, None]
        scale = jnp.sqrt(jnp.where(jnp.isfinite(variance), variance, 0))
        return seeds, apply_fn(values + scale[..., None] * noise)
    # The noise is Λ⁻¹ L ε, and R Λ⁻¹ = I − R K, so that Λ need not be inverted.
    limit = process.row_limit(data.x, variance=True)
    marginals = map_rows(lambda x: process.moments(View(x), None).marginals, data.x, limit)
    root = process.method.sites(data, process.means(data.x), marginals)[1]
    pushed = einsum("ncd,ndk->nck", root, noise)
    return seeds, pushed + apply_fn(values - tiled.apply(process.kernel, data.x, data.x, pushed))


def deviations(process: Any, drawn: Drawn, x: PyTree, size: int) -> Array:
    """`Process.deviations`: each prior draw at x, less what the data explains of it."""
    explained = tiled.apply(process.kernel, x, process.anchors, drawn[1])
    return _prior(process, drawn[0], x, size) - jnp.moveaxis(explained, 2, 0)


def _prior(process: Any, seeds: Array, x: PyTree, size: int) -> Array:
    """Each draw is made again from its seed, so that one's weights are in memory at a time."""

    def one(seed: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return _sharing_budget(process.kernel).path(key, x, process.outputs, size)

    return lax.map(jax.checkpoint(one), seeds)


def _sharing_budget(kernel: Kernel) -> Kernel:
    """The kernel with its budget shared out among the kernels inside it, which tile their draws."""
    values = {field.name: getattr(kernel, field.name) for field in fields(kernel)}
    parts = {name: value for name, value in values.items() if isinstance(value, Kernel)}
    share = max(1, kernel.memory_budget // max(1, len(parts)))
    shared: Any = {
        name: _sharing_budget(arguments.with_budget(part, min(share, part.memory_budget)))
        for name, part in parts.items()
    }
    return replace(kernel, **shared) if shared else kernel
