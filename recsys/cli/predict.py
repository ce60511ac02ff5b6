"""The command that writes a probability for each row of a file."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from hydra.core.config_store import ConfigStore
from tqdm import tqdm

from recsys.cli.build import choose_device
from recsys.cli.finished_run import latest_run, refusing_bad_files
from recsys.cli.launch import ConfigError, launch
from recsys.cli.printing import field
from recsys.data import DataError, read_rows
from recsys.inference.predictor import open_model
from recsys.models.atomic import atomic_path
from recsys.training.metrics import ClickMetrics

COLUMN = "probability"
_SCHEMA = pa.schema([(COLUMN, pa.float32())])
_FORMATS = (".csv", ".parquet")


@dataclass
class PredictConfig:
    run: str | None
    input: str | None
    output: str
    device: str

    def __post_init__(self) -> None:
        if not self.input:
            raise ConfigError("name the rows to score with input=FILE")
        if self.run == "":
            raise ConfigError("run must be a folder's path or null, got ''")
        if Path(self.output).suffix.lower() not in _FORMATS:
            raise ConfigError(f"output must end in {' or '.join(_FORMATS)}, got {self.output!r}")


def main() -> None:
    ConfigStore.instance().store(name="predict_schema", node=PredictConfig)
    launch(predict, PredictConfig, config_name="predict", user_errors=(DataError,))


def predict(config: PredictConfig) -> None:
    assert config.input is not None
    device, output = choose_device(config.device), Path(config.output).expanduser()
    if output.exists() and not _is_replaceable(output):
        raise ConfigError(f"output {str(output)!r} exists and holds more than predictions; name another file")
    folder = latest_run() if config.run is None else Path(config.run).expanduser()
    latest = " (the latest finished run)" if config.run is None else ""
    print(field("Model", shlex.quote(str(folder)) + latest), flush=True)
    with refusing_bad_files():
        opened = open_model(folder, device)

    metrics, rows, labelled = ClickMetrics(), 0, 0
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic_path(output.resolve()) as draft,
        _open_writer(draft, as_csv=_is_csv(output)) as writer,
        tqdm(desc="Predicting", unit=" rows", unit_scale=True, delay=2, leave=False, disable=None) as bar,
    ):
        for table in read_rows(config.input, opened.encoder):
            logits, labels = opened.score(table)
            writer.write_table(pa.table([logits.sigmoid().numpy()], schema=_SCHEMA))
            if labels is not None:
                metrics.update(logits, labels)
                labelled += len(table)
            rows += len(table)
            bar.update(len(table))
    print(field("Output", f"{shlex.quote(str(output))}, {rows:,} rows"))
    if labelled == rows:
        print(field("Metrics", metrics.compute()))
    else:
        print(field("Metrics", f"none, as {'only some' if labelled else 'no'} rows have a label"))


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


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


def _is_replaceable(path: Path) -> bool:
    """Only earlier predictions are overwritten, so that a slip cannot destroy the input or other data."""
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True
    if _is_csv(path):
        with path.open("rb") as file:
            return file.readline(100).strip() == COLUMN.encode()
    try:
        return pa.parquet.read_schema(path).names == [COLUMN]
    except pa.ArrowException:
        return False
