"""What a run starts from, checked in full before anything is loaded or written."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from recsys.cli.inherit import is_first_start, is_same_folder
from recsys.cli.launch import ConfigError
from recsys.cli.schema import TrainConfig
from recsys.data import FeatureEncoder, PreparedData, prepare
from recsys.training.checkpoint import Checkpoint, describe_differences
from recsys.training.origin import Origin, best_beside
from recsys.training.progress import Progress
from recsys.training.run_folder import RunFolder, check_unused, held_run, new_run
from recsys.training.world import World


@dataclass(frozen=True)
class Start:
    """All empty for a run from scratch.

    Attributes:
        run: The folder of a run that goes on in place.
        checkpoint: Where weights, optimizer state and encoder come from.
        resumes: Whether the progress comes from `checkpoint` too.
        best: The checkpoint of the best epoch so far.
    """

    run: RunFolder | None = None
    checkpoint: Checkpoint | None = None
    resumes: bool = False
    best: Checkpoint | None = None

    def progress(self) -> Progress:
        if self.checkpoint is None or not self.resumes:
            return Progress()
        progress = deepcopy(self.checkpoint.progress)
        if self.best is None:
            progress.best_epoch = None
        return progress

    def checkpoints(self) -> list[Checkpoint]:
        """Those that the run needs, oldest first."""
        return list({found.path: found for found in (self.best, self.checkpoint) if found}.values())


def find_start(config: TrainConfig, world: World, locks: ExitStack) -> Start:
    start = world.on_first(lambda: _choose(config, locks))
    for checkpoint in start.checkpoints():
        checkpoint.verify(world)
    return start


def prepare_data(config: TrainConfig, start: Start, world: World) -> PreparedData:
    """Rank 0 goes first, so that the others find the download and the encoded rows in the cache."""
    encoder: FeatureEncoder | None = None
    with world.together():
        if start.checkpoint is not None:
            encoder = start.checkpoint.load_encoder()
    for turn in (world.is_first, not world.is_first):
        with world.together():
            if turn:
                data = prepare(config.dataset, encoder=encoder)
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


def open_run(
    config: TrainConfig, start: Start, config_text: str, world: World, locks: ExitStack
) -> RunFolder:
    def prepare_folder() -> RunFolder:
        run = start.run or locks.enter_context(new_run(_output_dir(config)))
        run.remove_drafts()
        if not start.progress().is_finished(config.trainer.epochs, config.trainer.patience):
            run.metrics.unlink(missing_ok=True)
            run.picture.unlink(missing_ok=True)
        run.write_config(config_text)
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


def _choose(config: TrainConfig, locks: ExitStack) -> Start:
    run, latest = None, None
    if config.resume is not None and not is_first_start(config.resume, config.output_dir):
        origin = Origin.find("resume", config.resume)
        if origin.run is not None and is_same_folder(config.resume, config.output_dir or config.resume):
            run = locks.enter_context(held_run(origin.path))
        latest = origin.latest()
    if run is None and (output_dir := _output_dir(config)) is not None:
        check_unused(output_dir)
    if latest is None:
        return Start(
            run, None if config.init_from is None else Origin.find("init_from", config.init_from).trained()
        )

    best, finished = best_beside(latest), len(latest.progress.history)
    # With no best epoch at hand there is no model to end with, until one more has been trained.
    least = finished + (best is None)
    if config.trainer.epochs < least:
        missing = "" if best else " but the checkpoint of its best one is gone,"
        raise ConfigError(
            f"{latest.path} has finished epoch {finished},{missing} so trainer.epochs must be {least} or more"
        )
    return Start(run, latest, resumes=True, best=best)


def _output_dir(config: TrainConfig) -> Path | None:
    return None if config.output_dir is None else Path(config.output_dir).expanduser()
