"""The host-side loop that every trainer shares: compiled steps, progress and checkpoints."""

import itertools
import time
from collections.abc import Callable
from os import PathLike
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from tqdm.auto import tqdm

from jaxgp.compiling import compiled
from jaxgp.errors import NumericalError
from jaxgp.jacobians.network import Network
from jaxgp.jacobians.view import plain
from jaxgp.linalg import backend, sharding
from jaxgp.pytrees import PyTree
from jaxgp.training import checkpoints
from jaxgp.training.batches import Batches, InMemory
from jaxgp.training.objective import Objective

CHUNK = 100  # steps between looks at the loss, the progress bar and the checkpoint
CHECKPOINT_SECONDS = 20.0
# On a CPU, a call from Python costs tens of microseconds, which dominates a tiny step. A large
# step runs no faster inside a compiled loop, and a convolution runs much slower there.
FUSED_WORK = 2e7  # weights × rows in a batch


class Algorithm(Protocol):
    """A pytree whose numbers are traced, so that new values reuse the compiled step."""

    def init(self, objective: Objective) -> Any:
        """The state at the objective's own weights."""

    def step(self, state: Any, objective: Objective) -> tuple[Any, Array]:
        """The next state, and the loss at the given one."""

    def finished(self, state: Any) -> Array | bool:
        """Whether further steps would change nothing."""


@compiled
def initial_state(algorithm: Algorithm, objective: Objective) -> PyTree:
    """With no weakly typed leaves, which would cost the second step a compilation of its own."""
    state = algorithm.init(objective)
    return same_types(state, state)


def same_types(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the types of `like`. Optax widens some of its float32 state in 64-bit mode."""

    def convert(leaf: Any, model: Any) -> Array:
        leaf, dtype = jnp.asarray(leaf), jnp.asarray(model).dtype
        return leaf.astype(dtype) if jax.typeof(leaf).weak_type or leaf.dtype != dtype else leaf

    return jax.tree.map(convert, tree, like)


def run(
    algorithm: Algorithm,
    state: PyTree,
    batches: Batches,
    steps: int,
    *,
    progress: bool = False,
    checkpoint: str | PathLike | None = None,
) -> tuple[PyTree, np.ndarray]:
    """Take up to `steps` steps. Returns the state and the losses."""
    advance = _fused if _fuses_well(batches) else _stepwise
    losses: list[float] = []
    if checkpoint is not None:
        # A few losses depend on the weights, the prior and the optimiser alike, which identifies a
        # run without hashing the user's code. They see only some of the rows, so those are hashed.
        opening = advance(algorithm, batches, 0)(state, min(steps, 5))[1]
        rows = checkpoints.digest((plain(batches.objective.x), batches.objective.y))
        signature = np.concatenate([[steps], rows, opening])
        state, losses = checkpoints.read(checkpoint, state, signature)
    if batches.mesh is not None:
        state = jax.device_put(state, NamedSharding(batches.mesh, sharding.WHOLE))
    take = advance(algorithm, batches, len(losses))
    saved = time.monotonic()
    with progress_bar(progress, total=steps, initial=len(losses), desc="training") as bar:
        while len(losses) < steps and not algorithm.finished(state):
            state, latest = take(state, min(CHUNK, steps - len(losses)))
            _require_finite(latest, len(losses))
            losses += latest.tolist()
            bar.set_postfix_str(f"loss {losses[-1]:.6g}", refresh=False)
            bar.update(len(latest))
            if checkpoint is not None and time.monotonic() - saved >= CHECKPOINT_SECONDS:
                checkpoints.write(checkpoint, state, losses, signature)
                saved = time.monotonic()
    if checkpoint is not None:
        checkpoints.write(checkpoint, state, losses, signature)
    if batches.mesh is not None:  # so that the result goes with arrays on any device
        state = jax.device_put(jax.device_get(state))
    return state, np.array(losses)


def progress_bar(wanted: bool, iterable: Any = None, **options: Any) -> tqdm:
    """A bar that shows on a terminal or in a notebook, and stays quiet in a pipe."""
    return tqdm(iterable, disable=None if wanted else True, leave=False, **options)


def _fuses_well(batches: Batches) -> bool:
    """Whether steps run faster in one compiled loop than from Python."""
    if not isinstance(batches, InMemory) or batches.mesh is not None:
        return False
    if not backend.on_cpu():
        return True
    network, x = batches.objective.network, batches.objective.x
    if sum(leaf.size for leaf in network.leaves) * (batches.size or batches.count) > FUSED_WORK:
        return False
    return "conv_general_dilated" not in str(_forward.trace(network, x).jaxpr)


@jax.jit
def _forward(network: Network, x: PyTree) -> Array:
    return network(x)


Advance = Callable[[PyTree, int], tuple[PyTree, np.ndarray]]


def _stepwise(algorithm: Algorithm, batches: Batches, start: int) -> Advance:
    draws = batches.draws(start)

    def advance(state: PyTree, count: int) -> tuple[PyTree, np.ndarray]:
        losses = []
        for objective, rows in itertools.islice(draws, count):
            state, loss = _one_step(algorithm, state, objective, rows)
            losses.append(loss)
            if algorithm.finished(state):
                break
        return state, np.array(jax.device_get(losses))

    return advance


def _fused(algorithm: Algorithm, batches: Any, start: int) -> Advance:
    draws = batches.draws(start)

    def advance(state: PyTree, count: int) -> tuple[PyTree, np.ndarray]:
        rows = None
        if batches.size is not None:
            rows = np.zeros((CHUNK, batches.size), np.int32)
            rows[:count] = [rows for _, rows in itertools.islice(draws, count)]
        taken, state, losses = _many_steps(algorithm, state, batches.objective, rows, count)
        return state, np.asarray(losses)[: int(taken)]

    return advance


@jax.jit
def _one_step(
    algorithm: Algorithm, state: PyTree, objective: Objective, rows: Any
) -> tuple[PyTree, Array]:
    new, loss = algorithm.step(state, objective.take(rows))
    return same_types(new, state), loss


@compiled
def _many_steps(
    algorithm: Algorithm, state: PyTree, objective: Objective, rows: Any, count: int
) -> Any:
    """`count` is traced, so a short last chunk needs no compilation of its own."""

    def unfinished(carry: Any) -> Array:
        return (carry[0] < count) & jnp.logical_not(algorithm.finished(carry[1]))

    def body(carry: Any) -> Any:
        i, state, losses = carry
        state, loss = _one_step(algorithm, state, objective, None if rows is None else rows[i])
        return i + 1, state, losses.at[i].set(loss)

    return jax.lax.while_loop(unfinished, body, (0, state, jnp.zeros(CHUNK, objective.share.dtype)))


def _require_finite(losses: np.ndarray, start: int) -> None:
    if np.isfinite(losses).all():
        return
    first = int(np.argmin(np.isfinite(losses)))
    advice = "Lower the learning rate, or standardise x and y."
    if start + first == 0:
        advice = "The network or its loss overflows at the initial weights; standardise x and y."
    raise NumericalError(
        f"Training diverged: the loss is {losses[first]} at step {start + first}. {advice}"
    )
