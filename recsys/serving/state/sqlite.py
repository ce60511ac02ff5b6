"""The embedded store: a SQLite file in a folder, which the workers of one host share."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from recsys.errors import ConfigError
from recsys.serving.state.store import (
    FORMAT_VERSION,
    PAGE_ENTRIES,
    Change,
    Outcome,
    Page,
    StateError,
    Status,
    Store,
    Write,
)

STATE_FILE = "state.sqlite"
_WAIT_SECONDS = 10  # For another writer.
_TABLES = f"""
    PRAGMA journal_mode = WAL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS entries (position INTEGER PRIMARY KEY, entry BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS keys (key BLOB PRIMARY KEY, digest BLOB, position INTEGER) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS keys_by_position ON keys (position);
    CREATE TABLE IF NOT EXISTS status AS SELECT 0 AS size, 0 AS last, 0 AS erasures;
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


class SqliteStore(Store):
    def __init__(self, folder: Path, most_bytes: int, keep_seconds: float) -> None:
        super().__init__(str(folder), most_bytes, keep_seconds)
        self._path = folder.absolute() / STATE_FILE
        self._idle: list[tuple[sqlite3.Connection, int]] = []  # Each with the inode that it has open.

    def _create(self) -> int:
        folder = self._path.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._path.exists() and {path.name for path in folder.iterdir()} - {"lost+found"}:
                raise ConfigError(f"state={self.name} holds other files; give a new or empty folder")
            if hasattr(os, "geteuid") and folder.stat().st_uid != os.geteuid():
                raise ConfigError(f"state={self.name} belongs to another user; give a folder of your own")
            folder.chmod(0o700)
            with suppress(FileExistsError):  # Closing an open one would drop SQLite's locks.
                self._path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise ConfigError(f"cannot keep the state in state={self.name}: {error}") from error
        with self._connection() as connection:
            if not connection.execute("PRAGMA user_version").fetchone()[0]:
                connection.executescript(_TABLES)
            return int(connection.execute("PRAGMA user_version").fetchone()[0])

    def append(self, writes: Sequence[Write]) -> list[Outcome]:
        outcomes, now = [], time.time_ns() // 1000
        with self._connection(writes=True) as connection:
            size, last = connection.execute("SELECT size, last FROM status").fetchone()
            connection.execute("DELETE FROM keys WHERE position < ?", [now - 1e6 * self.keep_seconds])
            for entry, key, digest in writes:
                if key and (
                    found := connection.execute("SELECT digest FROM keys WHERE key = ?", [key]).fetchone()
                ):
                    outcomes.append(Outcome.REPEATED if found[0] == digest else Outcome.KEY_REUSED)
                elif size + len(entry) > self.most_bytes:
                    outcomes.append(Outcome.FULL)
                else:
                    size, last = size + len(entry), max(last + 1, now)
                    connection.execute("INSERT INTO entries VALUES (?, ?)", [last, entry])
                    if key:
                        connection.execute("INSERT INTO keys VALUES (?, ?, ?)", [key, digest, last])
                    outcomes.append(Outcome.STORED)
            connection.execute("UPDATE status SET size = ?, last = ?", [size, last])
        return outcomes

    def read(self, after: int, most: int = PAGE_ENTRIES) -> Page:
        query = "SELECT position, entry FROM entries WHERE position > ? ORDER BY position LIMIT ?"
        with self._connection() as connection:
            return connection.execute(query, [after, most]).fetchall()

    def replace(self, changes: Sequence[Change]) -> bool:
        with self._connection(writes=True) as connection:
            for position, old, new in changes:
                found = connection.execute("SELECT entry FROM entries WHERE position = ?", [position])
                if found.fetchall() != [(old,)] * bool(old):
                    connection.rollback()
                    return False
                connection.execute("DELETE FROM entries WHERE position = ?", [position])
                if new:
                    connection.execute("INSERT INTO entries VALUES (?, ?)", [position, new])
                connection.execute("UPDATE status SET size = size + ?", [len(new) - len(old)])
        return True

    def finish_erasure(self) -> None:
        with self._connection() as connection:
            connection.execute("UPDATE status SET erasures = erasures + 1")
            if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise sqlite3.OperationalError("it is too busy to empty its journal")

    def status(self) -> Status:
        with self._connection() as connection:
            return Status(*connection.execute("SELECT size, last, erasures FROM status").fetchall()[0])

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    @contextmanager
    def _connection(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            # SQLite would go on writing to a file that has been removed.
            connection, inode = self._idle_or_new(self._path.stat().st_ino)
            try:
                with connection:
                    if writes:
                        connection.execute("BEGIN IMMEDIATE")
                    yield connection
            finally:
                self._idle.append((connection, inode))
        except (sqlite3.Error, OSError) as error:
            raise StateError(f"the state {self.name} cannot be used: {error}") from error

    def _idle_or_new(self, inode: int) -> tuple[sqlite3.Connection, int]:
        with suppress(IndexError):
            while (idle := self._idle.pop())[1] != inode:
                idle[0].close()
            return idle
        connection = sqlite3.connect(self._path, _WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        connection.executescript(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON"
        )
        return connection, inode
