"""The cache's folders, each built once, by one process, and either whole or absent."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from recsys.data.errors import DataError
from recsys.storage import (
    Format,
    Manifest,
    StorageError,
    atomic_path,
    copy_file,
    draft_of,
    is_whole,
    remove_abandoned_drafts,
    remove_drafts,
    remove_folder,
    upload,
)
from recsys.urls import Url, locate

# Raise it when the same source and settings would be read, split, encoded or stored differently.
CACHE_VERSION = 15
_ENTRY = Format("cache entry", "entry.json", checksum="xxh128")
_REBUILDABLE = replace(_ENTRY, checksum="xxh128-blocks")
_OWNER_ONLY = 0o700  # The cache holds users' rows.
IsUsable = Callable[[Manifest], bool]


def cache_root(configured: str | os.PathLike[str] | None) -> Path:
    """On this machine. It holds a copy of what it needs from a cache in a store."""
    return next(root for root in _cache_roots(configured) if not isinstance(root, Url))


def shared_cache(configured: str | os.PathLike[str] | None) -> Path | None:
    """The cache, if it is in a store."""
    return root if isinstance(root := next(_cache_roots(configured)), Url) else None


def _cache_roots(configured: str | os.PathLike[str] | None) -> Iterator[Path]:
    return map(locate, filter(None, [configured, os.environ.get("RECSYS_CACHE_DIR"), "~/.cache/recsys"]))


def entry_name(key: object) -> str:
    """A folder name that changes whenever the JSON-able `key` does."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def read_entry(entry: Path, *, rebuildable: bool = False) -> Manifest | None:
    """What its builder returned, if every byte of `entry` is as it was built."""
    stored = _REBUILDABLE if rebuildable else _ENTRY
    try:
        manifest = stored.read(entry)
        stored.verify(entry, manifest)
    except (OSError, StorageError):
        return None
    return manifest


def build_once(
    entry: Path,
    build: Callable[[Path], Manifest | None],
    *,
    rebuildable: bool = False,
    is_usable: IsUsable = bool,
) -> Manifest:
    """Unless `entry` is sound, have `build` fill an empty folder that then becomes `entry`.

    If it is `rebuildable` from other files, nothing waits for the disk, since checksums find any damage.
    """
    stored = _REBUILDABLE if rebuildable else _ENTRY
    if (manifest := read_entry(entry, rebuildable=rebuildable)) and is_usable(manifest):
        return manifest
    remove_abandoned_drafts(entry.parent)  # The entry that a killed process began may never be wanted again.
    with writing_in(entry.parent), FileLock(entry.with_name(f"{entry.name}.lock")):
        # The lock's last holder may have built it.
        if (manifest := read_entry(entry, rebuildable=rebuildable)) and is_usable(manifest):
            return manifest
        remove_drafts(entry.parent, entry.name)
        with atomic_path(entry, durable=not rebuildable) as draft:
            draft.mkdir(_OWNER_ONLY)
            stored.write(draft, build(draft) or {})
            for file in filter(Path.is_file, draft.iterdir()):
                file.chmod(_OWNER_ONLY & ~0o111)
            if entry.exists():  # Only now, since a download may not be had again.
                remove_folder(entry)
        return stored.read(entry)


def find_shared(entry: Path, shared: Path | None, is_usable: IsUsable = bool) -> Manifest | None:
    """As `read_entry` for one that is rebuildable, but it may be fetched from the cache in a store."""
    if manifest := read_entry(entry, rebuildable=True):
        if is_usable(manifest):
            return manifest
        remove_folder(entry)
    for copy in shared_copies(entry, shared):
        with suppress(_DamagedCopyError):
            return build_once(entry, partial(_fetch, copy, is_usable), rebuildable=True)
    return None


def build_shared(
    entry: Path, build: Callable[[Path], Manifest | None], shared: Path | None, is_usable: IsUsable = bool
) -> Manifest:
    """As `build_once` for one that is rebuildable, but once for all machines that have the cache `shared`."""
    found = find_shared(entry, shared, is_usable)
    manifest = found or build_once(entry, build, rebuildable=True, is_usable=is_usable)
    if shared is not None and not (
        found and any(_is_of(copy, found) for copy in shared_copies(entry, shared))
    ):
        # Each builder has a folder of its own, so neither a race nor a killed one stands in the way.
        upload(entry, shared / entry.parent.name / entry.name / secrets.token_hex(8))
    return manifest


def adopt_entry(entry: Path, copy: Path) -> None:
    """Unless the rebuildable `entry` is sound, make it from a copy."""
    build_once(entry, partial(_fetch, copy, bool), rebuildable=True)


def shared_copies(entry: Path, shared: Path | None) -> list[Path]:
    return [] if shared is None else [*filter(is_whole, (shared / entry.parent.name / entry.name).iterdir())]


def _is_of(copy: Path, manifest: Manifest) -> bool:
    with suppress(StorageError):
        return _REBUILDABLE.read(copy)["sha256"] == manifest["sha256"]
    return False


class _DamagedCopyError(Exception):
    pass


def _fetch(copy: Path, is_usable: IsUsable, folder: Path) -> Manifest:
    try:
        if not is_usable(manifest := _REBUILDABLE.read(copy)):
            raise _DamagedCopyError
        for name in manifest["files"]:
            copy_file(copy / name, folder / name)
        _REBUILDABLE.verify(folder, manifest)
    except (StorageError, FileNotFoundError) as error:
        raise _DamagedCopyError from error
    return {key: value for key, value in manifest.items() if key not in ("files", "sha256")}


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


@contextmanager
def working_folder(cache: Path) -> Iterator[Path]:
    """For a share of an ingest. It is a draft, which the next run clears away if this one is killed."""
    with ExitStack() as held:
        with writing_in(cache / "encoded"):
            (folder := held.enter_context(draft_of(cache / "encoded" / "share", durable=False))).mkdir()
        yield folder


def write_tables(tables: Iterable[pa.Table], path: Path) -> int:
    """Returns the number of rows. With no tables there is no file."""
    rows, writer = 0, None
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for table in tables:
            if writer is None:
                file = stack.enter_context(pa.OSFile(str(path), "wb"))
                writer = stack.enter_context(pa.ipc.new_stream(file, table.schema))
            writer.write_table(table)
            rows += len(table)
    return rows


def map_table(path: Path) -> pa.Table:
    """What `write_tables` wrote. It takes no memory of the process's own, and keeps no file open."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_stream(file.read_buffer()).read_all()
