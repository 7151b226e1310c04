"""The only classes and functions that a file can name.

The keys below and the classes' field names are the file format. When a class moves or is renamed,
change its address and keep its key; give any new field a default.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from jaxgp.errors import InputError
from jaxgp.models.activations import ACTIVATIONS

CLASSES = {
    # Likelihoods
    "Bernoulli": "jaxgp.likelihoods:Bernoulli",
}
_NAMES = {address: name for name, address in CLASSES.items()}


def class_name(cls: type) -> str | None:
    """The name under which a class is saved, or None if it is not one of ours."""
    return _NAMES.get(f"{cls.__module__}:{cls.__qualname__}")


def function_name(value: Any) -> str | None:
    """The name under which a function is saved, or None if it is not a named activation."""
    return next((name for name, function in ACTIVATIONS.items() if function is value), None)


def find_class(name: str) -> Any:
    """The class saved as `name`."""
    return pkgutil.resolve_name(_known(name, CLASSES))


def find_function(name: str) -> Any:
    """The function saved as `name`."""
    return _known(name, ACTIVATIONS)


def _known(name: str, table: dict[str, Any]) -> Any:
    if name not in table:
        raise InputError(f"it holds a {name!r}, which this jaxgp does not know. Upgrade jaxgp.")
    return table[name]
