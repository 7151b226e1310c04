"""Conditioning a Gaussian process on data."""

import math
import os
import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks, frames, inputs
from jaxgp.errors import InputError, InputWarning
from jaxgp.inference import blocked, systems
from jaxgp.inference.exact import KernelPosterior, fit_exact
from jaxgp.inference.iterative import IterativePosterior
from jaxgp.inference.observations import Batch, Observations, Shards, probe
from jaxgp.inference.options import Options, inducing_count, inducing_inputs, read_inducing
from jaxgp.inference.sparse import SparsePosterior, coupled_outputs
from jaxgp.kernels.base import Kernel
from jaxgp.likelihoods import Categorical, Gaussian, Likelihood, require_likelihood
from jaxgp.linalg import memory, sharding
from jaxgp.pytrees import PyTree, is_traced, row_count, under_trace

_METHODS = ("auto", "dense", "blocked", "iterative", "inducing")


def condition(
    kernel: Kernel,
    x: PyTree,
    y: Any,
    likelihood: Likelihood,
    *,
    method: str = "auto",
    jitter: float = 0.0,
    inducing: Any = None,
    key: Array | None = None,
    rank: int = 200,
    draws: int = 16,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    time_limit: float | None = None,
    cache: str | os.PathLike[str] | None = None,
    progress: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Any:
    """The posterior of a zero-mean GP: exact for Gaussian noise, else Laplace's approximation.

    A scalar kernel acts on each output alike.

    Args:
        x: (n, ...), or a pytree of such arrays.
        y: (n,) or (n, ...) targets; integer labels for a classifier.
        method: "dense" factorises the whole matrix. For Gaussian noise, "blocked" (a host-side
            driver) holds one triangle, and "iterative" no matrix at all. "inducing" approximates,
            in time linear in n. "auto" is "dense", or "blocked" where memory is short.
        jitter: Added to the diagonal of the kernel matrix and kept as `posterior.jitter`. None is
            ever added unasked.
        inducing: For "inducing": the inputs, or how many training inputs to pick (100).
        key: For the random choices of "inducing" and "iterative".
        rank: The points in the preconditioner of "iterative".
        draws: The random probes for its evidence.
        tolerance: The relative residual at which it stops: 1e-6 in float64, 1e-3 in float32.
        max_iterations, time_limit: Where it stops sooner, with a warning; the latter in seconds.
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
    checks.require_choice("method", method, _METHODS)
    checks.require_positive("jitter", jitter, zero=True)
    require_likelihood(likelihood, noiseless=method not in ("iterative", "inducing"))
    checks.require_used("inducing", inducing, method, ("inducing",))
    checks.require_used("cache", cache, method, ("blocked",))
    checks.require_used("mesh", mesh, method, ("iterative", "inducing"))
    checks.require_used(
        "jitter", jitter if is_traced(jitter) or jitter else None, method, _METHODS[:-1]
    )
    limits = {"tolerance": tolerance, "max_iterations": max_iterations, "time_limit": time_limit}
    options = Options.create(key, method, rank=rank, draws=draws, **limits)
    mesh = None if mesh is None else sharding.flat_mesh(mesh)

    columns = frames.columns_of(x)
    kernel, data, shape, dtype = _prepare(
        kernel, x, y, likelihood, mesh if method == "inducing" else None
    )
    inducing = read_inducing(inducing, data.example, columns)
    needs = {
        name: dtype.itemsize * size
        for name, size in _elements(kernel, data, shape, inducing, options).items()
    }
    if method == "auto":
        roomy = needs["dense"] <= memory.available(memory_budget) / 2
        method = (
            "dense" if roomy or "blocked" not in needs or under_trace(kernel, data) else "blocked"
        )
    if method not in needs:
        raise InputError(
            f'method="{method}" needs Gaussian noise, which for a scalar kernel must be the same '
            'for all outputs. Use "dense" or "inducing".'
        )
    memory.require_fit(f"A GP on {data.rows:,} points", method, needs, memory_budget)
    kernel = kernel.with_budget(
        min(kernel.memory_budget, memory.workspace(memory_budget, needs[method]))
    )

    posterior: KernelPosterior
    if method == "inducing":
        anchors = inducing_inputs(inducing, kernel, data, options, dtype)
        posterior = SparsePosterior.fit(kernel, anchors, data, shape)
        return replace(posterior, columns=columns).reported()
    arguments = kernel, data.whole(), jnp.asarray(jitter, dtype), shape
    if method == "blocked":
        posterior = blocked.BlockedPosterior.fit(*arguments, cache, progress)
    elif method == "iterative":
        posterior = IterativePosterior.fit(*arguments, options, mesh)
    else:
        posterior = fit_exact(*arguments)
    return replace(posterior, columns=columns).reported()


def _prepare(
    kernel: Kernel, x: PyTree, y: Any, likelihood: Likelihood, mesh: Mesh | None
) -> tuple[Kernel, Observations, tuple[int, ...], np.dtype]:
    y = checks.as_array("y", y) if inputs.is_array_list(y) else y
    x = inputs.training_inputs(x, y)
    kernel, prepared = kernel.prepare(x=x if mesh is None else probe(x))
    dtype = kernel.dtype(prepared)
    shape = _latent_shape(kernel, prepared, y, likelihood)
    likelihood, y = likelihood.prepare(y, (row_count(x), *shape), dtype)
    if mesh is None:
        return kernel, Batch(prepared, y, likelihood), shape, dtype
    x = jax.tree.map(
        lambda leaf, like: leaf if checks.is_floating(leaf) else leaf.astype(like.dtype),
        x,
        prepared,
    )
    return kernel, Shards.create(x, y, likelihood, mesh, dtype), shape, dtype


def _elements(
    kernel: Kernel, data: Observations, shape: tuple[int, ...], inducing: Any, options: Options
) -> dict[str, float]:
    """The array elements held by each method that suits this kernel and likelihood."""
    n, c = data.rows, math.prod(shape)
    g = coupled_outputs(kernel, data.likelihood, c)
    needs = {"dense": systems.system_elements(kernel, data.likelihood, n, shape)}
    if isinstance(data.likelihood, Gaussian) and (g == 1 or not kernel.scalar):
        needs["blocked"] = blocked.triangle_elements(n, g)
        needs["iterative"] = n * (3.0 * min(n, options.rank) * g * g + 10 * (c + g * options.draws))
    return needs | {"inducing": 6.0 * (inducing_count(inducing, n) * g) ** 2}


def _latent_shape(kernel: Kernel, x: PyTree, y: Any, likelihood: Likelihood) -> tuple[int, ...]:
    """The kernel's output shape or, for a scalar kernel of one output, what the targets need."""
    own = kernel.output_shape(x)
    if own is not None and (not kernel.scalar or math.prod(own) > 1):
        return own
    y = checks.as_array("y", checks.as_inputs("y", y))
    if not isinstance(likelihood, Categorical):
        return y.shape[1:] if own is None or y.size > len(y) else own
    if likelihood.classes is not None:
        return (checks.require_count("classes", likelihood.classes, 2),)
    if is_traced(y):
        raise InputError("Traced labels cannot be counted: pass Categorical(classes=...).")
    labels = np.unique(np.asarray(y))
    classes = max(2, int(labels[-1]) + 1)
    if 1 < len(labels) < classes and labels[0] >= 0 and not (labels % 1).any():
        absent = next(k for k, label in enumerate(labels) if k != label)
        warnings.warn(
            f"y has {len(labels)} different labels, but they imply the {classes} classes 0 to "
            f"{classes - 1}, and class {absent} has no example. Number the labels from 0 without "
            f"gaps, or pass Categorical(classes={classes}) if that is meant.",
            InputWarning,
            stacklevel=4,
        )
    return (classes,)
