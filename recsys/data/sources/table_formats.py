"""Delta and other tables, which keep the files of removed or uncommitted rows beside the others."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from recsys.data.errors import DataError, warn
from recsys.data.prefetch import map_ahead
from recsys.storage import copy_file, temporary_folder
from recsys.urls import RefusedError, StoreError, Url

_DELTA_LOG, _STREAM_LOG = "_delta_log", "_spark_metadata"
_REPLACING_FOLDER = re.compile(r"(base|delete_delta)_0\d{6}")  # In Hive, of what lies beside it.
_TRANSACTION = re.compile(r"-tid-(\d+)-")  # In the name of a file that Databricks wrote.


def find_tables(files: set[Path], listing: set[Path], top: Path) -> Iterator[Path]:
    """The Delta tables, and the outputs of Spark's streams, that hold any of `files`. Others are refused.

    Args:
        listing: In a store, all that was found in `top`, which spares asking about each folder.
    """
    folders = {parent for file in files for parent in file.absolute().parents}
    folders = {folder for folder in folders if ".." not in top.absolute().parts[len(folder.parts) :]}
    for folder in filter(lambda folder: _REPLACING_FOLDER.match(folder.name), folders):
        if any(other.parent == folder.parent and other != folder for other in folders):
            raise _unreadable(folder.parent, "a transactional Hive")
    if isinstance(top, Url):
        names = _DELTA_LOG, _STREAM_LOG, ".hoodie", "metadata"
        marked = (file.parent.parent for file in listing if file.parent.name in names)
        folders &= {top, *top.parents[:-2], *marked}
    for folder in folders:
        try:
            if (folder / _DELTA_LOG).is_dir() or (folder / _STREAM_LOG).is_dir():
                yield folder
            elif (is_hudi := (folder / ".hoodie").is_dir()) or any((folder / "metadata").glob("snap-*.avro")):
                raise _unreadable(folder, "a Hudi" if is_hudi else "an Iceberg")
        except RefusedError:  # Access may begin below it.
            if "=" not in folder.name and "=" in "".join(top.parts[len(folder.parts) :][:1]):
                warn(f"no access to {folder / _DELTA_LOG}; if that exists, removed rows are read too")


def committed(files: set[Path], listing: set[Path]) -> set[Path]:
    """Without those that Databricks has begun or replaced, by the marks that it leaves in each folder."""
    written, beside = defaultdict(set), defaultdict(list)
    for file in files:
        if _TRANSACTION.search(file.name):
            written[file.parent].add(file)
    for file in listing or (file for folder in written for file in folder.iterdir()):
        if re.fullmatch(r"_(started|committed)_\d+", file.name):
            beside[file.parent].append(file)

    def stale(folder: Path) -> set[Path]:
        try:
            commits = [json.loads(mark.read_bytes()) for mark in beside[folder] if "committed" in mark.name]
            added, removed = ({name for of in commits for name in of[key]} for key in ("added", "removed"))
        except (ValueError, KeyError, TypeError) as error:
            raise _unreadable(folder, "a Databricks", f" ({error})") from error
        known = {mark.name.rpartition("_")[2] for mark in beside[folder]}  # A vacuum deletes old marks.
        begun = {_stem(file.name) for file in written[folder] if _TRANSACTION.findall(file.name)[0] in known}
        stems = begun.difference(map(_stem, added)).union(map(_stem, removed))
        parts = {file for file in written[folder] if _stem(file.name) in stems}
        return parts.union(map(folder.joinpath, removed))

    return files.difference(*map_ahead(stale, list(written))) if beside else files


def _stem(name: str) -> str:
    """A part's is unique, and stays if it is moved or compressed."""
    return name.rpartition("/")[2].partition(".")[0]


def live_files(table: Path, files: set[Path]) -> set[Path]:
    """Of one from `find_tables`, which was given `files`."""
    return _delta_files(table) if (table / _DELTA_LOG).is_dir() else _streamed_files(table, files)


def _streamed_files(table: Path, files: set[Path]) -> set[Path]:
    batches = sorted(
        (int(found[1]), bool(found[2]), file)
        for file in (table / _STREAM_LOG).iterdir()
        if (found := re.fullmatch(r"(\d+)(\.compact)?", file.name))
    )
    first = max((at for at, (_, is_compact, _) in enumerate(batches) if is_compact), default=0)
    try:
        lines = (line for *_, file in batches[first:] for line in file.read_bytes().splitlines()[1:])
        names = {_stem(json.loads(line)["path"]) for line in lines}
    except (ValueError, KeyError, TypeError) as error:
        raise _unreadable(table, "a Spark streaming", f" ({error})") from error
    files = {file.absolute() for file in files if table in file.absolute().parents}
    # What a stream leaves of a failed batch lies among its other parts. Other files are the user's.
    parts = (file for file in files if re.match(r"([^/]+=[^/]*/)*part-[^/]*$", str(file.relative_to(table))))
    if unlisted := {file for file in parts if _stem(file.name) not in names}:
        warn(f"{table / _STREAM_LOG} lacks {len(unlisted):,} of the parts, which are left out, as in Spark")
    return files - unlisted


def _delta_files(table: Path) -> set[Path]:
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
