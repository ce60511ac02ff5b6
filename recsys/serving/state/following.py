"""Keeping one model's histories, rates and side rows in step with the store's log.

A request first takes in the entries that are new, so it sees all that were acknowledged before it. Slow work
is left to `maintain`. That folds the older events into a file, which all workers of a host map. The file is
only a cache: whatever is lost is made again from the log.
"""

import ctypes
import logging
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter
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
from recsys.serving.state.store import PAGE_ENTRIES, Entry, Page, StateError, Store

_log = logging.getLogger(__name__)
_MOST_MERGED = 2**14  # Events, while a request waits.
_MOST_SECONDS = 2
_PIECE_BYTES = 2**18


class _View(NamedTuple):
    """The state at a `position` of the log, as that was after so many `erasures`."""

    state: LiveState
    erasures: int = 0
    folded_at: int = 0
    position: int = 0


class Follower:
    """
    Attributes:
        empty: The model's state before anything is posted.
    """

    def __init__(self, store: Store, empty: LiveState, cache: Path) -> None:
        self.empty, self.posted = empty, PostedRows(empty.schema, empty.stored)
        self._store, self._cache, self._view = store, cache, _View(empty)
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
                for number, piece in enumerate(self._pieces(self._view.position)):
                    if number and time.monotonic() - start > _MOST_SECONDS:
                        raise StateError("this worker is still reading the state")
                    self._view = self._after(self._view, piece, _MOST_MERGED)
                return self._view.state
        except StateError as error:  # Waiting for a store that hangs leaves half of the time to other routes.
            self._failure = str(error), 2 * time.monotonic() - start
            raise

    def maintain(self) -> None:
        """For another thread. What it works out takes the place of what requests have added meanwhile."""
        if not self._needs_store:
            return
        with self._maintaining, FileLock(self._cache / "lock"):
            status = self._store.status()
            first = view = self._view
            if view.erasures != status.erasures:
                view = _View(self.empty, status.erasures)
            view = self._from_cache(view)
            for piece in self._pieces(view.position):
                view = self._folded_if_due(self._after(view, piece, math.inf))
                if view.position >= status.last:
                    break
            view = self._folded_if_due(view)
            if (state := view.state.merged()) is not first.state or view[1:] != first[1:]:
                with self._changing:
                    self._view = view._replace(state=state)
            if view.folded_at != first.folded_at:
                del first
                with suppress(AttributeError, TypeError):  # glibc would keep all that the folding took.
                    ctypes.CDLL(None).malloc_trim(0)

    def _pieces(self, position: int) -> Iterator[Page]:
        """The entries after a position, as many at a time as take little memory once they are unpacked."""
        while page := self._store.read(position):
            parts = np.cumsum([len(packed) for _, packed in page]) // _PIECE_BYTES
            for _, piece in groupby(zip(parts.tolist(), page, strict=True), itemgetter(0)):
                yield [entry for _, entry in piece]
            if len(page) < PAGE_ENTRIES:
                return
            position = page[-1][0]

    def _from_cache(self, view: _View) -> _View:
        """Take a newer file, and remove the others, which may hold what has been erased."""
        files = {tuple(map(int, path.stem.split("-"))): path for path in self._cache.glob("*.safetensors")}
        for (erasures, position), path in sorted(files.items(), reverse=True):
            if erasures != view.erasures or position < view.folded_at:
                with suppress(OSError):  # Windows removes no file that is mapped.
                    path.unlink()
            elif position > view.folded_at:
                view = _View(
                    self.empty.with_arrays(read_arrays(path, mapped=True)), erasures, position, position
                )
        return view

    def _folded_if_due(self, view: _View) -> _View:
        if not view.state.should_fold:
            return view
        state = view.state.fold()
        try:
            cache_arrays(state.arrays(), self._cache / f"{view.erasures}-{view.position}.safetensors")
        except OSError as error:
            _log.warning("keeping the state in this worker's memory: %s", error)
            return view._replace(state=state, folded_at=view.position)
        return self._from_cache(view)

    def _after(self, view: _View, page: Page, most_merged: float) -> _View:
        state, entries = view.state, []
        for _, packed in page:
            newest, is_side = Entry.header(packed)
            if is_side or newest > self._known_until:
                entries.append(Entry.unpack(packed))
        for (name, _), alike in groupby(entries, lambda entry: (entry.side_table, entry.columns.keys())):
            if name is None or name in state.side_rows:
                state = self._with(state, list(alike), most_merged)
        return view._replace(state=state, position=page[-1][0])

    def _with(self, state: LiveState, entries: list[Entry], most_merged: float) -> LiveState:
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
            return state.with_events(events, lacks_ids=lacks_ids, most_merged=most_merged)
        except (DataError, pa.ArrowException) as error:
            if half := len(entries) // 2:
                return self._with(self._with(state, entries[:half], most_merged), entries[half:], most_merged)
            _log.warning("this model cannot read a batch that was posted for another: %s", error)
            return state
