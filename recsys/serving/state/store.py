"""What a store must do, and the entries of its log."""

import math
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Self

import msgspec

from recsys.errors import UserError

FORMAT_VERSION = 1
PAGE_ENTRIES = 256
Page = list[tuple[int, bytes]]  # Entries in order, each after its position.
Change = tuple[int, bytes, bytes]  # A position, the entry there and another. An empty one is none.
_HEADER = struct.Struct("<qB")


class StateError(UserError):
    """The store cannot be used for now."""


class Outcome(IntEnum):
    STORED, REPEATED, KEY_REUSED, FULL = range(4)


class Kind(IntEnum):
    EVENTS, SIDE_ROWS, SNAPSHOT = range(3)


class Write(NamedTuple):
    """`key` is the hash of the request's idempotency key, or empty, and `digest` that of its rows."""

    entry: bytes
    key: bytes
    digest: bytes


class Status(NamedTuple):
    size: int  # Of the entries, in bytes.
    last: int  # The position of the last that was written, or 0.
    erasures: int  # It changes with each.


def pack(time: int, kind: Kind, values: Any) -> bytes:
    return _HEADER.pack(time, kind) + zlib.compress(msgspec.json.encode(values), 1)


def header(packed: bytes) -> tuple[int, int]:
    """An entry's time, and its `Kind`."""
    return _HEADER.unpack_from(packed)


def content(packed: bytes) -> Any:
    return msgspec.json.decode(zlib.decompress(packed[_HEADER.size :]))


@dataclass(frozen=True)
class Entry:
    """One request's rows, by column.

    Attributes:
        time: That of its newest event, or for a `side_table` when it was sent, in nanoseconds.
    """

    time: int
    side_table: str | None
    columns: dict[str, list[Any]]

    def pack(self) -> bytes:
        kind = Kind.EVENTS if self.side_table is None else Kind.SIDE_ROWS
        return pack(self.time, kind, [self.side_table, self.columns])

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(header(packed)[0], *content(packed))

    def only(self, rows: Sequence[int]) -> bytes:
        """Packed with just these rows. It is empty without any."""
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return Entry(self.time, self.side_table, columns).pack() if len(rows) else b""


class Store(ABC):
    """A durable log, for any number of threads and processes. Every method may raise `StateError`.

    An entry's position is the microsecond when it was written, or later if that keeps them rising. The
    positions from 0 down are left to the snapshot.
    """

    def __init__(self, name: str, most_bytes: int, keep_seconds: float) -> None:
        self.name, self.most_bytes, self.keep_seconds = name, most_bytes, keep_seconds

    def prepare(self) -> None:
        """Create it if it is new, and see that it can be read."""
        if (version := self._create()) != FORMAT_VERSION:
            raise StateError(
                f"the state {self.name} has format version {version}, and this recsys reads "
                f"{FORMAT_VERSION}; upgrade it"
            )

    def pages(self, after: int = 0, until: float = math.inf) -> Iterator[Page]:
        """The entries after one position, up to and with another."""
        while after < until:
            found = self.read(after)
            if page := [entry for entry in found if entry[0] <= until]:
                yield page
            if len(page) < PAGE_ENTRIES:
                return
            after = page[-1][0]

    @abstractmethod
    def _create(self) -> int:
        """Returns its format version."""

    @abstractmethod
    def append(self, writes: Sequence[Write]) -> list[Outcome]:
        """An entry and its key are written together or not at all. Keys are kept for `keep_seconds`."""

    @abstractmethod
    def read(self, after: int, most: int = PAGE_ENTRIES) -> Page:
        """The first entries after a position."""

    @abstractmethod
    def replace(self, changes: Sequence[Change]) -> bool:
        """All of them, or none and False if some entry is not the one that is expected."""

    @abstractmethod
    def finish_erasure(self) -> None:
        """Have all workers read it anew, and drop what its files still hold of replaced entries."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def close(self) -> None: ...
