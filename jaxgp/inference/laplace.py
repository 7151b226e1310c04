"""From a trained network to its Gaussian process."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.inference.curvature import METHODS
from jaxgp.inference.curvature.base import Options, Problem
from jaxgp.inference.linearised import LinearModel
from jaxgp.inference.network_posterior import NetworkPosterior
from jaxgp.inference.observations import Batch, Observations, Stream, survey
from jaxgp.jacobians.prior import check_mean
from jaxgp.kernels.finite import jacobian_kernel
from jaxgp.likelihoods import Likelihood, require_likelihood
from jaxgp.linalg import memory
from jaxgp.pytrees import PyTree, row_count


def dnn2gp(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: Any,
    y: Any,
    likelihood: Likelihood,
    *,
    prior_precision: PyTree,
    method: str = "auto",
    prior_mean: PyTree = None,
    subset: Any = None,
    hessian: bool = False,
    rank: int = 100,
    key: Array | None = None,
    memory_budget: int | None = None,
) -> NetworkPosterior:
    """The Gauss-Newton Laplace posterior of a trained network, which is a GP's posterior.

    Its mean is the network's own output and its covariance J(x) (H + Δ)⁻¹ J(x')ᵀ (Khan et al.,
    2019, theorem 1).

    Args:
        apply_fn: The network, `apply_fn(params, x)` on a batch, in evaluation mode.
        params: The trained weights, any pytree.
        x: The training inputs; or, with `y=None`, a re-iterable of (x, y) batches.
        prior_precision: Δ for the summed loss: a positive scalar, or a pytree prefix of `params`
            holding scalars or arrays. `inf` freezes a weight. Weight decay λ on a mean loss is nλ.
        method: "function" and "full" are exact, and "auto" takes the cheaper of the two.
            "kronecker", "diagonal" and "lowrank" approximate H.
        prior_mean: A scalar or a pytree prefix of `params`; zero by default.
        subset: "last_layer", or a pytree prefix of booleans and masks. Other weights stay fixed.
        hessian: Use the true Hessian of the loss for H. Only with "full", for small networks.
        rank: The directions that "lowrank" keeps.
        key: For the methods that draw at random.
        memory_budget: Bytes for the matrices and tiles together; by default, the device's memory.

    Raises:
        BudgetError: Before allocating, if the method cannot fit. It names those that would.
        NumericalError: If a factorisation fails. Under a trace `posterior.ok` is false instead.
    """
    checks.require_choice("method", method, ("auto", *METHODS))
    if hessian and method not in ("auto", "full"):
        raise InputError(f'hessian=True needs method="full", but method is "{method}".')
    model, data, shape = linearise(
        apply_fn, params, x, y, likelihood, prior_precision, prior_mean, subset
    )
    problem = Problem(model.network, data.example, data.rows, math.prod(shape))
    if method == "auto":
        small_data = problem.rows * problem.outputs <= model.network.size
        method = "function" if small_data and not hessian else "full"
    seed = np.uint32(0) if key is None else jax.random.bits(key, dtype=jnp.uint32)
    options = Options(jnp.asarray(seed), method, bool(hessian), checks.require_count("rank", rank))
    model = replace(
        model, kernel=model.kernel.with_budget(_workspace(problem, options, memory_budget))
    )
    return NetworkPosterior.fit(model, data, options, shape).reported()


def linearise(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: Any,
    y: Any,
    likelihood: Likelihood,
    prior_precision: PyTree,
    prior_mean: PyTree = None,
    subset: Any = None,
) -> tuple[LinearModel, Observations, tuple[int, ...]]:
    """A user's arguments, checked and cast: the model, its data, and one example's output shape."""
    require_likelihood(likelihood)
    kernel = jacobian_kernel(apply_fn, params, prior_precision=prior_precision, subset=subset)
    check_mean(prior_mean, params)
    first, rows = survey(x) if y is None else (x, None)
    kernel, first = kernel.prepare(x=first)
    kernel = replace(kernel, network=kernel.network.at(first))
    dtype, shape, rows = kernel.network.dtype, kernel.output_shape(first), rows or row_count(first)
    likelihood = likelihood.fitted_to((rows, *shape), dtype)
    model = LinearModel(kernel, checks.cast(prior_mean, dtype), None)
    if y is None:
        return model, Stream(x, likelihood, first, shape, dtype, rows), shape
    return model, Batch(first, likelihood.targets(y, (rows, *shape), dtype), likelihood), shape


def _workspace(problem: Problem, options: Options, memory_budget: int | None) -> int:
    """The bytes left for tiles, or a refusal."""

    def need(method: str) -> float:
        return problem.network.dtype.itemsize * METHODS[method].elements(problem, options)

    held = need(options.method)
    if held > memory.available(memory_budget):
        what = f"A posterior for {problem.network.size:,} weights and {problem.rows:,} examples"
        memory.require_fit(
            what, options.method, {name: need(name) for name in METHODS}, memory_budget
        )
    return memory.workspace(memory_budget, held)
