"""A GP summarised at M inducing inputs, in time linear in n (Titsias, 2009).

The data meets the GP through the whitened values u at the inducing inputs, so the fit is that of a
linear model with features φ(x) = W k(Z, x), where W k(Z, Z) Wᵀ = I. What those leave unexplained
stays in the predictive variance, and is charged to the evidence, which for Gaussian noise is a
lower bound.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp import checks
from jaxgp.inference import newton, systems
from jaxgp.inference.exact import KernelPosterior, Rounding
from jaxgp.inference.observations import Batch, Observations
from jaxgp.inference.systems import Projected
from jaxgp.kernels.base import Kernel
from jaxgp.likelihoods import Gaussian, Likelihood
from jaxgp.linalg.derivatives import implicit_root
from jaxgp.linalg.factor import einsum, matmul, outer_square
from jaxgp.linalg.iterative import iterate
from jaxgp.pytrees import PyTree, is_traced, pytree, row_count, take_rows


def coupled_outputs(kernel: Kernel, likelihood: Likelihood, c: int) -> int:
    """c, or 1 where one system serves all outputs alike."""
    same_noise = isinstance(likelihood, Gaussian) and jnp.shape(likelihood.noise_variance)[1:] in (
        (),
        (1,),
    )
    return 1 if kernel.scalar and same_noise else c


@pytree
class _Basis:
    kernel: Kernel
    anchors: PyTree
    system: Projected

    def features(self, x: PyTree) -> Array:
        """φ, (Mg, n, g)."""
        return self.system.features(systems.gram_matrix(self.kernel, self.anchors, x))

    def sum(self, term_fn: Any, data: Observations, *args: PyTree) -> PyTree:
        size, dtype = len(self.system.whitener), self.system.whitener.dtype
        limit = self.kernel.memory_budget / dtype.itemsize / (6 * size * self.system.outputs)
        return data.sum(term_fn, self, *args, limit=limit)


class _Sums(NamedTuple):
    loss: Array
    gradient: Array
    curvature: Array
    unexplained: Array  #: ½ Σ tr Λ (k − φᵀφ)
    rows: Array


def _latent(features: Array, u: Array) -> Array:
    return einsum("rng,rh->ngh", features, u).reshape(features.shape[1], -1)


def _sums_term(batch: Batch, basis: _Basis, u: Array) -> _Sums:
    features, g = basis.features(batch.x), basis.system.outputs
    loss, gradient = jax.value_and_grad(lambda u: batch.loss(_latent(features, u)))(u)
    root = batch.root(_latent(features, u))[:, :g, :g]
    weighted = einsum("rnc,nck->rnk", features, root)
    if basis.kernel.scalar:
        prior = (basis.kernel.variances(batch.x) * (root**2).sum((1, 2))).sum()
    else:
        prior = einsum("nck,ncd,ndk->", root, basis.kernel.block_variances(batch.x), root)
    unexplained = 0.5 * u.shape[1] * (prior - (weighted**2).sum())
    curvature = outer_square(weighted.reshape(len(u), -1))
    return _Sums(
        loss, gradient, curvature, unexplained, batch.weighted(jnp.ones_like(root[:, 0, 0])).sum()
    )


def _gradient_term(batch: Batch, basis: _Basis, u: Array) -> Array:
    return jax.grad(lambda u: batch.loss(_latent(basis.features(batch.x), u)))(u)


def _line_term(batch: Batch, basis: _Basis, u: Array, move: Array) -> Array:
    features = basis.features(batch.x)
    f, df = _latent(features, u), _latent(features, move)
    return jax.vmap(lambda t: batch.loss(f + t * df))(newton.trial_lengths(f.dtype))


@jax.jit
def _newton_step(prior: Projected, sums: _Sums, u: Array) -> tuple[Array, Array]:
    """The step, and the gain that it promises."""
    move = -prior.observing(sums.curvature).factor.solve(sums.gradient + u)
    return move, -0.5 * jnp.vdot(sums.gradient + u, move)


def _mode(basis: _Basis, data: Observations, u: Array) -> tuple[Array, Array]:
    fixed, fixed_data = lax.stop_gradient(basis), data.constant()

    def step(state: tuple[newton.Progress, Array]) -> tuple[newton.Progress, Array]:
        progress, u = state
        move, decrement = _newton_step(fixed.system, fixed.sum(_sums_term, fixed_data, u), u)
        penalties = jax.vmap(lambda t: 0.5 * ((u + t * move) ** 2).sum())(
            newton.trial_lengths(u.dtype)
        )
        progress, length = progress.advance(
            decrement, fixed.sum(_line_term, fixed_data, u, move) + penalties
        )
        return progress, u + length * move

    progress, u = iterate(lambda state: state[0].going, step, (newton.Progress.start(u.dtype), u))
    if is_traced(basis, data):
        factor = fixed.system.observing(fixed.sum(_sums_term, fixed_data, u).curvature).factor
        u = implicit_root(lambda u: basis.sum(_gradient_term, data, u) + u, u, factor.solve)
    return u, progress.converged


@pytree
class SparsePosterior(KernelPosterior):
    """What `condition(method="inducing")` returns. `anchors` are the inducing inputs.

    Attributes:
        whitened: The mean of u, (Mg, c/g).
        data: The training data, which tuning reads again.
    """

    system: Projected
    whitened: Array
    data: Any
    remedy: ClassVar[str] = "raise noise_variance, take fewer inducing inputs or spread them out"

    @classmethod
    def fit(
        cls, kernel: Kernel, anchors: PyTree, data: Observations, shape: tuple[int, ...]
    ) -> Self:
        c = math.prod(shape)
        g = coupled_outputs(kernel, data.likelihood, c)
        basis = _Basis(kernel, anchors, _prior_system(kernel, anchors, g))
        dtype = basis.system.whitener.dtype
        u, converged = jnp.zeros((row_count(anchors) * g, c // g), dtype), jnp.asarray(True)
        if not isinstance(data.likelihood, Gaussian):
            u, converged = _mode(basis, data, u)
        sums = basis.sum(_sums_term, data, u)
        example, penalty = take_rows(anchors, slice(1)), 0.5 * (u**2).sum()
        prior = cls(
            kernel,
            data.likelihood,
            converged,
            example,
            shape,
            anchors,
            u,
            basis.system,
            -penalty,
            u,
            data,
        )
        return _absorbed(prior, sums._replace(gradient=sums.gradient + u))

    def with_hyperparameters(self, kernel: Kernel, likelihood: Likelihood) -> Self:
        return self.fit(
            kernel, self.anchors, replace(self.data, likelihood=likelihood), self.output_shape
        )

    def _updated(self, new: Batch) -> Self:
        data = replace(self.data.whole(), likelihood=self.likelihood).joined(new)
        alike = (
            coupled_outputs(self.kernel, data.likelihood, self.coefficients.shape[1])
            == self.system.outputs
        )
        if not isinstance(self.likelihood, Gaussian) or not alike:
            return self.fit(self.kernel, self.anchors, data, self.output_shape)
        sums = _Basis(self.kernel, self.anchors, self.system).sum(_sums_term, new, self.whitened)
        return _absorbed(replace(self, likelihood=data.likelihood, data=data), sums)


@jax.jit(static_argnames="outputs")
def _prior_system(kernel: Kernel, anchors: PyTree, outputs: int) -> Projected:
    return Projected.prior(systems.gram_matrix(kernel, anchors), outputs)


def _absorbed(posterior: Any, sums: _Sums) -> Any:
    """The posterior after further sums, taken at its mode: one Newton step reaches the new one."""
    fields = _absorb(posterior.system, posterior.whitened, posterior.evidence, posterior.ok, sums)
    rounding = Rounding.of(posterior.kernel, posterior.anchors, fields["coefficients"])
    return replace(posterior, **fields, rounding=rounding)


@jax.jit
def _absorb(before: Projected, u: Array, evidence: Array, ok: Array, sums: _Sums) -> dict[str, Any]:
    system = before.observing(sums.curvature)
    # As the noise falls, the evidence becomes a small difference of sums that grow as 1/σ².
    size = lax.stop_gradient((jnp.abs(sums.loss) + jnp.trace(sums.curvature)) / sums.rows)
    error = jnp.maximum(system.error, 4 * jnp.finfo(u.dtype).eps * size)
    system = replace(system, factor=replace(system.factor, error=error))
    move = -system.factor.solve(sums.gradient)
    evidence -= sums.loss + sums.unexplained + 0.5 * jnp.vdot(sums.gradient, move)
    evidence -= 0.5 * u.shape[1] * (system.log_det() - before.log_det())
    ok &= (system.error < 1) & jnp.isfinite(evidence)
    coefficients = matmul(system.whitener.T, u + move).reshape(len(u) // system.outputs, -1)
    results = {"whitened": u + move, "coefficients": coefficients, "evidence": evidence}
    return checks.nan_unless(ok, results) | {"system": system, "ok": ok}
