"""The DNN2GP: a Gaussian over a network's weights, seen as a GP over its outputs."""

import math
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import checks, inputs
from jaxgp.compiling import compiled, compiled_with
from jaxgp.errors import InputError, NumericalError
from jaxgp.inference.gp.systems import inner_products
from jaxgp.inference.network.curvature.base import Curvature
from jaxgp.inference.network.linearised import LinearModel, Loss
from jaxgp.inference.network.outputs import in_turns
from jaxgp.inference.process import Moments, Process
from jaxgp.inference.removal import Removal, without_sites
from jaxgp.jacobians import structured
from jaxgp.jacobians.view import MANY_OUTPUTS, View, plain
from jaxgp.kernels import tiled
from jaxgp.kernels.finite import JacobianKernel
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg import sharding
from jaxgp.observations import Batch, Observations, Stream
from jaxgp.observations.stream import survey
from jaxgp.pytrees import PyTree, first_row, is_traced, pytree

_DRAW_COPIES = 6  # weight vectors that each draw holds at once


@pytree
class NetworkProcess(Process):
    """N(w, Σ) with Σ⁻¹ = H + Δ, pushed through the network linearised at its trained weights.

    It keeps its `data` only if that came as arrays on one device. Otherwise, whatever reads the
    rows takes the stream again.

    Attributes:
        shift: w less the trained weights. None until `refit` or `tune` moves it.
        loss: Σ ℓ at w.
        loss_gradient: Σ Jᵀr at w.
        rows: How many training rows it has seen.
        ragged_outputs: The outputs of all those rows together, if they differ in shape or weight.
        offset: From `error_bars`: the step s from w to the linear model's mode. Results then have
            the covariance Σ + s sᵀ, which is the posterior's spread around w.
    """

    kernel: JacobianKernel
    method: Curvature
    prior_mean: PyTree
    shift: Array | None
    loss: Array
    loss_gradient: Array
    rows: Array
    ragged_outputs: Array | None = None
    offset: Array | None = None

    @classmethod
    def of(
        cls,
        model: LinearModel,
        data: Observations,
        output_shape: tuple[int, ...],
        curvature: Curvature,
        loss: Loss,
    ) -> Self:
        """From a curvature and a loss that were found at the model's weights."""
        kept, ragged = data if isinstance(data, Batch) else None, None
        if isinstance(data, Stream):
            ragged = checks.cast(float(data.output_count()), loss[0].dtype)
        elif data.weights is not None:
            ragged = data.copies() * math.prod(output_shape)
        rows, example = checks.as_count(kept.count if kept else data.rows), plain(data.example)
        fit = model.kernel, data.likelihood, kept, curvature, is_sound(curvature, *loss)
        own: Any = model.prior_mean, model.shift, *loss, rows, ragged
        return cls(*fit, first_row(example), output_shape, *own, columns=data.columns)

    def at(self, model: LinearModel, data: Observations, known: Curvature | None = None) -> Self:
        """A process like this one for another model or data, with that curvature if it is known."""
        if known is None:
            known, loss = self.method._with_loss(model, data)
        else:
            loss = model.loss_and_gradient(data)
        process = self.of(model, data, self.output_shape, known, loss)
        return replace(process, calibration=self.calibration, grown=self.grown)

    @property
    def model(self) -> LinearModel:
        return LinearModel(self.kernel, self.prior_mean, self.shift, self.method._sampling)

    @property
    def hessian(self) -> bool:
        """Whether the true Hessian stands for H."""
        return getattr(self.method, "hessian", False)

    def require_linear_model(self) -> None:
        if self.hessian:
            raise InputError("The true Hessian has no linearised model to refit: pass refit=False.")

    def output_count(self) -> Array:
        """The outputs of all the training rows together, each counted by its weight."""
        usual = self.rows.astype(self.dtype) * math.prod(self.output_shape)
        return usual if self.ragged_outputs is None else self.ragged_outputs

    @compiled
    def gradient(self) -> Array:
        """g = Σ Jᵀr + Δw, (p,), with zeros for frozen weights."""
        return checks.nan_unless(self.ok, self.model.gradient(self.loss_gradient))

    def marginals(self, x: PyTree) -> tuple[Array, Array | None]:
        """Each point's (c, c) covariance, and its variances' rounding errors if they have any."""
        marginals_fn = self.method._careful_marginals if self.careful else self.method.marginals
        marginals, errors = marginals_fn(self.model, x)
        return self.widened(marginals, x), errors

    def widened(self, covariance: Array, x1: PyTree, x2: PyTree = None) -> Array:
        """Marginals at x1, or the joint covariance with x2, with what the `offset` adds."""
        if self.offset is None:
            return covariance
        moved_fn = lambda x: self.model.directional(x, self.offset[None])  # type: ignore[index]
        return covariance + inner_products(moved_fn, x1, x2)

    # The contract of a `Process`.

    def mean(self, x: PyTree) -> Array:
        return self.model(x)

    def moments(self, view: View, likelihood: Likelihood | None) -> Moments:
        model = self.model
        if self.defers_covariance(view := model.primed(view)):
            mean, limit = model(view), model.outputs_a_turn(view)
            turns = in_turns(self.marginals, view, self.correction.mean(mean), likelihood, limit)
            return turns._replace(mean=mean)
        # Without a shift the Jacobian's own forward pass gives the mean, so XLA runs only one.
        mean = structured.outputs(model.network, view) if self.shift is None else model(view)
        return Moments(mean, *self.marginals(view))

    def joint(self, x1: PyTree, x2: PyTree) -> Array:
        return self.widened(self.method.joint(self.model, x1, x2), x1, x2)

    def row_limit(self, x: PyTree, *, variance: bool) -> float:
        model = self.model
        if not variance:
            return model.row_limit(x, passes=1)
        at_once = model.outputs_a_turn(x) if self.defers_covariance(x) else model.outputs(x)
        return self.method.row_limit(model, x, at_once)

    @compiled
    def log_evidence(self) -> Array:
        penalty = self.model.prior().penalty(self.model.weights())
        return checks.nan_unless(self.ok, -self.loss - penalty - 0.5 * self.method.log_det())

    def reported(self) -> Self:
        if checks.known_false(self.ok):
            self._explain_failure()
        if self.method.convergence is not None:
            advice = "Variances err towards the prior's. Raise max_iterations or time_limit."
            self.method.convergence.report("The solve for the draws", advice)
        remedy = "standardise x, raise prior_precision or noise_variance"
        if not self.likelihood._quadratic:
            remedy = "raise prior_precision, check that the loss is convex in the outputs"
        what = f'The curvature of method="{self.method.name}"'
        return self.judged(self.method._whole_error(self.model), what, remedy)

    def _explain_failure(self) -> None:
        """Raise if something other than rounding is to blame."""
        if checks.known_false(jnp.isfinite(jnp.append(self.loss_gradient, self.loss))):
            raise NumericalError(
                f"The loss or its gradient is not finite at {self.dtype} precision. Check that "
                "training did not diverge, and the scale of x."
            )
        if self.hessian:
            raise NumericalError(
                "The true Hessian plus the prior precision is indefinite here, so it defines no "
                "Gaussian. Train closer to a minimum, raise prior_precision, or drop hessian=True."
            )
        data = self.data
        self.likelihood._explain_failure(data and data.y, data and self.means(data.x))

    @compiled_with(static_argnums=(2, 3))
    def drawn(self, key: Array, count: int, size: int) -> Array:
        """Draws from N(0, Σ), (count, p)."""
        if self.offset is None:
            return self.method.sample(self.model, key, count)
        key, other = jax.random.split(key)
        along = jax.random.normal(other, (count, 1), self.dtype) * self.offset[None]
        return self.method.sample(self.model, key, count) + along

    def deviations(self, drawn: Array, x: PyTree, size: int) -> Array:
        return self.model.directional(self.model.primed(x), drawn)

    def weight_draw_limit(self) -> float:
        """How many weight vectors can be drawn at once. A group must take all of a pool's draws."""
        limit = self.model.account(self.example).rows(_DRAW_COPIES * self.model.network.size)
        return max(limit, self.method._pool)

    def draw_limit(self) -> float:
        """Functions that are kept leave half of the room for evaluating them."""
        limit = min(self.weight_draw_limit() / 2, self.model.row_limit(self.example, passes=1))
        return max(limit, 2 * self.method._pool)

    def removal(self, tile: Batch) -> Removal:
        x, exact = self.model.primed(tile.x), self.method._exact and not self.hessian
        f, (marginals, errors) = self.mean(x), replace(self, offset=None).marginals(x)
        ceiling = None if exact else tiled.block_variances(self.kernel, x)
        return without_sites(f, marginals, tile.residual(f), tile.root(f), errors, ceiling)

    def shifts(self, x: PyTree, tile: Batch, weights: Array) -> Array:
        return self.method.joint(self.model, x, View.of(tile.x, weights[..., None]))[..., 0]

    def shape_at(self, x: PyTree) -> tuple[int, ...]:
        usual = inputs.example_shapes(x) == inputs.example_shapes(self.example)
        return self.output_shape if usual else self.kernel.output_shape(x)

    def predicts_in_tiles(self) -> bool:
        return not self.method._reads_data()

    def defers_covariance(self, x: PyTree) -> bool:
        return self.model.outputs(x) > MANY_OUTPUTS

    def refines(self) -> bool:
        return self.method._careful_marginals is not None

    def restored(self) -> Self:
        data = self.data and replace(self.data, x=plain(self.data.x))
        return replace(self, data=data, method=self.method._restored(self.model))

    def observations(self, data: Any = None) -> Observations:
        if self.data is not None:
            return super().observations(data)
        if data is None:
            raise InputError(
                "This posterior was fitted from batches or on a mesh, so it did not keep its data. "
                "Pass the batches again as data=, or arrays as data=[(x, y)]."
            )
        largest, targets, sizes, shapes = survey(data, self.columns)
        if not is_traced(self.rows) and (rows := sum(sizes)) != int(self.rows):
            raise InputError(f"data has {rows} rows, but the posterior was fitted to {self.rows}.")
        example = self.example
        if len(shapes) > 1:
            example = checks.cast(first_row(inputs.training_inputs(largest, targets)), self.dtype)
        layout = example, self.kernel.output_shape, self.dtype, sizes, shapes, self.columns
        return Stream(data, self.likelihood, *layout, sharding.mesh_of(self.loss))


def is_sound(curvature: Curvature, loss: Array, gradient: Array) -> Array:
    """A fit's `ok`. Outside a trace it is found in NumPy, which compiles nothing."""
    parts = curvature._error(), loss, gradient
    arrays: Any = jnp if is_traced(parts) else np
    error, loss, gradient = parts if is_traced(parts) else jax.device_get(parts)
    return jax.device_put((error < 1) & arrays.isfinite(loss) & arrays.isfinite(gradient).all())
