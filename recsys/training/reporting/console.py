"""What a run prints."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from recsys.config.settings import AUTO, TrainerSettings
from recsys.data import PreparedData
from recsys.display import progress_bar, show
from recsys.metrics import Scores
from recsys.ops.backends import backend_name
from recsys.stored_fields import conforming
from recsys.training.callbacks import Callback
from recsys.training.progress import Progress
from recsys.training.run_folder import RunFolder
from recsys.training.step import TrainStep
from recsys.training.stopping import EarlyStopping
from recsys.training.warm_start import Start

if TYPE_CHECKING:
    from recsys.api.run import Run

_NOTABLE_GAIN = 0.002


@dataclass
class Console(Callback):
    """For the one rank that prints."""

    data: PreparedData
    run: RunFolder
    settings: TrainerSettings
    progress: Progress
    _bar: tqdm | None = None

    def start(self, step: TrainStep, start: Start, *, resumed: bool, wants_cache: bool) -> None:
        data, tables, world = self.data, step.model.tables, step.world
        in_tables = sum(spec.num_embeddings * spec.embedding_dim for spec in tables.specs)
        in_tower = sum(parameter.numel() for parameter in step.model.tower.parameters())
        ranks = f", {world.size} ranks" if world.size > 1 else ""
        print(f"{data.table}\n")
        self._notice()
        show(
            Data=data.source,
            Rows=f"{len(data.train):,} train, {len(data.valid):,} validation, {len(data.test):,} test",
            Batch=f"{self.settings.batch_size:,} rows",
            Weights=f"{in_tables:,} in {len(tables.specs)} tables, {in_tower:,} in the tower",
            Device=f"{step.device}, {backend_name(step.device)} backend{ranks}",
            Run=self.run.path,
        )
        if cached := [f"{spec.name} ({spec.cache_rows:,})" for spec in tables.specs if spec.cache_rows]:
            show(Host=f"holds these tables, behind a cache of so many rows: {', '.join(cached)}")
        elif wants_cache:
            show(Host="holds no table, since none is larger than its cache would be")
        if start.checkpoint is not None:
            show(**{"Resumes" if start.resumes else "From": start.checkpoint.path})
            if start.resumes and start.best is None and (lost := start.checkpoint.progress.best_epoch):
                show(Warning=f"the checkpoint of epoch {lost}, the best so far, is gone")
        elif resumed:
            show(Resumes="from the beginning, since there is no checkpoint yet")
        if world.size > 1:
            print(f"\n{tables.plan}\n", flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_epoch_start(self, epoch: int) -> None:
        self._bar = progress_bar(
            desc=self._title(epoch),
            total=len(self.data.train),
            initial=self.progress.current.rows,
            unit=" samples",
            unit_scale=True,
        )

    def on_step(self, step: int, scalars: dict[str, float]) -> None:
        assert self._bar is not None
        self._bar.set_postfix_str(f"loss {scalars['loss']:.4f}", refresh=False)
        self._bar.update(self.progress.current.rows - self._bar.n)

    def on_epoch(self, epoch: int, scores: dict[str, Any] | None) -> None:
        self.close()
        progress, result = self.progress, self.progress.history[-1]
        if epoch == progress.averaged_from:
            print("Validation has stalled, so from here on the epochs are averaged")
        line = f"{self._title(epoch)}: loss {result.train_loss:.4f}, "
        line += f"{result.samples_per_second:,.0f} samples/s"
        if result.valid is not None:
            summary = "" if result.valid.tasks else f" {result.valid}"
            line += f"; validation{summary}{' (best)' if result is progress.best else ''}"
            line += "".join(f"\n  {label}: {task}" for label, task in result.valid.tasks.items())
        print(line, flush=True)

    def on_end(self, run: "Run") -> None:
        progress, best, is_auto = self.progress, self.progress.best, self.settings.epochs == AUTO
        assert best is not None
        is_early = len(progress.history) < self.settings.most_epochs
        if is_early and not EarlyStopping(progress, self.settings).is_due():
            print(f"A callback ended training after epoch {len(progress.history)}; resuming would go on")
        elif is_early:
            print(
                f"No epoch after {best.epoch} was better"
                + "; trainer.patience=null would go on" * (not is_auto)
            )
        elif progress.latest_gain(self.settings.select_by) > _NOTABLE_GAIN:
            more = f"trainer.epochs={2 * best.epoch}" if is_auto else "trainer.epochs=auto"
            print(f"Validation was still improving; to go on, resume this run with {more}")
        print()
        show(Data=self.data.source)
        if best.valid is not None:
            kept = f"epoch {best.epoch}, the best"
            show(
                Validation=f"{kept}\n{best.valid.in_full()}" if best.valid.tasks else f"{best.valid} ({kept})"
            )
        if (test := run.metrics["test"]) is not None:
            show(Test=conforming(Scores, test).in_full())
        self._notice()
        show(
            Model=self.run.model,
            Metrics=self.run.metrics,
            Plots=self.run.summary_plot,
            Config=self.run.config,
        )

    def _title(self, epoch: int) -> str:
        return f"Epoch {epoch}" if self.settings.epochs == AUTO else f"Epoch {epoch}/{self.settings.epochs}"

    def _notice(self) -> None:
        if self.data.notice is not None:
            print("!" * 80, self.data.notice, "!" * 80, sep="\n")
