"""Sort a log's events, beyond memory, and keep what later rows need of them.

Each event has an era: 0 if an earlier run left it, and otherwise 1, 2 or 3 for a training, validation or test
row. A row sees no later era, so that no held-out row reaches a training row, however the log was split.

Each rank sorts the events of one range of keys. No query here may therefore compare the events of two keys.
"""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.arrays import mix
from recsys.data.derive.columns import check_times
from recsys.data.derive.event_log import ERAS, EventLog, Timeline, joint_key
from recsys.data.derive.events import newest_ids
from recsys.data.derive.periods import NEVER, Span
from recsys.data.derive.seen_rows import SeenRows, find_repeated
from recsys.data.derive.timelines import EventWriter, Share, Sorter, value_names
from recsys.data.errors import DataError
from recsys.data.parse.fingerprints import ROW
from recsys.data.parse.rows import TIME
from recsys.data.schema import ALL_ROWS, History, Rate, Schema
from recsys.data.spread import Chunk, Chunks, hash_ranks, shuffle

_MOST_WEIGHT = 2.0**36  # Totals are int64 multiples of 1 / LABEL_STEPS, and a label's logarithm is below 128.


def weight_unit(total: float, rows: int) -> float:
    """1 where weights can be numbers of rows. Others are brought into the range that totals can hold."""
    mean = total / rows
    return mean if 0 < mean < 0.1 else max(min(mean, 64 * mean * rows / _MOST_WEIGHT), 1.0)


class PointInTimeJoin:
    """A log, after what `stored` knows of the time before it. Its arrays are files in its workers' folder.

    No row counts twice. One that `stored` has already is taken out of that, and so counts from its own time.

    Args:
        seen: The rows that `stored` was made of.
        lagged_only: Do as a server does: what has no lag stays as it is stored.
        negative_rates: By era, the share of the first label's negatives that the log kept.
    """

    def __init__(
        self,
        log: Chunks,
        schema: Schema,
        stored: EventLog,
        seen: SeenRows,
        *,
        lagged_only: bool = False,
        negative_rates: Mapping[int, float] | None = None,
    ) -> None:
        self._log, self._schema, self._stored, self._span = log, schema, stored, Span.of(log)
        self._workers, self._negative_rates = log.workers, negative_rates or {}
        self._timelines = schema.lagged if lagged_only else schema.timelines
        found = log.map(partial(_marks, schema, EventLog(bounds=stored.bounds)))
        marks, time_mark = np.split(np.sum(list(found), axis=0), [ERAS])
        # The latest run's own rows follow what they followed in that run, as does a split that is scored.
        log_marks, bounds, self._repeated = [marks.sum(), time_mark[0]], stored.bounds, None
        reruns = np.flatnonzero(np.isin(stored.marks, log_marks) & lagged_only).tolist()
        self._stored_eras = 1 if stored.marks.sum() in log_marks else min(reruns, default=ERAS)
        if self._stored_eras < ERAS:
            bounds = bounds[:-1] if len(bounds) > 2 else bounds[:0]
        elif self._timelines and len(bounds) and min(self._span.first.values()) <= bounds[-1]:
            is_early = np.concatenate([*log.map_tables(lambda rows: rows[TIME].to_numpy() <= bounds[-1])])
            if len(seen.keys):
                keys = np.concatenate([*log.map_tables(lambda rows: rows[ROW].to_numpy())])
                self._repeated = find_repeated(seen, keys, is_early)
            else:
                self._repeated = is_early & (is_early.mean() > 0.1 and self._holds_stored_events())
        self._is_served = lagged_only
        periods = stored.periods if lagged_only else self._span.periods(bounds)
        self._event_log = EventLog(stored.timelines, self._span.after(bounds), periods, marks)
        self._shares = self._shuffled_events() if self._timelines else {}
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
            horizon, values = self._horizon(spec, separate_eras), value_names(spec)
            group = f"key, if(time < {horizon}, least(era, 1), era), greatest(time, {horizon} - 1)"
            if isinstance(spec, History):
                newest = ", ".join(f"{name} DESC" for name in ("time", *values, "era"))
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
        ids = newest_ids(self._log.map_tables, self._schema, self._stored)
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

        def found_in(rows: pa.Table) -> np.ndarray:
            keys = joint_key([rows[name].to_numpy() for name in spec.by], len(rows))
            return np.isin(events, mix(keys) ^ rows[TIME].to_numpy().view(np.uint64))

        return 2 * reduce(np.logical_or, self._log.map_tables(found_in)).sum() > len(events)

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

    def _shuffled_events(self) -> dict[str, list[Share]]:
        """For each history and rate, each rank's share."""
        log, specs, workers, stored = self._log, self._timelines, self._workers, self._stored.timelines
        folder = Path(tempfile.mkdtemp(dir=workers.folder))
        paths = [[folder / f"{part}.{at}" for at in range(len(specs))] for part in range(len(log.parts))]
        repeated: list[Any] = [None] * len(paths)
        if self._repeated is not None:
            rows = log.map_parts(lambda chunks: sum(len(chunk.table) for chunk in chunks))
            repeated = np.split(self._repeated, np.cumsum(list(rows))[:-1])
        rates = np.array([self._negative_rates.get(era, 1.0) for era in range(1, ERAS)])
        write = EventWriter(
            self._schema, specs, rates, {} if self._repeated is None else stored, workers.ranks
        )
        if sum(log.map_parts(write, paths, repeated)) > _MOST_WEIGHT and any(
            isinstance(spec, Rate) for spec in specs
        ):
            raise DataError(
                f"dataset.weight adds up to over {_MOST_WEIGHT * self._schema.weight_unit:.0e}, far more "
                "than in the model's first rows; scale it as it was then"
            )
        shares = {}
        for spec, files in zip(specs, zip(*paths, strict=True), strict=True):
            earlier: list[Timeline | None] = [None] * workers.ranks
            if timeline := stored.get(spec.name):
                ranks = np.arange(workers.ranks + 1, dtype=np.uint64)
                ends = hash_ranks(timeline.keys, workers.ranks).searchsorted(ranks)
                earlier = [timeline.of_keys(*keys) for keys in pairwise(ends)]
            shares[spec.name] = list(map(Share, shuffle(files, log.owners, workers), earlier))
        return shares

    def _timeline(self, spec: History | Rate, query: str) -> Timeline:
        """Of what `query` selects from `events`."""
        sorter = Sorter(spec, query, self._stored_eras, self._repeated is not None)
        return sorter.timeline(self._shares[spec.name], self._workers)


def _marks(schema: Schema, stored: EventLog, chunk: Chunk) -> np.ndarray:
    """Its terms of `EventLog.marks`, and last of version 1's mark of the times alone."""
    times, marks = chunk.table[TIME].to_numpy(), np.zeros(ERAS + 1, np.uint64)
    if len(stored.bounds):
        check_times(times, schema, stored)
    np.add.at(marks, chunk.splits.astype(np.intp) + 1, chunk.table[ROW].to_numpy())
    marks[ERAS] = mix(times.view(np.uint64)).sum()
    return marks


def _summed(spec: Rate, events: str, group: str) -> str:
    sums = ", ".join(f"sum({name})::BIGINT AS {name}" for name in value_names(spec))
    return f"SELECT key, max(time) AS time, max(era) AS era, {sums} FROM {events} GROUP BY {group}"


def _period(starts: Sequence[int], first: int = 0) -> str:
    """SQL for a binary search of an event's time among the starts of periods."""
    if not starts:
        return f"{first}::SMALLINT"
    half = len(starts) // 2
    earlier, later = _period(starts[:half], first), _period(starts[half + 1 :], first + half + 1)
    return f"if(time < {starts[half]}, {earlier}, {later})"
