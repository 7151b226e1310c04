"""Each column is read by its own contents, with a note, or is refused in one message."""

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
    """The columns beside an area and a target, which a gap in either must not affect."""

    def read(options=None, **columns):
        data = read_table(write(**columns, area=AREA, price=AREA), strict=False, **options or {})
        mended = read_table(
            write(**columns, area=["", *AREA[1:]], price=[*AREA[:-1], ""]),
            strict=False,
            **options or {},
        )
        own = [name for name in data.features if name != "area"]
        assert own == [name for name in mended.features if not name.startswith("area")]
        assert_array_equal(mended.x[:, : len(own)], data.x[:-1, : len(own)])
        return data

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
        ("PassengerId", range(900, 900 - 3 * ROWS, -3), "identifiers"),
        ("rownames", range(1, ROWS + 1), "identifiers"),
        ("Id", ["", *range(2, ROWS + 1)], "identifiers"),
        ("Order number", range(1001, 1001 + ROWS), "identifiers"),
        ("postcode", [f"{2100 + 37 * k:05}" for k in range(ROWS)], "identifiers"),
        ("receipt", [f"{392 + 7 * k}-85-{4423 - k}" for k in range(ROWS)], "free text"),
        ("name", WORDS, "free text"),
        ("ticket", [f"{w} {k}" if k % 2 else k * 77 for k, w in enumerate(WORDS)], "free text"),
        ("spare", [""] * ROWS, "no values"),
    ],
)
def test_what_cannot_be_learnt_from_is_left_out(read, name, cells, kind):
    data = read(**{name: cells})
    assert data.features == ("area",)
    assert f"{name!r} is left out: it holds {kind}." in data.notes


def test_what_only_looks_like_an_identifier_is_kept(read):
    count, sweep = range(1, ROWS + 1), range(900, 900 + 250 * ROWS, 250)
    data = read(week=count, paid=count, **{"Reynolds number": sweep, "NO": sweep})
    assert data.features == ("week", "paid", "Reynolds number", "NO", "area")
    assert data.notes[0].startswith("'week' counts the rows, and is read as numbers")
    assert read({"features": ["id"]}, id=count).x[:, 0].tolist() == list(count)


def test_strict_refuses_gaps_and_changes_no_reading(write):
    columns = {"Id": range(ROWS), "day": DAYS, "name": WORDS, "cost": [f"${a}" for a in AREA]}
    path = write(**columns, price=AREA)
    assert read_table(path).features == ("day", "cost")
    assert_array_equal(read_table(path).x, read_table(path, strict=False).x)
    with pytest.raises(InputError, match="row 2, column 'price': the cell is empty"):
        read_table(write(**columns, price=["", *AREA[1:]]))


def test_a_footnote_does_not_change_its_column(write):
    path = write(id=[*range(ROWS), "Source: a survey"], area=[*AREA, ""], price=[*AREA, ""])
    assert read_table(path, strict=False).features == ("area",)


def test_an_exponent_is_not_a_unit(write):
    assert read_table(write(a=["1e3", "2e3"], y=[1, 2])).x.tolist() == [[1000], [2000]]


def test_codes_that_recur_are_labels(read):
    assert read(zip=["02134", "94305"] * 12).features == ("zip=02134", "zip=94305", "area")
    assert "'office' has leading zeros" in read(office=["02134", "94305"] * 12).notes[0]


def test_a_label_may_be_its_column_s_name(read):
    features = read(Weekend=["Weekday", "Weekend"] * 12).features
    assert features == ("Weekend=Weekday", "Weekend=Weekend", "area")


@pytest.mark.parametrize("form", ["{}%", "{} %", "${}", "US$ {}", "{} €", "{}kg", "{} m2", "{} °C"])
@pytest.mark.parametrize("mark", ".,")
def test_numbers_with_one_unit_are_numbers(write, form, mark):
    values = [1234.5, -2.25, 30]
    cells = [form.format(value).replace(".", mark) for value in values]
    data = read_table(write(a=[*cells, 0], y=[0, *cells]))
    assert (data.x[:, 0].tolist(), data.y.tolist()) == ([*values, 0], [0, *values])


def test_a_later_file_may_leave_out_a_unit_but_not_change_it(write):
    layout = read_table(write(cost=["$1", "-$2"], off=["5%", "7%"], y=[1, 2]))._layout

    def encode(cost, off):
        return layout.encode(read_sheet(write(cost=[cost], off=[off]), header=True), None).tolist()

    assert encode("$1,200.50", "6%") == encode(1200.5, "6 %") == [[1200.5, 6]]
    with pytest.raises(InputError, match="'€3' is not a number"):
        encode("€3", "6%")
    with pytest.raises(InputError, match="could be a percentage or a share"):
        encode("$3", 0.06)


def test_a_first_row_of_amounts_dates_and_times_is_not_a_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("2024-01-05,08:30,5%,$1\n2024-01-06,09:00,7%,$2\n")
    assert read_table(path).y.tolist() == [1, 2]


@pytest.mark.parametrize("form", ["%H:%M", "%H:%M:%S", "%I:%M %p"])
def test_a_time_of_day_is_in_hours(read, form):
    times = [datetime.time(hour, 15).strftime(form) for hour in range(ROWS)]
    assert_array_equal(read(opened=times).x[:, 0], np.arange(ROWS) + 0.25)


@pytest.mark.parametrize(("mark", "noted"), [(-200, True), (-1, True), (9999, True), (45, False)])
def test_a_value_that_stands_apart_and_recurs_is_noted(read, mark, noted):
    data = read(sensor=[mark, mark, *AREA[2:]])
    assert any(f"'sensor' is {mark} in rows 2, 3, apart" in note for note in data.notes) == noted
    assert not read(sensor=[mark, *AREA[1:]]).notes


def test_a_few_values_among_which_is_text_are_labels(read):
    features = read(doors=[2, 4, "5more"] * 8).features
    assert features == ("doors=2", "doors=4", "doors=5more", "area")


def test_a_row_of_units_is_passed_over(write):
    data = read_table(write(a=["", 1, 2], b=["", 3, 4], y=["$", 5, 6]), strict=False)
    assert (data.x.tolist(), data.notes) == ([[1, 3], [2, 4]], ("Row 2 is taken for units: '$'.",))


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d-%b-%Y", "%B %d, %Y",
     "%y-%m-%d", "%d-%b-%y", "%b %d, %y", "%Y%m%dT000000",
     "%m/%d/%Y 12:00 AM", "%Y-%m-%dT02:00:00+02:00"],
)  # fmt: skip
def test_dates_in_any_form_are_the_same_points_in_time(read, form):
    assert_allclose(read(day=[day.strftime(form) for day in DAYS]).x[:, 0], years(DAYS), 1e-14)


@pytest.mark.parametrize("form", ["%b-%y", "%b-%Y", "%B %Y", "%m/%Y", "%Y-%m", "%Y %b"])
def test_months_are_points_in_time(read, form):
    months = [datetime.date(1999 + k // 12, k % 12 + 1, 1) for k in range(ROWS)]
    assert_allclose(
        read(month=[day.strftime(form) for day in months]).x[:, 0], years(months), 1e-14
    )


@pytest.mark.parametrize("first", [1925, 1950, 1990, 2020])
def test_years_of_two_digits_stay_together_in_this_file_and_the_next(read, write, first):
    days = [datetime.date(first + 5 * k % ROWS, 1, 13) for k in range(ROWS)]
    days[0] = datetime.date(first + 30, 1, 13)
    data = read({"features": "born", "date_order": "DMY"}, born=[f"{d:%d/%m/%y}" for d in days])
    assert_allclose(data.x[:, 0], years(days), 1e-14)
    later = read_sheet(write(born=[f"{days[0]:%d/%m/%y}"], y=[0]))
    assert data._layout.encode(later, None) == data.x[0]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"21-03-{day:02}" for day in range(5, 5 + ROWS)], "the day or the year first"),
        (sorted(f"{day:%d/%m/%y}" for day in DAYS), "the day or the year first"),
        ([f"{day:%y-%m-%d}" for day in DAYS[1::2] + DAYS[::2]], '"DMY" or "YMD"'),
        ([f"{m}-{day}" for m in ("Jan", "Feb") for day in range(10, 22)], "a day or a year"),
    ],
)
def test_dates_that_the_rows_do_not_settle_are_refused(read, cells, message):
    with pytest.raises(InputError, match=message):
        read(day=cells)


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
    with pytest.raises(InputError, match="'02/13/2024' is not a date in the order DMY"):
        layout.encode(read_sheet(write(day=["01/02/2024", "02/13/2024"], y=[0, 0])), None)


def test_all_of_a_file_s_problems_come_in_one_message(read):
    problems = {
        "day": (["01/02/2024"] * ROWS, "could have the day or the month first; set date_order"),
        "colour": (["red", "Red"] * 12, "differ only in case"),
        "mixed": (["13/02/2024", "02/13/2024"] * 12, "is not a date in the order DMY"),
        "mass": (["50 g", *(f"{area} kg" for area in AREA[1:])], "cells need one unit"),
        "lap": (["59:30", *(f"1:{k:02}:10" for k in range(1, ROWS))], "is not a time of day"),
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
