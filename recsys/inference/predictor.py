"""From raw rows to click probabilities."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from recsys.data import Batch, DataError, FeatureEncoder, read_batches
from recsys.data.arrays import hash_text, plain
from recsys.data.derive.live_state import LiveState
from recsys.data.derive.seen_rows import Overlap
from recsys.data.encode.drift import FEWEST_CHECKED_ROWS
from recsys.data.encode.lookups import Buckets, Vocabulary
from recsys.data.encode.posted import PostedRows
from recsys.data.encode.request import RequestEncoder
from recsys.data.errors import BadValueError, warn
from recsys.data.parse.values import read_ids
from recsys.data.schema import listed
from recsys.data.sources.memory import as_tables, is_path
from recsys.devices import Device, choose_device
from recsys.display import progress_bar
from recsys.errors import ConfigError
from recsys.inference.loading import find_model, find_retriever, open_model
from recsys.inference.observing import observed, updated
from recsys.inference.request_graphs import BATCH_SIZES
from recsys.inference.scoring import RequestScorer, run_batch
from recsys.models import ClickModel
from recsys.models.stored import NOT_A_RETRIEVER, SYNTHETIC, SYNTHETIC_NOTICE, copy_to
from recsys.urls import locate

_REQUEST_ROWS = 8192


class Predictor:
    """A model with the encoder that it was trained with. Get one from `load`.

    `rows` are a path, a dict of columns, a DataFrame, an Arrow table or a data set. Columns are found by
    name, and others are ignored. `form` takes `separator` and the like, for a file that was saved otherwise
    than the training rows.

    Attributes:
        names: Those of its outputs, in order.
        data_source: "synthetic", or where its training rows came from.
        folder: The one that it was loaded from.
        requests: Encodes a few rows, which `score` turns into predictions. Neither warns of anything.
        state: What `observe` and `update` have told it.
    """

    def __init__(
        self, model: ClickModel, encoder: FeatureEncoder, device: torch.device, data_source: str | None = None
    ) -> None:
        self.model, self.encoder, self.device, self.data_source = model, encoder, device, data_source
        self.folder: Path | None = None
        self.names = model.tasks.output_names
        self.requests, self.score = RequestEncoder(encoder), RequestScorer(model, encoder.layout, device)
        self.state = LiveState(encoder.schema, replace(encoder.event_log, posted=()), encoder.side_rows)
        self._posted = PostedRows(encoder.schema, encoder.event_log)

    def __reduce__(self) -> tuple[object, ...]:
        # Without the caches and graphs.
        kept = {"folder": self.folder, "state": self.state}
        return type(self), (self.model, self.encoder, self.device, self.data_source), kept

    @property
    def synthetic_mark(self) -> dict[str, str]:
        """What its results carry if it was trained on generated rows. Otherwise it is empty."""
        return {"data_source": SYNTHETIC} if self.data_source == SYNTHETIC else {}

    def predict(
        self, rows: Any, *, context: Mapping[str, Any] | None = None, **form: str | None
    ) -> np.ndarray:
        """Float32 `[rows]` of probabilities, or with `dataset.labels` `[rows, labels]`. No label is read.

        Args:
            context: For rows in memory, the value of each column that they share and leave out.
        """
        context = {name: _as_cell(value) for name, value in ({} if context is None else context).items()}
        is_a_request = _is_a_request(rows)
        if not context and (form or not is_a_request):
            outputs = [outputs for outputs, _ in self.outputs(rows, form)]
            return self.model.tasks.predict(torch.cat(outputs)).numpy()
        if is_path(rows) or any(form.values()):
            raise DataError("a context goes with rows in memory, and not with a file or the keys of its form")
        predictions, before, unknown = [], 0, np.zeros((len(self.encoder.layout.features), 2), np.int64)
        missing = self.encoder.missing_numbers()
        for names, columns, count in _pieces(rows, is_a_request):
            per_row, shared = self.requests.match(names, tuple(context))
            if count == 0:
                continue
            try:
                request = self.requests.encode(
                    {name: columns[key] for name, key in per_row.items()},
                    {name: context[key] for name, key in shared.items()},
                    count,
                )
            except BadValueError as error:
                raise BadValueError(before + error.row, error.cause) from None
            predictions.append(self.score(request))
            if not is_a_request or count >= FEWEST_CHECKED_ROWS:  # Fewer are not worth counting.
                missing.add(request.dense)
            before, unknown = before + count, unknown + request.unknown
        missing.check(but=shared if predictions else ())
        for warning in self.encoder.unknown_ids.warnings(unknown).values():
            warn(warning)
        return np.concatenate(predictions or [np.empty(self.model.tasks.shape(0), "f4")])

    __call__ = predict

    def recommend(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ConfigError(NOT_A_RETRIEVER)

    similar = item_vectors = user_vectors = recommend

    def observe(self, rows: Any) -> None:
        """Add events, which are rows of the log, to the histories and rates that have a lag."""
        self.follow(observed(self.state, self._posted, rows))

    def update(self, side_table: str, rows: Any) -> None:
        """Add or replace rows of a side table. Columns that are left out keep their values."""
        self.follow(updated(self.state, self._posted, side_table, rows))

    def follow(self, state: LiveState) -> None:
        if state is not self.state:
            self.state, self.encoder = state, self.encoder.with_state(state)
            self.requests.encoder = self.encoder

    def warm_up(self, most_rows: int) -> np.ndarray:
        """Capture graphs, as first calls would. Returns an empty row's scores."""
        schema, bounds = self.encoder.schema, self.encoder.event_log.bounds
        now = str(np.datetime64(bounds.item(-1), "ns")) if len(bounds) else "2100-01-01"
        for size in BATCH_SIZES if self.device.type == "cuda" else BATCH_SIZES[:2]:
            rows = min(size, most_rows)
            empty = {name: [now if name == schema.time else None] * rows for name in schema.inputs}
            scores = self.score(self.requests.encode(empty, {}, rows))
        return scores[0]

    def vectors(self, column: str, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """The vector of each raw id of a column, float32 `[ids, dim]`, and whether it has its own row.

        An unknown id gets the vector that all such share, and a pruned or padding id zeros.
        """
        owners = {
            name: table
            for table in self.encoder.tables
            for name in table.columns
            if not isinstance(table, Buckets)
        }
        if column not in owners:
            raise DataError(f"{column!r} is no column of ids; the model has {listed(list(owners))}")
        lookup, (id_table,) = owners[column], as_tables({column: ids})
        rows = lookup.rows(hash_text(read_ids(plain(id_table[0]), column, self.encoder.schema.id_rules)))
        vectors, stored = self.model.tables.vectors(lookup.name, torch.from_numpy(rows))
        found = stored.cpu().numpy()
        return vectors.float().cpu().numpy(), found & (rows > 0) if isinstance(lookup, Vocabulary) else found

    def evaluate(self, rows: Any, **form: str | None) -> dict[str, Any]:
        """The scores of labelled rows, as `metrics.json` has them under `test`.

        If the model was trained on some of the rows, `trained_rows` says on about how many.
        """
        metrics = self.model.tasks.metrics(sync_on_compute=False)
        overlap = Overlap(self.encoder.seen_rows, self.encoder.schema)
        for outputs, batch in self.outputs(rows, form, overlap):
            self.require_labels(batch)
            metrics.update(outputs, batch)
        return metrics.compute().as_dict() | self.synthetic_mark | overlap.report()

    def require_labels(self, batch: Batch) -> None:
        if batch.labels is None:
            schema = self.encoder.schema
            wanted = (
                f"labels {listed(schema.labels)}" if schema.labels else f"label {schema.label!r} in every row"
            )
            raise DataError(f"evaluating needs the {wanted}")

    def encode(self, rows: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`dense`, `ids`, `lengths` and `weights`, as an artifact's `program.pt2` takes them."""
        batch, *more = read_batches(rows, self.encoder, labels=False, max_rows=sys.maxsize)
        if more:
            raise DataError(
                "encode takes one batch of rows: a dict of columns, a DataFrame or an Arrow table"
            )
        bags = self.model.bags(batch.sparse)
        ids = bags.values[: bags.offsets[-1]].long()
        weights = torch.ones(len(ids)) if bags.weights is None else bags.weights[: len(ids)]
        return batch.dense, ids, bags.lengths.long(), weights

    def outputs(
        self, rows: Any, form: Mapping[str, Any], overlap: Overlap | None = None, *, processes: bool = True
    ) -> Iterator[tuple[Tensor, Batch]]:
        """Batch by batch, the tower's outputs on the CPU. With an `overlap`, any labels are read too."""
        batches = read_batches(
            rows, self.encoder, labels=overlap is not None, form=form, overlap=overlap, processes=processes
        )
        with progress_bar(desc="Scoring", unit=" rows", unit_scale=True, delay=2) as bar:
            for batch in batches:
                yield self.run(batch), batch
                bar.update(len(batch))

    def run(self, batch: Batch) -> Tensor:
        outputs = run_batch(self.model, batch, self.device)
        self.model.tables.check_ids()
        return outputs


def load(path: str | PathLike[str], *, device: Device = None) -> Any:
    """Open an artifact or a run's folder, as a `Predictor` or a `Recommender`, by default on a GPU."""
    device = _device_for(device)
    if retriever := find_retriever(locate(path)):
        from recsys.inference.retrieval.recommender import Recommender  # It imports this module.

        return Recommender(retriever, device)
    folder, kind = find_model(locate(path))
    model, _, encoder, source = open_model(folder, kind)
    if source == SYNTHETIC:
        warn(SYNTHETIC_NOTICE)
    predictor = Predictor(copy_to(model, device), encoder, device, source)
    predictor.folder = folder.resolve()
    return predictor


def _device_for(requested: Device) -> torch.device:
    """Any that torch has, or what the commands' setting means."""
    if requested is None:
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    with suppress(RuntimeError):
        device = torch.device(requested)
        if device.type != "cuda" or (device.index or 0) < torch.cuda.device_count():
            return device
    return choose_device(str(requested))


def _is_a_request(rows: Any) -> bool:
    """A dict of columns of Python values or of NumPy's, all of one modest length."""
    if type(rows) is not dict or not all(
        type(column) is list or _is_flat(column) for column in rows.values()
    ):
        return False
    lengths = set(map(len, rows.values()))
    return len(lengths) == 1 and lengths.pop() <= _REQUEST_ROWS and set(map(type, rows)) == {str}


def _is_flat(column: Any) -> bool:
    """Whether it means the same as its `tolist()`."""
    return (
        type(column) is np.ndarray
        and column.ndim == 1
        and (column.dtype.kind in "iuU" or column.dtype == float)
    )


def _as_cell(value: Any) -> Any:
    """A context's value as Python's own, which is quicker, unless that would be another id or time."""
    if isinstance(value, np.float16 | np.float32) or (
        isinstance(value, np.datetime64) and type(value.item()) is int
    ):
        return value
    return value.tolist() if hasattr(value, "tolist") else value


def _pieces(rows: Any, is_a_request: bool) -> Iterator[tuple[tuple[str, ...], Any, int]]:
    """The names, the columns and the number of rows. Where there are no rows, the names still come."""
    if is_a_request:
        columns = {name: column if type(column) is list else column.tolist() for name, column in rows.items()}
        yield tuple(rows), columns, len(next(iter(rows.values())))
        return
    for table in as_tables(rows):
        if not table.num_columns:
            raise DataError(
                "the rows have no column, so their number is unknown; take one out of the context"
            )
        for start in range(0, max(len(table), 1), _REQUEST_ROWS):
            yield tuple(table.column_names), (piece := table.slice(start, _REQUEST_ROWS)), len(piece)
