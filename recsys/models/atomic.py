"""Writing a file or a folder so that readers see all of it or none."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a path to create. If the block succeeds, it becomes `target`.

    An existing file is replaced. An existing folder with anything in it is an `OSError`.
    """
    with TemporaryDirectory(dir=target.parent, prefix=f".{target.name}-") as scratch:
        draft = Path(scratch, target.name)
        yield draft
        for path in filter(Path.is_file, Path(scratch).rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for folder in filter(Path.is_dir, Path(scratch).rglob("*")):
            _sync_folder(folder)
        draft.replace(target)
        _sync_folder(target.parent)


def remove_drafts(folder: Path, targets: str) -> None:
    """Delete what killed writers have left in `folder`, for the targets that match the glob `targets`."""
    for scratch in folder.glob(f".{targets}-*"):
        shutil.rmtree(scratch, ignore_errors=True)


def _sync_folder(folder: Path) -> None:
    # Makes the names in it outlast a power cut, on the systems that allow this.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
