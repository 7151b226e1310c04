"""One row in neural-tangents, jitted, at one of its settings. Runs in the peer's environment."""

import functools

import gradients
import jax
import jax.numpy as jnp
import measure
import neural_tangents as nt
from neural_tangents import stax
from rows import BIAS_VARIANCE, WEIGHT_VARIANCE, Row

FUNCTIONS = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
}


def prepare(row: Row, batch: int, implementation: int = 0) -> measure.Work:
    jax.config.update("jax_enable_x64", row.dtype == "float64")
    jax.config.update("jax_default_matmul_precision", "highest")  # as jaxgp has it on a GPU
    if row.work in ("blocks", "mean"):
        trace_axes = () if row.work == "blocks" else (-1,)
        kernel_fn = nt.empirical_ntk_fn(
            functools.partial(network, activation_fn=FUNCTIONS[row.activation]),
            trace_axes=trace_axes,
            vmap_axes=0,
            implementation=implementation,
        )
        arguments = (jax.device_put(row.weights()),)
    else:
        analytic_fn, arguments = limit(row), ()

        def kernel_fn(x1, x2):
            return analytic_fn(x1, x2, row.work)

    if batch:
        kernel_fn = nt.batch(kernel_fn, batch, device_count=0)
    if row.use:
        return gradients.work(row, kernel_fn)
    arguments = jax.block_until_ready((*jax.device_put(row.sides()), *arguments))
    values = functools.partial(measure.kernel_values, row, point_axes=(0, 1))
    seconds, compiled = measure.timed(lambda: jax.jit(kernel_fn).lower(*arguments).compile())
    return measure.Work(lambda: compiled(*arguments).block_until_ready(), values, seconds)


def limit(row: Row):
    deviations = {"W_std": WEIGHT_VARIANCE**0.5, "b_std": BIAS_VARIANCE**0.5}
    dense = stax.Dense(64, **deviations)
    if row.network == "tanh":
        layers = [dense, stax.ElementwiseNumerical(jnp.tanh, deg=25)] * row.depth
    elif row.network == "relu":
        layers = [dense, stax.Relu()] * row.depth
    elif row.network == "myrtle":
        conv = stax.Conv(64, (3, 3), padding="SAME", **deviations)
        layers = [conv, stax.Relu(), *[conv, stax.Relu(), stax.AvgPool((2, 2), (2, 2))] * 3]
        layers.append(stax.GlobalAvgPool())
    else:
        layers = [stax.Conv(64, (3, 3), padding="SAME", **deviations), stax.Relu()] * row.depth
        layers.append(stax.Flatten() if row.network == "flatten" else stax.GlobalAvgPool())
    return stax.serial(*layers, dense)[2]


def network(weights, x, activation_fn):
    for kernel, bias in weights[:-1]:
        if kernel.ndim == 2:
            x = activation_fn(x.reshape(len(x), -1) @ kernel + bias)
            continue
        axes = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=axes)
        n, side, _, channels = x.shape
        x = jax.nn.relu(x + bias).reshape(n, side // 2, 2, side // 2, 2, channels).max((2, 4))
    return x @ weights[-1][0] + weights[-1][1]


if __name__ == "__main__":
    measure.main(prepare)
