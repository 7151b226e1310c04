"""What a column holds. That is judged by its own cells and name, and by no other column."""

from __future__ import annotations

import re
from collections import Counter
from typing import Literal

import numpy as np

from jaxgp.data.columns import missing, too_many_labels
from jaxgp.data.dates import hours, is_date
from jaxgp.data.numbers import is_number, split_unit
from jaxgp.data.sheet import Sheet

Kind = Literal["numbers", "labels", "dates", "times", "identifiers", "free text", "no values"]
USABLE = ("numbers", "labels", "dates", "times")

_FEW_LABELS = 31
_SEVERAL = 10
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|serial|zip|plz|(zip|post|postal)[\W_]?code)([\W_](no\.?|number))?$)"
    r"|[a-z]I[dD]$"
)
# These also end the names of quantities, such as `Reynolds number`, so the cells must agree.
_COUNTER = re.compile(r"(^|[\W_])(no|nr|number|index|row|rownames|#|unnamed: 0)\.?$", re.IGNORECASE)


def kind_of(sheet: Sheet, name: str) -> Kind:
    """The kind of a column. Stray text among numbers leaves it "numbers", to be refused there."""
    column = sheet.only(name, ~missing(sheet.columns[name]))
    cells = column.columns[name]
    if not cells.size:
        return "no values"
    counts = Counter(cells.tolist())
    many = too_many_labels(len(counts), len(sheet.rows))
    words = [cell for cell in counts if not is_number(cell)] if cells.dtype == object else []
    if words and unit_of(cells):
        words = [word for word in words if not split_unit(word)]
    if not words:
        if _IDENTIFIER.search(name) and all(map(_is_whole, counts)):
            return "identifiers" if many else "labels"
        return "identifiers" if _COUNTER.search(name) and _counts_rows(column, name) else "numbers"
    if 2 * sum(map(is_date, words)) > len(counts):
        return "dates"
    if 2 * sum(hours(word) is not None for word in words) > len(counts):
        return "times"
    # Text among numbers is a slip, unless it recurs (`2`, `4`, `5more`) or varies as codes do.
    numeric = len(words) < len(counts) or 2 * sum(bool(split_unit(w)) for w in words) > len(words)
    few = len(counts) <= min(_FEW_LABELS, len(cells) / 4)
    recurs = few and sum(counts[word] for word in words) > 1.5 * len(words)
    varies = len({re.sub(r"[\d.,]", "", word) for word in words}) > _SEVERAL
    if numeric and not recurs and not varies:
        return "numbers"
    return "free text" if many else "labels"


def unit_of(cells: np.ndarray) -> str:
    """The unit, such as `%` or `$`, that every number in a column carries, if any. 0 needs none."""
    distinct = set(cells[~missing(cells)]) - {"0"} if cells.dtype == object else set()
    if any(map(is_number, distinct)):
        return ""
    units = [amount[1] for amount in map(split_unit, distinct) if amount]
    return units[0] if len(set(units)) == 1 and 2 * len(units) > len(distinct) else ""


def doubts(sheet: Sheet, name: str, values: np.ndarray) -> list[str]:
    """Notes on a column of numbers, read as `values`, that may not be meant as quantities."""
    column, notes = sheet.only(name, known := ~np.isnan(values)), []
    advice = "If it holds codes, list it in ignore or categorical."
    if len(values) >= _SEVERAL and _counts_rows(column, name):
        notes.append(f"{name!r} counts the rows, and is read as numbers. {advice}")
    elif any(re.fullmatch(r"0\d{3,}", str(cell)) for cell in column.columns[name][:1000]):
        notes.append(f"{name!r} has leading zeros, and is read as numbers. {advice}")
    distinct = np.unique(values[known])
    for value, nearest in (distinct[:2], distinct[:-3:-1]) if distinct.size > _SEVERAL else ():
        rows = values == value
        apart = abs(value - nearest) > 3 * values[known & ~rows].std() or value < 0 <= nearest
        if apart and rows.sum() > 1:
            notes.append(
                f"{name!r} is {value:g} in {sheet.numbered(rows)}, apart from its other values. "
                'If that stands for "no value", empty those cells.'
            )
    return notes


def _is_whole(cell: str | float) -> bool:
    return str(cell).removesuffix(".0").isdecimal()


def _counts_rows(column: Sheet, name: str) -> bool:
    cells = column.columns[name]
    if not all(map(_is_whole, cells)):
        return False
    steps = np.diff(cells.astype(float))
    return bool(((steps >= 1) & (steps <= np.diff(column.rows))).all())
