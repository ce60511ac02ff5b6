"""Files of predictions and of scores. One that the user names replaces an earlier one, and no other data."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from torch import Tensor

from recsys.data import Batch, DataError
from recsys.data.arrays import bag_lengths, is_list, make_bags, plain
from recsys.data.derive.seen_rows import Overlap
from recsys.data.prefetch import map_in_order
from recsys.data.schema import Schema, listed
from recsys.data.sources.files import find_files
from recsys.data.streaming import read_columns
from recsys.errors import ConfigError, require
from recsys.inference.predictor import Predictor
from recsys.metrics import Scores
from recsys.storage import write_output
from recsys.stored_fields import conforming

DEFAULT_OUTPUT = Path("predictions.csv")
_WAITING_BATCHES = 4  # Scored, but not yet written.
# What a spreadsheet would run, even in quotes. Ids such as -7, +4930 and @name call nothing, and stay.
_FORMULA = r"(?s)^\s*(=|[-+@].*[(!])"


def check_output(path: Path, columns: Sequence[str] = (), *inputs: str | None) -> None:
    """`columns` are those of a file of predictions, and `inputs` what it is made from."""
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or _holds_results(path, columns))):
        kind = "scores" if path.suffix.lower() == ".json" else "predictions"
        raise ConfigError(f"output {str(path)!r} exists and holds more than {kind}; name another file")
    if path.exists() and any(path.samefile(file) for at in inputs if at for file in find_files(at)):
        raise ConfigError(f"output {str(path)!r} is part of the input; name another file")


def scores_in(result: Mapping[str, Any]) -> Scores:
    """Those of what `evaluate` returns, without the rest that it says."""
    return conforming(
        Scores, {field.name: result[field.name] for field in fields(Scores) if field.name in result}
    )


def write_predictions(
    predictor: Predictor,
    rows: Any,
    output: Path | None,
    form: Mapping[str, Any],
    keep: Sequence[str] = (),
    outputs: Callable[..., Iterator[tuple[Tensor, Batch]]] | None = None,
) -> tuple[Path, int, Scores | None]:
    """A `.csv` or `.parquet` file, with the input's columns `keep` first. With no `output`, a new file.

    Returns its path, the number of rows, and the scores of those that have a label.

    Args:
        outputs: Takes the place of `predictor.outputs`.
    """
    tasks, names, path = predictor.model.tasks, [*keep, *predictor.names], output or DEFAULT_OUTPUT
    require(
        "keep", keep, len({*names}) == len(names), f"distinct columns, none named {listed(predictor.names)}"
    )
    if output is not None:
        check_output(output, names, rows)
    metrics, count, as_csv = tasks.metrics(sync_on_compute=False), 0, path.suffix.lower() == ".csv"
    encoder = predictor.encoder
    overlap = Overlap(encoder.seen_rows, encoder.schema)
    kept = _KeptColumns(rows, encoder.schema.with_form(form), keep, as_text=as_csv)
    predicted = ((name, pa.float32()) for name in predictor.names)
    schema = pa.schema([*kept.schema, *predicted], predictor.synthetic_mark or None)

    def write_batch(writer: Any, scored: tuple[Tensor, Batch]) -> int:
        outputs, batch = scored
        columns = tasks.predict(outputs).view(len(outputs), len(predictor.names)).T.contiguous()
        writer.write_table(pa.table([*kept.take(len(outputs)), *columns.numpy()], schema=schema))
        if batch.labels is not None:
            metrics.update(outputs, batch)
        return len(outputs)

    def write(draft: Path) -> None:
        nonlocal count
        # With a lag, labels would feed the histories and rates of later rows, which is for evaluation.
        scored = (outputs or predictor.outputs)(rows, form, None if encoder.schema.lagged else overlap)
        with _open_writer(draft, schema, keep, as_csv=as_csv) as writer, ThreadPoolExecutor(1) as beside:
            count = sum(map_in_order(beside, partial(write_batch, writer), scored, _WAITING_BATCHES))

    path = write_output(path, write, replace=output is not None)
    overlap.report()
    return path, count, metrics.compute() if metrics.rows else None


class _KeptColumns:
    """Columns of the input as they are written there, from a second reader that keeps pace with the first."""

    def __init__(self, location: str, schema: Schema, names: Sequence[str], *, as_text: bool) -> None:
        self._location, self._held, self.schema = location, pa.table({}), pa.schema([])
        if not names:
            return
        self._pieces = read_columns(location, schema, names)
        if as_text:
            self._pieces = map(partial(_as_text, separator=schema.list_separator), self._pieces)
        self._held = next(self._pieces)
        # A column that is empty in the first piece has no type yet.
        self.schema = pa.schema(
            (field.name, pa.string() if field.type == pa.null() else field.type)
            for field in self._held.schema
        )

    def take(self, count: int) -> list[pa.ChunkedArray]:
        if not self.schema:
            return []
        held = self._typed(self._held)
        while len(held) < count:
            if (piece := next(self._pieces, None)) is None:
                raise DataError(f"{self._location} changed while it was read; run again")
            held = pa.concat_tables([held, self._typed(piece)])
        self._held = held.slice(count)
        return held.slice(0, count).columns

    def _typed(self, piece: pa.Table) -> pa.Table:
        for found, wanted in zip(piece.schema, self.schema, strict=True):
            if found.type not in (wanted.type, pa.null()) and wanted.type != pa.string():
                raise DataError(
                    f"column {found.name!r} is both {wanted.type} and {found.type}; keep it in a .csv"
                )
        return piece.cast(self.schema)


def _as_text(rows: pa.Table, separator: str) -> pa.Table:
    columns = {}
    for name, column in zip(rows.column_names, map(plain, rows.columns), strict=True):
        try:
            if is_list(column.type):
                items = make_bags(bag_lengths(column), column.flatten().cast(pa.string()).fill_null(""))
                column = pc.binary_join(items, separator)
            columns[name] = pc.replace_substring_regex(column.cast(pa.string()), _FORMULA, r"'\0")
        except pa.ArrowException:
            raise DataError(f"column {name!r} has type {column.type}; keep it in a .parquet") from None
    return pa.table(columns)


@contextmanager
def _open_writer(path: Path, schema: pa.Schema, kept: Sequence[str], *, as_csv: bool) -> Iterator[Any]:
    with path.open("wb") as file:
        if as_csv:
            file.write(_header(schema.names))
            writer = pa.csv.CSVWriter(file, schema, write_options=pa.csv.WriteOptions(include_header=False))
        else:
            writer = pa.parquet.ParquetWriter(
                file, schema, use_dictionary=list(kept)
            )  # Scores seldom repeat.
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
            return bool(scores_in(dict(json.loads(file.read(10_000_000)))))
        return pa.parquet.read_schema(file).names == list(columns)
    return False
