"""From a log to a run: splits, ids, side tables, resuming, new items and several ranks."""

import math
import signal
from collections import Counter
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import recsys
from recsys.api.arguments import read_arguments
from recsys.data.events.loader import EventLoader
from recsys.data.events.log import Events
from recsys.data.events.preparation import prepare_events
from tests.retrieval import logs
from tests.retrieval.logs import PER_GROUP, events, lists, side_tables

TIMED = {"time": "at"}


def frame(text):
    """A word for each event in turn: the user's letter, and the item's."""
    return pd.DataFrame([(*word, at) for at, word in enumerate(text.split())], columns=["user", "item", "at"])


def returns(seed):
    draw = np.random.default_rng(seed)
    return pd.DataFrame({"user": draw.integers(60, size=600), "item": draw.integers(20, size=600)})


def prepared(rows, valid=None, test=None, **dataset):
    settings = {"user": "user", "item": "item", "dataset": dataset}
    return prepare_events(read_arguments(rows, valid, test, None, None, (), settings)[0], None, resumes=False)


def splits_of(rows, **options):
    log = prepared(rows, **TIMED, **options).encoder.events
    splits = ("".join(map(str, part)) for part in np.split(log.splits, log.offsets[1:-1]))
    return dict(zip(log.user_ids.text.to_pylist(), splits, strict=True))


def vectors_of(run):
    return dict(zip(*run.item_vectors(), strict=True))


@pytest.mark.parametrize(("dataset", "negatives"), [(TIMED, 1000), ({}, 8)])
def test_the_network_learns_and_beats_popularity(fit, dataset, negatives):
    model, trainer = {"embedding_dim": 16, "negatives": negatives}, {"epochs": 3, "batch_size": 32, "k": 5}
    scores = fit(events(), dataset=dataset, model=model, trainer=trainer).metrics
    assert scores["test"]["network"]["recall"] > 0.6 > 2 * scores["test"]["baselines"]["popular"]["recall"]
    assert scores["test"]["ndcg"] > 0.9 * scores["test"]["baselines"]["neighbours"]["ndcg"] > 0.4


def test_a_network_that_adds_nothing_leaves_the_lists_to_a_baseline(fit):
    run = fit(events(), dataset=TIMED, optimizer={"lr": 0, "dense_lr": 0})
    test = run.metrics["test"]
    assert test["ndcg"] == test["baselines"]["neighbours"]["ndcg"] > 2 * test["network"]["ndcg"]
    best = run.recommend(k=1, users=["u0", "u1", "u2", "u3"], exclude_seen=False)
    assert (best["item"] // PER_GROUP).tolist() == [0, 1, 2, 3]


def test_where_items_come_and_go_the_network_does_not_hold_the_lists_back(fit):
    draw, at = np.random.default_rng(0), np.arange(3000)
    users, items = draw.integers(200, size=len(at)), at // 30 + draw.integers(20, size=len(at))
    rows, trainer = pd.DataFrame({"user": users, "item": items, "at": at}), {"epochs": 3, "batch_size": 32}
    scores = fit(rows, dataset=TIMED, model={"embedding_dim": 16}, trainer=trainer).metrics
    valid, test = ([part["ndcg"] for part in scores[at]["baselines"].values()] for at in ("valid", "test"))
    assert scores["valid"]["network"]["ndcg"] > max(valid)
    assert scores["test"]["ndcg"] == max(test) > scores["test"]["network"]["ndcg"]


def test_a_16_bit_step_gives_the_softmax_16_bit_vectors(fit):
    with mock.patch("recsys.models.tasks.softmax_loss", wraps=recsys.layers.softmax_loss) as loss:
        fit(events(200), trainer={"precision": "bfloat16", "cuda_graph": False})
    assert {vectors.dtype for vectors in loss.call_args.args[:2]} == {torch.bfloat16}


@pytest.mark.parametrize("dataset", [TIMED, {}])
def test_an_epoch_has_every_training_event_once_after_its_users_last(dataset):
    data = prepared(events(), **dataset)
    histories, taken, pairs = data.train.histories, Counter(), set()
    for batch in EventLoader(data.train, data.entities, 100, 16, 8, shuffle=True).epoch(3):
        (inputs, users, _), targets = batch.sequences.flatten(1)[:, : len(batch.labels)], batch.labels
        taken.update(zip(users.tolist(), targets.tolist(), strict=True))
        follows = users[1:] == users[:-1]
        assert inputs[1:].tolist() == targets[:-1].where(follows, -1).tolist()
        pairs |= {*zip(users.tolist(), inputs.tolist(), targets.tolist(), strict=True)}
    owners, items = histories.owners.tolist(), histories.items.tolist()
    assert taken == Counter(zip(owners, items, strict=True))
    in_order = {
        (user, *pair)
        for user, other, *pair in zip(owners, owners[1:], items, items[1:], strict=False)
        if user == other
    }
    assert (in_order <= pairs) == bool(dataset)


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ({"split": "last"}, {"u": "0012", "v": "0", "w": "02", "x": "012"}),
        ({"split": "last", "test_fraction": 0}, {"u": "0001", "v": "0", "w": "01", "x": "001"}),
        ({"valid_fraction": 0.2}, {"u": "0001", "v": "0", "w": "00", "x": "012"}),
    ],
)
def test_the_splits(dataset, expected):
    assert splits_of(frame("ua va wa ub xa wb uc xb ud xc")[::-1], **dataset) == expected


def test_the_last_event_is_the_logs_own_and_its_copies_go_with_it():
    rows = frame("ua va ub uc ud ue")
    assert splits_of(rows[:4], test=rows[4:], split="last") == {"u": "00122", "v": "0"}
    assert splits_of(rows[:4], valid=rows[4:], split="last") == {"u": "00211", "v": "0"}
    assert splits_of(pd.concat([rows[:4]] * 2), split="last") == {"u": "001122", "v": "00"}


def test_the_test_is_scored_without_later_validation_events(fit):
    """The test is the last event, of c. Only the later events make that more popular than b."""
    rows, dataset = frame("ua va wa ub vb uc xc vc wc yc"), TIMED | {"repeats": False}
    test = fit(rows[:7], valid=rows[7:], dataset=dataset, trainer={"k": 2}).metrics["test"]
    assert (test["users"], test["recall"], test["baselines"]["popular"]["recall"]) == (1, 0, 0)


@pytest.mark.parametrize("start", [1_700_000_000, 0])
def test_a_copy_of_a_training_row_is_no_target_even_if_users_come_back(fit, start):
    rows = frame("ua va ub vb ua").assign(at=lambda rows: rows["at"] + start)
    dataset = TIMED | {"repeats": True, "valid_fraction": 0, "test_fraction": 0}
    test = fit(rows[:4], test=rows[2:], dataset=dataset).metrics["test"]
    assert (test["users"], test["left_out"]) == (1, 2)
    with pytest.raises(recsys.UserError, match="also a training event"):
        fit(rows, "same", valid=rows, dataset=dataset)


def test_a_user_with_one_event_is_counted_and_an_unseen_item_is_a_miss(fit):
    run = fit(frame("ua ub uc vb xb xc xn"), dataset=TIMED | {"split": "last"}, trainer={"k": 50})
    test = run.metrics["test"]
    assert (test["users"], test["unscored_users"], test["recall"]) == (2, 1, 0.5)
    assert {*lists(run.recommend(["v"]))["v"]} == {"a", "c", "n"}


@pytest.mark.parametrize(("repeats", "recall", "left_out"), [(False, 1, 1), (True, 0.5, 0)])
def test_a_seen_target_is_left_out_unless_users_come_back(fit, repeats, recall, left_out):
    log = frame(
        "ua "
        + " ".join(
            f"{user}{item}"
            for item, users in {"a": "vwxy", "b": "vwx", "c": "vw", "d": "v"}.items()
            for user in users
        )
    )
    run = fit(
        log, test=frame("ua uc uc"), dataset={"repeats": repeats, "valid_fraction": 0}, trainer={"k": 2}
    )
    popular = run.metrics["test"]["baselines"]["popular"]
    assert (popular["recall"], run.metrics["test"]["left_out"]) == (recall, left_out)
    assert repeats or popular["ndcg"] == pytest.approx(1 / math.log2(3))
    assert ("a" in lists(run.recommend(["u"]))["u"]) == repeats


def test_a_log_in_many_parts_gives_the_same_events(tmp_path):
    rows = events()
    for part, start in enumerate(range(0, len(rows) + 60, 60)):  # The last has no rows.
        rows[start : start + 60].to_csv(tmp_path / f"{part:02}.csv", index=False)
    whole, parts = (prepared(log, **TIMED).encoder.events for log in (rows, str(tmp_path)))
    assert (parts.user_ids.values, parts.item_ids.values) == (whole.user_ids.values, whole.item_ids.values)
    for name in ("offsets", "items", "times", "splits"):
        np.testing.assert_array_equal(getattr(parts, name), getattr(whole, name))


def test_the_log_shows_whether_users_come_back():
    rows = events()
    assert not prepared(pd.concat([rows, rows]), **TIMED).encoder.events.repeats
    assert prepared(pd.concat([rows, rows.assign(at=rows["at"] + 1)]), **TIMED).encoder.events.repeats
    assert not prepared(pd.concat([rows, rows])).encoder.events.repeats
    assert prepared(pd.concat([rows, rows[::5]])).encoder.events.repeats


def test_the_reported_scores_are_those_of_a_model_whose_log_ended_there(fit):
    rows = events().sort_values("at")
    earlier, later, whole = rows[:400], rows[400:], {"valid_fraction": 0, "test_fraction": 0}
    reported = fit(earlier, test=later, dataset=TIMED | whole, trainer={"k": 5}).metrics["test"]
    hits = fit(earlier, "deployed", dataset=TIMED | whole).recommend(later["user"].unique(), k=5).merge(later)
    recalls = (hits.groupby("user").size() / later.groupby("user").size()).fillna(0)
    assert (reported["users"], reported["recall"]) == (len(recalls), pytest.approx(recalls.mean()))


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7", "café", "a b"],
        ["1", "2", "3", "4"],
        ["Unknown", "Heat (1995)", "Alien 3", "NA"],
        [2**63 - 1, 2**63 - 2, -1, 0],
        np.arange(4, dtype="u8") + 2**63,
    ],
)
def test_ids_come_back_as_they_were_given(fit, ids):
    rows = pd.DataFrame({"user": ids, "item": ids, "unread": [1, "a", 2.5, None]})
    found = fit(rows, dataset={"valid_fraction": 0, "test_fraction": 0}).recommend(ids[:1])
    assert found["user"].tolist() == [ids[0]] * 3
    assert sorted(found["item"]) == sorted(ids[1:])
    assert found["score"].notna().all()


@pytest.mark.parametrize(
    ("values", "key"), [(["buy", "view"], {"positive": "buy"}), ([5, 2], {"label_threshold": 4})]
)
def test_a_label_picks_the_events(values, key):
    rows = events().assign(kind=lambda rows: np.where(rows["item"] % 2, *values))
    # A row that is no event needs no item.
    log = prepared(rows.assign(item=rows["item"].replace(0, np.nan)), label="kind", **key).encoder.events
    assert sorted(log.item_ids.values.take(log.items).to_pylist()) == sorted(
        rows["item"][rows["item"] % 2 == 1]
    )


def test_features_give_new_items_and_users_useful_vectors(fit):
    dataset, trainer = {"side_tables": side_tables()}, {"epochs": 4, "batch_size": 32}
    run = fit(events(taken=PER_GROUP - 1), dataset=dataset, model={"embedding_dim": 16}, trainer=trainer)
    new_items = [PER_GROUP * group - 1 for group in range(1, 5)]
    for users in (["u0", "u1", "u2", "u3"], ["u80", "u81", "u82", "u83"]):
        found = run.recommend(users, k=1, allowed=new_items)
        assert found["item"].tolist() == new_items
        assert found["score"].notna().all()


def test_a_side_tables_keys_may_have_lost_their_zeros():
    rows = events().assign(item=lambda rows: rows["item"].map("{:03}".format))
    log = prepared(rows[rows["item"] != "005"], side_tables={"items": side_tables()["items"]}).encoder.events
    assert sorted(log.item_ids.values.to_pylist()) == [f"{item:03}" for item in range(48)]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (events(), {"user": "customer"}, "dataset.user names 'customer'"),
        (events(), {"item": "thing"}, "dataset.item names 'thing', which is not one of 'user', 'item', 'at'"),
        (frame("ua " * 20), {"dataset": {"repeats": False}}, "set dataset.repeats=true"),
        (events(), {"item": None}, "a retriever needs both"),
        (events(), {"dataset": {"weight": "at"}}, "dataset.weight must be left out for a retriever"),
        (events(), {"dataset": {"dense": ["at"]}}, "must be in side tables"),
        (events(), {"trainer": {"k": 0}}, "trainer.k must be a positive"),
        (events().assign(y=0), {"label": "y"}, "has no event"),
        (pd.DataFrame({"user": ["u", None], "item": [1, 2]}), {}, "row 2.*not an id"),
        (events().replace({"user": {f"u{at}": "NA" for at in range(20)}}), {}, "have the user 'NA'"),
        (events().astype({"item": str}).replace({"item": {"7": "NULL"}}), {}, "have the item 'NULL'"),
        (events().assign(item=lambda rows: rows["item"].where(rows.index % 4 > 0, -1)), {}, "the item '-1'"),
        (frame("ua ub va"), {"dataset": {"split": "last"}}, "dataset.valid_fraction=0"),
    ],
)
def test_a_bad_log_or_setting_names_its_cause(fit, rows, settings, message):
    with pytest.raises(recsys.UserError, match=message):
        fit(rows, **settings)


def test_the_defaults_follow_the_log():
    def chosen(dataset, **settings):
        settings |= {"user": "user", "item": "item", "dataset": dataset}
        found = read_arguments("log.csv", None, None, None, None, (), settings)[0]
        return found.model.name, found.model.dropout, found.trainer.patience, found.trainer.epochs

    assert chosen(TIMED) == ("sasrec", 0.3, 3, "auto")
    assert chosen(TIMED, model="two_tower", trainer={"patience": 2}) == ("two_tower", 0.3, 2, "auto")
    assert chosen({"valid_fraction": 0}, model={"dropout": 0.1}) == ("two_tower", 0.1, 3, 10)
    with pytest.raises(recsys.ConfigError, match="model must be two_tower or sasrec"):
        chosen(TIMED, model="dlrm")


def test_a_step_in_16_bits_follows_one_in_32(fit):
    settings = {"dataset": TIMED | {"side_tables": side_tables()}, "model": {"negatives": 4}}
    runs = (fit(events(), kind, trainer={"precision": kind}, **settings) for kind in ("float32", "bfloat16"))
    exact, rounded = (run.metrics["epochs"][0]["train_loss"] for run in runs)
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.02)


def test_a_resumed_run_equals_a_whole_one(fit, tmp_path):
    settings = {
        "dataset": TIMED,
        "model": {"negatives": 4},
        "trainer": {"epochs": 2, "batch_size": 32},
        "device": "cpu",
    }
    whole = logs.fit(events(), tmp_path / "whole", checkpoint={"every_steps": 17}, **settings)
    resumed = recsys.fit(
        resume=whole.path / "checkpoints/step-00000017", output_dir=tmp_path / "resumed", verbose=False
    )
    assert resumed.metrics["test"] == whole.metrics["test"]
    pd.testing.assert_frame_equal(resumed.recommend(), whole.recommend(), check_exact=True)
    with pytest.raises(recsys.UserError, match="on other rows"):
        recsys.fit(events(seed=1), resume=whole.path, verbose=False)


def test_validation_takes_a_sample_of_many_users_and_heeds_a_signal(fit, monkeypatch):
    monkeypatch.setattr("recsys.inference.retrieval.evaluation._MOST_VALIDATED", 7)
    metrics = fit(events(), dataset=TIMED).metrics
    assert metrics["valid"]["users"] == 7 < metrics["test"]["users"]
    monkeypatch.setattr(
        "recsys.inference.retrieval.evaluation.filled_in",
        lambda items, *_: signal.raise_signal(signal.SIGTERM) or items,
    )
    with pytest.raises(KeyboardInterrupt) as stopped:
        fit(events(), "stopped", dataset=TIMED)
    assert "epoch" not in stopped.value.checkpoint.name


def test_init_from_keeps_the_vectors_and_events_and_adds_items(fit, tmp_path):
    monday, tuesday = events(taken=PER_GROUP - 1), events(200, users=90, seed=1)
    first = fit(monday, dataset=TIMED)
    rates = {"lr": 0, "dense_lr": 0}
    second = recsys.fit(
        tuesday, init_from=first.path, optimizer=rates, output_dir=tmp_path / "next", verbose=False
    )
    assert second.metrics["ids"]["item"] == {"new": 4, "kept": 44, "forgotten": 0}
    before, after = vectors_of(first), vectors_of(second)
    assert all(np.allclose(vector, after[item], atol=1e-6) for item, vector in before.items())
    found, both = second.recommend(k=48, exclude_seen=True), pd.concat([monday, tuesday])[["user", "item"]]
    assert len(found) == both["user"].nunique() * 48 - len(both.drop_duplicates())

    # The same rows again: none that was trained on is held out.
    split = {"valid_fraction": 0.3}
    again = recsys.fit(
        monday, init_from=first.path, dataset=split, output_dir=tmp_path / "again", verbose=False
    )
    assert again.metrics["valid"]["users"] < first.metrics["valid"]["users"]


def test_init_from_without_a_time_tells_returns_from_rows_that_come_again(fit, tmp_path):
    first = fit(monday := returns(0))
    logs_and_totals = [(returns(1), 1200), (monday, 600), (pd.concat([monday, returns(1)]), 1200)]
    for at, (rows, total) in enumerate(logs_and_totals):
        run = recsys.fit(rows, init_from=first.path, output_dir=tmp_path / str(at), verbose=False)
        assert len(Events.load(run.path / "model").items) == total


def test_init_from_refuses_a_counter_that_starts_again(fit, tmp_path):
    monday, tuesday = (returns(day).assign(at=range(600)) for day in (0, 1))
    settings = {"init_from": fit(monday, dataset=TIMED).path, "verbose": False}
    with pytest.raises(recsys.UserError, match=r"dataset\.time is a counter"):
        recsys.fit(tuesday, output_dir=tmp_path / "refused", **settings)
    both = pd.concat([monday, tuesday.assign(at=range(300, 900))])  # Some are late.
    assert (
        len(Events.load(recsys.fit(both, output_dir=tmp_path / "next", **settings).path / "model").items)
        == 1200
    )


def fit_on_ranks(folder, sharding, negatives):
    settings = {"dataset": TIMED | {"side_tables": side_tables(), "cache_dir": str(folder.parent / "cache")}}
    settings |= {
        "model": {"negatives": negatives},
        "trainer": {"batch_size": 40},
        "tables": {"sharding": sharding},
    }
    with (
        mock.patch("recsys.api.fitting.write_summary_plot"),
        mock.patch("recsys.inference.retrieval.search._BATCH_USERS", 8),
    ):
        return logs.fit(events(), folder, optimizer={"name": "sgd", "lr": 0.05, "dense_lr": 1e-4}, **settings)


@pytest.mark.parametrize(("sharding", "negatives"), [("row", 100), ("column", 4)])
def test_two_ranks_give_what_one_process_gives(worlds, tmp_path, sharding, negatives):
    alone = fit_on_ranks(tmp_path / "alone", sharding, negatives)
    worlds(2).run(fit_on_ranks, tmp_path / "two", sharding, negatives)
    together = recsys.Run(tmp_path / "two", device="cpu")
    torch.testing.assert_close(together.item_vectors()[1], alone.item_vectors()[1], atol=1e-4, rtol=0)
    assert together.metrics["test"]["baselines"] == alone.metrics["test"]["baselines"]
    assert together.metrics["test"]["ndcg"] == pytest.approx(alone.metrics["test"]["ndcg"], abs=1e-3)
