"""Deal parsed rows into splits, so that no held-out row is one that the model trains on."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys.config.dataset import SplitSettings
from recsys.data.arrays import find_hashes, mix, permutation, sample_rows
from recsys.data.cache.copies import copy_keys, has_copies
from recsys.data.derive.seen_rows import Overlap, SeenRows
from recsys.data.errors import DataError
from recsys.data.parse.fingerprints import ROW
from recsys.data.parse.rows import TIME
from recsys.data.schema import Schema
from recsys.engine import connect

SPLITS = ("train", "valid", "test")
TRAIN, LEFT_OUT = 0, -1
Shares = tuple[int, int, int]
CHUNK_ROWS = 65_536  # Random splits are drawn chunk by chunk, so changing this changes them.
_LEAST_LEFT = 0.05  # The share of a held-out split that must be left once repeats are taken out.
# To keep equal times together, `auto` lets the training split and a held-out one shrink to so much.
_LEAST_TRAIN, _LEAST_HELD_OUT = 0.5, 0.25


class Chunk(NamedTuple):
    """Parsed rows, and for each the position of its split in `SPLITS`."""

    table: pa.Table
    splits: np.ndarray


class Partition:
    """A split with files of its own takes those. The others share the rows of `parts["train"]`.

    Args:
        seen: Says whether a random split keeps equal rows together, and which rows no held-out split takes.
        folder: Where it may sort, and keep a byte for each row.

    Attributes:
        splits: For each row of each part, the position of its split in `SPLITS`, or `LEFT_OUT`.
        sizes: The number of rows in each split.
    """

    def __init__(
        self,
        parts: Mapping[str, pa.Table],
        schema: Schema,
        config: SplitSettings,
        seen: SeenRows,
        folder: Path,
    ) -> None:
        self._parts, self._seen, self._seed = parts, seen, config.seed
        self._order = np.array([0, 2, 1] if config.test_first else [0, 1, 2])
        log, total = parts["train"], len(parts["train"])
        valid, test = (
            0 if name in parts or not fraction else max(round(total * fraction), 1)
            for name, fraction in (("valid", config.valid_fraction), ("test", config.test_fraction))
        )
        if total - valid - test < 1:
            raise DataError(
                f"too few rows: of {total}, none is left to train on after {valid} for validation "
                f"(dataset.valid_fraction) and {test} for testing (dataset.test_fraction)"
            )
        self._shares, self._kind = (total - valid - test, valid, test), config.split
        if self._kind == "auto":
            self._kind = "random" if schema.time is None else "time"
        self._copy_keys = copy_keys(sample_rows(log), schema) if seen.has_copies else None
        # For a key that a cut goes through, where its rows lie in sorted order.
        self._last_keys, self._ties = None, dict[int, range]()
        if self._kind == "time" or (self._kind == "random" and seen.has_copies):
            ordered = _sorted(pa.chunked_array([self._sort_keys(rows) for rows in log.to_batches()]), folder)
            cuts = cut_sorted(
                ordered, self._shares, may_part_ties=config.split == "auto" and self._kind == "time"
            )
            self._last_keys = np.array(ordered[[cut - 1 for cut in cuts]])
            self._shares = (cuts[0], cuts[1] - cuts[0], total - cuts[1])
            for cut, key in zip(cuts, self._last_keys.tolist(), strict=True):
                if (ties := _ties_at(ordered, cut - 1)).stop > cut:
                    self._ties[key] = ties
        self.splits, sizes = {}, np.zeros(len(SPLITS), np.int64)
        for part, rows in parts.items():
            with tempfile.TemporaryFile(dir=folder) as file:
                for splits in self._deal(part):
                    file.write(splits.astype(np.int8).data)
                    sizes += [np.count_nonzero(splits == split) for split in range(len(SPLITS))]
                file.flush()
                self.splits[part] = np.asarray(np.memmap(file, np.int8, "r", shape=len(rows)))
        self.sizes = dict(zip(SPLITS, sizes.tolist(), strict=True))

    def chunks(self, part: str, names: Sequence[str] | None = None) -> Iterator[Chunk]:
        """The rows of one of the parts that are in a split, in their original order."""
        rows = self._parts[part] if names is None else self._parts[part].select(names)
        for start in range(0, len(rows), CHUNK_ROWS):
            table, splits = rows[start : start + CHUNK_ROWS], self.splits[part][start : start + CHUNK_ROWS]
            if not (is_kept := splits != LEFT_OUT).all():
                table, splits = table.filter(is_kept), splits[is_kept]
            if len(table):
                yield Chunk(table, splits)

    def _deal(self, part: str) -> Iterator[np.ndarray]:
        rows = self._parts[part]
        # What is still to be dealt to the first split, and to the first two.
        owed = np.cumsum(np.take(self._shares, self._order[:2]))
        dealt_ties = dict.fromkeys(self._ties, 0)
        for start in range(0, len(rows), CHUNK_ROWS):
            chunk, size = slice(start, start + CHUNK_ROWS), min(CHUNK_ROWS, len(rows) - start)
            if part != "train":
                splits = np.full(size, SPLITS.index(part))
            elif self._last_keys is not None:
                splits = self._deal_sorted(rows[chunk], self._last_keys, dealt_ties)
            elif self._kind == "ordered":
                splits = self._order.repeat(np.diff([0, *(owed - start).clip(0, size), size]))
            else:
                dealt = owed * size // (len(rows) - start)
                owed -= dealt
                splits = _places_among(dealt - 1, permutation(size, self._seed, start, 1))
            if len(withheld := self._seen.withheld):
                is_withheld = find_hashes(withheld, rows[ROW][chunk].to_numpy()) < len(withheld)
                splits[is_withheld] = TRAIN if part == "train" else LEFT_OUT
            yield splits

    def columns_of(self, split: int, *names: str) -> Iterator[pa.Table]:
        chunks = self.chunks(SPLITS[split] if SPLITS[split] in self._parts else "train", names)
        return filter(len, (chunk.table.filter(chunk.splits == split) for chunk in chunks))

    def fingerprints(self, schema: Schema) -> SeenRows:
        chunks = (chunk for part in self._parts for chunk in self.chunks(part, [ROW, *schema.targets]))
        pieces = ((chunk.table, chunk.splits == TRAIN) for chunk in chunks)
        found = SeenRows.of(pieces, sum(self.sizes.values()), schema)
        return replace(found, has_copies=self._seen.has_copies, withheld=self._seen.withheld)

    def _sort_keys(self, rows: pa.Table | pa.RecordBatch) -> np.ndarray:
        return rows[TIME].to_numpy() if self._kind == "time" else self._draws(rows).view(np.int64)

    def _draws(self, rows: pa.Table | pa.RecordBatch) -> np.ndarray:
        """Random numbers that are equal for copies."""
        assert self._copy_keys is not None
        return mix(self._copy_keys(rows) + np.uint64(self._seed % 2**64))

    def _deal_sorted(self, rows: pa.Table, last_keys: np.ndarray, dealt_ties: dict[int, int]) -> np.ndarray:
        """`dealt_ties` counts the rows so far of each key that a cut goes through."""
        keys = self._sort_keys(rows)
        splits = _places_among(last_keys, keys)
        for key, ties in self._ties.items():
            tied = np.flatnonzero(keys == key)
            if self._copy_keys is not None:
                draws = self._draws(rows.take(tied))
            else:
                # Steps with no factor in common with the rows' number reach every place once.
                step = next(at for at in count(round(0.618 * len(ties))) if math.gcd(at, len(ties)) == 1)
                draws = (np.arange(len(tied), dtype="u8") + dealt_ties[key] + self._seed % len(ties)) * step
                dealt_ties[key] += len(tied)
            places = ties.start + (draws % np.uint64(len(ties))).astype(np.int64)
            splits[tied] = np.cumsum(self._shares[:2]).searchsorted(places, side="right")
        return splits


def _places_among(cuts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`searchsorted` in two cuts, at a tenth of its cost."""
    return np.add(keys > cuts[0], keys > cuts[1], dtype=np.int8)


def _sorted(keys: pa.ChunkedArray, folder: Path) -> np.ndarray:
    with connect(folder) as engine, (folder / "keys").open("wb") as file:
        engine.register("log", pa.table({"key": keys}).to_reader())
        for batch in engine.sql("FROM log ORDER BY key").to_arrow_reader():
            file.write(batch["key"].to_numpy().data)
    return np.memmap(folder / "keys", np.int64, "r")


def _ties_at(ordered: np.ndarray, at: int) -> range:
    return range(int(ordered.searchsorted(ordered[at])), int(ordered.searchsorted(ordered[at], side="right")))


def cut_sorted(ordered: np.ndarray, shares: Shares, *, may_part_ties: bool) -> list[int]:
    """Where the first two splits end. Equal keys stay together, unless that leaves a split far too small."""
    total, held_out = len(ordered), shares[1] + shares[2]
    cuts = _cuts_between_keys(ordered, shares)
    if not may_part_ties:
        if cuts is None:
            raise DataError(
                "dataset.time has too few distinct values for a split by time, which keeps equal times "
                "together; give held-out rows as dataset.valid_path and dataset.test_path, or set "
                "dataset.split=auto"
            )
        return cuts
    least = np.ceil(np.multiply(shares, [_LEAST_TRAIN, _LEAST_HELD_OUT, _LEAST_HELD_OUT]))
    if cuts is not None and (np.diff([0, *cuts, total]) >= least).all():
        return cuts
    # Next best is that only the two held-out splits share a time.
    ties = _ties_at(ordered, shares[0] - 1)
    ends = [end for end in (ties.start, ties.stop) if least[0] <= end <= total - least[1:].sum()]
    first = min(ends, key=lambda end: abs(end - shares[0]), default=shares[0])
    valid = round((total - first) * shares[1] / held_out)
    return [first, first + int(np.clip(valid, least[1], total - first - least[2]))]


def _cuts_between_keys(ordered: np.ndarray, shares: Shares) -> list[int] | None:
    """The nearest to `shares` that part no equal keys, if there are enough keys."""

    def next_cut(cut: int) -> int:
        return _ties_at(ordered, cut).stop if cut < len(ordered) else cut

    cuts = [len(ordered)]
    for split in (2, 1):
        # Each split that is to have rows keeps a key of its own.
        least = next_cut(next_cut(0)) if split == 2 and shares[1] else next_cut(0)
        most = _ties_at(ordered, cuts[0] - 1).start if shares[split] else cuts[0]
        if least > most:
            return None
        wanted = min(max(sum(shares[:split]), least), most) if shares[split] else most
        ties = _ties_at(ordered, wanted - 1)
        around = (cut for cut in (ties.start, ties.stop) if cut >= least)
        cuts.insert(0, min(around, key=lambda cut: abs(cut - wanted)))
    return cuts[:2]


def partition_rows(
    parts: Mapping[str, pa.Table],
    sample: pa.Table,
    schema: Schema,
    config: SplitSettings,
    earlier: SeenRows,
    folder: Path,
    are_new: bool,
) -> tuple[Partition, SeenRows, list[str]]:
    """Also these rows' fingerprints, which hold what it takes to deal them alike again, and warnings."""
    if not are_new:
        return Partition(parts, schema, config, earlier, folder), earlier, []
    seen = SeenRows(has_copies=has_copies(parts["train"], sample, schema))
    partition = Partition(parts, schema, config, seen, folder)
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
        partition = Partition(parts, schema, config, seen, folder)
        seen = partition.fingerprints(schema)
    return partition, seen, warnings


def _repeats(
    partition: Partition, split: int, trained: SeenRows, is_this_run: bool, schema: Schema
) -> tuple[np.ndarray | None, int] | None:
    """If more rows were trained on than by chance: their fingerprints, if known, and their number."""
    overlap = Overlap(trained, schema)
    names = (ROW, *schema.targets, *([] if schema.time is None else [TIME]))
    for rows in partition.columns_of(split, *names) if len(trained.keys) else ():
        overlap.add(rows)
    if not overlap.share:
        return None

    def keys_of(position: int) -> np.ndarray:
        return np.concatenate([rows[ROW].to_numpy() for rows in partition.columns_of(position, ROW)])

    held = keys_of(split)
    if not (is_this_run or trained.is_complete):
        return None, round(overlap.share * len(held))
    # Whatever their labels: to keep the rows whose labels differ would push the scores below the truth.
    keys = held[np.isin(held, keys_of(TRAIN) if is_this_run else trained.keys[trained.counts[:, 1] > 0])]
    return keys, len(keys)
