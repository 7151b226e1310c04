"""What `dnn2gp` returns: a posterior that is also a Gaussian over a network's weights."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp import checks
from jaxgp.compiling import compiled, compiled_with
from jaxgp.errors import ConvergenceWarning, InputError
from jaxgp.inference import draws, predicting, room
from jaxgp.inference.network import exact as exactly
from jaxgp.inference.network import modes, updating
from jaxgp.inference.network.process import NetworkProcess
from jaxgp.inference.posterior import Posterior
from jaxgp.inference.prediction import SampledPrediction
from jaxgp.jacobians.view import View
from jaxgp.kernels.finite import LARGE_ARRAY
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg import memory
from jaxgp.linalg.factor import einsum
from jaxgp.linalg.tiling import map_rows
from jaxgp.observations import Batch
from jaxgp.pytrees import PyTree, is_traced, owned, pytree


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
    """N(w, Σ) over the weights, with Σ⁻¹ = H + Δ, and its GP. See also `Posterior`.

    One that was fitted from batches or on a mesh does not keep its rows. The methods that read
    them take the batches again as `data`.
    """

    _process: NetworkProcess

    @property
    def prior_precision(self) -> PyTree:
        """Δ, in the form in which it was given."""
        return owned(self.kernel.prior_precision)

    @property
    def params(self) -> PyTree:
        """The weights at which the network is linearised."""
        return owned(self.kernel.network.params)

    @property
    def weight_mean(self) -> PyTree:
        """w, shaped like `params`, from which it differs after refitting."""
        return self.kernel.network.with_weights(self._process.model.weights()).params

    @compiled
    def weight_covariance(self) -> Array:
        """Σ as a (p, p) matrix over the active weights, flattened in the order of the leaves."""
        process = self._process
        identity = jnp.eye(self.kernel.network.size, dtype=process.dtype)
        covariance = process.method.solve(process.model, identity)
        if process.offset is not None:
            covariance += jnp.outer(process.offset, process.offset)
        return checks.nan_unless(self.ok, process.correction.variance * covariance)

    def log_evidence(self, refit: bool = False, *, data: Any = None) -> Array:
        """−Σ ℓ − ½ wᵀΔw − ½ log det B, plus the stationarity gap if `refit`.

        For a Gaussian likelihood and an exact method, the refitted value is the GP's marginal
        likelihood of the transformed targets.
        """
        evidence = super().log_evidence()
        return evidence + self.stationarity_gap(data=data) if refit else evidence

    def stationarity_gap(self, *, data: Any = None) -> Array:
        """½ gᵀΣg, in nats, with g the gradient of the training objective: zero at a minimiser."""
        return -0.5 * jnp.vdot(self._process.gradient(), self._step_to_mode(data))

    def gp_mean(self, x: PyTree, *, data: Any = None) -> Array:
        """The GP mean of the transformed targets, J(x)(w − Σg). It is not the network's output."""
        process = self._process
        return process.finite(_gp_mean(process, self._inputs(x), self._step_to_mode(data)))

    def transformed_data(self, *, data: Any = None) -> TransformedData:
        """The data set on which GP regression with `kernel` gives this posterior."""
        return _transformed(self._process, room.compact(self._process).observations(data).whole())

    def refit(self, *, data: Any = None) -> Self:
        """The posterior at the linearised model's own mode, where the stationarity gap is zero."""
        self._process.refuse_conformal("refit")
        return type(self)(modes.refit(self._process, data))

    def sample_weights(self, key: Array, count: int = 1) -> PyTree:
        """Draws from N(w, Σ), shaped like `params` with a leading axis of `count`.

        A large frozen array is not copied: it comes as a read-only NumPy view that repeats it.
        """
        self._process.require_finite(self.ok)
        network, count = self.kernel.network, self._draw_count(count)
        leaves, structure = jax.tree.flatten(network.params)
        viewed = {
            i: np.broadcast_to(np.asarray(leaf), (count, *leaf.shape))
            for i, leaf in enumerate(leaves)
            if i not in network.sizes and count * leaf.size >= LARGE_ARRAY and not is_traced(leaf)
        }
        made = tuple(i for i in range(len(leaves)) if i not in viewed)
        size = 2.0 * count * sum(leaves[i].size for i in made)
        remedy = "Take fewer at a time, or call sample_network, which keeps none."
        memory.require_room(f"Drawing {count:,} networks", size, self._process.dtype, remedy)
        drawn = viewed | _sample_weights(self._process, key, count, made)
        return jax.tree.unflatten(structure, [drawn[i] for i in range(len(leaves))])

    def sample_network(self, key: Array, x: PyTree, count: int = 1) -> Array:
        """The nonlinear network's outputs under weight draws, (count, m, ...)."""
        process, count = self._process, self._draw_count(count)
        return process.finite(_sample_network(process, key, self._inputs(x), count))

    def predict_network(
        self, key: Array, x: PyTree, count: int = 100, *, likelihood: Likelihood | None = None
    ) -> SampledPrediction:
        """DNN-Laplace: the prediction of the nonlinear network under `count` weight draws.

        It is usual to draw from method="diagonal". Draws from the full Σ wander along directions
        that only the linearised network ignores, so their outputs scatter even on the data.
        """
        outputs = self.sample_network(key, x, count)
        return SampledPrediction(outputs, self._predicting(self._inputs(x), likelihood))

    def _step_to_mode(self, data: Any) -> Array:
        process = self._process
        rows = None if data is None and process.method._direct else process.observations(data)
        return -modes.solve(process, rows, process.gradient())

    def _updated(self, process: NetworkProcess, new: Batch, refit: bool | None) -> NetworkProcess:
        updated = updating.updated(process, new, refit)
        if process.offset is None or updated.shift is not None:
            return updated
        if updated.data is None and not updated.method._direct:
            return replace(updated, offset=process.offset)
        return modes.with_offset(updated, updated.data)

    def _sample(self, key: Array, x: PyTree, count: int) -> Array:
        return _sample(self._process, key, x, count)

    def _exact_rows(self, view: View, variance: bool, data: Any) -> predicting.Rows:
        process = self._process
        if variance and not process.method._exact:
            return exactly.predicted(process, process.observations(data), view)
        if variance and process.defers_covariance(view):
            raise InputError("exact=True is for a few outputs: choose some with outputs=.")
        return predicting.predicted(process, view, None, variance, refine=variance)

    def _influence(self, process: NetworkProcess, batch: Batch, x: PyTree, exact: bool) -> Array:
        if exact or process.method._pool:  # whose few draws say little of two points' covariance
            return exactly.influence(process, batch, x)
        return super()._influence(process, batch, x, exact)

    def _draw_count(self, count: int) -> int:
        count, pool = super()._draw_count(count), self._process.method._pool
        if count > pool > 0:
            warnings.warn(
                f"This posterior holds {pool} exact draws, so these {count} are "
                f"random combinations of them. For more exact ones, fit it with draws={count}.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return count


@compiled
def _gp_mean(process: NetworkProcess, x: PyTree, step: Array) -> Array:
    model = process.model
    return process.shaped(model.directional(x, (model.weights() + step)[None])[0], x)


@compiled
def _transformed(process: NetworkProcess, batch: Batch) -> TransformedData:
    f, model = process.means(batch.x), process.model
    linear = model.directional(batch.x, model.weights()[None])[0]
    precision = einsum("nck,ndk->ncd", batch.root(f), batch.root(f))
    weighted = einsum("ncd,nd->nc", precision, linear) - batch.residual(f)
    targets = linear - (f - batch.y) if process.likelihood._quadratic else None
    return checks.nan_unless(process.ok, TransformedData(precision, weighted, targets))


@compiled_with(static_argnums=3)
def _sample(process: NetworkProcess, key: Array, x: PyTree, count: int) -> Array:
    primed = process.model.primed(x)
    group_fn = lambda key, count: process.model.directional(primed, process.drawn(key, count, 0))
    deviations = draws.in_groups(group_fn, key, count, process.weight_draw_limit())
    return draws.around_mean(process, x, deviations)


@compiled_with(static_argnums=(2, 3))
def _sample_weights(
    process: NetworkProcess, key: Array, count: int, wanted: tuple[int, ...]
) -> dict[int, Array]:
    model, offsets = process.model, process.correction.spread(process.drawn(key, count, 0))
    leaves_fn = jax.vmap(lambda weights: model.network.with_weights(weights).leaves)
    leaves = leaves_fn(checks.nan_unless(process.ok, model.weights()[None] + offsets))
    return {i: leaves[i] for i in wanted}


@compiled_with(static_argnums=3)
def _sample_network(process: NetworkProcess, key: Array, x: PyTree, count: int) -> Array:
    model, correction = process.model, process.correction
    x = model.primed(x)

    def outputs_fn(offset: Array) -> Array:
        network = model.network.with_weights(model.weights() + correction.spread(offset))
        return correction.mean(map_rows(network, x, model.row_limit(x)))

    group_fn = lambda key, count: lax.map(outputs_fn, process.drawn(key, count, 0))
    return process.shaped(draws.in_groups(group_fn, key, count, process.weight_draw_limit()), x)
