"""A prior precision, or learning rates, matched to the arrays of a model that has been read."""

import jax
import numpy as np
from jax.tree_util import keystr

from jaxgp.errors import InputError
from jaxgp.jacobians.weights import spread
from jaxgp.kernels.infinite.architecture import Reading
from jaxgp.kernels.infinite.nodes import NoLimitError
from jaxgp.pytrees import PyTree, is_traced


def shapes_of(reading: Reading) -> PyTree:
    return jax.tree.map(lambda one: jax.ShapeDtypeStruct(one.shape, np.float32), reading.summaries)


def places(name: str, prefix: PyTree, reading: Reading) -> tuple[int, ...]:
    """For each array that is drawn, the leaf of `prefix` that it takes."""
    if prefix is None:
        return ()
    values, structure = jax.tree.flatten(prefix)
    if any(map(np.ndim, values)):
        raise InputError(f"For a limit, {name} must hold one number for each array of weights.")
    numbered = spread(name, jax.tree.unflatten(structure, range(len(values))), shapes_of(reading))
    numbers = jax.tree.leaves(numbered)
    return tuple(numbers[role.leaf] for role in reading.roles)


def require_limit(prior_precision: PyTree, reading: Reading) -> None:
    """Refuse a prior under which the finite kernel does not tend to the graph's limit."""
    precisions = jax.tree.leaves(spread("prior_precision", prior_precision, shapes_of(reading)))
    roles = {role.leaf: role for role in reading.roles}
    for leaf, (path, summary) in enumerate(jax.tree.leaves_with_path(reading.summaries)):
        if is_traced(precisions[leaf], summary.value) or leaf in reading.unused:
            continue
        frozen, what = np.isinf(precisions[leaf]).all(), f"params{keystr(path)} under this prior"
        if leaf not in roles and not frozen:
            raise NoLimitError(
                what,
                "it starts at a fixed value, as a normalisation layer's scale does, and needs an "
                "infinite prior_precision, which matching_precision gives it",
            )
        if leaf in roles and frozen and summary.value != 0:
            raise NoLimitError(
                what,
                "it is frozen at values that are not zero. Give it the precision that it is drawn "
                "with, and learning_rates of zero",
            )
