import copy
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from recsys import JaggedBatch, TableSpec, optim
from recsys.distributed import data_parallel
from recsys.layers import (
    EmbeddingBagCollection,
    QuantizedEmbeddingBagCollection,
    ShardedEmbeddingBagCollection,
)
from tests.layers.id_mapping import OPTIMIZERS, ROWS, assert_same, bag, step

SHARDINGS = ("row", "interleaved", "column", "table", "replicated")


def specs_for(sharding):
    """The raw-id tables fill up, and the caches overflow."""
    cache = None if sharding == "replicated" else 10
    return [
        TableSpec(
            "raw",
            num_embeddings=16,
            embedding_dim=5,
            features=("a", "b"),
            raw_ids=True,
            mode="mean",
            padding_idx=-1,
        ),
        TableSpec(
            "host",
            num_embeddings=60,
            embedding_dim=2,
            cache_rows=cache,
            scale_grad_by_freq=True,
            padding_idx=3,
        ),
        TableSpec(
            "both",
            num_embeddings=8,
            embedding_dim=4,
            raw_ids=True,
            admit_after=2,
            cache_rows=cache and 5,
            mode="max",
        ),
        TableSpec("plain", num_embeddings=60, embedding_dim=3),
    ]


def agree_with_one_process(device, shardings):
    rank, size = dist.get_rank(), dist.get_world_size()
    for seed, sharding in enumerate(shardings, size):
        draw, specs, layers = random.Random(seed), specs_for(sharding), []
        uncached = [replace(spec, cache_rows=None) for spec in specs]
        for kind, variant, options in (
            (EmbeddingBagCollection, uncached, {}),
            (ShardedEmbeddingBagCollection, uncached, {"plan": sharding}),
            (ShardedEmbeddingBagCollection, specs, {"plan": sharding}),
        ):
            torch.manual_seed(0)
            layers.append((tables := kind(variant, device=device, **options), OPTIMIZERS[seed % 4](tables)))
        (whole, _), (plain, _), (cached, _) = layers
        for _ in range(6):
            results, shares = [], draw.choice([range(0, size * 2 + 1, 2), [0] * size + [3]])
            calls = [
                [
                    [
                        [draw.randrange(50) - (feature < 2) for _ in range(draw.randrange(2))]
                        for _ in range(shares[-1])
                    ]
                    for feature in range(5)
                ]
                for _ in range(2)
            ]
            for tables, optimizer in layers:
                share = slice(None) if tables is whole else slice(shares[rank], shares[rank + 1])
                batches = [JaggedBatch.from_lists([bags[share] for bags in ids]).to(device) for ids in calls]
                tables.prefetch(batches[1])
                outputs = torch.stack([tables(batch) for batch in batches])
                (outputs.sin().sum() / (size if tables is whole else 1)).backward()
                results.append([outputs.detach(), optim.clip_grad_norm_(tables.parameters(), 1.0)])
                optimizer.step()
            assert_same(results[2], results[1])
            results[0][0] = results[0][0][:, shares[rank] : shares[rank + 1]]
            torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)
        assert whole.counters("raw")["evictions"] > 0
        assert_same(state := cached.full_state_dict(), plain.full_state_dict())
        torch.testing.assert_close(state, dict(whole.state_dict()), rtol=1e-3, atol=1e-4, check_device=False)
        whole.load_state_dict(state)
        for name in ("raw", "host", "both"):
            ids = torch.arange(-2, 50 + rank)
            assert_same(copy.deepcopy(cached).vectors(name, ids), whole.vectors(name, ids))
        assert_same(
            *(QuantizedEmbeddingBagCollection.from_float(layer).state_dict() for layer in (cached, whole))
        )


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_agree_with_one_process_under_every_sharding(worlds, size):
    worlds(size).run(agree_with_one_process, "cpu", SHARDINGS[1:] if size == 2 else ["row"])


def test_ranks_agree_on_the_kernels(worlds, gpu):
    worlds(2).run(agree_with_one_process, gpu, ["row"])


def test_one_rank_agrees_over_nccl(worlds, gpu):
    worlds(1, "nccl").run(refuse_together, gpu)


def prefetch_rows(device):
    spec = TableSpec("t", num_embeddings=8, embedding_dim=1, cache_rows=2)
    for sharding in ("row", "table"):
        tables = ShardedEmbeddingBagCollection([spec], device=device, plan=sharding)
        tables.load_state_dict({"t": torch.arange(8.0)[:, None]})
        optimizer, batches = (
            optim.SparseSGD(tables.parameters(), lr=1),
            [bag([row % 4], device) for row in range(12)],
        )
        step(tables, optimizer, batches[0])
        tables.prefetch(batches[1])
        for at, (batch, upcoming) in enumerate(pairwise(batches[1:]), 1):
            tables.prefetch(upcoming)
            assert step(tables, optimizer, batch) == [[at % 4 - at // 4]]
            assert dist.get_rank() or tables.counters("t")["fetches"] == at + 2


def test_a_prefetch_brings_a_shard_its_rows(worlds, device):
    worlds(2).run(prefetch_rows, device)


def train_under_ddp(device):
    spec = TableSpec("t", num_embeddings=8, embedding_dim=1, cache_rows=2)
    tables = ShardedEmbeddingBagCollection(
        [spec], device=device, plan="row", init=lambda block, spec: block.zero_()
    )
    model = data_parallel(torch.nn.Sequential(tables, torch.nn.PReLU(init=1.0, device=device)))
    step(model, optim.SparseSGD(tables.parameters(), lr=1), bag([dist.get_rank() * 7], device))
    assert tables.full_weight("t").flatten().tolist() == [-0.5, *[0] * 6, -0.5]


def test_a_model_with_host_tables_can_be_data_parallel(worlds, device):
    worlds(2).run(train_under_ddp, device)


def load_anywhere(device):
    spec = TableSpec("t", num_embeddings=4, embedding_dim=2, raw_ids=True)
    saved = ShardedEmbeddingBagCollection([spec], device=device, plan="interleaved")
    saved(bag([10, 11, 12, 13] * (dist.get_rank() == 1), device))
    state = saved.full_state_dict()
    state["t"][1:] = torch.tensor(ROWS)
    # With room for 14 ids, a shard has as many rows as the whole saved table.
    for sharding, room in [*zip(SHARDINGS, (4, 8, 8, 4, 8), strict=True), ("row", 14)]:
        tables = ShardedEmbeddingBagCollection(
            [replace(spec, num_embeddings=room)], device=device, plan=sharding
        )
        tables.load_state_dict(state)
        assert tables(bag([10, 13], device)).tolist() == [[9, 90]]


def test_raw_ids_load_under_any_plan_and_room(worlds, device):
    worlds(3).run(load_anywhere, device)


def refuse_together(device):
    last = dist.get_rank() == dist.get_world_size() - 1
    for options in ({"raw_ids": True, "num_embeddings": 2}, {"cache_rows": 2, "num_embeddings": 9}):
        spec = TableSpec("t", embedding_dim=2, **options)
        tables = ShardedEmbeddingBagCollection(
            [spec], device=device, plan="row", process_group=dist.group.WORLD
        )
        optimizer, before = optim.SparseSGD(tables.parameters(), lr=1), tables.full_weight("t")
        with pytest.raises(RuntimeError, match="need 3 rows"):
            step(tables, optimizer, bag([0, 1, 2] * last, device))
        with pytest.raises(ValueError, match="offset"):
            tables(JaggedBatch(torch.tensor([1]), torch.tensor([0, 1 + last]), num_features=1).to(device))
        assert_same(tables.full_weight("t"), before)
        (first,), (second,) = (step(tables, optimizer, bag([1], device)) for _ in range(2))
        assert second == pytest.approx([value - 1 for value in first])
    with pytest.raises(ValueError, match="table 't': cache_rows cannot go with \"replicated\""):
        ShardedEmbeddingBagCollection([spec], plan="replicated")


def test_all_ranks_refuse_what_one_has_no_room_for(worlds, device):
    worlds(2).run(refuse_together, device)


def keep_trained_ids(device):
    specs = [
        TableSpec("t", num_embeddings=2, embedding_dim=1, raw_ids=True),
        TableSpec("other", num_embeddings=9, embedding_dim=1, cache_rows=2),
    ]
    tables = ShardedEmbeddingBagCollection(specs, device=device, plan="row")
    optimizer, last = optim.SparseSGD(tables.parameters(), lr=1), dist.get_rank() == 1

    def batch(raw, others):
        return JaggedBatch.from_lists([[raw], [others]]).to(device)

    step(tables, optimizer, batch([1, 2], [0]))
    before = tables.vectors("t", [1, 2, 7])
    with torch.no_grad():
        tables(batch([7, 8], [0]))
    with pytest.raises(IndexError, match="rank 1: table 'other': id 9"):
        tables(batch([7, 8], [9 * last]))
    with pytest.raises(RuntimeError, match="on all ranks or on none"), torch.set_grad_enabled(last):
        tables(batch([7, 8], [0]))
    if device == "cpu":
        with pytest.raises(RuntimeError, match="its cache has room for 2"):
            tables(batch([7, 8], [0, 1, 2]))
    assert_same(tables.vectors("t", [1, 2, 7]), before)


def test_a_call_that_fails_or_trains_nothing_evicts_no_id(worlds, device):
    worlds(2).run(keep_trained_ids, device)
