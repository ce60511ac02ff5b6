"""A log's events as plain arrays, sorted by key and time, in which a row finds what came before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from recsys.data.arrays import find_hashes, mix, with_prefix, without_prefix

# Labels and weights are added up as whole multiples of 1 / LABEL_STEPS. That is exact, so a sum depends
# neither on the order of its terms nor on the rows of other keys.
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

    def events_of(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of each key's events."""
        found = find_hashes(self.keys, keys)
        return self.starts.take(found), self.starts.take(found + 1, mode="clip")

    def earlier(self, keys: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of each key's events that are strictly earlier than its time."""
        starts, stops = self.events_of(keys)
        if len(self.keys) == 0:
            return starts, stops
        # Rows that come after all of their key's events, as most predictions do, need no search.
        rows = np.flatnonzero((starts < stops) & (self.times.take(stops - 1) >= times))
        if len(rows):
            # The longest first, so that those still being searched are always the first few.
            rows = rows[(starts[rows] - stops[rows]).argsort()]
            stops[rows] = self._search(starts[rows], stops[rows] - 1, times[rows])
        return starts, stops

    def holders(self, keys: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For events of a rate, the time of the total that each one went into, and whether there is one."""
        holders = self.earlier(keys, times)[1]
        is_held = holders < self.events_of(keys)[1]
        return self.times.take(holders, mode="clip") if is_held.any() else times, is_held

    def of_keys(self, first: int, last: int) -> "Timeline":
        """The events of `keys[first:last]`."""
        start, stop = self.starts[[first, last]]
        times, eras, items = self.times[start:stop], self.eras[start:stop], self.items[start:stop]
        values = self.values[start : stop + len(self.values) - len(self.times)]
        return Timeline(
            self.keys[first:last], self.starts[first : last + 1] - start, times, eras, items, values
        )

    def _search(self, low: np.ndarray, high: np.ndarray, times: np.ndarray) -> np.ndarray:
        """`searchsorted` from each `low` to its `high`, all at once, so that the memory reads overlap."""
        shortfalls = low - high
        for bit in reversed(range(int(-shortfalls[0]).bit_length())):
            count = shortfalls.searchsorted(-(1 << bit), side="right")
            probes = np.minimum(low[:count] + ((1 << bit) - 1), high[:count])
            low[:count] += (self.times.take(probes) < times[:count]).astype(np.int64) << bit
        return low


Layer = Mapping[str, Timeline]  # By the name of a history or a rate.


@dataclass(frozen=True, eq=False)
class EventLog:
    """What histories and rates are read from. Times are int64 nanoseconds.

    Attributes:
        bounds: The first time of the first run, and then the last time of each run. Empty with no time.
        periods: The start of each period of the latest run, and last the time just after its end.
        marks: `[ERAS]`, uint64: the sum of the fingerprints of each of that run's splits, by its era.
        event_ids: uint64, where there is a lag: a bound, and then the sorted ids of all events from it on.
        posted: The events that have come since. They are not stored.
    """

    timelines: Layer = field(default_factory=dict)
    bounds: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))
    periods: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))
    marks: np.ndarray = field(default_factory=partial(np.zeros, ERAS, np.uint64))
    event_ids: np.ndarray = field(default_factory=partial(np.empty, 0, np.uint64))
    posted: tuple[Layer, ...] = ()

    def cutoffs(self, times: np.ndarray, lag: int | None) -> np.ndarray:
        """A row sees the events before its cutoff. With no `lag`, that is the start of its period."""
        return (
            self.periods[self.periods.searchsorted(times, side="right") - 1] if lag is None else times - lag
        )

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"bounds": self.bounds, "periods": self.periods, "marks": self.marks}
        arrays |= {"event_ids": self.event_ids} if len(self.event_ids) else {}
        for index, name in enumerate(sorted(self.timelines)):
            arrays |= with_prefix(f"{index}.", vars(self.timelines[name]))
        return arrays

    @classmethod
    def from_arrays(cls, names: Sequence[str], arrays: Mapping[str, np.ndarray]) -> Self:
        timelines = {
            name: Timeline(**without_prefix(f"{at}.", arrays)) for at, name in enumerate(sorted(names))
        }
        event_ids = arrays.get("event_ids", np.empty(0, np.uint64))
        return cls(timelines, arrays["bounds"], arrays["periods"], arrays["marks"], event_ids)


def joint_key(hashes: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """One uint64 key for the id hashes of any number of columns."""
    key = hashes[0] if hashes else np.zeros(rows, np.uint64)
    for column in hashes[1:]:
        key = mix(key) ^ column
    return key
