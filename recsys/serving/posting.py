"""The routes that change the live state, and their bodies."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pyarrow as pa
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
from recsys.serving.state.removing import erase, expire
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
        self._waiting: list[tuple[Write, asyncio.Future[Outcome]]] = []
        self._writing: asyncio.Task[None] | None = None

    async def post(self, request: Request, body: bytes) -> PostResponse:
        """Events, or the rows of the side table that the path names."""
        store, name, count, outcome = self._require_store(), request.path_params.get("name"), 1, "refused"
        try:
            rows = plain.decode(body, PostRequest).rows
            plain.check_rows(count := len(rows), self._settings.max_rows)
            entry = self._checked(name, all_columns(rows))
            key = request.headers.get(KEY_HEADER, "").encode()
            digest = _hash(msgspec.json.encode(entry.columns, order="sorted")) if key else b""
            found = await self._append(Write(entry.pack(), key and _hash(b"%a%b" % (name, key)), digest))
            if found == Outcome.KEY_REUSED:
                raise HTTPException(
                    422, f"this {KEY_HEADER} came with other rows before; give each batch its own"
                )
            if found == Outcome.FULL:
                raise HTTPException(
                    507,
                    f"the state is at its limit of {store.most_bytes:,} bytes; deploy a model whose log has "
                    "these events, which frees them after keep_days, or raise max_state_bytes",
                )
            outcome = "accepted" if found == Outcome.STORED else "repeated"
            return PostResponse(count)
        finally:
            (self._metrics.events if name is None else self._metrics.side_rows).labels(outcome).inc(count)

    async def erase(self, _: Request, body: bytes) -> EraseResponse:
        store, request = self._require_store(), plain.decode(body, EraseRequest)
        erased = await asyncio.to_thread(erase, store, request.column, request.ids)
        await asyncio.to_thread(self._maintain)
        return EraseResponse(erased)

    async def watch(self) -> None:
        """It goes on through any failure."""
        expired, due, failure = list[str](), 0.0, ""
        while self._store is not None:
            await asyncio.sleep(self._settings.poll_seconds)
            try:
                await asyncio.to_thread(self._maintain)
                if (
                    ids := [models.current.id for models in self._models]
                ) != expired or time.monotonic() > due:
                    await asyncio.to_thread(expire, self._store, self._followers())
                    expired, due = ids, time.monotonic() + _EXPIRY_SECONDS
                failure = ""
            except Exception as error:
                if failure != (failure := type(error).__name__):
                    _log.warning("%s", error, exc_info=not isinstance(error, StateError | OSError))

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

    def _append(self, write: Write) -> asyncio.Future[Outcome]:
        self._waiting.append((write, outcome := asyncio.Future[Outcome]()))
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write())
        return outcome

    async def _write(self) -> None:
        """The requests that come in during one write to the disk share the next."""
        while group := self._waiting:
            self._waiting, writes = [], [write for write, _ in group]
            try:
                outcomes: list[Any] = await asyncio.to_thread(self._require_store().append, writes)
            except Exception as error:
                outcomes = [error] * len(group)
            for (_, future), outcome in zip(group, outcomes, strict=True):
                with suppress(asyncio.InvalidStateError):  # Its request was cancelled.
                    (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
