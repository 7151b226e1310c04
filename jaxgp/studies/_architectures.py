"""Four kinds of network, written as plain Linen modules, and random inputs for each."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class ResNet(nn.Module):
    """Two blocks with the activation before each convolution, and a global mean."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        h = nn.Conv(self.width, (3, 3))(images)
        for _ in range(2):
            h += 0.5 * nn.Conv(self.width, (3, 3))(nn.relu(h))
        return nn.Dense(1)(nn.relu(h).mean((1, 2)))


class GraphNetwork(nn.Module):
    """Two rounds in which each node takes the mean of itself and its neighbours."""

    width: int

    @nn.compact
    def __call__(self, graphs: dict[str, jax.Array]) -> jax.Array:
        h, edges = graphs["nodes"], graphs["edges"]
        for _ in range(2):
            h = nn.Dense(self.width)(h)
            h = nn.relu((h + edges @ h) / (1 + edges.sum(-1, keepdims=True)))
        return nn.Dense(1)(h.mean(1))


class Recurrent(nn.Module):
    """A simple recurrent cell under `scan`, read out from the mean of its states."""

    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        h = nn.Embed(10, self.width)(tokens)
        cell = nn.SimpleCell(self.width, activation_fn=jax.lax.erf)
        states = nn.RNN(cell)(h, initial_carry=jnp.zeros_like(h[:, 0]))
        return nn.Dense(1)(jnp.mean(states, 1))  # type: ignore[arg-type]


class Attention(nn.Module):
    """One transformer block with two heads, whose queries are its keys, scaled by 1/d."""

    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        places = self.param("places", nn.initializers.normal(), (1, tokens.shape[1], self.width))
        h, d = nn.Embed(10, self.width)(tokens) + places, self.width // 2
        normed = nn.LayerNorm()(h)
        keys, values = (nn.DenseGeneral((2, d))(normed) for _ in range(2))
        weights = nn.softmax(jnp.einsum("nqhd,nkhd->nhqk", keys, keys) / d)
        h += nn.DenseGeneral(self.width, (-2, -1))(jnp.einsum("nhqk,nkhd->nqhd", weights, values))
        h += nn.Dense(self.width)(nn.relu(nn.Dense(self.width)(nn.LayerNorm()(h))))
        return nn.Dense(1)(h.mean(1))


def networks(rows: int, seed: int) -> dict[str, tuple[Any, Any]]:
    """For each name, the function from a width to a module, and a batch."""
    rng = np.random.default_rng(seed)
    tokens, edges = rng.integers(10, size=(rows, 6)), np.triu(rng.random((rows, 6, 6)) < 0.4, 1)
    graphs = {"nodes": rng.normal(size=(rows, 6, 3)), "edges": edges + edges.swapaxes(1, 2)}
    reals = lambda tree: jax.tree.map(lambda leaf: jnp.asarray(leaf, float), tree)
    return {
        "resnet": (ResNet, reals(rng.normal(size=(rows, 4, 4, 3)))),
        "graph": (GraphNetwork, reals(graphs)),
        "recurrent": (Recurrent, tokens),
        "attention": (Attention, tokens),
    }
