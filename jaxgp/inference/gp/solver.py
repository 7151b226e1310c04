"""The contract of a solver: one way to condition a GP on its data."""

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import InputError
from jaxgp.inference.gp.mean import PriorMean
from jaxgp.inference.gp.systems import System
from jaxgp.inference.method import Method
from jaxgp.kernels import tiled
from jaxgp.kernels.base import Kernel
from jaxgp.linalg import memory
from jaxgp.linalg.rounding import TRUSTED_ERROR
from jaxgp.observations import Batch
from jaxgp.pytrees import PyTree, pytree, static


@pytree
class Problem:
    """What is solved: a prior kernel, and observations of `outputs` latent values a row."""

    kernel: Kernel
    data: Any
    outputs: int = static()
    mean: PriorMean | None = None

    def offset(self, x: PyTree) -> Array | int:
        """The prior mean, (n, c)."""
        return 0 if self.mean is None else self.mean(x)

    @property
    def centred(self) -> Array:
        """The targets less the prior mean."""
        return self.data.y if self.mean is None else self.data.y - self.mean(self.data.x)

    @property
    def alike(self) -> bool:
        """Whether the outputs are independent, with one kernel matrix and one Gaussian noise."""
        return self.kernel.scalar and self.data.likelihood._alike_for_outputs

    @property
    def coupled(self) -> int:
        """g, the outputs that are solved for together: 1 if they are `alike`, and otherwise c."""
        return 1 if self.alike else self.outputs

    @property
    def has_one_matrix(self) -> bool:
        """Whether the noise is Gaussian, and a single matrix K + σ²I serves every target."""
        complete = self.data.likelihood._quadratic and not self.data.likelihood.gaps
        complete &= self.data.weights is None or not checks.known_false(self.data.weights)
        return complete and (self.alike or not self.kernel.scalar)

    def noise(self, jitter: Any = 0) -> Array:
        """The noise variance for each row of that matrix, (n, g). w copies divide it by w."""
        data, weights = self.data, self.data.weights
        noise = jnp.broadcast_to(data.likelihood.noise_variance, (data.rows, self.coupled)) + jitter
        return noise if weights is None else noise / jnp.where(weights > 0, weights, 1)[:, None]

    def surplus(self, jitter: Any = 0) -> Array:
        """The log likelihood of each row's copies, less that of one target with their `noise`."""
        if (data := self.data).weights is None:
            return jnp.zeros(data.rows, data.y.dtype)
        seen = data.likelihood._observed(data.y) & (data.weights[:, None] > 0)
        weights = jnp.where(seen, data.weights[:, None], 1)
        noise = jnp.where(seen, data.likelihood.noise_variance + jitter, 1)
        logs = jax.scipy.special.xlogy(weights - 1, 2 * math.pi * noise) + jnp.log(weights)
        return -0.5 * data.counted(logs.sum(1))


Objective = Callable[[PyTree], tuple[Array, PyTree]]
"""From hyperparameters to the evidence, which is NaN if rounding spoils it, and its gradient."""


@pytree
class Solver(Method):
    """A way to condition on data. A subclass gives `solved` and `elements`.

    The posterior mean is k(x*, X) α, and the covariance k(x*, x*) − k(x*, X) R k(X, x*).

    Attributes:
        system: R, once it is solved.
        coefficients: α, (n, c).
        evidence: log p(y | x). Like α, it is NaN unless `ok`.
        remedy: What to try when its matrix is ill-conditioned.
    """

    system: Any = field(default=None, kw_only=True)
    coefficients: Any = field(default=None, kw_only=True)
    evidence: Any = field(default=None, kw_only=True)
    ok: Any = field(default=None, kw_only=True)
    remedy: ClassVar[str] = "raise noise_variance, remove duplicate inputs, pass jitter="

    def solved(self, problem: Problem) -> Self:
        """A copy that holds the solution. `solution` makes its fields."""
        raise NotImplementedError

    def elements(self, problem: Problem) -> float | None:
        """The array elements that it holds beside tiles, or None if it cannot solve this."""
        raise NotImplementedError

    def extended(self, problem: Problem, old: Problem, new: Batch) -> Self:
        """The solution of `problem`, which is the one that it has solved with `new` rows added."""
        return self.solved(problem)

    def anchors(self, data: Any) -> PyTree:
        """X: the training inputs, or those that stand for them."""
        return data.x

    def sites(self, batch: Batch, f: Array, marginals: Array) -> tuple[Array, Array]:
        """The r and L by which it has counted these rows, given the posterior there."""
        return batch.residual(f), batch.root(f)

    def objective(self, problem_fn: Callable[[PyTree], Problem]) -> Objective:
        """What one search by `tune` climbs. `problem_fn` is a `Partial`, so it compiles once."""
        return lambda settings: _evidence_and_slope(settings, problem_fn, self)

    @compiled
    def trusted_evidence(self) -> Array:
        """The evidence, or NaN if rounding or an unfinished solve may have spoiled it."""
        trusted = self.system.error < TRUSTED_ERROR
        trusted &= True if self.convergence is None else self.convergence.converged
        return checks.nan_unless(trusted, self.evidence)


def reserve(solvers: dict[str, Solver], method: str, problem: Problem) -> int:
    """The bytes left for tiles, if that method can solve the problem and has room to.

    A refusal for want of room names those of the `solvers` that would fit.
    """
    needs = {name: size for name, solver in solvers.items() if (size := solver.elements(problem))}
    if method not in needs:
        raise InputError(
            f'method="{method}" needs Gaussian noise, which for a scalar kernel must be the same '
            'for all outputs, and no missing targets or weights of zero. Use "dense" or "inducing".'
        )
    dtype = tiled.dtype(problem.kernel, problem.data.example)
    account = memory.Account(solvers[method].memory_budget, dtype)
    return account.reserve(f"A GP on {problem.data.rows:,} points", method, needs.get, needs)


@compiled
@jax.value_and_grad
def _evidence_and_slope(settings: PyTree, problem_fn: Any, solver: Solver) -> Array:
    return solver.solved(problem_fn(settings)).trusted_evidence()


Fields = dict[str, Any]
"""What solving sets in a `Solver`, by name."""


def solution(system: System, alpha: Array, evidence: Array, ok: Any, **further: Array) -> Fields:
    """The fields for R and α, whose arrays are NaN if a factorisation or a search has failed.

    Args:
        ok: Whether the search for α succeeded.
        further: Results that a solver keeps beside those.
    """
    ok = (system.error < 1) & ok & jnp.isfinite(evidence)
    results = checks.nan_unless(ok, {"coefficients": alpha, "evidence": evidence, **further})
    return results | {"system": system, "ok": ok}


def noise_solution(system: System, y: Array, alpha: Array, count: Any, surplus: Array) -> Fields:
    """The `solution` under Gaussian noise, where α = R y and `count` of the targets are seen."""
    evidence = -0.5 * ((y * alpha).sum() + count * math.log(2 * math.pi) + system.log_det())
    return solution(system, alpha, evidence + surplus.sum(), True)
