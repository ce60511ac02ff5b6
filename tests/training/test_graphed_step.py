from contextvars import ContextVar

import pytest
import torch

from recsys import JaggedBatch
from recsys.data import Batch
from recsys.training.checkpoint.stored import collect_state
from tests.training.test_step import make_step


def draw_batch(rows, longest):
    lengths = torch.randint(1, longest + 1, (2, rows))
    sparse = JaggedBatch.from_lengths(torch.randint(10, (int(lengths.sum()),)), lengths)
    batch = Batch(torch.randn(rows, 2), sparse, torch.randint(2, (rows,)).float())
    return batch.pin_memory() if torch.cuda.is_available() else batch


def train(device, parts, **speed):
    """Bags that outgrow the buffers midway, a short step, dropout, clipping and a falling rate."""
    step = make_step(device, optimizer="rowwise_adagrad", lr=0.1, max_grad_norm=0.5)
    step.speed_up(32 * parts, **{"compiled": False, "replayed": False, **speed})
    losses = []
    for index, longest in enumerate([1] * 6 + [4] * 7 + [2] * 3):
        rows = 5 if index == 11 else 32
        step.optimizers.scale_rates(1 / (1 + index))
        batches = [(draw_batch(rows, longest), part * rows) for part in range(parts)]
        losses.append(step(batches, rows * parts).clone())
    return torch.stack(losses), step.model.state_dict()


@pytest.mark.parametrize("parts", [1, 2])
def test_replayed_steps_equal_eager_ones_exactly(gpu, parts):
    torch.testing.assert_close(train(gpu, parts, replayed=True), train(gpu, parts), rtol=0, atol=0)


@pytest.mark.parametrize("on", ["triton"], indirect=True)
def test_a_lookup_into_the_towers_input_changes_no_bit(on, monkeypatch):
    def trained(*, replayed):
        step, joined = make_step(on, lr=0.1, tower="dcn_v2"), set()
        rows, steps = (5, 2) if on == "cpu" else (4096, 12)
        step.speed_up(rows, compiled=False, replayed=replayed)
        step.tower.register_forward_pre_hook(lambda tower, _: joined.add(tower.ready_joined is not None))
        losses = [step([(draw_batch(rows, 2), 0)], rows).clone() for _ in range(steps)]
        return joined, (losses, step.model.state_dict())

    joined, results = trained(replayed=on == "cuda")
    assert joined == {True}
    monkeypatch.setattr("recsys.ops.embedding.passes.offered_output", ContextVar("nothing", default=None))
    joined, expected = trained(replayed=False)
    assert joined == {False}
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_compiled_steps_follow_eager_ones(device):
    torch.compiler.reset()
    on_gpu = device == "cuda"
    # Fused kernels round to bf16 in other places.
    tolerance = 0.01 if on_gpu else 1e-5
    losses, _ = train(device, 1, compiled=True, replayed=on_gpu)
    torch.testing.assert_close(losses, train(device, 1)[0], rtol=0, atol=tolerance)


def test_a_bad_id_under_replay_is_reported_and_changes_nothing(gpu):
    step = make_step(gpu)
    step.speed_up(32, compiled=False, replayed=True)
    for _ in range(5):
        step([(draw_batch(32, 1), 0)], 32)
    before, bad = {name: value.clone() for name, value in step.model.state_dict().items()}, draw_batch(32, 1)
    bad.sparse.values[-1] = 10
    step([(bad, 0)], 32)
    with pytest.raises(IndexError, match="'item': id 10"):
        step.model.tables.check_ids()
    torch.testing.assert_close(step.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("on", ["triton"], indirect=True)
def test_a_dry_run_compiles_the_kernels_launches_none_and_changes_nothing(on, monkeypatch):
    from recsys.kernels.embedding.pool import pool_kernel

    calls, run = [], type(pool_kernel).run

    def noted(kernel, *arguments, warmup, **options):
        calls.append((kernel.__name__, warmup))
        return run(kernel, *arguments, warmup=warmup, **options)

    def trained(*, dry):
        step = make_step(on, optimizer="adam", lr=0.1, max_grad_norm=0.5)
        step.speed_up(8, compiled=False, replayed=on == "cuda")
        batch, short = draw_batch(8, 2), draw_batch(3, 2)
        assert step.can_dry_run
        if dry:
            step.dry_run([[batch], [short]], [batch])
            assert {warmup for _, warmup in calls} == {True}
        step.model.train()
        losses = [step([(rows, 0)], len(rows)).clone() for rows in (batch, short)]
        return losses, {name: block.values for name, block in collect_state(step).items()}

    monkeypatch.setattr(type(pool_kernel), "run", noted)
    after_a_dry_run = trained(dry=True)
    assert {name for name, _ in calls} == {name for name, warmup in calls if warmup}
    torch.testing.assert_close(after_a_dry_run, trained(dry=False), rtol=0, atol=0)
