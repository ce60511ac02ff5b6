"""The fitted mapping from raw rows to table rows and scaled numbers."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from recsys.config.dataset import NO_GROUP
from recsys.data.arrays import (
    Columns,
    as_columns,
    bag_lengths,
    bag_values,
    is_placeholder,
    vector_values,
    with_prefix,
    without_prefix,
)
from recsys.data.derive.columns import derive, derived_columns
from recsys.data.derive.event_log import EventLog
from recsys.data.derive.live_state import LiveState
from recsys.data.derive.seen_rows import SeenRows
from recsys.data.derive.side_tables import SideRows, join
from recsys.data.encode import stored
from recsys.data.encode.drift import MissingNumbers, UnknownIds
from recsys.data.encode.lookups import Growth, RawIds, TableLookup, Vocabulary
from recsys.data.encode.records import Column, EncodedRows, HistoryLayout, RecordLayout
from recsys.data.encode.scaling import Scaling
from recsys.data.parse.rows import WEIGHT, parse_rows, weights_column, without_unused_label
from recsys.data.schema import BINARY, Schema
from recsys.tables import Attended

if TYPE_CHECKING:
    from recsys.data.batch import Batch

_EXPORTED_ROWS = 4096


def dense_columns(schema: Schema) -> dict[str, tuple[str, ...]]:
    """The columns that give dense values, in order, each with the names of its values."""
    derived = (column.name for column in derived_columns(schema) if column.scaling is not None)
    vectors = {
        name: tuple(f"{name}[{at}]" for at in range(width)) for name, width in sorted(schema.vectors.items())
    }
    return {name: (name,) for name in (*schema.dense, *derived)} | vectors


class FeatureEncoder:
    """Turns raw rows into batches, in the same way in training and in prediction.

    Attributes:
        schema: The raw columns, and how they are read.
        tables: The embedding tables that a model needs. A batch's features come in this order.
        features: Each of their features, with its table.
        scaling: That of the dense values.
        label_moments: With `dataset.labels`, each one's mean and deviation over the training rows that have
            it. For `log_regression` they are those of log(1 + y).
        dense_keys: The names of the columns of a batch's `dense`.
        sequences: The lists that are attended to, histories among them.
        side_rows: The rows of each side table, by its name.
        event_log: The histories and rates, as they stood at the end of the run's rows.
        seen_rows: The fingerprints of the rows of its runs.
    """

    def __init__(
        self,
        schema: Schema,
        tables: Sequence[TableLookup],
        scaling: Scaling,
        row_counts: Mapping[str, np.ndarray] | None = None,
        *,
        label_moments: Mapping[str, tuple[float, float]] | None = None,
        side_rows: Mapping[str, SideRows] | None = None,
        event_log: EventLog | None = None,
        seen_rows: SeenRows | None = None,
    ) -> None:
        self.schema, self.scaling, self.seen_rows = schema, scaling, seen_rows or SeenRows()
        self.side_rows, self.event_log = dict(side_rows or {}), event_log or EventLog()
        self._dense_columns = dense_columns(schema)
        self.dense_keys = tuple(key for keys in self._dense_columns.values() for key in keys)
        self.label_moments = dict(label_moments or {})
        self.tables = tuple(tables)
        self.features = [(feature, table) for table in tables for feature in table.members]
        features = [feature for feature, _ in self.features]
        names = {feature.column: feature.name for feature in features}
        extras = {
            history.name: tuple(names[column] for column in history.extras) for history in schema.histories
        }
        self.sequences = tuple(
            Attended(names[column], names[query], extras.get(column, ())) for column, query in schema.attended
        )
        self._lists = {*schema.lists, *schema.history_lists}
        lookups = {feature.column: table for feature, table in self.features}
        self.layout = RecordLayout(
            self.num_dense,
            features=tuple(feature.name for feature in features),
            bags=tuple(feature.name for feature in features if feature.column in self._lists),
            weighted=tuple(feature.name for feature in features if feature.column in schema.list_weights),
            dense_keys=self.dense_keys,
            label_keys=tuple(schema.targets),
            label_shape=(len(schema.labels),) if schema.labels else (),
            has_weights=schema.weight is not None,
            has_groups=schema.group is not None,
            has_raw_ids=any(isinstance(table, RawIds) for table in tables),
            histories=tuple(
                HistoryLayout(
                    tuple(names[column] for column in history.columns),
                    lookups[history.extras[0]] if history.ages else None,
                    history.length,
                )
                for history in schema.histories
            ),
            has_binary_labels={*schema.targets.values()} == {BINARY},
            table_rows={feature.name: table.num_embeddings for feature, table in self.features},
        )
        self._row_counts = row_counts or {
            table.name: np.zeros(table.num_embeddings, np.int64) for table in tables
        }
        self.unknown_ids = UnknownIds(self.features, self._row_counts)

    @property
    def num_dense(self) -> int:
        return len(self.dense_keys)

    @property
    def sources(self) -> dict[str, tuple[tuple[str, ...], tuple[str, ...]]]:
        """For each column, history and rate, the `dense_keys` and the sparse features that come from it."""
        origins = {column.name: column.source for column in derived_columns(self.schema)}
        parts: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for column, keys in self._dense_columns.items():
            parts[origins.get(column, column)][0].extend(keys)
        for feature, _ in self.features:
            parts[origins.get(feature.column, feature.column)][1].append(feature.name)
        return {name: (tuple(dense), tuple(sparse)) for name, (dense, sparse) in parts.items()}

    @property
    def growths(self) -> dict[str, Growth]:
        """Of the vocabularies that have grown, by name."""
        return {
            table.name: table.growth
            for table in self.tables
            if isinstance(table, Vocabulary) and table.growth
        }

    def rows_in(self, earlier: "FeatureEncoder") -> dict[str, np.ndarray]:
        """For each vocabulary that has grown, the row that each row's id had in `earlier`, or 0."""
        return {
            table.name: np.pad(before.rows(table.keys), (1, 0))
            for table, before in zip(self.tables, earlier.tables, strict=True)
            if isinstance(table, Vocabulary) and table.growth
        }

    def encode(self, rows: pa.Table) -> "Batch":
        """Columns are found by name and others are ignored. Without labels, `labels` is None.

        Histories and rates are those of a prediction: they never take in `rows` themselves.
        """
        from recsys.data.encode.batches import batch_of  # It imports torch.

        return batch_of(self.layout, self._encode_raw(rows))

    def _encode_raw(self, rows: pa.Table) -> EncodedRows:
        parsed = parse_rows(without_unused_label(self.schema.select(rows), self.schema), self.schema)
        return self.encode_parsed(join(parsed, self.schema, self.side_rows))

    def encode_parsed(self, parsed: pa.Table, event_log: EventLog | None = None) -> EncodedRows:
        """Parsed and joined rows. `event_log` is by default the stored one."""
        columns = as_columns(parsed)
        return self.encode_derived(
            columns | derive(columns, self.schema, event_log or self.event_log), len(parsed)
        )

    def encode_derived(self, columns: Columns, rows: int) -> EncodedRows:
        """What `look_up` gives, with any labels, weights and groups."""
        schema, outcomes = self.schema, {}
        if schema.label in columns:
            labels = np.stack([columns[name] for name in schema.targets])
            outcomes["labels"] = labels.T if schema.labels else labels[0]
            if schema.weight is not None:
                outcomes["weights"] = columns[WEIGHT]
            if schema.group is not None:
                groups = columns[schema.group]
                outcomes["groups"] = np.where(is_placeholder(groups), NO_GROUP, groups.view(np.int64))
        dense, features = self.look_up(columns, rows)
        return EncodedRows(dense.T, features, outcomes)

    def look_up(self, columns: Columns, rows: int) -> tuple[np.ndarray, list[Column]]:
        """The dense values, `[values, rows]`, and each feature's table rows.

        A column may have one row. Lists without weights may come as a `Column` of their hashes.
        """
        numbers, start = np.empty((self.num_dense, rows), np.float32), 0
        for name, keys in self._dense_columns.items():
            values = vector_values(columns[name]).T if name in self.schema.vectors else columns[name]
            numbers[start : (start := start + len(keys))] = values
        self.scaling.apply_(numbers)
        features = []
        for feature, table in self.features:
            values = columns[name := feature.column]
            if isinstance(values, Column):
                features.append(Column(table.rows(values.values), values.lengths))
            elif name in self._lists:
                weighted = name in self.schema.list_weights
                weights = bag_values(columns[weights_column(name)]) if weighted else None
                features.append(Column(table.rows(bag_values(values)), bag_lengths(values), weights))
            else:
                features.append(Column(table.rows(values)))
        return numbers, features

    def row_counts(self, table_name: str) -> np.ndarray:
        """`[num_embeddings]`, int64: how often the training rows look up each row of a table."""
        return self._row_counts[table_name].copy()

    def add_counts(self, table_name: str, rows: np.ndarray, counts: np.ndarray) -> None:
        """Add to the `row_counts` of distinct `rows`. This is done while the cache is written."""
        self._row_counts[table_name][rows] += counts

    def missing_numbers(self) -> MissingNumbers:
        """A new counter of them."""
        columns = [name for name, keys in self._dense_columns.items() for _ in keys]
        return MissingNumbers(columns, self.scaling.required)

    def uncounted(self, schema: Schema) -> Self:
        """This encoder for `schema`'s form of files, with no training rows counted."""
        return self.replaced(schema=schema, row_counts=None)

    def with_counts_of(self, other: "FeatureEncoder") -> Self:
        """This encoder, with the training counts of an earlier one added."""
        earlier = dict(other._row_counts)
        for name, rows in self.rows_in(other).items():
            earlier[name] = earlier[name][rows]
            earlier[name][1:][rows[1:] == 0] = 0
        return self.replaced(
            row_counts={name: counts + earlier[name] for name, counts in self._row_counts.items()}
        )

    def with_vocabulary(self, name: str, keys: np.ndarray, admit_after: int) -> Self:
        """This encoder with a vocabulary of the sorted hashes `keys` in the place of a raw-id table."""
        at, raw = next((at, table) for at, table in enumerate(self.tables) if table.name == name)
        tables = [
            *self.tables[:at],
            Vocabulary(name, len(keys) + 1, raw.members, keys),
            *self.tables[at + 1 :],
        ]
        counts = self._row_counts[name][raw.counted(keys)]
        cold = max(self._row_counts[name].sum() - counts.sum(), 0) + len(keys) * (admit_after - 1)
        return self.replaced(tables=tables, row_counts={**self._row_counts, name: np.append(cold, counts)})

    def with_merged_counts(self) -> Self:
        """This encoder with two training counts for each table: of row 0, and of all others together.

        It cannot grow further, and keeps only a small sample of its rows' fingerprints.
        """
        tables = [
            replace(table, growth=None) if isinstance(table, Vocabulary) else table for table in self.tables
        ]
        counts = {name: np.array([uses[0], uses[1:].sum()]) for name, uses in self._row_counts.items()}
        for table in self.tables:
            if isinstance(table, Vocabulary):
                counts[table.name] += [-table.cold_starts, table.cold_starts]
        seen = replace(self.seen_rows.sampled(_EXPORTED_ROWS), withheld=SeenRows().withheld)
        return self.replaced(tables=tables, row_counts=counts, seen_rows=seen)

    def with_state(self, state: LiveState) -> Self:
        """This encoder with what has been posted since its log ended. It takes no time."""
        encoder = copy(self)
        encoder.event_log, encoder.side_rows = state.event_log, dict(state.side_rows)
        return encoder

    def replaced(self, **changes: Any) -> Self:
        """A copy with other arguments of the constructor."""
        names = ("schema", "tables", "scaling", "label_moments", "side_rows", "event_log", "seen_rows")
        arguments: dict[str, Any] = {name: getattr(self, name) for name in names} | {
            "row_counts": self._row_counts
        }
        return type(self)(**arguments | changes)

    def share_indexes(self, path: Path) -> None:
        """Keep the vocabularies' indexes in a file that other processes map too. The first one writes it."""
        tables = {table.name: table for table in self.tables if isinstance(table, Vocabulary)}
        if not path.exists():
            stored.cache_arrays({name: table.index for name, table in tables.items()}, path)
        for name, index in stored.read_arrays(path, mapped=True).items():
            vars(tables[name])["index"] = index

    def digest(self) -> str:
        """Equal for encoders that encode alike, whether fitted or loaded."""
        digest = hashlib.sha256(json.dumps(self._description(), sort_keys=True).encode())
        for array in self._fitted_arrays().values():
            digest.update(array.ravel().data)
        return digest.hexdigest()

    def save(self, directory: str | os.PathLike[str]) -> dict[str, str]:
        """Write `encoder.json` and `encoder.safetensors` into `directory`. Returns the SHA-256s it took."""
        counts = {f"{name}.counts": counts for name, counts in self._row_counts.items()}
        return stored.write(Path(directory), self._description(), self._fitted_arrays() | counts)

    @classmethod
    def load(cls, directory: str | os.PathLike[str], *, mapped: bool = False) -> Self:
        """With `mapped`, the arrays stay in their file, which must then not change."""
        with stored.reading(Path(directory), mapped=mapped) as (description, arrays):
            schema = stored.schema_of(description)
            if sum(schema.vectors.values()) > len(arrays["dense_mean"]):
                raise ValueError("its vectors are wider than its dense values")
            tables = stored.tables_of(description, arrays, schema)
            moments = description.get("label_moments", {})
            encoder = cls(
                schema,
                tables,
                Scaling(*(arrays[f"dense_{field.name}"] for field in fields(Scaling))),
                {table.name: arrays[f"{table.name}.counts"] for table in tables},
                label_moments={name: (mean, std) for name, (mean, std) in moments.items()},
                side_rows={
                    table.name: SideRows.from_arrays(without_prefix(f"side/{at}/", arrays))
                    for at, table in enumerate(schema.side_tables)
                },
                event_log=EventLog.from_arrays(
                    [timeline.name for timeline in schema.timelines], without_prefix("past/", arrays)
                ),
                seen_rows=SeenRows.from_arrays(without_prefix("seen/", arrays)),
            )
            # See that the parts fit. A checksum does not say so, and the first release wrote none.
            encoder._encode_raw(pa.table(dict.fromkeys((*schema.outcomes, *schema.inputs), pa.nulls(0))))
            return encoder

    def _description(self) -> dict[str, Any]:
        moments = {"label_moments": self.label_moments} if self.label_moments else {}
        return stored.describe(self.schema, self.tables) | moments

    def _fitted_arrays(self) -> dict[str, np.ndarray]:
        arrays = with_prefix("dense_", vars(self.scaling)) | with_prefix("seen/", self.seen_rows.arrays())
        arrays |= {f"{table.name}.keys": table.keys for table in self.tables}
        for name, growth in self.growths.items():
            arrays |= with_prefix(f"{name}.growth/", growth._asdict())
        for at, table in enumerate(self.schema.side_tables):
            arrays |= with_prefix(f"side/{at}/", self.side_rows[table.name].arrays())
        return arrays | with_prefix("past/", self.event_log.arrays())
