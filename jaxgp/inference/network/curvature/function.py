"""Function space: Σ = V − V J_Xᵀ R J_X V, with V = Δ⁻¹. Exact, in time (nc)³ whatever p is."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
from jax import Array

from jaxgp.inference.gp.conditional import conditional_joint, conditional_marginals
from jaxgp.inference.gp.systems import Coupled
from jaxgp.inference.network.curvature.base import Curvature, Problem, white_noise
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.options import Options
from jaxgp.linalg.factor import Cholesky, matmul
from jaxgp.linalg.tiling import map_rows
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, compiled, join_rows, pytree, row_count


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

    @compiled
    def updated(self, model: LinearModel, new: Batch, rows: Array) -> Self:
        cross, gram = (
            model.kernel.block_matrix(self.anchors, new.x),
            model.kernel.block_matrix(new.x),
        )
        system = self.system.extended(cross, gram, _root(model, new))
        return replace(self, anchors=join_rows(self.anchors, new.x), system=system)

    @classmethod
    def elements(cls, problem: Problem, options: Options) -> float:
        return 3.0 * (problem.rows * problem.outputs) ** 2

    @property
    def error(self) -> Array:
        return self.system.error

    def doubt(self, model: LinearModel) -> Array:
        return self.system.doubt

    def log_det(self) -> Array:
        return self.system.log_det()

    def whitened(self) -> Cholesky | None:
        return self.system.factor

    def mode_projections(self, model: LinearModel, values: Array, vectors: Array, y: Any) -> Array:
        # At the mode w is a combination of the Jacobian's rows, with the residuals as weights.
        errors = map_rows(model, self.anchors, model.row_limit(self.anchors, passes=1)) - y
        return values * matmul(self.system.push(errors)[:, 0], vectors) ** 2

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
        weights = self.system.explain(model.network.push(self.anchors, vectors, limit), noise_key)
        return (
            vectors
            - model.network.pull(self.anchors, weights, limit) / model.prior().precision[None]
        )


@jax.jit
def _system(model: LinearModel, batch: Batch) -> Coupled:
    return Coupled.of(model.kernel.block_matrix(batch.x), _root(model, batch))


def _root(model: LinearModel, batch: Batch) -> Array:
    return batch.root(map_rows(model, batch.x, model.row_limit(batch.x, passes=1)))
