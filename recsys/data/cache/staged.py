"""Parsed rows in mapped files, which may lie on the disks of several ranks."""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.arrays import Among, Draw, sample_rows, sample_step
from recsys.data.entries import map_table, write_tables
from recsys.data.workers import Copy, Workers


class StagedFile(NamedTuple):
    """On the disk of the rank `owner`."""

    path: Path
    rows: int
    size: int
    owner: int = 0

    @classmethod
    def at(cls, path: Path, rows: int) -> "StagedFile":
        return cls(path, rows, rows and path.stat().st_size)

    def table(self) -> pa.Table:
        return map_table(self.path)


@dataclass(frozen=True)
class StagedRows:
    """Parsed rows, as the files that hold them, so that another process can be given some of them.

    Attributes:
        bounds: Where each file's rows begin, and where the last one's end, counted from the first row here.
    """

    files: Sequence[StagedFile]
    bounds: Sequence[int]
    rows: int

    @classmethod
    def of(cls, files: Iterable[StagedFile], owners: Iterable[int]) -> "StagedRows":
        kept = [file._replace(owner=owner) for file, owner in zip(files, owners, strict=True) if file.rows]
        return cls(kept, bounds := [0, *accumulate(file.rows for file in kept)], bounds[-1])

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def owner(self) -> int:
        """The rank that has the middle row."""
        return self.files[bisect_right(self.bounds, self.rows // 2) - 1].owner

    def cut(self, start: int, rows: int) -> "StagedRows":
        rows = min(rows, self.rows - start)
        first, last = bisect_right(self.bounds, start) - 1, bisect_left(self.bounds, start + rows)
        return StagedRows(self.files[first:last], [at - start for at in self.bounds[first : last + 1]], rows)

    def table(self) -> pa.Table:
        return pa.concat_tables(file.table() for file in self.files).slice(-self.bounds[0], self.rows)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any], workers: Workers) -> Iterator[Any]:
        """With an item for each file, where that file is."""
        owners = [file.owner for file in self.files]
        return workers.map(function, items, parts=len(owners), size=self.size, owners=owners)

    def map_tables(self, function: Callable[[pa.Table], Any], workers: Workers) -> Iterator[Any]:
        """With the rows of each file."""
        return self.map(lambda file: function(file.table()), self.files, workers)

    def map_column(self, name: str, workers: Workers, function: Callable[[np.ndarray], Any]) -> Iterator[Any]:
        return self.map_tables(lambda rows: function(rows[name].to_numpy()), workers)


def with_foreign_rows(parts: Sequence[StagedRows], workers: Workers) -> Iterator[StagedRows]:
    """Each with a copy of the rows that its owner lacks: few, since a rank's files are neighbours."""
    foreign = {
        (number, at): (part.cut(max(start, 0), stop - max(start, 0)), workers.folder / secrets.token_hex(8))
        for number, part in enumerate(parts)
        for at, (start, stop) in enumerate(pairwise(part.bounds))
        if part.files[at].owner != part.owner
    }
    owners = [rows.owner for rows, _ in foreign.values()]
    list(workers.map(_write, foreign.values(), parts=len(owners), owners=owners))
    workers.copy(Copy(path, rows.owner, parts[number].owner) for (number, _), (rows, path) in foreign.items())
    for number, part in enumerate(parts):
        files = [
            file._replace(path=foreign[number, at][1]) if (number, at) in foreign else file
            for at, file in enumerate(part.files)
        ]
        first = 0 if (number, 0) in foreign else part.bounds[0]
        yield replace(part, files=files, bounds=[first, *part.bounds[1:]])


def _write(task: tuple[StagedRows, Path]) -> None:
    write_tables([task[0].table()], task[1])


def sampler(rows: StagedRows, workers: Workers) -> Draw:
    """The workers draw the rows, since that maps nearly every page of the files."""
    size = sum(rows.map_tables(lambda table: table.nbytes, workers))

    def draw(among: Among | None) -> pa.Table:
        marked = sum(rows.map_tables(lambda table: among(table).sum(), workers)) if among else rows.rows
        step = sample_step(rows.rows, size, marked / rows.rows)

        def sample(task: tuple[StagedFile, int]) -> pa.Table:
            return sample_rows(table := task[0].table(), among(table) if among else None, task[1], step)

        return pa.concat_tables(
            rows.map(sample, zip(rows.files, rows.bounds, strict=False), workers)
        ).combine_chunks()

    return draw
