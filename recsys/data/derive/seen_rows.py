"""The rows that a model's runs have read, so that none is scored as new or counted twice.

Equal fingerprints alone prove nothing, since a log of few distinct rows repeats itself by chance, so each
verdict here is against what chance would give.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from recsys.data.arrays import find_hashes
from recsys.data.errors import DataError, warn
from recsys.data.parse.fingerprints import ROW, label_codes, unlike_share
from recsys.data.parse.rows import TIME
from recsys.data.schema import Schema
from recsys.data.spread import Chunk, Chunks

MOST_ROWS = 2**21  # Of more rows than this, a sample is kept: those with the smallest fingerprints.
_ALL = 2**64 - 1
NOTABLE_SHARE = 0.01  # Fewer repeats than this hardly move a score.
_ROWS_PER_DATE = 10  # Times that so many rows share on average do not tell one event from another.


def sample_bound(rows: int) -> int:
    """The largest fingerprint that is kept of so many rows."""
    return min(_ALL * MOST_ROWS // max(rows, 1), _ALL)


@dataclass(frozen=True, eq=False)
class SeenRows:
    """The rows of a model's runs, as far as their fingerprints are at most `bound`.

    Attributes:
        keys: Sorted and distinct fingerprints.
        counts: `[keys, 2]`, uint32: the rows that have each, and the training rows among them.
        labels: `[keys]`, uint8: the `label_codes` of one of them, a training row if there is one.
        has_copies: Whether the latest run's log repeats rows more than chance would.
        withheld: The sorted fingerprints that the latest run kept out of its held-out splits.
    """

    keys: np.ndarray = field(default_factory=partial(np.empty, 0, np.uint64))
    counts: np.ndarray = field(default_factory=partial(np.empty, (0, 2), np.uint32))
    labels: np.ndarray = field(default_factory=partial(np.empty, 0, np.uint8))
    bound: int = _ALL
    has_copies: bool = False
    withheld: np.ndarray = field(default_factory=partial(np.empty, 0, np.uint64))

    @classmethod
    def of(cls, log: Chunks, total: int, schema: Schema) -> Self:
        """From `total` parsed rows."""
        bound = sample_bound(total)

        def sample(chunk: Chunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            kept = np.flatnonzero((keys := chunk.table[ROW].to_numpy()) <= np.uint64(bound))
            counts = np.stack([np.ones(len(kept), np.uint32), chunk.splits[kept] == 0], axis=1)
            return keys[kept], counts, label_codes(chunk.table, schema, kept)

        return cls(*_merged(list(log.map(sample)), np.add), bound)

    @property
    def is_complete(self) -> bool:
        return self.bound == _ALL

    @cached_property
    def chance(self) -> float:
        """That a new row equals a training row, by Good and Turing: the share of those that recur."""
        trained = self.counts[:, 1]
        return 0.0 if self.has_copies else float(trained[trained > 1].sum() / max(trained.sum(), 1))

    def after(self, earlier: "SeenRows", *, overlapping: bool) -> Self:
        """With those of earlier runs. `overlapping` says that rows with one key in both are the same rows."""
        parts = [(seen.keys, seen.counts, seen.labels) for seen in (self, earlier)]
        keys, counts, labels = _merged(parts, np.maximum if overlapping else np.add)
        bound = min(self.bound, earlier.bound)
        return replace(self, keys=keys, counts=counts, labels=labels, bound=bound).sampled(MOST_ROWS)

    def sampled(self, most: int) -> Self:
        bound = min(self.bound, int(self.keys[most]) - 1) if len(self.keys) > most else self.bound
        kept = slice(self.keys.searchsorted(np.uint64(bound), side="right"))
        return replace(
            self, keys=self.keys[kept], counts=self.counts[kept], labels=self.labels[kept], bound=bound
        )

    def arrays(self) -> dict[str, np.ndarray]:
        scalars = {"bound": np.array([self.bound], np.uint64), "has_copies": np.array([self.has_copies])}
        return {name: getattr(self, name) for name in ("keys", "counts", "labels", "withheld")} | scalars

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(**{**arrays, **{name: arrays[name].item() for name in ("bound", "has_copies")}})  # type: ignore[arg-type]


def _merged(
    parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]], combine: np.ufunc
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    keys, counts, labels = map(np.concatenate, zip(*parts, strict=True))
    order = keys.argsort()
    keys, counts = keys.take(order), counts.take(order, axis=0)
    is_first = np.append(True, keys[1:] != keys[:-1])[: len(keys)]
    # Only the keys that recur are reduced, since `reduceat` is slow on short runs.
    recurring = np.flatnonzero(~(is_first & np.append(is_first[1:], True)))
    starts = np.flatnonzero(is_first[recurring])
    # A key's label is that of its first training row, or else of its first row.
    places = order[recurring] + len(keys) * (counts[recurring, 1] == 0)
    order[recurring[starts]] = np.minimum.reduceat(places, starts) % max(len(keys), 1)
    counts[recurring[starts]] = combine.reduceat(counts[recurring], starts)
    return keys[is_first], counts.compress(is_first, axis=0), labels[order[is_first]]


class Sample(NamedTuple):
    """Of some rows: the fingerprints up to a bound, their label codes, and how many rows and times."""

    keys: np.ndarray
    codes: np.ndarray
    rows: int
    times: int


def sample_of(rows: pa.Table, bound: int, schema: Schema) -> Sample:
    kept = np.flatnonzero((keys := rows[ROW].to_numpy()) <= np.uint64(bound))
    times = 0 if schema.time is None else len(rows[TIME].unique())
    return Sample(keys[kept], label_codes(rows, schema, kept), len(rows), times)


class Overlap:
    """Counts how many labelled rows are among the training rows of `seen`."""

    def __init__(self, seen: SeenRows, schema: Schema) -> None:
        self._seen, self._schema = seen, schema
        self._codes = np.zeros(256, np.int64)
        self._rows = self._times = self._matched = self._compared = self._unlike = 0

    def add(self, rows: pa.Table) -> None:
        self.add_sample(sample_of(rows, self._seen.bound, self._schema))

    def add_sample(self, sample: Sample) -> None:
        seen, (keys, codes, rows, times) = self._seen, sample
        found = find_hashes(seen.keys, keys)
        self._rows, self._times = self._rows + rows, self._times + times
        self._codes += np.bincount(codes, minlength=256)
        matched = np.flatnonzero(found < len(seen.keys))
        matched = matched[seen.counts[found[matched], 1] > 0]
        self._matched += len(matched)
        # Only one label is kept for a key, so it must be that of the very row.
        matched = matched[(seen.counts[found[matched], 1] == 1) | seen.has_copies]
        self._compared += len(matched)
        self._unlike += int((codes[matched] != seen.labels[found[matched]]).sum())

    def tally(self) -> np.ndarray:
        """What it has counted, for the `merge` of one in another process."""
        return np.append(self._codes, [self._rows, self._times, self._matched, self._compared, self._unlike])

    def merge(self, tally: np.ndarray) -> None:
        self._codes, counts = np.split(self.tally() + tally, [len(self._codes)])
        self._rows, self._times, self._matched, self._compared, self._unlike = counts.tolist()

    @property
    def share(self) -> float:
        """An estimate, which is 0 unless there are clearly more than by chance."""
        rows, chance = int(self._codes.sum()), self._seen.chance
        excess = self._matched - chance * rows
        if excess < max(NOTABLE_SHARE * rows, 10 + 5 * (rows * chance * (1 - chance)) ** 0.5):
            return 0.0
        # With no time, or only a date, the same user and item may come again. Their labels then differ.
        is_coarse = self._times * _ROWS_PER_DATE <= self._rows
        if is_coarse and self._unlike > 0.3 * self._compared * unlike_share(self._codes):
            return 0.0
        return min(excess / (rows * (1 - chance)), 1.0)

    def report(self) -> dict[str, int]:
        """Warn of any such rows, and return what scores say of them."""
        if not (count := round(self.share * self._rows)):
            return {}
        warn(
            f"the model was trained on about {count:,} of these {self._rows:,} rows, so "
            "new ones will score worse"
        )
        return {"trained_rows": count}


def find_repeated(seen: SeenRows, keys: np.ndarray, is_early: np.ndarray) -> np.ndarray:
    """Which rows of a log are among `seen`. `is_early` marks those that are no later than its end."""
    is_known = find_hashes(seen.keys, keys) < len(seen.keys) if seen.is_complete else False
    rows = np.flatnonzero((is_early | is_known) & (keys <= np.uint64(seen.bound)))
    rows = rows[keys[rows].argsort(kind="stable")]
    distinct, starts, counts = np.unique(keys[rows], return_index=True, return_counts=True)
    stored = np.append(seen.counts[:, 0], 0)[find_hashes(seen.keys, distinct)]
    repeated = np.zeros(len(keys), bool)
    if seen.chance > NOTABLE_SHARE:
        # Any such row may be a new one. A log that holds the stored rows has as many of each, or more.
        is_same = counts[counts == stored].sum() >= 0.6 * len(rows)
        has_grown = 20 * np.count_nonzero(counts < stored) + 5 <= np.count_nonzero(stored > 1)
        if not (is_same or has_grown):
            return repeated
    if seen.is_complete:
        repeated[rows] = np.arange(len(rows)) < (starts + stored).repeat(counts)
        return repeated
    share = np.minimum(counts, stored).sum() / max(len(rows), 1)
    if min(share, 1 - share) * is_early.mean() > 0.001:
        raise DataError(
            f"about {share:.1%} of the rows from before the end of the model's log are in that log, and the "
            "others are new. It is too long to tell them apart one by one, so histories and rates would "
            "count some twice; give only new rows as dataset.path"
        )
    return is_early & (share > 0.5)
