"""The tasks of `jaxgp run`: the two for users' own tables, and the studies, found by name."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

_SUPERVISED = ("classification", "regression")
_STUDIES = "jaxgp.studies"  # they import the runner, so it knows them by name alone


def task_names() -> list[str]:
    """Every task, spelled as in a config."""
    modules = pkgutil.iter_modules(importlib.import_module(_STUDIES).__path__)
    studies = (module.name for module in modules if not module.name.startswith("_"))
    return sorted(name.replace("_", "-") for name in (*_SUPERVISED, *studies))


def find_task(name: str) -> ModuleType:
    """The module of one of `task_names()`."""
    package = "jaxgp.runner.supervised" if name in _SUPERVISED else _STUDIES
    return importlib.import_module(f"{package}.{name.replace('-', '_')}")
