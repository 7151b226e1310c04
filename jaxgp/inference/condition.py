"""Conditioning a Gaussian process on data."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.inference import systems
from jaxgp.inference.exact import ExactPosterior, fit_exact
from jaxgp.kernels.base import Kernel
from jaxgp.likelihoods import Categorical, Likelihood, require_likelihood
from jaxgp.linalg import memory
from jaxgp.pytrees import PyTree, is_traced, row_count


def condition(
    kernel: Kernel,
    x: PyTree,
    y: Any,
    likelihood: Likelihood,
    *,
    jitter: float = 0.0,
    memory_budget: int | None = None,
) -> ExactPosterior:
    """The posterior of a zero-mean GP: exact for Gaussian noise, else Laplace's approximation.

    It costs n³ for a scalar kernel, which acts on each output alike, and (nc)³ otherwise.

    Args:
        x: (n, ...), or a pytree of such arrays.
        y: (n,) or (n, ...) targets; integer labels for a classifier.
        jitter: Added to the diagonal of the kernel matrix and kept as `posterior.jitter`. None is
            ever added unasked.
        memory_budget: Bytes for the matrices and tiles together; by default, the device's memory.

    Raises:
        NumericalError: If the matrix is singular. Under a trace `posterior.ok` is false instead.
        BudgetError: If the matrices cannot fit.
    """
    if not isinstance(kernel, Kernel):
        raise InputError(f"kernel must be a jaxgp kernel, such as RBF(), but is {kernel!r}.")
    require_likelihood(likelihood, noiseless=True)
    checks.require_positive("jitter", jitter, zero=True)
    kernel, x = kernel.prepare(x=x)
    dtype = jnp.result_type(*filter(checks.is_floating, jax.tree.leaves((kernel, x))))
    n, shape = row_count(x), _latent_shape(kernel, x, y, likelihood)
    likelihood, y = likelihood.prepare(y, (n, *shape), dtype)

    needs = {"exact": dtype.itemsize * systems.system_elements(kernel, likelihood, n, shape)}
    memory.require_fit(f"A GP on {n:,} points", "exact", needs, memory_budget)
    kernel = kernel.with_budget(
        min(kernel.memory_budget, memory.workspace(memory_budget, needs["exact"]))
    )
    return fit_exact(kernel, x, y, likelihood, jnp.asarray(jitter, dtype), shape).reported()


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
    return (max(2, int(np.max(y)) + 1),)
