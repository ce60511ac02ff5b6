"""Rows that are spread over the workers' disks: a pass over them, a shuffle by hash, and a copy for all."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.entries import adopt_entry, read_entry, write_tables
from recsys.data.prefetch import Result
from recsys.data.workers import OTHERS, Copy, Workers

Each = Callable[[Callable[[Any], Any]], Iterable[Any]]  # Maps a function over some pieces, wherever they are.


def each_of(pieces: Iterable[Any], function: Callable[[Any], Result]) -> Iterator[Result]:
    """`Each`, for pieces in memory."""
    return map(function, pieces)


class Chunk(NamedTuple):
    """Parsed rows, and the split of each: 0 for training, 1 for validation and 2 for testing."""

    table: pa.Table
    splits: np.ndarray


@dataclass(frozen=True)
class Chunks:
    """A log in parts. To call a part on the rank that owns it gives its chunks, of which none is empty."""

    parts: Sequence[Callable[[], Iterable[Chunk]]]
    owners: Sequence[int]
    workers: Workers

    def map(self, function: Callable[[Chunk], Result]) -> Iterator[Result]:
        return chain.from_iterable(self.map_parts(lambda chunks: list(map(function, chunks))))

    def map_tables(self, function: Callable[[pa.Table], Result]) -> Iterator[Result]:
        return self.map(lambda chunk: function(chunk.table))

    def map_parts(self, function: Callable[..., Result], *arguments: Iterable[Any]) -> Iterator[Result]:
        """`function` takes a part's chunks, and an item of each of `arguments`."""
        tasks = zip(self.parts, *arguments, strict=True)
        return self.workers.map(
            lambda task: function(task[0](), *task[1:]), tasks, parts=len(self.parts), owners=self.owners
        )


def send_entry(entry: Path, target: Path, workers: Workers) -> None:
    """Have every rank's cache hold rank 0's `entry` as `target`."""
    if not all(workers.on_each_rank(lambda _: bool(read_entry(target, rebuildable=True)))):
        copy = shutil.copytree(entry, workers.folder / entry.name)
        workers.copy(Copy(file, 0, OTHERS) for file in copy.iterdir())
        workers.on_each_rank(lambda _: adopt_entry(target, copy))


def hash_ranks(hashes: np.ndarray, ranks: int) -> np.ndarray:
    """Each rank has one range of them, so what the ranks sort is sorted once it is put end to end."""
    return (hashes >> np.uint64(32)) * np.uint64(ranks) >> np.uint64(32)


def write_by_rank(tables: Iterable[pa.Table], path: Path, column: str, ranks: int) -> None:
    """A file for each rank, with the rows whose hash in `column` it has, for `shuffle` to send there."""

    def cut(rows: pa.Table) -> list[pa.Table]:
        receivers = hash_ranks(rows[column].to_numpy(), ranks).astype(np.uint16)  # For a radix sort.
        rows, ends = rows.take(receivers.argsort(kind="stable")), np.bincount(receivers, minlength=ranks)
        return [rows[start:stop] for start, stop in pairwise([0, *ends.cumsum()])]

    shares = [tables] if ranks == 1 else zip(*map(cut, tables), strict=True)
    for rank, share in enumerate(shares):
        write_tables(share, _piece(path, rank))


def shuffle(paths: Sequence[Path], owners: Sequence[int], workers: Workers) -> list[list[Path]]:
    """For each rank, its file of each of the `paths` that `write_by_rank` was given."""
    ranks = workers.ranks
    # Rank by rank in a ring, so that the ranks do not all send to the same one at once.
    workers.copy(
        Copy(_piece(path, (owner + step) % ranks), owner, (owner + step) % ranks)
        for step in range(1, ranks)
        for path, owner in zip(paths, owners, strict=True)
    )
    return [[_piece(path, rank) for path in paths] for rank in range(ranks)]


def _piece(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.name}-{rank}")
