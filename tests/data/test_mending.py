"""Tables with gaps, names, dates and units are mended with a note, or refused in one message."""

import datetime
import itertools

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxgp import InputError
from jaxgp.data import read_table
from jaxgp.data.tables import read_sheet

ROWS = 24
AREA = [round(50 + 7.125 * (k * 5 % ROWS), 3) for k in range(ROWS)]
DAYS = [datetime.date(2020, 1, 5) + datetime.timedelta(19 * k) for k in range(ROWS)]
WORDS = ["".join(letters) for letters in itertools.permutations("abcd")]


@pytest.fixture
def write(tmp_path):
    def write(**columns):
        rows = [columns, *zip(*columns.values(), strict=True)]
        path = tmp_path / "table.csv"
        path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def read(write):
    """The columns beside an area and a target, in a file that a gap keeps from reading as it is."""

    def read(options=None, **columns):
        path = write(**columns, area=AREA, price=[*AREA[:-1], ""])
        return read_table(path, strict=False, **options or {})

    return read


def years(dates):
    return [1970 + (day - datetime.date(1970, 1, 1)).days / 365.2425 for day in dates]


def test_missing_inputs_are_nan_and_marked_and_rows_without_a_target_go(write):
    path = write(
        a=[1, "", "NA", 4, "?", 6], b=["x", "y", "?", "x", "y", "x"], y=[1, 2, 3, 4, 5, "-"]
    )
    data, nan = read_table(path, strict=False), np.nan
    assert data.features == ("a", "a missing", "b=x", "b=y", "b missing")
    expected = [[1, nan, nan, 4, nan], [0, 1, 1, 0, 1], [1, 0, nan, 1, 0], [0, 1, nan, 0, 1]]
    assert_array_equal(data.x.T, [*expected, [0, 0, 1, 0, 0]])
    assert (data.y.tolist(), data.rows.tolist()) == ([1, 2, 3, 4, 5], [2, 3, 4, 5, 6])
    assert data.notes[:2] == (
        "Left out for lack of a target: row 7.",
        "'a' is missing in rows 3, 4, 6.",
    )


def test_gaps_in_an_array(tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2], [np.nan, 3], [4, np.nan]])
    assert_array_equal(read_table(tmp_path / "a.npy", strict=False).x, [[1, 0], [np.nan, 1]])


def test_signs_are_classes_and_not_gaps(write):
    data = read_table(write(a=[1, "", 3], y="+-+"), strict=False, classification=True)
    assert (data.classes, data.y.tolist()) == (("+", "-"), [0, 1, 0])


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("PassengerId", range(900, 900 - 3 * ROWS, -3), "serial numbers"),
        ("rownames", range(1, ROWS + 1), "serial numbers"),
        ("name", WORDS, "free text"),
        ("ticket", [f"{w} {k}" if k % 2 else k * 77 for k, w in enumerate(WORDS)], "free text"),
        ("spare", [""] * ROWS, "no values"),
    ],
)
def test_what_cannot_be_learnt_from_is_left_out(read, name, cells, kind):
    data = read(**{name: cells})
    assert data.features == ("area",)
    assert f"{name!r} is left out: it holds {kind}." in data.notes


def test_what_only_looks_like_a_serial_number_is_kept(read, write):
    count = range(1, ROWS + 1)
    assert read(week=count, paid=count).features == ("week", "paid", "area")
    assert read({"features": ["id"]}, id=count).features == ("id",)
    path = write(id=count, area=AREA, price=AREA)
    as_it_stands = read_table(path, strict=False)
    assert_array_equal(as_it_stands.x, read_table(path).x)
    assert "'id' is an input" in as_it_stands.notes[0]


def test_a_few_values_among_which_is_text_are_labels(read):
    features = read(doors=[2, 4, "5more"] * 8).features
    assert features == ("doors=2", "doors=4", "doors=5more", "area")


def test_a_row_of_units_is_passed_over(write):
    data = read_table(write(a=["", 1, 2], b=["", 3, 4], y=["$", 5, 6]), strict=False)
    assert (data.x.tolist(), data.notes) == ([[1, 3], [2, 4]], ("Row 2 is taken for units: '$'.",))


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d-%b-%Y", "%B %d, %Y",
     "%Y%m%dT000000", "%m/%d/%Y 12:00 AM", "%Y-%m-%dT02:00:00+02:00"],
)  # fmt: skip
def test_dates_in_any_form_are_the_same_points_in_time(read, form):
    assert_allclose(read(day=[day.strftime(form) for day in DAYS]).x[:, 0], years(DAYS[:-1]), 1e-14)


@given(st.lists(st.dates(datetime.date(1700, 1, 1), datetime.date(2200, 1, 1)), min_size=1))
def test_a_stated_order_gives_any_date(tmp_path_factory, dates):
    path = tmp_path_factory.mktemp("dates") / "table.csv"
    for order, form in (("DMY", "%d/%m/%Y"), ("MDY", "%m/%d/%Y")):
        path.write_text("day,y\n" + "".join(f"{day:{form}},1\n" for day in dates))
        data = read_table(path, strict=False, date_order=order)
        assert_allclose(data.x[:, 0], years(dates), 1e-14)


def test_later_dates_take_the_training_file_s_order(read, write):
    layout = read({"features": "day"}, day=[f"{day:%d/%m/%Y}" for day in DAYS])._layout
    later = layout.encode(read_sheet(write(day=["01/02/2024"], y=[0])), None)
    assert_allclose(later[:, 0], years([datetime.date(2024, 2, 1)]), 1e-14)


def test_all_of_a_file_s_problems_come_in_one_message(read):
    problems = {
        "day": (["01/02/2024"] * ROWS, "could have the day or the month first; set date_order"),
        "mixed": (["13/02/2024", "02/13/2024"] * 12, "has the day first in '13/02/2024'"),
        "colour": (["red", "Red"] * 12, "differ only in case"),
        "share": ([f"{area}%" for area in AREA], "'50.0%' is not a number"),
        "slip": ([1, 2] * 11 + ["l", 2], "'l' is not a number"),
        "when": (["2024-02-30", *map(str, DAYS[1:])], "'2024-02-30' is not a date"),
    }
    with pytest.raises(InputError) as refusal:
        read(**{name: cells for name, (cells, _) in problems.items()})
    lines = str(refusal.value).splitlines()
    for line, (name, (_, problem)) in zip(lines, problems.items(), strict=True):
        assert repr(name) in line
        assert problem in line


def test_a_workbook_reads_like_its_text(tmp_path, write):
    columns = {"day": DAYS, "area": [None, *AREA[1:]], "town": ["Ely", "Rye"] * 12, "price": AREA}
    book = openpyxl.Workbook()
    table, other = book.create_sheet("Sales"), book.create_sheet("Costs")
    for row in (["Sold in 2020"], [], list(columns), *zip(*columns.values(), strict=True)):
        table.append(row)
    for row in (["a", "b"], [1.125, 2]):
        other.append(row)
    book.save(path := tmp_path / "book.xlsx")
    data = read_table(path, strict=False)
    expected = read_table(write(**columns | {"area": ["", *AREA[1:]]}), strict=False)
    assert_array_equal(data.x, expected.x)
    assert_array_equal(data.y, expected.y)
    assert (data.rows[0], data.notes[0]) == (
        4,
        "The sheet 'Sales' is read. Set sheet for another: 'Costs'.",
    )
    commas = read_table(write(a=["1,5"], b=[2]))._layout
    assert commas.encode(read_sheet(path, sheet="costs"), None).tolist() == [[1.125]]
    with pytest.raises(InputError, match="but on 'Sales', 'Costs'"):
        read_table(path, sheet="Other")
