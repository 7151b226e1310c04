"""The host-side loop that every trainer shares: compiled steps, progress and checkpoints."""

import functools
import time
from collections.abc import Iterable
from itertools import islice
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jaxgp.compiling import compiled
from jaxgp.errors import NumericalError
from jaxgp.jacobians.view import plain
from jaxgp.linalg import backend, sharding
from jaxgp.pytrees import PyTree
from jaxgp.training import checkpoints
from jaxgp.training.batches import Batches, Draw
from jaxgp.training.objective import Objective

CHUNK = 100  # steps between looks at the loss, the progress bar and the checkpoint
CHECKPOINT_SECONDS = 20.0
# On a CPU, a call from Python costs tens of microseconds, which dominates a tiny step. A large
# step runs no faster inside a compiled loop, and a convolution runs much slower there.
FUSED_WORK = 2e7  # weights × rows in a batch


class Algorithm:
    """What `run` repeats. It is a pytree, so that new rates and lengths reuse the compiled step.

    A checkpoint holds the leaves of its state in order, so that order must not change.
    """

    def init(self, objective: Objective) -> Any:
        """The state at the objective's own weights."""
        raise NotImplementedError

    def step(self, state: Any, objective: Objective) -> tuple[Any, Array]:
        """The next state, and the loss at the given one."""
        raise NotImplementedError

    def finished(self, state: Any) -> Any:
        """Whether further steps would change nothing. Most algorithms cannot tell."""
        return False


def cosine(step: Array, steps: int, dtype: DTypeLike) -> Array:
    """From 1 down to 0. Optax's own schedule needs a concrete length, which would recompile."""
    return 0.5 * (1 + jnp.cos(jnp.pi * step.astype(dtype) / steps))


@compiled
def _initial_state(algorithm: Algorithm, objective: Objective) -> PyTree:
    """It has no weakly typed leaves, which would cost the second step a compilation of its own."""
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
    batches: Batches,
    steps: int,
    progress: bool,
    checkpoint: str | PathLike | None,
) -> tuple[PyTree, np.ndarray]:
    """Take up to `steps` steps, from the start or a checkpoint. Returns the state and losses."""
    advance_fn = functools.partial(_fused if _fuses_well(batches) else _stepwise, algorithm)
    state = _initial_state(algorithm, batches.objective)
    losses: list[float] = []
    if checkpoint is not None:
        # A few losses depend on the weights, the prior and the optimiser alike, which identifies a
        # run without hashing the user's code. They see only some of the rows, so those are hashed.
        opening = advance_fn(state, islice(batches.draws(0), min(steps, 5)))[1]
        data = batches.objective.data
        rows = checkpoints.digest((plain(data.x), data.y, data.weights))
        signature = np.concatenate([[steps], rows, opening])
        state, losses = checkpoints.read(checkpoint, state, signature)
    if batches.mesh is not None:
        state = jax.device_put(state, NamedSharding(batches.mesh, sharding.WHOLE))
    draws, saved = batches.draws(len(losses)), time.monotonic()
    with progress_bar(progress, total=steps, initial=len(losses), desc="training") as bar:
        while len(losses) < steps and not algorithm.finished(state):
            state, latest = advance_fn(state, islice(draws, min(CHUNK, steps - len(losses))))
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
    if not batches.on_device:
        return False
    if not backend.on_cpu():
        return True
    network, x = batches.objective.network, batches.objective.data.x
    if sum(leaf.size for leaf in network.leaves) * (batches.size or batches.count) > FUSED_WORK:
        return False
    return "conv_general_dilated" not in str(_forward.trace(network, x).jaxpr)


_forward = jax.jit(lambda network, x: network(x))


def _stepwise(algorithm: Algorithm, state: PyTree, draws: Iterable[Draw]) -> tuple[PyTree, Any]:
    """A step on each of the draws, each called from Python. Returns the state and the losses."""
    losses = []
    for objective, rows in draws:
        state, loss = _one_step(algorithm, state, objective, rows)
        losses.append(loss)
        if algorithm.finished(state):
            break
    return state, np.array(jax.device_get(losses))


def _fused(algorithm: Algorithm, state: PyTree, draws: Iterable[Draw]) -> tuple[PyTree, Any]:
    """The same in one compiled loop, for at most `CHUNK` draws from one objective."""
    (objective, *_), rows = zip(*draws, strict=True)
    padded = None if rows[0] is None else np.resize(rows, (CHUNK, len(rows[0])))
    taken, state, losses = _many_steps(algorithm, state, objective, padded, len(rows))
    return state, np.asarray(losses)[: int(taken)]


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
    """The steps taken, the state, and `CHUNK` losses of which so many count.

    `count` is traced, so a short last chunk needs no compilation of its own.
    """

    def unfinished(carry: Any) -> Array:
        return (carry[0] < count) & jnp.logical_not(algorithm.finished(carry[1]))

    def body(carry: Any) -> Any:
        i, state, losses = carry
        state, loss = _one_step(algorithm, state, objective, None if rows is None else rows[i])
        return i + 1, state, losses.at[i].set(loss)

    return jax.lax.while_loop(unfinished, body, (0, state, jnp.zeros(CHUNK, objective.share.dtype)))


def _require_finite(losses: np.ndarray, start: int) -> None:
    """Raise at the first loss that is not finite, among those from step `start` on."""
    for k in np.flatnonzero(~np.isfinite(losses)):
        advice = "Lower the learning rate, or" if start + k else "It overflows at the outset, so"
        raise NumericalError(
            f"Training diverged: the loss is {losses[k]} at step {start + k}. {advice} "
            "standardise x and y."
        )
