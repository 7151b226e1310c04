"""A traced function as a flat list of operations that can be searched and run again.

This is the only module that touches JAX's intermediate representation, and the only one that
imports `jax.extend`. If a JAX release changes that representation, the repair belongs here.
"""

import copy
import enum
import functools
import hashlib
import itertools
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxgp.pytrees import array_digest
from jaxgp.tracing.windows import faster_form

LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)
"""The folders of this environment's libraries."""

Place = tuple[int, ...]
"""A value's number, after that of the first result of each loop that it lies in."""

RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# Calls that mean nothing to differentiation. Those with a rule of their own stay whole.
_CALLS = frozenset({"jit", "pjit", "closed_call", "core_call"})
_TRANSPARENT = _CALLS | {"checkpoint", "remat", "remat2"}
# Settings that say where or under what name an operation runs, and not what it computes.
_PLACEMENT = {"name", "sharding", "out_sharding", "in_shardings", "out_shardings", "ctx_mesh"}
ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "integer_pow", "square"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "erf", "erfc", "sqrt"),
    *("eq", "ne", "ge", "gt", "le", "lt", "select_n", "convert_element_type", "add_any"),
    *("custom_jvp_call", *_TRANSPARENT),  # if what they call is
}


@functools.lru_cache(maxsize=256)
def is_installed(file: str) -> bool:
    """Whether a file is a library's, in this environment or another, as with `pip --user`."""
    path = Path(file)
    packaged = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return packaged or any(map(path.is_relative_to, LIBRARIES))


class Operation(NamedTuple):
    """One primitive in a `Program`, with its operands and results as the numbers of values.

    Calling it on arrays computes its results, in a faster form where `windows.py` has one.
    """

    equation: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    callers: tuple[Any, ...] = ()  #: the equations of the calls that it lies in, innermost first

    @property
    def name(self) -> str:
        """The name of its primitive, such as "dot_general"."""
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        """The primitive's settings, such as a product's axes."""
        return self.equation.params

    @property
    def shapes(self) -> tuple[list[tuple[int, ...]], ...]:
        """The shapes of its operands, and the shapes of its results."""
        sides = self.equation.invars, self.equation.outvars
        return tuple([getattr(var.aval, "shape", ()) for var in side] for side in sides)

    @property
    def types(self) -> tuple[list[Any], ...]:
        """The dtypes of its operands, and the dtypes of its results."""
        sides = self.equation.invars, self.equation.outvars
        return tuple([var.aval.dtype for var in side] for side in sides)

    def __str__(self) -> str:
        """Its name, the library function that it is part of, and the user's line that led to it."""
        traces = (one.source_info.traceback for one in (self.equation, *self.callers))
        frames = [frame for trace in traces for frame in getattr(trace, "frames", [])]
        outer = [f for f in frames if not f.file_name.startswith(str(Path(jax.__file__).parent))]
        user = next((f for f in outer if not is_installed(f.file_name)), None)
        named = self.params["call_jaxpr"].debug_info.func_name if self.name in RULES else self.name
        text = f"`{named}`"
        if outer and outer[0] is not user:
            *_, called = itertools.takewhile(lambda f: f.file_name == outer[0].file_name, outer)
            text += f" in {called.function_name}"
        return f"{text} at {user.file_name}:{user.line_num}" if user else text

    def digest(self) -> str:
        """A hash of what it computes, on operands of its own shapes and types."""
        settings = {k: _outline(v) for k, v in self.params.items() if k not in _PLACEMENT}
        text = repr((self.name, settings, self.shapes, self.types))
        return hashlib.sha256(text.encode()).hexdigest()

    def bodies(self, inlined: frozenset[str] = frozenset()) -> list["Program"]:
        """What a loop repeats, a conditional chooses among, or a call with a rule computes.

        Each takes this operation's last operands as its arguments, and gives its results.
        """
        name = {"scan": "jaxpr", "while": "body_jaxpr"}.get(self.name, "call_jaxpr")
        graphs = self.params.get("branches", [self.params[name]] if name in self.params else [])
        callers = (self.equation, *self.callers)
        return [Program(one, inlined=_TRANSPARENT | inlined, callers=callers) for one in graphs]

    def scan_counts(self) -> tuple[int, int]:
        """How many of a scan's first operands are fixed, and how many after them are carried."""
        body = _open(self.params["jaxpr"])
        whole, carried = (
            sum(var.aval.shape == shape for var, shape in zip(inner, outer, strict=True))
            for inner, outer in zip((body.invars, body.outvars), self.shapes, strict=True)
        )
        return whole - carried, carried

    def slopes(self, operands: Sequence[int]) -> "Program":
        """For an elementwise call with a rule, the program of its slope in each of `operands`."""

        def slopes_fn(*values: Array) -> Any:
            def fn(*moved: Array) -> Array:
                changed = dict(enumerate(values)) | dict(zip(operands, moved, strict=True))
                return self(*changed.values())[0]

            result, pull_fn = jax.vjp(fn, *(values[k] for k in operands))
            return pull_fn(jnp.ones_like(result))

        avals = [var.aval for var in self.equation.invars]
        return Program(slopes_fn, *avals, inlined=_TRANSPARENT | RULES)

    def nested(self) -> list["Operation"]:
        """The operations directly inside any loop or call that this one makes, unnumbered."""
        bodies = core.jaxprs_in_params(self.params)
        return [Operation(equation, (), ()) for body in bodies for equation in _open(body).eqns]

    def __call__(self, *operands: Any, looped: bool = False) -> Sequence[Array]:
        if faster_fn := self.faster_form(looped):
            return [faster_fn(*operands)]
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return result if primitive.multiple_results else [result]

    def faster_form(self, looped: bool = False) -> Callable[..., Array] | None:
        """An equal function that runs faster here, if there is one: see `windows.faster_form`."""
        faster_fn = faster_form(self.name, self.shapes[0], self.params, looped)
        return faster_fn if faster_fn and self.size() else None

    def is_elementwise(self) -> bool:
        """Whether it is known never to mix the elements of its operands, nor of their tangents."""
        if self.name != "custom_jvp_call":
            return _is_elementwise(self)
        avals = [var.aval for var in self.equation.invars]
        if not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in avals):
            return False
        derivative = Program(lambda *values: jax.jvp(self.__call__, values, values), *avals)
        return all(map(_is_elementwise, derivative.operations))

    def size(self) -> int:
        """The array elements that it makes, those of any loop or call inside included."""
        inner = sum(one.size() for one in self.nested()) * self.params.get("length", 1)
        return max(inner, sum(getattr(var.aval, "size", 0) for var in self.equation.outvars))


def walk(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Each operation, followed by those inside its loops and calls, at every depth."""
    for operation in operations:
        yield operation
        yield from walk(operation.nested())


class Program:
    """`fn(*arguments)`, with nested calls inlined and dead code dropped. `fn` may be a jaxpr.

    Every array in it is a value with a number. The first numbers belong to the leaves of the
    arguments, in order. Loops, conditionals and calls with a derivative rule stay single
    operations, whose `bodies` are programs of their own.

    Attributes:
        arguments: How many leaves the arguments have.
        avals: The shape and type of each value.
        constants: The arrays and numbers that the function closes over, by their values' numbers.
        operations: Those that lead to the results, in the order that they run.
        results: The values that it returns.
        uses: For each value, the operations that read it, with None if it is returned.
    """

    def __init__(
        self, fn: Any, *arguments: Any, inlined: frozenset[str] = _TRANSPARENT, callers: Any = ()
    ) -> None:
        self._traced = traced = fn if hasattr(fn, "eqns") else jax.make_jaxpr(fn)(*arguments)
        self.arguments = len(traced.in_avals)
        self._inlined = inlined
        self._bodies: dict[int, Program] = {}
        self.avals: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.operations: list[Operation] = []
        self.results = self._inline(
            traced, [self._number(aval) for aval in traced.in_avals], callers
        )
        self.traced_operations = self.operations  #: dead code too
        self.operations = self.leading_to(self.results)
        self.uses: dict[int, list[Operation | None]] = defaultdict(list)
        self.uses.update({result: [None] for result in self.results})
        for operation in self.operations:
            for value in operation.inputs:
                self.uses[value].append(operation)

    @property
    def result(self) -> int:
        """The value that it returns, if there is only one."""
        (result,) = self.results
        return result

    def digest(self) -> str:
        """A hash of the operations and their constants, which is the same in every process."""
        return hashlib.sha256(repr(_outline(self._traced)).encode()).hexdigest()

    def maker(self, value: int) -> Operation | None:
        """The operation that gives `value`, or None for an argument or a constant."""
        return next((op for op in reversed(self.operations) if value in op.outputs), None)

    def shape(self, value: int) -> tuple[int, ...]:
        return self.avals[value].shape

    def downstream(self, sources: Sequence[int]) -> set[int]:
        """The values that depend on `sources`."""
        reached = set(sources)
        for operation in self.operations:
            if reached.intersection(operation.inputs):
                reached.update(operation.outputs)
        return reached

    def body(self, loop: Operation) -> "Program":
        """The program that one of its scans repeats. The same object is given each time."""
        if loop.outputs[0] not in self._bodies:
            (self._bodies[loop.outputs[0]],) = loop.bodies()
        return self._bodies[loop.outputs[0]]

    def only(self, operations: list[Operation], known: dict[int, Array]) -> "Program":
        """A program of just those `operations`, given the `known` values that the others make."""
        part = copy.copy(self)
        part.operations, part.constants = operations, self.constants | known
        return part

    def run(
        self,
        arguments: Sequence[Any],
        nudges: dict[Place, Array],
        wanted: Collection[Place],
        looped: bool = False,
    ) -> dict[Place, Array]:
        """Run it on the leaves of its arguments, and give the values at the `wanted` places.

        Each of the `nudges` is added to the value at its place. So the derivative in a nudge of
        zeros is the derivative in that value, which is how a layer's units are differentiated. A
        nudge or a wanted value has a leading axis of turns for each loop that it lies in. `looped`
        is as in `windows.faster_form`.
        """
        values, inner = self.constants | dict(enumerate(arguments)), {}
        loops = {place[0] for place in (*nudges, *wanted) if len(place) > 1}
        for operation in self.operations:
            operands = [values[value] for value in operation.inputs]
            if loops.intersection(operation.outputs[:1]):
                results, found = self._scan(operation, operands, nudges, wanted)
                inner.update(found)
            else:
                results = operation(*operands, looped=looped)
            for value, result in zip(operation.outputs, results, strict=True):
                values[value] = result + nudges[value,] if (value,) in nudges else result
        return inner | {place: values[place[0]] for place in wanted if len(place) == 1}

    def evaluate(self, arguments: Any, wanted: Sequence[int], looped: bool = False) -> list[Array]:
        """The `wanted` values for a pytree of arguments, from only the operations they need."""
        part, places = self.only(self.leading_to(wanted), {}), [(value,) for value in wanted]
        values = part.run(jax.tree.leaves(arguments), {}, places, looped)
        return [values[place] for place in places]

    def _scan(
        self, loop: Operation, operands: list[Any], nudges: dict[Place, Array], wanted: Any
    ) -> tuple[Sequence[Array], dict[Place, Array]]:
        """`run` for a loop with places inside it: its results, and the values wanted there."""
        body, (fixed, carried), head = self.body(loop), loop.scan_counts(), loop.outputs[:1]
        is_inside = lambda place: len(place) > 1 and place[:1] == head
        within = [place[1:] for place in wanted if is_inside(place)]
        returned = [(value,) for value in body.results]

        def turn_fn(state: list[Array], row: Any) -> Any:
            arguments = [*operands[:fixed], *state, *row[0]]
            values = body.run(arguments, row[1], [*within, *returned], looped=True)
            results = [values[place] for place in returned]
            return results[:carried], (results[carried:], {head + p: values[p] for p in within})

        own = {place[1:]: nudge for place, nudge in nudges.items() if is_inside(place)}
        state, (stacked, found) = jax.lax.scan(
            turn_fn,
            operands[fixed : fixed + carried],
            (operands[fixed + carried :], own),
            **{name: loop.params[name] for name in ("length", "reverse", "unroll")},
        )
        return [*state, *stacked], found

    def _number(self, aval: Any, constant: Any = None) -> int:
        """Give a new value its number."""
        self.avals.append(aval)
        if constant is not None:
            self.constants[len(self.avals) - 1] = constant
        return len(self.avals) - 1

    def _inline(self, traced: Any, arguments: Sequence[int], callers: Any) -> list[int]:
        """Append the operations of a jaxpr that reads those values, and give those it returns."""
        jaxpr = _open(traced)
        numbers = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
            numbers[var] = self._number(var.aval, constant)

        def read(var: Any) -> int:
            return (
                self._number(var.aval, var.val) if isinstance(var, core.Literal) else numbers[var]
            )

        for equation in jaxpr.eqns:
            inputs = tuple(map(read, equation.invars))
            body = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
            if equation.primitive.name in self._inlined and body is not None:
                outputs = self._inline(body, inputs, (equation, *callers))
            else:
                outputs = [self._number(var.aval) for var in equation.outvars]
                self.operations.append(Operation(equation, inputs, tuple(outputs), callers))
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def leading_to(self, values: Sequence[int]) -> list[Operation]:
        """The operations that `values` depend on, and any with side effects, in order."""
        needed, live = set(values), []
        for operation in reversed(self.operations):
            if operation.equation.effects or needed.intersection(operation.outputs):
                needed.update(operation.inputs)
                live.append(operation)
        return live[::-1]


def run_quickly(fn: Callable[..., Array], *arguments: Any) -> Array:
    """`fn(*arguments)` with its slow operations replaced. A jitted `fn` is traced only once."""
    program = Program(fn, *arguments, inlined=_CALLS)  # a checkpoint must keep saving memory
    if not any(operation.faster_form() for operation in program.operations):
        return fn(*arguments)
    return program.evaluate(arguments, [program.result])[0]


def _outline(value: Any) -> Any:
    """A graph, or one of an operation's settings, as plain data. Opaque objects are left out."""
    if hasattr(value, "eqns"):
        jaxpr = _open(value)
        numbers = {var: at for at, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def read(var: Any) -> Any:
            return array_digest(var.val) if isinstance(var, core.Literal) else numbers[var]

        steps: list[Any] = [_outline(getattr(value, "consts", ()))]
        for equation in jaxpr.eqns:
            settings = {k: _outline(v) for k, v in equation.params.items() if k not in _PLACEMENT}
            steps.append((equation.primitive.name, settings, list(map(read, equation.invars))))
            numbers.update({var: (len(steps), at) for at, var in enumerate(equation.outvars)})
        return steps, list(map(read, jaxpr.outvars))
    if isinstance(value, int | float | str | enum.Enum | np.dtype | np.generic):
        return str(value)
    if isinstance(value, tuple | list):
        return list(map(_outline, value))
    return array_digest(value) if hasattr(value, "__array__") else None


def _open(traced: Any) -> Any:
    """JAX 0.10 wraps a jaxpr together with its constants; later releases have one type."""
    return traced if isinstance(traced, core.Jaxpr) else traced.jaxpr


def _is_elementwise(operation: Operation) -> bool:
    """Whether it, and all that it calls, is among the primitives that work element by element."""
    if not any(operation.shapes[0]):
        return True  # only scalars go in, as when a constant is made
    return operation.name in ELEMENTWISE and all(map(_is_elementwise, operation.nested()))
