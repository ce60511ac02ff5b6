"""The planner's formulas against a count of what the layer hands to the collectives.

Threads stand in for the ranks, so that there can be 64 of them.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from recsys import JaggedBatch, TableSpec
from recsys.distributed import plan_sharding
from recsys.distributed.ranks import Ranks
from recsys.layers import ShardedEmbeddingBagCollection
from recsys.optim import RowWiseAdagrad
from tests.distributed.equivalence import SHARDINGS

HEADER_BYTES, BAG_SIZE, EXAMPLES = 48, 3, 2


class CountingRanks(Ranks):
    def __init__(self, rank, barrier, board):
        self.rank, self.size, self._barrier, self._board = rank, barrier.parties, barrier, board
        self._backends = {"cpu": "threads"}
        self.bytes = self.calls = 0

    def _share(self, value):
        self.calls += 1
        self._board[self.rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values

    def exchange(self, message, sent, received):
        self.bytes += (sum(sent) - sent[self.rank]) * message.element_size()
        pieces = [parts[self.rank] for parts in self._share(message.clone().split(sent))]
        assert list(map(len, pieces)) == received
        return torch.cat(pieces)

    def sum_(self, tensor):
        self.bytes += 2 * (self.size - 1) / self.size * tensor.nbytes  # as a ring sends it
        return tensor.copy_(torch.stack(self._share(tensor.clone())).sum(0))


def count_a_step(specs, plan):
    """Each rank's bytes and collectives."""
    size = plan.world_size
    barrier, board, building = threading.Barrier(size, timeout=120), [None] * size, []
    # All ranks have the same ids, so on average one in `size` stays where it is, as the formulas assume.
    ids = (torch.arange(EXAMPLES * BAG_SIZE).repeat(len(specs)) * 37) % specs[0].num_embeddings
    batch = JaggedBatch.from_lengths(ids, torch.full((len(specs), EXAMPLES), BAG_SIZE))
    for rank in range(size):
        ranks = CountingRanks(rank, barrier, board)
        alone = mock.patch.object(ranks, "gather_numbers", lambda numbers, device: [numbers])
        with mock.patch.object(Ranks, "of", return_value=ranks), alone:
            tables = ShardedEmbeddingBagCollection(specs, plan=plan)
            building.append((ranks, tables, RowWiseAdagrad(tables.parameters())))

    def step(ranks, tables, optimizer):
        try:
            tables(batch).sum().backward()
            optimizer.step()
        except BaseException:
            barrier.abort()
            raise
        return ranks.bytes, ranks.calls

    with ThreadPoolExecutor(size) as pool:
        return list(zip(*pool.map(step, *zip(*building, strict=True)), strict=True))


def planned(shardings, size, mode="sum"):
    specs = [
        TableSpec(f"t{at}", num_embeddings=128, embedding_dim=64, mode=mode) for at in range(len(shardings))
    ]
    overrides = {spec.name: sharding for spec, sharding in zip(specs, shardings, strict=True)}
    options = {"batch_size": EXAMPLES * size, "bag_sizes": BAG_SIZE, "optimizer": "rowwise_adagrad"}
    return specs, plan_sharding(specs, world_size=size, overrides=overrides, **options)


@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize(
    ("sharding", "mode"), [*((sharding, "mean") for sharding in SHARDINGS), ("row", "max")]
)
def test_bytes_per_step_equal_a_count(size, sharding, mode):
    specs, plan = planned([sharding], size, mode)
    sent, _ = count_a_step(specs, plan)
    assert sum(sent) / size == pytest.approx(plan.bytes_per_step + (size - 1) * HEADER_BYTES)


@pytest.mark.parametrize("copies", [1, 5])
def test_collectives_do_not_grow_with_the_tables(copies):
    _, calls = count_a_step(*planned(SHARDINGS * copies, 3))
    assert calls == (6, 6, 6)
