"""Training the network as `train_and_tune` does, in steps that survive a kill."""

from __future__ import annotations

from typing import Any

import jaxgp
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import jax, optax
from jaxgp.runner.supervised.config import Supervised
from jaxgp.runner.supervised.problem import Observed

FULL_BATCH_STEPS = 1000


def fit_network(model: Any, data: Observed, config: Supervised, run: Run) -> Any:
    """The DNN2GP posterior of the network whose evidence is highest."""
    from jaxgp.inference.tuning.retraining import Recipe  # which imports JAX

    init_key, key = jax.random.split(jax.random.key(config.seed))
    params, given, tuning = model.init(init_key, data.x[:1]), config.training, config.tuning
    over = ["prior_precision"] * (tuning.enabled and config.prior_precision is None)
    recipe = Recipe(
        *(model.apply, data.x, data.y, data.likelihood(data.noise)),
        over=over + ["noise_variance"] * data.tune_noise,
        key=key,
        training={
            "optimizer": given.learning_rate and optax.adam(given.learning_rate),
            "steps": given.steps or (None if given.batch_size else FULL_BATCH_STEPS),
            "batch_size": given.batch_size,
            "progress": run.show_progress,
        },
        curvature=config.posterior.model_dump(exclude={"kernel_rows"}),
        step_fn=lambda name, compute_fn: run.step(f"dnn2gp {name}", compute_fn),
        checkpoint_fn=lambda name: run.step_file(f"dnn2gp {name} training"),
    )
    prior = config.prior_precision or jaxgp.matching_precision(model, params)
    posterior = recipe.fit(params, prior, tuning.prior_scales, 1 + tuning.rounds).posterior
    # Laplace's method leaves a classifier too unsure, by an amount that leaving one out shows.
    corrected = data.classes and tuning.enabled and posterior.method in ("function", "full")
    return jaxgp.calibrate(posterior) if corrected else posterior
