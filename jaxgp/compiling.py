"""`jax.jit` for a library whose calls are mostly first calls.

On a CPU, optimising takes two thirds of the time that compiling does. So a call with little work in
it is compiled without. That choice follows from the shapes alone, and changes no setting of JAX.

Compiled code is never freed, and each piece takes memory maps. Linux allows a process some 65,000,
which a few hundred fits of different sizes use up, and XLA then crashes. So once they run short,
the next call empties JAX's caches, and whatever is still in use compiles again.
"""

import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from jaxgp.linalg import backend, host
from jaxgp.pytrees import F, under_trace

_OLDER_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_HASTY = _OLDER_GENERATOR | {"xla_llvm_disable_expensive_passes": True}
_EFFORTS = {
    1e6: _HASTY | {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1},
    5e8: _HASTY | {"xla_backend_optimization_level": 2},
}
"""XLA's options for less than so many operations. The first takes a millisecond or two."""

_LONG, _LONG_SHARE = 4000, 1 / 8
"""A program of more equations takes seconds to optimise, so only this share of its work counts."""

_ROUNDS = 10  # that a loop of unknown length is taken to make
_FREE = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "stop_gradient")


class _MapKeeper:
    """Frees compiled code before the process runs out of memory maps.

    Counting the maps takes milliseconds, so it waits until JAX has compiled a few more functions.
    """

    def __init__(self) -> None:
        self.compilations = 0
        self.most = 0.6  # of the limit
        jax.monitoring.register_event_duration_secs_listener(self._note)

    def _note(self, event: str, duration_secs: float, **_: Any) -> None:
        self.compilations += event.endswith("backend_compile_duration")

    def make_room(self) -> None:
        """Empty JAX's caches if more than the share `most` of the memory maps is in use."""
        if self.compilations < 10:
            return
        self.compilations = 0
        if host.share_of_maps() > self.most:
            jax.clear_caches()
            gc.collect()
            # What is left is not JAX's, and must not make every later call compile again.
            self.most = max(self.most, (1 + host.share_of_maps()) / 2)


maps = _MapKeeper()


def compiled(fn: F, *, hasty: bool = False, **options: Any) -> F:
    """`jax.jit(fn, **options)`, optimised only as hard as the work in each call repays.

    The work is counted once for each set of shapes and static arguments. Under a trace, and on an
    accelerator, this is plain `jit`. `hasty` is for work that never repays the fullest effort.
    """
    jitted = jax.jit(fn, **options)
    versions = {most: jax.jit(fn, **options, compiler_options=o) for most, o in _EFFORTS.items()}
    hardest = versions[max(versions)] if hasty and versions else jitted
    names = list(inspect.signature(fn).parameters)
    static = [names[k] for k in np.atleast_1d(options.get("static_argnums", ()))]
    static += list(np.atleast_1d(options.get("static_argnames", ())))
    chosen: dict[int, Any] = {}  # by a hash, which keeps no user's function alive

    @functools.wraps(fn)
    def call(*arguments: Any, **keywords: Any) -> Any:
        maps.make_room()
        leaves, structure = jax.tree.flatten((arguments, keywords))
        if under_trace(leaves) or not backend.on_cpu():
            return jitted(*arguments, **keywords)
        given = dict(zip(names, arguments, strict=False)) | keywords
        fixed = map(given.get, static)
        key = hash((structure, *(tuple(getattr(leaf, "shape", ())) for leaf in leaves), *fixed))
        if key not in chosen:
            jaxpr = jitted.trace(*arguments, **keywords).jaxpr
            needed = work(jaxpr) * (_LONG_SHARE if _length(jaxpr) > _LONG else 1)
            chosen[key] = next((one for most, one in versions.items() if needed < most), hardest)
        try:
            return chosen[key](*arguments, **keywords)
        except ValueError as error:
            # JAX takes no options under a trace, and only this shows a tracer in a closure.
            if "compiler_options" not in str(error):
                raise
        return jitted(*arguments, **keywords)

    return cast(F, call)


def compiled_with(**options: Any) -> Callable[[F], F]:
    """`compiled` as a decorator with options, such as `static_argnums`."""
    return functools.partial(compiled, **options)  # type: ignore[return-value]


def work(jaxpr: Any) -> float:
    """Roughly how many operations on single numbers a jaxpr makes.

    A product or a factorisation counts only by its largest array, since it runs in a library that
    is optimised already.
    """
    return sum(map(_equation_work, jaxpr.eqns))


def _length(jaxpr: Any) -> int:
    """Its equations, with those inside loops and calls."""
    return sum(1 + sum(map(_length, _bodies(equation))) for equation in jaxpr.eqns)


def _bodies(equation: Any) -> list[Any]:
    return [one for one in jax.tree.leaves(list(equation.params.values())) if hasattr(one, "eqns")]


def _equation_work(equation: Any) -> float:
    name = equation.primitive.name
    if inner := _bodies(equation):
        rounds = equation.params.get("length", _ROUNDS if name == "while" else 1)
        return rounds * (max if name == "cond" else sum)(map(work, inner))
    sizes = [getattr(one.aval, "size", 0) for one in (*equation.invars, *equation.outvars)]
    if name.startswith("random_"):
        return 100 * max(sizes)
    return 0 if name in _FREE else max(sizes, default=0)
