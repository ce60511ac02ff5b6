"""Criteo's click-log format: a label, 13 counts and 26 ids on each line."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from recsys.data.columns import Schema, read_counts, read_labels
from recsys.data.delimited import DelimitedFile, TextLayout, split_line
from recsys.data.errors import BadValueError, DataError

SCHEMA = Schema(
    label="label",
    dense=tuple(f"I{number}" for number in range(1, 14)),
    categorical=tuple(f"C{number}" for number in range(1, 27)),
)
_FEATURES = (*SCHEMA.dense, *SCHEMA.categorical)
_COLUMNS = (SCHEMA.label, *_FEATURES)
_ARCHIVE_MEMBERS = ("dac_sample.txt", "train.txt")
_SEPARATORS = "\t,;| "
_HEADER_NAMES = (
    {name.lower(): name for name in _COLUMNS}
    | {f"integerfeature{name[1:]}": name for name in SCHEMA.dense}
    | {f"categoricalfeature{name[1:]}": name for name in SCHEMA.categorical}
)


def read_criteo(path: Path, *, require_label: bool = True) -> Iterator[pa.Table]:
    """Stream one or more checked chunks, with the label and counts as float64 and the ids as text."""
    file = DelimitedFile(path, _ARCHIVE_MEMBERS)
    layout = _find_layout(file)
    if require_label and SCHEMA.label not in layout.positions:
        raise DataError(f"{path} starts with Criteo's 39 features but no label column, which training needs")
    rows = 0
    for chunk in file.chunks(layout):
        try:
            yield _parse_numbers(chunk)
        except BadValueError as error:
            line = file.line_of_row(layout, rows + error.row)
            raise DataError(f"{path}, line {line}: {error.cause}") from None
        rows += len(chunk)
    if rows == 0:
        raise DataError(f"{path} has no rows")


def _parse_numbers(chunk: pa.Table) -> pa.Table:
    columns = {name: chunk[name] for name in chunk.column_names}
    if SCHEMA.label in columns:
        columns[SCHEMA.label] = read_labels(chunk, SCHEMA.label)
    return pa.table(columns | {name: read_counts(chunk, name) for name in SCHEMA.dense})


def _find_layout(file: DelimitedFile) -> TextLayout:
    head = file.head()
    separator = max(_SEPARATORS, key=lambda candidate: _separator_merit(head, candidate))
    lines = [(number, split_line(line, separator)) for number, line in enumerate(head, 1)]
    filled = [(number, fields) for number, fields in lines if "".join(fields).strip()]
    if not filled:
        raise DataError(f"{file.path} has no rows" + (f" in its first {len(head)} lines" if head else ""))

    for number, fields in filled:
        names = [_HEADER_NAMES.get(re.sub(r"[\s_-]", "", field.lower())) for field in fields]
        # "c1" is also a hex id, so a few matches do not make a header.
        if len(set(names)) > len(_COLUMNS) // 2:
            return TextLayout(separator, number, len(fields), _header_positions(file.path, number, names))
        if sum(map(bool, fields)) > len(SCHEMA.dense):
            break  # Too full for a title. Skipping it in search of a header could drop a row.

    number, fields = filled[0]
    width = len(fields)
    # Separators that end every line add columns with nothing in them.
    has_surplus = any(field.strip() for _, row in filled for field in row[len(_COLUMNS) :])
    if width < len(_FEATURES) or (width > len(_COLUMNS) and has_surplus):
        raise DataError(
            f"{file.path}, line {number}: expected Criteo's 40 columns (a label, 13 counts and 26 ids) or a "
            f"header that names them (label, I1 to I13, C1 to C26), found {width} column{'s' * (width != 1)}"
        )
    positions = {name: position for position, name in enumerate(_COLUMNS[-width:])}
    # pandas numbers the columns of a frame that has no names.
    is_header = all(fields[position].strip() == str(position) for position in positions.values())
    return TextLayout(separator, number if is_header else number - 1, width, positions)


def _separator_merit(head: list[str], separator: str) -> tuple[bool, int]:
    """Ranks first the separators that can split a line into all the features, then by `_SEPARATORS`."""
    most = max((line.count(separator) for line in head), default=0)
    return (True, 0) if most >= len(_FEATURES) - 1 else (False, most)


def _header_positions(path: Path, line: int, names: list[str | None]) -> dict[str, int]:
    for name in _COLUMNS:
        if names.count(name) > 1:
            raise DataError(f"{path}, line {line}: the header names column {name!r} more than once")
        if name not in names and name != SCHEMA.label:
            raise DataError(f"{path}, line {line}: the header has no column {name!r}")
    return {name: names.index(name) for name in _COLUMNS if name in names}
