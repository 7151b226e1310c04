"""Inputs that say which outputs are wanted, and carry what frozen layers have made of them."""

from dataclasses import field, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp import checks
from jaxgp.linalg.factor import einsum
from jaxgp.pytrees import PyTree, pytree

MANY_OUTPUTS = 256
"""Beyond this many, outputs are taken a few at a time, so that no c × c array is made."""

OUTPUTS_A_TURN = 32


@pytree
class View:
    """A batch x, which a `Network` and all that is built on one take in the place of x itself.

    Attributes:
        outputs: The k outputs that each row has here: their numbers (n, k), or weights (n, c, k)
            with which to combine them. None for all. A number out of range gives zero.
        known: The values that the frozen start of the network hands to the rest.
    """

    x: PyTree
    outputs: Array | None = None
    known: tuple[Array, ...] | None = field(default=None, metadata={"saved": False})

    @classmethod
    def of(cls, x: PyTree, outputs: Array | None = None) -> "View":
        view = x if isinstance(x, View) else View(x)
        return view if outputs is None else replace(view, outputs=outputs)

    def chosen(self, f: Array) -> Array:
        """(n, k), from all the (n, c) outputs."""
        if self.outputs is None:
            return f
        if checks.is_floating(self.outputs):
            return einsum("nc,nck->nk", f, self.outputs)
        return jnp.take_along_axis(f, self.outputs, 1, fill_value=0)

    def cotangents(self, f: Array) -> Array:
        """(k, c), for a view of one row whose outputs are f, (c,)."""
        if self.outputs is None:
            return jnp.eye(len(f), dtype=f.dtype)
        if checks.is_floating(self.outputs):
            return self.outputs[0].T
        return jax.nn.one_hot(self.outputs[0], len(f), dtype=f.dtype)


def plain(x: PyTree) -> PyTree:
    """The inputs as the user's function takes them."""
    return x.x if isinstance(x, View) else x
