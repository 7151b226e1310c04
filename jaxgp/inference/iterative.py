"""Exact GP regression by preconditioned conjugate gradients, holding no n × n array at all."""

import functools
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxgp import checks
from jaxgp.errors import NumericalError
from jaxgp.inference import systems
from jaxgp.inference.exact import ExactPosterior
from jaxgp.inference.observations import Batch
from jaxgp.inference.options import Options
from jaxgp.inference.posterior import ESTIMATED_EVIDENCE
from jaxgp.inference.systems import NoiseSystem, Projected
from jaxgp.kernels.base import Kernel
from jaxgp.linalg import sharding
from jaxgp.linalg.derivatives import first_order_only
from jaxgp.linalg.factor import Cholesky, add_diagonal, matmul, outer_square
from jaxgp.linalg.iterative import Convergence, Solve, conjugate_gradients
from jaxgp.pytrees import PyTree, compiled, is_traced, pytree, take_rows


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


@jax.jit
def _preconditioner(kernel: Kernel, x: PyTree, noise: Array, options: Options) -> Preconditioner:
    n, g = noise.shape
    anchors = take_rows(x, jax.random.permutation(options.key, n)[: options.rank])
    features = Projected.prior(systems.gram_matrix(kernel, anchors), g).features(
        systems.gram_matrix(kernel, anchors, x)
    )
    features, noise = features.reshape(-1, n * g), noise.ravel()
    factor = Cholesky.of(add_diagonal(outer_square(features * lax.rsqrt(noise)[None]), 1))
    return lax.stop_gradient(Preconditioner(features, noise, factor))


@jax.jit(static_argnames="mesh")
def _products(kernel: Kernel, x: PyTree, noise: Array, rows: Array, mesh: Mesh | None) -> Array:
    """(K + σ²I) v for each row v. On a mesh, each device computes its own rows of K's tiles."""
    n, g = noise.shape
    columns = rows.T.reshape(n, g, -1)
    if mesh is None:
        products = kernel.apply(x, x, columns)
    else:
        own = take_rows(x, jnp.minimum(sharding.padded_rows(n, mesh), n - 1))
        products = sharding.map_shards(
            lambda own, k, x, v: k.apply(own, x, v), mesh, own, kernel, x, columns
        )
        products = lax.with_sharding_constraint(products, jax.NamedSharding(mesh, sharding.WHOLE))[
            :n
        ]
    return (products + noise[..., None] * columns).reshape(n * g, -1).T


@pytree
class Iterative(NoiseSystem):
    """K + σ²I as its ingredients. Every use of its inverse is a further solve.

    Attributes:
        log_dets: Each probe's estimate of log det(K + σ²I).
    """

    kernel: Kernel
    x: PyTree
    noise: Array
    preconditioner: Preconditioner
    options: Options
    log_dets: Array

    @property
    def error(self) -> Array:
        return self.preconditioner.factor.error

    def matrix_log_det(self) -> Array:
        return self.log_dets.mean()

    def run(self, rows: Array, mesh: Mesh | None = None) -> Solve:
        product_fn = Partial(
            functools.partial(_products, mesh=mesh), self.kernel, self.x, self.noise
        )
        settings = self.options.solver(rows.dtype)
        return conjugate_gradients(
            product_fn, rows, precondition_fn=self.preconditioner.solve, **settings
        )

    def solve(self, columns: Array) -> Array:
        solution, convergence, _ = self.run(columns.T)
        return checks.nan_unless(convergence.converged, solution.T)

    def split(self, columns: Array) -> tuple[Array, Array]:
        # 2bᵀx − xᵀAx errs by the square of the residual, and never overstates bᵀA⁻¹b.
        solution = self.solve(columns)
        return solution, 2 * columns - _products(
            self.kernel, self.x, self.noise, solution.T, None
        ).T


@pytree
class IterativePosterior(ExactPosterior):
    """What `condition(method="iterative")` returns.

    Attributes:
        convergence: The residual and iterations of the solve for the mean and the evidence.
    """

    system: Iterative
    convergence: Convergence

    @classmethod
    def fit(
        cls,
        kernel: Kernel,
        data: Batch,
        jitter: Array,
        shape: tuple[int, ...],
        options: Options,
        mesh: Mesh | None,
    ) -> Self:
        noise = systems.noise_rows(kernel, data.likelihood, data.y.shape) + jitter
        preconditioner = _preconditioner(kernel, data.x, noise, options)
        repeats = data.y.shape[1] // noise.shape[1]
        system = Iterative(repeats, kernel, data.x, noise, preconditioner, options, jnp.zeros(()))
        probes = preconditioner.sample(jax.random.fold_in(options.key, 1), options.draws)
        targets = data.y.reshape(noise.size, repeats).T
        solution, convergence, lanczos = system.run(jnp.concatenate([targets, probes]), mesh)
        log_dets = (
            preconditioner.log_det() + lanczos.quadrature(jnp.log, convergence.iterations)[repeats:]
        )
        if is_traced(solution):  # d log det A = E[zᵀA⁻¹ dA M⁻¹z] for z ~ N(0, M)
            turned = _products(kernel, data.x, noise, preconditioner.solve(probes), mesh)
            slopes = (lax.stop_gradient(solution[repeats:]) * turned).sum(1)
            log_dets += slopes - lax.stop_gradient(slopes)
        coefficients = solution[:repeats].T.reshape(data.y.shape)
        system = replace(system, log_dets=log_dets)
        return cls.solved(
            kernel, data, jitter, shape, system, coefficients, convergence=convergence
        )

    def log_evidence(self, refit: bool = False) -> Array:
        return first_order_only(self.evidence, ESTIMATED_EVIDENCE.format("iterative", "dense"))

    @property
    def evidence_error(self) -> Array:
        """The standard error of `log_evidence`, from its random probes."""
        return (
            0.5
            * self.system.repeats
            * jnp.std(self.system.log_dets, ddof=1)
            / len(self.system.log_dets) ** 0.5
        )

    def row_limit(self, x: PyTree, *, variance: bool) -> float:
        return super().row_limit(x, variance=variance) / (3 if variance else 1)

    def _updated(self, new: Batch) -> Self:
        mesh = sharding.mesh_of(self.coefficients)
        return self.fit(
            self.kernel,
            self.data.joined(new),
            self.jitter,
            self.output_shape,
            self.system.options,
            mesh,
        )

    def reported(self) -> Self:
        super().reported()
        self.convergence.report("The solve", "Raise rank, max_iterations or noise_variance.")
        return self

    def require_finite(self, finite: Array) -> None:
        if not checks.known_false(self.ok) and checks.known_false(finite):
            raise NumericalError(
                "The solves for the variances did not reach the tolerance. Condition with a larger "
                "rank, max_iterations or tolerance, or call predict(x, variance=False)."
            )
        super().require_finite(finite)
