import math
from itertools import pairwise

import pytest
import torch

from recsys.config.settings import TrainerSettings
from recsys.data import Loader, Split
from recsys.data.encode.records import Column, EncodedRows, RecordLayout
from recsys.training.callbacks import Callbacks
from recsys.training.loop import LAG_STEPS, DivergedError, Readings, Trainer, evaluate
from recsys.training.optimizers import Schedule
from recsys.training.progress import Progress
from recsys.training.step import TrainStep
from recsys.training.stopping import StoppedError, StopRequest
from tests.training.test_step import make_step

STEPS, BATCH_SIZE = 75, 4
SCHEDULE = Schedule(STEPS, warmup_steps=30, decay_fraction=0.5)


class Run:
    """An epoch in which `before_step(batch)` sees each batch, and every step's loss is kept."""

    def __init__(self, folder, device, monkeypatch):
        layout = RecordLayout(2, ("user", "item"))
        ids = torch.randint(10, (STEPS * BATCH_SIZE, 5), dtype=torch.int32).numpy()[:, 3:]
        rows = EncodedRows(ids / 10, [*map(Column, ids.T)], {"labels": ids[:, 0] % 2})
        layout.pack(rows).tofile(folder / "records")
        split = Split(folder / "records", layout)
        self.loader = Loader(split, BATCH_SIZE, shuffle=True, pin_memory=device == "cuda")
        self.progress, self.stop, self.losses, self.saved = Progress(), StopRequest(), [], []
        self.before_step = lambda batch: None
        take_step = TrainStep.__call__

        def call(step, batches, rows):
            self.before_step(batches[0][0])
            self.losses.append(take_step(step, batches, rows).clone())
            return self.losses[-1]

        def save(state):
            self.saved.append((self.progress.step, [point.step for point in self.progress.losses]))

        monkeypatch.setattr(TrainStep, "__call__", call)
        step = make_step(device, lr=0.1)
        step.speed_up(BATCH_SIZE, compiled=False, replayed=device == "cuda")
        self.trainer = Trainer(step, self.progress, self.stop, save, None, 1, SCHEDULE, Callbacks())

    def train(self):
        step, loader = self.trainer.step, self.loader
        self.trainer.run(
            loader,
            lambda: evaluate(step.model, loader, step.device, stop=self.stop).compute(),
            TrainerSettings(epochs=1),
        )
        return self.progress.history


@pytest.fixture
def run(tmp_path, device, monkeypatch):
    return Run(tmp_path, device, monkeypatch)


def test_late_points_hold_the_losses_of_their_own_steps(run):
    (result,) = run.train()
    losses, ends = torch.stack(run.losses).double(), [*range(10, STEPS, 10), STEPS]
    assert [point.step for point in run.progress.losses] == ends
    for point, (start, end) in zip(run.progress.losses, pairwise([0, *ends]), strict=True):
        assert point.loss == pytest.approx(losses[start:end].mean().item(), rel=1e-9)
        assert point.lr_factor == SCHEDULE.factor(end - 1)
    assert result.train_loss == pytest.approx(losses.mean().item(), rel=1e-9)


def test_checkpoints_hold_every_point_so_far(run):
    def signal(batch):
        run.stop.signal_number = 15 * (run.progress.step == 41)

    run.trainer.save_every, run.before_step = 25, signal
    with pytest.raises(StoppedError):
        run.train()
    assert run.saved == [(25, [10, 20]), (42, [10, 20, 30, 40])]
    assert run.progress.current.loss_sum == pytest.approx(sum(run.losses).item() * BATCH_SIZE)


@pytest.mark.parametrize("error", [DivergedError, IndexError])
def test_a_fault_soon_ends_the_run_and_leaves_no_later_point(run, error):
    def spoil(batch):
        if run.progress.step == 21:
            if error is DivergedError:
                batch.dense[0] = math.nan
            else:
                batch.sparse.values[0] = 10

    run.before_step = spoil
    with pytest.raises(error):
        run.train()
    assert run.progress.step <= 22 + 2 * LAG_STEPS
    assert all(point.step <= 20 for point in run.progress.losses)
    assert not run.saved


def test_the_host_stays_ahead_but_not_far(run, monkeypatch):
    monkeypatch.setattr("recsys.training.loop.LEAST_STEPS_PER_POINT", 1000)
    take, awaited, leads = Readings.take, [0], []

    def watched(readings, last_step):
        for reading in take(readings, last_step):
            awaited.append(reading.step)
            yield reading

    monkeypatch.setattr(Readings, "take", watched)
    run.before_step = lambda batch: leads.append(run.progress.step - awaited[-1])
    run.train()
    assert min(leads[LAG_STEPS:]) == LAG_STEPS
    assert max(leads) < 2 * LAG_STEPS


def test_a_reading_waits_for_no_later_work(gpu):
    total, faulty = torch.zeros((), dtype=torch.float64, device=gpu), torch.tensor(False, device=gpu)
    readings = Readings()
    total += 1
    torch.cuda._sleep(10**8)
    total += 1
    readings.request(1, 1, total, faulty)
    torch.cuda._sleep(2 * 10**9)
    total += 1
    assert [reading.loss_sum for reading in readings.take(1)] == [2]
    assert not torch.cuda.current_stream().query()
