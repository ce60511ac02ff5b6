"""Epochs of training, each followed by validation."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from tqdm import tqdm

from recsys.data import Batch, Loader
from recsys.models import ClickModel
from recsys.training.metrics import ClickMetrics, Scores
from recsys.training.step import TrainStep

# Reading the loss waits for the device, so it is done no more often than this.
SECONDS_BETWEEN_READS = 0.5


class DivergedError(ArithmeticError):
    """Training reached a non-finite value."""

    def __init__(self, epoch: int) -> None:
        super().__init__(
            f"training diverged in epoch {epoch}: a loss or gradient is not finite; lower optimizer.lr or "
            "optimizer.dense_lr, or set trainer.max_grad_norm"
        )


@dataclass(frozen=True)
class EpochResult:
    """`epoch` counts from 1."""

    epoch: int
    train_loss: float
    samples_per_second: float
    valid: Scores


def train_epochs(
    step: TrainStep, train: Loader, valid: Loader, *, epochs: int, accumulation_steps: int
) -> Iterator[EpochResult]:
    """Yield after each epoch, with the model checked to be free of faults and so fit to be saved."""
    for epoch in range(1, epochs + 1):
        step.model.train()
        loss_sum = torch.zeros((), device=step.device)
        rows_seen = 0
        started = last_read = time.perf_counter()
        # disable=None leaves the bar out of log files.
        with tqdm(
            desc=f"Epoch {epoch}/{epochs}",
            total=len(train.split),
            unit=" samples",
            unit_scale=True,
            leave=False,
            disable=None,
        ) as bar:
            for batches, rows in _step_inputs(train, epoch - 1, accumulation_steps, step.device):
                loss_sum.add_(step(batches, rows), alpha=rows)
                rows_seen += rows
                if time.perf_counter() - last_read >= SECONDS_BETWEEN_READS:
                    _raise_faults(step, epoch)
                    bar.set_postfix_str(f"loss {loss_sum.item() / rows_seen:.4f}", refresh=False)
                    bar.update(rows_seen - bar.n)
                    last_read = time.perf_counter()
        _raise_faults(step, epoch)
        seconds = time.perf_counter() - started
        scores = evaluate(step.model, valid, step.device)
        if not math.isfinite(scores.logloss):
            raise DivergedError(epoch)
        yield EpochResult(epoch, loss_sum.item() / rows_seen, rows_seen / seconds, scores)


@torch.no_grad()
def evaluate(model: ClickModel, loader: Loader, device: torch.device) -> Scores:
    """Score every row once. Autocast is off, so the figures are those that the saved model gives anywhere."""
    model.eval()
    metrics = ClickMetrics()
    for host_batch in loader.epoch(0):
        batch = host_batch.to(device, non_blocking=True)
        assert batch.labels is not None
        metrics.update(model(batch.dense, batch.sparse), batch.labels)
    model.tables.check_ids()
    return metrics.compute()


def _step_inputs(
    loader: Loader, epoch: int, accumulation_steps: int, device: torch.device
) -> Iterator[tuple[list[tuple[Batch, int]], int]]:
    """Group an epoch's batches as `TrainStep` takes them. The last group may be short."""
    numbered = enumerate(loader.epoch(epoch))
    while group := list(islice(numbered, accumulation_steps)):
        batches, rows = [], 0
        for index, batch in group:
            batches.append((batch.to(device, non_blocking=True), rows + loader.rows_before(index)))
            rows += loader.global_rows(index)
        yield batches, rows


def _raise_faults(step: TrainStep, epoch: int) -> None:
    step.model.tables.check_ids()
    if step.diverged:
        raise DivergedError(epoch)
