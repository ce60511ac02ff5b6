"""What the columns of parsed rows hold, measured in bounded memory."""

import threading
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from recsys.data.bags import bag_lengths, bag_values
from recsys.data.columns import plain
from recsys.data.hashing import MISSING_HASH, mix
from recsys.data.schema import Schema

_KEPT_HASHES = 16_384  # Counts above this are estimates, with a standard error under 1%.
_RECENT_HASHES = 8192
_SAMPLE_ROWS = 10_000


@dataclass
class ColumnProfile:
    """Distinct values are counted from the smallest hashes: the more there are, the smaller those get."""

    missing: int = 0
    values: int = 0
    longest: int = 1
    smallest: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    recent: np.ndarray = field(default_factory=lambda: np.zeros(_RECENT_HASHES, np.uint64))

    @property
    def is_exact(self) -> bool:
        return len(self.smallest) < _KEPT_HASHES

    @property
    def distinct(self) -> int:
        if self.is_exact:
            return len(self.smallest)
        return min((_KEPT_HASHES - 1) * 2**64 // int(self.smallest[-1]), self.values)

    def unseen(self, hashes: np.ndarray) -> np.ndarray:
        """Those that may change the count, sorted. Two cheap filters leave few to sort."""
        if not self.is_exact:
            return np.sort(hashes[hashes < self.smallest[-1]])
        slots = (hashes & np.uint64(_RECENT_HASHES - 1)).view(np.int64)
        fresh = np.flatnonzero(self.recent.take(slots) != hashes)
        self.recent[slots[fresh]] = hashes[fresh]
        return np.sort(hashes[fresh])

    def merge(self, ordered: np.ndarray) -> None:
        if len(ordered):
            both = np.sort(np.concatenate([self.smallest, ordered]), kind="stable")
            self.smallest = both[np.concatenate([[True], both[1:] != both[:-1]])][:_KEPT_HASHES].copy()


class Profile:
    """Any thread may add rows, in any order, `total` of them in all."""

    def __init__(self, schema: Schema, total: int) -> None:
        self.schema = schema
        self.rows = total
        self.positives = 0
        self.columns = {name: ColumnProfile() for name in (*schema.dense, *schema.categorical, *schema.lists)}
        self._samples: dict[int, pa.Table] = {}
        self._lock = threading.Lock()

    def add(self, index: int, parsed: pa.Table) -> None:
        """`index` numbers the tables."""
        for name, column in self.columns.items():
            hashes, missing, longest = self._hashes(name, plain(parsed[name]))
            values, unseen = len(hashes), column.unseen(hashes)
            with self._lock:
                column.merge(unseen)
                column.missing += missing
                column.values += values
                column.longest = max(column.longest, longest)
        count = -(-len(parsed) * _SAMPLE_ROWS // self.rows)
        singles = parsed.select([self.schema.label, *self.schema.dense, *self.schema.categorical])
        sample = singles.take(np.linspace(0, len(parsed) - 1, min(count, len(parsed)), dtype=np.int64))
        with self._lock:
            self.positives += int(np.count_nonzero(parsed[self.schema.label].to_numpy()))
            self._samples[index] = sample

    def sample(self) -> pa.Table:
        """Rows from all over the data, without their lists."""
        return pa.concat_tables(self._samples[index] for index in sorted(self._samples))

    def _hashes(self, name: str, column: pa.Array) -> tuple[np.ndarray, int, int]:
        """Those of the values that are there, the rows with none, and the most in one row."""
        if name in self.schema.lists:
            lengths = bag_lengths(column)
            return bag_values(column), int((lengths == 0).sum()), int(lengths.max())
        values = column.to_numpy()
        if name in self.schema.dense:
            hashes = mix(values.view(np.uint32).compress(~np.isnan(values)).astype(np.uint64))
        else:
            present = values != MISSING_HASH
            hashes = values if present.all() else values.compress(present)
        return hashes, len(values) - len(hashes), 1
