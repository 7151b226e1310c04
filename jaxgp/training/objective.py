"""What every trainer minimises: the summed loss of the data plus the prior's penalty."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp import checks
from jaxgp.jacobians.network import Leafwise, Network
from jaxgp.jacobians.prior import Prior, check_mean, checked_precision, leafwise
from jaxgp.likelihoods import Likelihood, require_likelihood
from jaxgp.pytrees import PyTree, pytree, row_count, take_rows


@pytree
class Objective:
    """Σᵢ ℓ(yᵢ, f(xᵢ)) + ½ (w − m)ᵀΔ(w − m), as a function of `params`. See `map_objective`.

    Attributes:
        network: Holds the values of the weights that do not move.
        share: The factor on the data term that makes a batch stand for all n rows.
    """

    network: Network
    prior_precision: PyTree
    prior_mean: PyTree
    x: PyTree
    y: Array
    likelihood: Likelihood
    share: Array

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
        return self.share * self.likelihood.nll(self.at(weights)(self.x), self.y).sum() + penalty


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
    require_likelihood(likelihood)
    network = Network.create(apply_fn, params, subset)
    precision = checked_precision(prior_precision, params)
    check_mean(prior_mean, params)
    x = checks.as_inputs("x", x)
    dtype = checks.common_dtype(params, x)
    mean = jax.tree.map(lambda value: value * 1.0, prior_mean)
    network, x, precision, mean = checks.cast((network, x, precision, mean), dtype)
    shape = (row_count(x), *network.output_shape(x))
    likelihood, y = likelihood.prepare(y, shape, dtype)
    share = jnp.ones((), dtype)
    return Objective(network.at(x), precision, mean, x, jnp.asarray(y), likelihood, share)
