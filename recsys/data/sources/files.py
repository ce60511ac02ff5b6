"""Where a dataset's rows come from: the files that a path, URL, folder, glob or hub address stands for."""

import glob
import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fsspec.utils import glob_translate

from recsys.config.columns import SideTableSettings
from recsys.config.dataset import SourceSettings
from recsys.data.entries import cache_root
from recsys.data.errors import DataError
from recsys.data.prefetch import until_stopped
from recsys.data.schema import listed, natural_order
from recsys.data.sources import hub, synthetic
from recsys.data.sources.hub import HubUnavailableError
from recsys.data.sources.partitions import PARTITION_RANGE, without_ranges
from recsys.data.sources.table_formats import committed, find_tables, live_files
from recsys.urls import StoreError, Url, locate

SideTables = Mapping[str, SideTableSettings]

_PUBLISHED = {
    "criteo_kaggle": f"{hub.PREFIX}Recommenders/criteo/dac.tar.gz",
    "criteo_1tb": f"{hub.PREFIX}criteo/CriteoClickLogs/data",
}
PATH_SETTINGS = {"train": "path", "valid": "valid_path", "test": "test_path"}
SPLIT_PARTS = {"train": "train", "valid": "valid", "validation": "valid", "test": "test"}
_SPLIT_WORDS = SPLIT_PARTS | {"training": "train", "val": "valid", "dev": "valid", "testing": "test"}
_PART_WORDS = {"of", "part", "set", "data", "split"}
# Beside these, test and dev name a group of users or a system. So does a column's value, as in arm=test/.
_GROUP_WORDS = {"control", "treatment", "prod", "production", "staging"}
_COLUMN_FOLDER = re.compile(r"(?<![^/])([^/=]+)=[^/]*/")
_SPLIT_COLUMN = re.compile(r".*split.*|(.*fold|(data|sub|train|eval|test)?set|part(ition)?|stage)s?")
_DATA_NAME = re.compile(r".*\.(csv|tsv|jsonl|ndjson|parquet|arrow|feather)(\.(gz|bz2|zst|lz4|xz|zip))?")
_NOTES = re.compile(r"readme.*|licen[sc]e(-\w+)?(\.\w+)?|dataset_info\.json|.*\.(md|py|crc|png|pdf|yaml)")
# Hadoop's unfinished copies, and what Athena and Redshift write beside their results.
_WRITERS_FILES = re.compile(r".*\._COPYING_|.*\.(csv|txt)\.metadata|manifest")
# Where Spark, Delta and macOS keep what is no part of the rows.
_OTHER_FOLDERS = ("_temporary", "_delta_log", "_change_data", "_spark_metadata", "__MACOSX")


@dataclass(frozen=True)
class Source:
    """Files, or else generated rows.

    Attributes:
        files: Those to split under "train", and any that are given for "valid" or "test".
        generated: The number of rows, and their seed.
        side_files: Those of the side tables that are to be read, by name.
    """

    description: str
    files: dict[str, list[Path]]
    generated: tuple[int, int] | None = None
    notice: str | None = None
    side_files: dict[str, list[Path]] = field(default_factory=dict)

    @property
    def is_in_a_store(self) -> bool:
        """So that any machine can read it."""
        return {type(path) for paths in self.files.values() for path in paths} == {Url}

    def signatures(self) -> object:
        """A JSON-able value that is cheap to get and changes when the rows may have."""
        files = self.files | {f"side table {name}": paths for name, paths in self.side_files.items()}
        return {part: signatures(paths) for part, paths in files.items()} or self.digests()

    def digests(self) -> dict[str, str]:
        """They identify the content of each part, wherever it is stored, and take a pass over local files."""
        if self.generated:
            return {"train": "synthetic v{}, {} rows, seed {}".format(synthetic.VERSION, *self.generated)}
        return {part: f"sha256:{_digest(paths)}" for part, paths in self.files.items()}


def names_a_store(location: str | None) -> bool:
    return bool(location and not hub.is_address(location) and isinstance(locate(location), Url))


def find_source(config: SourceSettings, side_tables: SideTables) -> Source:
    if config.name == "synthetic":
        return _generated(config)
    if config.path is not None:
        return _files(config, str(config.path), side_tables)
    if config.name in _PUBLISHED:
        print(
            f"Using {_PUBLISHED[config.name]}: Criteo's data, for non-commercial use only, on the terms that "
            "come with it. To use a copy, give dataset.path.",
            file=sys.stderr,
        )
        return _files(config, _PUBLISHED[config.name], side_tables)
    return _sample(config)


def find_side_files(side_tables: SideTables, cache_dir: str | None) -> dict[str, list[Path]]:
    files = {}
    for name, table in side_tables.items():
        try:
            files[name] = find_files(str(table.path), cache_dir)
        except DataError as error:
            raise DataError(f"dataset.side_tables.{name}.path: {error}") from error
    return files


def _files(config: SourceSettings, location: str, side_tables: SideTables) -> Source:
    with _naming_setting("train"):
        splits = find_splits(location, config.cache_dir)
        files = _by_part(splits)
    named = {}
    for part in ("valid", "test"):
        if (path := getattr(config, PATH_SETTINGS[part])) is not None:
            with _naming_setting(part):
                named[part] = find_files(str(path), config.cache_dir)
    if config.name == "criteo_kaggle":
        # The unpacked archive also has test.txt, which has no labels.
        files["train"] = [path for path in files["train"] if path.name == "train.txt"] or files["train"]
    files |= named
    # A folder or glob often takes in the held-out files and the side tables too.
    others = [paths for part, paths in files.items() if part != "train"]
    with suppress(DataError):  # A trained model does without its side tables' files.
        others += find_side_files(side_tables, config.cache_dir).values()
    taken = {path.resolve() for paths in others for path in paths}
    files["train"] = [path for path in files["train"] if path.resolve() not in taken] or files["train"]
    if splits.keys() == {"train"}:
        with _naming_setting("train"):
            files |= _by_name(files["train"], named)
    description = location if hub.is_address(location) else str(locate(location).absolute())
    return Source(description, {part: files[part] for part in PATH_SETTINGS if part in files})


@contextmanager
def _naming_setting(part: str) -> Iterator[None]:
    try:
        yield
    except (DataError, StoreError) as error:
        raise DataError(f"dataset.{PATH_SETTINGS[part]}: {error}") from error


def _by_name(files: list[Path], named: Collection[str]) -> dict[str, list[Path]]:
    """The splits that names such as `test.csv` and `val/0.parquet` show. `named` have their own setting."""

    def if_of_splits(folder: re.Match[str]) -> str:
        return folder[0] if any(map(_SPLIT_COLUMN.fullmatch, _words(folder[1]))) else ""

    names = zip(files, map(_without_suffixes, _relative(files)), strict=True)
    words = {file: _words(_COLUMN_FOLDER.sub(if_of_splits, name)) for file, name in names}
    shared = set.intersection(*words.values())  # Such as those of ab_test_1.csv and ab_test_2.csv.
    parts = {
        file: {_SPLIT_WORDS[word] for word in (file_words - shared) & {*_SPLIT_WORDS}}
        for file, file_words in words.items()
    }
    if {"train"} not in parts.values():
        if any((file_words - shared) & _GROUP_WORDS for file_words in words.values()):
            return {"train": files}
        # With nothing to set it against, test_group.csv is a file like any other.
        is_bare = {
            file: file_words - shared <= {*_SPLIT_WORDS, *_PART_WORDS} for file, file_words in words.items()
        }
        parts = {
            file: part_names if part_names and is_bare[file] else {"train"}
            for file, part_names in parts.items()
        }
    splits = {part: [file for file in files if parts[file] == {part}] for part in PATH_SETTINGS}
    if not (splits["valid"] or splits["test"]):
        return {"train": files}
    odd = [file for file in files if len(parts[file]) != 1 or parts[file] <= {*named}]
    if odd or not splits["train"]:
        raise DataError(
            f"the files' names show splits, but not what {(odd or files)[0]} is for; name the files to train "
            "on in dataset.path, and the others in dataset.valid_path and dataset.test_path"
        )
    return {part: paths for part, paths in splits.items() if paths}


def _words(name: str) -> set[str]:
    return {*map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))}


def _relative(files: Sequence[Path]) -> list[Path]:
    """To the folder that holds them all."""
    top = os.path.commonpath([file.absolute().parent for file in files])
    return [file.absolute().relative_to(top) for file in files]


def _without_suffixes(path: Path) -> str:
    return re.sub(r"(\.(?!(?:train|test|val|dev))[a-z]\w*){1,2}$", "", str(path), flags=re.IGNORECASE)


def _by_part(splits: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """With no split named "train", all files are to be trained on but for those held out."""
    files = {SPLIT_PARTS[name]: paths for name, paths in splits.items() if name in SPLIT_PARTS and paths}
    if not (everything := [path for paths in splits.values() for path in paths]):
        raise DataError("the data set's splits hold no data files")
    return {"train": everything} | files


def _sample(config: SourceSettings) -> Source:
    try:
        sample = hub.fetch_sample(cache_root(config.cache_dir))
    except HubUnavailableError as error:
        cause = f"Criteo's sample could not be downloaded ({error})"
        remedy = f"run again with access to {hub.sample_url()}, or give a copy as dataset.path=FILE"
        if not config.allow_synthetic:
            raise DataError(f"{cause} and dataset.allow_synthetic is false; {remedy}") from error
        return _generated(
            config,
            f"SYNTHETIC DATA: {cause}.\n"
            "This run uses generated rows, so its metrics say nothing about real clicks.\n"
            f"For the real rows, {remedy}.",
        )
    return Source(f"{hub.PREFIX}{hub.SAMPLE_REPOSITORY}/{hub.SAMPLE_ARCHIVE}", {"train": [sample]})


def _generated(config: SourceSettings, notice: str | None = None) -> Source:
    return Source("synthetic", {}, (config.synthetic_rows, config.seed), notice)


def _digest(paths: list[Path]) -> str:
    def digest(path: Path) -> str:
        # A store has taken one of its own, which spares a download of every column.
        if isinstance(path, Url):
            return hashlib.sha256(repr([*path.stat()]).encode()).hexdigest()
        state = hashlib.sha256()
        with path.open("rb") as file:
            for block in until_stopped(iter(lambda: file.read(1 << 20), b"")):
                state.update(block)
        return state.hexdigest()

    digests = list(map(digest, paths))
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]


def find_files(location: str, cache_dir: str | None = None) -> list[Path]:
    """At least one file, in the order of their names."""
    return _in_order(file for files in find_splits(location, cache_dir).values() for file in files)


def find_splits(location: str, cache_dir: str | None = None) -> dict[str, list[Path]]:
    """The files of each split that a saved or a whole hub data set declares. Others are all "train"."""
    if is_hub := hub.is_address(location):
        folder, part = hub.fetch(location, cache_dir)
        path, pattern = folder / part, Path(glob.escape(str(folder)), part)
    else:
        path = pattern = locate(location)
        is_pattern = glob.has_magic(location) or any(map(PARTITION_RANGE.fullmatch, path.parts))
        if not location or not (is_pattern or path.exists()):
            raise DataError(f"cannot open {location!r}: no such file or folder")
    if not (files := _in_order(_current_files(path, pattern))):
        raise DataError(f"{location} holds no data files")
    if isinstance(path, Url) or not (hub.is_saved(path) or (is_hub and not part)):
        marked = [str(relative) for relative in _relative(files) if any(map(_is_set_aside, relative.parts))]
        if 0 < len(marked) < len(files):
            raise DataError(
                f"{location} holds {listed(marked)}, which the _ may be meant to leave out; rename or move "
                "that, or give a glob such as [!_]*"
            )
        return {"train": files}
    declared = hub.declared_splits(path, location)
    return {name: [file for file in files if file.resolve() in members] for name, members in declared.items()}


def signatures(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Cheap to get, and they change when the content may have."""
    try:
        files = [(str(path.resolve()), path.stat()) for path in paths]
    except OSError as error:
        raise DataError(f"cannot open {error.filename}: {error.strerror}") from error
    # The change time catches a copy that kept the old size and modification time.
    return [(path, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for path, file in files]


def _in_order(files: Iterable[Path]) -> list[Path]:
    return sorted(set(files), key=lambda file: natural_order(str(file)))


def _current_files(path: Path, pattern: Path) -> set[Path]:
    if path.is_file():
        return {path.pinned() if isinstance(path, Url) else path}
    # A name that exists is not a pattern, whatever brackets or dots it holds.
    parts, is_wanted = ((), bool) if path.exists() else without_ranges(pattern.parts)
    top = path.parents[len(parts) - _literal_parts(parts) - 1] if parts else path

    def search() -> tuple[set[Path], set[Path]]:
        """The files, and the others that are known."""
        if not isinstance(path, Url):
            return {*filter(is_wanted, _matches(parts) if parts else _files_at(path))}, set()
        folders, start = [top], pattern.parts[: len(top.parts) + 1]
        if parts and PARTITION_RANGE.fullmatch(start[-1]):  # The other partitions may hold years of files.
            folders = [folder for folder in top.iterdir() if without_ranges(start)[1](folder / "file")]
        listing = {file for folder in folders for file in folder.rglob("*")}
        return {*filter(is_wanted, _stored_matches(listing, top, parts[len(top.parts) :]))}, listing

    files, listing = search()
    if tables := {table: live_files(table, files) for table in find_tables(files, listing, top)}:
        files, listing = search()  # Once more, since a commit in between may have moved rows to new files.
    return {
        file
        for file in committed(files, listing)
        if all(file.absolute() in tables[table] for table in file.absolute().parents if table in tables)
    }


def _literal_parts(parts: Sequence[str]) -> int:
    return next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)


def _stored_matches(listing: Iterable[Path], top: Path, parts: Sequence[str]) -> Iterator[Path]:
    pattern = re.compile(glob_translate("/".join(parts) or "*"))
    for file in listing:
        relative = file.relative_to(top)
        is_match = any(pattern.match(str(level)) for level in (relative, *relative.parents[:-1]))
        if is_match and may_hold_rows(relative) and file.stat().st_size:
            yield file


def _matches(parts: Sequence[str]) -> set[Path]:
    files = _files_among(match for match in _glob(parts) if may_hold_rows(Path(match.name)))
    # A folder that links lead to counts once, by its shortest path. Linked files may be equal parts.
    longest_first = sorted(files, key=lambda file: (len(file.parts), file), reverse=True)
    return set({(file.parent.resolve(), file.name): file for file in longest_first}.values())


def _glob(parts: Sequence[str]) -> Iterator[Path]:
    """The library's own `**` would follow links that lead back, without end."""
    at = parts.index("**") if "**" in parts else len(parts)
    for top in map(Path, glob.glob(str(Path(*parts[:at])))):
        if at == len(parts):
            yield top
        else:
            for folder, _ in _walk(top):
                yield from _glob((glob.escape(folder), *(parts[at + 1 :] or "*")))


def _files_among(paths: Iterable[Path]) -> set[Path]:
    # Parallel writers leave empty parts.
    return {file for path in paths for file in _files_at(path) if file.stat().st_size}


def _files_at(path: Path) -> set[Path]:
    if path.is_dir():
        files = (Path(folder, name) for folder, names in _walk(path) for name in names)
        return _files_among(file for file in files if may_hold_rows(file.relative_to(path)))
    if not path.is_file():
        raise DataError(f"{path} is not a regular file")
    return {path}


def _walk(top: Path) -> Iterator[tuple[str, list[str]]]:
    """Links to folders are followed, but to each folder once: one that leads back would repeat the rows."""
    seen = set()

    def refuse(error: OSError) -> None:
        if not isinstance(error, NotADirectoryError):
            raise DataError(f"cannot open {error.filename}: {error.strerror}") from error

    for folder, inner, names in os.walk(top, onerror=refuse, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        inner[:] = sorted(name for name in inner if is_new and not _is_hidden(name))
        if is_new:
            yield folder, names


def may_hold_rows(relative: Path) -> bool:
    """False for what lies beside the data in a folder or archive: notes, markers and hidden files."""
    if any(map(_is_hidden, relative.parts)) or _WRITERS_FILES.fullmatch(relative.name):
        return False
    if _DATA_NAME.fullmatch(relative.name.lower()):
        return True
    return not (any(map(_is_set_aside, relative.parts)) or _NOTES.fullmatch(relative.name.lower()))


def _is_hidden(name: str) -> bool:
    return (name.startswith((".", "~$")) and name != "..") or name in _OTHER_FOLDERS


def _is_set_aside(name: str) -> bool:
    """Writers mark their own files so, such as _SUCCESS. A folder `_day=1` is named after a column."""
    return name.startswith("_") and "=" not in name
