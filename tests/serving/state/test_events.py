"""The routes that write, on both stores."""

import pickle
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import permutations
from pathlib import Path

import pytest

from recsys.data import DataError, DataWarning
from recsys.data.parse.rows import TIME
from recsys.inference import load
from recsys.inference.observing import all_columns
from recsys.serving.state.store import Entry
from tests.inference.shop import run_command
from tests.serving.servers import ROW, Client, serving, wait_for
from tests.serving.state.models import START, counter, event, feed, feed_model
from tests.serving.state.stores import Embedded, opened

pytestmark = pytest.mark.filterwarnings("ignore:.*unknown to the model")


@pytest.fixture
def model(tmp_path_factory):
    return counter(tmp_path_factory.getbasetemp())


@pytest.fixture
def live(model, store):
    with serving(model, state=store.address) as client:
        yield client


def post(client, *rows, key=None, path="/events"):
    return client.call(path, {"rows": rows}, key and {"Idempotency-Key": key})


def score(client, row):
    return client.predict([row])["predictions"]["probability"][0]


def sees(client, model, at, events, count, user="u7"):
    """Whether the score is that of a row which brings this history and count, and not that of others."""
    items, ages = list(events), [at - time for time in events.values()]
    row = {"user": user, "item": "a", "at": at}
    brought = {
        "seen": [items, items, ["c", *items[1:]]],
        "seen_age": [ages, ages, ages or [1]],
        "shown_count": [count, count + 1, count],
    }
    right, *wrong = load(model)(brought, context=row)
    assert min(abs(right - other) for other in wrong) > 1e-6
    return abs(score(client, row) - right) < 3e-7


def test_events_count_in_time_order_whatever_their_own(live, model):
    for number, order in enumerate(permutations([("c", 30.7), ("a", 10), ("b", 30.5)])):
        for item, at in order:
            assert post(live, event(item, at, user := f"new{number}")) == (200, {"accepted": 1})
        assert sees(live, model, 40, {"b": 30.5, "c": 30.7}, 3, user)
    assert sees(live, model, 30.7, {"a": 10, "b": 30.5}, 2, user)


def test_a_key_counts_once_on_any_worker_and_after_a_restart(model, store):
    with serving(model, state=store.address) as first, serving(model, state=store.address) as second:
        for client, key in ((first, "one"), (first, "two"), (second, "one")):
            assert post(client, event("a", 10), key=key) == (200, {"accepted": 1})
        assert score(first, event("a", 20)) == score(second, event("a", 20))
        assert post(second, event("b", 10), key="one")[0] == 422
    store.stop()
    store.start()
    with serving(model, state=store.address) as client:
        assert post(client, event("a", 10), key="one") == (200, {"accepted": 1})
        brought = {"seen": ["a", "a"], "seen_age": [10, 10]}
        scores = [score(client, event("a", 20) | brought | {"shown_count": count}) for count in (2, 3)]
        assert scores[0] == score(client, event("a", 20)) != scores[1]
        assert client.metric("recsys_events_total", outcome="repeated") == 1


def test_requests_that_share_a_write_keep_their_own_answers(live, model):
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda n: post(live, *[event("a", 10 + n)] * n, key=f"key{n}"), [*range(1, 9)] * 4)
        assert list(answers) == [(200, {"accepted": n}) for n in range(1, 9)] * 4
    assert live.metric("recsys_events_total", outcome="accepted") == 36
    assert live.metric("recsys_events_total", outcome="repeated") == 3 * 36


def test_a_batch_with_a_bad_event_counts_for_nothing(live, model):
    post(live, event("a", 10))
    for bad, cause in [
        (event("z", time.time() + 365 * 86_400), "column 'at' holds"),
        (event("z", 1_700_000_000), "column 'at' holds 1700000000, which is not a time in the unit"),
        (event("z", "soon"), "column 'at' holds 'soon'"),
        (event("z", None), "column 'at' holds an empty value"),
        (event("z", 15, clicked=7), "column 'clicked' holds 7"),
        (event("z", 15, clicked=None), "column 'clicked' holds an empty value"),
        (event(["z"], 15), "column 'item' holds a list"),
        (event({"z": 1}, 15), "column 'item' must hold text"),
        ({"item": "z", "at": 15, "clicked": 1}, "column 'user' is missing"),
    ]:
        status, answer = post(live, event("x", 11), event("y", 12), bad)
        assert (status, answer["error"][: 7 + len(cause)]) == (400, f"row 3: {cause}")
    assert post(live, {"user": "u7", "item": "z"})[1] == {
        "error": "an event needs the columns 'at', 'clicked'"
    }
    assert post(live)[0] == post(live, event("z", 15) | {"price": "dear"})[0] == 400
    post(live, event("b", 20))
    assert sees(live, model, 40, {"a": 10, "b": 20}, 2)
    assert live.metric("recsys_events_total", outcome="accepted") == 2
    assert live.metric("recsys_events_total", outcome="refused") == 8 * 3 + 3


def test_a_reload_counts_no_event_twice_and_loses_no_late_one(model, store, tmp_path, tmp_path_factory):
    later = counter(tmp_path_factory.getbasetemp(), ("x", 110, "u7"), ("a", 120, "u1"))
    folder = shutil.copytree(model / "model", tmp_path / "served")
    with serving(folder, state=store.address, poll_seconds=0.02) as client:
        for item, at in (("x", 110), ("y", 130), ("z", 105)):
            post(client, event(item, at))
        assert sees(client, model, 140, {"x": 110, "y": 130}, 3)
        for deployed in (later, model):
            before = client.predict([event("a", 140)])["model"]
            shutil.copytree(deployed / "model", folder, dirs_exist_ok=True)
            wait_for(lambda before=before: client.predict([event("a", 140)])["model"] != before)
            assert sees(client, deployed, 140, {"x": 110, "y": 130}, 3)
            assert sees(client, deployed, 125, {"z": 105, "x": 110}, 2)


def test_a_side_row_scores_as_a_request_that_brings_its_columns(live, model):
    def asked(item, **brought):
        return score(live, event(item, 20) | brought)

    expected = [
        asked("scarf", brand="b2", price=7.5),
        asked("scarf", brand="b2", price=1),
        asked("a", price=9),
    ]
    assert len({*expected, asked("scarf"), asked("a")}) == 5
    rows = [{"item": "scarf", "brand": brand, "price": 7.5} for brand in ("b1", "b2")]
    assert post(live, *rows, path="/side_tables/items") == (200, {"accepted": 2})
    assert asked("scarf") == expected[0]
    post(live, {"Item": "scarf", "price": 1}, {"Item": "a", "price": 9}, path="/side_tables/items")
    assert [asked("scarf"), asked("a")] == expected[1:]
    for name, row, cause in [
        ("users", {"item": "a", "price": 1}, "there is no side table 'users'; the model has 'items'"),
        ("items", {"item": "a", "cost": 1}, "needs 'item', and some of"),
        ("items", {"item": " ", "price": 1}, "row 1: column 'item' holds ' ', which is not a key"),
    ]:
        status, answer = post(live, row, path=f"/side_tables/{name}")
        assert status == 400
        assert cause in answer["error"]
    assert live.metric("recsys_side_rows_total", outcome="accepted") == 4


def test_while_the_store_is_down_it_answers_503(live, model, store, artifact):
    with serving(artifact, state=store.address) as needs_none:
        post(live, event("a", 10))
        assert 0 <= live.metric("recsys_state_age_seconds") < 60
        assert (live.metric("recsys_state_up"), live.metric("recsys_state_bytes") > 0) == (1, True)
        store.stop()
        assert post(live, event("z", 15))[0] == post(live, event("a", 40), path="/predict")[0] == 503
        assert live.metric("recsys_state_up") == 0
        assert needs_none.predict([ROW])
    store.start()
    assert post(live, event("b", 20))[0] == 200
    assert sees(live, model, 40, {"a": 10, "b": 20}, 2)


def test_a_full_state_refuses_events_and_keeps_those_that_it_has(model, store):
    with serving(model, state=store.address, max_state_bytes=170, poll_seconds=60) as client:
        statuses = [post(client, event(item, at))[0] for item, at in (("a", 10), ("b", 20), ("z", 30))]
        assert statuses == [200, 200, 507]
        assert sees(client, model, 40, {"a": 10, "b": 20}, 2)


def test_erasing_a_user_leaves_the_others(model, store):
    odd = "'); DROP TABLE entries; --\r\nFLUSHALL\r\n{recsys}:entries"
    with (
        serving(model, state=store.address) as first,
        serving(model, state=store.address, poll_seconds=0.02) as other,
    ):
        post(first, event("a", 10, odd), event("z", 11), event("b", 20, odd), key=odd.replace("\r\n", " "))
        post(first, event("x", 12))
        assert sees(other, model, 40, {"z": 11, "x": 12}, 2)
        with opened(store) as log:
            replaced = [packed for _, packed in log.read(0)]
        assert first.call("/erase", {"column": "customer", "ids": ["u7"]})[0] == 400
        assert first.call("/erase", {"column": "user", "ids": ["u7", 5]}) == (200, {"erased": 2})
        assert sees(first, model, 40, {}, 0)
        wait_for(lambda: sees(other, model, 40, {}, 0))
        assert sees(other, model, 40, {"a": 10, "b": 20}, 2, odd)
        with opened(store) as log:
            ((_, kept),) = log.read(0)
            assert Entry.unpack(kept).columns["user"] == [odd, odd]
            assert log.status().size == sum(len(packed) for _, packed in log.read(-1))

        def is_gone():
            files = (path for path in store.folder.rglob("*") if path.is_file() and "-shm" not in path.name)
            try:
                return not any(
                    packed in content for content in map(Path.read_bytes, files) for packed in replaced
                )
            except FileNotFoundError:  # Valkey is replacing it.
                return False

        wait_for(is_gone, 10)


def test_a_worker_that_is_far_behind_says_so_until_it_has_caught_up(live, model, store, monkeypatch):
    monkeypatch.setattr("recsys.serving.state.following._MOST_SECONDS", 0)
    monkeypatch.setattr("recsys.serving.reloading.Models.maintain", lambda _: None)
    entries = [Entry(at * 10**9, None, all_columns([event("ab"[at % 2], at)])) for at in range(10, 610)]
    with opened(store) as log:
        log.append([(entry.pack(), b"", b"") for entry in entries])
    assert post(live, event("a", 700), path="/predict")[1] == {
        "error": "this worker is still reading the state"
    }
    wait_for(lambda: post(live, event("a", 700), path="/predict")[0] == 200)
    assert score(live, event("a", 700)) == score(live, event("a", 700) | {"shown_count": 600})


def test_plain_values_get_the_answer_of_the_parser(tmp_path_factory):
    """A batch of plain values is checked without it."""
    posted = load(feed_model(tmp_path_factory.getbasetemp()))._posted
    odd = [None, True, 0, 1, 1.0, 0.5, -1, 7, 1e14, 1e16, 10**30, 10**400, "1", "x", [1]]
    times = [START * 10**power for power in range(10)] + [START + 0.1, START * 1e9, 2023111500, 1.89e9, 4e9]

    def answer(columns, **options):
        try:
            return posted.events(columns, **options)[TIME].max()
        except DataError as error:
            return str(error)

    plain = all_columns(feed(8, 0, START))
    assert [*posted.events(plain, only_check=True)] == [TIME]
    for name in ("at", "click", "ms", "bought", "weight"):
        for value in odd + times * (name == "at"):
            for cells in ([value] * 8, [*plain[name][1:], value]):
                assert answer(plain | {name: cells}, only_check=True) == answer(plain | {name: cells})


def test_a_model_takes_what_it_can_read_of_another_s_events(model, store):
    with opened(store) as log:
        batches = [[event("a", 10)], [event("z", 15, clicked="maybe")], [event("b", 20)]]
        columns = [{name: [row[name] for row in rows] for name in rows[0]} for rows in batches]
        columns.append({"item": ["z"], "at": [25], "clicked": [1]})
        log.append([(Entry(10**11, None, each).pack(), b"", b"") for each in columns])
    with serving(model, state=store.address) as client:
        assert sees(client, model, 40, {"a": 10, "b": 20}, 2)


def test_the_routes_have_the_guards_of_the_others(model, tmp_path, client):
    for path in ("/events", "/side_tables/items", "/erase"):
        status, answer = post(client, event("a", 10), path=path)
        assert (status, "state=" in answer["error"]) == (409, True)
    with serving(
        model, "s3cret", state=str(tmp_path), max_rows=2, max_list_length=1, max_body_bytes=500
    ) as guarded:
        assert post(Client(guarded.port), event("a", 10))[0] == 401
        assert [post(guarded, *[event("a", 10)] * count)[0] for count in (2, 3, 20)] == [200, 400, 413]
        assert "holds 2 items; the limit is 1" in post(guarded, event("a", 10) | {"seen": "a|b"})[1]["error"]
        described = guarded.call("/openapi.json")[1]["paths"]["/side_tables/{name}"]["post"]
        assert [each["name"] for each in described["parameters"]] == ["name", "Idempotency-Key"]
        assert [path.name for path in (tmp_path, *tmp_path.iterdir()) if path.stat().st_mode & 0o077] == []


def test_a_state_that_cannot_be_used_stops_the_start(model, tmp_path):
    with (
        opened(Embedded(tmp_path / "newer")),
        closing(sqlite3.connect(tmp_path / "newer/state.sqlite")) as file,
    ):
        file.execute("PRAGMA user_version = 2")
    for state, message in {
        "newer": "has format version 2, and this recsys reads 1; upgrade it",
        ".": "holds other files",
        "ftp://me:s3cret@127.0.0.1": "state must be a folder, or an address like redis://",
    }.items():
        outcome = run_command("serve", tmp_path, f"run={model}", "port=0", f"state='{state}'")
        assert (outcome.status, message in outcome.err, "s3cret" in outcome.err) == (1, True, False)


def test_a_predictor_does_the_same_in_one_process(model, artifact, tmp_path):
    predictor, row = load(model), {"user": ["u7"], "item": ["scarf"], "at": [40]}
    brought = {"seen": [["b", "c"]], "seen_age": [[9.5, 9.3]], "shown_count": [3], "brand": ["b2"]}
    expected = predictor(row | brought)
    (tmp_path / "events.csv").write_text("user,item,at,clicked\nu7,c,30.7,1\n")
    predictor.observe(tmp_path / "events.csv")
    predictor.observe({"user": ["u7"], "item": ["a"], "at": [10], "clicked": [0]})
    with pytest.raises(DataError, match="row 2: column 'clicked' holds 7"):
        predictor.observe([event("z", 35), event("z", 36, clicked=7)])
    predictor = pickle.loads(pickle.dumps(predictor))
    predictor.observe([event("b", 30.5)])
    predictor.update("items", {"item": ["scarf"], "brand": ["b2"]})
    (tmp_path / "row.csv").write_text("user,item,at\nu7,scarf,40\n")
    assert predictor(row) == expected == pytest.approx(predictor(tmp_path / "row.csv"), abs=1e-6)
    with pytest.warns(DataWarning, match=r"dataset\.lag_seconds"):
        load(artifact).observe([ROW | {"clicked": 1}])
