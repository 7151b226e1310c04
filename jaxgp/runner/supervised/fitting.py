"""The posterior of a trained network, and of a kernel whose hyperparameters are as given."""

import math
from typing import Any

import numpy as np

import jaxgp
from jaxgp.errors import BudgetError
from jaxgp.inference.posterior import Posterior
from jaxgp.likelihoods import Likelihood
from jaxgp.runner.folder import Run
from jaxgp.runner.supervised.config import Config, Method
from jaxgp.runner.supervised.split import Split

FULL_BATCH_STEPS = 1000
INITIAL_NOISE_SHARE = 0.5  # of the targets' variance

Fitted = tuple[Posterior, dict[str, Any]]
"""A posterior, and its prior's hyperparameters by name: numbers, or one for each layer."""


def fit_network(config: Config, split: Split, run: Run) -> Fitted:
    """The DNN2GP of the network whose evidence is highest.

    It is trained as by `train_and_tune`, but in steps of the run, which survive a kill.
    """
    import optax  # like the trainers, it is slow to import

    from jaxgp.inference.tuning.retraining import Recipe

    x, y, likelihood, noise = _observations(config, split)
    model, (init_key, key) = config.network.build(split.encoding.outputs), config.keys(2)
    params, given, tuning = model.init(init_key, x[:1]), config.training, config.tuning
    recipe = Recipe(
        *(model.apply, x, y, likelihood),
        over=["prior_precision"] * (tuning.enabled and config.prior_precision is None) + noise,
        key=key,
        training={
            "optimizer": given.learning_rate and optax.adam(given.learning_rate),
            "steps": given.steps or (None if given.batch_size else FULL_BATCH_STEPS),
            "batch_size": given.batch_size,
            "progress": run.show_progress,
        },
        curvature=config.posterior.options(),
        step_fn=lambda name, compute_fn: run.step(f"dnn2gp {name}", compute_fn),
        checkpoint_fn=lambda name: run.step_file(f"dnn2gp {name} training"),
    )
    prior = config.prior_precision or jaxgp.matching_precision(model, params)
    posterior = recipe.fit(params, prior, tuning.prior_scales, 1 + tuning.rounds).posterior
    # Laplace's method leaves a classifier too unsure, by an amount that leaving one out shows.
    if split.train.classes and tuning.enabled and posterior.method in ("function", "full"):
        posterior = jaxgp.calibrate(posterior)
    if not isinstance(prior := posterior.prior_precision, dict):
        return posterior, {"prior_precision": prior}
    layers = [prior["params"][f"Dense_{at}"] for at in range(len(model.hidden) + 1)]
    weights, biases = ([layer[array] for layer in layers] for array in ("kernel", "bias"))
    return posterior, {"weight_precision": weights, "bias_precision": biases}


def fit_kernel(method: Method, config: Config, split: Split) -> Fitted:
    """A kernel GP of all the rows, with no tuning."""
    x, y, likelihood, _ = _observations(config, split)
    size = len(x) * (split.encoding.outputs if split.train.classes else 1)
    if size > (most := config.posterior.kernel_rows):
        raise BudgetError(
            f"{method} needs a kernel matrix of {size:,} rows, but posterior.kernel_rows is "
            f"{most:,}. Raise that, lower data.train_rows, enable tuning, or use dnn2gp."
        )
    values: dict[str, Any]
    if method == "rbf":
        # At this length scale, typical pairs of rows are neither equal nor unrelated.
        lengthscale = math.sqrt(x.var(axis=0).sum()) or 1.0
        variance = 1.0 if split.train.classes else float(np.mean(y**2))
        values = {"lengthscale": lengthscale, "variance": variance}
        kernel: jaxgp.Kernel = jaxgp.RBF(**values)
    else:
        values = config.network.model_dump(include={"weight_variance", "bias_variance"})
        model = config.network.build(split.encoding.outputs)
        kernel = (jaxgp.nngp_kernel if method == "nngp" else jaxgp.ntk_kernel)(model)
    return jaxgp.condition(kernel, x, y, likelihood), values


def _observations(
    config: Config, split: Split
) -> tuple[np.ndarray, np.ndarray, Likelihood, list[str]]:
    """The training x and y in the models' units, their likelihood, and what to tune of it.

    A noise variance that the config gives is in the user's units, and is never tuned.
    """
    train, scaler = split.train, split.encoding.targets
    x = split.encoding.standardised(train.x)
    if train.classes:
        count = len(train.classes)
        return x, train.y, jaxgp.Bernoulli() if count == 2 else jaxgp.Categorical(count), []
    y, given = scaler.apply(train.y), config.noise_variance
    noise = INITIAL_NOISE_SHARE * y.var(axis=0)
    if given is not None:
        noise = np.full_like(noise, given) / scaler.scale**2
    likelihood = jaxgp.Gaussian(noise.reshape(() if noise.size == 1 else (1, -1)).astype(x.dtype))
    tuned = ["noise_variance"] * (config.tuning.enabled and given is None)
    return x, y.astype(x.dtype), likelihood, tuned
