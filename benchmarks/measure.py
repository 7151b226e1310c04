"""Time one call in this process, and print the figures as JSON. Used by both sides."""

import json
import resource
import sys
import time
from collections.abc import Callable

import jax
import numpy as np
from rows import ROWS, Row

WARM_SECONDS = 1.5
LONG_SECONDS = 4.0  #: a call this long, of code already compiled, is not made twice


def seconds(fn: Callable[[], jax.Array]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def warm_seconds(fn: Callable[[], jax.Array]) -> float:
    """The best of as many calls as begin within `WARM_SECONDS`."""
    times = [seconds(fn)]
    while sum(times) < WARM_SECONDS:
        times.append(seconds(fn))
    return min(times)


def peak_bytes() -> int:
    """An accelerator's peak, or on a CPU the whole process's, imports included."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(
    build: Callable[..., Callable[[jax.Array], jax.Array]],
    point_axes: tuple[int, int],
    compiled: bool,
) -> None:
    """Measure `build(row, *setting)(x)`.

    `point_axes` are where blocks have their two points, and `compiled` says that `build` compiles.
    """
    row: Row = next(row for row in ROWS if row.name == sys.argv[1])
    jax.config.update("jax_enable_x64", row.dtype == "float64")
    x = jax.block_until_ready(jax.device_put(row.inputs()))
    start = time.perf_counter()
    kernel_fn = build(row, *map(int, sys.argv[2:]))
    built = time.perf_counter()
    result = jax.block_until_ready(kernel_fn(x))
    first, call = time.perf_counter() - start, time.perf_counter() - built
    values = np.moveaxis(np.asarray(result), point_axes if result.ndim == 4 else (0, 1), (0, 1))
    values = values[np.ix_(row.compared(), row.compared())].tolist()
    del result
    warm = call if compiled and call > LONG_SECONDS else warm_seconds(lambda: kernel_fn(x))
    figures = {"first": first, "warm": warm, "peak": peak_bytes(), "values": values}
    print(json.dumps(figures | {"backend": jax.default_backend()}))
