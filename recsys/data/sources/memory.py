"""Rows in memory, of whatever library, as Arrow tables or as a file in the cache."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recsys.data.entries import build_once, cache_root, shared_cache, writing_in
from recsys.data.errors import BadValueError, DataError
from recsys.data.schema import check_column_count
from recsys.data.sources.files import PATH_SETTINGS, SPLIT_PARTS
from recsys.storage import upload

_GROUP_ROWS = 65_536
_SPOOLED_FILE = "rows.parquet"
Unread = Callable[[Sequence[str]], set[str]]


class RowsTypeError(DataError, TypeError):
    """An object that is no kind of table."""


def locate_rows(
    rows: Any,
    *,
    valid: Any = None,
    test: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    unread: Unread | None = None,
) -> dict[str, str]:
    """The settings `path`, `valid_path` and `test_path`, for the rows that are given or declared.

    A path stays as it is. Rows in memory are written to the cache, as a Parquet file named by its content.
    Of the columns that `unread` picks from their names, that file has only the names.
    """
    parts = {"train": rows}
    if _is_from_datasets(rows, "DatasetDict", "IterableDatasetDict"):
        if "train" not in rows:
            raise DataError(f"the data set has no split 'train'; give one of its splits: {', '.join(rows)}")
        parts = {SPLIT_PARTS[name]: split for name, split in rows.items() if name in SPLIT_PARTS}
    parts |= {part: held_out for part, held_out in (("valid", valid), ("test", test)) if held_out is not None}
    return {
        PATH_SETTINGS[part]: os.fspath(
            table if is_path(table) else _shared(_spool(table, cache_root(cache_dir), unread), cache_dir)
        )
        for part, table in parts.items()
    }


@contextmanager
def naming_spooled_rows(
    files: Mapping[str, list[Path]], side_files: Mapping[str, list[Path]]
) -> Iterator[None]:
    """In errors, call a file that `locate_rows` wrote by what the user gave."""
    try:
        yield
    except DataError as error:
        named = {
            "the table" if part == "train" else f"the {part} table": paths for part, paths in files.items()
        }
        named |= {f"the side table {name}": paths for name, paths in side_files.items()}
        for name, (path, *_) in named.items():
            if path.match(f"rows/{'[0-9a-f]' * 24}/{_SPOOLED_FILE}"):
                error.args = (str(error).replace(str(path), f"{name} in memory"),)
        raise


def is_path(rows: object) -> bool:
    return isinstance(rows, str | os.PathLike)


def as_tables(rows: Any, *, strict: bool = False, unread: Unread | None = None) -> Iterator[pa.Table]:
    """Several tables for a `datasets` data set, which may not fit in memory, and one for anything else.

    Args:
        strict: Refuse a column of mixed types, whose role would be a guess. Otherwise it is read as text.
        unread: Picks the columns to leave empty.
    """
    if _is_from_datasets(rows, "DatasetDict", "IterableDatasetDict"):
        raise DataError(f"give one of the data set's splits: {', '.join(rows)}")
    if _is_from_datasets(rows, "Dataset", "IterableDataset"):
        # Without declared types, `datasets` would infer them from each row alone.
        for group in rows.with_format("arrow" if rows.features else None).iter(_GROUP_ROWS):
            yield from as_tables(group, strict=strict, unread=unread)
    elif hasattr(type(rows), "collect_schema"):  # Polars, lazy or not.
        frame = rows.lazy().collect()
        # Arrow would be handed the addresses of Python objects.
        objects = {column.name: column.to_list() for column in frame if column.dtype.is_object()}
        yield _from_columns(
            {series.name: objects.get(series.name) or series.to_arrow() for series in frame}, strict, unread
        )
    # pandas has the stream interface too, but through it one odd column fails the whole frame.
    elif hasattr(rows, "items"):
        yield _from_columns(rows, strict, unread)
    elif hasattr(rows, "__arrow_c_stream__"):
        table = rows if isinstance(rows, pa.Table) else pa.table(rows)
        for name in unread(table.column_names) if unread else ():
            for at in table.schema.get_all_field_indices(name):
                table = table.set_column(at, name, pa.nulls(len(table)))
        yield table
    else:
        raise RowsTypeError(
            "rows must be a path, a data set, a dict of columns, a DataFrame or an Arrow table, "
            f"got {type(rows).__name__}"
        )


def _is_from_datasets(rows: object, *kinds: str) -> bool:
    # It is slow to import, and whoever holds one of its objects has done so.
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(rows, tuple(getattr(datasets, kind) for kind in kinds))


def _from_columns(rows: Any, strict: bool, unread: Unread | None) -> pa.Table:
    is_frame = hasattr(type(rows), "reset_index")
    if is_frame and (levels := [name for name in rows.index.names if name is not None and name not in rows]):
        rows = rows.reset_index(levels)
    names, columns = [], []
    empty = unread([str(name) for name, _ in rows.items()]) if unread else ()
    for name, values in rows.items():
        if strict and not isinstance(name, str):
            raise DataError(f"column names must be text, got {name!r}; rename the columns")
        names.append(str(name))
        try:
            names[-1].encode()
            is_empty = name in empty and isinstance(values, Sized)
            column = pa.nulls(len(values)) if is_empty else _as_column(names[-1], values, strict)
        except UnicodeEncodeError as error:
            raise _not_unicode(names[-1], values, error.object) from None
        columns.append(_restore_integers(column) if is_frame and strict else column)
        if len(column) != len(columns[0]):
            raise DataError(
                f"column {name!r} has {len(column)} values, but {names[0]!r} has {len(columns[0])}"
            )
    return pa.Table.from_arrays(columns, names)


def _not_unicode(name: str, values: Any, text: str) -> DataError:
    """Python's text may hold half of a surrogate pair, as from bytes that were decoded wrongly."""
    rows = (row for row, cell in enumerate(values) if repr(text) in repr(cell))
    if text == name or (row := next(rows, None)) is None:
        return DataError(f"column {name!r} has text that is not valid Unicode: {text!r:.60}")
    return BadValueError(row, f"column {name!r} holds {text!r:.60}, which is not valid Unicode")


def _as_column(name: str, values: Any, strict: bool) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
        raise DataError(f"column {name!r} must be a list with one value per row, got {type(values).__name__}")
    is_tensor = "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)
    if is_tensor or getattr(values, "ndim", 1) > 1:
        values = values.tolist()
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        if strict and not isinstance(error, OverflowError):
            raise DataError(f"column {name!r} is not of one type ({error}); convert or drop it") from error
        if all(type(value) is int and 0 <= value < 2**64 for value in values):
            return pa.array(values, pa.uint64())
        # Numbers among text, or larger ids: as text they read as they would from a file.
        return pa.array([_as_text(value) for value in values])


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return [_as_text(item) for item in value]
    try:
        return pa.scalar(value, from_pandas=True).cast(pa.string()).as_py()
    except (pa.ArrowException, OverflowError):
        return str(value)


def _restore_integers(column: pa.Array) -> pa.Array:
    """pandas reads integers as floats if one is missing, which would turn ids into amounts."""
    if column.type != pa.float64() or not 0 < column.null_count < len(column):
        return column
    values = column.drop_null().to_numpy()
    return column.cast(pa.int64()) if ((values == np.floor(values)) & (abs(values) < 2**53)).all() else column


def _spool(rows: Any, cache: Path, unread: Unread | None) -> Path:
    # The name is known only once all is written, and a file with none leaves nothing behind.
    with writing_in(cache), tempfile.TemporaryFile(dir=cache) as file:
        _write_parquet(as_tables(rows, strict=True, unread=unread), file)
        file.seek(0)
        entry = cache.absolute() / "rows" / hashlib.file_digest(file, "sha256").hexdigest()[:24]

        def keep(folder: Path) -> None:
            file.seek(0)
            with (folder / _SPOOLED_FILE).open("wb") as copy:
                shutil.copyfileobj(file, copy)

        build_once(entry, keep)
    return entry / _SPOOLED_FILE


def _shared(spooled: Path, cache_dir: str | os.PathLike[str] | None) -> Path:
    """Where other machines find it too, if the cache is in a store."""
    if (shared := shared_cache(cache_dir)) is None:
        return spooled
    if not (copy := shared.joinpath(*spooled.parts[-3:])).exists():
        upload(spooled, copy)
    return copy


def _write_parquet(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    table = next(tables, None)
    if table is None or len(table) == 0:
        raise DataError("the table has no rows")
    check_column_count(table.num_columns, "the table")
    if repeated := [name for name, count in Counter(table.column_names).items() if count > 1]:
        raise DataError(f"column {repeated[0]!r} appears more than once; rename or remove one")
    schema = table.schema.remove_metadata()
    try:
        with pa.parquet.ParquetWriter(file, schema) as writer:
            while table is not None:
                for start in range(0, len(table), _GROUP_ROWS):
                    # In one chunk, so that equal rows give equal bytes.
                    writer.write_table(table.slice(start, _GROUP_ROWS).cast(schema).combine_chunks())
                table = next(tables, None)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"the rows cannot be stored with one type for each column: {error}") from error
