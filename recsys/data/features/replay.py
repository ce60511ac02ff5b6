"""Sort a log's events, beyond memory, and keep what later rows need of them.

Each event has an era: 0 if an earlier run left it, and otherwise 1, 2 or 3 for a training, validation or test
row. A row sees no later era, so that no held-out row reaches a training row, however the log was split.
"""

import tempfile
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from recsys.data.arrays import MISSING_HASH, signed_log
from recsys.data.entries import stage
from recsys.data.features.parsing import TIME, where_column
from recsys.data.features.past import ERAS, LABEL_STEPS, Past, Timeline, joint_key, time_mark
from recsys.data.schema import FRACTIONS, History, Rate, Schema

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Each call starts anew, and yields parsed and joined rows with the era of each.
Log = Callable[[], Iterable[tuple[pa.Table, np.ndarray]]]

_BATCH_ROWS = 1 << 17
_LATE_SHARE = 0.1
_NEVER = np.iinfo(np.int64).max


class Replay:
    """A log, after what `stored` knows of the time before it. Its arrays are files in `folder`.

    So that no row counts twice, the log takes the place of what it repeats:

    - The rows of the stored run, or of one of its splits, follow the same eras as they did in that run.
    - One with over `_LATE_SHARE` of its rows before the stored end is all that happened from its start on.
    - Any other is new, with some rows that came late.
    """

    def __init__(
        self,
        log: Log,
        schema: Schema,
        stored: Past,
        engine: "DuckDBPyConnection",
        folder: Path,
    ) -> None:
        self._log, self._schema, self._stored = log, schema, stored
        self._engine, self._folder = engine, folder
        self._first, self._last = np.full(ERAS, _NEVER), np.full(ERAS, -_NEVER)
        self._marks = np.zeros(ERAS, np.uint64)
        self._cut = _NEVER  # Stored events from this time on are left out.
        total = early = 0
        for rows, eras in log():
            for era in np.unique(eras):
                times = rows[TIME].to_numpy()[eras == era]
                self._first[era] = min(self._first[era], times.min())
                self._last[era] = max(self._last[era], times.max())
                self._marks[era : era + 1] += time_mark(times)
                total += len(times)
                early += 0 if stored.end is None else int(np.count_nonzero(times < stored.end))
        mark = self._marks.sum()
        repeated = [1] if stored.marks.sum() == mark else np.flatnonzero(stored.marks == mark).tolist()
        self._stored_eras = repeated[-1] if repeated else ERAS
        if not repeated and early > _LATE_SHARE * total:
            self._cut = self._first.min()
        self._last[0] = self._first.min()
        self._events = {own.name: self._stage(own) for own in schema.timelines}
        self._sorted: dict[int, Past] = {}

    @property
    def cuts_a_split(self) -> bool:
        """Whether the log starts amid one of the stored eras, whose totals cannot be taken apart there."""
        sides = (
            ({*np.unique(own.eras[own.times < self._cut])}, {*np.unique(own.eras[own.times >= self._cut])})
            for own in self._stored.timelines.values()
        )
        return any(kept & dropped for kept, dropped in sides)

    def seen_by(self, era: int) -> Past:
        """For the rows of one era. Its arrays are memory-mapped."""
        if self._first[era + 1 :].min(initial=_NEVER) >= self._last[era]:
            era = ERAS - 1  # Time alone hides the later eras, so one sort serves them all.
        if era not in self._sorted:
            query = f"SELECT * FROM events WHERE era <= {era}"
            self._sorted[era] = Past({own.name: self._timeline(own, query) for own in self._schema.timelines})
        return self._sorted[era]

    def ending(self, own_files: Collection[int]) -> Past:
        """Just enough to give the same features to any later row, and to the eras that have `own_files`.

        Before an era's horizon, a history needs each key's newest events, and a rate each key's totals.
        """
        firsts = [self._first[era] if era in own_files else _NEVER for era in range(ERAS)]
        ends = [
            min([self._last[era], *firsts[era + 1 :]]) if self._last[era] > -_NEVER else 0
            for era in range(ERAS)
        ]
        timelines = {}
        for own in self._schema.timelines:
            horizon = f"({[int(end) - own.lag for end in ends]}::BIGINT[])[era + 1]"
            values = _value_names(own)
            if isinstance(own, History):
                newest = ", ".join(f"{name} DESC" for name in ("time", *values))
                query = f"""
                    SELECT * FROM events QUALIFY time >= {horizon} OR {own.length} >=
                    row_number() OVER (PARTITION BY key, era, time >= {horizon} ORDER BY {newest})
                """
            else:
                sums = ", ".join(f"sum({name})::BIGINT AS {name}" for name in values)
                query = f"""
                    SELECT key, max(time) AS time, era, {sums} FROM events
                    GROUP BY key, era, greatest(time, {horizon} - 1)
                """
            mapped = self._timeline(own, query)
            timelines[own.name] = Timeline(**{name: array.copy() for name, array in vars(mapped).items()})
        return Past(timelines, self._marks)

    def _stage(self, own: History | Rate) -> Path:
        path = Path(tempfile.mkdtemp(dir=self._folder), "events")
        stage((_events(rows, eras, own, self._schema) for rows, eras in self._log()), path)
        return path

    def _inherited(self, own: History | Rate) -> pa.Table:
        stored = self._stored.timelines[own.name]
        kept = (stored.times < self._cut) & (stored.eras < self._stored_eras)
        if isinstance(own, History):
            values = [stored.items, *stored.values.T]
        else:
            values = list(np.diff(stored.values, axis=0).T)
        keys = np.repeat(stored.keys, np.diff(stored.starts))
        return _table(keys, stored.times, np.zeros_like(stored.eras), values, kept)

    def _timeline(self, own: History | Rate, query: str) -> Timeline:
        """Of what `query` selects from `events`."""
        events = "FROM log"
        if own.name in self._stored.timelines:
            self._engine.register("inherited", self._inherited(own).to_reader())
            events += " UNION ALL FROM inherited"
        # Events at one time are ordered by what they hold, so that a file's order does not matter.
        order = ", ".join(["key", "time", *(_value_names(own) if isinstance(own, History) else ()), "era"])
        with pa.OSFile(str(self._events[own.name])) as file:
            self._engine.register("log", pa.ipc.open_stream(file))
            ordered = self._engine.sql(f"WITH events AS ({events}) FROM ({query}) ORDER BY {order}")
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            return _write_timeline(ordered.to_arrow_reader(_BATCH_ROWS), own, folder)


def _value_names(own: History | Rate) -> list[str]:
    return [
        f"v{at}" for at in range(1 + (len(own.outcomes) if isinstance(own, History) else 2 * len(own.of)))
    ]


def _events(rows: pa.Table, eras: np.ndarray, own: History | Rate, schema: Schema) -> pa.Table:
    """Rows that lack an id make no event: all users with no id are not one user."""
    ids = [rows[name].to_numpy() for name in own.by]
    keys, kept = joint_key(ids, len(rows)), np.ones(len(rows), bool)
    if isinstance(own, History):
        ids.append(rows[own.of].to_numpy())
        values = [ids[-1], *(rows[label].to_numpy() for label in own.outcomes)]
        if own.where is not None:
            kept = rows[own.where if own.where in schema.targets else where_column(own.where)].to_numpy() > 0
    else:
        labels = {label: rows[label].to_numpy() for label in own.of}
        values = [np.ones(len(rows), np.int8), *((~np.isnan(y)).astype(np.int8) for y in labels.values())]
        for label, y in labels.items():
            terms = y if schema.targets[label] in FRACTIONS else signed_log(y)
            values.append(np.rint(np.nan_to_num(terms) * LABEL_STEPS).astype(np.int32))
    for hashes in ids:
        kept &= hashes != MISSING_HASH
    return _table(keys, rows[TIME].to_numpy(), eras.astype(np.uint8), values, kept)


def _table(
    keys: np.ndarray, times: np.ndarray, eras: np.ndarray, values: list[np.ndarray], kept: np.ndarray
) -> pa.Table:
    """The names are fixed, so that none of a user's enters a query."""
    columns = {"key": keys, "time": times, "era": eras} | {f"v{at}": own for at, own in enumerate(values)}
    return pa.table({name: own[kept] for name, own in columns.items()})


def _write_timeline(ordered: pa.RecordBatchReader, own: History | Rate, folder: Path) -> Timeline:
    is_history = isinstance(own, History)
    width, count, last_key = len(ordered.schema) - 3 - is_history, 0, None
    totals = np.zeros((1, width), np.int64)
    with ExitStack() as stack:
        files = {part.name: stack.enter_context((folder / part.name).open("wb")) for part in fields(Timeline)}
        files["values"].write(b"" if is_history else totals.tobytes())
        for batch in filter(len, ordered):
            keys, times, eras, *values = (column.to_numpy() for column in batch.columns)
            starts = np.flatnonzero(np.append(keys[0] != last_key, keys[1:] != keys[:-1]))
            parts = {"keys": keys[starts], "starts": starts + count, "times": times, "eras": eras}
            if is_history:
                parts |= {"items": values[0], "values": np.transpose(values[1:])}
            else:
                totals = parts["values"] = totals[-1] + np.transpose(values).cumsum(axis=0, dtype=np.int64)
            for name, array in parts.items():
                files[name].write(array.tobytes())
            count, last_key = count + len(batch), keys[-1]
        files["starts"].write(np.int64(count).tobytes())

    def mapped(name: str, dtype: str) -> np.ndarray:
        return np.frombuffer(pa.memory_map(str(folder / name)).read_buffer(), dtype)

    shape, dtype = ((count, width), "f4") if is_history else ((count + 1, width), "i8")
    dtypes = {"keys": "u8", "starts": "i8", "times": "i8", "eras": "u1", "items": "u8"}
    arrays = {name: mapped(name, own) for name, own in dtypes.items()}
    return Timeline(**arrays, values=mapped("values", dtype).reshape(shape))
