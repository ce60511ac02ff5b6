"""A served score is the one that `evaluate` gives, after any events and across reloads."""

import shutil
import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from recsys.data import DataError
from recsys.data.derive import events, live_state
from recsys.data.derive.event_log import EventLog
from recsys.data.parse.rows import TIME
from recsys.inference import load
from tests.serving.servers import serving, wait_for
from tests.serving.state.models import FIRST, START, feed, feed_model, fit, replayed
from tests.serving.state.stores import Embedded, compacted

LATER = feed(400, 101, START + 3000)
# The second model's log ends in the middle of the later rows, and lacks every fifth of them.
LOGGED = [row for n, row in enumerate(LATER[:200]) if n % 5]
pytestmark = pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    first = feed_model(tmp_path_factory.getbasetemp())
    return first, fit(FIRST[-50:] + LOGGED, tmp_path_factory.mktemp("feed") / "second", init_from=first)


@pytest.fixture(autouse=True)
def _small_layers(monkeypatch):
    monkeypatch.setattr(live_state, "_SMALL_LAYER", 4)
    monkeypatch.setattr(live_state, "_GROWTH", 2)
    monkeypatch.setattr(live_state, "_FEWEST_FOLDED", 40)
    monkeypatch.setattr("recsys.serving.state.following._MOST_MERGED", 20)


def probes(at):
    """They share a time, so in `evaluate` none sees another."""
    return [row | {"at": at} for row in feed(16, 102, 0)]


@pytest.mark.parametrize("compacts", [False, True], ids=["whole", "compacted"])
def test_random_events_some_late_and_some_repeated(models, store, tmp_path, compacts):
    seed = int(isinstance(store, Embedded)) + 2 * compacts
    draw, folder = np.random.default_rng(seed), shutil.copytree(models[0] / "model", tmp_path / "served")
    delays = draw.exponential(100, len(LATER)) * (draw.random(len(LATER)) < 0.3)
    arrivals = [LATER[at] for at in (np.arange(len(LATER)) + delays).argsort()]
    arrivals.insert(350, arrivals[10])  # Another event, since it has a key of its own.
    cuts = sorted({0, len(arrivals), *draw.integers(len(arrivals), size=40).tolist()})
    predictor, posted = load(models[0]), []
    with serving(folder, state=store.address, poll_seconds=0.01) as client:
        for number, (start, stop) in enumerate(pairwise(cuts)):
            posted += arrivals[start:stop]
            for _ in range(draw.integers(1, 3)):
                body, key = {"rows": arrivals[start:stop]}, {"Idempotency-Key": str(number)}
                assert client.call("/events", body, key)[0] == 200
            newest = max(row["at"] for row in posted + LOGGED * (number >= 15))
            rows = probes(newest + number % 3 + 1)
            answer = client.predict(rows)
            if number == 15:
                shutil.copytree(models[1] / "model", folder, dirs_exist_ok=True)
                wait_for(lambda rows=rows, old=answer: client.predict(rows)["model"] != old["model"])
                predictor, answer = load(models[1]), client.predict(rows)
            if compacts and number in (20, 30):
                assert compacted(store, folder).position
                with serving(folder, state=store.address) as restarted:
                    assert restarted.predict(rows) == answer
            if number % 8 == 7 or stop == len(arrivals):
                served = np.transpose(list(answer["predictions"].values()))
                np.testing.assert_allclose(
                    served, replayed(predictor, posted + rows)[-len(rows) :], rtol=1e-5
                )
                assert not np.allclose(served, predictor(_columns(rows)), rtol=1e-4)


@pytest.mark.parametrize("rows", [LATER[:60], FIRST[-30:]], ids=["later rows", "the model's own test rows"])
def test_predicting_each_row_and_then_observing_it(models, rows):
    predictor, found = load(models[0]), []
    expected = replayed(predictor, rows)
    for row in rows:
        found.append(predictor(_columns([row]))[0])
        predictor.observe([row])
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_time_to_come_and_a_weight_that_would_overflow_are_refused(models):
    for change in ({"at": int(time.time()) + 365 * 86_400}, {"weight": 1e15}):
        with pytest.raises(DataError, match=f"row 2: column {next(iter(change))!r} holds"):
            load(models[0]).observe([LATER[0], LATER[1] | change])


def test_folding_keeps_the_scores_and_stops_the_growth(models):
    whole, folded, sizes = load(models[0]), load(models[0]), []
    for day in range(1, 7):
        rows = feed(400, day, START + 86_400 * day)
        for predictor in (whole, folded):
            predictor.observe(rows)
        folded.follow(folded.state.with_arrays(arrays := folded.state.fold().arrays()))
        sizes.append(sum(array.nbytes for array in arrays.values()))
        for behind in (0, 600):
            asked = _columns(probes(rows[-1]["at"] - behind))
            assert (whole(asked) == folded(asked)).all()
    assert sizes[-1] < 1.1 * sizes[0]


def test_a_long_log_tells_only_its_newest_events_apart(models, monkeypatch):
    monkeypatch.setattr(events, "MOST_EVENT_IDS", 3)
    predictor = load(models[0])
    schema, stored = predictor.encoder.schema, predictor.encoder.event_log
    assert len(predictor.encoder.with_merged_counts().event_log.event_ids) == 1 + len(FIRST)
    one = np.ones(1, np.uint64)
    pieces = [{TIME: np.array([second * 10**9]), "user": one, "item": one} for second in range(20, 0, -1)]
    ids = events.newest_ids(lambda function: map(function, pieces), schema, EventLog())
    assert ids[1:].tolist() == [events.event_ids(piece, schema).item() for piece in pieces[2::-1]]
    assert events.presumed_until(EventLog(event_ids=ids)) == 17 * 10**9 - 1

    # With no ids at all, as in an earlier release's model, only the time tells.
    predictor.follow(replace(predictor.state, stored=replace(stored, event_ids=ids[:0])))
    before = predictor(asked := _columns(probes(START + 9000)))
    predictor.observe(FIRST)
    assert (predictor(asked) == before).all()
    predictor.observe(LATER[:9])
    assert (predictor(asked) != before).any()


def _columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}
