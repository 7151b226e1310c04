"""The kernels against the values that record_neural_tangents.py took from neural-tangents."""

import json
import os
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgp
from jaxgp.layers import AvgPool, Flatten, GlobalAvgPool, Residual
from jaxgp.models.activations import ACTIVATIONS

DEFAULT = Path(__file__).with_name("neural_tangents.json")
RECORDED = json.loads(Path(os.environ.get("JAXGP_NEURAL_TANGENTS", DEFAULT)).read_text())
FUNCTIONS = ACTIVATIONS | {"leaky_relu": partial(nn.leaky_relu, negative_slope=0.2)}
MODULES = {
    "flatten": Flatten,
    "global_avg": GlobalAvgPool,
    "norm": nn.LayerNorm,
    "avg_pool": AvgPool,
}


def build(layers, variances):
    """Flax layers; their (σw², σb²) are appended to `variances`."""
    for kind, *arguments in layers:
        if kind in ("dense", "conv"):
            weight, bias, *geometry = arguments
            variances.append((weight, 9.0 if bias is None else bias))  # unused without a bias
            yield (nn.Conv if geometry else nn.Dense)(1, *geometry, use_bias=bias is not None)
        elif kind == "residual":
            yield Residual(list(build(*arguments, variances)))
        else:
            yield FUNCTIONS.get(kind) or MODULES[kind](*arguments)


def assert_equal_to_the_peer(ours, case, key):
    theirs, distinct = np.array(case[key]), ~np.eye(len(ours), dtype=bool)
    np.testing.assert_allclose(ours[distinct], theirs[distinct], rtol=1e-10)
    # At the cusp of a rectifier's NTK the peer has the square root of its rounding error.
    np.testing.assert_allclose(ours.diagonal(), theirs.diagonal(), 1e-7 if key == "ntk" else 1e-10)


@pytest.mark.parametrize("name", RECORDED["limits"])
def test_limits_equal_the_recorded_ones(name):
    case, variances = RECORDED["limits"][name], []
    model = nn.Sequential(list(build(case["layers"], variances)))
    weight, bias = zip(*variances, strict=True)
    for key, limit in (("nngp", jaxgp.nngp_kernel), ("ntk", jaxgp.ntk_kernel)):
        ours = limit(model, weight_variance=weight, bias_variance=bias)(np.array(case["x"]))
        assert_equal_to_the_peer(ours, case, key)


@pytest.mark.parametrize("method", ["jacfwd", "auto"])
def test_the_finite_kernel_equals_the_recorded_empirical_ntk(method):
    case = jax.tree.map(np.array, RECORDED["empirical"], is_leaf=lambda n: isinstance(n, list))

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = jnp.tanh(nn.Conv(2, (3, 3))(x)).reshape(len(x), -1)
            x = nn.relu(nn.Dense(6)(x))
            return nn.Dense(3)(x)

    kernel = jaxgp.jacobian_kernel(Network().apply, {"params": case["params"]}, method=method)
    blocks = kernel.blocks(case["x1"], case["x2"])
    np.testing.assert_allclose(blocks, case["blocks"].transpose(0, 2, 1, 3), rtol=1e-10)
    np.testing.assert_allclose(kernel(case["x1"], case["x2"]), case["mean"], rtol=1e-10)
