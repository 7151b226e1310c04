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
        priors: One for each active leaf. Joining the leaves into a vector at every step would
            double the time that a large network takes.
        share: The factor on the data term that makes a batch stand for all n rows.
    """

    network: Network
    priors: dict[int, Prior]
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
        precision = {i: prior.precision for i, prior in self.priors.items()}
        mean = {i: prior.mean for i, prior in self.priors.items()}
        return Prior(self.network.join(precision), self.network.join(mean))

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
    network, x, precision, mean = checks.cast((network, x, precision, prior_mean), dtype)
    shape = (row_count(x), *network.output_shape(x))
    likelihood, y = likelihood.prepare(y, shape, dtype)
    network = network.at(x)
    priors = leaf_priors(network, precision, mean)
    return Objective(network, priors, x, jnp.asarray(y), likelihood, jnp.ones((), dtype))


@jax.jit
def leaf_priors(network: Network, precision: PyTree, mean: PyTree) -> dict[int, Prior]:
    means = leafwise(network, 0.0 if mean is None else mean)
    return {i: Prior(value, means[i]) for i, value in leafwise(network, precision).items()}
