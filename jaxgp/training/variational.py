"""Training a Gaussian over a network's weights by natural gradients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp import checks
from jaxgp.compiling import compiled
from jaxgp.errors import InputError, NumericalError
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg import memory
from jaxgp.observations import Stream
from jaxgp.pytrees import PyTree, pytree, static, take_rows
from jaxgp.training import loop, natural
from jaxgp.training.batches import Batches
from jaxgp.training.natural import VariationalState
from jaxgp.training.objective import Objective, read_problem

_RATES = {"vogn": 0.02, "voggn": 0.05, "oggn": 0.1}
_MOMENTUM = 0.9  # a diagonal misses directions of high curvature, where plain steps oscillate


@dataclass(frozen=True, eq=False)
class VariationalFit:
    """The result of `train_variational`. After steps of your own, make one from the first two.

    Attributes:
        objective: The network, prior and data that q was fitted to.
        state: q itself, over the flat active weights.
        losses: Before each step, an estimate of the negative evidence lower bound; for OGGN, of
            the MAP loss.
    """

    objective: Objective = field(repr=False)
    state: VariationalState
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))
    _stream: Stream | None = field(default=None, repr=False)

    @property
    def params(self) -> PyTree:
        """The mean of q, as a tree like the initial params."""
        return _params(self.objective, self.state.mean)


@pytree
class _NaturalGradient(loop.Algorithm):
    """One of the three steps, on a cosine schedule that lets the noise of the draws die down."""

    key: Any
    rate: float
    steps: int
    curvature: float
    method: str = static()
    samples: int = static()

    def init(self, objective: Objective) -> tuple[VariationalState, Array]:
        diagonal = jnp.full(objective.network.size, self.curvature)
        curvature = diagonal if self.method == "vogn" else jnp.diag(diagonal)
        return natural.variational_state(objective, curvature), jnp.zeros((), jnp.int32)

    def step(self, state: tuple[VariationalState, Array], objective: Objective) -> Any:
        q, count = state
        rate = self.rate * loop.cosine(count, self.steps, q.mean.dtype)
        key = None if self.method == "oggn" else jax.random.fold_in(self.key, count)
        momentum = _MOMENTUM if self.method == "vogn" else 0.0
        q, loss = natural.natural_step(objective, q, key, rate, self.samples, momentum)
        return (q, count + 1), loss


def train_variational(
    apply_fn: Callable[..., Any],
    params: PyTree,
    x: Any,
    y: Any,
    likelihood: Likelihood,
    *,
    key: Array | None = None,
    method: str = "vogn",
    prior_precision: PyTree = 1.0,
    prior_mean: PyTree = None,
    subset: Any = None,
    weights: Any = None,
    rate: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    samples: int = 1,
    initial_curvature: float | None = None,
    progress: bool = False,
    checkpoint: str | PathLike | None = None,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> VariationalFit:
    """Fit q(w) = N(μ, (S + Δ)⁻¹), starting from μ = `params`.

    `variational_posterior` and `dnn2gp_vi` predict with it. This is a loop on the host over
    `vogn_step`, `voggn_step` or `oggn_step`. The arguments that are not listed are `train_map`'s.

    Args:
        key: Draws the weights and shuffles the minibatches. Full-batch OGGN needs none.
        method: "vogn" keeps a diagonal S and suits any size. "voggn" keeps all of S, at p³ a
            step. "oggn" is VOGGN without draws, and ends at the Laplace posterior.
        rate: The first β, in (0, 1]; it falls to zero along a cosine. By default 0.02 for VOGN,
            0.05 for VOGGN and 0.1 for OGGN.
        samples: Draws of the weights in each step.
        initial_curvature: S starts as this times I, by default n, so that the first draws are
            narrow. A share exp(−rate · steps / 2) of it is left at the end.
        memory_budget: Bytes, by default the device's. A full S that needs more is refused.
    """
    checks.require_choice("method", method, tuple(_RATES))
    rate = _RATES[method] if rate is None else rate
    if not 0 < rate <= 1:
        raise InputError(f"rate must be above 0 and at most 1, but is {rate}.")
    if key is None and method != "oggn":
        raise InputError(f"{method} draws weights at random: pass key=jax.random.key(seed).")
    prior = prior_precision, prior_mean, subset
    problem = read_problem(apply_fn, params, x, y, likelihood, *prior, weights)
    batches = Batches.of(problem, batch_size, key, mesh)
    objective = batches.objective
    probe = checks.cast(take_rows(objective.data.x, slice(4)), objective.network.dtype)
    objective.network.check(probe)
    if method != "vogn":
        _require_room(batches, probe, method, memory_budget)
    curvature = batches.count if initial_curvature is None else initial_curvature
    checks.require_positive("initial_curvature", curvature, zero=True)
    steps, samples = batches.steps(steps), checks.require_count("samples", samples)
    algorithm = _NaturalGradient(key, float(rate), steps, float(curvature), method, samples)
    (q, _), losses = loop.run(algorithm, batches, steps, progress, checkpoint)
    if not all(np.isfinite(part).all() for part in q):
        raise NumericalError("Training diverged in its last step. Lower the rate.")
    return VariationalFit(objective, q, losses, batches.stream)


@compiled
def _params(objective: Objective, weights: Array) -> PyTree:
    return objective.network.with_weights(weights).params


def _require_room(batches: Batches, x: PyTree, method: str, budget: int | None) -> None:
    """Refuse a full S that, with a batch's dense Jacobian, does not fit in the budget."""
    network, rows = batches.objective.network, -(-batches.count // batches.per_epoch)
    p, c = network.size, int(np.prod(network.output_shape(x)))
    needs = {method: (5.0 * p + 2 * rows * c) * p, "vogn": 10.0 * p}
    what = f"Training {p:,} weights on {rows:,} rows a step"
    memory.Account(budget, network.dtype).reserve(what, method, needs.get, needs)
