"""Data parallelism around a model that holds sharded tables."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from recsys.distributed import data_parallel
from recsys.layers import EmbeddingBag, ShardedEmbeddingBag
from recsys.optim import RowWiseAdagrad, clip_grad_norm_
from tests.layers.sharded.equivalence import SHARDINGS
from tests.reference import assert_close, exact


def train(model, wrapped, ids, fused):
    bag, head = model
    optimizers = [(RowWiseAdagrad if fused else torch.optim.SGD)(bag.parameters(), lr=0.1)]
    optimizers.append(torch.optim.SGD(head.parameters(), lr=0.1))
    for _ in range(3):
        wrapped(ids).square().mean().backward()
        clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


def compare_training(wrap, device="cpu", shardings=SHARDINGS, kinds=(True, False)):
    for sharding in shardings:
        for fused in kinds:
            torch.manual_seed(0)
            table, ids = torch.randn(7, 4), torch.randint(7, (dist.get_world_size(), 4, 2))
            plain = nn.Sequential(EmbeddingBag.from_pretrained(table.clone(), freeze=False), nn.Linear(4, 1))
            bag = ShardedEmbeddingBag.from_pretrained(
                table, freeze=False, sharding=sharding, process_group=dist.group.WORLD, device=device
            )
            model = nn.Sequential(bag, nn.Linear(4, 1, device=device))
            if dist.get_rank() == 0:
                model[1].load_state_dict(plain[1].state_dict())
            wrapped = wrap(model)
            assert torch.equal(bag.full_weight().cpu(), table)

            train(model, wrapped, ids[dist.get_rank()].to(device), fused)
            train(plain, plain, ids.flatten(0, 1), fused)
            assert_close(bag.full_weight(), exact(plain[0].weight))
            assert_close(model[1].weight, exact(plain[1].weight))


@pytest.mark.parametrize("wrap", [data_parallel, DistributedDataParallel])
def test_training_equals_one_process(worlds, wrap):
    worlds(2).run(compare_training, wrap)


@pytest.mark.parametrize(("size", "backend"), [(1, "nccl"), (2, "gloo")])
def test_training_on_a_gpu(worlds, gpu, size, backend):
    worlds(size, backend).run(compare_training, data_parallel, gpu, ["row"], [True])


def wrap_a_layer_alone():
    bag = ShardedEmbeddingBag(5, 2)
    table = bag.full_weight()
    assert data_parallel(bag) is bag
    with pytest.raises(ValueError, match="nothing but sharded tables"):
        DistributedDataParallel(bag)
    bag.head = nn.Linear(2, 1)
    assert data_parallel(bag).module is bag
    assert torch.equal(bag.full_weight(), table)


def wrap_a_layer_built_too_early():
    with mock.patch.object(dist, "is_initialized", return_value=False):
        model = nn.Sequential(ShardedEmbeddingBag(4, 2), nn.Linear(2, 1))
    for wrap in (data_parallel, DistributedDataParallel):
        with pytest.raises(ValueError, match="build it after init_process_group"):
            wrap(model)


@pytest.mark.parametrize("check", [wrap_a_layer_alone, wrap_a_layer_built_too_early])
def test_unusual_models(worlds, check):
    worlds(2).run(check)


def test_with_no_group_the_model_is_returned():
    model = nn.Sequential(ShardedEmbeddingBag(4, 2), nn.Linear(2, 1))
    assert data_parallel(model) is model


def train_an_unsharded_table_under_ddp():
    model = nn.Sequential(EmbeddingBag(5, 2), nn.Linear(2, 1))
    optimizer = RowWiseAdagrad(model[0].parameters())
    with pytest.raises(RuntimeError, match="the ranks would drift apart"):
        data_parallel(model)(torch.tensor([[0]]))
    assert not optimizer.state


def test_fused_tables_that_ddp_cannot_average_are_refused(worlds):
    worlds(2).run(train_an_unsharded_table_under_ddp)
