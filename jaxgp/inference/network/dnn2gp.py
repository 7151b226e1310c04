"""From a trained network to its Gaussian process."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, inputs
from jaxgp.errors import InputError
from jaxgp.inference.method import configured, read_inducing, with_inducing_inputs
from jaxgp.inference.network.curvature import METHODS, workspace
from jaxgp.inference.network.curvature.base import Curvature, Sizes
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.network.posterior import NetworkPosterior
from jaxgp.inference.network.process import NetworkProcess
from jaxgp.inference.posterior import warn_of_passes
from jaxgp.jacobians.prior import check_mean
from jaxgp.kernels import arguments
from jaxgp.kernels.finite import jacobian_kernel
from jaxgp.likelihoods import Likelihood
from jaxgp.observations import Batch, observe, placed
from jaxgp.pytrees import PyTree


def dnn2gp(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: Any,
    y: Any,
    likelihood: Likelihood,
    *,
    prior_precision: PyTree,
    weights: Any = None,
    method: str | Curvature = "auto",
    prior_mean: PyTree = None,
    subset: Any = None,
    hessian: bool = False,
    curvature_samples: int | None = None,
    rank: int | None = None,
    inducing: Any = None,
    draws: int | None = None,
    tolerance: float | None = None,
    max_iterations: int | None = None,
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
        x: The training inputs; or, with `y=None`, a re-iterable of (x, y) batches, which may
            differ in length along any axis.
        prior_precision: Δ for the summed loss: a positive scalar, or a pytree prefix of `params`
            holding scalars or arrays. `inf` freezes a weight. Weight decay λ on a mean loss is nλ.
        weights: One for each row, which counts as that many copies of it. Batches bring their own,
            as (x, y, weights).
        method: "function" and "full" are exact, and "auto" takes the cheaper of the two.
            "kronecker", "diagonal", "lowrank" and "inducing" approximate H. "matrix_free" makes
            exact draws, and estimates variances from them. A `Curvature` of your own will do too.
            A setting that the method does not have is refused.
        prior_mean: A scalar or a pytree prefix of `params`; zero by default.
        subset: "last_layer"; a function that says of each array's path, as text, whether it is
            uncertain; or a pytree prefix of booleans and masks. Other weights stay fixed.
        hessian: Use the true Hessian of the loss for H. Only with "full", for small networks.
        curvature_samples: Estimate H, without bias, from so many random directions an example in
            the place of one for each output. "lowrank" and "matrix_free" have no need of it.
        rank: The directions that "lowrank" keeps (100).
        inducing: For "inducing": the inputs, or how many training inputs to pick (100).
        draws: How many "matrix_free" makes (32). A variance is out by about √(2 / draws).
        tolerance: The relative residual at which it stops: 1e-6 in float64, 1e-3 in float32.
        max_iterations, time_limit: Where it stops sooner, with a warning: after 1,000 iterations
            by default, or after so many seconds. Three passes over the data are always made.
        key: For the methods that draw at random.
        mesh: Devices that each take a share of the rows. Only "function" gathers them.
        memory_budget: Bytes for the matrices and tiles together; by default, the device's memory.

    Raises:
        BudgetError: Before allocating, if the method cannot fit. It names those that would.
        NumericalError: If a factorisation fails. Under a trace `posterior.ok` is false instead.
    """
    kinds = [*METHODS, method] if isinstance(method, Curvature) else METHODS
    name = method.name if isinstance(method, Curvature) else method
    checks.require_choice("method", name, ("auto", *(kind.name for kind in kinds)))
    name = "full" if name == "auto" and hessian else name
    if hessian and curvature_samples is not None:
        raise InputError("curvature_samples estimates H, and so cannot go with hessian=True.")
    kernel = jacobian_kernel(apply_fn, params, prior_precision=prior_precision, subset=subset)
    check_mean(prior_mean, params)
    network, given = observe(kernel.network, x, y, likelihood, weights)
    inputs.warn_of_offsets(given.example, dtype := network.dtype, given.columns)
    data = placed(given, dtype, mesh)
    kernel = checks.cast(replace(kernel, network=network), dtype)._checked(data.example)
    model = LinearModel(kernel, checks.cast(prior_mean, dtype), None)
    sizes, shape = Sizes.of(model, data), kernel.output_shape(data.example)
    curvatures = configured(
        kinds,
        ["function", "full"] if name == "auto" else [name],
        key,
        hessian=True if hessian else None,
        curvature_samples=curvature_samples,
        rank=rank,
        inducing=read_inducing(inducing, model.kernel, data, dtype),
        draws=draws,
        tolerance=tolerance,
        max_iterations=max_iterations,
        time_limit=time_limit,
        memory_budget=memory_budget,
    )
    if name == "auto":
        few_rows = sizes.rows * (curvature_samples or sizes.outputs) <= model.network.size
        name = "function" if few_rows else "full"
    kernel = arguments.with_budget(model.kernel, workspace(curvatures, name, sizes))
    curvature = with_inducing_inputs(curvatures[name], kernel, data, dtype)
    model = replace(model, kernel=kernel, sampling=curvature._sampling)
    if curvature._by_directions and curvature_samples is None:
        warn_of_passes(sizes.outputs, "Pass curvature_samples=1, or a few more.")
    elif not curvature._by_directions and curvature_samples is not None:
        raise InputError(f'method="{name}" has no need of curvature_samples. Leave it out.')
    if isinstance(data, Batch):
        data = replace(data, x=model.primed(data.x))
    process = NetworkProcess.of(model, data, shape, *curvature._with_loss(model, data))
    return NetworkPosterior(process.reported())
