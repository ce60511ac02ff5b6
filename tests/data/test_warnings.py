"""Rows that would mislead a model draw one warning each, and ordinary rows none."""

import random

import pandas as pd
import pytest

from recsys.data import DataError, DatasetConfig, prepare, read_batches
from recsys.data.cache import staging
from tests.data.shop_log import ROWS, as_csv, edited, prepared, saved, with_warnings

DAYS = edited(day=lambda at, row: f"2024-03-0{at % 3 + 1}")


def scoring_warnings(rows, encoder):
    return with_warnings(lambda: list(read_batches(rows, encoder, labels=True)))[1]


def history(at, row):
    earlier = random.Random(at).choices([item for item in range(20) if item != row["item"]], k=2)
    # The row's own item is further back in some lists, so only the last place tells.
    return "|".join(
        map(str, [row["item"] if at % 2 else 20, *earlier, *[row["item"]] * row["y"]][-3 - at % 2 :])
    )


MISLEADING = {
    "column 'size' is read as amounts, though only 1 of": (
        edited(size=lambda at, row: 3.5 if at == 77 else row["item"]),
        {},
    ),
    "column 'time' has values too close together for float32": (
        edited(time=lambda at, row: 1_700_000_000 + at % 20),
        {"dense": ["time"]},
    ),
    "column 'place' has values too close": (edited(place=lambda at, row: 52.5 + at % 20 / 1e7), {}),
    "column 'seen' gives the label away: whether it ends in the row's own 'item'": (
        edited(seen=history),
        {"lists": ["seen"]},
    ),
    "column 'seen' gives the label away: its length": (
        edited(seen=lambda at, row: "a|b" * row["y"]),
        {"lists": ["seen"]},
    ),
    "column 'seen' may hold id:weight pairs": (
        edited(seen=lambda at, row: f"3:{at % 5}|9:1"),
        {"lists": ["seen"]},
    ),
}


@pytest.mark.parametrize("message", MISLEADING)
def test_a_misleading_column_is_named_also_from_a_warm_cache(tmp_path, message):
    rows, settings = MISLEADING[message]
    path = saved(tmp_path / "a.csv", as_csv(rows))
    for _ in range(2):
        (warning,) = with_warnings(lambda: prepared(path, **settings))[1]
        assert message in warning


def test_ordinary_columns_draw_no_warning(tmp_path):
    rows = edited(
        time=lambda at, row: 1_700_000_000 + at * 600,
        count=lambda at, row: float(at % 7),
        views=lambda at, row: float(at % 9),
        seen=lambda at, row: f"{at % 20}|{at % 7}",
    )
    data, warnings = with_warnings(
        lambda: prepared(tmp_path / "a.csv", as_csv(rows), dense=["time"], lists=["seen"])
    )
    assert (warnings, scoring_warnings(tmp_path / "a.csv", data.encoder)) == ([], [])
    assert data.table.count("note: whole numbers with a point are read as ids in 'count', 'views'") == 1


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("settings", [{}, {"min_count": 1}, {"encoding": "hash"}], ids=str)
def test_unknown_ids_are_named_however_few_the_rows(tmp_path, count, settings):
    encoder = prepared(tmp_path / "a.csv", as_csv(DAYS), **settings).encoder
    respelled = as_csv(edited(DAYS[:count], day=lambda at, row: "2024/03/01"))
    for own in (encoder,) if "encoding" in settings else (encoder, encoder.with_merged_counts()):
        (warning,) = scoring_warnings(saved(tmp_path / "new.csv", respelled), own)
        assert "100% of the ids in column 'day' are unknown" in warning
        (warning,) = scoring_warnings(pd.DataFrame(DAYS[:count]).assign(item=77), own)
        assert "column 'item'" in warning
        assert scoring_warnings(pd.DataFrame(DAYS[:count]), own) == []


def test_one_new_id_is_no_news_where_training_had_many_rare_ones(tmp_path):
    rows = edited(user=lambda at, row: f"once{at}" if at % 5 == 0 else row["user"])
    encoder = prepared(tmp_path / "a.csv", as_csv(rows)).encoder
    assert scoring_warnings(pd.DataFrame(ROWS[:1]).assign(user="new"), encoder) == []
    assert len(scoring_warnings(pd.DataFrame(ROWS[:12]).assign(user="new"), encoder)) == 1


def test_a_later_file_of_unknown_ids_is_noticed_once(tmp_path):
    encoder = prepared(tmp_path / "a.csv", as_csv(DAYS)).encoder
    respelled = as_csv(edited(DAYS, day=lambda at, row: "2024/03/01"))
    path = saved(tmp_path / "new", {"0.csv": as_csv(DAYS), "1.csv": respelled, "2.csv": respelled})
    assert len(scoring_warnings(path, encoder)) == 1


@pytest.mark.parametrize("encoding", ["vocabulary", "hash"])
def test_training_on_names_new_ids_and_dropped_columns(tmp_path, encoding):
    encoder = prepared(tmp_path / "a.csv", as_csv(), encoding=encoding).encoder
    later = edited(item=lambda at, row: row["item"] + 100 * (at % 6 > 0), city=lambda at, row: "Oslo")
    dropped, new = with_warnings(lambda: prepared(tmp_path / "b.csv", as_csv(later), encoder=encoder))[1]
    assert "no feature for 'city'" in dropped
    assert "% of the ids in column 'item' are unknown" in new
    assert len(with_warnings(lambda: prepared(tmp_path / "b.csv", encoder=encoder, ignore=["city"]))[1]) == 1


def test_training_on_names_the_settings_that_the_model_overrules(tmp_path):
    path = saved(tmp_path / "a.csv", as_csv())
    encoder = prepared(path).encoder
    settings = {"ignore": ["User"], "dense": ["item", "price"]}
    warnings = with_warnings(lambda: prepared(path, encoder=encoder, **settings))[1]
    assert [warning.partition(",")[0] for warning in warnings] == [
        "dataset.ignore has no effect on 'User'",
        "dataset.dense has no effect on 'item'",
    ]


def test_training_on_counts_the_new_rows_too(tmp_path):
    first = prepared(tmp_path / "a.csv", as_csv(), encoding="hash").encoder
    path = saved(tmp_path / "b.csv", as_csv(edited(item=lambda at, row: row["item"] + 100)))
    before, alone = first.row_counts("item"), prepared(path, encoding="hash").encoder.row_counts("item")
    for _ in range(2):
        both = prepared(path, encoding="hash", encoder=first, add_counts=True).encoder
        assert both.row_counts("item").tolist() == (before + alone).tolist()
    assert (both.row_counts("item") >= 2).sum() == 40
    assert first.row_counts("item").tolist() == before.tolist()


def test_an_input_that_changes_while_it_is_read(tmp_path, monkeypatch):
    path = tmp_path / "a.csv"
    batches = read_batches(path, prepared(path, as_csv()).encoder, labels=True)
    next(batches)
    saved(path, as_csv(ROWS[:50]))
    with pytest.raises(DataError, match=r"a\.csv changed while it was read"):
        list(batches)

    parse_rows = staging.parse_rows
    monkeypatch.setattr(staging, "parse_rows", lambda *given: (path.touch(), parse_rows(*given))[1])
    with pytest.raises(DataError, match=r"a\.csv changed while it was read"):
        prepared(path)


PUBLIC = [
    ("criteo/train.tsv.gz", "criteo/test.tsv.gz", {}),
    ("movielens/train.parquet", "movielens/test.parquet", {"label": "liked", "lists": ["genres"]}),
    ("frappe/train.parquet", "frappe/valid.parquet", {"label": "label"}),
    ("forms/criteo_csv_header_floats.txt", None, {"label": "label"}),
]


@pytest.mark.parametrize(("train", "test", "settings"), PUBLIC)
def test_public_data_draws_no_warning(public_data, train, test, settings):
    paths = {"path": str(public_data / train), "test_path": test and str(public_data / test)}
    config = DatasetConfig(name="custom" if settings else "criteo_small", **paths, **settings)
    data, warnings = with_warnings(lambda: prepare(config))
    assert warnings + scoring_warnings(public_data / (test or train), data.encoder) == []
