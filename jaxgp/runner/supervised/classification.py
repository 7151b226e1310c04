"""Predict class probabilities from a table or a named data set."""

from jaxgp.runner.folder import Run
from jaxgp.runner.supervised.config import Supervised
from jaxgp.runner.supervised.task import run_supervised

Config = Supervised


def run(config: Config, run: Run) -> None:
    run_supervised(config, run)
