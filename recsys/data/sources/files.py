"""The files that a path, folder, glob or hub address stands for."""

import glob
from collections.abc import Iterable
from pathlib import Path

from recsys.data.errors import DataError
from recsys.data.schema import natural_order
from recsys.data.sources import hub

PATH_SETTINGS = {"train": "path", "valid": "valid_path", "test": "test_path"}
SPLIT_PARTS = {"train": "train", "valid": "valid", "validation": "valid", "test": "test"}


def find_files(location: str, cache_dir: str | None = None) -> list[Path]:
    """At least one file, in the order of their names."""
    return _in_order(file for files in find_splits(location, cache_dir).values() for file in files)


def find_splits(location: str, cache_dir: str | None = None) -> dict[str, list[Path]]:
    """The files of each split that a saved or a whole hub data set declares. Others are all "train"."""
    if is_hub := hub.is_address(location):
        folder, part = hub.fetch(location, cache_dir)
        path, pattern = folder / part, str(Path(glob.escape(str(folder)), part))
    else:
        path = Path(location).expanduser()
        pattern = str(path)
        if not location or not (path.exists() or glob.has_magic(location)):
            raise DataError(f"cannot open {location!r}: no such file or folder")
    if not (files := _in_order(_matches(path, pattern))):
        raise DataError(f"{location} holds no data files")
    if not (hub.is_saved(path) or (is_hub and not part)):
        return {"train": files}
    declared = hub.declared_splits(path, location)
    return {name: [file for file in files if file.resolve() in own] for name, own in declared.items()}


def _in_order(files: Iterable[Path]) -> list[Path]:
    return sorted(set(files), key=lambda file: natural_order(str(file)))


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


def may_hold_rows(relative: Path) -> bool:
    """False for what lies beside the data in a folder or archive: notes, markers and hidden files."""
    return not (
        any(part.startswith((".", "_", "~$")) and part != ".." for part in relative.parts)
        or relative.name.lower().startswith(("readme", "license", "dataset_info"))
        or relative.suffix.lower() in (".md", ".py", ".crc", ".png", ".pdf", ".yaml")
    )
