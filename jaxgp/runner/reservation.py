"""Which folder a run goes to. It holds a lock there, which the system frees if it is killed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from jaxgp.errors import InputError
from jaxgp.runner.manifest import read_manifest, resumes

DEFAULT_PARENT = Path("runs")
LOCK = ".lock"


@contextmanager
def reserve(name: str, out: Path | None, identity: str, *, overwrite: bool) -> Iterator[Path]:
    """Hold `out`, or else the first of `runs/NAME`, `runs/NAME-2`, ... that this run may use."""
    with ExitStack() as stack:
        for number in itertools.count(1):
            folder = out or DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}")
            try:
                stack.enter_context(_held(folder, identity, overwrite))
                break
            except InputError:
                if out or overwrite:
                    raise
        yield folder


@contextmanager
def _held(folder: Path, identity: str, overwrite: bool) -> Iterator[None]:
    _check(folder, identity, overwrite)  # not even the lock goes into a folder that is no run
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"{folder} is in use by another run; wait for it, or choose another --out."
        ) from error
    try:
        _check(folder, identity, overwrite)  # another run may have come and gone
        yield
    finally:
        with suppress(OSError):  # Windows keeps a file that is open
            (folder / LOCK).unlink()
        lock.release()
        with suppress(OSError):  # these are empty only if the run failed before it wrote anything
            for path in made:
                path.rmdir()


def _vacant(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    return all(path.suffix == ".partial" or path.name == LOCK for path in folder.iterdir())


def _check(folder: Path, identity: str, overwrite: bool) -> None:
    """Refuse a folder whose contents the run would destroy unasked."""
    if _vacant(folder) or resumes(folder, identity):
        return
    manifest = read_manifest(folder)
    if manifest is None:
        raise InputError(
            f"{folder} exists and is not a jaxgp run; give --out a new or empty folder."
        )
    if not overwrite:
        unfinished = "an unfinished run of another config, data file or software version"
        held = "a finished run" if manifest["finished"] else unfinished
        raise InputError(f"{folder} holds {held}; choose another --out, or add --overwrite.")
