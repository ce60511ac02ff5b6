"""Ranks that share no disk prepare a log together, and get the batches that one process makes."""

import json
import os
import pickle
import random
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks import cluster
from recsys import UserError, urls
from recsys.api.retrieval.fitting import Retrieval
from recsys.api.starting import prepare_data
from recsys.config.composing import Request
from recsys.data import FeatureEncoder, Loader, arrays, entries, prepare, ranks
from recsys.data.cache import partition, preparation
from recsys.data.derive import timelines
from recsys.data.events.log import EVENTS_FILE
from recsys.data.events.preparation import prepare_events
from recsys.storage import file_digest, list_files, remove_folder
from recsys.training.warm_start import Start
from recsys.training.world import joined_world
from tests.cluster.stores import put
from tests.data.click_log import contents
from tests.data.shop_log import ROWS, as_csv, as_parquet, edited
from tests.data.test_parts import RICH, SETTINGS, everything, in_small_parts
from tests.retrieval import logs

pytestmark = pytest.mark.cluster


def settings_of(**dataset):
    return Request.of({"dataset": {"name": "custom", "label": "y", **dataset}}).from_scratch()


def batches(data, rank, size):
    """With a batch size that leaves a rank no row of the last step, and from the middle of an epoch too."""
    options = {"rank": rank, "world_size": size}
    loaders = [Loader(data.train, len(data.train) // 4 - 1, shuffle=True, **options)]
    loaders += [Loader(split, len(split) - 1, shuffle=False, **options) for split in (data.valid, data.test)]
    found = [contents(batch) for loader in loaders for batch in (*loader.epoch(0), *loader.epoch(1, 1))]
    return found, data.encoder.digest(), data.table, data.bag_sizes


def in_small_chunks(patch):
    patch.setattr(arrays, "_SAMPLE_ROWS", 300)
    patch.setattr(partition, "CHUNK_ROWS", 32)


def prepare_on_a_rank(environment, folder, dataset, stored, resumes, disks, full_at):
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.dict(os.environ, environment, clear=True),
        joined_world(torch.device("cpu")) as world,
    ):
        in_small_parts(patch, 2)
        in_small_chunks(patch)
        patch.setattr(ranks, "_MESSAGE_BYTES", 20_000)
        patch.setattr(timelines, "_BATCH_ROWS", 50)
        patch.setenv("RECSYS_CACHE_DIR", f"{folder}/{world.rank % (disks or world.size)}")
        if full_at and world.rank == 1:
            patch.setattr(Path, "open", with_no_room_for(full_at))
        urls._blocks.clear()
        checkpoint = SimpleNamespace(load_encoder=lambda: FeatureEncoder.load(stored))
        start = SimpleNamespace(checkpoint=checkpoint, resumes=resumes) if stored else Start()
        try:
            result = batches(prepare_data(settings_of(**dataset), start, world), world.rank, world.size)
        except UserError as error:
            result = str(error)
    fetched = {url.name for url, *_ in urls._blocks}
    Path(f"{folder}/{world.rank}.result").write_bytes(pickle.dumps((result, fetched)))


def with_no_room_for(pattern, open_path=Path.open):
    def opened(path, mode="r", *arguments, **options):
        if path.match(pattern) and "r" not in mode:
            raise OSError("No space left on device")
        return open_path(path, mode, *arguments, **options)

    return opened


@pytest.fixture
def on_ranks(worlds, store, tmp_path_factory, monkeypatch):
    in_small_chunks(monkeypatch)

    def run(size, folder=None, *, stored=None, resumes=False, disks=None, full_at=None, **dataset):
        folder = folder or tmp_path_factory.mktemp("hosts")
        dataset = {"cache_dir": str(store / "cache")} | dataset
        worlds(size).run(
            prepare_on_a_rank, dict(os.environ), folder, dataset, stored, resumes, disks, full_at
        )
        results = [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(size)]
        return folder, *map(list, zip(*results, strict=True))

    return run


def in_files(rows, size=50):
    return {f"{at // size}.parquet": as_parquet(rows[at : at + size]) for at in range(0, len(rows), size)}


def test_each_rank_prepares_and_holds_its_own_share(on_ranks, store, tmp_path, monkeypatch):
    items = "item,brand\n" + "".join(f"{at},b{at % 3}\n" for at in range(18))
    put(store, {"log": in_files(RICH), "items.csv": items})
    side_tables = {"items": {"path": str(store / "items.csv"), "key": "item"}}
    dataset = SETTINGS | {"path": str(store / "log"), "side_tables": side_tables}
    alone = prepare(settings_of(**dataset).dataset)
    folder, results, fetched = on_ranks(2, **dataset)
    assert results == [batches(alone, rank, 2) for rank in range(2)]
    assert fetched[1] == {f"{at}.parquet" for at in range(6, 12)}
    held = [{path.name for path in folder.glob(f"{rank}/shards/*/*") if path.is_dir()} for rank in range(2)]
    assert held == [{f"{split}-{rank}" for split in ("train", "valid", "test")} for rank in range(2)]

    # Other numbers of processes, on new machines, find the shards in the store.
    _, results, fetched = on_ranks(3, **dataset)
    assert (results, fetched) == ([batches(alone, rank, 3) for rank in range(3)], [set()] * 3)
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path))
    config = settings_of(**dataset, cache_dir=str(store / "cache")).dataset
    with mock.patch.object(preparation, "build_entry", side_effect=AssertionError):
        assert everything(prepare(config)) == everything(alone)
    remove_folder(next((store / "cache/shards").rglob("train.records")).parents[1])
    assert type((rebuilt := prepare(config)).train) is type(alone.train)
    assert everything(rebuilt) == everything(alone)
    # The store has both kinds of entry now, and the first machines still have the one that lost a shard.
    assert on_ranks(2, folder, **dataset)[1] == [batches(alone, rank, 2) for rank in range(2)]


def test_text_with_copies_and_a_held_out_file(on_ranks, store):
    rows = edited(edited(amount=lambda at, row: at + 0.5)[:400] * 2, delivery=lambda at, row: f"d{at}")
    held_out = edited(amount=lambda at, row: at + 0.25, delivery=lambda at, row: f"e{at}")[400:]
    put(store, {"a.csv": as_csv(rows), "b.csv": as_csv(held_out)})
    dataset = {"path": str(store / "a.csv"), "test_path": str(store / "b.csv"), "categorical": ["delivery"]}
    with pytest.warns(match="delivery"):
        alone = prepare(settings_of(**dataset).dataset)
    assert alone.encoder.seen_rows.has_copies
    assert on_ranks(3, **dataset)[1] == [batches(alone, rank, 3) for rank in range(3)]


def feed(first_hour, hours):
    """The rows of an hour have one time, one user has most of them, and all are in one shop."""
    draw = random.Random(first_hour)
    return edited(
        at=lambda at, row: 1_700_000_000 + 3600 * (first_hour + draw.randrange(hours)),
        user=lambda at, row: "busy" if draw.random() < 0.7 else row["user"],
        shop=lambda at, row: "only",
    )


@pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")
@pytest.mark.parametrize(
    ("size", "hours", "more"),
    [
        (2, 2, {"lag_seconds": 0}),
        (3, 40, {"forget_after": 1, "negative_rate": 0.5}),
        (4, 40, {"split": "random"}),
    ],
)
def test_any_number_of_ranks_joins_the_same_histories_and_rates(
    on_ranks, store, tmp_path, monkeypatch, size, hours, more
):
    """The shop's one key, like that of the rate of all rows, leaves the other ranks with no events."""
    in_small_parts(monkeypatch, 1)
    dataset = {
        "time": "at",
        "histories": {
            "seen": {"of": "item", "by": "user", "length": 5},
            "sold": {"of": "item", "by": "shop", "where": "y", "length": 3, "lag_seconds": 60},
        },
        "rates": {"active": {"by": "user"}, "liked": {"by": ["user", "item"], "lag_seconds": 0}},
        **more,
    }
    first = feed(0, hours)
    # The next day's log repeats some rows, and has late ones. Its two files leave some ranks with none.
    put(store, {"1": in_files(first), "2": in_files(first[:100] + feed(hours - 1, 40), 350)})
    earlier = None
    for day in ("1", "2"):
        dataset["path"] = str(store / day)
        alone = prepare(settings_of(**dataset).dataset, encoder=earlier, add_counts=bool(earlier))
        _, results, _ = on_ranks(size, stored=earlier and tmp_path / "1", **dataset)
        assert results == [batches(alone, rank, size) for rank in range(size)]
        (earlier := alone.encoder).save(tmp_path / day)
    assert len(earlier.event_log.bounds) == 3


def test_hosts_with_no_cache_in_the_store_share_the_work_and_write_nothing_there(on_ranks, store, tmp_path):
    put(store, in_files(RICH))
    dataset = SETTINGS | {"path": str(store), "cache_dir": None}
    alone = prepare(settings_of(**dataset).dataset)
    expected = [batches(alone, rank, 3) for rank in range(3)]
    folder, results, fetched = on_ranks(3, disks=2, **dataset)
    assert (results, fetched[1]) == (expected, {f"{at}.parquet" for at in range(4, 8)})
    assert {path.parent.name for path in folder.glob("1/shards/*/*/train.records")} == {"train-1", "entry"}
    alone.encoder.save(tmp_path)
    resumed = {"stored": tmp_path, "resumes": True, "disks": 2, **dataset}
    assert on_ranks(3, folder, **resumed)[1:] == (expected, [set()] * 3)
    assert on_ranks(3, **resumed)[1] == expected  # On new hosts.

    next(folder.glob("1/shards/*/train-1/train.records")).write_bytes(b"damaged")
    assert on_ranks(3, folder, disks=2, **dataset)[1] == expected
    assert [len(list(folder.glob(f"{disk}/shards/*"))) for disk in range(2)] == [1, 1]
    assert sorted(list_files(store)) == sorted(in_files(RICH))

    # On one disk, rank 0 makes an entry that an export finds too.
    folder, results, fetched = on_ranks(3, disks=1, **dataset)
    assert (results, fetched[1:], list(folder.glob("*/shards"))) == (expected, [set()] * 2, [])


def test_a_new_leader_reuses_the_shards_that_the_other_hosts_have(on_ranks, store):
    put(store, in_files(RICH))
    dataset = SETTINGS | {"path": str(store), "cache_dir": None}
    folder, expected, _ = on_ranks(2, **dataset)
    remove_folder(folder / "0")
    assert on_ranks(2, folder, **dataset)[1] == expected
    assert len(list(folder.glob("1/shards/*"))) == 1


def test_an_entry_that_another_job_built_meanwhile_must_be_usable_too(tmp_path):
    def build(hosts):
        return lambda folder: {"hosts": hosts}

    def is_ours(built):
        return built["hosts"] == "ours"

    entries.build_once(tmp_path / "entry", build("theirs"), rebuildable=True)
    assert is_ours(entries.build_once(tmp_path / "entry", build("ours"), rebuildable=True, is_usable=is_ours))


def test_an_ingest_that_fails_amid_the_counts_leaves_none_anywhere(on_ranks, store):
    put(store / "log", in_files(ROWS))
    folder, messages, _ = on_ranks(2, full_at="counts-*", path=str(store / "log"))
    assert all("No space left on device" in message for message in messages)
    assert {name.split("/")[0] for name in list_files(store)} == {"log"}
    assert [path for path in folder.glob("*/**/*") if path.is_file() and path.suffix != ".lock"] == []


def read_events_on_a_rank(environment, folder, dataset):
    with mock.patch.dict(os.environ, environment, clear=True), joined_world(torch.device("cpu")) as world:
        os.environ["RECSYS_CACHE_DIR"] = f"{folder}/{world.rank}"
        urls._blocks.clear()
        data = Retrieval.prepare(Request.of({"dataset": dataset}).from_scratch(), Start(), world)
    data.encoder.save(folder / f"events-{world.rank}")
    assert world.is_first or {url.name for url, *_ in urls._blocks} == {"2.parquet", "3.parquet"}


@pytest.mark.parametrize("has_cache", [True, False])
def test_ranks_share_the_reading_of_a_retrievers_log(worlds, store, tmp_path, has_cache):
    rows = logs.events()
    for at, places in enumerate(np.array_split(np.arange(len(rows)), 4)):
        put(store / f"log/{at}.parquet", rows.iloc[places].to_parquet(index=False))
    dataset = {"name": "custom", "path": str(store / "log"), "user": "user", "item": "item", "time": "at"}
    worlds(2).run(
        read_events_on_a_rank,
        dict(os.environ),
        tmp_path,
        dataset | {"cache_dir": str(store / "c") if has_cache else None},
    )
    alone = prepare_events(Request.of({"dataset": dataset}).from_scratch(), None, resumes=False)
    alone.encoder.save(tmp_path / "alone")
    assert (
        len({file_digest(tmp_path / name / EVENTS_FILE) for name in ("alone", "events-0", "events-1")}) == 1
    )


def test_one_ranks_bad_row_is_every_ranks_error(on_ranks, store):
    put(store / "log", in_files(edited(ROWS, y=lambda at, row: 7 if at == 560 else row["y"])))
    for message in on_ranks(2, path=str(store / "log"))[1]:
        assert f"{store}/log/11.parquet, row 11: column 'y' holds" in message


def test_the_benchmark(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sizes = ["--rows", "4000", "--files", "2", "--ranks", "2", "--repeats", "1"]
    cluster.main(["--store", str(store), *sizes, "--json", str(tmp_path / "rows.json")])
    _, disk, alone, *_, first, second = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert alone["fetched_mb"] == disk["log_mb"]
    assert second["fetched_mb"] == pytest.approx(disk["log_mb"] / 2, rel=0.1)
    assert first["thrice_mb"] == 0
    assert cluster._bytes_fetched_thrice([("a", 0, 9), ("a", 2, 6), ("a", 4, 8), ("b", 0, 9)]) == 2
    assert not store.exists()
