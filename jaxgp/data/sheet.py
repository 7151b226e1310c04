"""A user's file as named columns, before any of them is given a role."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxgp.errors import InputError


def fold(name: str) -> str:
    """A name without the differences that people do not mean: case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def fold_name(name: str) -> str:
    """`fold`, also without the `# ` behind which NumPy writes a header."""
    return fold(name).removeprefix("# ")


def listing(names: Sequence[str | int], most: int = 12) -> str:
    """Names for a message, cut short if there are many."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


class Problems:
    """Gathers what each `with` block refuses, so that one message can list it all."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, InputError):
            self.messages += str(error).splitlines()
        return isinstance(error, InputError)

    def refuse(self) -> None:
        if self.messages:
            raise InputError("\n".join(dict.fromkeys(self.messages)))


@dataclass(frozen=True, eq=False)
class Sheet:
    """Columns of equal length, holding either numbers or text.

    Attributes:
        path: the file, for messages.
        columns: the cells of each column, under its name.
        rows: each row's number in the file, counted from 1 as a spreadsheet would.
        named: whether the names are the file's own rather than `column 1`, `column 2`, ...
        last: the columns that are the target unless the user says otherwise.
        separator: what separated the cells of a text file.
        notes: whatever in the file was passed over.
        stacked: whether some columns are slices of one array, so that their order identifies them.
    """

    path: Path
    columns: dict[str, np.ndarray]
    rows: np.ndarray
    named: bool
    last: tuple[str, ...]
    separator: str | None = None
    notes: tuple[str, ...] = ()
    stacked: bool = False

    def matches(self, name: str) -> list[str]:
        """The column called exactly `name`, or else those that differ in case, spacing or `# `."""
        if name in self.columns:
            return [name]
        return [other for other in self.columns if fold_name(other) == fold_name(name)]

    def find(self, column: str | int, role: str) -> str:
        """The column with this name or number (from 1); `role` says who is asking."""
        names = list(self.columns)
        if isinstance(column, int):
            if 1 <= column <= len(names):
                return names[column - 1]
            raise InputError(
                f"{self.path} has no column {column} ({role}); its columns count from 1 "
                f"to {len(names)}."
            )
        found = self.matches(column)
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{self.path}: {column!r} ({role}) could be any of {listing(found)}.")
        if not self.named:
            hint = f"It has no header, so give a column's number, from 1 to {len(names)}."
        elif close := difflib.get_close_matches(column, names, n=1):
            hint = f"Did you mean {close[0]!r}?"
        else:
            hint = f"Its columns are {listing(names)}."
        raise InputError(f"{self.path} has no column {column!r} ({role}). {hint}")

    def take(self, rows: np.ndarray, note: str) -> Sheet:
        """The rows that a mask picks, with a note of why."""
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[rows], notes=(*self.notes, note))

    def only(self, name: str, rows: np.ndarray) -> Sheet:
        """The cells of one column that a mask picks."""
        return replace(self, columns={name: self.columns[name][rows]}, rows=self.rows[rows])

    def numbered(self, rows: np.ndarray) -> str:
        """The rows that a mask picks, for a message."""
        numbers = self.rows[rows].tolist()
        return f"row{'s' * (len(numbers) > 1)} {listing(numbers, 6)}"

    def place(self, name: str, at: int | np.integer) -> str:
        """Where the `at`-th cell of a column is, in the user's terms."""
        return f"row {self.rows[at]}, " + (f"column {name!r}" if self.named else name)

    def error(self, name: str, at: int | np.integer, problem: str) -> InputError:
        """An error about one cell."""
        return InputError(f"{self.path}, {self.place(name, at)}: {problem}")
