"""Files of predictions and of scores. They replace earlier ones, and never the input or other data."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from recsys.display import progress_bar
from recsys.errors import ConfigError
from recsys.inference.predictor import Predictor
from recsys.metrics import Scores
from recsys.storage import atomic_path

COLUMN = "probability"


def output_columns(predictor: Predictor) -> list[str]:
    return predictor.model.tasks.labels if predictor.model.tasks.named else [COLUMN]


def check_output(path: Path, columns: Sequence[str] = (COLUMN,)) -> None:
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or _holds_results(path, columns))):
        kind = "scores" if path.suffix.lower() == ".json" else "predictions"
        raise ConfigError(f"output {str(path)!r} exists and holds more than {kind}; name another file")


def write_predictions(
    predictor: Predictor, rows: Any, path: Path, form: Mapping[str, Any]
) -> tuple[int, Scores | None]:
    """A `.csv` or `.parquet` file. Returns the number of rows, and the scores of those that have a label."""
    tasks, schema = predictor.model.tasks, pa.schema(dict.fromkeys(output_columns(predictor), pa.float32()))
    metrics, count = tasks.metrics(sync_on_compute=False), 0
    with (
        atomic_path(path.resolve()) as draft,
        _open_writer(draft, schema, as_csv=path.suffix.lower() == ".csv") as writer,
        progress_bar(desc="Predicting", unit=" rows", unit_scale=True, delay=2) as bar,
    ):
        for outputs, batch in predictor.outputs(rows, form, labels=True):
            columns = tasks.predict(outputs).view(len(outputs), len(schema)).T.contiguous().numpy()
            writer.write_table(pa.table(list(columns), schema=schema))
            if batch.labels is not None:
                metrics.update(outputs, batch)
            count += len(outputs)
            bar.update(len(outputs))
    return count, metrics.compute() if metrics.rows else None


@contextmanager
def _open_writer(path: Path, schema: pa.Schema, *, as_csv: bool) -> Iterator[Any]:
    with path.open("wb") as file:
        if as_csv:
            file.write(_header(schema.names))
            writer = pa.csv.CSVWriter(file, schema, write_options=pa.csv.WriteOptions(include_header=False))
        else:
            writer = pa.parquet.ParquetWriter(file, schema)
        with writer:
            yield writer


def _header(names: Sequence[str]) -> bytes:
    """Arrow would put every name in quotes."""
    csv.writer(line := io.StringIO(), lineterminator="\n").writerow(names)
    return line.getvalue().encode()


def _holds_results(path: Path, columns: Sequence[str]) -> bool:
    with path.open("rb") as file, suppress(pa.ArrowException, ValueError, TypeError):
        if path.suffix.lower() == ".csv":
            return file.readline(100_000).strip() == _header(columns).strip()
        if path.suffix.lower() == ".json":
            stored = dict(json.loads(file.read(10_000_000)))
            stored.pop("importance", None)
            return bool(Scores(**stored))
        return pa.parquet.read_schema(file).names == list(columns)
    return False
