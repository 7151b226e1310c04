"""Objects as a JSON outline plus arrays, and back.

An outline is a JSON scalar, or an object whose first key says what it stands for. Whatever jaxgp
cannot rebuild by itself is a *part* of the user's: the outline keeps its name and the data inside
it, and the object itself must be supplied again.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from jax.tree_util import Partial, PyTreeDef

from jaxgp.errors import InputError
from jaxgp.observations import Shards
from jaxgp.storage import registry
from jaxgp.tracing.snapshot import Snapshot, name_of

_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS: dict[str, Any] = {"dict": dict, "frozen_dict": FrozenDict}


class Part(NamedTuple):
    """A piece of the user's code: an opaque object, or the structure of one pytree node."""

    name: str
    value: Any


class Encoder:
    """Turns objects into outlines, collecting their `arrays` and the user's distinct `parts`."""

    def __init__(self, *, keep_arrays: bool = True) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.parts: list[Part] = []
        self._keep_arrays = keep_arrays
        self._seen: dict[
            int, tuple[Any, Any]
        ] = {}  # holds each array, so that its id stays its own

    def encode(self, value: Any) -> Any:
        """The outline of `value`."""
        kind = type(value)
        if isinstance(value, np.generic):  # as an array, it could not be a size or a static field
            return self.encode(value.item())
        if isinstance(value, jax.Array | np.ndarray):
            return self._array(value)
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if kind in _SEQUENCES.values():
            return {kind.__name__: [self.encode(item) for item in value]}
        if kind in _MAPPINGS.values():
            items = [[self.encode(key), self.encode(item)] for key, item in value.items()]
            return {"dict" if kind is dict else "frozen_dict": items}
        if name := registry.class_name(kind):
            return {"class": name, "fields": {k: self.encode(v) for k, v in _fields(value).items()}}
        if name := registry.function_name(value):
            return {"function": name}
        return self._special(value)

    def _special(self, value: Any) -> Any:
        if isinstance(value, Shards):  # a file must load on any number of devices
            return self.encode(value.whole())
        if isinstance(value, Snapshot):
            return self.encode(value.original)
        if isinstance(value, Partial):
            return {"partial": self.encode([value.func, value.args, value.keywords])}
        if (
            isinstance(owner := getattr(value, "__self__", None), nn.Module)
            and value == owner.apply
        ):
            return {"apply": self.encode(owner)}
        if isinstance(value, PyTreeDef):
            return {"structure": self.encode(value.unflatten([0] * value.num_leaves))}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, jax.ShapeDtypeStruct):
            return {"shape": list(value.shape), "of": value.dtype.name}
        children, node = jax.tree.flatten(value, is_leaf=lambda child: child is not value)
        if len(children) == 1 and children[0] is value:
            return {"part": self._part(name_of(value), value)}
        index = self._part(type(value).__name__, node)
        return {"part": index, "children": [self.encode(child) for child in children]}

    def _part(self, name: str, value: Any) -> int:
        for index, part in enumerate(self.parts):
            if part.name == name and (part.value is value or part.value == value):
                return index
        self.parts.append(Part(name, value))
        return len(self.parts) - 1

    def _array(self, value: Any) -> Any:
        if not self._keep_arrays:
            return None
        if id(value) not in self._seen:
            outline = {"array": str(len(self.arrays))}
            data = value
            if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
                outline["key"], data = str(jax.random.key_impl(value)), jax.random.key_data(value)
            elif (
                value.dtype == jnp.bfloat16
            ):  # NumPy has no such type, and float32 holds it exactly
                outline["as"], data = "bfloat16", value.astype(np.float32)
            self.arrays[outline["array"]] = np.asarray(data, order="C")
            self._seen[id(value)] = value, outline
        return self._seen[id(value)][1]


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    skipped = ("parent",) if isinstance(value, nn.Module) else ()
    fields = dataclasses.fields(value)
    names = (field.name for field in fields if field.init and field.metadata.get("saved", True))
    return {name: getattr(value, name) for name in names if name not in skipped}


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Rebuilds what an `Encoder` outlined, from its arrays and a value for each of its parts."""

    arrays: Mapping[str, Any]
    parts: list[Any] = dataclasses.field(default_factory=list)

    def decode(self, outline: Any) -> Any:
        """The object that `outline` stands for."""
        if not isinstance(outline, dict):
            return outline
        kind, content = next(iter(outline.items()))
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self.decode, content))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self.decode(key): self.decode(item) for key, item in content})
        builders: dict[str, Callable[[], Any]] = {
            "array": lambda: self._array(outline),
            "float": lambda: float(content),
            "class": lambda: self._instance(content, outline["fields"]),
            "function": lambda: registry.find_function(content),
            "partial": lambda: _partial(*self.decode(content)),
            "apply": lambda: self._apply(content),
            "structure": lambda: jax.tree.structure(self.decode(content)),
            "dtype": lambda: jnp.dtype(content),
            "shape": lambda: jax.ShapeDtypeStruct(tuple(content), jnp.dtype(outline["of"])),
            "part": lambda: self._part(self.parts[content], outline.get("children")),
        }
        return builders[kind]()

    def _array(self, outline: Mapping[str, str]) -> Any:
        array = self.arrays[outline["array"]]
        if "key" in outline:
            return jax.random.wrap_key_data(array, impl=outline["key"])
        return array.astype(jnp.bfloat16) if "as" in outline else array

    def _instance(self, name: str, fields: Mapping[str, Any]) -> Any:
        return registry.find_class(name)(**{key: self.decode(item) for key, item in fields.items()})

    def _apply(self, outline: Any) -> Any:
        model = self.decode(outline)
        return getattr(model, "apply", model)  # `like` may stand a function in for the model

    def _part(self, value: Any, children: list[Any] | None) -> Any:
        if children is None:
            return value
        if value.num_leaves != len(children):
            raise InputError(f"like has {value} where the saved one had {len(children)} parts.")
        return value.unflatten([self.decode(child) for child in children])


def _partial(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Partial:
    return Partial(function, *arguments, **keywords)
