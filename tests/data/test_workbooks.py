"""A workbook is read as a spreadsheet shows it."""

import zipfile

import openpyxl
import pytest

from jaxgp import InputError
from jaxgp.data import read_table


@pytest.fixture
def path(tmp_path):
    return tmp_path / "book.xlsx"


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_the_first_visible_sheet_is_read_with_a_merged_value_in_each_of_its_rows(path):
    trial = [["Trial"], ["field", "yield"], ["North", 1], [None, 2], ["South", 3], [None, 4]]
    book = workbook(Lists=[["code", "rate"], [3, 1.5]], Trial=trial)
    book["Lists"].sheet_state = "hidden"
    for cells in ("A1:B1", "A3:A4", "A5:A6"):
        book["Trial"].merge_cells(cells)
    book.save(path)
    data = read_table(path)
    assert data.features == ("field=North", "field=South")
    assert (data.x[:, 0].tolist(), data.y.tolist()) == ([1, 1, 0, 0], [1, 2, 3, 4])
    assert read_table(path, sheet="lists").y.tolist() == [1.5]


@pytest.mark.parametrize(
    ("saved", "pending", "expected"),
    [
        ("><f>A2*2</f><v/>", True, None),
        ("><f>A2*2</f>", False, None),
        ("><f>A2*2</f><v>0</v>", True, None),
        ("><f>A2*2</f><v>0</v>", False, [0, 5]),
        ("><f>A2*2</f><v>2</v>", True, [2, 5]),
        (' t="str"><f>""</f><v></v>', False, [5]),
    ],
)
def test_a_formula_gives_its_saved_result_and_is_refused_without_one(
    path, saved, pending, expected
):
    book = workbook(Notes=[["=1+1"]], Data=[["a", "b"], [1, 77], [2, 5]])
    book.calculation.fullCalcOnLoad = pending
    book.save(draft := path.with_name("draft.xlsx"))
    with zipfile.ZipFile(draft) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).decode().replace(' t="n"><v>77</v>', saved))
    if expected is None:
        with pytest.raises(InputError, match="sheet 'Data': the formula in B2 was never calc"):
            read_table(path, strict=False)
    else:
        assert read_table(path, strict=False).y.tolist() == expected
