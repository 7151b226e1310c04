"""Residual, graph, recurrent and attention networks approach the limits read from their code."""

from __future__ import annotations

from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import Field

import jaxgp
from jaxgp.runner.folder import Run
from jaxgp.runner.lazy import jax, plots
from jaxgp.runner.schema import Count, NonNegative, Positive, Study

Name = Literal["resnet", "graph", "recurrent", "attention"]
Width = Annotated[int, Field(ge=4, multiple_of=2)]  # two heads share it
_TITLES = {"resnet": "ResNet", "graph": "Graph network", "recurrent": "Recurrent network"}


class Config(Study):
    networks: Annotated[list[Name], Field(min_length=1)] = list(get_args(Name))
    widths: Annotated[list[Width], Field(min_length=1)] = [16, 64, 256]
    seeds: Count = 20
    rows: Annotated[int, Field(ge=2)] = 8
    """How many random inputs the kernels are compared on."""
    weight_variance: Positive = 1.5
    bias_variance: NonNegative = 0.1


def run(config: Config, run: Run) -> None:
    from jaxgp.studies._architectures import networks  # which imports Flax

    options = config.model_dump(include={"widths", "seeds", "weight_variance", "bias_variance"})
    key, known = jax.random.key(config.seed), networks(config.rows, config.seed)
    comparisons = {
        name: jaxgp.compare_widths(*known[name], key=key, **options)
        for name in run.progress(config.networks, "networks")
    }
    fits: dict[str, Any] = {
        name: {
            limit: {
                "exponent": kernel.rate.exponent,
                "standard_error": kernel.rate.standard_error,
                "error_at_widest": kernel.relative_error[np.argmax(config.widths)].mean(),
            }
            for limit, kernel in comparison.initial.items()
        }
        for name, comparison in comparisons.items()
    }
    run.metrics(fits)
    rows = [{"network": name, "limit": k} | fit for name in fits for k, fit in fits[name].items()]
    run.table("rates", rows, "Fitted powers of the width, and the relative error at the greatest")
    caption = "Finite kernels against their limits: means over seeds, with standard errors."
    shape = (2, 2) if len(comparisons) == 4 else (1, len(comparisons))
    with run.figure("kernels", caption, *shape, squeeze=False, sharey=True, title=caption) as axes:
        for ax, (name, comparison) in zip(axes.flat, comparisons.items(), strict=True):
            plots.width_comparison(comparison, stage="initial", ax=ax)
            ax.set_title(_TITLES.get(name, "Attention"))
