"""The trainer's step through the collectives, when it is compiled or replayed."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from recsys import TableSpec
from recsys.config.settings import OptimizerSettings
from recsys.distributed.ddp import average_
from recsys.layers import ShardedEmbeddingBagCollection
from recsys.layers.sharded.router import IdRouter
from recsys.models import DLRM, ClickModel
from recsys.training.optimizers import Optimizers
from recsys.training.step import TrainStep, replicate_tower
from recsys.training.world import World
from tests.training.test_graphed_step import draw_batch


def make_step(device):
    torch.manual_seed(0)
    specs = [TableSpec(name, num_embeddings=10, embedding_dim=4) for name in ("user", "item")]
    plan = {"user": "row", "item": "replicated"}
    tables = ShardedEmbeddingBagCollection(specs, plan=plan, process_group=dist.group.WORLD, device=device)
    tower = DLRM(num_dense=2, num_sparse=2, embedding_dim=4, bottom_mlp=[8], top_mlp=[16], dropout=0.3)
    model, device = ClickModel(tables, tower.to(device)), torch.device(device)
    torch.manual_seed(dist.get_rank())
    return TrainStep(
        model,
        Optimizers(model, OptimizerSettings("rowwise_adagrad", 0.1, 0.0, 0.01, 0.01)),
        device=device,
        seed=0,
        max_grad_norm=0.5,
        world=World(dist.get_rank(), dist.get_world_size(), dist.group.WORLD),
        tower=replicate_tower(model, 2, device),
    )


def train(device, parts, prefetch=False, max_grad_norm=0.5, **speed):
    """Bags that outgrow the messages and then the buffers, a short step, and a falling rate."""
    step, losses, steps = make_step(device), [], []
    step.max_grad_norm = max_grad_norm
    step.speed_up(32 * parts, **{"compiled": False, "replayed": False, **speed})
    for index, longest in enumerate([1] * 4 + [4] * 7 + [2] * 3):
        rows = 5 if index == 7 else 32
        steps.append(([(draw_batch(rows, longest), part * rows) for part in range(parts)], rows * parts))
    for index, (batches, rows) in enumerate(steps):
        step.optimizers.scale_rates(1 / (1 + index))
        if prefetch and index + 1 < len(steps):
            step.prefetch(steps[index + 1][0])
        losses.append(step(batches, rows).clone())
    return torch.stack(losses), step.model.state_dict(), step.count


def average_without_ddp():
    with mock.patch.object(torch, "compile", lambda function, **_: function):
        torch.testing.assert_close(train("cpu", 2, compiled=True), train("cpu", 2))


def test_a_compiled_step_averages_as_ddp_does(worlds):
    worlds(2).run(average_without_ddp)


def average_during_backward():
    with (
        mock.patch.object(torch, "compile", lambda function, **_: function),
        mock.patch("recsys.training.step.average_", side_effect=average_) as averaging,
    ):
        expected = train("cuda", 1, max_grad_norm=None)
        with mock.patch("recsys.training.step.LARGE_WEIGHT", 40):
            torch.testing.assert_close(train("cuda", 1, max_grad_norm=None, compiled=True), expected)
    assert (16, 7) in [call.args[0].shape for call in averaging.call_args_list]


def test_large_gradients_are_averaged_during_backward(worlds, gpu):
    worlds(2).run(average_during_backward)


def prefetch(device):
    found, claim = [], IdRouter._take_prefetched

    def noted(router, input):
        found.append(claim(router, input))
        return found[-1]

    with mock.patch.object(IdRouter, "_take_prefetched", noted):
        torch.testing.assert_close(train(device, 2, prefetch=True), train(device, 2), rtol=0, atol=0)
    assert sum(transfer is not None for transfer in found) == 13


def test_prefetching_changes_no_step(worlds, device):
    worlds(2).run(prefetch, device)


@mock.patch("recsys.training.step.LARGE_WEIGHT", 40)
def replay(parts):
    for max_grad_norm in (0.5, None):
        results = [train("cuda", parts, max_grad_norm=max_grad_norm, replayed=flag) for flag in (True, False)]
        torch.testing.assert_close(*results, rtol=0, atol=0)
    step = make_step("cuda")
    step.speed_up(32, compiled=False, replayed=True)
    for _ in range(3):
        step([(draw_batch(32, 1), 0)], 32)
    before, bad = {name: value.clone() for name, value in step.model.state_dict().items()}, draw_batch(32, 1)
    bad.sparse.values[-1] = 10
    with pytest.raises(IndexError, match="rank 0: table 'item': id 10"):
        step([(bad, 0)], 32)
    torch.testing.assert_close(step.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("parts", [1, 2])
def test_replayed_steps_equal_eager_ones_exactly(worlds, gpu, parts):
    worlds(1, "nccl").run(replay, parts)
