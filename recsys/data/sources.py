"""Decide where a dataset's rows come from."""

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from recsys.config.dataset import DatasetSettings
from recsys.data import criteo_sample, hub, synthetic
from recsys.data.cache import cache_root
from recsys.data.download import HubUnavailableError
from recsys.data.errors import DataError
from recsys.data.files import find_files
from recsys.data.prefetch import map_ahead
from recsys.data.reading import Convert, read_files
from recsys.data.schema import Schema

_PATH_SETTINGS = {"train": "path", "valid": "valid_path", "test": "test_path"}
_HUB_SPLITS = {"train": "train", "valid": "validation", "test": "test"}
_PUBLISHED = {
    "criteo_kaggle": f"{hub.PREFIX}Recommenders/criteo/dac.tar.gz",
    "criteo_1tb": f"{hub.PREFIX}criteo/CriteoClickLogs/data",
}


class RawRows(Protocol):
    def chunks(self, schema: Schema, convert: Convert) -> Iterator[pa.Table]:
        """`convert` of at least one row, in chunks of bounded size that have the schema's column names."""

    def stamp(self) -> object:
        """A JSON-able value that is cheap to get and changes when the rows may have."""

    def digest(self) -> str:
        """Identifies the content, wherever it is stored. It may take a pass over the data."""


@dataclass(frozen=True)
class Files:
    paths: list[Path]

    def chunks(self, schema: Schema, convert: Convert) -> Iterator[pa.Table]:
        return read_files(self.paths, schema, convert)

    def stamp(self) -> object:
        try:
            statuses = {str(path.resolve()): path.stat() for path in self.paths}
        except OSError as error:
            raise DataError(f"cannot open {error.filename}: {error.strerror}") from error
        # The change time catches a copy that kept the old size and modification time.
        return [[path, file.st_size, file.st_mtime_ns, file.st_ctime_ns] for path, file in statuses.items()]

    def digest(self) -> str:
        digests = list(map_ahead(_file_digest, self.paths))
        return (
            f"sha256:{hashlib.sha256(''.join(digests).encode()).hexdigest() if digests[1:] else digests[0]}"
        )


@dataclass(frozen=True)
class GeneratedRows:
    rows: int
    seed: int

    def chunks(self, schema: Schema, convert: Convert) -> Iterator[pa.Table]:
        def renamed(rows: pa.Table) -> pa.Table:
            positions = schema.find_columns(rows.column_names)
            return convert(pa.table({name: rows.column(at) for name, at in positions.items()}))

        return map_ahead(renamed, synthetic.generate(self.rows, self.seed))

    def stamp(self) -> object:
        return self.digest()

    def digest(self) -> str:
        return f"synthetic v{synthetic.VERSION}, {self.rows} rows, seed {self.seed}"


@dataclass(frozen=True)
class Source:
    """`parts` holds the rows to split under "train", and any that are given for "valid" or "test"."""

    description: str
    parts: dict[str, RawRows]
    notice: str | None = None

    def stamps(self) -> dict[str, object]:
        return {name: rows.stamp() for name, rows in self.parts.items()}


def find_source(config: DatasetSettings) -> Source:
    if config.name == "synthetic":
        return _generated(config)
    if config.path is not None:
        return _files(config, str(config.path))
    if config.name in _PUBLISHED:
        print(
            f"Using {_PUBLISHED[config.name]}: Criteo's data, for non-commercial use only, on the terms that "
            "come with it. To use a copy, give dataset.path.",
            file=sys.stderr,
        )
        return _files(config, _PUBLISHED[config.name])
    return _sample(config)


def _files(config: DatasetSettings, location: str) -> Source:
    locations = {part: getattr(config, key) for part, key in _PATH_SETTINGS.items()} | {"train": location}
    files = {}
    for part, given in locations.items():
        try:
            if given is not None:
                files[part] = find_files(str(given))
        except DataError as error:
            raise DataError(f"dataset.{_PATH_SETTINGS[part]}: {error}") from error
    if hub.is_whole_dataset(location):
        everything, named = files.pop("train"), hub.split_files(location)
        for part, name in _HUB_SPLITS.items():
            if own := [path for path in everything if path.resolve() in named.get(name, ())]:
                files.setdefault(part, own)
        files.setdefault("train", everything)
    if config.name == "criteo_kaggle":
        # The unpacked archive also has test.txt, which has no labels.
        files["train"] = [path for path in files["train"] if path.name == "train.txt"] or files["train"]
    # A folder or glob often takes in the held-out files too.
    held_out = {path.resolve() for part, paths in files.items() if part != "train" for path in paths}
    files["train"] = [path for path in files["train"] if path.resolve() not in held_out] or files["train"]
    description = location if hub.is_address(location) else str(Path(location).expanduser().absolute())
    return Source(description, {part: Files(files[part]) for part in _PATH_SETTINGS if part in files})


def _sample(config: DatasetSettings) -> Source:
    try:
        sample = criteo_sample.fetch_sample(cache_root(config.cache_dir))
    except HubUnavailableError as error:
        cause = f"Criteo's sample could not be downloaded ({error})"
        remedy = f"run again with access to {criteo_sample.sample_url()}, or give a copy as dataset.path=FILE"
        if not config.allow_synthetic:
            raise DataError(f"{cause} and dataset.allow_synthetic is false; {remedy}") from error
        return _generated(
            config,
            f"SYNTHETIC DATA: {cause}.\n"
            "This run uses generated rows, so its metrics say nothing about real clicks.\n"
            f"For the real rows, {remedy}.",
        )
    return Source(
        f"{hub.PREFIX}{criteo_sample.REPOSITORY}/{criteo_sample.ARCHIVE}", {"train": Files([sample])}
    )


def _generated(config: DatasetSettings, notice: str | None = None) -> Source:
    return Source("synthetic", {"train": GeneratedRows(config.synthetic_rows, config.seed)}, notice)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
