"""Rows that repeat others: within a log, between its splits, and from one run to the next.

A row is known by a fingerprint of its features and its time. Equal fingerprints alone prove nothing, since a
log of few distinct rows repeats itself by chance, so each verdict here is against what chance would give.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pyarrow as pa

from recsys.data.arrays import bag_lengths, find_hashes, mix, plain, vector_values
from recsys.data.errors import DataError, warn
from recsys.data.features.parsing import TIME
from recsys.data.schema import Schema

ROW = " row"  # Where parsed rows keep their fingerprint.
MOST_ROWS = 2**21  # Of more rows than this, a sample is kept: those with the smallest fingerprints.
_ALL = 2**64 - 1
_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_NOTABLE_SHARE = 0.01  # Fewer repeats than this hardly move a score.
# A log with fewer distinct rows, or with more of each, would be ruined by a split that keeps them apart.
_FEWEST_DISTINCT, _MOST_COPIES = 50, 20
# Short of these two, one sign of copies is enough. Beyond them it takes all.
_MANY_DISTINCT, _FEW_COPIES = 200, 8
_SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 1 << 26


def with_fingerprints(parsed: pa.Table, schema: Schema) -> pa.Table:
    """Labels and side tables are left out: a row is the same one when they are brought up to date."""
    return parsed.append_column(ROW, pa.array(_fingerprints(parsed, _compared_columns(parsed, schema))))


def _compared_columns(parsed: pa.Table, schema: Schema) -> list[str]:
    return sorted({*schema.inputs, TIME} & {*parsed.column_names})


def _fingerprints(rows: pa.Table | pa.RecordBatch, columns: Iterable[str]) -> np.ndarray:
    total = np.zeros(len(rows), np.uint64)
    for name in columns:
        total *= _FACTOR
        total += hash_cells(plain(rows[name]))
    return mix(total)


def hash_cells(column: pa.Array) -> np.ndarray:
    """A uint64 for each cell of a parsed column, equal for equal cells."""
    if pa.types.is_large_list(column.type):
        totals = np.append(np.uint64(0), hash_cells(column.flatten()).cumsum())
        return np.diff(totals[np.append(0, bag_lengths(column).cumsum())])
    if pa.types.is_fixed_size_list(column.type):
        return mix(_bits(vector_values(column)) + np.arange(column.type.list_size, dtype="u8")).sum(1)
    values = column.to_numpy()
    return _bits(values) if values.dtype.kind == "f" else values.view(np.uint64)


def _bits(numbers: np.ndarray) -> np.ndarray:
    """Equal for all NaN, and for both zeros."""
    return np.fmin(numbers + np.float32(0), np.float32(np.inf)).view(np.uint32).astype(np.uint64)


def _label_codes(rows: pa.Table, schema: Schema) -> np.ndarray:
    """A byte that is equal where all labels are."""
    total = np.zeros(len(rows), np.uint64)
    for name in schema.targets:
        total = mix(total ^ _bits(rows[name].to_numpy()))
    return total.astype(np.uint8)


def _unlike_share(codes: np.ndarray) -> float:
    """The chance that two rows differ in their labels. `codes` counts the rows of each code."""
    return 1 - float(np.square(codes / max(codes.sum(), 1)).sum())


@dataclass(frozen=True, eq=False)
class SeenRows:
    """The rows of a model's runs, as far as their fingerprints are at most `bound`.

    Attributes:
        keys: Sorted and distinct fingerprints.
        counts: `[keys, 2]`, uint32: the rows that have each, and the training rows among them.
        labels: `[keys]`, uint8: the `_label_codes` of one of them, a training row if there is one.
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
    def of(cls, pieces: Iterable[tuple[pa.Table, np.ndarray]], total: int, schema: Schema) -> Self:
        """From `total` parsed rows. Each piece comes with a mask of its training rows."""
        bound, parts = min(_ALL * MOST_ROWS // max(total, 1), _ALL), []
        for rows, trained in pieces:
            keys = rows[ROW].to_numpy()
            kept = keys <= np.uint64(bound)
            counts = np.stack([kept, trained], axis=1)[kept].astype(np.uint32)
            parts.append((keys[kept], counts, _label_codes(rows, schema)[kept]))
        return cls(*_merged(parts, np.add), bound)

    @property
    def is_complete(self) -> bool:
        return self.bound == _ALL

    @cached_property
    def chance(self) -> float:
        """That a new row equals a training row, by Good and Turing: the share of those with a twin."""
        trained = self.counts[:, 1]
        return 0.0 if self.has_copies else float(trained[trained > 1].sum() / max(trained.sum(), 1))

    def after(self, earlier: "SeenRows", *, overlapping: bool) -> Self:
        """With those of earlier runs. `overlapping` says that rows with one key in both are the same rows."""
        parts = [(own.keys, own.counts, own.labels) for own in (self, earlier)]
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
    order = np.concatenate([np.flatnonzero(counts[:, 1]), np.flatnonzero(counts[:, 1] == 0)])
    order = order[keys[order].argsort(kind="stable")]
    keys = keys[order]
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1])[: len(keys)])
    return keys[starts], combine.reduceat(counts[order], starts).astype(np.uint32), labels[order[starts]]


def copy_keys(log: pa.Table, schema: Schema) -> Callable[[pa.Table | pa.RecordBatch], np.ndarray]:
    """Gives keys that are equal for rows of `log` that a model cannot tell apart."""
    columns = _repeating_columns(sample_rows(log), schema)
    if len(columns) == len(_compared_columns(log, schema)):
        return lambda rows: rows[ROW].to_numpy()
    return partial(_fingerprints, columns=columns)


def _repeating_columns(sample: pa.Table, schema: Schema) -> list[str]:
    """All but ids that differ in every row, such as a delivery's, from which nothing is learned."""
    return [
        name
        for name in _compared_columns(sample, schema)
        if name not in schema.categorical or len(sample[name].unique()) < len(sample)
    ]


def has_copies(log: pa.Table, schema: Schema) -> bool:
    """Whether a log has more equal rows than chance gives, as when events are delivered twice."""
    sample = sample_rows(log)
    columns = _repeating_columns(sample, schema)
    keys = np.concatenate(list(map(copy_keys(log, schema), log.to_batches())))
    kept = np.flatnonzero(keys <= np.uint64(min(_ALL * MOST_ROWS // len(log), _ALL)))
    kept = kept[keys[kept].argsort()]
    is_first = np.append(True, np.diff(keys[kept]) != 0)
    rows, distinct = len(kept), int(is_first.sum())
    copies = rows - distinct
    if copies < max(_NOTABLE_SHARE * rows, 10) or distinct < max(rows / _MOST_COPIES, _FEWEST_DISTINCT):
        return False
    is_sparse = distinct >= max(rows / _FEW_COPIES, _MANY_DISTINCT)
    is_regular = _too_regular(np.diff(np.flatnonzero(is_first), append=rows))
    if is_regular and is_sparse and len(columns) == len(_compared_columns(log, schema)):
        return True
    if not (is_regular or is_sparse):
        return False
    # Otherwise copies show by having one label, and by being far more than independent columns would give.
    codes = _label_codes(log.select(list(schema.targets)), schema)[kept]
    unlike = np.count_nonzero((codes[1:] != codes[:-1]) & ~is_first[1:])
    if unlike + 1 > 0.2 * copies * _unlike_share(np.bincount(codes)):
        return False
    pairs = rows * len(log) / 2
    return any(pairs * chance < 0.05 * copies for chance in _chances_of_a_match(sample, columns))


def _too_regular(sizes: np.ndarray) -> bool:
    """However rows are drawn, k! times the number of keys with k rows is log-convex in k."""
    found = np.bincount(np.minimum(sizes, _MOST_COPIES + 2), minlength=_MOST_COPIES + 3)
    most, k = found + 3 * found**0.5 + 3, np.arange(2, _MOST_COPIES + 1)
    excess = found[k] - 3 * found[k] ** 0.5 - (most[k - 1] * most[k + 1] * (k + 1) / k) ** 0.5
    return bool((k * excess).max() > _NOTABLE_SHARE * sizes.sum())


def _chances_of_a_match(sample: pa.Table, columns: Collection[str]) -> Iterator[float]:
    """That two rows agree in ever more columns, but for those that follow from a key, as an age does."""
    distinct_rows = len(np.unique(_fingerprints(sample, columns)))
    counts = {name: np.unique(hash_cells(plain(sample[name])), return_counts=True)[1] for name in columns}
    chance, keys = 1.0, list[str]()
    for name in sorted(columns, key=lambda name: -len(counts[name])):
        if all(len(np.unique(_fingerprints(sample, [key, name]))) > len(counts[key]) for key in keys):
            yield (chance := chance * np.square(counts[name] / len(sample)).sum())
            if len(counts[name]) <= distinct_rows / 2 and len(keys) < 8:
                keys.append(name)


def sample_rows(rows: pa.Table, among: np.ndarray | None = None) -> pa.Table:
    """From all over, or from the rows that a mask marks."""
    share = 1.0 if among is None else among.mean()
    step = int(share * max(len(rows) / _SAMPLE_ROWS, rows.nbytes / _SAMPLE_BYTES)) + 1
    start, pieces = 0, []
    for piece in rows.to_batches():  # `take` would first join the pieces of a mapped table.
        places = np.arange(start, start := start + len(piece), dtype=np.uint64)
        is_drawn = mix(places) <= np.uint64(_ALL // step)
        pieces.append(piece.take(np.flatnonzero(is_drawn if among is None else is_drawn & among[places])))
    return pa.Table.from_batches(pieces, rows.schema)


class Overlap:
    """Counts how many labelled rows are among the training rows of `seen`."""

    def __init__(self, seen: SeenRows, schema: Schema) -> None:
        self._seen, self._schema = seen, schema
        self._codes = np.zeros(256, np.int64)
        self._rows = self._matched = self._compared = self._unlike = 0

    def add(self, rows: pa.Table) -> None:
        seen, keys = self._seen, rows[ROW].to_numpy()
        kept = keys <= np.uint64(seen.bound)
        found, codes = find_hashes(seen.keys, keys[kept]), _label_codes(rows, self._schema)[kept]
        self._rows += len(rows)
        self._codes += np.bincount(codes, minlength=256)
        matched = np.flatnonzero(found < len(seen.keys))
        matched = matched[seen.counts[found[matched], 1] > 0]
        self._matched += len(matched)
        # Only one label is kept for a key, so it must be that of the very row.
        matched = matched[(seen.counts[found[matched], 1] == 1) | seen.has_copies]
        self._compared += len(matched)
        self._unlike += int((codes[matched] != seen.labels[found[matched]]).sum())

    @property
    def share(self) -> float:
        """An estimate, which is 0 unless there are clearly more than by chance."""
        rows, chance = int(self._codes.sum()), self._seen.chance
        excess = self._matched - chance * rows
        if excess < max(_NOTABLE_SHARE * rows, 10 + 5 * (rows * chance * (1 - chance)) ** 0.5):
            return 0.0
        # With no time, the same user and item may come every day. Their labels then differ.
        if self._schema.time is None and self._unlike > 0.3 * self._compared * _unlike_share(self._codes):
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
    if seen.chance > _NOTABLE_SHARE:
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
