"""How a network's kernels, posteriors and outputs approach their limits as it widens."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

import jaxgp
from jaxgp.data import Standardizer, load_dataset
from jaxgp.errors import InputError
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import analysis, jax, jnp, plots
from jaxgp.runner.schema import Count, Counts, DatasetName, Model, Positive, Section, Study

if TYPE_CHECKING:
    from jaxgp.analysis import KernelComparison, OutputComparison, WidthComparison

_SCORES = ("relative_error", "alignment", "mean_distance", "std_distance", "movement")


class Sample(Section):
    """A random few rows of a named data set, standardised. Classes are regressed one-hot."""

    name: DatasetName = "waves"
    train: Annotated[int, Field(ge=2)] = 40
    test: Count = 40


class Training(Section):
    prior_mean: Literal["zero", "initial"] = "zero"
    """The prior is centred on zero, or on the initial weights."""
    steps: Count | None = None


class Outputs(Section):
    widths: Counts = [4, 8, 16, 32, 64]
    draws: Annotated[int, Field(ge=40)] = 10_000


class Config(Study):
    data: Sample = Sample()
    model: Model = Model(hidden=[1, 1])
    """Only the length of `hidden` matters, as every layer takes each width in turn."""
    convolutions: Annotated[int, Field(ge=0)] = 0
    """How many 3 × 3 convolutions of stride 2 come before the dense layers, for images."""
    widths: Counts = [16, 64, 256, 1024]
    seeds: Count = 10
    noise_variance: Positive | None = None
    """Compares the posteriors too. Training needs it."""
    training: Training | None = None
    """Compares again after MAP training."""
    outputs: Outputs | None = None
    """Compares the distribution of the outputs with the NNGP's Gaussian too."""


def run(config: Config, run: Run) -> None:
    if config.training is not None and config.noise_variance is None:
        raise InputError("training needs a noise_variance.")
    x, y, x_test = _load(config)
    model = config.model.build(y.shape[1])
    if config.convolutions:
        fields = {name: getattr(model, name) for name in (*Model.model_fields, "outputs")}
        model = jaxgp.ConvNet((1,) * config.convolutions, strides=2, **fields)
    kernel_key, output_key = jax.random.split(jax.random.key(config.seed))

    options: dict[str, Any] = {"widths": config.widths, "seeds": config.seeds}
    if config.noise_variance is not None:
        options |= {"y": y, "likelihood": jaxgp.Gaussian(config.noise_variance), "x_test": x_test}
    if config.training is not None:
        train_fn = partial(jaxgp.train_map, steps=config.training.steps)
        options |= {"train": True, "prior_mean": config.training.prior_mean, "train_fn": train_fn}
    kernels = jaxgp.compare_widths(model, x, key=kernel_key, progress=run.show_progress, **options)
    _show_kernels(kernels, run)

    rates = {f"{name} kernel": kernel.rate for name, kernel in kernels.initial.items()}
    if config.outputs is not None:
        outputs = analysis.compare_outputs(model, x, key=output_key, **config.outputs.model_dump())
        _show_outputs(outputs, run)
        rates |= {"kurtosis": outputs.kurtosis_rate, "covariance": outputs.covariance_rate}
    for name, kernel in kernels.trained.items():
        rates[f"{name} movement"] = analysis.convergence_rate(kernels.widths, kernel.movement)
    fits = {
        k: {"exponent": r.exponent, "standard_error": r.standard_error} for k, r in rates.items()
    }
    run.metrics(fits)
    run.table("rates", [{"of": k} | fit for k, fit in fits.items()], "Fitted powers of the width")


def _load(config: Config) -> list[Any]:
    """Training inputs and targets, and test inputs."""
    data, wanted = load_dataset(config.data.name), config.data.train + config.data.test
    if wanted > len(data):
        raise InputError(f"data.train and data.test come to {wanted} of only {len(data)} rows.")
    data = data.take(np.random.default_rng(config.seed).permutation(len(data))[:wanted])
    y = data.y.reshape(wanted, -1) if data.classes is None else np.eye(len(data.classes))[data.y]
    n = config.data.train
    x, y = (Standardizer.fit(values[:n]).apply(values) for values in (data.x, y))
    return [jnp.asarray(values, float) for values in (x[:n], y[:n], x[n:])]


def _measured(kernel: KernelComparison) -> dict[str, np.ndarray]:
    scores = {name: getattr(kernel, name) for name in _SCORES}
    return {name: values.mean(1) for name, values in scores.items() if values is not None}


def _show_kernels(comparison: WidthComparison, run: Run) -> None:
    for stage, kernels in {"initial": comparison.initial, "trained": comparison.trained}.items():
        rows = [
            {"limit": name, "width": width} | {k: v[i] for k, v in _measured(kernel).items()}
            for name, kernel in kernels.items()
            for i, width in enumerate(comparison.widths)
        ]
        if rows:
            run.table(stage, rows, f"The {stage} kernels against their limits: means over seeds")

    caption = "Finite kernels at initialisation against their limits, and their spectra."
    title = "Points are means over seeds, and bars one standard error"
    with run.figure("kernels", caption, 1, 3, title=title) as axes:
        plots.width_comparison(comparison, stage="initial", ax=axes[0])
        plots.width_spectra(comparison, "nngp", ax=axes[1])
        plots.width_spectra(comparison, "ntk", ax=axes[2])
    if comparison.initial["ntk"].mean_distance is not None:
        caption = "Root mean square distances between the finite and infinite posteriors."
        with run.figure("posteriors", caption, 1, 2, title=title) as axes:
            plots.width_comparison(comparison, "mean_distance", ax=axes[0])
            plots.width_comparison(comparison, "std_distance", ax=axes[1])
    if comparison.trained:
        caption = (
            "How far training moves the kernels, and how well they then align with the limits."
        )
        with run.figure("training", caption, 1, 2, title=title) as axes:
            plots.width_comparison(comparison, "movement", ax=axes[0])
            plots.width_comparison(comparison, "alignment", ax=axes[1])


def _show_outputs(outputs: OutputComparison, run: Run) -> None:
    names = ("kurtosis", "kurtosis_error", "covariance_error", "covariance_noise")
    rows = [
        {"width": width} | {name: getattr(outputs, name)[i] for name in names}
        for i, width in enumerate(outputs.widths)
    ]
    run.table("outputs", rows, "The outputs over initialisations against the NNGP's Gaussian")
    with run.figure("outputs", "The outputs' distance from the NNGP's Gaussian.") as ax:
        draw = partial(plots.width_curve, outputs.widths, ax=ax)
        draw(
            outputs.kurtosis,
            outputs.kurtosis_error,
            rate=outputs.kurtosis_rate,
            label="excess kurtosis",
        )
        draw(
            outputs.covariance_error, rate=outputs.covariance_rate, label="error of the covariance"
        )
        draw(outputs.covariance_noise, label="its Monte Carlo noise")
        ax.legend()
