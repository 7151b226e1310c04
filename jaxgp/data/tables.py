"""A user's table as a data set."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxgp.data import mending, workbooks
from jaxgp.data.arrays import read_arrays
from jaxgp.data.columns import (
    MOST_CATEGORIES,
    categories_of,
    codes_of,
    find_decimal,
    holds_numbers,
    missing,
    numbers_of,
    too_many_labels,
)
from jaxgp.data.dataset import Dataset
from jaxgp.data.dates import DateOrder, find_order
from jaxgp.data.layout import Layout
from jaxgp.data.numbers import Decimal, is_number
from jaxgp.data.sheet import Problems, Sheet, listing
from jaxgp.data.text import read_text
from jaxgp.errors import InputError

Columns = str | int | Sequence[str | int]

_OTHER_FORMATS = frozenset({".parquet", ".json", ".zip", ".mat", ".pkl"})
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
    sheet: str | None = None,
) -> Sheet:
    """The columns of a text file, a workbook or a NumPy file."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path}: {path.suffix} files are not read; save the table as CSV.")
    if path.suffix.lower() in workbooks.SUFFIXES:
        return workbooks.read_workbook(path, sheet=sheet, header=header)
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
    sheet: str | None = None,
    strict: bool = True,
    date_order: DateOrder | None = None,
) -> Dataset:
    """Read CSV, TSV or space-separated text (gzipped or not), a workbook, `.npy` or `.npz`.

    Columns are given by name, in any letter case, or by number from 1. Options left at None are
    worked out from the file. What is ambiguous raises `InputError`, with a line for each problem.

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
        sheet: the name of a workbook's sheet; by default the first that is not empty.
        strict: whether to refuse missing values, dates and free text. If not, a missing input is
            NaN, a date is in years, and `notes` says which rows and columns were left out.
        date_order: whether dates such as 01/02/2024 have the day or the month first.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", got {decimal!r}.')
    if date_order not in (None, "DMY", "MDY"):
        raise InputError(f'date_order must be "DMY" or "MDY", got {date_order!r}.')
    table = read_sheet(
        Path(path), separator=separator, header=header, encoding=encoding, sheet=sheet
    )
    targets = table.last if target is None else _find(table, target, "the target")
    inputs = _inputs(table, targets, features, ignore)
    declared = _find(table, categorical, "in categorical")
    reading = _Reading(inputs, targets, declared, classification, decimal, date_order)
    try:
        data = reading.as_it_stands(table)
    except InputError:
        if strict:
            raise
    else:
        doubted = () if strict or features is not None else set(inputs).difference(declared)
        serial = [name for name in inputs if name in doubted and mending.is_serial(table, name)]
        notes = (
            f"{name!r} is an input. If it is a serial number, list it in ignore." for name in serial
        )
        return replace(data, notes=(*data.notes, *notes))
    return reading.mended(table, chosen=features is not None)


@dataclass(frozen=True)
class _Reading:
    """What the user has said of a table's columns."""

    inputs: tuple[str, ...]
    targets: tuple[str, ...]
    declared: tuple[str, ...]
    classification: bool
    decimal: Decimal | None
    order: DateOrder | None

    def as_it_stands(self, sheet: Sheet) -> Dataset:
        return self._dataset(sheet, {name: self._plain_kind(sheet, name) for name in self.inputs})

    def mended(self, sheet: Sheet, *, chosen: bool) -> Dataset:
        """No input is left out if they were `chosen` by name."""
        sheet = mending.without_units(sheet)
        found = {n: mending.kind_of(sheet, n) for n in self.inputs if n not in self.declared}
        unusable = {name: kind for name, kind in found.items() if kind not in mending.USABLE}
        left_out = {} if chosen or len(unusable) == len(self.inputs) else unusable
        kinds = {
            name: found[name]
            if found.get(name) in mending.USABLE
            else self._plain_kind(sheet, name)
            for name in self.inputs
            if name not in left_out
        }
        sheet = mending.with_targets(sheet, self.targets, self.declared, labels=self.classification)
        notes = [f"{name!r} is left out: it holds {kind}." for name, kind in left_out.items()]
        return self._dataset(sheet, kinds, notes)

    def _plain_kind(self, sheet: Sheet, name: str) -> mending.Kind:
        numbers = name not in self.declared and holds_numbers(sheet.columns[name])
        return "numbers" if numbers else "labels"

    def _dataset(
        self, sheet: Sheet, kinds: dict[str, mending.Kind], notes: list[str] | None = None
    ) -> Dataset:
        """Missing inputs are allowed if there are `notes` to tell of them."""
        problems, targets, classes = Problems(), self.targets, None
        with problems:
            _refuse_summaries(sheet, self.declared)
        layout = self._layout(sheet, kinds, problems, gaps=notes is not None)
        advice = "If the column holds labels, list it in categorical; to leave it out, in ignore."
        with problems:
            if layout.inputs:
                x = layout.encode(sheet, layout.decimal, advice, order=self.order, notes=notes)
        advice = "If another column is to be predicted, set target; for labels, use classification."
        with problems:
            if self.classification:
                classes = _classes(sheet, targets, declared=targets[0] in self.declared)
                y = codes_of(sheet, targets[0], classes)
            elif layout.targets:
                y = np.column_stack([numbers_of(sheet, t, layout.decimal, advice) for t in targets])
                y = y[:, 0] if len(targets) == 1 else y
        problems.refuse()
        features, told = layout.features(), [*sheet.notes, *(notes or ())]
        told += [f"{n!r} is read as labels: {listing(c)}." for n, c in layout.categories.items()]
        for name, order in layout.dates.items():
            years, first = (
                x[:, features.index(name)],
                {"DMY": "day", "MDY": "month"}.get(order or ""),
            )
            how = f", {first} first," if first else ""
            told.append(
                f"{name!r} is read as dates{how} and becomes time in years, from "
                f"{np.nanmin(years):.2f} to {np.nanmax(years):.2f}."
            )
        return Dataset(x, y, features, targets, classes, sheet.rows, tuple(told), layout)

    def _layout(
        self, sheet: Sheet, kinds: dict[str, mending.Kind], problems: Problems, *, gaps: bool
    ) -> Layout:
        """Of the columns that give no problem here."""
        categories, dates, lacking, settled = {}, {}, [], set()
        for name, kind in kinds.items():
            own = name in self.declared
            absent = gaps & missing(sheet.columns[name], labels=kind == "labels", as_written=own)
            lacking += [name] * bool(absent.any())
            with problems:
                if gaps and absent.all():
                    raise InputError(f"{sheet.path}: {name!r} has no values; list it in ignore.")
                if kind == "labels":
                    part = sheet.only(name, ~absent)
                    categories[name] = _input_categories(part, name, len(absent), declared=own)
                elif kind == "dates":
                    dates[name] = self.order or find_order(sheet, name)
                settled.add(name)
        numeric = [name for name, kind in kinds.items() if kind == "numbers"]
        decimal, targets = self.decimal, self.targets
        try:
            decimal = decimal or find_decimal(
                sheet, numeric + [*targets] * (not self.classification)
            )
        except InputError as error:  # and then no number can be judged
            problems.messages.append(str(error))
            settled, targets = settled.difference(numeric), ()
        inputs, named = tuple(n for n in kinds if n in settled), sheet.named and not sheet.stacked
        return Layout(
            tuple(sheet.columns), inputs, targets, named, categories, decimal, dates, lacking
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


def _input_categories(sheet: Sheet, name: str, rows: int, *, declared: bool) -> tuple[str, ...]:
    count = len(set(sheet.columns[name]))
    if count > MOST_CATEGORIES or (not declared and too_many_labels(count, rows)):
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
