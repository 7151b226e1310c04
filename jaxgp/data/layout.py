"""How a file's columns become inputs: decided once, and applied to any later file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxgp.data.columns import codes_of, find_decimal, is_among, missing, numbers_of, without_units
from jaxgp.data.dates import DateOrder, find_order, hours_of, years_of
from jaxgp.data.header import find_units_row, is_value, without_first_row, without_units_row
from jaxgp.data.numbers import Decimal, is_missing
from jaxgp.data.sheet import Problems, Sheet, fold, listing
from jaxgp.errors import InputError

_CENTURY_OF_FORMAT_2 = 1976  # its runs, made in 2026, took a year to be within 50 of that


@dataclass(frozen=True)
class Layout:
    """The roles of the training file's columns. Every field is plain JSON.

    Attributes:
        columns: all of them, in the file's order.
        inputs: those that the model sees, in the model's order.
        targets: those that it predicts.
        named: whether a later file must have these names, rather than these positions.
        categories: the labels of each text input, which becomes one 0/1 column a label.
        decimal: the decimal mark, if it was given or the file showed it.
        dates: the inputs that are dates, each with its order if that was given or shown.
        gaps: the inputs that are followed by a 0/1 column for where they are missing.
        centuries: for each date, the first of the hundred years in which short years lie.
        times: the inputs that are times of day.
        units: the unit in the cells of each column that has one.
        units_row: the cells of a row of units under the header; None if that was not recorded.
    """

    columns: Sequence[str]
    inputs: Sequence[str]
    targets: Sequence[str]
    named: bool
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    decimal: Decimal | None = None
    dates: Mapping[str, DateOrder | None] = field(default_factory=dict)
    gaps: Sequence[str] = ()
    centuries: Mapping[str, int] = field(default_factory=dict)
    times: Sequence[str] = ()
    units: Mapping[str, str] = field(default_factory=dict)
    units_row: Mapping[str, str] | None = None

    def features(self) -> tuple[str, ...]:
        """A name for each column of `encode`'s result."""
        names: list[str] = []
        for name in self.inputs:
            labels = self.categories.get(name)
            names += [name] if labels is None else [f"{name}={label}" for label in labels]
            names += [f"{name} missing"] * (name in self.gaps)
        return tuple(names)

    def examples(self, sheet: Sheet) -> Sheet:
        """A later file without a first row of units or, if names do not matter, of names.

        The units must be the training file's. Names must all be words that were not its labels.
        """
        if sheet.named:
            units = find_units_row(sheet) if self.units_row is None else self.units_row
            return without_units_row(sheet, units)
        labels = {fold(label) for labels in self.categories.values() for label in labels}
        first = [str(cells[0]) for cells in sheet.columns.values()]
        if any(is_value(c) or is_missing(c) or fold(c) in labels for c in first):
            return sheet
        return without_first_row(sheet, "names")

    def encode(
        self,
        sheet: Sheet,
        decimal: Decimal | None,
        advice: str = "",
        *,
        order: DateOrder | None = None,
        notes: list[str] | None = None,
    ) -> np.ndarray:
        """The `(n, d)` inputs that `sheet` holds; `advice` ends a message about stray text.

        Given `notes` to add to, it has NaN for a missing value or a new label, and refuses neither.
        """
        source, worded = self._match(sheet), {*self.categories, *self.dates, *self.times}
        numeric = [source[name] for name in self.inputs if name not in worded]
        sheet = without_units(
            sheet, {source[n]: self.units[n] for n in self.inputs if n in self.units}
        )
        if decimal is None and self.decimal == sheet.separator == "," and not sheet.named:
            raise InputError(
                f"{sheet.path}: its commas could separate columns, or be decimal marks as in the "
                'training file. Set decimal to "." if they separate, or else separator to ";".'
            )
        decimal = decimal or find_decimal(sheet, numeric, self.decimal)
        blocks, problems = [], Problems()
        for name in self.inputs:
            own, labels = source[name], self.categories.get(name)
            known = (
                np.ones(len(sheet.rows), bool)
                if notes is None
                else _known(sheet, own, labels, notes)
            )
            part = sheet.only(own, known)
            blocks.append(block := np.full((len(known), len(labels or [name])), np.nan))
            with problems:
                if labels is not None:
                    block[known] = np.eye(len(labels))[codes_of(part, own, labels)]
                elif name in self.dates:
                    found = order or self.dates[name] or find_order(part, own)
                    century = self.centuries.get(name, _CENTURY_OF_FORMAT_2)
                    block[known, 0] = years_of(part, own, found, century)
                elif name in self.times:
                    block[known, 0] = hours_of(part, own)
                else:
                    block[known, 0] = numbers_of(part, own, decimal, advice)
            blocks += [~known[:, None]] * (name in self.gaps)
        problems.refuse()
        return np.hstack(blocks)

    def _match(self, sheet: Sheet) -> dict[str, str]:
        """The sheet's column for each input."""
        if self.named and not sheet.named:
            raise InputError(
                f"{sheet.path} has no header with the model's inputs, but columns are matched by "
                f"name. Add a first row of names: {listing(list(self.inputs))}."
            )
        if self.named or (sheet.named and all(map(sheet.matches, self.inputs))):
            return {name: sheet.find(name, "an input of the model") for name in self.inputs}
        untargeted = [name for name in self.columns if name not in self.targets]
        if len(sheet.columns) not in (len(self.columns), len(untargeted)):
            raise InputError(
                f"{sheet.path} has {len(sheet.columns)} columns. The training file had no header, "
                f"so columns are matched by position: give its {len(self.columns)} columns, "
                f"or the {len(untargeted)} without the target."
            )
        if len(sheet.columns) == len(self.inputs) + len(self.targets) < len(self.columns):
            raise InputError(
                f"{sheet.path}: its {len(sheet.columns)} columns could lack the target, or what "
                f"the model ignores. Give all {len(self.columns)} (with any value for the target), "
                f"or add a header that names the inputs: {listing(list(self.inputs))}."
            )
        names = self.columns if len(sheet.columns) == len(self.columns) else untargeted
        return dict(zip(names, sheet.columns, strict=True))


def _known(sheet: Sheet, name: str, labels: Sequence[str] | None, notes: list[str]) -> np.ndarray:
    """Which cells of a column can be used. The others are noted."""
    cells = sheet.columns[name]
    absent = missing(cells, labels=labels is not None)
    known = ~absent if labels is None else is_among(sheet, name, labels)
    if (absent := absent & ~known).any():
        notes.append(f"{name!r} is missing in {sheet.numbered(absent)}.")
    if (new := ~known & ~absent).any():
        found = listing(list(dict.fromkeys(map(str, cells[new]))), 6)
        notes.append(
            f"{name!r} is taken as missing in {sheet.numbered(new)}: "
            f"the training data had no {found}."
        )
    return known
