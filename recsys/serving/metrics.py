"""What the server counts, in Prometheus' text format."""

import os
from collections import Counter as Tally
from collections.abc import Iterator

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from recsys.data.features.request import EncodedRequest
from recsys.serving.reloading import Models, Served

# The library's own. Workers that start with it keep their counts in files there, which any of them adds up.
SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5)


class Metrics:
    """For the event loop's thread."""

    def __init__(self, models: Models) -> None:
        self._models, self._registry = models, CollectorRegistry()
        own = None if SHARED_FOLDER_VARIABLE in os.environ else self._registry
        if own is None:
            MultiProcessCollector(self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"recsys_{name}", meaning, labels, registry=own)

        self._requests = counter("requests", "Requests for scores.", "status")
        self._seconds = Histogram(
            "recsys_request_seconds",
            "From a request's headers to its answer.",
            buckets=_SECONDS,
            registry=own,
        )
        self._batches, self._rows = counter("batches", "Calls of the model."), counter("rows", "Rows scored.")
        self._ids = counter("ids", "Ids looked up.", "column")
        self._unknown = counter("unknown_ids", "Ids that the model has not learned.", "column")
        self.reloads = counter("reloads", "Changes of the model's folder.", "outcome")
        # Two counters for each column would cost a request more than its lookups, so these wait for `flush`.
        self._found: Tally[tuple[str, ...]] = Tally()

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)

    def count_batch(self, model: Served, request: EncodedRequest) -> None:
        self._batches.inc()
        self._rows.inc(len(request))
        self._found[model.predictor.requests.feature_columns] += request.unknown

    def flush(self) -> None:
        for columns, found in self._found.items():
            for column, (unknown, total) in zip(columns, np.asarray(found).tolist(), strict=True):
                if total:
                    self._unknown.labels(column).inc(unknown)
                    self._ids.labels(column).inc(total)
        self._found.clear()

    def text(self) -> bytes:
        self.flush()
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """The counts of all workers, and what follows from them."""
        families = {family.name: family for family in self._registry.collect()}
        yield from families.values()
        ids, unknown = (
            {own.labels["column"]: own.value for own in families[name].samples if own.name.endswith("_total")}
            if name in families
            else {}
            for name in ("recsys_ids", "recsys_unknown_ids")
        )
        shares = GaugeMetricFamily("recsys_unknown_share", "Of the ids since the start.", labels=["column"])
        for column, total in ids.items():
            shares.add_metric([column], unknown.get(column, 0) / max(total, 1))
        yield shares
        model = GaugeMetricFamily("recsys_model_info", "The model of the answering worker.", labels=["model"])
        model.add_metric([self._models.current.id], 1)
        yield model
