"""What the columns hold, measured in bounded memory: as a table to print, and as warnings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tabulate import tabulate

from recsys.config.columns import TIME_UNITS
from recsys.data.arrays import MISSING_HASH, bag_lengths, count_distinct, mix, plain, vector_values
from recsys.data.encode.counting import ColumnCounts
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.parse.rows import TIME
from recsys.data.parse.times import NEAR_1970
from recsys.data.schema import BINARY, Schema

_KEPT_HASHES = 16_384  # Counts above this are estimates, with a standard error under 1%.
_MOST_WAITING = 32
_FEWEST_STEPS = 100  # Of float32, within a dense column.
_FEWEST_ROWS = 20
_FIRST_SERIAL_DATE = 30_000  # A spreadsheet's number for a day in 1982.
_KINDS_OF_ROW = {"hash": "hashed ", "raw": "raw-id "}


@dataclass
class ColumnProfile:
    """Distinct values are counted from the smallest hashes: the more there are, the smaller those get."""

    missing: int = 0
    values: int = 0
    longest: int = 1
    _found: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, np.uint64)])
    _bound: np.uint64 | None = None  # No hash above it can be among the smallest.

    @property
    def is_exact(self) -> bool:
        return len(self._smallest()) < _KEPT_HASHES

    @property
    def distinct(self) -> int:
        if self.is_exact:
            return len(self._smallest())
        return min((_KEPT_HASHES - 1) * 2**64 // int(self._smallest()[-1]), self.values)

    def merge(self, other: "ColumnProfile") -> None:
        self.missing, self.values = self.missing + other.missing, self.values + other.values
        self.longest = max(self.longest, other.longest)
        hashes = other._smallest()
        self._found.append(hashes if self._bound is None else hashes[hashes < self._bound])
        if sum(map(len, self._found)) > 4 * _KEPT_HASHES or len(self._found) > _MOST_WAITING:
            self._smallest()

    def _smallest(self) -> np.ndarray:
        if len(self._found) > 1:
            self._found = [count_distinct(np.concatenate(self._found))[0][:_KEPT_HASHES].copy()]
            self._bound = self._found[0][-1] if len(self._found[0]) == _KEPT_HASHES else None
        return self._found[0]


def _profile_numbers(values: np.ndarray) -> ColumnProfile:
    bits, counts = count_distinct(values.view(np.uint32))
    is_nan = np.isnan(bits.view(np.float32))
    missing = int(counts[is_nan].sum())
    hashes = np.sort(mix(bits[~is_nan].astype(np.uint64)))[:_KEPT_HASHES]
    return ColumnProfile(missing, len(values) - missing, 1, [hashes])


def _profile_ids(column: pa.ChunkedArray, found: ColumnCounts) -> ColumnProfile:
    firsts = np.concatenate([hashes[: _KEPT_HASHES + 1] for hashes, _ in found])
    smallest = count_distinct(firsts[firsts != MISSING_HASH])[0][:_KEPT_HASHES]
    missing, longest = sum(int(counts[hashes == MISSING_HASH].sum()) for hashes, counts in found), 1
    values = sum(int(counts.sum()) for _, counts in found) - missing
    if pa.types.is_large_list(column.type):
        lengths = np.concatenate(list(map(bag_lengths, column.chunks)))
        missing, longest = int((lengths == 0).sum()), int(lengths.max(initial=1))
    return ColumnProfile(missing, values, longest, [smallest])


class Profile:
    """Of some parsed rows, whose `ids` have been counted. The profiles of several parts merge."""

    def __init__(self, parsed: pa.Table, ids: Mapping[str, ColumnCounts], schema: Schema) -> None:
        self.schema, self.rows = schema, len(parsed)
        labels = {name: parsed[name].to_numpy() for name in schema.targets}
        self.labelled = {name: int(np.count_nonzero(~np.isnan(y))) for name, y in labels.items()}
        self.label_sums = {name: float(np.nansum(y, dtype=np.float64)) for name, y in labels.items()}
        self.columns = {name: _profile_numbers(parsed[name].to_numpy()) for name in schema.dense}
        self.columns |= {
            name: _profile_ids(parsed[name], ids[name]) for name in (*schema.categorical, *schema.lists)
        }
        self.missing_vectors = {
            name: int(np.isnan(vector_values(plain(parsed[name]))).all(1).sum()) for name in schema.vectors
        }
        # The earliest and the latest of each part.
        self.times = [] if schema.time is None else list(pc.min_max(parsed[TIME]).as_py().values())

    def merge(self, other: "Profile") -> None:
        self.rows += other.rows
        self.times += other.times
        for name, column in self.columns.items():
            column.merge(other.columns[name])
        for name in self.labelled:
            self.labelled[name] += other.labelled[name]
            self.label_sums[name] += other.label_sums[name]
        for name in self.missing_vectors:
            self.missing_vectors[name] += other.missing_vectors[name]


def summarize(profile: Profile, encoder: FeatureEncoder, notes: Sequence[str]) -> str:
    rows = [
        [name if name.isprintable() else repr(name), *rest] for name, *rest in _describe(profile, encoder)
    ]
    sides = ("left", "left", "right", "right", "left")
    return "\nnote: ".join([tabulate(rows, tablefmt="plain", colalign=sides, disable_numparse=True), *notes])


def _describe(profile: Profile, encoder: FeatureEncoder) -> Iterator[tuple[str, str, str, str, str]]:
    schema = profile.schema
    yield "Column", "Role", "Distinct", "Missing", "Table"
    rule = "" if schema.label_threshold is None else f" >= {schema.label_threshold:g}"
    for name, kind in schema.targets.items():
        mean = profile.label_sums[name] / max(profile.labelled[name], 1)
        role = f"label{rule}, {mean:.1%} positive" if kind == BINARY else f"{kind} label, mean {mean:.4g}"
        yield name, role, "", f"{1 - profile.labelled[name] / profile.rows:.1%}" if schema.labels else "", ""
    others = {
        history.where: "condition" for history in schema.histories if history.where not in schema.targets
    }
    for column_name, role in (others | {schema.weight: "weight"} | dict.fromkeys(schema.keys, "key")).items():
        if column_name is not None:
            yield column_name, role, "", "", ""
    if schema.time is not None:
        first, last = (np.datetime64(end(profile.times), "ns").astype("M8[D]") for end in (min, max))
        yield schema.time, f"time, {first} to {last}", "", "", ""
    for name, width in schema.vectors.items():
        yield name, f"vector of {width}", "", f"{profile.missing_vectors[name] / profile.rows:.1%}", ""
    tables = {column: table for table in encoder.tables for column in table.columns}
    for name, column in profile.columns.items():
        role = "dense" if name in schema.dense else "categorical"
        if name in schema.lists:
            kind = "weighted list" if name in schema.list_weights else "list"
            role = f"{kind}, mean {column.values / profile.rows:.1f} ids"
        size = ""
        if table := tables.get(name):
            rows = f"{table.num_embeddings:,} {_KINDS_OF_ROW.get(table.kind, '')}row"
            size = f"{table.name}: {rows}{'s' * (table.num_embeddings != 1)}"
        distinct = f"{'' if column.is_exact else '~'}{column.distinct:,}"
        yield name, role, distinct, f"{column.missing / profile.rows:.1%}", size
    for history in schema.histories:
        yield history.name, f"history of up to {history.length} ids", "", "", tables[history.name].name
    for rate in schema.rates:
        yield rate.name, "running count and rates" if rate.of else "running count", "", "", ""


def misleading_columns(profile: Profile, sample: pa.Table, rounded: Sequence[str]) -> Iterator[str]:
    """`rounded` are the dense columns that are known to lose distinct values in float32."""
    schema = profile.schema
    remedy = "" if schema.criteo else "; leave it out with dataset.ignore"
    binary = [name for name, kind in schema.targets.items() if kind == BINARY]
    for label in binary:
        if (positives := profile.label_sums[label]) in (0, profile.labelled[label]):
            where = f" in column {label!r}" if schema.labels else ""
            yield f"every label{where} is {int(positives > 0)}, so there is nothing to learn"
    if profile.times:
        # Times that count from the log's own start are near 1970 too, but begin near 0.
        first, last = min(profile.times), max(profile.times)
        unit = TIME_UNITS.get(schema.time_unit)
        if unit and first >= _FIRST_SERIAL_DATE * unit and last < min(2 * first, NEAR_1970):
            yield (
                f"column {schema.time!r} is read as {schema.time_unit} since 1970, which puts it before "
                "1974; check dataset.time_unit, or write dates like 2024-05-31"
            )
    for name, missing in profile.missing_vectors.items():
        if missing == profile.rows:
            yield f"column {name!r} has no values{remedy}"
    for name, column in profile.columns.items():
        if column.values == 0:
            yield f"column {name!r} has no values{remedy}"
        elif name in schema.lists:
            if column.longest == 1:
                yield f"column {name!r} never holds two ids; check dataset.list_separator"
        elif name in schema.categorical and column.distinct >= max(0.97 * profile.rows, _FEWEST_ROWS):
            amounts = "" if schema.criteo else ", or name it in dataset.dense if it holds amounts"
            yield f"column {name!r} is unique per row, or nearly, so its ids teach nothing{remedy}{amounts}"
        elif name in schema.dense and _is_flattened(sample[name].to_numpy(), column, name in rounded):
            yield (
                f"column {name!r} has values too close together for float32, which keeps {column.distinct} "
                "apart; subtract a base from them, such as the earliest time"
            )


def _is_flattened(values: np.ndarray, column: ColumnProfile, is_rounded: bool) -> bool:
    values = values[~np.isnan(values)].astype(np.float64)
    largest = np.abs(values).max(initial=0)
    is_narrow = largest >= 2**24 and np.ptp(values) < largest * _FEWEST_STEPS / 2**24
    return column.distinct < _FEWEST_STEPS and bool(is_rounded or is_narrow)
