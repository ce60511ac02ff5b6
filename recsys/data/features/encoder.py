"""The fitted mapping from raw rows to table rows and scaled numbers, and its saved form."""

import hashlib
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import safetensors
import safetensors.numpy

from recsys.config.dataset import FileForm
from recsys.data.arrays import bag_lengths, bag_values, make_bags, plain
from recsys.data.batch import Batch
from recsys.data.errors import DataError
from recsys.data.features.parsing import WEIGHT, parse_rows, weights_column, without_unused_label
from recsys.data.features.records import EncodedRows, RecordLayout
from recsys.data.schema import Schema
from recsys.storage import Fields, Format, StorageError, atomic_path, write_text

_MOST_COMPARED_EDGES = 100  # Up to here, comparing with every edge is faster than a binary search.
_FORMAT = Format("feature encoder", "encoder.json")
_ARRAYS_FILE = "encoder.safetensors"
_FORM_FIELDS = Fields(
    separator=None, quote='"', escape="none", decimal="point", text_encoding="utf-8", positive=None
)
# These are left out of a file where they mean what their absence does, so that its digest stays the same.
_LATER_FIELDS: dict[str, Any] = {"form": _FORM_FIELDS.read({}), "negative": None, "id_rules": 1}
_LATER_FIELDS |= {"labels": (), "label_kinds": (), "weight": None, "group": None, "keys": ()}
_SCHEMA_FIELDS = Fields(
    *("label", "dense", "categorical", "lists", "list_separator", "list_weights", "label_threshold"),
    *("headerless_columns", "criteo"),
    **_LATER_FIELDS,
)
_TABLE_FIELDS = Fields("kind", "name", "num_embeddings", "features", "columns")
_CHANCE = 0.01  # That so many ids are unknown in rows like the training ones.


@dataclass(frozen=True)
class Feature:
    """One input of a table, and the raw column behind it."""

    name: str
    column: str


@dataclass(frozen=True, eq=False)
class TableLookup(ABC):
    """An embedding table, and how values find their rows in it.

    Attributes:
        members: The features that share the table.
        keys: The sorted values that were fitted; each kind says what they are.
    """

    kind: ClassVar[str]

    name: str
    num_embeddings: int
    members: tuple[Feature, ...]
    keys: np.ndarray

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.members)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(feature.column for feature in self.members)

    @abstractmethod
    def rows(self, values: np.ndarray) -> np.ndarray:
        """The embedding row, as int32, for each id hash or number."""


class Vocabulary(TableLookup):
    """Row 0 is for unknown ids, and row `i + 1` for the id whose hash is `keys[i]`.

    Hashes stand in for the ids so that a lookup is vectorised, and needs no memory for text.
    """

    kind = "vocabulary"

    def rows(self, values: np.ndarray) -> np.ndarray:
        if len(self.keys) == 0:
            return np.zeros(len(values), np.int32)
        shift, guesses = self._index
        rows = guesses.take((values >> shift).view(np.int64))
        wrong = np.flatnonzero((self.keys.take(rows - 1) != values) & (rows > 0))
        others = values[wrong]
        found = self.keys.searchsorted(others, side="right")
        rows[wrong] = found * (self.keys[found - 1] == others)
        return rows

    @cached_property
    def _index(self) -> tuple[np.uint64, np.ndarray]:
        """For each value of a hash's top bits, the row of one key that has them, or 0.

        Hashes are uniform, so that guess spares most ids the binary search.
        """
        needed = len(self.keys).bit_length()
        bits = max(min(needed + 4, 20), needed + 1)
        shift, guesses = np.uint64(64 - bits), np.zeros(1 << bits, np.int32)
        guesses[(self.keys >> shift).view(np.int64)] = np.arange(1, len(self.keys) + 1, dtype=np.int32)
        return shift, guesses


class HashedIds(TableLookup):
    """The row is the id's hash modulo the size of the table. There are no keys."""

    kind = "hash"

    def rows(self, values: np.ndarray) -> np.ndarray:
        size = np.uint64(self.num_embeddings)
        # NumPy vectorises division by a scalar, but not the remainder.
        return (values - values // size * size).astype(np.int32)


class Buckets(TableLookup):
    """Row 0 is for missing numbers, row `i + 1` for those up to `keys[i]`, and the last for the rest."""

    kind = "buckets"

    def rows(self, values: np.ndarray) -> np.ndarray:
        if len(self.keys) > _MOST_COMPARED_EDGES:
            below = self.keys.searchsorted(values)
        else:
            below = (values > self.keys[:, None]).sum(0, dtype=np.uint8)
        return (below.astype(np.int32) + 1) * ~np.isnan(values)


_LOOKUPS: dict[str, Any] = {lookup.kind: lookup for lookup in (Vocabulary, HashedIds, Buckets)}


def signed_log(numbers: np.ndarray) -> np.ndarray:
    # For float32 values, `log` in float64 is exact enough, and several times faster than `log1p`.
    return np.copysign(np.log(np.abs(numbers).astype(np.float64) + 1), numbers)


class FeatureEncoder:
    """Turns raw rows into batches, in the same way in training and in prediction.

    A dense value is `(signed_log(x) - dense_mean) / dense_scale`, or 0 when it is missing.

    Attributes:
        schema: The raw columns, and how they are read.
        tables: The embedding tables that a model needs. A batch's features come in this order.
        label_moments: With `dataset.labels`, each one's mean and deviation over the training rows that have
            it. For `log_regression` they are those of log(1 + y).
    """

    def __init__(
        self,
        schema: Schema,
        tables: Sequence[TableLookup],
        dense_mean: np.ndarray,
        dense_scale: np.ndarray,
        row_counts: Mapping[str, np.ndarray] | None = None,
        *,
        label_moments: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self.schema = schema
        self.label_moments = dict(label_moments or {})
        self.tables = tuple(tables)
        self._features = [(feature, table) for table in tables for feature in table.members]
        features = [feature for feature, _ in self._features]
        self.layout = RecordLayout(
            self.num_dense,
            features=tuple(feature.name for feature in features),
            bags=tuple(feature.name for feature in features if feature.column in schema.lists),
            weighted=tuple(feature.name for feature in features if feature.column in schema.list_weights),
            dense_keys=schema.dense,
            label_keys=tuple(schema.targets),
            label_shape=(len(schema.labels),) if schema.labels else (),
            has_weights=schema.weight is not None,
            has_groups=schema.group is not None,
        )
        self._scalings = {"dense_mean": dense_mean, "dense_scale": dense_scale}
        self._dense = list(zip(schema.dense, dense_mean, dense_scale, strict=True))
        self._unknown_shares: dict[str, float] = {}
        self._row_counts = row_counts or {
            table.name: np.zeros(table.num_embeddings, np.int64) for table in tables
        }

    @property
    def num_dense(self) -> int:
        return len(self.schema.dense)

    @property
    def dense_keys(self) -> tuple[str, ...]:
        """The names of the columns of a batch's `dense`."""
        return self.schema.dense

    def encode(self, rows: pa.Table) -> Batch:
        """Columns are found by name and others are ignored. Without labels, `labels` is None."""
        parsed = parse_rows(without_unused_label(self.schema.select(rows), self.schema), self.schema)
        return self.layout.batch(
            self.encode_parsed(parsed), labelled=self.schema.label in parsed.column_names
        )

    def encode_parsed(self, parsed: pa.Table) -> EncodedRows:
        """The result of `parse_rows`, in the form that the cache stores."""
        # A field of the record in each row, as writing them straight into records would stride over memory.
        # The spare columns keep rows from being a power of two apart, which makes transposing slow.
        words = np.zeros((self.layout.dtype.itemsize // 4, len(parsed) + 16), np.int32)[:, : len(parsed)]
        labels = self.schema.targets
        numbers, ids = words.view(np.float32), iter(words[len(labels) + self.num_dense :])
        for index, (column, mean, scale) in enumerate(self._dense, len(labels)):
            scaled = (signed_log(parsed[column].to_numpy()) - mean) / scale
            numbers[index] = np.where(np.isnan(scaled), 0, scaled)
        bags, weights = {}, {}
        for feature, table in self._features:
            values = plain(parsed[feature.column])
            if feature.column in self.schema.lists:
                bags[feature.name] = make_bags(bag_lengths(values), table.rows(bag_values(values)))
            else:
                next(ids)[:] = table.rows(values.to_numpy())
            if feature.column in self.schema.list_weights:
                weights[feature.name] = plain(parsed[weights_column(feature.column)])
        is_labelled = self.schema.label in parsed.column_names
        for index, label in enumerate(labels if is_labelled else ()):
            numbers[index] = parsed[label].to_numpy()
        records = np.ascontiguousarray(words.T).reshape(-1).view(self.layout.dtype)
        if is_labelled and self.layout.has_weights:
            records["weight"] = parsed[WEIGHT].to_numpy()
        if is_labelled and self.layout.has_groups:
            records["group"] = parsed[self.schema.group].to_numpy().view(np.int64)
        return EncodedRows(records, bags, weights)

    def row_counts(self, table_name: str) -> np.ndarray:
        """`[num_embeddings]`, int64: how often the training rows look up each row of a table."""
        return self._row_counts[table_name].copy()

    def count_training_rows(self, rows: EncodedRows) -> None:
        """Add to `row_counts`. This is the last part of fitting, done while the cache is written."""
        for _, table, ids in self._looked_up(rows):
            np.add.at(self._row_counts[table.name], ids, 1)

    def count_unknown(self, rows: EncodedRows, *, hashed: bool = True) -> np.ndarray:
        """`[features, 2]`: how many ids of each feature the model has not learned, and how many there are.

        Args:
            hashed: Also go by the rows of hashed tables that training never looked up.
        """
        found = np.zeros((len(self._features), 2), np.int64)
        for at, (_, table, ids) in enumerate(self._looked_up(rows)):
            counts = self._row_counts[table.name]
            if isinstance(table, Vocabulary):
                found[at] = len(ids) - np.count_nonzero(ids), len(ids)
            elif hashed and isinstance(table, HashedIds) and len(counts) == table.num_embeddings:
                found[at] = len(ids) - np.count_nonzero(counts[ids]), len(ids)
        return found

    def unfamiliar_columns(self, found: np.ndarray) -> dict[str, str]:
        """From `count_unknown`, a warning by column where most ids are unknown, and far more than usual."""
        warnings = {}
        for (feature, table), (unknown, total) in zip(self._features, found.tolist(), strict=True):
            if 2 * unknown <= total:
                continue
            share, usual = unknown / total, self._usual_unknown_share(table)
            if usual < min(0.5, share - 0.25):
                # Chernoff's bound, so that a few rows are enough where training had hardly a rare id.
                surprise = sum(
                    n * math.log(n / total / p)
                    for n, p in ((unknown, usual), (total - unknown, 1 - usual))
                    if n
                )
                if math.exp(-surprise) < _CHANCE:
                    warnings[feature.column] = (
                        f"{share:.0%} of the ids in column {feature.column!r} are unknown to the model; "
                        "unless they are new, check that they are written as in the training data"
                    )
        return warnings

    def uncounted(self, schema: Schema) -> Self:
        """This encoder for `schema`'s form of files, with no training rows counted."""
        return self.replaced(schema=schema, row_counts=None)

    def with_counts_of(self, other: "FeatureEncoder") -> Self:
        """This encoder, with the training counts of an earlier one added."""
        counts = {name: own + other._row_counts[name] for name, own in self._row_counts.items()}
        return self.replaced(row_counts=counts)

    def with_merged_counts(self) -> Self:
        """This encoder with two training counts for each table: of row 0, and of all others together."""
        counts = {name: np.array([own[0], own[1:].sum()]) for name, own in self._row_counts.items()}
        return self.replaced(row_counts=counts)

    def replaced(self, **changes: Any) -> Self:
        """A copy with other arguments of the constructor."""
        own: dict[str, Any] = {name: getattr(self, name) for name in ("schema", "tables", "label_moments")}
        own.update(self._scalings, row_counts=self._row_counts)
        return type(self)(**own | changes)

    def digest(self) -> str:
        """Equal for encoders that encode alike, whether fitted or loaded."""
        digest = hashlib.sha256(json.dumps(self._description(), sort_keys=True).encode())
        for array in self._fitted_arrays().values():
            digest.update(array.tobytes())
        return digest.hexdigest()

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write `encoder.json` and `encoder.safetensors` into `directory`."""
        counts = {f"{name}.counts": counts for name, counts in self._row_counts.items()}
        arrays = safetensors.numpy.save(self._fitted_arrays() | counts)
        checksum = hashlib.sha256(arrays).hexdigest()
        description = {"format_version": _FORMAT.version, "arrays_sha256": checksum, **self._description()}
        # File by file, as the folder may be the user's own. The checksum ties the two together.
        with atomic_path(Path(directory, _ARRAYS_FILE)) as draft:
            draft.write_bytes(arrays)
        write_text(Path(directory, _FORMAT.manifest), json.dumps(description))

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        folder = Path(directory)
        try:
            description = _FORMAT.read(folder)
            with _FORMAT.interpreting(folder):
                _FORMAT.verify(folder, {"files": {_ARRAYS_FILE: {"sha256": description["arrays_sha256"]}}})
                return cls._restore(description, safetensors.numpy.load((folder / _ARRAYS_FILE).read_bytes()))
        except (StorageError, OSError, safetensors.SafetensorError) as error:
            raise DataError(f"cannot read the feature encoder: {error}") from error

    @classmethod
    def _restore(cls, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        roles = _SCHEMA_FIELDS.read(description["schema"])
        roles.update({key: tuple(value) for key, value in roles.items() if isinstance(value, list)})
        roles["form"] = FileForm(**_FORM_FIELDS.read(roles["form"]))
        tables = []
        for table in map(_TABLE_FIELDS.read, description["tables"]):
            members = tuple(Feature(*own) for own in zip(table["features"], table["columns"], strict=True))
            keys = arrays[f"{table['name']}.keys"]
            tables.append(_LOOKUPS[table["kind"]](table["name"], table["num_embeddings"], members, keys))
        counts = {table.name: arrays[f"{table.name}.counts"] for table in tables}
        moments = {name: (mean, std) for name, (mean, std) in description.get("label_moments", {}).items()}
        return cls(
            Schema(**roles),
            tables,
            arrays["dense_mean"],
            arrays["dense_scale"],
            counts,
            label_moments=moments,
        )

    def _description(self) -> dict[str, Any]:
        fields = _SCHEMA_FIELDS.of(self.schema) | {"form": _FORM_FIELDS.of(self.schema.form)}
        schema = {name: own for name, own in fields.items() if (name, own) not in _LATER_FIELDS.items()}
        moments = {"label_moments": self.label_moments} if self.label_moments else {}
        return {"schema": schema, "tables": list(map(_TABLE_FIELDS.of, self.tables)), **moments}

    def _usual_unknown_share(self, table: TableLookup) -> float:
        """By Good and Turing's estimate: the training ids that have no row, or were seen just once."""
        if table.name not in self._unknown_shares:
            counts = self._row_counts[table.name]
            rowless = counts[0] if isinstance(table, Vocabulary) else 0
            if len(counts) == table.num_embeddings:
                once = int(np.count_nonzero(counts == 1))
            else:  # The fewest that merged counts allow.
                once = max(2 * len(table.keys) - counts[1], 0)
            self._unknown_shares[table.name] = float((rowless + once + 1) / (counts.sum() + 1))
        return self._unknown_shares[table.name]

    def _fitted_arrays(self) -> dict[str, np.ndarray]:
        return self._scalings | {f"{table.name}.keys": table.keys for table in self.tables}

    def _looked_up(self, rows: EncodedRows) -> Iterator[tuple[Feature, TableLookup, np.ndarray]]:
        """Each feature with its table, and the rows of it that `rows` read."""
        singles = iter(rows.records["ids"].T)
        for feature, table in self._features:
            bags = rows.bags.get(feature.name)
            yield feature, table, next(singles) if bags is None else bag_values(bags)
