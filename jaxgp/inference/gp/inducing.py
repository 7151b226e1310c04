"""A GP summarised at M inducing inputs, in time linear in n (Titsias, 2009).

The data meets the GP through the whitened values u at the inducing inputs, so the fit is that of a
linear model with features φ(x) = W k(Z, x), where W k(Z, Z) Wᵀ = I. What those leave unexplained
stays in the predictive variance, and is charged to the evidence, which for Gaussian noise is a
lower bound.
"""

import functools
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp import checks
from jaxgp.compiling import compiled, compiled_with
from jaxgp.inference.gp import systems
from jaxgp.inference.gp.mean import PriorMean
from jaxgp.inference.gp.solver import Fields, Problem, Solver, solution
from jaxgp.inference.gp.systems import Projected
from jaxgp.inference.method import inducing_count
from jaxgp.kernels import tiled
from jaxgp.kernels.base import Kernel
from jaxgp.linalg import newton
from jaxgp.linalg.derivatives import implicit_root
from jaxgp.linalg.factor import einsum, matmul, outer_square
from jaxgp.observations import Batch, Observations, stepping_for
from jaxgp.pytrees import PyTree, is_traced, pytree, static


@pytree
class Basis:
    """The features that the inducing inputs give a kernel, and sums of them over the data."""

    kernel: Kernel
    anchors: PyTree
    system: Projected
    mean: PriorMean | None

    @classmethod
    def of(cls, problem: Problem, anchors: PyTree) -> Self:
        """Before any data."""
        system = _prior_system(problem.kernel, anchors, problem.coupled)
        return cls(problem.kernel, anchors, system, problem.mean)

    def features(self, x: PyTree) -> Array:
        """φ, (Mg, n, g)."""
        return self.system.features(systems.gram_matrix(self.kernel, self.anchors, x))

    def latent(self, x: PyTree, features: Array, u: Array) -> Array:
        return _spanned(features, u) + (0 if self.mean is None else self.mean(x))

    def sum(self, term_fn: Any, data: Observations, *args: PyTree, extra: int = 0) -> PyTree:
        """Each row may hold `extra` elements beside its features."""
        each = 6 * len(self.system.whitener) * self.system.outputs + extra
        limit = tiled.account(self.kernel, self.anchors).rows(each)
        return data.sum(term_fn, self, *args, limit=limit)

    def sums(self, data: Observations, u: Array) -> "_Sums":
        return self.sum(_sums_term, data, u)


class _Sums(NamedTuple):
    """What some rows contribute at a given u."""

    loss: Array
    gradient: Array  #: of the loss, in u
    curvature: Array  #: Σ φΛφᵀ
    unexplained: Array  #: ½ Σ tr Λ (k − φᵀφ)
    rows: Array


def _spanned(features: Array, u: Array) -> Array:
    return einsum("rng,rh->ngh", features, u).reshape(features.shape[1], -1)


def _sums_term(batch: Batch, basis: Basis, u: Array) -> _Sums:
    features, g = basis.features(batch.x), basis.system.outputs
    latent_fn = functools.partial(basis.latent, batch.x, features)
    loss, gradient = jax.value_and_grad(lambda u: batch.loss(latent_fn(u)))(u)
    root = batch.root(latent_fn(u))[:, :g, :g]
    if u.shape[1] > 1:  # outputs that share their sums cannot have gaps, as traced targets may
        loss = checks.nan_unless(~jnp.isnan(batch.y).any(), loss)
    weighted = einsum("rnc,nck->rnk", features, root)
    if basis.kernel.scalar:
        prior = (tiled.variances(basis.kernel, batch.x) * (root**2).sum((1, 2))).sum()
    else:
        prior = einsum("nck,ncd,ndk->", root, tiled.block_variances(basis.kernel, batch.x), root)
    unexplained = 0.5 * u.shape[1] * (prior - (weighted**2).sum())
    curvature = outer_square(weighted.reshape(len(u), -1))
    return _Sums(loss, gradient, curvature, unexplained, jnp.asarray(batch.count, loss.dtype))


def _gradient_term(batch: Batch, basis: Basis, u: Array) -> Array:
    return jax.grad(lambda u: batch.loss(basis.latent(batch.x, basis.features(batch.x), u)))(u)


def _line_term(batch: Batch, basis: Basis, u: Array, move: Array) -> Array:
    features = basis.features(batch.x)
    f, df = basis.latent(batch.x, features, u), _spanned(features, move)
    return jax.vmap(lambda t: batch.loss(f + t * df))(newton.trial_lengths(f.dtype))


@compiled
def _newton_step(prior: Projected, sums: _Sums, u: Array) -> tuple[Array, Array]:
    """The step, and the gain that it promises."""
    move = -prior.observing(sums.curvature).factor.solve(sums.gradient + u)
    return move, -0.5 * jnp.vdot(sums.gradient + u, move)


def _mode(basis: Basis, data: Observations, u: Array) -> tuple[Array, Array]:
    """The u that minimises Σ ℓ + ½ uᵀu, with its derivatives, and whether it was reached."""
    fixed, fixed_data = lax.stop_gradient(basis), data.constant()
    stepping, rough = stepping_for(fixed_data), data.likelihood._fisher

    def propose(u: Array) -> newton.Proposal:
        move, gain = _newton_step(fixed.system, fixed.sums(stepping, u), u)
        lengths = newton.trial_lengths(u.dtype)
        penalties = jax.vmap(lambda t: 0.5 * ((u + t * move) ** 2).sum())(lengths)
        return newton.Proposal(move, gain, fixed.sum(_line_term, fixed_data, u, move) + penalties)

    u, converged = newton.minimise(propose, jnp.add, u, u.dtype, rough=rough)
    if is_traced(basis, data):
        factor = fixed.system.observing(fixed.sums(fixed_data, u).curvature).factor
        gradient_fn = lambda u: basis.sum(_gradient_term, data, u) + u
        u = implicit_root(gradient_fn, u, factor.solve, rough=rough)
    return u, converged


@pytree
class Inducing(Solver):
    """It reads the data only through sums, so that may be spread over devices.

    Attributes:
        inducing: Z; or, until they are picked, how many.
        whitened: The mean of u, (Mg, c/g).
        mesh: The devices that share the rows.
    """

    inducing: PyTree = 100
    whitened: Any = None
    mesh: Any = static(default=None, saved=False)
    name: ClassVar[str] = "inducing"
    remedy: ClassVar[str] = "raise noise_variance, take fewer inducing inputs or spread them out"

    def anchors(self, data: Observations) -> PyTree:
        return self.inducing

    def elements(self, problem: Problem) -> float:
        return 6.0 * self._features(problem) ** 2

    def _features(self, problem: Problem) -> int:
        return inducing_count(self.inducing, problem.data.rows) * problem.coupled

    def solved(self, problem: Problem) -> Self:
        data, basis = problem.data, Basis.of(problem, self.inducing)
        whitener, ok = basis.system.whitener, jnp.asarray(True)
        u = jnp.zeros((len(whitener), problem.outputs // problem.coupled), whitener.dtype)
        if not data.likelihood._quadratic:
            u, ok = _mode(basis, data, u)
        sums = basis.sums(data, u)
        sums = sums._replace(gradient=sums.gradient + u)  # with the prior's own
        return replace(self, **_absorbed(basis.system, u, -0.5 * (u**2).sum(), ok, sums))

    def extended(self, problem: Problem, old: Problem, new: Batch) -> Self:
        """Under Gaussian noise the old rows' sums stay as they are, so only the new are read."""
        if not new.likelihood._quadratic or problem.coupled != self.system.outputs:
            return self.solved(problem)
        basis = Basis(problem.kernel, self.inducing, self.system, problem.mean)
        sums = basis.sums(new, self.whitened)
        return replace(self, **_absorbed(self.system, self.whitened, self.evidence, self.ok, sums))


@compiled_with(static_argnames="outputs")
def _prior_system(kernel: Kernel, anchors: PyTree, outputs: int) -> Projected:
    return Projected.prior(systems.gram_matrix(kernel, anchors), outputs)


@compiled
def _absorbed(before: Projected, u: Array, evidence: Array, ok: Array, sums: _Sums) -> Fields:
    """A solution after further sums, taken at its mode u: one Newton step reaches the new one."""
    system = before.observing(sums.curvature)
    # As the noise falls, the evidence becomes a small difference of sums that grow as 1/σ².
    size = lax.stop_gradient((jnp.abs(sums.loss) + jnp.trace(sums.curvature)) / sums.rows)
    error = jnp.maximum(system.error, 4 * jnp.finfo(u.dtype).eps * size)
    system = replace(system, factor=replace(system.factor, error=error))
    move = -system.factor.solve(sums.gradient)
    evidence -= sums.loss + sums.unexplained + 0.5 * jnp.vdot(sums.gradient, move)
    evidence -= 0.5 * u.shape[1] * (system.log_det() - before.log_det())
    return whitened_solution(system, u + move, evidence, ok)


def whitened_solution(system: Projected, u: Array, evidence: Array, ok: Array) -> Fields:
    """The `solution` whose whitened mean is u, so that α = Wᵀ u."""
    alpha = matmul(system.whitener.T, u).reshape(len(u) // system.outputs, -1)
    return solution(system, alpha, evidence, ok, whitened=u)
