from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import streamidx
from streamidx.errors import OptionError
from streamidx.search import conditions

TIMESTAMPS = [datetime(2015, 2, 21, 23, 59), datetime(2015, 2, 22), datetime(2015, 2, 22, 23, 30), None]
COLUMNS = {
    "count": [9, 10, 2**53 + 1, None],
    "digits": ["9", " 10 ", "9007199254740993", ""],
    "price": ["1.5", "10", "-2e1", ""],
    "single": pa.array([0.1, 0.2, float("nan"), None], pa.float32()),
    "money": [Decimal("0.70"), Decimal("19.99"), Decimal("20.00"), None],
    "parcel": ["9400111899223197428490", "9400111899223197428491", "9.40011189922319742849e21", "NaN"],
    "wide": [Decimal(10**25), Decimal(10**25 + 1), Decimal(10**25 - 1), None],
    "boolean": ["True", "FALSE", "true", ""],
    "zip": ["007", "7", "x7", ""],
    "First Name": ["Stan", "Kyle & Ike", "a=b", None],
    "flag": [True, False, True, None],
    "timestamp": pa.array(TIMESTAMPS, pa.timestamp("ns")),
    "zoned": pa.array(
        [timestamp and timestamp.replace(tzinfo=UTC) for timestamp in TIMESTAMPS], pa.timestamp("s", "+01:00")
    ),
    "day": [date(2015, 2, 21), date(2015, 2, 22), date(2015, 2, 23), None],
    "written": ["2015-02-21", "2015-02-22 23:30:00 -0800", "2015-02-23T00:00:00.123456789Z", ""],
    "european": ["24-02-2015 11:35"] * 4,
    "tags": [["a"], [], [], None],
}


@pytest.fixture
def filter_rows(build_index):
    index = build_index(["fox"] * 4, COLUMNS)
    return lambda where: [hit.row for hit in index.search("fox", where=where)]


def test_cells_compare_as_numbers_dates_or_text(filter_rows):
    expected = {
        "count>9": [1, 2],
        "count <= 9.5": [0],
        "count != 9007199254740992": [0, 1, 2],
        "count < 1e30": [0, 1, 2],
        "digits >= 10": [1, 2],
        "digits > '9'": [1, 2],
        "digits = 9007199254740992": [],
        "price < 2": [0, 2],
        "single = 0.1": [0],
        "single != 0.1": [1],
        "money <= 19.99": [0, 1],
        "parcel = 9400111899223197428490": [0, 2],
        "parcel != 9400111899223197428490": [1],
        "parcel > 9400111899223197428490": [1],
        "wide >= 1e25": [0, 1],
        "boolean = TRUE": [0, 2],
        "boolean != true": [1],
        "boolean = 'True'": [0],
        "european = '24-02-2015 11:35'": [0, 1, 2, 3],
        "zip = '007'": [0],
        "zip = ''": [3],
        "first name == Kyle & Ike": [1],
        "First Name = a=b": [2],
        '"First Name" != "Stan"': [1, 2],
        "flag = True": [0, 2],
        "timestamp = 2015-02-22": [1, 2],
        "timestamp <= 2015-02-22": [0, 1, 2],
        "timestamp > 2015-02-22": [],
        "timestamp > 2015-02-22 00:00": [2],
        "zoned = 2015-02-22": [0, 1],
        "zoned >= 2015-02-22T02:00+02:00": [1, 2],
        "day != 2015-02-22": [0, 2],
        "written = '2015-02-22'": [1],
        "written > 2015-02-22T23:45": [2],
    }
    assert {where: filter_rows(where) for where in expected} == expected


def test_dates_that_cannot_be_misread_may_be_spelled_in_any_way(build_index):
    spellings = [
        "2024-09-07",
        "2024/09/07",
        "2024/9/7 8:05",
        "2024.09.07",
        "2024-9-7",
        "7 September 2024",
        "07-SEP-2024 18:00:01",
        "Sept. 7th, 2024",
        "sep 7 2024, 23:59",
    ]
    index = build_index(["fox"] * 11, {"day": [*spellings, "17 Sep 2024", "2024/7/9"]})

    def filter_rows(where):
        return [hit.row for hit in index.search("fox", 11, where=where)]

    for value in [spelling for spelling in spellings if ":" not in spelling]:
        assert filter_rows(f"day = {value}") == list(range(9))
    assert filter_rows("day > 7 Sep 2024") == [9]
    assert filter_rows("day < 2024/9/7 8:06") == [0, 1, 2, 3, 4, 5, 7, 10]
    assert filter_rows("day = '2024.09.07'") == [3]
    with pytest.raises(OptionError, match="not a date"):
        filter_rows("day = 31 Sep 2024")


def test_conditions_and_expressions_must_all_hold(filter_rows):
    assert filter_rows(["count > 9", "flag = true"]) == [2]
    assert filter_rows(pc.field("zip").isin(["7", "x7"])) == [1, 2]
    assert filter_rows([pc.field("count") > 9, "price > 0"]) == [1]


def test_what_cannot_be_compared_is_an_error(filter_rows):
    for where, message in [
        ("european >= 2015-02-22", "24-02-2015 11:35.*date_format="),
        ("european >= 22-02-2015", "only numbers and dates"),
        ("zip > 5", "'x7', which is not a number"),
        ("zip = 7", "in quotes"),
        ("count = many", "holds numbers"),
        ("day = 2015-02-30", "is not a date"),
        ("day > 2015", "is not a date"),
        ("timestamp > 2015-02-22T00:00Z", "time zone"),
        ("flag = maybe", "true and false"),
        ("tags = a", "cannot be compared"),
        ("size > 1", "no kept column 'size'"),
        ("count => 1", "is not a column, one of"),
        ("count", "is not a column, one of"),
        ("zip != ", "has no value"),
        ("zip = x7 and count > 1", "list to where="),
        ("zip=x7 Count=1", "list to where="),
        ("zip = '7' or 'x7'", "one condition"),
        ("written = 01/02/2015", "day or the month first"),
        ("european != 24-02-2015 11:35", "day or the month first"),
        (pc.field("size") > 1, "cannot be applied"),
        (pc.field("count"), "cannot be applied"),
    ]:
        with pytest.raises(OptionError, match=message):
            filter_rows(where)


@pytest.fixture
def flights(build_index):
    columns = {
        "id": ["007", "7", "2024-01-01", "x"],
        "airline": ["Delta", "United", "Air, Inc", None],
        "time in hours": [1, 2, 3, None],
        "day": ["1 May 2024", "2024-05-02", "May 3, 2024", ""],
    }
    table = pa.table({"text": ["flight"] * 4, **columns})
    return streamidx.build(table, build_index(["other"]).path.parent / "flights", keep=list(columns)[1:])


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("airline in Delta,United", [0, 1]),
        ("Airline IN ('Air, Inc', Delta)", [0, 2]),
        ("airline not in Delta", [1, 2]),
        ("time in hours in [1, 3.0]", [0, 2]),
        ("time in hours > 1", [1, 2]),
        ("day in 2024-05-01, 3 May 2024", [0, 2]),
        ("id = 7", [1]),
        ("id != 2024-01-01", [0, 1, 3]),
        ("id in 007,2024-01-01,absent", [0, 2]),
        (pc.field("id") == "x", [3]),
    ],
)
def test_lists_of_values_and_ids(flights, where, expected):
    assert [hit.row for hit in flights.search("flight", where=where)] == expected


def test_a_filter_that_passes_nothing_shows_some_values(flights, caplog):
    with caplog.at_level("INFO"):
        assert flights.search("flight", where=["airline = delta", "time in hours > 0"]) == []
    assert "Some values of airline are 'Delta', 'United', 'Air, Inc'." in caplog.text and "hours" not in caplog.text


def test_dates_held_as_text_are_parsed_once(flights, monkeypatch):
    assert len(flights.search("flight", where="day >= 2024-05-02")) == 2
    monkeypatch.setattr(conditions, "_parse_timestamps", None)
    assert len(flights.search("flight", where="day < 2024-05-02")) == 1
