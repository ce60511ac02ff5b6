"""A run's progress as named scalars, and those in TensorBoard."""

import html
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recsys.storage import temporary_folder, upload
from recsys.training.callbacks import Callback
from recsys.training.progress import Progress
from recsys.urls import Url

if TYPE_CHECKING:
    from recsys.api.run import Run


class ScalarLog(Callback):
    """Mirrors `Progress`, which checkpoints hold, so a resumed run's curves have no gap and no overlap.

    Args:
        loss: What the training loss is called.
        warning: What the user is told, before the cause, if the log fails.
    """

    def __init__(self, progress: Progress, loss: str, warning: str) -> None:
        self._progress, self._loss_tag = progress, f"train/{loss}"
        self._losses = self._epochs = 0
        self._warning, self._has_failed = warning, False

    def add(self, scalars: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def on_step(self, step: int, scalars: dict[str, float]) -> None:
        self._catch_up()

    def on_epoch(self, epoch: int, scores: dict[str, Any] | None) -> None:
        self._catch_up()

    def on_end(self, run: "Run") -> None:
        self._catch_up()
        assert self._progress.best is not None
        self._add_scores("test", run.metrics["test"], self._progress.best.step)

    def _attempt(self, write: Callable[[], object]) -> None:
        """A log that fails must not end the training. It is given up, with one warning."""
        try:
            if not self._has_failed:
                write()
        except Exception as error:  # Each kind of store has its own errors.
            self._has_failed = True
            warnings.warn(f"{self._warning}: {error}", stacklevel=1)

    def _catch_up(self) -> None:
        progress = self._progress
        for point in progress.losses[self._losses :]:
            self.add({self._loss_tag: point.loss, "train/lr_factor": point.lr_factor}, point.step)
        for epoch in progress.history[self._epochs :]:
            self.add({"train/samples_per_second": epoch.samples_per_second}, epoch.step)
            self._add_scores("valid", epoch.as_dict()["valid"], epoch.step)
        self._losses, self._epochs = len(progress.losses), len(progress.history)

    def _add_scores(self, prefix: str, scores: dict[str, Any] | None, step: int) -> None:
        if scores is None:
            return
        self.add(
            {f"{prefix}/{name}": value for name, value in scores.items() if isinstance(value, float)}, step
        )
        for label, task_scores in scores.get("tasks", {}).items():
            self._add_scores(f"{prefix}/{label}", task_scores, step)


class TensorBoardLog(ScalarLog):
    def __init__(self, folder: Path, progress: Progress, *, data_source: str, loss: str = "logloss") -> None:
        super().__init__(progress, loss, f"no more scalars go to {folder}")
        self._folder, self._data_source = folder, data_source
        self._writer: Any = None
        self._held = ExitStack()

    def close(self) -> None:
        with self._held:
            if self._writer is not None:
                self._attempt(self._writer.close)
                self._attempt(self._upload)

    def on_epoch(self, epoch: int, scores: dict[str, Any] | None) -> None:
        super().on_epoch(epoch, scores)
        self._attempt(self._upload)

    def _upload(self) -> None:
        """An object in a store cannot grow, so it is replaced."""
        if self._writer is not None and isinstance(self._folder, Url):
            self._writer.flush()
            upload(Path(self._writer.log_dir), self._folder, replace=True)

    def add(self, scalars: dict[str, float], step: int) -> None:
        self._attempt(partial(self._write, scalars, step))

    def _write(self, scalars: dict[str, float], step: int) -> None:
        self._writer = self._writer or self._open(self._folder)
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)

    def _open(self, folder: Path) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        if isinstance(folder, Url):
            folder = self._held.enter_context(temporary_folder())
        writer = SummaryWriter(str(folder), flush_secs=10)
        # TensorBoard renders text as Markdown.
        source = html.escape(self._data_source.encode(errors="replace").decode())
        writer.add_text("data_source", f"<pre>{source}</pre>", 0)
        return writer
