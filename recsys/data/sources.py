"""Decide where a dataset's rows come from."""

import hashlib
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from recsys.data import criteo, criteo_sample, synthetic
from recsys.data.cache import cache_root
from recsys.data.columns import Schema
from recsys.data.config import DatasetConfig
from recsys.data.download import HubUnavailableError
from recsys.data.errors import DataError


class RawRows(Protocol):
    def chunks(self) -> Iterator[pa.Table]:
        """At least one row, in chunks of bounded size and one Arrow schema."""

    def stamp(self) -> object:
        """A JSON-able value that is cheap to get and changes when the rows may have."""

    def digest(self) -> str:
        """Identifies the content, wherever it is stored. It may take a pass over the data."""


@dataclass(frozen=True)
class CriteoFile:
    path: Path
    setting: str

    def chunks(self) -> Iterator[pa.Table]:
        return criteo.read_criteo(self.path)

    def stamp(self) -> object:
        try:
            status = self.path.stat()
        except OSError as error:
            raise DataError(f"{self.setting}: cannot open {self.path}: {error.strerror}") from error
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{self.setting}: {self.path} is not a regular file")
        # The change time catches a copy that kept the old size and modification time.
        return [str(self.path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


@dataclass(frozen=True)
class GeneratedRows:
    rows: int
    seed: int

    def chunks(self) -> Iterator[pa.Table]:
        return synthetic.generate(self.rows, self.seed)

    def stamp(self) -> object:
        return self.digest()

    def digest(self) -> str:
        return f"synthetic v{synthetic.VERSION}, {self.rows} rows, seed {self.seed}"


@dataclass(frozen=True)
class Source:
    """`parts` holds the rows to split under "path" and, if there are any, test rows under "test_path"."""

    description: str
    schema: Schema
    parts: dict[str, RawRows]
    notice: str | None = None


def find_source(config: DatasetConfig) -> Source:
    if config.name == "synthetic":
        return _generated(config)
    if config.path is not None:
        paths = {"path": config.path, "test_path": config.test_path}
        files: dict[str, RawRows] = {
            key: CriteoFile(Path(path).expanduser(), f"dataset.{key}") for key, path in paths.items() if path
        }
        return Source(str(Path(config.path).expanduser().absolute()), criteo.SCHEMA, files)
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
    description = f"hf://datasets/{criteo_sample.REPOSITORY}/{criteo_sample.ARCHIVE}"
    return Source(description, criteo.SCHEMA, {"path": CriteoFile(sample, "dataset.cache_dir")})


def _generated(config: DatasetConfig, notice: str | None = None) -> Source:
    rows = GeneratedRows(config.synthetic_rows, config.seed)
    return Source("synthetic", criteo.SCHEMA, {"path": rows}, notice)
