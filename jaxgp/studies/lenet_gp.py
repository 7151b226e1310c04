"""LeNet's DNN2GP kernel, GP means and two kinds of uncertainty, by Laplace and by VOGN."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

import jaxgp
from jaxgp.data import Dataset
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import jax, plots
from jaxgp.studies._lenet import LeNetStudy, Trained


class Config(LeNetStudy):
    shown: Annotated[int, Field(ge=2)] = 30
    """Training images of each class to draw, those of the classes left out of training too."""


def run(config: Config, run: Run) -> None:
    lenet = Trained.create(config, run)
    labels = lenet.everything.y
    rows = [np.flatnonzero(labels == k)[: config.shown] for k in np.unique(labels)]
    shown = lenet.everything.take(np.concatenate(rows))
    posterior_fns = {
        "Laplace": lambda: lenet.laplace(config, "diagonal"),
        "VOGN": lambda: jaxgp.variational_posterior(lenet.vogn),
    }
    views = {
        name: run.step(name, partial(_view, lenet, shown, posterior_fn))
        for name, posterior_fn in run.progress(posterior_fns.items(), "posteriors")
    }
    scores = {name: _scores(view, shown.y, config.data.classes) for name, view in views.items()}
    run.metrics(scores)
    caption = "Test accuracy; the normalised kernel and the uncertainties on the images drawn"
    run.table("scores", [{"method": name} | score for name, score in scores.items()], caption)
    _draw(run, views, shown)


def _view(lenet: Trained, shown: Dataset, posterior_fn: Any) -> dict[str, Any]:
    posterior = posterior_fn()
    params, prediction = posterior.params, posterior.predict(shown.x)
    # At a mode the GP mean is J w. Minibatch training ends near one, and the paper plots J w too.
    gp_mean = jax.jit(lambda w: jax.jvp(lambda w: lenet.model.apply(w, shown.x), (w,), (w,))[1])
    logits = posterior.predict(lenet.test.x, variance=False).mean
    return {
        "accuracy": float(jaxgp.metrics.accuracy(logits, lenet.test.y)),
        "kernel": posterior.kernel(shown.x) * logits.shape[1],
        "gp_mean": gp_mean(params),
        "epistemic": prediction.epistemic,
        "aleatoric": prediction.aleatoric,
    }


def _scores(view: dict[str, Any], labels: Any, classes: int) -> dict[str, float]:
    seen = labels < classes
    lengths = np.sqrt(np.diag(view["kernel"]))
    cosines = (view["kernel"] / np.outer(lengths, lengths))[np.ix_(seen, seen)]
    same = np.equal.outer(labels[seen], labels[seen])
    scores = {
        "accuracy": view["accuracy"],
        "kernel_within": cosines[same & ~np.eye(len(same), dtype=bool)].mean(),
        "kernel_between": cosines[~same].mean(),
        "mostly_aleatoric": np.mean(view["aleatoric"].sum(1) > view["epistemic"].sum(1)),
    }
    if not seen.all():
        sizes = np.abs(view["gp_mean"]).mean(1)
        scores |= {"gp_mean_seen": sizes[seen].mean(), "gp_mean_unseen": sizes[~seen].mean()}
    return {name: float(value) for name, value in scores.items()}


def _draw(run: Run, views: dict[str, Any], shown: Dataset) -> None:
    caption = (
        "Training images sorted by class: the kernel summed over outputs, the GP mean of the "
        "transformed targets, and the two parts of the variance under a diagonal posterior."
    )
    draw = partial(plots.by_class, labels=shown.y, names=shown.classes)
    with run.figure("gp", caption, 2, 3, size=(12, 6.8)) as axes:
        for (left, middle, right), (name, view) in zip(axes, views.items(), strict=True):
            draw(view["kernel"], square=True, ax=left).set_title(f"{name}: kernel")
            draw(view["gp_mean"], signed=True, ax=middle)
            outputs = range(view["gp_mean"].shape[1])
            middle.set(title=f"{name}: GP mean", xlabel="output", xticks=outputs)
            plots.uncertainty_parts(view["epistemic"], view["aleatoric"], ax=right)
            right.set_title(f"{name}: uncertainty")
