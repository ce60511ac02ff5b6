"""Ranks that share no disk prepare a log together, and get the batches that one process makes."""

import json
import os
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks import cluster
from recsys import UserError, urls
from recsys.api.retrieval.fitting import Retrieval
from recsys.api.starting import prepare_data
from recsys.config.composing import Request
from recsys.data import Loader, arrays, prepare
from recsys.data.cache import preparation
from recsys.data.events.log import EVENTS_FILE
from recsys.data.events.preparation import prepare_events
from recsys.storage import file_digest, remove_folder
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


def prepare_on_a_rank(environment, folder, dataset):
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.dict(os.environ, environment, clear=True),
        joined_world(torch.device("cpu")) as world,
    ):
        in_small_parts(patch, 2)
        patch.setattr(arrays, "_SAMPLE_ROWS", 300)
        patch.setenv("RECSYS_CACHE_DIR", f"{folder}/{world.rank}")
        urls._blocks.clear()
        try:
            result = batches(prepare_data(settings_of(**dataset), Start(), world), world.rank, world.size)
        except UserError as error:
            result = str(error)
    fetched = {url.name for url, *_ in urls._blocks}
    Path(f"{folder}/{world.rank}.result").write_bytes(pickle.dumps((result, fetched)))


@pytest.fixture
def on_ranks(worlds, store, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(arrays, "_SAMPLE_ROWS", 300)

    def run(size, folder=None, **dataset):
        folder = folder or tmp_path_factory.mktemp("hosts")
        dataset = dataset | {"cache_dir": str(store / "cache")}
        worlds(size).run(prepare_on_a_rank, dict(os.environ), folder, dataset)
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


def read_events_on_a_rank(environment, folder, dataset):
    with mock.patch.dict(os.environ, environment, clear=True), joined_world(torch.device("cpu")) as world:
        os.environ["RECSYS_CACHE_DIR"] = f"{folder}/{world.rank}"
        urls._blocks.clear()
        data = Retrieval.prepare(Request.of({"dataset": dataset}).from_scratch(), Start(), world)
    data.encoder.save(folder / f"events-{world.rank}")
    assert world.is_first or {url.name for url, *_ in urls._blocks} == {"2.parquet", "3.parquet"}


def test_ranks_share_the_reading_of_a_retrievers_log(worlds, store, tmp_path):
    rows = logs.events()
    for at, places in enumerate(np.array_split(np.arange(len(rows)), 4)):
        put(store / f"log/{at}.parquet", rows.iloc[places].to_parquet(index=False))
    dataset = {"name": "custom", "path": str(store / "log"), "user": "user", "item": "item", "time": "at"}
    worlds(2).run(
        read_events_on_a_rank, dict(os.environ), tmp_path, dataset | {"cache_dir": str(store / "c")}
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
