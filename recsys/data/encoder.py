"""The fitted mapping from raw rows to model inputs, and its saved form."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import safetensors
import safetensors.numpy

from recsys.data.bags import bag_lengths, bag_values, make_bags
from recsys.data.batch import Batch
from recsys.data.columns import is_blank, plain
from recsys.data.errors import DataError
from recsys.data.lookups import Buckets, HashedIds, TableLookup, Vocabulary
from recsys.data.parsing import parse_rows, weights_column
from recsys.data.records import EncodedRows, RecordLayout
from recsys.data.schema import Schema

FORMAT_VERSION = 1
_DESCRIPTION_FILE = "encoder.json"
_ARRAYS_FILE = "encoder.safetensors"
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
    """

    def __init__(
        self,
        schema: Schema,
        tables: Sequence[TableLookup],
        dense_mean: np.ndarray,
        dense_scale: np.ndarray,
        row_counts: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.schema = schema
        self.tables = tuple(tables)
        columns = {f: column for t in tables for f, column in zip(t.features, t.columns, strict=True)}
        self.layout = RecordLayout(
            self.num_dense,
            features=tuple(columns),
            bags=tuple(feature for feature, column in columns.items() if column in schema.lists),
            weighted=tuple(feature for feature, column in columns.items() if column in schema.list_weights),
            dense_keys=schema.dense,
            label_keys=(schema.label,),
        )
        self._dense_mean = dense_mean
        self._dense_scale = dense_scale
        self._row_counts = row_counts or {
            table.name: np.zeros(table.num_embeddings, np.int64) for table in tables
        }

    @property
    def num_dense(self) -> int:
        return len(self.schema.dense)

    def encode(self, rows: pa.Table) -> Batch:
        """Columns are found by name and others are ignored. Without labels, `labels` is None."""
        columns = {name: rows.column(at) for name, at in self.schema.find_columns(rows.column_names).items()}
        label = self.schema.label
        if label in columns and is_blank(plain(columns[label])):
            del columns[label]
        encoded = self.encode_parsed(parse_rows(pa.table(columns), self.schema))
        return self.layout.batch(encoded, labelled=label in columns)

    def encode_parsed(self, parsed: pa.Table) -> EncodedRows:
        """The result of `parse_rows`, in the form that the cache stores."""
        # A field of the record in each row, as writing them straight into records would stride over memory.
        # The spare columns keep rows from being a power of two apart, which makes transposing slow.
        words = np.zeros((self.layout.dtype.itemsize // 4, len(parsed) + 16), np.int32)[:, : len(parsed)]
        numbers, ids = words[: 1 + self.num_dense].view(np.float32), iter(words[1 + self.num_dense :])
        if self.schema.label in parsed.column_names:
            numbers[0] = parsed[self.schema.label].to_numpy()
        for index, column in enumerate(self.schema.dense):
            logs = signed_log(parsed[column].to_numpy())
            scaled = (logs - self._dense_mean[index]) / self._dense_scale[index]
            numbers[1 + index] = np.where(np.isnan(scaled), 0, scaled)
        bags, weights = {}, {}
        for table in self.tables:
            for feature, column in zip(table.features, table.columns, strict=True):
                if feature not in self.layout.bags:
                    next(ids)[:] = table.rows(parsed[column].to_numpy())
                    continue
                hashes = plain(parsed[column])
                bags[feature] = make_bags(bag_lengths(hashes), table.rows(bag_values(hashes)))
                if feature in self.layout.weighted:
                    weights[feature] = plain(parsed[weights_column(column)])
        records = np.ascontiguousarray(words.T).reshape(-1).view(self.layout.dtype)
        return EncodedRows(records, bags, weights)

    def row_counts(self, table_name: str) -> np.ndarray:
        """`[num_embeddings]`, int64: how often the training rows look up each row of a table."""
        return self._row_counts[table_name].copy()

    def count_training_rows(self, rows: EncodedRows) -> None:
        """Add to `row_counts`. This is the last part of fitting, done while the cache is written."""
        ids = dict(zip(self.layout.singles, rows.records["ids"].T, strict=True))
        ids |= {feature: bag_values(bags) for feature, bags in rows.bags.items()}
        for table in self.tables:
            for feature in table.features:
                np.add.at(self._row_counts[table.name], ids[feature], 1)

    def with_merged_counts(self) -> Self:
        """This encoder with two training counts for each table: of row 0, and of all others together."""
        counts = {name: np.array([own[0], own[1:].sum()]) for name, own in self._row_counts.items()}
        return type(self)(self.schema, self.tables, self._dense_mean, self._dense_scale, counts)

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
        description = {
            "format_version": FORMAT_VERSION,
            "arrays_sha256": hashlib.sha256(arrays).hexdigest(),
            **self._description(),
        }
        folder = Path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in ((_ARRAYS_FILE, arrays), (_DESCRIPTION_FILE, json.dumps(description).encode())):
            partial = folder / f"{name}.partial"
            partial.write_bytes(content)
            partial.replace(folder / name)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        description_path, arrays_path = Path(directory, _DESCRIPTION_FILE), Path(directory, _ARRAYS_FILE)
        try:
            description = json.loads(description_path.read_bytes())
            if description["format_version"] != FORMAT_VERSION:
                raise DataError(
                    f"{description_path} has format version {description['format_version']}, but this "
                    f"release reads version {FORMAT_VERSION}; upgrade recsys"
                )
            content = arrays_path.read_bytes()
            if hashlib.sha256(content).hexdigest() != description["arrays_sha256"]:
                raise DataError(f"{arrays_path} is damaged, or does not belong to {_DESCRIPTION_FILE}")
            return cls._restore(description, safetensors.numpy.load(content))
        except DataError:
            raise
        except OSError as error:
            raise DataError(f"cannot read the feature encoder: {error}") from error
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise DataError(f"{description_path} is damaged: {type(error).__name__}: {error}") from error

    @classmethod
    def _restore(cls, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        roles = {field.name: description["schema"][field.name] for field in fields(Schema)}
        roles.update({key: tuple(value) for key, value in roles.items() if isinstance(value, list)})
        tables = [
            _LOOKUPS[table["kind"]](
                table["name"],
                table["num_embeddings"],
                tuple(table["features"]),
                tuple(table["columns"]),
                arrays[f"{table['name']}.keys"],
            )
            for table in description["tables"]
        ]
        return cls(
            Schema(**roles),
            tables,
            arrays["dense_mean"],
            arrays["dense_scale"],
            {table.name: arrays[f"{table.name}.counts"] for table in tables},
        )

    def _description(self) -> dict[str, Any]:
        stored = ("kind", "name", "num_embeddings", "features", "columns")
        tables = [{field: getattr(table, field) for field in stored} for table in self.tables]
        return {"schema": asdict(self.schema), "tables": tables}

    def _fitted_arrays(self) -> dict[str, np.ndarray]:
        keys = {f"{table.name}.keys": table.keys for table in self.tables}
        return {"dense_mean": self._dense_mean, "dense_scale": self._dense_scale, **keys}
