"""The store for several hosts: Valkey or Redis. A script runs whole, with no other command in between."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import valkey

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

_log = logging.getLogger(__name__)
_STATUS, _ENTRIES, _KEY = "{recsys}:status", "{recsys}:entries", b"{recsys}:key:"
_DIGITS = 17  # A member of the sorted set is its position in so many digits, and then the entry.
_WAIT_SECONDS = 5
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
_APPEND = f"""
    local entry, digest, most_bytes, keep_ms = unpack(ARGV)
    local found = KEYS[3] and redis.call('GET', KEYS[3])
    if found then return found == digest and {Outcome.REPEATED:d} or {Outcome.KEY_REUSED:d} end
    local status, now = redis.call('HMGET', KEYS[1], 'size', 'last'), redis.call('TIME')
    if (status[1] or 0) + #entry > tonumber(most_bytes) then return {Outcome.FULL:d} end
    local position = string.format('%0{_DIGITS}.0f', math.max((status[2] or 0) + 1, now[1] * 1e6 + now[2]))
    redis.call('ZADD', KEYS[2], position, position .. entry)
    redis.call('HSET', KEYS[1], 'last', position, 'version', {FORMAT_VERSION})
    redis.call('HINCRBY', KEYS[1], 'size', #entry)
    if KEYS[3] then redis.call('SET', KEYS[3], digest, 'PX', keep_ms) end
    return {Outcome.STORED:d}
"""
_REPLACE = """
    for at = 1, #ARGV, 3 do
        local found = redis.call('ZRANGEBYSCORE', KEYS[2], ARGV[at], ARGV[at])[1]
        if (found or ARGV[at]) ~= ARGV[at] .. ARGV[at + 1] then return 0 end
    end
    for at = 1, #ARGV, 3 do
        local position, old, new = unpack(ARGV, at, at + 2)
        redis.call('ZREMRANGEBYSCORE', KEYS[2], position, position)
        if #new > 0 then redis.call('ZADD', KEYS[2], position, position .. new) end
        redis.call('HINCRBY', KEYS[1], 'size', #new - #old)
    end
    return 1
"""


class ValkeyStore(Store):
    def __init__(self, url: str, most_bytes: int, keep_seconds: float) -> None:
        try:
            parts = urlsplit(url)
            # It must not send a command again by itself, which would count an event with no key twice.
            self._client: Any = valkey.from_url(url, socket_timeout=_WAIT_SECONDS, retry=None)
        except ValueError:  # Its message may quote a password.
            raise ConfigError("state must be a folder, or an address like redis://HOST:PORT") from None
        name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        super().__init__(name, most_bytes, keep_seconds)

    def _create(self) -> int:
        with self._connection() as client:
            with suppress(valkey.ResponseError):  # A managed service may not tell.
                for key, value in _DURABLE.items():
                    if client.config_get(key).get(key, value) != value:
                        _log.warning(
                            "%s can lose acknowledged events; set its %s to %s", self.name, key, value
                        )
            client.hsetnx(_STATUS, "version", FORMAT_VERSION)
            return int(client.hget(_STATUS, "version"))

    def append(self, writes: Sequence[Write]) -> list[Outcome]:
        limits = self.most_bytes, math.ceil(1000 * self.keep_seconds)
        with self._connection() as client, client.pipeline(transaction=False) as commands:
            for entry, key, digest in writes:
                keys = [_STATUS, _ENTRIES, *[_KEY + key] * bool(key)]
                commands.eval(_APPEND, len(keys), *keys, entry, digest, *limits)
            return list(map(Outcome, commands.execute()))

    def read(self, after: int, most: int = PAGE_ENTRIES) -> Page:
        with self._connection() as client:
            members = client.zrangebyscore(_ENTRIES, f"({after}", "+inf", 0, most)
        return [(int(member[:_DIGITS]), member[_DIGITS:]) for member in members]

    def replace(self, changes: Sequence[Change]) -> bool:
        arguments = chain.from_iterable((f"{at:0{_DIGITS}}", old, new) for at, old, new in changes)
        with self._connection() as client:
            return bool(client.eval(_REPLACE, 2, _STATUS, _ENTRIES, *arguments))

    def finish_erasure(self) -> None:
        with self._connection() as client:
            client.hincrby(_STATUS, "erasures")
            with suppress(valkey.ResponseError):  # A managed service sees to it itself.
                # A rewrite that is under way may still write what was erased.
                while client.info("persistence").get("aof_rewrite_in_progress"):
                    time.sleep(0.05)
                client.bgrewriteaof()

    def status(self) -> Status:
        with self._connection() as client:
            return Status(*(int(value or 0) for value in client.hmget(_STATUS, Status._fields)))

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            yield self._client
        except valkey.ValkeyError as error:
            # A failed pipeline's message begins with its command, and so with another request's rows.
            cause = str(error).rpartition("caused error: ")[2]
            raise StateError(f"the state {self.name} cannot be used: {cause}") from error
