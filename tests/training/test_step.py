import copy
import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys import JaggedBatch, TableSpec
from recsys.config.settings import OptimizerSettings
from recsys.data import Batch
from recsys.models.description import ModelDescription
from recsys.training.optimizers import TABLE_OPTIMIZERS, Optimizers
from recsys.training.step import TrainStep

ROWS = 24


def make_step(device, *, optimizer="sgd", lr=1.0, dropout=0.3, max_grad_norm=None, tower="dlrm"):
    torch.manual_seed(0)
    tables = tuple(TableSpec(name, num_embeddings=10, embedding_dim=4) for name in ("user", "item"))
    options = {"embedding_dim": 4, "bottom_mlp": [8], "top_mlp": [16], "dropout": dropout}
    options |= {"cross_layers": 2, "cross_rank": 3} if tower == "dcn_v2" else {}
    model = ModelDescription(tower, options, num_dense=2, tables=tables).build(device)
    optimizers = Optimizers(
        model, OptimizerSettings(optimizer, lr, 0.0, dense_lr=0.01, dense_weight_decay=0.01)
    )
    return TrainStep(model, optimizers, device=torch.device(device), seed=0, max_grad_norm=max_grad_norm)


def make_batch(device, rows=slice(None)):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(10, (2, ROWS), generator=generator)[:, rows]
    dense = torch.randn(ROWS, 2, generator=generator)[rows]
    sparse = JaggedBatch.from_lengths(ids.flatten(), torch.ones_like(ids))
    return Batch(dense=dense, sparse=sparse, labels=(ids[0] % 2).float()).to(device)


def snapshot(module):
    return copy.deepcopy(module.state_dict())


def assert_unchanged(module, before):
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", TABLE_OPTIMIZERS)
def test_every_optimizer_fits_a_batch(device, optimizer):
    step = make_step(device, optimizer=optimizer, lr=1.0 if optimizer == "sgd" else 0.1, dropout=0.0)
    losses = [step([(make_batch(device), 0)], ROWS).item() for _ in range(60)]
    assert losses[-1] < losses[0] / 4
    assert step.count == 60


def test_the_loss_is_the_mean_over_rows(device):
    step, batch = make_step(device, dropout=0.0), make_batch(device)
    with torch.no_grad():
        expected = binary_cross_entropy_with_logits(step.model(batch.dense, batch.sparse), batch.labels)
    assert step([(batch, 0)], ROWS).item() == pytest.approx(expected.item(), abs=0.005)


# On the CPU, where no bf16 rounding blurs the comparison.
@pytest.mark.parametrize("max_grad_norm", [None, 0.05])
def test_uneven_accumulated_batches_equal_one_batch(max_grad_norm):
    whole, split = (make_step("cpu", max_grad_norm=max_grad_norm) for _ in range(2))
    for _ in range(3):
        loss = split([(make_batch("cpu", slice(5)), 0), (make_batch("cpu", slice(5, None)), 5)], ROWS)
        torch.testing.assert_close(loss, whole([(make_batch("cpu"), 0)], ROWS))
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict())


def test_clipping_bounds_the_tables_update(device):
    moved = []
    for max_grad_norm in (None, 1e-3):
        step = make_step(device, max_grad_norm=max_grad_norm)
        before = snapshot(step.model.tables)
        step([(make_batch(device), 0)], ROWS)
        moved.append(
            math.hypot(*((step.model.tables.table(name) - before[name]).norm().item() for name in before))
        )
    assert 0 < moved[1] <= 1e-3 < moved[0]


def test_a_non_finite_loss_stops_all_updates(device):
    step, batch = make_step(device), make_batch(device)
    before = snapshot(step.model)
    step([(replace(batch, labels=batch.labels * math.nan), 0)], ROWS)
    step([(batch, 0)], ROWS)
    assert step.diverged
    assert_unchanged(step.model, before)


def test_a_bad_id_changes_neither_tables_nor_tower(device):
    step, batch = make_step(device), make_batch(device)
    before = snapshot(step.model)
    batch.sparse.values[-1] = 10

    def step_and_check():
        step([(batch, 0)], ROWS)
        step.model.tables.check_ids()

    with pytest.raises(IndexError, match="item"):
        step_and_check()
    assert_unchanged(step.model, before)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_step_never_waits_for_the_gpu(gpu, max_grad_norm):
    step, batch = (
        make_step(gpu, optimizer="rowwise_adagrad", max_grad_norm=max_grad_norm),
        make_batch(gpu),
    )
    step([(batch, 0), (batch, ROWS)], 2 * ROWS)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step([(batch, 0), (batch, ROWS)], 2 * ROWS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
