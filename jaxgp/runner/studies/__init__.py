"""The tasks of `jaxgp run`, one module each, found by name.

`task = "some-name"` runs the module `some_name`, which has

- a docstring whose first line says what the task does;
- `Config`, a subclass of `jaxgp.runner.schema.Study`;
- `run(config, run)`, which writes its results to a `jaxgp.runner.folder.Run`.

Importing a task must not import JAX: take it from `jaxgp.runner.lazy`. Modules whose names start
with an underscore are helpers, not tasks.
"""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType


def task_names() -> list[str]:
    """Every task, spelled as in a config."""
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    return sorted(name.replace("_", "-") for name in modules if not name.startswith("_"))


def find_task(name: str) -> ModuleType:
    """The module of one of `task_names()`."""
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
