"""What a store must do, and the entries of its log."""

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
_HEADER = struct.Struct("<q?")


class StateError(UserError):
    """The store cannot be used for now."""


class Outcome(IntEnum):
    STORED, REPEATED, KEY_REUSED, FULL = range(4)


class Write(NamedTuple):
    """`key` is the hash of the request's idempotency key, or empty, and `digest` that of its rows."""

    entry: bytes
    key: bytes
    digest: bytes


class Status(NamedTuple):
    size: int  # Of the entries, in bytes.
    last: int  # The position of the last that was written, or 0.
    erasures: int  # It changes with each.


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
        content = msgspec.json.encode([self.side_table, self.columns])
        return _HEADER.pack(self.time, self.side_table is not None) + zlib.compress(content, 1)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(cls.header(packed)[0], *msgspec.json.decode(zlib.decompress(packed[_HEADER.size :])))

    @staticmethod
    def header(packed: bytes) -> tuple[int, bool]:
        """Its time, and whether it is a side table's."""
        return _HEADER.unpack_from(packed)

    def only(self, rows: Sequence[int]) -> bytes:
        """Packed with just these rows. It is empty without any."""
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return Entry(self.time, self.side_table, columns).pack() if len(rows) else b""


class Store(ABC):
    """A durable log, for any number of threads and processes. Every method may raise `StateError`.

    An entry's position is the microsecond when it was written, or later if that keeps them rising.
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

    def pages(self) -> Iterator[Page]:
        """All that it holds now."""
        position, last = 0, self.status().last
        while position < last and (page := self.read(position)):
            yield page
            position = page[-1][0]

    @abstractmethod
    def _create(self) -> int:
        """Returns its format version."""

    @abstractmethod
    def append(self, writes: Sequence[Write]) -> list[Outcome]:
        """An entry and its key are written together or not at all. Keys are kept for `keep_seconds`."""

    @abstractmethod
    def read(self, after: int) -> Page:
        """The first `PAGE_ENTRIES` after a position."""

    @abstractmethod
    def replace(self, changes: Sequence[tuple[int, bytes, bytes]]) -> bool:
        """Each is a position, the entry there and another, or empty for none. False if one has changed."""

    @abstractmethod
    def finish_erasure(self) -> None:
        """Have all workers read it anew, and drop what its files still hold of replaced entries."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def close(self) -> None: ...
