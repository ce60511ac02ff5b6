"""A run's progress as TensorBoard scalars."""

import html
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recsys.metrics import Scores
from recsys.training.progress import Progress


class ScalarLog:
    """Mirrors `Progress`, which checkpoints hold, so a resumed run's curves have no gap and no overlap.

    With no folder it writes nothing, as on ranks other than the first.
    """

    def __init__(self, folder: Path | None, *, data_source: str, loss: str = "logloss") -> None:
        self._loss_tag = f"train/{loss}"
        self._folder, self._data_source = folder, data_source
        self._writer: Any = None
        self._losses = self._epochs = 0

    def close(self) -> None:
        if self._writer is not None and self._folder is not None:
            with self._giving_up_on_failure():
                self._writer.close()

    def catch_up(self, progress: Progress) -> None:
        """Write what `progress` has gained since the last call."""
        for point in progress.losses[self._losses :]:
            self._add({self._loss_tag: point.loss, "train/lr_factor": point.lr_factor}, point.step)
        for epoch in progress.history[self._epochs :]:
            self._add({"train/samples_per_second": epoch.samples_per_second}, epoch.step)
            self.add_scores("valid", epoch.valid, epoch.step)
        self._losses, self._epochs = len(progress.losses), len(progress.history)

    def add_scores(self, split: str, scores: Scores | None, step: int) -> None:
        if scores is None:
            return
        for tag, own in {
            split: scores,
            **{f"{split}/{label}": own for label, own in scores.tasks.items()},
        }.items():
            self._add(
                {f"{tag}/{name}": value for name, value in vars(own).items() if isinstance(value, float)},
                step,
            )

    def _add(self, scalars: dict[str, float], step: int) -> None:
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
