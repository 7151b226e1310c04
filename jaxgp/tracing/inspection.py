"""What a network's graph shows that its outputs on a few examples may hide.

Kernels need each example's outputs to depend on that example alone. `keeps_rows_apart` proves that
of plain networks. In others, `batch_dependence` finds operations that surely break the rule, and
`mixing_operation` those that may, which `jacobians/network.py` then puts to a trial. `final_link`
finds a closing softmax or the like, which a likelihood would apply a second time.
"""

import math
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxgp.pytrees import array_digest, is_traced
from jaxgp.tracing.discovery import PRODUCTS
from jaxgp.tracing.program import ELEMENTWISE, Operation, Program, walk

BATCH = 37
"""The rows with which a network is traced. Few layers have a multiple of this prime as a size."""

_ALONG_AN_AXIS = ("cum", "sort", "rev", "reduce_window")
_PASSING_ON = (
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "copy"),
    *("slice", "dynamic_slice", "gather", "max", "min"),
)
_BY_ROW = ELEMENTWISE | {"dot_general", "reduce_sum", "transpose", "squeeze", "split", "unstack"}


def keeps_rows_apart(many: Program, one: Program) -> bool:
    """Whether the graphs for `BATCH` rows and for one show that each row is surely treated alone.

    They must differ only in the first axis of some values, along which no operation works.
    """
    outline = lambda program: (
        [(operation.name, operation.inputs) for operation in program.operations],
        {value: array_digest(constant) for value, constant in program.constants.items()},
        [(aval.shape[1:], aval.dtype) for aval in program.avals],
        program.results,
    )

    def by_row(operation: Operation, alone: Operation) -> bool:
        name, params = operation.name, operation.params
        of_rows = lambda values: [many.shape(value) != one.shape(value) for value in values]
        read, made = of_rows(operation.inputs), of_rows(operation.outputs)
        sizes = {(many.shape(v)[:1], one.shape(v)[:1]) for v in operation.outputs}
        if any(read + made) and sizes != {((BATCH,), (1,))}:
            return False
        if name == "custom_jvp_call":
            return keeps_rows_apart(operation.bodies()[0], alone.bodies()[0])
        if name in ("reshape", "slice", "broadcast_in_dim"):  # whose settings hold the shapes
            return (name == "broadcast_in_dim" or read == made) and not params.get("dimensions")
        if name == "conv_general_dilated":
            plain = params["dimension_numbers"][0][0] == 0 and not read[1]
        elif name in ("reduce_window_max", "reduce_window_sum"):
            plain = params["window_dimensions"][0] == 1 and not any(params["padding"][0])
        else:
            plain = name in _BY_ROW
        return plain and params == alone.params

    return outline(many) == outline(one) and all(map(by_row, many.operations, one.operations))


def batch_dependence(many: Program, few: Program) -> str | None:
    """The operation that makes one example's outputs depend on its batch, in words, or None.

    `many` and `few` are the graphs of one network for `BATCH` rows and for fewer. Whatever differs
    between them comes from the batch: the length of a sum over its rows, or a number made from its
    size. That is found however small its effect on the outputs.
    """
    steps, others = list(_live(many, many.results)), list(_live(few, few.results))
    spans = {(operation.name, _span(operation)) for _, operation in others}
    for program, operation in steps:
        span = _span(operation)
        if span % BATCH or (operation.name, span) in spans:
            continue
        # With a second axis of rows, a mask may pick out each row's own. A maximum may only
        # steady a softmax, or feed an assertion. Those are left to a trial.
        masked = any(shape and math.prod(shape) % BATCH**2 == 0 for shape in operation.shapes[0])
        if not masked and not (operation.name == "reduce_max" and _may_cancel(program, operation)):
            return str(operation)
    ours, theirs = _numbers(steps), _numbers(others)
    changed = (
        use for value, use in (ours | theirs).items() if (value in ours) != (value in theirs)
    )
    return next((f"{use}, which uses the number of rows" for use in changed if use), None)


def _live(program: Program, results: Iterable[int]) -> Iterator[tuple[Program, Operation]]:
    """The operations that surely lead to `results`, with those inside loops and calls, in order."""
    needed, steps = set(results), list[tuple[Program, Operation]]()
    for operation in reversed(program.operations):
        if used := [k for k, value in enumerate(operation.outputs) if value in needed]:
            needed.update(operation.inputs)
            steps.append((program, operation))
            for body in () if operation.name == "cond" else operation.bodies():
                steps += reversed(list(_live(body, [body.results[k] for k in used])))
    return reversed(steps)


def _span(operation: Operation) -> int:
    """How many floating values it sums, compares or reorders for each result; else 1."""
    name, params = operation.name, operation.params
    if name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif name.startswith(("reduce_", "cum", "sort", "rev")):
        axes = params.get("axes", params.get("dimensions", ()))
        axes = (*axes, *(params[key] for key in ("axis", "dimension") if key in params))
    else:
        return 1
    floating = jnp.issubdtype(operation.types[0][0], jnp.floating)
    return math.prod(operation.shapes[0][0][axis] for axis in axes) if floating else 1


def _may_cancel(program: Program, maximum: Operation) -> bool:
    """Whether a maximum over the batch may have no effect on the outputs.

    That is so if it is only compared with something, as in an assertion, or if it goes on to an
    exponential, as when it is subtracted to steady a softmax.
    """
    readers = {one.name for one in program.operations if maximum.outputs[0] in one.inputs}
    reached = program.downstream(maximum.outputs)
    later = (one for one in program.operations if reached.intersection(one.inputs))
    feeds_exp = any(one.name == "exp" for one in walk(later))
    return feeds_exp or (bool(readers) and readers <= {"gt", "ge", "lt", "le"})


def _numbers(steps: list[tuple[Program, Operation]]) -> dict[str, Operation | None]:
    """Each constant number, with an operation that makes a floating value of it if one does.

    Whole numbers alone say nothing, since an index or a loop's bound may well be the batch's size.
    """
    numbers: dict[str, Operation | None] = {}
    for program, operation in steps:
        for constant in (program.constants.get(value) for value in operation.inputs):
            if constant is None or np.shape(constant) or is_traced(constant):
                continue
            if jnp.issubdtype(kind := jax.typeof(constant).dtype, jnp.number):
                converted = operation.name == "convert_element_type"
                real = jnp.issubdtype(operation.types[1][0] if converted else kind, jnp.floating)
                text = str(np.asarray(constant, complex))
                numbers[text] = numbers.get(text) or (operation if real else None)
    return numbers


def mixing_operation(program: Program, rows: int = BATCH) -> Operation | None:
    """The first operation that may let one example affect another, in a graph of so many `rows`.

    It is only a suspect. A maximum over the batch that steadies a softmax, say, cancels again.
    """
    return next((one for one in walk(program.operations) if _may_mix(one, rows)), None)


def _may_mix(operation: Operation, rows: int) -> bool:
    """Whether it works along an axis of examples, or changes how many such axes there are.

    An axis counts as one of examples if its length is a multiple of `rows`.
    """

    def batch_axes(shape: tuple[int, ...]) -> set[int]:
        return {axis for axis, size in enumerate(shape) if size and size % rows == 0}

    name, params = operation.name, operation.params
    operands, results = operation.shapes
    if name == "scan":  # a loop over the examples that carries something from one to the next
        return params["length"] % rows == 0 and operation.scan_counts()[1] > 0
    if name.startswith(_ALONG_AN_AXIS):
        window = params.get("window_dimensions", ())
        along = {params.get("axis"), params.get("dimension"), *params.get("dimensions", ())}
        return bool(batch_axes(operands[0]) & {*along, *(a for a, w in enumerate(window) if w > 1)})
    if name in ("broadcast_in_dim", "iota", "tile") or operation.nested():
        return False
    before, after = (
        max(map(len, map(batch_axes, side)), default=0) for side in (operands, results)
    )
    return before != after


def coarsest_rounding(program: Program) -> float:
    """The machine epsilon of the narrowest floating type that a product is taken in."""
    types = {t for one in walk(program.operations) if one.name in PRODUCTS for t in one.types[0]}
    floating = (t for t in types if jnp.issubdtype(t, jnp.floating))
    return max((float(jnp.finfo(t).eps) for t in floating), default=0.0)


def final_link(program: Program) -> str | None:
    """The function that the outputs last went through, if it is "sigmoid", "softmax" or "exp".

    They may since have been reshaped, picked from, joined, averaged, clipped or kept off zero.
    """
    varying = program.downstream(range(program.arguments))

    def maker(value: int, *also: str) -> Operation | None:
        """The operation that made `value`, looking back through those that only pass it on."""
        while (operation := program.maker(value)) and operation.name in (*_PASSING_ON, *also):
            sources = varying.intersection(operation.inputs)
            if len(sources) != 1:
                break
            (value,) = sources
        return operation

    def is_exp(value: int, *also: str) -> bool:
        return getattr(maker(value, *also), "name", None) == "exp"

    def is_tiny(value: int) -> bool:
        constant = program.constants.get(value)
        return constant is not None and not is_traced(constant) and np.max(np.abs(constant)) <= 1e-3

    def link_of(value: int) -> str | None:
        if (last := maker(value)) is None:
            return None
        if last.name in ("custom_jvp_call", "scan"):  # softmax, or lax.map
            return final_link(last.bodies()[0])
        if last.name == "concatenate" or (last.name == "add" and any(map(is_tiny, last.inputs))):
            return next(filter(None, map(link_of, varying.intersection(last.inputs))), None)
        if last.name != "div":
            return {"logistic": "sigmoid", "exp": "exp"}.get(last.name)
        above, below = last.inputs
        if below not in varying and (total := maker(above)) and total.name == "reduce_sum":
            return link_of(total.inputs[0])  # a mean
        if is_exp(below, "add") and (above not in varying or is_exp(above)):
            return "sigmoid"
        return "softmax" if is_exp(above) and is_exp(below, "add", "reduce_sum") else None

    return link_of(program.results[0]) if len(program.results) == 1 else None
