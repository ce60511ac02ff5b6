from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from recsys.data import DataError, prepare
from recsys.data.features.times import read_times
from recsys.data.schema import Schema
from tests.data.click_log import as_csv, custom, whole

MOMENT = 1_700_000_000_123_000_000  # Tuesday, 2023-11-14 22:13:20.123 UTC.


@pytest.mark.parametrize(
    ("column", "unit", "expected"),
    [
        ([1_700_000_000_123], "ms", MOMENT),
        ([MOMENT + 1], "ns", MOMENT + 1),
        ([str(MOMENT + 1)], "ns", MOMENT + 1),
        ([1_700_000_000.123], "s", MOMENT),
        ([1_700_000_000_123.0], "ms", MOMENT),
        ([Decimal("1700000000.123")], "s", MOMENT),
        ([" 1700000000123000.0 ", "1.700000000123E15", "2023-11-14 22:13:20.123"], "us", MOMENT),
        (
            ["2023-11-14T22:13:20.123Z", "2023-11-15T03:43:20.123+05:30", "2023-11-14 22:13:20.123 UTC"],
            "s",
            MOMENT,
        ),
        (["2023-11-14 14:13:20.123 -0800", "2023-11-14 23:13:20.123000+01"], "s", MOMENT),
        (pa.array([MOMENT // 1000], pa.timestamp("us", "Asia/Tokyo")), "s", MOMENT),
        ([date(1970, 1, 2)], "s", 86_400 * 10**9),
        (["1970-01-02", "1970-01-02 00:00", "86400"], "s", 86_400 * 10**9),
        ([-1.5], "s", -1_500_000_000),
    ],
)
def test_a_time_is_exact_however_it_is_written(column, unit, expected):
    assert read_times(pa.array(column), Schema("", (), (), time="t", time_unit=unit)).tolist() == [
        expected
    ] * len(column)


@pytest.mark.parametrize(
    "value", [None, "soon", "01/02/2024", "2024-02-30", "9999-01-01", 1_700_000_000_123, "1e30"]
)
def test_a_bad_time_names_its_file_line_and_column(tmp_path, value):
    log = [{"clicked": 1, "item": 1, "t": value if at == 3 else at} for at in range(9)]
    with pytest.raises(DataError, match=r"log\.csv, line 5: column 't' holds .*, which is not a time"):
        prepare(custom(tmp_path / "log.csv", as_csv(log), lists=[], time="t"))


def test_a_float_that_has_lost_digits_is_refused():
    with pytest.raises(DataError, match="not an exact time"):
        read_times(pa.array([1.7e9], pa.float32()), Schema("", (), (), time="t"))


def split(tmp_path, times, **settings):
    log = [{"clicked": at % 2, "item": at, "t": time, "w": time % 1000} for at, time in enumerate(times)]
    return prepare(
        custom(tmp_path / "log.csv", as_csv(log), lists=[], time="t", weight="w", split="time", **settings)
    )


def test_the_time_gives_its_hour_and_weekday_and_is_no_feature_itself(tmp_path):
    times = [MOMENT // 10**9 + hours * 3600 for hours in (0, 2, 121, 122)]
    batch = whole(split(tmp_path, times, valid_fraction=0, test_fraction=0).train)
    assert batch.sparse.keys == ("item", "t_hour", "t_weekday")
    assert (batch.sparse.values.reshape(3, 4)[1:] - 1).tolist() == [[22, 0, 23, 0], [1, 2, 6, 0]]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([9, 3, 8, 0, 1, 2, 7, 4, 5, 6], [[3, 0, 1, 2, 7, 4, 5, 6], [8], [9]]),
        ([1, 1, 1, 1, 2, 2, 2, 3, 3, 3], [[1, 1, 1, 1], [2, 2, 2], [3, 3, 3]]),
        ([1, 2, 3, 3, 3, 3, 3, 3, 3, 3], [[1], [2], [3] * 8]),
    ],
)
def test_a_split_by_time_keeps_equal_times_together(tmp_path, times, expected):
    data = split(tmp_path, [MOMENT // 1000 * 1000 + time for time in times], time_unit="ns")
    assert [whole(own).weights.tolist() for own in (data.train, data.valid, data.test)] == expected
    assert data.fingerprint["train_rows"] == len(expected[0])


def test_two_times_make_two_splits_but_not_three(tmp_path):
    assert len(split(tmp_path, [1, 2] * 5, valid_fraction=0).test) == 5
    with pytest.raises(DataError, match="too few distinct values"):
        split(tmp_path, [1, 2] * 5)
