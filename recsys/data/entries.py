"""The cache's folders, each built once, by one process, and either whole or absent."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from recsys.data.errors import DataError
from recsys.storage import (
    Format,
    Manifest,
    StorageError,
    atomic_path,
    remove_abandoned_drafts,
    remove_drafts,
    remove_folder,
)

_ENTRY = Format("cache entry", "entry.json", checksum="xxh128")
_OWNER_ONLY = 0o700  # The cache holds users' rows.


def cache_root(configured: str | os.PathLike[str] | None) -> Path:
    return Path(configured or os.environ.get("RECSYS_CACHE_DIR") or "~/.cache/recsys").expanduser()


def entry_name(key: object) -> str:
    """A folder name that changes whenever the JSON-able `key` does."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def read_entry(entry: Path) -> Manifest | None:
    """What its builder returned, if every byte of `entry` is as it was built."""
    try:
        manifest = _ENTRY.read(entry)
        _ENTRY.verify(entry, manifest)
    except (OSError, StorageError):
        return None
    return manifest


def build_once(entry: Path, build: Callable[[Path], Manifest | None]) -> Manifest:
    """Unless `entry` is sound, have `build` fill an empty folder that then becomes `entry`."""
    if manifest := read_entry(entry):
        return manifest
    remove_abandoned_drafts(entry.parent)  # The entry that a killed process began may never be wanted again.
    with writing_in(entry.parent), FileLock(entry.with_name(f"{entry.name}.lock")):
        if manifest := read_entry(entry):  # The process that held the lock has built it.
            return manifest
        remove_drafts(entry.parent, entry.name)
        with atomic_path(entry) as draft:
            draft.mkdir(_OWNER_ONLY)
            _ENTRY.write(draft, build(draft) or {})
            for file in filter(Path.is_file, draft.iterdir()):
                file.chmod(_OWNER_ONLY & ~0o111)
            if entry.exists():  # Only now, since a download may not be had again.
                remove_folder(entry)
        return _ENTRY.read(entry)


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        for level in [*reversed(folder.parents), folder]:
            if not level.exists():
                level.mkdir(_OWNER_ONLY, exist_ok=True)
        yield
    except OSError as error:
        raise DataError(
            f"cannot write the cache in {folder}: {error}; set dataset.cache_dir to another folder"
        ) from error


def stage(chunks: Iterator[pa.Table], path: Path) -> pa.Table:
    """Write `chunks`, of which there is at least one, to `path` and map them, so that text is parsed once."""
    first = next(chunks)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
        for chunk in chain([first], chunks):
            writer.write_table(chunk)
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()
