"""From the x, y and likelihood that a user passes with a network to checked observations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import jax
from jax.sharding import Mesh

from jaxgp import checks, frames, inputs
from jaxgp.errors import InputError
from jaxgp.jacobians.network import Network
from jaxgp.likelihoods import Heteroscedastic, Likelihood, require_likelihood
from jaxgp.linalg import sharding
from jaxgp.observations.batch import Batch
from jaxgp.observations.shards import Shards
from jaxgp.observations.stream import Stream, survey
from jaxgp.pytrees import first_row, row_count, take_rows

Observations: TypeAlias = Batch | Shards | Stream


def observe(
    network: Network, x: Any, y: Any, likelihood: Likelihood, weights: Any = None
) -> tuple[Network, Batch | Stream]:
    """The network in the floating type that it shares with the data, and the data, checked.

    With `y=None`, x is a re-iterable of (x, y). The inputs stay where they are until they are
    `placed`, as no one device may have room for them.
    """
    require_likelihood(likelihood)
    if y is None and weights is not None:
        raise InputError("weights is for arrays. Give batches their own, as (x, y, weights).")
    first, targets, sizes, shapes = survey(x) if y is None else (x, y, None, ())
    columns, first = frames.columns_of(first), inputs.training_inputs(first, targets)
    dtype = checks.common_dtype(network, first)
    example = checks.cast(first_row(first), dtype)
    network = checks.cast(network, dtype)
    network.compare_conversions(first)
    network = network.at(example)
    network.refuse_link(example, likelihood)
    if isinstance(likelihood, Heteroscedastic):
        outputs = jax.eval_shape(lambda one, x: one.apply_fn(one.params, x), network, example)
        if isinstance(outputs, Mapping):  # whose entries are joined in the order of their names
            raise InputError("Heteroscedastic takes a pair (means, log variances), not a dict.")
    shape, rows = network.output_shape(example), row_count(first)
    likelihood, targets = likelihood._prepare(targets, (rows, *shape), dtype, sum(sizes or [rows]))
    if sizes is None:
        return network, Batch(first, targets, likelihood, columns=columns).weighing(weights, dtype)
    stream = Stream(x, likelihood, first, network.output_shape, dtype, sizes, shapes, columns)
    for other, _ in shapes:
        inputs.require_alike({"another batch": first, "x": other}, stream.output_shape)
    return network, stream


def placed(data: Batch | Stream, dtype: Any, mesh: Mesh | None = None) -> Observations:
    """The data on the default device or, with a mesh, shared out over its devices."""
    mesh = None if mesh is None else sharding.flat_mesh(mesh)
    if isinstance(data, Stream):
        return replace(
            data, example=checks.cast(take_rows(data.example, slice(4)), dtype), mesh=mesh
        )
    if mesh is None:
        return replace(data, x=checks.cast(data.x, dtype))
    return Shards.create(data, mesh, dtype)


def stepping_for(data: Observations) -> Any:
    """The same rows, with the curvature by which to search for their mode."""
    return replace(data, likelihood=data.likelihood._stepping())


def refuse_data(data: Any) -> None:
    if data is not None:
        raise InputError(
            "data is only for giving the training batches again, and this posterior holds its "
            "training data already. Leave it out; to add rows, use update."
        )
