"""The contract of a likelihood, and all that the rest of jaxgp derives from it.

The public methods are the contract. Those with an underscore are what trainers, posteriors and
predictions call. Each has a default that follows from the contract, and the likelihoods that come
with jaxgp replace some by a closed form or a cheaper one.
"""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgp import checks, frames, inputs
from jaxgp.compiling import compiled
from jaxgp.errors import InputError, NumericalError
from jaxgp.linalg.factor import add_diagonal, einsum, matmul
from jaxgp.linalg.quadrature import log_expectation, normal_rule
from jaxgp.linalg.spectral import psd_sqrt
from jaxgp.pytrees import Extensible, is_traced, pytree, static

Shape = tuple[int, ...]


@pytree
class Likelihood(Extensible):
    """How targets y are observed, given the latent outputs f. Derive from it to write your own.

    A subclass declares its numbers as fields and gives `nll`. It becomes a frozen dataclass and a
    pytree by itself, so `jax.grad` and `tune` reach each floating field. The other methods are
    optional. All see f as (n, c), whatever shape the network gives it, and y as (n, k) real
    numbers. Where each output has a target of its own, derive from `Elementwise`.

    Attributes:
        columns: If the training targets were a data frame, the names by which later ones are read.
    """

    columns: frames.Columns = static(default=None, kw_only=True, repr=False)

    # What inference may assume of a likelihood, in order to take a faster route.
    _form: ClassVar[str] = "full"  # the pattern of Λ: "diagonal", "softmax" or "full"
    _quadratic: ClassVar[bool] = False  # Gaussian: Λ = 1 / `noise_variance`, whatever f is
    _alike_for_outputs: ClassVar[bool] = False  # and that is one number for a row's outputs
    _per_example: ClassVar[bool] = False  # each row has its own, so a new point's is unknown
    _classifies: ClassVar[bool] = False  # its mean is a probability: it has `_probit`, `_entropy`
    _noise: ClassVar[tuple[str, int] | None] = None  # a field, and its power in y's noise variance
    _canonical: ClassVar[bool] = False  # its own `root` is known to be that of the Hessian
    _convex: ClassVar[bool] = True  # as far as is known
    _link: ClassVar[str | None] = None  # what it applies to f, which a network must not apply too

    def __init_subclass__(cls, **options: Any) -> None:
        """Refuse a new loss on one of jaxgp's likelihoods, whose closed forms would ignore it."""
        super().__init_subclass__(**options)
        ours = next(base for base in cls.__mro__ if base.__module__.startswith("jaxgp."))
        closed = ours is not cls and ours.__name__ not in ("Likelihood", "Elementwise")
        if closed and vars(cls).keys() & {"nll", "losses"}:
            raise InputError(
                f"{cls.__name__} gives {ours.__name__} another loss, but would keep its closed "
                "forms. Derive from Elementwise or Likelihood."
            )

    def nll(self, f: Array, y: Array) -> Array:
        """The negative log likelihood ℓ of each example, (n,), with all its constants."""
        raise NotImplementedError(f"{type(self).__name__} must define nll(f, y).")

    def root(self, f: Array, y: Array) -> Array:
        """A root L, (n, c, c), of each example's curvature Λ = L Lᵀ, which may be singular.

        By default Λ is the Hessian of `nll` in f, and L is NaN where that is not convex. Give a
        closed form for speed, or Fisher's information for a loss that is not convex.
        """
        hessians, least = _curvatures(self, f, y)
        return jnp.where((least == 0)[:, None, None], jax.vmap(psd_sqrt)(hessians), jnp.nan)

    def moments(self, f: Array) -> tuple[Array, Array]:
        """The mean and variance of y given f, each (n, k).

        A prediction needs them for `epistemic`, `aleatoric` and `interval`.
        """
        raise InputError(
            f"{type(self).__name__} gives a loss but not the moments of y. Use the latent mean and "
            "variance, or log_prob."
        )

    def log_predictive(self, y: Array, f: Array, variance: Array, covariance: Any) -> Array:
        """log E[exp(−ℓ)], (n,), for Gaussian outputs. It is a prediction's `log_prob`.

        The outputs have mean f and `variance`, both (n, c). `covariance` is (n, c, c), or None
        where they count as independent. The default is a quadrature for one output, which is
        accurate if ℓ is convex.
        """
        if f.shape[1] > 1:
            raise InputError("With several outputs use prediction.monte_carlo(key).log_prob(y).")
        return log_expectation(lambda u: self.nll(u[:, None], y), f[:, 0], variance[:, 0])

    def latent_shape(self, y: Any) -> Shape:
        """The shape of one example's outputs, for targets y, (n, ...). By default that of y[0]."""
        return y.shape[1:]

    # Reading a user's targets. `shape` is that of the outputs, (n, ...).

    def _prepare(
        self, y: Any, shape: Shape, dtype: DTypeLike, rows: int | None = None
    ) -> tuple[Self, Array]:
        """The likelihood and targets to train with. If y is a first batch, `rows` counts all."""
        likelihood = self._fitted_to((rows or shape[0], *shape[1:]), dtype)
        likelihood = replace(likelihood, columns=frames.columns_of(y))
        y = likelihood._targets(y, shape, dtype)
        return likelihood if rows not in (None, len(y)) else likelihood._noting_gaps(y), y

    def _fitted_to(self, shape: Shape, dtype: DTypeLike) -> Self:
        """This likelihood, checked against the outputs, with its numbers as arrays of `dtype`."""
        real_fn = lambda v: float(v) if type(v) is int or isinstance(v, np.integer) else v
        return checks.cast(jax.tree.map(real_fn, self), dtype)

    def _with_shared(self, outputs: int, dtype: DTypeLike) -> Self:
        """With each of its numbers checked to be positive: one, or a row with one an output."""
        values = {}
        for name in (one.name for one in fields(self) if not one.metadata.get("static")):
            checks.require_positive(name, value := checks.as_array(name, vars(self)[name]))
            if value.size != 1 and value.shape not in ((outputs,), (1, outputs)):
                raise InputError(
                    f"{name} must be one number, or one for each of the {outputs} outputs, but has "
                    f"shape {value.shape}."
                )
            value = value.reshape((1, -1) if value.size > 1 else ())
            values[name] = checks.as_reals(checks.positive_or_nan(value), dtype)
        return replace(self, **values)

    def _targets(self, y: Any, shape: Shape, dtype: DTypeLike) -> Array:
        """y, checked against the outputs, in the form that `nll` takes."""
        y = self._read(y, shape[0])
        if without_ones(self.latent_shape(y)) != without_ones(shape[1:]):
            raise InputError(f"y has shape {y.shape}, but the outputs have shape {shape}.")
        return checks.as_reals(y.reshape(len(y), -1), dtype)

    def _read(self, y: Any, rows: int) -> Any:
        """y as one array. A pytree is joined in leaf order, as a network's pytree of outputs is."""
        y = inputs.with_rows("y", frames.aligned("y", y, self.columns), rows)
        y = checks.as_inputs("y", y, gaps=self._form == "diagonal")
        if not jax.tree_util.all_leaves([y]):
            y = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(y)], 1)
        if len(y) != rows:
            raise InputError(f"y has {len(y)} rows, but x has {rows}.")
        return y

    def _in_one_form(self, targets: list[Array]) -> list[Array]:
        """Several batches' prepared targets, in a form in which they can be joined."""
        return targets

    def _shaped(self, values: Array, shape: Shape) -> Array:
        """Values for each target, (n, k), in the shape of the outputs if there are as many."""
        return values.reshape(shape) if values.size == math.prod(shape) else values

    def _observed(self, y: Any) -> Any:
        """Whether each target counts, as opposed to being missing. It is concrete if y is."""
        return np.ones(y.shape, bool)

    def _noting_gaps(self, y: Array) -> Self:
        """This likelihood, having recorded whether any of the prepared targets are missing."""
        return self

    def _require_complete(self, y: Any, what: str) -> None:
        """Refuse missing targets in `what`, whose rows are not kept and so cannot be counted."""
        if self._form == "diagonal" and checks.known_false(self._observed(y)):
            raise InputError(
                f"y has missing values (NaN, or an infinite noise), which {what} cannot take. Pass "
                "all the rows as arrays, or leave those rows out."
            )

    # Following the data, for a likelihood with numbers for each row or each output.

    def _take(self, rows: Any) -> Self:
        """The likelihood of some of the training rows."""
        return self

    def _joined(self, rows: Any, new: Self, new_rows: int) -> Self:
        """The likelihood of its own `rows` examples, followed by the `new_rows` of `new`."""
        return self

    def _of_outputs(self, numbers: Array) -> Self | None:
        """The likelihood of some outputs, (n, k), or None if they mean nothing without the rest."""
        return None

    def _hyperparameters(self) -> dict[str, tuple[Array, Array]]:
        """For each floating field: its value, and an array in the shape of `tune`'s factors on it.

        Every element has a factor of its own, unless the rows have an element each.
        """
        values = {f.name: vars(self)[f.name] for f in fields(self) if not f.metadata.get("static")}
        return {
            name: (value, value[0, 0] if self._per_example else value)
            for name, value in values.items()
            if checks.is_floating_array(value)
        }

    def _noisier(self, factor: Any) -> Self:
        """With the variance of its noise, if it has any, multiplied by `factor`."""
        if self._noise is None:
            return self
        name, power = self._noise
        return replace(self, **{name: vars(self)[name] * factor ** (1 / power)})

    # Derivatives of the loss.

    def _residual(self, f: Array, y: Array) -> Array:
        """r = ∂ℓ/∂f, (n, c)."""
        return jax.grad(lambda f: self.nll(f, y).sum())(f)

    def _thin_root(self, f: Array, y: Array) -> Array:
        """A root of Λ with the fewest columns known, (n, c, k). Each costs a backward pass."""
        return self.root(f, y)

    def _root_times(self, f: Array, y: Array, u: Array) -> Array:
        """L u, (n, c). A likelihood that is used with many outputs does this without forming L."""
        return einsum("nck,nk->nc", self.root(f, y), u)

    def _line(self, outputs: int) -> np.ndarray | None:
        """The (c,) unit vector, if any, of which r and all the columns of L are multiples."""
        return np.ones(1) if outputs == 1 else None

    def _needs_convexity(self) -> bool:
        """Whether Λ is found by differentiating the loss, which must then be convex."""
        return type(self).root is Likelihood.root

    @property
    def _fisher(self) -> bool:
        """Whether Λ may be another curvature than the loss's Hessian."""
        return not (self._canonical or self._needs_convexity())

    def _stepping(self) -> "Likelihood":
        """The same loss, with the curvature by which its mode is found soonest."""
        return self

    def _explain_failure(self, y: Array | None, f: Array | None = None) -> None:
        """After a failed fit, raise if a loss that is not convex is to blame.

        The failed search has lost its outputs, so this tries f, and then outputs ever further off.
        """
        if not self._needs_convexity():
            return
        problem = f"The likelihood {self._name()} is not convex in the outputs"
        remedy = (
            "Its second derivative must never be negative: for heavy tails, take jaxgp.StudentT, "
            "Huber's loss or log cosh. Or give a subclass of Likelihood its own root."
        )
        if y is None or f is None:
            raise NumericalError(f"{problem}, or else has no finite curvature. {remedy}")
        noise = np.random.default_rng(0).normal(size=f.shape).astype(f.dtype)
        for size in (0, *np.geomspace(0.01, 1000, 11).tolist()):
            trial = np.nan_to_num(np.asarray(f)) + size * noise
            least = np.nan_to_num(np.asarray(_curvatures(self, trial, y)[1]))
            if least[row := least.argmin()] < 0:
                place = np.array2string(trial[row], precision=3, threshold=6)
                raise NumericalError(
                    f"{problem}: for row {row} of y, its curvature at f = {place} is "
                    f"{least[row]:.3g}. {remedy}"
                )

    def _name(self) -> str:
        return type(self).__name__

    # Averages over Gaussian outputs with mean f.

    def _expected_nll(self, f: Array, covariance: Array, y: Array) -> Array:
        """E ℓ, (n,), for a covariance (n, c, c) or, if the outputs are independent, (n, c)."""
        nodes, weights = (jnp.asarray(part, f.dtype) for part in normal_rule(f.shape[1]))
        floor = jnp.finfo(f.dtype).eps  # the root of a variance has no derivative at zero
        if covariance.ndim == 2:
            offsets = jnp.sqrt(covariance.clip(0) + floor)[None] * nodes[:, None]
        else:
            roots = jax.vmap(psd_sqrt)(add_diagonal(covariance, floor))
            offsets = einsum("ncd,kd->knc", roots, nodes)
        return matmul(weights, jax.vmap(self.nll, (0, None))(f[None] + offsets, y))

    def _coupling(self, f: Array, variance: Array, covariance_fn: Callable[[], Any]) -> Any:
        """As much as predictions need of the (n, c, c) covariance, which is None if it is diagonal.

        With many outputs that covariance is dear, so a likelihood that needs less says so here.
        The result is the last argument of `log_predictive`, `_epistemic` and `_probit`.
        """
        return covariance_fn()

    def _cdf(self, y: Array, f: Array, variance: Array | None, coupling: Any) -> Array:
        """The probability of each target's being at most y, (n, k). No variance means exact f."""
        raise InputError(f"{self._name()} has no interval for an observation of y.")

    def _spread(self, f: Array) -> Array:
        """The variance of y given f or, where that may be infinite, a squared width."""
        return self.moments(f)[1]

    def _epistemic(self, f: Array, variance: Array, coupling: Any) -> Array:
        """The variance of E[y | f], to first order in f, (n, k)."""
        slope = jax.vmap(jax.jacfwd(lambda f: self.moments(f[None])[0][0]))(f)
        covariance = jax.vmap(jnp.diag)(variance) if coupling is None else coupling
        return jnp.maximum(einsum("mca,mab,mcb->mc", slope, covariance, slope), 0)


@compiled
def _curvatures(likelihood: Likelihood, f: Array, y: Array) -> tuple[Array, Array]:
    """Each Hessian of ℓ, and its least eigenvalue if that is negative beyond rounding, else 0."""
    hessians = jax.vmap(jax.hessian(lambda f, y: likelihood.nll(f[None], y[None])[0]))(f, y)
    values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(hessians))
    slack = 100 * jnp.finfo(f.dtype).eps * (1 + jnp.abs(values).max(-1))
    return hessians, jnp.where(values.min(-1) >= -slack, 0, values.min(-1))


def require_likelihood(likelihood: Any, *, noiseless: bool = False) -> None:
    """Refuse what is no likelihood, and zero noise unless `noiseless` allows it."""
    if not isinstance(likelihood, Likelihood):
        raise InputError(
            "likelihood must be Gaussian(noise_variance), Bernoulli(), Categorical(), Poisson(), "
            f"ConvexLikelihood(nll_fn) or another Likelihood, but is {likelihood!r}."
        )
    noise = getattr(likelihood, "noise_variance", None)
    checks.require_positive("noise_variance", noise, zero=noiseless, inf=True)


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def shrunk(logits: Array, variance: Array) -> Array:
    """The probit rule: logits whose plain probabilities approximate the average over a Gaussian."""
    return logits / jnp.sqrt(1 + np.pi / 8 * variance)


def log_rising(a: Array, b: Any) -> Array:
    """log Γ(a + b) − log Γ(a). For a large a those two cancel, so Stirling's series takes over."""
    large, small = jnp.maximum(a, 20), jnp.where(a > 20, 20, a)
    rest_fn = lambda x: (1 / 12 - (1 / 360 - (1 / 1260 - 1 / 1680 / x**2) / x**2) / x**2) / x
    series = (large - 0.5) * jnp.log1p(b / large) + b * jnp.log(large + b) - b
    series += rest_fn(large + b) - rest_fn(large)
    return jnp.where(a > 20, series, jax.lax.lgamma(small + b) - jax.lax.lgamma(small))


def require_valid(y: Any, valid: Any, wanted: str, *, labels: bool) -> None:
    """Refuse targets that are not all `valid`, naming the first. Under a trace nothing raises."""
    if not is_traced(y) and checks.known_false(valid):
        y, place = np.asarray(y), tuple(np.argwhere(~np.asarray(valid))[0])
        advice = " Labels count from 0: subtract 1." if labels and np.nanmin(y) == 1 else ""
        raise InputError(f"y must hold {wanted}, but row {place[0]} holds {y[place]:g}.{advice}")
