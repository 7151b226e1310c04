"""The NNGP and NTK as kernels, and the functions that make them from a model."""

import math
import warnings
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp import checks
from jaxgp.errors import InputError, PrecisionWarning
from jaxgp.inputs import spread_rows
from jaxgp.kernels.base import Footprint, Kernel
from jaxgp.kernels.infinite import architecture, hermite, steps
from jaxgp.kernels.infinite.activations import Series
from jaxgp.kernels.infinite.architecture import Architecture, Collapse, Weighted, walk
from jaxgp.kernels.infinite.closed_forms import Rectifier
from jaxgp.kernels.infinite.duplicates import equal_rows, fingerprints
from jaxgp.kernels.infinite.interpolation import interpolate
from jaxgp.kernels.infinite.moments import Moments, rounding
from jaxgp.kernels.infinite.planning import Plan, plan
from jaxgp.linalg import backend
from jaxgp.linalg.derivatives import corrected
from jaxgp.linalg.tiling import DEFAULT_MEMORY_BUDGET, isolated, map_rows
from jaxgp.models.base import variances
from jaxgp.pytrees import is_traced, pytree, static, take_rows, under_trace
from jaxgp.tracing.snapshot import name_of

SERIES_TOLERANCE = 1e-4  #: a larger error of a numerical activation draws a warning
NORM_TOLERANCE = 1e-5  #: how far, relatively, an input's norm may be from `input_norm`
_TILE = 700  #: the side of a CPU tile with one number a pair
_LANES = 8  #: float32 numbers in a CPU's vector register
_MANY_PAIRS = (_TILE / _LANES) ** 2
_SAMPLE_ROWS = 32
_FEW_CHANNELS = 8  #: up to here products are summed in place, rather than by a matrix product


def nngp_kernel(
    model: Any,
    *,
    weight_variance: Any = None,
    bias_variance: Any = None,
    input_norm: float | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Kernel:
    """The covariance of a model's outputs over initialisations, as every layer grows wide.

    A weighted layer gives K ← σw² K + σb², from K = x·x'/d, and an activation K ← E[φ(u) φ(v)]
    (Lee et al., arXiv 1711.00165). A fully connected kernel costs O(n m (d + depth)). A
    convolutional one multiplies that by the positions, or after global pooling by their square.

    Args:
        model: An `MLP`, a `ConvNet`, or a `flax.linen.Sequential` of `Dense`, `Conv`,
            `LayerNorm`, elementwise functions and `jaxgp.layers`.
        weight_variance: σw², so that weights have variance σw²/fan-in. One number, or one for each
            dense and convolutional layer. Defaults to a jaxgp model's own.
        bias_variance: σb², likewise.
        input_norm: The Euclidean norm of every input, if all are equal. A fully connected kernel
            is then a function of one cosine, and its cost does not grow with depth.
        memory_budget: Bytes of working memory beside the result.
    """
    return _limit(NNGP, model, weight_variance, bias_variance, input_norm, memory_budget)


def ntk_kernel(
    model: Any,
    *,
    weight_variance: Any = None,
    bias_variance: Any = None,
    input_norm: float | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Kernel:
    """The neural tangent kernel: the limit of `jacobian_kernel` under `matching_precision`.

    Beside the NNGP's K, a weighted layer gives Θ ← σw² Θ + K and an activation
    Θ ← E[φ'(u) φ'(v)] Θ (Jacot et al., arXiv 1806.07572). Arguments and cost are `nngp_kernel`'s.
    """
    return _limit(NTK, model, weight_variance, bias_variance, input_norm, memory_budget)


def _limit(
    kind: type["NNGP"], model: Any, weight: Any, bias: Any, norm: float | None, budget: int
) -> Kernel:
    read = architecture.read(model)
    count = sum(isinstance(layer, Weighted) for layer in walk(read.layers))
    weight, bias = variances(model, count, weight, bias)
    if norm is not None:
        checks.require_positive("input_norm", norm)
        first = next(layer for layer in read.layers if not isinstance(layer, Collapse))
        if not isinstance(first, Weighted) or first.window:
            raise InputError("input_norm is for fully connected models that begin with Dense.")
        norm = float(norm)
    return kind(weight, bias, read, norm).with_budget(budget)


class Points(NamedTuple):
    """What is computed once a point. Every array has the rows first."""

    x: Array  #: (n, *positions, channels)
    fingerprint: Array
    diagonal: Array
    records: Any


@pytree
class NNGP(Kernel):
    """See `nngp_kernel`. The hyperparameters are scalars, or have an entry a weighted layer."""

    weight_variance: Any
    bias_variance: Any
    architecture: Architecture = static()
    input_norm: float | None = static(default=None)

    @property
    def tangent(self) -> bool:
        return False

    def series_error(self, x: Any) -> float:
        """The relative error that a numerical activation may make in one layer on these inputs.

        It comes from the share of E[φ²], and for the NTK of E[φ'²], that the series misses at the
        largest variance that `x` leads to. Only nearly parallel inputs come close to it. Closed
        forms give zero. Runs on the host, so not under `jit`.
        """
        with warnings.catch_warnings(action="ignore", category=PrecisionWarning):
            kernel, x = self.read(x=x)
        if under_trace(kernel, x):
            raise InputError("series_error runs on the host: call it outside jit, vmap and grad.")
        return max((error for error, *_ in kernel._series_errors(x)), default=0.0)

    def with_real_hyperparameters(self) -> Self:
        weight, bias = (
            checks.positive_or_nan(checks.as_array(name, getattr(self, name)) * 1.0)
            for name in ("weight_variance", "bias_variance")
        )
        return replace(self, weight_variance=weight, bias_variance=bias)

    def listed(self, name: str, x: list[Any]) -> Any:
        return checks.as_array(name, x)

    def output_shape(self, x: Any) -> tuple[int, ...]:
        return (self.architecture.outputs,)

    def check(self, x: Any) -> None:
        if not isinstance(x, jax.Array) or not x.size:
            raise InputError("x must be one array, with features, for an infinite-width kernel.")
        checks.require_positive("weight_variance", self.weight_variance, zero=True)
        checks.require_positive("bias_variance", self.bias_variance, zero=True)
        if self._plan(x).pairs.sizes and self.input_norm is not None:
            raise InputError(f"input_norm needs inputs without position axes; x has {x.shape}.")
        if is_traced(self, x):
            return
        if self.input_norm is not None:
            _require_norm(x, self.input_norm)
        for error, activation, variance in self._series_errors(x):
            if error > SERIES_TOLERANCE:
                warnings.warn(
                    f"The kernel of {name_of(activation)} may lose precision between nearly "
                    f"parallel inputs: a relative error of up to {error:.0e} a layer, at "
                    f"pre-activation variances up to {variance:.3g}. Standardise x, lower "
                    "weight_variance, or use an activation with a closed form.",
                    PrecisionWarning,
                    stacklevel=2,
                )

    def sensitivity(self, x: Array) -> Array | float:
        """A kernel with a cusp falls with the angle θ between inputs, which is known to eps / θ.

        A saturating activation has nearly a cusp, rounded off over angles of 1 / √variance.
        """
        activations = [a for a in walk(self.architecture.layers) if isinstance(a, Moments)]
        if self._smooth() and all(isinstance(a, Rectifier) for a in activations):
            return 1.0
        weight, bias = jnp.sqrt(self._variances(self._plan(x), x)[0])
        rows = x.reshape(len(x), -1) * weight / math.sqrt(x[0].size)
        rows = jnp.concatenate([rows, jnp.full((len(rows), 1), bias)], axis=1)
        variances = (rows**2).sum(1, keepdims=True)
        rows *= lax.rsqrt(variances)
        sample, variances = spread_rows((rows, variances[:, 0]), min(len(x), _SAMPLE_ROWS))
        squares = lax.map(lambda row: ((rows - row[None]) ** 2).sum(1), sample)
        nearest = jnp.where(squares > 0, squares, 1).min(1)
        rounded = rounding(x) + (1 / variances if self._smooth() else 0)
        return jnp.nan_to_num(jnp.quantile(lax.rsqrt(nearest + rounded) / 2, 0.75)).clip(1)

    def footprint(self, x: Any) -> Footprint:
        planned = self._plan(x)
        arrays = (6 + 4 * bool(self._series())) * (1 + self.tangent)
        channels = self._example_shape(x)[-1]
        point = 2 * channels * math.prod(planned.pairs.shape)
        if self._series():
            point += 16 * hermite.NODES * math.prod(planned.pairs.sizes)
            point += 2 * hermite.TERMS * planned.widest
        if self._by_rows(x):
            return Footprint(point=point + arrays * planned.widest / 2, tile=_LANES)
        return Footprint(arrays * planned.widest, point, _TILE / math.sqrt(planned.widest))

    def features(self, x: Array) -> Points:
        x = x.reshape(len(x), *self._example_shape(x))
        fingerprint = fingerprints(x)
        if self.input_norm is not None:
            norms = jnp.linalg.norm(x, axis=1)
            ok = jnp.abs(norms / self.input_norm - 1) <= NORM_TOLERANCE
            diagonal = self._result(self._own(self._reference(x))[0])
            return Points(x / norms[:, None], fingerprint, jnp.where(ok, diagonal, jnp.nan), None)
        state, records = self._own(x)
        records = jax.tree.map(lambda record: jnp.moveaxis(record, -1, 0), records)
        return Points(x, fingerprint, self._result(state), records)

    def diagonal(self, a: Points) -> Array:
        return a.diagonal

    def cross(self, a: Points, b: Points) -> Array:
        same = equal_rows(a.fingerprint, b.fingerprint)
        if self.input_norm is not None:
            matrix = self._from_table(a, b, same)
        elif self._by_rows(a.x):
            matrix = self._row_by_row(a, b)
        else:
            matrix = self._propagate(a, b)
        # On a cusp, the mean of the two diagonals also has the right slope in each argument.
        diagonal = (a.diagonal[:, None] + b.diagonal[None, :]) / 2
        exact = jnp.where(same | jnp.isnan(diagonal), diagonal, matrix)
        return corrected(matrix, exact) if self._smooth() else exact

    def _smooth(self) -> bool:
        """Whether the kernel has second derivatives at x = x', and so no cusp."""
        layers = walk(self.architecture.layers)
        return all(a.smoothness >= self.tangent for a in layers if isinstance(a, Moments))

    def _from_table(self, a: Points, b: Points, same: Array) -> Array:
        cosines, of_cosine = _inner(a.x, b.x), lambda rho: self._of_cosine(rho, a.x)
        matrix = interpolate(of_cosine, cosines)
        if not self._smooth():
            return matrix
        one = jnp.ones(1, cosines.dtype)  # the table ends just short of it, and has no slope there
        value, slope = (part[0] for part in jax.jvp(of_cosine, (one,), (one,)))
        return corrected(jnp.where(same, value + slope * (cosines - 1), matrix), matrix)

    def _propagate(self, a: Points, b: Points) -> Array:
        planned = self._plan(a.x)
        left = jax.tree.map(lambda record: jnp.moveaxis(record, 0, -1)[..., :, None], a.records)
        right = jax.tree.map(lambda record: jnp.moveaxis(record, 0, -1)[..., None, :], b.records)
        covariances = _input_covariances(planned, a.x, b.x)
        if self._series() and not planned.pairs.sizes:
            # A long sum rounds enough to hide equal rows from a series, which would then run long.
            squares = (a.x * a.x).mean(1, keepdims=True)
            same = equal_rows(a.fingerprint, b.fingerprint)
            covariances = corrected(covariances, jnp.where(same, squares, covariances))

        def run(covariances: Array, *arguments: Any) -> Array:
            return self._result(planned.chain.cross(self._start(covariances), *arguments))

        return isolated(run, covariances, self._variances(planned, a.x), left, right)

    def _by_rows(self, x: Any) -> bool:
        """Whether pairs of positions are so many that a square tile would overflow the caches."""
        return self._plan(x).widest > _MANY_PAIRS and backend.on_cpu()

    def _row_by_row(self, a: Points, b: Points) -> Array:
        m = len(b.x)
        if m > _LANES / 2:  # repeating a column costs less than a loop that fills no register
            b = take_rows(b, np.minimum(np.arange(-(-m // _LANES) * _LANES), m - 1))
        rows = jax.tree.map(lambda leaf: leaf[:, None], a)
        return lax.map(jax.checkpoint(lambda row: self._propagate(row, b)[0, :m]), rows)

    def _own(self, x: Array) -> tuple[steps.State, Any]:
        planned, units = self._plan(x), jnp.moveaxis(x, 0, -2)
        u, v = (planned.pairs.spread(units, side) for side in (0, 1))
        state = self._start((u * v).mean(-1))
        if planned.needs_mean:
            state = state._replace(mean=units.mean(-1))
        return planned.chain.own(state, self._variances(planned, x))

    def _reference(self, x: Array) -> Array:
        """One input of norm `input_norm`."""
        assert self.input_norm is not None
        return jnp.full((1, 1), self.input_norm / math.sqrt(x.shape[1]), x.dtype)

    def _of_cosine(self, rho: Array, x: Array) -> Array:
        reference, planned = self._reference(x), self._plan(x)
        records = self._own(reference)[1]
        start = self._start(rho * reference[0] ** 2)
        return self._result(
            planned.chain.cross(start, self._variances(planned, x), records, records)
        )

    def _start(self, covariances: Array) -> steps.State:
        return steps.State(covariances, jnp.zeros_like(covariances) if self.tangent else None)

    def _result(self, state: steps.State) -> Array:
        return state.ntk if self.tangent else state.nngp

    def _example_shape(self, x: Any) -> tuple[int, ...]:
        if self.architecture.layers[0] == Collapse(averaged=False):
            return (math.prod(x.shape[1:]),)
        return self.architecture.example_shape(x.shape[1:])

    def _plan(self, x: Any) -> Plan:
        return plan(self.architecture.layers, self._example_shape(x)[:-1])

    def _variances(self, planned: Plan, x: Array) -> Array:
        """(weighted layers, 2)."""
        both = self.weight_variance, self.bias_variance
        shape = (planned.chain.weighted,)
        return jnp.stack([jnp.broadcast_to(v, shape) for v in both], 1).astype(x.dtype)

    def _series(self) -> list[Series]:
        return [layer for layer in walk(self.architecture.layers) if isinstance(layer, Series)]

    def _series_errors(self, x: Array) -> list[tuple[float, Any, float]]:
        """For each numerical activation: its error, itself, and the largest variance it meets."""
        if not self._series() or under_trace(self, x):
            return []
        records = _largest_records(self, x)
        return [
            (layer.error(float(q.max()), self.tangent), layer.activation, float(q.max()))
            for layer, q in steps.activations(self._plan(x).chain, jax.device_get(records))
            if isinstance(layer, Series)
        ]


@pytree
class NTK(NNGP):
    """See `ntk_kernel`."""

    @property
    def tangent(self) -> bool:
        return True


@jax.jit
def _largest_records(kernel: NNGP, x: Array) -> Any:
    def largest(rows: Array) -> Any:
        records = kernel._own(rows.reshape(len(rows), *kernel._example_shape(rows)))[1]
        return jax.tree.map(lambda r: r.reshape(-1, len(rows)).max(0), records)

    return map_rows(largest, x if kernel.input_norm is None else x[:1], kernel.row_limit(x))


def _inner(x1: Array, x2: Array) -> Array:
    return jnp.matmul(x1, x2.mT, precision="highest")


def _input_covariances(planned: Plan, x1: Array, x2: Array) -> Array:
    """The mean over channels of x(p) x'(p'), (*pairs, n, m)."""
    channels, spread = x1.shape[-1], planned.pairs.spread
    u, v = jnp.moveaxis(x1, 0, -2), jnp.moveaxis(x2, 0, -2)
    if channels > _FEW_CHANNELS:
        return _inner(spread(u, 0), spread(v, 1)) / channels

    def summed(us: list[Array], vs: list[Array]) -> Array:
        terms = [spread(u, 0) * spread(v, 1) for u, v in zip(us, vs, strict=True)]
        return sum(terms[1:], terms[0]) / channels

    us, vs = jnp.unstack(u[..., :, None, :], axis=-1), jnp.unstack(v[..., None, :, :], axis=-1)
    return isolated(summed, us, vs)


def _require_norm(x: Array, norm: float) -> None:
    rows = np.asarray(x).reshape(len(x), -1)
    norms = np.sqrt(np.einsum("nd,nd->n", rows, rows, dtype=float))
    worst = int(np.abs(norms - norm).argmax())
    if abs(norms[worst] / norm - 1) > NORM_TOLERANCE:
        raise InputError(
            f"input_norm is {norm:.8g}, but row {worst} of x has norm {norms[worst]:.8g}. Scale "
            "every row to that norm, or leave input_norm out."
        )
