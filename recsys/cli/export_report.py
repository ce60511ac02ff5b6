"""What an export cost, as `report.json` holds it and as it is printed."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from recsys.cli.printing import field
from recsys.inference.tradeoffs import relative_error
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.training.metrics import Scores

REPORT_FILE = "report.json"
_SPLIT_TITLES = {"valid": "Validation", "test": "Test"}


@dataclass(frozen=True)
class TableReport:
    bits: int
    rows: int
    kept_rows: int
    bytes_before: int
    bytes_after: int
    relative_error: float


def report_tables(
    before: EmbeddingBagCollection, after: QuantizedEmbeddingBagCollection
) -> dict[str, TableReport]:
    reports = {}
    for name, bits in after.bits.items():
        weight, packed, index_map = before.table(name), after.table(name), after.index_map(name)
        size = packed.nbytes + (0 if index_map is None else index_map.nbytes)
        error = relative_error(weight, after, name)
        reports[name] = TableReport(bits, len(weight), len(packed), weight.nbytes, size, error)
    return reports


@dataclass(frozen=True)
class ExportReport:
    """`scores` has the scores before and after for each split, or else `not_scored` says why not."""

    data_source: str
    settings: dict[str, Any]
    tables: dict[str, TableReport]
    artifact_bytes: int
    scores: dict[str, tuple[Scores, Scores]]
    not_scored: str | None

    def as_json(self) -> dict[str, Any]:
        before, after = self._table_bytes()
        splits = {
            name: {"before": asdict(old), "after": asdict(new)} for name, (old, new) in self.scores.items()
        }
        return {
            "data_source": self.data_source,
            "settings": self.settings,
            "artifact_bytes": self.artifact_bytes,
            "table_bytes": {"before": before, "after": after},
            **{name: splits.get(name) for name in _SPLIT_TITLES},
            "not_scored": self.not_scored,
            "tables": {name: asdict(table) for name, table in self.tables.items()},
        }

    def __str__(self) -> str:
        width = max(map(len, ["Table", *self.tables]))
        lines = [f"{'Table':<{width}}  Bits {'Rows':>13} {'Kept':>13} {'Size':>9} {'Error':>7}"]
        lines += [
            f"{name:<{width}}  {table.bits:>4} {table.rows:>13,} {table.kept_rows:>13,} "
            f"{_size(table.bytes_after):>9} {table.relative_error:>7.2%}"
            for name, table in self.tables.items()
        ]
        before, after = self._table_bytes()
        synthetic = self.data_source == "synthetic"
        lines += [
            "",
            field("Data", self.data_source + synthetic * ", so the scores say nothing about real clicks"),
            field("Tables", f"{_size(before)} -> {_size(after)} ({after / before:.0%})"),
            field("Size", f"{_size(self.artifact_bytes)}, with the tower, the encoder and the program"),
            *(field(_SPLIT_TITLES[name], _change(*pair)) for name, pair in self.scores.items()),
        ]
        if self.not_scored is not None:
            lines.append(field("Warning", f"accuracy was not measured: {self.not_scored}"))
        return "\n".join(lines)

    def _table_bytes(self) -> tuple[int, int]:
        tables = self.tables.values()
        return sum(table.bytes_before for table in tables), sum(table.bytes_after for table in tables)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _change(before: Scores, after: Scores) -> str:
    if before.auc is None or after.auc is None:
        auc = f"undefined ({before.auc_undefined or after.auc_undefined})"
    else:
        auc = f"{before.auc:.5f} -> {after.auc:.5f} ({after.auc - before.auc:+.5f})"
    return f"AUC {auc}, log loss {before.logloss:.5f} -> {after.logloss:.5f}, {after.rows:,} rows"


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
