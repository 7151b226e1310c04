"""The results of finished steps, kept as safetensors so that a killed run can go on."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxgp.files import write_whole


def write_step(path: Path, result: Any) -> None:
    """Store arrays, numbers and text nested in dicts, lists and plain tuples."""
    arrays: dict[str, np.ndarray] = {}
    outline = json.dumps(_encode(result, arrays))
    write_whole(path, safetensors.numpy.save(arrays, {"outline": outline}))


def read_step(path: Path) -> Any:
    """What `write_step` stored, with every array as a NumPy array."""
    with safetensors.safe_open(path, "numpy") as file:
        return _decode(json.loads(file.metadata()["outline"]), file)


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[_encode(part, arrays) for part in item] for item in value.items()]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encode(item, arrays) for item in value]}
    if hasattr(value, "__array__"):
        name = str(len(arrays))
        arrays[name] = np.array(value, order="C")
        return {"array": name}
    raise TypeError(f"A step cannot keep a {type(value).__name__}; return its fields in a dict.")


def _decode(outline: Any, file: Any) -> Any:
    if not isinstance(outline, dict):
        return outline
    [(kind, content)] = outline.items()
    if kind == "array":
        array = file.get_tensor(content)
        return array[()] if array.ndim == 0 else array
    if kind == "dict":
        return {_decode(key, file): _decode(value, file) for key, value in content}
    items = [_decode(item, file) for item in content]
    return tuple(items) if kind == "tuple" else items
