"""Delimited text as people save it. pandas splits the cells; this finds the table among them."""

from __future__ import annotations

import gzip
import io
import re
import statistics
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

from jaxgp.data.dataset import numbered_names
from jaxgp.data.header import Header, find_header
from jaxgp.data.numbers import is_number, split_unit
from jaxgp.data.sheet import Sheet
from jaxgp.errors import InputError

MOST_CHARACTERS = 2**28
MOST_CELLS = 2**26
WHITESPACE = " "

_PUNCTUATION = ("\t", ";", "|", ",")  # on a tie the first wins: in `1,5;2,5` commas are decimal
_SAMPLE_LINES = 100
_QUOTED = re.compile(r'"[^"]*"')


def read_text(path: Path, *, separator: str | None, header: Header, encoding: str) -> Sheet:
    """The table in a text file, which may be gzipped. Options that are None are worked out."""
    text = _decode(path, encoding)
    separator = separator or _find_separator(path, text)
    return find_table(path, _split(path, text, separator), separator, header)


def find_table(path: Path, cells: np.ndarray, separator: str | None, header: Header) -> Sheet:
    """The named columns in a grid of text."""
    comments = _find_comments(cells, separator)
    numbers = np.flatnonzero((cells != "").any(axis=1)) + 1
    rows = cells[numbers - 1]
    names, start = find_header(path, rows, numbers, comments, separator == WHITESPACE, header)
    if start == len(rows):
        raise InputError(f"{path} has no rows of data.")
    notes = [
        f"Row {number} is taken for a title: {' '.join(filter(None, row))[:60]!r}."
        for number, row in zip(numbers[: start - (names is not None)], rows, strict=False)
    ]
    body, numbers = rows[start:], numbers[start:]
    if stray := comments.intersection(numbers.tolist()):
        raise InputError(
            f"{path}, row {min(stray)}: a row among the data starts with #. Delete the row if it "
            "is a comment, or else the mark."
        )
    if names is None:
        columns = _unnamed_columns(path, body, numbers)
    else:
        columns = _named_columns(path, names, body, numbers, notes)
    last = (list(columns)[-1],)
    return Sheet(path, columns, numbers, names is not None, last, separator, tuple(notes))


def _decode(path: Path, encoding: str) -> str:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            text = file.read(MOST_CHARACTERS + 1)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} cannot be read as {encoding} text. Save it as CSV in UTF-8, or set encoding "
            'to the one it has, such as "cp1252" or "utf-16".'
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a complete gzip file: {error}") from error
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{path} has over {MOST_CHARACTERS:,} characters; save it as .npy.")
    if "\0" in text:
        raise InputError(
            f'{path} is not {encoding} text. If it is UTF-16, set encoding to "utf-16".'
        )
    if not text.strip("\ufeff \t\n"):
        raise InputError(f"{path} is empty.")
    return text.removeprefix("\ufeff")


def _find_separator(path: Path, text: str) -> str:
    """The separator that splits most rows, and uncovers the most numbers in doing so."""
    sample = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    lines = [line for line in sample if line.strip(' \t;|,"')] or sample
    lines = [_QUOTED.sub("0", line) for line in lines[len(lines) // 2 :]]  # below any title

    def count(separator: str | None, *, numeric: bool) -> float:
        rows = ([cell.strip() for cell in line.split(separator)] for line in lines)
        return statistics.median(
            sum(bool(split_unit(cell)) == numeric for cell in row if cell) for row in rows
        )

    splitting = [mark for mark in _PUNCTUATION if 2 * sum(mark in x for x in lines) >= len(lines)]
    if not splitting:  # a single column is not split at all, since its name may hold spaces
        return WHITESPACE if statistics.median(len(line.split()) for line in lines) > 1 else "\t"
    best = max(splitting, key=lambda mark: count(mark, numeric=True))
    if count(best, numeric=False) > 0 and count(None, numeric=False) == 0:
        return WHITESPACE
    for line in lines if best == "," else ():
        if any(" " in cell and is_number(cell) for cell in map(str.strip, line.split(","))):
            raise InputError(
                f"{path}: in {line[:60]!r}, either commas or spaces could separate the numbers; "
                'set separator to "," or " ".'
            )
    return best


def _split(path: Path, text: str, separator: str) -> np.ndarray:
    """Every row of the file, blank ones too, as trimmed text padded to one width."""
    import pandas

    lines = text.split("\n")
    if separator == WHITESPACE:
        width = max(len(line.split()) for line in lines)
    else:
        # A quoted line break can spread one row's separators over several lines.
        width = max(line.count(separator) for line in _QUOTED.sub("", text).split("\n")) + 1
    if width * len(lines) > MOST_CELLS:
        raise InputError(f"{path} has over {MOST_CELLS:,} cells; save it as .npy.")
    try:
        frame = pandas.read_csv(
            io.StringIO(text),
            sep=r"\s+" if separator == WHITESPACE else separator,
            header=None,
            names=range(max(width, 1)),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pandas.errors.ParserError as error:
        reason = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"{path} has a quotation mark that is not closed ({reason}).") from error
    cells = frame.to_numpy()
    if len(cells) < len(lines) - (lines[-1] == ""):
        usual = statistics.median(line.count(separator) for line in lines if line)
        _refuse_merged_rows(path, cells, separator, 0 if separator == WHITESPACE else usual)
    return np.frompyfunc(str.strip, 1, 1)(cells)


def _refuse_merged_rows(path: Path, cells: np.ndarray, separator: str, usual: float) -> None:
    """A cell that spans lines and holds a row's `usual` separators has swallowed that row."""
    for (row, column), cell in np.ndenumerate(cells):
        if "\n" in cell and cell.count(separator) >= usual:
            raise InputError(
                f"{path}, row {row + 1}, column {column + 1}: quotation marks join several lines "
                f"into the cell {cell[:60]!r}. Delete them if stray, or else the line break."
            )


def _find_comments(cells: np.ndarray, separator: str | None) -> set[int]:
    """The numbers of the rows that start with `# `. Where the mark became a cell, it is removed."""
    if separator != WHITESPACE:
        return {number for number, cell in enumerate(cells[:, 0], 1) if cell.startswith("# ")}
    marked = np.flatnonzero(cells[:, 0] == "#")
    cells[marked, 0] = ""
    cells[marked] = np.roll(cells[marked], -1, axis=1)
    return set((marked + 1).tolist())


def _unnamed_columns(path: Path, body: np.ndarray, numbers: np.ndarray) -> dict[str, np.ndarray]:
    filled = body != ""
    widths = filled.shape[1] - filled[:, ::-1].argmax(axis=1)
    usual = Counter(widths).most_common(1)[0][0]
    if (longer := np.flatnonzero(widths > usual)).size:
        at = longer[0]
        raise InputError(
            f"{path}, row {numbers[at]}: {widths[at]} cells, but most rows end after {usual}."
        )
    return dict(zip(numbered_names("column ", usual), body.T[:usual], strict=True))


def _named_columns(
    path: Path, names: list[str], body: np.ndarray, numbers: np.ndarray, notes: list[str]
) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {}
    for at, (name, cells) in enumerate(zip(names, body.T, strict=True)):
        filled = np.flatnonzero(cells != "")
        if name in columns:
            raise InputError(f"{path} has two columns called {name!r}; rename one.")
        if name:
            columns[name] = cells
        elif at == 0 and len(set(cells[filled])) == len(cells):
            notes.append("The first column has no name, and is taken for row labels.")
        elif filled.size:
            raise InputError(
                f"{path}, row {numbers[filled[0]]}: {cells[filled[0]]!r} is in column {at + 1}, "
                "which has no name in the header. Is there a stray separator, or a name missing?"
            )
    return columns
