"""The folder that one run writes, and no other run ever does."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recsys.data import FeatureEncoder
from recsys.metrics import Scores
from recsys.models.stored import ENCODER_FOLDER
from recsys.storage import (
    StorageError,
    atomic_path,
    claim_free_name,
    copy_file,
    inside,
    is_whole,
    remove_drafts,
    remove_folder,
)
from recsys.stored_fields import conforming
from recsys.training.checkpoint.stored import CHECKPOINT, Checkpoint
from recsys.training.progress import EpochResult, Progress
from recsys.urls import WRITER_LOCK, TakenError, Url

_NAME = re.compile(r"step-([0-9]+)(?:-epoch-([0-9]+))?")
DEFAULT_PARENT = Path("outputs")
_LOCK_FILE = ".lock"
_CONFIG_FILE = "config.yaml"
_LINKED_BYTES = 16 * 2**20  # A smaller encoder is copied, so that damage to one file costs one checkpoint.


@dataclass(frozen=True)
class CheckpointFolder:
    """Holds `step-N` from within an epoch, and `step-N-epoch-E` from after that epoch's validation."""

    path: Path

    def oldest_first(self) -> list[Path]:
        paths = filter(is_whole, self.path.glob("step-*"))
        matches = filter(None, (_NAME.fullmatch(path.name) for path in paths))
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

    def save_encoder(self, encoder: FeatureEncoder, folder: Path) -> dict[str, str]:
        """As `encoder.save`, but a large one is hard links to the newest checkpoint's, if that is sound."""
        if isinstance(self.path, Url):
            return encoder.save(folder)
        with suppress(IndexError, StorageError, OSError):  # Not every file system has links.
            manifest = CHECKPOINT.read(newest := self.oldest_first()[-1])
            files = [Path(name) for name in manifest["files"] if name.startswith(f"{ENCODER_FOLDER}/")]
            if sum((newest / file).stat().st_size for file in files) >= _LINKED_BYTES:
                CHECKPOINT.verify(newest, manifest, map(Path.as_posix, files))
                folder.mkdir(parents=True)
                for file in files:
                    (folder / file.name).hardlink_to(newest / file)
                return {file.name: manifest["files"][file.as_posix()]["sha256"] for file in files}
        return encoder.save(folder)

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Copy in a checkpoint of another run."""
        with atomic_path(self.path_for(checkpoint.progress)) as draft:
            # File by file, since copytree would carry over the modes of a read-only source.
            for name in (CHECKPOINT.manifest, *checkpoint.manifest["files"]):
                copy_file(checkpoint.path / name, draft / name)


class RunFolder:
    """`metrics.json` is written last, so a run that has one has finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / _CONFIG_FILE
        self.metrics = path / "metrics.json"
        self.summary_plot = path / "summary.png"
        self.tensorboard = path / "tensorboard"
        self.mlflow_id = path / "mlflow_run_id"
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
        for path in (self.config, self.metrics, self.model, self.summary_plot, self.mlflow_id):
            remove_drafts(self.path, path.name)
        remove_drafts(self.checkpoints.path, "step-*")


@contextmanager
def new_run(path: Path | None) -> Iterator[RunFolder]:
    """Hold `path`, which must be unused, or with None a new folder named after the time."""
    if path is None:
        DEFAULT_PARENT.mkdir(exist_ok=True)
        path = claim_free_name(DEFAULT_PARENT / f"{datetime.now():%Y-%m-%d_%H-%M-%S}", is_folder=True)
    check_unused(path)
    path.mkdir(parents=True, exist_ok=True)
    with held_run(path) as run:
        check_unused(path)  # Another run may have come and gone since the first look.
        yield run


@contextmanager
def held_run(path: Path) -> Iterator[RunFolder]:
    """Keep other processes out of a run's folder. The lock ends when its holder is killed."""
    with ExitStack() as lock:
        try:
            if isinstance(path, Url):
                lock.enter_context(path.held())
            else:
                lock.enter_context(FileLock(path / _LOCK_FILE).acquire(blocking=False))
        except (Timeout, TakenError):
            raise FileExistsError(
                f"another process is still training in {str(path)!r}; stop it first"
            ) from None
        yield RunFolder(path)


def is_unused(path: Path) -> bool:
    """Whether a run could be written at `path` without touching anything of value."""
    if not path.is_dir():
        return not path.exists()
    # A run that was killed before it had written its config leaves only these.
    locks = (_LOCK_FILE, WRITER_LOCK)
    return all(entry.name in locks or entry.match(f".{_CONFIG_FILE}-*") for entry in path.iterdir())


def check_unused(path: Path) -> None:
    if not is_unused(path):
        resume = ", or continue that run with resume" if RunFolder(path).config.is_file() else ""
        raise FileExistsError(
            f"output_dir {str(path)!r} exists and is not an empty folder; a run never overwrites anything, "
            f"so name a new folder or leave output_dir out{resume}"
        )
