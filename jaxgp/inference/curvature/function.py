"""Function space: Σ = V − V J_Xᵀ R J_X V, with V = Δ⁻¹. Exact, in time (nc)³ whatever p is."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.inference.curvature.base import Curvature, Options, Problem, directional, white_noise
from jaxgp.inference.exact import conditional_joint, conditional_marginals
from jaxgp.inference.linearised import LinearModel
from jaxgp.inference.observations import Batch, Observations
from jaxgp.inference.systems import Coupled
from jaxgp.linalg.tiling import map_rows, sum_rows
from jaxgp.pytrees import PyTree, compiled, pytree, row_count


@pytree
class Function(Curvature):
    """The system R on the `anchors` X, which are the training inputs."""

    anchors: PyTree
    system: Coupled
    exact: ClassVar[bool] = True

    @classmethod
    def fit(cls, model: LinearModel, data: Observations, options: Options) -> Self:
        batch = data.whole()
        return cls(batch.x, _system(model, batch))

    @classmethod
    def elements(cls, problem: Problem, options: Options) -> float:
        return 3.0 * (problem.rows * problem.outputs) ** 2

    @property
    def error(self) -> Array:
        return self.system.error

    def log_det(self) -> Array:
        return self.system.log_det()

    @compiled
    def solve(self, model: LinearModel, vectors: Array) -> Array:
        return self._condition(model, vectors / model.prior().precision[None], None)

    def sample(self, model: LinearModel, key: Array, count: int) -> Array:
        """Matheron's rule: condition a prior draw on noisy observations of itself."""
        prior_key, noise_key = jax.random.split(key)
        draws = model.prior().scale[None] * white_noise(model, prior_key, count)
        return self._condition(model, draws, noise_key)

    def marginals(self, model: LinearModel, x: PyTree) -> tuple[Array, Array]:
        return conditional_marginals(model.kernel, self.anchors, self.system, x, 0)

    def joint(self, model: LinearModel, x: PyTree) -> Array:
        return conditional_joint(model.kernel, self.anchors, self.system, x)

    def row_limit(self, model: LinearModel, x: PyTree, outputs: int) -> float:
        return model.row_limit(x, extra=4 * row_count(self.anchors) * outputs**2)

    def _condition(self, model: LinearModel, vectors: Array, noise_key: Array | None) -> Array:
        limit = model.row_limit(self.anchors, passes=len(vectors))
        at_anchors = lambda x: directional(model, x, vectors).transpose(1, 2, 0)  # noqa: E731
        seen = self.system.push(map_rows(at_anchors, self.anchors, limit))
        if noise_key is not None:
            seen += jax.random.normal(noise_key, seen.shape, seen.dtype)

        def pull_back(tile: tuple[PyTree, Array], fresh: Array) -> Array:
            cotangents = jnp.where(fresh[:, None, None], tile[1], 0)
            return jax.vmap(model.network.vjp(tile[0])[1], in_axes=2)(cotangents)

        explained = sum_rows(pull_back, (self.anchors, self.system.pull(seen)), limit)
        return vectors - explained / model.prior().precision[None]


@jax.jit
def _system(model: LinearModel, batch: Batch) -> Coupled:
    f = map_rows(model, batch.x, model.row_limit(batch.x, passes=1))
    return Coupled.of(model.kernel.block_matrix(batch.x), batch.root(f))
