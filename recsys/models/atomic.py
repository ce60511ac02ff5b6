"""Writing a file or a folder so that readers see all of it or none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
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
        draft.replace(target)
