"""Exact posterior draws from products with H alone, in memory of a few weight vectors a draw."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.compiling import compiled
from jaxgp.inference.gp.systems import inner_products
from jaxgp.inference.network.curvature.base import Curvature, Problem, white_noise
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.options import Options
from jaxgp.linalg.factor import matmul
from jaxgp.linalg.iterative import Convergence, conjugate_gradients
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, is_traced, pytree

SOLVE_COPIES = 12.0  #: the weight vectors that conjugate gradients hold for each right-hand side


@pytree
class MatrixFree(Curvature):
    """k solutions z of (H + Δ) z = Δ^½ ε + Σᵢ JᵢᵀLᵢ εᵢ, each a draw from N(0, Σ).

    Every solve starts from its prior draw, so one that is cut short errs towards the prior and not
    towards false confidence. A variance has a relative standard error of √(2/k).

    Attributes:
        log_dets: Each draw's own estimate of log det B.
    """

    draws: Array
    log_dets: Array
    convergence: Convergence

    @classmethod
    def fit(cls, model: LinearModel, data: Observations, options: Options) -> Self:
        solver = options.solver(model.network.dtype)
        prior_key, data_key = jax.random.split(options.key)
        product_fn = functools.partial(model.whitened_products, data)
        scale, start = model.prior().scale[None], white_noise(model, prior_key, options.draws)
        limit = model.row_limit(data.example, passes=options.draws)
        b = start + scale * data.sum(
            pulled_noise, model, jax.random.split(data_key, options.draws), limit=limit
        )
        norms, b = jnp.linalg.norm(b, axis=1), b - product_fn(start)
        step, convergence, lanczos = conjugate_gradients(product_fn, b, norms=norms, **solver)
        draws, log_dets = start + step, lanczos.quadrature(_log_weight, convergence.iterations)
        if is_traced(draws):  # d log det B = E[zᵀ dB z]
            fixed = lax.stop_gradient(draws)
            energies = (fixed * product_fn(fixed)).sum(1)
            log_dets += energies - lax.stop_gradient(energies)
        return cls(scale * draws, log_dets, convergence)

    @classmethod
    def elements(cls, problem: Problem, options: Options) -> float:
        return SOLVE_COPIES * options.draws * problem.network.size

    def log_det(self) -> Array:
        return self.log_dets.mean()

    def log_det_error(self) -> Array:
        return jnp.std(self.log_dets, ddof=1) / len(self.log_dets) ** 0.5

    @property
    def pool(self) -> int:
        return len(self.draws)

    @property
    def ending(self) -> Convergence:
        return self.convergence

    @compiled
    def solve(self, model: LinearModel, vectors: Array) -> Array:
        """The prior's covariance: a few draws make no preconditioner."""
        return vectors / model.prior().precision[None]

    def variance_along(self, model: LinearModel, vector: Array) -> Array:
        return (matmul(self.draws, vector) ** 2).mean()

    def covariance(self, model: LinearModel) -> Array:
        return matmul(self.draws.T, self.draws) / len(self.draws)

    def sample(self, model: LinearModel, key: Array, count: int) -> Array:
        """Some of the k exact draws or, for more than k, draws from their sample covariance."""
        k = len(self.draws)
        if count > k:
            return matmul(jax.random.normal(key, (count, k), self.draws.dtype), self.draws) / k**0.5
        choice_key, sign_key = jax.random.split(key)
        signs = jax.random.rademacher(sign_key, (count, 1), self.draws.dtype)
        return signs * jax.random.choice(choice_key, self.draws, (count,), replace=False)

    def marginals(self, model: LinearModel, x: PyTree) -> tuple[Array, None]:
        return self.joint(model, x, None), None

    def joint(self, model: LinearModel, x1: PyTree, x2: PyTree) -> Array:
        return inner_products(lambda x: model.directional(x, self.draws), x1, x2) / len(self.draws)

    def row_limit(self, model: LinearModel, x: PyTree, outputs: int) -> float:
        return model.row_limit(x, passes=len(self.draws))


def target_noise(batch: Batch, f: Array, key: Array) -> Array:
    """Standard normal ε, shaped like f. εᵢ follows the row's number, so tiling changes nothing."""
    draw_fn = lambda i: jax.random.normal(jax.random.fold_in(key, i), f.shape[1:], f.dtype)
    return jax.vmap(draw_fn)(batch.row_numbers())


def pulled_noise(batch: Batch, model: LinearModel, keys: Array) -> Array:
    """Σᵢ JᵢᵀLᵢ εᵢ for each key."""
    f, pull_fn = model(batch.x), model.network.vjp(batch.x)[1]
    return jax.vmap(lambda key: pull_fn(batch.root_times(f, target_noise(batch, f, key))))(keys)


def _log_weight(eigenvalues: Array) -> Array:
    """The f with E[rᵀ f(B) r] = log det B, given that the first residual r is N(0, B(B − I))."""
    excess = jnp.maximum(eigenvalues - 1, jnp.finfo(eigenvalues.dtype).eps)
    return jnp.log1p(excess) / (excess * (1 + excess))
