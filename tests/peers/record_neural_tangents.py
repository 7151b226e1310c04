"""Record what neural-tangents gives for every layer and closed-form activation, in float64.

    python benchmarks/peers.py run neural-tangents tests/peers/record_neural_tangents.py [OUT.json]

Without a path it rewrites the values that the default tests use. For a live check, write elsewhere
and point `JAXGP_NEURAL_TANGENTS` at that file when running the tests in this folder. Each case
holds its own inputs.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import neural_tangents as nt
import numpy as np
from neural_tangents import stax

ACTIVATIONS = {
    "relu": stax.Relu(),
    "leaky_relu": stax.LeakyRelu(0.2),
    "abs": stax.Abs(),
    "erf": stax.Erf(),
    "gelu": stax.Gelu(approximate=False),
    "sin": stax.Sin(),
    "cos": stax.Cos(),
}
DENSE, UNBIASED = ["dense", 1.6, 0.3], ["dense", 1.2, None]
RELU, FLATTEN, GLOBAL = ["relu"], ["flatten"], ["global_avg"]


def conv(window, strides, padding, weight=1.4, bias=0.2):
    return ["conv", weight, bias, window, strides, padding]


def fixed_stacks():
    """Name: (the shape of an example, layers)."""
    same = conv([3, 3], [1, 1], "SAME")
    return {
        **{name: ([11], [DENSE, [name], UNBIASED, [name], DENSE]) for name in ACTIVATIONS},
        "deep relu": ([11], [DENSE, RELU] * 20 + [DENSE]),
        "layer norm": ([5], [DENSE, ["norm"], ["gelu"], DENSE, ["norm"], DENSE]),
        "residual": ([5], [DENSE, *[["residual", [RELU, UNBIASED]]] * 3, RELU, DENSE]),
        "same, flattened": ([5, 4, 2], [same, RELU] * 2 + [FLATTEN, DENSE]),
        "strided, pooled": ([6, 5, 1], [conv([3, 2], [2, 2], "SAME"), ["erf"], GLOBAL, DENSE]),
        "valid, average pool": (
            [7, 6, 9],
            [
                conv([2, 2], [1, 1], "VALID", bias=None),
                RELU,
                ["avg_pool", [2, 3], [2, 2], "SAME"],
                FLATTEN,
                DENSE,
            ],
        ),
        "circular 1-D": (
            [7, 2],
            [conv([3], [1], "CIRCULAR"), ["abs"], conv([4], [1], "CIRCULAR"), GLOBAL],
        ),
    }


def random_stack(rng):
    rank = int(rng.integers(1, 3))
    shape = rng.integers(5, 9, rank)
    sizes, layers = shape, []

    def variances():
        return [round(rng.uniform(0.5, 2), 3), round(rng.uniform(0.05, 0.5), 3)]

    def activation():
        return [str(rng.choice(list(ACTIVATIONS)))]

    def geometry(paddings):
        nonlocal sizes
        padding = str(rng.choice(paddings))
        window = np.minimum(rng.integers(1, 4, rank), sizes)
        # With a stride the peer wraps as SAME pads, which is not what Flax does.
        strides = rng.integers(1, 2 if padding == "CIRCULAR" else 3, rank)
        sizes = (sizes - (window if padding == "VALID" else 1)) // strides + 1
        return window.tolist(), strides.tolist(), padding

    for _ in range(rng.integers(1, 4)):
        layers.append(conv(*geometry(["SAME", "VALID", "CIRCULAR"]), *variances()))
        if rng.random() < 0.4:
            branch = [activation(), conv([3] * rank, [1] * rank, "SAME", *variances())]
            layers.append(["residual", branch])
        if rng.random() < 0.3:
            layers.append(["norm"])
        layers.append(activation())
        if rng.random() < 0.4:
            layers.append(["avg_pool", *geometry(["SAME", "VALID"])])
    layers += [FLATTEN if rng.random() < 0.5 else GLOBAL, ["dense", *variances()]]
    return [*shape.tolist(), int(rng.integers(1, 4))], [*layers, activation(), DENSE]


def build(layers):
    return stax.serial(*(build_layer(*layer) for layer in layers))


def build_layer(kind, *arguments):
    if kind in ("dense", "conv"):
        weight, bias, *geometry = arguments
        deviations = {"W_std": weight**0.5, "b_std": None if bias is None else bias**0.5}
        geometry = [tuple(item) if isinstance(item, list) else item for item in geometry]
        return (stax.Conv if geometry else stax.Dense)(1, *geometry, **deviations)
    if kind == "avg_pool":
        return stax.AvgPool(tuple(arguments[0]), tuple(arguments[1]), arguments[2])
    if kind == "residual":
        paths = stax.parallel(build(*arguments), stax.Identity())
        return stax.serial(stax.FanOut(2), paths, stax.FanInSum())
    others = {"flatten": stax.Flatten(), "global_avg": stax.GlobalAvgPool()}
    return (ACTIVATIONS | others | {"norm": stax.LayerNorm(eps=1e-6)})[kind]


def record_limits(shape, layers, rng):
    x = rng.normal(size=(3, *shape)).round(2)
    kernel_fn = build(layers)[2]
    kernels = jax.jit(lambda x: kernel_fn(x, None, ("nngp", "ntk")))(x)
    values = {name: kernel.tolist() for name, kernel in kernels._asdict().items()}
    return {"layers": layers, "x": x.tolist(), **values}


def whole_networks():
    """Name: (the shape of an example, layers), as test_whole_networks.py writes them in Flax."""
    std = {"W_std": 1.5**0.5, "b_std": 0.1**0.5}
    dense, relu, mean = stax.Dense(8, **std), stax.Relu(), stax.GlobalAvgPool()

    def same(width=8, stride=1):
        return stax.Conv(width, (3, 3), (stride, stride), "SAME", **std)

    def fork(left, right, join):
        return stax.serial(
            stax.FanOut(2), stax.parallel(stax.serial(*left), stax.serial(*right)), join
        )

    def block(stride, projected):
        skip = same(8, stride) if projected else stax.Identity()
        return fork([relu, same(8, stride), relu, same()], [skip], stax.FanInSum())

    pool, flatten = stax.AvgPool((2, 2), (2, 2)), stax.Flatten()
    groups = [one for stride in (1, 2, 2) for one in (block(stride, True), block(1, False))]
    # The peer cannot apply an activation to a concatenation, so each part has its own first.
    growth = fork([stax.Identity()], [same(), relu], stax.FanInConcat())
    gated = fork([dense, stax.Gelu(approximate=False)], [dense], stax.FanInProd())
    deviations = {f"W_{name}_std": 1.5**0.5 for name in ("key", "query", "value", "out")}
    attention = stax.GlobalSelfAttention(8, 4, 4, 2, True, b_std=0.1**0.5, **deviations)
    upsampled = [stax.ConvTranspose(8, (3, 3), (2, 2), "SAME", **std), relu]
    upsampled += [stax.ConvTranspose(8, (2, 3), (1, 2), "VALID", **std), stax.Erf()]
    return {
        "WideResNet": ([8, 8, 3], [same(), *groups, pool, flatten, dense]),
        "Myrtle5": ([16, 16, 3], [same(), relu, *[same(), relu, pool] * 3, mean, dense]),
        "DenseBlock": ([4, 4, 3], [same(16), relu, *[growth] * 3, mean, dense]),
        "GatedMLP": ([5], [gated, gated, dense]),
        "GraphNetwork": (
            [5, 3],
            [*[dense, relu, stax.Aggregate(1)] * 2, stax.GlobalSumPool(), dense],
        ),
        "MaskedSequence": (
            [6, 3],
            [*[stax.Conv(8, (3,), None, "SAME", **std), relu] * 2, mean, dense],
        ),
        "Upsampler": ([3, 2, 2], [*upsampled, flatten, dense]),
        "Attention": ([5, 3], [dense, relu, attention, relu, mean, dense]),
    }


def record_network(name, shape, layers, rng):
    x, options, extra = rng.normal(size=(3, *shape)).round(2), {}, {}
    if name == "GraphNetwork":
        edges = rng.uniform(size=(3, 5, 5)).round(2) * (rng.random((3, 5, 5)) < 0.6)
        options, extra = {"pattern": (edges, edges)}, {"edges": edges.tolist()}
    if name == "MaskedSequence":
        x[0, 4:] = x[2, 3:] = 100
        options = {"mask_constant": 100.0}
    kernel_fn = stax.serial(*layers)[2]
    kernels = jax.jit(lambda x: kernel_fn(x, None, ("nngp", "ntk"), **options))(x)
    return {"x": x.tolist(), **extra, **{k: v.tolist() for k, v in kernels._asdict().items()}}


def network(params, x):
    """A 3×3 tanh convolution, a ReLU layer and a read-out."""
    conv, hidden, last = params["Conv_0"], params["Dense_0"], params["Dense_1"]
    axes = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, conv["kernel"], (1, 1), "SAME", dimension_numbers=axes)
    x = jnp.tanh(x + conv["bias"]).reshape(len(x), -1)
    return jax.nn.relu(x @ hidden["kernel"] + hidden["bias"]) @ last["kernel"] + last["bias"]


def record_empirical(rng):
    shapes = {"Conv_0": (3, 3, 1, 2), "Dense_0": (18, 6), "Dense_1": (6, 3)}
    params = {
        name: {
            "kernel": rng.normal(size=shape).round(2),
            "bias": rng.normal(size=shape[-1]).round(2),
        }
        for name, shape in shapes.items()
    }
    x1, x2 = (rng.normal(size=(n, 3, 3, 1)).round(2) for n in (3, 2))
    kernels = {
        name: jax.jit(nt.empirical_ntk_fn(network, trace_axes=axes))(x1, x2, params)
        for name, axes in (("blocks", ()), ("mean", (-1,)))
    }
    return jax.tree_util.tree_map(
        lambda a: a.tolist(), {"params": params, "x1": x1, "x2": x2, **kernels}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).with_name("neural_tangents.json")
    parser.add_argument("output", nargs="?", type=Path, default=default)
    parser.add_argument("--stacks", type=int, default=3, help="how many random stacks")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(arguments.seed)
    stacks = fixed_stacks() | {f"random {i}": random_stack(rng) for i in range(arguments.stacks)}
    recorded = {
        "versions": {"neural-tangents": nt.__version__, "jax": jax.__version__},
        "limits": {name: record_limits(*stack, rng) for name, stack in stacks.items()},
        "empirical": record_empirical(rng),
        "networks": {k: record_network(k, *case, rng) for k, case in whole_networks().items()},
    }
    arguments.output.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
