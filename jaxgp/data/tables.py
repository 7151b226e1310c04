"""A user's table as a data set."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxgp.data.arrays import read_arrays
from jaxgp.data.columns import categories_of, codes_of, find_decimal, holds_numbers, numbers_of
from jaxgp.data.dataset import Dataset
from jaxgp.data.layout import Layout
from jaxgp.data.numbers import Decimal, is_number
from jaxgp.data.sheet import Sheet, listing
from jaxgp.data.text import read_text
from jaxgp.errors import InputError

MOST_CATEGORIES = 100

Columns = str | int | Sequence[str | int]

_OTHER_FORMATS = frozenset({".xls", ".xlsx", ".ods", ".parquet", ".json", ".zip", ".mat", ".pkl"})
_SUMMARIES = frozenset(
    spell(word) + colon
    for word in ("total", "totals", "subtotal", "grand total", "sum", "mean", "average", "median")
    for spell in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
)


def read_sheet(
    path: Path,
    *,
    separator: str | None = None,
    header: bool | int | None = None,
    encoding: str = "utf-8",
) -> Sheet:
    """The columns of a text or NumPy file."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path}: {path.suffix} files are not read; save the table as CSV.")
    if path.suffix.lower() in (".npy", ".npz"):
        return read_arrays(path)
    if separator is not None and len(separator) != 1:
        raise InputError(
            f'separator must be one character (" " for any spaces), got {separator!r}.'
        )
    return read_text(path, separator=separator, header=header, encoding=encoding)


def read_table(
    path: str | os.PathLike[str],
    *,
    target: Columns | None = None,
    classification: bool = False,
    features: Columns | None = None,
    ignore: Columns = (),
    categorical: Columns = (),
    separator: str | None = None,
    decimal: Decimal | None = None,
    header: bool | int | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """Read CSV, TSV or space-separated text (gzipped or not), `.npy` or `.npz`.

    Columns are given by name, in any letter case, or by number from 1. Options left at None are
    worked out from the file. What is ambiguous, empty or not a number raises `InputError` with its
    row and column; no row is dropped.

    Args:
        path: the file.
        target: the column or columns to predict; by default the last.
        classification: whether the target holds class labels.
        features: the inputs; by default every other column.
        ignore: columns to leave out.
        categorical: columns of labels, even if they look like numbers. Each becomes one 0/1 input
            a label, as any column of text does.
        separator: one character; a space stands for any run of spaces and tabs.
        decimal: the decimal mark.
        header: whether there is a row of names, or its row number.
        encoding: that of a text file.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", got {decimal!r}.')
    sheet = read_sheet(Path(path), separator=separator, header=header, encoding=encoding)
    targets = sheet.last if target is None else _find(sheet, target, "the target")
    inputs = _inputs(sheet, targets, features, ignore)
    declared = _find(sheet, categorical, "in categorical")
    _refuse_summaries(sheet, declared)
    categories = {
        name: _input_categories(sheet, name, declared=name in declared)
        for name in inputs
        if name in declared or not holds_numbers(sheet.columns[name])
    }
    numeric = [name for name in inputs if name not in categories]
    decimal = decimal or find_decimal(sheet, numeric if classification else [*numeric, *targets])
    named = sheet.named and not sheet.stacked
    layout = Layout(tuple(sheet.columns), inputs, targets, named, categories, decimal)
    advice = "If the column holds labels, list it in categorical; to leave it out, in ignore."
    x = layout.encode(sheet, decimal, advice)
    if classification:
        classes = _classes(sheet, targets, declared=targets[0] in declared)
        y = codes_of(sheet, targets[0], classes)
    else:
        classes = None
        advice = "If another column is to be predicted, set target; for labels, use classification."
        y = np.column_stack([numbers_of(sheet, name, decimal, advice) for name in targets])
        y = y[:, 0] if len(targets) == 1 else y
    notes = [f"{name!r} is read as labels: {listing(found)}." for name, found in categories.items()]
    return Dataset(
        x, y, layout.features(), targets, classes, sheet.rows, (*sheet.notes, *notes), layout
    )


def _find(sheet: Sheet, columns: Columns, role: str) -> tuple[str, ...]:
    wanted = [columns] if isinstance(columns, str | int) else columns
    return tuple(dict.fromkeys(sheet.find(column, role) for column in wanted))


def _refuse_summaries(sheet: Sheet, declared: tuple[str, ...]) -> None:
    """A word such as `Total`, once in its column, marks a row that is not an example."""
    for name, cells in sheet.columns.items():
        if name in declared or cells.dtype != object:
            continue
        for word in sorted(_SUMMARIES.intersection(cells)):
            if (found := np.flatnonzero(cells == word)).size == 1:
                problem = (
                    f"{word!r} looks like a summary, not an example. Delete every such row or, if "
                    "this is a label, list the column in categorical (even if it is ignored)."
                )
                raise sheet.error(name, found[0], problem)


def _inputs(
    sheet: Sheet, targets: tuple[str, ...], features: Columns | None, ignore: Columns
) -> tuple[str, ...]:
    if not targets:
        raise InputError("target must name at least one column.")
    chosen = tuple(sheet.columns) if features is None else _find(sheet, features, "in features")
    if features is not None and (both := [name for name in chosen if name in targets]):
        raise InputError(f"{sheet.path}: {listing(both)} cannot be both an input and the target.")
    left_out = {*targets, *_find(sheet, ignore, "in ignore")}
    if inputs := tuple(name for name in chosen if name not in left_out):
        return inputs
    raise InputError(
        f"{sheet.path} has no column left to predict {listing(targets)} from. "
        "If its columns were not told apart, set separator."
    )


def _input_categories(sheet: Sheet, name: str, *, declared: bool) -> tuple[str, ...]:
    count, rows = len(set(sheet.columns[name])), len(sheet.rows)
    if count > MOST_CATEGORIES or (not declared and count > max(rows / 2, 2)):
        keep = "" if count > MOST_CATEGORIES else ", or in categorical to encode it anyway"
        raise InputError(
            f"{sheet.path}: the text column {name!r} has {count} different values in {rows} rows, "
            f"too many to learn from (the limit is {MOST_CATEGORIES}, and half the rows). "
            f"List it in ignore{keep}."
        )
    return categories_of(sheet, name, as_written=declared)


def _classes(sheet: Sheet, targets: tuple[str, ...], *, declared: bool) -> tuple[str, ...]:
    if len(targets) > 1:
        raise InputError(f"{sheet.path}: classification takes one target, got {listing(targets)}.")
    classes = categories_of(sheet, targets[0], as_written=declared)
    fractional = any(is_number(label) and not label.lstrip("+-").isdigit() for label in classes)
    if not 2 <= len(classes) <= MOST_CATEGORIES or (fractional and not declared):
        raise InputError(
            f"{sheet.path}: the target {targets[0]!r} holds {listing(classes, 4)}, but "
            f"classification needs 2 to {MOST_CATEGORIES} labels that are words or whole numbers. "
            "Is it the right column? For a quantity, use regression."
        )
    return classes
