"""A likelihood made from the user's own loss."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import InputError, NumericalError
from jaxgp.likelihoods.base import Likelihood
from jaxgp.linalg.spectral import psd_sqrt
from jaxgp.pytrees import is_traced, pytree, static
from jaxgp.tracing.snapshot import Snapshot, name_of


@pytree
class ConvexLikelihood(Likelihood):
    """A user's own negative log likelihood, convex in f and differentiated automatically.

    `nll_fn(f, y)` takes one example's outputs as a vector (c,) and its row of y, and returns one
    number. Include the constants if evidences are to be compared between likelihoods.

    Attributes:
        outputs: c, for a kernel that serves any number of outputs. By default there is one for
            each column of y, provided that `nll_fn` treats those columns alike.
    """

    nll_fn: Callable[[Array, Array], Array] = static()
    outputs: int | None = static(default=None)

    def latent_shape(self, y: Any) -> tuple[int, ...]:
        if self.outputs is not None:
            return (self.outputs,) if checks.require_count("outputs", self.outputs) > 1 else ()
        if y.size > len(y) and not self._pairs_columns(y.shape[1:]):
            raise InputError(
                f"y has shape {y.shape}, but {name_of(self.nll_fn)} does not treat its columns "
                "alike, so they may be a target and its weight rather than a target each. Say how "
                "many latent functions there are, as in ConvexLikelihood(nll_fn, outputs=1)."
            )
        return y.shape[1:]

    def _pairs_columns(self, shape: tuple[int, ...]) -> bool:
        """Whether the loss stays the same when f and y are rolled together, and not for f alone."""
        f, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, math.prod(shape))).astype(np.float32)
        f = 10 * f - 5  # far enough from y to leave any flat part of the loss
        with jax.ensure_compile_time_eval():
            losses = [
                self.nll_fn(jnp.asarray(np.roll(f, i)), jnp.asarray(np.roll(y, j).reshape(shape)))
                for i, j in [(0, 0), (1, 1), (1, 0)]
            ]
        if is_traced(losses):
            return False
        plain, both, alone = (np.sum(np.asarray(loss)) for loss in losses)
        return bool(abs(both - plain) < 0.01 * abs(alone - plain))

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

    @compiled
    def _curvatures(self, f: Array, y: Array) -> tuple[Array, Array]:
        """Λ, and its least eigenvalue where that is negative beyond what rounding explains."""
        hessians = jax.vmap(jax.hessian(self._one))(f, y)
        values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(hessians))
        slack = 100 * jnp.finfo(f.dtype).eps * (1 + jnp.abs(values).max(-1))
        return hessians, jnp.where(values.min(-1) >= -slack, 0, values.min(-1))

    def root(self, f: Array, y: Array) -> Array:
        """NaN where the loss is not convex."""
        hessians, least = self._curvatures(f, y)
        return jnp.where((least == 0)[:, None, None], jax.vmap(psd_sqrt)(hessians), jnp.nan)

    def explain_failure(self, y: Array | None, f: Array | None = None) -> None:
        """A failed search has lost its outputs, so others are tried after f, of growing size."""
        problem = f"The likelihood {name_of(self.nll_fn)} is not convex in the outputs"
        remedy = (
            "ConvexLikelihood needs a loss whose second derivative is never negative: for heavy "
            "tails, Huber's or log cosh in the place of Student's t."
        )
        if y is None:
            raise NumericalError(f"{problem}, or else has no finite curvature. {remedy}")
        assert f is not None
        noise = np.random.default_rng(0).normal(size=f.shape).astype(f.dtype)
        for size in (0, *np.geomspace(0.01, 1000, 11).tolist()):
            trial = np.nan_to_num(np.asarray(f)) + size * noise
            least = np.nan_to_num(np.asarray(self._curvatures(trial, y)[1]))
            if least[row := least.argmin()] < 0:
                place = np.array2string(trial[row], precision=3, threshold=6)
                raise NumericalError(
                    f"{problem}: for row {row} of y, its curvature at f = {place} is "
                    f"{least[row]:.3g}. {remedy}"
                )
