"""Objects in a store such as S3, with the methods of a `Path`. The store's fsspec package does the talking.

A store has no rename and no locks. What it has is the conditional put, which creates an object unless there
is one, and `storage` builds on that.
"""

import errno
import hashlib
import io
import os
import re
import secrets
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self, cast

from recsys.errors import ConfigError, UserError, without_credentials

# `Path("s3://a/b")` drops a slash, and must not become a local folder.
_SCHEME = re.compile(r"[a-z][a-z0-9]+://|(s3|gs|az):/", re.IGNORECASE)
_WITH_CREDENTIALS = re.compile(r"(\w+::)*(\w+:/+([^/@]*:[^@]*@|.*\?[\w-]+=)|https?:/+[^/]*@)", re.DOTALL)
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|FSSPEC)_.*(KEY|SECRET|TOKEN|PASSWORD|CONNECTION)")
_BLOCK_BYTES, _MOST_AHEAD, _MOST_KEPT, _CACHE_BYTES = 1 << 16, 1 << 23, 1 << 25, 1 << 27
WRITER_LOCK = ".writer"
_LEASE_SECONDS, _RENEWALS = 30.0, 6
# Set in the processes of a job that starts them anew only once the earlier ones are lost.
restarting_job = ""


class StoreError(UserError):
    """A store that fails. It is no `OSError`, so that it is never taken for a missing or damaged file."""


class RefusedError(StoreError):
    """The credentials are missing or wrong, or do not reach this object."""


class TakenError(StoreError):
    """Another job has written there."""


class Version(NamedTuple):
    """Of an object. Its `tag` changes with its content, and stands in for its times. A folder has none."""

    st_size: int
    tag: str | None

    @classmethod
    def of(cls, info: dict[str, Any]) -> Self:
        if info["type"] == "directory" or info["name"].endswith("/"):
            return cls(0, None)
        tags = (info.get(key) for key in ("ETag", "etag", "mtime", "created"))
        return cls(info["size"], str(next(filter(None, tags), "")).strip('"'))

    @property
    def st_mtime_ns(self) -> int:
        return int.from_bytes(hashlib.sha256(str(self.tag).encode()).digest()[:8])

    @property
    def st_ctime_ns(self) -> int:
        return self.st_mtime_ns

    @property
    def st_ino(self) -> int:
        return 0


def locate(location: str | os.PathLike[str]) -> Path:
    """The path or the URL that a user gave."""
    refuse_credentials(text := os.fspath(location).removeprefix("file://"))
    if scheme := _SCHEME.match(text):
        return cast(Path, Url(scheme[0].lower() + text[scheme.end() :]))
    return Path(text).expanduser()


def refuse_credentials(location: object) -> None:
    """They would end up in a run's config, and in messages."""
    if isinstance(location, str) and _WITH_CREDENTIALS.match(location):
        raise ConfigError(
            f"a URL that starts with {location.partition(':')[0]}:// holds credentials or a query; take them "
            "out, and give them in the store's own variables or files"
        )


class Url(PurePosixPath):
    """One that comes from a listing stays with that version of its object, and refuses to read another."""

    _version: Version | None = None

    def __str__(self) -> str:
        return re.sub(r"^(\w+):/(?!/)", r"\1://", super().__str__())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), {"_version": self._version}

    def resolve(self) -> Self:
        return self

    absolute = resolve

    def mkdir(self, **options: object) -> None:
        """A folder is there once it holds an object."""

    def samefile(self, other: object) -> bool:
        return self == other

    def stat(self) -> Version:
        if self._version is not None:
            return self._version
        with self._store() as store:
            return Version.of(store.info(str(self)))

    def pinned(self, version: Version | None = None) -> Self:
        (copy := type(self)(str(self)))._version = version or self.stat()
        return copy

    def exists(self) -> bool:
        return self._find() is not None

    def is_file(self) -> bool:
        return (found := self._find()) is not None and found.tag is not None

    def is_dir(self) -> bool:
        return (found := self._find()) is not None and found.tag is None

    def iterdir(self) -> Iterator[Self]:
        with suppress(FileNotFoundError), self._store() as store:
            return self._listed(store.ls(str(self), detail=True))
        return iter(())

    def glob(self, pattern: str) -> Iterator[Self]:
        """Of what is directly in it."""
        return (entry for entry in self.iterdir() if fnmatchcase(entry.name, pattern))

    def rglob(self, pattern: str) -> Iterator[Self]:
        """Of its files, at any depth."""
        with self._store() as store:
            entries = self._listed(store.find(str(self), detail=True).values())
        return (entry for entry in entries if entry.is_file() and fnmatchcase(entry.name, pattern))

    def open(self, mode: str = "rb") -> io.BufferedReader:
        assert mode == "rb"
        return io.BufferedReader(Ranges(self, reads_ahead=True))

    def read_bytes(self) -> bytes:
        with self._store() as store:
            return store.cat_file(str(self))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def download(self, path: Path) -> None:
        with self._store() as store:
            store.get_file(str(self), str(path))

    def put(self, content: Path | bytes, *, replace: bool = False) -> None:
        """It appears whole. Without `replace`, other content that is there stays, and is a `TakenError`."""
        self.check_held()
        try:
            with self._store() as store:
                options = {} if replace else {"mode": "create"}
                if isinstance(content, bytes):
                    store.pipe_file(str(self), content, **options)
                else:
                    store.put_file(str(content), str(self), **options)
        except (TakenError, FileNotFoundError):
            # The client repeats a put whose answer was lost, and finds its object there or its upload gone.
            if not self.is_file():
                raise
            ours = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
            with ours, self.open() as theirs:
                if len({hashlib.file_digest(file, "sha256").digest() for file in (ours, theirs)}) > 1:
                    raise

    def unlink(self, missing_ok: bool = True) -> None:
        self.check_held()
        with suppress(FileNotFoundError), self._store() as store:
            store.rm_file(str(self))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Be the one process that writes in this folder. If another is, that is a `TakenError`.

        The holder of a lease keeps rewriting it, and empties it at the end. One that was only suspended must
        not go on beside the next, so leases have numbers, and a holder looks for the next before each write.
        """
        locks, ending = self / WRITER_LOCK, threading.Event()
        last = max((int(lease.name) for lease in locks.iterdir() if lease.name.isdecimal()), default=-1)
        if last >= 0 and not _has_lapsed(locks / str(last)):
            raise TakenError(f"another job is writing {self}; stop it, or name another place")

        def write(*, replace: bool) -> None:
            content = "" if ending.is_set() else restarting_job + secrets.token_hex()
            (locks / str(last + 1)).put(content.encode(), replace=replace)

        def renew() -> None:
            has_ended = False
            while not has_ended:
                has_ended = ending.wait(_LEASE_SECONDS / _RENEWALS)
                with suppress(StoreError):  # The holder's own writes report it.
                    write(replace=True)

        write(replace=False)
        _successors[self] = locks / str(last + 2)
        (renewing := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            ending.set()
            _successors.pop(self, None)
            renewing.join()

    def check_held(self) -> None:
        for folder in self.parents:
            if (successor := _successors.get(folder)) is not None and successor.exists():
                raise TakenError(f"this process was silent for too long, and another has taken {folder} over")

    def _find(self) -> Version | None:
        try:
            return self.stat()
        except FileNotFoundError:
            return None
        except RefusedError:  # Keys for `clicks/*` may not ask about the name `clicks` itself.
            if next(self.iterdir(), None) is None:
                raise
            return Version(0, None)

    def _listed(self, infos: Iterable[dict[str, Any]]) -> Iterator[Self]:
        top, inner = self.parents[-3] if self.parts[2:] else self, len(self.parts) - 1
        names = ((PurePosixPath(info["name"].lstrip("/")).parts, Version.of(info)) for info in infos)
        return iter([top.joinpath(*parts[1:]).pinned(version) for parts, version in names if parts[inner:]])

    @contextmanager
    def _store(self) -> Iterator[Any]:
        store = _file_system(self.parts[0].removesuffix(":"), os.getpid())
        try:
            yield store
        except UserError:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            raise _explained(self, error) from None


_successors: dict[Url, Url] = {}


def _has_lapsed(lease: Url) -> bool:
    """By this machine's clock alone, which need not agree with the holder's."""
    seen = lease.read_bytes()
    if not seen or (restarting_job and seen.startswith(restarting_job.encode())):
        return True
    warnings.warn(
        f"waiting up to {_LEASE_SECONDS:g} s to see whether the last writer of {lease.parents[1]} is alive",
        stacklevel=1,
    )
    for _ in range(4 * _RENEWALS):
        time.sleep(_LEASE_SECONDS / (4 * _RENEWALS))
        if (now := lease.read_bytes()) != seen:
            return not now
    return True


@cache
def _file_system(scheme: str, process: int) -> Any:
    import fsspec

    try:
        # Other processes write there too, so a listing is never kept.
        return fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True)
    except ImportError as error:
        remedy = "install recsys with its extra [s3]" if scheme in ("s3", "s3a") else error
        raise ConfigError(f"{scheme}:// needs a package that is not installed; {remedy}") from None
    except ValueError as error:
        raise ConfigError(f"cannot use {scheme}://: {without_secrets(str(error))}") from None


def _explained(url: Url, error: Exception) -> Exception:
    cause = without_secrets(str(error)) or type(error).__name__
    kinds = f"{type(error).__name__} {error.__cause__}"
    if "NoSuchBucket" in kinds:
        return StoreError(f"cannot open {url}: the bucket {url.parts[1]!r} does not exist")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "no such file or folder", str(url))
    if isinstance(error, PermissionError) or "Credential" in kinds:
        return RefusedError(
            f"no access to {url} ({cause}); check the credentials in the store's variables or files, such as "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if "FileExpired" in kinds:
        return _changed(url)
    if isinstance(error, FileExistsError) or re.search("PreconditionFailed|ConditionalRequest", kinds):
        return TakenError(f"another job has written {url}; name another place")
    return StoreError(f"cannot read or write {url}: {cause}")


def _changed(url: Url) -> StoreError:
    return StoreError(f"{url} changed while it was read; run again when it is complete")


def without_secrets(text: str) -> str:
    """Hides more than `without_credentials`, for text of unknown form, such as a store's own message."""
    text = without_credentials(text)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.match(name) and len(value := value.strip()) > 3:
            text = text.replace(value, "***")
    return re.sub(r"(?<=://)[^/\s]*(?=@)|(?<=\?)[^\s\"']+|(?<=Credential=)\S+", "***", text)


_blocks: OrderedDict[tuple[Url, Version, int], bytes] = OrderedDict()
_blocks_lock = threading.Lock()


class Ranges(io.RawIOBase):
    """Fetches the ranges that are read, all of one version of the object.

    The process keeps the latest blocks, since readers open a file several times for its header or footer.

    Args:
        reads_ahead: While reads follow one another, fetch as much again as they took, up to a block for each.
    """

    def __init__(self, url: Url, *, reads_ahead: bool) -> None:
        self._url, self._version, self._reads_ahead = url, url.stat(), reads_ahead
        self._position = self._ahead = 0
        self._file: Any = None

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        position = max(offset + (0, self._position, self._version.st_size)[whence], 0)
        if position != self._position:
            self._position, self._ahead = position, 0
        return position

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._version.st_size
        if start >= (stop := end if size < 0 else min(start + size, end)):
            return b""
        self._position = stop
        if stop - start > _MOST_KEPT:
            return self._get(start, stop)
        blocks = self._fetch(range(start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES)), self._ahead)
        self._ahead = min(self._ahead + min(stop - start, _BLOCK_BYTES), _MOST_AHEAD) * self._reads_ahead
        return b"".join(blocks)[start % _BLOCK_BYTES :][: stop - start]

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """From starts and sizes, with one request for each run of neighbours. Large ones are left."""
        spans = [(start, min(start + size, self._version.st_size)) for start, size in ranges if start >= 0]
        if sum(max(stop - start, 0) for start, stop in spans) <= _MOST_KEPT:
            numbers = (range(start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES)) for start, stop in spans)
            self._fetch(sorted({number for run in numbers for number in run}), 0)

    def _fetch(self, numbers: Iterable[int], ahead: int) -> list[bytes]:
        with _blocks_lock:
            found = {number: _blocks.get((self._url, self._version, number), b"") for number in numbers}
        missing = [number for number, block in found.items() if not block]
        fetched = {}
        for _, pairs in groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in pairs]
            data = self._get(run[0] * _BLOCK_BYTES, (run[-1] + 1 + ahead // _BLOCK_BYTES) * _BLOCK_BYTES)
            for at in range(0, len(data), _BLOCK_BYTES):
                fetched[run[0] + at // _BLOCK_BYTES] = data[at : at + _BLOCK_BYTES]
        with _blocks_lock:
            _blocks.update({(self._url, self._version, number): block for number, block in fetched.items()})
            while len(_blocks) * _BLOCK_BYTES > _CACHE_BYTES:
                _blocks.popitem(last=False)
        return [block or fetched[number] for number, block in found.items()]

    def _get(self, start: int, stop: int) -> bytes:
        with suppress(FileNotFoundError), self._url._store() as store:
            # Once it is open, the client's requests name the version.
            self._file = self._file or store.open(str(self._url), "rb", cache_type="none")
            if Version.of(self._file.details) == self._version:
                self._file.seek(start)
                return self._file.read(min(stop, self._version.st_size) - start)
        raise _changed(self._url)
