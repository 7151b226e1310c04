"""Networks written as ordinary modules, against the same in neural-tangents' own layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgp
from tests.marks import quick_only
from tests.peers.test_neural_tangents import RECORDED, assert_equal_to_the_peer

WIDTH = 8


def conv(h, width=WIDTH, stride=1):
    return nn.Conv(width, (3, 3), stride)(h)


class WideResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = conv(x)
        for group, stride in enumerate((1, 2, 2), 1):
            for first in (True, False):
                width, step = group * WIDTH, stride if first else 1
                branch = conv(nn.relu(conv(nn.relu(h), width, step)), width)
                h = branch + (conv(h, width, step) if first else h)
        return nn.Dense(10)(nn.avg_pool(h, (2, 2)).reshape(len(x), -1))


class Myrtle5(nn.Module):
    @nn.compact
    def __call__(self, h):
        for convolutions in (2, 1, 1):
            for _ in range(convolutions):
                h = nn.relu(conv(h))
            h = nn.avg_pool(h, (2, 2), (2, 2))
        return nn.Dense(10)(h.mean((1, 2)))


class DenseBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = conv(x, 2 * WIDTH)
        for _ in range(3):
            h = jnp.concatenate([h, conv(nn.relu(h))], -1)
        return nn.Dense(1)(nn.relu(h).mean((1, 2)))


class GatedMLP(nn.Module):
    @nn.compact
    def __call__(self, h):
        for _ in range(2):
            gate, value = jnp.split(nn.Dense(2 * WIDTH)(h), 2, -1)
            h = nn.gelu(gate, approximate=False) * value
        return nn.Dense(1)(h)


class GraphNetwork(nn.Module):
    def setup(self):
        self.layers, self.readout = [nn.Dense(WIDTH) for _ in range(2)], nn.Dense(1)

    def __call__(self, graphs):
        h, edges = graphs
        for layer in self.layers:
            h = jnp.einsum("nij,nic->njc", edges, nn.relu(layer(h)))
        return self.readout(h.sum(1))


class MaskedSequence(nn.Module):
    @nn.compact
    def __call__(self, x):
        mask = x[..., :1] != 100
        h = x * mask
        for _ in range(2):
            h = jnp.where(mask, nn.relu(nn.Conv(WIDTH, (3,))(h)), 0)
        return nn.Dense(1)(h.sum(1) / mask.sum(1))


class Upsampler(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.relu(nn.ConvTranspose(WIDTH, (3, 3), (2, 2))(x))
        h = jax.lax.erf(nn.ConvTranspose(WIDTH, (2, 3), (1, 2), "VALID")(h))
        return nn.Dense(1)(h.reshape(len(x), -1))


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.relu(nn.Dense(WIDTH)(x))
        keys, values = (nn.DenseGeneral((2, 4), use_bias=False)(h) for _ in range(2))
        weights = nn.softmax(jnp.einsum("nqhd,nkhd->nhqk", keys, keys) / 4)
        h = nn.DenseGeneral(WIDTH, (-2, -1))(jnp.einsum("nhqk,nkhd->nqhd", weights, values))
        return nn.Dense(1)(nn.relu(h).mean(1))


@pytest.mark.parametrize("name", quick_only(RECORDED["networks"], "GatedMLP", "Attention"))
def test_the_limits_equal_the_recorded_ones(name):
    case = RECORDED["networks"][name]
    x = (np.array(case["x"]), np.array(case["edges"])) if "edges" in case else np.array(case["x"])
    kernel = jaxgp.ntk_kernel(globals()[name](), weight_variance=1.5, bias_variance=0.1)
    for key, ours in zip(("nngp", "ntk"), kernel.with_nngp(x), strict=True):
        assert_equal_to_the_peer(ours, case, key)
