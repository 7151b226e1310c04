"""What a task is handed: a place for results, progress and steps that survive a kill."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from jaxgp.files import write_whole
from jaxgp.runner.tables import Table, plain

T = TypeVar("T")

STEPS_FOLDER = ".steps"
PANEL_INCHES = (4.0, 3.2)


@dataclass(frozen=True)
class Exhibit:
    """One item of the report: a paragraph, or a table or PNG with its caption."""

    caption: str
    table: Table | None = None
    png: bytes | None = None
    file: str | None = None


class Run:
    """The folder of one run. Every file appears whole or not at all.

    `claim_fn` hears of each file or folder before it is written. Until the first, nothing is made,
    so a run that fails early leaves nothing behind.
    A `quiet` run prints nothing, as befits one point of a sweep.
    """

    def __init__(
        self, path: Path, *, quiet: bool = False, claim_fn: Callable[[str], None] | None = None
    ) -> None:
        self.path = path
        self.quiet = quiet
        self.exhibits: list[Exhibit] = []
        self.recorded: dict[str, Any] = {}
        self._claim_fn = claim_fn

    @property
    def show_progress(self) -> bool:
        """Whether someone is watching: true on a terminal, false in a pipe."""
        return sys.stderr.isatty()

    def file(self, name: str) -> Path:
        """Where to write `name`, with its folder made."""
        if self._claim_fn is not None:
            self._claim_fn(Path(name).parts[0])
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def progress(self, items: Iterable[T], label: str) -> Iterable[T]:
        """`items`, behind a progress bar on a terminal."""
        from tqdm import tqdm

        return tqdm(items, desc=label, leave=False, disable=not self.show_progress)

    def step_file(self, name: str) -> Path:
        """Where the step called `name` is kept until the run finishes."""
        return self.file(f"{STEPS_FOLDER}/{quote(name, safe='')}.safetensors")

    def step(self, name: str, compute_fn: Callable[[], T]) -> T:
        """`compute_fn()`, or what it returned before this run was killed.

        The result is arrays, numbers and text nested in dicts, lists and plain tuples. It always
        comes back from the file, with NumPy arrays, so a resumed run sees what a fresh one sees.
        """
        from jaxgp.archive.plain import read, write  # which imports JAX

        if not (path := self.step_file(name)).exists():
            write(path, compute_fn())
        return read(path)

    def metrics(self, values: Mapping[str, Any]) -> None:
        """Add numbers, or nested dicts of them, to `metrics.json`. Sweeps average these."""
        self.recorded |= plain(values)
        write_whole(self.file("metrics.json"), json.dumps(self.recorded, indent=2) + "\n")

    def note(self, text: str) -> None:
        """Print a paragraph and put it in the report."""
        self.exhibits.append(Exhibit(text))
        self._say(text)

    def table(
        self,
        name: str,
        rows: Table | Sequence[Mapping[str, Any]],
        caption: str,
        *,
        show: bool = True,
    ) -> None:
        """Write `<name>.csv` from one dict a row, put it in the report and print it if `show`."""
        table = rows if isinstance(rows, Table) else Table.from_records(rows)
        # Excel takes a CSV file for UTF-8 only if it starts with a byte-order mark.
        text = table.csv()
        write_whole(self.file(f"{name}.csv"), text if text.isascii() else f"\ufeff{text}")
        self.exhibits.append(Exhibit(caption, table=table, file=f"{name}.csv"))
        if show:
            self._say(f"{caption}\n{table.text()}")

    @contextmanager
    def figure(
        self, name: str, caption: str, rows: int = 1, columns: int = 1, **options: Any
    ) -> Iterator[Any]:
        """Yield axes as `pyplot.subplots` would, then write `<name>.png` and put it in the report.

        `size=(width, height)` is the whole figure in inches, and `title=` is drawn above it. Other
        options go to `subplots`.
        """
        from matplotlib.figure import Figure

        from jaxgp.plots.theme import style

        width, height = PANEL_INCHES
        size = options.pop("size", (max(width * columns, 5.5), max(height * rows, 3.6)))
        with style():
            figure = Figure(figsize=size)
            if title := options.pop("title", None):
                figure.suptitle(title, size="medium")
            yield figure.subplots(rows, columns, **options)
            buffer = io.BytesIO()
            figure.savefig(buffer, format="png")
        write_whole(self.file(f"{name}.png"), buffer.getvalue())
        self.exhibits.append(Exhibit(caption, png=buffer.getvalue(), file=f"{name}.png"))

    def posterior(self, posterior: Any, name: str = "posterior") -> None:
        """Save a posterior as `<name>.safetensors`."""
        from jaxgp.storage import save

        save(self.file(f"{name}.safetensors"), posterior)

    def _say(self, text: str) -> None:
        if not self.quiet:
            print(text, end="\n\n", flush=True)
