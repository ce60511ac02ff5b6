"""A log is parsed, scanned and encoded part by part."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from recsys.data import DataError, read_batches, streaming, workers
from recsys.data.cache import cuts, partition, scanning, staging, writing
from recsys.data.cache.staged import StagedFile, StagedRows
from recsys.data.derive import events, timelines
from recsys.data.derive.event_log import EventLog
from recsys.data.derive.seen_rows import Overlap
from recsys.data.entries import write_tables
from recsys.data.events.reading import read_log
from recsys.data.parse.rows import TIME
from recsys.data.prefetch import map_ahead
from recsys.data.readers import columnar, text
from recsys.data.readers.row_file import Findings
from recsys.data.schema import Schema
from recsys.data.spread import each_of
from tests.data.shop_log import ROWS, as_csv, as_parquet, edited, prepared, saved, seen_by_model

_draw = random.Random(1)
RICH = edited(
    at=lambda at, row: 1_700_000_000 + 60 * _draw.randrange(5000),
    tags=lambda at, row: "|".join(f"t{_draw.randrange(40)}" for _ in range(at % 4)),
    scored=lambda at, row: "|".join(f"s{_draw.randrange(9)}:{_draw.randrange(5)}" for _ in range(at % 3)),
    note=lambda at, row: _draw.choice(["plain", 'a "quoted"\nline break', "a, b", "é\n\nx"]),
)
SETTINGS = {
    "time": "at",
    "lists": ["tags", "scored"],
    "list_weights": [["scored", "scored"]],
    "categorical": ["note"],
    "histories": {"seen": {"of": "item", "by": "user", "length": 5}},
    "rates": {"popular": {"by": "item", "lag_seconds": 0}},
}


def in_small_parts(monkeypatch, cores):
    monkeypatch.setattr(text, "_PART_BYTES", 1500)
    monkeypatch.setattr(columnar, "_PART_ROWS", 100)
    monkeypatch.setattr(scanning, "_MOST_PART_ROWS", 64)
    monkeypatch.setattr(partition, "_PART_CHUNKS", 2)
    monkeypatch.setattr(cuts, "_SAMPLE_STEP", 4)
    monkeypatch.setattr(timelines, "_BATCH_ROWS", 50)
    monkeypatch.setattr(workers, "available_cores", lambda sharers: cores)


def in_processes(monkeypatch):
    monkeypatch.setattr(workers, "_FEWEST_PROCESSES", 2)
    monkeypatch.setattr(workers, "_LARGE_BYTES", 0)


def everything(data):
    counts = [data.encoder.row_counts(table.name).tolist() for table in data.encoder.tables]
    keys = [table.keys.tolist() for table in data.encoder.tables]
    return seen_by_model(data), counts, keys, data.table, data.bag_sizes


@pytest.mark.parametrize(
    ("name", "split", "cores", "processes"),
    [("a.csv", "time", 1, False), ("a.parquet", "random", 3, False), ("a.csv", "random", 2, True)],
)
def test_neither_parts_nor_workers_change_the_result(tmp_path, monkeypatch, name, split, cores, processes):
    monkeypatch.setattr(partition, "CHUNK_ROWS", 32)
    content = as_csv(RICH, lineterminator="\r\n") if name == "a.csv" else as_parquet(RICH, row_group_size=70)
    items = saved(tmp_path / "items.csv", "item,brand\n" + "".join(f"{at},b{at % 3}\n" for at in range(18)))
    settings = SETTINGS | {"split": split, "side_tables": {"items": {"path": str(items), "key": "item"}}}
    whole = prepared(tmp_path / name, content, **settings)
    assert any(table.cold_starts for table in whole.encoder.tables if table.kind == "vocabulary")
    in_small_parts(monkeypatch, cores)
    if processes:
        in_processes(monkeypatch)
    assert everything(prepared(tmp_path / name, cache_dir=str(tmp_path / "other"), **settings)) == everything(
        whole
    )
    assert (len(list(tmp_path.glob("other/parsed/*/*/*/rows.arrow"))) > 10) == (name == "a.csv")


@pytest.mark.parametrize("distinct", [1, 7, 2**63])
def test_keys_that_are_sorted_part_by_part_have_the_places_of_one_sort(tmp_path, monkeypatch, distinct):
    monkeypatch.setattr(cuts, "_SAMPLE_STEP", 4)
    draw, parts = np.random.default_rng(0), []
    pieces = [draw.integers(-distinct, distinct, size) for size in (1, 40, 3, 64, 21)]
    for at, keys in enumerate(pieces):
        rows = write_tables([pa.table({"key": keys})], tmp_path / str(at))
        parts.append(StagedRows.of([StagedFile.at(tmp_path / str(at), rows)], [0]))
    ordered = np.sort(np.concatenate(pieces))
    with workers.Workers(tmp_path) as pool:
        found = cuts.SortedKeys(parts, lambda rows: rows["key"].to_numpy(), pool)
        for at, key in enumerate(ordered):
            assert found.at(at)[:2] == (key, cuts.ties_in(ordered, at))
            assert found.at(at).counts.tolist() == [np.count_nonzero(keys == key) for keys in pieces]


def test_a_sample_bounds_the_newest_events_of_a_log_in_any_order(tmp_path, monkeypatch):
    schema = prepared(tmp_path / "a.csv", as_csv(RICH), **SETTINGS).encoder.schema
    monkeypatch.setattr(events, "MOST_EVENT_IDS", 30)
    monkeypatch.setattr(events, "_SAMPLE_STEP", 4)
    draw = np.random.default_rng(0)
    pieces = [
        {TIME: draw.integers(50, size=size) * 10**9}
        | {name: draw.integers(3, size=size, dtype="u8") for name in ("user", "item")}
        for size in (1, 90, 3, 64, 21)
    ]
    every = np.sort(np.concatenate([events.event_ids(piece, schema) for piece in pieces]))
    least, *ids = events.newest_ids(partial(each_of, pieces), schema, EventLog())
    assert (least, ids) == (every[-31] + 1, every[every > every[-31]].tolist())


def test_a_shared_table_has_one_cold_start_for_each_id_however_the_files_are_cut(tmp_path, monkeypatch):
    rows, settings = edited(friend=lambda at, row: f"u{at * 7 % 40}"), {"shared_tables": [["user", "friend"]]}
    monkeypatch.setattr(scanning, "_MOST_PART_ROWS", 128)
    monkeypatch.setattr(writing, "_PIECE_ROWS", 40)
    whole = prepared(tmp_path / "a.csv", as_csv(rows), **settings)
    days = {f"day_{start}.csv": as_csv(rows[start : start + 50]) for start in range(0, len(rows), 50)}
    assert everything(prepared(tmp_path / "days", days, **settings)) == everything(whole)
    assert whole.encoder.row_counts("user")[0] == 40


@pytest.mark.parametrize(
    ("name", "save", "place"),
    [
        ("a.csv", as_csv, "line 452"),
        ("a.csv", lambda rows: "A title\n" + as_csv(rows, lineterminator="\r\n"), "line 453"),
        ("a.csv", lambda rows: as_csv(rows, lineterminator="\r"), "line 452"),
        ("a.parquet", lambda rows: as_parquet(rows, row_group_size=70), "row 451"),
    ],
)
def test_the_first_bad_row_is_named_whichever_part_has_it(tmp_path, monkeypatch, name, save, place):
    in_small_parts(monkeypatch, 3)
    with pytest.raises(DataError, match=f"{name}, {place}: column 'y' holds '?7"):
        prepared(tmp_path / name, save(edited(y=lambda at, row: 7 if at in (450, 590) else row["y"])))


@pytest.fixture
def parsed_rows(monkeypatch):
    sizes, parse = [], staging.parse_rows
    monkeypatch.setattr(
        staging, "parse_rows", lambda rows, schema: (sizes.append(len(rows)), parse(rows, schema))[1]
    )
    return sizes


def test_only_new_and_changed_files_are_parsed(tmp_path, parsed_rows):
    days = {"day_1.csv": as_csv(ROWS[:300]), "day_2.csv": as_csv(ROWS[300:500])}
    prepared(tmp_path / "log", days)
    grown = prepared(tmp_path / "log", {"day_3.csv": as_csv(ROWS[500:])}, min_count=3)
    assert sorted(parsed_rows) == [100, 200, 300]
    assert seen_by_model(grown) == seen_by_model(
        prepared(tmp_path / "log", cache_dir=str(tmp_path / "new"), min_count=3)
    )

    parsed_rows.clear()
    changed = prepared(tmp_path / "log", {"day_3.csv": as_csv(ROWS[500:550])})
    assert (parsed_rows, len(changed.train) + len(changed.valid) + len(changed.test)) == ([50], 550)
    assert len(list(tmp_path.glob("cache/parsed/*/*/*/rows.arrow"))) == 3


def test_an_ingest_that_fails_keeps_its_sound_parts(tmp_path, monkeypatch, parsed_rows):
    in_small_parts(monkeypatch, 1)
    expected, write = (
        seen_by_model(prepared(tmp_path / "a.csv", as_csv(), cache_dir=str(tmp_path / "b"))),
        staging.write_tables,
    )
    sizes = parsed_rows.copy()

    def fill_the_disk(tables, path):
        if len(parsed_rows) == 3:
            raise OSError("No space left on device")
        return write(tables, path)

    parsed_rows.clear()
    with monkeypatch.context() as full:
        full.setattr(staging, "write_tables", fill_the_disk)
        with pytest.raises(DataError, match="No space left"):
            prepared(tmp_path / "a.csv")
    damaged = next(tmp_path.glob("cache/parsed/*/*/*/rows.arrow"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    parsed_rows.clear()
    assert seen_by_model(prepared(tmp_path / "a.csv")) == expected
    assert parsed_rows[1:] == sizes[3:]


@pytest.mark.parametrize(
    ("settings", "labels"), [(SETTINGS | {"rates": {}}, True), ({"ignore": ["at"]}, False)]
)
def test_processes_read_rows_to_be_scored_as_threads_do(tmp_path, monkeypatch, settings, labels):
    encoder = prepared(tmp_path / "a.csv", as_csv(RICH), **settings).encoder

    def read(name):
        overlap = Overlap(encoder.seen_rows, encoder.schema)
        batches = list(read_batches(tmp_path / name, encoder, labels=labels, overlap=overlap))
        parts = ((each.dense, each.labels, each.sparse.values, each.sparse.weights) for each in batches)
        return [
            [part.tolist() for part in each if part is not None] for each in parts
        ], overlap.tally().tolist()

    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 4000)
    expected = read("a.csv")
    in_small_parts(monkeypatch, 2)
    in_processes(monkeypatch)
    monkeypatch.setattr(streaming, "_LARGE_TEXT_BYTES", 0)
    monkeypatch.setattr(streaming, "map_ahead", None)
    assert read("a.csv") == expected
    assert len(expected[0]) > 5
    saved(
        tmp_path / "b.csv",
        as_csv([row | {"note": "", "price": "x" if at == 450 else 1} for at, row in enumerate(RICH)]),
    )
    with pytest.raises(DataError, match=r"b\.csv, line 452: column 'price' holds 'x"):
        read("b.csv")


def test_a_killed_worker_is_an_error_that_says_so(tmp_path, monkeypatch):
    in_small_parts(monkeypatch, 2)
    in_processes(monkeypatch)
    with (
        pytest.raises(DataError, match="killed, perhaps for lack of memory"),
        workers.Workers(tmp_path) as pool,
    ):
        list(pool.map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(2), parts=2, size=1))


def test_an_error_stops_the_workers_that_are_in_the_middle_of_a_part(tmp_path, monkeypatch):
    in_small_parts(monkeypatch, 2)
    begun = threading.Event()

    def work(part):
        if part == 0:
            assert begun.wait(30)
            raise DataError("a bad row")
        for _ in map_ahead(time.sleep, [0.01] * 3000):
            begun.set()
        finished.append(part)

    finished = []
    with pytest.raises(DataError, match="a bad row"), workers.Workers(tmp_path) as pool:
        list(pool.map(work, range(2), parts=2, size=1))
    assert not finished


def test_arrow_reserves_no_memory_under_a_limit_on_what_is_reserved():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**36, -1))"
    code = f"{limit}; import recsys, pyarrow; print(pyarrow.default_memory_pool().backend_name)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "system"


def test_rows_are_prepared_without_torch(tmp_path):
    dataset = {
        "name": "custom",
        "label": "y",
        "path": str(saved(tmp_path / "a.csv", as_csv(RICH))),
        **SETTINGS,
    }
    code = (
        "import sys; from recsys.config.composing import Request; from recsys.data import prepare;"
        f"data = prepare(Request.of({{'dataset': {dataset}}}).from_scratch().dataset);"
        "print(len(data.train) > 0, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]


def test_an_event_is_stored_once_however_many_rows_see_it(tmp_path):
    rows = edited(at=lambda at, row: at, user=lambda at, row: f"u{at % 2}")
    history = {"of": "item", "by": "user", "length": 200, "lag_seconds": 0}
    data = prepared(tmp_path / "a.csv", as_csv(rows), time="at", time_unit="s", histories={"seen": history})
    assert data.bag_sizes["seen"] > 100
    assert {name: len(events) for name, events in data.test.events.items()} == dict.fromkeys(
        ("seen", "seen_age", "seen_y"), 600
    )
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/encoded/*/*.*s")) < 200 * len(rows)
    assert np.array_equal(data.train.events["seen"], data.test.events["seen"])


def test_a_retriever_learns_of_a_late_column_from_another_process(tmp_path, monkeypatch):
    rows = [{"user": at % 9, "item": at % 7} | ({"late": 1} if at > 400 else {}) for at in range(600)]
    (path := tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    in_small_parts(monkeypatch, 2)
    in_processes(monkeypatch)
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 1000)
    with workers.Workers(tmp_path) as pool:
        log = read_log([path], Schema("", (), ("user", "item")), findings := Findings(), pool, "")
    assert (len(log.users), list(findings.names)) == (600, ["user", "item", "late"])
