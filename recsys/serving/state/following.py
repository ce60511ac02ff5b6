"""Keeping one model's histories, rates and side rows in step with the store's log.

A request first takes in the entries that are new, so it sees all that were acknowledged before it. Slow work
is left to `maintain`. That folds the older events into a file, which all workers of a host map. The file is
only a cache: whatever is lost is made again from the log.
"""

import ctypes
import logging
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, groupby
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from filelock import FileLock

from recsys.data import DataError
from recsys.data.derive.events import presumed_until
from recsys.data.derive.live_state import LiveState
from recsys.data.encode.posted import PostedRows
from recsys.data.encode.stored import cache_arrays, read_arrays
from recsys.data.parse.rows import TIME
from recsys.errors import ConfigError
from recsys.serving.state.snapshot import Snapshot
from recsys.serving.state.store import Entry, Kind, Page, StateError, Store, header

_log = logging.getLogger(__name__)
_MOST_MERGED = 2**14  # Events. Larger layers wait for `maintain`, which may fold them all at once.
_MOST_SECONDS = 2
_PIECE_BYTES = 2**18
_PATIENCE = 4  # While more entries wait, a fold is put off until there are so many times the events.
_BEHIND = "this worker is still reading the state"


class _View(NamedTuple):
    """The state at a `position` of the log, as that was after so many `erasures`."""

    state: LiveState
    erasures: int = 0
    folded_at: int = 0
    position: int = 0


class Follower:
    """
    Attributes:
        model: Its id.
        empty: The model's state before anything is posted.
        cache: A folder that the workers of a host share.
    """

    def __init__(self, store: Store, model: str, empty: LiveState, cache: Path) -> None:
        self.model, self.empty, self.cache = model, empty, cache
        self._store, self._view, self.posted = store, _View(empty), PostedRows(empty.schema, empty.stored)
        self._needs_store = bool(empty.schema.lagged or empty.side_rows)
        self._known_until = presumed_until(empty.stored) if empty.schema.lagged else math.inf
        self._changing, self._maintaining = Lock(), Lock()
        self._failure: tuple[str, float] = "", 0.0

    def current(self) -> LiveState:
        """With all that has been acknowledged. It is for the event loop, and so soon gives up."""
        if not self._needs_store:
            return self.empty
        if (start := time.monotonic()) < self._failure[1]:
            raise StateError(self._failure[0])
        try:
            with self._changing:
                for number, piece in enumerate(_pieces(self._store.pages(self._view.position))):
                    if number and time.monotonic() - start > _MOST_SECONDS:
                        raise StateError(_BEHIND)
                    self._view = self._after(self._view, piece, is_urgent=True)
                return self._view.state
        except StateError as error:  # Waiting for a store that hangs leaves half of the time to other routes.
            self._failure = str(error), 2 * time.monotonic() - start
            raise

    def maintain(self) -> None:
        """For another thread. What it works out takes the place of what requests have added meanwhile."""
        if not self._needs_store:
            return
        with self._maintaining, FileLock(self.cache / "lock"):
            status = self._store.status()
            first = view = self._view
            if view.erasures != status.erasures:
                view = _View(self.empty, status.erasures)
            view = self._from_cache(view)
            for piece in _pieces(self._store.pages(view.position, status.last)):
                folded, view = view.state.folded, self._after(view, piece)
                if view.state.should_fold(_PATIENCE) or view.state.folded is not folded:
                    view = self._folded(view)
            if view.state.should_fold():
                view = self._folded(view)
            if (state := view.state.merged()) is not first.state or view[1:] != first[1:]:
                with self._changing:
                    self._view = view._replace(state=state)
            if view.folded_at != first.folded_at:
                del first
                release_memory()

    def fold(self, entries: Page) -> LiveState:
        """The state of the log's first entries alone, for a snapshot."""
        view = _View(self.empty.erasable())
        for piece in _pieces([entries]):
            view = self._after(view, piece)
            if view.state.should_fold(_PATIENCE):
                view = view._replace(state=view.state.fold())
        return view.state.fold()

    def lacks_events(self, snapshot: Snapshot) -> bool:
        """Whether some are in neither the model's log nor the store."""
        ends_before = bool((self.empty.stored.bounds[-1:] < snapshot.time).any())
        return bool(self.empty.schema.lagged) and self.model not in snapshot.chunks and ends_before

    def check(self, snapshot: Snapshot) -> None:
        if self.lacks_events(snapshot):
            end = self.empty.stored.bounds[-1]
            last, needed = (np.datetime64(int(at), "ns").astype("M8[s]") for at in (end, snapshot.time))
            raise ConfigError(
                f"the log of model {self.model} ends at {last}, but the state has compacted the events up to "
                f"{needed}; train it on a log that reaches past then, or give it a new state. A larger "
                "keep_days and max_state_bytes keep events for longer"
            )

    def _from_cache(self, view: _View) -> _View:
        """Take a newer file, and remove the others, which may hold what has been erased."""
        files = {tuple(map(int, path.stem.split("-"))): path for path in self.cache.glob("*.safetensors")}
        for (erasures, position), path in sorted(files.items(), reverse=True):
            if erasures != view.erasures or position < view.folded_at:
                with suppress(OSError):  # Windows removes no file that is mapped.
                    path.unlink()
            elif position > view.folded_at:
                view = _View(
                    self.empty.with_arrays(read_arrays(path, mapped=True)), erasures, position, position
                )
        return view

    def _folded(self, view: _View) -> _View:
        state = view.state.fold()
        try:
            cache_arrays(state.arrays(), self.cache / f"{view.erasures}-{view.position}.safetensors")
        except OSError as error:
            _log.warning("keeping the state in this worker's memory: %s", error)
            return view._replace(state=state, folded_at=view.position)
        return self._from_cache(view)

    def _after(self, view: _View, page: Page, *, is_urgent: bool = False) -> _View:
        state, entries = view.state, list[Entry]()
        for _, packed in page:
            newest, kind = header(packed)
            if kind == Kind.SNAPSHOT:
                if (snapshot := Snapshot.unpack(packed)).size > _PIECE_BYTES and is_urgent:
                    raise StateError(_BEHIND)  # It would hold up the event loop.
                state = self._restored(self._with_all(state, entries), snapshot)
                entries.clear()
            elif kind == Kind.SIDE_ROWS or newest > self._known_until:
                entries.append(Entry.unpack(packed))
        return view._replace(state=self._with_all(state, entries), position=page[-1][0])

    def _restored(self, state: LiveState, snapshot: Snapshot) -> LiveState:
        """A snapshot stands for all events before it. Side rows stay in the log."""
        if self.model in snapshot.chunks:
            restored = state.with_arrays(snapshot.arrays(self._store, self.model))
            return replace(restored, side_rows=state.side_rows)
        try:
            self.check(snapshot)
        except ConfigError as error:  # A host with another model has compacted it since this one was checked.
            _log.warning("%s", error)
        return state

    def _with_all(self, state: LiveState, entries: list[Entry]) -> LiveState:
        for (name, _), alike in groupby(entries, lambda entry: (entry.side_table, entry.columns.keys())):
            if name is None or name in state.side_rows:
                state = self._with(state, list(alike))
        return state

    def _with(self, state: LiveState, entries: list[Entry]) -> LiveState:
        """Entries with the same columns are parsed together, unless they cannot be."""
        name, names = entries[0].side_table, entries[0].columns
        rows = {key: list(chain.from_iterable([entry.columns[key] for entry in entries])) for key in names}
        try:
            if name is not None:
                return state.with_side_rows(name, *self.posted.side_rows(name, rows))
            events, lacks_ids = self.posted.stored_events(rows)
            if TIME not in events:  # A retriever with no time.
                counts = [len(next(iter(entry.columns.values()))) for entry in entries]
                events[TIME] = np.repeat([entry.time for entry in entries], counts)
            return state.with_events(events, lacks_ids=lacks_ids, most_merged=_MOST_MERGED)
        except (DataError, pa.ArrowException) as error:
            if half := len(entries) // 2:
                return self._with(self._with(state, entries[:half]), entries[half:])
            _log.warning("this model cannot read a batch that was posted for another: %s", error)
            return state


def release_memory() -> None:
    """glibc would keep all that a fold took."""
    with suppress(AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _pieces(pages: Iterable[Page]) -> Iterator[Page]:
    """As many entries at a time as take little memory once they are unpacked."""
    for page in pages:
        parts = accumulate(len(packed) for _, packed in page)
        for _, piece in groupby(zip(parts, page, strict=True), lambda pair: pair[0] // _PIECE_BYTES):
            yield [entry for _, entry in piece]
