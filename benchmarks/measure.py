"""Time rows in this process, and print the figures as JSON. Every side uses it."""

import itertools
import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from drawn import named
from rows import ROWS, Row

WARM_SECONDS, DRAWN_SECONDS = 2.0, 0.6  #: of warm calls, for a fixed row and for a random shape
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


def warm_seconds(fn: Callable[[], Any], seconds: float = WARM_SECONDS) -> float:
    """The best of as many calls as begin within so many seconds."""
    times = [timed(fn)[0]]
    while sum(times) < seconds:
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
    return {"kernel": values[np.ix_(*map(row.compared, values.shape[:2]))]}


def figures(row: Row, work: Work, device_fn: Callable[[], Device], once: bool) -> dict[str, Any]:
    if work.compiling is None:
        COMPILATIONS.clear()
    call, result = timed(work.run)
    notes = {"finished": time.time(), "compilations": len(COMPILATIONS), "note": work.note(result)}
    values = {name: np.asarray(value).tolist() for name, value in work.values(result).items()}
    del result
    settled = once or row.once or (work.compiling is not None and call > LONG_SECONDS)
    seconds = WARM_SECONDS if row in ROWS else DRAWN_SECONDS
    times = {
        "first": call + (work.compiling or 0),
        "warm": call if settled else min(call, warm_seconds(work.run, seconds)),
    }
    device = device_fn()
    memory = {"device": device.kind, "peak": device.peak or process_peak()}
    return times | memory | notes | {"values": values}


def main(prepare: Callable[..., Work], device_fn: Callable[[], Device] = jax_device) -> None:
    """Measure `prepare(row, **setting)`, for each row's name and JSON on the command line.

    A setting with `once` makes no warm call.
    """
    for name, text in itertools.zip_longest(sys.argv[1::2], sys.argv[2::2], fillvalue="{}"):
        row, setting = named(name), json.loads(text)
        once = setting.pop("once", False)
        print(json.dumps(figures(row, prepare(row, **setting), device_fn, once)))
