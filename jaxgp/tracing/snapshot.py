"""A user's function as a value.

JAX keeps compiled code for each function object, and so goes on running the old code after a
variable that the function reads has changed. A `Snapshot` guards against that twice. It takes its
own copy of the variables that the function names. And once the shapes of the arguments are known,
it is compared by its traced graph too, which shows changes that lie out of the copy's reach.
"""

import dis
import functools
import sysconfig
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, Self

import jax
import numpy as np

from jaxgp.errors import InputError
from jaxgp.pytrees import PyTree, array_digest, owned
from jaxgp.tracing.program import Program

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)


class ChangedFunctionError(InputError):
    """A function no longer computes what it did when its snapshot was pinned."""


class Snapshot:
    """What `original` computed when this was made: it goes on computing that, or refuses.

    Attributes:
        program: Its graph, once it has been pinned.
    """

    program: Program
    _arguments: PyTree
    _settings: dict[str, Any]

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self._fn, self._key = _capture(original, {})
        self._pins: dict[Hashable, Self] = {}  # shared with the pinned copies
        self._digest: str | None = None

    @classmethod
    def of(cls, fn: Callable[..., Any]) -> Self:
        return fn if isinstance(fn, cls) else cls(fn)

    def pinned(self, *arguments: PyTree, **keywords: PyTree) -> Self:
        """This function, identified by its graph on arguments of these shapes and types."""
        leaves, structure = jax.tree.flatten((arguments, keywords))
        types = tuple(jax.ShapeDtypeStruct(np.shape(leaf), _dtype(leaf)) for leaf in leaves)
        if (structure, types) not in self._pins:
            for earlier in list(self._pins.values())[:1]:
                earlier.verify()
            pin = object.__new__(type(self))
            vars(pin).update(vars(self))
            pin._arguments, pin._settings = jax.tree.unflatten(structure, types), _settings()
            pin.program = pin._trace()
            pin._digest = pin.program.digest()
            self._pins[structure, types] = pin
        return self._pins[structure, types]

    def verify(self) -> None:
        """Refuse to go on if the function no longer has the graph that it was pinned to."""
        if self._digest is None:
            return
        with jax.enable_x64(self._settings["jax_enable_x64"]):
            # Settings such as disable_jit change the graph but not what it computes.
            if _settings() != self._settings or self._trace().digest() == self._digest:
                return
        raise ChangedFunctionError(
            f"{name_of(self)} no longer computes what it did when this kernel or posterior was "
            "made: something that it reads has changed. Make the kernel or posterior again, or "
            "bind what changes with jax.tree_util.Partial(fn, state), which keeps its own copy."
        )

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.verify()  # only when JAX traces anew: compiled code never comes here
        return self._fn(*arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Snapshot):
            return NotImplemented
        return self._digest == other._digest and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return name_of(self) + ("" if self._digest is None else f"@{self._digest[:16]}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.original,)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _trace(self) -> Program:
        with jax.default_matmul_precision("highest"):
            # A new function each time, since JAX would answer from its cache for an old one.
            return Program(lambda args, kwargs: self._fn(*args, **kwargs), *self._arguments)


def name_of(fn: Any) -> str:
    """A name without its module, which changes when a script becomes an import."""
    while isinstance(fn, Snapshot | functools.partial):
        fn = fn.original if isinstance(fn, Snapshot) else fn.func
    return fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)


def _dtype(leaf: Any) -> Any:
    return leaf.dtype if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf).dtype


def _settings() -> dict[str, Any]:
    """JAX's settings, but for the one that `_trace` sets itself."""
    return jax.config.values | {"jax_default_matmul_precision": None}


class _Identity:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class _Globals(dict[str, Any]):
    """Some of a module's variables as they were. The rest are looked up in the module itself."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({name: module[name] for name in module if name.startswith("__")})
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def _capture(value: Any, seen: dict[int, tuple[Any, Any, Any]]) -> tuple[Any, Any]:
    """A copy of `value` that later changes leave alone, and a key that equal values share.

    NumPy arrays, plain containers and the user's functions are copied. Other objects are not.
    """
    if id(value) in seen:
        return seen[id(value)][:2]
    seen[id(value)] = value, _Identity(value), value  # for a value that refers to itself
    kind, each = type(value), functools.partial(_capture, seen=seen)
    result: tuple[Any, Any]
    if kind is np.ndarray and not value.dtype.hasobject:
        result = owned(value), array_digest(value)
    elif kind in (list, tuple, dict):
        pairs = [each(item) for item in (value.values() if kind is dict else value)]
        items, names = [item for item, _ in pairs], list(value) if kind is dict else None
        copied = kind(items if names is None else zip(names, items, strict=True))
        result = copied, (kind, names, [key for _, key in pairs])
    elif kind is functools.partial:
        (fn, a), (arguments, b), (keywords, c) = map(each, (value.func, value.args, value.keywords))
        result = kind(fn, *arguments, **keywords), (kind, a, b, c)
    elif kind is MethodType:
        result = value, (value.__func__, each(value.__self__)[1])
    elif kind is FunctionType and not value.__code__.co_filename.startswith(_LIBRARIES):
        result = _capture_function(value, each)
    else:
        result = value, (kind, value if _is_hashable(value) else _Identity(value))
    seen[id(value)] = *result, value  # holding the value keeps its id from being used again
    return result


def _capture_function(fn: Any, capture_fn: Callable[[Any], tuple[Any, Any]]) -> tuple[Any, Any]:
    names = [name for name in _global_names(fn.__code__) if name in fn.__globals__]
    cells = list(fn.__closure__ or ())
    filled = [at for at, cell in enumerate(cells) if cell != CellType()]
    (variables, contents, defaults, keywords), key = capture_fn(
        (
            {name: fn.__globals__[name] for name in names},
            [cells[at].cell_contents for at in filled],
            fn.__defaults__,
            fn.__kwdefaults__,
        )
    )
    for at, content in zip(filled, contents, strict=True):
        cells[at] = CellType(content)
    module = _Globals(fn.__globals__)
    module.update(variables)
    copied = FunctionType(fn.__code__, module, fn.__name__, defaults, tuple(cells))
    copied.__kwdefaults__ = keywords
    vars(copied).update(vars(fn))
    return copied, (fn.__code__, key)


@functools.lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...]:
    """The global variables that `code` reads, or that a function defined inside it does."""

    def read(code: CodeType) -> Iterator[str]:
        steps = dis.get_instructions(code)
        yield from (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
        for inner in code.co_consts:
            yield from read(inner) if isinstance(inner, CodeType) else ()

    return tuple(sorted(set(read(code))))


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
