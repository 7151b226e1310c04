"""Telling titles, the header and the data apart."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from jaxgp.data.numbers import is_missing, is_number, is_quantity
from jaxgp.errors import InputError

_SAMPLE_ROWS = 100


def find_header(
    path: Path,
    rows: np.ndarray,
    numbers: np.ndarray,
    comments: set[int],
    spaced: bool,
    header: bool | int | None,
) -> tuple[list[str] | None, int]:
    """The column names, if there are any, and the index of the first row of data.

    Args:
        path: the file, for messages.
        rows: its non-blank rows, as text.
        numbers: their row numbers in the file.
        comments: the numbers of the rows that began with `#`.
        spaced: whether spaces separate the cells, so that every word of a title is a cell.
        header: the user's word: whether there is a header, its row number, or None.
    """
    if len(rows) == 0:
        return None, 0
    if header is not None and not isinstance(header, bool):
        if header not in numbers:
            raise InputError(f"{path}: header is {header}, but that row is blank or missing.")
        at = int(np.searchsorted(numbers, header))
        return list(rows[at]), at + 1
    sample = rows[:_SAMPLE_ROWS]
    lower = sample[len(sample) // 2 :]
    used = (lower != "").mean(axis=0) >= 0.5
    numeric = np.vectorize(is_number)(lower).mean(axis=0) >= 0.5

    def fills_width(at: int) -> bool:
        filled = rows[at] != ""
        if spaced:
            return bool(filled.sum() == used.sum())
        return bool(2 * filled[used].sum() > used.sum())

    def is_data(at: int) -> bool:
        if numbers[at] in comments:
            return False
        return _reads_as_data(rows[at], numeric) if numeric.any() else fills_width(at)

    start = next((at for at in range(len(rows)) if is_data(at)), len(rows))
    candidates = [at for at in range(start) if fills_width(at)]
    if header is False:
        return None, next((at for at in candidates if numbers[at] not in comments), start)
    if candidates:
        _refuse_rival(path, numbers, candidates, comments)
        return list(rows[candidates[-1]]), candidates[-1] + 1
    if start < len(rows) and (header or not numeric.any()):
        return list(rows[start]), start + 1
    if start < len(rows):
        _refuse_counting_row(path, rows[start], numbers[start])
    return None, start


def _reads_as_data(row: np.ndarray, numeric: np.ndarray) -> bool:
    """Lean towards data: a damaged first row must reach the checks, not pass for a title."""
    if all(is_number(cell) or is_missing(cell) for cell in row):
        return True
    values = sum(bool(cell) and (is_number(cell) or is_missing(cell)) for cell in row[numeric])
    return bool(2 * values >= numeric.sum() or all(map(is_quantity, row[numeric])))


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


def _refuse_counting_row(path: Path, row: np.ndarray, number: int) -> None:
    """pandas heads unnamed columns 0, 1, 2, ..., which could equally be data."""
    cells = [cell for cell in row if cell]
    if len(cells) > 2 and cells == [str(count) for count in range(len(cells))]:
        raise InputError(
            f"{path}, row {number}: 0, 1, 2, ... could be column names or data; "
            "set header to true or false."
        )
