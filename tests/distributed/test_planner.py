import random

import pytest
import torch

from recsys import TableSpec
from recsys.distributed import plan_sharding


def tables(*rows, dim=128):
    return [TableSpec(f"t{at}", num_embeddings=count, embedding_dim=dim) for at, count in enumerate(rows)]


def test_equal_tables_are_kept_whole_and_spread_evenly():
    plan = plan_sharding(tables(*[10**6] * 16), world_size=8)
    assert set(plan.shardings.values()) == {"table"}
    assert plan.memory == [2 * 10**6 * 128 * 4] * 8


def test_small_tables_are_replicated_and_large_ones_split():
    specs = tables(*[10] * 8, 10**9, *[10**6] * 8)
    plan = plan_sharding(specs, world_size=8, memory_per_device=80e9, bag_sizes=20)
    assert plan.shardings["t0"] == "replicated"
    assert plan.shardings["t8"] in ("row", "column")
    assert max(plan.memory) < 1.05 * min(plan.memory)


def test_a_small_saving_is_not_worth_a_second_kind_of_sharding():
    plan = plan_sharding(tables(10, 10**9, *[10**6] * 8), world_size=8, memory_per_device=80e9)
    assert set(plan.shardings.values()) == {"row"}


def test_long_bags_are_split_by_row():
    plan = plan_sharding(tables(10**7, dim=16), world_size=8, bag_sizes={"t0": 200})
    assert plan.shardings == {"t0": "row"}


@pytest.mark.parametrize(
    ("optimizer", "per_row"),
    [(None, 16), ("sgd", 16), ("rowwise_adagrad", 20), ("adagrad", 48), ("adam", 80)],
)
def test_optimizer_state_is_counted_in_fp32(optimizer, per_row):
    plan = plan_sharding(tables(100, dim=8), world_size=1, dtype=torch.bfloat16, optimizer=optimizer)
    assert plan.memory == [100 * per_row]


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_covers_each_table_once_and_fits_a_tight_limit(seed):
    draw = random.Random(seed)
    specs = tables(
        *(int(10 ** draw.uniform(0, 8)) for _ in range(draw.randint(1, 12))), dim=draw.choice([1, 10, 64])
    )
    options = {"world_size": draw.choice([1, 2, 3, 8, 64]), "optimizer": "rowwise_adagrad"}
    limit = max(plan_sharding(specs, overrides="row", **options).memory)
    plan = plan_sharding(specs, memory_per_device=limit, **options)
    assert plan == plan_sharding(specs, memory_per_device=limit, **options)
    assert max(plan.memory) <= limit
    for spec in specs:
        shards = {plan.shard(spec.name, rank) for rank in range(plan.world_size)}
        assert sum(shard.rows * shard.dim for shard in shards) == spec.num_embeddings * spec.embedding_dim


def test_it_prints_as_a_table():
    plan = plan_sharding(
        tables(10**6, 10), world_size=2, batch_size=1000, overrides={"t0": "table", "t1": "replicated"}
    )
    assert str(plan).splitlines() == [
        "table    sharding      rank       rows    dim    largest shard    sent per step",
        "t0       table            0  1,000,000    128         512.0 MB         258.0 kB",
        "t1       replicated     all         10    128           5.1 kB           5.2 kB",
        "World size 2: a rank holds 5.1 kB to 512.0 MB, and sends 263.2 kB in a step of 1,000 examples.",
    ]


def test_a_shortfall_says_how_much_and_what_would_help():
    with pytest.raises(ValueError, match="do not fit") as raised:
        plan_sharding(tables(10**9), world_size=8, memory_per_device=80e9, optimizer="adam")
    for part in (
        "192.0 GB",
        "112.0 GB too much",
        "20 devices",
        "bfloat16 tables (160.0 GB",
        "Adagrad (64.5 GB",
        "'t0'",
    ):
        assert part in str(raised.value)
    with pytest.raises(ValueError, match='would help: "row" sharding'):
        plan_sharding(tables(10**9), world_size=8, memory_per_device=80e9, overrides="table")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, "world_size must be"),
        ({"batch_size": 0.5}, "batch_size must be"),
        ({"optimizer": "lion"}, "optimizer must be one of"),
        ({"memory_per_device": "80GB"}, "number of bytes"),
        ({"bag_sizes": {"t9": 2}}, r"names \['t9'\], but the features are"),
        ({"bag_sizes": -1}, "at least 0"),
        ({"cached_examples": -1, "cache_fraction": 0.1}, "cached_examples must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        plan_sharding(tables(10), **{"world_size": 2, **options})


def test_the_planner_sends_to_the_host_what_would_not_fit():
    specs = [
        TableSpec("small", num_embeddings=10**4, embedding_dim=64),
        TableSpec("one", num_embeddings=10**8, embedding_dim=64),
        TableSpec("ten", num_embeddings=10**7, embedding_dim=64, raw_ids=True),
    ]

    def plan(**options):
        return plan_sharding(
            specs, **{"world_size": 1, "bag_sizes": {"ten": 10}, "optimizer": "adagrad"} | options
        )

    assert plan(memory_per_device=60e9, host_memory=1e9).specs == tuple(specs)
    with pytest.raises(ValueError, match=r"do not fit: .*cache_rows"):
        plan(memory_per_device=4e9)
    chosen = plan(memory_per_device=4e9, host_memory=60e9)
    small, one, ten = chosen.specs
    assert (small, ten.raw_ids, ten.cache_rows) == (
        specs[0],
        True,
        pytest.approx(10 * one.cache_rows, abs=10),
    )
    assert 2.9e9 < chosen.memory[0] <= 3e9
    assert chosen.host_memory == [(11 * 10**7 + 1) * 512]
    assert f"one is on the host, behind a cache of {one.cache_rows:,} rows" in repr(chosen)
    assert plan(cache_fraction=0.1).memory[0] == pytest.approx(5.63e9 + 24e7, rel=0.02)
    assert plan(cache_fraction=1e-9, cached_examples=1000).specs[2].cache_rows == 12_500
    assert max(plan(world_size=2, memory_per_device=4e9, host_memory=30e9).host_memory) < 30e9
    with pytest.raises(
        ValueError, match=r"\['one', 'ten'\] and their optimizer state do not fit on the host"
    ):
        plan(memory_per_device=4e9, host_memory=50e9)
