"""The DNN2GP posterior: a Gaussian over a network's weights, seen as a GP over its outputs."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp import checks
from jaxgp.errors import InputError, NumericalError
from jaxgp.inference import newton
from jaxgp.inference.curvature import METHODS
from jaxgp.inference.curvature.base import Curvature, Options, directional
from jaxgp.inference.curvature.full import Full
from jaxgp.inference.linearised import LinearModel
from jaxgp.inference.observations import Batch, Observations, Stream, survey
from jaxgp.inference.posterior import Posterior
from jaxgp.inference.prediction import SampledPrediction
from jaxgp.kernels.finite import JacobianKernel
from jaxgp.likelihoods import Gaussian, Likelihood
from jaxgp.linalg.factor import einsum, report_factorisation
from jaxgp.linalg.iterative import conjugate_gradients, default_tolerance, iterate
from jaxgp.linalg.tiling import map_rows
from jaxgp.pytrees import PyTree, compiled, is_traced, pytree, take_rows

_MAX_ITERATIONS = 2000


class TransformedData(NamedTuple):
    """The data of the linear model whose posterior this is: ỹ = J w + ε, with ε ~ N(0, Λ⁻¹).

    Attributes:
        precision: Λ, (n, c, c).
        weighted_targets: Λỹ = Λ J w − r, (n, c), which is finite for every likelihood.
        targets: ỹ, (n, c), for a Gaussian likelihood. For others Λ has no safe inverse: None.
    """

    precision: Array
    weighted_targets: Array
    targets: Array | None


@pytree
class NetworkPosterior(Posterior):
    """What `dnn2gp` returns: N(w, Σ) with Σ⁻¹ = H + Δ, and its GP. See also `Posterior`.

    Attributes:
        shift: w less the trained weights. None until `refit` or `tune` moves it.
        loss: Σ ℓ at w.
        loss_gradient: Σ Jᵀr at w.
        x: The training inputs. None, like `y`, after a stream of batches: the methods that read
            the data then take the stream again as `data`.
    """

    kernel: JacobianKernel
    prior_mean: PyTree
    shift: Array | None
    curvature: Curvature
    loss: Array
    loss_gradient: Array
    x: PyTree
    y: Array | None
    rows: Array
    options: Options

    @classmethod
    def fit(
        cls,
        model: LinearModel,
        data: Observations,
        options: Options,
        output_shape: tuple[int, ...],
        curvature: Curvature | None = None,
    ) -> Self:
        """The posterior at the model's weights, with a curvature fitted there unless one is given."""
        if curvature is None:
            curvature = METHODS[options.method].fit(model, data, options)
        loss, gradient = model.loss_and_gradient(data)
        x, y = (data.x, data.y) if isinstance(data, Batch) else (None, None)
        ok, example = _ok(curvature, loss, gradient), take_rows(data.example, slice(1))
        return cls(
            *(model.kernel, data.likelihood, ok, example, output_shape, model.prior_mean),
            *(model.shift, curvature, loss, gradient, x, y, jnp.asarray(data.rows), options),
        )

    @property
    def method(self) -> str:
        return self.options.method

    @property
    def prior_precision(self) -> PyTree:
        """Δ, in the form in which it was given."""
        return self.kernel.prior_precision

    @property
    def params(self) -> PyTree:
        """The weights at which the network is linearised."""
        return self.kernel.network.params

    @property
    def weight_mean(self) -> PyTree:
        """w, shaped like `params`, from which it differs after refitting."""
        return self.kernel.network.with_weights(self.model.weights()).params

    @compiled
    def weight_covariance(self) -> Array:
        """Σ as a (p, p) matrix over the active weights, flattened in the order of the leaves."""
        identity = jnp.eye(self.kernel.network.size, dtype=self.dtype)
        return checks.nan_unless(self.ok, self.curvature.solve(self.model, identity))

    @property
    def model(self) -> LinearModel:
        return LinearModel(self.kernel, self.prior_mean, self.shift)

    # Evidence.

    def log_evidence(self, refit: bool = False, *, data: Any = None) -> Array:
        """−Σ ℓ − ½ wᵀΔw − ½ log det B, plus the stationarity gap if `refit`.

        For a Gaussian likelihood and an exact method, the refitted value is the GP's marginal
        likelihood of the transformed targets.
        """
        return self._evidence() + self.stationarity_gap(data=data) if refit else self._evidence()

    def stationarity_gap(self, *, data: Any = None) -> Array:
        """½ gᵀΣg, in nats, with g the gradient of the training objective: zero at a minimiser."""
        return -0.5 * jnp.vdot(self.gradient(), self._step_to_mode(data))

    @compiled
    def _evidence(self) -> Array:
        penalty = self.model.prior().penalty(self.model.weights())
        return checks.nan_unless(self.ok, -self.loss - penalty - 0.5 * self.curvature.log_det())

    @compiled
    def gradient(self) -> Array:
        """g = Σ Jᵀr + Δw, (p,), with zeros for frozen weights."""
        prior = self.model.prior()
        gradient = jnp.where(prior.free, self.loss_gradient, 0) + prior.gradient(
            self.model.weights()
        )
        return checks.nan_unless(self.ok, gradient)

    # The linear model.

    def gp_mean(self, x: PyTree, *, data: Any = None) -> Array:
        """The GP mean of the transformed targets, J(x)(w − Σg). It is not the network's output."""
        return self.finite(self._gp_mean(self.inputs(x), self._step_to_mode(data)))

    @compiled
    def _gp_mean(self, x: PyTree, step: Array) -> Array:
        return self.shaped(self._directional(x, (self.model.weights() + step)[None])[0])

    def transformed_data(self, *, data: Any = None) -> TransformedData:
        """The data set on which GP regression with `kernel` gives this posterior."""
        return self._transformed(self.observations(data).whole())

    @compiled
    def _transformed(self, batch: Batch) -> TransformedData:
        f, linear = self.means(batch.x), self._directional(batch.x, self.model.weights()[None])[0]
        precision = einsum("nck,ndk->ncd", batch.root(f), batch.root(f))
        weighted = einsum("ncd,nd->nc", precision, linear) - batch.residual(f)
        targets = linear - (f - batch.y) if isinstance(self.likelihood, Gaussian) else None
        return checks.nan_unless(self.ok, TransformedData(precision, weighted, targets))

    def refit(self, *, data: Any = None) -> Self:
        """The posterior at the linearised model's own mode, where the stationarity gap is zero."""
        if self.options.hessian:
            raise InputError("The true Hessian has no linearised model to refit: pass refit=False.")
        return self.at_mode(self.observations(data)).reported()

    def at_mode(self, data: Observations) -> Self:
        """Newton's method from the present weights; the mode is differentiated implicitly."""
        if isinstance(self.likelihood, Gaussian):
            return self._moved(data, -self.solve(data, self.gradient()), keep_curvature=True)
        fixed = lax.stop_gradient(self)
        frozen = (
            replace(data, likelihood=fixed.likelihood)
            if isinstance(data, Stream)
            else lax.stop_gradient(data)
        )
        # An approximate curvature only preconditions the steps, so it need not follow them.
        lazy = not self.curvature.exact

        def step(state: tuple[newton.Progress, Self]) -> tuple[newton.Progress, Self]:
            progress, posterior = state
            gradient = posterior.gradient()
            move = -posterior.solve(frozen, gradient, tolerance=1e-2 if lazy else 1e-3, quiet=True)
            objectives = posterior.model.objectives_along(frozen, move)
            progress, length = progress.advance(-0.5 * jnp.vdot(gradient, move), objectives)
            return progress, posterior._moved(frozen, length * move, keep_curvature=lazy)

        start = replace(fixed, shift=fixed.model.weights() - fixed.kernel.network.weights())
        progress, mode = iterate(
            lambda state: state[0].going, step, (newton.Progress.start(self.dtype), start)
        )
        if checks.known_false(progress.converged | ~mode.ok):
            raise NumericalError(
                f"Newton's method found no mode of the linearised model in {newton.MAX_STEPS} steps "
                f"at {self.dtype} precision. Raise prior_precision, or use float64."
            )
        if is_traced(self):  # at the mode a further step is zero, and its derivative is the mode's
            here = self.fit(
                replace(self.model, shift=mode.shift),
                data,
                self.options,
                self.output_shape,
                mode.curvature,
            )
            mode = here._moved(data, -mode.solve(frozen, here.gradient()), keep_curvature=False)
        elif lazy:
            mode = self.fit(mode.model, data, self.options, self.output_shape)
        return replace(mode, ok=mode.ok & progress.converged)

    def _moved(self, data: Observations, step: Array, *, keep_curvature: bool) -> Self:
        model = replace(self.model, shift=step if self.shift is None else self.shift + step)
        curvature = self.curvature if keep_curvature else None
        return self.fit(model, data, self.options, self.output_shape, curvature)

    def _step_to_mode(self, data: Any) -> Array:
        direct = isinstance(self.curvature, Full)
        return -self.solve(None if direct else self.observations(data), self.gradient())

    def solve(
        self,
        data: Observations | None,
        vector: Array,
        *,
        tolerance: float | None = None,
        quiet: bool = False,
    ) -> Array:
        """(H + Δ)⁻¹ v with the exact H.

        Only the weight-space factor is used directly. The others precondition conjugate gradients;
        for function space that takes a step or two, and repairs the cancellation in its formula.
        """
        if isinstance(self.curvature, Full):
            return self.curvature.solve(self.model, vector[None])[0]
        assert data is not None
        model, curvature, scale = self.model, self.curvature, self.model.prior().scale[None]
        solution, convergence = conjugate_gradients(
            lambda v: v + scale * model.curvature_products(data, scale * v),
            scale * vector[None],
            precondition_fn=functools.partial(
                _precondition, *lax.stop_gradient((model, curvature))
            ),
            tolerance=tolerance or default_tolerance(self.dtype),
            max_iterations=_MAX_ITERATIONS,
        )
        if not quiet:
            convergence.report("Refitting", "Raise prior_precision, use float64, or do not refit.")
        return (scale * solution)[0]

    # Weight draws.

    def sample_weights(self, key: Array, count: int = 1) -> PyTree:
        """Draws from N(w, Σ), shaped like `params` with a leading axis of `count`."""
        self.require_finite(self.ok)
        return _sample_weights(self, key, checks.require_count("count", count))

    def sample_network(self, key: Array, x: PyTree, count: int = 1) -> Array:
        """The nonlinear network's outputs under weight draws, (count, m, ...)."""
        count = checks.require_count("count", count)
        return self.finite(_sample_network(self, key, self.inputs(x), count))

    def predict_network(
        self, key: Array, x: PyTree, count: int = 100, *, likelihood: Likelihood | None = None
    ) -> SampledPrediction:
        """DNN-Laplace: the prediction of the nonlinear network under `count` weight draws.

        It is usual to draw from method="diagonal". Draws from the full Σ wander along directions
        that only the linearised network ignores, so their outputs scatter even on the data.
        """
        draws = self.sample_network(key, x, count)
        return SampledPrediction(draws, self.observing(self.inputs(x), likelihood))

    def offsets(self, key: Array, count: int) -> Array:
        """Draws from N(0, Σ), (count, p)."""
        return self.curvature.sample(self.model, key, count)

    # What `Posterior` asks for.

    def mean(self, x: PyTree) -> Array:
        return self.model(x)

    def marginals(self, x: PyTree) -> tuple[Array, Array | None]:
        return self.curvature.marginals(self.model, x)

    def joint(self, x: PyTree) -> Array:
        return self.curvature.joint(self.model, x)

    def draws(self, key: Array, x: PyTree, count: int) -> Array:
        return self._directional(x, self.offsets(key, count))

    def row_limit(self, x: PyTree, *, variance: bool) -> float:
        if variance:
            return self.curvature.row_limit(self.model, x, self.kernel.outputs(x))
        return self.model.row_limit(x, passes=1)

    def _directional(self, x: PyTree, vectors: Array) -> Array:
        tile_fn = lambda tile: directional(self.model, tile, vectors).swapaxes(0, 1)  # noqa: E731
        return map_rows(tile_fn, x, self.model.row_limit(x, passes=len(vectors))).swapaxes(0, 1)

    # Data and failure.

    def observations(self, data: Any) -> Observations:
        """The training data: the arrays that were kept, or the stream given again."""
        if self.y is not None:
            return Batch(self.x, self.y, self.likelihood)
        if data is None:
            raise InputError("This posterior was fitted from batches. Pass them again as data=.")
        rows = survey(data)[1]
        if rows != self.rows:
            raise InputError(f"data has {rows} rows, but the posterior was fitted to {self.rows}.")
        return Stream(data, self.likelihood, self.example, self.output_shape, self.dtype, rows)

    def reported(self) -> Self:
        """This posterior, after raising or warning if its arithmetic went wrong."""
        if checks.known_false(jnp.isfinite(self.loss) & jnp.isfinite(self.loss_gradient).all()):
            raise NumericalError(
                f"The loss or its gradient is not finite at {self.dtype} precision. Check that "
                "training did not diverge, and the scale of x."
            )
        if self.options.hessian and checks.known_false(self.ok):
            raise NumericalError(
                "The true Hessian plus the prior precision is indefinite here, so it defines no "
                "Gaussian. Train closer to a minimum, raise prior_precision, or drop hessian=True."
            )
        remedy = "raise prior_precision or noise_variance"
        if not isinstance(self.likelihood, Gaussian):
            remedy = "raise prior_precision, check that the loss is convex in the outputs"
        report_factorisation(
            self.curvature.error, f'The curvature of method="{self.method}"', remedy
        )
        return self


@jax.jit
def _ok(curvature: Curvature, loss: Array, gradient: Array) -> Array:
    return (curvature.error < 1) & jnp.isfinite(loss) & jnp.isfinite(gradient).all()


@jax.jit
def _precondition(model: LinearModel, curvature: Curvature, residuals: Array) -> Array:
    """The curvature's Σ, for weights in units of their prior's standard deviation."""
    prior = model.prior()
    root = jnp.sqrt(jnp.where(prior.free, prior.precision, 0))[None]
    return jnp.where(prior.free[None], root * curvature.solve(model, root * residuals), residuals)


@functools.partial(jax.jit, static_argnums=2)
def _sample_weights(posterior: NetworkPosterior, key: Array, count: int) -> PyTree:
    weights = posterior.model.weights()[None] + posterior.offsets(key, count)
    params_fn = jax.vmap(lambda w: posterior.kernel.network.with_weights(w).params)
    return params_fn(checks.nan_unless(posterior.ok, weights))


@functools.partial(jax.jit, static_argnums=3)
def _sample_network(posterior: NetworkPosterior, key: Array, x: PyTree, count: int) -> Array:
    model = posterior.model

    def outputs(offset: Array) -> Array:
        return map_rows(model.network.with_weights(model.weights() + offset), x, model.row_limit(x))

    return posterior.shaped(lax.map(outputs, posterior.offsets(key, count)))
