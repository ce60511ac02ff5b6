"""Scan each part of a parsed log alone, for what fitting an encoder and writing the splits need."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.arrays import bag_lengths
from recsys.data.cache.partition import SPLITS, TRAIN, Partition
from recsys.data.cache.staged import StagedRows, with_foreign_rows
from recsys.data.cache.staging import rows_bar
from recsys.data.cache.summary import Profile
from recsys.data.derive.side_tables import history_bytes
from recsys.data.encode.counting import Group, count_ids, count_tables
from recsys.data.encode.fitting import Numbers, scan_numbers
from recsys.data.encode.spread_counts import SpreadCounts
from recsys.data.parse.rows import TIME
from recsys.data.prefetch import map_ahead
from recsys.data.schema import Schema
from recsys.data.spread import shuffle, write_by_rank
from recsys.data.workers import Workers

_PIECE_ROWS = 16_384  # Numbers are sampled piece by piece, so changing this changes an encoder.
_PART_BYTES, _MOST_PART_ROWS = 1 << 27, 1 << 19


class LogPart(NamedTuple):
    """Neighbouring rows, which one worker scans and encodes.

    Attributes:
        name: "train", or the held-out split whose own files they come from.
        start: The position of the first among those rows.
        splits: Each one's, as in `Partition.splits`.
        counts: Names the files with the counts of their ids.
    """

    name: str
    start: int
    rows: StagedRows
    splits: np.ndarray
    counts: Path


class Scan(NamedTuple):
    """
    Attributes:
        owners: The rank that has each part.
        sizes: `[parts, splits, 3]`: what each part adds to a split's `Position`.
        size: The bytes of all parts, with their histories.
        profile: Of the rows of "train".
        times: The first and the last, and the greatest divisor of all.
    """

    parts: list[LogPart]
    owners: list[int]
    counts: SpreadCounts
    sizes: np.ndarray
    size: int
    numbers: list[Numbers]
    profile: Profile
    times: tuple[int, int, int]


def scan_log(
    staged: Mapping[str, StagedRows],
    partition: Partition,
    schema: Schema,
    groups: Sequence[Group],
    seed: int,
    folder: Path,
    workers: Workers,
) -> Scan:
    """`groups` are those whose ids are to be counted."""
    parts, size = list[LogPart](), 0
    for name, rows in staged.items():
        size += (part_size := rows.size + rows.rows * history_bytes(schema))
        step = min(1 << max(_PART_BYTES * rows.rows // part_size, 1).bit_length() - 1, _MOST_PART_ROWS)
        starts = range(0, rows.rows, step)
        cuts = with_foreign_rows([rows.cut(start, step) for start in starts], workers)
        for start, cut in zip(starts, cuts, strict=True):
            splits, counts = partition.splits[name][start : start + step], folder / f"counts-{len(parts)}"
            parts.append(LogPart(name, start, cut, splits, counts))
    scanner = _Scanner(schema, groups, partition.sizes["train"], seed, workers.ranks)
    sizes, numbers, profiles, owners = [], [], list[Profile](), [part.rows.owner for part in parts]
    times = []
    with rows_bar("Fitting", sum(rows.rows for rows in staged.values())) as bar:
        results = workers.map(scanner, parts, parts=len(parts), size=size, owners=owners)
        for part, found in zip(parts, results, strict=True):
            sizes.append(found[0])
            times.append(found[3])
            numbers += found[1]
            if not profiles:
                profiles.append(found[2])
            elif part.name == "train":
                profiles[0].merge(found[2])
            bar.update(part.rows.rows)
    spread = SpreadCounts(shuffle([part.counts for part in parts], owners, workers), groups, workers)
    firsts, lasts, ticks = zip(*times, strict=True)
    span = min(firsts), max(lasts), math.gcd(*ticks) or 1
    return Scan(parts, owners, spread, np.array(sizes), size, numbers, profiles[0], span)


@dataclass(frozen=True)
class _Scanner:
    schema: Schema
    groups: Sequence[Group]
    training_rows: int
    seed: int
    ranks: int

    def __call__(self, part: LogPart) -> tuple[np.ndarray, list[Numbers], Profile, tuple[int, int, int]]:
        schema, rows, is_trained = self.schema, part.rows.table(), part.splits == TRAIN
        names = (*schema.categorical, *schema.lists)
        ids = dict(zip(names, map_ahead(lambda name: count_ids(rows[name], is_trained), names), strict=True))
        write_by_rank(count_tables(ids, self.groups, schema), part.counts, "hash", self.ranks)
        times = rows[TIME].to_numpy() if schema.histories else np.zeros(1, np.int64)
        span = int(times.min()), int(times.max()), int(np.gcd.reduce(times))
        return (
            self._sizes(rows, part.splits),
            list(self._numbers(rows, part)),
            Profile(rows, ids, schema),
            span,
        )

    def _numbers(self, rows: pa.Table, part: LogPart) -> Iterator[Numbers]:
        for start in range(0, len(rows), _PIECE_ROWS):
            piece = slice(start, start + _PIECE_ROWS)
            if len(trained := np.flatnonzero(part.splits[piece] == TRAIN)):
                key = self.seed, (part.start + start) // _PIECE_ROWS
                yield scan_numbers(rows[piece], trained, self.schema, self.training_rows, *key)

    def _sizes(self, rows: pa.Table, splits: np.ndarray) -> np.ndarray:
        sizes = np.zeros((3, len(rows)), np.int64)
        sizes[0] = 1
        for name in self.schema.lists:
            lengths = np.concatenate(list(map(bag_lengths, rows[name].chunks)))
            sizes[1 : 2 + (name in self.schema.list_weights)] += lengths
        return np.array([sizes.sum(1, where=splits == split) for split in range(len(SPLITS))])
