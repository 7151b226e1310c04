"""Conditioning a Gaussian process on data."""

import math
import os
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, frames, inputs
from jaxgp.compiling import compiled
from jaxgp.errors import InputError
from jaxgp.inference.gp.blocked import Blocked
from jaxgp.inference.gp.dense import Dense
from jaxgp.inference.gp.inducing import Inducing
from jaxgp.inference.gp.iterative import Iterative
from jaxgp.inference.gp.mean import PriorMean
from jaxgp.inference.gp.posterior import KernelPosterior
from jaxgp.inference.gp.process import KernelProcess
from jaxgp.inference.gp.solver import Problem, Solver, reserve
from jaxgp.inference.gp.systems import gram_matrix
from jaxgp.inference.gp.variational import DenseVariational, InducingVariational
from jaxgp.inference.method import configured, read_inducing, with_inducing_inputs
from jaxgp.kernels import arguments, tiled
from jaxgp.kernels.base import Kernel
from jaxgp.likelihoods import Likelihood, require_likelihood
from jaxgp.linalg import memory, sharding
from jaxgp.linalg.tiling import DEFAULT_MEMORY_BUDGET
from jaxgp.observations import Batch, Observations, Shards
from jaxgp.pytrees import PyTree, is_traced, row_count, take_rows, under_trace


def condition(
    kernel: Kernel,
    x: PyTree,
    y: Any,
    likelihood: Likelihood,
    *,
    weights: Any = None,
    method: str = "auto",
    approximation: str = "auto",
    mean: Any = None,
    jitter: float = 0.0,
    gram: Any = None,
    inducing: Any = None,
    key: Array | None = None,
    rank: int | None = None,
    draws: int | None = None,
    tolerance: float | None = None,
    max_iterations: int | None = None,
    time_limit: float | None = None,
    cache: str | os.PathLike[str] | None = None,
    progress: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> KernelPosterior:
    """The posterior of a GP: exact for Gaussian noise, and otherwise a Gaussian approximation.

    A scalar kernel acts on each output alike. A setting that the method does not have is refused.

    Args:
        x: (n, ...), or a pytree of such arrays.
        y: (n,) or (n, ...) targets; labels, or their probabilities, for a classifier. Of several
            outputs, those that are NaN are missing.
        weights: One for each row, which counts as that many copies of it.
        method: "dense" factorises the whole matrix. For Gaussian noise, "blocked" (a host-side
            driver) holds one triangle, and "iterative" no matrix at all. "inducing" approximates,
            in time linear in n. "auto" is "dense", or "blocked" where memory is short.
        approximation: For other likelihoods than Gaussian: "laplace" sits at the mode, and
            "variational" is the closest Gaussian, which takes longer. "auto" is "variational" for
            a classifier, where the mode is far too unsure, and otherwise "laplace".
        mean: The prior mean: a number, one for each output, or a function of a batch.
        jitter: Added to the diagonal of the kernel matrix and kept as `posterior.jitter`. None is
            ever added unasked.
        gram: `kernel(x)` if it is known already, or `kernel.blocks(x)` where outputs are
            correlated. It makes the method "dense". A few of its entries are checked.
        inducing: For "inducing": the inputs, or how many training inputs to pick (100).
        key: For the random choices of "inducing" and "iterative".
        rank: The points in the preconditioner of "iterative" (200).
        draws: The random probes for its evidence (16).
        tolerance: The relative residual at which it stops: 1e-6 in float64 and 1e-3 in float32,
            or less if that would leave residuals above a tenth of the noise's deviation.
        max_iterations, time_limit: Where it stops sooner, with a warning: after 1,000 iterations
            by default, or after so many seconds.
        cache: A folder in which "blocked" keeps finished tiles, and from which it resumes.
        progress: Show a progress bar for "blocked".
        mesh: Devices to share the work of "iterative" or "inducing".
        memory_budget: Bytes for the matrices and tiles together; by default, the device's memory.

    Raises:
        NumericalError: If the matrix is singular. Under a trace `posterior.ok` is false instead.
        BudgetError: Before allocating, if the method cannot fit. It names those that would.
    """
    if not isinstance(kernel, Kernel):
        raise InputError(f"kernel must be a jaxgp kernel, such as RBF(), but is {kernel!r}.")
    checks.require_choice("approximation", approximation, ("auto", "laplace", "variational"))
    checks.require_positive("jitter", jitter, zero=True)
    require_likelihood(likelihood, noiseless=method not in ("iterative", "inducing"))
    variational = approximation == "variational" and not likelihood._quadratic
    variational |= approximation == "auto" and likelihood._classifies
    if variational and not likelihood._convex:
        raise InputError(
            f'approximation="variational" needs a convex loss, and that of {likelihood._name()} '
            "is not. Leave it out."
        )
    dense, sparse = (DenseVariational, InducingVariational) if variational else (Dense, Inducing)
    kinds: list[Solver] = [dense(), Blocked(progress=progress), Iterative(), sparse()]
    checks.require_choice("method", method, ("auto", *(kind.name for kind in kinds)))
    method = "dense" if method == "auto" and gram is not None else method
    if mesh is not None and method in ("iterative", "inducing"):
        mesh = sharding.flat_mesh(mesh)

    spread = mesh if method == "inducing" else None
    kernel, data, shape, dtype = read_arguments(kernel, x, y, likelihood, spread, weights)
    mean = None if mean is None else PriorMean.create(mean, data.example, shape, dtype)
    problem = Problem(kernel, data, math.prod(shape), mean)
    needless = method == "inducing" and not (is_traced(jitter) or jitter)
    solvers = configured(
        kinds,
        ["dense", "blocked"] if method == "auto" else [method],
        key,
        jitter=None if needless else checks.as_reals(jitter, dtype),
        gram=None if gram is None else _checked_gram(gram, problem),
        inducing=read_inducing(inducing, kernel, data, dtype),
        rank=rank,
        draws=draws,
        tolerance=tolerance,
        max_iterations=max_iterations,
        time_limit=time_limit,
        cache=cache,
        mesh=mesh,
        memory_budget=memory_budget,
    )
    if method == "auto":
        short = dense().elements(problem) > memory.Account(memory_budget, dtype).elements / 2
        possible = problem.has_one_matrix and not under_trace(kernel, data)
        method = "blocked" if short and possible else "dense"
    left, stated = reserve(solvers, method, problem), kernel.memory_budget != DEFAULT_MEMORY_BUDGET
    kernel = arguments.with_budget(kernel, min(left, kernel.memory_budget) if stated else left)
    solver = with_inducing_inputs(solvers[method], kernel, data, dtype)
    problem = replace(problem, kernel=arguments.for_fit(kernel, solver.anchors(data)))
    if problem.kernel is not kernel and (gram is not None or method in ("blocked", "iterative")):
        raise InputError(
            'A sampled limit needs a nugget, which only "dense" and "inducing" add to its matrix. '
            "Choose one of those methods, and give no gram."
        )
    return KernelPosterior(KernelProcess.of(problem, solver.solved(problem), shape).reported())


def _checked_gram(gram: Any, problem: Problem) -> Array:
    """The user's matrix, if it is the kernel's. Under a trace a wrong one becomes NaN."""
    kernel, x, n = problem.kernel, problem.data.x, problem.data.rows
    gram = checks.as_inputs("gram", checks.as_array("gram", gram))
    gram = checks.as_reals(gram, tiled.dtype(kernel, x))
    shape = (n, n) if kernel.scalar else (n, problem.outputs) * 2
    call = "kernel(x)" if kernel.scalar else "kernel.blocks(x)"
    if gram.shape != shape:
        raise InputError(f"gram must be {call}, of shape {shape}, but has shape {gram.shape}.")
    agrees = _agrees(gram, kernel, x)
    if checks.known_false(agrees):
        raise InputError(
            f"gram is not {call}: it is of another kernel, or other rows or their order."
        )
    return checks.nan_unless(agrees, gram) if is_traced(agrees) else gram


@compiled
def _agrees(gram: Array, kernel: Kernel, x: PyTree) -> Array:
    """Whether a few rows' entries are the kernel's, to within what float32 may cost at a cusp."""
    rows = np.unique(np.linspace(0, len(gram) - 1, 4).astype(int))
    ours = gram_matrix(kernel, take_rows(x, rows))
    theirs = gram[rows].take(rows, gram.ndim // 2)
    return (jnp.abs(ours - theirs) <= 2e-3 * jnp.abs(ours).max()).all()


def read_arguments(
    kernel: Kernel,
    x: PyTree,
    y: Any,
    likelihood: Likelihood,
    mesh: Mesh | None,
    weights: Any = None,
) -> tuple[Kernel, Observations, tuple[int, ...], np.dtype]:
    """The arguments checked and cast, the rows spread over any mesh, and one output's shape."""
    columns, x = frames.columns_of(x), inputs.training_inputs(x, y)
    y = inputs.with_rows("y", y, row_count(x))
    kernel, prepared = arguments.prepare(kernel, x=x if mesh is None else take_rows(x, slice(4)))
    dtype = tiled.dtype(kernel, prepared)
    shape = _latent_shape(kernel, prepared, y, likelihood)
    likelihood, y = likelihood._prepare(y, (row_count(x), *shape), dtype)
    batch = Batch(prepared, y, likelihood, columns=columns).weighing(weights, dtype)
    if mesh is None:
        return kernel, batch, shape, dtype
    x = jax.tree.map(
        lambda leaf, like: leaf if checks.is_floating(leaf) else leaf.astype(like.dtype),
        x,
        prepared,
    )
    return kernel, Shards.create(replace(batch, x=x), mesh, dtype), shape, dtype


def _latent_shape(kernel: Kernel, x: PyTree, y: Any, likelihood: Likelihood) -> tuple[int, ...]:
    """The kernel's output shape or, for a kernel of one output, what the targets need."""
    own = kernel.output_shape(x)
    if own is not None and math.prod(own) > 1:
        return own
    y = checks.as_array("y", checks.as_inputs("y", y, gaps=likelihood._form == "diagonal"))
    if own is not None and not kernel.scalar:  # only a scalar kernel serves several outputs
        return y.shape[1:] if y.size == len(y) else own
    return likelihood.latent_shape(y)
