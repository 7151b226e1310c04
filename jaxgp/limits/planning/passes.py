"""The one interpreter of a plan, and the three passes that it makes. See `steps.base` for those."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.limits.activations.closed_forms import Rectifier
from jaxgp.limits.activations.moments import Moments
from jaxgp.limits.graph.nodes import Node
from jaxgp.limits.positions import NO_POSITIONS, Pairs
from jaxgp.limits.steps import units
from jaxgp.limits.steps.base import Site, State, resized
from jaxgp.limits.steps.maps import Scale, Taps
from jaxgp.linalg.tiling import isolated
from jaxgp.pytrees import PyTree

Values = dict[Any, Any]  #: the results so far, by their instructions' keys
PassFn = Callable[..., tuple[Any, PyTree]]
"""From an instruction, its site, its inputs and any records, to its result and a new record."""

_MOST_FUSED = 12  #: rounds of a loop that are written out, so that XLA can fuse them


class Instruction(NamedTuple):
    """A node in its place in a plan.

    Attributes:
        key: Under which its result is kept, as its `inputs` are under theirs.
        slots: The rows of the site's table that it reads.
        pairs: Those of its result.
        read, held: The pairs that it reads of each input, and those that the input has. They are
            None for an ordinary one.
        crossed: Whether the second pass needs it.
    """

    node: Node
    key: int
    inputs: tuple[Any, ...]
    slots: tuple[int, ...]
    pairs: Pairs
    read: tuple[Pairs | None, ...]
    held: tuple[Pairs | None, ...]
    crossed: bool

    @property
    def step(self) -> Any:
        return self.node.step

    def run(self, pass_fn: PassFn, site: Site, values: Values, *records: PyTree) -> PyTree:
        """Add its result to `values`, and return its record."""
        if (second := pass_fn is _cross) and not self.crossed:
            return None
        source = next(filter(None, self.read), NO_POSITIONS)
        site = site._replace(shape=self.node.shape, pairs=self.pairs, source=source)
        site = site._replace(variances=[list(site.table[slot]) for slot in self.slots])
        rows = zip(self.inputs, self.held, self.read, strict=True)
        inputs = [_narrowed(values[key], *pairs) for key, *pairs in rows if pairs[0] or not second]
        values[self.key], record = pass_fn(self, site, inputs, *records)
        return record


def _narrowed(value: Any, held: Any, read: Any) -> Any:
    """An input, with only the pairs that a step reads."""
    if not isinstance(value, State) or held == read:
        return value
    return value.map(lambda k: held.narrowed(k, read))._replace(mean=value.mean)


class Loop(NamedTuple):
    """One block many times, so that compilation does not grow with depth.

    Attributes:
        body: The first round's instructions.
        carries: For each value that a round hands on: the key of its first, and of its next.
        each: The keys of earlier values that differ by round: "each", and then the key for each.
        slots: For each round, those of the weights that it reads.
        results: For keys of the body, the keys of its rounds' values that are read afterwards.
    """

    body: tuple[Instruction, ...]
    carries: tuple[tuple[int, int], ...]
    each: tuple[tuple[Any, ...], ...]
    slots: np.ndarray
    results: dict[int, list[int]]

    def run(self, pass_fn: PassFn, site: Site, values: Values, *records: PyTree) -> PyTree:
        """As for an instruction. Its records are its body's, with a leading axis of rounds."""
        count, length, second = len(self.slots), len(self.body), pass_fn is _cross
        if not (live := {one.key: one for one in self.body if one.crossed or not second}):
            return None
        read = {key for one in live.values() for key in one.inputs}
        carries = [keys for keys in self.carries if keys in read]
        each = [keys for keys in self.each if keys in read and keys[1] in values]
        handed = {following: k for k, (_, following) in enumerate(carries)}
        results = {key: keys for key, keys in self.results.items() if key in live}
        last = (count - 1) * length
        kept = [key for key, keys in results.items() if key not in handed or keys != [key + last]]

        def rounds(how: str, outer: Values, start: list[Any], each_round: PyTree) -> PyTree:
            def round_fn(state: list[Any], arguments: PyTree) -> PyTree:
                table, rows, records = (
                    isolated(tuple, arguments) if how == "in place" else arguments
                )
                known = outer | dict(zip(carries + each, [*state, *rows], strict=True))
                record = run(self.body, pass_fn, site._replace(table=table), known, *records)
                return [known[key] for _, key in carries], ([known[key] for key in kept], record)

            step_fn = functools.partial(isolated, round_fn) if how == "apart" else round_fn
            # Recomputing a block leaves a gradient one state to store for it.
            step_fn = jax.checkpoint(step_fn, prevent_cse=False) if second else step_fn
            return lax.scan(step_fn, start, each_round, length=count, unroll=how == "fused")

        loop_fn: Any = functools.partial(rounds, "apart" if second else "plain")
        if second and all(map(_is_cheap, self.body)):  # only then do passes over memory show
            # A CPU's loop has one output, so K and Θ would cost two passes a layer unless fused.
            how = "fused" if site.tangent and count <= _MOST_FUSED else "apart"
            loop_fn = jax.custom_jvp(lambda *given: rounds(how, *given))
            # A gradient's fused loops would each repeat all the layers before. It alone works in
            # place, as XLA's older code generator, which plain calls use, does not vectorise that.
            loop_fn.defjvp(functools.partial(jax.jvp, functools.partial(rounds, "in place")))
        rows = [jax.tree.map(lambda *a: jnp.stack(a), *map(values.get, keys[1:])) for keys in each]
        state, (stacks, record) = loop_fn(
            {key: values[key] for key in read if key in values},
            [values[first] for first, _ in carries],
            (site.table[self.slots], rows, records),
        )
        values.update({key + last: state[k] for key, k in handed.items()})
        for key, stack in zip(kept, stacks, strict=True):
            for later in results[key]:
                values[later] = jax.tree.map(lambda a, k=(later - key) // length: a[k], stack)
        return record


Items = Sequence[Instruction | Loop]


def run(items: Items, pass_fn: PassFn, site: Site, values: Values, *records: Any) -> list[PyTree]:
    """Run the items in order, each on its own entry of `records`. Returns their new records."""
    rows = zip(items, *records, strict=True)
    return [item.run(pass_fn, site, values, *own) for item, *own in rows]


def first_pass(items: Items, site: Site) -> tuple[State, list[PyTree]]:
    """The outputs' state for each point with itself, and every item's record."""
    values: Values = {}
    records = run(items, _own, site, values)
    return values[max(values)], records


def _own(one: Instruction, site: Site, inputs: list[Any]) -> tuple[Any, PyTree]:
    if not (step := one.step).wide:
        return step.compute(site, *inputs), None
    state, record = step.first(site, *inputs)
    return state, record if one.crossed or isinstance(step, units.Activate) else None


def second_pass(
    items: Items, site: Site, a: PyTree, b: PyTree, result_fn: Callable[[State], Array]
) -> Array:
    """`result_fn` of the outputs' state, from records shaped (..., n, 1) and (..., 1, m).

    The inputs' inner products come first, so that all the rest can be one fused loop over pairs.
    """
    values: Values = {}
    for k in (first := lifts(items)):
        items[k].run(_cross, site._replace(tangent=False), values, a[k], b[k])

    def rest(values: Values, table: Array, records: dict[int, PyTree]) -> Array:
        if site.tangent:
            values = {key: State(k, jnp.zeros_like(k)) for key, (k, *_) in values.items()}
        for k, pair in records.items():
            items[k].run(_cross, site._replace(table=table), values, *pair)
        return result_fn(values[max(values)])

    records = {k: (a[k], b[k]) for k in range(len(items)) if k not in first}
    return isolated(rest, values, site.table, records)


def _cross(one: Instruction, site: Site, inputs: list[State], *records: PyTree) -> PyTree:
    return State(*one.step.cross(site, *records, *inputs)[:2]), None


def draw(instructions: Sequence[Instruction], site: Site, outputs: int, room: float) -> Array:
    """(n, outputs) from one random network of the site's width: nearly a draw from the GP.

    Every use of weights draws its own, since a plan's sums are of independent terms. The NTK's draw
    is the change of the outputs when all weights move in a random direction. The weights that are
    held at once fit in `room` array elements.
    """
    widths = [1] * (len(instructions) - 1) + [outputs]  # few, where only the outputs need them
    for one in reversed(instructions):
        needed = max(site.width * one.step.regroups, widths[one.key])
        for key in one.inputs:
            widths[key] = max(widths[key], site.width if one.step.averages else needed)

    def draw_fn(one: Instruction, own: Site, inputs: list[Array]) -> tuple[Array, None]:
        own = own._replace(key=jax.random.fold_in(site.key, one.key), width=widths[one.key])
        return one.step.draw(own, *inputs), None

    def outputs_fn(moved: Array | None) -> Array:
        values: Values = {}
        most = room / (24 * _layers(instructions) + 1)
        run(instructions, draw_fn, site._replace(moved=moved, most=most), values)
        return resized(values[max(values)], outputs, jax.random.fold_in(site.key, len(values)))

    zero = jnp.zeros((), site.dtype)
    return jax.jvp(outputs_fn, (zero,), (zero + 1,))[1] if site.tangent else outputs_fn(None)


def draw_elements(instructions: Sequence[Instruction], width: int) -> float:
    """A generous count of the array elements that `draw` holds for one example."""
    taps = {one.step.axis: len(one.step.taps[0]) for one in instructions if type(one.step) is Taps}
    positions = max(math.prod(one.node.shape) for one in instructions if one.step.wide)
    regions = [one.step.region.elements(width) for one in instructions if one.step.elements]
    layers = width * positions * (8.0 * math.prod(taps.values()) + 2 * _layers(instructions))
    return layers + 4 * max(regions, default=0)


def _layers(instructions: Sequence[Instruction]) -> int:
    return sum(isinstance(one.step, units.Affine) for one in instructions)


def _is_cheap(one: Instruction) -> bool:
    activation = getattr(one.step, "activation", None)
    return isinstance(one.step, units.Affine | Scale) or isinstance(activation, Rectifier)


def lifts(items: Items) -> list[int]:
    """The places of the instructions, outside loops, at which ordinary arrays become wide."""
    return [k for k, item in enumerate(items) if isinstance(getattr(item, "step", 0), units.Lift)]


def activations(items: Items, records: Sequence[PyTree]) -> Iterator[tuple[Moments, Any]]:
    """Each activation, with the variances that the first pass recorded for it."""
    for item, record in zip(items, records, strict=True):
        if isinstance(item, Loop):
            yield from activations(item.body, record)
        elif isinstance(item.step, units.Activate):
            yield item.step.activation, record[0]
