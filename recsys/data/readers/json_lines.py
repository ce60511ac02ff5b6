"""JSON Lines, as columns of text or of lists of text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from recsys.data.errors import DataError
from recsys.data.readers.text import Block, read_blocks
from recsys.data.schema import name_key

_CONSTANTS = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
# Numbers stay text. Arrow's reader rounds long ids, and refuses a column that has both 7 and "7".
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_CONSTANTS.get)


class JsonLinesFile:
    """The columns are the keys of the first block. A key that a line lacks is a missing value."""

    typed = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self.names_place = str(path)
        first = islice(read_blocks(path), 1)
        keys = (key for block in first for _, record in _numbered_records(block) for key in record)
        self.names: Sequence[str] = list({name_key(key): key for key in dict.fromkeys(keys)}.values())
        if not self.names:
            raise DataError(f"{path} has no rows")

    def pieces(self, positions: Mapping[str, int]) -> Iterator["_Records"]:
        for block in read_blocks(self._path):
            yield _Records(block, {name: self.names[at] for name, at in positions.items()})


@dataclass(frozen=True)
class _Records:
    block: Block
    keys: Mapping[str, str]

    def table(self) -> pa.Table:
        records = [record for _, record in _numbered_records(self.block)]
        spellings: dict[str, list[str]] = {}
        for key in sorted(set().union(*records)):
            spellings.setdefault(name_key(key), []).append(key)
        columns = {}
        for name, key in self.keys.items():
            values = [record.get(key) for record in records]
            for other in spellings.get(name_key(key), []):
                if other != key:
                    values = [
                        self._either(row, record, other, values[row]) for row, record in enumerate(records)
                    ]
            columns[name] = self._column(name, values)
        return pa.table(columns)

    def place(self, row: int) -> str:
        line, _ = next(islice(_numbered_records(self.block), row, None))
        return f"{self.block.path}, line {line}"

    def _either(self, row: int, record: dict[str, Any], key: str, found: object) -> object:
        if found is not None and record.get(key) is not None:
            raise DataError(f"{self.place(row)}: column {key!r} appears more than once; rename or remove one")
        return record.get(key) if found is None else found

    def _column(self, name: str, values: list[Any]) -> pa.Array:
        is_list = any(isinstance(value, list) for value in values)
        kind = pa.list_(pa.string()) if is_list else pa.string()
        tidy: list[Any] = []
        for row, value in enumerate(values):
            if is_list and value and not isinstance(value, list):
                raise DataError(
                    f"{self.place(row)}: column {name!r} holds a list on other lines, but not here"
                )
            try:
                tidy.append([_text(item) for item in value or ()] if is_list else _text(value))
            except TypeError:
                raise DataError(
                    f"{self.place(row)}: column {name!r} holds nested values; flatten it, or train with it "
                    "in dataset.ignore"
                ) from None
        try:
            return pa.array(tidy, kind)
        except UnicodeEncodeError as error:
            raise DataError(f"{self.block.path}: column {name!r} holds half of a \\u escape pair") from error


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
