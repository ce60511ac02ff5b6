"""`fit`: from settings to a run's folder. All is checked before anything is written."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from recsys.api.arguments import UserCode, read_arguments
from recsys.api.building import check_padding, check_speed_settings
from recsys.api.describing import check_custom_tower
from recsys.api.losses import find_losses
from recsys.api.ranking import Ranking
from recsys.api.retrieval.fitting import Retrieval
from recsys.api.run import Run
from recsys.api.starting import Data, check_same_rows, open_run
from recsys.config.composing import leaves
from recsys.config.settings import TrainerSettings, TrainSettings
from recsys.data import DataWarning
from recsys.data.encode.growth import turnover
from recsys.devices import choose_device, plain_modes, threads_that_fit, without_spinning
from recsys.errors import needing_extra
from recsys.ops.backends import backend_name, starting
from recsys.storage import atomic_path, write_json
from recsys.training.averaging import Averaging
from recsys.training.callbacks import Callback, Callbacks
from recsys.training.checkpoint.blocks import Block
from recsys.training.checkpoint.grown import GrownCheckpoint
from recsys.training.checkpoint.stored import Checkpoint, restore, restore_weights, write_checkpoint
from recsys.training.loop import Trainer
from recsys.training.optimizers import Schedule
from recsys.training.progress import Progress
from recsys.training.reporting.console import Console
from recsys.training.reporting.plots import write_summary_plot
from recsys.training.reporting.scalars import TensorBoardLog
from recsys.training.run_folder import RunFolder
from recsys.training.step import TrainStep
from recsys.training.stopping import EarlyStopping, StoppedError, StopRequest, is_finished
from recsys.training.warm_start import Start, choose_start
from recsys.training.world import joined_world


def fit(
    rows: Any = None,
    label: str | None = None,
    valid: Any = None,
    test: Any = None,
    *,
    labels: Sequence[str] | None = None,
    user: str | None = None,
    item: str | None = None,
    callbacks: Sequence[Callback] | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Run:
    """Train a ranker or a retriever, validate it after each epoch, test the best one, and return its run.

    Args:
        rows: A path, a pandas or Polars DataFrame, an Arrow table, a dict of columns or a data set.
            With None, the rows that `dataset`, or the run to `resume`, names.
        label: The column to predict. Without it or `labels`, a path is read as Criteo's format.
        labels: The columns to predict, if there are several or `tasks` gives them a kind.
        user: With `item`, the columns of a log of events to train a retriever on. It needs no label.
        valid: Rows to validate on, and `test` rows to test on. By default each is a share of `rows`.
        callbacks: They are told of the run's progress, in this order, and can end it.
        verbose: Whether to show the columns, the progress and the scores.
        settings: The keys of the command line, a group as a dict: `trainer={"epochs": 3}, seed=1`. `dataset`,
            `model`, `optimizer` and `cluster` take a preset's name too, alone or as `name`, and `model` a
            tower's class. A task's `loss` may be a function.
    """
    callbacks = () if callbacks is None else callbacks
    chosen, code = read_arguments(
        rows, valid, test, label, labels, callbacks, settings | {"user": user, "item": item}
    )
    run, late_signal = train(chosen, code, verbose=verbose)
    if late_signal:
        raise KeyboardInterrupt(f"stopped as the run in {run.path} finished")
    return run


class Trained(NamedTuple):
    run: Run
    late_signal: int  # One that came too late to stop the run, or 0.


class Worker(NamedTuple):
    """What a cluster gives one of its ranks. `begin` is told the run's folder, once that is open."""

    device: torch.device
    stop: StopRequest
    begin: Callable[[Path], None]


def train(settings: TrainSettings, code: UserCode, *, verbose: bool, worker: Worker | None = None) -> Trained:
    """Train, then test and save the model of the epoch that validates best. Every rank calls this."""
    if settings.cluster.name == "ray" and worker is None:
        from recsys.api.cluster.training import train_on_ray  # It imports this module.

        return train_on_ray(settings, code, verbose=verbose)
    kind: Any = Retrieval if settings.dataset.retrieves else Ranking
    device = worker.device if worker else choose_device(settings.device)
    with _isolated_torch_state(device), joined_world(device) as world, ExitStack() as held:
        check_custom_tower(settings.model, has_labels=bool(settings.dataset.labels))
        check_speed_settings(settings.trainer, device, world)
        with world.together():
            losses = find_losses(settings, code.losses, device)
            if settings.trainer.mlflow and world.is_first:
                with needing_extra("mlflow"):
                    from recsys.training.reporting.tracking import check_store
                check_store()
        folders = {key: getattr(settings, key) for key in ("resume", "init_from", "output_dir")}
        start = world.on_first(
            lambda: choose_start(**folders, epochs=settings.trainer.most_epochs, locks=held)
        )
        for needed in start.checkpoints():
            needed.verify(world)
        # They are given once, by rank 0, and under the lines that begin the run.
        with warnings.catch_warnings(record=True) as data_warnings, starting(device):
            data = kind.prepare(settings, start, world)
            check_same_rows(data, start, world)
        settings = settings.for_rows(len(data.train))
        pipeline = kind(settings, data, device, world, losses)
        held.callback((step := pipeline.step).drop_graphs)
        with world.together():
            if (checkpoint := start.checkpoint) is not None:
                if settings.dataset.grow and not start.resumes:
                    check_padding(settings.tables, data.encoder)
                    checkpoint = GrownCheckpoint.of(checkpoint, data.encoder)
                restore(step, checkpoint, with_generators=start.resumes)

        stop = worker.stop if worker else held.enter_context(StopRequest())
        folder = open_run(settings, start, data.source, world, held)
        if worker:
            worker.begin(folder.path)
        job = Job(settings, data, step, pipeline, folder, start.progress())
        console = (
            Console(data, folder, job.trainer_settings, job.progress) if verbose and world.is_first else None
        )
        if console:
            held.enter_context(closing(console)).start(
                step,
                start,
                resumed=settings.resume is not None,
                wants_cache=bool(settings.tables.cache_fraction),
            )
        for warning in data_warnings if world.is_first else ():
            warnings.warn(warning.message, stacklevel=3)
        if data.notice is not None and not verbose:
            warnings.warn(data.notice, DataWarning, stacklevel=3)
        with world.together():
            logs = job.open_logs(held) if world.is_first else []
        built_in = [*logs, *([console] if console else []), EarlyStopping(job.progress, job.trainer_settings)]
        callbacks = Callbacks([*built_in, *code.callbacks], world)
        try:
            job.train_epochs(start, stop, callbacks)
            job.test_and_save(stop)
            callbacks.on_end(run := Run(folder.path, device=device, tower=code.tower))
        except StoppedError as stopped:
            stopped.checkpoint = folder.checkpoints.oldest_first()[-1]
            stopped.add_note(f"It was saved; continue with resume={str(folder.path)!r}.")
            raise
        except Exception as error:
            if error is callbacks.error:
                error.add_note(f"The run was saved; continue with resume={str(folder.path)!r}.")
            raise
    return Trained(run, stop.signal_number)


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    data: Data
    step: TrainStep
    pipeline: Ranking | Retrieval
    run: RunFolder
    progress: Progress

    @property
    def trainer_settings(self) -> TrainerSettings:
        """With the label in `select_by` spelled as in the files, and so in the scores."""
        trainer, labels = self.settings.trainer, self.settings.dataset.labels
        label, _, metric = (trainer.select_by or "").rpartition(".")
        spelled = dict(zip(labels, self.data.encoder.schema.labels, strict=True)).get(label)
        return trainer if spelled is None else replace(trainer, select_by=f"{spelled}.{metric}")

    def open_logs(self, held: ExitStack) -> list[Callback]:
        """Those of the first rank. They are open until `held` closes."""
        names = {"data_source": self.data.source, "loss": "logloss" if self.settings.is_log_loss else "loss"}
        board = held.enter_context(closing(TensorBoardLog(self.run.tensorboard, self.progress, **names)))
        if not self.settings.trainer.mlflow:
            return [board]
        from recsys.training.reporting.tracking import MLflowLog

        parameters = {".".join(key): value for key, value in leaves(asdict(self.settings))}
        tracked = MLflowLog(self.run, self.progress, parameters, **names)
        return [board, held.enter_context(tracked.opened())]

    def train_epochs(self, start: Start, stop: StopRequest, callbacks: Callbacks) -> None:
        world, settings, progress = self.step.world, self.trainer_settings, self.progress

        def save(blocks: dict[str, Block]) -> None:
            path = self.run.checkpoints.path_for(progress)
            # It exists if a run that was stopped in validation is stopped there again.
            if not world.on_first(path.exists):
                write_checkpoint(
                    path, blocks, progress, asdict(self.settings), self.data, self._save_encoder, world
                )
                world.on_first(lambda: self.run.checkpoints.prune(self.settings.checkpoint.keep))

        if is_finished(progress, settings):
            return
        shuffled = self.pipeline.batches()
        accumulated, every = settings.accumulation_steps, self.settings.checkpoint.every_steps
        schedule = Schedule(-(-len(shuffled) // accumulated), settings.warmup_steps, settings.decay_fraction)
        averaging = Averaging(self.step, self.settings.optimizer)
        with world.together():
            if start.checkpoint is not None and start.resumes:
                averaging.restore(start.checkpoint)
        trainer = Trainer(self.step, progress, stop, save, every, accumulated, schedule, callbacks, averaging)
        validate = partial(self.pipeline.validate, stop) if len(self.data.valid) else None
        trainer.run(shuffled, validate, settings)

    def test_and_save(self, stop: StopRequest) -> None:
        world, run, source, progress = self.step.world, self.run, self.data.source, self.progress
        best = progress.best
        assert best is not None
        checkpoint = world.on_first(lambda: Checkpoint.open(run.checkpoints.path_after(best)))
        checkpoint.verify(world)
        with world.together():
            restore_weights(self.step.model, checkpoint)
        test, curves = self.pipeline.test(stop, best.valid) if len(self.data.test) else (None, {})
        write = self.pipeline.model_writer(checkpoint, best.valid, self._save_encoder)

        def save() -> None:
            run.metrics.unlink(missing_ok=True)
            # The folder is there if the run had finished before, and was resumed.
            with atomic_path(run.model, update=True) as draft:
                write(draft)
            is_log_loss = self.settings.is_log_loss
            write_summary_plot(
                run.summary_plot, progress, test, curves, data_source=source, is_log_loss=is_log_loss
            )
            metrics: dict[str, Any] = {
                "data_source": source,
                "backend": backend_name(self.step.device),
                "best_epoch": best.epoch,
                "valid": best.as_dict()["valid"],
                "test": test and test.as_dict(),
                "epochs": [epoch.as_dict() for epoch in progress.history],
            }
            if self.settings.dataset.grow:
                metrics["ids"] = turnover(self.data.encoder)
            if self.settings.down_sampled:
                metrics["down_sampled"] = self.settings.down_sampled
            write_json(run.metrics, metrics)

        world.on_first(save)

    def _save_encoder(self, folder: Path) -> dict[str, str]:
        return self.run.checkpoints.save_encoder(self.data.encoder, folder)


@contextmanager
def _isolated_torch_state(device: torch.device) -> Iterator[None]:
    """The caller's random numbers, current GPU and modes neither reach the run nor are changed by it."""
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(gpus),
        torch.cuda.device(device) if gpus else nullcontext(),  # Triton launches on the current device.
        plain_modes(),
        threads_that_fit(),
        nullcontext() if gpus else without_spinning(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield
