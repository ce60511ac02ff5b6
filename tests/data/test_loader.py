import numpy as np
import pytest
import torch

from recsys.data import Loader, Split, shuffle
from recsys.data import loader as loader_module
from recsys.data.records import RecordLayout

ROWS = 203


@pytest.fixture(autouse=True)
def _many_windows_and_tasks(monkeypatch):
    monkeypatch.setattr(shuffle, "BLOCK_ROWS", 8)
    monkeypatch.setattr(shuffle, "WINDOW_BLOCKS", 4)
    monkeypatch.setattr(loader_module, "_TASK_ROWS", 50)


@pytest.fixture
def split(tmp_path):
    """Every value of a row is derived from the row's number."""
    layout = RecordLayout(2, ("a", "b", "c"))
    records, numbers = np.zeros(ROWS, layout.dtype), np.arange(ROWS)
    records["label"] = numbers % 2
    records["dense"] = numbers[:, None] * [1, -1]
    records["ids"] = numbers[:, None] + [0, 1000, 2000]
    records.tofile(tmp_path / "records")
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
