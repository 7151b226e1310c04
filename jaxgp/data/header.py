"""Telling titles, the header and the data apart."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from jaxgp.data.dates import is_date
from jaxgp.data.numbers import is_missing, is_number, is_quantity
from jaxgp.data.sheet import Sheet, fold_name
from jaxgp.errors import InputError

Header: TypeAlias = bool | int | tuple[str, ...] | None
"""Whether there is a header, its row number, or the names in it, if any. None is "work it out"."""

_SAMPLE_ROWS = 100


def find_header(
    path: Path,
    rows: np.ndarray,
    numbers: np.ndarray,
    comments: set[int],
    spaced: bool,
    header: Header,
) -> tuple[list[str] | None, int]:
    """The column names, if there are any, and the index of the first row of data.

    Args:
        path: the file, for messages.
        rows: its non-blank rows, as text.
        numbers: their row numbers in the file.
        comments: the numbers of the rows that began with `#`.
        spaced: whether spaces separate the cells, so that every word of a title is a cell.
        header: what the user has said of it, or what a run expects.
    """
    if len(rows) == 0:
        return None, 0
    sample = rows[:_SAMPLE_ROWS]
    lower = sample[len(sample) // 2 :]
    used = (lower != "").mean(axis=0) >= 0.5
    plain = np.vectorize(is_number)(lower).mean(axis=0) >= 0.5
    numeric = np.vectorize(is_value)(lower).mean(axis=0) >= 0.5

    def lacks_one_name(at: int) -> bool:
        return spaced and bool((rows[at] != "").sum() == used.sum() - 1)

    def header_at(at: int) -> tuple[list[str], int]:
        # R gives no name to its first column, of row labels.
        return list(np.roll(rows[at], 1) if lacks_one_name(at) else rows[at]), at + 1

    def fills_width(at: int) -> bool:
        filled = rows[at] != ""
        if spaced:
            return bool(filled.sum() == used.sum())
        return bool(2 * filled[used].sum() > used.sum())

    def is_data(at: int) -> bool:
        if numbers[at] in comments:
            return False
        return _reads_as_data(rows[at], numeric, plain) if numeric.any() else fills_width(at)

    def could_name(at: int) -> bool:
        cells = [cell.removeprefix("# ") for cell in rows[at] if cell]
        commented_out = numbers[at] in comments and all(map(is_number, cells))
        return fills_width(at) and not commented_out

    if isinstance(header, tuple):
        names = set(map(fold_name, header))
        found = [len(names.intersection(map(fold_name, row))) for row in sample]
        if max(found):
            return header_at(found.index(max(found)))
        header = False
    if header is not None and not isinstance(header, bool):
        if header not in numbers:
            raise InputError(f"{path}: header is {header}, but that row is blank or missing.")
        return header_at(int(np.searchsorted(numbers, header)))
    # A short row such as `2024` is a title if a header follows it, and damaged data if none does.
    start = next((at for at in range(len(rows)) if is_data(at)), len(rows))
    full = next((at for at in range(start, len(rows)) if is_data(at) and fills_width(at)), start)
    candidates = [at for at in range(start) if could_name(at)]
    candidates = candidates or [at for at in range(start, full) if could_name(at)]
    if header is False:
        return None, min([start, *(at for at in candidates if numbers[at] not in comments)])
    if candidates:
        _refuse_rival(path, numbers, candidates, comments)
        at = candidates[-1]
    elif start == len(rows):
        return None, start
    elif start and lacks_one_name(start - 1) and numbers[start - 1] not in comments:
        if not header:
            raise InputError(
                f"{path}, row {numbers[start - 1]} could be a title, or the names of all but a "
                "first column of row labels; set header to false or true."
            )
        at = start - 1
    elif header or not numeric.any():
        at = start
    else:
        _refuse_counting_row(path, rows[start], numbers[start])
        _refuse_lone_words(path, rows[start:, ~plain], numbers[start])
        return None, start
    if not header:
        _refuse_recurring_names(path, rows[at:], numbers[at:], numeric)
    return header_at(at)


def find_units_row(sheet: Sheet) -> dict[str, str]:
    """The cells of a first row such as `,,,$`, which has words above numbers and nothing else."""
    first = {name: str(cells[0]) for name, cells in sheet.columns.items()}
    units = {name: cell for name, cell in first.items() if not is_missing(cell)}
    for name, unit in units.items():
        below = [c for c in map(str, sheet.columns[name][1:_SAMPLE_ROWS]) if not is_missing(c)]
        if not sheet.named or is_value(unit) or not below or not all(map(is_value, below)):
            return {}
    return units


def without_units_row(sheet: Sheet, units: Mapping[str, str]) -> Sheet:
    """Without the first row, if all that it holds is some of these columns' `units`."""
    first = {fold_name(name): str(cells[0]) for name, cells in sheet.columns.items()}
    cells = {(name, cell) for name, cell in first.items() if not is_missing(cell)}
    expected = {(fold_name(name), unit) for name, unit in units.items()}
    return without_first_row(sheet, "units") if cells and cells <= expected else sheet


def without_first_row(sheet: Sheet, role: str) -> Sheet:
    """The rows below the first, with a note of what that was taken for."""
    if len(sheet.rows) == 1:
        raise InputError(f"{sheet.path} has no rows of data, only one of {role}.")
    text = " ".join(filter(None, (str(cells[0]) for cells in sheet.columns.values())))
    note = f"Row {sheet.rows[0]} is taken for {role}: {text[:60]!r}."
    return sheet.take(np.arange(len(sheet.rows)) > 0, note)


def is_value(cell: str) -> bool:
    """Whether `cell` looks like a number, a time or a date, and so not like a name."""
    return is_quantity(cell) or is_date(cell)


def _reads_as_data(row: np.ndarray, numeric: np.ndarray, plain: np.ndarray) -> bool:
    """Lean towards data: a damaged first row must reach the checks, not pass for a title.

    Above a column of `plain` numbers, a cell such as `10m` may well be a name.
    """
    if all(is_number(cell) or is_missing(cell) for cell in row):
        return True
    values = sum(
        bool(cell) and (is_missing(cell) or (is_number(cell) if bare else is_value(cell)))
        for cell, bare in zip(row[numeric], plain[numeric], strict=True)
    )
    return bool(2 * values >= numeric.sum() or all(map(is_value, row[numeric])))


def _refuse_rival(
    path: Path, numbers: np.ndarray, candidates: list[int], comments: set[int]
) -> None:
    if len(candidates) < 2:
        return
    first, second = numbers[candidates[-2:]]
    if second == first + 1 and first not in comments:
        raise InputError(
            f"{path}: rows {first} and {second} could both be the header. Keep one row of names "
            "(delete a row of units, say), or set header to its row number."
        )


def _refuse_recurring_names(
    path: Path, rows: np.ndarray, numbers: np.ndarray, numeric: np.ndarray
) -> None:
    """A first row may be data if more of its names recur below than stand above numbers."""
    below, columns = np.nonzero((rows[1:] == rows[0]) & (rows[0] != ""))
    if len(set(columns)) > np.delete(numeric, columns).sum():
        raise InputError(
            f"{path}, row {numbers[0]} could be column names or data, since "
            f"{rows[0, columns[0]]!r} recurs in row {numbers[below[0] + 1]}. Delete any repeated "
            "header, or set header to true or false."
        )


def _refuse_lone_words(path: Path, words: np.ndarray, number: int) -> None:
    """A first row that looks like data may be names if none of its words recurs in its column."""
    words = words[:, [bool(word) and not is_value(word) for word in words[0]]]
    if words[1:].size and not (words[1:] == words[0]).any():
        raise InputError(
            f"{path}, row {number} could be column names or data, since {words[0, 0]!r} is in no "
            "other row; set header to true or false."
        )


def _refuse_counting_row(path: Path, row: np.ndarray, number: int) -> None:
    """pandas heads unnamed columns 0, 1, 2, ..., which could equally be data."""
    cells = [cell for cell in row if cell]
    if len(cells) > 2 and cells == [str(count) for count in range(len(cells))]:
        raise InputError(
            f"{path}, row {number}: 0, 1, 2, ... could be column names or data; "
            "set header to true or false."
        )
