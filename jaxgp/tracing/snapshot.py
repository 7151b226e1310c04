"""A user's function as a value, which later changes to the user's variables leave alone.

JAX keeps compiled code for each function object, and so goes on running the old code after a
variable that the function reads has changed. A `Snapshot` guards against that twice. It takes its
own copy of the variables that the function names. And once the shapes of the arguments are known,
it is compared by its traced graph too, which shows changes that lie out of the copy's reach.

Neither guard can stand in for the other. A kernel is made before it meets an input, and each new
shape of input is traced again, so a graph alone comes too late. Nor would it do to put the old
values back while tracing, as `variables.py` must for a class's methods: JAX runs a derivative rule
after the trace has ended, and remembers a loop's body by the identity of its function.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any, Self

import jax
import numpy as np

from jaxgp.errors import InputError
from jaxgp.pytrees import PyTree, array_digest, owned
from jaxgp.tracing.program import Program, is_installed
from jaxgp.tracing.variables import global_names

_JITTED = type(jax.jit(abs))
# JAX's `Partial` holds a `functools.partial` in a stand-in with the same attributes.
_PARTIALS: Any = (functools.partial, type(jax.tree_util.Partial(functools.partial(abs)).func))
# Settings of JAX that change a function's graph, but not what it computes.
_GRAPH_SETTINGS = (
    "eager_constant_folding",
    "jax_default_prng_impl",
    "jax_disable_jit",
    "jax_enable_x64",
    "jax_softmax_custom_jvp",
    "jax_threefry_partitionable",
)


class ChangedFunctionError(InputError):
    """A function no longer computes what it did when its snapshot was pinned."""


class Snapshot:
    """A function that goes on computing what `original` did when this was made, or else raises.

    Two snapshots are equal if they have the same code, equal variables and the same graph. That
    makes one safe as a static argument of `jit`, and lets equal functions share compiled code.

    Attributes:
        original: The user's function itself, which is what a file names.
        callees: The function, and whatever else it names that can be called.
        program: Its graph, once it has been pinned.
    """

    program: Program
    _arguments: PyTree
    _settings: dict[str, Any]

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        # Under its own jit, the user's function would answer from that cache.
        inner = getattr(original, "__wrapped__", None)
        jitted = isinstance(original, _JITTED) and _is_the_users(inner)
        seen: dict[int, tuple[Any, Any, Any]] = {}
        self._fn, self._key = _capture(inner if jitted else original, seen)
        self.callees = [value for *_, value in seen.values() if callable(value)]
        self._pins: dict[Hashable, Self] = {}  # shared with the pinned copies
        self._digest: str | None = None

    @classmethod
    def of(cls, fn: Callable[..., Any]) -> Self:
        """A snapshot of `fn`, or `fn` itself if it is one already."""
        return fn if isinstance(fn, cls) else cls(fn)

    @classmethod
    def if_changeable(cls, value: Any) -> Any:
        """A snapshot of `value` if it is a function that reads the user's variables."""
        function = value.func if isinstance(value, _PARTIALS) else value
        return cls(value) if _wraps_the_users(function) else value

    def pinned(self, *arguments: PyTree, **keywords: PyTree) -> Self:
        """This function, traced on arguments of these shapes and identified by that graph too.

        Each set of shapes is traced once. Before a new one is, the first is traced again, to make
        sure that all of them describe the same function.
        """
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
        """The graph that the function has now, on the shapes that it was pinned to."""
        # A new function each time, since JAX would answer from its cache for an old one.
        fn = lambda args, kwargs: self._fn(*args, **kwargs)
        if is_plain_model(model := getattr(self._fn, "__self__", None)):
            fn = _lasting(self._fn.__func__, model)
        with jax.default_matmul_precision("highest"):
            return Program(fn, *self._arguments)


def is_plain_model(model: Any) -> bool:
    """Whether it is one of jaxgp's own models, set by numbers and names: it cannot change."""
    own = type(model).__module__.startswith("jaxgp.") and hasattr(model, "example_shape")
    settings = [vars(model).get(name) for name in model.__dataclass_fields__] if own else []
    return own and all(isinstance(leaf, str | int | float) for leaf in jax.tree.leaves(settings))


@functools.lru_cache(maxsize=64)
def _lasting(method: Any, model: Any) -> Callable[..., Any]:
    return lambda args, kwargs: method(model, *args, **kwargs)


def name_of(fn: Any) -> str:
    """A name without its module, which changes when a script becomes an import."""
    while isinstance(fn, (Snapshot, _PARTIALS)):
        fn = fn.original if isinstance(fn, Snapshot) else fn.func
    return fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)


def _dtype(leaf: Any) -> np.dtype:
    return leaf.dtype if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf).dtype


def _settings() -> dict[str, Any]:
    """The present values of the settings under which two graphs can be compared."""
    return {name: value for name, value in jax.config.values.items() if name in _GRAPH_SETTINGS}


def _is_the_users(fn: Any) -> bool:
    """Whether it is a plain function from outside the installed libraries, which do not change."""
    return isinstance(fn, FunctionType) and not is_installed(fn.__code__.co_filename)


def _wraps_the_users(fn: Any, depth: int = 3) -> bool:
    """Whether it is the user's function, or closes over one as the result of `jax.vmap` does."""
    if not depth or not isinstance(fn, FunctionType):
        return False
    return _is_the_users(fn) or any(_wraps_the_users(f, depth - 1) for f in _enclosed(fn).values())


def _enclosed(fn: FunctionType) -> dict[int, Any]:
    """The variables that a function closes over, by position, but for those not yet assigned."""
    cells = enumerate(fn.__closure__ or ())
    return {at: cell.cell_contents for at, cell in cells if cell != CellType()}


class _Globals(dict[str, Any]):
    """The globals of a copied function: `copies` of those that it names, and else its module's.

    The whole module is not copied, since that would keep every earlier result in it alive.
    """

    def __init__(self, module: dict[str, Any], copies: dict[str, Any]) -> None:
        super().__init__({name: module[name] for name in module if name.startswith("__")} | copies)
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def _capture(value: Any, seen: dict[int, tuple[Any, Any, Any]]) -> tuple[Any, Any]:
    """A copy of `value` that later changes leave alone, and a key that equal values share.

    NumPy arrays, containers and the user's functions are copied. Any other object is kept as it is,
    and its key is its value if it can be hashed, or else its address, which stays its own while the
    copy holds it. `seen` has the copy, the key and the value of all that has been visited, by
    address.
    """
    if id(value) in seen:
        return seen[id(value)][:2]
    seen[id(value)] = value, id(value), value  # for a value that refers to itself
    kind, each = type(value), functools.partial(_capture, seen=seen)
    result: tuple[Any, Any]
    if kind is np.ndarray and not value.dtype.hasobject:
        result = owned(value), array_digest(value)
    elif kind in (list, tuple, dict):
        pairs = [each(item) for item in (value.values() if kind is dict else value)]
        items, names = [item for item, _ in pairs], list(value) if kind is dict else None
        copied = kind(items if names is None else zip(names, items, strict=True))
        result = copied, (kind, names, [key for _, key in pairs])
    elif isinstance(value, Mapping) and not jax.tree_util.all_leaves([value]):  # such as nnx.State
        leaves, structure = jax.tree.flatten(value)
        leaves, key = each(leaves)
        result = jax.tree.unflatten(structure, leaves), (structure, key)
    elif kind in (jax.custom_jvp, jax.custom_vjp):
        attributes, key = each(vars(value))
        vars(copied := object.__new__(kind)).update(attributes)
        result = copied, (kind, key)
    elif kind in _PARTIALS:  # but no subclass, which may be called in its own way
        (fn, a), (arguments, b), (keywords, c) = map(each, (value.func, value.args, value.keywords))
        result = functools.partial(fn, *arguments, **keywords), (functools.partial, a, b, c)
    elif kind is MethodType:
        result = value, (value.__func__, each(value.__self__)[1])
    elif _wraps_the_users(value):
        result = _capture_function(value, each)
    else:
        result = value, (kind, value if _compares_by_value(value) else id(value))
    seen[id(value)] = *result, value  # holding the value keeps its id from being used again
    return result


def _capture_function(fn: Any, capture_fn: Callable[[Any], tuple[Any, Any]]) -> tuple[Any, Any]:
    """`_capture` for a function: the same code, with copies of the variables that it names.

    A library's wrapper, such as `jax.vmap` gives, keeps its own globals. Only what it closes over
    is copied, which leads on to the user's function.
    """
    names = global_names(fn.__code__) if _is_the_users(fn) else ()
    variables = {name: fn.__globals__[name] for name in names if name in fn.__globals__}
    parts = variables, _enclosed(fn), fn.__defaults__, fn.__kwdefaults__
    (variables, enclosed, defaults, keywords), key = capture_fn(parts)
    cells = dict(enumerate(fn.__closure__ or ())) | {k: CellType(v) for k, v in enclosed.items()}
    module = _Globals(fn.__globals__, variables)
    copied = FunctionType(fn.__code__, module, fn.__name__, defaults, tuple(cells.values()))
    copied.__kwdefaults__ = keywords
    vars(copied).update(vars(fn))
    return copied, (fn.__code__, key)


def _compares_by_value(value: Any) -> bool:
    """Whether it can be hashed and `==` gives one truth value, so that it can be its own key."""
    if hasattr(value, "__array__"):  # whose == gives an array
        return isinstance(value, np.generic)
    try:
        hash(value)
    except TypeError:
        return False
    return True
