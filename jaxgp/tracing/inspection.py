"""What a network's graph shows that its outputs on a few examples may hide."""

import jax.numpy as jnp

from jaxgp.tracing.discovery import PRODUCTS
from jaxgp.tracing.program import Operation, Program

BATCH = 37
"""The rows with which a network is traced. Few layers have a multiple of this prime as a size."""

_ALONG_AN_AXIS = ("cum", "sort", "rev", "reduce_window")
_RESHAPING = ("reshape", "squeeze", "transpose", "convert_element_type", "copy")


def mixing_operation(program: Program, rows: int = BATCH) -> Operation | None:
    """The first operation that may let one example affect another, in a graph of so many `rows`.

    It is only a suspect. A maximum over the batch that steadies a softmax, say, cancels again.
    """
    for outer in program.operations:
        for operation in (outer, *outer.inner()):
            if _may_mix(operation, rows):
                return operation
    return None


def _may_mix(operation: Operation, rows: int) -> bool:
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
    if name in ("broadcast_in_dim", "iota", "tile") or any(operation.inner()):
        return False
    before, after = (
        max(map(len, map(batch_axes, side)), default=0) for side in (operands, results)
    )
    return before != after


def coarsest_rounding(program: Program) -> float:
    """The machine epsilon of the narrowest floating type that a product is taken in."""
    operations = (one for outer in program.operations for one in (outer, *outer.inner()))
    types = {dtype for one in operations if one.name in PRODUCTS for dtype in one.types[0]}
    return max(
        (float(jnp.finfo(t).eps) for t in types if jnp.issubdtype(t, jnp.floating)), default=0.0
    )


def final_link(program: Program) -> str | None:
    """The function that the outputs last went through, if it is "sigmoid", "softmax" or "exp"."""

    def maker(value: int, skipped: tuple[str, ...] = _RESHAPING) -> Operation | None:
        while (operation := program.maker(value)) and operation.name in skipped:
            value = next((v for v in operation.inputs if v not in program.constants), -1)
        return operation

    last = maker(program.results[0]) if len(program.results) == 1 else None
    if last is not None and last.name == "custom_jvp_call":  # as softmax is from JAX 0.12
        return final_link(last.bodies()[0])
    if last is None or last.name != "div":
        return last and {"logistic": "sigmoid", "exp": "exp"}.get(last.name)
    summing = (*_RESHAPING, "broadcast_in_dim", "reduce_sum", "add")
    below = maker(last.inputs[1], summing)
    if below is None or below.name != "exp":
        return None
    return "sigmoid" if last.inputs[0] in program.constants else "softmax"
