"""Likelihoods: a loss ℓ(y, f), its gradient r and a root L of its Hessian Λ = L Lᵀ.

After `prepare`, the latent outputs f are (n, c) whatever shape the network gives them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import entr, gammaln
from jax.scipy.stats import multivariate_normal, norm
from jax.typing import DTypeLike

from jaxgp import checks, frames, inputs
from jaxgp.errors import InputError
from jaxgp.linalg.factor import einsum
from jaxgp.linalg.scalar import log_expectation
from jaxgp.linalg.spectral import psd_sqrt
from jaxgp.pytrees import Owner, is_traced, pytree, static
from jaxgp.tracing.snapshot import Snapshot

_NO_LABEL = np.iinfo(np.int32).min  # what a traced label that is out of range becomes


@pytree
class Likelihood(Owner):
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
        return likelihood, likelihood.targets(y, output_shape, dtype)

    def fitted_to(self, output_shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        return checks.cast(self, dtype)

    def targets(self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        y = self._read(y, output_shape[0])
        if _without_ones(y.shape[1:]) != _without_ones(output_shape[1:]):
            raise InputError(f"y has shape {y.shape}, but the outputs have shape {output_shape}.")
        return checks.as_reals(y, dtype).reshape(len(y), -1)

    def _read(self, y: Any, rows: int) -> Any:
        """y as one array. A pytree is joined in leaf order, as a network's pytree of outputs is."""
        y = checks.as_inputs("y", inputs.with_rows("y", frames.aligned("y", y, self.columns), rows))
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

    def root(self, f: Array, y: Array) -> Array:
        """L, (n, c, c). Λ itself is never inverted: it may be singular."""
        raise NotImplementedError

    def thin_root(self, f: Array, y: Array) -> Array:
        """A root of Λ with as few columns as are known to do, each a backward pass: (n, c, k)."""
        return self.root(f, y)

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
            return jax.vmap(jax.vmap(integrate))(f, variance, y[..., None]).sum(-1)
        raise InputError("With several outputs use prediction.monte_carlo(key).log_prob(y).")

    def probit(self, f: Array, variance: Array, coupling: Any) -> Array:
        """Logits shrunk so that their plain probabilities approximate the integrated ones."""
        return f / jnp.sqrt(1 + np.pi / 8 * variance)

    def entropy(self, probabilities: Array) -> Array:
        """From probabilities in the shape of the outputs."""
        raise NotImplementedError


@pytree
class Elementwise(Likelihood):
    """A likelihood under which the outputs are independent, so that Λ is diagonal."""

    form: ClassVar[str] = "diagonal"

    def scale(self, f: Array) -> Array:
        """The diagonal of L, (n, c)."""
        raise NotImplementedError

    def root(self, f: Array, y: Array) -> Array:
        return jax.vmap(jnp.diag)(self.scale(f))

    def root_times(self, f: Array, y: Array, u: Array) -> Array:
        return self.scale(f) * u

    def of_outputs(self, numbers: Array) -> Self:
        return replace(self, columns=None)


@pytree
class Gaussian(Elementwise):
    """y = f + noise.

    `noise_variance` is one number, one an output (c,), one an example (n,), or one for each (n, c).
    Where n = c, say which by shaping it (1, c) or (n, 1).
    """

    noise_variance: Any = 1.0
    quadratic: ClassVar[bool] = True

    @property
    def per_example(self) -> bool:
        return jnp.ndim(self.noise_variance) == 2 and len(self.noise_variance) > 1

    def fitted_to(self, output_shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        noise = checks.as_array("noise_variance", self.noise_variance)
        checks.require_positive("noise_variance", noise, zero=True)
        n, c = output_shape[0], math.prod(output_shape[1:])
        if noise.shape == (n,) == output_shape[1:] and n > 1:
            raise InputError(
                f"noise_variance has shape ({n},), which could be one an example or one an output. "
                f"Shape it ({n}, 1) or (1, {c})."
            )
        shapes = {output_shape[1:]: (1, c), (n,): (n, 1), output_shape: (n, c), (1,): (), (): ()}
        shapes |= {shape: shape for shape in [(1, c), (n, 1), (n, c)]}
        if noise.shape not in shapes:
            raise InputError(
                f"noise_variance has shape {noise.shape}, but must be one number, one for each of "
                f"the {c} outputs or one for each of the {n} examples."
            )
        noise = checks.as_reals(checks.positive_or_nan(noise), dtype).reshape(shapes[noise.shape])
        return replace(self, noise_variance=noise)

    @property
    def alike_for_outputs(self) -> bool:
        return jnp.shape(self.noise_variance)[1:] in ((), (1,))

    def joined(self, rows: Any, new: Self, new_rows: int) -> Self:
        if new is self:
            return self
        rows = len(self.noise_variance) if self.per_example else rows
        if is_traced(rows):
            raise InputError(
                "New rows with a noise of their own need the number of old ones, which is traced "
                "here. Close over the posterior, or leave out likelihood=."
            )
        old, added = (jnp.atleast_2d(part.noise_variance) for part in (self, new))
        c = max(old.shape[1], added.shape[1])
        parts = jnp.broadcast_to(old, (int(rows), c)), jnp.broadcast_to(added, (new_rows, c))
        return replace(self, noise_variance=jnp.concatenate(parts))

    def hyperparameters(self) -> dict[str, tuple[Array, Array]]:
        """A noise for each output is tuned as such, but noise by example gets one factor."""
        noise = self.noise_variance
        return {"noise_variance": (noise, noise[0, 0] if self.per_example else noise)}

    def take(self, rows: Any) -> Self:
        return replace(self, noise_variance=self.noise_variance[rows]) if self.per_example else self

    def of_outputs(self, numbers: Array) -> Self:
        noise = self.noise_variance
        noise = noise if self.alike_for_outputs else jnp.take_along_axis(noise, numbers, 1)
        return replace(self, noise_variance=noise, columns=None)

    def nll(self, f: Array, y: Array) -> Array:
        variance = self.noise_variance
        return 0.5 * ((f - y) ** 2 / variance + jnp.log(2 * jnp.pi * variance)).sum(-1)

    def scale(self, f: Array) -> Array:
        return jax.lax.rsqrt(self.moments(f)[1])

    def moments(self, f: Array) -> tuple[Array, Array]:
        return f, jnp.broadcast_to(jnp.asarray(self.noise_variance, f.dtype), f.shape)

    def coupling(self, f: Array, variance: Array, covariance_fn: Callable[[], Any]) -> Any:
        return covariance_fn()

    def log_predictive(self, y: Array, f: Array, variance: Array, coupling: Any) -> Array:
        noise = self.moments(f)[1]
        if coupling is None:
            return norm.logpdf(y, f, jnp.sqrt(variance + noise)).sum(-1)
        total = coupling + jax.vmap(jnp.diag)(noise)
        return jnp.asarray(jax.vmap(multivariate_normal.logpdf)(y, f, total))


@pytree
class Bernoulli(Elementwise):
    """Labels 0 and 1, with P(y = 1) = sigmoid(f): one logit a label."""

    link: ClassVar[str] = "sigmoid"
    classifies: ClassVar[bool] = True

    def targets(self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return _whole_numbers(super().targets(y, output_shape, dtype), 2, "the labels 0 and 1")

    def nll(self, f: Array, y: Array) -> Array:
        return jax.nn.softplus((1 - 2 * y) * f).sum(-1)

    def scale(self, f: Array) -> Array:
        # In logs, so that a confident logit gives zero and a finite derivative.
        return jnp.exp(0.5 * (jax.nn.log_sigmoid(f) + jax.nn.log_sigmoid(-f)))

    def moments(self, f: Array) -> tuple[Array, Array]:
        return jax.nn.sigmoid(f), self.scale(f) ** 2

    def entropy(self, probabilities: Array) -> Array:
        return (
            (entr(probabilities) + entr(1 - probabilities)).reshape(len(probabilities), -1).sum(1)
        )


@pytree
class Poisson(Elementwise):
    """Counts, with rate exp(f)."""

    link: ClassVar[str] = "exp"

    def targets(self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return _whole_numbers(super().targets(y, output_shape, dtype), np.inf, "counts 0, 1, 2, …")

    def nll(self, f: Array, y: Array) -> Array:
        return (jnp.exp(f) - y * f + gammaln(y + 1)).sum(-1)

    def scale(self, f: Array) -> Array:
        return jnp.exp(f / 2)

    def moments(self, f: Array) -> tuple[Array, Array]:
        return jnp.exp(f), jnp.exp(f)


@pytree
class Categorical(Likelihood):
    """Integer labels 0 … classes − 1, with probabilities softmax(f) along the last axis.

    Outputs (n, ..., classes) take labels (n, ...): one an example, or one for each token or pixel.

    Attributes:
        classes: By default the outputs' last size or, for a kernel that serves any number, the
            largest label plus one.
        ignore: The label of positions that are not observed, such as padding.
        per_position: Whether an example has several labels. It is set from the outputs.
    """

    classes: int | None = static(default=None)
    ignore: int | None = static(default=None)
    per_position: bool = static(default=False, kw_only=True, repr=False)
    link: ClassVar[str] = "softmax"
    classifies: ClassVar[bool] = True

    @property
    def form(self) -> str:  # type: ignore[override]
        return "full" if self.per_position or self.ignore is not None else "softmax"

    def fitted_to(self, output_shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        if self.ignore is not None:
            checks.require_count("ignore", self.ignore, _NO_LABEL + 1)
        outputs = _without_ones(output_shape[1:])
        if not outputs or self.classes not in (None, outputs[-1]):
            raise InputError(
                f"Categorical(classes={self.classes}) needs one logit a class on the last axis, but "
                f"the outputs have shape {output_shape}. For one logit use Bernoulli."
            )
        several = self.per_position or len(outputs) > 1
        return replace(self, classes=outputs[-1], per_position=several)

    def targets(self, y: Any, output_shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        y, (*positions, c) = self._read(y, output_shape[0]), _without_ones(output_shape[1:])
        if _without_ones(y.shape[1:]) != tuple(positions):
            each = f"for each row of the outputs {output_shape}" if positions else "an example"
            raise InputError(
                f"y must hold one integer label {each}, but has shape {y.shape}. The classes go on "
                "the outputs' last axis. For one-hot rows pass y.argmax(-1)."
            )
        y, arrays = y.reshape(len(y), *[-1] * bool(positions)), jnp if is_traced(y) else np
        seen = self.observed(y if is_traced(y) else np.asarray(y))
        advice = ", or the one given as Categorical(ignore=...)" * bool(positions or self.ignore)
        labels = _whole_numbers(arrays.where(seen, y, 0), c, f"the labels 0 to {c - 1}{advice}")
        labels = jnp.where(jnp.isnan(labels), np.int32(_NO_LABEL), jnp.asarray(labels, jnp.int32))
        return labels if self.ignore is None else jnp.where(seen, labels, self.ignore)

    def observed(self, y: Any) -> Any:
        """Whether each label counts."""
        return np.ones(y.shape, bool) if self.ignore is None else y != self.ignore

    def _softmaxes(self, f: Array) -> Array:
        """(n, positions, classes)."""
        return f.reshape(len(f), -1, self.classes or f.shape[-1])

    def _roots(self, f: Array, y: Array) -> Array:
        """√π, with zeros where nothing is observed."""
        roots = jnp.exp(0.5 * jax.nn.log_softmax(self._softmaxes(f)))
        return jnp.where(self.observed(y).reshape(len(y), -1, 1), roots, 0)

    def nll(self, f: Array, y: Array) -> Array:
        f, y = self._softmaxes(f), y.reshape(len(y), -1)
        chosen = y[..., None] == jnp.arange(f.shape[-1])[None, None, :]
        losses = -jnp.where(chosen, jax.nn.log_softmax(f), 0).sum(-1)
        return jnp.where(self.observed(y), jnp.where(chosen.any(-1), losses, jnp.nan), 0).sum(1)

    def root(self, f: Array, y: Array) -> Array:
        return _by_position(lambda s: jnp.diag(s) - jnp.outer(s * s, s), self._roots(f, y))

    def root_times(self, f: Array, y: Array, u: Array) -> Array:
        s = self._roots(f, y)
        scaled = s * u.reshape(s.shape)
        return (scaled - s * s * scaled.sum(-1, keepdims=True)).reshape(f.shape)

    def thin_root(self, f: Array, y: Array) -> Array:
        """Λ = S (I − s sᵀ) S with s = √π. A reflection gives the c − 1 directions across s."""

        def across(s: Array) -> Array:
            identity = jnp.eye(len(s), dtype=s.dtype)
            return s[:, None] * (
                identity[:, :-1] - jnp.outer(s + identity[-1], s[:-1]) / (1 + s[-1])
            )

        return _by_position(across, self._roots(f, y))

    def moments(self, f: Array) -> tuple[Array, Array]:
        probabilities = jax.nn.softmax(self._softmaxes(f)).reshape(f.shape)
        return probabilities, probabilities * (1 - probabilities)

    def averages(self, f: Array) -> Array:
        """(n, c, 2): each logit's weight in the plain mean of its softmax, and in the mean by π."""
        even = jnp.full_like(f, 1 / self._softmaxes(f).shape[-1])
        return jnp.stack([even, self.moments(f)[0]], -1)

    def coupling(self, f: Array, variance: Array, covariance_fn: Callable[[], Any]) -> Array:
        """(n, c, 2): each logit's covariance with those two `averages`."""
        averages, shape = self.averages(f), self._softmaxes(f).shape
        if (covariance := covariance_fn()) is None:
            return variance[..., None] * averages
        blocks = jnp.einsum("npapb->npab", covariance.reshape(*shape, *shape[1:]))
        return einsum("npab,npbk->npak", blocks, averages.reshape(*shape, 2)).reshape(
            averages.shape
        )

    def _centred(self, f: Array, variance: Array, coupling: Array, k: int) -> Array:
        """The variance of each logit less the k-th of the `averages`."""
        shared, weights = (self._softmaxes(a[..., k]) for a in (coupling, self.averages(f)))
        centred = self._softmaxes(variance) - 2 * shared + (weights * shared).sum(-1, keepdims=True)
        return jnp.maximum(centred, 0)

    def probit(self, f: Array, variance: Array, coupling: Any) -> Array:
        # The softmax ignores a shift of all logits, so that shift's variance must not count.
        logits = self._softmaxes(f) - self._softmaxes(f).mean(-1, keepdims=True)
        return (
            super().probit(logits, self._centred(f, variance, coupling, 0), None).reshape(f.shape)
        )

    def probability_variance(self, f: Array, variance: Array, coupling: Array) -> Array:
        """To first order in f."""
        return self.moments(f)[0] ** 2 * self._centred(f, variance, coupling, 1).reshape(f.shape)

    def entropy(self, probabilities: Array) -> Array:
        shape = probabilities.shape[:-1] if self.per_position else probabilities.shape[:1]
        return entr(self._softmaxes(probabilities)).sum(-1).reshape(shape)


def _by_position(block_fn: Callable[[Array], Array], values: Array) -> Array:
    """The block-diagonal (n, c, k), from a block for each row of (n, positions, classes)."""
    blocks, (n, positions, _) = jax.vmap(jax.vmap(block_fn))(values), values.shape
    if positions == 1:
        return blocks[:, 0]
    apart = jnp.eye(positions, dtype=values.dtype)[None, :, None, :, None] * blocks[:, :, :, None]
    return apart.reshape(n, values[0].size, -1)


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


def require_likelihood(likelihood: Any, *, noiseless: bool = False) -> None:
    """Refuse what is no likelihood, and zero noise unless `noiseless` allows it."""
    if not isinstance(likelihood, Likelihood):
        raise InputError(
            "likelihood must be Gaussian(noise_variance), Bernoulli(), Categorical(), Poisson() or "
            f"ConvexLikelihood(nll_fn), but is {likelihood!r}."
        )
    if isinstance(likelihood, Gaussian):
        checks.require_positive("noise_variance", likelihood.noise_variance, zero=noiseless)


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _whole_numbers(y: Any, stop: float, wanted: str) -> Any:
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
