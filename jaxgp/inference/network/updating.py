"""Adding rows to a network's posterior, and deciding whether its mean may stay where it is."""

import warnings
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxgp import inputs
from jaxgp.compiling import compiled
from jaxgp.errors import InputError, InputWarning
from jaxgp.inference.network import modes
from jaxgp.inference.network.curvature import workspace
from jaxgp.inference.network.curvature.base import Curvature, Sizes
from jaxgp.inference.network.process import NetworkProcess, is_sound
from jaxgp.jacobians.view import View, plain
from jaxgp.observations import Batch
from jaxgp.observations.batch import total
from jaxgp.pytrees import is_traced, under_trace

_SURPRISING = 5  # times the pull that rows are expected to have


def updated(old: NetworkProcess, new: Batch, refit: bool | None) -> NetworkProcess:
    """See `Posterior.update`."""
    model, name, kept = old.model, old.method.name, old.data
    if refit:
        old.require_linear_model()
    if kept is not None or not is_traced(old.rows):
        rows = new.rows + (int(old.rows) if kept is None else kept.rows)
        workspace({name: old.method}, name, Sizes.of(model, new)._replace(rows=rows))
    alike = inputs.example_shapes(new.x) == inputs.example_shapes(old.example)
    x = model.network.primed(new.x) if kept and isinstance(kept.x, View) else new.x
    new = replace(new, x=x, numbers=_numbers_after(old.rows, new.y))
    curvature = old.method.updated(model, new)
    if kept is not None and alike:
        data = old.observations().whole().joined(new)
        if curvature is None:
            process = old.at(model, data)
        else:
            process = replace(_plus(old, new, curvature), data=data, likelihood=data.likelihood)
        if refit or (refit is None and old.shift is not None):
            return modes.at_mode(process, data)
    else:
        if curvature is None or refit:
            problem = "did not keep them" if alike else "cannot join them to rows of this shape"
            what = "refit=True" if refit else f'Updating method="{name}"'
            remedy = "Update without it, then refit(data=...)" if refit else "Call dnn2gp"
            raise InputError(
                f"{what} reads the old rows again, and this posterior {problem}. {remedy} "
                "with all the batches."
            )
        new.require_summable("a posterior that does not keep its rows")
        likelihood = old.likelihood._joined(old.rows, new.likelihood, new.rows)
        process = replace(_plus(old, new, curvature), data=None, likelihood=likelihood)
    return process if refit is not None or under_trace(old, process) else _agreeing(old, process)


def _agreeing(old: NetworkProcess, new: NetworkProcess) -> NetworkProcess:
    """`new`, refitted if its new rows contradict its mean.

    They would otherwise leave narrow error bars around the wrong value.
    """
    distance, expected = map(float, _surprise(old, new))
    if not distance > _SURPRISING * expected:
        return new
    problem = f"The new rows move the mean by about {distance:.0f} standard deviations"
    if new.data is None or new.hessian:
        raise InputError(
            f"{problem}, and this posterior cannot be refitted here. Train the network again, "
            "or pass refit=False and then call refit(data=...) with all the rows."
        )
    message = f"{problem}, so it is refitted and is no longer the network's own output."
    warnings.warn(f"{message} Pass refit=True if that is meant.", InputWarning, stacklevel=5)
    return modes.at_mode(new, new.data)


def _plus(old: NetworkProcess, new: Batch, curvature: Curvature) -> NetworkProcess:
    """With that curvature, and with the new rows added to its sums."""
    added = *old.model.loss_and_gradient(new), new.rows
    loss, gradient, rows = total([(old.loss, old.loss_gradient, old.rows), added])
    ok = is_sound(curvature, loss, gradient)
    same = inputs.example_shapes(plain(new.x)) == inputs.example_shapes(old.example)
    if not same or new.weights is not None or old.ragged_outputs is not None:
        count = old.output_count() + new.copies() * old.model.outputs(new.x)
        old = replace(old, ragged_outputs=count)
    return replace(old, method=curvature, ok=ok, loss=loss, loss_gradient=gradient, rows=rows)


@compiled
def _numbers_after(rows: Array, y: Array) -> Array:
    return (rows + jnp.arange(len(y))).astype(jnp.int32)


@compiled
def _surprise(before: NetworkProcess, after: NetworkProcess) -> tuple[Array, Array]:
    """How far the new rows pull the mean, and how far rows that the network fits would.

    Both are in posterior standard deviations. The square of the second is the number of weights
    that the new rows determine, which the rise in the log determinant bounds.
    """
    pull = after.loss_gradient - before.loss_gradient
    learnt = after.method.log_det() - before.method.log_det()
    square = jnp.vdot(pull, after.method.solve(after.model, pull[None]))
    return jnp.sqrt(square), jnp.sqrt(learnt.clip(1))
