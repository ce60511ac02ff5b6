"""A log's events as plain arrays, sorted by key and time, in which a row finds what came before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from recsys.data.arrays import find_hashes, mix, with_prefix, without_prefix

# Labels are added up as whole multiples of 1 / LABEL_STEPS. That is exact, so a sum depends neither on the
# order of its terms nor on the rows of other keys.
LABEL_STEPS = 2**20
ERAS = 4  # What an earlier run left, and then the training, validation and test rows.


@dataclass(frozen=True, eq=False)
class Timeline:
    """The events of a history or a rate.

    Attributes:
        keys: Sorted and distinct. The events of `keys[i]` are `starts[i]` to `starts[i + 1]`, oldest first.
        times: `[events]`, int64 nanoseconds.
        eras: `[events]`, uint8.
        items: `[events]`, uint64: for a history, the hash of each event's id. Empty for a rate.
        values: For a history `[events, outcomes]`, float32. For a rate `[events + 1, 1 + 2 * labels]`, int64:
            the totals before each event, over all keys, of the rows, of the rows that have each label, and
            of each label.
    """

    keys: np.ndarray
    starts: np.ndarray
    times: np.ndarray
    eras: np.ndarray
    items: np.ndarray
    values: np.ndarray

    def earlier(self, keys: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of each key's events that are strictly earlier than its time."""
        if len(self.keys) == 0:
            return np.zeros(len(keys), np.int64), np.zeros(len(keys), np.int64)
        found = find_hashes(self.keys, keys)
        starts, stops = self.starts.take(found), self.starts.take(found + 1, mode="clip")
        # Rows that come after all of their key's events, as most predictions do, need no search.
        rows = np.flatnonzero((starts < stops) & (self.times.take(stops - 1) >= times))
        if len(rows):
            # The longest first, so that those still being searched are always the first few.
            rows = rows[(starts[rows] - stops[rows]).argsort()]
            stops[rows] = self._search(starts[rows], stops[rows] - 1, times[rows])
        return starts, stops

    def _search(self, low: np.ndarray, high: np.ndarray, times: np.ndarray) -> np.ndarray:
        """`searchsorted` from each `low` to its `high`, all at once, so that the memory reads overlap."""
        shortfalls = low - high
        for bit in reversed(range(int(-shortfalls[0]).bit_length())):
            count = shortfalls.searchsorted(-(1 << bit), side="right")
            probes = np.minimum(low[:count] + ((1 << bit) - 1), high[:count])
            low[:count] += (self.times.take(probes) < times[:count]).astype(np.int64) << bit
        return low


@dataclass(frozen=True, eq=False)
class Past:
    """What histories and rates are read from.

    Attributes:
        timelines: By the name of a history or a rate.
        marks: `[ERAS]`, uint64: the `time_mark` of each of the run's splits, by its era.
    """

    timelines: Mapping[str, Timeline] = field(default_factory=dict)
    marks: np.ndarray = field(default_factory=lambda: np.zeros(ERAS, np.uint64))

    @cached_property
    def end(self) -> int | None:
        """The time of the last event."""
        return max((int(own.times.max()) for own in self.timelines.values() if len(own.times)), default=None)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"marks": self.marks} if self.timelines else {}
        for index, name in enumerate(sorted(self.timelines)):
            arrays |= with_prefix(f"{index}.", vars(self.timelines[name]))
        return arrays

    @classmethod
    def from_arrays(cls, names: Sequence[str], arrays: Mapping[str, np.ndarray]) -> Self:
        timelines = {
            name: Timeline(**without_prefix(f"{at}.", arrays)) for at, name in enumerate(sorted(names))
        }
        return cls(timelines, arrays["marks"]) if names else cls()


def joint_key(hashes: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """One uint64 key for the id hashes of any number of columns."""
    key = hashes[0] if hashes else np.zeros(rows, np.uint64)
    for own in hashes[1:]:
        key = mix(key) ^ own
    return key


def time_mark(times: np.ndarray) -> np.ndarray:
    """`[1]`, uint64. Its sum over a log's pieces identifies the log, in any order and with any labels."""
    return mix(times.view(np.uint64)).sum(keepdims=True)
