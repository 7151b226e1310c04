"""Choosing hyperparameters by the evidence."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import checks
from jaxgp.errors import ConvergenceWarning, InputError, NumericalError
from jaxgp.inference import search, starts
from jaxgp.inference.network_posterior import NetworkPosterior
from jaxgp.inference.network_tuning import NetworkTuner
from jaxgp.inference.observations import refuse_data
from jaxgp.inference.posterior import Posterior
from jaxgp.inference.search import Factors
from jaxgp.jacobians.network import Network
from jaxgp.kernels.base import Kernel
from jaxgp.likelihoods import Gaussian
from jaxgp.linalg.factor import TRUSTED_ERROR
from jaxgp.pytrees import PyTree, under_trace

P = TypeVar("P", bound=Posterior)
_NEARBY = 3.0  # a start within this log factor of another is in the same units
_TIE = 1e-3  # nats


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

    This is a host-side driver: it runs L-BFGS on their logarithms, from their present values and
    from values in the units of the data. A variance of zero and a precision of `inf` stay as they
    are. A fit that ends as noise alone draws a `ConvergenceWarning`.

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
    if under_trace(posterior):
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
    tuned, doubts = tuner.best(start, axes)
    if tuned is None:
        raise NumericalError(
            f"The evidence cannot be computed at {posterior.dtype} precision from this start. "
            "Raise the noise variance or the prior precision, or use float64."
        )
    if tuner.is_all_noise(tuned):
        doubts += (
            "Tuning ended on a fit that is all noise: it explains the targets no better than a "
            "model that ignores the inputs. Check that y belongs to x, tune more of the "
            "hyperparameters, or try another kernel or network.",
        )
    for doubt in doubts:
        warnings.warn(doubt, ConvergenceWarning, stacklevel=2)
    return replace(tuned, columns=posterior.columns).reported()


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
        self.values = _values(posterior.kernel)
        self.factors = dict(self.values)
        if isinstance(likelihood := posterior.likelihood, Gaussian):
            self.values["noise_variance"] = likelihood.noise_variance
            self.factors["noise_variance"] = likelihood.tunable_noise()

    def best(self, start: Factors, grid: dict[str, search.Axis]) -> tuple[Any, tuple[str, ...]]:
        """The tuned posterior, or None if no evidence could be computed; and any doubts."""
        objective_fn = functools.partial(_kernel_objective, posterior=self.posterior)
        climb_fn = functools.partial(
            search.maximise, objective_fn, grid=grid, dtype=self.posterior.dtype
        )
        found = climb_fn(start)
        guesses = self._guesses(start)
        values = np.nan_to_num([float(objective_fn(guess)[0]) for guess in guesses], nan=-np.inf)
        guess = guesses[values.argmax()]
        nearby = max(np.abs(logs).max() for logs in jax.tree.leaves(guess)) < _NEARBY
        if start.keys() - grid and not (nearby and found.value > values.max() + _TIE):
            other = climb_fn(guess)
            found = other if other.value > found.value + _TIE else found
        finite = np.isfinite(found.value)
        return _retuned(found.factors, self.posterior) if finite else None, found.doubts

    def is_all_noise(self, tuned: Any) -> bool:
        data, outputs = tuned.data.whole(), math.prod(tuned.output_shape)
        return starts.is_all_noise(float(tuned.evidence), tuned.likelihood, data.y, outputs)

    def _guesses(self, start: Factors) -> list[Factors]:
        """The different factors, for the names in `start`, that lead to the data's own units."""
        posterior, data = self.posterior, self.posterior.data.whole()
        power, likelihoods = starts.signal_and_noise(posterior.likelihood, data.y)
        x, guesses = starts.sample_of(data.x), {}
        for reach in starts.REACHES:
            values = _values(starts.in_units(posterior.kernel, x, power, reach))
            for likelihood in likelihoods:
                if isinstance(likelihood, Gaussian):
                    values["noise_variance"] = likelihood.tunable_noise()
                guess = {
                    name: jax.tree.map(_log_ratio, values[name], self.factors[name])
                    for name in start
                }
                guesses[str(jax.tree.map(lambda logs: logs.round(2).tolist(), guess))] = guess
        return list(guesses.values())


def _log_ratio(new: Any, old: Any) -> np.ndarray:
    """Zero where there is none, as for a value that is zero or infinite."""
    with np.errstate(all="ignore"):
        logs = np.log(np.asarray(new, float) / np.asarray(old, float))
    return np.where(np.isfinite(logs), logs, 0).astype(old.dtype)


def _values(kernel: Kernel) -> dict[str, PyTree]:
    """The tunable leaves that go by each name."""
    values: dict[str, PyTree] = {}
    for name, leaf in _named_leaves(kernel):
        if name is not None:
            values.setdefault(name, []).append(jnp.asarray(leaf))
    return values


def _named_leaves(kernel: Kernel) -> list[tuple[str | None, Any]]:
    """Each leaf with the name of its field, or None if it is a network's weight or no number."""
    named: list[tuple[str | None, Any]] = []
    is_part = lambda node: isinstance(node, Kernel | Network) and node is not kernel
    for path, leaf in jax.tree.leaves_with_path(kernel, is_leaf=is_part):
        name = jax.tree_util.keystr(path[:1], simple=True)
        if isinstance(leaf, Network):
            named += [(None, weights) for weights in jax.tree.leaves(leaf)]
        elif isinstance(leaf, Kernel) and name in ("left", "right"):  # as in a sum or product
            named += _named_leaves(leaf)
        elif isinstance(leaf, Kernel):  # inside a user's own, whose field names them all
            named += [(inner and name, value) for inner, value in _named_leaves(leaf)]
        else:
            named.append((name if checks.is_floating(leaf) else None, leaf))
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
