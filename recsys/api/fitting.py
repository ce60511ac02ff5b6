"""`fit`: from settings to a run's folder. All is checked before anything is written."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from recsys.api.building import (
    build_step,
    check_own_tower,
    check_padding,
    check_speed_settings,
    evaluation_batch_size,
)
from recsys.api.run import Run
from recsys.config.composing import Request, config_text, read_config
from recsys.config.settings import CUSTOM, PRESET_GROUPS, TrainerSettings, TrainSettings
from recsys.data import DataWarning, Loader, PreparedData, Split, locate_rows, prepare
from recsys.data.features.growth import turnover
from recsys.data.features.relations import named_columns
from recsys.data.features.samples import is_ignored
from recsys.data.features.stored import read_schema
from recsys.data.schema import name_key
from recsys.devices import choose_device, plain_modes
from recsys.errors import ConfigError, describe_differences
from recsys.models.description import ModelDescription, name_tower
from recsys.models.stored import ENCODER_FOLDER, MODEL, SYNTHETIC, write_model
from recsys.ops.backends import backend_name
from recsys.storage import atomic_path, write_json, write_text
from recsys.training.averaging import Averaging
from recsys.training.checkpoint.blocks import Block
from recsys.training.checkpoint.grown import GrownCheckpoint
from recsys.training.checkpoint.stored import Checkpoint, restore, restore_weights, write_checkpoint
from recsys.training.loop import Schedule, StoppedError, StopRequest, Trainer
from recsys.training.origin import Origin, Start, choose_start
from recsys.training.reporting.console import Console
from recsys.training.reporting.picture import write_picture
from recsys.training.reporting.scalars import ScalarLog
from recsys.training.run_folder import RunFolder, new_run
from recsys.training.step import TrainStep
from recsys.training.world import World, joined_world


def fit(
    rows: Any = None,
    label: str | None = None,
    valid: Any = None,
    test: Any = None,
    *,
    labels: Sequence[str] | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Run:
    """Train a click model, validate it after each epoch, test the best one, and return its run.

    Args:
        rows: A path, a pandas or Polars DataFrame, an Arrow table, a dict of columns or a data set.
            With None, the rows that `dataset`, or the run to `resume`, names.
        label: The column to predict. Without it or `labels`, a path is read as Criteo's format.
        labels: The columns to predict, if there are several or `tasks` gives them a kind.
        valid: Rows to validate on, and `test` rows to test on. By default each is a share of `rows`.
        verbose: Whether to show the columns, the progress and the scores.
        settings: The keys of the command line, a group as a dict: `trainer={"epochs": 3}, seed=1`. `dataset`,
            `model` and `optimizer` take a preset's name too, alone or as `name`, and `model` a tower's class.
    """
    groups = {key: _as_group(settings.get(key, {})) for key in PRESET_GROUPS}
    dataset, model = groups["dataset"], groups["model"]
    # Rows are written to the cache only once the settings are accepted. Until then their names stand in.
    for argument, key, value in (
        ("rows", "path", rows),
        ("valid", "valid_path", valid),
        ("test", "test_path", test),
    ):
        _give(dataset, key, None if value is None else argument, argument)
    _give(dataset, "label", label, "label")
    _give(dataset, "labels", labels, "labels")
    frames = _take_side_frames(dataset)
    if isinstance(model.get("name"), type):
        model["_target_"] = model.pop("name")
    if isinstance(tower := model.get("_target_"), type):
        model |= {"name": model.get("name", CUSTOM), "_target_": name_tower(tower)}
    if isinstance(settings.get("device"), torch.device):
        settings["device"] = str(settings["device"])

    is_custom = {"label", "labels"} & dataset.keys() or not isinstance(rows, str | PathLike | None)
    chosen = settings_of(Request.of(settings | groups, {"dataset": CUSTOM} if is_custom else {}))
    locate = partial(locate_rows, cache_dir=chosen.dataset.cache_dir, unread=partial(_unread_columns, chosen))
    if any(part is not None for part in (rows, valid, test)):
        given = chosen.dataset.path if rows is None else rows
        paths: dict[str, Any] = locate(given, valid=valid, test=test)
        if not isinstance(given, str | PathLike):
            # The export would tell from the training rows' path what the others' were relative to.
            paths |= {key: os.path.abspath(path) for key, path in paths.items() if os.path.exists(path)}
        chosen = replace(chosen, dataset=replace(chosen.dataset, **paths))
    tables = dict(chosen.dataset.side_tables)
    for name, frame in frames.items():
        unread = partial(_unread_columns, chosen, also=tables[name].ignore)
        tables[name] = replace(tables[name], path=locate(frame, unread=unread)["path"])
    chosen = replace(chosen, dataset=replace(chosen.dataset, side_tables=tables))
    path, device, late_signal = train(chosen, verbose=verbose)
    if late_signal:
        raise KeyboardInterrupt(f"stopped as the run in {path} finished")
    return Run(path, device=device, tower=tower if isinstance(tower, type) else None)


def settings_of(request: Request) -> TrainSettings:
    """Checked, and with those of an earlier run underneath, if the request names one."""
    if origin := Origin.resumed(request.folder("resume"), request.folder("output_dir")):
        latest = origin.latest()
        # The config file is the newer of the two: it has what the last resume changed.
        if origin.run is not None and origin.run.config.is_file():
            stored = read_config(origin.run.config)
        else:
            assert latest is not None
            stored = latest.settings
        return request.resuming(origin.path, stored, latest.settings if latest else stored)
    if (init_from := request.folder("init_from")) is not None:
        origin = Origin.find("init_from", init_from)
        trained = origin.trained()
        origin_of_rows = trained.manifest.get("data_source"), trained.settings["dataset"]["name"]
        if origin_of_rows == (SYNTHETIC, "criteo_small"):
            raise ConfigError(
                f"init_from: {origin.path} was trained on generated rows, which stood in for a failed "
                "download, so its model knows nothing of real ones; leave init_from out"
            )
        return request.starting_from(origin.path, trained.settings)
    return request.from_scratch()


def _unread_columns(settings: TrainSettings, names: Sequence[str], also: Sequence[str] = ()) -> set[str]:
    """Those that the settings leave out, and that neither they nor an earlier model need."""
    config, origin = settings.dataset, Origin.resumed(settings.resume, settings.output_dir)
    earlier = origin.latest() if origin else None
    if earlier is None and settings.init_from is not None:
        earlier = Origin.find("init_from", settings.init_from).trained()
    needed = named_columns(config)
    if earlier is not None:
        needed |= {*map(name_key, read_schema(earlier.path / ENCODER_FOLDER).columns)}
    ignored = {name for name in names if is_ignored(name, names, config) and name_key(name) not in needed}
    return ignored | {*names} & {*also}


def _as_group(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {"name": value}


def _take_side_frames(dataset: dict[str, Any]) -> dict[str, Any]:
    """The side tables that are rows in memory. In `dataset` their names stand in for them."""
    tables, frames = dataset.get("side_tables"), {}
    for name, own in tables.items() if isinstance(tables, Mapping) else ():
        if isinstance(own, Mapping) and not isinstance(own.get("path"), str | PathLike | None):
            frames[name] = own["path"]
            dataset["side_tables"] = {**dataset["side_tables"], name: {**own, "path": name}}
    return frames


def _give(dataset: dict[str, Any], key: str, value: object, argument: str) -> None:
    if value is not None:
        if dataset.get(key) is not None:
            raise ConfigError(f"give {argument} or dataset.{key}, not both")
        dataset[key] = value


class Trained(NamedTuple):
    path: Path
    device: torch.device
    late_signal: int  # One that came too late to stop the run, or 0.


def train(settings: TrainSettings, *, verbose: bool) -> Trained:
    """Train, then test and save the model of the epoch that validates best. Every rank calls this."""
    device = choose_device(settings.device)
    with _own_torch_state(device), joined_world(device) as world, ExitStack() as held:
        check_own_tower(settings.model, has_labels=bool(settings.dataset.labels))
        check_speed_settings(settings.trainer, device, world)
        folders = {key: getattr(settings, key) for key in ("resume", "init_from", "output_dir")}
        start = world.on_first(
            lambda: choose_start(**folders, epochs=settings.trainer.most_epochs, locks=held)
        )
        for needed in start.checkpoints():
            needed.verify(world)
        # They are given once, by rank 0, and under the lines that begin the run.
        with warnings.catch_warnings(record=True) as doubts:
            data = _prepare_data(settings, start, world)
        step, description = build_step(settings, data, device, world)
        held.callback(step.drop_graphs)
        with world.together():
            if (checkpoint := start.checkpoint) is not None:
                if settings.dataset.grow and not start.resumes:
                    check_padding(settings.tables, data.encoder)
                    checkpoint = GrownCheckpoint.of(checkpoint, data.encoder)
                restore(step, checkpoint, with_generators=start.resumes)

        stop = held.enter_context(StopRequest())
        run = _open_run(settings, start, data.source, world, held)
        console = Console(data, run, _trainer_of(settings, data)) if verbose and world.is_first else None
        if console:
            console.start(
                step,
                start,
                resumed=settings.resume is not None,
                wants_cache=bool(settings.tables.cache_fraction),
            )
        for doubt in doubts if world.is_first else ():
            warnings.warn(doubt.message, stacklevel=3)
        if data.notice is not None and not verbose:
            warnings.warn(data.notice, DataWarning, stacklevel=3)
        loss = "loss" if settings.dataset.labels else "logloss"
        scalars = ScalarLog(run.tensorboard if world.is_first else None, data_source=data.source, loss=loss)
        job = _Job(settings, data, step, run, console)
        try:
            job.test_and_save(
                job.train_epochs(start, stop, held.enter_context(closing(scalars))), description
            )
        except StoppedError as stopped:
            stopped.checkpoint = run.checkpoints.oldest_first()[-1]
            stopped.add_note(f"It was saved; continue with resume={str(run.path)!r}.")
            raise
    return Trained(run.path, device, stop.signal_number)


@dataclass(frozen=True)
class _Job:
    settings: TrainSettings
    data: PreparedData
    step: TrainStep
    run: RunFolder
    console: Console | None

    def train_epochs(self, start: Start, stop: StopRequest, scalars: ScalarLog) -> Trainer:
        world, settings, progress = self.step.world, _trainer_of(self.settings, self.data), start.progress()

        def save(blocks: dict[str, Block]) -> None:
            path = self.run.checkpoints.path_for(progress)
            # It exists if a run that was stopped in validation is stopped there again.
            if not world.on_first(path.exists):
                write_checkpoint(path, blocks, progress, asdict(self.settings), self.data, world)
                world.on_first(lambda: self.run.checkpoints.prune(self.settings.checkpoint.keep))

        shuffled, valid = self._loader(self.data.train, shuffle=True), self._loader(self.data.valid)
        accumulated, every = settings.accumulation_steps, self.settings.checkpoint.every_steps
        schedule = Schedule(-(-len(shuffled) // accumulated), settings.warmup_steps, settings.decay_fraction)
        averaging = Averaging(self.step, self.settings.optimizer)
        with world.together():
            if start.checkpoint is not None and start.resumes:
                averaging.restore(start.checkpoint)
        trainer = Trainer(
            self.step,
            progress,
            stop,
            save,
            every,
            accumulated,
            schedule,
            scalars,
            bool(self.console),
            averaging,
        )
        for result in trainer.run(
            shuffled, valid, settings, down_sampled="valid" in self.settings.down_sampled
        ):
            if self.console:
                self.console.epoch(result, progress)
        return trainer

    def test_and_save(self, trainer: Trainer, description: ModelDescription) -> None:
        world, run, source, progress = self.step.world, self.run, self.data.source, trainer.progress
        best = progress.best
        assert best is not None
        checkpoint = world.on_first(lambda: Checkpoint.open(run.checkpoints.path_after(best)))
        checkpoint.verify(world)
        with world.together():
            restore_weights(self.step.model, checkpoint)
        test, curves = None, {}
        if len(self.data.test):
            tested = trainer.evaluate(self._loader(self.data.test), "test" in self.settings.down_sampled)
            test, curves = tested.compute(), tested.curves()
        if description.target is not None:
            tower = description.build_tower()
            tower.load_state_dict(self.step.model.tower.state_dict())
            description = replace(description, probe=description.outputs_of(tower).float().flatten().tolist())

        def save() -> None:
            run.metrics.unlink(missing_ok=True)
            # The folder is there if the run had finished before, and was resumed.
            with atomic_path(run.model, update=True) as draft:
                write_model(draft, MODEL, checkpoint.weights(), description, self.data.encoder.save, source)
            trainer.scalars.catch_up(progress)
            trainer.scalars.add_scores("test", test, best.step)
            write_picture(run.picture, progress, test, curves, data_source=source)
            metrics: dict[str, Any] = {
                "data_source": source,
                "backend": backend_name(self.step.device),
                "best_epoch": best.epoch,
                "valid": best.valid and best.valid.as_dict(),
                "test": test and test.as_dict(),
                "epochs": [
                    vars(own) | {"valid": own.valid and own.valid.as_dict()} for own in progress.history
                ],
            }
            if self.settings.dataset.grow:
                metrics["ids"] = turnover(self.data.encoder)
            if self.settings.down_sampled:
                metrics["down_sampled"] = self.settings.down_sampled
            write_json(run.metrics, metrics)

        world.on_first(save)
        if self.console:
            self.console.summary(progress, best, test)

    def _loader(self, split: Split, *, shuffle: bool = False) -> Loader:
        world, size = self.step.world, self.settings.trainer.batch_size
        return Loader(
            split,
            size if shuffle else evaluation_batch_size(self.settings.trainer, world),
            shuffle=shuffle,
            seed=self.settings.seed,
            rank=world.rank,
            world_size=world.size,
            pin_memory=self.step.device.type == "cuda",
        )


def _trainer_of(settings: TrainSettings, data: PreparedData) -> TrainerSettings:
    """With the label in `select_by` spelled as in the files, and so in the scores."""
    label, _, figure = (settings.trainer.select_by or "").rpartition(".")
    spelled = dict(zip(settings.dataset.labels, data.encoder.schema.labels, strict=True)).get(label)
    return settings.trainer if spelled is None else replace(settings.trainer, select_by=f"{spelled}.{figure}")


@contextmanager
def _own_torch_state(device: torch.device) -> Iterator[None]:
    """The caller's random numbers, current GPU and modes neither reach the run nor are changed by it."""
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(gpus),
        torch.cuda.device(device) if gpus else nullcontext(),  # Triton launches on the current device.
        plain_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def _prepare_data(settings: TrainSettings, start: Start, world: World) -> PreparedData:
    """Rank 0 goes first, so that the others find the download and the encoded rows in the cache."""
    with world.together():
        encoder = None if start.checkpoint is None else start.checkpoint.load_encoder()
    for turn in (world.is_first, not world.is_first):
        with world.together():
            if turn:
                adds = encoder is not None and not start.resumes
                data = prepare(settings.dataset, encoder=encoder, add_counts=adds, kinds=settings.kinds)
    found = world.gather((data.source, data.fingerprint))
    for rank, (source, fingerprint) in enumerate(found):
        if differences := describe_differences(found[0][1], fingerprint):
            raise ConfigError(
                f"rank 0 has the rows of {found[0][0]} and rank {rank} has other ones, from {source} "
                f"({differences}); give every host the same file as dataset.path"
            )
    if start.checkpoint is not None and start.resumes:
        start.checkpoint.check_data(data)
    return data


def _open_run(
    settings: TrainSettings, start: Start, source: str, world: World, locks: ExitStack
) -> RunFolder:
    def prepare_folder() -> RunFolder:
        path = None if settings.output_dir is None else Path(settings.output_dir).expanduser()
        run = start.run or locks.enter_context(new_run(path))
        run.remove_drafts()
        if not start.progress().is_finished(settings.trainer):
            run.metrics.unlink(missing_ok=True)
            run.picture.unlink(missing_ok=True)
        write_text(run.config, config_text(settings, source))
        if start.run is None and start.resumes:
            for checkpoint in start.checkpoints():
                run.checkpoints.adopt(checkpoint)
        return run

    run = world.on_first(prepare_folder)
    with world.together():
        if not run.config.exists():
            raise ConfigError(
                f"{run.path} is not on this host; output_dir must be a folder that all hosts share"
            )
    return run
