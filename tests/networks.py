"""Small networks of every kind, each as (apply_fn, params, x), and their Jacobians by plain JAX."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

ROWS = 7


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def shaken(params):
    """Float64 weights in general position: no zero biases and no unit scales."""
    leaves, structure = jax.tree.flatten(params)
    return structure.unflatten([0.6 * normal(i, *leaf.shape) for i, leaf in enumerate(leaves)])


def linen(model, x):
    return model.apply, shaken(jax.eval_shape(model.init, jax.random.key(0), x)), x


def flat(x):
    return x.reshape(len(x), -1)


def mlp():
    return linen(nn.Sequential([nn.Dense(5), jnp.tanh, nn.Dense(3)]), normal(10, ROWS, 2))


def convolutions():
    layers = [
        nn.Conv(3, (3, 2), strides=(2, 1)),
        jnp.tanh,
        nn.Conv(3, (2, 2), padding="CIRCULAR", kernel_dilation=2, use_bias=False),
        nn.Conv(3, (1, 2), feature_group_count=3),
        nn.ConvTranspose(2, (2, 1), strides=(2, 1)),
        lambda x: nn.max_pool(x, (2, 2), (2, 2)),
        flat,
        nn.Dense(2),
    ]
    return linen(nn.Sequential(layers), normal(11, ROWS, 5, 5, 2))


class Normalised(nn.Module):
    training: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=not self.training)(nn.Dense(4)(x))
        x = nn.Dropout(0.5, deterministic=True)(jnp.tanh(x))
        x = nn.WeightNorm(nn.Dense(4))(nn.LayerNorm()(x))
        return nn.Dense(2)(x)


def normalisation():
    model, x = Normalised(), normal(12, ROWS, 3)
    variables = shaken(jax.eval_shape(model.init, jax.random.key(0), x))
    statistics = jax.tree.map(np.abs, variables["batch_stats"])

    def apply_fn(statistics, params, x):
        return model.apply({"params": params, "batch_stats": statistics}, x)

    return Partial(apply_fn, statistics), variables["params"], x


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(3, 4, param_dtype=float)
        x = embed(tokens)
        x = x + nn.MultiHeadDotProductAttention(2)(x)
        return embed.attend(jnp.tanh(nn.Dense(4)(x)))  # tied, with outputs shaped (2, 3)


def attention():
    return linen(Transformer(), np.random.default_rng(13).integers(3, size=(ROWS, 2)))


def recurrence():
    cell = nn.RNN(nn.GRUCell(2, param_dtype=float))
    return linen(nn.Sequential([cell, lambda x: x[:, -1], nn.Dense(1)]), normal(14, ROWS, 3, 2))


def nnx_module():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), jnp.tanh, nnx.Linear(4, 2, rngs=rngs))
    graph, params = nnx.split(model)
    return lambda params, x: nnx.merge(graph, params)(x), shaken(params), normal(15, ROWS, 2)


def equinox_module():
    model = eqx.nn.MLP(2, 2, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def apply_fn(params, x):
        with jax.numpy_rank_promotion("allow"):
            return jax.vmap(eqx.combine(params, rest))(x)

    return apply_fn, shaken(params), normal(16, ROWS, 2)


def impostors():
    """Weights that look like a dense layer's and are not, and a pytree at each end."""

    @jax.jit
    def layer(w, h):
        return jnp.tanh(h @ w)

    def apply_fn(p, x):
        h = jnp.concatenate([x["a"], x["b"][:, None]], axis=1)
        h = layer(p["shared"], layer(p["shared"], h))
        h = jnp.tanh(h @ (p["squared"] ** 2)) + p["gain"] * (h @ p["transposed"].T)
        z = h @ p["skipped"]
        h = jnp.tanh(z + p["late_bias"][None]) + z
        h = jax.checkpoint(layer)(p["plain"], h @ p["reversed"] + p["reversed_bias"][None, ::-1])
        return {"mean": h @ p["vector"], "rest": h[:, :2] + p["offset"][None]}

    names = ["shared", "squared", "transposed", "skipped", "plain", "reversed"]
    shapes = dict.fromkeys(names, (3, 3)) | {"gain": (), "offset": (2,), "unused": (2,)}
    shapes |= dict.fromkeys(["late_bias", "reversed_bias", "vector"], (3,))
    params = shaken({name: np.zeros(shape) for name, shape in shapes.items()})
    return apply_fn, params, {"a": normal(17, ROWS, 2), "b": normal(18, ROWS)}


def stacked():
    """A stack of layers under `scan`, and within each turn one layer that all the turns share."""

    def apply_fn(p, x):
        def block(h, own):
            h = jnp.tanh(h @ own["kernel"] + own["bias"][None, None])
            return h + jnp.sin(h @ p["shared"]), None

        return jax.lax.scan(block, x, p["stack"])[0].mean(1) @ p["head"]

    stack = {"kernel": np.zeros((2, 3, 3)), "bias": np.zeros((2, 3))}
    params = {"stack": stack, "shared": np.zeros((3, 3)), "head": np.zeros((3, 2))}
    return apply_fn, shaken(params), normal(19, ROWS, 2, 3)


def text_classifier(p, tokens):
    h = p["words"][tokens] + p["places"][None, : tokens.shape[1]]
    return jnp.tanh(h).mean(1) @ p["head"]


def embeddings():
    """Tables of words, which repeat within a sentence, and of places."""
    params = {"words": np.zeros((6, 3)), "places": np.zeros((5, 3)), "head": np.zeros((3, 2))}
    return text_classifier, shaken(params), np.random.default_rng(20).integers(5, size=(ROWS, 4))


BUILDERS = (
    mlp,
    convolutions,
    normalisation,
    attention,
    recurrence,
    nnx_module,
    equinox_module,
    impostors,
    stacked,
    embeddings,
)
NAMES = [builder.__name__ for builder in BUILDERS]


@functools.cache
def network(name):
    return BUILDERS[NAMES.index(name)]()


def linearise(apply_fn, params, x):
    """The outputs (n, c), Jacobian (n, c, p) and weights (p,), by `jax.jacobian` on the batch."""
    weights, unravel = ravel_pytree(params)

    def outputs(weights):
        return jnp.concatenate(list(map(flat, jax.tree.leaves(apply_fn(unravel(weights), x)))), 1)

    f, jacobian = jax.jit(lambda w: (outputs(w), jax.jacfwd(outputs)(w)))(weights)
    return np.asarray(f), np.asarray(jacobian), np.asarray(weights)


@functools.cache
def linearised(name):
    return linearise(*network(name))
