"""Parquet, with the column types that it stores."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from recsys.data.errors import DataError

_PIECE_ROWS = 32_768


class ParquetFile:
    typed = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self.names_place = str(path)
        with self._open() as file:
            self.names: Sequence[str] = file.schema_arrow.names

    def pieces(self, positions: Mapping[str, int]) -> Iterator["_Rows"]:
        stored, first_row = [self.names[at] for at in positions.values()], 1
        with self._open() as file:
            for batch in file.iter_batches(_PIECE_ROWS, columns=stored):
                yield _Rows(self._path, first_row, pa.table(batch.select(stored).columns, list(positions)))
                first_row += len(batch)

    @contextmanager
    def _open(self) -> Iterator["pa.parquet.ParquetFile"]:
        try:
            # Buffered reads keep a large row group from being loaded whole.
            with pa.parquet.ParquetFile(self._path, pre_buffer=False, buffer_size=1 << 20) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{self._path} cannot be read: {error}") from error


@dataclass(frozen=True)
class _Rows:
    path: Path
    first_row: int
    rows: pa.Table

    def table(self) -> pa.Table:
        return self.rows

    def place(self, row: int) -> str:
        return f"{self.path}, row {self.first_row + row}"
