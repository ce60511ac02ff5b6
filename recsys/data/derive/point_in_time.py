"""Sort a log's events, beyond memory, and keep what later rows need of them.

Each event has an era: 0 if an earlier run left it, and otherwise 1, 2 or 3 for a training, validation or test
row. A row sees no later era, so that no held-out row reaches a training row, however the log was split.
"""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import mix
from recsys.data.derive.columns import check_times
from recsys.data.derive.event_log import ERAS, EventLog, Timeline, joint_key
from recsys.data.derive.events import events_of, newest_ids, row_weights
from recsys.data.derive.periods import NEVER, Log, Span
from recsys.data.derive.seen_rows import SeenRows, find_repeated
from recsys.data.entries import write_tables
from recsys.data.errors import DataError
from recsys.data.parse.fingerprints import ROW
from recsys.data.parse.rows import TIME
from recsys.data.prefetch import map_ahead
from recsys.data.schema import ALL_ROWS, History, Rate, Schema

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_BATCH_ROWS = 1 << 17
_MOST_WEIGHT = 2.0**36  # Totals are int64 multiples of 1 / LABEL_STEPS, and a label's logarithm is below 128.


def weight_unit(weights: pa.ChunkedArray) -> float:
    """1 where weights can be numbers of rows. Others are brought into the range that totals can hold."""
    mean = pc.mean(weights).as_py()
    return mean if 0 < mean < 0.1 else max(min(mean, 64 * mean * len(weights) / _MOST_WEIGHT), 1.0)


class PointInTimeJoin:
    """A log, after what `stored` knows of the time before it. Its arrays are files in `folder`.

    No row counts twice. One that `stored` has already is taken out of that, and so counts from its own time.

    Args:
        seen: The rows that `stored` was made of.
        lagged_only: Do as a server does: what has no lag stays as it is stored.
        negative_rates: By era, the share of the first label's negatives that the log kept.
    """

    def __init__(
        self,
        log: Log,
        schema: Schema,
        stored: EventLog,
        seen: SeenRows,
        engine: "DuckDBPyConnection",
        folder: Path,
        *,
        lagged_only: bool = False,
        negative_rates: Mapping[int, float] | None = None,
    ) -> None:
        self._log, self._schema, self._stored, self._span = log, schema, stored, Span.of(log)
        self._engine, self._folder, self._negative_rates = engine, folder, negative_rates or {}
        self._timelines = schema.lagged if lagged_only else schema.timelines
        marks, time_mark = np.zeros(ERAS, np.uint64), np.zeros(1, np.uint64)
        for rows, eras in log():
            if len(stored.bounds):
                check_times(rows[TIME].to_numpy(), schema, stored)
            np.add.at(marks, eras.astype(np.intp), rows[ROW].to_numpy())
            time_mark += mix(rows[TIME].to_numpy().view(np.uint64)).sum()  # Version 1 marks the times alone.
        # The latest run's own rows follow what they followed in that run, as does a split that is scored.
        log_marks, bounds, self._repeated = [marks.sum(), time_mark[0]], stored.bounds, None
        reruns = np.flatnonzero(np.isin(stored.marks, log_marks) & lagged_only).tolist()
        self._stored_eras = 1 if stored.marks.sum() in log_marks else min(reruns, default=ERAS)
        if self._stored_eras < ERAS:
            bounds = bounds[:-1] if len(bounds) > 2 else bounds[:0]
        elif self._timelines and len(bounds) and min(self._span.first.values()) <= bounds[-1]:
            is_early = np.concatenate([rows[TIME].to_numpy() <= bounds[-1] for rows, _ in log()])
            if len(seen.keys):
                keys = np.concatenate([rows[ROW].to_numpy() for rows, _ in log()])
                self._repeated = find_repeated(seen, keys, is_early)
            else:
                self._repeated = is_early & (is_early.mean() > 0.1 and self._holds_stored_events())
        self._is_served = lagged_only
        periods = stored.periods if lagged_only else self._span.periods(bounds)
        self._event_log = EventLog(stored.timelines, self._span.after(bounds), periods, marks)
        self._events = {spec.name: Path(tempfile.mkdtemp(dir=folder), "events") for spec in self._timelines}
        for spec in self._timelines:
            write_tables(self._events_of(spec), self._events[spec.name])
        self._sorted: dict[int, EventLog] = {}

    @property
    def has_repeats(self) -> bool:
        return self._stored_eras < ERAS or (self._repeated is not None and bool(self._repeated.any()))

    def seen_by(self, era: int) -> EventLog:
        """For the rows of one era. Its arrays are memory-mapped."""
        periods = self._event_log.periods
        if not self._is_served:
            periods = periods[periods <= self._span.last[era]]  # Its strays must not see its other rows.
        later = [first for other, first in self._span.first.items() if other > era]
        if min(later, default=NEVER) >= self._span.last[era]:
            era = ERAS - 1  # Time alone hides the later eras, so one sort serves them all.
        if era not in self._sorted:
            timelines = {
                spec.name: self._timeline(spec, self._visible(spec, era)) for spec in self._timelines
            }
            self._sorted[era] = replace(self._event_log, timelines={**self._event_log.timelines, **timelines})
        return replace(self._sorted[era], periods=periods)

    def ending(self, separate_eras: Collection[int], forget_after: int | None) -> EventLog:
        """Just enough to give the same features to any later row, and to the eras that have `separate_eras`.

        Before a horizon, a history needs each key's newest events, and a rate each key's totals.
        """
        events, ends = "events", self._event_log.bounds[1:-1]
        if forget_after is not None and len(ends) >= forget_after:
            is_recent = f"era > 0 OR time > {ends[-forget_after]}"
            events = f"(FROM events QUALIFY bool_or({is_recent}) OVER (PARTITION BY key))"
        timelines = {}
        for spec in self._timelines:
            horizon, values = self._horizon(spec, separate_eras), _value_names(spec)
            group = f"key, if(time < {horizon}, least(era, 1), era), greatest(time, {horizon} - 1)"
            if isinstance(spec, History):
                newest = ", ".join(f"{name} DESC" for name in ("time", *values))
                rank = f"row_number() OVER (PARTITION BY {group} ORDER BY {newest})"
                query = f"SELECT * FROM {events} QUALIFY time >= {horizon} OR {rank} <= {spec.length}"
            else:
                is_needed = " OR ".join(f"{name} <> 0" for name in values)
                query = f"FROM ({_summed(spec, events, group)}) WHERE {is_needed}"
            mapped = self._timeline(spec, query)
            timelines[spec.name] = Timeline(**{name: array.copy() for name, array in vars(mapped).items()})
        event_log = replace(self._event_log, timelines=timelines)
        # In a down-sampled log, other rows stand for an event that it lacks.
        if not self._schema.lagged or any(rate < 1 for rate in self._negative_rates.values()):
            return event_log
        ids = newest_ids((rows for rows, _ in self._log()), self._schema, self._stored)
        return replace(event_log, event_ids=ids)

    def _visible(self, spec: History | Rate, era: int) -> str:
        """SQL for the events that an era's rows see. With no lag, a rate needs only each period's totals."""
        events = f"(FROM events WHERE era <= {era})"
        if isinstance(spec, History) or self._lags(spec) != {None}:
            return f"FROM {events}"
        return _summed(spec, events, f"key, {_period(self._event_log.periods.tolist()[1:])}")

    def _lags(self, spec: History | Rate) -> set[int | None]:
        return {rate.lag for rate in self._schema.rates} if spec.name == ALL_ROWS else {spec.lag}

    def _holds_stored_events(self) -> bool:
        """Whether most of those in the log's time recur in it. Version 1 has no fingerprints to go by."""
        spec = self._timelines[0]
        stored = self._stored.timelines[spec.name]
        events = mix(np.repeat(stored.keys, np.diff(stored.starts))) ^ stored.times.view(np.uint64)
        events = events[stored.times >= min(self._span.first.values())]
        is_found = np.zeros(len(events), bool)
        for rows, _ in self._log():
            keys = joint_key([rows[name].to_numpy() for name in spec.by], len(rows))
            is_found |= np.isin(events, mix(keys) ^ rows[TIME].to_numpy().view(np.uint64))
        return 2 * is_found.sum() > len(events)

    def _horizon(self, spec: History | Rate, separate_eras: Collection[int]) -> str:
        """SQL for an event's horizon: the earliest cutoff of the rows that follow its part of the log."""
        first, last = self._span.first, self._span.last
        lags = self._lags(spec)

        def horizon(end: int, *others: int) -> int:
            # With no lag, the next period begins just after the end.
            cutoffs = (self._event_log.cutoffs(np.array([end + (lag is None), *others]), lag) for lag in lags)
            return max(min(int(times.min()) for times in cutoffs), 1 - NEVER)

        start = min(first.values())
        cases = [f"WHEN era = 0 THEN {horizon(start, start)}"]
        # The rows of a held-out file that lie among earlier splits need those event by event.
        overlaps = [(first[era], max(last[other] for other in last if other < era)) for era in separate_eras]
        for end in sorted(last.values()):
            latest = horizon(end, *(begin for begin, stop in overlaps if begin <= end <= stop))
            cases.append(f"WHEN time <= {end} THEN {latest}")
        return f"(CASE {' '.join(cases)} ELSE {latest} END)::BIGINT"

    def _events_of(self, spec: History | Rate) -> Iterator[pa.Table]:
        def events_in(piece: tuple[pa.Table, np.ndarray, np.ndarray]) -> tuple[float, pa.Table]:
            rows, eras, repeated = piece
            keys, values, kept = events_of(rows, weights := self._weights(rows, eras), spec, self._schema)
            events = _table(keys, rows[TIME].to_numpy(), eras.astype(np.uint8), repeated, values, kept)
            if isinstance(spec, History):
                return 0, events
            if repeated.any():
                stored = self._stored.timelines[spec.name]
                events = pa.concat_tables([events, _taken_back(events.filter(events["repeated"]), stored)])
            return weights.sum(), events if spec.by else _with_runs_added(events)

        total = 0.0
        for weight, events in map_ahead(events_in, self._with_repeats()):
            if (total := total + weight) > _MOST_WEIGHT:
                raise DataError(
                    f"dataset.weight adds up to over {_MOST_WEIGHT * self._schema.weight_unit:.0e}, far more "
                    "than in the model's first rows; scale it as it was then"
                )
            yield events

    def _with_repeats(self) -> Iterator[tuple[pa.Table, np.ndarray, np.ndarray]]:
        stop, known = 0, self._repeated
        for rows, eras in self._log():
            stop += len(rows)
            yield rows, eras, np.zeros(len(rows), bool) if known is None else known[stop - len(rows) : stop]

    def _weights(self, rows: pa.Table, eras: np.ndarray) -> np.ndarray:
        """How many rows of the full log each one stands for."""
        if not self._schema.weighted_rates:
            return np.ones(len(rows))
        rates = np.array([self._negative_rates.get(era, 1.0) for era in range(ERAS)])
        return row_weights(rows, self._schema) * np.where(
            np.asarray(rows[self._schema.label]) == 0, 1 / rates[eras], 1
        )

    def _inherited(self, spec: History | Rate) -> pa.Table:
        stored = self._stored.timelines[spec.name]
        if isinstance(spec, History):
            values = [stored.items, *stored.values.T]
        else:
            values = list(np.diff(stored.values, axis=0).T)
        keys, zeros = np.repeat(stored.keys, np.diff(stored.starts)), np.zeros_like(stored.eras)
        return _table(keys, stored.times, zeros, zeros > 0, values, stored.eras < self._stored_eras)

    def _timeline(self, spec: History | Rate, query: str) -> Timeline:
        """Of what `query` selects from `events`."""
        events = "SELECT * EXCLUDE repeated FROM log"
        if spec.name in self._stored.timelines:
            self._engine.register("inherited", self._inherited(spec).to_reader())
            events += " UNION ALL SELECT * EXCLUDE repeated FROM inherited"
            if isinstance(spec, History) and self._repeated is not None:
                events += " ANTI JOIN (FROM log_again WHERE repeated) USING (key, time, v0)"
        # Events at one time are ordered by what they hold, so that a file's order does not matter.
        order = ", ".join(["key", "time", *(_value_names(spec) if isinstance(spec, History) else ()), "era"])
        with ExitStack() as stack:
            for name in ("log", "log_again"):  # A stream can be read once.
                file = stack.enter_context(pa.OSFile(str(self._events[spec.name])))
                self._engine.register(name, pa.ipc.open_stream(file))
            ordered = self._engine.sql(f"WITH events AS ({events}) FROM ({query}) ORDER BY {order}")
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            return _write_timeline(ordered.to_arrow_reader(_BATCH_ROWS), spec, folder)


def _value_names(spec: History | Rate) -> list[str]:
    return [
        f"v{at}" for at in range(1 + (len(spec.outcomes) if isinstance(spec, History) else 2 * len(spec.of)))
    ]


def _summed(spec: Rate, events: str, group: str) -> str:
    sums = ", ".join(f"sum({name})::BIGINT AS {name}" for name in _value_names(spec))
    return f"SELECT key, max(time) AS time, max(era) AS era, {sums} FROM {events} GROUP BY {group}"


def _period(starts: Sequence[int], first: int = 0) -> str:
    """SQL for a binary search of an event's time among the starts of periods."""
    if not starts:
        return f"{first}::SMALLINT"
    half = len(starts) // 2
    earlier, later = _period(starts[:half], first), _period(starts[half + 1 :], first + half + 1)
    return f"if(time < {starts[half]}, {earlier}, {later})"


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


def _write_timeline(ordered: pa.RecordBatchReader, spec: History | Rate, folder: Path) -> Timeline:
    is_history = isinstance(spec, History)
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
    arrays = {name: mapped(name, kind) for name, kind in dtypes.items()}
    return Timeline(**arrays, values=mapped("values", dtype).reshape(shape))
