"""What the server counts, in Prometheus' text format."""

import math
import os
import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest, values
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from recsys.data.encode.request import EncodedRequest
from recsys.data.parse.values import tidy_numbers
from recsys.serving.reloading import Models, Served
from recsys.serving.state.store import StateError, Store

# The library's own. Workers that start with it keep their counts in files there, which any of them adds up.
SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5)


class Metrics:
    """For the event loop's thread."""

    def __init__(self, models: Sequence[Models], store: Store | None) -> None:
        self._models, self._store, self._registry = models, store, CollectorRegistry()
        self._shared_folder, self._restarts = os.environ.get(SHARED_FOLDER_VARIABLE), 0
        registry = self._registry if self._shared_folder is None else None
        if registry is None:
            values.ValueClass = values.MultiProcessValue(self._file_id)
            MultiProcessCollector(self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"recsys_{name}", meaning, labels, registry=registry)

        self._requests = counter("requests", "Requests for scores.", "status")
        self._seconds = Histogram(
            "recsys_request_seconds",
            "From a request's headers to its answer.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._batches, self._rows = counter("batches", "Calls of the model."), counter("rows", "Rows scored.")
        self._ids = counter("ids", "Ids looked up.", "column")
        self._unknown = counter("unknown_ids", "Ids that the model has not learned.", "column")
        self._missing = counter("missing_values", "Rows that have no value in a column.", "column")
        self.reloads = counter("reloads", "Changes of the model's folder.", "outcome")
        self.events = counter("events", "Events that were posted.", "outcome")
        self.side_rows = counter("side_rows", "Rows of side tables that were posted.", "outcome")
        # Two counters for each column would cost a request more than its lookups, so these wait for `flush`.
        self._found: Tally[tuple[str, ...]] = Tally()
        self._absent: Tally[str] = Tally()

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)

    def count_batch(self, model: Served, request: EncodedRequest) -> None:
        self._batches.inc()
        self._rows.inc(len(request))
        self._found[model.predictor.requests.feature_columns] += request.unknown

    def count_missing(
        self, model: Served, columns: Mapping[str, list[Any]], context: Mapping[str, Any], rows: int
    ) -> None:
        """Of a batch that was scored. A value of the context counts in each of its rows."""
        encoder, absent = model.predictor.requests, self._absent
        for name, cells in columns.items():
            absent[name] += _count_missing(cells, name in encoder.numeric)
        for name, cell in context.items():
            absent[name] += rows * _count_missing([cell], name in encoder.numeric)

    def flush(self) -> None:
        self._replace_lost_files()
        for column, count in self._absent.items():
            self._missing.labels(column).inc(count)
        self._absent.clear()
        for columns, found in self._found.items():
            for column, (unknown, total) in zip(columns, np.asarray(found).tolist(), strict=True):
                if total:
                    self._unknown.labels(column).inc(unknown)
                    self._ids.labels(column).inc(total)
        self._found.clear()

    def _file_id(self) -> str:
        """The library opens new files when this changes."""
        return f"{os.getpid()}-{self._restarts}"

    def _replace_lost_files(self) -> None:
        """After the temporary folder was cleaned, and has been made again, the counts begin at zero."""
        if self._shared_folder is None or not (folder := Path(self._shared_folder)).is_dir():
            return
        if not all((folder / f"{kind}_{self._file_id()}.db").exists() for kind in ("counter", "histogram")):
            self._restarts += 1
            self._batches.inc(0)

    def text(self) -> bytes:
        self.flush()
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """The counts of all workers, and what follows from them."""
        families = {family.name: family for family in self._registry.collect()}
        yield from families.values()
        ids, unknown = (
            {
                sample.labels["column"]: sample.value
                for sample in families[name].samples
                if sample.name.endswith("_total")
            }
            if name in families
            else {}
            for name in ("recsys_ids", "recsys_unknown_ids")
        )
        shares = GaugeMetricFamily("recsys_unknown_share", "Of the ids since the start.", labels=["column"])
        for column, total in ids.items():
            shares.add_metric([column], unknown.get(column, 0) / max(total, 1))
        yield shares
        model = GaugeMetricFamily("recsys_model_info", "The model of the answering worker.", labels=["model"])
        for models in self._models:
            model.add_metric([models.current.id], 1)
        yield model
        if self._store is not None:
            yield from _describe_state(self._store)


def _describe_state(store: Store) -> Iterator[Metric]:
    status = None
    with suppress(StateError):
        status = store.status()
    yield GaugeMetricFamily("recsys_state_up", "Whether the store answers.", status is not None)
    if status is not None:
        yield GaugeMetricFamily("recsys_state_bytes", "Of the rows in the store.", status.size)
    if status is not None and status.last:
        age = max(time.time() - status.last / 1e6, 0)
        yield GaugeMetricFamily("recsys_state_age_seconds", "Since rows were last posted.", age)


def _count_missing(cells: list[Any], is_numeric: bool) -> int:
    """Nulls, NaNs, blank text, lists of only those, and among numbers text such as "NA"."""
    present = list(filter(None, cells))
    if empty := len(cells) - len(present):
        empty -= cells.count(0)
    try:  # Plain numbers and plain ids need no look at each cell.
        if is_numeric or not present or type(present[0]) is not str:
            if not math.isnan(math.fsum(present)):
                return empty
        elif not any(map(str.isspace, present)):
            return empty
    except (TypeError, ValueError, OverflowError):  # `suppress` would double the time of a single row.
        pass
    if is_numeric and (text := [cell for cell in present if type(cell) is str]):
        present = [cell for cell in present if type(cell) is not str]
        empty += tidy_numbers(pa.array(text, pa.string())).null_count
    return empty + sum(map(_is_missing, present))


def _is_missing(cell: Any) -> bool:
    if type(cell) is list:
        return all(map(_is_missing, cell))
    return not cell.strip() if type(cell) is str else cell is None or bool(cell != cell)
