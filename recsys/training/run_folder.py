"""The folder that one run writes, and no other run ever does, and finding in it where to go on from."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from recsys.errors import ConfigError
from recsys.metrics import Scores
from recsys.storage import StorageError, atomic_path, conforming, inside, remove_drafts, remove_folder
from recsys.training.checkpoint.stored import CHECKPOINT, Checkpoint
from recsys.training.progress import EpochResult, Progress

_NAME = re.compile(r"step-([0-9]+)(?:-epoch-([0-9]+))?")
DEFAULT_PARENT = Path("outputs")
_LOCK_FILE = ".lock"
_CONFIG_FILE = "config.yaml"


@dataclass(frozen=True)
class CheckpointFolder:
    """Holds `step-N` from within an epoch, and `step-N-epoch-E` from after that epoch's validation."""

    path: Path

    def oldest_first(self) -> list[Path]:
        matches = filter(None, (_NAME.fullmatch(path.name) for path in self.path.glob("step-*")))
        return [self.path / match[0] for match in sorted(matches, key=lambda m: (int(m[1]), int(m[2] or 0)))]

    def path_for(self, progress: Progress) -> Path:
        if progress.history and not progress.current.batches:
            return self.path_after(progress.history[-1])
        return self.path / f"step-{progress.step:08}"

    def path_after(self, epoch: EpochResult) -> Path:
        return self.path / f"step-{epoch.step:08}-epoch-{epoch.epoch}"

    def prune(self, keep: int) -> None:
        """Leave the newest `keep`, and the best epoch of each, so that any of them can be resumed."""
        paths = self.oldest_first()
        kept = set(paths[-keep:])
        for path in paths[-keep:]:
            with suppress(StorageError):
                if best := Checkpoint.open(path).progress.best:
                    kept.add(self.path_after(best))
        for path in paths:
            if path not in kept:
                remove_folder(path)

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Copy in a checkpoint of another run."""
        with atomic_path(self.path_for(checkpoint.progress)) as draft:
            # File by file, since copytree would carry over the modes of a read-only source.
            for name in (CHECKPOINT.manifest, *checkpoint.manifest["files"]):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(checkpoint.path / name, draft / name)


class RunFolder:
    """`metrics.json` is written last, so a run that has one has finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / _CONFIG_FILE
        self.metrics = path / "metrics.json"
        self.picture = path / "summary.png"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = CheckpointFolder(path / "checkpoints")

    @property
    def model(self) -> Path:
        return inside(self.path, "model")

    @property
    def is_finished(self) -> bool:
        return self.metrics.is_file() and (self.path / "model").is_dir()

    def read_metrics(self) -> dict[str, Any]:
        try:
            metrics = json.loads(self.metrics.read_bytes())
            conforming(str, metrics["data_source"])
            conforming(list[Scores | None], [metrics["valid"], metrics["test"]])
            return metrics
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StorageError(f"{self.metrics} is damaged: {type(error).__name__}: {error}") from error

    def remove_drafts(self) -> None:
        """Clear away what a killed process was writing."""
        for path in (self.config, self.metrics, self.model, self.picture):
            remove_drafts(self.path, path.name)
        remove_drafts(self.checkpoints.path, "step-*")


@contextmanager
def new_run(path: Path | None) -> Iterator[RunFolder]:
    """Hold `path`, which must be unused, or with None a new folder named after the time."""
    if path is None:
        path = _make_dated_folder()
    _check_unused(path)
    path.mkdir(parents=True, exist_ok=True)
    with held_run(path) as run:
        _check_unused(path)  # Another run may have come and gone since the first look.
        yield run


@contextmanager
def held_run(path: Path) -> Iterator[RunFolder]:
    """Keep other processes out of a run's folder. The system drops the lock when its holder is killed."""
    try:
        lock = FileLock(path / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"another process is still training in {str(path)!r}; stop it first") from None
    with lock:
        yield RunFolder(path)


def _is_unused(path: Path) -> bool:
    """Whether a run could be written at `path` without touching anything of value."""
    if not path.is_dir():
        return not path.exists()
    # A run that was killed before it had written its config leaves only these.
    return all(entry.name == _LOCK_FILE or entry.match(f".{_CONFIG_FILE}-*") for entry in path.iterdir())


def _is_same_folder(first: str, second: str | None) -> bool:
    return second is not None and Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _check_unused(path: Path) -> None:
    if not _is_unused(path):
        resume = ", or continue that run with resume" if RunFolder(path).config.is_file() else ""
        raise FileExistsError(
            f"output_dir {str(path)!r} exists and is not an empty folder; a run never overwrites anything, "
            f"so name a new folder or leave output_dir out{resume}"
        )


def _make_dated_folder() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    for number in count(1):
        with suppress(FileExistsError):
            (path := DEFAULT_PARENT / (name if number == 1 else f"{name}_{number}")).mkdir()
            break
    return path


@dataclass(frozen=True)
class Origin:
    """`run` is None where `path` is that of one checkpoint."""

    path: Path
    run: RunFolder | None

    @classmethod
    def find(cls, key: str, location: str) -> Self:
        """`key` is the setting that gave `location`."""
        path = Path(location).expanduser()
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
        if resume is None or (_is_same_folder(resume, output_dir) and _is_unused(Path(resume).expanduser())):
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
    if origin := Origin.resumed(resume, output_dir):
        if origin.run is not None and (output_dir is None or _is_same_folder(str(origin.path), output_dir)):
            run = locks.enter_context(held_run(origin.path))
        latest = origin.latest()
    if run is None and output_dir is not None:
        _check_unused(Path(output_dir).expanduser())
    if latest is None:
        return Start(run, None if init_from is None else Origin.find("init_from", init_from).trained())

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
