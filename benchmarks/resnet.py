"""A ResNet-18 with batch normalisation, and a brief training of it."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax


class ResNet18(nn.Module):
    classes: int = 10

    @nn.compact
    def __call__(self, x, training=False):
        norm = functools.partial(nn.BatchNorm, not training, momentum=0.9)
        conv = functools.partial(nn.Conv, use_bias=False)
        x = nn.relu(norm()(conv(64, (7, 7), 2)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for block, channels in enumerate(np.repeat([64, 128, 256, 512], 2).tolist()):
            stride = 2 if block in (2, 4, 6) else 1
            branch = nn.relu(norm()(conv(channels, (3, 3), stride)(x)))
            branch = norm()(conv(channels, (3, 3))(branch))
            x = nn.relu(branch + (norm()(conv(channels, (1, 1), stride)(x)) if stride == 2 else x))
        return nn.Dense(self.classes)(x.mean((1, 2)))


MODEL = ResNet18()


def evaluate(statistics, params, x):
    return MODEL.apply({"params": params, "batch_stats": statistics}, x)


def train(x, y, epochs, batch=50):
    """The network in evaluation mode, and its weights."""
    variables, optimizer = jax.jit(MODEL.init)(jax.random.key(0), x[:1]), optax.adam(1e-3)

    @jax.jit
    def step(params, statistics, state, x, y):
        def loss_fn(params):
            variables = {"params": params, "batch_stats": statistics}
            logits, changed = MODEL.apply(variables, x, training=True, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), changed

        gradient, changed = jax.grad(loss_fn, has_aux=True)(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), changed["batch_stats"], state

    carried = variables["params"], variables["batch_stats"], optimizer.init(variables["params"])
    for start in list(range(0, len(x), batch)) * epochs:
        carried = step(*carried, x[start : start + batch], y[start : start + batch])
    return jax.tree_util.Partial(evaluate, carried[1]), carried[0]
