"""What the training command prints."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from recsys.cli.printing import field, override, sibling_command
from recsys.cli.start import Start
from recsys.data import PreparedData
from recsys.ops import backend_name
from recsys.training.metrics import Scores
from recsys.training.progress import EpochResult, Progress
from recsys.training.run_folder import RunFolder
from recsys.training.step import TrainStep
from recsys.training.stopping import StoppedError
from recsys.training.world import World


@dataclass(frozen=True)
class Report:
    """Only rank 0 prints."""

    data: PreparedData
    run: RunFolder
    world: World

    def start(self, step: TrainStep, start: Start, *, resumed: bool) -> None:
        data, tables = self.data, step.model.tables
        in_tables = sum(spec.num_embeddings * spec.embedding_dim for spec in tables.specs)
        in_tower = sum(parameter.numel() for parameter in step.model.tower.parameters())
        ranks = f", {self.world.size} ranks" if self.world.size > 1 else ""
        self._print(f"{data.summary}\n")
        self._notice()
        self._fields(
            Data=data.source,
            Rows=f"{len(data.train):,} train, {len(data.valid):,} validation, {len(data.test):,} test",
            Weights=f"{in_tables:,} in {len(tables.specs)} tables, {in_tower:,} in the tower",
            Device=f"{step.device}, {backend_name(step.device)} backend{ranks}",
            Run=_quoted(self.run.path),
        )
        if start.checkpoint is not None:
            self._fields(**{"Resumes" if start.resumes else "From": _quoted(start.checkpoint.path)})
            if start.resumes and start.best is None and (lost := start.checkpoint.progress.best_epoch):
                self._fields(Warning=f"the checkpoint of epoch {lost}, the best so far, is gone")
        elif resumed:
            self._fields(Resumes="from the beginning, since there is no checkpoint yet")
        if self.world.size > 1:
            self._print(f"\n{tables.plan}\n")

    def epoch(self, result: EpochResult, epochs: int, *, best: bool) -> None:
        self._print(
            f"Epoch {result.epoch}/{epochs}: loss {result.train_loss:.4f}, {result.samples_per_second:,.0f} "
            f"samples/s; validation {result.valid}{' (best)' if best else ''}"
        )

    def stopped_early(self, progress: Progress) -> None:
        self._print(f"No epoch after {progress.best_epoch} was better; trainer.patience=null would go on")

    def summary(self, best: EpochResult, test: Scores) -> None:
        self._print("")
        self._fields(
            Data=self.data.source, Validation=f"{best.valid} (epoch {best.epoch}, the best)", Test=str(test)
        )
        if details := test.details():
            self._print(field("", details))
        self._notice()
        self._fields(
            Model=_quoted(self.run.model),
            Metrics=_quoted(self.run.metrics),
            Picture=_quoted(self.run.picture),
            Config=_quoted(self.run.config),
            Next=f"{sibling_command('quantize_export')} {override('run', self.run.path)}",
            Or=f"{sibling_command('train')} --help   # the settings to try",
        )

    def stopped(self, cause: StoppedError) -> None:
        if self.world.is_first:
            latest = self.run.checkpoints.oldest_first()[-1]
            print(
                f"{cause} and saved as {latest.name}; continue with {override('resume', self.run.path)}",
                file=sys.stderr,
            )

    def _notice(self) -> None:
        if self.data.notice is not None:
            self._print("\n".join(["!" * 80, self.data.notice, "!" * 80]))

    def _fields(self, **fields: str) -> None:
        for name, value in fields.items():
            self._print(field(name, value))

    def _print(self, text: str) -> None:
        if self.world.is_first:
            print(text, flush=True)


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))
