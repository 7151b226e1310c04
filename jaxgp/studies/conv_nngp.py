"""Convolutional NNGPs beside the fully connected one, as the training set grows."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

import jaxgp
from jaxgp.data import Dataset
from jaxgp.errors import InputError
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import plots
from jaxgp.runner.schema import Count, Study
from jaxgp.studies import _lee


class Config(Study):
    data: _lee.Images = _lee.Images(name="cifar10")
    model: _lee.DeepMLP = _lee.DeepMLP()
    """The depth, activation and variances that all the networks share."""
    readouts: Annotated[list[Literal["flatten", "global_avg"]], Field(min_length=1)] = ["flatten"]
    """One convolutional network for each. Pooling costs the square of the number of pixels."""
    kernel_size: Count = 3
    padding: Literal["SAME", "VALID", "CIRCULAR"] = "SAME"
    shrink: Count = 1
    """Averages squares of this many pixels a side first, for every network."""
    smaller: list[Count] = [100]
    """Smaller training sets to try too."""


def run(config: Config, run: Run) -> None:
    sizes = sorted({*config.smaller, config.data.train})
    parts = {size: _load(config, size) for size in sizes}
    kernels = {"fully connected": config.model.kernel(parts[sizes[0]][0])}
    kernels |= {f"convolutional, {name}": _convolutional(config, name) for name in config.readouts}
    accuracies = {
        name: np.array(
            [run.step(f"{name} {n}", partial(_accuracy, kernel, *parts[n])) for n in sizes]
        )
        for name, kernel in run.progress(kernels.items(), "kernels")
    }

    run.metrics({name: {"accuracy": values[-1]} for name, values in accuracies.items()})
    rows = [{"train": n} | {k: v[i] for k, v in accuracies.items()} for i, n in enumerate(sizes)]
    run.table("accuracy", rows, "Test accuracy of each NNGP")
    tested = len(parts[sizes[0]][1])
    with run.figure("accuracy", f"Accuracy on {tested} test images, with standard errors.") as ax:
        for name, values in accuracies.items():
            plots.curve(sizes, values, np.sqrt(values * (1 - values) / tested), label=name, ax=ax)
        ax.set(xscale="log", xlabel="training images", ylabel="test accuracy")
        ax.set_xticks(sizes, [str(n) for n in sizes])
        ax.set_xticks([], minor=True)
        ax.legend()


def _convolutional(config: Config, readout: str) -> Any:
    shared = config.model.model_dump(exclude={"depth"})
    shape: dict[str, Any] = {
        "kernel_size": config.kernel_size,
        "padding": config.padding,
        "readout": readout,
    }
    return jaxgp.nngp_kernel(jaxgp.ConvNet((1,) * config.model.depth, 10, **shape, **shared))


def _load(config: Config, size: int) -> list[Dataset]:
    parts = config.data.model_copy(update={"train": size}).load()
    return [_shrunk(part, config.shrink) for part in parts]


def _shrunk(data: Dataset, factor: int) -> Dataset:
    n, height, width, channels = data.x.shape
    if height % factor or width % factor:
        raise InputError(f"shrink must divide the images' {height} × {width} pixels; got {factor}.")
    squares = data.x.reshape(n, height // factor, factor, width // factor, factor, channels)
    return _lee.normalised(replace(data, x=squares.mean((2, 4))))


def _accuracy(kernel: Any, train: Dataset, test: Dataset) -> float:
    return _lee.accuracy(_lee.fit(kernel, train)[0], test)
