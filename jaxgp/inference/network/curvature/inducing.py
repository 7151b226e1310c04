"""H projected on the Jacobians of M inducing inputs. All n points count, in time n c (Mc)²."""

from dataclasses import replace
from typing import ClassVar, Self

import jax
from jax import Array

from jaxgp.inference.gp.systems import Projected
from jaxgp.inference.network.curvature.base import Problem
from jaxgp.inference.network.curvature.function import Function
from jaxgp.inference.network.linearised import LinearModel
from jaxgp.inference.options import Options
from jaxgp.linalg.factor import matmul, outer_square
from jaxgp.observations import Batch, Observations
from jaxgp.pytrees import PyTree, pytree, row_count


@pytree
class Inducing(Function):
    """Directions outside the span of those Jacobians keep their prior variance."""

    system: Projected  # type: ignore[assignment]
    exact: ClassVar[bool] = False

    @classmethod
    def at(cls, anchors: PyTree, model: LinearModel, data: Observations) -> Self:
        prior = _prior_system(model, anchors)
        return cls(anchors, prior.observing(_sum(model, data, anchors, prior)))

    def refitted(self, model: LinearModel, data: Observations, options: Options) -> Self:
        return self.at(self.anchors, model, data)

    def updated(self, model: LinearModel, new: Batch, rows: Array) -> Self:
        return replace(
            self, system=self.system.observing(_sum(model, new, self.anchors, self.system))
        )

    @classmethod
    def elements(cls, problem: Problem, options: Options) -> float:
        return 6.0 * (problem.inducing * problem.outputs) ** 2


@jax.jit
def _prior_system(model: LinearModel, anchors: PyTree) -> Projected:
    return Projected.prior(model.kernel.block_matrix(anchors), model.kernel.outputs(anchors))


def _sum(model: LinearModel, data: Observations, anchors: PyTree, system: Projected) -> Array:
    extra = 4 * row_count(anchors) * system.outputs**2
    return data.sum(
        _term,
        model,
        anchors,
        system,
        limit=model.row_limit(data.example, jacobian=True, extra=extra),
    )


def _term(batch: Batch, model: LinearModel, anchors: PyTree, system: Projected) -> Array:
    weighted = model.weighted_jacobian(batch).compact()
    cross = model.kernel.cross_blocks(model.kernel.features(anchors), weighted)
    return outer_square(matmul(system.whitener, cross.reshape(len(system.whitener), -1)))
