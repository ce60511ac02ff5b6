"""A log of events as arrays: the users' own ids, and each user's items in order."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import (
    find_hashes,
    hash_text,
    kept_lengths,
    mix,
    offsets_of,
    spread_ranges,
    with_prefix,
    without_prefix,
)
from recsys.data.encode.stored import read_arrays, save_arrays
from recsys.data.parse.times import SECOND
from recsys.data.parse.values import read_ids

TRAIN, VALID, TEST = range(3)
EVENTS_FILE = "events.safetensors"


def event_keys(users: np.ndarray, items: np.ndarray, times: np.ndarray) -> np.ndarray:
    pairs = users.astype(np.uint64) << np.uint64(32) | items.astype(np.uint64)
    return mix(pairs) + times.view(np.uint64) if len(times) else pairs


def is_among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    return find_hashes(np.sort(others), keys) < len(others)


def as_integers(text: pa.Array) -> pa.Array:
    """Unless that would change how one of them is spelled."""
    for kind in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            if (numbers := text.cast(kind)).cast(text.type).equals(text):
                return numbers
    return text


@dataclass(frozen=True, eq=False)
class Ids:
    """The users or the items. Each is known by its position among the sorted `hashes`.

    Attributes:
        text: Each id as it was first given.
        is_text: Whether their column's type was text. Otherwise they come back as integers if they all are.
    """

    hashes: np.ndarray
    text: pa.LargeStringArray
    is_text: bool = False

    @classmethod
    def of(cls, hashes: np.ndarray, text: pa.Array, is_text: bool = False) -> Self:
        distinct, first = np.unique(hashes, return_index=True)
        return cls(distinct, text.take(first).cast(pa.large_string()), is_text)

    @classmethod
    def joined(cls, parts: Sequence["Ids"]) -> Self:
        hashes, text = np.concatenate([ids.hashes for ids in parts]), [ids.text for ids in parts]
        return cls.of(hashes, pa.concat_arrays(text), parts[0].is_text)

    def __len__(self) -> int:
        return len(self.hashes)

    @cached_property
    def values(self) -> pa.Array:
        return self.text if self.is_text else as_integers(self.text)

    def find(self, ids: pa.Array, name: str) -> np.ndarray:
        """The position of each raw id, or -1."""
        found = find_hashes(self.hashes, hash_text(read_ids(ids, name)))
        return np.where(found < len(self), found, -1)

    def arrays(self) -> dict[str, np.ndarray]:
        offsets = offsets_of(pc.binary_length(self.text).to_numpy())
        text = np.frombuffer(self.text.buffers()[2], np.uint8, offsets[-1])
        return {"hashes": self.hashes, "offsets": offsets, "text": text, "is_text": np.array(self.is_text)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        buffers = pa.py_buffer(arrays["offsets"]), pa.py_buffer(arrays["text"])
        (text := pa.LargeStringArray.from_buffers(len(arrays["hashes"]), *buffers)).validate(full=True)
        return cls(arrays["hashes"], text, bool(arrays["is_text"]))


@dataclass(frozen=True, eq=False)
class Histories:
    """List `i` is `items[offsets[i]:offsets[i + 1]]`, oldest first.

    Attributes:
        gaps: For each event, 1 + log2 of the seconds since the one before it, or 0 where that is unknown.
    """

    offsets: np.ndarray
    items: np.ndarray
    gaps: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """The list of each event."""
        return np.arange(len(self), dtype=np.int32).repeat(self.lengths)

    @property
    def pairs(self) -> np.ndarray:
        """Each event's list and item, as one integer."""
        return self.owners.astype(np.int64) << 32 | self.items

    def take(self, lists: np.ndarray, newest: int = 2**31) -> Self:
        """-1 gives an empty list."""
        lengths = np.where(lists < 0, 0, self.lengths[lists]).clip(None, newest)
        events = spread_ranges(self.offsets[lists + 1] - lengths, lengths)
        return type(self)(offsets_of(lengths), self.items[events], self.gaps[events])


@dataclass(frozen=True, eq=False)
class Events:
    """All of a run's, user by user. Without a time each user's are in a random order.

    Attributes:
        times: In nanoseconds. It is empty without a time.
        splits: `TRAIN`, `VALID` or `TEST` for each event.
        listed: Which items are in a side table, and so are known before their first event.
        has_clock: Whether the times are real ones. Others, such as positions, give only the order.
        repeats: Whether users come back to items.
    """

    user_ids: Ids
    item_ids: Ids
    offsets: np.ndarray
    items: np.ndarray
    times: np.ndarray
    splits: np.ndarray
    listed: np.ndarray
    has_clock: bool
    repeats: bool

    @property
    def is_ordered(self) -> bool:
        return len(self.times) > 0

    def histories(self, last: int, first: int = TRAIN) -> Histories:
        """Each user's events in these splits."""
        kept = (self.splits >= first) & (self.splits <= last)
        offsets, items = offsets_of(kept_lengths(kept, np.diff(self.offsets))), self.items[kept]
        gaps = np.zeros(len(items) + 1, np.uint8)
        if self.has_clock:
            gaps[1:-1] = 1 + np.frexp((np.diff(self.times[kept]) // SECOND).astype(np.float32))[1].clip(0, 30)
            gaps[offsets] = 0
        return Histories(offsets, items, gaps[:-1])

    def split_before(self, split: int) -> int:
        """The last one that may be known when `split` is scored. A validation file may follow the test."""
        if split == TEST and self.is_ordered:
            valid, test = (self.times[self.splits == at] for at in (VALID, TEST))
            if len(valid) and valid.min() >= test.max() and valid.max() > test.min():
                return TRAIN
        return split - 1

    def copies(self, split: int) -> np.ndarray:
        """Which events of `split` are also in an earlier one, with their time."""
        users = np.arange(len(self.user_ids), dtype=np.int32).repeat(np.diff(self.offsets))
        keys = event_keys(users, self.items, self.times)
        return is_among(keys[self.splits == split], keys[self.splits < split])

    def save(self, folder: Path) -> None:
        arrays: dict[str, np.ndarray] = {}
        for name, value in vars(self).items():
            is_ids = isinstance(value, Ids)
            arrays |= with_prefix(f"{name}/", value.arrays()) if is_ids else {name: np.asarray(value)}
        save_arrays(arrays, folder / EVENTS_FILE)

    @classmethod
    def load(cls, folder: Path, *, mapped: bool = False) -> Self:
        arrays = read_arrays(folder / EVENTS_FILE, mapped=mapped)

        def read(name: str, kind: Any) -> Any:
            if kind is Ids:
                return Ids.from_arrays(without_prefix(f"{name}/", arrays))
            return bool(arrays[name]) if kind is bool else arrays[name]

        return cls(*(read(field.name, field.type) for field in fields(cls)))
