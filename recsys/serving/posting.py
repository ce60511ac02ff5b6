"""The routes that change the live state, and their bodies."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated, Any

import msgspec
import pyarrow as pa
from filelock import Timeout
from starlette.exceptions import HTTPException
from starlette.requests import Request

from recsys.config.commands import ServeSettings
from recsys.data.arrays import bag_lengths
from recsys.data.encode.request import check_list_lengths
from recsys.data.parse.rows import TIME
from recsys.inference.observing import all_columns
from recsys.serving import plain
from recsys.serving.metrics import Metrics
from recsys.serving.reloading import Models
from recsys.serving.state.following import Follower
from recsys.serving.state.removing import compact, erase
from recsys.serving.state.sqlite import SqliteStore
from recsys.serving.state.store import Entry, Outcome, StateError, Store, Write

KEY_HEADER = "Idempotency-Key"
_EXPIRY_SECONDS = 3600
_log = logging.getLogger(__name__)


class PostRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Rows that all have the same columns. They count together or not at all."""

    rows: list[dict[str, plain.Value]]


class PostResponse(msgspec.Struct):
    """How many rows are stored, be it by an earlier request with the same key."""

    accepted: int


class EraseRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The posted rows that have one of `ids` in this column are removed."""

    column: str
    ids: Annotated[list[str | int], msgspec.Meta(min_length=1)]


class EraseResponse(msgspec.Struct):
    erased: int


def open_store(settings: ServeSettings) -> Store | None:
    limits = settings.max_state_bytes, 86_400 * settings.keep_days
    if settings.state is None:
        return None
    if "://" not in settings.state:
        return SqliteStore(Path(settings.state).expanduser(), *limits)
    from recsys.serving.state.valkey import ValkeyStore  # Slow to import.

    return ValkeyStore(settings.state, *limits)


class Posting:
    def __init__(
        self, store: Store | None, models: Sequence[Models], settings: ServeSettings, metrics: Metrics
    ) -> None:
        self._store, self._models, self._settings, self._metrics = store, models, settings, metrics
        self._waiting = SimpleQueue[tuple[Write, asyncio.Future[Outcome]] | None]()
        self._compacted: tuple[object, ...] = ()

    async def post(self, request: Request, body: bytes) -> PostResponse:
        """Events, or the rows of the side table that the path names."""
        store, name, count, outcome = self._require_store(), request.path_params.get("name"), 1, "refused"
        try:
            rows = plain.decode(body, PostRequest).rows
            plain.check_rows(count := len(rows), self._settings.max_rows)
            entry = self._checked(name, all_columns(rows))
            key = request.headers.get(KEY_HEADER, "").encode()
            digest = _hash(msgspec.json.encode(entry.columns, order="sorted")) if key else b""
            write = Write(entry.pack(), key and _hash(b"%a%b" % (name, key)), digest)
            self._waiting.put((write, written := asyncio.Future[Outcome]()))
            found = await written
            if found == Outcome.KEY_REUSED:
                raise HTTPException(
                    422, f"this {KEY_HEADER} came with other rows before; give each batch its own"
                )
            if found == Outcome.FULL:
                raise HTTPException(
                    507,
                    f"the state is at its limit of {store.most_bytes:,} bytes; try again once it has been "
                    "compacted, or raise max_state_bytes",
                    {"Retry-After": "1"},
                )
            outcome = "accepted" if found == Outcome.STORED else "repeated"
            return PostResponse(count)
        finally:
            (self._metrics.events if name is None else self._metrics.side_rows).labels(outcome).inc(count)

    async def erase(self, _: Request, body: bytes) -> EraseResponse:
        store, request = self._require_store(), plain.decode(body, EraseRequest)
        erased = await asyncio.to_thread(erase, store, self._followers(), request.column, request.ids)
        await asyncio.to_thread(self._maintain)
        return EraseResponse(erased)

    async def watch(self) -> None:
        """The work that goes on beside the requests, until it is cancelled."""
        if self._store is None:
            return
        try:
            writing = asyncio.to_thread(self._write, self._store, asyncio.get_running_loop())
            await asyncio.gather(writing, self._repeat(self._maintain), self._repeat(self._compact))
        finally:
            self._waiting.put(None)

    async def _repeat(self, work: Callable[[], None]) -> None:
        """It goes on through any failure."""
        failure = ""
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            try:
                await asyncio.to_thread(work)
                failure = ""
            except Exception as error:
                if failure != (failure := type(error).__name__):
                    _log.warning("%s", error, exc_info=not isinstance(error, StateError | OSError))

    def _compact(self) -> None:
        """For its size at any time, and for its age once an hour and after a reload."""
        store, followers = self._require_store(), self._followers()
        occasion = time.time() // _EXPIRY_SECONDS, *(follower.model for follower in followers)
        with suppress(Timeout), self._models[0].lock("compacting", timeout=0):
            if not compact(store, followers, by_age=occasion != self._compacted):
                self._compacted = occasion

    def _maintain(self) -> None:
        for models in self._models:
            models.maintain()

    def _followers(self) -> list[Follower]:
        return [models.current.follower for models in self._models if models.current.follower]

    def _require_store(self) -> Store:
        if self._store is None:
            raise HTTPException(
                409, "the server keeps no state; start it with state=FOLDER or state=redis://HOST:PORT"
            )
        return self._store

    def _checked(self, name: str | None, columns: dict[str, list[Any]]) -> Entry:
        readers = [follower.posted for follower in self._followers()]
        parsed = (
            [each.events(columns, only_check=True) for each in readers]
            if name is None
            else [readers[0].side_rows(name, columns)[1]]
        )
        for column, values in parsed[0].items():
            if isinstance(values, pa.LargeListArray):
                check_list_lengths(self._settings.max_list_length, {}, column, bag_lengths(values))
        times = [int(events[TIME].max()) for events in parsed if TIME in events]
        return Entry(max(times, default=time.time_ns()), name, columns)

    def _write(self, store: Store, loop: asyncio.AbstractEventLoop) -> None:
        """In a thread. The requests that come in during one write to the disk share the next."""
        while all(taken := [self._waiting.get() for _ in range(self._waiting.qsize() or 1)]):
            writes, futures = zip(*filter(None, taken), strict=True)
            try:
                outcomes: list[Any] = store.append(writes)
            except Exception as error:
                outcomes = [error] * len(writes)
            loop.call_soon_threadsafe(_answer, futures, outcomes)


def _answer(futures: Sequence[asyncio.Future[Outcome]], outcomes: list[Any]) -> None:
    for future, outcome in zip(futures, outcomes, strict=True):
        with suppress(asyncio.InvalidStateError):  # Its request was cancelled.
            (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
