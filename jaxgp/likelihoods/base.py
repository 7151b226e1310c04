"""The contract of a likelihood."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgp import checks, frames, inputs
from jaxgp.errors import InputError
from jaxgp.linalg.factor import add_diagonal, einsum, matmul
from jaxgp.linalg.quadrature import log_expectation, normal_rule
from jaxgp.linalg.spectral import psd_sqrt
from jaxgp.pytrees import Extensible, is_traced, pytree, static


@pytree
class Likelihood(Extensible):
    """The contract. A subclass gives `nll`; the derivatives have automatic defaults.

    Attributes:
        columns: If the training targets were a data frame, the names by which later ones are read.
        link: The function that it applies to the outputs, if any.
        quadratic: Whether Λ is the same for every f, so that one Newton step reaches a mode. Such a
            likelihood has a `noise_variance`.
        form: What Λ looks like: "diagonal", "softmax" or "full".
        classifies: Whether its mean is a probability. It then has `probit` and `entropy`.
    """

    columns: frames.Columns = static(default=None, kw_only=True, repr=False)
    link: ClassVar[str | None] = None
    quadratic: ClassVar[bool] = False
    form: ClassVar[str] = "full"
    classifies: ClassVar[bool] = False

    def prepare(
        self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike, rows: int | None = None
    ) -> tuple[Self, Array]:
        """The likelihood and targets, checked against outputs of `output_shape`, (n, ...).

        If y is only the first batch, `rows` is the number in all.
        """
        whole = (rows or output_shape[0], *output_shape[1:])
        likelihood = replace(self.fitted_to(whole, dtype), columns=frames.columns_of(y))
        y = likelihood.targets(y, output_shape, dtype)
        return likelihood if rows not in (None, len(y)) else likelihood.noting_gaps(y), y

    def latent_shape(self, y: Any) -> tuple[int, ...]:
        """The outputs that these targets need of a kernel that serves any number of them."""
        return y.shape[1:]

    def observed(self, y: Any) -> Any:
        """Whether each target counts."""
        return np.ones(y.shape, bool)

    def noting_gaps(self, y: Array) -> Self:
        """This likelihood, knowing whether any of the prepared targets are missing."""
        return self

    def require_complete(self, y: Any, what: str) -> None:
        """Refuse missing targets in `what`, whose rows are not kept and so cannot be counted."""

    def explain_failure(self, y: Array | None, f: Array | None = None) -> None:
        """After a failed fit, raise if the likelihood itself is to blame."""

    def fitted_to(self, output_shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        return checks.cast(self, dtype)

    def targets(self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        y = self._read(y, output_shape[0])
        if without_ones(y.shape[1:]) != without_ones(output_shape[1:]):
            raise InputError(f"y has shape {y.shape}, but the outputs have shape {output_shape}.")
        return checks.as_reals(y.reshape(len(y), -1), dtype)

    def _read(self, y: Any, rows: int) -> Any:
        """y as one array. A pytree is joined in leaf order, as a network's pytree of outputs is."""
        y = inputs.with_rows("y", frames.aligned("y", y, self.columns), rows)
        y = checks.as_inputs("y", y, gaps=self.form == "diagonal")
        if not jax.tree_util.all_leaves([y]):
            y = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(y)], 1)
        if len(y) != rows:
            raise InputError(f"y has {len(y)} rows, but x has {rows}.")
        return y

    def take(self, rows: Any) -> Self:
        """The likelihood of some of the training rows."""
        return self

    def of_outputs(self, numbers: Array) -> Self | None:
        """The likelihood of some outputs, (n, k), or None if they mean nothing without the rest."""
        return None

    @property
    def per_example(self) -> bool:
        """Whether each training row has its own, so that a new point's is unknown."""
        return False

    @property
    def alike_for_outputs(self) -> bool:
        """Whether Λ is one number a row, the same for all outputs and for every f."""
        return False

    def joined(self, rows: Any, new: Self, new_rows: int) -> Self:
        """The likelihood of its `rows` examples, followed by those of `new`."""
        return self

    def hyperparameters(self) -> dict[str, tuple[Array, Array]]:
        """For each field that can be tuned: its value, and the part that has factors of its own."""
        return {}

    def nll(self, f: Array, y: Array) -> Array:
        """ℓ for each example, (n,), with all its constants."""
        raise NotImplementedError

    def residual(self, f: Array, y: Array) -> Array:
        """r = ∂ℓ/∂f, (n, c)."""
        return jax.grad(lambda f: self.nll(f, y).sum())(f)

    def expected_nll(self, f: Array, covariance: Array, y: Array) -> Array:
        """E ℓ, (n,), for Gaussian outputs with covariance (n, c, c) or, if independent, (n, c)."""
        nodes, weights = (jnp.asarray(part, f.dtype) for part in normal_rule(f.shape[1]))
        floor = jnp.finfo(f.dtype).eps  # the root of a variance has no derivative at zero
        if covariance.ndim == 2:
            offsets = jnp.sqrt(covariance.clip(0) + floor)[None] * nodes[:, None]
        else:
            roots = jax.vmap(psd_sqrt)(add_diagonal(covariance, floor))
            offsets = einsum("ncd,kd->knc", roots, nodes)
        return matmul(weights, jax.vmap(self.nll, (0, None))(f[None] + offsets, y))

    def root(self, f: Array, y: Array) -> Array:
        """L, (n, c, c). Λ itself is never inverted: it may be singular."""
        raise NotImplementedError

    def thin_root(self, f: Array, y: Array) -> Array:
        """A root of Λ with as few columns as are known to do, each a backward pass: (n, c, k)."""
        return self.root(f, y)

    def line(self, outputs: int) -> np.ndarray | None:
        """The (c,) unit vector, if any, of which r and all the columns of L are multiples."""
        return np.ones(1) if outputs == 1 else None

    def root_times(self, f: Array, y: Array, u: Array) -> Array:
        """L u, (n, c). Where there can be many outputs, L is not formed."""
        return einsum("nck,nk->nc", self.root(f, y), u)

    def moments(self, f: Array) -> tuple[Array, Array]:
        """The mean and variance of y given f, each (n, c)."""
        raise InputError(
            f"{type(self).__name__} gives a loss but not the moments of y. Use the latent mean and "
            "variance, or log_prob."
        )

    def coupling(self, f: Array, variance: Array, covariance_fn: Callable[[], Any]) -> Any:
        """What predictions need of the (n, c, c) covariance, which is None if it is diagonal."""
        return None

    def log_predictive(self, y: Array, f: Array, variance: Array, coupling: Any) -> Array:
        """log E[exp(−ℓ)] for Gaussian outputs, (n,)."""
        if self.classifies:
            return -self.nll(self.probit(f, variance, coupling), y)

        def integrate(f: Array, variance: Array, y: Array) -> Array:
            return log_expectation(lambda u: self.nll(u[None, None], y[None])[0], f, variance)

        if f.shape[1] == 1:
            return jax.vmap(integrate)(f[:, 0], variance[:, 0], y)
        if self.form == "diagonal":  # each output's own marginal
            each = jax.vmap(jax.vmap(integrate))(f, variance, jnp.nan_to_num(y)[..., None])
            return jnp.where(jnp.isnan(y), 0, jnp.where(jnp.isinf(y), jnp.nan, each)).sum(-1)
        raise InputError("With several outputs use prediction.monte_carlo(key).log_prob(y).")

    def probit(self, f: Array, variance: Array, coupling: Any) -> Array:
        """Logits shrunk so that their plain probabilities approximate the integrated ones."""
        return f / jnp.sqrt(1 + np.pi / 8 * variance)

    def entropy(self, probabilities: Array) -> Array:
        """From probabilities in the shape of the outputs."""
        raise NotImplementedError


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def whole_numbers(y: Any, stop: float, wanted: str) -> Any:
    """y, if it lies in 0 … stop − 1. Under a trace, other values become NaN."""
    values = y if is_traced(y) else np.asarray(y)
    valid = (values >= 0) & (values < stop) & (values % 1 == 0)
    if is_traced(y):
        return jnp.where(valid, y, jnp.nan)
    if not valid.all():
        row = np.argwhere(~valid)[0, 0]
        advice = " Labels count from 0: subtract 1." * bool(values.min() == 1 and stop < np.inf)
        raise InputError(
            f"y must hold {wanted}, but row {row} holds {values[~valid][0]:g}.{advice}"
        )
    return y
