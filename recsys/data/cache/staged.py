"""Parsed rows in mapped files, which may lie on the disks of several ranks."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.arrays import sample_rows, sample_step
from recsys.data.cache.copies import COPY_KEY, copy_keys
from recsys.data.entries import map_table, write_tables
from recsys.data.parse.fingerprints import ROW
from recsys.data.parse.rows import TIME, WEIGHT, where_column
from recsys.data.schema import Schema
from recsys.data.workers import Workers

Draw = Callable[[np.ndarray | None], pa.Table]  # As `sample_rows`, of one log.


class StagedFile(NamedTuple):
    """`source` is a file on the disk of the rank `owner`, or else the rows themselves."""

    source: Any
    rows: int
    size: int
    owner: int = 0

    @classmethod
    def at(cls, path: Path, rows: int) -> "StagedFile":
        return cls(path, rows, rows and path.stat().st_size)

    def table(self) -> pa.Table:
        return self.source if isinstance(self.source, pa.Table) else map_table(self.source)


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

    @cached_property
    def mapped(self) -> pa.Table:
        return self.table()

    def map(self, function: Callable[[Any], Any], items: Iterable[Any], workers: Workers) -> Iterator[Any]:
        """With an item for each file, where that file is."""
        owners = [file.owner for file in self.files]
        return workers.map(function, items, parts=len(owners), size=self.size, owners=owners)


def with_foreign_rows(parts: Sequence[StagedRows], workers: Workers) -> Iterator[StagedRows]:
    """Each with the rows that its owner lacks. Those are few, since a rank's files are neighbours."""
    foreign = {
        (number, at): part.cut(max(start, 0), stop - max(start, 0))
        for number, part in enumerate(parts)
        for at, (start, stop) in enumerate(pairwise(part.bounds))
        if part.files[at].owner != part.owner
    }
    owners = [piece.owner for piece in foreign.values()]
    tables = workers.map(StagedRows.table, foreign.values(), parts=len(owners), size=0, owners=owners)
    fetched = dict(zip(foreign, tables, strict=True))
    for number, part in enumerate(parts):
        files = [
            file._replace(source=fetched.get((number, at), file.source)) for at, file in enumerate(part.files)
        ]
        first = 0 if (number, 0) in fetched else part.bounds[0]
        yield replace(part, files=files, bounds=[first, *part.bounds[1:]])


def sampler(rows: StagedRows, workers: Workers) -> Draw:
    """The workers draw the rows, since that maps nearly every page of the files."""
    size = sum(rows.map(lambda file: file.table().nbytes, rows.files, workers))

    def draw(among: np.ndarray | None) -> pa.Table:
        step = sample_step(rows.rows, size, among)
        masks = (None if among is None else among[start:stop] for start, stop in pairwise(rows.bounds))
        tasks = zip(rows.files, masks, rows.bounds, strict=False)
        pieces = rows.map(lambda task: sample_rows(task[0].table(), task[1], task[2], step), tasks, workers)
        return pa.concat_tables(pieces).combine_chunks()

    return draw


def for_the_leader(
    rows: StagedRows, sample: pa.Table, schema: Schema, path: Path, workers: Workers
) -> pa.Table:
    """Mapped. From other ranks come only the columns that the split and the events' join read."""
    if workers.ranks == 1:
        return rows.mapped
    wanted = {ROW, TIME, WEIGHT, *schema.targets, *(table.key for table in schema.side_tables)}
    wanted.update(*(timeline.by for timeline in schema.timelines))
    for history in schema.histories:
        wanted.update([history.of, *history.outcomes, where_column(history.where or "")])
    keys_of = copy_keys(sample, schema)

    def narrowed(file: StagedFile) -> pa.Table:
        table = file.table()
        names = [name for name in table.column_names if name in wanted]
        return table.select(names).append_column(COPY_KEY, pa.array(keys_of(table)))

    write_tables(rows.map(narrowed, rows.files, workers), path)
    return map_table(path)
