"""Delta, Iceberg and Hudi tables, which keep the files of removed rows beside the others."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from recsys.data.errors import DataError
from recsys.storage import copy_file, temporary_folder
from recsys.urls import RefusedError, StoreError, Url

_DELTA_LOG = "_delta_log"


def find_tables(files: set[Path], listing: set[Path], top: Path) -> Iterator[Path]:
    """The Delta tables that hold any of `files`. Others are refused.

    Args:
        listing: In a store, all that was found in `top`, which spares asking about each folder.
    """
    folders = {parent for file in files for parent in file.absolute().parents}
    if isinstance(top, Url):
        marks = (file.parent for file in listing if file.parent.name in (_DELTA_LOG, ".hoodie", "metadata"))
        folders &= {top, *top.parents[:-2], *(mark.parent for mark in marks)}
    for folder in folders:
        with suppress(RefusedError):  # Access may begin below it.
            if (folder / _DELTA_LOG).is_dir():
                yield folder
            elif (is_hudi := (folder / ".hoodie").is_dir()) or any((folder / "metadata").glob("snap-*.avro")):
                raise _unreadable(folder, "a Hudi" if is_hudi else "an Iceberg")


def live_files(table: Path) -> set[Path]:
    """Of a Delta table that removes rows only by removing their files."""
    from deltalake import DeltaTable

    try:
        with ExitStack() as held:
            local = table
            if isinstance(table, Url):  # The library has a client of its own, with other settings.
                _copy_log(table / _DELTA_LOG, (local := held.enter_context(temporary_folder())) / _DELTA_LOG)
            delta = DeltaTable(local)
            if delta.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
                raise ValueError("it maps its columns' names")
            if "deletionVectors" in (delta.protocol().reader_features or ()):
                has_none = False
                with suppress(Exception):  # One that is in a file of its own cannot be read from the copy.
                    has_none = not len(pa.table(delta.deletion_vectors()))
                if not has_none:
                    raise ValueError("it has deletion vectors")
            live = {table / unquote(name) for name in pa.table(delta.get_add_actions())["path"].to_pylist()}
        if lost := [file for file in live.difference(table.rglob("*")) if not file.is_file()]:
            raise ValueError(f"{lost[0]} is missing")
    except StoreError:
        raise
    except Exception as error:  # The library's have no common class.
        raise _unreadable(table, "a Delta", f" ({error})") from error
    return live


def _copy_log(log: Path, target: Path) -> None:
    """From its latest checkpoint on."""
    marker = log / "_last_checkpoint"
    first = f"{json.loads(marker.read_bytes())['version']:020}" if marker.exists() else "0"
    for file in log.rglob("*"):
        if (name := str(file.relative_to(log))) >= first and file.name != marker.name:
            copy_file(file, target / name)


def _unreadable(folder: Path, kind: str, cause: str = "") -> DataError:
    return DataError(
        f"{folder} is {kind} table whose live rows cannot be told from removed ones{cause}; "
        "export it as Parquet"
    )
