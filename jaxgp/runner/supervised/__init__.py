"""The `regression` and `classification` tasks, and `jaxgp predict`.

In the order that data flows: `config`; `split`, which reads the rows and learns their `encoding`;
`chosen` or `fitting`; `scores` and `figures`. `task` strings those together, and `predict` applies
what it saved. Only `config` is imported before the work starts, so the others may import JAX.
"""

from jaxgp.runner.folder import Run
from jaxgp.runner.supervised.config import Config


def run(config: Config, run: Run) -> None:
    from jaxgp.runner.supervised.task import run_supervised

    run_supervised(config, run)
