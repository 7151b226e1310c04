"""A likelihood made from the user's own loss."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.likelihoods.base import Likelihood
from jaxgp.linalg.spectral import psd_sqrt
from jaxgp.pytrees import pytree, static
from jaxgp.tracing.snapshot import Snapshot


@pytree
class ConvexLikelihood(Likelihood):
    """A user's own negative log likelihood, convex in f and differentiated automatically.

    `nll_fn(f, y)` takes one example's outputs as a vector (c,) and its row of y, and returns one
    number. Include the constants if evidences are to be compared between likelihoods.
    """

    nll_fn: Callable[[Array, Array], Array] = static()

    def prepare(
        self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike, rows: int | None = None
    ) -> tuple[Self, Array]:
        likelihood, y = super().prepare(y, output_shape, dtype, rows)
        return replace(likelihood, nll_fn=likelihood._pinned(y, output_shape, dtype)), y

    def fitted_to(self, output_shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        return replace(self, nll_fn=Snapshot.of(self.nll_fn))

    def _pinned(self, y: Array, output_shape: tuple[int, ...], dtype: DTypeLike) -> Snapshot:
        f = jax.ShapeDtypeStruct((math.prod(output_shape[1:]),), dtype)
        return Snapshot.of(self.nll_fn).pinned(f, jax.ShapeDtypeStruct(y.shape[1:], y.dtype))

    def targets(self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        y = checks.cast(self._read(y, output_shape[0]), dtype)
        program = self._pinned(y, output_shape, dtype).program
        loss = program.avals[program.result]
        if loss.size != 1:
            raise InputError(f"nll_fn must return one number an example, not shape {loss.shape}.")
        return y

    def _one(self, f: Array, y: Array) -> Array:
        return jnp.reshape(self.nll_fn(f, y), ())

    def nll(self, f: Array, y: Array) -> Array:
        return jax.vmap(self._one)(f, y)

    def root(self, f: Array, y: Array) -> Array:
        """NaN where the loss is not convex, beyond what rounding explains."""
        hessians = jax.vmap(jax.hessian(self._one))(f, y)
        values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(hessians))
        slack = 100 * jnp.finfo(f.dtype).eps * (1 + jnp.abs(values).max(-1))
        convex = (values.min(-1) >= -slack)[:, None, None]
        return jnp.where(convex, jax.vmap(psd_sqrt)(hessians), jnp.nan)
