"""The evidence of a GP as a function of its kernel's fields and its noise."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import InputError
from jaxgp.inference import room
from jaxgp.inference.gp.process import KernelProcess
from jaxgp.inference.gp.solver import Problem
from jaxgp.inference.tuning import search, starts
from jaxgp.inference.tuning.search import Factors, Peak
from jaxgp.kernels import arguments
from jaxgp.kernels.base import Kernel
from jaxgp.pytrees import Fixed

_NEARBY = 3.0  # a start within this log factor of another is in the same units
_TIE = 1e-3  # nats


def hyperparameters(kernel: Kernel) -> search.Hyperparameters:
    """The leaves that go by each field's name. Every element gets a factor of its own."""
    values: dict[str, list[jax.Array]] = {}
    for name, leaf in _named_leaves(kernel):
        if name is not None:
            values.setdefault(name, []).append(jnp.asarray(leaf))
    return {name: (leaves, leaves) for name, leaves in values.items()}


def highest(
    process: KernelProcess, start: Factors, grid: dict[str, search.Axis], log_prior: Any
) -> Peak:
    """Search from the present values, and once more from the best guess in the data's units.

    The second search is left out if the first began in those units and has beaten every guess.
    """
    present = hyperparameters(process.kernel) | process.likelihood._hyperparameters()
    values = {name: value for name, (value, _) in present.items()}
    doubts = _named_zeros({name: values[name] for name in start})
    objective_fn = process.method.objective(Partial(_retuned, process.problem))
    objective_fn = search.with_log_prior(objective_fn, log_prior, values)
    found = search.maximise(objective_fn, start, grid, process.dtype)
    if start.keys() - grid:
        guesses = _guesses(process, {name: present[name][1] for name in start})
        heights = np.nan_to_num([float(objective_fn(one)[0]) for one in guesses], nan=-np.inf)
        guess = guesses[heights.argmax()]
        nearby = max(np.abs(logs).max() for logs in jax.tree.leaves(guess)) < _NEARBY
        if not (nearby and found.value > heights.max() + _TIE):
            other = search.maximise(objective_fn, guess, grid, process.dtype)
            found = other if other.value > found.value + _TIE else found
    if not np.isfinite(found.value):
        return Peak()
    problem = _retuned(process.problem, found.factors)
    kernel = arguments.for_fit(problem.kernel, process.anchors)
    problem = replace(problem, kernel=kernel)
    tuned = KernelProcess.of(problem, process.method.solved(problem), process.output_shape)
    # A prior mean takes notice of the inputs, even if the kernel adds nothing to it.
    return Peak(
        tuned, found.doubts + doubts, tuned.prior_mean is None and starts.is_all_noise(tuned)
    )


def _named_zeros(values: Factors) -> tuple[str, ...]:
    """A warning that names the values of zero, which no factor moves; an error if all are zero."""
    zeros = {name: np.concatenate(jax.tree.leaves(v), axis=None) == 0 for name, v in values.items()}
    fixed = ", ".join(name for name, zero in zeros.items() if zero.any())
    advice = "tune multiplies each value by a factor. To tune it, start from a positive one"
    if all(zero.all() for zero in zeros.values()):
        raise InputError(f"There is nothing to tune: {fixed} is 0, and {advice}.")
    doubt = f"{fixed} stays fixed where it is 0, because {advice}; or leave it out of over=."
    return (doubt,) if fixed else ()


def _guesses(process: KernelProcess, present: Factors) -> list[Factors]:
    """The different log factors that take the `present` values to the data's own units."""
    data = process.observations().whole()
    y = replace(process.problem, data=data).centred if data.likelihood._quadratic else data.y
    power, likelihoods = starts.signal_and_noise(data.likelihood, replace(data, y=y))
    x, guesses = starts.sample_of(room.real_rows(process, data.x)), {}
    for reach in starts.REACHES:
        of_kernel = hyperparameters(starts.in_units(process.kernel, x, power, reach))
        for likelihood in likelihoods:
            new = of_kernel | likelihood._hyperparameters()
            guess = jax.tree.map(search.log_ratio, {k: new[k][1] for k in present}, present)
            guesses[str(jax.tree.map(lambda logs: logs.round(2).tolist(), guess))] = guess
    return list(guesses.values())


def _named_leaves(kernel: Kernel) -> list[tuple[str | None, Any]]:
    """Each leaf with the name of its field, or None if it is a network's weight or no number."""
    named: list[tuple[str | None, Any]] = []
    is_part = lambda node: isinstance(node, Kernel | Fixed) and node is not kernel
    for path, leaf in jax.tree.leaves_with_path(kernel, is_leaf=is_part):
        name = jax.tree_util.keystr(path[:1], simple=True)
        if isinstance(leaf, Fixed):
            named += [(None, weights) for weights in jax.tree.leaves(leaf)]
        elif isinstance(leaf, Kernel) and (name in ("left", "right") or kernel._inner_inputs):
            named += _named_leaves(leaf)  # as in a sum or product, they keep their own names
        elif isinstance(leaf, Kernel):  # inside a user's own, whose field names them all
            named += [(inner and name, value) for inner, value in _named_leaves(leaf)]
        else:
            named.append((name if checks.is_floating(leaf) else None, leaf))
    return named


@compiled
def _retuned(problem: Problem, factors: Factors) -> Problem:
    remaining = {name: iter(jax.tree.leaves(logs)) for name, logs in factors.items()}
    leaves = [
        search.scaled(leaf, next(remaining[name])) if name in remaining else leaf
        for name, leaf in _named_leaves(problem.kernel)
    ]
    kernel = jax.tree.unflatten(jax.tree.structure(problem.kernel), leaves)
    likelihood = search.scaled_likelihood(problem.data.likelihood, factors)
    return replace(problem, kernel=kernel, data=replace(problem.data, likelihood=likelihood))
