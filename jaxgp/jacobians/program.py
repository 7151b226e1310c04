"""A traced function as a flat list of operations that can be searched and run again.

This is the only module that touches JAX's intermediate representation, and the only one that
imports `jax.extend`. If a JAX release changes that representation, the repair belongs here.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxgp.jacobians.windows import faster_form

# Calls that mean nothing to differentiation. Those with a rule of their own stay whole.
_CALLS = frozenset({"jit", "pjit", "closed_call", "core_call"})
_TRANSPARENT = _CALLS | {"checkpoint", "remat", "remat2"}
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "integer_pow", "square"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "erf", "erfc", "sqrt"),
    *("eq", "ne", "ge", "gt", "le", "lt", "select_n", "convert_element_type", "add_any"),
    *("custom_jvp_call", *_TRANSPARENT),  # if what they call is
}


class Operation(NamedTuple):
    """One primitive, with its operands and results as value numbers."""

    equation: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def __call__(self, *operands: Any) -> Sequence[Array]:
        if faster_fn := self.faster_form():
            return [faster_fn(*operands)]
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return result if primitive.multiple_results else [result]

    def faster_form(self) -> Callable[..., Array] | None:
        shapes = [getattr(var.aval, "shape", ()) for var in self.equation.invars]
        faster_fn = faster_form(self.name, shapes, self.params)
        return faster_fn if faster_fn and self.size() else None

    def is_elementwise(self) -> bool:
        """Whether it is known never to mix the elements of its operands, nor of their tangents."""
        if self.name != "custom_jvp_call":
            return _is_elementwise(self.equation)
        avals = [var.aval for var in self.equation.invars]
        if not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in avals):
            return False
        derivative = jax.make_jaxpr(lambda *values: jax.jvp(self.__call__, values, values))(*avals)
        return all(map(_is_elementwise, _open(derivative).eqns))

    def size(self) -> int:
        """The array elements that it makes, those of any loop or call inside included."""
        return _size(self.equation)


class Program:
    """`fn(*arguments)`, with nested calls inlined and dead code dropped.

    Values are numbered; the first numbers belong to the leaves of the arguments, in order.
    """

    def __init__(
        self, fn: Callable[..., Array], *arguments: Any, inlined: frozenset[str] = _TRANSPARENT
    ) -> None:
        traced = jax.make_jaxpr(fn)(*arguments)
        self._inlined = inlined
        self.avals: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.operations: list[Operation] = []
        (self.result,) = self._inline(traced, [self._number(aval) for aval in traced.in_avals])
        self._drop_dead_code()
        self.uses: dict[int, list[Operation | None]] = defaultdict(list, {self.result: [None]})
        for operation in self.operations:
            for value in operation.inputs:
                self.uses[value].append(operation)

    def shape(self, value: int) -> tuple[int, ...]:
        return self.avals[value].shape

    def only_use(self, value: int) -> Operation | None:
        return self.uses[value][0] if len(self.uses[value]) == 1 else None

    def downstream(self, sources: Sequence[int]) -> set[int]:
        """The values that depend on `sources`."""
        reached = set(sources)
        for operation in self.operations:
            if reached.intersection(operation.inputs):
                reached.update(operation.outputs)
        return reached

    def run(self, arguments: Sequence[Array], nudges: dict[int, Array]) -> dict[int, Array]:
        """Every value, with `nudges` added to those that it names."""
        values = self.constants | dict(enumerate(arguments))
        for operation in self.operations:
            results = operation(*(values[value] for value in operation.inputs))
            for value, result in zip(operation.outputs, results, strict=True):
                values[value] = result + nudges[value] if value in nudges else result
        return values

    def _number(self, aval: Any, constant: Any = None) -> int:
        self.avals.append(aval)
        if constant is not None:
            self.constants[len(self.avals) - 1] = constant
        return len(self.avals) - 1

    def _inline(self, traced: Any, arguments: Sequence[int]) -> list[int]:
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
                outputs = self._inline(body, inputs)
            else:
                outputs = [self._number(var.aval) for var in equation.outvars]
                self.operations.append(Operation(equation, inputs, tuple(outputs)))
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _drop_dead_code(self) -> None:
        needed, live = {self.result}, []
        for operation in reversed(self.operations):
            if operation.equation.effects or needed.intersection(operation.outputs):
                needed.update(operation.inputs)
                live.append(operation)
        self.operations = live[::-1]


def run_quickly(fn: Callable[..., Array], *arguments: Any) -> Array:
    """`fn(*arguments)` with its slow operations replaced. A jitted `fn` is traced only once."""
    program = Program(fn, *arguments, inlined=_CALLS)  # a checkpoint must keep saving memory
    if not any(operation.faster_form() for operation in program.operations):
        return fn(*arguments)
    return program.run(jax.tree.leaves(arguments), {})[program.result]


def _open(traced: Any) -> Any:
    """JAX 0.10 wraps a jaxpr together with its constants; later releases have one type."""
    return traced if isinstance(traced, core.Jaxpr) else traced.jaxpr


def _inner(equation: Any) -> Iterator[Any]:
    """The equations of any loop or call that this one makes."""
    bodies = (_open(body).eqns for body in core.jaxprs_in_params(equation.params))
    return itertools.chain.from_iterable(bodies)


def _is_elementwise(equation: Any) -> bool:
    if all(getattr(var.aval, "shape", None) == () for var in equation.invars):
        return True  # a constant being made
    return equation.primitive.name in _ELEMENTWISE and all(map(_is_elementwise, _inner(equation)))


def _size(equation: Any) -> int:
    inner = sum(map(_size, _inner(equation))) * equation.params.get("length", 1)
    return max(inner, sum(getattr(var.aval, "size", 0) for var in equation.outvars))
