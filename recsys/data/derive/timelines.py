"""A worker's share of a join: write the events of its own rows, and sort those of its range of keys."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.derive.event_log import Layer, Timeline
from recsys.data.derive.events import events_of, row_weights
from recsys.data.entries import map_table, write_tables
from recsys.data.parse.rows import TIME
from recsys.data.prefetch import map_ahead
from recsys.data.schema import History, Rate, Schema
from recsys.data.spread import Chunk, write_by_rank
from recsys.data.workers import Workers
from recsys.engine import connect

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_BATCH_ROWS = 1 << 17


@dataclass(frozen=True)
class EventWriter:
    """
    Attributes:
        negative_rates: By split, the share of the first label's negatives that the log kept.
        stored: What repeated rows are taken back from.
    """

    schema: Schema
    specs: Sequence[History | Rate]
    negative_rates: np.ndarray
    stored: Layer
    ranks: int

    def __call__(self, chunks: Iterable[Chunk], paths: Sequence[Path], repeated: np.ndarray | None) -> float:
        """Write a part's events of each of `specs`. Returns the weight of its rows."""
        pieces, stop = [], 0
        for chunk in chunks:
            stop += (rows := len(chunk.table))
            is_repeated = np.zeros(rows, bool) if repeated is None else repeated[stop - rows : stop]
            pieces.append((chunk, self._weights(chunk), is_repeated))
        for spec, path in zip(self.specs, paths, strict=True):
            write_by_rank(map_ahead(partial(self._events, spec), pieces), path, "key", self.ranks)
        return sum(weights.sum() for _, weights, _ in pieces)

    def _events(self, spec: History | Rate, piece: tuple[Chunk, np.ndarray, np.ndarray]) -> pa.Table:
        (rows, splits), weights, repeated = piece
        keys, values, kept = events_of(rows, weights, spec, self.schema)
        events = _table(keys, rows[TIME].to_numpy(), (splits + 1).astype(np.uint8), repeated, values, kept)
        if isinstance(spec, History):
            return events
        if repeated.any():
            taken = _taken_back(events.filter(events["repeated"]), self.stored[spec.name])
            events = pa.concat_tables([events, taken])
        return events if spec.by else _with_runs_added(events)

    def _weights(self, chunk: Chunk) -> np.ndarray:
        """How many rows of the full log each one stands for."""
        rows, splits = chunk
        if not self.schema.weighted_rates:
            return np.ones(len(rows))
        is_negative = np.asarray(rows[self.schema.label]) == 0
        return row_weights(rows, self.schema) * np.where(is_negative, 1 / self.negative_rates[splits], 1)


class Share(NamedTuple):
    """The events of one history or rate that have a range of its keys: the log's, and an earlier run's."""

    paths: Sequence[Path]
    stored: Timeline | None


@dataclass(frozen=True)
class Sorter:
    """Makes a timeline of what `query` selects from a share's `events`.

    Attributes:
        stored_eras: How many eras of the stored events count.
        has_repeats: Whether any event of the log may be a stored one.
    """

    spec: History | Rate
    query: str
    stored_eras: int
    has_repeats: bool

    def timeline(self, shares: Sequence[Share], workers: Workers) -> Timeline:
        """Of every rank's share. Those of other ranks arrive in pieces, so none must fit in memory."""
        spec, folder, ranks = self.spec, workers.folder, workers.ranks
        if ranks == 1:
            with connect(folder) as engine:
                batches = filter(len, self._ordered(engine, shares[0]))
                return _joined((_as_timeline(batch, spec) for batch in batches), spec, folder)
        written = workers.on_each_rank(partial(self._write, folder, ranks), shares)
        paths = [path for share in written for path in share]
        owners = [rank for rank, share in enumerate(written) for _ in share]
        pieces = workers.map(partial(_read_piece, spec), paths, parts=len(paths), owners=owners)
        return _joined(pieces, spec, folder)

    def _write(self, parent: Path, ranks: int, share: Share) -> list[Path]:
        folder, paths = Path(tempfile.mkdtemp(dir=parent)), list[Path]()
        with connect(parent, ranks) as engine:
            for batch in filter(len, self._ordered(engine, share)):
                paths.append(folder / str(len(paths)))
                write_tables([pa.table(batch)], paths[-1])
        return paths

    def _ordered(self, engine: "DuckDBPyConnection", share: Share) -> pa.RecordBatchReader:
        spec, events = self.spec, "SELECT * EXCLUDE repeated FROM log"
        if share.stored is not None:
            engine.register("inherited", self._inherited(share.stored).to_reader())
            events += " UNION ALL SELECT * EXCLUDE repeated FROM inherited"
            if isinstance(spec, History) and self.has_repeats:
                events += " ANTI JOIN (FROM log_again WHERE repeated) USING (key, time, v0)"
        # Events at one time are ordered by what they hold, so that a file's order does not matter.
        order = ", ".join(["key", "time", *(value_names(spec) if isinstance(spec, History) else ()), "era"])
        log = pa.concat_tables(map(map_table, share.paths))
        for name in ("log", "log_again"):  # A stream can be read once.
            engine.register(name, log.to_reader())
        ordered = engine.sql(f"WITH events AS ({events}) FROM ({self.query}) ORDER BY {order}")
        return ordered.to_arrow_reader(_BATCH_ROWS)

    def _inherited(self, stored: Timeline) -> pa.Table:
        if isinstance(self.spec, History):
            values = [stored.items, *stored.values.T]
        else:
            values = list(np.diff(stored.values, axis=0).T)
        keys, zeros = np.repeat(stored.keys, np.diff(stored.starts)), np.zeros_like(stored.eras)
        return _table(keys, stored.times, zeros, zeros > 0, values, stored.eras < self.stored_eras)


def value_names(spec: History | Rate) -> list[str]:
    return [
        f"v{at}" for at in range(1 + (len(spec.outcomes) if isinstance(spec, History) else 2 * len(spec.of)))
    ]


def _taken_back(events: pa.Table, stored: Timeline) -> pa.Table:
    """Events that cancel these in a rate's `stored` totals, each of which has the time of its last event."""
    keys, times, eras, repeated, *values = map(np.asarray, events.columns)
    times, is_held = stored.holders(keys, times)
    return _table(keys, times, np.zeros_like(eras), repeated, [-terms for terms in values], is_held)


def _with_runs_added(events: pa.Table) -> pa.Table:
    """Of a rate with one key, where neighbours that have one time and era count as one event."""
    keys, times, eras, repeated, *values = map(np.asarray, events.columns)
    firsts = np.flatnonzero(np.append(True, (times[1:] != times[:-1]) | (eras[1:] != eras[:-1])))
    sums = [np.add.reduceat(terms, firsts) for terms in values]
    return _table(keys[firsts], times[firsts], eras[firsts], repeated[firsts], sums, np.ones(1, bool))


def _table(
    keys: np.ndarray,
    times: np.ndarray,
    eras: np.ndarray,
    repeated: np.ndarray,
    values: list[np.ndarray],
    kept: np.ndarray,
) -> pa.Table:
    """The names are fixed, so that none of a user's enters a query."""
    columns = {"key": keys, "time": times, "era": eras, "repeated": repeated}
    columns |= {f"v{at}": column for at, column in enumerate(values)}
    return pa.table(columns if kept.all() else {name: column[kept] for name, column in columns.items()})


def _as_timeline(ordered: pa.RecordBatch, spec: History | Rate) -> Timeline:
    keys, times, eras, *values = (column.to_numpy() for column in ordered.columns)
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
    if isinstance(spec, History):
        return Timeline(keys[starts[:-1]], starts, times, eras, values[0], np.transpose(values[1:]))
    totals = np.zeros((len(keys) + 1, len(values)), np.int64)
    np.transpose(values).cumsum(axis=0, out=totals[1:])
    return Timeline(keys[starts[:-1]], starts, times, eras, keys[:0], totals)


def _read_piece(spec: History | Rate, path: Path) -> Timeline:
    return _as_timeline(map_table(path).to_batches()[0], spec)


def _joined(pieces: Iterable[Timeline], spec: History | Rate, parent: Path) -> Timeline:
    """End to end, in mapped files. A piece may go on with the last key of the one before it."""
    is_history, folder = isinstance(spec, History), Path(tempfile.mkdtemp(dir=parent))
    width, count, last_key = len(value_names(spec)) - is_history, 0, None
    totals = np.zeros((1, width), np.int64)
    with ExitStack() as stack:
        files = {part.name: stack.enter_context((folder / part.name).open("wb")) for part in fields(Timeline)}
        files["values"].write(b"" if is_history else totals.tobytes())
        for piece in (piece for piece in pieces if len(piece.times)):
            first = int(piece.keys[0] == last_key)
            arrays = vars(piece) | {"keys": piece.keys[first:], "starts": piece.starts[first:-1] + count}
            if not is_history:
                totals = arrays["values"] = totals[-1] + piece.values[1:]
            for name, array in arrays.items():
                files[name].write(array.ravel().data)
            count, last_key = count + len(piece.times), piece.keys[-1]
        files["starts"].write(np.int64(count).tobytes())

    def mapped(name: str, dtype: str) -> np.ndarray:
        return np.frombuffer(pa.memory_map(str(folder / name)).read_buffer(), dtype)

    shape, dtype = ((count, width), "f4") if is_history else ((count + 1, width), "i8")
    dtypes = {"keys": "u8", "starts": "i8", "times": "i8", "eras": "u1", "items": "u8"}
    arrays = {name: mapped(name, kind) for name, kind in dtypes.items()}
    return Timeline(**arrays, values=mapped("values", dtype).reshape(shape))
