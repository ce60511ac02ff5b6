"""What takes the place of the log's oldest events: each served model's folded histories and rates of them.

Its arrays lie in chunks at negative positions, which no follower reads as the log. Its description lies at
position 0, and again in the place of the last event that it stands for, where a follower comes upon it.
"""

import secrets
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import safetensors.numpy

from recsys.serving.state.store import Kind, Page, StateError, Store, content, pack

LOWEST = -(2**52)  # Valkey's positions are doubles.
_CHUNK_BYTES = 2**16


class Snapshot(NamedTuple):
    """
    Attributes:
        time: That of the newest event that it stands for.
        position: The log has been compacted up to there.
        size: The bytes that are left of that part of the log, with the chunks.
        chunks: By a model's id, the positions before its first chunk and of its last.
        nonce: It differs after each change, so that one of two changes that overlap fails.
    """

    time: int = -(2**63)
    position: int = 0
    size: int = 0
    chunks: Mapping[str, tuple[int, int]] = {}
    nonce: str = ""

    @classmethod
    def latest(cls, store: Store) -> tuple[Self, bytes]:
        """With the entry at position 0, which is empty at first."""
        packed = dict(store.read(-1, 1)).get(0, b"")
        return cls.unpack(packed) if packed else cls(), packed

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(**content(packed))

    def pack(self) -> bytes:
        return pack(self.time, Kind.SNAPSHOT, self._asdict() | {"nonce": secrets.token_hex(8)})

    def arrays(self, store: Store, model: str) -> dict[str, np.ndarray]:
        after, last = self.chunks[model]
        chunks = [chunk for _, chunk in chain.from_iterable(store.pages(after, last))]
        if len(chunks) < last - after:
            raise StateError("the state's snapshot has just been replaced")
        return safetensors.numpy.load(pa.input_stream(pa.py_buffer(b"".join(chunks)), "zstd").read())


def as_chunks(arrays: Mapping[str, np.ndarray]) -> Page:
    """At random positions, as another host may be writing its own."""
    packed = safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in arrays.items()})
    packed, first = pa.compress(packed, "zstd", asbytes=True), LOWEST + 1 + secrets.randbits(51)
    starts = range(0, len(packed), _CHUNK_BYTES)
    return [(position, packed[at : at + _CHUNK_BYTES]) for position, at in enumerate(starts, first)]
