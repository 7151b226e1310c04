"""Exact GP regression by preconditioned conjugate gradients, holding no n × n array at all."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.inference.gp import systems
from jaxgp.inference.gp.solver import Objective, Problem, Solver, noise_solution
from jaxgp.inference.gp.systems import NoiseSystem, Projected
from jaxgp.inference.method import Stopping
from jaxgp.kernels import tiled
from jaxgp.kernels.base import Kernel
from jaxgp.linalg import sharding
from jaxgp.linalg.factor import Cholesky, add_diagonal, matmul, outer_square
from jaxgp.linalg.iterative import Solve, conjugate_gradients
from jaxgp.linalg.rounding import TRUSTED_SHIFT
from jaxgp.pytrees import PyTree, is_traced, pytree, static, take_rows


@pytree
class Preconditioner:
    """M = ΦᵀΦ + σ²I, with Φ the Nyström features of `rank` random training points."""

    features: Array
    noise: Array
    factor: Cholesky

    def log_det(self) -> Array:
        return self.factor.log_det() + jnp.log(self.noise).sum()

    @compiled
    def solve(self, rows: Array) -> Array:
        scaled = rows / self.noise[None]
        inner = self.factor.solve(matmul(self.features, scaled.T))
        return scaled - matmul(inner.T, self.features) / self.noise[None]

    def sample(self, key: Array, count: int) -> Array:
        rank = len(self.features)
        signs = jax.random.rademacher(key, (count, rank + len(self.noise)), self.noise.dtype)
        return matmul(signs[:, :rank], self.features) + signs[:, rank:] * jnp.sqrt(self.noise)[None]


@jax.jit(static_argnums=4)
def _preconditioner(kernel: Kernel, x: PyTree, noise: Array, seed: Array, rank: int) -> Any:
    n, g = noise.shape
    anchors = take_rows(x, jax.random.permutation(jax.random.key(seed), n)[:rank])
    prior, noise = Projected.prior(systems.gram_matrix(kernel, anchors), g), noise.ravel()
    features = prior.features(systems.gram_matrix(kernel, anchors, x)).reshape(-1, n * g)
    factor = Cholesky.of(add_diagonal(outer_square(features * lax.rsqrt(noise)[None]), 1))
    return lax.stop_gradient(Preconditioner(features, noise, factor))


@jax.jit(static_argnames="mesh")
def _products(kernel: Kernel, x: PyTree, noise: Array, rows: Array, mesh: Mesh | None) -> Array:
    """(K + σ²I) v for each row v. On a mesh, each device computes its own rows of K's tiles."""
    n, g = noise.shape
    columns = rows.T.reshape(n, g, -1)
    if mesh is None:
        products = tiled.apply(kernel, x, x, columns)
    else:
        own = take_rows(x, jnp.minimum(sharding.padded_rows(n, mesh), n - 1))
        products = sharding.map_shards(
            lambda own, k, x, v: tiled.apply(k, own, x, v), mesh, own, kernel, x, columns
        )
        products = sharding.gathered(products, mesh)[:n]
    return (products + noise[..., None] * columns).reshape(n * g, -1).T


@pytree
class Implicit(NoiseSystem):
    """K + σ²I as its ingredients. Every use of its inverse is a further solve.

    Attributes:
        log_dets: Each probe's estimate of log det(K + σ²I).
    """

    kernel: Kernel
    x: PyTree
    noise: Array
    preconditioner: Preconditioner
    stopping: Stopping
    log_dets: Array
    copies: ClassVar[int] = 12

    @property
    def error(self) -> Array:
        return self.preconditioner.factor.error

    def log_det(self) -> Array:
        return self.repeats * self.log_dets.mean()

    def run(self, rows: Array, mesh: Mesh | None = None, loosest: Array | None = None) -> Solve:
        """Conjugate gradients for each row, (k, ng). The default tolerance is at most `loosest`."""
        fn = Partial(functools.partial(_products, mesh=mesh), self.kernel, self.x, self.noise)
        limits = self.stopping.limits(rows.dtype)
        if loosest is not None and self.stopping.tolerance is None:
            limits["tolerance"] = jnp.minimum(limits["tolerance"], loosest)
        return conjugate_gradients(fn, rows, precondition_fn=self.preconditioner.solve, **limits)

    def solve(self, columns: Array) -> Array:
        solved, convergence, _ = self.run(columns.T)
        return checks.nan_unless(convergence.converged, solved.T)

    def split(self, columns: Array) -> tuple[Array, Array]:
        # 2bᵀx − xᵀAx errs by the square of the residual, and never overstates bᵀA⁻¹b.
        solved = self.solve(columns)
        return solved, 2 * columns - _products(self.kernel, self.x, self.noise, solved.T, None).T


@pytree
class Iterative(Solver, Stopping):
    """It estimates the log determinant from random probes, solved for beside the targets.

    Attributes:
        rank: The points in the preconditioner.
        draws: The probes.
        mesh: The devices that share its products.
    """

    jitter: Any = 0.0
    rank: int = static(default=200)
    draws: int = static(default=16)
    mesh: Mesh | None = static(default=None, saved=False)
    name: ClassVar[str] = "iterative"
    grows_in_place: ClassVar[bool] = False

    def elements(self, problem: Problem) -> float | None:
        n, g = problem.data.rows, problem.coupled
        vectors = 3.0 * min(n, self.rank) * g * g + 10 * (problem.outputs + g * self.draws)
        return n * vectors if problem.has_one_matrix else None

    def solved(self, problem: Problem) -> Self:
        return self._with_probes(problem)[0]

    def objective(self, problem_fn: Callable[[PyTree], Problem]) -> Objective:
        """The gradient reuses the probes of a plain solve.

        Differentiating `solved` would take a second solve, and a quadrature of `max_iterations`
        nodes, since a trace cannot tell how few were used.
        """

        def objective_fn(settings: PyTree) -> tuple[Array, PyTree]:
            solved, *probes = self._with_probes(problem_fn(settings))
            return solved.trusted_evidence(), _slope(settings, problem_fn, solved, *probes)

        return objective_fn

    def _with_probes(self, problem: Problem) -> tuple[Self, Array, Array]:
        """The solution, the probes z, and A⁻¹z for A = K + σ²I."""
        kernel, data, mesh = problem.kernel, problem.data, self.mesh
        noise, repeats = problem.noise(self.jitter), problem.outputs // problem.coupled
        preconditioner = _preconditioner(kernel, data.x, noise, self.seed, self.rank)
        stopping = Stopping(self.tolerance, self.max_iterations, self.time_limit)
        system = Implicit(repeats, kernel, data.x, noise, preconditioner, stopping, jnp.zeros(()))
        probes = preconditioner.sample(jax.random.fold_in(self.key, 1), self.draws)
        targets = (y := problem.centred).reshape(noise.size, repeats).T
        rows, loosest = jnp.concatenate([targets, probes]), _loosest_tolerance(targets, noise)
        solved, convergence, lanczos = system.run(rows, mesh, loosest)
        alpha, answers = solved[:repeats].T.reshape(y.shape), solved[repeats:]
        log_dets = lanczos.quadrature(jnp.log, convergence.iterations)[repeats:]
        if is_traced(solved):  # d log det A = E[zᵀA⁻¹ dA M⁻¹z] for z ~ N(0, M)
            turned = _products(kernel, data.x, noise, preconditioner.solve(probes), mesh)
            slopes = (lax.stop_gradient(answers) * turned).sum(1)
            log_dets += slopes - lax.stop_gradient(slopes)
        system = replace(system, log_dets=preconditioner.log_det() + log_dets)
        fields = noise_solution(system, y, alpha, y.size, problem.surplus(self.jitter))
        return replace(self, convergence=convergence, **fields), probes, answers

    def evidence_draws(self) -> Array:
        return -0.5 * self.system.repeats * self.system.log_dets


@compiled
def _loosest_tolerance(targets: Array, noise: Array) -> Array:
    """The relative residual at which each target is out by a tenth of its noise's deviation.

    Beside targets that are far from zero, a residual that is relatively small can be many times the
    noise, and it would move the mean by as much.
    """
    squares = lax.stop_gradient(targets**2 / noise.reshape(1, -1)).mean(1).max()
    return TRUSTED_SHIFT * lax.rsqrt(squares)


@jax.jit
@jax.grad
def _slope(
    settings: PyTree, problem_fn: Any, solved: Iterative, probes: Array, answers: Array
) -> Array:
    """d evidence = ½ αᵀ dA α − ½ d log det A, from one product with A."""
    problem, system = problem_fn(settings), solved.system
    noise, alpha = problem.noise(solved.jitter), solved.coefficients.reshape(-1, system.repeats).T
    left = jnp.concatenate([alpha, -system.repeats / len(probes) * answers])
    right = jnp.concatenate([alpha, system.preconditioner.solve(probes)])
    products = _products(problem.kernel, problem.data.x, noise, right, solved.mesh)
    return 0.5 * (left * products).sum() + problem.surplus(solved.jitter).sum()
