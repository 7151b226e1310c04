"""Time one row in this process, and print the figures as JSON. Every side uses it."""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from rows import ROWS, Row

WARM_SECONDS = 2.0
LONG_SECONDS = 15.0  #: a call this long, with nothing left to compile, is not made twice


class Work(NamedTuple):
    run: Callable[[], Any]  #: what is timed; it returns when its result is ready
    values: Callable[[Any], dict[str, Any]]  #: from that result, the arrays that are compared
    compiling: float | None = None  #: the seconds spent on that beforehand; None if `run` compiles
    note: Callable[[Any], str] = lambda result: ""


COMPILATIONS: list[float] = []  #: their seconds, once `count_compilations` has been called


def count_compilations() -> None:
    """One that is found in a cache on disk counts too."""
    import jax

    def listener(event: str, seconds: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            COMPILATIONS.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listener)


class Device(NamedTuple):
    kind: str  #: "cpu", "gpu" or "tpu"
    peak: int | None  #: bytes, on an accelerator


def timed(fn: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = fn()
    return time.perf_counter() - start, result


def warm_seconds(fn: Callable[[], Any]) -> float:
    """The best of as many calls as begin within `WARM_SECONDS`."""
    times = [timed(fn)[0]]
    while sum(times) < WARM_SECONDS:
        times.append(timed(fn)[0])
    return min(times)


def jax_device() -> Device:
    import jax  # which the environment of laplace-torch lacks

    stats = jax.devices()[0].memory_stats()
    return Device(jax.default_backend(), stats["peak_bytes_in_use"] if stats else None)


def process_peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def kernel_values(row: Row, result: Any, point_axes: tuple[int, int]) -> dict[str, Any]:
    """The covariances of the compared points. `point_axes` are where blocks have their points."""
    values = np.moveaxis(np.asarray(result), point_axes if result.ndim == 4 else (0, 1), (0, 1))
    return {"kernel": values[np.ix_(row.compared(), row.compared())]}


def main(prepare: Callable[..., Work], device_fn: Callable[[], Device] = jax_device) -> None:
    """Measure `prepare(row, **setting)`, for the row's name and the JSON on the command line."""
    row = next(row for row in ROWS if row.name == sys.argv[1])
    work = prepare(row, **json.loads(sys.argv[2] if sys.argv[2:] else "{}"))
    if work.compiling is None:
        COMPILATIONS.clear()
    call, result = timed(work.run)
    notes = {"compilations": len(COMPILATIONS), "note": work.note(result)}
    values = {name: np.asarray(value).tolist() for name, value in work.values(result).items()}
    del result
    settled = row.once or (work.compiling is not None and call > LONG_SECONDS)
    times = {
        "first": call + (work.compiling or 0),
        "warm": call if settled else warm_seconds(work.run),
    }
    device = device_fn()
    memory = {"device": device.kind, "peak": device.peak or process_peak()}
    print(json.dumps(times | memory | notes | {"values": values}))
