"""What every trainer minimises: the summed loss of the data plus the prior's penalty."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.jacobians.network import Network
from jaxgp.jacobians.prior import Prior, check_mean, checked_precision, leafwise
from jaxgp.jacobians.weights import Leafwise
from jaxgp.likelihoods import Likelihood
from jaxgp.observations import Batch, Term, observe, placed
from jaxgp.pytrees import PyTree, pytree


@pytree
class Objective:
    """Σᵢ ℓ(yᵢ, f(xᵢ)) + ½ (w − m)ᵀΔ(w − m), as a function of `params`. See `map_objective`.

    Attributes:
        network: Holds the values of the weights that do not move.
        data: A `Batch`, or `Shards` on a mesh.
        share: The factor on the data term that makes a batch stand for all n rows.
    """

    network: Network
    prior_precision: PyTree
    prior_mean: PyTree
    data: Any
    share: Array

    def __call__(self, params: PyTree) -> Array:
        return self.loss(self.network.pick(params))

    def take(self, rows: Any) -> Self:
        """The unbiased estimate of this objective from some of its rows."""
        if rows is None:
            return self
        data = self.data.take(rows)
        return replace(self, data=data, share=self.share * (self.data.rows / data.rows))

    def placed(self, mesh: Mesh | None = None) -> Self:
        """This objective with its rows on the default device, or shared out over a mesh."""
        return replace(self, data=placed(self.data, self.network.dtype, mesh))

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
        """The objective as a function of the active weights alone."""
        penalty = sum(prior.penalty(weights[i]) for i, prior in self.priors.items())
        return self.total(_data_loss, weights) + penalty

    def total(self, term_fn: Term, *arguments: PyTree) -> PyTree:
        """The sum over all n rows of `term_fn(batch, objective, *arguments)`, or its estimate."""
        sums = self.data.sum(term_fn, replace(self, data=None), *arguments, limit=math.inf)
        return jax.tree.map(lambda part: self.share * part, sums)


def _data_loss(batch: Batch, objective: Objective, weights: Leafwise) -> Array:
    return batch.loss(objective.at(weights)(batch.x))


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
    weights: Any = None,
) -> Objective:
    """The negative log posterior that `train_map` minimises, for a loop of your own.

    `objective(params)` is the loss, and `objective.take(rows)` its minibatch estimate. It is a
    pytree, so it can be passed through `jit` and `vmap`. The arguments are those of `train_map`.
    """
    if y is None:
        raise InputError("map_objective takes x and y as arrays. Batches are for train_map.")
    problem = apply_fn, params, x, y, likelihood
    return read_problem(*problem, prior_precision, prior_mean, subset, weights).placed()


def read_problem(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: PyTree,
    y: Any,
    likelihood: Likelihood,
    prior_precision: PyTree,
    prior_mean: PyTree,
    subset: Any,
    weights: Any,
) -> Objective:
    """A user's arguments, checked. The data is a `Stream`, or a `Batch` that is not yet placed."""
    network = Network.create(apply_fn, params, subset)
    precision = checked_precision(prior_precision, params)
    check_mean(prior_mean, params)
    network, data = observe(network, x, y, likelihood, weights)
    mean = jax.tree.map(lambda value: value * 1.0, prior_mean)  # integers become floats
    precision, mean, share = checks.cast((precision, mean, 1.0), network.dtype)
    return Objective(network, precision, mean, data, share)
