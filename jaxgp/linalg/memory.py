"""Refusing, before it allocates, work that cannot fit."""

import jax
import psutil

from jaxgp import checks
from jaxgp.errors import BudgetError
from jaxgp.linalg.tiling import DEFAULT_MEMORY_BUDGET


def available(memory_budget: float | None) -> float:
    """The bytes that may be used: the stated budget, or else all the memory of one device."""
    if memory_budget is not None:
        checks.require_positive("memory_budget", memory_budget)
        return memory_budget
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or psutil.virtual_memory().total


def workspace(memory_budget: float | None, held: float) -> int:
    """The bytes to give to tiles when `held` bytes of matrices are kept."""
    return int(max(1, min(DEFAULT_MEMORY_BUDGET, available(memory_budget) - held)))


def require_fit(
    what: str, method: str, needs: dict[str, float], memory_budget: float | None
) -> None:
    """Raise unless `needs[method]` bytes fit, naming the methods in `needs` that would."""
    limit = available(memory_budget)
    if needs[method] <= limit:
        return
    fitting = [f'"{name}" ({describe(size)})' for name, size in needs.items() if size <= limit]
    source = "this device has" if memory_budget is None else "memory_budget is"
    raise BudgetError(
        f'{what} needs {describe(needs[method])} with method="{method}", but {source} '
        f"{describe(limit)}. "
        + (f"These methods fit: {', '.join(fitting)}." if fitting else "No method fits in that.")
    )


def describe(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"
