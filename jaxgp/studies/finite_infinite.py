"""Trained networks and their DNN2GP beside the NNGP and NTK, on a regression data set."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

import jaxgp
from jaxgp.data import Standardizer, load_dataset
from jaxgp.errors import InputError
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import jax, jnp, plots
from jaxgp.runner.schema import Count, Counts, DatasetName, Model, Positive, Section, Study

_SCORES = {"rmse": "test RMSE", "nll": "test NLL"}


class Named(Section):
    name: DatasetName = "concrete"
    splits: Annotated[int, Field(ge=2)] = 3
    """How many of the standard 90/10 splits to average over."""


class Config(Study):
    data: Named = Named()
    model: Model = Model(hidden=[1], activation="erf")
    """Every hidden layer takes each width in turn. The variances are where tuning starts."""
    noise_variance: Positive = 0.1
    """Where tuning starts, for a standardised target."""
    widths: Counts = [4, 16, 64, 256]
    steps: Count | None = None
    """The most steps of MAP training."""


@dataclass(frozen=True, eq=False)
class _Split:
    """Standardised data, and the scale that returns scores to the target's units."""

    x: Any
    y: Any
    x_test: Any
    y_test: Any
    scale: float

    @classmethod
    def load(cls, name: str, number: int) -> _Split:
        train, test = (load_dataset(name, part, split=number) for part in ("train", "test"))
        if train.classes is not None:
            raise InputError(f"data.name must be a regression set, but {name} has classes.")
        inputs, target = Standardizer.fit(train.x), Standardizer.fit(train.y)
        x, x_test = (jnp.asarray(inputs.apply(part.x), float) for part in (train, test))
        y, y_test = (jnp.asarray(target.apply(part.y), float) for part in (train, test))
        return cls(x, y, x_test, y_test, float(target.scale))

    def score(self, prediction: Any) -> dict[str, float]:
        return {
            "rmse": float(jaxgp.metrics.rmse(prediction, self.y_test)) * self.scale,
            "nll": float(jaxgp.metrics.nll(prediction, self.y_test) + np.log(self.scale)),
        }


def run(config: Config, run: Run) -> None:
    scores: dict[tuple[str, int | None], list[dict[str, float]]] = {}
    for number in run.progress(range(config.data.splits), "splits"):
        split = _Split.load(config.data.name, number)
        prior, infinite = run.step(f"limits {number}", partial(_limits, config, split))
        for width in config.widths:
            key = jax.random.fold_in(jax.random.key(config.seed), number)
            step_fn = partial(_finite, config, split, prior, width, key)
            for method, score in run.step(f"width {width} {number}", step_fn).items():
                scores.setdefault((method, width), []).append(score)
        for method, score in infinite.items():
            scores.setdefault((method, None), []).append(score)

    summary = {entry: _summarise(values) for entry, values in scores.items()}
    run.metrics({f"{m} {w}" if w else m: values for (m, w), values in summary.items()})
    rows = [{"method": m, "width": w or "∞"} | values for (m, w), values in summary.items()]
    run.table("scores", rows, f"Means and standard errors over {config.data.splits} splits")
    caption = "Test scores. DNN2GP's mean is the network's, so their errors agree."
    title = f"Means over {config.data.splits} splits; bars and bands are one standard error"
    with run.figure("scores", caption, 1, 2, title=title) as axes:
        for ax, name in zip(axes, _SCORES, strict=True):
            _draw(summary, config.widths, name, ax)
        axes[0].legend()


def _limits(config: Config, split: _Split) -> tuple[dict[str, float], dict[str, Any]]:
    """The NNGP's prior and noise, and both limits' scores. Each is tuned by its own evidence."""
    model, data = config.model.build(1), (split.x, split.y)
    likelihood = jaxgp.Gaussian(config.noise_variance)
    nngp: Any = jaxgp.tune(jaxgp.condition(jaxgp.nngp_kernel(model), *data, likelihood))
    prior: dict[str, Any] = {
        name: float(getattr(nngp.kernel, name)) for name in ("weight_variance", "bias_variance")
    }
    ntk = jaxgp.tune(jaxgp.condition(jaxgp.ntk_kernel(model), *data, likelihood))
    scores = {
        "NNGP": split.score(nngp.predict(split.x_test)),
        "NTK": split.score(ntk.predict(split.x_test)),
    }
    return prior | {"noise_variance": float(nngp.likelihood.noise_variance)}, scores


def _finite(
    config: Config, split: _Split, prior: dict[str, float], width: int, key: Any
) -> dict[str, Any]:
    variances = dict(prior)
    likelihood = jaxgp.Gaussian(variances.pop("noise_variance"))
    hidden = (width,) * len(config.model.hidden)
    params = config.model.build(1, hidden=hidden, **variances).init(key, split.x)
    model = config.model.build(1, hidden=hidden)
    precision = jaxgp.matching_precision(model, params, **variances)
    data = split.x, split.y, likelihood
    fit = jaxgp.train_map(model.apply, params, *data, prior_precision=precision, steps=config.steps)
    posterior = jaxgp.dnn2gp(model.apply, fit.params, *data, prior_precision=precision)
    prediction = posterior.predict(split.x_test)
    plain = jaxgp.Prediction.certain(prediction.mean, likelihood)
    return {"network": split.score(plain), "DNN2GP": split.score(prediction)}


def _summarise(scores: list[dict[str, float]]) -> dict[str, float]:
    summary: dict[str, float] = {}
    for name in _SCORES:
        values = np.array([score[name] for score in scores])
        summary |= {name: values.mean(), f"{name}_error": values.std(ddof=1) / np.sqrt(len(values))}
    return summary


def _draw(summary: dict[Any, dict[str, float]], widths: list[int], name: str, ax: Any) -> None:
    for method in ("network", "DNN2GP"):
        means, errors = ([summary[method, w][k] for w in widths] for k in (name, f"{name}_error"))
        plots.width_curve(widths, means, errors, label=method, log=False, ax=ax)
    for method, color, dashes in zip(("NNGP", "NTK"), plots.COLORS[2:], ("-.", ":"), strict=False):
        mean, error = (summary[method, None][k] for k in (name, f"{name}_error"))
        ax.axhline(mean, color=color, linestyle=dashes, label=method)
        ax.axhspan(mean - error, mean + error, color=color, alpha=0.12, linewidth=0)
    ax.set(ylabel=_SCORES[name])
