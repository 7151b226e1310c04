"""Sweeps and repeated seeds: many runs of one task, summarised by means and standard errors."""

from __future__ import annotations

import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxgp.errors import InputError, JaxgpError
from jaxgp.runner.config import validate, with_values
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import plots
from jaxgp.runner.schema import Study
from jaxgp.runner.tables import display

MOST_POINTS = 10_000
MOST_PANELS = 6
_FIXED_KEYS = ("task", "seed", "repeats", "sweep")

Summary = dict[str, dict[str, dict[str, Any]]]  # group -> metric -> mean, standard error, count


@dataclass(frozen=True)
class Setting:
    """One combination of the swept values, with a config for each of its seeds."""

    values: dict[str, Any]
    configs: list[Study]


def expand(config: Study, folder: Path, source: str) -> list[Setting]:
    """Every run that `config` asks for, each validated before any of them starts."""
    for key in config.sweep:
        if key.split(".")[0] in _FIXED_KEYS:
            raise InputError(f"{source}: {key} cannot be swept. For several seeds, set repeats.")
    count = config.repeats * math.prod(map(len, config.sweep.values()))
    if count > MOST_POINTS:
        raise InputError(f"{source}: the sweep has {count:,} runs; the limit is {MOST_POINTS:,}.")
    base = config.model_dump(exclude={"sweep", "repeats"}, exclude_unset=True)
    settings = []
    for combination in itertools.product(*config.sweep.values()):
        values = dict(zip(config.sweep, combination, strict=True))
        point = validate(with_values(base, values), folder, f"{source}, in [sweep]")
        seeds = range(config.seed, config.seed + config.repeats)
        settings.append(
            Setting(values, [point.model_copy(update={"seed": seed}) for seed in seeds])
        )
    return settings


def run_sweep(
    settings: Sequence[Setting], run: Run, point_fn: Callable[[Study, Path], dict[str, Any]]
) -> None:
    """Run every point into a folder of its own with `point_fn`, and report on their metrics."""
    points = [(at, config) for at, setting in enumerate(settings) for config in setting.configs]
    results: list[list[dict[str, Any]]] = [[] for _ in settings]
    for at, config in run.progress(points, "sweep"):
        folder = run.file(f"points/{at + 1}-seed-{config.seed}")
        try:
            results[at].append(point_fn(config, folder))
        except JaxgpError as error:
            values = settings[at].values | {"seed": config.seed}
            where = ", ".join(f"{key} = {_label(value)}" for key, value in values.items())
            raise type(error)(f"With {where}: {error}") from error
    summaries = [summarize(repeats) for repeats in results]
    pairs = zip(settings, summaries, strict=True)
    run.metrics({"sweep": [{"values": one.values, "metrics": summary} for one, summary in pairs]})
    _tabulate(settings, summaries, run)
    _draw(settings, summaries, run)


def summarize(repeats: Sequence[Mapping[str, Any]]) -> Summary:
    """The mean and its standard error for each number in the repeats' metrics."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for metrics in repeats:
        for group, name, value in _numbers(metrics):
            samples[group][name].append(value)
    return {
        group: {name: _estimate(values) for name, values in metrics.items()}
        for group, metrics in samples.items()
    }


def _numbers(metrics: Mapping[str, Any], group: str = "") -> Iterator[tuple[str, str, float]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{group} {name}".strip())
        elif isinstance(value, int | float):
            yield group, name, value


def _estimate(values: list[float]) -> dict[str, Any]:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "standard_error": error, "count": len(values)}


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _tabulate(settings: Sequence[Setting], summaries: Sequence[Summary], run: Run) -> None:
    """A wide table to read, and a long one with a number in each cell to compute with."""
    wide, long = [], []
    for number, (setting, summary) in enumerate(zip(settings, summaries, strict=True), start=1):
        start = {"point": number} | {key: _label(value) for key, value in setting.values.items()}
        for group, metrics in summary.items():
            cells = {name: _with_error(estimate) for name, estimate in metrics.items()}
            wide.append(start | {"method": group} | cells)
            long += [start | {"method": group, "metric": name} | metrics[name] for name in metrics]
    seeds = len(settings[0].configs)
    caption = f"Mean ± standard error over {seeds} seeds." if seeds > 1 else "One seed a point."
    run.table("summary", wide, caption)
    run.table("sweep", long, "The same figures, one a row.", show=False)


def _with_error(estimate: Mapping[str, Any]) -> Any:
    if estimate["standard_error"] is None:
        return estimate["mean"]
    return f"{display(estimate['mean'])} ± {estimate['standard_error']:.2g}"


def _draw(settings: Sequence[Setting], summaries: Sequence[Summary], run: Run) -> None:
    from jaxgp.plots.theme import literal

    groups = (metrics for summary in summaries for metrics in summary.values())
    names = list(dict.fromkeys(name for metrics in groups for name in metrics))[:MOST_PANELS]
    if len(settings) < 2 or not names:
        return
    # The baseline is in the tables. Drawn, it would flatten the curves that matter.
    methods = dict.fromkeys(group for each in summaries for group in each if group != "baseline")
    ticks = [literal(", ".join(map(_label, setting.values.values()))) for setting in settings]
    columns = 2 if len(names) == 4 else min(len(names), 3)
    caption = "Metrics along the sweep, with standard errors where there are several seeds."
    with run.figure(
        "sweep", caption, math.ceil(len(names) / columns), columns, squeeze=False
    ) as axes:
        for ax, name in itertools.zip_longest(axes.flat, names):
            if name is None:
                ax.remove()
                continue
            for group in methods:
                estimates = [summary.get(group, {}).get(name, {}) for summary in summaries]
                means = [estimate.get("mean", math.nan) for estimate in estimates]
                errors = [estimate.get("standard_error") or 0.0 for estimate in estimates]
                plots.curve(range(len(ticks)), means, errors, label=group, ax=ax)
            ax.set_xticks(range(len(ticks)), ticks, rotation=45 * (len("".join(ticks)) > 35))
            ax.set(xlabel=", ".join(settings[0].values), ylabel=name)
        if any(axes.flat[0].get_legend_handles_labels()[1]):
            axes.flat[0].legend()
