"""The operations in each row's matrix products, from which its share of the machine follows.

A symmetric product counts one triangle, and a Jacobian is never multiplied out for a dense layer.
"""

import math
from typing import NamedTuple

from rows import LENET_POSITIONS, PRETRAINED, Row


class Layer(NamedTuple):
    positions: int
    inputs: int
    units: int

    @property
    def weights(self) -> int:
        return self.inputs * self.units


def product_operations(row: Row) -> float | None:
    """None for work that is not mainly products, and for pretrained models."""
    if row.use or row.network in ("flatten", "global_avg", "myrtle", *PRETRAINED):
        return None
    if row.network in ("relu", "tanh"):
        return row.n**2 * 784
    positions = LENET_POSITIONS if row.network == "lenet" else [1] * len(row.shapes())
    layers = [
        Layer(t, math.prod(shape[:-1]), shape[-1])
        for t, shape in zip(positions, row.shapes(), strict=True)
    ]
    n, m, c = row.n, row.m, layers[-1].units
    passes = 2 * sum(t * i * o * (1 + c * (k > 0)) for k, (t, i, o) in enumerate(layers))
    per_example = 2 * sum(c * t * i * o for t, i, o in layers if t > 1)  # convolutions' gradients
    if row.work == "blocks":
        return n * (passes + per_example) + n**2 * _pair(layers)
    if row.work == "function":
        kernel = (n + m) * passes + (n**2 + 2 * n * m) * _pair(layers)
        return kernel + (n * c) ** 3 / 3 + (n * c) ** 2 * m * c
    p = sum(layer.weights + layer.units for layer in layers)
    return (n + m) * (passes + p**2) + 2 * p**3 / 3  # H, its two factors, and the predictions


def _pair(layers: list[Layer]) -> int:
    """The multiplications in the blocks of two points."""
    *hidden, last = layers  # the last layer's factor is the identity, and needs no product
    lengths = [layer.weights if layer.positions > 1 else layer.units for layer in hidden]
    inputs = sum(layer.inputs for layer in layers if layer.positions == 1)
    return inputs + last.units**2 * sum(lengths)
