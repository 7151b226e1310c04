"""The evidence of a GP as a function of its kernel's fields and its noise."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgp import checks
from jaxgp.inference.gp.posterior import KernelPosterior
from jaxgp.inference.gp.solver import Problem
from jaxgp.inference.tuning import search, starts
from jaxgp.inference.tuning.search import Factors
from jaxgp.jacobians.network import Network
from jaxgp.kernels.base import Kernel
from jaxgp.pytrees import PyTree

_NEARBY = 3.0  # a start within this log factor of another is in the same units
_TIE = 1e-3  # nats


class KernelTuner:
    """Every element of a kernel's floating fields has a factor of its own."""

    def __init__(self, posterior: KernelPosterior) -> None:
        self.posterior = posterior
        self.values = _values(posterior.kernel)
        self.factors = dict(self.values)
        for name, (value, tunable) in posterior.likelihood.hyperparameters().items():
            self.values[name], self.factors[name] = value, tunable

    def best(self, start: Factors, grid: dict[str, search.Axis]) -> tuple[Any, tuple[str, ...]]:
        """The tuned posterior, or None if no evidence could be computed; and any doubts."""
        solver, problem_fn = self.posterior.solver, Partial(_retuned, self.posterior.problem)
        objective_fn = functools.partial(solver.evidence_and_slope, problem_fn)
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
        if not np.isfinite(found.value):
            return None, found.doubts
        problem = problem_fn(found.factors)
        tuned = KernelPosterior.of(problem, solver.solved(problem), self.posterior.output_shape)
        return tuned, found.doubts

    def is_all_noise(self, tuned: Any) -> bool:
        evidence, outputs = float(tuned.log_evidence()), tuned.problem.outputs
        return starts.is_all_noise(evidence, tuned.likelihood, tuned.y, outputs)

    def _guesses(self, start: Factors) -> list[Factors]:
        """The different factors, for the names in `start`, that lead to the data's own units."""
        posterior, data = self.posterior, self.posterior.data.whole()
        power, likelihoods = starts.signal_and_noise(posterior.likelihood, data.y)
        x, guesses = starts.sample_of(data.x), {}
        for reach in starts.REACHES:
            values = _values(starts.in_units(posterior.kernel, x, power, reach))
            for likelihood in likelihoods:
                values |= {name: part for name, (_, part) in likelihood.hyperparameters().items()}
                guess = {
                    name: jax.tree.map(search.log_ratio, values[name], self.factors[name])
                    for name in start
                }
                guesses[str(jax.tree.map(lambda logs: logs.round(2).tolist(), guess))] = guess
        return list(guesses.values())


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


@jax.jit
def _retuned(problem: Problem, factors: Factors) -> Problem:
    remaining = {name: iter(jax.tree.leaves(logs)) for name, logs in factors.items()}
    leaves = [
        search.scaled(leaf, next(remaining[name])) if name in remaining else leaf
        for name, leaf in _named_leaves(problem.kernel)
    ]
    kernel = jax.tree.unflatten(jax.tree.structure(problem.kernel), leaves)
    likelihood = search.scaled_likelihood(problem.data.likelihood, factors)
    return replace(problem, kernel=kernel, data=replace(problem.data, likelihood=likelihood))
