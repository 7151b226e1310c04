"""A GP's prior mean."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import InputError
from jaxgp.likelihoods.base import without_ones
from jaxgp.pytrees import PyTree, owned, pytree, row_count, take_rows
from jaxgp.tracing.snapshot import ChangedFunctionError, Snapshot


@pytree
class PriorMean:
    """A constant, (1, c), plus any function of the user's."""

    constant: Array
    fn: Partial | None = None

    @classmethod
    def create(cls, mean: Any, x: PyTree, shape: tuple[int, ...], dtype: Any) -> "PriorMean":
        """From `condition`'s argument, for outputs of that shape."""
        zeros = jnp.zeros((1, math.prod(shape)), dtype)
        if callable(mean):
            fn = checks.cast(owned(mean if isinstance(mean, Partial) else Partial(mean)), dtype)
            made = cls(zeros, fn).pinned(x, shape)
            checks.require_finite("mean(x)", _values(made, x))
            return made
        checks.require_finite("mean", mean := checks.as_array("mean", mean))
        if without_ones(mean.shape) not in ((), without_ones(shape)):
            raise InputError(
                f"mean must be one number, one for each of an example's outputs {shape}, or a "
                f"function of x, but has shape {mean.shape}."
            )
        return cls(zeros + checks.as_reals(mean, dtype).reshape(1, -1))

    def pinned(self, x: PyTree, shape: tuple[int, ...]) -> "PriorMean":
        """With its function pinned to its graph on inputs like x."""
        if (fn := self.fn) is None:
            return self
        rows = 2 + (2 in shape)  # which no axis of the outputs can be mistaken for
        batch = take_rows(x, jnp.zeros(rows, int))
        try:
            snapshot = Snapshot.of(fn.func).pinned(*fn.args, batch, **fn.keywords)
        except ChangedFunctionError:
            raise
        except Exception as error:  # the user's code
            raise InputError(
                f"mean(x) failed for x of shape {jax.tree.map(jnp.shape, x)}. It must take a batch "
                f"of any size, and use jax.numpy. {type(error).__name__}: {error}"
            ) from error
        given = [snapshot.program.shape(result) for result in snapshot.program.results]
        if [without_ones(one) for one in given] not in ([(rows,)], [without_ones((rows, *shape))]):
            raise InputError(
                f"mean(x) must give each row one number, or an array of shape {shape}, but for "
                f"{rows} rows it gave {given}."
            )
        return replace(self, fn=Partial(snapshot, *fn.args, **fn.keywords))

    def __call__(self, x: PyTree) -> Array:
        """(n, c)."""
        rows, constant = row_count(x), self.constant
        if self.fn is None:
            return jnp.broadcast_to(constant, (rows, constant.size))
        return constant + jnp.reshape(self.fn(x), (rows, -1)).astype(constant.dtype)


_values = compiled(PriorMean.__call__)
