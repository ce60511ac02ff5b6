import random
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch

from recsys import JaggedBatch
from recsys.data import Loader, Split, prepare
from recsys.data.arrays import bag_values, make_bags
from recsys.data.cache import loader as loader_module
from recsys.data.cache.split import SplitWriter
from recsys.data.encode.records import Column, EncodedRows, Extent, HistoryLayout, RecordLayout
from tests.data.test_histories import KINDS, configure, random_log, random_settings

ROWS = 203


@pytest.fixture(autouse=True)
def _many_windows_and_tasks(monkeypatch):
    monkeypatch.setattr(loader_module, "BLOCK_ROWS", 8)
    monkeypatch.setattr(loader_module, "WINDOW_BLOCKS", 4)
    monkeypatch.setattr(loader_module, "_TASK_ROWS", 50)


@pytest.fixture
def split(tmp_path):
    """Every value of a row is derived from the row's number."""
    layout = RecordLayout(2, ("a", "b", "c"))
    numbers = np.arange(ROWS)
    ids = [Column(numbers + base) for base in (0, 1000, 2000)]
    layout.pack(EncodedRows(numbers[:, None] * [1, -1], ids, {"labels": numbers % 2})).tofile(
        tmp_path / "records"
    )
    return Split(tmp_path / "records", layout)


def row_numbers(batches):
    steps = []
    for batch in batches:
        rows = [int(value) for value in batch.dense[:, 0].tolist()]
        assert batch.dense[:, 1].tolist() == [-row for row in rows]
        assert batch.labels.tolist() == [row % 2 for row in rows]
        assert batch.sparse.values.tolist() == [row + base for base in (0, 1000, 2000) for row in rows]
        assert batch.sparse.lengths.tolist() == [[1] * len(rows)] * 3
        steps.append(rows)
    return steps


def assert_gathered_alike(split, device, batch_size, world_size=1):
    """On the device and on the host, for every rank, from the second step."""

    def parts(batch):
        named = vars(batch) | {f"sparse.{name}": part for name, part in vars(batch.sparse).items()}
        del named["sparse"], named["sparse.feature_capacity"]
        tensors = {name: named.pop(name) for name in list(named) if torch.is_tensor(named[name])}
        return named, tensors

    for rank in range(world_size):
        loader = Loader(split, batch_size, shuffle=True, rank=rank, world_size=world_size)
        expected = list(loader.epoch(3, 1))
        with mock.patch.object(loader_module, "free_memory", return_value=10**9):
            assert loader.keep_on(torch.empty(0, device=device).device)
        for found, batch in zip(loader.epoch(3, 1), expected, strict=True):
            assert found.dense.device.type == device
            assert found.sparse.feature_capacity in (None, batch.sparse.most_ids_in_a_feature())
            (others, tensors), (their_others, their_tensors) = parts(found.to("cpu")), parts(batch)
            assert others == their_others
            torch.testing.assert_close(tensors, their_tensors, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("batch_size", "world_size"), [(20, 1), (2, 3)])
def test_a_device_gathers_what_the_host_does(split, device, monkeypatch, batch_size, world_size):
    monkeypatch.setattr("recsys.data.cache.device_split._PIECE_BYTES", 1000)
    assert_gathered_alike(split, device, batch_size, world_size)


@pytest.mark.parametrize("more", [{"group": "user"}, {"encoding": "vocabulary", "raw": ["item"]}])
def test_a_device_gathers_histories_and_their_ages_as_the_host_does(tmp_path, device, more):
    draw = random.Random(1)
    settings = random_settings(draw, tmp_path) | more
    settings["histories"] |= {"seen": {"of": "item", "by": "user", "length": 3, "ages": False}}
    data = prepare(configure(tmp_path, random_log(draw, 90, 0, 10**5), **settings), kinds=KINDS)
    assert [history.ages is None for history in data.train.layout.histories] == [False, True]
    assert_gathered_alike(data.train, device, 11, 2)


def test_rows_that_would_crowd_the_device_stay_on_the_host(split, monkeypatch):
    monkeypatch.setattr(loader_module, "free_memory", lambda _: 2 * split.records.array.nbytes - 1)
    assert not Loader(split, 20, shuffle=True).keep_on(torch.device("cpu"))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("batch_size", [2, 7, 20, 101, 500])
@pytest.mark.parametrize("world_size", [1, 3])
def test_ranks_share_the_same_global_batches(split, shuffled, batch_size, world_size):
    whole = row_numbers(Loader(split, batch_size, shuffle=shuffled).epoch(1))
    order = [row for step in whole for row in step]
    assert sorted(order) == list(range(ROWS))
    assert (order != sorted(order)) == shuffled

    joined = [[] for _ in whole]
    for rank in range(world_size):
        loader = Loader(split, batch_size, shuffle=shuffled, rank=rank, world_size=world_size)
        assert len(loader) == len(whole)
        for step, (so_far, rows) in enumerate(zip(joined, row_numbers(loader.epoch(1)), strict=True)):
            assert loader.rows_before(step) == len(so_far)
            assert loader.global_rows(step) == len(whole[step])
            assert abs(len(rows) - len(whole[step]) / world_size) < 1
            so_far += rows
    assert joined == whole


@pytest.mark.parametrize("batch_size", [7, 20])
def test_an_epoch_resumes_at_any_step(split, batch_size):
    loader = Loader(split, batch_size, shuffle=True)
    whole = row_numbers(loader.epoch(2))
    for step in range(len(loader) + 1):
        assert row_numbers(loader.epoch(2, step)) == whole[step:]


def test_order_depends_on_seed_and_epoch(split):
    first_batches = [
        frozenset(row_numbers(Loader(split, 16, shuffle=True, seed=seed).epoch(epoch))[0])
        for seed, epoch in [(0, 0), (0, 1), (1, 0), (-1, 0)]
    ]
    assert len(set(first_batches)) == 4
    assert all(len({row // 8 for row in rows}) > 2 for rows in first_batches)


def test_the_order_is_that_of_earlier_releases(split):
    """A resumed run depends on it."""
    steps = row_numbers(Loader(split, 20, shuffle=True, seed=3).epoch(1))
    assert [rows[0] for rows in steps] == [3, 195, 51, 127, 23, 61, 161, 138, 130, 108, 111]


@pytest.mark.parametrize("weighted", [(), ("d",), ("a", "c", "d")])
@pytest.mark.parametrize(("batch_size", "world_size"), [(20, 1), (7, 3), (2, 3)])
def test_bags_stay_with_their_rows(tmp_path, device, weighted, batch_size, world_size):
    draw = np.random.default_rng(0)
    lengths = {"a": draw.integers(4, size=ROWS), "c": np.full(ROWS, 3), "d": draw.integers(30, size=ROWS)}
    for own in lengths.values():
        own[:10] = 0  # The first write has no ids at all.
    layout = RecordLayout(1, tuple("abcde"), tuple(lengths), weighted)
    bags = {name: make_bags(own, draw.integers(999, size=own.sum())) for name, own in lengths.items()}
    weights = {name: make_bags(lengths[name], draw.random(lengths[name].sum(), "f4")) for name in weighted}
    columns = {name: Column(draw.integers(999, size=ROWS)) for name in "be"}
    for name, lists in bags.items():
        columns[name] = Column(
            bag_values(lists), lengths[name], bag_values(weights[name]) if name in weights else None
        )
    rows = EncodedRows(
        np.arange(ROWS)[:, None], [columns[name] for name in "abcde"], {"labels": np.zeros(ROWS)}
    )
    writer = SplitWriter(tmp_path / "train.records", layout)
    for start, stop in pairwise([0, 10, 11, 90, ROWS]):
        writer.write(rows.cut(start, stop))
    split = Split(tmp_path / "train.records", layout)
    assert split.bag_sizes == {"b": 1, "e": 1} | {name: own.mean() for name, own in lengths.items()}

    ids = {name: lists.to_pylist() for name, lists in bags.items()}
    ids |= {name: columns[name].values[:, None].tolist() for name in "be"}
    seen = []
    for rank in range(world_size):
        options = {"rank": rank, "world_size": world_size, "pin_memory": device == "cuda"}
        for batch in Loader(split, batch_size, shuffle=True, **options).epoch(0):
            rows = batch.dense[:, 0].long().tolist()
            expected = JaggedBatch.from_lists(
                {name: [ids[name][row] for row in rows] for name in layout.features},
                {name: [own[row].as_py() for row in rows] for name, own in weights.items()} or None,
            )
            assert batch.sparse.values.tolist() == expected.values.tolist()
            assert batch.sparse.offsets.tolist() == expected.offsets.tolist()
            torch.testing.assert_close(batch.sparse.weights, expected.weights, rtol=0, atol=0)
            seen += rows
    assert sorted(seen) == list(range(ROWS))
    assert_gathered_alike(split, device, batch_size, world_size)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(("tick", "first", "last"), [(10**9, -5, 172_800), (1, -(2**63) + 1, 2**63 - 1)])
def test_a_record_keeps_the_least_and_the_largest_of_every_value(raw, tick, first, last):
    sizes = {"a": 1, "b": 2, "c": 2**20, "d": 2**20 + 1, "e": 2**31 - 1}
    layout = RecordLayout(
        1, (*sizes, "h"), ("h",), label_shape=(2,), has_weights=True, has_groups=True, has_raw_ids=raw,
        histories=(HistoryLayout(("h",), mock.Mock(), 64),), has_binary_labels=True, table_rows=sizes,
        extent=Extent(tick, first, last, 2**33),
    )  # fmt: skip
    draw, widest = np.random.default_rng(0), [-(2**63), -1, 2**63 - 1]
    ids = np.array([draw.choice(widest if raw else [0, size - 1], 200) for size in sizes.values()])
    starts, lengths, times = (
        draw.choice(ends, 200) for ends in ([0, 2**33], [0, 64], [first * tick, last * tick])
    )
    outcomes = {"labels": draw.choice([0, 1, np.nan], (200, 2)), "weights": draw.random(200, "f4")}
    outcomes["groups"], dense = draw.choice(widest, 200), draw.random((200, 1), "f4")
    rows = EncodedRows(dense, [*map(Column, ids), Column(ids[0], lengths)], outcomes)
    records = layout.pack(rows, times, [starts])[None]
    found = layout.unpack(records["floats"], records["words"].swapaxes(1, 2))
    batched = {name: values[None] for name, values in outcomes.items()}
    np.testing.assert_equal(
        found, (dense[None], ids[None], batched, [(starts[None], lengths[None])], times[None])
    )


def test_bad_arguments(split):
    with pytest.raises(ValueError, match="batch_size"):
        Loader(split, 0, shuffle=False)
    with pytest.raises(ValueError, match="rank 2"):
        Loader(split, 1, shuffle=False, rank=2, world_size=2)
    with pytest.raises(ValueError, match="start_step 4"):
        next(Loader(split, 100, shuffle=False).epoch(0, 4))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs a GPU")
def test_pinned_batches_reach_the_gpu(split):
    pinned = list(Loader(split, 20, shuffle=True, pin_memory=True).epoch(0))
    for batch in pinned:
        parts = (batch.dense, batch.labels, batch.sparse.values, batch.sparse.offsets)
        assert all(part.is_pinned() for part in parts)
    plain = list(Loader(split, 20, shuffle=True).epoch(0))
    assert plain[0].pin_memory().sparse.values.is_pinned()
    assert row_numbers(batch.to("cuda", non_blocking=True) for batch in pinned) == row_numbers(plain)
