"""The NNGP and NTK as kernels: a model's graph and prior, run on tiles of inputs."""

import math
import warnings
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import InputError, PrecisionWarning
from jaxgp.inputs import spread_rows
from jaxgp.kernels import arguments, tiled
from jaxgp.kernels.contract import Footprint, Nugget
from jaxgp.limits import scrambles
from jaxgp.limits.activations import formulas, hermite
from jaxgp.limits.activations.closed_forms import Rectifier
from jaxgp.limits.activations.moments import correlation_error
from jaxgp.limits.activations.recognition import SERIES_TOLERANCE, Series
from jaxgp.limits.activations.smoothness import differentiable
from jaxgp.limits.duplicates import equal_rows, fingerprints
from jaxgp.limits.graph.nodes import NoLimitError, in_order
from jaxgp.limits.interpolation import interpolate
from jaxgp.limits.outputs import Outputs
from jaxgp.limits.pinning import Limit
from jaxgp.limits.planning import passes
from jaxgp.limits.planning.plans import Plan, plan
from jaxgp.limits.positions import Shape
from jaxgp.limits.reading.architecture import Reading
from jaxgp.limits.steps.base import Site, State
from jaxgp.linalg import backend
from jaxgp.linalg.derivatives import corrected
from jaxgp.linalg.factor import matmul
from jaxgp.linalg.tiling import map_rows
from jaxgp.pytrees import PyTree, is_traced, pytree, row_count, static, take_rows, under_trace

NORM_TOLERANCE = 1e-5  #: how far, relatively, an input's norm may be from `input_norm`
_TILE = 700  #: the side of a CPU tile with one number a pair
_LANES = 8  #: float32 numbers in a CPU's vector register
_MANY_PAIRS = (_TILE / _LANES) ** 2  #: of positions, from which a tile is taken row by row
_SAMPLE_ROWS = 32  #: from which the angles between inputs are estimated


class Points(NamedTuple):
    """What is computed once a point. Every array has the rows first."""

    fingerprint: Array
    diagonal: Array  #: (n,), or (n, pairs) where the outputs keep positions
    records: PyTree  #: of the first pass; with `input_norm`, the rows' directions


@pytree
class NNGP(Limit):
    """The kernel that `nngp_kernel` makes."""

    _samples: int | None = static(default=None)
    _seed: Any = None  # two 32-bit words, which scramble the samples
    _nugget: Nugget | None = None
    _mean_only: bool = static(default=False, saved=False)  # so each position meets only itself
    _kind: ClassVar[str] = "nngp"

    def __dir__(self) -> list[str]:
        """Without the names that serve only a sampled kernel, or one of correlated outputs."""
        idle = ["cross_blocks", "diagonal_blocks"] * self.scalar
        idle += ["nugget", "standard_error"] * (self._samples is None)
        return [name for name in super().__dir__() if name not in idle]

    @property
    def scalar(self) -> bool:
        return self._architecture.graph is None or not self._graph.layout

    @property
    def nugget(self) -> Array | float:
        """The share that a fit has added to a sampled kernel's variances, to cover its error."""
        return 0.0 if self._nugget is None else self._nugget.share

    @property
    def _plan(self) -> Plan:
        return plan(self._graph.last, True) if self._mean_only else plan(self._graph.last)

    @property
    def _tangent(self) -> bool:
        return self._kind == "ntk"

    @property
    def _outputs(self) -> Outputs:
        return Outputs.of(self._graph, self._plan.instructions[-1].pairs)

    def series_error(self, x: Any) -> float:
        """The relative error that a numerical activation may make in one layer on these inputs.

        It comes from the share of E[φ²], and for the NTK of E[φ'²], that the series misses at the
        largest variance that `x` leads to. Only nearly parallel inputs come close to it. Closed
        forms give zero. Runs on the host, so not under `jit`.
        """
        with warnings.catch_warnings(action="ignore", category=PrecisionWarning):
            kernel, x = arguments.read(self, x=x)
        if under_trace(kernel, x):
            raise InputError("series_error runs on the host: call it outside jit, vmap and grad.")
        return max((error for error, *_ in kernel._series_errors(x)), default=0.0)

    def standard_error(
        self, x1: PyTree, x2: PyTree = None, *, memory_budget: int | None = None
    ) -> Array:
        """The (n, m) standard errors of `kernel(x1, x2)`, from eight scrambles of its `samples`.

        It costs eight times what the matrix does. Where all steps have closed forms it is zero.
        """
        if self._samples is None:
            raise InputError("Only a kernel that was made with samples= has a standard error.")
        return self._evaluate(scrambles.standard_errors, memory_budget, x1=x1, x2=x2)

    def output_shape(self, x: Any) -> tuple[int, ...]:
        graph = self._pinned(x)._graph
        return graph.shape or (graph.outputs,)

    def _with_reading(self, reading: Reading, x: PyTree) -> Self:
        kernel = super()._with_reading(reading, x)
        if kernel._plan.sampling and self._samples is None:
            joins = [one for one in in_order(reading.graph.last) if one.tangled]
            raise NoLimitError(
                next((one for one in joins if one.sampled), joins[0]).origin,
                "it is a function of several Gaussians, which has no closed form. Pass "
                "samples=1024, say, to integrate it at that many points",
            )
        return kernel

    def _averaged(self) -> Self:
        return self if self.scalar else replace(self, _mean_only=True)

    def _for_fit(self, x: PyTree) -> Self:
        return replace(self, _nugget=scrambles.nugget(self, x)) if self._plan.sampling else self

    def _check(self, x: Any) -> None:
        super()._check(x)
        if is_traced(self, x) or self._plan.sampling:  # whose error is far above a series'
            return
        if self._input_norm is not None:
            _require_norm(x, self._input_norm)
        for error, series, variance in self._series_errors(x):
            if error > SERIES_TOLERANCE:
                warnings.warn(
                    f"The kernel of {formulas.title(series.formula)} may lose precision between "
                    f"nearly parallel inputs: a relative error of up to {error:.0e} a layer, at "
                    f"pre-activation variances up to {variance:.3g}. Standardise x, lower "
                    "weight_variance, or use an activation with a closed form.",
                    PrecisionWarning,
                    stacklevel=2,
                )

    def _differentiable(self, order: int) -> Self:
        """Without the table of `input_norm`, which knows nothing off the sphere."""
        if not order:
            return self
        if self._plan.sampling:
            raise InputError(
                "A sampled limit has no derivatives at x = x', so an operator may only take its "
                "values. Use monte_carlo_kernel, or a model whose limit has a closed form."
            )
        graph = self._graph._replace(last=differentiable(self._graph.last, order, self._tangent))
        own = replace(self._architecture, graph=graph)
        return replace(self, _architecture=own, _input_norm=None)

    def _sensitivity(self, x: PyTree) -> Array | float:
        """How many machine epsilons the kernel is out by between neighbouring rows of x.

        A kernel with a cusp falls linearly with the angle θ between two inputs, and rounding their
        cosine leaves θ uncertain by eps / θ. So this is about 1 / θ, for the angle in the first
        layer between a row and its nearest neighbour: the upper quartile of that over a sample.
        A saturating activation has nearly a cusp, rounded off over angles of 1 / √variance.
        """
        reals = list(filter(checks.is_floating, jax.tree.leaves(x)))
        rectified = all(isinstance(one, Rectifier) for one in self._plan.activations)
        if not reals or (rectified and self._smooth()):
            return 1.0
        x = _as_rows(reals, tiled.dtype(self, x))
        weight, *others = jnp.sqrt(self._variances(x.dtype)[:, 0])
        bias = others[0] if self._graph.layers[1:2] == ((0, True),) else 0
        rows = x * weight / math.sqrt(x.shape[1])
        rows = jnp.concatenate([rows, jnp.full((len(rows), 1), bias, x.dtype)], axis=1)
        sizes = (rows**2).sum(1, keepdims=True)
        rows *= lax.rsqrt(sizes)
        sample, sizes = spread_rows((rows, sizes[:, 0]), min(len(x), _SAMPLE_ROWS))
        squares = lax.map(lambda row: ((rows - row[None]) ** 2).sum(1), sample)
        nearest = jnp.where(squares > 0, squares, 1).min(1)
        rounded = correlation_error(x) + (1 / sizes if self._smooth() else 0)
        return jnp.nan_to_num(jnp.quantile(lax.rsqrt(nearest + rounded) / 2, 0.75)).clip(1)

    def _footprint(self, x: Any) -> Footprint:
        """For a pair, the covariances that the plan holds and one step's working arrays."""
        planned, series, copies = self._plan, self._has_series(), 1 + self._tangent
        covariances = max(3 * planned.widest, planned.held) + (3 + 4 * series) * planned.widest
        pair = copies * (covariances + planned.sampling)
        point = planned.own + copies * planned.sampling
        if series:
            point += 16 * hermite.NODES * planned.positions + 2 * hermite.TERMS * planned.widest
        if self._by_rows():
            return Footprint(point=point + pair / 2, tile=_LANES)
        return Footprint(pair, point, _TILE / math.sqrt(max(planned.widest, planned.sampling / 4)))

    def features(self, x: PyTree) -> Points:
        rows = _as_rows(jax.tree.leaves(x), tiled.dtype(self, x))
        if self._input_norm is not None:
            norms = jnp.linalg.norm(rows, axis=1)
            ok = jnp.abs(norms / self._input_norm - 1) <= NORM_TOLERANCE
            diagonal = jnp.where(ok, self._result(self._reference(rows)[0]), jnp.nan)
            return Points(fingerprints(rows), diagonal, rows / norms[:, None])
        state, records = self._first_pass(x)
        records = jax.tree.map(lambda record: jnp.moveaxis(record, -1, 0), records)
        return Points(fingerprints(rows), self._result(state).T, records)

    def diagonal(self, a: Points) -> Array:
        return self._outputs.mean(self._with_nugget(a))

    def cross(self, a: Points, b: Points) -> Array:
        return self._outputs.mean(self._between(a, b))

    def diagonal_blocks(self, a: Points) -> Array:
        return self._outputs.blocks(self._with_nugget(a)).transpose(2, 0, 1)

    def cross_blocks(self, a: Points, b: Points) -> Array:
        return self._outputs.blocks(self._between(a, b)).transpose(2, 0, 3, 1)

    def _with_nugget(self, a: Points) -> Array:
        """Each point's covariances with itself, with the points last."""
        if self._nugget is None:
            return a.diagonal.T
        return a.diagonal.T * (1 + self._nugget.share * self._outputs.own[..., None])

    def _between(self, a: Points, b: Points) -> Array:
        """The last node's (n, m) covariances, after an axis of its pairs if it has positions."""
        same = equal_rows(a.fingerprint, b.fingerprint)
        if self._input_norm is not None:
            matrix = self._from_table(a.records, b.records, same)
        else:
            matrix = self._row_by_row(a, b) if self._by_rows() else self._propagate(a, b)
        diagonal = (a.diagonal.T[..., :, None] + b.diagonal.T[..., None, :]) / 2
        exact = jnp.where(same if self.scalar else same[None], diagonal, matrix)
        exact = jnp.where(jnp.isnan(diagonal), diagonal, exact)
        if self._smooth():
            return corrected(matrix, exact)
        # On a cusp, the mean of a position's two variances also has the right slope in each.
        own = self._outputs.own[..., None, None]
        return exact if self.scalar else jnp.where(own, exact, corrected(matrix, exact))

    def path(self, key: Array, x: PyTree, outputs: int, size: int) -> Array:
        """A random network of width `size`, or for the NTK its linearisation."""
        account, instructions = tiled.account(self, x), self._plan.instructions

        def tile_fn(x: PyTree) -> Array:
            site = self._site(x)._replace(key=key, width=size)
            if self.scalar:
                return passes.draw(instructions, site, outputs, account.elements)
            drawn = passes.draw(instructions, site, self._graph.outputs, account.elements)
            return drawn[:, self._outputs.units, self._outputs.positions]

        return map_rows(tile_fn, x, account.rows(passes.draw_elements(instructions, size)))

    def _smooth(self) -> bool:
        """Whether the kernel has second derivatives at x = x', and so no cusp."""
        smooth = all(one.smoothness >= self._tangent for one in self._plan.activations)
        return smooth and not self._plan.sampling

    def _has_series(self) -> bool:
        """Whether any activation lacks a closed form."""
        return any(isinstance(one, Series) for one in self._plan.activations)

    def _by_rows(self) -> bool:
        """Whether pairs of positions are so many that a square tile would overflow the caches."""
        return self._plan.widest > _MANY_PAIRS and backend.on_cpu() and not self._plan.sampling

    def _row_by_row(self, a: Points, b: Points) -> Array:
        """`_propagate`, for one point of `a` at a time, with `b` padded to whole registers."""
        m = len(b.diagonal)
        if m > _LANES / 2:  # repeating a column costs less than a loop that fills no register
            b = take_rows(b, np.minimum(np.arange(-(-m // _LANES) * _LANES), m - 1))
        rows = jax.tree.map(lambda leaf: leaf[:, None], a)
        row_fn = jax.checkpoint(lambda row: self._propagate(row, b)[..., 0, :m])
        return jnp.moveaxis(lax.map(row_fn, rows), 0, -2)

    def _propagate(self, a: Points, b: Points) -> Array:
        """The second pass between two tiles. It wants records as (..., n, 1) and (..., 1, m)."""
        left = jax.tree.map(lambda record: jnp.moveaxis(record, 0, -1)[..., :, None], a.records)
        right = jax.tree.map(lambda record: jnp.moveaxis(record, 0, -1)[..., None, :], b.records)
        same = equal_rows(a.fingerprint, b.fingerprint) if self._has_series() else None
        return self._second_pass(left, right, (len(a.diagonal), len(b.diagonal)), same)

    def _site(self, x: PyTree) -> Site:
        """What the steps are told in a pass over single points: the first pass, or a draw."""
        given = {"input": jax.tree.leaves(x), "constant": self._constants.arrays}
        return self._site_at(tiled.dtype(self, x), (row_count(x),))._replace(given=given)

    def _site_at(self, dtype: Any, points: Shape) -> Site:
        table = self._variances(dtype)
        return Site(table, points, self._tangent, samples=self._samples, seed=self._seed)

    def _first_pass(self, x: PyTree) -> tuple[State, list[PyTree]]:
        return passes.first_pass(self._plan.items, self._site(x))

    def _second_pass(self, a: PyTree, b: PyTree, points: Shape, same: Array | None = None) -> Array:
        site = self._site_at(tiled.dtype(self, a), points)._replace(same=same)
        return passes.second_pass(self._plan.items, site, a, b, self._result)

    def _result(self, state: State) -> Array:
        """The kernel's own one of the outputs' K and Θ."""
        return state.ntk if self._tangent else state.nngp

    def _reference(self, rows: Array) -> tuple[State, list[Any]]:
        """The first pass for one input of norm `input_norm`."""
        assert self._input_norm is not None
        entry = self._input_norm / math.sqrt(rows.shape[1])
        return self._first_pass(jnp.full((1, *self._architecture.shapes[0]), entry, rows.dtype))

    def _from_table(self, a: Array, b: Array, same: Array) -> Array:
        """With `input_norm`: the kernel between unit vectors, from a table over their cosine."""

        def of_cosine(rho: Array) -> Array:
            left = jax.tree.map(lambda record: record[..., None], self._reference(a)[1])
            right, at = list(left), passes.lifts(self._plan.items)[0]
            left[at] = left[at][:1]  # one channel, in which the second input is shrunk by rho
            right[at] = left[at] * rho[None, None]
            return self._second_pass(left, right, (1, len(rho)))[0]

        cosines = matmul(a, b.T)
        matrix = interpolate(of_cosine, cosines)
        if not self._smooth():
            return matrix
        one = jnp.ones(1, cosines.dtype)  # the table ends just short of it, and has no slope there
        value, slope = (part[0] for part in jax.jvp(of_cosine, (one,), (one,)))
        return corrected(jnp.where(same, value + slope * (cosines - 1), matrix), matrix)

    def _series_errors(self, x: PyTree) -> list[tuple[float, Series, float]]:
        """For each numerical activation: its error, itself, and the largest variance it meets."""
        if not self._has_series() or under_trace(self, x):
            return []
        records = jax.device_get(_largest_records(self, x))
        return [
            (one.error(q := float(np.nanmax(seen, initial=0)), self._tangent), one, q)
            for one, seen in passes.activations(self._plan.items, records)
            if isinstance(one, Series)
        ]


@pytree
class NTK(NNGP):
    """The kernel that `ntk_kernel` makes."""

    _kind: ClassVar[str] = "ntk"

    def with_nngp(
        self, x1: PyTree, x2: PyTree = None, *, memory_budget: int | None = None
    ) -> tuple[Array, Array]:
        """The (n, m) matrices of the NNGP and of this NTK, from the one pass that gives the NTK."""
        both = replace(_Both(**vars(self)), _input_norm=None)(x1, x2, memory_budget=memory_budget)
        return both.real, both.imag


@pytree
class _Both(NTK):
    """K + iΘ: as one array, the two go through the tiling that every kernel has."""

    def _result(self, state: State) -> Array:
        return lax.complex(state.nngp, state.ntk)


@compiled
def _largest_records(kernel: NNGP, x: PyTree) -> PyTree:
    """The first pass's records, each reduced to its largest number for a point."""

    def largest(rows: PyTree) -> Any:
        records = kernel._first_pass(rows)[1]
        return jax.tree.map(lambda r: r.reshape(-1, row_count(rows)).max(0), records)

    return map_rows(largest, x if kernel._input_norm is None else x[:1], tiled.row_limit(kernel, x))


def _as_rows(leaves: list[Array], dtype: Any) -> Array:
    return jnp.concatenate([leaf.reshape(len(leaf), -1).astype(dtype) for leaf in leaves], 1)


def _require_norm(x: Array, norm: float) -> None:
    rows = np.asarray(x).reshape(len(x), -1)
    norms = np.sqrt(np.einsum("nd,nd->n", rows, rows, dtype=float))
    worst = int(np.abs(norms - norm).argmax())
    if abs(norms[worst] / norm - 1) > NORM_TOLERANCE:
        raise InputError(
            f"input_norm is {norm:.8g}, but row {worst} of x has norm {norms[worst]:.8g}. Scale "
            "every row to that norm, or leave input_norm out."
        )
