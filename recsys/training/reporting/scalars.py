"""A run's progress as named scalars, and those in TensorBoard."""

import html
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recsys.training.callbacks import Callback
from recsys.training.progress import Progress

if TYPE_CHECKING:
    from recsys.api.run import Run


class ScalarLog(Callback):
    """Mirrors `Progress`, which checkpoints hold, so a resumed run's curves have no gap and no overlap.

    Args:
        loss: What the training loss is called.
    """

    def __init__(self, progress: Progress, loss: str) -> None:
        self._progress, self._loss_tag = progress, f"train/{loss}"
        self._losses = self._epochs = 0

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
        super().__init__(progress, loss)
        self._folder: Path | None = folder
        self._data_source = data_source
        self._writer: Any = None

    def close(self) -> None:
        if self._writer is not None and self._folder is not None:
            with self._giving_up_on_failure():
                self._writer.close()

    def add(self, scalars: dict[str, float], step: int) -> None:
        if self._folder is None:
            return
        with self._giving_up_on_failure():
            if self._writer is None:
                self._writer = self._open(self._folder)
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, step)

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """The curves are not worth the steps since the last checkpoint."""
        try:
            yield
        except OSError as error:
            warnings.warn(f"no more scalars go to {self._folder}: {error}", stacklevel=1)
            self._folder = None

    def _open(self, folder: Path) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        writer = SummaryWriter(str(folder), flush_secs=10)
        # TensorBoard renders text as Markdown.
        source = html.escape(self._data_source.encode(errors="replace").decode())
        writer.add_text("data_source", f"<pre>{source}</pre>", 0)
        return writer
