"""Which axes of a value an array of weights runs along, as operations move it about.

An array's *spans* in a value hold a number for each of the value's axes: the length of the array's
own axis that lies there, or 1 where the array is only repeated. A slice keeps the whole length, and
a concatenation each part's own, so a fan-in does not depend on how a product is cut up or joined.
"""

from jaxgp.tracing.program import Operation

Spans = tuple[int, ...]

MOVES = ("reshape", "squeeze", "transpose", "convert_element_type", "copy", "broadcast_in_dim")
"""The operations that only change an array's form."""


def long_axes(spans: Spans) -> list[int]:
    return [axis for axis, length in enumerate(spans) if length > 1]


def moved(spans: Spans, operation: Operation, operand: int = 0) -> Spans:
    """The spans in an operation's result, given those in one of its operands."""
    name, params = operation.name, operation.params
    before, after = operation.shapes[0][operand], operation.shapes[1][0]
    axes = range(len(before))
    if name == "transpose":
        return tuple(spans[axis] for axis in params["permutation"])
    if name == "broadcast_in_dim":
        places = dict(zip(params["broadcast_dimensions"], axes, strict=True))
    elif name == "stack":
        places = {axis + (axis >= params["axis"]): axis for axis in axes}
    elif name in ("squeeze", "unstack", "reduce_sum"):
        gone = params.get("dimensions", params.get("axes", [params.get("axis")]))
        places = dict(enumerate(axis for axis in axes if axis not in gone))
    elif name == "reshape":
        old, new = long_axes(before), long_axes(after)
        if [before[axis] for axis in old] != [after[axis] for axis in new]:
            return after
        places = dict(zip(new, old, strict=True))
    elif len(before) in (0, len(after)):
        places = dict(enumerate(axes))
    else:
        return after
    return tuple(spans[places[axis]] if axis in places else 1 for axis in range(len(after)))


def summed_axes(product: Operation, side: int) -> list[int]:
    """The axes of one operand that a `dot_general` or a convolution sums over."""
    numbers = product.params["dimension_numbers"]
    if product.name == "dot_general":
        return list(numbers[0][side])
    return list(numbers[side][1:])


def multiplied(spans: Spans, product: Operation, side: int) -> Spans:
    """The spans in a product's result, given those in one of its operands."""
    numbers, rank = product.params["dimension_numbers"], len(product.shapes[1][0])
    if product.name != "dot_general":
        units = spans[numbers[side][0]]
        return tuple(units if axis == numbers[2][side] else 1 for axis in range(rank))
    summed, shared = numbers[0][side], numbers[1][side]
    free = [length for axis, length in enumerate(spans) if axis not in (*summed, *shared)]
    others = [1] * (rank - len(shared) - len(free))
    return (*(spans[axis] for axis in shared), *(others + free if side else free + others))
