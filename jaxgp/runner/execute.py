"""`jaxgp run`: from a config file to a finished folder."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tomli_w

from jaxgp.files import write_whole
from jaxgp.runner import manifest
from jaxgp.runner.config import read_config
from jaxgp.runner.folder import STEPS_FOLDER, Run
from jaxgp.runner.lazy import jax
from jaxgp.runner.report import render_report
from jaxgp.runner.reservation import reserve
from jaxgp.runner.schema import Study
from jaxgp.runner.sweep import expand, run_sweep
from jaxgp.runner.tasks import find_task

STAGING_FOLDER = ".next"  #: where a run grows until it can replace the one that it overwrites


def run_config(
    path: Path, out: Path | None = None, overrides: Iterable[str] = (), *, overwrite: bool = False
) -> Path:
    """Run the config at `path`, or resume it, and return the run's folder."""
    config = read_config(path, overrides)
    settings = expand(config, path.parent, str(path))
    points = [point for setting in settings for point in setting.configs]
    identity = manifest.fingerprint(points)

    def work(run: Run) -> None:
        if config.sweep or config.repeats > 1:
            run_sweep(settings, run, _run_point)
        else:
            _run_task(config, run)

    with reserve(path.stem, out, identity, overwrite=overwrite) as folder:
        replaces = manifest.read_manifest(folder) and not manifest.resumes(folder, identity)
        place = folder / STAGING_FOLDER if replaces else folder
        if manifest.resumes(place, identity):
            print(f"Resuming the unfinished run in {folder}", file=sys.stderr)
        elif (folder / STAGING_FOLDER).exists():
            shutil.rmtree(folder / STAGING_FOLDER)
        _fill(place, config, identity, work, title=path.stem)
        if replaces:
            manifest.replace_run(folder, place)
    return folder


def _run_task(config: Study, run: Run) -> None:
    from jaxgp.linalg.memory import budgeted  # which imports JAX

    with jax.enable_x64(_resolved(config).precision == "float64"), budgeted(config.memory_budget):
        find_task(config.task).run(config, run)


def _run_point(config: Study, folder: Path) -> dict[str, Any]:
    """One point of a sweep, which is a complete run itself. Returns its metrics."""
    record = manifest.read_manifest(folder)
    if record is None or not record["finished"]:
        identity = manifest.fingerprint([config])
        title = f"point {folder.name}"
        _fill(folder, config, identity, lambda run: _run_task(config, run), title=title, quiet=True)
    return json.loads((folder / "metrics.json").read_bytes())


def _resolved(config: Study) -> Study:
    if config.precision != "auto":
        return config
    precision = "float32" if jax.default_backend() == "tpu" else "float64"
    return config.model_copy(update={"precision": precision})


def _fill(
    folder: Path,
    config: Study,
    identity: str,
    work_fn: Callable[[Run], None],
    *,
    title: str,
    quiet: bool = False,
) -> None:
    """Do the work in `folder`, add the config and report, and last of all mark it finished."""
    record = manifest.Manifest(folder, identity, config.seed)
    run = Run(folder, quiet=quiet, claim_fn=record.claim)
    work_fn(run)
    run.metrics({})
    versions, text = manifest.versions(), _as_toml(_resolved(config))
    header = "".join(f"# {name} {version}\n" for name, version in versions.items())
    write_whole(run.file("config.toml"), f"{header}\n{text}")
    page = render_report(f"{config.task}: {title}", run.exhibits, text, versions)
    write_whole(run.file("report.html"), page)
    record.write(finished=True)
    shutil.rmtree(folder / STEPS_FOLDER, ignore_errors=True)
    for leftover in folder.glob(".*.partial"):  # of a write that was killed
        leftover.unlink(missing_ok=True)


def _as_toml(config: Study) -> str:
    unused = set() if config.sweep else {"sweep"}
    return tomli_w.dumps(config.model_dump(exclude=unused, exclude_none=True))
