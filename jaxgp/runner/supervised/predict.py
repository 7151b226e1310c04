"""`jaxgp predict`: a finished run applied to new rows."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jaxgp
from jaxgp.data.tables import read_sheet
from jaxgp.errors import InputError
from jaxgp.runner.lazy import jax
from jaxgp.runner.manifest import read_manifest
from jaxgp.runner.supervised.forecast import columns, forecast
from jaxgp.runner.supervised.problem import ENCODING_VERSION, FILLED, Encoding
from jaxgp.runner.tables import Table

ENCODING_FILE = "encoding.json"
POSTERIOR_FILE = "posterior.safetensors"


def predict_file(
    folder: Path, path: Path, flags: Mapping[str, Any]
) -> tuple[Table, tuple[str, ...]]:
    """One row of predictions for each row of the file, and what was passed over or filled in.

    The file is read as the run read its own, but for the options in `flags`.
    """
    encoding, precision = _read_encoding(folder)
    kept = {name: value for name, value in encoding.options.items() if name not in flags}
    hints = [f"As in the run, {k} is {v!r}; --{k} overrides it." for k, v in kept.items()]
    try:
        rows, x, notes = _read_inputs(path, encoding, {**kept, **flags})
    except InputError as error:
        raise InputError("\n".join([str(error), *hints])) from error
    with jax.enable_x64(precision == "float64"):
        result = forecast(jaxgp.load(folder / POSTERIOR_FILE), encoding, x, precision)
    return Table.from_columns({"row": rows} | columns(result, encoding)), (*hints, *notes)


def _read_inputs(
    path: Path, encoding: Encoding, options: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The numbers of the file's rows, their inputs, and notes on them."""
    layout, gaps = encoding.layout, list[str]()
    decimal, order = options.pop("decimal", None), options.pop("date_order", None)
    options.setdefault("header", tuple(layout.inputs))
    sheet = layout.examples(read_sheet(path, **options))
    x = layout.encode(sheet, decimal, order=order, notes=None if encoding.fill is None else gaps)
    if encoding.fill is not None:
        x = np.where(np.isnan(x), encoding.fill, x)
    return sheet.rows, x, [*sheet.notes, *gaps, *[f"{FILLED}."] * bool(gaps)]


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
