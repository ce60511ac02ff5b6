"""Files of predictions and of scores. They replace earlier ones, and never the input or other data."""

import json
from collections.abc import Iterator, Mapping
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
_SCHEMA = pa.schema([(COLUMN, pa.float32())])


def check_output(path: Path) -> None:
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or _holds_results(path))):
        kind = "scores" if path.suffix.lower() == ".json" else "predictions"
        raise ConfigError(f"output {str(path)!r} exists and holds more than {kind}; name another file")


def write_predictions(
    predictor: Predictor, rows: Any, path: Path, form: Mapping[str, Any]
) -> tuple[int, Scores | None]:
    """A `.csv` or `.parquet` file. Returns the number of rows, and the scores of those that have a label."""
    task = predictor.model.task
    metrics, count = task.metrics(sync_on_compute=False), 0
    with (
        atomic_path(path.resolve()) as draft,
        _open_writer(draft, as_csv=path.suffix.lower() == ".csv") as writer,
        progress_bar(desc="Predicting", unit=" rows", unit_scale=True, delay=2) as bar,
    ):
        for outputs, labels in predictor.outputs(rows, form, labels=True):
            writer.write_table(pa.table([task.predict(outputs).numpy()], schema=_SCHEMA))
            if labels is not None:
                metrics.update(outputs, labels)
            count += len(outputs)
            bar.update(len(outputs))
    return count, metrics.compute() if metrics.update_called else None


@contextmanager
def _open_writer(path: Path, *, as_csv: bool) -> Iterator[Any]:
    with path.open("wb") as file:
        if as_csv:
            file.write(f"{COLUMN}\n".encode())  # Arrow would put the header in quotes.
            writer = pa.csv.CSVWriter(file, _SCHEMA, write_options=pa.csv.WriteOptions(include_header=False))
        else:
            writer = pa.parquet.ParquetWriter(file, _SCHEMA)
        with writer:
            yield writer


def _holds_results(path: Path) -> bool:
    with path.open("rb") as file, suppress(pa.ArrowException, ValueError, TypeError):
        if path.suffix.lower() == ".csv":
            return file.readline(100).strip() == COLUMN.encode()
        if path.suffix.lower() == ".json":
            return bool(Scores(**json.loads(file.read(10_000))))
        return pa.parquet.read_schema(file).names == [COLUMN]
    return False
