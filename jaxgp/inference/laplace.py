"""From a trained network to its Gaussian process."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, frames, inputs
from jaxgp.errors import InputError
from jaxgp.inference.curvature import METHODS
from jaxgp.inference.curvature.base import Problem
from jaxgp.inference.curvature.inducing import Inducing
from jaxgp.inference.linearised import LinearModel
from jaxgp.inference.network_posterior import NetworkPosterior
from jaxgp.inference.observations import Batch, Observations, Shards, Stream, probe, survey
from jaxgp.inference.options import Options, inducing_count, inducing_inputs, read_inducing
from jaxgp.jacobians.prior import check_mean
from jaxgp.kernels.finite import jacobian_kernel
from jaxgp.likelihoods import Gaussian, Likelihood, require_likelihood
from jaxgp.linalg import memory, sharding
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
    inducing: Any = None,
    draws: int = 32,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    time_limit: float | None = None,
    key: Array | None = None,
    mesh: Mesh | None = None,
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
            "kronecker", "diagonal", "lowrank" and "inducing" approximate H. "matrix_free" makes
            exact draws, and estimates variances from them.
        prior_mean: A scalar or a pytree prefix of `params`; zero by default.
        subset: "last_layer", or a pytree prefix of booleans and masks. Other weights stay fixed.
        hessian: Use the true Hessian of the loss for H. Only with "full", for small networks.
        rank: The directions that "lowrank" keeps.
        inducing: For "inducing": the inputs, or how many training inputs to pick (100).
        draws: How many "matrix_free" makes. A variance has a relative error of √(2 / draws).
        tolerance: The relative residual at which it stops: 1e-6 in float64, 1e-3 in float32.
        max_iterations, time_limit: Where it stops sooner, with a warning. The latter is in
            seconds, for the whole solve; three passes over the data are made however short it is.
        key: For the methods that draw at random.
        mesh: Devices that each take a share of the rows. Only "function" gathers them.
        memory_budget: Bytes for the matrices and tiles together; by default, the device's memory.

    Raises:
        BudgetError: Before allocating, if the method cannot fit. It names those that would.
        NumericalError: If a factorisation fails. Under a trace `posterior.ok` is false instead.
    """
    checks.require_choice("method", method, ("auto", *METHODS))
    if hessian and method not in ("auto", "full"):
        raise InputError(f'hessian=True needs method="full", but method is "{method}".')
    checks.require_used("inducing", inducing, method, ("inducing",))
    model, data, shape, columns = linearise(
        apply_fn, params, x, y, likelihood, prior_precision, prior_mean, subset, mesh
    )
    inducing = read_inducing(inducing, data.example, columns)
    problem = Problem(
        model.network,
        data.example,
        data.rows,
        math.prod(shape),
        inducing_count(inducing, data.rows),
    )
    if method == "auto":
        small_data = problem.rows * problem.outputs <= model.network.size
        method = "function" if small_data and not hessian else "full"
    limits = {"tolerance": tolerance, "max_iterations": max_iterations, "time_limit": time_limit}
    options = Options.create(key, method, hessian=bool(hessian), rank=rank, draws=draws, **limits)
    kernel = model.kernel.with_budget(_workspace(problem, options, memory_budget))
    model, curvature = replace(model, kernel=kernel), None
    if method == "inducing":
        curvature = Inducing.at(
            inducing_inputs(inducing, kernel, data, options, kernel.network.dtype), model, data
        )
    posterior = NetworkPosterior.fit(model, data, options, shape, curvature)
    return replace(posterior, columns=columns).reported()


def linearise(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: Any,
    y: Any,
    likelihood: Likelihood,
    prior_precision: PyTree,
    prior_mean: PyTree = None,
    subset: Any = None,
    mesh: Mesh | None = None,
) -> tuple[LinearModel, Observations, tuple[int, ...], frames.Columns]:
    """A user's arguments, checked and cast: the model, its data, output shape and columns."""
    require_likelihood(likelihood)
    kernel = jacobian_kernel(apply_fn, params, prior_precision=prior_precision, subset=subset)
    check_mean(prior_mean, params)
    mesh = None if mesh is None else sharding.flat_mesh(mesh)
    first, targets, rows = survey(x) if y is None else (x, y, None)
    columns, given = frames.columns_of(first), inputs.training_inputs(first, targets)
    kernel, first = kernel.prepare(x=given if mesh is None else probe(given))
    dtype, shape = kernel.network.dtype, kernel.output_shape(first)
    kernel.network.warn_of_link(first, likelihood)
    inputs.warn_of_offsets(given, dtype, columns)
    model = LinearModel(kernel, checks.cast(prior_mean, dtype), None)
    if rows is not None:
        # Noise for each example is shaped by the whole stream, and not by its first batch.
        stand_in = Gaussian() if isinstance(likelihood, Gaussian) else likelihood
        fitted = stand_in.prepare(targets, (row_count(given), *shape), dtype)[0]
        if isinstance(likelihood, Gaussian):
            fitted = replace(likelihood.fitted_to((rows, *shape), dtype), columns=fitted.columns)
        return model, Stream(x, fitted, first, shape, dtype, rows, mesh, columns), shape, columns
    likelihood, y = likelihood.prepare(y, (row_count(given), *shape), dtype)
    if mesh is None:
        return model, Batch(first, y, likelihood), shape, columns
    return model, Shards.create(given, y, likelihood, mesh, dtype), shape, columns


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
