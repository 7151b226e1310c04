"""The softmax likelihood, with a label for each example or for each position."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import entr
from jax.typing import DTypeLike

from jaxgp import checks
from jaxgp.errors import InputError, InputWarning
from jaxgp.likelihoods.base import Likelihood, Shape, require_valid, shrunk, without_ones
from jaxgp.linalg.factor import einsum
from jaxgp.pytrees import is_traced, pytree, static

_NO_LABEL = np.iinfo(np.int32).min  # what a traced label that is out of range becomes


@pytree
class Categorical(Likelihood):
    """Integer labels 0 … classes − 1, with probabilities softmax(f) along the last axis.

    Outputs (n, ..., classes) take labels (n, ...): one an example, or one for each token or pixel.
    Targets in the shape of the outputs are soft labels: probabilities that sum to 1.

    Attributes:
        classes: By default the outputs' last size or, for a kernel that serves any number, the
            largest label plus one.
        ignore: The label of positions that are not observed, such as padding. If it is
            given, so is a row of zeros among soft labels.
        per_position: Whether an example has several labels. It is set from the outputs.
    """

    classes: int | None = static(default=None)
    ignore: int | None = static(default=None)
    per_position: bool = static(default=False, kw_only=True, repr=False)
    _link = "softmax"
    _classifies = _canonical = True

    @property
    def _form(self) -> str:  # type: ignore[override]
        return "full" if self.per_position else "softmax"

    def latent_shape(self, y: Any) -> Shape:
        if self.classes is not None:
            return (checks.require_count("classes", self.classes, 2),)
        if len(without_ones(y.shape[1:])) == 1:  # soft labels
            return without_ones(y.shape[1:])
        if is_traced(y):
            raise InputError("Traced labels cannot be counted: pass Categorical(classes=...).")
        labels = np.unique(np.asarray(y))
        labels = labels[self._labelled(labels)]
        classes = int(labels.max(initial=1)) + 1
        if 1 < len(labels) < classes and labels[0] >= 0 and not (labels % 1).any():
            absent = next(k for k, label in enumerate(labels) if k != label)
            warnings.warn(
                f"y has {len(labels)} different labels, but they imply the {classes} classes 0 to "
                f"{classes - 1}, and class {absent} has no example. Number the labels from 0 "
                f"without gaps, or pass Categorical(classes={classes}) if that is meant.",
                InputWarning,
                stacklevel=5,
            )
        return (classes,)

    def _fitted_to(self, shape: Shape, dtype: DTypeLike) -> Self:
        if self.ignore is not None:
            checks.require_count("ignore", self.ignore, _NO_LABEL + 1)
        outputs = without_ones(shape[1:])
        if not outputs or self.classes not in (None, outputs[-1]):
            raise InputError(
                f"Categorical(classes={self.classes}) needs one logit a class on the last axis, "
                f"but the outputs have shape {shape}. For one logit use Bernoulli."
            )
        several = self.per_position or len(outputs) > 1
        return replace(self, classes=outputs[-1], per_position=several)

    def _targets(self, y: Any, shape: Shape, dtype: DTypeLike) -> Array:
        y, (*positions, c) = self._read(y, shape[0]), without_ones(shape[1:])
        if without_ones(y.shape[1:]) == (*positions, c):
            return self._probabilities(y.reshape(len(y), *[-1] * bool(positions), c), dtype)
        if without_ones(y.shape[1:]) != tuple(positions):
            each = f"for each row of the outputs {shape}" if positions else "an example"
            raise InputError(
                f"y must hold one integer label {each}, but has shape {y.shape}. The classes go on "
                "the outputs' last axis. Soft labels have the shape of the outputs."
            )
        arrays = jnp if is_traced(y) else np
        y = arrays.asarray(y).reshape((len(y), -1) if positions else len(y))
        valid = ((y >= 0) & (y < c) & (y % 1 == 0)) | ~self._labelled(y)
        advice = ", or the one given as Categorical(ignore=...)" * bool(positions or self.ignore)
        require_valid(y, valid, f"the labels 0 to {c - 1}{advice}", labels=True)
        return checks.cast(arrays.where(valid, y.astype(np.int32), _NO_LABEL), dtype)

    def _probabilities(self, y: Any, dtype: DTypeLike) -> Array:
        """Soft labels, checked and scaled to a sum of exactly 1. They alone are floating."""
        arrays = jnp if is_traced(y) else np
        y = arrays.asarray(y, dtype)
        sums = y.sum(-1, keepdims=True)
        whole = (abs(sums - 1) <= 0.02) | ((sums == 0) & (self.ignore is not None))
        require_valid(y, y >= 0, "probabilities", labels=False)
        require_valid(sums, whole, "probabilities whose sum is 1", labels=False)
        y = arrays.where(whole & (y >= 0), y / arrays.where(sums > 0, sums, 1), np.nan)
        return checks.cast(y, dtype)

    def _in_one_form(self, targets: list[Array]) -> list[Array]:
        if not (soft := list(filter(checks.is_floating, targets))):
            return targets
        classes, dtype = soft[0].shape[-1], soft[0].dtype
        hot_fn = lambda y: jax.nn.one_hot(jnp.where(self._labelled(y), y, -1), classes, dtype=dtype)
        return [y if checks.is_floating(y) else hot_fn(y) for y in targets]

    def _labelled(self, labels: Any) -> Any:
        return np.ones(labels.shape, bool) if self.ignore is None else labels != self.ignore

    def _observed(self, y: Any) -> Any:
        if not checks.is_floating(y):
            return self._labelled(y)
        return np.ones(y.shape[:-1], bool) if self.ignore is None else y.sum(-1) != 0

    def _softmaxes(self, f: Array) -> Array:
        """f with a row for each softmax: (n, positions, classes)."""
        return f.reshape(len(f), -1, self.classes or f.shape[-1])

    def _roots(self, f: Array, y: Array) -> Array:
        """√π, with zeros where nothing is observed."""
        roots = jnp.exp(0.5 * jax.nn.log_softmax(self._softmaxes(f)))
        return jnp.where(self._observed(y).reshape(len(y), -1, 1), roots, 0)

    def nll(self, f: Array, y: Array) -> Array:
        if checks.is_floating(y):
            logs, y = jax.nn.log_softmax(self._softmaxes(f)), self._softmaxes(y)
            return -(y * jnp.where(y == 0, 0, logs)).sum((1, 2))
        f, y = self._softmaxes(f), y.reshape(len(y), -1)
        chosen = y[..., None] == jnp.arange(f.shape[-1])[None, None, :]
        losses = -jnp.where(chosen, jax.nn.log_softmax(f), 0).sum(-1)
        return jnp.where(self._observed(y), jnp.where(chosen.any(-1), losses, jnp.nan), 0).sum(1)

    def _expected_nll(self, f: Array, covariance: Array, y: Array) -> Array:
        if covariance.ndim == 3 and not self.per_position:
            # The variance of a shift of all logits does not count, and would only add error.
            centred = covariance - covariance.mean(1, keepdims=True)
            covariance = centred - centred.mean(2, keepdims=True) + 1
        return super()._expected_nll(f, covariance, y)

    def root(self, f: Array, y: Array) -> Array:
        return _by_position(lambda s: jnp.diag(s) - jnp.outer(s * s, s), self._roots(f, y))

    def _root_times(self, f: Array, y: Array, u: Array) -> Array:
        s = self._roots(f, y)
        scaled = s * u.reshape(s.shape)
        return (scaled - s * s * scaled.sum(-1, keepdims=True)).reshape(f.shape)

    def _thin_root(self, f: Array, y: Array) -> Array:
        """Λ = S (I − s sᵀ) S with s = √π. A reflection gives the c − 1 directions across s."""

        def across(s: Array) -> Array:
            identity = jnp.eye(len(s), dtype=s.dtype)
            return s[:, None] * (
                identity[:, :-1] - jnp.outer(s + identity[-1], s[:-1]) / (1 + s[-1])
            )

        return _by_position(across, self._roots(f, y))

    def _line(self, outputs: int) -> np.ndarray | None:
        return np.array([1, -1]) / 2**0.5 if outputs == 2 else None

    def moments(self, f: Array) -> tuple[Array, Array]:
        probabilities = jax.nn.softmax(self._softmaxes(f)).reshape(f.shape)
        return probabilities, probabilities * (1 - probabilities)

    def _averages(self, f: Array) -> Array:
        """(n, c, 2): each logit's weight in the plain mean of its softmax, and in the mean by π."""
        even = jnp.full_like(f, 1 / self._softmaxes(f).shape[-1])
        return jnp.stack([even, self.moments(f)[0]], -1)

    def _coupling(self, f: Array, variance: Array, covariance_fn: Callable[[], Any]) -> Array:
        """(n, c, 2): each logit's covariance with those two `_averages`."""
        averages, shape = self._averages(f), self._softmaxes(f).shape
        if (covariance := covariance_fn()) is None:
            return variance[..., None] * averages
        blocks = jnp.einsum("npapb->npab", covariance.reshape(*shape, *shape[1:]))
        return einsum("npab,npbk->npak", blocks, averages.reshape(*shape, 2)).reshape(*f.shape, 2)

    def _centred(self, f: Array, variance: Array, coupling: Array, k: int) -> Array:
        """The variance of each logit less the k-th of the `_averages`."""
        shared, weights = (self._softmaxes(a[..., k]) for a in (coupling, self._averages(f)))
        centred = self._softmaxes(variance) - 2 * shared + (weights * shared).sum(-1, keepdims=True)
        return jnp.maximum(centred, 0)

    def _probit(self, f: Array, variance: Array, coupling: Any) -> Array:
        # The softmax ignores a shift of all logits, so that shift's variance must not count.
        logits = self._softmaxes(f) - self._softmaxes(f).mean(-1, keepdims=True)
        return shrunk(logits, self._centred(f, variance, coupling, 0)).reshape(f.shape)

    def log_predictive(self, y: Array, f: Array, variance: Array, covariance: Any) -> Array:
        """By the probit rule. Of the covariance it takes only the part that `_coupling` keeps."""
        return -self.nll(self._probit(f, variance, covariance), y)

    def _epistemic(self, f: Array, variance: Array, coupling: Array) -> Array:
        """A probability moves by π times its logit's move, less the mean move weighted by π."""
        return self.moments(f)[0] ** 2 * self._centred(f, variance, coupling, 1).reshape(f.shape)

    def _entropy(self, probabilities: Array) -> Array:
        """That of each label, from probabilities shaped like the outputs."""
        shape = probabilities.shape[:-1] if self.per_position else probabilities.shape[:1]
        return entr(self._softmaxes(probabilities)).sum(-1).reshape(shape)


def _by_position(block_fn: Callable[[Array], Array], values: Array) -> Array:
    """The block-diagonal (n, c, k), from a block for each row of (n, positions, classes)."""
    blocks, (n, positions, _) = jax.vmap(jax.vmap(block_fn))(values), values.shape
    if positions == 1:
        return blocks[:, 0]
    apart = jnp.eye(positions, dtype=values.dtype)[None, :, None, :, None] * blocks[:, :, :, None]
    return apart.reshape(n, values[0].size, -1)
