"""Stream the rows of files of any format, parsing several pieces at once."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from recsys.data.errors import BadValueError, DataError
from recsys.data.prefetch import map_ahead
from recsys.data.readers.columnar import ColumnarFile
from recsys.data.readers.delimited import DelimitedFile
from recsys.data.readers.row_file import EmptyFileError, Findings, Part, RowFile
from recsys.data.readers.text import PACKED, JsonLinesFile, numbered, read_head
from recsys.data.schema import Schema
from recsys.data.sources.files import signatures
from recsys.data.sources.partitions import folder_values
from recsys.data.workers import Workers
from recsys.urls import Ranges, Url

Convert = Callable[[pa.Table], pa.Table]
Spread = Callable[..., Iterator[Any]]  # A `map`, which may work ahead.
Rows = TypeVar("Rows", bound=Sized)

_ARROW_STARTS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")  # A file, and a stream.
_FOOTER_BYTES = 1 << 16
# A reader that wanted only the first file may still be fetching the next ones' ends when another begins.
_ENDS_LOCKS = [threading.Lock() for _ in range(64)]
_OTHER_FORMATS = re.compile(r"\.(orc|avro|pkl|pickle|npy|npz|h5|sqlite|duckdb|7z|rar)")


def read_files(
    paths: Sequence[Path],
    schema: Schema,
    convert: Callable[[pa.Table], Rows],
    findings: Findings,
    *,
    require_label: bool = True,
    spread: Spread = map_ahead,
) -> Iterator[Rows]:
    """`convert` of each piece's rows, which have the schema's column names. None is empty."""
    with unchanged(paths):
        pieces = _pieces(paths, schema, findings, require_label=require_label)
        tables = filter(len, spread(lambda placed: _read_piece(convert, *placed), pieces))
        if (first := next(tables, None)) is None:
            raise no_rows(paths)
        yield first
        yield from tables


def read_part(file: RowFile, part: Part, convert: Convert) -> Iterator[pa.Table]:
    """As `read_files`, for one part of one of `located_files`."""
    read = partial(_read_piece, convert, file)
    try:
        yield from filter(len, map_ahead(read, file.pieces(part)))
    except DataError:
        # Only an error needs the lines before the part counted. Reading it again then names the right one.
        for piece in file.pieces(numbered(file.path, part)) if part.start and not file.typed else ():
            read(piece)
        raise


def _read_piece(convert: Callable[[pa.Table], Rows], file: RowFile, piece: Any) -> Rows:
    rows = file.table(piece)
    try:
        return convert(rows)
    except BadValueError as error:
        raise DataError(f"{file.place(piece, error.row)}: {error.cause}") from None
    except DataError as error:
        raise DataError(f"{file.path}: {error}") from None


@contextmanager
def unchanged(paths: Sequence[Path]) -> Iterator[None]:
    """Refuse files that change before the block ends."""
    before = signatures(paths)
    yield
    for path, earlier, now in zip(paths, before, signatures(paths), strict=True):
        if earlier != now:
            raise DataError(f"{path} changed while it was read; run again when it is complete, or on a copy")


def find_row(paths: Sequence[Path], schema: Schema, row: int) -> tuple[str, dict[str, Any]]:
    """The file and line, and the values, of the row that `read_files` gives at a position."""
    for file, piece in _pieces(paths, schema, Findings(), require_label=False):
        if row < len(rows := file.table(piece)):
            return file.place(piece, row), rows.slice(row, 1).to_pylist()[0]
        row -= len(rows)
    raise DataError(f"{paths[0]} changed while it was read; run again")


def _pieces(
    paths: Sequence[Path], schema: Schema, findings: Findings, *, require_label: bool
) -> Iterator[tuple[RowFile, Any]]:
    files = located_files(paths, schema, findings, require_label=require_label)
    return ((file, piece) for file in files for piece in file.pieces())


def located_files(
    paths: Sequence[Path], schema: Schema, findings: Findings, *, require_label: bool = True
) -> Iterator[RowFile]:
    """Those that are not empty, each ready to give the schema's columns."""

    @cache
    def all_names() -> set[frozenset[str]]:
        names = set()
        for file in open_files(paths, schema, Findings()) if paths[1:] else ():
            file.find_all_names()
            names.add(frozenset((*file.names, *folder_values(file.path))))
        return names

    for file in open_files(paths, schema, findings):
        file.locate(schema, require_label=require_label, elsewhere=all_names)
        yield file


def deal_parts(files: Sequence[RowFile], workers: Workers) -> tuple[list[tuple[RowFile, Part]], list[int]]:
    """The parts of `located_files`, and the rank that is to read each. The ranks also find them."""
    owners = workers.deal([file.path.stat().st_size for file in files])
    found = workers.map(lambda file: [*file.parts()], files, parts=len(files), owners=owners)
    parts = [(file, part) for file, its_parts in zip(files, found, strict=True) for part in its_parts]
    counts = Counter(file.path for file, _ in parts)
    return parts, workers.deal([file.path.stat().st_size / counts[file.path] for file, _ in parts])


def expected_bytes(files: Iterable[RowFile]) -> int:
    """About what they would take as plain text."""
    packed = {file.path: file.typed or file.path.name.lower().endswith(PACKED) for file in files}
    return sum(path.stat().st_size * (4 if is_packed else 1) for path, is_packed in packed.items())


def read_tables(
    tables: Iterable[pa.Table], schema: Schema, convert: Convert, max_rows: int
) -> Iterator[pa.Table]:
    """As `read_files`, on this thread. With no rows the columns are still checked, and the table is empty."""
    before = 0
    for rows in map(schema.select, tables):
        for start in range(0, max(len(rows), 1), max_rows):
            try:
                yield convert(rows.slice(start, min(max_rows, len(rows))))
            except BadValueError as error:
                raise BadValueError(before + start + error.row, error.cause) from None
        before += len(rows)


def open_files(paths: Sequence[Path], schema: Schema, findings: Findings) -> Iterator[RowFile]:
    """Those that are not empty. `schema` tells a header from the lines around it."""
    for path in map_ahead(_fetch_ends, paths) if paths[1:] and isinstance(paths[0], Url) else paths:
        with suppress(EmptyFileError):
            yield _open_file(path, schema, findings)


def _fetch_ends(url: Any) -> Path:
    """Its header and its footer, for which each file would otherwise wait in turn."""
    ends = [(0, 1), (max(url.stat().st_size - _FOOTER_BYTES, 0), _FOOTER_BYTES)]
    with _ENDS_LOCKS[hash(url) % len(_ENDS_LOCKS)]:
        Ranges(url, reads_ahead=False).prefetch(ends)
    return url


def _open_file(path: Path, schema: Schema, findings: Findings) -> RowFile:
    try:
        with path.open("rb") as stream:
            start = stream.read(8)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise DataError(f"{path} is a workbook; save it as CSV")
    if _OTHER_FORMATS.fullmatch(path.suffix.lower()):
        raise DataError(f"{path} is in a format that is not read; save it as Parquet or CSV")
    is_parquet = start.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet"
    if is_parquet or start.startswith(_ARROW_STARTS) or path.suffix.lower() in (".arrow", ".feather"):
        return ColumnarFile(path, findings, is_parquet=is_parquet)
    head = read_head(path, schema.form.text_encoding)
    is_json = {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes[-2:]}
    is_json_like = "".join(head).lstrip().startswith('{"')
    if is_json or is_json_like:
        return JsonLinesFile(path, schema.form.text_encoding, findings)
    return DelimitedFile(path, head, schema, findings)


def no_rows(paths: Sequence[Path]) -> DataError:
    return EmptyFileError(f"{paths[0]} has no rows" + (", nor have the files after it" if paths[1:] else ""))
