"""A kernel GP by `jaxgp.recipe`, which the estimators follow too."""

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

import jaxgp
from jaxgp.data.catalog import IMAGE_SETS
from jaxgp.linalg import memory
from jaxgp.recipe import kernels
from jaxgp.recipe.choice import Table, choose
from jaxgp.recipe.solution import INDUCING, Solution
from jaxgp.runner.supervised.config import Config, Method
from jaxgp.runner.supervised.encoding import Encoding, Forecast
from jaxgp.runner.supervised.split import Split

_LEAST_NOISE = {"float32": 1e-3, "float64": 0.0}  # that the saved posterior can factorise


def table_of(config: Config, split: Split) -> Table:
    """What all the kernel methods share."""
    train, apart = split.train, config.data.standardize and config.data.name not in IMAGE_SETS
    return Table.of(train.x, train.y, classes=len(train.classes or ()), apart=apart)


def inducing_points(config: Config, table: Table) -> int | None:
    """How many, or None for an exact fit."""
    if len(table.x) <= (most := config.posterior.kernel_rows):
        return None
    return min(config.posterior.inducing or INDUCING, most)


@dataclass(frozen=True)
class Chosen:
    """A method's solution, with the encoding that leads to its own units."""

    solution: Solution
    table: Table
    encoding: Encoding

    @classmethod
    def of(cls, method: Method, config: Config, table: Table, encoding: Encoding) -> Self:
        side = inducing_points(config, table) or len(table.x)
        elements = (2.0 + (1 if table.classifies else table.y.shape[1])) * side**2
        remedy = "Lower posterior.kernel_rows."
        memory.require_room(f"{method} on {side:,} rows", elements, np.dtype(float), remedy)
        choice = choose(
            table,
            _candidates(method, config, table),
            rows=config.tuning.rows,
            noise=config.noise_variance,
            least=_LEAST_NOISE[config.precision],
        )
        targets = encoding.targets if table.classifies else choice.targets
        encoding = replace(encoding, inputs=choice.inputs, targets=targets)
        return cls(Solution.of(choice, table, inducing_points(config, table)), table, encoding)

    def forecast(self, x: np.ndarray) -> Forecast:
        choice, latent = self.solution.choice, self.solution(self.encoding.filled(x))
        if self.table.classifies:
            return {"probabilities": np.exp(choice.log_chances(*latent))}
        return self.encoding.in_units(*latent, choice.noise)

    def log_evidence(self) -> float:
        """In the user's units. For labels, their log probability when each is left out."""
        choice, rows = self.solution.choice, self.table.weights.sum()
        if self.table.classifies:
            return -rows * choice.nll
        evidence = sum(fit.evidence for fit in self.solution.fits)
        return evidence - rows * np.log(choice.targets.scale).sum()

    def hyperparameters(self) -> dict[str, Any]:
        choice, values = self.solution.choice, {}
        if isinstance(kernel := choice.kernel, kernels.Given):
            values = {k: getattr(kernel.given, k) for k in ("weight_variance", "bias_variance")}
        else:
            values = {k: v for k, v in asdict(kernel).items() if k != "limit"}  # type: ignore[call-overload]
        if self.table.classifies:
            return values | {"noise_share": choice.noise, "temperature": choice.temperature}
        noise = choice.noise * choice.targets.scale**2
        return values | {"input_scales": choice.inputs.scale, "noise_variance": noise}


def _candidates(method: Method, config: Config, table: Table) -> list[kernels.Candidate]:
    """The recipe's own or, for the config's model, those with several first layers."""
    if config.model is None or method == "rbf":
        return kernels.usual(method, table.bias)
    model, found = config.model.build(1), list[kernels.Candidate]()
    limit_fn = jaxgp.nngp_kernel if method == "nngp" else jaxgp.ntk_kernel
    weight, bias = config.model.weight_variance, config.model.bias_variance
    for factor, first in itertools.product(4.0 ** np.arange(-1, 4), sorted({bias, weight})):
        weights = np.r_[factor * weight * table.x.shape[1], [weight] * len(model.hidden)]
        biases = np.r_[factor * first, [bias] * len(model.hidden)]
        kernel = limit_fn(model, weight_variance=weights, bias_variance=biases)
        found.append(kernels.Given(kernel, config.precision))
    return found
