"""One row in jaxgp, by the plain calls that a user would write, argument checks and all."""

import functools

import flax.linen as nn
import jax
import measure
from rows import BIAS_VARIANCE, PRETRAINED, PRIOR_PRECISION, SIZES, WEIGHT_VARIANCE, Row

from jaxgp import (
    MLP,
    Categorical,
    ConvNet,
    Gaussian,
    LeNet,
    dnn2gp,
    from_torch,
    jacobian_kernel,
    nngp_kernel,
    ntk_kernel,
    tune,
)


def prepare(row: Row) -> measure.Work:
    jax.config.update("jax_enable_x64", row.dtype == "float64")
    if row.timed:
        return posterior(row)
    x = jax.block_until_ready(jax.device_put(row.inputs()))
    kernel = functools.cache(lambda: limit(row) if row.depth else finite(row))
    values = functools.partial(measure.kernel_values, row, point_axes=(0, 2))
    return measure.Work(lambda: kernel()(x).block_until_ready(), values)


class Myrtle5(nn.Module):
    @nn.compact
    def __call__(self, h):
        for convolutions in (2, 1, 1):
            for _ in range(convolutions):
                h = nn.relu(nn.Conv(64, (3, 3))(h))
            h = nn.avg_pool(h, (2, 2), (2, 2))
        return nn.Dense(10)(h.mean((1, 2)))


def limit(row: Row):
    variances = {"weight_variance": WEIGHT_VARIANCE, "bias_variance": BIAS_VARIANCE}
    if row.network == "myrtle":
        return ntk_kernel(Myrtle5(), **variances)
    if row.network in ("relu", "tanh"):
        model = MLP((64,) * row.depth, activation=row.network, **variances)
    else:
        model = ConvNet((64,) * row.depth, readout=row.network, **variances)
    limit_fn = nngp_kernel if row.work == "nngp" else ntk_kernel
    return limit_fn(model, input_norm=28.0 if row.equal_norms else None)


def network(row: Row):
    """`apply_fn` and `params`."""
    if row.network in PRETRAINED:
        from pretrained_models import for_both_sides

        return from_torch(for_both_sides(row.network))
    names = ["Dense_0", "Dense_1", "Dense_2"]
    if row.network == "lenet":
        model, names = LeNet(), ["Conv_0", "Conv_1", *names]
    else:
        model = MLP(SIZES[row.network][1:-1], SIZES[row.network][-1])
    layers = {
        name: {"kernel": kernel, "bias": bias}
        for name, (kernel, bias) in zip(names, row.weights(), strict=True)
    }
    return model.apply, jax.device_put({"params": layers})


def finite(row: Row):
    kernel = jacobian_kernel(*network(row))
    return kernel.blocks if row.work == "blocks" else kernel


def posterior(row: Row) -> measure.Work:
    inputs = row.inputs().transpose(0, 3, 1, 2) if row.network == "resnet" else row.inputs()
    x, new = jax.block_until_ready(jax.device_put((inputs[: row.n], inputs[row.n :])))
    likelihood = Gaussian(1.0) if row.network == "regressor" else Categorical()
    problem = *network(row), x, row.targets(), likelihood
    fit = functools.partial(dnn2gp, *problem, prior_precision=PRIOR_PRECISION, method=row.work)
    ready = None if "fit" in row.timed else jax.block_until_ready(fit())

    def run():
        fitted = ready or fit()
        if "tune" in row.timed:
            fitted = tune(fitted, over="prior_precision", refit=False)  # the peers keep the mean
        return jax.block_until_ready((fitted, fitted.predict(new) if row.m else None))

    def values(result):
        fitted, prediction = result
        found = {"evidence": fitted.log_evidence()}
        if row.m:
            found["mean"] = prediction.mean[row.compared()]
            found["variance"] = prediction.variance[row.compared()]
        return found

    return measure.Work(run, values)


if __name__ == "__main__":
    measure.main(prepare)
