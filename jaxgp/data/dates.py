"""Dates as points in time. pandas parses them; this settles the order of day and month."""

from __future__ import annotations

import re
from typing import Literal

import numpy as np

from jaxgp.data.sheet import Sheet
from jaxgp.errors import InputError

DateOrder = Literal["DMY", "MDY"]

_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?=$|[ T,])")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_OTHERS = re.compile(
    r"\d{4}([./-])\d\d?\1\d\d?(?=$|[ T])|\d{4}-(?:0\d|1[0-2])$|\d{8}T\d"
    rf"|\d\d?[ -]{_MONTH}[ -]\d\d|{_MONTH}\.? (?:\d\d?,? )?\d{{4}}\b",
    re.IGNORECASE,
)


def is_date(cell: str) -> bool:
    return bool(_YEAR_LAST.match(cell) or _OTHERS.match(cell))


def find_order(sheet: Sheet, name: str, trained: DateOrder | None = None) -> DateOrder | None:
    """The order that a column's dates prove, or else the training file's, if any."""
    proofs: dict[DateOrder, str] = {}
    open_case = None
    for at, cell in enumerate(sheet.columns[name]):
        if match := _YEAR_LAST.match(str(cell)):
            first, second = int(match[1]), int(match[3])
            if max(first, second) > 12:
                proofs.setdefault(
                    "DMY" if first > 12 else "MDY", f"{cell!r} (row {sheet.rows[at]})"
                )
            elif first != second and open_case is None:
                open_case = at
    if len(proofs) == 2:
        raise InputError(
            f"{sheet.path}: the column {name!r} has the day first in {proofs['DMY']}, and the "
            f"month first in {proofs['MDY']}; use one order."
        )
    if not proofs and trained is None and open_case is not None:
        problem = f"{sheet.columns[name][open_case]!r} could have the day or the month first"
        raise sheet.error(name, open_case, f'{problem}; set date_order to "DMY" or "MDY".')
    return next(iter(proofs), trained)


def years_of(sheet: Sheet, name: str, order: DateOrder | None) -> np.ndarray:
    """A column of dates in years, such as 2021.5. A time without a zone is taken for UTC."""
    import pandas

    def month_first(cell: str) -> str | None:
        if not (match := _YEAR_LAST.match(cell)):
            return cell if is_date(cell) else None
        day, month = match.group(1, 3) if order == "DMY" else match.group(3, 1)
        # Given a month over 12, pandas would swap the two.
        return f"{month}/{day}/{match[4]}{cell[match.end() :]}" if int(month) <= 12 else None

    cells = sheet.columns[name].astype(str).tolist()
    texts = pandas.Series(map(month_first, cells), dtype=object)
    times = pandas.to_datetime(texts, format="mixed", utc=True, errors="coerce")
    if (bad := np.flatnonzero(times.isna())).size:
        wanted = f"a date in the order {order}" if order else "a date"
        raise sheet.error(name, bad[0], f"{cells[bad[0]]!r} is not {wanted}.")
    days = (times - pandas.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds() / 86_400
    return 1970 + days.to_numpy() / 365.2425
