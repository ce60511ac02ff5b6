"""What ends training before its last epoch: `trainer.patience`, or a signal."""

import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Self

from recsys.config.settings import AUTO, TrainerSettings
from recsys.training.callbacks import Callback
from recsys.training.progress import Progress

# Vectors start near 0, so their products learn nothing at first. On a small log that takes several epochs.
_CHANCE_AUC, _PLATEAU_EPOCHS, _PLATEAU_STEPS = 0.6, 10, 500


@dataclass(frozen=True)
class EarlyStopping(Callback):
    """It goes by `progress` alone, which checkpoints hold, so a resumed run stops where a whole one does."""

    progress: Progress
    settings: TrainerSettings

    def on_epoch(self, epoch: int, scores: dict[str, Any] | None) -> bool:
        return self.is_due()

    def is_due(self) -> bool:
        """Whether the last `patience` epochs were no better. Never within an epoch.

        The count begins anew with averaging, which takes an epoch or two to catch up.
        """
        progress, patience = self.progress, self.settings.patience
        if patience is None or progress.best_epoch is None or progress.current.batches:
            return False
        done, valid = len(progress.history), progress.history[progress.best_epoch - 1].valid
        is_at_chance = valid is not None and (valid.auc or 1) < _CHANCE_AUC
        is_early = done < _PLATEAU_EPOCHS and progress.step < _PLATEAU_STEPS
        if self.settings.epochs == AUTO and is_at_chance and is_early:
            return False
        improved = max(progress.best_epoch, progress.best_network_epoch(self.settings.select_by))
        return done - max(improved, (progress.averaged_from or 0) - 1) >= patience


def is_finished(progress: Progress, settings: TrainerSettings) -> bool:
    """Whether a run that starts from `progress` has no epoch to train."""
    return progress.epoch > settings.most_epochs or EarlyStopping(progress, settings).is_due()


class StoppedError(KeyboardInterrupt):
    """A signal has ended the run, which can be resumed. Like Ctrl-C, it passes an `except Exception`.

    Attributes:
        checkpoint: Where the run was saved.
    """

    checkpoint: Path

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.exit_status = 128 + signal_number

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.exit_status - 128,), vars(self)


class StopRequest:
    """While this is entered, a signal only sets `signal_number`. A second Ctrl-C interrupts as usual."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, frame: FrameType | None) -> None:
        # SIGTERM often comes twice: a scheduler sends one to each process, and torchrun adds its own.
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
