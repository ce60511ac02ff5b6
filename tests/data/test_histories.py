"""Histories and rates, beside a reference that looks at every pair of rows."""

import math
import random
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from recsys.data import DataError, DatasetConfig, DataWarning, FeatureEncoder, prepare, read_batches
from tests.data.click_log import shown, whole

START = 1_700_000_000
CLICKED = {"of": "item", "by": "user", "where": "click"}
KINDS = {"seconds": "log_regression"}


def configure(folder, train, valid=None, test=None, **settings):
    folder.mkdir(exist_ok=True)
    for key, rows in (("path", train), ("valid_path", valid), ("test_path", test)):
        if rows is not None:
            pa.parquet.write_table(pa.Table.from_pylist(rows), folder / f"{key}.parquet")
            settings[key] = str(folder / f"{key}.parquet")
    defaults = {"labels": ["click"], "time": "time", "encoding": "hash", "histories": {"clicked": CLICKED}}
    defaults |= {"valid_fraction": 0, "test_fraction": 0, "lag_seconds": 0, "grow": False}
    return DatasetConfig(name="custom", **defaults | settings)


def clicks(**times):
    return [{"user": "u", "item": item, "time": START + time, "click": 1} for item, time in times.items()]


def bags(batch, name):
    at = batch.sparse.keys.index(name) * len(batch)
    offsets = batch.sparse.offsets[at : at + len(batch) + 1].tolist()
    return [batch.sparse.values[start:stop].tolist() for start, stop in pairwise(offsets)]


def spelled(batch, encoder):
    """Each row's history, as a word of its items' letters."""
    letters = encoder.encode(pa.table({"user": ["u"] * 5, "item": list("abcde"), "time": ["2024-01-01"] * 5}))
    names = {row: letter for (row,), letter in zip(bags(letters, "item"), "abcde", strict=True)}
    return ["".join(names[row] for row in bag) for bag in bags(batch, "clicked")]


def scored(rows, encoder, *, labels):
    (batch,) = read_batches(
        rows if isinstance(rows, dict) else pa.Table.from_pylist(rows), encoder, labels=labels
    )
    return batch


def test_a_history_goes_by_time_and_not_by_the_order_of_the_file(tmp_path):
    data = prepare(configure(tmp_path, clicks(a=50, b=10, c=30)))
    assert spelled(whole(data.train), data.encoder) == ["bc", "", "b"]
    assert [vars(own) for own in data.encoder.sequences] == [
        {"name": "clicked", "query": "item", "extras": ("clicked_age",)}
    ]
    assert data.encoder.sources["clicked"] == (
        ("clicked_length",),
        ("clicked", "clicked_length_bucket", "clicked_age"),
    )


def test_a_held_out_click_is_in_no_training_row(tmp_path):
    data = prepare(configure(tmp_path, clicks(a=1, b=2, c=3), split="time", test_fraction=0.3))
    assert [spelled(whole(own), data.encoder) for own in (data.train, data.test)] == [["", "a"], ["ab"]]
    data = prepare(configure(tmp_path, clicks(a=1, b=2, d=4), test=clicks(c=3, e=5)))
    assert spelled(whole(data.train), data.encoder) == ["", "a", "ab"]
    assert spelled(whole(data.test), data.encoder) == ["ab", "abcd"]


def test_the_newest_events_are_kept_in_training_and_in_prediction(tmp_path):
    histories = {"clicked": CLICKED | {"length": 2}}
    data = prepare(configure(tmp_path, clicks(a=1, b=2, c=3, d=4, e=5), histories=histories))
    encoder = data.encoder
    assert spelled(whole(data.train), encoder) == ["", "a", "ab", "bc", "cd"]
    request = {"user": ["u", "new", None], "item": ["a"] * 3, "time": [START + 9] * 3}
    assert spelled(stored := scored(request, encoder, labels=False), encoder) == ["de", "", ""]
    lists = {"clicked": [list("abcd"), ["e", None], []]}
    assert spelled(brought := scored(request | lists, encoder, labels=False), encoder) == ["cd", "e", ""]
    mixed = request | {"user": ["u"] * 3, "clicked": [None, ["a"], []]}
    assert spelled(scored(mixed, encoder, labels=False), encoder) == ["de", "a", ""]
    assert bags(brought, "clicked_age") == [[0, 0], [0], []]
    aged = scored(
        request | {"clicked": ["e|a|d", "", ""], "clicked_age": ["4|8|5", "", ""]}, encoder, labels=False
    )
    assert features(aged) == features(stored)
    with pytest.raises(DataError, match=r"row 1: column 'clicked_age' .* one number for each id"):
        scored(request | lists | {"clicked_age": [[1], None, None]}, encoder, labels=False)
    with pytest.raises(DataError, match="'clicked_age' needs the column 'clicked'"):
        scored(request | {"clicked_age": [[1]] * 3}, encoder, labels=False)


def test_times_a_nanosecond_apart_are_in_order_and_equal_ones_do_not_see_each_other(tmp_path):
    log = [row | {"time": START * 10**9 + row["time"] - START} for row in clicks(a=1, b=0, c=1, d=2)]
    data = prepare(configure(tmp_path, log, time_unit="ns"))
    assert ["".join(sorted(own)) for own in spelled(whole(data.train), data.encoder)] == ["b", "", "b", "abc"]


def test_a_condition_that_is_no_label_is_no_feature_either(tmp_path):
    log = [row | {"bought": at % 2} for at, row in enumerate(clicks(a=1, b=2, c=3))]
    config = configure(
        tmp_path, log, labels=[], label="click", histories={"clicked": CLICKED | {"where": "bought"}}
    )
    data = prepare(config)
    assert spelled(whole(data.train), data.encoder) == ["", "", "b"]
    assert data.encoder.schema.inputs == ("item", "user", "time")
    assert data.encoder.sequences[0].extras == ("clicked_age", "clicked_click")


def test_a_column_with_a_historys_name_must_be_ignored_by_name(tmp_path):
    log = [row | {"clicked": ["e"]} for row in clicks(a=1, b=2)]
    with pytest.raises(DataError, match="two columns would be called 'clicked'"):
        prepare(configure(tmp_path, log, ignore_others=True))
    data = prepare(configure(tmp_path, log, ignore=["clicked"]))
    assert spelled(whole(data.train), data.encoder) == ["", "a"]
    assert spelled(scored(log, data.encoder, labels=True), data.encoder) == ["", "a"]
    assert spelled(scored(log, data.encoder, labels=False), data.encoder) == ["e", "e"]


def features(batch):
    """Row by row."""
    return list(zip(batch.dense.tolist(), *(bags(batch, name) for name in batch.sparse.keys), strict=True))


def random_log(draw, rows, first, last):
    return [
        {
            "user": draw.choice(["u", "u", "u", "v", "w", None]),
            "item": draw.choice([*range(12), None]),
            "time": START + draw.randint(first, last),
            "click": draw.choice([0, 1, 1, None]),
            "seconds": draw.choice([None, 0.0, 2.5, 40.0, 9000.0]),
            "number": 0.5 + draw.getrandbits(23) / 2**22,
        }
        for _ in range(rows)
    ]


def random_settings(draw, folder):
    pa.parquet.write_table(
        pa.table({"item": range(10), "maker": [*"xyz" * 3, None]}), folder / "items.parquet"
    )
    history = CLICKED | {"length": draw.choice([1, 3, 50]), "lag_seconds": draw.choice([0, 2])}
    return {
        "labels": ["click", "seconds"],
        "weight": "number",  # By which a test knows a row again.
        "side_tables": {"items": {"path": str(folder / "items.parquet"), "key": "item"}},
        "histories": {"clicked": history | {"where": draw.choice(["click", None]), "outcomes": ["seconds"]}},
        "rates": {"pair": {"by": ["user", "maker"], "lag_seconds": draw.choice([0, 1.5, 9])}},
    }


def check(batch, rows, seen, config, encoder):
    """That each row of `batch`, which are among `rows`, has what `seen` gives it."""
    history, rate = config.histories["clicked"], config.rates["pair"]
    tables = {table.name: table for table in encoder.tables}
    ids = encoder.encode(pa.table({"user": ["u"] * 12, "item": range(12), "time": [START] * 12}))
    item_rows, by_number = [row for (row,) in bags(ids, "item")], {row["number"]: row for row in rows}
    lists = list(
        zip(*(bags(batch, name) for name in ("clicked", "clicked_age", "clicked_seconds")), strict=True)
    )

    def bucket(name, value):
        return 0 if value is None else 1 + sum(edge < value for edge in tables[name].keys.tolist())

    def pair(row):
        return row["user"], "xyz"[row["item"] % 3] if row["item"] in range(9) else None

    for at, row in enumerate(by_number[number] for number in batch.weights.tolist()):
        earlier = [own for own in seen if own["time"] < row["time"] - history.lag_seconds]
        events = [
            (
                item_rows[own["item"]],
                bucket("clicked_age", row["time"] - own["time"]),
                bucket("clicked_seconds", own["seconds"]),
            )
            for own in sorted(earlier, key=lambda own: own["time"])
            if own["user"] == row["user"]
            and None not in (own["user"], own["item"])
            and (own["click"] or not history.where)
        ]
        found, newest = list(zip(*lists[at], strict=True)), events[-history.length :]
        assert lists[at][1] == [age for _, age, _ in newest]
        assert all(found.count(event) <= events.count(event) for event in found)
        if len({own["time"] for own in earlier}) == len(earlier):
            assert found == newest

        earlier = [own for own in seen if own["time"] < row["time"] - rate.lag_seconds]
        alike = [own for own in earlier if pair(own) == pair(row) and None not in pair(row)]
        expected = {"clicked_length": len(newest), "pair_count": sum(own["number"] for own in alike)}
        for label, value in (("click", float), ("seconds", math.log1p)):
            (total, count), (overall, every) = (
                sum(
                    (
                        own["number"] * np.array([value(own[label]), 1])
                        for own in some
                        if own[label] is not None
                    ),
                    np.zeros(2),
                )
                for some in (alike, earlier)
            )
            usual = count * overall / (every or 1)
            expected[f"pair_{label}"] = (
                math.log((total + 1) / (count - total + 1) / (usual + 1) * (count - usual + 1))
                if label == "click"
                else (total - usual) / (count + 4)
            )
        logs = batch.dense[at].numpy() * encoder.scaling.scale + encoder.scaling.mean
        values = dict(zip(encoder.dense_keys, np.sign(logs) * np.expm1(abs(logs)), strict=True))
        assert values == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_every_way_to_a_batch_gives_what_the_reference_does(tmp_path, seed):
    draw = random.Random(seed)
    settings, span = random_settings(draw, tmp_path), draw.choice([15, 400]) if seed else 10**6
    # Held-out files that follow the training rows, begin at their last time, or lie among them.
    step = [span + 1, span, 0][seed % 3]
    train, valid, test = (random_log(draw, 50, at * step, at * step + span) for at in range(3))
    if seed < 3:
        config = configure(tmp_path, train, valid, test, **settings)
    else:
        split = {"split": ["time", "random"][seed % 2], "valid_fraction": 0.3}
        config = configure(tmp_path, train + valid, None, test, **settings, **split)
    data = prepare(config, kinds=KINDS)
    data.encoder.save(tmp_path)
    encoder, log, seen = FeatureEncoder.load(tmp_path), train + valid + test, []
    for split in (data.train, data.valid, data.test):
        batch = whole(split)
        seen += [row for row in log if row["number"] in batch.weights.tolist()]
        check(batch, log, seen, config, encoder)
    assert len(seen) == len(log)

    assert features(scored(test[::-1], encoder, labels=True)) == features(whole(data.test))[::-1]
    if config.valid_path:
        assert features(scored(valid, encoder, labels=True)) == features(whole(data.valid))
    check(scored(log, encoder, labels=True), log, log, config, encoder)
    resumed = prepare(replace(config, cache_dir=str(tmp_path / "other")), encoder=encoder)
    assert resumed.fingerprint == data.fingerprint
    assert features(whole(resumed.test)) == features(whole(data.test))

    end = max(row["time"] for row in log) - START
    later = random_log(draw, 30, end + 1, end + 12)
    check(scored(later, encoder, labels=True), later, log + later, config, encoder)
    predicted = replace(
        scored(later, encoder, labels=False), weights=scored(later, encoder, labels=True).weights
    )
    check(predicted, later, log, config, encoder)

    next_day = configure(tmp_path / "next", later, **settings)
    continued = prepare(next_day, encoder=encoder, add_counts=True)
    check(whole(continued.train), later, log + later, config, encoder)
    resumed = prepare(next_day, encoder=continued.encoder)
    assert (resumed.fingerprint, features(whole(resumed.train))) == (
        continued.fingerprint,
        features(whole(continued.train)),
    )
    last = random_log(draw, 10, end + 13, end + 15)
    check(scored(last, continued.encoder, labels=True), last, log + later + last, config, encoder)


@pytest.mark.parametrize("split", ["time", "random"])
def test_a_rows_labels_reach_no_feature_of_it_or_of_any_row_up_to_its_time(tmp_path, split):
    draw = random.Random(1)
    settings = random_settings(draw, tmp_path) | {
        "encoding": "vocabulary",
        "split": split,
        "test_fraction": 0.2,
    }
    settings |= {"histories": {"clicked": CLICKED}, "rates": {"item": {"by": "item"}, "user": {"by": "user"}}}
    log = random_log(draw, 80, 0, 20)
    # Its item is seen once: a click must not earn it a row of the table.
    log[0] |= {"user": "u", "item": 99, "time": START + 8, "click": 0, "seconds": 1.0}
    times = {row["number"]: row["time"] for row in log}

    def by_row(rows):
        data = prepare(configure(tmp_path, rows, **settings), kinds=KINDS)
        batches = [whole(data.train), whole(data.test)]
        found = [dict(zip(own.weights.tolist(), features(own), strict=True)) for own in batches]
        return found[0] | found[1], scored(rows, data.encoder, labels=False)

    (before, predicted_before) = by_row(log)
    (after, predicted_after) = by_row([log[0] | {"click": 1, "seconds": 12345.678}, *log[1:]])
    changed = [times[number] for number in times if before[number] != after[number]]
    assert min(changed) > log[0]["time"]
    pairs = zip(log, features(predicted_before), features(predicted_after), strict=True)
    assert all(one == other for row, one, other in pairs if row["time"] <= log[0]["time"])


def counts(batch, encoder):
    at = encoder.dense_keys.index("user_count")
    return (
        np.expm1(batch.dense[:, at].numpy() * encoder.scaling.scale[at] + encoder.scaling.mean[at])
        .round()
        .tolist()
    )


def test_a_late_row_costs_nothing_that_is_stored_and_a_repeated_one_counts_once(tmp_path):
    log = [{"user": "u", "item": at, "time": START + at, "click": 1} for at in range(60)]
    settings = {"histories": {"clicked": CLICKED | {"length": 5}}, "rates": {"user": {"by": "user"}}}
    first = prepare(configure(tmp_path, log[:30], test=log[30:40], **settings)).encoder

    def go_on(rows):
        config = configure(tmp_path / "next", rows, **settings)
        data = prepare(config, encoder=first, add_counts=True)
        found = counts(whole(data.train), first)
        assert counts(scored(rows, first, labels=True), first) == found
        assert counts(whole(prepare(config, encoder=data.encoder).train), first) == found
        tomorrow = scored([log[0] | {"time": START + 99}], data.encoder, labels=False)
        assert bags(tomorrow, "clicked") == [
            [row for (row,) in bags(scored(log[-5:], first, labels=False), "item")]
        ]
        return found, *counts(tomorrow, first)

    assert go_on([log[0] | {"time": START - 9}, *log[40:]]) == ([0, *range(41, 61)], 61)
    assert go_on(log[30:]) == ([*range(30, 60)], 60)
    assert go_on(log) == ([*range(60)], 60)
    # The first rows lie within a stored total, which they do not see.
    assert go_on(log[27:]) == ([0, 1, 29, *range(30, 60)], 60)
    late = [row | {"item": 99} for row in log[5:25]]
    assert go_on(late + log[35:])[1] == 80


def test_times_in_another_unit_than_the_runs_are_refused(tmp_path):
    log = clicks(a=1, b=2)
    with pytest.warns(DataWarning) as caught:
        prepare(configure(tmp_path, log, time_unit="ms"))
    assert any("check dataset.time_unit" in str(own.message) for own in caught)
    config = configure(tmp_path, [row | {"time": row["time"] * 1000} for row in log], time_unit="ms")
    data = prepare(config)
    assert "time_unit" not in shown(config)
    for labels in (False, True):
        with pytest.raises(DataError, match=r"a time of 1970-01-20.*dataset\.time_unit was ms"):
            scored(log, data.encoder, labels=labels)


def test_what_is_stored_does_not_grow_with_the_log(tmp_path):
    log = [{"user": at % 3, "item": at, "time": at, "click": 1} for at in range(3000)]
    settings = {"histories": {"clicked": CLICKED | {"length": 4}}, "rates": {"user": {"by": "user"}}}
    timelines = prepare(configure(tmp_path, log, **settings)).encoder.event_log.timelines
    # Each key's share, and the one event at the very end.
    assert {name: len(own.times) for name, own in timelines.items()} == {"clicked": 13, "user": 4, "": 2}


def test_of_equal_events_those_of_the_latest_split_are_stored_whatever_their_order(tmp_path):
    log = [row | {"price": at + 0.5} for at, row in enumerate(clicks(a=1) * 100 + clicks(b=9))]
    splits = {"split": "random", "valid_fraction": 0.2, "test_fraction": 0.2, "lag_seconds": None}
    data = prepare(configure(tmp_path, log, histories={"clicked": CLICKED | {"length": 9}}, **splits))
    assert data.encoder.event_log.timelines["clicked"].eras[:8].tolist() == [3] * 8


def test_a_log_with_no_event_has_empty_histories(tmp_path):
    data = prepare(configure(tmp_path, [row | {"click": 0} for row in clicks(a=1, b=2)]))
    data.encoder.save(tmp_path)
    encoder = FeatureEncoder.load(tmp_path)
    assert spelled(whole(data.train), encoder) == ["", ""]
    assert spelled(scored(clicks(c=3, d=4), encoder, labels=True), encoder) == ["", "c"]
    assert len(scored({"user": [], "item": [], "time": [], "click": []}, encoder, labels=True)) == 0


def test_predicting_needs_no_engine(tmp_path, monkeypatch):
    encoder = prepare(configure(tmp_path, clicks(a=1, b=2), rates={"item": {"by": "item"}})).encoder
    monkeypatch.setitem(sys.modules, "duckdb", None)
    assert spelled(scored(clicks(c=3, d=4), encoder, labels=False), encoder) == ["ab", "ab"]
    with pytest.raises(ImportError):
        scored(clicks(c=3), encoder, labels=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": None}, "dataset.histories needs dataset.time"),
        ({"histories": {"clicked": {"of": "item"}}}, "clicked.by must be a column"),
        ({"histories": {"clicked": CLICKED | {"lag_seconds": -1}}}, "lag_seconds must be from 0"),
        ({"histories": {"clicked": CLICKED | {"length": 0}}}, "length must be from 1"),
        ({"histories": {"clicked": CLICKED | {"by": "who"}}}, "clicked.by names 'who'"),
        (
            {"histories": {"clicked": CLICKED | {"of": "click"}}},
            "in both dataset.labels and dataset.histories",
        ),
        ({"histories": {"User": CLICKED}}, "two columns would be called 'User'"),
        ({"time": "click"}, "is a label, so it cannot be dataset.time"),
        ({"rates": {"own": {"by": "click"}}}, "own.by needs single ids"),
        ({"rates": {"own": {"by": "user", "of": "item"}}}, "'item', which is not a label"),
        ({"rates": {"clicked": {"by": "user"}}}, "both have 'clicked'"),
    ],
)
def test_settings_that_cannot_hold_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        prepare(configure(tmp_path, clicks(a=1, b=2), **settings))
