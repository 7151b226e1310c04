"""The DNN2GP evidence beside train and test error, over the prior, the noise and the width."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

import jaxgp
from jaxgp.data import Standardizer, load_dataset
from jaxgp.errors import InputError
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import analysis, jax, plots
from jaxgp.runner.schema import Count, Counts, DatasetName, Model, Positive, Section, Study


class Scan(Section):
    """What one sweep holds fixed, where that differs from the top of the config."""

    hidden: Counts | None = None
    prior_precision: Positive | None = None


class LogScan(Scan):
    """`count` values from `low` to `high`, evenly spaced in their logarithm."""

    low: Positive
    high: Positive
    count: Count

    @property
    def values(self) -> np.ndarray:
        return np.geomspace(self.low, self.high, self.count)


class WidthScan(Scan):
    values: Counts


class Config(Study):
    data: DatasetName | Literal["sine"] = "sine"
    """A regression set, standardised, or `sine`: 100 points whose middle tenth is very noisy."""
    splits: Count = 3
    """How many standard splits, or draws of `sine`, to average over."""
    model: Model = Model(hidden=[20], weight_variance=1.0)
    prior_precision: Positive = 1.0
    noise_std: Positive = 1.0
    steps: Count | None = None
    """The most steps of MAP training for each value."""
    over_prior_precision: LogScan | None = None
    over_noise_std: LogScan | None = None
    over_width: WidthScan | None = None

    @model_validator(mode="after")
    def _sweeps_something(self) -> Self:
        if not self.scans:
            raise ValueError(
                "give at least one of over_prior_precision, over_noise_std, over_width"
            )
        return self

    @property
    def scans(self) -> dict[str, LogScan | WidthScan]:
        names = ("prior_precision", "noise_std", "width")
        return {name: scan for name in names if (scan := getattr(self, f"over_{name}"))}


def run(config: Config, run: Run) -> None:
    sweeps: dict[str, list[Any]] = {name: [] for name in config.scans}
    for name, split in run.progress(
        [(n, s) for n in sweeps for s in range(config.splits)], "sweeps"
    ):
        arrays = run.step(
            f"{name} {split}", partial(_sweep, config, name, split, run.show_progress)
        )
        sweeps[name].append(analysis.Sweep(name, np.array(config.scans[name].values), *arrays))

    picks = {}
    for name, repeats in sweeps.items():
        rows = _mean_rows(repeats)
        run.table(name, rows, f"Means over {config.splits} splits", show=False)
        least = min(rows, key=lambda row: row["test_mse"])
        picks[name] = max(rows, key=lambda row: row["log_evidence"]) | {
            "best_by_test": least["value"],
            "least_test_mse": least["test_mse"],
        }
    run.metrics(picks)
    caption = f"What the evidence picks, and what the test error would; {config.splits} splits"
    run.table("picks", [{"over": name} | pick for name, pick in picks.items()], caption)
    caption = (
        "Errors are mean squares in the target's units. The dotted line is the evidence's pick."
    )
    size = (4.6 * len(sweeps), 3.4)
    with run.figure("evidence", caption, 1, len(sweeps), size=size, squeeze=False) as axes:
        for ax, repeats in zip(axes.flat, sweeps.values(), strict=True):
            plots.evidence_sweep(repeats, ax=ax)


def _sweep(config: Config, name: str, split: int, progress: bool) -> tuple[Any, ...]:
    scan, noise = config.scans[name], name == "noise_std"
    (x, y), test, scale = _load(config, split)
    result = analysis.sweep(
        config.model.build(1, hidden=tuple(scan.hidden or config.model.hidden)),
        x,
        y,
        jaxgp.Gaussian(config.noise_std**2),
        over="noise_variance" if noise else name,
        values=np.square(scan.values) if noise else scan.values,
        key=jax.random.fold_in(jax.random.key(config.seed), split),
        prior_precision=scan.prior_precision or config.prior_precision,
        test=test,
        steps=config.steps,
        progress=progress,
    )
    assert result.test_error is not None
    return result.log_evidence, result.train_error * scale**2, result.test_error * scale**2


def _load(config: Config, split: int) -> tuple[Any, Any, float]:
    """Training and test (x, y), and the size of the target's standardised unit."""
    if config.data == "sine":
        generator = np.random.default_rng([config.seed, split])
        return _sine(generator, 100), _sine(generator, 2000), 1.0
    train = load_dataset(config.data, "train", split=split)
    if train.classes is not None:
        raise InputError(f"data must be a regression set, but {config.data} has classes.")
    test = load_dataset(config.data, "test", split=split)
    inputs, target = Standardizer.fit(train.x), Standardizer.fit(train.y)
    first, second = ((inputs.apply(part.x), target.apply(part.y)) for part in (train, test))
    return first, second, float(target.scale)


def _sine(generator: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The toy problem of Khan et al., with their constant second input."""
    centre = generator.choice([-2.5, 0.0, 2.5], count, p=[0.45, 0.1, 0.45])
    x = centre + generator.uniform(-1, 1, count)
    y = np.sin(x) + np.where(centre == 0, 1.0, 0.1) * generator.normal(size=count)
    return np.column_stack([x, np.ones(count)]), y


def _mean_rows(repeats: list[Any]) -> list[dict[str, Any]]:
    means = np.mean([(s.log_evidence, s.train_error, s.test_error) for s in repeats], axis=0)
    names = ("value", "log_evidence", "train_mse", "test_mse")
    rows = zip(repeats[0].values.tolist(), *means, strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]
