"""The whole kernel matrix: exact for Gaussian noise, and Laplace's approximation otherwise."""

import functools
import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.compiling import compiled
from jaxgp.inference.gp import systems
from jaxgp.inference.gp.solver import Fields, Problem, Solver, noise_solution, solution
from jaxgp.inference.gp.systems import System
from jaxgp.inference.room import by_row
from jaxgp.linalg import newton
from jaxgp.linalg.derivatives import implicit_root
from jaxgp.linalg.factor import add_diagonal
from jaxgp.observations import Batch, stepping_for
from jaxgp.pytrees import pytree


@pytree
class Dense(Solver):
    """One factorisation of the whole matrix.

    Attributes:
        jitter: What is added to its diagonal.
        gram: The matrix, if the user has computed it. It serves one solve.
    """

    jitter: Any = 0.0
    gram: Array | None = None
    coefficients: Any = by_row(default=None, kw_only=True)
    name: ClassVar[str] = "dense"

    def elements(self, problem: Problem) -> float:
        """The matrix, its factors and one temporary."""
        n, g = problem.data.rows, problem.coupled
        return (1.0 + 2 * g) * n**2 if has_small_factors(problem) else 3.0 * (n * g) ** 2

    @compiled
    def solved(self, problem: Problem) -> Self:
        given, self = self.gram, replace(self, gram=None)
        if not problem.data.likelihood._quadratic:
            return replace(self, **_laplace(problem.data, Prior.of(problem, given, self.jitter)))
        gram, (seen, noise) = _matrix(problem, given), self._seen_and_noise(problem)
        system = systems.factorised(gram, seen, noise, problem.outputs // problem.coupled)
        return self._with_noise(problem, system, seen)

    @compiled
    def extended(self, problem: Problem, old: Problem, new: Batch) -> Self:
        """The factor grows by the new rows, unless the old rows' part of it changes.

        That happens if a new mode moves Λ, or if the outputs can no longer share one factor.
        """
        if not new.likelihood._quadratic or problem.coupled != old.coupled:
            return self.solved(problem)
        cross = systems.gram_matrix(problem.kernel, old.data.x, new.x)
        gram = systems.gram_matrix(problem.kernel, new.x)
        seen, noise = self._seen_and_noise(problem)
        system = self.system.extended(cross, gram, seen[-new.rows :], noise[-new.rows :])
        return self._with_noise(problem, system, seen)

    def _seen_and_noise(self, problem: Problem) -> tuple[Array, Array]:
        """1 and the noise for a target that counts; 0 and 1 for one that does not. Each (n, g)."""
        data = problem.data
        seen = jnp.ones((data.rows, 1)) if problem.alike else data.likelihood._observed(data.y)
        seen = data.weighted(jnp.asarray(seen, data.y.dtype))
        return jnp.sign(seen), jnp.where(seen > 0, problem.noise(self.jitter), 1)

    def _with_noise(self, problem: Problem, system: System, seen: Array) -> Self:
        y = jnp.where(seen > 0, problem.centred, 0)
        count = jnp.broadcast_to(seen, y.shape).sum()
        surplus = problem.surplus(self.jitter)
        return replace(self, **noise_solution(system, y, system.apply(y), count, surplus))


def _matrix(problem: Problem, given: Array | None) -> Array:
    """K at the training rows, unless the user has `given` it."""
    return systems.gram_matrix(problem.kernel, problem.data.x) if given is None else given


def has_small_factors(problem: Problem) -> bool:
    """Whether factors of size n will do, about one for each output, and not one of size nc."""
    return problem.kernel.scalar and problem.data.likelihood._form != "full"


class Prior(NamedTuple):
    """The prior at the training rows: its mean, (n, c), and K with the jitter.

    A search sees no more of a kernel than this, so all kernels share its compiled code.
    """

    mean: Array
    gram: Array

    @classmethod
    def of(cls, problem: Problem, given: Array | None, jitter: Array) -> "Prior":
        gram = _matrix(problem, given)
        mean = jnp.zeros((len(gram), problem.outputs), gram.dtype) + problem.offset(problem.data.x)
        flat = gram.reshape(math.isqrt(gram.size), -1)
        return cls(mean, add_diagonal(flat, jitter).reshape(gram.shape))

    def latent(self, alpha: Array) -> Array:
        """The latent values for these coefficients, (n, c)."""
        return self.mean + systems.times(self.gram, alpha)


def _laplace(data: Batch, prior: Prior) -> Fields:
    """The Gaussian at the mode: the α for which f = K α minimises Σ ℓ(mean + f) + ½ fᵀK⁻¹f.

    Newton's method finds α on constants, and its derivatives follow from α + r = 0.
    """
    fixed, still = lax.stop_gradient((replace(data, x=None), prior))
    gram_fn, stepping = functools.partial(systems.times, still.gram), stepping_for(fixed)

    def propose(alpha: Array) -> newton.Proposal:
        descent = -fixed.residual(still.latent(alpha)) - alpha
        move = descent - _system(stepping, still, alpha).apply(gram_fn(descent))  # (I + Λ K)⁻¹
        f, df = gram_fn(alpha), gram_fn(move)
        loss_fn = lambda t: _loss(fixed, still, alpha + t * move, f + t * df)
        losses = jax.vmap(loss_fn)(newton.trial_lengths(f.dtype))
        return newton.Proposal(move, 0.5 * (descent * df).sum(), losses)

    start, rough = jnp.zeros_like(still.mean), data.likelihood._fisher
    alpha, ok = newton.minimise(propose, jnp.add, start, start.dtype, rough=rough)
    system = _system(fixed, still, alpha)
    alpha = implicit_root(
        lambda alpha: alpha + data.residual(prior.latent(alpha)),
        alpha,
        lambda v: v - system.apply(gram_fn(v)),
        lambda v: v - gram_fn(system.apply(v)),
        rough=rough,
    )
    loss = _loss(data, prior, alpha, systems.times(prior.gram, alpha))
    moving = _system(data, prior, alpha)  # as `system`, but with derivatives
    return solution(moving, alpha, -loss - 0.5 * moving.log_det(), ok)


def _loss(data: Batch, prior: Prior, alpha: Array, f: Array) -> Array:
    """Σ ℓ(mean + f) + ½ fᵀK⁻¹f, for f = K α."""
    return data.loss(prior.mean + f) + 0.5 * (alpha * f).sum()


def _system(data: Batch, prior: Prior, alpha: Array) -> System:
    """R for the likelihood's curvature at α, in the cheapest form that is exact."""
    likelihood: Any = data.likelihood
    gram, f = prior.gram, prior.latent(alpha)
    if likelihood._form == "diagonal":
        return systems.factorised(gram, data.rooted(likelihood._observed_scale(f, data.y)))
    if likelihood._form == "softmax" and gram.ndim == 2:
        counted = data.rooted(jnp.asarray(likelihood._observed(data.y), f.dtype))
        return systems.Softmax.of(gram, f, counted)
    return systems.factorised(gram, data.root(f))
