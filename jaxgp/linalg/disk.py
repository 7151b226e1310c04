"""Tiles kept on disk, so that a long computation can stop and go on."""

import hashlib
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jax import Array

from jaxgp.files import write_whole
from jaxgp.pytrees import PyTree


@dataclass(frozen=True)
class TileFolder:
    """One `.npy` file a tile, each of which appears whole or not at all."""

    path: Path

    @classmethod
    def create(cls, parent: str | os.PathLike[str], identity: PyTree) -> "TileFolder":
        """A folder named by a hash of `identity`, so that other work never reads these tiles."""
        digest = hashlib.sha256()
        for leaf in map(np.ascontiguousarray, jax.tree.leaves(identity)):
            digest.update(f"{leaf.shape}{leaf.dtype}".encode())
            digest.update(leaf.data)
        path = Path(parent) / digest.hexdigest()[:16]
        path.mkdir(parents=True, exist_ok=True)
        return cls(path)

    def get(self, name: str, compute_fn: Callable[[], Array]) -> np.ndarray:
        """The tile `name`: from disk, or else computed and saved."""
        file = self.path / f"{name}.npy"
        if not file.exists():
            content = io.BytesIO()
            np.save(content, compute_fn())
            write_whole(file, content.getvalue())
        return np.load(file, mmap_mode="r")
