"""How each kind of layer transforms the NNGP covariance K and the tangent kernel Θ.

A network is run twice. `own` sends each point through with itself, and records what a nonlinear
layer must know of it, such as its variance. `cross` then sends pairs of points through, given
their two records. Arrays are (*pairs, n) in `own` and (*pairs, n, m) in `cross`; see `positions`.
Every step receives the rows (σw², σb²) of the weighted layers inside it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.kernels.infinite.moments import Moments
from jaxgp.kernels.infinite.positions import PADDED, Pairs, take
from jaxgp.linalg.tiling import isolated

Table = tuple[tuple[int, ...], ...]


class State(NamedTuple):
    nngp: Array  #: the mean over channels of the product of two units
    ntk: Any  #: None where only the NNGP is wanted
    mean: Any = None  #: (*positions, n), the mean over channels, where a LayerNorm will need it

    def map(self, fn: Any) -> "State":
        """Apply one linear map to both kernels."""
        return self._replace(nngp=fn(self.nngp), ntk=jax.tree.map(fn, self.ntk))

    def map_mean(self, fn: Any) -> "State":
        return self._replace(mean=jax.tree.map(fn, self.mean))


class Step:
    """By default a step is linear, and has nothing to record."""

    @property
    def weighted(self) -> int:
        """How many weighted layers the step holds."""
        return 0

    def own(self, state: State, variances: Array) -> tuple[State, Any]:
        return self.cross(state, variances, None, None), None

    def cross(self, state: State, variances: Array, a: Any, b: Any) -> State:
        raise NotImplementedError


@dataclass(frozen=True)
class Affine(Step):
    """K ← σw² K + σb², then Θ ← σw² Θ + K."""

    bias: bool

    @property
    def weighted(self) -> int:
        return 1

    def cross(self, state: State, variances: Array, a: Any, b: Any) -> State:
        weight, bias = variances[0, 0], variances[0, 1]
        nngp = weight * state.nngp + bias if self.bias else weight * state.nngp
        ntk = None if state.ntk is None else weight * state.ntk + nngp
        return State(nngp, ntk, state.mean).map_mean(jnp.zeros_like)


@dataclass(frozen=True)
class Window(Step):
    """Along one axis, each output pair is the mean of some input pairs, padding counting as zero.

    Attributes:
        axis: The position axis.
        inputs: How many pairs come in.
        reads: (taps, output pairs), the input pair that each tap reads.
        positions: The same for single positions, by which the mean over channels is mapped.
    """

    axis: int
    inputs: int
    reads: Table
    positions: Table

    def cross(self, state: State, variances: Array, a: Any, b: Any) -> State:
        state = isolated(lambda s: s.map(lambda k: _average(k, self.reads, self.axis)), state)
        return state.map_mean(lambda mean: _average(mean, self.positions, self.axis))


def _average(values: Array, table: Table, axis: int) -> Array:
    reads, before, after = np.array(table), values.shape[:axis], values.shape[axis + 1 :]
    weights = ((reads != PADDED) / len(reads)).astype(values.dtype)
    values = values.reshape(math.prod(before), -1, math.prod(after))
    taps = [
        take(values, row.clip(0).tolist(), 1) * weight[None, :, None]
        for row, weight in zip(reads, weights, strict=True)
    ]
    return sum(taps[1:], taps[0]).reshape(*before, -1, *after)


@dataclass(frozen=True)
class Average(Step):
    """The mean over the listed pairs: all of them for global pooling, (p, p) for flattening."""

    rank: int

    def cross(self, state: State, variances: Array, a: Any, b: Any) -> State:
        def average(values: Array) -> Array:
            # Short sums round less, and on a CPU a product is faster than a reduction.
            for _ in range(self.rank):
                weights = jnp.full(len(values), 1 / len(values), values.dtype)
                values = jnp.tensordot(weights, values, 1, precision="highest")
            return values

        return state.map(average).map_mean(average)


@dataclass(frozen=True)
class Activate(Step):
    """K ← E[φφ] and Θ ← E[φ'φ'] Θ. Records the variance at each position."""

    activation: Moments
    pairs: Pairs

    def own(self, state: State, variances: Array) -> tuple[State, Any]:
        q = self.pairs.variances(state.nngp)
        if self.pairs.is_diagonal:
            state = _activated(state, *self.activation.diagonal(state.nngp))
        else:
            state = self.cross(state, variances, q, q)
        return state.map_mean(lambda _: self.activation.mean(q)), q

    def cross(self, state: State, variances: Array, a: Any, b: Any) -> State:
        return _activated(state, *self.activation.moments(a, b, state.nngp, self.pairs))


def _activated(state: State, values: Array, slopes: Array) -> State:
    return State(values, None if state.ntk is None else slopes * state.ntk, state.mean)


@dataclass(frozen=True)
class Normalise(Step):
    """K ← (K − μμ')/σσ' and Θ ← Θ/σσ'. Records μ and 1/σ, taken over the channels."""

    epsilon: float
    pairs: Pairs

    def own(self, state: State, variances: Array) -> tuple[State, Any]:
        spread = jnp.maximum(self.pairs.variances(state.nngp) - state.mean**2, 0)
        record = state.mean, lax.rsqrt(spread + self.epsilon)
        return self.cross(state, variances, record, record).map_mean(jnp.zeros_like), record

    def cross(self, state: State, variances: Array, a: Any, b: Any) -> State:
        means, scales = (
            self.pairs.spread(u, 0) * self.pairs.spread(v, 1) for u, v in zip(a, b, strict=True)
        )
        return state._replace(nngp=state.nngp - means).map(lambda k: k * scales)


@dataclass(frozen=True)
class Chain(Step):
    """Steps in order. Records a list of their records."""

    steps: tuple[Step, ...]

    @property
    def weighted(self) -> int:
        return sum(step.weighted for step in self.steps)

    def shares(self, variances: Array) -> Iterator[tuple[Step, Array]]:
        start = 0
        for step in self.steps:
            yield step, variances[start : start + step.weighted]
            start += step.weighted

    def own(self, state: State, variances: Array) -> tuple[State, Any]:
        records = []
        for step, share in self.shares(variances):
            state, record = step.own(state, share)
            records.append(record)
        return state, records

    def cross(self, state: State, variances: Array, a: Any, b: Any) -> State:
        for (step, share), *records in zip(self.shares(variances), a, b, strict=True):
            state = step.cross(state, share, *records)
        return state


@dataclass(frozen=True)
class Add(Chain):
    """Independent paths from one input: their kernels add."""

    def own(self, state: State, variances: Array) -> tuple[State, Any]:
        states, records = zip(*(s.own(state, v) for s, v in self.shares(variances)), strict=True)
        return jax.tree.map(jnp.add, *states), list(records)

    def cross(self, state: State, variances: Array, a: Any, b: Any) -> State:
        paths = zip(self.shares(variances), a, b, strict=True)
        return jax.tree.map(jnp.add, *(s.cross(state, v, u, w) for (s, v), u, w in paths))


@dataclass(frozen=True)
class Repeat(Step):
    """One block many times, as a loop, so that compilation does not grow with depth.

    A `fusible` one is unrolled for the NTK: a CPU's loop has one output, so K and Θ would cost two
    passes over memory a layer. For K alone a short loop a layer is the faster.
    """

    block: Chain
    count: int
    fusible: bool

    @property
    def weighted(self) -> int:
        return self.count * self.block.weighted

    def own(self, state: State, variances: Array) -> tuple[State, Any]:
        return lax.scan(self.block.own, state, self._split(variances))

    def cross(self, state: State, variances: Array, a: Any, b: Any) -> State:
        fused = self.fusible and state.ntk is not None

        def step(state: State, arguments: Any) -> tuple[State, None]:
            if fused:
                return self.block.cross(state, *arguments), None
            return isolated(self.block.cross, state, *arguments), None

        # Recomputing a block leaves a gradient one pair of arrays to store for it.
        step = jax.checkpoint(step, prevent_cse=False)
        return lax.scan(step, state, (self._split(variances), a, b), unroll=fused)[0]

    def _split(self, variances: Array) -> Array:
        return variances.reshape(self.count, self.block.weighted, 2)


def activations(step: Step, record: Any) -> Iterator[tuple[Moments, Array]]:
    """Each activation inside `step`, with the variances recorded for it."""
    if isinstance(step, Activate):
        yield step.activation, record
    elif isinstance(step, Repeat):
        yield from activations(step.block, record)
    elif isinstance(step, Chain):
        for inner, inner_record in zip(step.steps, record, strict=True):
            yield from activations(inner, inner_record)
