"""Excel's and OpenDocument's workbooks, which pandas reads by way of calamine."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxgp.data.sheet import Sheet, fold, listing
from jaxgp.data.text import find_table
from jaxgp.errors import InputError

SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"})
MOST_BYTES = 2**25


def read_workbook(path: Path, *, sheet: str | None, header: bool | int | None) -> Sheet:
    """The table on the named sheet, or else on the first that is not empty."""
    import pandas
    from python_calamine import CalamineError

    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} has over {MOST_BYTES:,} bytes; save its table as CSV.")
    try:
        frames = pandas.read_excel(
            path, None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}") from error
    filled = [name for name, frame in frames.items() if frame.size]
    if not filled:
        raise InputError(f"{path} is empty.")
    chosen = [name for name in filled if sheet is None or fold(name) == fold(sheet)]
    if not chosen:
        raise InputError(f"{path} has no table on a sheet {sheet!r}, but on {listing(filled)}.")
    cells = np.frompyfunc(_as_text, 1, 1)(frames[chosen[0]].to_numpy())
    table = find_table(path, cells, None, header)
    note = f"The sheet {chosen[0]!r} is read. Set sheet for another: {listing(chosen[1:])}."
    return replace(table, notes=(note, *table.notes)) if chosen[1:] else table


def _as_text(cell: Any) -> str:
    text = str(cell).strip()
    # With exactly three decimals, the point could pass for a mark between thousands.
    return text + "0" * (isinstance(cell, float) and text[-4:-3] == ".")
