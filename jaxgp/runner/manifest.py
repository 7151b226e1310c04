"""What a folder holds, and whether a run starts afresh there or resumes.

`run.json` marks a folder as a run. It holds a fingerprint of everything that decides the numbers,
so that only the same experiment on the same data and software resumes from the folder's steps.
"""

from __future__ import annotations

import hashlib
import json
import platform
import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from jaxgp.files import write_whole
from jaxgp.runner.config import flatten
from jaxgp.runner.schema import Study
from jaxgp.version import __version__

MANIFEST = "run.json"


def versions() -> dict[str, str]:
    """The software that the numbers depend on."""
    others = {name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    return {"jaxgp": __version__, **others, "python": platform.python_version()}


def fingerprint(configs: Sequence[Study]) -> str:
    """A digest of the configs, the contents of the files that they name, and the versions."""
    # A run that was short of memory resumes under another budget.
    documents = [config.model_dump(exclude={"memory_budget"}) for config in configs]
    digest = hashlib.sha256(json.dumps([documents, versions()], sort_keys=True).encode())
    entries = (entry for document in documents for entry in flatten(document))
    paths = {value for key, value in entries if key.endswith("path") and isinstance(value, str)}
    for path in sorted(paths):
        with Path(path).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """The folder's manifest, or None if it is not a run."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    keys = {"finished", "fingerprint", "files"}
    return manifest if isinstance(manifest, dict) and keys <= manifest.keys() else None


class Manifest:
    """The `run.json` of a run in progress. The folder is untouched until the first `claim`."""

    def __init__(self, folder: Path, identity: str, seed: int) -> None:
        self._folder = folder
        self._facts = {"seed": seed, "versions": versions(), "fingerprint": identity}
        self._files: set[str] | None = None

    def claim(self, name: str) -> None:
        """Record that the run is about to write the file or folder `name`."""
        if self._files is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._files = set((read_manifest(self._folder) or {}).get("files", []))
        if name not in self._files:
            self._files.add(name)
            self.write(finished=False)

    def write(self, *, finished: bool) -> None:
        """Save the manifest."""
        manifest = {"finished": finished, **self._facts, "files": sorted(self._files or ())}
        write_whole(self._folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def replace_run(folder: Path, finished: Path) -> None:
    """Move the run in `finished` over the one in `folder`, sparing what the user put beside it."""
    old, new = read_manifest(folder), read_manifest(finished)
    assert old is not None
    assert new is not None
    # From here on, no interruption can leave a mixture looking finished or resumable.
    names = sorted({*old["files"], *new["files"]})
    write_whole(
        folder / MANIFEST, json.dumps({"finished": False, "fingerprint": "", "files": names})
    )
    for path in [path for path in folder.iterdir() if path.name in old["files"]]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    for path in sorted(finished.iterdir(), key=lambda path: path.name == MANIFEST):
        path.replace(folder / path.name)
    finished.rmdir()


def resumes(folder: Path, identity: str) -> bool:
    """Whether `folder` holds this very run, unfinished."""
    manifest = read_manifest(folder)
    return manifest is not None and manifest["fingerprint"] == identity and not manifest["finished"]
