"""A user's table as a data set."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from jaxgp.data import workbooks
from jaxgp.data.arrays import read_arrays
from jaxgp.data.columns import (
    MOST_CATEGORIES,
    categories_of,
    codes_of,
    find_decimal,
    missing,
    numbers_of,
    without_units,
)
from jaxgp.data.dataset import Dataset
from jaxgp.data.dates import DateOrder, find_century, find_order, refuse_days_without_years
from jaxgp.data.header import Header, find_units_row, without_units_row
from jaxgp.data.kinds import USABLE, Kind, doubts, kind_of, unit_of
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
    header: Header = None,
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
    The result's `notes` say how each column was read, and which were left out.

    Args:
        path: the file.
        target: the column or columns to predict; by default the last.
        classification: whether the target holds class labels.
        features: the inputs; by default every other column but identifiers and free text.
        ignore: columns to leave out.
        categorical: columns of labels, even if they look like numbers. Each becomes one 0/1 input
            a label, as any column of text does.
        separator: one character; a space stands for any run of spaces and tabs.
        decimal: the decimal mark.
        header: whether there is a row of names, or its row number.
        encoding: that of a text file.
        sheet: the name of a workbook's sheet; by default the first visible one with content.
        strict: whether to refuse missing values. If not, a missing input is NaN, and a row without
            a target is left out.
        date_order: whether dates such as 01/02/24 have the day, the month or the year first.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", got {decimal!r}.')
    if date_order not in (None, *get_args(DateOrder)):
        raise InputError(f'date_order must be "DMY", "MDY" or "YMD", got {date_order!r}.')
    table = read_sheet(
        Path(path), separator=separator, header=header, encoding=encoding, sheet=sheet
    )
    table = without_units_row(table, units_row := find_units_row(table))
    targets = table.last if target is None else _find(table, target, "the target")
    declared = _find(table, categorical, "in categorical")
    inputs = _inputs(table, targets, features, ignore)
    table, kinds = _usable(table, inputs, declared, chosen=features is not None)
    if not strict:
        table = _with_targets(table, targets, declared, labels=classification)

    problems, classes, gap_notes = Problems(), None, list[str]()
    with problems:
        _refuse_summaries(table, declared)
    layout = _layout(table, kinds, targets, declared, date_order, problems, gaps=not strict)
    numeric = [name for name in kinds if kinds[name] == "numbers"]
    numeric += [] if classification else targets
    units = {name: unit for name in numeric if (unit := unit_of(table.columns[name]))}
    bare = without_units(table, units)
    try:
        decimal = decimal or find_decimal(bare, numeric)
    except InputError as error:  # and then no number can be judged
        raise InputError("\n".join([*problems.messages, str(error)])) from None
    layout = replace(layout, decimal=decimal, units=units, units_row=units_row)
    advice = "If the column holds labels, list it in categorical; to leave it out, in ignore."
    with problems:
        if layout.inputs:
            x = layout.encode(table, decimal, advice, notes=None if strict else gap_notes)
    advice = "If another column is to be predicted, set target; for labels, use classification."
    with problems:
        if classification:
            classes = _classes(table, targets, declared=targets[0] in declared)
            y = codes_of(table, targets[0], classes)
        else:
            y = np.column_stack([numbers_of(bare, name, decimal, advice) for name in targets])
    problems.refuse()

    values = dict(zip(layout.features(), x.T, strict=True))
    values |= {} if classification else dict(zip(targets, y.T, strict=True))
    notes = [*table.notes, *gap_notes, *_readings(layout, values)]
    notes += [note for name in numeric for note in doubts(table, name, values[name])]
    y = y.ravel() if len(targets) == 1 else y
    return Dataset(x, y, layout.features(), targets, classes, table.rows, tuple(notes), layout)


def _usable(
    sheet: Sheet, inputs: tuple[str, ...], declared: tuple[str, ...], *, chosen: bool
) -> tuple[Sheet, dict[str, Kind]]:
    """The inputs to learn from, with notes on the rest. None is left out if they were `chosen`."""
    # A footnote fills only the first cell of its row, and says nothing of that column.
    rows = np.any([cells != "" for cells in list(sheet.columns.values())[1:]], axis=0)
    kinds: dict[str, Kind] = {
        name: "labels" if name in declared else kind_of(sheet.only(name, rows), name)
        for name in inputs
    }
    if chosen:
        kinds = {name: "numbers" if kind == "identifiers" else kind for name, kind in kinds.items()}
    usable = {name: kind for name, kind in kinds.items() if kind in USABLE}
    others = {name: kind for name, kind in kinds.items() if kind not in USABLE}
    if others and (chosen or not usable):
        held = ", and ".join(f"{name!r} holds {kind}" for name, kind in others.items())
        raise InputError(
            f"{sheet.path}: {held}, which cannot be learnt from. To use identifiers as numbers, "
            f"list them in features; to use up to {MOST_CATEGORIES} labels, in categorical."
        )
    notes = [f"{name!r} is left out: it holds {kind}." for name, kind in others.items()]
    return replace(sheet, notes=(*sheet.notes, *notes)), usable


def _with_targets(
    sheet: Sheet, targets: tuple[str, ...], declared: tuple[str, ...], *, labels: bool
) -> Sheet:
    """Without the rows that lack a target."""
    gaps = (missing(sheet.columns[t], labels=labels, as_written=t in declared) for t in targets)
    lacking = np.logical_or.reduce(list(gaps))
    if lacking.all():
        raise InputError(f"{sheet.path}: no row has a value of {targets[0]!r}; set target.")
    note = f"Left out for lack of a target: {sheet.numbered(lacking)}."
    return sheet.take(~lacking, note) if lacking.any() else sheet


def _layout(
    sheet: Sheet,
    kinds: dict[str, Kind],
    targets: tuple[str, ...],
    declared: tuple[str, ...],
    order: DateOrder | None,
    problems: Problems,
    *,
    gaps: bool,
) -> Layout:
    """The labels, dates and gaps of the inputs. One that gives a problem here is not among them."""
    inputs, categories, dates, centuries, lacking = [], {}, {}, {}, []
    for name, kind in kinds.items():
        own = name in declared
        absent = gaps & missing(sheet.columns[name], labels=kind == "labels", as_written=own)
        lacking += [name] * bool(absent.any())
        part = sheet.only(name, ~absent)
        with problems:
            if absent.all():
                raise InputError(f"{sheet.path}: {name!r} has no values; list it in ignore.")
            if kind == "labels":
                categories[name] = categories_of(part, name, as_written=own)
                if len(categories[name]) > MOST_CATEGORIES:
                    problem = f"{name!r} has over {MOST_CATEGORIES} labels; list it in ignore."
                    raise InputError(f"{sheet.path}: {problem}")
            elif kind == "dates":
                refuse_days_without_years(part, name)
                dates[name] = order or find_order(part, name)
                centuries[name] = find_century(part.columns[name].tolist(), dates[name])
            inputs.append(name)
    return Layout(
        tuple(sheet.columns),
        inputs,
        targets,
        named=sheet.named and not sheet.stacked,
        categories=categories,
        dates=dates,
        gaps=lacking,
        centuries=centuries,
        times=[name for name in inputs if kinds[name] == "times"],
    )


def _readings(layout: Layout, values: dict[str, np.ndarray]) -> list[str]:
    """A note on each column that is not plain numbers."""
    notes = [f"{name!r} is read as labels: {listing(c)}." for name, c in layout.categories.items()]
    notes += [f"{name!r} is read as numbers, in {unit}." for name, unit in layout.units.items()]
    notes += [f"{name!r} is read as times of day, in hours." for name in layout.times]
    for name, order in layout.dates.items():
        how = f" in the order {order}" if order else ""
        notes.append(
            f"{name!r} is read as dates{how} and becomes time in years, from "
            f"{np.nanmin(values[name]):.2f} to {np.nanmax(values[name]):.2f}."
        )
    return notes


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
