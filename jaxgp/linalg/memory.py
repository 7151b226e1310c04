"""The account of memory: what a method holds, what is left for tiles, and when to refuse."""

import contextvars
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jaxgp import checks
from jaxgp.errors import BudgetError
from jaxgp.linalg import backend, host
from jaxgp.linalg.tiling import DEFAULT_MEMORY_BUDGET

_SURELY_FITS = 2**24  # bytes, below which a call does not stop to ask
_default_budget = contextvars.ContextVar[float | None]("memory_budget", default=None)


@contextmanager
def budgeted(memory_budget: float | None) -> Iterator[None]:
    """Give this budget to every call inside that states none."""
    token = _default_budget.set(memory_budget)
    try:
        yield
    finally:
        _default_budget.reset(token)


def available(memory_budget: float | None) -> float:
    """The bytes that may be used: the stated budget, or else what one device has free."""
    memory_budget = _default_budget.get() if memory_budget is None else memory_budget
    checks.require_positive("memory_budget", memory_budget)
    return device_memory() if memory_budget is None else memory_budget


def device_memory() -> float:
    """The bytes that this process can still have, on the device where its arrays go."""
    statistics = backend.device().memory_stats() or {}
    if statistics.get("bytes_limit"):
        return statistics["bytes_limit"] - statistics.get("bytes_in_use", 0)
    return host.free_memory()


class Account(NamedTuple):
    """A budget in bytes, or None for the default. Code states its needs in elements of `dtype`."""

    budget: float | None
    dtype: Any

    @property
    def elements(self) -> float:
        return available(self.budget) / np.dtype(self.dtype).itemsize

    def rows(self, each: float) -> float:
        """How many rows fit in a tile, if every one takes `each` elements."""
        return self.elements / each

    def reserve(
        self, what: str, method: str, held_fn: Callable[[str], Any], choices: Iterable[str] = ()
    ) -> int:
        """The bytes left for tiles beside the `held_fn(method)` elements, if those fit.

        The refusal names the `choices` that would. One for which `held_fn` is None does not apply.
        """
        limit, size = available(self.budget), np.dtype(self.dtype).itemsize
        stated = self.budget is not None or _default_budget.get() is not None
        if (held := held_fn(method) * size) <= limit:
            # A CPU gains nothing from large tiles, but an accelerator needs them to stay busy. Free
            # memory counts in powers of two, so that a little more does not compile everything.
            spare = max(1, limit - held)
            rounded = 2 ** int(math.log2(spare))
            largest = max(DEFAULT_MEMORY_BUDGET, 0 if backend.on_cpu() else rounded // 2)
            return int(min(spare if stated else rounded, largest))
        needs = {name: (held_fn(name) or math.inf) * size for name in choices}
        fit = ", ".join(f'"{name}" ({describe(n)})' for name, n in needs.items() if n <= limit)
        others = f"These methods fit: {fit}." if fit else "No method fits in that."
        room = f"memory_budget is {describe(limit)}" if stated else _free(limit)
        raise BudgetError(
            f'{what} needs {describe(held)} with method="{method}", but {room}. '
            + (others if len(needs) > 1 else "Fit it anew with another method.")
        )


def require_room(what: str, elements: float, dtype: Any, remedy: str, devices: int = 1) -> None:
    """Raise if a result, with the arrays that it is made from, is too large for the device."""
    size = elements * np.dtype(dtype).itemsize / devices
    if size > _SURELY_FITS and size > (limit := device_memory()):
        raise BudgetError(f"{what} needs {describe(size)}, but {_free(limit)}. {remedy}")


def _free(size: float) -> str:
    return f"this device has {describe(size)} free for this process"


def describe(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"
