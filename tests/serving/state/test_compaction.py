"""The log's oldest rows give way to a snapshot, and no score changes."""

import shutil
from itertools import count

import numpy as np
import pytest

from recsys.errors import ConfigError
from recsys.inference import load
from recsys.inference.observing import all_columns
from recsys.serving.state import removing
from recsys.serving.state.snapshot import LOWEST, Snapshot
from recsys.serving.state.store import Entry, Kind, StateError, header
from tests.serving.servers import serving, wait_for
from tests.serving.state.models import START, counter, event, feed, feed_model, fit
from tests.serving.state.stores import compacted, following, opened
from tests.serving.state.test_events import model, post, score, sees  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")
LATER = feed(400, 7, START + 3000)
ASKED = all_columns([row | {"at": START + 9000} for row in feed(40, 8, 0)])


@pytest.fixture
def ranker(tmp_path_factory):
    return feed_model(tmp_path_factory.getbasetemp())


@pytest.fixture
def later(tmp_path_factory):
    """Its log ends at 120 s."""
    others = (("a", at, "u1") for at in range(6, 121))
    return counter(tmp_path_factory.getbasetemp(), ("x", 110, "u7"), *others)


def append(log, rows, size=10, side_table=None):
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    entries = [Entry(int(each[-1].get("at", 0) * 1e9), side_table, all_columns(each)) for each in batches]
    log.append([(entry.pack(), b"", b"") for entry in entries])


def rows_in(store, column):
    with opened(store) as log:
        entries = [packed for page in log.pages() for _, packed in page if header(packed)[1] != Kind.SNAPSHOT]
    return [Entry.unpack(packed).columns[column] for packed in entries]


def scores(ranker, follower, asked=ASKED):
    follower.maintain()
    (predictor := load(ranker)).follow(follower.current())
    return predictor(asked).tolist()


def scores_after(ranker, rows, asked=ASKED):
    (predictor := load(ranker)).observe(rows)
    return predictor(asked).tolist()


def test_events_keep_coming_beyond_the_limit(model, store):  # noqa: F811
    draw, limit = np.random.default_rng(0), 30_000
    with serving(model, state=store.address, max_state_bytes=limit, poll_seconds=0.01) as client:
        for number in range(100):
            rows = [event("ab"[n], 100 * number + 10 + n) | {"page": draw.bytes(500).hex()} for n in range(2)]
            wait_for(lambda rows=rows, key=f"{number}": post(client, *rows, key=key)[0] == 200)
        row = event("a", 10_000)
        expected = score(client, row | {"seen": ["a", "b"], "seen_age": [90, 89], "shown_count": 200})
        assert score(client, row) == expected
    assert len(rows_in(store, "item")) < 30
    with serving(model, state=store.address) as client:
        assert score(client, row) == expected


def test_a_worker_that_is_behind_takes_the_snapshot(ranker, store, monkeypatch):
    monkeypatch.setattr("recsys.serving.state.following._PIECE_BYTES", 1000)
    with following(store, ranker) as (log, behind):
        append(log, LATER[:30])
        behind.maintain()
        append(log, LATER[30:])
        compacted(store, ranker)
        with pytest.raises(StateError, match="still reading"):
            behind.current()
        behind._failure = "", 0
        assert scores(ranker, behind) == scores_after(ranker, LATER)


def test_a_crash_at_any_write_of_a_compaction_changes_no_score(ranker, store, monkeypatch):
    monkeypatch.setattr(removing, "_CHANGES", 4)
    monkeypatch.setattr("recsys.serving.state.snapshot._CHUNK_BYTES", 4000)
    with following(store, ranker) as (log, follower):
        append(log, LATER)
        log.most_bytes, replace, expected = log.status().size, log.replace, scores_after(ranker, LATER)
        for most in count():
            allowed = iter(range(most))
            log.replace = lambda changes, allowed=allowed: replace(changes) if next(allowed) >= 0 else None
            try:
                if not removing.compact(log, [follower], by_age=False):
                    break
            except StopIteration:
                pass
            fresh = type(follower)(log, follower.model, follower.empty, follower.cache / str(most))
            assert scores(ranker, fresh) == expected
        snapshot = Snapshot.latest(log)[0]
        assert most > 4
        assert snapshot.size == sum(len(chunk) for page in log.pages(LOWEST, -1) for _, chunk in page)


def test_a_model_is_refused_if_its_log_ends_before_what_was_compacted(model, later, store, tmp_path):  # noqa: F811
    folder = shutil.copytree(later / "model", tmp_path / "served")
    with opened(store) as log:
        append(log, [event("x", 110), event("z", 105), event("y", 130)], 1)
    with following(store, later) as (log, follower):
        removing.compact(log, [follower], by_age=True)
    assert rows_in(store, "item") == [["x"], ["z"], ["y"]]
    with serving(folder, state=store.address, poll_seconds=0.01, keep_days=1e-8) as client:
        wait_for(lambda: rows_in(store, "item") == [["y"]], 10)
        shutil.copytree(model / "model", folder, dirs_exist_ok=True)
        wait_for(lambda: client.metric("recsys_reloads_total", outcome="refused"))
    with serving(later, state=store.address) as client:
        assert sees(client, later, 140, {"x": 110, "y": 130}, 3)
        assert sees(client, later, 125, {"z": 105, "x": 110}, 2)
    cause = "ends at 1970-01-01T00:00:05, but the state has compacted the events up to 1970-01-01T00:01:50"
    with pytest.raises(ConfigError, match=cause), serving(model, state=store.address):
        pass


def test_a_later_model_needs_no_snapshot(model, later, store):  # noqa: F811
    with opened(store) as log:
        append(log, [event("x", 110), event("a", 120, "u1"), event("y", 130), event("b", 135)], 1)
    assert compacted(store, model).time == 120 * 10**9
    with serving(later, state=store.address) as client:
        assert sees(client, later, 140, {"y": 130, "b": 135}, 3)


def test_side_rows_stay_until_they_are_replaced_or_the_model_has_passed_them(later, store):
    with following(store, later) as (log, follower):
        append(log, [{"item": item, "price": 1} for item in ("a", "scarf", "hat")], side_table="items")
        append(log, [{"item": "hat", "brand": "b1"}], side_table="items")
        append(log, [{"item": "scarf", "price": 2}], side_table="items")
        removing.compact(log, [follower], by_age=True)
        assert rows_in(store, "item") == [["a", "scarf", "hat"], ["hat"], ["scarf"]]
        log.keep_seconds = -1
        removing.compact(log, [follower], by_age=True)
        assert rows_in(store, "item") == [["hat"], ["hat"], ["scarf"]]


def test_an_erasure_reaches_the_snapshot_and_one_that_is_being_made(ranker, store, monkeypatch):
    def holds(user):
        """In a key of any history or rate, or among a history's events."""
        state, (hashed,) = follower.fold(list(log.read(0))), removing._hashes([user])
        timelines = state.folded[0]
        return hashed in np.concatenate(
            [part for each in timelines.values() for part in (each.keys, each.items)]
        )

    def fans():
        return len(follower.fold(list(log.read(0))).folded[0]["fan"].keys)

    with following(store, ranker) as (log, follower):
        append(log, LATER)
        compacted(store, ranker)
        assert (holds("u3"), fans()) == (True, 16)
        removing.erase(log, [follower], "User", ["u3"])
        assert (holds("u3"), holds("u4"), fans()) == (False, True, 14)

        def erase_meanwhile(arrays):
            monkeypatch.undo()
            removing.erase(log, [follower], "user", ["u4"])
            return removing.as_chunks(arrays)

        monkeypatch.setattr(removing, "as_chunks", erase_meanwhile)
        log.most_bytes = 4000
        removing.compact(log, [follower], by_age=False)
        assert (holds("u4"), holds("u5"), fans()) == (False, True, 12)
        chunks = [chunk for page in log.pages(LOWEST, -1) for _, chunk in page]
        assert sum(map(len, chunks)) == Snapshot.latest(log)[0].size


def test_an_erasure_reaches_compacted_histories_that_are_kept_by_other_columns(store, tmp_path):
    def visits(start):
        return [
            {"user": f"u{n % 4}", "kiosk": f"k{n % 3}", "item": f"i{n % 7}", "at": start + n, "click": n % 2}
            for n in range(60)
        ]

    histories = {f"at_{by}": {"of": "item", "by": by, "length": 40} for by in ("user", "kiosk")}
    dataset = {"time": "at", "lag_seconds": 0, "histories": histories}
    ranker = fit(visits(START), tmp_path / "run", label="click", dataset=dataset)
    with following(store, ranker) as (log, follower):
        append(log, posted := visits(START + 3000))
        compacted(store, ranker)
        assert removing.erase(log, [follower], "user", ["u1"]) < 15
        others, asked = [row for row in posted if row["user"] != "u1"], all_columns(visits(START + 9000))
        assert scores(ranker, follower, asked) == scores_after(ranker, others, asked)
        assert scores_after(ranker, others, asked) != scores_after(ranker, posted, asked)


def test_a_model_that_a_snapshot_has_left_behind_stays_refused(model, later, store):  # noqa: F811
    with following(store, model) as (log, earlier):
        append(log, [event("x", 110), event("a", 120, "u1"), event("y", 130), event("b", 135)], 1)
        snapshot = compacted(store, later)
        log.most_bytes = 1
        removing.compact(log, [earlier], by_age=False)
        assert Snapshot.latest(log)[0] == snapshot
        removing.erase(log, [earlier], "user", ["nobody"])
        with pytest.raises(ConfigError, match="has compacted the events"):
            earlier.check(Snapshot.latest(log)[0])


def test_the_log_is_compacted_when_the_snapshot_takes_most_of_the_store(ranker, store):
    with following(store, ranker) as (log, follower):
        append(log, LATER[:300])
        log.most_bytes = log.status().size
        while removing.compact(log, [follower], by_age=False):
            log.most_bytes = 400
        log.most_bytes = 2**20
        append(log, LATER[300:330])
        before, log.most_bytes = Snapshot.latest(log)[0], log.status().size
        assert before.size > log.most_bytes / 2
        removing.compact(log, [follower], by_age=False)
        assert Snapshot.latest(log)[0].position > before.position
