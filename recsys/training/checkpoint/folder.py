"""A run's checkpoints: their names, their order, and which of them are kept."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from recsys.storage import StorageError, atomic_path, remove_folder
from recsys.training.checkpoint.stored import CHECKPOINT, Checkpoint
from recsys.training.progress import EpochResult, Progress

_NAME = re.compile(r"step-([0-9]+)(?:-epoch-([0-9]+))?")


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
