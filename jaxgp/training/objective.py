"""What every trainer minimises: the summed loss of the data plus the prior's penalty."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp import checks
from jaxgp.jacobians.network import Network
from jaxgp.jacobians.prior import Prior, check_mean, checked_precision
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
    prior: Prior
    x: PyTree
    y: Array
    likelihood: Likelihood
    share: Array

    def __call__(self, params: PyTree) -> Array:
        return self.loss(self.flatten(params))

    def take(self, rows: Any) -> Self:
        """The unbiased estimate of this objective from some of its rows."""
        if rows is None:
            return self
        x, y = take_rows((self.x, self.y), rows)
        share = self.share * (len(self.y) / len(y))
        return replace(self, x=x, y=y, likelihood=self.likelihood.take(rows), share=share)

    def flatten(self, params: PyTree) -> Array:
        """The (p,) weights of `params` that are in the subset."""
        return replace(self.network, params=params).weights()

    def at(self, weights: Array) -> Network:
        """The network with these (p,) weights, but for those that the prior freezes."""
        free = self.prior.free
        return self.network.with_weights(jnp.where(free, weights, self.network.weights()))

    def data_loss(self, weights: Array) -> Array:
        return self.share * self.likelihood.nll(self.at(weights)(self.x), self.y).sum()

    def loss(self, weights: Array) -> Array:
        return self.data_loss(weights) + self.prior.penalty(weights)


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
    prior = _create_prior(network, precision, mean)
    return Objective(network, prior, x, jnp.asarray(y), likelihood, jnp.ones((), dtype))


_create_prior = jax.jit(Prior.create)
