"""The files that a path, folder, glob or hub address stands for."""

import glob
from collections.abc import Iterable
from pathlib import Path

from recsys.data import hub
from recsys.data.errors import DataError
from recsys.data.schema import natural_order
from recsys.data.text import may_hold_rows


def find_files(location: str) -> list[Path]:
    """At least one file, in the order of their names."""
    if hub.is_address(location):
        folder, pattern = hub.fetch(location)
        files = _matches(folder / pattern, str(Path(glob.escape(str(folder)), pattern)))
    else:
        path = Path(location).expanduser()
        if not location or not (path.exists() or glob.has_magic(location)):
            raise DataError(f"cannot open {location!r}: no such file or folder")
        files = _matches(path, str(path))
    if not files:
        raise DataError(f"{location} holds no data files")
    return sorted(files, key=lambda file: natural_order(str(file)))


def _matches(path: Path, pattern: str) -> set[Path]:
    # A name that exists is not a pattern, whatever brackets it holds.
    if path.exists():
        return _files_at(path)
    found = (Path(match) for match in glob.glob(pattern, recursive=True))
    return _files_among(match for match in found if may_hold_rows(Path(match.name)))


def _files_among(paths: Iterable[Path]) -> set[Path]:
    # Parallel writers leave empty parts.
    return {file for path in paths for file in _files_at(path) if file.stat().st_size}


def _files_at(path: Path) -> set[Path]:
    if path.is_dir():
        # Unlike `Path.rglob`, this follows links to folders.
        names = map(Path, glob.glob("**", root_dir=path, recursive=True))
        return _files_among(
            path / name for name in names if may_hold_rows(name) and not (path / name).is_dir()
        )
    if not path.is_file():
        raise DataError(f"{path} is not a regular file")
    return {path}
