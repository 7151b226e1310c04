"""The full posterior in laplax, with every part jitted. Runs in the peer's environment."""

import math

import jax
import measure
from jax.flatten_util import ravel_pytree
from laplax.curv.cov import set_posterior_fn
from laplax.curv.ggn import create_ggn_mv
from laplax.eval.calibrate import optimize_prior_prec
from laplax.eval.likelihood import marginal_log_likelihood
from laplax.eval.pushforward import lin_pred_mean, lin_pred_var, lin_setup, set_lin_pushforward
from laplax.util.mv import to_dense
from loguru import logger
from rows import Row
from searches import RANGE, brent

GRID = 41  #: twenty a decade; the search stops soon after the peak


def network(input, params):  # laplax passes these by name
    for kernel, bias in params[:-1]:
        input = jax.nn.relu(input @ kernel + bias)
    return input @ params[-1][0] + params[-1][1]


@jax.jit(static_argnames="batch")
def fit(params, data, batch):
    """JᵀJ, for noise of variance 1: laplax's squared error has twice that curvature."""
    product = create_ggn_mv(network, params, data, "mse")
    flat, unravel = ravel_pytree(params)

    def column(vector):
        return ravel_pytree(product(unravel(vector)))[0] / 2

    # Its own `estimate_curvature` takes one column at a time.
    return to_dense(column, len(flat), to_dense_batch_size=batch)


@jax.jit
def loss(curvature, params, data, prior):
    return -marginal_log_likelihood(curvature, prior, data, network, params, "mse", "full")


@jax.jit
def predict(curvature, params, prior, x):
    posterior_fn = set_posterior_fn("full", curvature, layout=params)
    steps = [lin_setup, lin_pred_mean, lin_pred_var]
    return jax.vmap(set_lin_pushforward(network, params, posterior_fn, prior, 1.0, steps))(x)


def prepare(row: Row, batch: int, tuner: str) -> measure.Work:
    logger.disable("laplax")
    jax.config.update("jax_default_matmul_precision", "highest")
    inputs = row.inputs()
    params, data, new = jax.device_put(
        (row.weights(), {"input": inputs[: row.n], "target": row.targets()}, inputs[row.n :])
    )

    def run():
        curvature = fit(params, data, batch)
        loss_fn = lambda prior: loss(curvature, params, data, prior)
        if tuner == "own":
            found = optimize_prior_prec(loss_fn, *map(math.log10, RANGE), GRID, patience=2)
        else:
            found = brent(lambda precision: float(loss_fn({"prior_prec": precision})))
        prior = {"prior_prec": found}
        return jax.block_until_ready((predict(curvature, params, prior, new), loss_fn, prior))

    def values(result):
        prediction, loss_fn, prior = result
        return {
            "mean": prediction["pred_mean"][row.compared()],
            "variance": prediction["pred_var"][row.compared()],
            # Its likelihood leaves out the normalising constant.
            "evidence": -loss_fn(prior) - row.n / 2 * math.log(2 * math.pi),
        }

    return measure.Work(run, values)


if __name__ == "__main__":
    measure.main(prepare)
