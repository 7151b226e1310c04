"""`tune`: what was asked for, and what to tell of the result."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxgp.errors import ConvergenceWarning, InputError, NumericalError
from jaxgp.inference.network.process import NetworkProcess
from jaxgp.inference.posterior import Posterior
from jaxgp.inference.tuning import harm, kernel, network, search
from jaxgp.observations import refuse_data
from jaxgp.pytrees import under_trace

P = TypeVar("P", bound=Posterior)


def tune(
    posterior: P,
    *,
    over: str | Sequence[str] | None = None,
    grid: Mapping[str, Any] | Sequence[float] | None = None,
    data: Any = None,
    refit: bool = True,
    per_layer: bool | None = None,
    log_prior: Callable[[dict[str, Any]], Any] | None = None,
) -> P:
    """The posterior whose hyperparameters maximise the evidence.

    This is a host-side driver: it runs L-BFGS on their logarithms, from their present values and
    from values in the units of the data. A precision of `inf` stays as it is. So does a value of
    zero, which a `ConvergenceWarning` names, as it does a fit that ends as noise alone. Any
    calibration is dropped.

    Under Gaussian noise, an approximate curvature gets the values of the exact posterior wherever
    its own evidence would mislead. An approximate classifier is refused if its probabilities come
    out worse than the plain network's.

    Args:
        over: The names to tune: "prior_precision", or the fields of a kernel or a likelihood, such
            as "lengthscale" or "noise_variance". By default those of `grid`, or else all.
        grid: Values to try for some names, in place of a free search. A hyperparameter that is not
            one number is multiplied by them. A best value at the edge draws a warning.
        data: The batches again, for a posterior that was fitted from a stream.
        refit: Move a DNN2GP posterior to the linearised model's mode for every candidate, so its
            mean changes. Without, it keeps the network's mean, which is far cheaper for a large
            network with an approximate curvature.
        per_layer: Fit one prior precision for each array of weights (True) or one factor for them
            all (False). By default, one for each value in the prior as it was given.
        log_prior: A JAX function that is added to the evidence. It takes a dict of every
            hyperparameter by name, with a list where several parts of a kernel share the name.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"tune takes a posterior, but got a {type(posterior).__name__}.")
    if under_trace(posterior):
        raise InputError(
            "tune runs on the host. Under a trace, differentiate log_evidence instead."
        )
    process = posterior._process
    process.refuse_conformal("tune")
    doubtful = process.method.approximates and process.likelihood._classifies
    rows = harm.rows_to_check(process, data) if doubtful else None
    tuned = by_evidence(posterior, over, grid, data, refit, per_layer, log_prior)
    if rows is not None:
        harm.require_harmless(tuned._process, rows)
    return tuned


def by_evidence(
    posterior: P,
    over: Any,
    grid: Any,
    data: Any,
    refit: bool,
    per_layer: bool | None,
    log_prior: Any = None,
) -> P:
    """`tune`, for a caller that wants the hyperparameters whatever the probabilities are like."""
    posterior._process.require_finite(posterior.ok)
    process = replace(posterior._process, calibration=None)
    if process.data is not None:
        refuse_data(data)
    if isinstance(process, NetworkProcess):
        process, of_prior = network.hyperparameters(process, per_layer)
        highest_fn: Any = functools.partial(network.highest, data=data, refit=refit)
    else:
        of_prior, highest_fn = kernel.hyperparameters(process.kernel), kernel.highest
    of_likelihood = process.likelihood._hyperparameters()
    if name := min(of_prior.keys() & of_likelihood, default=None):
        raise InputError(
            f"The likelihood and the prior both have a hyperparameter {name!r}, and tune tells "
            "them apart by name. Rename the likelihood's field."
        )
    start, axes = _chosen(of_prior | of_likelihood, over, grid, process.dtype)
    if log_prior is not None:
        _require_log_prior(log_prior, of_prior | of_likelihood)
    tuned, doubts, all_noise = highest_fn(process, start, axes, log_prior)
    if tuned is None:
        raise NumericalError(
            f"The evidence cannot be computed at {process.dtype} precision from this start. "
            "Raise the noise variance or the prior precision, or use float64."
        )
    if all_noise:
        doubts += (
            "Tuning ended on a fit that is all noise: it explains the targets no better than a "
            "model that ignores the inputs. Check that y belongs to x, tune more of the "
            "hyperparameters, or try another kernel or network.",
        )
    for doubt in doubts:
        warnings.warn(doubt, ConvergenceWarning, stacklevel=3)
    return type(posterior)(replace(tuned, grown=process.grown).reported())


def _require_log_prior(log_prior: Any, known: search.Hyperparameters) -> None:
    values = {name: value for name, (value, _) in known.items()}
    try:
        height = float(search.log_prior_at(log_prior, values, {}))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"log_prior must be a function of one dict, {jax.tree.map(np.shape, values)} in "
            f"shapes, but it failed: {type(error).__name__}: {error}"
        ) from error
    if not np.isfinite(height):
        raise InputError(f"log_prior is {height} at the present values. Start where it is finite.")


def _chosen(
    known: search.Hyperparameters, over: Any, grid: Any, dtype: Any
) -> tuple[search.Factors, dict[str, search.Axis]]:
    """From `tune`'s arguments: log factors of zero for each name to tune, and the grid's axes."""
    names = [] if over is None else [over] if isinstance(over, str) else list(over)
    if grid is not None and not isinstance(grid, Mapping):
        if len(names or known) != 1:
            raise InputError(f"grid must map names among {list(known)} to the values to try.")
        grid = {next(iter(names or known)): grid}
    names = list(known) if over is None and not grid else [*names, *(grid or ())]
    if not names or not known.keys() >= set(names):
        raise InputError(f"over and grid take names among {list(known)}, but got {names}.")
    start = jax.tree.map(lambda like: np.zeros(like.shape, dtype), {k: known[k][1] for k in names})
    return start, {name: search.Axis.of(name, grid[name], known[name][0]) for name in grid or ()}
