import math

import numpy as np
import pyarrow as pa
import pytest

from recsys.data import DataError, FeatureEncoder, Loader, prepare, read_batches
from recsys.data.readers import text
from tests.data.click_log import LOG, as_csv, contents, custom, whole

KINDS = {"share": "soft", "seconds": "log_regression", "gain": "regression"}
LABELS = ["seconds", "clicked", "share", "gain"]
OUTCOMES = [
    row
    | {"seconds": at * 2.5, "share": None if at % 2 else 0.25, "gain": -at, "w": at % 3, "request": at // 2}
    for at, row in enumerate(LOG)
]


def several(path, log=OUTCOMES, encoder=None, **settings):
    defaults = {"label": None, "labels": LABELS, "weight": "w", "group": "request", "ignore": ["request"]}
    return prepare(custom(path, as_csv(log), **defaults | settings), kinds=KINDS, encoder=encoder)


def test_labels_weights_and_groups_reach_the_batch_and_are_no_features(tmp_path, clean):
    data = several(tmp_path / "log.csv")
    batch = whole(data.train)
    expected = [[math.nan if row[name] is None else row[name] for name in LABELS] for row in OUTCOMES[:32]]
    np.testing.assert_array_equal(batch.labels, expected)
    assert batch.label_keys == tuple(LABELS)
    assert batch.weights.tolist() == [row["w"] for row in OUTCOMES[:32]]
    assert batch.groups[::2].tolist() == batch.groups[1::2].tolist()
    assert len(set(batch.groups.tolist())) == 16
    assert contents(batch)[:4] == contents(whole(clean.train))[:4]
    logs = np.log1p(np.arange(32) * 2.5)
    assert data.encoder.label_moments["seconds"] == pytest.approx((logs.mean(), logs.std()))
    assert data.encoder.label_moments["share"] == (0.25, 0)


def test_one_of_labels_is_a_column_too_and_a_group_is_a_feature_unless_ignored(tmp_path):
    data = prepare(custom(tmp_path / "log.csv", as_csv(), label=None, labels=["Clicked"], group="city"))
    batch = whole(data.train)
    assert (batch.labels.shape, batch.weights) == ((32, 1), None)
    assert "city" in batch.sparse.keys


def test_scoring_reads_what_training_did_and_predicting_needs_none_of_it(tmp_path):
    data = several(tmp_path / "log.csv")
    data.encoder.save(tmp_path)
    encoder = FeatureEncoder.load(tmp_path)
    assert (encoder.digest(), encoder.schema) == (data.encoder.digest(), data.encoder.schema)
    rows, tested = pa.Table.from_pylist(OUTCOMES[36:]), whole(data.test)
    (scored,) = read_batches(rows, encoder, labels=True)
    for part in ("labels", "weights", "groups"):
        np.testing.assert_array_equal(getattr(scored, part), getattr(tested, part))
    for unlabelled in (rows, rows.drop_columns([*LABELS, "w", "request"])):
        (batch,) = read_batches(unlabelled, encoder, labels=False)
        assert (batch.labels, batch.weights, batch.groups) == (None, None, None)
        assert contents(batch)[:4] == contents(tested)[:4]
    for name in ("seconds", "gain", "w", "request"):
        with pytest.raises(DataError, match=f"also needs '{name}'"):
            next(read_batches(rows.drop_columns(name), encoder, labels=True))


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("clicked", 2, "0 or 1"),
        ("share", 1.5, "from 0 to 1"),
        ("seconds", -1, "at least 0"),
        ("gain", "inf", "a finite number"),
        ("gain", "many", "a number"),
        ("w", -1, "a weight"),
        ("w", None, "a weight"),
    ],
)
def test_a_value_out_of_range_names_its_file_line_and_column(tmp_path, name, value, expected):
    log = [row | {name: value} if at == 5 else row for at, row in enumerate(OUTCOMES)]
    with pytest.raises(
        DataError, match=rf"log\.csv, line 7: column '{name}' holds .*, which is not {expected}"
    ):
        several(tmp_path / "log.csv", log)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dense": ["gain"]}, "in both dataset.labels and dataset.dense"),
        ({"labels": [*LABELS, "Gain"]}, "more than once"),
        ({"labels": LABELS[:3]}, "tasks.gain names none"),
        ({"group": "clicked"}, "dataset.group needs single ids"),
        ({"weight": "absent"}, "dataset.weight names 'absent'"),
        ({"log": [row | {"share": None} for row in OUTCOMES]}, "'share' is empty in every training row"),
    ],
)
def test_settings_that_cannot_hold_are_refused(tmp_path, settings, message):
    with pytest.raises(DataError, match=message):
        several(tmp_path / "log.csv", **settings)


def test_a_model_keeps_its_labels_and_their_moments(tmp_path):
    first = several(tmp_path / "log.csv").encoder
    config = custom(tmp_path / "next.csv", as_csv(OUTCOMES[20:]), label=None, labels=LABELS)
    assert prepare(config, encoder=first, add_counts=True).encoder.label_moments == first.label_moments
    with pytest.raises(DataError, match="kind is soft, but the model has regression"):
        prepare(config, encoder=first, kinds={"gain": "soft"})
    with pytest.raises(DataError, match="the model's labels are"):
        several(tmp_path / "log.csv", labels=LABELS[::-1], encoder=first)


def test_a_column_that_gives_any_label_away_is_named(tmp_path):
    log = [row | {"copy": row["clicked"]} for row in OUTCOMES * 5]
    with pytest.raises(DataError, match="'copy' gives the label 'clicked' away"):
        several(tmp_path / "log.csv", log)


def test_ignore_others_keeps_the_named_columns_alone(tmp_path):
    data = several(tmp_path / "log.csv", ignore=[], ignore_others=True, categorical=["city"])
    assert data.encoder.schema.inputs == ("city", "tags")


@pytest.mark.parametrize("split", ["random", "ordered"])
def test_held_out_splits_may_be_empty(tmp_path, split):
    data = several(tmp_path / "log.csv", split=split, valid_fraction=0, test_fraction=0)
    assert [len(own) for own in (data.train, data.valid, data.test)] == [40, 0, 0]
    assert list(Loader(data.valid, 8, shuffle=False).epoch(0)) == []


EVENTS = ["view", "cart", "view", "Buy"] * 20


def of_events(tmp_path, events=EVENTS, **settings):
    log = [{"clicked": event, "item": at % 7} for at, event in enumerate(events)]
    whole_log = {"lists": [], "valid_fraction": 0, "test_fraction": 0}
    return prepare(custom(tmp_path / "log.csv", as_csv(log), **whole_log, **settings))


def labels_of(events, encoder, **form):
    rows = {"clicked": events, "item": [1] * len(events)}
    return next(read_batches(rows, encoder, labels=True, form=form)).labels.tolist()


@pytest.mark.parametrize(("positive", "labels"), [(["cart", "buy"], [0, 1, 0, 1]), ("buy", [0, 0, 0, 1])])
def test_any_of_a_labels_values_may_count_as_1(tmp_path, positive, labels):
    data = of_events(tmp_path, positive=positive)
    assert whole(data.train).labels.tolist() == labels * 20
    data.encoder.save(tmp_path)
    encoder = FeatureEncoder.load(tmp_path)
    assert labels_of(EVENTS[:4], encoder) == labels_of(labels, encoder) == labels
    assert labels_of(["seen", "paid", "kept"], encoder, positive=["paid", "kept"]) == [0, 1, 1]
    with pytest.raises(DataError, match="row 2: column 'clicked' holds 'paid'"):
        labels_of(["view", "paid"], encoder)
    with pytest.raises(DataError, match="positive is 'bye', but 'clicked' holds 'buy', 'cart', 'view'"):
        labels_of(EVENTS, encoder, positive="bye")


@pytest.mark.parametrize("positive", ["buy", "cart"])
def test_a_value_may_first_occur_far_down(tmp_path, monkeypatch, positive):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 100)
    events = ["view", "cart"] * 40 + ["buy"]
    data = of_events(tmp_path, events, positive=positive)
    assert whole(data.train).labels.tolist() == [event == positive for event in events]
    assert "note: the label counts as 0 where it is " in data.table


@pytest.mark.parametrize(
    ("events", "settings", "message"),
    [
        (
            EVENTS,
            {"positive": ["cart", "by"]},
            "names 'by', .* never holds; its values are 'buy', 'cart', 'view'",
        ),
        (["view"] * 9, {"positive": "buy"}, "names 'buy', which column 'clicked' never holds"),
        ([*EVENTS, "NA"], {"positive": "buy"}, "line 82: column 'clicked' holds 'NA'"),
        (EVENTS, {}, "name those that count as 1 in dataset.positive"),
        ([0, 0.25, 1] * 9, {}, r"line 3: .*labels=\[clicked\] and \+tasks.clicked.kind=soft$"),
        ([0, 0.25, 1] * 9, {"label": None, "labels": ["clicked"]}, "tasks.clicked.kind=soft$"),
        ([0.5, 4.5] * 9, {}, "dataset.label_threshold"),
    ],
)
def test_a_label_that_cannot_be_read_names_the_setting_for_it(tmp_path, events, settings, message):
    with pytest.raises(DataError, match=message):
        of_events(tmp_path, events, **settings)


@pytest.mark.parametrize(
    ("prices", "is_decimal"),
    [
        (["950", "1,204"], False),
        (["9.5", "1,204.5"], False),
        (["9.5", "1,5"], False),
        (["1,204", "12,5"], True),
    ],
)
def test_decimal_commas_are_advised_only_where_they_are_right(tmp_path, prices, is_decimal):
    log = [row | {"price": prices[at % 2]} for at, row in enumerate(LOG)]
    with pytest.raises(DataError, match="column 'price' holds '1,") as caught:
        prepare(custom(tmp_path / "log.csv", as_csv(log)))
    assert ("decimal=comma" in str(caught.value)) == is_decimal
