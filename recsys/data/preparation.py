"""From a dataset's settings to encoded splits, by way of the cache."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from recsys.data.cache import build_once, cache_root, entry_name, is_complete
from recsys.data.config import ENCODING_SETTINGS, SPLIT_SETTINGS, DatasetConfig
from recsys.data.encoder import FeatureEncoder
from recsys.data.errors import DataError
from recsys.data.fitting import fit_encoder
from recsys.data.partition import SPLITS, partition, stage
from recsys.data.prefetch import map_ahead
from recsys.data.sources import Source, find_source
from recsys.data.split import Split

_CACHE_VERSION = 1  # Raise it when the same source and settings would be read, split or encoded differently.
_CONTENT_FILE = "content.json"


@dataclass(frozen=True)
class PreparedData:
    """A dataset that is ready to train on.

    Attributes:
        source: "synthetic", or where the rows came from.
        notice: A warning to show prominently, when generated rows stand in for real ones.
        fingerprint: A flat, JSON-able record of the content and settings. It holds no paths, so it is the
            same wherever the files and the cache are.
    """

    encoder: FeatureEncoder
    train: Split
    valid: Split
    test: Split
    source: str
    notice: str | None
    fingerprint: dict[str, Any]


def prepare(config: DatasetConfig, *, encoder: FeatureEncoder | None = None) -> PreparedData:
    """Find, split and encode the rows, or reuse an earlier call's work. Processes may call this at once.

    A given `encoder` is used as it is. Otherwise one is fitted on the training split.
    """
    source = find_source(config)
    settings = {f"dataset.{key}": getattr(config, key) for key in SPLIT_SETTINGS + ENCODING_SETTINGS}
    key = [_CACHE_VERSION, _stamps(source), settings]
    entry = cache_root(config.cache_dir) / "encoded" / entry_name(key)
    digest = None if encoder is None else encoder.digest()
    # A resumed run brings the encoder that was fitted here, and so finds its rows already encoded.
    if digest is not None and not (is_complete(entry) and _content(entry)["encoder"] == digest):
        entry = entry.with_name(entry_name([key, digest]))
    build_once(entry, partial(_build, source=source, config=config, given=encoder))
    encoder = encoder or FeatureEncoder.load(entry)
    train, valid, test = (Split(_records_path(entry, name), encoder.layout) for name in SPLITS)
    fingerprint = settings | _content(entry)
    return PreparedData(encoder, train, valid, test, source.description, source.notice, fingerprint)


def _build(folder: Path, *, source: Source, config: DatasetConfig, given: FeatureEncoder | None) -> None:
    stamps = _stamps(source)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        staged = {
            name: stage(_with_progress(rows.chunks(), "Reading"), Path(staging, name))
            for name, rows in source.parts.items()
        }
        digests = {name: rows.digest() for name, rows in source.parts.items()}
        if _stamps(source) != stamps:
            raise DataError(f"the data at {source.description} changed while it was read; run again")
        splits = partition(staged["path"], staged.get("test_path"), config)
        train = splits["train"]
        encoder = given or fit_encoder(
            _with_progress(train.chunks(), "Fitting", len(train)), len(train), source.schema, config
        )
        for name, split in splits.items():
            chunks = _with_progress(split.chunks(), f"Encoding {name}", len(split))
            with _records_path(folder, name).open("wb") as file:
                for records in map_ahead(encoder.encode_records, chunks):
                    file.write(records.data)
                    if given is None and split is train:
                        encoder.count_training_records(records)
    if given is None:
        encoder.save(folder)
    content = {
        "content": digests["path"],
        "test_content": digests.get("test_path"),
        **{f"{name}_rows": len(split) for name, split in splits.items()},
        "encoder": encoder.digest(),
    }
    (folder / _CONTENT_FILE).write_text(json.dumps(content))


def _stamps(source: Source) -> dict[str, object]:
    return {name: rows.stamp() for name, rows in source.parts.items()}


def _content(entry: Path) -> dict[str, Any]:
    return json.loads((entry / _CONTENT_FILE).read_bytes())


def _records_path(entry: Path, split: str) -> Path:
    return entry / f"{split}.records"


def _with_progress(chunks: Iterable[pa.Table], title: str, rows: int | None = None) -> Iterator[pa.Table]:
    with tqdm(
        desc=title, total=rows, unit=" rows", unit_scale=True, delay=2, leave=False, disable=None
    ) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))
