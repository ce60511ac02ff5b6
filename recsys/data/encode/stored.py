"""An encoder's two files: a description in JSON, and its arrays. docs/encoder.md specifies them."""

import json
import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from recsys.data.arrays import with_prefix, without_prefix
from recsys.data.derive.event_log import EventLog
from recsys.data.derive.seen_rows import SeenRows
from recsys.data.encode.lookups import LOOKUPS, Buckets, Feature, Growth, TableLookup
from recsys.data.errors import DataError
from recsys.data.schema import Schema
from recsys.storage import Format, Manifest, StorageError, atomic_path, file_digest, tensors_in, write_text
from recsys.stored_fields import Fields, conforming

_ARRAYS_FILE = "encoder.safetensors"
_FORM_FIELDS = Fields(
    separator=None,
    quote='"',
    escape="none",
    decimal="point",
    text_encoding="utf-8",
    positive=None,
    time_format=None,
)
# What the fields mean in a file from before they existed.
_LATER_FIELDS: dict[str, Any] = {"form": {}, "negatives": (), "padding": {}, "id_rules": 1}
_LATER_FIELDS |= {"labels": (), "label_kinds": (), "weight": None, "group": None, "keys": ()}
_LATER_FIELDS |= {"time": None, "time_unit": "s", "time_features": (), "vectors": {}, "sequences": ()}
_LATER_FIELDS |= {
    "side_tables": [],
    "histories": [],
    "rates": [],
    "weighted_rates": False,
    "weight_unit": 1.0,
}
_ENTRY_FIELDS = {
    "side_tables": Fields("name", "key", "columns"),
    "histories": Fields("name", "of", "by", "where", "length", "lag_seconds", "ages", "outcomes"),
    "rates": Fields("name", "by", "of", "lag_seconds"),
}
_SCHEMA_FIELDS = Fields(
    *("label", "dense", "categorical", "lists", "list_separator", "list_weights", "label_threshold"),
    *("headerless_columns", "criteo"),
    **_LATER_FIELDS,
)
_TABLE_FIELDS = Fields("kind", "name", "num_embeddings", "features", "columns")


def _to_version_2(description: Manifest) -> Manifest:
    schema = dict(description["schema"])
    if (negative := schema.pop("negative", None)) is not None:
        schema["negatives"] = [negative]
    return description | {"schema": schema}


def _arrays_to_version_2(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Version 1 had no range for dense values and no fingerprints, and every history and rate had a lag."""
    unbounded = np.full_like(arrays["dense_mean"], np.inf)
    times = [array for name, array in arrays.items() if fnmatchcase(name, "past/*.times") and len(array)]
    bounds = [min(array.min() for array in times), max(array.max() for array in times)] if times else []
    return {
        **{
            "dense_low": -unbounded,
            "dense_high": unbounded,
            "dense_required": np.zeros(len(unbounded), bool),
        },
        **with_prefix("past/", EventLog(bounds=np.array(bounds, np.int64)).arrays()),
        **with_prefix("seen/", SeenRows().arrays()),
        **arrays,
    }


_FORMAT = Format("feature encoder", "encoder.json", upgrades=(_to_version_2,))


def write(folder: Path, description: Manifest, arrays: dict[str, np.ndarray]) -> dict[str, str]:
    """Returns the SHA-256 of the large file, by its name."""
    # File by file, as the folder may be the user's own. The checksum ties the two together.
    with atomic_path(folder / _ARRAYS_FILE) as draft:
        save_arrays(arrays, draft)
        digest = file_digest(draft)
    write_text(
        folder / _FORMAT.manifest, json.dumps(_FORMAT.sealed({"arrays_sha256": digest, **description}))
    )
    return {_ARRAYS_FILE: digest}


@contextmanager
def reading(folder: Path, *, mapped: bool = False) -> Iterator[tuple[Manifest, dict[str, np.ndarray]]]:
    """What `write` was given. If the block finds it unsound, the error names the file."""
    try:
        description = _FORMAT.read(folder)
        with _FORMAT.interpreting(folder):
            _FORMAT.verify(folder, {"files": {_ARRAYS_FILE: {"sha256": description["arrays_sha256"]}}})
            arrays = read_arrays(folder / _ARRAYS_FILE, mapped=mapped)
            yield description, _arrays_to_version_2(arrays) if description["format_version"] == 1 else arrays
    except (StorageError, OSError, safetensors.SafetensorError) as error:
        raise DataError(f"cannot read the feature encoder: {error}") from error


def save_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    """With no copy of them in memory."""
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file({name: np.asarray(arrays[name], order="C") for name in arrays}, path)
    except safetensors.SafetensorError as error:  # As for a full disk.
        raise OSError(str(error)) from error
    path.chmod(mode)  # The library's files are for their owner alone.


def cache_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    """A file that can be made again, and so need not outlast a power cut."""
    with atomic_path(path, durable=False) as draft:
        save_arrays(arrays, draft)


def read_arrays(path: Path, *, mapped: bool) -> dict[str, np.ndarray]:
    """`mapped` ones are shared by all processes that map the file. The library would copy them."""
    if not mapped:
        return safetensors.numpy.load(path.read_bytes())
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch takes only writable arrays.
        stored, arrays = tensors_in(file), {}
    for name, (code, shape, start, size) in stored.items():
        dtype = np.dtype("?" if code == "BOOL" else f"<{code[0].lower()}{int(code[1:]) // 8}")
        arrays[name] = np.frombuffer(content, dtype, size // dtype.itemsize, start).reshape(shape)
    return arrays


def read_schema(folder: Path) -> Schema:
    """Without loading the arrays."""
    with _FORMAT.interpreting(folder):
        return schema_of(_FORMAT.read(folder))


def describe(schema: Schema, tables: Sequence[TableLookup]) -> Manifest:
    fields = _SCHEMA_FIELDS.of(schema) | {"form": _FORM_FIELDS.of(schema.form)}
    fields |= {name: list(map(entry.of, fields[name])) for name, entry in _ENTRY_FIELDS.items()}
    return {"schema": fields, "tables": list(map(_TABLE_FIELDS.of, tables))}


def schema_of(description: Manifest) -> Schema:
    roles = _SCHEMA_FIELDS.read(description["schema"])
    roles |= {name: list(map(entry.read, roles[name])) for name, entry in _ENTRY_FIELDS.items()}
    schema: Schema = conforming(Schema, roles | {"form": _FORM_FIELDS.read(roles["form"])})
    return schema


def tables_of(description: Manifest, arrays: Mapping[str, np.ndarray], schema: Schema) -> list[TableLookup]:
    tables, ids = [], set(schema.id_columns)
    for table in map(_TABLE_FIELDS.read, description["tables"]):
        members = tuple(Feature(*pair) for pair in zip(table["features"], table["columns"], strict=True))
        keys, rows = arrays[f"{table['name']}.keys"], conforming(int, table["num_embeddings"])
        lookup = LOOKUPS[table["kind"]](table["name"], rows, members, keys)
        if any((column in ids) == isinstance(lookup, Buckets) for column in lookup.columns):
            raise ValueError(f"table {lookup.name!r} cannot look up the columns {lookup.columns}")
        growth = without_prefix(f"{lookup.name}.growth/", arrays)
        tables.append(replace(lookup, growth=Growth(**growth)) if growth else lookup)
    features = conforming(list[str], [name for table in tables for name in table.features])
    if len(set(features)) < len(features) or len({table.name for table in tables}) < len(tables):
        raise ValueError("two features, or two tables, have one name")
    return tables
