"""The exact GP posterior for Gaussian noise, and Laplace's approximation for other likelihoods."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp import checks
from jaxgp.errors import NumericalError
from jaxgp.inference import newton, systems
from jaxgp.inference.posterior import Posterior
from jaxgp.inference.systems import System
from jaxgp.kernels.base import Kernel, times_identity
from jaxgp.likelihoods import Gaussian, Likelihood
from jaxgp.linalg.factor import gaussian_draws, report_factorisation
from jaxgp.pytrees import PyTree, compiled, pytree, row_count, take_rows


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

    def log_evidence(self, refit: bool = False) -> Array:
        """log p(y | x). `refit` changes nothing here, as the posterior already sits at its mode."""
        return self.evidence

    def mean(self, x: PyTree) -> Array:
        cross = systems.gram_matrix(self.kernel, self.anchors, x)
        return systems.times(
            cross.T if cross.ndim == 2 else cross.transpose(2, 3, 0, 1), self.coefficients
        )

    def marginals(self, x: PyTree) -> tuple[Array, Array | None]:
        return conditional_marginals(
            self.kernel, self.anchors, self.system, x, self.coefficients.shape[1]
        )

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


def conditional_marginals(
    kernel: Kernel, anchors: PyTree, system: System, x: PyTree, c: int
) -> tuple[Array, Array]:
    """Each point's posterior covariance, and its prior variances (m, c)."""
    reduction = system.reduction(systems.gram_matrix(kernel, anchors, x), joint=False)
    if not kernel.scalar:
        prior = kernel.block_variances(x)
        return prior - reduction, jnp.einsum("mcc->mc", prior)
    variances = jnp.broadcast_to(kernel.variances(x)[:, None], (row_count(x), c))
    prior = variances if reduction.ndim == 2 else jax.vmap(jnp.diag)(variances)
    return prior - reduction, variances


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

    @compiled
    def with_hyperparameters(self, kernel: Kernel, likelihood: Likelihood) -> "ExactPosterior":
        return fit_exact(kernel, self.x, self.y, likelihood, self.jitter, self.output_shape)

    def reported(self) -> "ExactPosterior":
        """This posterior, after raising or warning if its arithmetic went wrong."""
        n, c = self.coefficients.shape
        size = n * (1 if self.kernel.scalar else c)
        report_factorisation(
            self.system.error,
            f"The kernel matrix ({size} × {size})",
            "raise noise_variance, remove duplicate inputs, pass jitter=",
        )
        if checks.known_false(self.ok):
            raise NumericalError(
                f"Newton's method found no mode in {newton.MAX_STEPS} steps at {self.dtype} "
                "precision. Lower the kernel's variance, or use float64."
            )
        return self


@jax.jit(static_argnames="shape")
def fit_exact(
    kernel: Kernel,
    x: PyTree,
    y: Array,
    likelihood: Likelihood,
    jitter: Array,
    shape: tuple[int, ...],
) -> ExactPosterior:
    gram, c = systems.gram_matrix(kernel, x), math.prod(shape)
    if isinstance(likelihood, Gaussian):
        system = systems.noise_system(gram, likelihood.noise_variance + jitter, c)
        coefficients, converged = system.apply(y), True
        loss = 0.5 * ((y * coefficients).sum() + y.size * math.log(2 * math.pi))
    else:
        size = math.prod(gram.shape[: gram.ndim // 2])
        gram += jitter * jnp.eye(size, dtype=gram.dtype).reshape(gram.shape)
        coefficients, converged = _mode(gram, likelihood, y, c)
        f = systems.times(gram, coefficients)
        system = systems.laplace_system(gram, likelihood, f, y)
        loss = likelihood.nll(f, y).sum() + 0.5 * (coefficients * f).sum()
    evidence = -loss - 0.5 * system.log_det()
    ok = (system.error < 1) & converged & jnp.isfinite(evidence)
    coefficients, evidence = checks.nan_unless(ok, (coefficients, evidence))
    example = take_rows(x, slice(1))
    return ExactPosterior(
        kernel, likelihood, ok, example, shape, x, coefficients, system, evidence, y, jitter
    )


def _mode(gram: Array, likelihood: Likelihood, y: Array, c: int) -> tuple[Array, Any]:
    """The α for which f = K α minimises Σ ℓ + ½ fᵀK⁻¹f, with its implicit derivative."""
    fixed_gram, fixed, fixed_y = lax.stop_gradient((gram, likelihood, y))

    def direction(
        alpha: Array, gram: Array, likelihood: Likelihood, y: Array
    ) -> tuple[Array, Array]:
        f = systems.times(gram, alpha)
        system = systems.laplace_system(fixed_gram, fixed, lax.stop_gradient(f), fixed_y)
        descent = -likelihood.residual(f, y) - alpha
        return descent - system.apply(systems.times(fixed_gram, descent)), descent

    def step(state: tuple[newton.Progress, Array]) -> tuple[newton.Progress, Array]:
        progress, alpha = state
        move, descent = direction(alpha, fixed_gram, fixed, fixed_y)
        f, df = systems.times(fixed_gram, alpha), systems.times(fixed_gram, move)

        def objective(t: Array) -> Array:
            moved = f + t * df
            return fixed.nll(moved, fixed_y).sum() + 0.5 * ((alpha + t * move) * moved).sum()

        objectives = jax.vmap(objective)(newton.trial_lengths(gram.dtype))
        progress, length = progress.advance(0.5 * (descent * df).sum(), objectives)
        return progress, alpha + length * move

    start = newton.Progress.start(gram.dtype), jnp.zeros((len(y), c), gram.dtype)
    progress, alpha = lax.while_loop(lambda state: state[0].going, step, start)
    # At the mode a further step is zero, and its derivative is that of the mode.
    return alpha + direction(alpha, gram, likelihood, y)[0], progress.converged
