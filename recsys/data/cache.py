"""Folders that are built once, by one process, and are either whole or absent."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from recsys.data.errors import DataError

_SIZES_FILE = "sizes.json"


def cache_root(configured: str | os.PathLike[str] | None) -> Path:
    return Path(configured or os.environ.get("RECSYS_CACHE_DIR") or "~/.cache/recsys").expanduser()


def entry_name(key: object) -> str:
    """A folder name that changes whenever the JSON-able `key` does."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def is_complete(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / _SIZES_FILE).read_bytes())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def build_once(entry: Path, build: Callable[[Path], None]) -> None:
    """Unless `entry` is complete, have `build` fill an empty folder that then becomes `entry`."""
    if is_complete(entry):
        return
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(f"{entry.name}.lock")):
            if not is_complete(entry):  # The process that held the lock may have built it.
                _build(entry, build)
    except OSError as error:
        raise DataError(
            f"cannot write the cache in {entry.parent}: {error}; set dataset.cache_dir to another folder"
        ) from error


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    partial = entry.with_name(f"{entry.name}.partial")
    for leftover in (entry, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        (partial / _SIZES_FILE).write_text(json.dumps(sizes))
        for path in partial.iterdir():
            # Otherwise a power cut could leave files of the right size with no content.
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
