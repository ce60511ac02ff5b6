"""Epochs of training, each followed by validation and a checkpoint."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import torch
from torch import Tensor

from recsys.config.settings import AUTO, TrainerSettings
from recsys.data import Batch, Loader
from recsys.data.cache.loader import BaseLoader
from recsys.errors import ConfigError, UserError
from recsys.metrics import Scores
from recsys.models import ClickModel
from recsys.models.task_metrics import ModelMetrics
from recsys.ops import fault_flag
from recsys.training.averaging import Averaging
from recsys.training.callbacks import Callbacks
from recsys.training.checkpoint.blocks import Block
from recsys.training.checkpoint.stored import collect_state, is_finite
from recsys.training.optimizers import Schedule
from recsys.training.progress import Progress
from recsys.training.step import TrainStep
from recsys.training.stopping import StoppedError, StopRequest
from recsys.training.world import ALONE, World

# A reading is requested at least this often, and waited for this many steps later. The host is thus less
# than twice as far ahead of the device, which bounds the pinned batches that wait to be copied.
LAG_STEPS = 16
SECONDS_BETWEEN_CHECKPOINTS = 30 * 60
# The learning curve's points are at fixed steps, so that a resumed run draws the same one.
POINTS_PER_EPOCH = 100
LEAST_STEPS_PER_POINT = 10


@dataclass(frozen=True)
class Reading:
    """The state after `step` updates of the run and `rows` rows of the epoch."""

    step: int
    rows: int
    loss_sum: float
    faulty: bool


class Readings:
    """The loss and the fault flags, read some steps late so that a GPU always has work queued.

    Which step a reading is taken in depends on step numbers alone, so all ranks take it together.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[int, int, Tensor, Tensor, torch.cuda.Event | None]] = deque()

    def request(self, step: int, rows: int, loss_sum: Tensor, faulty: Tensor) -> None:
        """Queue a copy of the two 0-dim tensors behind the device's work."""
        # From a GPU, such a copy goes to pinned memory.
        sum_copy, faulty_copy = (part.to("cpu", non_blocking=True, copy=True) for part in (loss_sum, faulty))
        copied = torch.cuda.current_stream(loss_sum.device).record_event() if loss_sum.is_cuda else None
        self._pending.append((step, rows, sum_copy, faulty_copy, copied))

    def take(self, last_step: int) -> Iterator[Reading]:
        """Wait for those requested up to `last_step`, oldest first."""
        while self._pending and self._pending[0][0] <= last_step:
            step, rows, loss_sum, faulty, copied = self._pending.popleft()
            if copied is not None:
                copied.synchronize()
            yield Reading(step, rows, loss_sum.item(), bool(faulty))


class DivergedError(UserError, ArithmeticError):
    """Training reached a non-finite value, in the epoch that is its argument."""

    def __str__(self) -> str:
        return (
            f"training diverged in epoch {self.args[0]}: a loss, gradient or weight is not finite; lower "
            "optimizer.lr or optimizer.dense_lr, or set trainer.max_grad_norm"
        )


@dataclass
class Trainer:
    """Moves `progress` forward. What depends on a clock or a signal is agreed between ranks first.

    Attributes:
        save: Writes a checkpoint of the given state and of `progress`.
        save_every: Steps between checkpoints within an epoch. With None the clock decides.
    """

    step: TrainStep
    progress: Progress
    stop: StopRequest
    save: Callable[[dict[str, Block]], None]
    save_every: int | None
    accumulation_steps: int
    schedule: Schedule
    callbacks: Callbacks
    averaging: Averaging | None = None

    def run(
        self, train: BaseLoader, validate: Callable[[], Scores] | None, settings: TrainerSettings
    ) -> None:
        """Train until the last epoch, or until a callback ends it.

        A stop request ends in a checkpoint and `StoppedError`, and a callback's error in one and that error.
        """
        self.step.count.fill_(self.progress.step)
        while self.progress.epoch <= settings.most_epochs:
            epoch, averaging = self.progress.epoch, self._averaging_if_begun(settings)
            self.callbacks.on_epoch_start(epoch)
            try:
                if averaging:
                    averaging.begin_epoch()
                self._train_epoch(train)
                if averaging:
                    averaging.end_epoch(self.progress)
                scores = validate() if validate else None
            except StoppedError:
                self._checkpoint(epoch)
                raise
            except FloatingPointError:  # Validation has met a vector that is not finite.
                raise DivergedError(epoch) from None
            if scores is not None:
                _check_scores(scores, epoch, settings.select_by)
            result = self.progress.finish_epoch(scores, settings.select_by)
            if averaging:
                averaging.starts.clear()
            self._checkpoint(epoch)
            if self.callbacks.on_epoch(result):
                return

    def _averaging_if_begun(self, settings: TrainerSettings) -> Averaging | None:
        if (
            self.averaging
            and settings.epochs == AUTO
            and self.averaging.is_due(self.progress, settings.select_by)
        ):
            self.progress.averaged_from = self.progress.epoch
        return None if self.progress.averaged_from is None else self.averaging

    def _train_epoch(self, loader: BaseLoader) -> None:
        step, progress, current = self.step, self.progress, self.progress.current
        step.model.train()
        # In fp32 the sum of a long epoch would swallow the losses of its later steps.
        loss_sum = torch.tensor(current.loss_sum, dtype=torch.float64, device=step.device)
        readings = Readings()
        last_timed = last_saved = time.perf_counter()
        for (batches, rows), (upcoming, _) in pairwise(chain(self._step_inputs(loader), [([], 0)])):
            if upcoming:
                step.prefetch(upcoming)
            step.optimizers.scale_rates(self.schedule.factor(progress.step))
            loss_sum.add_(step(batches, rows / step.world.size), alpha=rows)
            progress.step += 1
            current.batches += len(batches)
            current.rows += rows
            must_save = self.callbacks.error is not None or self._is_due(time.perf_counter() - last_saved)
            signal_number, save = step.world.largest(self.stop.signal_number, must_save)
            last = current.batches == len(loader)
            # Only before a checkpoint or validation does the host wait for the latest step.
            pause = signal_number or save or last
            if pause or progress.step % LAG_STEPS == 0 or self._is_point(progress.step):
                faulty = step.diverged.logical_or(fault_flag(step.device))
                readings.request(progress.step, current.rows, loss_sum, faulty)
            for reading in readings.take(progress.step if pause else progress.step - LAG_STEPS):
                self._record(reading)
            if pause:
                current.seconds += time.perf_counter() - last_timed
                if signal_number:
                    raise StoppedError(signal_number)
                if not last:
                    self._checkpoint(progress.epoch)
                    self.callbacks.raise_error()
                    last_timed = last_saved = time.perf_counter()

    def _is_point(self, step: int) -> bool:
        """Whether the learning curve has a point after `step` updates of the run."""
        per_epoch = self.schedule.steps_per_epoch
        return step % per_epoch % max(per_epoch // POINTS_PER_EPOCH, LEAST_STEPS_PER_POINT) == 0

    def _record(self, reading: Reading) -> None:
        if self.step.world.largest(reading.faulty)[0]:
            self._raise_faults()
        self.progress.current.loss_sum = reading.loss_sum
        if self._is_point(reading.step):
            self.progress.add_loss_point(reading.step, reading.rows, self.schedule.factor(reading.step - 1))
            self.callbacks.on_step(self.progress.losses[-1])

    def _step_inputs(self, loader: BaseLoader) -> Iterator[tuple[list[tuple[Batch, int]], int]]:
        """Group the epoch's remaining batches as `TrainStep` takes them. The last group may be short."""
        start = self.progress.current.batches
        numbered = enumerate(loader.epoch(self.progress.epoch - 1, start), start)
        while group := list(islice(numbered, self.accumulation_steps)):
            batches, rows = [], 0
            for index, batch in group:
                batches.append((batch, rows + loader.rows_before(index)))
                rows += loader.global_rows(index)
            yield batches, rows

    def _is_due(self, seconds_unsaved: float) -> bool:
        if self.save_every is None:
            return seconds_unsaved >= SECONDS_BETWEEN_CHECKPOINTS
        return self.progress.step % self.save_every == 0

    def _raise_faults(self) -> None:
        with self.step.world.together():
            self.step.model.tables.check_ids()
        if self.step.diverged:
            raise DivergedError(self.progress.epoch)

    def _checkpoint(self, epoch: int) -> None:
        state = collect_state(self.step) | (self.averaging.starts if self.averaging else {})
        # A row can overflow long before a loss shows it, and must not push the good checkpoints out.
        if not all(self.step.world.gather(is_finite(state))):
            raise DivergedError(epoch)
        self.save(state)


def _check_scores(scores: Scores, epoch: int, select_by: str | None) -> None:
    if not scores.is_finite:
        raise DivergedError(epoch)
    if math.isnan(scores.selection_score(select_by)):
        raise ConfigError(
            f"the validation rows give no {select_by or 'score of the first label'} to choose an epoch by "
            f"({scores}); set trainer.select_by to another metric, or validate on more rows"
        )


@torch.no_grad()
def evaluate(
    model: ClickModel,
    loader: Loader,
    device: torch.device,
    *,
    world: World = ALONE,
    stop: StopRequest | None = None,
    down_sampled: bool = False,
) -> ModelMetrics:
    """Score every row once. Autocast is off, so the scores are those that the saved model gives anywhere."""
    model.eval()
    metrics = model.tasks.metrics(
        down_sampled=down_sampled, process_group=world.group, sync_on_compute=world.size > 1
    )
    for host_batch in loader.epoch(0):
        if stop is not None and (signal_number := world.largest(stop.signal_number)[0]):
            raise StoppedError(signal_number)
        batch = host_batch.to(device, non_blocking=True)
        metrics.update(model(batch.dense, batch.sparse), batch)
    with world.together():
        model.tables.check_ids()
    return metrics
