"""Networks as people train them: Flax's defaults, AdamW on minibatches, and early stopping."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

OPTIMISER = optax.adamw(3e-3)
BATCH, STEPS_A_CHECK, PATIENCE, MOST_CHECKS = 64, 100, 15, 300


class Net(nn.Module):
    outputs: int = 1
    width: int = 40

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(self.outputs)(x)


def squared_error(f, y):
    return (f - y) ** 2


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(model, loss_fn, key, data, held_out):
    """The weights whose mean `loss_fn(outputs, y)` on the held-out rows was least."""

    def loss(params, x, y):
        return loss_fn(model.apply(params, x), y).mean()

    def step(state, rows):
        params, moments = state
        gradient = jax.grad(loss)(params, *(part[rows] for part in data))
        updates, moments = OPTIMISER.update(gradient, moments, params)
        return (optax.apply_updates(params, updates), moments), None

    def check(search):
        count, state, *best = search
        shape = STEPS_A_CHECK, BATCH
        rows = jax.random.randint(jax.random.fold_in(key, count), shape, 0, len(data[0]))
        state = jax.lax.scan(step, state, rows)[0]
        new = [loss(state[0], *held_out), count, state[0]]
        return (
            count + 1,
            state,
            *jax.tree.map(functools.partial(jnp.where, new[0] < best[0]), new, best),
        )

    params = model.init(key, data[0])
    going = lambda search: (search[0] < MOST_CHECKS) & (search[0] - search[3] <= PATIENCE)
    start = 0, (params, OPTIMISER.init(params)), jnp.float32(jnp.inf), 0, params
    return jax.lax.while_loop(going, check, start)[-1]
