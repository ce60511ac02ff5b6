"""Where a run goes on from: the earlier run or checkpoint that `resume` or `init_from` names."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from recsys.errors import ConfigError
from recsys.storage import StorageError
from recsys.training.checkpoint.stored import CHECKPOINT, Checkpoint
from recsys.training.progress import Progress
from recsys.training.run_folder import CheckpointFolder, RunFolder, check_unused, held_run, is_unused
from recsys.urls import locate


@dataclass(frozen=True)
class EarlierRun:
    """`run` is None where `path` is that of one checkpoint."""

    path: Path
    run: RunFolder | None

    @classmethod
    def find(cls, key: str, location: str) -> Self:
        """`key` is the setting that gave `location`."""
        path = locate(location)
        run = RunFolder(path)
        if run.config.is_file() or run.checkpoints.oldest_first():
            return cls(path, run)
        if (path / CHECKPOINT.manifest).exists() or any(path.glob("rank-*.safetensors")):
            return cls(path, None)
        cause = "is neither a run's folder nor a checkpoint" if path.exists() else "does not exist"
        raise StorageError(f"{key}: {str(path)!r} {cause}; give the folder that holds a run's config.yaml")

    @classmethod
    def resumed(cls, resume: str | None, output_dir: str | None) -> Self | None:
        """`output_dir=X resume=X` serves for every start of a job. At the first this gives None."""
        if resume is None or (_is_same_folder(resume, output_dir) and is_unused(locate(resume))):
            return None
        return cls.find("resume", resume)

    def latest(self) -> Checkpoint | None:
        """None for a run that ended before its first checkpoint."""
        paths = [self.path] if self.run is None else self.run.checkpoints.oldest_first()
        return Checkpoint.open(paths[-1]) if paths else None

    def trained(self) -> Checkpoint:
        """What `init_from` starts from: a run's best epoch, or before it has one its latest checkpoint."""
        latest = self.latest()
        if latest is None:
            raise StorageError(f"init_from: the run {str(self.path)!r} has no checkpoint")
        return latest if self.run is None else _best_beside(latest) or latest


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


def choose_start(
    *, resume: str | None, init_from: str | None, output_dir: str | None, epochs: int, locks: ExitStack
) -> Start:
    """A run that goes on in place is held until `locks` closes. Nothing is written."""
    run, latest = None, None
    if earlier := EarlierRun.resumed(resume, output_dir):
        if earlier.run is not None and (output_dir is None or _is_same_folder(str(earlier.path), output_dir)):
            run = locks.enter_context(held_run(earlier.path))
        latest = earlier.latest()
    if run is None and output_dir is not None:
        check_unused(locate(output_dir))
    if latest is None:
        return Start(run, None if init_from is None else EarlierRun.find("init_from", init_from).trained())

    best, finished = _best_beside(latest), len(latest.progress.history)
    # With no best epoch at hand there is no model to end with, until one more has been trained.
    least = finished + (best is None)
    if epochs < least:
        missing = "" if best else " but the checkpoint of its best one is gone,"
        raise ConfigError(
            f"{latest.path} has finished epoch {finished},{missing} so trainer.epochs must be {least} or more"
        )
    return Start(run, latest, resumes=True, best=best)


def _best_beside(checkpoint: Checkpoint) -> Checkpoint | None:
    """The checkpoint of the best epoch up to `checkpoint`, if there is one and it is still there."""
    best = checkpoint.progress.best
    if best is None:
        return None
    if best.step == checkpoint.progress.step:
        return checkpoint
    path = CheckpointFolder(checkpoint.path.resolve().parent).path_after(best)
    if not path.exists():
        return None
    found = Checkpoint.open(path)
    # Checkpoints that were copied into one folder may be of different runs.
    return found if found.progress.best == best else None


def _is_same_folder(first: str, second: str | None) -> bool:
    return second is not None and locate(first).resolve() == locate(second).resolve()
