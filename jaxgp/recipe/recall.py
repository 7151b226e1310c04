"""The labels that were seen at the very same inputs, which in some tables recur."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxgp.recipe.choice import TUNING_ROWS, Table

_STRENGTHS = 2.0 ** np.arange(-4, 11)


def _keys(x: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in x + 0.0]  # which has no negative zero


@dataclass(frozen=True)
class Recall:
    """A Dirichlet prior on each input's chances, around the GP's.

    Attributes:
        tallies: By input, the copies of each class. It is empty if no input recurs.
        strength: The number of copies that the GP counts for.
    """

    tallies: dict[bytes, np.ndarray]
    strength: float = 1.0

    @classmethod
    def of(cls, table: Table, log_chances_fn: Callable[[np.ndarray], np.ndarray]) -> Self:
        """With the strength that best predicts each copy from the others, and one that differs."""
        tallies, keys = defaultdict[bytes, np.ndarray](lambda: np.zeros(1)), _keys(table.x)
        for key, codes in zip(keys, table.y * table.copies[:, None], strict=True):
            tallies[key] = tallies[key] + codes
        others = np.array([tallies[key] for key in keys]) - table.y
        if not len(rows := np.flatnonzero(others.sum(1))[:TUNING_ROWS]):
            return cls({})
        others, labels = others[rows], table.y[rows] > 0
        chances, each = np.exp(log_chances_fn(table.x[rows])), _STRENGTHS[:, None]
        logs = np.log((each * chances[labels] + others[labels]) / (each + others.sum(1)))
        heights = logs @ table.copies[rows] - np.log1p(1 / _STRENGTHS)
        return cls(dict(tallies), _STRENGTHS[heights.argmax()])

    def __call__(self, x: np.ndarray, log_chances: np.ndarray) -> np.ndarray:
        """The GP's logs, (m, classes), changed in place where x has been seen."""
        for k, key in enumerate(_keys(x)):
            if key in self.tallies:
                counts = self.strength * np.exp(log_chances[k]) + self.tallies[key]
                log_chances[k] = np.log(counts / counts.sum())
        return log_chances
