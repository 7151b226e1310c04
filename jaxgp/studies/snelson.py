"""Error bars of a network, its DNN2GP and three kernel GPs on a curve with a gap in its data."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

import jaxgp
from jaxgp.data import Dataset, load_dataset
from jaxgp.errors import InputError
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import jax, plots
from jaxgp.runner.schema import Activation, Count, Model, Positive, Section, Study

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
_GRID_POINTS = 281


class Variational(Section):
    method: Literal["vogn", "voggn"] = "vogn"
    prior_precision: Positive = 0.1
    steps: Count = 10_000
    samples: Count = 30
    """Draws of the weights that DNN2GP-VI averages its curvature over."""


class Config(Study):
    data: Literal["snelson", "waves"] = "snelson"
    gap: Interval = [1.5, 3.0]
    """Training points between these are dropped."""
    span: Interval = [-4.0, 10.0]
    """Where to draw the predictions."""
    probes: list[float] = [-4.0, 1.0, 2.25, 4.5, 10.0]
    """Where to tabulate the standard deviation of y."""
    model: Model = Model(hidden=[32], activation="sigmoid", weight_variance=1.0, bias_variance=1.0)
    """Its variances initialise the network, and are where the tuning of NNGP and NTK starts."""
    limit_activation: Activation = "erf"
    """For NNGP and NTK. erf has the sigmoid's shape, and a closed form at any tuned variance."""
    prior_precision: Positive = 0.1
    noise_std: Positive = 0.286
    steps: Count = 20_000
    """The most steps of MAP training."""
    draws: Count = 1000
    """Networks drawn for DNN-Laplace and DNN-VI."""
    variational: Variational = Variational()


def run(config: Config, run: Run) -> None:
    data = load_dataset(config.data)
    data = data.take((data.x[:, 0] < min(config.gap)) | (data.x[:, 0] > max(config.gap)))
    if not len(data):
        raise InputError(f"gap = {config.gap} leaves no training points.")
    grid = np.linspace(min(config.span), max(config.span), _GRID_POINTS)
    x = np.concatenate([grid, config.probes])[:, None]
    curves = run.step("networks", partial(_networks, config, data, x, run.show_progress))
    for name in run.progress(["RBF GP", "NNGP", "NTK"], "kernels"):
        curves[name] = run.step(name, partial(_kernel_gp, config, data, x, name))

    columns = [f"x = {probe:g}" for probe in config.probes]
    stds = {
        name: dict(zip(columns, c["std"][len(grid) :], strict=True)) for name, c in curves.items()
    }
    run.metrics({name: {"std": stds[name]} | curve["facts"] for name, curve in curves.items()})
    rows = [{"method": name} | values for name, values in stds.items()]
    run.table("deviations", rows, "The standard deviation of y, noise included")
    facts = {name: curve["facts"] for name, curve in curves.items()}
    rows = [{"method": m, "quantity": k, "value": v} for m in facts for k, v in facts[m].items()]
    run.table("fits", rows, "Evidences, and the kernels' tuned hyperparameters")
    _draw(run, data, grid, curves)


def _networks(config: Config, data: Dataset, x: Any, progress: bool) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(config.seed), 5)
    model, vi = config.model.build(1), config.variational
    problem = data.x, data.y, jaxgp.Gaussian(config.noise_std**2)
    prior: dict[str, Any] = {"prior_precision": config.prior_precision}
    start = model.init(keys[0], data.x)
    fit = jaxgp.train_map(
        model.apply, start, *problem, **prior, steps=config.steps, progress=progress
    )
    exact = jaxgp.dnn2gp(model.apply, fit.params, *problem, **prior)
    diagonal = jaxgp.dnn2gp(model.apply, fit.params, *problem, **prior, method="diagonal")
    q = jaxgp.train_variational(
        model.apply, fit.params, *problem, key=keys[1], method=vi.method,
        prior_precision=vi.prior_precision, steps=vi.steps, progress=progress,
    )  # fmt: skip
    sampled = jaxgp.variational_posterior(q).predict_network(keys[2], x, config.draws)
    return {
        "DNN-Laplace": _curve(diagonal.predict_network(keys[3], x, config.draws)),
        "DNN2GP-Laplace": _curve(exact.predict(x), log_evidence=exact.log_evidence()),
        "DNN-VI": _curve(sampled),
        "DNN2GP-VI": _curve(jaxgp.dnn2gp_vi(q, keys[4], samples=vi.samples).predict(x)),
    }


def _kernel_gp(config: Config, data: Dataset, x: Any, name: str) -> dict[str, Any]:
    """The GP whose kernel maximises the evidence, with the noise fixed."""
    kernel: Any
    if name == "RBF GP":
        kernel, over = jaxgp.RBF(1.0, 1.0), ("lengthscale", "variance")
    else:
        limit_fn = jaxgp.nngp_kernel if name == "NNGP" else jaxgp.ntk_kernel
        model = config.model.build(1, activation=config.limit_activation)
        kernel, over = limit_fn(model), ("weight_variance", "bias_variance")
    likelihood = jaxgp.Gaussian(config.noise_std**2)
    posterior = jaxgp.tune(jaxgp.condition(kernel, data.x, data.y, likelihood), over=over)
    tuned = {field: getattr(posterior.kernel, field) for field in over}
    return _curve(posterior.predict(x), log_evidence=posterior.log_evidence(), **tuned)


def _curve(prediction: Any, **facts: Any) -> dict[str, Any]:
    std = np.sqrt(prediction.epistemic + prediction.aleatoric)
    facts = {name: float(value) for name, value in facts.items()}
    return {"mean": np.ravel(prediction.mean), "std": std.ravel(), "facts": facts}


def _draw(run: Run, data: Dataset, grid: Any, curves: dict[str, Any]) -> None:
    caption = "Predictive means, with one standard deviation of y either side."
    with run.figure(
        "predictions", caption, 2, 4, title=caption, size=(12, 5.2), sharex=True, sharey=True
    ) as axes:
        for index, (ax, (name, curve)) in enumerate(zip(axes.flat, curves.items(), strict=False)):
            mean, std = curve["mean"][: len(grid)], curve["std"][: len(grid)]
            colour = plots.COLORS[min(index // 2, 2)]
            plots.band(grid, mean, std, data=(data.x, data.y), deviations=1, color=colour, ax=ax)
            ax.set(title=name, ylim=(data.y.min() - 2, data.y.max() + 2))
        axes.flat[-1].set_axis_off()
        axes.flat[0].figure.supxlabel("x", size="medium")
        axes.flat[0].figure.supylabel("y", size="medium")
