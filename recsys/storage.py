"""Stored files and folders: written whole or not at all, listed with checksums, and read by version.

Any path may be a `Url`. A folder in a store is whole once it has its manifest, which is put there last.
"""

import errno
import glob
import hashlib
import json
import mmap
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import IO, Any

import xxhash
from filelock import FileLock

from recsys.errors import UserError
from recsys.urls import WRITER_LOCK, TakenError, Url

Manifest = dict[str, Any]

_CHECKSUMS: dict[str, Any] = {"sha256": hashlib.sha256, "xxh128": xxhash.xxh128}
_BLOCK_BYTES = 1 << 26
_DISCARDED = ".discarded"
_PLAN = f"{WRITER_LOCK}/files.json"  # In a store, the files that a writer puts before the manifest.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MANIFESTS: set[str] = set()  # The names that the `Format`s give theirs.


class StorageError(UserError, ValueError):
    """A stored file that cannot be trusted or understood. The message names it."""


class MissingFileError(StorageError, FileNotFoundError):
    """A file that a stored folder should hold is not there."""


class NoRoomError(OSError):
    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


@contextmanager
def temporary_folder(parent: Path | None = None, prefix: str = ".temporary-") -> Iterator[Path]:
    """A folder for the block, which only its owner can read. By default it is in the system's temporary one.

    On NFS and Windows a file that is still mapped cannot be removed. That is no error: it stays until
    `remove_abandoned_drafts` finds it. So if `parent` is within a draft, the folder goes beside that.
    """
    if parent is not None:
        parent = next((folder for folder in parent.parents if _is_a_writers(folder)), parent)
    folder = TemporaryDirectory(dir=parent, prefix=prefix, ignore_cleanup_errors=True)
    try:
        yield Path(folder.name)
    finally:
        folder.cleanup()
        discard(Path(folder.name))


def discard(folder: Path) -> None:
    """Remove what can be removed now, and mark the rest for `remove_abandoned_drafts`."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # As a rule, it is gone.
        (folder / _DISCARDED).touch()


@contextmanager
def atomic_path(target: Path, *, update: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a path to create, as a file or a folder. If the block succeeds, it becomes `target`.

    An existing file is replaced. An existing folder with anything in it is an `OSError`, unless `update` is
    set: then the new files replace those of the same names, and the others stay. Unless it is `durable`, a
    power cut may damage it.
    """
    with draft_of(target, durable) as draft:
        yield draft
        if isinstance(target, Url):
            return upload(draft, target, replace=update or draft.is_file())
        if durable:
            _sync_tree(draft)
        if update and target.is_dir():
            for name in list_files(draft):
                inside(target, name).parent.mkdir(exist_ok=True)
                (draft / name).replace(target / name)
        else:
            draft.replace(target)


def write_output(path: Path, write: Callable[[Path], object], *, replace: bool) -> Path:
    """Have `write` create a file or a folder, which appears whole, and return its path.

    With `replace` it takes the place of a file or of an empty folder. Without, it takes the first free name.
    """
    target = path.resolve() if replace else path
    with draft_of(target) as draft:
        write(draft)
        if isinstance(path, Url):
            for name in () if replace else _numbered(path):
                with suppress(TakenError):
                    if is_vacant(name):
                        return _publish(draft, name, replace=False)
            return _publish(draft, path, replace=True)
        _sync_tree(draft)
        if not replace:
            path = target = claim_free_name(path, is_folder=draft.is_dir())
        draft.replace(target)
    return path


def claim_free_name(path: Path, *, is_folder: bool) -> Path:
    """Create `path` empty, or if it is taken `STEM_2.SUFFIX` and so on. No two callers get the same one."""
    for name in _numbered(path):
        with suppress(FileExistsError):
            (name.mkdir if is_folder else name.touch)(exist_ok=False)
            break
    return name


def _numbered(path: Path) -> Iterator[Path]:
    return (path.with_stem(f"{path.stem}_{number}") if number > 1 else path for number in count(1))


def upload(draft: Path, target: Any, *, replace: bool = False) -> None:
    """A file or a folder, to a `Url`. Of two writers, one finds a file of the other's and stops there."""
    if draft.is_file():
        return target.put(draft, replace=replace)
    names = _manifest_last(draft)
    for name in _MANIFESTS.intersection(names) if replace else ():
        (target / name).unlink()
    for name in names:
        (target / name).put(draft / name, replace=replace)


def _manifest_last(folder: Path) -> list[str]:
    return sorted(list_files(folder), key=_MANIFESTS.__contains__)


def _publish(draft: Path, target: Any, *, replace: bool) -> Path:
    """To a `Url` that other jobs may want too. A folder takes the place of what a killed writer began."""
    if draft.is_file():
        target.put(draft, replace=replace)
        return target
    with target.held():
        leftovers = list_files(target)
        if not is_vacant(target):
            raise TakenError(f"another job has written {target}; name another place")
        for name in leftovers:
            if not name.startswith(f"{WRITER_LOCK}/"):
                (target / name).unlink()
        (target / _PLAN).put(json.dumps(_manifest_last(draft)[:-1]).encode(), replace=True)
        upload(draft, target)
    return target


def is_vacant(path: Path) -> bool:
    """Whether there is nothing, an empty folder, or in a store only a folder that a writer has begun."""
    if not path.is_dir():
        return not path.exists()
    if not (isinstance(path, Url) and (path / _PLAN).exists()):
        return all(entry.name == WRITER_LOCK for entry in path.iterdir())
    begun = json.loads((path / _PLAN).read_bytes())
    return all(name in begun or name.startswith(f"{WRITER_LOCK}/") for name in list_files(path))


def copy_file(source: Path, target: Path) -> None:
    """To a local path, in a folder that need not exist."""
    target.parent.mkdir(parents=True, exist_ok=True)
    source.download(target) if isinstance(source, Url) else shutil.copyfile(source, target)


@contextmanager
def fetched(path: Path) -> Iterator[Path]:
    """The file or folder itself if it is local, and otherwise a copy for the block, which can be mapped."""
    if not isinstance(path, Url):
        yield path
        return
    with temporary_folder() as scratch:
        for name in list_files(path) or [""] * path.is_file():
            copy_file(inside(path, name), scratch / path.name / name)
        try:
            yield scratch / path.name
        except UserError as error:
            error.args = (str(error).replace(str(scratch / path.name), str(path)),)
            raise


def is_whole(folder: Path) -> bool:
    """Of one that exists. Only a store shows a folder that is still being written."""
    return not isinstance(folder, Url) or any(entry.name in _MANIFESTS for entry in folder.iterdir())


@contextmanager
def draft_of(target: Path, durable: bool = True) -> Iterator[Path]:
    """A local path to create, which is gone after the block."""
    if isinstance(target, Url):
        target.check_held()
        with temporary_folder() as scratch:
            yield scratch / target.name
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_drafts(target.parent, f"{target.name}-")
        with temporary_folder(target.parent, f".{target.name}-") as scratch, FileLock(scratch / WRITER_LOCK):
            yield scratch / target.name
            if durable:
                _sync(target.parent)
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise NoRoomError(error.errno, error.strerror, str(target)) from error
        raise


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def remove_folder(folder: Path) -> None:
    """Out of sight first, so that a kill leaves no half of it."""
    if isinstance(folder, Url):
        for name in reversed(_manifest_last(folder)):
            (folder / name).unlink()
        return
    with temporary_folder(folder.parent, f".{folder.name}-") as trash:
        folder.rename(trash / folder.name)


def remove_drafts(folder: Path, targets: str) -> None:
    """For the holder of `folder`: delete what killed writers left of the targets that match a glob."""
    for draft in folder.glob(targets if isinstance(folder, Url) else f".{targets}-*"):
        if not isinstance(draft, Url):
            discard(draft)
        elif draft.is_dir() and not is_whole(draft):
            remove_folder(draft)


def remove_abandoned_drafts(folder: Path, start: str = "") -> None:
    """For anyone: those that are discarded or have no live writer, of targets whose names `start` so."""
    for scratch in folder.glob(f".{glob.escape(start)}*"):
        with suppress(OSError):  # It is in use, or is another user's.
            if (scratch / _DISCARDED).exists():
                discard(scratch)
            elif _is_a_writers(scratch):
                # A draft is begun under its writer's lock, which the system drops when the writer is killed.
                with FileLock(scratch / WRITER_LOCK).acquire(blocking=False):
                    discard(scratch)


def _is_a_writers(folder: Path) -> bool:
    """Whether it is the hidden folder around a draft that has been begun."""
    names = (WRITER_LOCK, folder.name[1:].rpartition("-")[0])
    return folder.name.startswith(".") and all(name and (folder / name).exists() for name in names)


def list_files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def inside(folder: Path, name: str) -> Path:
    """`folder / name`, unless that leads elsewhere. A file may be a link, as in a download cache."""
    path, parsed = folder / name, PureWindowsPath(name)  # It knows the separators of all systems.
    last_folder = path if isinstance(path, Url) or path.is_dir() else path.parent
    if parsed.anchor or ".." in parsed.parts or not last_folder.resolve().is_relative_to(folder.resolve()):
        raise StorageError(f"{name!r} leads out of {folder}; a stored folder must hold its own files")
    return path


def tensors_in(file: IO[bytes]) -> dict[str, tuple[str, list[int], int, int]]:
    """Each tensor's type code, shape, first byte and bytes, in a safetensors file that was just opened."""
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    return {
        name: (entry["dtype"], entry["shape"], file.tell() + start, stop - start)
        for name, entry in header.items()
        for start, stop in [entry["data_offsets"]]
    }


def file_digest(path: Path, checksum: str = "sha256") -> str:
    with path.open("rb") as file:
        if checksum != "xxh128-blocks":
            return hashlib.file_digest(file, _CHECKSUMS[checksum]).hexdigest()
        size = os.fstat(file.fileno()).st_size

        def digest(start: int) -> bytes:
            with mmap.mmap(
                file.fileno(), min(_BLOCK_BYTES, size - start), access=mmap.ACCESS_READ, offset=start
            ) as block:
                (state := xxhash.xxh128()).update(block)  # Only `update` releases the GIL.
            return state.digest()

        with ThreadPoolExecutor() as threads:
            return xxhash.xxh128(b"".join(threads.map(digest, range(0, size, _BLOCK_BYTES)))).hexdigest()


@dataclass(frozen=True)
class Format:
    """A kind of folder, whose JSON manifest has the format version, its own checksum and the other files'.

    Attributes:
        kind: What errors call such a folder.
        upgrades: One for each earlier version, from 1: each takes a manifest to the next version.
        lists_sizes: Whether a file's entry is `{"bytes", "sha256"}`, or the checksum alone.
        checksum: Of the files. "xxh128" finds damage as well, and is many times faster. "xxh128-blocks" is
            that of the checksums of a file's blocks, which all cores can work on.
        remedy: What else than restoring it the user can do about a damaged file.
    """

    kind: str
    manifest: str
    upgrades: tuple[Callable[[Manifest], Manifest], ...] = ()
    lists_sizes: bool = True
    checksum: str = "sha256"
    remedy: str = ""

    def __post_init__(self) -> None:
        _MANIFESTS.add(self.manifest)

    @property
    def version(self) -> int:
        return len(self.upgrades) + 1

    def write(self, folder: Path, content: Mapping[str, Any], known: Mapping[str, str] | None = None) -> None:
        """Add the manifest to a draft that has all its other files. `known` checksums are not taken again."""
        files: dict[str, Any] = {}
        for name in sorted({*list_files(folder), *(known or {})}):
            digest = (known or {}).get(name) or file_digest(folder / name, self.checksum)
            size = self.lists_sizes and (folder / name).stat().st_size
            files[name] = {"bytes": size, self.checksum: digest} if self.lists_sizes else digest
        text = json.dumps(self.sealed({**content, "files": files}), indent=2)
        (folder / self.manifest).write_text(text + "\n", encoding="utf-8")

    def sealed(self, content: Mapping[str, Any]) -> Manifest:
        """With the format version, and its own checksum."""
        manifest = {"format_version": self.version, **content}
        return manifest | {"sha256": _content_digest(manifest)}

    def read(self, folder: Path) -> Manifest:
        """The manifest, at today's version. The first models and artifacts lack some of the checksums."""
        try:
            manifest = json.loads((folder / self.manifest).read_bytes())
            version = manifest["format_version"]
        except FileNotFoundError:
            raise self._damaged(folder, self.manifest, "is missing", MissingFileError) from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise self._damaged(folder, self.manifest, "cannot be parsed") from error
        if version not in range(1, self.version + 1):
            raise StorageError(
                f"{folder / self.manifest} has format version {version!r}, and this recsys reads "
                f"{self.version}; upgrade it"
            )
        if "sha256" in manifest and manifest["sha256"] != _content_digest(manifest):
            raise self._damaged(folder, self.manifest, "does not match its checksum")
        with self.interpreting(folder):
            for upgrade in self.upgrades[version - 1 :]:
                manifest = upgrade(manifest)
            manifest["files"] = {
                name: entry if isinstance(entry, dict) else {self.checksum: entry}
                for name, entry in manifest.get("files", {}).items()
            }
            for name in manifest["files"]:
                inside(folder, name)
        return manifest

    def verify(self, folder: Path, manifest: Manifest, names: Iterable[str] | None = None) -> None:
        """Check every byte of the files that `manifest` lists, or of these among them."""
        for name in manifest["files"] if names is None else names:
            path, entry = folder / name, manifest["files"][name]
            if not path.is_file():
                raise self._damaged(folder, name, "is missing", MissingFileError)
            if (size := path.stat().st_size) != entry.get("bytes", size):
                raise self._damaged(folder, name, f"has {size:,} bytes, not {entry['bytes']}")
            if file_digest(path, self.checksum) != entry.get(self.checksum):
                raise self._damaged(folder, name, "does not match its checksum")

    @contextmanager
    def interpreting(self, folder: Path) -> Iterator[None]:
        """Around code that turns the manifest into objects, so that whatever is wrong with it names it."""
        try:
            yield
        except StorageError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise StorageError(f"cannot read {folder / self.manifest}: {cause}") from error

    def _damaged(self, folder: Path, name: str, cause: str, error: type = StorageError) -> Exception:
        remedy = f"restore {folder / name} from a copy{self.remedy and ', or '}{self.remedy}"
        return error(f"the {self.kind} {folder} is damaged: {name} {cause}; {remedy}")


def _content_digest(manifest: Manifest) -> str:
    return hashlib.sha256(
        json.dumps({key: item for key, item in manifest.items() if key != "sha256"}).encode()
    ).hexdigest()


def _sync_tree(root: Path) -> None:
    for path in (root, *root.rglob("*")):
        _sync(path)


def _sync(path: Path) -> None:
    """Make a file's content, or the names in a folder, outlast a power cut."""
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Not every system syncs a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
