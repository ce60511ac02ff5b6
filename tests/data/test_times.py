from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from recsys.data import DataError, prepare, read_batches
from recsys.data.parse.times import read_times
from recsys.data.schema import Schema
from tests.data.click_log import as_csv, contents, custom, whole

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
    "value",
    [
        None,
        "soon",
        "01/02/2024",
        "2024-02-30",
        "9999-01-01",
        17_000_000_001,
        "1e30",
        "now",
        "1 May 2024 10:00 EST",
        "May 2024",
    ],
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


HOURS = [datetime(2023, 11, 9, 13, 5, tzinfo=UTC) + timedelta(hours=7 * at) for at in range(40)]


def timed(tmp_path, times, **settings):
    log = [{"clicked": at % 2, "item": at % 3, "t": time} for at, time in enumerate(times)]
    return prepare(custom(tmp_path / "log.csv", as_csv(log), lists=[], time="t", **settings))


def times_of(encoder, values):
    return read_times(pa.array(values), encoder.schema).tolist()


def test_each_number_is_read_by_its_own_size(tmp_path):
    seconds = [int(moment.timestamp()) for moment in HOURS]
    encoder = timed(tmp_path, seconds).encoder
    assert encoder.schema.time_unit == "auto"
    mixed = [time * 1000 ** (at % 4) for at, time in enumerate(seconds)]
    for values in (mixed, list(map(str, mixed)), [f"{time}.0" for time in mixed]):
        assert times_of(encoder, values) == [time * 10**9 for time in seconds]
    first, second = (
        next(read_batches({"item": [1] * 40, "t": times}, encoder, labels=False))
        for times in (seconds, mixed)
    )
    assert contents(first) == contents(second)


def test_a_model_keeps_its_unit_unless_another_is_set(tmp_path):
    encoder = timed(tmp_path, range(40), time_unit="ms").encoder
    for settings, unit in (({}, "ms"), ({"time_unit": "s"}, "s")):
        config = custom(tmp_path / "log.csv", lists=[], time="t", **settings)
        assert prepare(config, encoder=encoder, add_counts=True).encoder.schema.time_unit == unit


@pytest.mark.parametrize(
    ("settings", "features"),
    [({}, ()), ({"time_unit": "s"}, ("hour", "weekday")), ({"time_features": ["hour"]}, ("hour",))],
)
def test_a_small_counter_only_gives_the_order(tmp_path, settings, features):
    assert timed(tmp_path, range(40), **settings).encoder.schema.time_features == features


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y%m%d%H", "%Y%m%d", "%y%m%d%H", "%y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S"),
        *("%d%m%Y", "%y%m%d%H%M", "%m%d%Y%H%M", "%d%m%Y%H%M"),
    ],
)
def test_a_date_that_is_written_as_a_number_needs_its_format(tmp_path, pattern):
    numbers = [int(moment.strftime(pattern)) for moment in HOURS]
    with pytest.raises(DataError, match=rf"give (\S+ or )*{pattern} .*as dataset\.time_format"):
        timed(tmp_path, numbers)
    encoder = timed(tmp_path, numbers, time_format=pattern).encoder
    moments = [datetime.strptime(moment.strftime(pattern), pattern).replace(tzinfo=UTC) for moment in HOURS]
    for values in (numbers, list(map(float, numbers)), moments, [own.isoformat() for own in moments]):
        assert times_of(encoder, values) == [int(moment.timestamp()) * 10**9 for moment in moments]
    assert encoder.schema.time_features == ("hour", "weekday")
    with pytest.raises(DataError, match=r"which is dataset\.time_format"):
        times_of(encoder, [1_700_000_000])
    encoder = timed(tmp_path, HOURS).encoder
    with pytest.raises(DataError, match="the setting time_format"):
        next(read_batches({"item": [1] * 40, "t": numbers}, encoder, labels=False))


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y/%m/%d %H:%M:%S",
        "%Y-%m-%d %I:%M %p",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%d %b %Y %H:%M:%S.%f",
        "%d-%b-%y %H:%M",
        "%B %d, %Y, %I:%M%p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S %z %Y",
        "%d/%b/%Y:%H:%M:%S %z",
        "%m/%d/%Y %I:%M %p",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %H:%M",
    ],
)
def test_a_spelling_that_can_mean_one_time_is_read(tmp_path, pattern):
    moments = [HOURS[0] + timedelta(hours=127 * at) for at in range(40)]
    written = [moment.strftime(pattern).replace(" 0", " ") for moment in moments]
    encoder = timed(tmp_path, written).encoder
    expected = [int(moment.timestamp()) * 10**9 for moment in moments]
    assert times_of(encoder, written) == expected == times_of(encoder, expected)
    assert [times_of(encoder, [own])[0] for own in written] == expected
    assert times_of(encoder, ["2100-01-01"]) == [4_102_444_800 * 10**9]


def test_a_spreadsheets_days_are_not_taken_for_a_counter(tmp_path):
    with pytest.raises(DataError, match=r"45245\.5 that look like a spreadsheet's days.*dataset\.time_unit"):
        timed(tmp_path, [45245.5 + at / 4 for at in range(40)])


def test_dates_that_can_be_read_in_two_ways_need_their_format(tmp_path):
    written = [f"11/{at % 12 + 1}/2023 1:05 PM" for at in range(40)]
    with pytest.raises(DataError, match=r"line 2: .*%m/%d/%Y %I:%M %p or %d/%m/%Y %I:%M %p as .*_format"):
        timed(tmp_path, written)
    encoder = timed(tmp_path, written, time_format="%m/%d/%Y %I:%M %p").encoder
    assert times_of(encoder, ["11/15/2023 1:05 PM"]) == [1_700_053_500 * 10**9]
    with pytest.raises(DataError, match="which is no strptime pattern"):
        timed(tmp_path, written, time_format="%Q")
