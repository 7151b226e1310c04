"""One row in jaxgp, by the plain calls that a user would write, argument checks and all."""

import functools

import flax.linen as nn
import gradients
import jax
import jax.numpy as jnp
import measure
import numpy as np
import psutil
from rows import (
    ACCURACY,
    BIAS_VARIANCE,
    LENGTHSCALE,
    LOOP_NOISE,
    PRETRAINED,
    PRIOR_PRECISION,
    ROUNDS,
    WEIGHT_VARIANCE,
    WIDTH,
    Row,
)

import jaxgp
from jaxgp import MLP, Categorical, ConvNet, Gaussian, dnn2gp, nngp_kernel, ntk_kernel, tune


def prepare(row: Row, jit: bool = False) -> measure.Work:
    """With `jit`, a kernel or a prediction is called inside a jitted function of the user's."""
    jax.config.update("jax_enable_x64", row.dtype == "float64")
    measure.count_compilations()
    if row.use:
        uses = {"loop": loop, "sizes": sizes, "gradient": gradient, "slope": gradient, "gaps": gaps}
        return uses[row.use](row)
    if row.timed:
        return posterior(row, jit)
    sides = jax.block_until_ready(jax.device_put(row.sides()))
    kernel = functools.cache(lambda: limit(row) if row.depth else finite(row))
    call = lambda kernel, *sides: (kernel.blocks if row.work == "blocks" else kernel)(*sides)
    call = jax.jit(call) if jit else call
    values = functools.partial(measure.kernel_values, row, point_axes=(0, 2))
    return measure.Work(lambda: call(kernel(), *sides).block_until_ready(), values)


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

        return jaxgp.from_torch(for_both_sides(row.network))
    filters = [shape for shape in row.shapes() if len(shape) == 4]
    *hidden, outputs = (shape[1] for shape in row.shapes()[len(filters) :])
    if filters:
        options = {"padding": "VALID", "pooling": "max", "hidden": tuple(hidden)}
        model = ConvNet(tuple(shape[3] for shape in filters), outputs, filters[0][0], **options)
    else:
        model = MLP(tuple(hidden), outputs, activation=row.activation)
    names = [f"Conv_{k}" for k in range(len(filters))]
    names += [f"Dense_{k}" for k in range(len(hidden) + 1)]
    layers = {
        name: {"kernel": kernel, "bias": bias}
        for name, (kernel, bias) in zip(names, row.weights(), strict=True)
    }
    return model.apply, jax.device_put({"params": layers})


def finite(row: Row):
    return jaxgp.jacobian_kernel(*network(row))


def posterior(row: Row, jit: bool) -> measure.Work:
    inputs = row.inputs().transpose(0, 3, 1, 2) if row.network == "resnet" else row.inputs()
    x, new = jax.block_until_ready(jax.device_put((inputs[: row.n], inputs[row.n :])))
    likelihood = Gaussian(1.0) if row.outputs == 1 else Categorical()
    problem = *network(row), x, row.targets(), likelihood
    fit = functools.partial(dnn2gp, *problem, prior_precision=PRIOR_PRECISION, method=row.work)
    ready = None if "fit" in row.timed else jax.block_until_ready(fit())
    predict = lambda fitted, x: fitted.predict(x)
    predict = jax.jit(predict) if jit else predict

    def run():
        fitted = ready or fit()
        if "tune" in row.timed:
            fitted = tune(fitted, over="prior_precision", refit=False)  # the peers keep the mean
        return jax.block_until_ready((fitted, predict(fitted, new) if row.m else None))

    def values(result):
        fitted, prediction = result
        found = {"evidence": fitted.log_evidence()}
        if row.m:
            found["mean"] = prediction.mean[row.compared()]
            found["variance"] = prediction.variance[row.compared()]
        return found

    return measure.Work(run, values)


def gradient(row: Row) -> measure.Work:
    return gradients.work(row, limit(row))


def wide_network(row: Row):
    return MLP((WIDTH,) * row.depth, 1, row.network, WEIGHT_VARIANCE, BIAS_VARIANCE)


def gaps(row: Row) -> measure.Work:
    model, x = wide_network(row), jax.block_until_ready(jax.device_put(row.inputs()))

    def run():
        found = jax.block_until_ready(jaxgp.analysis.finite_width(model, x))
        return {"nngp": found.nngp, "ntk": found.ntk}

    def note(found):
        draws = max(gap.variance.sum() / (gap.shift**2).sum() for gap in found.values())
        return f"sampling the shifts to {ACCURACY:.0%} would take {draws / ACCURACY**2:.0e} draws"

    values = lambda found: {name: gap.variance.mean() for name, gap in found.items()}
    return measure.Work(run, values, note=note)


def regression(row: Row, x, y):
    if row.network == "matern":
        return jaxgp.condition(jaxgp.Matern(LENGTHSCALE, 1.0, 2.5), x, y, Gaussian(LOOP_NOISE))
    problem = *network(row), x, y, Gaussian(LOOP_NOISE)
    return dnn2gp(*problem, prior_precision=PRIOR_PRECISION, method=row.work)


@jax.jit
@jax.grad
def acquisition_slope(x, fitted):
    prediction = fitted.predict(x)
    return (prediction.mean + 2 * jnp.sqrt(prediction.variance)).sum()


def loop(row: Row) -> measure.Work:
    x, y, candidates = row.growing_data()
    counts, memory = [], []

    def run():
        fitted = regression(row, x[:-ROUNDS], y[:-ROUNDS])
        for k in range(row.n - ROUNDS, row.n):
            counts.append(len(measure.COMPILATIONS))
            memory.append(psutil.Process().memory_info().rss / 1e6)
            # Random weights fit the rows badly, which would otherwise move a network's mean.
            fitted = fitted.update(x[k : k + 1], y[k : k + 1], refit=False)
            if "tune" in row.timed and len(counts) % 10 == 3:
                fitted = tune(fitted)
            prediction, slope = (
                fitted.predict(candidates),
                acquisition_slope(candidates[:8], fitted),
            )
            found = jax.device_get([prediction.mean, prediction.variance, slope])
        counts.append(len(measure.COMPILATIONS))
        return dict(zip(["mean", "variance", "slope"], found, strict=True))

    def note(_):
        compiling, growth = np.count_nonzero(np.diff(counts)), memory[-1] - memory[-51]
        return f"{compiling} rounds compile, and the last 50 add {growth:.0f} MB"

    return measure.Work(run, dict, note=note)


def sizes(row: Row) -> measure.Work:
    x, y, new = row.growing_data()
    fitted = jax.block_until_ready(regression(row, x, y))
    counts = np.random.default_rng(0).choice(np.arange(1, row.m), 20, replace=False)

    def run():
        return [jax.block_until_ready(fitted.predict(new[:count])) for count in counts]

    return measure.Work(
        run, lambda found: {"variance": np.concatenate([p.variance for p in found])}
    )


if __name__ == "__main__":
    measure.main(prepare)
