"""What every trainer minimises: the summed loss of the data plus the prior's penalty."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, inputs
from jaxgp.jacobians.network import Leafwise, Network
from jaxgp.jacobians.prior import Prior, check_mean, checked_precision, leafwise
from jaxgp.likelihoods import Gaussian, Likelihood, require_likelihood
from jaxgp.linalg import sharding
from jaxgp.pytrees import PyTree, pytree, row_count, static, take_rows


@pytree
class Objective:
    """Σᵢ ℓ(yᵢ, f(xᵢ)) + ½ (w − m)ᵀΔ(w − m), as a function of `params`. See `map_objective`.

    Attributes:
        network: Holds the values of the weights that do not move.
        share: The factor on the data term that makes a batch stand for all n rows. On a mesh
            there is one a row, and it is zero for padding.
    """

    network: Network
    prior_precision: PyTree
    prior_mean: PyTree
    x: PyTree
    y: Array
    likelihood: Likelihood
    share: Array
    mesh: Mesh | None = static(default=None)

    def __call__(self, params: PyTree) -> Array:
        return self.loss(self.network.pick(params))

    def take(self, rows: Any) -> Self:
        """The unbiased estimate of this objective from some of its rows."""
        if rows is None:
            return self
        x, y = take_rows((self.x, self.y), rows)
        share = self.share * (len(self.y) / len(y))
        return replace(self, x=x, y=y, likelihood=self.likelihood.take(rows), share=share)

    @property
    def prior(self) -> Prior:
        """The prior as (p,) vectors."""
        return Prior.create(self.network, self.prior_precision, self.prior_mean)

    @property
    def priors(self) -> dict[int, Prior]:
        """The prior leaf by leaf. Joining the leaves at every step slows a large network."""
        precisions = leafwise(self.network, self.prior_precision)
        means = leafwise(self.network, 0.0 if self.prior_mean is None else self.prior_mean)
        return {i: Prior(precisions[i], means[i]) for i in precisions}

    @property
    def start(self) -> Leafwise:
        """The active weights that the objective was made with."""
        return self.network.pick(self.network.params)

    def at(self, weights: Leafwise) -> Network:
        """The network with these active weights, but for those that the prior freezes."""
        start = self.start
        return self.network.with_parts(
            {i: jnp.where(prior.free, weights[i], start[i]) for i, prior in self.priors.items()}
        )

    def loss(self, weights: Leafwise) -> Array:
        penalty = sum(prior.penalty(weights[i]) for i, prior in self.priors.items())
        return self.total(_data_loss, weights) + penalty

    def total(self, term_fn: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """`term_fn(objective, *arguments)`, a sum over rows. On a mesh each device sums its own."""
        if self.mesh is None:
            return term_fn(self, *arguments)

        def own_part(rows: dict[str, Any], rest: Self, *arguments: PyTree) -> PyTree:
            return term_fn(replace(rest, **rows), *arguments)

        rows = self._by_row()
        blank: dict[str, Any] = dict.fromkeys([*rows, "mesh"])
        rest = replace(self, **blank)
        return sharding.sum_shards(own_part, self.mesh, rows, rest, *arguments)

    def spread(self, mesh: Mesh) -> Self:
        """This objective with its rows shared out over a flat mesh."""
        rows, dtype = len(self.y), self.network.dtype
        share = np.where(sharding.padded_rows(rows, mesh) < rows, self.share, 0)
        placed = (self._by_row() | {"share": share}).items()
        return replace(
            self, mesh=mesh, **{k: sharding.shard_rows(v, mesh, dtype) for k, v in placed}
        )

    def _by_row(self) -> dict[str, Any]:
        per_example = isinstance(self.likelihood, Gaussian) and self.likelihood.per_example
        names = ["x", "y", "share", *["likelihood"] * per_example]
        return {name: getattr(self, name) for name in names}


def _data_loss(objective: Objective, weights: Leafwise) -> Array:
    losses = objective.likelihood.nll(objective.at(weights)(objective.x), objective.y)
    return (objective.share * losses).sum()


def map_objective(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: PyTree,
    y: Any,
    likelihood: Likelihood,
    *,
    prior_precision: PyTree = 1.0,
    prior_mean: PyTree = None,
    subset: Any = None,
) -> Objective:
    """The negative log posterior that `train_map` minimises, for a loop of your own.

    `objective(params)` is the loss, and `objective.take(rows)` its minibatch estimate. It is a
    pytree, so it can be passed through `jit` and `vmap`. The arguments are those of `train_map`.
    """
    unplaced = unplaced_objective(
        apply_fn, params, x, y, likelihood, prior_precision, prior_mean, subset
    )
    return replace(unplaced, x=checks.cast(unplaced.x, unplaced.network.dtype))


def unplaced_objective(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: PyTree,
    y: Any,
    likelihood: Likelihood,
    prior_precision: PyTree,
    prior_mean: PyTree,
    subset: Any,
) -> Objective:
    """`map_objective`, but with x left where it is: no one device may have room for it."""
    require_likelihood(likelihood)
    network = Network.create(apply_fn, params, subset)
    precision = checked_precision(prior_precision, params)
    check_mean(prior_mean, params)
    x = inputs.training_inputs(x, y)
    dtype = checks.common_dtype(params, x)
    mean = jax.tree.map(lambda value: value * 1.0, prior_mean)
    network, precision, mean = checks.cast((network, precision, mean), dtype)
    example = checks.cast(take_rows(x, slice(1)), dtype)
    network = network.at(example)
    likelihood, y = likelihood.prepare(y, (row_count(x), *network.output_shape(example)), dtype)
    network.warn_of_link(example, likelihood)
    share = jnp.ones((), dtype)
    return Objective(network, precision, mean, x, jnp.asarray(y), likelihood, share)
