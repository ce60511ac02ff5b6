"""What a run prints."""

from dataclasses import dataclass

from recsys.data import PreparedData
from recsys.display import show
from recsys.metrics import Scores
from recsys.ops import backend_name
from recsys.training.progress import EpochResult, Progress
from recsys.training.run_folder import RunFolder, Start
from recsys.training.step import TrainStep


@dataclass(frozen=True)
class Console:
    """For the one rank that prints."""

    data: PreparedData
    run: RunFolder
    epochs: int

    def start(self, step: TrainStep, start: Start, *, resumed: bool) -> None:
        data, tables, world = self.data, step.model.tables, step.world
        in_tables = sum(spec.num_embeddings * spec.embedding_dim for spec in tables.specs)
        in_tower = sum(parameter.numel() for parameter in step.model.tower.parameters())
        ranks = f", {world.size} ranks" if world.size > 1 else ""
        print(f"{data.table}\n")
        self._notice()
        show(
            Data=data.source,
            Rows=f"{len(data.train):,} train, {len(data.valid):,} validation, {len(data.test):,} test",
            Weights=f"{in_tables:,} in {len(tables.specs)} tables, {in_tower:,} in the tower",
            Device=f"{step.device}, {backend_name(step.device)} backend{ranks}",
            Run=self.run.path,
        )
        if start.checkpoint is not None:
            show(**{"Resumes" if start.resumes else "From": start.checkpoint.path})
            if start.resumes and start.best is None and (lost := start.checkpoint.progress.best_epoch):
                show(Warning=f"the checkpoint of epoch {lost}, the best so far, is gone")
        elif resumed:
            show(Resumes="from the beginning, since there is no checkpoint yet")
        if world.size > 1:
            print(f"\n{tables.plan}\n", flush=True)

    def epoch(self, result: EpochResult, *, best: bool) -> None:
        print(
            f"Epoch {result.epoch}/{self.epochs}: loss {result.train_loss:.4f}, "
            f"{result.samples_per_second:,.0f} samples/s; "
            f"validation {result.valid}{' (best)' if best else ''}",
            flush=True,
        )

    def summary(self, progress: Progress, best: EpochResult, test: Scores) -> None:
        if len(progress.history) < self.epochs:
            print(f"No epoch after {best.epoch} was better; trainer.patience=null would go on")
        print()
        show(
            Data=self.data.source,
            Validation=f"{best.valid} (epoch {best.epoch}, the best)",
            Test=test.in_full(),
        )
        self._notice()
        show(Model=self.run.model, Metrics=self.run.metrics, Picture=self.run.picture, Config=self.run.config)

    def _notice(self) -> None:
        if self.data.notice is not None:
            print("!" * 80, self.data.notice, "!" * 80, sep="\n")
