"""Predict numbers, with error bars, from a table or a named data set."""

from jaxgp.runner.folder import Run
from jaxgp.runner.schema import Positive
from jaxgp.runner.supervised.config import Supervised
from jaxgp.runner.supervised.task import run_supervised


class Config(Supervised):
    noise_variance: Positive | None = None
    """In the target's own units, squared. By default it is fitted to the evidence."""


def run(config: Config, run: Run) -> None:
    run_supervised(config, run, config.noise_variance)
