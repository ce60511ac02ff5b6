"""Fill a cache entry: parse the rows once, fit an encoder, then encode every split."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from tqdm import tqdm

from recsys.config.dataset import DatasetSettings
from recsys.data import criteo
from recsys.data.drift import unfamiliar_columns
from recsys.data.encoder import FeatureEncoder
from recsys.data.errors import DataError
from recsys.data.fitting import fit_encoder, group_columns
from recsys.data.parsing import parse_rows
from recsys.data.partition import SPLITS, TRAIN, Chunk, Partition, stage
from recsys.data.prefetch import map_ahead
from recsys.data.profile import Profile
from recsys.data.records import EncodedRows
from recsys.data.roles import Roles, infer_roles, with_given_columns
from recsys.data.schema import name_key
from recsys.data.sources import Files, Source
from recsys.data.split import SplitWriter
from recsys.data.summary import summarize

Rows = TypeVar("Rows", bound=Sized)

_CONTENT_FILE = "content.json"
_SUMMARY_FILE = "summary.txt"


def build_entry(
    folder: Path, *, source: Source, config: DatasetSettings, given: FeatureEncoder | None
) -> None:
    stamps = source.stamps()
    roles = _find_roles(source, config, given)
    schema = roles.schema
    if given is None:
        group_columns(schema, config)  # A mistyped name is refused before the long read.

    def parse(rows: pa.Table) -> pa.Table:
        roles.check_guesses(rows)
        return parse_rows(rows, schema)

    with tempfile.TemporaryDirectory(dir=folder) as staging:
        parts = {
            name: stage(_with_progress(rows.chunks(schema, parse), f"Reading {name}"), Path(staging, name))
            for name, rows in source.parts.items()
        }
        digests = {name: rows.digest() for name, rows in source.parts.items()}
        if source.stamps() != stamps:
            raise DataError(f"the data at {source.description} changed while it was read; run again")
        partition, total = Partition(parts, config), len(parts["train"])
        encoder = given or fit_encoder(
            _with_progress(partition.chunks("train"), "Fitting", total),
            partition.sizes["train"],
            schema,
            config,
        )
        profile = Profile(schema, total)
        first_rows: dict[str, EncodedRows] = {}
        writers = [SplitWriter(records_path(folder, name), encoder.layout) for name in SPLITS]
        for name, rows in parts.items():
            chunks = _with_progress(partition.chunks(name), f"Encoding {name}", len(rows))
            for split, encoded in _encode(chunks, encoder, profile if name == "train" else None):
                writers[split].write(encoded)
                if given is None and split == TRAIN:
                    encoder.count_training_rows(encoded)
                else:
                    first_rows.setdefault(SPLITS[split], encoded)
    if given is None:
        encoder.save(folder)

    warnings = list(roles.warnings)
    for name, encoded in first_rows.items():
        warnings += [f"{name} rows: {warning}" for warning in unfamiliar_columns(encoder, encoded)]
    for name, digest in digests.items():
        if name != "train" and digest == digests["train"]:
            warnings.append(f"dataset.{name}_path holds the training rows, so its metrics mean little")
    (folder / _SUMMARY_FILE).write_text(summarize(profile, encoder, warnings), encoding="utf-8")
    content = {
        "content": digests["train"],
        "valid_content": digests.get("valid"),
        "test_content": digests.get("test"),
        **{f"{name}_rows": size for name, size in partition.sizes.items()},
        "encoder": encoder.digest(),
    }
    (folder / _CONTENT_FILE).write_text(json.dumps(content))


def read_content(entry: Path) -> dict[str, Any]:
    return json.loads((entry / _CONTENT_FILE).read_bytes())


def read_summary(entry: Path) -> str:
    return (entry / _SUMMARY_FILE).read_text(encoding="utf-8")


def records_path(entry: Path, split: str) -> Path:
    return entry / f"{split}.records"


def _find_roles(source: Source, config: DatasetSettings, given: FeatureEncoder | None) -> Roles:
    if given is None:
        rows = source.parts["train"]
        if config.name == "custom" and isinstance(rows, Files):
            return infer_roles(rows.paths, config)
        return Roles(criteo.SCHEMA)
    schema = given.schema
    if config.label is not None and name_key(config.label) != name_key(schema.label):
        raise DataError(f"dataset.label is {config.label!r}, but the model's label is {schema.label!r}")
    if (threshold := config.label_threshold) not in (None, schema.label_threshold):
        raise DataError(f"dataset.label_threshold is {threshold}, but the model has {schema.label_threshold}")
    return Roles(with_given_columns(schema, config))


def _encode(
    chunks: Iterable[Chunk], encoder: FeatureEncoder, profile: Profile | None
) -> Iterator[tuple[int, EncodedRows]]:
    """Each chunk's rows, split by split."""

    def encode(numbered: tuple[int, Chunk]) -> list[tuple[int, EncodedRows]]:
        index, chunk = numbered
        parsed = chunk.table.combine_chunks()
        if profile is not None:
            profile.add(index, parsed)
        encoded = encoder.encode_parsed(parsed)
        shares = ((split, chunk.rows_of(split)) for split in range(len(SPLITS)))
        return [(split, encoded.take(rows)) for split, rows in shares if len(rows)]

    for shares in map_ahead(encode, enumerate(chunks)):
        yield from shares


def _with_progress(chunks: Iterable[Rows], title: str, rows: int | None = None) -> Iterator[Rows]:
    with tqdm(
        desc=title, total=rows, unit=" rows", unit_scale=True, delay=2, leave=False, disable=None
    ) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))
