"""A text file, compressed or not, as blocks of whole lines, and JSON Lines as columns of text."""

import codecs
import io
import json
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import pyarrow as pa

from recsys.data.errors import BadValueError, DataError
from recsys.data.readers.row_file import WHOLE, EmptyFileError, Findings, Part, RowFile, open_input, renamed
from recsys.data.schema import check_column_count, name_key
from recsys.data.sources.files import may_hold_rows

MAX_LINE_BYTES = 1 << 22
_BLOCK_CHARACTERS = 1 << 22
_PART_BYTES, _MOST_PARTS = 1 << 25, 256
HEAD_LINES = 50
_CRITEO_MEMBERS = ("dac_sample.txt", "train.txt")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
PACKED = (*_CODECS, ".tar", ".tgz", ".tbz2", ".txz", ".xz", ".zip")
# A zip archive that is encrypted, or packed by a method that Python lacks, is a `RuntimeError`.
_READ_ERRORS = (
    OSError,
    RuntimeError,
    EOFError,
    tarfile.TarError,
    zipfile.BadZipFile,
    lzma.LZMAError,
    zlib.error,
)
_CONSTANTS = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
# Numbers stay text. Arrow's reader rounds long ids, and refuses a column that has both 7 and "7".
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_CONSTANTS.get)

# Whether some lines may end in a quoted field, given whether those before them did.
EndsInQuotes = Callable[[str, bool], bool]


@dataclass(frozen=True)
class Block:
    """UTF-8 lines that each end in a line feed. `first_line` counts from 1."""

    path: Path
    first_line: int
    data: bytes
    is_last: bool = False

    def lines(self) -> list[str]:
        return [f"{line}\n" for line in self.data.decode().split("\n")[:-1]]


def read_head(path: Path, encoding: str) -> list[str]:
    """The first lines, from which to work out the layout."""
    with _open_text(path, encoding) as text:
        lines = [text.readline(MAX_LINE_BYTES + 1)]
        while len(lines) < HEAD_LINES and len(lines[-1]) <= MAX_LINE_BYTES:
            lines.append(text.readline(MAX_LINE_BYTES + 1))
    return _checked_block(path, encoding, 1, "".join(lines))[0].lines() if lines[0] else []


def _never(lines: str, before: bool) -> bool:
    return False


def text_parts(
    path: Path, encoding: str, quote: str = "", ends_in_quotes: EndsInQuotes = _never
) -> Iterator[Part]:
    """Only plain UTF-8 is divided. A part ends where a block could."""
    start, size = 0, path.stat().st_size
    step = max(_PART_BYTES, size // _MOST_PARTS)
    if codecs.lookup(encoding).name == "utf-8" and not path.name.lower().endswith(PACKED):
        with _reading(path, encoding), path.open("rb") as file:
            while start + 1.5 * step < size:
                file.seek(max(start + step - _BLOCK_CHARACTERS, start))
                data = file.read(start + step - file.tell())
                before = (data if quote and quote.encode() in data else data[-100:]).decode(errors="replace")
                rows = _to_end_of_row(
                    before, lambda most: file.readline(most).decode(errors="replace"), ends_in_quotes
                )
                if not rows.endswith("\n") or file.tell() + step / 2 > size:
                    break
                yield Part(start, start := file.tell())
    yield Part(start)


def numbered(path: Path, part: Part) -> Part:
    """A part of `text_parts`, with the number of its first line."""
    with _open_text(path, "utf-8", Part(0, part.start)) as text:
        lines = sum(block.count("\n") for block in iter(lambda: text.read(_BLOCK_CHARACTERS), ""))
    return part._replace(first=lines + 1)


def read_blocks(
    path: Path, encoding: str, part: Part, *, skipped_lines: int = 0, ends_in_quotes: EndsInQuotes = _never
) -> Iterator[Block]:
    """A block does not end in a quoted field, which may hold line breaks. Only a file's start is skipped."""
    skipped_lines *= part.start == 0
    with _open_text(path, encoding, part) as text:
        for _ in range(skipped_lines):
            text.readline()
        line, start = part.first + skipped_lines, text.read(_BLOCK_CHARACTERS)
        while start:
            rows = _to_end_of_row(start, text.readline, ends_in_quotes)
            block, lines = _checked_block(path, encoding, line, rows)
            start = text.read(_BLOCK_CHARACTERS)
            yield replace(block, is_last=not start and part.stop is None)
            line += lines


def _to_end_of_row(start: str, readline: Callable[[int], str], ends_in_quotes: EndsInQuotes) -> str:
    parts, room = [start + readline(MAX_LINE_BYTES + 1)], MAX_LINE_BYTES
    in_quotes = ends_in_quotes(parts[0], False)
    while in_quotes and room > 0 and (more := readline(MAX_LINE_BYTES + 1)):
        parts.append(more)
        in_quotes, room = ends_in_quotes(more, True), room - len(more)
    return "".join(parts)


def _checked_block(path: Path, encoding: str, first_line: int, text: str) -> tuple[Block, int]:
    """The block, and the number of lines in it."""
    try:
        data = (text if text.endswith("\n") else f"{text}\n").encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise _not_text(f"{path}, line {line}", encoding) from None
    start = 0
    while len(data) - start > MAX_LINE_BYTES:
        if (end := data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)) < 0:
            line = first_line + data.count(b"\n", 0, start)
            raise DataError(f"{path}, line {line}: longer than {MAX_LINE_BYTES:,} bytes")
        start = end + 1
    return Block(path, first_line, data), int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


@contextmanager
def _open_text(path: Path, encoding: str, part: Part = WHOLE) -> Iterator[IO[str]]:
    with _reading(path, encoding), _open_bytes(path, part) as stream:
        # Bad bytes are let through to where their line is known.
        decoder = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" and not part.start else encoding
        yield io.TextIOWrapper(stream, encoding=decoder, errors="surrogateescape")


@contextmanager
def _reading(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise _not_text(str(path), encoding) from None
    except _READ_ERRORS as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def _not_text(place: str, encoding: str) -> DataError:
    return DataError(
        f"{place}: not {encoding.upper()} text; name its encoding in dataset.text_encoding, such as latin-1 "
        f"or utf-16, or, if it is compressed, end its name in {', '.join(_CODECS)}, .xz or .zip"
    )


@contextmanager
def _open_bytes(path: Path, part: Part) -> Iterator[IO[bytes]]:
    name = path.name.lower()
    if part.start or part.stop:
        with open_input(path) as file:
            yield file.get_stream(part.start, (part.stop or file.size()) - part.start)
    elif name.endswith((".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")):
        with path.open("rb") as packed, tarfile.open(fileobj=packed) as tar:
            # Listing a compressed archive unpacks it all, so Criteo's rows are taken on sight.
            member = next((member.name for member in tar if _is_criteo(member.name)), None)
            files = (entry for entry in tar if entry.isfile())
            member = member or _rows_member(path, [entry.name for entry in files])
            yield tar.extractfile(next(entry for entry in tar if entry.name == member)) or io.BytesIO()
    elif name.endswith((".tar.zst", ".tar.lz4")):
        raise DataError(f"{path} is a kind of archive that is not read; unpack it and give the folder")
    elif name.endswith(".zip"):
        with path.open("rb") as packed, zipfile.ZipFile(packed) as archive:
            yield archive.open(_rows_member(path, [n for n in archive.namelist() if not n.endswith("/")]))
    elif name.endswith(".xz"):
        with path.open("rb") as packed, lzma.open(packed) as unpacked:
            yield unpacked  # type: ignore[misc]
    else:
        with pa.input_stream(open_input(path), compression=_CODECS.get(path.suffix.lower())) as stream:
            yield stream


def _is_criteo(member: str) -> bool:
    return PurePosixPath(member).name in _CRITEO_MEMBERS


def _rows_member(path: Path, members: Sequence[str]) -> str:
    files = list(filter(_is_criteo, members)) or [name for name in members if may_hold_rows(Path(name))]
    if len(files) != 1:
        raise DataError(f"{path} holds {len(files)} data files, not one; unpack it and give the folder")
    return files[0]


class JsonLinesFile(RowFile[Block]):
    """At first the columns are the keys of the first block. A key that a line lacks is a missing value."""

    def __init__(self, path: Path, encoding: str, findings: Findings) -> None:
        self.path, self._encoding = path, encoding
        super().__init__(path, _keys(islice(self.pieces(), 1)) or _keys(self.pieces()), findings)
        if not self.names:
            raise EmptyFileError(f"{path} has no rows")

    def find_all_names(self) -> None:
        self.names = _keys(self.pieces())
        check_column_count(len(self.names), self.path)

    def parts(self) -> Iterator[Part]:
        return text_parts(self.path, self._encoding)

    def pieces(self, part: Part = WHOLE) -> Iterator[Block]:
        return read_blocks(self.path, self._encoding, part)

    def _columns(self, piece: Block) -> list[pa.Array]:
        records = [record for _, record in _numbered_records(piece)]
        keys = sorted(set().union(*records))
        self.findings.names.update(dict.fromkeys(keys))
        spellings: dict[str, list[str]] = {}
        for key in keys:
            spellings.setdefault(name_key(key), []).append(key)
        if self.is_scored:
            self._refuse_renamed_keys(piece, records, spellings)
        columns = []
        for name, at in self.positions.items():
            try:
                columns.append(_column(name, _values(records, spellings.get(name_key(self.names[at]), []))))
            except BadValueError as error:
                raise DataError(f"{self.place(piece, error.row)}: {error.cause}") from None
            except UnicodeEncodeError as error:
                raise DataError(f"{self.path}: column {name!r} holds half of a \\u escape pair") from error
        return columns

    def _refuse_renamed_keys(
        self, piece: Block, records: list[dict[str, Any]], spellings: dict[str, list[str]]
    ) -> None:
        """An absent key is a missing value, unless another one, which is not read, always stands in."""

        def lacking(key: str) -> list[bool]:
            return list(map({*spellings[key]}.isdisjoint, map(dict.keys, records)))

        read = {name_key(self.names[at]): name for name, at in self.positions.items()}
        unread = {key: lacking(key) for key in spellings.keys() - read.keys()}
        if not (partial := {key: rows for key, rows in unread.items() if any(rows)}):
            return
        for key in filter(spellings.__contains__, read):
            present = [not absent for absent in lacking(key)]
            if new := [spellings[other][0] for other, rows in partial.items() if rows == present]:
                raise DataError(f"{self.place(piece, present.index(False))}: {renamed(read[key], new)}")

    def place(self, piece: Block, row: int) -> str:
        line, _ = next(islice(_numbered_records(piece), row, None))
        return f"{self.path}, line {line}"


def _keys(blocks: Iterable[Block]) -> list[str]:
    keys = dict.fromkeys(key for block in blocks for _, record in _numbered_records(block) for key in record)
    return list({name_key(key): key.encode(errors="replace").decode() for key in keys}.values())


def _values(records: list[dict[str, Any]], spellings: list[str]) -> list[Any]:
    values = [record.get(spellings[0]) for record in records] if spellings else [None] * len(records)
    for key in spellings[1:]:
        for row, record in enumerate(records):
            if (value := record.get(key)) is not None:
                if values[row] is not None:
                    raise BadValueError(row, f"column {key!r} appears more than once; rename or remove one")
                values[row] = value
    return values


def _column(name: str, values: list[Any]) -> pa.Array:
    if {*map(type, values)} <= {str, type(None)}:
        return pa.array(values, pa.string())
    is_list = any(isinstance(value, list) for value in values)
    tidy: list[Any] = []
    for row, value in enumerate(values):
        if is_list and value and not isinstance(value, list):
            raise BadValueError(row, f"column {name!r} holds a list on other lines, but not here")
        try:
            tidy.append([_text(item) for item in value or ()] if is_list else _text(value))
        except TypeError:
            cause = f"column {name!r} holds nested values; flatten it, or train with it in dataset.ignore"
            raise BadValueError(row, cause) from None
    return pa.array(tidy, pa.list_(pa.string()) if is_list else pa.string())


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value)
    raise TypeError


def _numbered_records(block: Block) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(block.lines(), block.first_line):
        if line.isspace():
            continue
        try:
            record, cause = _DECODER.decode(line), "found another value"
        except json.JSONDecodeError as error:
            record, cause = None, f"{error.msg} at character {error.pos + 1}"
        except RecursionError:
            record, cause = None, "found values nested too deeply"
        if not isinstance(record, dict):
            raise DataError(f"{block.path}, line {number}: expected one JSON object on each line: {cause}")
        yield number, record
