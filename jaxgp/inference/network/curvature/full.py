"""Weight space: the whole p × p matrix. Exact, in time n c p² + p³."""

import functools
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.compiling import compiled
from jaxgp.inference.gp.systems import inner_products
from jaxgp.inference.network.curvature.base import Curvature, Problem, white_noise
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.options import Options
from jaxgp.jacobians import structured
from jaxgp.jacobians.blocks import Jacobian
from jaxgp.linalg.factor import Cholesky, add_diagonal, in_full_precision, matmul, outer_square
from jaxgp.linalg.tiling import map_rows
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, pytree


@pytree
class Full(Curvature):
    """The factor of I + S H S, with S = Δ^(−1/2), so that a frozen weight is no special case."""

    scale: Array
    factor: Cholesky
    exact: ClassVar[bool] = True

    @classmethod
    def fit(cls, model: LinearModel, data: Observations, options: Options) -> Self:
        if options.hessian:
            limit = model.row_limit(data.example, passes=2 * _HESSIAN_COLUMNS)
            return cls.of(model, data.sum(_hessian_term, model, limit=limit))
        return cls.of(model, _gauss_newton(model, data))

    @compiled
    def updated(self, model: LinearModel, new: Batch, rows: Array) -> Self:
        size, turns = model.turns(new.x)
        if turns == 1 and new.rows * size < len(self.scale):
            rows = model.over_directions(new, _rows)
            columns = (rows * self.scale[None]).T
            return replace(self, factor=self.factor.plus_outer(columns))
        added = self.scale[:, None] * _gauss_newton(model, new) * self.scale[None, :]
        return replace(self, factor=Cholesky.of(self.factor.matrix() + added))

    @classmethod
    def of(cls, model: LinearModel, matrix: Array) -> Self:
        """From H itself."""
        return cls(*_factorise(model, matrix))

    @classmethod
    def elements(cls, problem: Problem, options: Options) -> float:
        return 4.0 * problem.network.size**2  # the sum, a tile's share, the next sum, the factor

    @property
    def error(self) -> Array:
        return self.factor.error

    def log_det(self) -> Array:
        return self.factor.log_det()

    def is_direct(self, model: LinearModel) -> bool:
        return self.is_exact(model)

    def whitened(self) -> Cholesky:
        return self.factor

    def mode_projections(self, model: LinearModel, values: Array, vectors: Array, y: Any) -> Array:
        prior = model.prior()
        return matmul(prior.scale * prior.gradient(model.weights()), vectors) ** 2

    @compiled
    def rescaled(self, model: LinearModel, factor: Array) -> Self:
        inverse = jnp.where(self.scale > 0, 1 / self.scale, 0)
        whitened = add_diagonal(self.factor.matrix(), -1)
        new = self.of(model, factor * inverse[:, None] * whitened * inverse[None, :])
        # H was added to I, so it is known only to within eps, which has now grown with it.
        growth = factor * (new.scale * inverse) ** 2 / (new.factor.lower**2).sum(1)
        lost = jax.lax.stop_gradient(jnp.finfo(growth.dtype).eps * growth.max())
        return replace(new, factor=new.factor.doubted(lost))

    @compiled
    def solve(self, model: LinearModel, vectors: Array) -> Array:
        return self.scale[None] * self.factor.solve((self.scale[None] * vectors).T).T

    def sample(self, model: LinearModel, key: Array, count: int) -> Array:
        return self.scale[None] * self.factor.colour(white_noise(model, key, count).T).T

    def marginals(self, model: LinearModel, x: PyTree) -> tuple[Array, None]:
        return inner_products(functools.partial(self._whitened, model), x), None

    def joint(self, model: LinearModel, x1: PyTree, x2: PyTree) -> Array:
        return inner_products(functools.partial(self._whitened, model), x1, x2)

    def row_limit(self, model: LinearModel, x: PyTree, outputs: int) -> float:
        return model.row_limit(
            x, outputs=outputs, squared=False, extra=4 * outputs * len(self.scale)
        )

    def _whitened(self, model: LinearModel, x: PyTree) -> Array:
        dense = structured.jacobian(model.network, x).dense()
        columns = (dense.reshape(-1, dense.shape[-1]) * self.scale[None]).T
        return self.factor.whiten(columns).reshape(-1, *dense.shape[:2])


@compiled
def _factorise(model: LinearModel, matrix: Array) -> tuple[Array, Cholesky]:
    scale = model.prior().scale
    return scale, Cholesky.of(add_diagonal(scale[:, None] * matrix * scale[None, :], 1))


def _gauss_newton(model: LinearModel, data: Observations) -> Array:
    return data.sum(gauss_newton_term, model, limit=gauss_newton_limit(model, data.example))


def gauss_newton_limit(model: LinearModel, x: PyTree) -> float:
    size = model.turns(x)[0]
    return model.row_limit(x, outputs=size, squared=False, extra=3 * size * model.network.size)


def gauss_newton_term(batch: Batch, model: LinearModel) -> Array:
    return model.over_directions(batch, lambda jacobian: outer_square(_rows(jacobian).T))


def _rows(jacobian: Jacobian) -> Array:
    return jax.lax.collapse(jacobian.dense(), 0, 2)


_HESSIAN_COLUMNS = 64


@in_full_precision
def _hessian_term(batch: Batch, model: LinearModel) -> Array:
    network = model.network
    gradient_fn = jax.grad(lambda weights: batch.loss(network.with_weights(weights)(batch.x)))
    product_fn = jax.linearize(gradient_fn, network.weights())[1]
    return map_rows(
        jax.vmap(product_fn), jnp.eye(network.size, dtype=network.dtype), _HESSIAN_COLUMNS
    )


@pytree
class Averaged(Full):
    """A whole matrix that is not H at these weights, such as its mean over a variational q."""

    exact: ClassVar[bool] = False
