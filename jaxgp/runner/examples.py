"""`jaxgp examples`: the configs that ship with the package."""

from __future__ import annotations

from pathlib import Path

from jaxgp.errors import InputError
from jaxgp.files import write_whole


def example_configs() -> list[Path]:
    """A wheel carries a copy of `configs/`; a checkout has the folder itself."""
    here = Path(__file__).parent
    folder = here / "configs" if (here / "configs").is_dir() else here.parents[1] / "configs"
    return sorted(folder.glob("*.toml"))


def write_examples(folder: Path) -> dict[Path, str]:
    """Copy every example into `folder`, and return each new path with what its config does."""
    copies = {folder / source.name: source.read_bytes() for source in example_configs()}
    edited = [path for path, text in copies.items() if path.exists() and path.read_bytes() != text]
    if edited:
        raise InputError(
            f"{edited[0]} exists and differs from the example, so nothing was written. "
            "Give another folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in copies.items():
        write_whole(path, text)
    return {path: text.decode().splitlines()[0].lstrip("# ") for path, text in copies.items()}
