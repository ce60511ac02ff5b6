"""The planner's formulas against a count of what the layer hands to the collectives.

Threads stand in for the ranks, so that there can be 64 of them.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.common.workloads import Workload
from benchmarks.sharding import lookup_step
from benchmarks.simulation import ThreadRanks, layer_on
from recsys.distributed import plan_sharding
from tests.layers.sharded.equivalence import SHARDINGS

CPU, HEADER_BYTES = torch.device("cpu"), 48


def count_a_step(shardings, size, rows=4096, dim=64, bag_size=1, batch_size=64):
    """The plan, the mean bytes that a rank sends in a step, and its collectives."""
    workload = Workload((rows,) * len(shardings), dim, (bag_size,) * len(shardings), batch_size, 0)
    plan = plan_sharding(
        workload.specs(),
        world_size=size,
        batch_size=size * batch_size,
        bag_sizes=bag_size,
        optimizer=workload.optimizer,
        overrides={f"t{at}": sharding for at, sharding in enumerate(shardings)},
    )
    team = ThreadRanks.team(size)
    steps = [
        lookup_step(
            workload,
            layer_on(ranks, workload, plan, CPU, init=lambda block, spec: block.zero_()),
            workload.batches(CPU, seed=ranks.rank, count=1),
            workload.output_gradient(CPU),
            prefetch=False,
        )
        for ranks in team
    ]
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(lambda ranks, step: ranks.run(step, 0), team, steps))
    # A layer's first message has headers only, from which the ranks learn how much room they need.
    traffic = [ranks.traffic[1:] for ranks in team]
    return plan, sum(sent for calls in traffic for sent, _ in calls) / size, len(traffic[0])


@pytest.mark.parametrize(
    ("sharding", "bag_size", "rows"),
    [*((sharding, 3, 512) for sharding in SHARDINGS), ("row", 20, 512), ("row", 3, 8)],
)
def test_bytes_per_step_equal_a_count(sharding, bag_size, rows):
    plan, sent, _ = count_a_step([sharding], 8, rows=rows, bag_size=bag_size)
    # The count also has the spare room for ids, and the formula for rows is an expectation.
    assert sent - 7 * HEADER_BYTES == pytest.approx(plan.bytes_per_step, rel=0.06)


@pytest.mark.parametrize("size", [8, 64])
def test_one_id_bags_cost_row_shards_about_what_they_cost_a_whole_table(size):
    whole, by_row = (count_a_step([kind], size, rows=2**15, batch_size=256)[1] for kind in ("table", "row"))
    assert by_row < 1.3 * whole


@pytest.mark.parametrize("copies", [1, 3])
def test_collectives_do_not_grow_with_the_tables(copies):
    assert count_a_step(SHARDINGS * copies, 3, rows=16, batch_size=2)[2] == 9
