"""What `condition` returns."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import inputs
from jaxgp.compiling import compiled_with
from jaxgp.errors import InputError
from jaxgp.inference import draws, leaving_out, predicting, room
from jaxgp.inference.gp import removal
from jaxgp.inference.gp.conditional import conditional_joint
from jaxgp.inference.gp.inducing import Inducing
from jaxgp.inference.gp.iterative import Iterative
from jaxgp.inference.gp.process import KernelProcess
from jaxgp.inference.gp.solver import reserve
from jaxgp.inference.posterior import Paths, Posterior
from jaxgp.jacobians.view import View
from jaxgp.kernels import arguments
from jaxgp.kernels.contract import Nugget
from jaxgp.linalg import rounding
from jaxgp.linalg.spectral import gaussian_draws
from jaxgp.observations import Batch, refuse_data
from jaxgp.pytrees import PyTree, is_traced, parts_of, pytree, row_count


@pytree
class KernelPosterior(Posterior):
    """The posterior of a GP with a given kernel. See `Posterior` for its methods."""

    _process: KernelProcess

    @property
    def jitter(self) -> Array:
        """What was added, on request, to the diagonal of the kernel matrix."""
        return getattr(self._process.method, "jitter", jnp.zeros((), self._process.dtype))

    def sample_functions(self, key: Array, count: int = 1, *, size: int = 1024) -> Paths:
        """See `Posterior.sample_functions`. It is refused where rounding has spoiled the mean."""
        if (process := self._process).sum_error is not None:
            rounding.MEANS.report(doubt := process.mean_doubt())
            if is_traced(doubt):
                self = type(self)(replace(process, ok=process.ok & (doubt[0] <= rounding.GROSS)))
        return super().sample_functions(key, count, size=size)

    def _updated(self, process: KernelProcess, new: Batch, refit: bool | None) -> KernelProcess:
        inputs.require_alike({"the training inputs": process.example, "x": new.x})
        old, solver = process.problem, process.method
        problem = replace(old, data=old.data.whole().joined(new))
        reserve({solver.name: solver}, solver.name, problem)
        kernel = arguments.for_fit(problem.kernel, solver.anchors(problem.data))
        if kernel is problem.kernel:
            return process.of(problem, solver.extended(problem, old, new), process.output_shape)
        problem = replace(problem, kernel=kernel)  # with another nugget, nothing can be kept
        return process.of(problem, solver.solved(problem), process.output_shape)

    def _exact_rows(self, view: View, variance: bool, data: Any) -> predicting.Rows:
        refuse_data(data)
        return predicting.predicted(_exact(self._process), view, None, variance, refine=variance)

    def _influence(self, process: KernelProcess, batch: Batch, x: PyTree, exact: bool) -> Array:
        if not exact:
            return super()._influence(process, batch, x, exact)
        process = _exact(process)
        return leaving_out.shifts(process, x, batch, removal.first_order(process))

    def _sample(self, key: Array, x: PyTree, count: int) -> Array:
        return _sample(predicting.resolving(self._process, x), key, x, count)

    def _elements_to_sample(self, x: PyTree) -> float:
        m, g = row_count(x), self._process.problem.coupled
        return 4.0 * (m * g) ** 2 + 2.0 * m * g * g * row_count(self._process.anchors)

    def _try_fn(self) -> Any:
        def same_outputs(x: PyTree) -> None:
            if (shape := shape_fn(x)) != self.kernel.output_shape(self._process.example):
                raise InputError(f"its outputs have shape {shape}, which only dnn2gp can follow.")

        shape_fn: Any = super()._try_fn()
        return shape_fn and same_outputs


def _exact(process: KernelProcess) -> KernelProcess:
    """The process itself or, in the place of its inducing inputs, conjugate gradients on all."""
    if not isinstance(process.method, Inducing):
        return process
    process, dtype = room.compact(process), process.dtype
    problem = replace(process.problem, data=process.observations().whole())
    if not problem.has_one_matrix or parts_of(problem.kernel, Nugget):
        raise InputError(
            'exact=True on inducing inputs needs what method="iterative" does: one Gaussian noise '
            'for all outputs, every target, and a kernel that is not sampled. Use method="dense".'
        )
    solver = Iterative(jitter=np.zeros((), dtype), draws=2, seed=process.method.seed)
    solved = KernelProcess.of(problem, solver.solved(problem), process.output_shape).reported()
    return replace(solved, calibration=process.calibration)


@compiled_with(static_argnums=3)
def _sample(process: KernelProcess, key: Array, x: PyTree, count: int) -> Array:
    """From the joint covariance, of which outputs that are alike share one."""
    joint = conditional_joint(process.kernel, process.anchors, process.method.system, x, x)
    (m, g), c = joint.shape[:2], process.outputs
    flat = gaussian_draws(key, joint.reshape(m * g, m * g), count * c // g)
    deviations = flat.reshape(count, c // g, m, g).swapaxes(1, 2).reshape(count, m, c)
    return draws.around_mean(process, x, deviations)
