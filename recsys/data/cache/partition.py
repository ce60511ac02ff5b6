"""Deal parsed rows into splits, so that no held-out row is one that the model trains on."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys.config.dataset import SplitSettings
from recsys.data.arrays import find_hashes, mix, permutation
from recsys.data.cache.copies import copy_keys, has_copies
from recsys.data.cache.cuts import Shares, SortedKeys, Ties, cut_sorted
from recsys.data.cache.staged import StagedRows, with_foreign_rows
from recsys.data.derive.seen_rows import Overlap, SeenRows, sample_of
from recsys.data.errors import DataError
from recsys.data.parse.fingerprints import ROW
from recsys.data.parse.rows import TIME
from recsys.data.prefetch import Result
from recsys.data.schema import Schema
from recsys.data.spread import Chunk, Chunks
from recsys.data.workers import Workers

SPLITS = ("train", "valid", "test")
TRAIN, LEFT_OUT = 0, -1
CHUNK_ROWS = 65_536  # Random splits are drawn chunk by chunk, so changing this changes them.
_PART_CHUNKS = 8
_LEAST_LEFT = 0.05  # The share of a held-out split that must be left once repeats are taken out.


class _Part(NamedTuple):
    """Neighbouring chunks on one rank: the `number`th part of the rows `name`, from their row `start`."""

    name: str
    number: int
    start: int
    rows: StagedRows
    chunk_rows: int

    def tables(self) -> Iterator[tuple[slice, pa.Table]]:
        rows, step = self.rows.table(), self.chunk_rows
        return ((slice(at, at + step), rows[at : at + step]) for at in range(0, len(rows), step))

    def chunks(self, splits: np.ndarray) -> Iterator[Chunk]:
        for places, table in self.tables():
            if (is_kept := splits[places] != LEFT_OUT).any():
                yield Chunk(table if is_kept.all() else table.filter(is_kept), splits[places][is_kept])


def _cut_into_parts(name: str, rows: StagedRows, workers: Workers) -> list[_Part]:
    starts, cuts = [], []
    for _, run in groupby(range(0, rows.rows, CHUNK_ROWS), lambda start: rows.cut(start, CHUNK_ROWS).owner):
        chunks = list(run)
        for start in chunks[::_PART_CHUNKS]:
            starts.append(start)
            cuts.append(rows.cut(start, min(_PART_CHUNKS * CHUNK_ROWS, chunks[-1] + CHUNK_ROWS - start)))
    whole = enumerate(with_foreign_rows(cuts, workers))
    return [_Part(name, number, starts[number], cut, CHUNK_ROWS) for number, cut in whole]


class Partition:
    """A split with files of its own takes those. The others share the rows of "train".

    Args:
        sample: Of those rows.
        seen: Says whether a random split keeps equal rows together, and which rows no held-out split takes.

    Attributes:
        splits: For each row of the files of each name, the position of its split in `SPLITS`, or `LEFT_OUT`.
        sizes: The number of rows in each split.
    """

    def __init__(
        self,
        parts: Mapping[str, Sequence[_Part]],
        sample: pa.Table,
        schema: Schema,
        config: SplitSettings,
        seen: SeenRows,
        workers: Workers,
    ) -> None:
        self._parts, self._seen, self._workers = parts, seen, workers
        total = sum(part.rows.rows for part in parts["train"])
        valid, test = (
            0 if name in parts or not fraction else max(round(total * fraction), 1)
            for name, fraction in (("valid", config.valid_fraction), ("test", config.test_fraction))
        )
        if total - valid - test < 1:
            raise DataError(
                f"too few rows: of {total}, none is left to train on after {valid} for validation "
                f"(dataset.valid_fraction) and {test} for testing (dataset.test_fraction)"
            )
        kind = config.split if config.split != "auto" else "random" if schema.time is None else "time"
        order = np.array([0, 2, 1] if config.test_first else [0, 1, 2])
        keys_of = copy_keys(sample, schema) if seen.has_copies else None
        dealer = _Dealer(kind, config.seed, order, keys_of, seen.withheld, np.empty(0))
        dealer = dealer.planned((total - valid - test, valid, test), parts["train"], config, workers)
        self.splits, sizes = {}, np.zeros(len(SPLITS), np.int64)
        for name, its_parts in parts.items():
            owners = [part.rows.owner for part in its_parts]
            with tempfile.TemporaryFile(dir=workers.folder) as file:
                for splits in workers.map(dealer, its_parts, parts=len(owners), owners=owners):
                    file.write(splits.data)
                    sizes += [np.count_nonzero(splits == split) for split in range(len(SPLITS))]
                file.flush()
                self.splits[name] = np.asarray(np.memmap(file, np.int8, "r"))
        self.sizes = dict(zip(SPLITS, sizes.tolist(), strict=True))

    def chunks(self, names: Iterable[str], split: int | None = None) -> Chunks:
        """The rows of these files that are in a split. With `split`, only the parts that have some of it."""
        parts, owners = [], []
        for part in (part for name in names for part in self._parts[name]):
            splits = self.splits[part.name][part.start : part.start + part.rows.rows]
            if (splits != LEFT_OUT if split is None else splits == split).any():
                parts.append(partial(part.chunks, splits))
                owners.append(part.rows.owner)
        return Chunks(parts, owners, self._workers)

    def map_split(
        self, split: int, names: Sequence[str], function: Callable[[pa.Table], Result]
    ) -> Iterator[Result]:
        """Chunk by chunk, with these columns of the split's rows, of which a chunk may have none."""
        chunks = self.chunks([SPLITS[split] if SPLITS[split] in self._parts else "train"], split)
        return chunks.map(lambda chunk: function(chunk.table.select(names).filter(chunk.splits == split)))

    def fingerprints(self, schema: Schema) -> SeenRows:
        found = SeenRows.of(self.chunks(self._parts), sum(self.sizes.values()), schema)
        return replace(found, has_copies=self._seen.has_copies, withheld=self._seen.withheld)


@dataclass(frozen=True)
class _Dealer:
    """Gives the splits of one part's rows, knowing only these about the others.

    Attributes:
        order: That of the splits in an ordered log.
        ends: Where the first two splits end: in sorted order, in the log, or if it is random in each chunk.
        last: If the rows are dealt in the order of a key, the ties of the last row of those two.
    """

    kind: str
    seed: int
    order: np.ndarray
    copy_keys: Callable[[pa.Table], np.ndarray] | None
    withheld: np.ndarray
    ends: np.ndarray
    last: Sequence[Ties] = ()

    def planned(
        self, shares: Shares, parts: Sequence[_Part], config: SplitSettings, workers: Workers
    ) -> "_Dealer":
        if self.kind == "time" or (self.kind == "random" and self.copy_keys is not None):
            keys = SortedKeys([part.rows for part in parts], self._sort_keys, workers)
            may_part_ties = config.split == "auto" and self.kind == "time"
            cuts = cut_sorted(lambda at: keys.at(at).places, shares, may_part_ties=may_part_ties)
            return replace(self, ends=np.array(cuts), last=[keys.at(cut - 1) for cut in cuts])
        # What is still to be dealt to the first split, and to the first two.
        owed, dealt = np.cumsum(np.take(shares, self.order[:2])), []
        if self.kind == "ordered":
            return replace(self, ends=owed)
        for left in range(sum(shares), 0, -CHUNK_ROWS):
            dealt.append(owed * min(CHUNK_ROWS, left) // left)
            owed -= dealt[-1]
        return replace(self, ends=np.array(dealt))

    def __call__(self, part: _Part) -> np.ndarray:
        dealt = np.empty(part.rows.rows, np.int8)
        dealt_ties = {ties.key: int(ties.counts[: part.number].sum()) for ties in self.last}
        for places, rows in part.tables():
            splits, start = dealt[places], part.start + places.start
            if part.name != "train":
                splits[:] = SPLITS.index(part.name)
            elif self.last:
                splits[:] = self._deal_sorted(rows, dealt_ties)
            elif self.kind == "ordered":
                splits[:] = self.order.repeat(
                    np.diff([0, *(self.ends - start).clip(0, len(rows)), len(rows)])
                )
            else:
                ends = self.ends[start // part.chunk_rows]
                splits[:] = _places_among(ends - 1, permutation(len(rows), self.seed, start, 1))
            if len(self.withheld):
                is_withheld = find_hashes(self.withheld, rows[ROW].to_numpy()) < len(self.withheld)
                splits[is_withheld] = TRAIN if part.name == "train" else LEFT_OUT
        return dealt

    def _sort_keys(self, rows: pa.Table) -> np.ndarray:
        return rows[TIME].to_numpy() if self.kind == "time" else self._draws(rows).view(np.int64)

    def _draws(self, rows: pa.Table) -> np.ndarray:
        """Random numbers that are equal for copies."""
        assert self.copy_keys is not None
        return mix(self.copy_keys(rows) + np.uint64(self.seed % 2**64))

    def _deal_sorted(self, rows: pa.Table, dealt_ties: dict[int, int]) -> np.ndarray:
        """`dealt_ties` counts the rows so far of each key that a cut goes through."""
        keys = self._sort_keys(rows)
        splits = _places_among(np.array([ties.key for ties in self.last]), keys)
        cut = {
            ties.key: ties.places
            for ties, end in zip(self.last, self.ends, strict=True)
            if ties.places.stop > end
        }
        for key, ties in cut.items():
            tied = np.flatnonzero(keys == key)
            if self.copy_keys is not None:
                draws = self._draws(rows.take(tied))
            else:
                # Steps with no factor in common with the rows' number reach every place once.
                step = next(at for at in count(round(0.618 * len(ties))) if math.gcd(at, len(ties)) == 1)
                draws = (np.arange(len(tied), dtype="u8") + dealt_ties[key] + self.seed % len(ties)) * step
                dealt_ties[key] += len(tied)
            places = ties.start + (draws % np.uint64(len(ties))).astype(np.int64)
            splits[tied] = self.ends.searchsorted(places, side="right")
        return splits


def _places_among(cuts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`searchsorted` in two cuts, at a tenth of its cost."""
    return np.add(keys > cuts[0], keys > cuts[1], dtype=np.int8)


def partition_rows(
    staged: Mapping[str, StagedRows],
    sample: pa.Table,
    schema: Schema,
    config: SplitSettings,
    earlier: SeenRows,
    workers: Workers,
    are_new: bool,
) -> tuple[Partition, SeenRows, list[str]]:
    """Also these rows' fingerprints, which hold what it takes to deal them alike again, and warnings."""
    parts = {name: _cut_into_parts(name, rows, workers) for name, rows in staged.items()}
    deal = partial(Partition, parts, sample, schema, config, workers=workers)
    if not are_new:
        return deal(earlier), earlier, []
    partition = deal(SeenRows(has_copies=has_copies(staged["train"], sample, schema, workers)))
    seen = partition.fingerprints(schema)
    withheld, warnings = [seen.withheld], []
    for split, name in enumerate(SPLITS):
        for trained, whose in ((seen, "training rows"), (earlier, "rows that the model was trained on")):
            if split != TRAIN and (repeats := _repeats(partition, split, trained, trained is seen, schema)):
                keys, repeated = repeats
                found = f"{repeated:,} of the {partition.sizes[name]:,} {name} rows repeat {whose}"
                if keys is None or repeated > (1 - _LEAST_LEFT) * partition.sizes[name]:
                    remedy = "new rows" if trained is earlier else "other rows"
                    raise DataError(
                        f"{found}, so their scores would mean nothing; give {remedy} as dataset.{name}_path"
                        + ("" if name in parts else f", or set dataset.{name}_fraction=0")
                    )
                withheld.append(keys)
                warnings.append(
                    f"{found}, and so are {'left out' if name in parts else 'trained on instead'}"
                )
    if warnings:
        seen = replace(seen, withheld=np.unique(np.concatenate(withheld)))
        partition = deal(seen)
        seen = partition.fingerprints(schema)
    return partition, seen, warnings


def _repeats(
    partition: Partition, split: int, trained: SeenRows, is_this_run: bool, schema: Schema
) -> tuple[np.ndarray | None, int] | None:
    """If more rows were trained on than by chance: their fingerprints, if known, and their number."""
    overlap, sample = Overlap(trained, schema), partial(sample_of, bound=trained.bound, schema=schema)
    names = (ROW, *schema.targets, *([] if schema.time is None else [TIME]))
    for found in partition.map_split(split, names, sample) if len(trained.keys) else ():
        overlap.add_sample(found)
    if not overlap.share:
        return None

    def keys_of(position: int) -> np.ndarray:
        return np.concatenate([*partition.map_split(position, [ROW], lambda rows: rows[ROW].to_numpy())])

    held = keys_of(split)
    if not (is_this_run or trained.is_complete):
        return None, round(overlap.share * len(held))
    # Whatever their labels: to keep the rows whose labels differ would push the scores below the truth.
    keys = held[np.isin(held, keys_of(TRAIN) if is_this_run else trained.keys[trained.counts[:, 1] > 0])]
    return keys, len(keys)
