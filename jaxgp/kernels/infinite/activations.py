"""From an activation function to its Gaussian expectations: a closed form, or else a series."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.errors import InputError
from jaxgp.kernels.infinite import probing
from jaxgp.kernels.infinite.closed_forms import Erf, Gelu, Rectifier, Sinusoid
from jaxgp.kernels.infinite.hermite import Expansion
from jaxgp.kernels.infinite.moments import NO_POSITIONS, Moments
from jaxgp.kernels.infinite.positions import Pairs
from jaxgp.models.activations import ACTIVATIONS, ActivationFn, activation_fn
from jaxgp.tracing.snapshot import ChangedFunctionError, Snapshot, name_of

_CLOSED_FORMS: dict[str, Moments] = {
    "relu": Rectifier(),
    "leaky_relu": Rectifier(0.01),
    "abs": Rectifier(-1.0),
    "erf": Erf(),
    "gelu": Gelu(),
    "sin": Sinusoid(),
    "cos": Sinusoid(cosine=True),
}
_NOT_ELEMENTWISE = (
    "it is not an elementwise function (jaxgp.layers has Flatten and average pooling)"
)
_CHECKED_VARIANCES = np.geomspace(1e-2, 1e8, 41)


class NoLimitError(InputError):
    """A layer whose infinite-width limit is not known."""

    def __init__(self, layer: Any, reason: str) -> None:
        super().__init__(
            f"No infinite-width limit is known for {name_of(layer)}: {reason}. "
            "jaxgp.monte_carlo_kernel estimates the kernels of any model."
        )


def limit_of(activation: str | ActivationFn) -> Moments:
    """The expectations of an activation given by name or as a function.

    A function is recognised by its values, so a `partial` or a user's own ReLU has a closed form.
    """
    fn = activation_fn(activation)
    for name, named_fn in ACTIVATIONS.items():
        if fn is named_fn:
            return _CLOSED_FORMS.get(name, Series(name))
    return _recognised(_pinned(fn))


def _pinned(fn: ActivationFn) -> Snapshot:
    try:
        return Snapshot.of(fn).pinned(probing.IMAGES)
    except ChangedFunctionError:
        raise
    except probing.SHAPE_ERRORS as error:
        raise NoLimitError(fn, _NOT_ELEMENTWISE) from error


@functools.lru_cache(maxsize=128)
def _recognised(fn: Snapshot) -> Moments:
    host_fn = probing.host_version(fn)
    if not probing.is_elementwise(fn, host_fn):
        raise NoLimitError(fn, _NOT_ELEMENTWISE)
    values = host_fn(probing.GRID)
    left, right = host_fn(np.array([-1.0, 1.0])).tolist()
    if probing.agree(values, probing.GRID * np.where(probing.GRID < 0, -left, right)):
        return Rectifier(0.0 - left, right)
    for name in ("erf", "gelu", "sin", "cos"):
        if probing.agree(values, _host_fns(name)[0](probing.GRID)):
            return _CLOSED_FORMS[name]
    _expansions(fn)  # refuses now what could not be integrated later
    return Series(fn)


@dataclass(frozen=True)
class Series(Moments):
    """Any piecewise smooth activation, by the Hermite series of it and of its derivative."""

    activation: str | ActivationFn

    def __post_init__(self) -> None:
        if callable(self.activation):
            object.__setattr__(self, "activation", _pinned(self.activation))

    @property
    def smoothness(self) -> float:
        jumps = [any(part.jumps for part in order.parts) for order in _expansions(self.activation)]
        return jumps.index(True) - 1 if any(jumps) else 1

    def moments(
        self, q1: Array, q2: Array, k: Array, pairs: Pairs = NO_POSITIONS
    ) -> tuple[Array, Array]:
        dtype = jnp.result_type(q1, q2, k, float)
        q1, q2, k = (jnp.asarray(a, dtype) for a in (q1, q2, k))
        value, slope = _expansions(self.activation)
        return value.product_mean(pairs, q1, q2, k), slope.product_mean(pairs, q1, q2, k)

    def diagonal(self, q: Array) -> tuple[Array, Array]:
        value, slope = _expansions(self.activation)
        q = jnp.asarray(q, jnp.result_type(q, float))
        return value.mean_square(q), slope.mean_square(q)

    def mean(self, q: Array) -> Array:
        return _expansions(self.activation)[0].mean(jnp.asarray(q, jnp.result_type(q, float)))

    def error(self, variance: float, slopes: bool) -> float:
        """The worst relative error of E[φφ], or with `slopes` of either, up to this variance."""
        curves = [_error_curve(self.activation, order) for order in range(1 + slopes)]
        logs = np.log(np.maximum.accumulate(np.max(curves, axis=0)) + np.finfo(float).eps)
        at = np.log(max(variance, _CHECKED_VARIANCES[0]))
        return float(np.exp(np.interp(at, np.log(_CHECKED_VARIANCES), logs)))


@functools.lru_cache(maxsize=128)
def _host_fns(activation: str | ActivationFn) -> list[probing.HostFn]:
    fn = activation_fn(activation)
    return [probing.host_version(fn), probing.host_version(probing.derivative(fn))]


@functools.lru_cache(maxsize=128)
def _expansions(activation: str | ActivationFn) -> tuple[Expansion, Expansion]:
    """φ and φ', each with its kinks and symmetry."""
    fn, (value, slope) = activation_fn(activation), _host_fns(activation)
    if not np.isfinite(value(probing.GRID[np.abs(probing.GRID) < 20])).all():
        raise NoLimitError(activation, "it is not finite on the whole real line")
    with np.errstate(invalid="ignore"):  # far out, a function such as exp overflows
        kinks = probing.find_kinks([value, slope])
        if kinks is None:
            raise NoLimitError(activation, f"it has more than {probing.MAX_KINKS} kinks or jumps")
        slope_fn = probing.derivative(fn)
        return probing.expansion(fn, value, kinks), probing.expansion(slope_fn, slope, kinks)


@functools.lru_cache(maxsize=128)
def _error_curve(activation: str | ActivationFn, order: int) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.nan_to_num(
            _expansions(activation)[order].error(_CHECKED_VARIANCES), nan=1, posinf=1
        )
