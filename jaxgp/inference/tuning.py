"""Choosing hyperparameters by the evidence."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import checks
from jaxgp.errors import InputError
from jaxgp.inference import search
from jaxgp.inference.network_posterior import NetworkPosterior
from jaxgp.inference.network_tuning import NetworkTuner
from jaxgp.inference.observations import refuse_data
from jaxgp.inference.posterior import Posterior
from jaxgp.inference.search import Factors
from jaxgp.kernels.base import Kernel
from jaxgp.likelihoods import Gaussian
from jaxgp.linalg.factor import TRUSTED_ERROR
from jaxgp.pytrees import PyTree, is_traced

P = TypeVar("P", bound=Posterior)


def tune(
    posterior: P,
    *,
    over: str | Sequence[str] | None = None,
    grid: Mapping[str, Any] | Sequence[float] | None = None,
    data: Any = None,
    refit: bool = True,
    per_layer: bool | None = None,
) -> P:
    """The posterior whose hyperparameters maximise the evidence.

    This is a host-side driver: it runs L-BFGS on their logarithms, from their present values. A
    variance of zero and a precision of `inf` stay as they are.

    Args:
        over: The names to tune: "noise_variance", "prior_precision", or a kernel's fields, such as
            "lengthscale". By default those of `grid`, or else all.
        grid: Values to try for some names, in place of a free search. A hyperparameter that is not
            one number is multiplied by them. A best value at the edge draws a warning.
        data: The batches again, for a posterior that was fitted from a stream.
        refit: Move a DNN2GP posterior to the linearised model's mode for every candidate, so its
            mean changes. Without, it keeps the network's mean, which is far cheaper for a large
            network with an approximate curvature.
        per_layer: Fit one prior precision for each array of weights (True) or one factor for them
            all (False). By default, one for each value in the prior as it was given.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"tune takes a posterior, but got a {type(posterior).__name__}.")
    if is_traced(posterior):
        raise InputError(
            "tune runs on the host. Under a trace, differentiate log_evidence instead."
        )
    posterior.require_finite(posterior.ok)
    if getattr(posterior, "y", True) is not None:
        refuse_data(data)
    tuner: Any
    if isinstance(posterior, NetworkPosterior):
        tuner = NetworkTuner(posterior, data, refit=refit, per_layer=per_layer)
    else:
        tuner = _KernelTuner(posterior)
    names, axes = _chosen(tuner.values, over, grid)
    start = jax.tree.map(
        lambda shape: np.zeros(shape.shape, posterior.dtype), {k: tuner.factors[k] for k in names}
    )
    return tuner.result(tuner.best(start, axes)).reported()


def _chosen(
    values: dict[str, PyTree], over: Any, grid: Any
) -> tuple[list[str], dict[str, search.Axis]]:
    names = [over] if isinstance(over, str) else None if over is None else list(over)
    if grid is not None and not isinstance(grid, Mapping):
        if len(names or values) != 1:
            raise InputError(f"grid must map names among {list(values)} to the values to try.")
        grid = {next(iter(names or values)): grid}
    names = (
        list(dict.fromkeys([*(names or ()), *(grid or ())]))
        if names is not None or grid
        else list(values)
    )
    if not names or not values.keys() >= set(names):
        raise InputError(f"over and grid take names among {list(values)}, but got {names}.")
    return names, {name: search.Axis.of(name, grid[name], values[name]) for name in grid or ()}


class _KernelTuner:
    """Every element of a kernel's floating fields has a factor of its own."""

    def __init__(self, posterior: Any) -> None:
        self.posterior = posterior
        self.values: dict[str, PyTree] = {}
        for name, leaf in _named_leaves(posterior.kernel):
            if name is not None:
                self.values.setdefault(name, []).append(jnp.asarray(leaf))
        self.factors = dict(self.values)
        if isinstance(likelihood := posterior.likelihood, Gaussian):
            self.values["noise_variance"] = likelihood.noise_variance
            self.factors["noise_variance"] = likelihood.tunable_noise()

    def best(self, start: Factors, grid: dict[str, search.Axis]) -> Factors:
        objective_fn = functools.partial(_kernel_objective, posterior=self.posterior)
        return search.maximise(objective_fn, start, grid, self.posterior.dtype)

    def result(self, factors: Factors) -> Posterior:
        return _retuned(factors, self.posterior)


def _named_leaves(kernel: Kernel) -> list[tuple[str | None, Any]]:
    """Each leaf with the name of its field, or None if it is a network's weight or no number."""
    named = []
    for path, leaf in jax.tree.leaves_with_path(kernel):
        fields = [key.name for key in path if isinstance(key, jax.tree_util.GetAttrKey)]
        name = next(field for field in fields if field not in ("left", "right"))
        named.append((name if name != "network" and checks.is_floating(leaf) else None, leaf))
    return named


def _retuned(factors: Factors, posterior: Any) -> Any:
    remaining = {name: iter(jax.tree.leaves(logs)) for name, logs in factors.items()}
    leaves = [
        search.scaled(leaf, next(remaining[name])) if name in remaining else leaf
        for name, leaf in _named_leaves(posterior.kernel)
    ]
    likelihood = posterior.likelihood
    if "noise_variance" in factors:
        noise = search.scaled(likelihood.noise_variance, factors["noise_variance"])
        likelihood = replace(likelihood, noise_variance=noise)
    return posterior.with_hyperparameters(
        jax.tree.unflatten(jax.tree.structure(posterior.kernel), leaves), likelihood
    )


@jax.jit
@jax.value_and_grad
def _kernel_objective(factors: Factors, posterior: Any) -> Array:
    candidate = _retuned(factors, posterior)
    return checks.nan_unless(candidate.system.error < TRUSTED_ERROR, candidate.evidence)
