"""The folder that one run writes, and no other run ever does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recsys.storage import StorageError, inside, remove_drafts
from recsys.training.checkpoint.folder import CheckpointFolder

DEFAULT_PARENT = Path("outputs")
_LOCK_FILE = ".lock"
_CONFIG_FILE = "config.yaml"


@dataclass(frozen=True)
class RunFolder:
    """`metrics.json` is written last, so a run that has one has finished."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / _CONFIG_FILE

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def model(self) -> Path:
        return inside(self.path, "model")

    @property
    def picture(self) -> Path:
        return self.path / "summary.png"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> CheckpointFolder:
        return CheckpointFolder(self.path / "checkpoints")

    @property
    def is_finished(self) -> bool:
        return self.metrics.is_file() and (self.path / "model").is_dir()

    def read_metrics(self) -> dict[str, Any]:
        try:
            metrics = json.loads(self.metrics.read_bytes())
            return {key: metrics[key] for key in ("data_source", "valid", "test")} | metrics
        except (ValueError, KeyError, TypeError) as error:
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
    check_unused(path)
    path.mkdir(parents=True, exist_ok=True)
    with held_run(path) as run:
        check_unused(path)  # Another run may have come and gone since the first look.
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


def is_unused(path: Path) -> bool:
    """Whether a run could be written at `path` without touching anything of value."""
    if not path.is_dir():
        return not path.exists()
    # A run that was killed before it had written its config leaves only these.
    return all(entry.name == _LOCK_FILE or entry.match(f".{_CONFIG_FILE}-*") for entry in path.iterdir())


def is_same_folder(first: str, second: str | None) -> bool:
    return second is not None and Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def check_unused(path: Path) -> None:
    if not is_unused(path):
        resume = ", or continue that run with resume" if RunFolder(path).config.is_file() else ""
        raise FileExistsError(
            f"output_dir {str(path)!r} exists and is not an empty folder; a run never overwrites anything, "
            f"so name a new folder or leave output_dir out{resume}"
        )


def _make_dated_folder() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    path, attempts = DEFAULT_PARENT / name, count(2)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = DEFAULT_PARENT / f"{name}_{next(attempts)}"
        else:
            return path
