"""Bayesian linear regression, in weight space."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxgp import checks, frames
from jaxgp.errors import InputError
from jaxgp.inference.network.dnn2gp import dnn2gp
from jaxgp.inference.network.posterior import NetworkPosterior
from jaxgp.likelihoods import Gaussian
from jaxgp.pytrees import PyTree


def affine(params: PyTree, x: Array) -> Array:
    """x·weights + intercept, with each example flattened."""
    flat = x.reshape(len(x), -1).astype(params["weights"].dtype)
    return jnp.tensordot(flat, params["weights"], 1) + params["intercept"][None]


def bayesian_linear_regression(
    x: Any, y: Any, likelihood: Gaussian, *, prior_variance: Any = 1.0, weights: Any = None
) -> NetworkPosterior:
    """The posterior of y = x·w + b + noise, with w and b drawn from N(0, prior_variance).

    It costs n d² + d³, and equals the GP with kernel `Linear(s) + s` for s = `prior_variance`.
    `posterior.weight_mean` holds the "weights" and the "intercept", and
    `posterior.weight_covariance()` their covariance. The rows' `weights` are as in `dnn2gp`.
    """
    if not isinstance(likelihood, Gaussian):
        raise InputError(f"likelihood must be Gaussian(noise_variance), but is {likelihood!r}.")
    checks.require_positive("prior_variance", prior_variance)
    xs, ys = (checks.as_inputs(name, checks.as_array(name, v)) for name, v in [("x", x), ("y", y)])
    dtype = checks.common_dtype(xs)
    params = {
        "intercept": jnp.zeros(ys.shape[1:], dtype),
        "weights": jnp.zeros((xs.size // len(xs), *ys.shape[1:]), dtype),
    }
    # Frames are handed on as they are, so that new ones are read by their columns' names.
    problem = affine, params, x if frames.is_frame(x) else xs, y if frames.is_frame(y) else ys
    options = {"prior_precision": 1 / prior_variance, "weights": weights, "method": "full"}
    return dnn2gp(*problem, likelihood, **options).refit()
