"""From a sheet's cells to numbers and categories, or to an error that names the cell."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxgp.data.numbers import Decimal, is_missing, is_number, parse_number, split_unit
from jaxgp.data.sheet import Sheet, fold, listing
from jaxgp.errors import InputError

MOST_CATEGORIES = 100

_EMPTY = "the cell is empty. Fill it in or delete the row."


def _distinct(cells: np.ndarray) -> dict[str, int]:
    """Each different cell with its first position, in the file's order."""
    first: dict[str, int] = {}
    for at, cell in enumerate(cells):
        first.setdefault(cell, at)
    return first


def too_many_labels(count: int, rows: int) -> bool:
    return count > min(MOST_CATEGORIES, max(rows / 2, 2))


def missing(cells: np.ndarray, *, labels: bool = False, as_written: bool = False) -> np.ndarray:
    """Which cells hold no value. Among `labels`, `none` is one, and so is `-` beside `+`."""
    if cells.dtype != object:
        return np.isnan(cells)
    distinct = set(cells)
    meant = ({"none", "-"} if "+" in distinct else {"none"}) if labels else set()
    marks = (
        {""} if as_written else {c for c in distinct if is_missing(c) and c.lower() not in meant}
    )
    return np.array([cell in marks for cell in cells], bool)


def without_units(sheet: Sheet, units: Mapping[str, str]) -> Sheet:
    """With each column's unit taken off its cells. Any other unit stays, and is refused later."""
    columns = dict(sheet.columns)
    for name in (name for name in units if columns[name].dtype == object):
        bare = {}
        for cell, at in _distinct(columns[name]).items():
            number, unit = split_unit(cell) or (cell, None)
            if units[name] == "%" and unit == "" and cell != "0":
                problem = f"{cell!r} could be a percentage or a share of 1; write it with a %."
                raise sheet.error(name, at, problem)
            bare[cell] = number if unit == units[name] else cell
        columns[name] = np.array([bare[cell] for cell in columns[name]], object)
    return replace(sheet, columns=columns)


def find_decimal(
    sheet: Sheet, names: Sequence[str], trained: Decimal | None = None
) -> Decimal | None:
    """The decimal mark that these columns prove, or else `trained`, the training file's, if any.

    It is an error if they prove both marks, or if a value hangs on a mark that is in doubt.
    """
    # Semicolons go with decimal commas, and commas with decimal points.
    doubted = sheet.separator == (";" if trained != "," else ",")
    proofs: dict[Decimal, str] = {}
    open_case = None
    for name in (name for name in names if sheet.columns[name].dtype == object):
        for cell, at in _distinct(sheet.columns[name]).items():
            mark: Decimal = "," if cell.rfind(",") > cell.rfind(".") else "."
            if mark not in cell or (mark in proofs and cell.count(mark) == 1):
                continue
            point, comma = parse_number(cell, "."), parse_number(cell, ",")
            if (point is None) != (comma is None):
                proofs.setdefault(
                    "," if point is None else ".", f"{cell!r} ({sheet.place(name, at)})"
                )
            elif point != comma and (doubted or (mark == "," and trained is None)):
                open_case = open_case or sheet.error(
                    name,
                    at,
                    f'{cell!r} could be {point:g} or {comma:g}; set decimal to "." or ",".',
                )
    if len(proofs) == 2:
        raise InputError(
            f"{sheet.path} mixes decimal points, as in {proofs['.']}, with decimal commas, "
            f"as in {proofs[',']}; use one of them."
        )
    if not proofs and open_case:
        raise open_case
    return next(iter(proofs), trained)


def numbers_of(sheet: Sheet, name: str, decimal: Decimal | None, advice: str = "") -> np.ndarray:
    """A column as finite float64 values; `advice` ends the message about a cell of text."""
    cells = sheet.columns[name]
    values, decimal = cells, decimal or "."
    if cells.dtype == object:
        parsed = {cell: parse_number(cell, decimal) for cell in set(cells)}
        values = np.array([parsed[cell] for cell in cells], dtype=np.float64)  # None becomes NaN
    if (bad := np.flatnonzero(~np.isfinite(values))).size == 0:
        return values
    cell = str(cells[bad[0]])
    if not cell:
        problem = _EMPTY
    elif is_missing(cell):
        problem = f"{cell!r} is not a number. Fill in the value or delete the row."
    elif math.isinf(values[bad[0]]):
        problem = f"{cell!r} is not a finite number."
    elif is_number(cell):
        problem = f"{cell!r} is not a number when decimal is {decimal!r}."
    else:
        units = "A column's cells need one unit, or none. " * bool(split_unit(cell))
        problem = f"{cell!r} is not a number. {units}{advice}".strip()
    if bad.size > 1:
        problem += f" ({bad.size} cells of this column are not numbers.)"
    if bad[0] == 0 and cell and not sheet.named and sheet.separator:
        problem += " If this row holds the column names, set header to true."
    raise sheet.error(name, bad[0], problem)


def labels_of(sheet: Sheet, name: str) -> list[str]:
    """A column as text, in which `1`, `1.0` and `1,0` are one label."""
    cells = sheet.columns[name]
    spelled = {}
    for cell, at in _distinct(cells).items():
        if cell == "" or cell != cell:
            raise sheet.error(name, at, _EMPTY)
        text = unicodedata.normalize("NFC", str(cell))
        whole, _, fraction = text.replace(",", ".").partition(".")
        spelled[cell] = whole if whole and is_number(text) and fraction in ("0", "00") else text
    return [spelled[cell] for cell in cells]


def categories_of(sheet: Sheet, name: str, *, as_written: bool) -> tuple[str, ...]:
    """The different labels of a column, in order.

    Unless they are to be taken `as_written`, likely slips among them are refused.
    """
    cells = np.array(labels_of(sheet, name), dtype=object)
    first, absent = _distinct(cells), missing(cells, labels=True)
    spellings: dict[str, str] = {}
    for label, at in () if as_written else first.items():
        advice = "list the column in categorical to take its labels as they are."
        if absent[at]:
            raise sheet.error(
                name, at, f"{label!r} looks like a missing value. Fill it in, or {advice}"
            )
        if (other := spellings.setdefault(fold(label).rstrip("."), label)) != label:
            problem = f"{label!r} and {other!r} differ only in case, spacing or a full stop."
            raise sheet.error(name, at, f"{problem} Spell them alike, or {advice}")

    def order(label: str) -> tuple[float, str]:
        value = parse_number(label, ".")
        return math.inf if value is None else value, fold(label)

    return tuple(sorted(sorted(first), key=order))


def is_among(sheet: Sheet, name: str, categories: Sequence[str]) -> np.ndarray:
    """Which cells `codes_of` can find."""
    found, known = ~missing(sheet.columns[name], as_written=True), set(map(fold, categories))
    labels = labels_of(sheet.only(name, found), name)
    among = {label: fold(label) in known for label in set(labels)}
    found[found.copy()] = [among[label] for label in labels]
    return found


def codes_of(sheet: Sheet, name: str, categories: Sequence[str]) -> np.ndarray:
    """The index of each cell's label among `categories`."""
    code = {fold(label): at for at, label in enumerate(categories)}
    code |= {label: at for at, label in enumerate(categories)}
    labels = labels_of(sheet, name)
    for label, at in _distinct(np.array(labels, dtype=object)).items():
        if label not in code and fold(label) not in code:
            problem = (
                f"{label!r} was not in the training data, which had {listing(list(categories))}."
            )
            raise sheet.error(name, at, problem)
        code.setdefault(label, code.get(fold(label), 0))
    return np.array([code[label] for label in labels], dtype=np.int32)
