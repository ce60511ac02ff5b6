"""The columns that are worked out from others: parts of the time, lengths, histories and rates.

Nothing about them is fitted. A mean or a quantile of a rate would carry every training label into every row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from recsys.data.arrays import Columns, bag_lengths, choose_rows, make_bags, spread_ranges
from recsys.data.derive.event_log import LABEL_STEPS, EventLog, Timeline, joint_key
from recsys.data.errors import DataError
from recsys.data.parse.rows import TIME, brought_column
from recsys.data.parse.times import NEAR_1970, SECOND
from recsys.data.schema import ALL_ROWS, BINARY, FRACTIONS, History, Rate, Schema

# How many positives and negatives at the overall rate, or rows at the overall mean, a key starts with.
_PRIOR_EVENTS, _PRIOR_ROWS = 1, 4
_CLOCK = {"hour": (3600, 0, 24), "weekday": (86_400, 3, 7)}  # 1970 began on a Thursday.


def _mirrored(edges: Any) -> np.ndarray:
    return np.concatenate([np.negative(edges[::-1]), [0], edges])


_COUNT_EDGES = np.array([0, 1, 2, 3, *2 ** np.arange(2, 20) * 1.5])
_AGE_EDGES = 2.0 ** np.arange(27)  # From a second to two years.
_RATE_EDGES = _mirrored([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3])
_OUTCOME_EDGES = {BINARY: np.array([0.5]), "soft": np.arange(10) / 10}
_AMOUNT_EDGES = _mirrored(2 ** (np.arange(-12, 82) / 3))


@dataclass(frozen=True, eq=False)
class Derived:
    """A column of numbers, or of lists of them.

    Attributes:
        source: The column, history or rate that it tells of.
        edges: Those of its buckets.
        scaling: The mean and scale of a dense value. With None, it is only looked up by its bucket.
    """

    name: str
    source: str
    edges: np.ndarray
    scaling: tuple[float, float] | None = None


def derived_columns(schema: Schema) -> Iterator[Derived]:
    """All that `derive` gives, but for the histories' ids."""
    for part in schema.time_features:
        yield Derived(f"{schema.time}_{part}", str(schema.time), np.arange(_CLOCK[part][2] - 1))
    for name, _ in schema.attended:
        yield Derived(f"{name}_length", name, _COUNT_EDGES, (2, 1.5))
    for history in schema.histories:
        edges = [_OUTCOME_EDGES.get(schema.targets[label], _AMOUNT_EDGES) for label in history.outcomes]
        for name, bucket_edges in zip(history.extras, [_AGE_EDGES] * history.ages + edges, strict=True):
            yield Derived(name, history.name, bucket_edges)
    for rate in schema.rates:
        yield Derived(f"{rate.name}_count", rate.name, _COUNT_EDGES, (3, 2.5))
        yield from (Derived(f"{rate.name}_{label}", rate.name, _RATE_EDGES, (0, 0.5)) for label in rate.of)


def derive(columns: Columns, schema: Schema, event_log: EventLog) -> dict[str, Any]:
    """From parsed and joined `columns`, of which no label is read. Numbers are float32, and ids hashes.

    A column may have one row, which stands for all. What follows from such columns alone has one row too.
    """
    derived: dict[str, Any] = {}
    if len(event_log.bounds):
        check_times(columns[TIME], schema, event_log)
    for part in schema.time_features:
        seconds, first, count = _CLOCK[part]
        derived[f"{schema.time}_{part}"] = ((columns[TIME] // (seconds * SECOND) + first) % count).astype(
            "f4"
        )
    for history in schema.histories:
        if (is_brought := columns.get(brought_column(history.name))) is None:
            derived |= _history(columns, history, event_log)
        elif is_brought.all():
            derived |= {name: columns[name] for name in history.columns}
        else:
            stored = _history(columns, history, event_log)
            derived |= {
                name: choose_rows(is_brought > 0, columns[name], stored[name]) for name in history.columns
            }
    for name, _ in schema.attended:
        derived[f"{name}_length"] = bag_lengths(derived[name] if name in derived else columns[name]).astype(
            "f4"
        )
    overall = {
        lag: _totals(columns, ALL_ROWS, (), lag, event_log) for lag in {rate.lag for rate in schema.rates}
    }
    for rate in schema.rates:
        totals = _totals(columns, rate.name, rate.by, rate.lag, event_log)
        for name, values in _rates(totals, overall[rate.lag], rate, schema).items():
            derived[name] = (
                np.where(np.isnan(columns[name]), values, columns[name]) if name in columns else values
            )
    return derived


def are_strays(times: np.ndarray, event_log: EventLog) -> np.ndarray:
    """Numbers in another unit than the model's put a time near 1970, or take it from there."""
    first, last = event_log.bounds.item(0), event_log.bounds.item(-1)
    return times < NEAR_1970 if first > NEAR_1970 else times > max(NEAR_1970, min(100 * last, 2**63 - 1))


def check_times(times: np.ndarray, schema: Schema, event_log: EventLog) -> None:
    if len(strays := times[are_strays(times, event_log)]):
        last = event_log.bounds[-1]
        found, end = (np.datetime64(int(time), "ns").astype("M8[D]") for time in (strays[0], last))
        raise DataError(
            f"column {schema.time!r} holds a time of {found}, but the model's rows end on {end}; give each "
            f"row its real time, written as in training, where dataset.time_unit was {schema.time_unit}"
        )


def _earlier(
    columns: Columns, name: str, by: tuple[str, ...], lag: int | None, event_log: EventLog
) -> Iterator[tuple[Timeline, np.ndarray, np.ndarray]]:
    """The stored timeline and each posted one, with the start and stop of the events that each row sees."""
    cutoffs = event_log.cutoffs(columns[TIME], lag)
    keys = joint_key([columns[key] for key in by], len(cutoffs))
    if len(keys) != len(cutoffs):
        keys, cutoffs = np.broadcast_arrays(keys, cutoffs)
    for layer in (event_log.timelines, *event_log.posted):
        if name in layer:
            yield layer[name], *layer[name].earlier(keys, cutoffs)


def newest_events(
    columns: Columns, history: History, event_log: EventLog
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The histories' lengths, times, items and values; and where they start, if there is one timeline."""
    found: list[tuple[np.ndarray, ...]] = []
    for timeline, starts, stops in _earlier(columns, history.name, history.by, history.lag, event_log):
        lengths = np.minimum(stops - starts, history.length)
        if not found or lengths.any():
            events = spread_ranges(starts := stops - lengths, lengths)
            arrays = timeline.times, timeline.items, timeline.values
            found.append((lengths, *(array.take(events, axis=0) for array in arrays)))
    return _newest(found, history.length) if found[1:] else found[0], starts


def _history(columns: Columns, history: History, event_log: EventLog) -> dict[str, Any]:
    (lengths, times, items, values), starts = newest_events(columns, history, event_log)
    parts = [items, ages_in_seconds(columns[TIME], lengths, times)] if history.ages else [items]
    parts += list(np.ascontiguousarray(values.T))
    bags = {name: make_bags(lengths, items) for name, items in zip(history.columns, parts, strict=True)}
    return bags | {starts_column(history.name): starts}


def _newest(found: list[tuple[np.ndarray, ...]], most: int) -> tuple[np.ndarray, ...]:
    """Of each row's events in several timelines, in the order that one timeline would give them."""
    lengths, *parts = zip(*found, strict=True)
    times, items, values = map(np.concatenate, parts)
    rows = np.concatenate([np.arange(len(each)).repeat(each) for each in lengths])
    totals = np.sum(lengths, axis=0)
    kept = np.minimum(totals, most)
    events = np.lexsort([*values.T[::-1], items, times, rows])[spread_ranges(totals.cumsum() - kept, kept)]
    return kept, times[events], items[events], values[events]


def starts_column(history: str) -> str:
    """Where `derive` says at which event of its timeline each row's history starts."""
    return f" {history} starts"


def ages_in_seconds(times: np.ndarray, lengths: np.ndarray, event_times: np.ndarray) -> np.ndarray:
    """Of the events of rows that have these `times`, and histories of these `lengths`."""
    return (((times if len(times) == 1 else np.repeat(times, lengths)) - event_times) / SECOND).astype(
        np.float32
    )


def _totals(
    columns: Columns, name: str, by: tuple[str, ...], lag: int | None, event_log: EventLog
) -> np.ndarray:
    """`[1 + 2 * labels, rows]`."""
    totals, *posted = (
        timeline.values.take(stops, axis=0) - timeline.values.take(starts, axis=0)
        for timeline, starts, stops in _earlier(columns, name, by, lag, event_log)
    )
    return sum(posted, totals).T


def _rates(totals: np.ndarray, overall: np.ndarray, rate: Rate, schema: Schema) -> dict[str, np.ndarray]:
    """How far each label has been above that of all earlier rows. For a new key, that is 0."""
    unit, rated = LABEL_STEPS if schema.weighted_rates else 1, schema.rated_labels
    rates = {f"{rate.name}_count": totals[0] / unit}
    for index, label in enumerate(rate.of):
        rows, total = totals[1 + index] / unit, totals[1 + len(rate.of) + index] / LABEL_STEPS
        at = 1 + rated.index(label)
        expected = rows * (overall[at + len(rated)] / LABEL_STEPS / np.maximum(overall[at], 1) * unit)
        if schema.targets[label] in FRACTIONS:
            above = np.log(_odds(total, rows) / _odds(expected, rows))
        else:
            above = (total - expected) / (rows + _PRIOR_ROWS)
        rates[f"{rate.name}_{label}"] = above
    return {name: values.astype(np.float32) for name, values in rates.items()}


def _odds(positives: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # A repeated row that was taken back from the wrong total can leave one below 0 for a while.
    rows = np.maximum(rows, 0)
    positives = np.minimum(np.maximum(positives, 0), rows)
    return (positives + _PRIOR_EVENTS) / (rows - positives + _PRIOR_EVENTS)
