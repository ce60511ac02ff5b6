"""Rows that are spread over the workers' disks: a pass over them, a shuffle by hash, and a copy for all."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.entries import adopt_entry, map_table, read_entry, write_tables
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


def shuffle(paths: Sequence[Path], owners: Sequence[int], column: str, workers: Workers) -> list[list[Path]]:
    """For each rank, a file in the place of each of `paths`, with the rows whose hash in `column` it has."""
    if (ranks := workers.ranks) == 1:
        return [list(paths)]
    cut = list(workers.map(partial(_cut, column, ranks), paths, parts=len(paths), owners=owners))
    # Rank by rank in a ring, so that the ranks do not all send to the same one at once.
    workers.copy(
        Copy(pieces[(owner + step) % ranks], owner, (owner + step) % ranks)
        for step in range(1, ranks)
        for pieces, owner in zip(cut, owners, strict=True)
    )
    return list(map(list, zip(*cut, strict=True)))


def _cut(column: str, ranks: int, path: Path) -> list[Path]:
    rows, pieces = map_table(path), [path.with_name(f"{path.name}-{rank}") for rank in range(ranks)]
    receivers = hash_ranks(rows[column].to_numpy(), ranks)
    for rank, piece in enumerate(pieces):
        write_tables([rows.filter(receivers == rank)], piece)
    path.unlink()
    return pieces
