"""The contract through which `tune` searches, whatever the posterior."""

from typing import Any, NamedTuple

from jaxgp.inference.tuning import search
from jaxgp.inference.tuning.search import Factors, Found
from jaxgp.pytrees import PyTree


class Evidence:
    """A posterior's evidence as a function of log factors on its hyperparameters.

    Attributes:
        values: Each hyperparameter, by name.
        factors: For each, arrays in the shape of the factors that it gets.
    """

    def __init__(
        self, posterior: Any, values: dict[str, PyTree], factors: dict[str, PyTree]
    ) -> None:
        self.posterior, self.values, self.factors = posterior, dict(values), dict(factors)
        for name, (value, tunable) in posterior.likelihood.hyperparameters().items():
            self.values[name], self.factors[name] = value, tunable

    def climb(self, start: Factors, grid: dict[str, search.Axis]) -> Found:
        """One search from `start`."""
        raise NotImplementedError

    def result(self, factors: Factors) -> Any:
        """The posterior with those factors."""
        raise NotImplementedError

    def restart(self, best: "Peak", start: Factors, grid: Any, attempt: int) -> Factors | None:
        """Where to search again, if that may do better. It may move `posterior` there first."""
        raise NotImplementedError

    def prefers(self, new: "Peak", old: "Peak") -> bool:
        raise NotImplementedError

    def is_all_noise(self, tuned: Any) -> bool:
        raise NotImplementedError


class Peak(NamedTuple):
    """Where a search ended, and the posterior there: None if it found no finite evidence."""

    found: Found
    posterior: Any
