"""Result tables as CSV and as aligned text."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMERAL = re.compile(r"[$€£(.]?\d[\d.,:/%eE)+\- ]*")  # read as a number, a date or a time
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9]|\.0)?(e-\d\d+)?")


def plain(value: Any) -> Any:
    """Python's own numbers, lists and dicts in place of arrays, and None in place of NaN or inf."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "__array__"):
        return plain(np.asarray(value).tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def is_number(text: str) -> bool:
    """Whether a spreadsheet would read `text` as a plain number."""
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _inert(cell: Any) -> Any:
    """A leading apostrophe makes a spreadsheet keep as text what it would run or rewrite."""
    if not isinstance(cell, str) or _PLAIN_NUMBER.fullmatch(cell):
        return cell
    text = cell.lstrip(" ")
    return f"'{cell}" if text.startswith(_FORMULA_STARTS) or _NUMERAL.fullmatch(text) else cell


def display(cell: Any) -> str:
    """A cell for reading: four significant digits, and a dash where there is no value."""
    if isinstance(cell, float):
        return f"{cell:.1f}" if 1e3 <= abs(cell) < 1e7 else f"{cell:#.4g}"
    return "-" if cell is None else str(cell)


@dataclass(frozen=True)
class Table:
    """Named columns and rows of plain values."""

    columns: list[str]
    rows: list[list[Any]]

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, Any]]) -> Table:
        """From one dict a row; a key that a row lacks leaves its cell empty."""
        columns = list(dict.fromkeys(key for record in records for key in record))
        return cls(columns, [[plain(record.get(key)) for key in columns] for record in records])

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> Table:
        """From one array a column."""
        return cls(list(columns), [list(row) for row in zip(*plain(columns).values(), strict=True)])

    def text_columns(self) -> list[bool]:
        """For each column, whether it holds words and so aligns to the left."""
        return [
            any(
                isinstance(row[at], str) and not is_number(row[at].split(" ±")[0])
                for row in self.rows
            )
            for at in range(len(self.columns))
        ]

    def csv(self) -> str:
        """Comma-separated, with numbers at full precision."""
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        writer.writerows([_inert(cell) for cell in row] for row in (self.columns, *self.rows))
        return buffer.getvalue()

    def text(self) -> str:
        """Aligned for a terminal."""
        lines = [self.columns, *([display(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligners = [str.ljust if left else str.rjust for left in self.text_columns()]
        return "\n".join(
            "  ".join(
                align(cell, width)
                for align, cell, width in zip(aligners, line, widths, strict=True)
            ).rstrip()
            for line in lines
        )
