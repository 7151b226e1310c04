"""What to do with the rows and columns of a table that cannot be read as it stands."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from typing import Literal

import numpy as np

from jaxgp.data.columns import holds_numbers, missing, too_many_labels
from jaxgp.data.dates import is_date
from jaxgp.data.numbers import is_missing, is_number, is_quantity
from jaxgp.data.sheet import Sheet
from jaxgp.errors import InputError

Kind = Literal["numbers", "labels", "dates", "no values", "serial numbers", "free text"]
USABLE = ("numbers", "labels", "dates")

_FEW_LABELS, _FEW_UNITS = 31, 10
_SERIAL_NAME = re.compile(r"(?i:(^|[\W_])(id|no|nr|number|serial)\.?$)|[a-z]I[dD]$")
_TIME_NAME = re.compile(r"year|month|week|day|hour|time|^t$", re.IGNORECASE)


def without_units(sheet: Sheet) -> Sheet:
    """Without a first row that has no number, and has text above a column of them."""
    columns = sheet.columns.values()
    first = [str(cells[0]) for cells in columns]
    if not sheet.named or any(is_quantity(cell) or is_date(cell) for cell in first):
        return sheet
    below = ([str(cell) for cell in cells[1:100] if not is_missing(str(cell))] for cells in columns)
    if not any(
        rest and all(map(is_number, rest)) and not is_missing(cell)
        for cell, rest in zip(first, below, strict=True)
    ):
        return sheet
    note = f"Row {sheet.rows[0]} is taken for units: {' '.join(filter(None, first))[:60]!r}."
    return sheet.take(np.arange(len(sheet.rows)) > 0, note)


def with_targets(
    sheet: Sheet, targets: tuple[str, ...], declared: Collection[str], *, labels: bool
) -> Sheet:
    """Without the rows that lack a target."""
    gaps = (missing(sheet.columns[t], labels=labels, as_written=t in declared) for t in targets)
    lacking = np.logical_or.reduce(list(gaps))
    if lacking.all():
        raise InputError(f"{sheet.path}: no row has a value of {targets[0]!r}; set target.")
    note = f"Left out for lack of a target: {sheet.numbered(lacking)}."
    return sheet.take(~lacking, note) if lacking.any() else sheet


def kind_of(sheet: Sheet, name: str) -> Kind:
    cells = sheet.columns[name]
    known = cells[~missing(cells, labels=not holds_numbers(cells))]
    if not known.size:
        return "no values"
    if is_serial(sheet, name):
        return "serial numbers"
    counts = Counter(known.tolist() if known.dtype == object else ())
    words = [cell for cell in counts if not is_number(cell)]
    if not words:
        return "numbers"
    if 2 * sum(map(is_date, words)) > len(counts):
        return "dates"
    if not holds_numbers(known):
        return "free text" if too_many_labels(len(counts), len(cells)) else "labels"
    # Text among numbers: ranges such as `30-39`, or codes. A slip or a unit is left to be refused.
    if len(counts) <= min(_FEW_LABELS, len(known) / 4) and 2 * sum(
        map(counts.__getitem__, words)
    ) > 3 * len(words):
        return "labels"
    units = {re.sub(r"[\d.,]", "", word) for word in words}
    return "free text" if len(units) > _FEW_UNITS else "numbers"


def is_serial(sheet: Sheet, name: str) -> bool:
    """Whole numbers that are named as identifiers and hardly repeat, or that count the rows."""
    cells = sheet.columns[name]
    counts = name == next(iter(sheet.columns)) and not _TIME_NAME.search(name)
    if len(cells) < _FEW_UNITS or not (counts or _SERIAL_NAME.search(name)):
        return False
    texts = [str(cell).removesuffix(".0") for cell in cells]
    if not all(map(str.isdecimal, texts)):
        return False
    if _SERIAL_NAME.search(name):
        return len(set(texts)) > 0.9 * len(texts)
    return any(
        texts == list(map(str, (sheet.rows - sheet.rows[0] + start).tolist())) for start in (0, 1)
    )
