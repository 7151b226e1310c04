"""The exact GP posterior for Gaussian noise, and Laplace's approximation for other likelihoods."""

import math
import warnings
from dataclasses import field
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp import checks
from jaxgp.errors import InputError, NumericalError, PrecisionWarning
from jaxgp.inference import newton, systems
from jaxgp.inference.observations import Batch
from jaxgp.inference.posterior import BLURRED_MEANS, Posterior, cancellation
from jaxgp.inference.systems import System
from jaxgp.kernels.base import Kernel, times_identity
from jaxgp.likelihoods import Gaussian, Likelihood
from jaxgp.linalg.derivatives import implicit_root
from jaxgp.linalg.factor import add_diagonal, report_factorisation
from jaxgp.linalg.spectral import gaussian_draws
from jaxgp.pytrees import PyTree, pytree, row_count, take_rows


@pytree
class Rounding:
    """What float32 costs a kernel posterior, beyond the error of its factorisation.

    Attributes:
        kernel: The relative error of one of the kernel's values.
        mean: That of the sum Σᵢ k(x*, xᵢ) αᵢ, (1, c). Its terms cancel if y is far from zero.
    """

    kernel: Array
    mean: Array

    @staticmethod
    @jax.jit
    def of(kernel: Kernel, anchors: PyTree, coefficients: Array) -> "Rounding | None":
        """None in float64, where it never counts."""
        if coefficients.dtype == jnp.float64:
            return None
        kernel, anchors, coefficients = lax.stop_gradient((kernel, anchors, coefficients))
        variances = kernel.variances(anchors)[:, None]
        terms = jnp.sqrt(variances.mean()) * jnp.sqrt(variances) * coefficients
        relative = jnp.finfo(terms.dtype).eps * jnp.asarray(
            kernel.sensitivity(anchors), terms.dtype
        )
        return Rounding(relative, relative * jnp.linalg.norm(terms, axis=0, keepdims=True))


@pytree
class KernelPosterior(Posterior):
    """A posterior whose mean is k(x*, X) α and whose covariance is k(x*, x*) − k(x*, X) R k(X, x*).

    Attributes:
        anchors: X: the training inputs, or the inducing inputs that stand for them.
        coefficients: α, (n, c).
    """

    anchors: PyTree
    coefficients: Array
    system: System
    evidence: Array
    rounding: Rounding | None = field(default=None, kw_only=True)
    remedy: ClassVar[str] = "raise noise_variance, remove duplicate inputs, pass jitter="

    def log_evidence(self, refit: bool = False) -> Array:
        """log p(y | x). `refit` changes nothing here, as the posterior already sits at its mode."""
        return self.evidence

    def mean(self, x: PyTree) -> Array:
        return self.kernel.apply(x, self.anchors, self.coefficients[..., None])[..., 0]

    def mean_rounding(self) -> Array | float:
        return 0.0 if self.rounding is None else self.rounding.mean

    def marginals(self, x: PyTree) -> tuple[Array, Array | None]:
        c, relative = self.coefficients.shape[1], self.rounding and self.rounding.kernel
        return conditional_marginals(self.kernel, self.anchors, self.system, x, c, relative)

    def joint(self, x: PyTree) -> Array:
        joint = conditional_joint(self.kernel, self.anchors, self.system, x)
        c = self.coefficients.shape[1]
        return joint if joint.shape[1] == c else times_identity(joint[:, 0, :, 0], c)

    def draws(self, key: Array, x: PyTree, count: int) -> Array:
        joint = conditional_joint(self.kernel, self.anchors, self.system, x)
        (m, g), c = joint.shape[:2], self.coefficients.shape[1]
        draws = gaussian_draws(key, joint.reshape(m * g, m * g), count * c // g)
        return draws.reshape(count, c // g, m, g).swapaxes(1, 2).reshape(count, m, c)

    def row_limit(self, x: PyTree, *, variance: bool) -> float:
        n, c = self.coefficients.shape
        shared = self.kernel.scalar and (not variance or isinstance(self.likelihood, Gaussian))
        return self.kernel.memory_budget / self.dtype.itemsize / (4 * n * (c if shared else c * c))

    def with_hyperparameters(self, kernel: Kernel, likelihood: Likelihood) -> "KernelPosterior":
        """The same data under another kernel and likelihood, for tuning."""
        raise InputError(
            'Only the methods "dense" and "inducing" can be tuned. Tune one of those, then '
            "condition with its kernel and likelihood."
        )

    def reported(self) -> Self:
        n, c = self.coefficients.shape
        size = n * (1 if self.kernel.scalar else c)
        report_factorisation(
            self.system.doubt,
            f"The kernel matrix ({size} × {size})",
            self.remedy,
        )
        if checks.known_false(self.ok):
            raise NumericalError(
                f"No finite mode or evidence was found at {self.dtype} precision. Lower the "
                "kernel's variance, scale y down, or use float64."
            )
        if self.rounding is not None and checks.known_false(_resolves(self)):
            warnings.warn(BLURRED_MEANS, PrecisionWarning, stacklevel=3)
        return self


@jax.jit
def _resolves(posterior: KernelPosterior) -> Array:
    return jnp.logical_not(posterior.blurs(jnp.zeros_like(posterior.coefficients[:1])))


def conditional_marginals(
    kernel: Kernel, anchors: PyTree, system: System, x: PyTree, c: int, relative: Any = None
) -> tuple[Array, Array]:
    """Each point's posterior covariance, and the rounding error of its variances (m, c)."""
    cross = systems.gram_matrix(kernel, anchors, x)
    reduction = system.reduction(cross, joint=False)
    if kernel.scalar:
        variances = jnp.broadcast_to(kernel.variances(x)[:, None], (row_count(x), c))
        prior = variances if reduction.ndim == 2 else jax.vmap(jnp.diag)(variances)
    else:
        prior = kernel.block_variances(x)
        variances, reduction = jnp.einsum("mcc->mc", prior), reduction.reshape(prior.shape)
    return prior - reduction, cancellation(variances, relative) + system.reduction_error(cross)


def conditional_joint(kernel: Kernel, anchors: PyTree, system: System, x: PyTree) -> Array:
    """(m, c, m, c), or (m, 1, m, 1) where all outputs are alike."""
    reduction = system.reduction(systems.gram_matrix(kernel, anchors, x), joint=True)
    prior = systems.gram_matrix(kernel, x)
    return (times_identity(prior, reduction.shape[1]) if kernel.scalar else prior) - reduction


@pytree
class ExactPosterior(KernelPosterior):
    """What `condition` returns. See `Posterior` for its methods.

    Attributes:
        y: The training targets.
        jitter: What was added, on request, to the diagonal of the kernel matrix.
    """

    y: Array
    jitter: Array

    @property
    def x(self) -> PyTree:
        return self.anchors

    @property
    def data(self) -> Batch:
        return Batch(self.anchors, self.y, self.likelihood)

    @classmethod
    def solved(
        cls,
        kernel: Kernel,
        data: Batch,
        jitter: Array,
        shape: tuple[int, ...],
        system: System,
        coefficients: Array | None = None,
        loss: Array | None = None,
        converged: Any = True,
        **fields: Any,
    ) -> Self:
        """From a system and, if they are not those of Gaussian noise, its α and penalised loss."""
        if coefficients is None:
            coefficients = system.apply(data.y)
        if loss is None:
            loss = 0.5 * ((data.y * coefficients).sum() + data.y.size * math.log(2 * math.pi))
        evidence = -loss - 0.5 * system.log_det()
        ok = (system.error < 1) & converged & jnp.isfinite(evidence)
        coefficients, evidence = checks.nan_unless(ok, (coefficients, evidence))
        head = kernel, data.likelihood, ok, take_rows(data.x, slice(1)), shape
        fields["rounding"] = Rounding.of(kernel, data.x, coefficients)
        return cls(*head, data.x, coefficients, system, evidence, data.y, jitter, **fields)

    def with_hyperparameters(self, kernel: Kernel, likelihood: Likelihood) -> KernelPosterior:
        if type(self) is not ExactPosterior:
            return super().with_hyperparameters(kernel, likelihood)
        return fit_exact(kernel, Batch(self.x, self.y, likelihood), self.jitter, self.output_shape)

    def _updated(self, new: Batch) -> Self:
        return _extended(self, new, self.data.joined(new))


@jax.jit
def _extended(posterior: ExactPosterior, new: Batch, data: Batch) -> Any:
    kernel, system, jitter = posterior.kernel, posterior.system, posterior.jitter
    if not isinstance(data.likelihood, Gaussian):  # a new mode changes Λ at every old point
        return fit_exact(kernel, data, jitter, posterior.output_shape)
    cross, gram = (
        systems.gram_matrix(kernel, posterior.x, new.x),
        systems.gram_matrix(kernel, new.x),
    )
    noise = data.likelihood.take(slice(-new.rows, None)).noise_variance + jitter
    system = systems.extended_noise_system(system, cross, gram, noise, new.y.shape[1])
    if system is None:
        return fit_exact(kernel, data, jitter, posterior.output_shape)
    return posterior.solved(kernel, data, jitter, posterior.output_shape, system)


@jax.jit(static_argnames="shape")
def fit_exact(kernel: Kernel, data: Batch, jitter: Array, shape: tuple[int, ...]) -> ExactPosterior:
    gram, c, likelihood = systems.gram_matrix(kernel, data.x), math.prod(shape), data.likelihood
    if isinstance(likelihood, Gaussian):
        system = systems.noise_system(gram, likelihood.noise_variance + jitter, c)
        return ExactPosterior.solved(kernel, data, jitter, shape, system)
    size = math.prod(gram.shape[: gram.ndim // 2])
    gram = add_diagonal(gram.reshape(size, size), jitter).reshape(gram.shape)
    coefficients, converged = _mode(gram, likelihood, data.y, c)
    f = systems.times(gram, coefficients)
    system = systems.laplace_system(gram, likelihood, f, data.y)
    loss = data.loss(f) + 0.5 * (coefficients * f).sum()
    return ExactPosterior.solved(kernel, data, jitter, shape, system, coefficients, loss, converged)


def _mode(gram: Array, likelihood: Likelihood, y: Array, c: int) -> tuple[Array, Any]:
    """The α for which f = K α minimises Σ ℓ + ½ fᵀK⁻¹f, with its implicit derivative."""
    fixed_gram, fixed, fixed_y = lax.stop_gradient((gram, likelihood, y))

    def system_at(alpha: Array) -> System:
        f = systems.times(fixed_gram, alpha)
        return systems.laplace_system(fixed_gram, fixed, f, fixed_y)

    def solve(system: System, v: Array) -> Array:
        """(I + Λ K)⁻¹ v."""
        return v - system.apply(systems.times(fixed_gram, v))

    def step(state: tuple[newton.Progress, Array]) -> tuple[newton.Progress, Array]:
        progress, alpha = state
        descent = -fixed.residual(systems.times(fixed_gram, alpha), fixed_y) - alpha
        move = solve(system_at(alpha), descent)
        f, df = systems.times(fixed_gram, alpha), systems.times(fixed_gram, move)

        def objective(t: Array) -> Array:
            moved = f + t * df
            return fixed.nll(moved, fixed_y).sum() + 0.5 * ((alpha + t * move) * moved).sum()

        objectives = jax.vmap(objective)(newton.trial_lengths(gram.dtype))
        progress, length = progress.advance(0.5 * (descent * df).sum(), objectives)
        return progress, alpha + length * move

    start = newton.Progress.start(gram.dtype), jnp.zeros((len(y), c), gram.dtype)
    progress, alpha = lax.while_loop(lambda state: state[0].going, step, start)
    system = system_at(alpha)
    alpha = implicit_root(
        lambda alpha: alpha + likelihood.residual(systems.times(gram, alpha), y),
        alpha,
        lambda v: solve(system, v),
        lambda v: v - systems.times(fixed_gram, system.apply(v)),
    )
    return alpha, progress.converged
