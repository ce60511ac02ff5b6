"""The earlier run, or single checkpoint, that `resume` or `init_from` names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from recsys.training.checkpoint import MANIFEST_FILE, Checkpoint, CheckpointError
from recsys.training.checkpoint_folder import CheckpointFolder
from recsys.training.run_folder import RunFolder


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
        if (path / MANIFEST_FILE).exists() or any(path.glob("rank-*.safetensors")):
            return cls(path, None)
        cause = "is neither a run's folder nor a checkpoint" if path.exists() else "does not exist"
        raise CheckpointError(f"{key}: {str(path)!r} {cause}; give the folder that holds a run's config.yaml")

    def latest(self) -> Checkpoint | None:
        """None for a run that ended before its first checkpoint."""
        paths = [self.path] if self.run is None else self.run.checkpoints.oldest_first()
        return Checkpoint.open(paths[-1]) if paths else None

    def trained(self) -> Checkpoint:
        """What `init_from` starts from: a run's best epoch, or before it has one its latest checkpoint."""
        latest = self.latest()
        if latest is None:
            raise CheckpointError(f"init_from: the run {str(self.path)!r} has no checkpoint")
        return latest if self.run is None else best_beside(latest) or latest


def best_beside(checkpoint: Checkpoint) -> Checkpoint | None:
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
