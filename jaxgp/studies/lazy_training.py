"""Lazy beside mean-field training: a wide network's kernel freezes under one and not the other."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from pydantic import Field

from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import analysis, jax, jnp, plots
from jaxgp.runner.schema import Count, Counts, Model, Positive, Study

_SCALINGS = {"lazy": "lazy", "mean_field": "mean-field"}


class Config(Study):
    model: Model = Model(hidden=[1, 1])
    """Only the length of `hidden` matters, as every layer takes each width in turn."""
    widths: Counts = [32, 128, 512]
    seeds: Count = 3
    steps: Count = 500
    learning_rate: Positive | None = None
    rows: Annotated[int, Field(ge=2)] = 40
    features: Count = 8
    """The inputs are standard normal, and the target is sin 2x of the first alone."""


def run(config: Config, run: Run) -> None:
    x = np.random.default_rng(config.seed).normal(size=(config.rows, config.features))
    problem = config.model.build(1), jnp.asarray(x, float), jnp.asarray(np.sin(2 * x[:, :1]), float)
    options = config.model_dump(include={"widths", "seeds", "steps", "learning_rate"})
    results = {
        name: analysis.kernel_movement(
            *problem, key=jax.random.key(config.seed), scaling=name, **options
        )
        for name in run.progress(_SCALINGS, "scalings")
    }
    widest = int(np.argmax(config.widths))
    fits = {
        name: {"exponent": result.rate.exponent, "standard_error": result.rate.standard_error}
        | {k: getattr(result, k)[widest, :, -1].mean() for k in ("movement", "alignment", "error")}
        for name, result in results.items()
    }
    run.metrics(fits)
    caption = "The movement's power of the width; and the final figures at the greatest width"
    run.table("movement", [{"scaling": name} | fit for name, fit in fits.items()], caption)

    def spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean over seeds, which run along the last axis, and its standard error."""
        return values.mean(-1), values.std(-1) / np.sqrt(max(config.seeds - 1, 1))

    caption = "The tangent kernel in training: means over seeds, with standard errors."
    with run.figure("movement", caption, 1, 3, title=caption) as (final, moving, aligning):
        for name, result in results.items():
            label = _SCALINGS[name]
            ends = spread(result.movement[..., -1])
            plots.width_curve(result.widths, *ends, rate=result.rate, label=label, ax=final)
            plots.curve(result.steps, *spread(result.movement[widest].T), label=label, ax=moving)
            plots.curve(result.steps, *spread(result.alignment[widest].T), label=label, ax=aligning)
        title = f"Width {config.widths[widest]}"
        final.set(ylabel="kernel movement", title=f"After {config.steps} steps")
        moving.set(xlabel="step", ylabel="kernel movement", title=title)
        aligning.set(xlabel="step", ylabel="alignment with the targets", title=title)
        for ax in (final, moving, aligning):
            ax.legend()
