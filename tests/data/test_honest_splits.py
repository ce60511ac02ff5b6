"""What held-out rows may see, which columns may be learned from, and what carries over to the next run."""

import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from recsys.config.dataset import NO_GROUP
from recsys.data import DataError, DatasetConfig, locate_rows, prepare, read_batches
from recsys.data.derive import seen_rows
from recsys.data.encode.request import RequestEncoder
from tests.api.logs import DAY, START, coin_flips, plain_log
from tests.data.click_log import whole
from tests.data.test_histories import CLICKED, KINDS, configure, features, random_log, random_settings, scored

RATES = {"time": "at", "rates": {"item": {"by": "item"}}}


def prepared(rows, after=None, test=None, **settings):
    config = DatasetConfig(name="custom", label="y", **locate_rows(rows, test=test), **settings)
    return prepare(config, encoder=after, add_counts=after is not None)


def timed(rows, day=0, days=1):
    return rows.assign(at=START + day * DAY + np.arange(len(rows)) * days * DAY // len(rows))


def rate_values(encoder, name="item_count", day=50, **columns):
    """What a prediction for each of 40 items is given."""
    rows = {"user": [0] * 40, "item": [*range(40)], "at": [START + day * DAY] * 40} | columns
    (batch,), at = read_batches(rows, encoder, labels=False), encoder.dense_keys.index(name)
    logs = batch.dense[:, at].numpy() * encoder.scaling.scale[at] + encoder.scaling.mean[at]
    return np.sign(logs) * np.expm1(abs(logs))


def counts_of(*logs):
    return pytest.approx(np.bincount(pd.concat(logs)["item"], minlength=40), abs=0.01)


@pytest.mark.parametrize("seed", range(6))
def test_a_test_row_has_what_prediction_gives_from_where_the_test_split_begins(tmp_path, seed):
    draw = random.Random(seed)
    settings = random_settings(draw, tmp_path) | {"lag_seconds": None, "dense_buckets": 0}
    settings["histories"] = {"clicked": CLICKED | {"length": draw.choice([2, 50])}}
    settings["rates"] = {"pair": {"by": ["user", "maker"]}, "item": {"by": "item"}}
    log = random_log(draw, 150, 0, span := draw.choice([20, 10**6]))
    later = random_log(draw, 40, span + 1, 2 * span) if seed % 2 else None
    config = configure(tmp_path, log, test=later, **settings, valid_fraction=0.2, test_fraction=0.2)
    data = prepare(config, kinds=KINDS)
    reported, by_number = whole(data.test), {np.float32(row["number"]): row for row in log + (later or [])}
    test = [by_number[number] for number in reported.weights.numpy()]
    before = [row for row in log if row not in test]
    assert max(row["time"] for row in before) < min(row["time"] for row in test)
    deployed = prepare(configure(tmp_path / "before", before, **settings), kinds=KINDS).encoder
    for encoder in (data.encoder, data.encoder.replaced(event_log=deployed.event_log)):
        for labels in (False, True):
            assert features(scored(test, encoder, labels=labels)) == features(reported)
    resumed = prepare(replace(config, cache_dir=str(tmp_path / "other")), encoder=data.encoder)
    assert features(whole(resumed.train)) == features(whole(data.train))


def test_training_rows_see_state_that_is_as_stale_as_the_test_rows():
    rows = pd.DataFrame({"item": 0, "y": np.arange(1000) % 2, "at": START + np.arange(1000)})
    data = prepared(rows, **RATES)
    at, scaling = data.encoder.dense_keys.index("item_count"), data.encoder.scaling
    seen = np.concatenate([whole(own).dense[:, at] for own in (data.train, data.valid, data.test)])
    assert np.expm1(seen * scaling.scale[at] + scaling.mean[at]) == pytest.approx(
        np.arange(1000) // 100 * 100, abs=0.01
    )


@pytest.mark.parametrize(
    ("days", "sizes"),
    [
        ([500], [400, 50, 50]),
        ([250, 250], [250, 125, 125]),
        ([200, 200, 200], [400, 100, 100]),
        ([125] * 4, [250, 125, 125]),
        ([5, 20, 475], [400, 50, 50]),
        ([496, 2, 2], [400, 50, 50]),
    ],
)
def test_a_log_of_few_dates_is_cut_between_them_if_that_leaves_each_split_enough(days, sizes):
    dates = np.repeat(np.arange(len(days)), days)
    rows = plain_log(sum(days)).assign(at=START + DAY * dates, day=dates + 1.0).sample(frac=1, random_state=0)
    data = prepared(rows, **RATES, weight="day")
    train, valid, test = (whole(own).weights for own in (data.train, data.valid, data.test))
    assert [len(train), len(valid), len(test)] == sizes
    assert train.max() <= valid.min() <= valid.max() <= test.min()


def test_a_split_by_time_that_is_asked_for_never_parts_equal_times():
    with pytest.raises(DataError, match=r"too few distinct values.*dataset\.split=auto"):
        prepared(plain_log(500).assign(at=["2024-03-01", "2024-03-02"] * 250), **RATES, split="time")


def test_rows_that_repeat_by_chance_on_a_busy_date_are_held_out_and_its_trained_rows_are_not():
    rows = plain_log(7000).assign(at=START + DAY * np.minimum(np.arange(7000) // 100, 10))
    assert len(prepared(rows, time="at").test) == 700
    assert len(prepared(rows, test=plain_log(1000, 1).assign(at=START + 10 * DAY), time="at").test) == 1000
    with pytest.raises(DataError, match="test rows repeat training rows"):
        prepared(rows, test=rows[-1000:], time="at", valid_fraction=0)


@pytest.mark.parametrize("count", [100, 600])
@pytest.mark.parametrize("time", [0, 946_684_800])
def test_rows_from_a_clock_that_was_never_set_leave_the_others_their_rates(count, time):
    rows = timed(plain_log(), days=10)
    rows.loc[np.arange(count) * 5, "at"] = time
    periods = prepared(rows, **RATES).encoder.event_log.periods
    assert np.diff(periods[1:]) / 1e9 == pytest.approx(DAY, rel=0.1)


def test_a_history_that_is_brought_keeps_its_newest_events_despite_padding_and_unknown_ages():
    histories = {"seen": {"of": "item", "by": "user", "length": 2}}
    encoder = prepared(timed(plain_log(500)), time="at", histories=histories).encoder

    def kept(items, ages):
        rows = {"user": [1], "item": [1], "at": [START + DAY], "seen": [items], "seen_age": [ages]}
        return encoder.encode(pa.table(rows)).sparse.values.tolist()

    expected = kept([0, 4], [20, 10])
    assert kept([4, 0, 2, 1], [10, 20, 30, None]) == expected
    assert kept([4, 0, 2, None], [10, 20, 30, None]) == expected
    assert kept([1, 2, 0, 4], [None, 30, 20, 10]) == expected
    assert kept([2, 0, 4, 0, 0], [30, 20, 10, 0, 0]) == expected
    for ages in ([START, START + 10], [-2000, -1000]):
        with pytest.raises(DataError, match=r"'seen_age' holds .* not an age"):
            kept([0, 4], ages)


def test_copies_stay_together_where_a_cut_goes_through_a_date():
    rows = coin_flips(1000, a=500, b=500).assign(at=START, number=np.arange(1000) + 1.0)
    data = prepared(pd.concat([rows, rows]), time="at", weight="number")
    assert {*whole(data.train).weights.tolist()}.isdisjoint(whole(data.test).weights.tolist())
    assert len(data.test) == pytest.approx(200, abs=60)


@pytest.mark.parametrize("scale", [1e-7, 1e12])
def test_weights_of_any_size_give_rates(scale):
    rows = timed(plain_log(1000))
    rates = rate_values(prepared(rows.assign(w=scale), **RATES, weight="w").encoder, "item_y")
    assert (rates[1::2].mean(), rates[::2].mean()) == (
        pytest.approx(1.1, abs=0.4),
        pytest.approx(-1.1, abs=0.4),
    )


def test_one_file_as_both_held_out_splits_counts_once():
    log, later = timed(plain_log(1000)), timed(plain_log(500, 1), day=1)
    config = DatasetConfig(name="custom", label="y", **locate_rows(log, valid=later, test=later), **RATES)
    data = prepare(config)
    assert rate_values(data.encoder) == counts_of(log, later)
    assert features(whole(data.valid)) == features(whole(data.test))


@pytest.mark.parametrize("lag", [None, 0])
def test_rates_are_those_of_the_full_log(lag):
    rows = timed(plain_log(1000)).assign(weight=np.arange(1000) % 3)
    full = rows.loc[rows.index.repeat(rows["weight"] * (4 - 3 * rows["y"]))].drop(columns="weight")
    expected = prepared(full, **RATES, lag_seconds=lag).encoder
    encoder = prepared(rows, **RATES, lag_seconds=lag, weight="weight", negative_rate=0.25).encoder
    for name in ("item_count", "item_y"):
        assert rate_values(encoder, name) == pytest.approx(rate_values(expected, name), abs=1e-3)


def test_a_request_may_bring_a_rates_values():
    encoder = prepared(rows := timed(plain_log(1000)), **RATES).encoder
    stored = np.bincount(rows["item"])
    assert rate_values(encoder, item_count=[7, None] * 20) == pytest.approx(
        np.where(np.arange(40) % 2, stored, 7), abs=0.01
    )
    request = RequestEncoder(encoder).encode(
        {"item": [0, 1]}, {"user": 0, "at": START + 2 * DAY, "item_y": 0.5}, 2
    )
    assert request.dense[:, encoder.dense_keys.index("item_y")] == pytest.approx([2 * np.log1p(0.5)] * 2)


@pytest.mark.parametrize("lag", [None, 0])
@pytest.mark.parametrize("split", ["auto", "random"])
@pytest.mark.parametrize(("count", "days"), [(2, 60 * 365), (100, 60 * 365), (2, 17)])
def test_rows_from_a_wrong_clock_cost_tomorrow_nothing(lag, split, count, days):
    rows, strays = timed(plain_log(), days=10), np.arange(count) * 30 + 5
    rows.loc[strays, "at"] += days * DAY
    settings = RATES | {"lag_seconds": lag, "split": split}
    encoder, clean = (prepared(own, **settings).encoder for own in (rows, rows.drop(strays)))
    for name in ("item_count", "item_y"):
        assert rate_values(encoder, name, day=10) == pytest.approx(rate_values(clean, name, day=10))


@pytest.mark.parametrize("lag", [None, 0])
@pytest.mark.parametrize("dates_only", [False, True])
def test_the_next_run_keeps_all_that_is_stored_and_counts_nothing_twice(lag, dates_only):
    week, late, today = (
        timed(plain_log(3000, seed), *own) for seed, own in enumerate([(0, 7), (5, 2), (7, 3)])
    )
    if dates_only:
        week, late, today = (own.assign(at=own["at"] // DAY * DAY) for own in (week, late, today))
    settings = RATES | {"lag_seconds": lag, "valid_fraction": 0, "test_fraction": 0}
    first = prepared(week, **settings).encoder
    recent = week[week["at"] >= START + 2 * DAY]
    for given, new in [
        ([late], [late]),
        ([late, today], [late, today]),
        ([week], []),
        ([week, today], [today]),
        ([recent, today], [today]),
    ]:
        assert rate_values(prepared(pd.concat(given), first, **settings).encoder) == counts_of(week, *new)


def test_a_file_of_one_date_that_has_grown_counts_once_and_a_second_one_in_full():
    rows, settings = plain_log(6000).assign(at=START), RATES | {"valid_fraction": 0, "test_fraction": 0}
    first = prepared(rows[:2000], **settings).encoder
    for given in (rows, rows[2000:]):
        assert rate_values(prepared(given, first, **settings).encoder) == counts_of(rows)


def test_an_encoder_with_no_fingerprints_tells_a_second_file_of_the_day_from_its_own_rows():
    rows, settings = (
        timed(plain_log(3000)),
        RATES | {"lag_seconds": 0, "valid_fraction": 0, "test_fraction": 0},
    )
    later = timed(plain_log(1000, 1), day=1)
    first = prepared(rows[::2], **settings).encoder.replaced(seen_rows=None)
    assert rate_values(prepared(rows[1::2], first, **settings).encoder) == counts_of(rows)
    longer = pd.concat([rows[::2], later])
    assert rate_values(prepared(longer, first, **settings).encoder) == counts_of(longer)


def test_a_log_too_long_to_keep_each_fingerprint_of_is_told_apart_by_a_sample(monkeypatch):
    monkeypatch.setattr(seen_rows, "MOST_ROWS", 500)
    old, late, new = (timed(coin_flips(3000, seed, user=900, item=40), seed // 2) for seed in range(3))
    first = prepared(old, **RATES).encoder
    assert len(first.seen_rows.keys) < 600
    for given in ([old[500:], new], [late, new]):
        assert rate_values(prepared(pd.concat(given), first, **RATES).encoder) == counts_of(
            old, *given[given[0] is not late :]
        )
    with pytest.raises(DataError, match="would count some twice; give only new rows"):
        prepared(pd.concat([old, late, new]), first, **RATES)
    with pytest.raises(DataError, match="repeat rows that the model was trained on"):
        prepared(pd.concat([old, new]), first, **RATES, split="random")


def test_forgetting_bounds_histories_and_rates_too():
    settings = {"time": "at", "forget_after": 2, "rates": {"user": {"by": "user"}}}
    settings["histories"] = {"seen": {"of": "item", "by": "user"}}
    encoder, sizes = None, []
    for day in range(5):
        rows = timed(plain_log(600, day), day).assign(user=lambda rows, day=day: rows["user"] + 100 * day)
        encoder = prepared(rows, encoder, **settings).encoder
        sizes.append({len(encoder.event_log.timelines[name].keys) for name in ("user", "seen")})
    assert sizes == [{60}, *[{120}] * 4]


@pytest.mark.parametrize("word", ["NA", "null", "None", "\\N", "(not set)", "anonymous", "-1"])
def test_visitors_with_a_word_for_no_id_are_not_one_user(word):
    rows = timed(plain_log(500)).assign(user=word)
    data = prepared(rows, time="at", group="user", histories={"seen": {"of": "item", "by": "user"}})
    assert (data.test.bag_sizes["seen"], set(whole(data.test).groups.tolist())) == (0, {NO_GROUP})


@pytest.mark.parametrize("seed", range(3))
def test_copies_are_told_from_rows_that_repeat_by_chance(seed):
    draw, wide = np.random.default_rng(seed), coin_flips(4000, seed, a=500, b=500, c=500)
    with_profiles = plain_log(seed=seed).assign(
        **{f"about{at}": lambda rows, at=at: rows["user"] * at % 59 for at in range(1, 5)}
    )
    skewed = pd.DataFrame({"user": draw.zipf(1.3, 4000), "item": draw.zipf(1.3, 4000), "y": wide["y"]})
    certain = with_profiles.assign(y=with_profiles["item"] % 2)
    for rows in (
        wide,
        plain_log(seed=seed),
        with_profiles,
        certain,
        skewed,
        coin_flips(4000, seed, a=4, b=3),
    ):
        first = prepared(rows[:3000], test=rows[3000:], categorical=[*rows.columns.drop("y")])
        assert (first.encoder.seen_rows.has_copies, len(first.test)) == (False, 1000)
        assert len(prepared(rows[3000:], first.encoder).test) == 100
    retried = wide.loc[wide.index.repeat(draw.geometric(0.7, 4000))]
    for rows in (pd.concat([wide, wide[:150]]), retried, pd.concat([plain_log(1500, seed)] * 2)):
        data = prepared(rows, encoding="hash")
        train, test = (
            {*map(tuple, whole(own).sparse.values.view(-1, len(own)).T.tolist())}
            for own in (data.train, data.test)
        )
        assert train.isdisjoint(test)
        assert len(data.test) == pytest.approx(len(rows) / 10, abs=5)


@pytest.mark.parametrize(("events", "copies"), [(400, 10), (150, 2), (2000, 2)])
@pytest.mark.parametrize("numbered", [False, True])
def test_copies_stay_together_however_many_and_whatever_their_own_ids(events, copies, numbered):
    rows = coin_flips(events, **dict.fromkeys("abcdef", 500)).assign(event=np.arange(events) + 1.0)
    rows = pd.concat([rows] * copies)
    data = prepared(rows.assign(delivery_id=range(len(rows))) if numbered else rows, weight="event")
    assert {*whole(data.train).weights.tolist()}.isdisjoint(whole(data.test).weights.tolist())


def test_a_user_with_as_many_rows_as_any_other_is_no_copy():
    rows = coin_flips(3000).assign(user=np.arange(3000) // 5, item=np.arange(3000))
    assert not prepared(rows).encoder.seen_rows.has_copies


def test_the_same_pairs_with_new_labels_are_new_rows():
    grid = pd.DataFrame({"user": np.arange(2400) // 40, "item": np.arange(2400) % 40})
    encoder = None
    for day in range(6):
        clicks = np.random.default_rng(day).random(2400) < 0.25 + grid["item"] % 2 / 2
        data = prepared(grid.assign(y=clicks), encoder, seed=day)
        assert len(data.test) == 240
        encoder = data.encoder


def outcomes(draw, y):
    return {
        "watched": (y & (draw.random(len(y)) < 0.7)) * 1,
        "seconds": np.where(y, 7 + draw.exponential(20, len(y)), draw.uniform(0, 7, len(y))),
        "order": np.where(y, [f"o{at}" for at in range(len(y))], None),
        "basket": [["a"] * own for own in y],
    }


def test_a_column_that_gives_the_label_away_stops_the_run_until_a_setting_names_it():
    rows = plain_log()
    rows = rows.assign(**outcomes(np.random.default_rng(5), rows["y"] > 0))
    with pytest.raises(
        DataError, match=r"columns 'seconds', 'order', 'watched', 'basket' give the label 'y' away"
    ):
        prepared(rows)
    with pytest.raises(
        DataError, match=r"column 'watched' gives .* dataset\.ignore .* dataset\.categorical$"
    ):
        prepared(rows, ignore=["order", "basket"], dense=["seconds"])
    data = prepared(rows, ignore=["order", "basket"], dense=["seconds"], categorical=["watched"])
    assert data.encoder.schema.features == ("seconds", "item", "user", "watched")


@pytest.mark.parametrize("none", ["0", "-1", "NA", "none"])
def test_an_id_that_only_a_click_has_gives_it_away_however_none_is_written(none):
    rows = plain_log()
    with pytest.raises(DataError, match="columns 'order_id', 'status_code' give"):
        prepared(
            rows.assign(order_id=np.where(rows["y"], rows.index + 1, none), status_code=404 - rows["y"] * 204)
        )


def test_an_outcome_of_a_rare_label_is_found():
    rows = coin_flips(100_000, user=60).assign(y=np.arange(100_000) % 2000 == 0)
    with pytest.raises(DataError, match="column 'revenue' gives"):
        prepared(rows.assign(revenue=rows["y"] * 9.99))


def test_an_outcome_of_ratings_that_are_mostly_the_highest_is_found():
    rows = plain_log().assign(y=np.minimum(np.arange(4000) % 12 + 1, 5))
    config = DatasetConfig(name="custom", labels=["y"], **locate_rows(rows.assign(percent=rows["y"] * 20.0)))
    with pytest.raises(DataError, match="column 'percent' gives"):
        prepare(config, kinds={"y": "regression"})


def test_an_id_or_a_price_that_predicts_well_gives_nothing_away():
    draw, rows = np.random.default_rng(5), plain_log()
    assert prepared(rows.assign(y=rows["item"] % 2)).encoder.schema.categorical == ("item", "user")
    price = draw.normal(size=4000)
    assert prepared(
        rows.assign(price=price, y=draw.logistic(size=4000) < 5 * price)
    ).encoder.schema.dense == ("price",)


def test_kuairands_other_outcomes_are_named(public_data):
    config = DatasetConfig(name="custom", path=str(public_data / "kuairand/train.parquet"), label="is_click")
    with pytest.raises(DataError, match="columns 'play_time_ms', 'long_view' give the label 'is_click' away"):
        prepare(config)


def joined(log, table, after=None):
    side_tables = {"items": {"path": locate_rows(table)["path"], "key": "item"}}
    return prepared(log, after, side_tables=side_tables, min_count=1, grow=False).encoder


def brands(encoder, items, **columns):
    rows = {"user": [0] * len(items), "item": items} | columns
    found = RequestEncoder(encoder).encode(rows, {}, len(items)).features[0].values.tolist()
    assert found == encoder.encode(pa.table(rows)).sparse.values[: len(items)].tolist()
    return found


ITEMS = pd.DataFrame({"item": range(40), "brand": [f"b{item % 4}" for item in range(40)]})


def test_keys_are_joined_whatever_their_leading_zeros_or_case_and_a_table_that_fits_no_row_is_refused():
    log, expected = plain_log(500), [*brands(joined(plain_log(500), ITEMS), [3, 29])]
    assert expected[0] != expected[1]
    for spelled_in_log, in_table in [("{}", "{:04}"), ("{:02}", "{}"), ("sku{}", "SKU{}")]:
        rows, table = (
            own.assign(item=own["item"].map(form.format))
            for own, form in ((log, spelled_in_log), (ITEMS, in_table))
        )
        assert brands(joined(rows, table), [*map(spelled_in_log.format, (3, 29))]) == expected
    with pytest.raises(DataError, match="only 0 of 500 rows find their 'item' among the 40 keys"):
        joined(log, ITEMS.assign(item=ITEMS["item"] + 100))
    with pytest.raises(DataError, match="only 0 of 500 rows find their 'item'"):
        joined(log.assign(item=log["item"] + 100), ITEMS, joined(log, ITEMS))
    assert len({*brands(joined(log, ITEMS[:13]), [3, 4, 29])}) == 3


def test_a_side_file_that_is_cut_short_takes_no_row_away():
    first = joined(plain_log(500), ITEMS)
    second = joined(plain_log(500, seed=1), ITEMS[:10].assign(brand="b2"), first)
    assert brands(second, [3, 29, 99]) == brands(first, [2, 29, 99])


def test_a_row_is_joined_as_it_is_alone_whatever_columns_the_others_bring():
    encoder = joined(plain_log(500), ITEMS)
    assert brands(encoder, [3, 99], brand=[None, "b1"]) == brands(encoder, [3, 1])


def test_the_zeros_that_pad_a_sequence_are_no_events():
    lists = [[1 + at % 7, 2 + at % 5][: at % 3] for at in range(500)]
    rows = plain_log(500).assign(item=lambda rows: rows["item"] + 1)
    clean, padded = (
        prepared(
            rows.assign(seen=[own + [0] * (width - len(own)) for own in lists]), sequences=[["seen", "item"]]
        )
        for width in (0, 4)
    )
    assert features(whole(padded.train)) == features(whole(clean.train))
    request = RequestEncoder(padded.encoder).encode({"item": [1], "user": [1], "seen": [[3, 0, 0, 0]]}, {}, 1)
    assert request.features[1].lengths.tolist() == [1]
