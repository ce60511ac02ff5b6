"""JSON Lines, as columns of text or of lists of text."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from recsys.data.errors import BadValueError, DataError
from recsys.data.readers.row_file import RowFile
from recsys.data.readers.text import Block, read_blocks
from recsys.data.schema import name_key

_CONSTANTS = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
# Numbers stay text. Arrow's reader rounds long ids, and refuses a column that has both 7 and "7".
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_CONSTANTS.get)


class JsonLinesFile(RowFile[Block]):
    """The columns are the keys of the first block. A key that a line lacks is a missing value."""

    def __init__(self, path: Path) -> None:
        first = islice(read_blocks(path), 1)
        keys = (key for block in first for _, record in _numbered_records(block) for key in record)
        super().__init__(path, list({name_key(key): key for key in dict.fromkeys(keys)}.values()))
        if not self.names:
            raise DataError(f"{path} has no rows")

    def pieces(self) -> Iterator[Block]:
        return read_blocks(self.path)

    def table(self, piece: Block) -> pa.Table:
        records = [record for _, record in _numbered_records(piece)]
        spellings: dict[str, list[str]] = {}
        for key in sorted(set().union(*records)):
            spellings.setdefault(name_key(key), []).append(key)
        columns = {}
        for name, at in self.positions.items():
            try:
                columns[name] = _column(name, _values(records, spellings.get(name_key(self.names[at]), [])))
            except BadValueError as error:
                raise DataError(f"{self.place(piece, error.row)}: {error.cause}") from None
            except UnicodeEncodeError as error:
                raise DataError(f"{self.path}: column {name!r} holds half of a \\u escape pair") from error
        return pa.table(columns)

    def place(self, piece: Block, row: int) -> str:
        line, _ = next(islice(_numbered_records(piece), row, None))
        return f"{self.path}, line {line}"


def _values(records: list[dict[str, Any]], spellings: list[str]) -> list[Any]:
    values: list[Any] = [None] * len(records)
    for key in spellings:
        for row, record in enumerate(records):
            if (value := record.get(key)) is not None:
                if values[row] is not None:
                    raise BadValueError(row, f"column {key!r} appears more than once; rename or remove one")
                values[row] = value
    return values


def _column(name: str, values: list[Any]) -> pa.Array:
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
