"""What the readers of all formats have in common, and the plainest of them: Parquet and Arrow."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa
import pyarrow.parquet

from recsys.data.errors import DataError
from recsys.data.schema import MAX_COLUMNS, Schema, listed

Piece = TypeVar("Piece")
_PIECE_ROWS = 32_768


class RowFile(ABC, Generic[Piece]):
    """An opened file, read in pieces of neighbouring rows, which any thread may parse.

    Attributes:
        names: The columns, as the file spells them.
        names_place: The file, and the line if one gives the names.
        typed: Whether columns have types of their own. Otherwise every value is text.
        positions: The columns to read, set by `locate`: their names in a schema, and places in `names`.
    """

    typed = False

    def __init__(self, path: Path, names: Sequence[str], names_line: int | None = None) -> None:
        self.path, self.names = path, names
        self.names_place = f"{path}, line {names_line}" if names_line else str(path)
        self.positions: dict[str, int] = {}
        if len(names) > MAX_COLUMNS:
            raise DataError(f"{self.names_place}: {len(names):,} columns; the limit is {MAX_COLUMNS:,}")

    def locate(self, schema: Schema, *, require_label: bool = True) -> None:
        try:
            self.positions = schema.find_columns(self.names)
        except DataError as error:
            raise DataError(f"{self.names_place}: {error}") from None
        if require_label and schema.label not in self.positions:
            raise DataError(
                f"{self.names_place}: no label column {schema.label!r}, which training needs; "
                f"the columns are {listed(self.names)}"
            )

    @abstractmethod
    def pieces(self) -> Iterator[Piece]: ...

    @abstractmethod
    def table(self, piece: Piece) -> pa.Table: ...

    @abstractmethod
    def place(self, piece: Piece, row: int) -> str:
        """File and line of a row of `table(piece)`, counted from 0."""


class ColumnarFile(RowFile[tuple[int, pa.Table]]):
    """A piece is the number of its first row, and the rows."""

    typed = True

    def __init__(self, path: Path, *, is_parquet: bool) -> None:
        self.path, self._is_parquet = path, is_parquet
        with self._open() as file:
            super().__init__(path, (file.schema_arrow if is_parquet else file.schema).names)

    def pieces(self) -> Iterator[tuple[int, pa.Table]]:
        first_row = 1
        for rows in _in_pieces(self._batches([self.names[at] for at in self.positions.values()])):
            yield first_row, rows
            first_row += len(rows)

    def table(self, piece: tuple[int, pa.Table]) -> pa.Table:
        return piece[1].rename_columns(list(self.positions))

    def place(self, piece: tuple[int, pa.Table], row: int) -> str:
        return f"{self.path}, row {piece[0] + row}"

    def _batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            if self._is_parquet:
                batches = file.iter_batches(_PIECE_ROWS, columns=columns)
            else:
                is_stream = isinstance(file, pa.RecordBatchReader)
                batches = file if is_stream else map(file.get_batch, range(file.num_record_batches))
            yield from (batch.select(columns) for batch in batches)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with pa.OSFile(str(self.path)) as stream:
                if self._is_parquet:
                    # Buffered reads keep a large row group from being loaded whole.
                    yield pa.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
                else:
                    is_file = stream.read(6) == b"ARROW1"
                    stream.seek(0)
                    yield pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{self.path} cannot be read: {error}") from error


def _in_pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """The same pieces whatever batches the writer chose, as the first one decides the columns' roles."""
    waiting: list[pa.RecordBatch] = []
    for batch in batches:
        rows = pa.Table.from_batches([*waiting, batch])
        while len(rows) >= _PIECE_ROWS:
            yield rows[:_PIECE_ROWS]
            rows = rows[_PIECE_ROWS:]
        waiting = rows.to_batches()
    if waiting:
        yield pa.Table.from_batches(waiting)
