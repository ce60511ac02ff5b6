"""Parquet and Arrow, with the column types that they store."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from recsys.config.columns import MAX_BAG_IDS
from recsys.data.arrays import is_coded_text, is_list, plain, text_bytes, text_offsets
from recsys.data.errors import DataError
from recsys.data.readers.row_file import WHOLE, Findings, Part, RowFile, open_input
from recsys.urls import Ranges, Url

_PIECE_ROWS = 32_768
_PIECE_BYTES = 1 << 25
_PART_ROWS, _MOST_PARTS = 1 << 18, 256
# A file may expand to this many bytes, and this many more for each that it has.
_FREE_BYTES, _MAX_EXPANSION = 1 << 27, 10_000

Piece = tuple[int, list[pa.RecordBatch]]  # The number of its first row, and the rows.


class ColumnarFile(RowFile[Piece]):
    typed = True

    def __init__(self, path: Path, findings: Findings, *, is_parquet: bool) -> None:
        self.path, self._is_parquet = path, is_parquet
        with self._open() as file:
            super().__init__(path, (file.schema_arrow if is_parquet else file.schema).names, findings)
            groups = range(file.num_row_groups if is_parquet else 0)
            self._group_rows = [file.metadata.row_group(index).num_rows for index in groups]

    def parts(self) -> Iterator[Part]:
        start, first_row, rows, most = 0, 1, 0, max(_PART_ROWS, sum(self._group_rows) // _MOST_PARTS)
        for index, group_rows in enumerate(self._group_rows):
            if rows >= most:
                yield Part(start, index, first_row)
                start, first_row, rows = index, first_row + rows, 0
            rows += group_rows
        yield Part(start, None, first_row)

    def pieces(self, part: Part = WHOLE) -> Iterator[Piece]:
        first_row, room = part.first, _FREE_BYTES + _MAX_EXPANSION * self.path.stat().st_size
        columns = [self.names[at] for at in self.positions.values()]
        for batches, size in _in_pieces(self._batches(columns, part)):
            rows, room = sum(map(len, batches)), room - size
            if room < 0 or size > rows * _PIECE_BYTES:
                raise self._too_large(first_row)
            yield first_row, batches
            first_row += rows

    def place(self, piece: Piece, row: int) -> str:
        return f"{self.path}, row {piece[0] + row}"

    def _columns(self, piece: Piece) -> list[pa.ChunkedArray]:
        """Ids that are stored as dictionaries of text stay so."""
        columns, ids = [], set(self.schema.categorical)
        for name, *parts in zip(self.positions, *(batch.columns for batch in piece[1]), strict=True):
            with self._reading(f", column {name!r},"):
                is_coded = (
                    name in ids and is_coded_text(parts[0].type) and len({part.type for part in parts}) == 1
                )
                columns.append(column := pa.chunked_array(parts if is_coded else list(map(plain, parts))))
                # Parquet's reader passes on any bytes as text, and any place in a dictionary.
                texts = map(text_bytes, column.chunks) if column.type == pa.string() else ()
                column.validate(full=is_coded or is_list(column.type) or not all(map(bytes.isascii, texts)))
        return columns

    def _batches(self, columns: list[str], part: Part) -> Iterator[tuple[pa.RecordBatch, int]]:
        """With their bytes at most, once decoded. Any piece's worth of rows from one is small enough."""
        with self._open() as file:
            if self._is_parquet:
                batches = self._parquet_batches(file, columns, part)
            else:
                is_stream = isinstance(file, pa.RecordBatchReader)
                batches = file if is_stream else map(file.get_batch, range(file.num_record_batches))
            for batch in (whole.select(columns) for whole in batches):
                batch.validate(full=not self._is_parquet)  # Arrow's own files are taken as they are stored.
                size = sum(map(_decoded_bytes, batch.columns))
                if (rows := _rows_within(size, len(batch))) == _PIECE_ROWS:
                    yield batch, size  # Rows this short are left for other threads to decode.
                else:
                    for cut in (_decoded(batch[at : at + rows]) for at in range(0, len(batch), rows)):
                        yield cut, sum(map(_decoded_bytes, cut.columns))

    def _parquet_batches(self, file: Any, columns: list[str], part: Part) -> Iterator[pa.RecordBatch]:
        """The sizes in the footer leave out how often a dictionary's values, or a list's, are repeated."""
        first_row, paths = (
            part.first,
            [file.schema.column(at).path for at in range(file.metadata.num_columns)],
        )
        wanted = set(columns)
        leaves = [at for at, path in enumerate(paths) if path in wanted or path.split(".")[0] in wanted]
        texts = {field.name for field in file.schema_arrow if field.type in (pa.string(), pa.large_string())}

        def can_stay_coded(chunk: Any) -> bool:
            return chunk.path_in_schema in texts and not any("DELTA" in name for name in chunk.encodings)

        for index in range(file.num_row_groups)[part.start : part.stop]:
            # Reading no rows raises for a damaged footer, where asking for its columns aborts the process.
            next(file.reader.iter_batches(0, [index], leaves, use_threads=False), None)
            group = file.metadata.row_group(index)
            chunks = {at: group.column(at) for at in leaves}
            if isinstance(self.path, Url):
                Ranges(self.path, reads_ahead=False).prefetch(map(_range_of, chunks.values()))
            size = sum(
                chunk.total_uncompressed_size + chunk.num_values * max(file.schema.column(at).length, 8)
                for at, chunk in chunks.items()
            )
            # Each list takes a byte at least, however well its items pack.
            if size > max(group.num_rows, 1) * _PIECE_BYTES or any(
                chunk.num_values > group.num_rows + chunk.total_uncompressed_size * MAX_BAG_IDS
                for chunk in chunks.values()
            ):
                raise self._too_large(first_row)
            # No value is longer than its column is in the file.
            unbounded = {
                at: chunk
                for at, chunk in chunks.items()
                if chunk.physical_type == "BYTE_ARRAY"
                and chunk.num_values * chunk.total_uncompressed_size > _PIECE_BYTES
            }
            if unbounded and size <= _PIECE_BYTES and all(map(can_stay_coded, unbounded.values())):
                # A small group is read whole as dictionaries, and the caller decodes as much as fits.
                with self._open(metadata=file.metadata, read_dictionary=list(unbounded)) as coded:
                    yield from coded.iter_batches(group.num_rows, [index], columns)
            else:
                size += self._text_bytes(file.metadata, index, unbounded) if unbounded else 0
                yield from file.iter_batches(_rows_within(size, group.num_rows), [index], columns)
            first_row += group.num_rows

    def _text_bytes(self, metadata: Any, group: int, chunks: dict[int, Any]) -> int:
        """At most. One row, read as a dictionary, brings the whole dictionary with it."""
        coded = [at for at, chunk in chunks.items() if chunk.has_dictionary_page]
        with self._open(metadata=metadata, read_dictionary=coded) as file:
            first = next(file.reader.iter_batches(1, [group], list(chunks), use_threads=False), None)
        longest = [] if first is None else map(_longest, first.columns)
        return sum(chunk.num_values * size for chunk, size in zip(chunks.values(), longest, strict=False))

    def _too_large(self, row: int) -> DataError:
        return DataError(
            f"{self.path}, from row {row}: the values expand beyond the limit of {_PIECE_BYTES:,} bytes in "
            f"a row, {MAX_BAG_IDS:,} items in a list, or {_MAX_EXPANSION:,} times the file's size; leave "
            "the column with such long values out, with dataset.ignore"
        )

    @contextmanager
    def _open(self, **options: Any) -> Iterator[Any]:
        with self._reading(), open_input(self.path, reads_ahead=not self._is_parquet) as stream:
            if self._is_parquet:
                # Buffered reads keep a large row group from being loaded whole.
                yield pa.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, **options)
            else:
                is_file = stream.read(6) == b"ARROW1"
                stream.seek(0)
                yield pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)

    @contextmanager
    def _reading(self, part: str = "") -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, MemoryError, pa.ArrowException) as error:
            raise DataError(f"{self.path}{part} cannot be read: {error}") from error


def _range_of(chunk: Any) -> tuple[int, int]:
    return chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size


def _in_pieces(batches: Iterable[tuple[pa.RecordBatch, int]]) -> Iterator[tuple[list[pa.RecordBatch], int]]:
    """With their bytes. They do not depend on the writer's batches, as the first decides the roles."""
    waiting, rows, size = [], 0, 0
    for batch, batch_size in batches:
        row_size = batch_size // len(batch)
        while len(batch):
            part, batch = batch[: _PIECE_ROWS - rows], batch[_PIECE_ROWS - rows :]
            waiting.append(part)
            rows, size = rows + len(part), size + row_size * len(part)
            if rows == _PIECE_ROWS or size >= _PIECE_BYTES:
                yield waiting, size
                waiting, rows, size = [], 0, 0
    if waiting:
        yield waiting, size


def _decoded(batch: pa.RecordBatch) -> pa.RecordBatch:
    return pa.record_batch([plain(column) for column in batch.columns], batch.schema.names)


def _rows_within(size: int, rows: int) -> int:
    """How many of `rows` make a piece, if all of them take `size` bytes."""
    return min(max(_PIECE_BYTES * rows // max(size, 1), 1), _PIECE_ROWS)


def _decoded_bytes(column: pa.Array) -> int:
    """At most, and with eight for the hash that each value becomes."""
    if is_list(column.type):
        return _decoded_bytes(column.flatten())
    size = len(column) * _longest(column) if pa.types.is_dictionary(column.type) else column.nbytes
    return max(size, 8 * len(column))


def _longest(column: pa.Array) -> int:
    """The bytes of the longest text in a column, or in its dictionary."""
    while is_list(column.type):
        column = column.values
    values = plain(column.dictionary if pa.types.is_dictionary(column.type) else column)
    if values.type == pa.string() and len(values):
        return int(np.diff(text_offsets(values)).max())
    is_text = values.type in (pa.binary(), pa.large_binary())
    return pc.max(pc.binary_length(values)).as_py() or 0 if is_text else 8
