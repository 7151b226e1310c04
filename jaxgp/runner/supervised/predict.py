"""`jaxgp predict`: a finished run applied to new rows."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jaxgp
from jaxgp.data.dates import DateOrder
from jaxgp.data.mending import without_units
from jaxgp.data.numbers import Decimal
from jaxgp.data.tables import read_sheet
from jaxgp.errors import InputError
from jaxgp.runner.lazy import jax
from jaxgp.runner.manifest import read_manifest
from jaxgp.runner.supervised.forecast import columns, forecast
from jaxgp.runner.supervised.problem import ENCODING_VERSION, FILLED, Encoding
from jaxgp.runner.tables import Table

ENCODING_FILE = "encoding.json"


def predict_file(
    folder: Path,
    path: Path,
    decimal: Decimal | None,
    order: DateOrder | None,
    options: Mapping[str, Any],
) -> tuple[Table, tuple[str, ...]]:
    """One row of predictions for each row of the file, and what was passed over or filled in."""
    encoding, precision = _read_encoding(folder)
    sheet = read_sheet(path, **options)
    notes: list[str] = []
    if encoding.fill is None:
        x = encoding.layout.encode(sheet, decimal, order=order)
    else:
        sheet = without_units(sheet)
        x = encoding.layout.encode(sheet, decimal, order=order, notes=notes)
        x = np.where(np.isnan(x), encoding.fill, x)
        notes += [f"{FILLED}."] * bool(notes)
    with jax.enable_x64(precision == "float64"):
        result = forecast(jaxgp.load(folder / "posterior.safetensors"), encoding, x, precision)
    return Table.from_columns({"row": sheet.rows} | columns(result, encoding)), (
        *sheet.notes,
        *notes,
    )


def _read_encoding(folder: Path) -> tuple[Encoding, str]:
    manifest = read_manifest(folder)
    if manifest is None:
        raise InputError(f"{folder} is not the folder of a run: it has no readable run.json.")
    if not manifest["finished"]:
        raise InputError(f"The run in {folder} is unfinished; repeat its `jaxgp run` to finish it.")
    if "points" in manifest["files"]:
        raise InputError(f"{folder} is a sweep; give one of the folders in {folder / 'points'}.")
    if ENCODING_FILE not in manifest["files"]:
        raise InputError(f"The run in {folder} is not of task regression or classification.")
    path = folder / ENCODING_FILE
    try:
        document = json.loads(path.read_bytes())
        newer = document["version"] > ENCODING_VERSION
        if not newer:
            return Encoding.from_document(document), document["precision"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    raise InputError(f"{path} was written by a later jaxgp; upgrade jaxgp.")
