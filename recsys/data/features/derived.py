"""The columns that are worked out from others: parts of the time, lengths, histories and rates.

Nothing about them is fitted. A mean or a quantile of a rate would carry every training label into every row.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from recsys.data.arrays import bag_lengths, make_bags
from recsys.data.errors import warn
from recsys.data.features.parsing import TIME
from recsys.data.features.past import LABEL_STEPS, Past, joint_key
from recsys.data.features.times import NEAR_1970, SECOND
from recsys.data.schema import ALL_ROWS, BINARY, FRACTIONS, History, Rate, Schema

Columns = Mapping[str, Any]  # NumPy arrays, and Arrow's for lists.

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
        for name, own in zip(history.extras, [_AGE_EDGES] * history.ages + edges, strict=True):
            yield Derived(name, history.name, own)
    for rate in schema.rates:
        yield Derived(f"{rate.name}_count", rate.name, _COUNT_EDGES, (3, 2.5))
        yield from (Derived(f"{rate.name}_{label}", rate.name, _RATE_EDGES, (0, 0.5)) for label in rate.of)


def derive(columns: Columns, schema: Schema, past: Past) -> dict[str, Any]:
    """From parsed and joined `columns`, of which no label is read. Numbers are float32, and ids hashes."""
    derived: dict[str, Any] = {}
    if past.end is not None and len(columns[TIME]) and columns[TIME].max() < NEAR_1970 < past.end:
        warn(
            f"the times in column {schema.time!r} are decades before the run's, so histories and rates are "
            f"empty; the model counts them in {schema.time_unit}"
        )
    for part in schema.time_features:
        seconds, first, count = _CLOCK[part]
        derived[f"{schema.time}_{part}"] = ((columns[TIME] // (seconds * SECOND) + first) % count).astype(
            "f4"
        )
    for history in schema.histories:
        if history.name in columns:
            derived |= {name: columns[name] for name in (history.name, *history.extras)}
        else:
            derived |= _history(columns, history, past)
    for name, _ in schema.attended:
        derived[f"{name}_length"] = bag_lengths(derived[name] if name in derived else columns[name]).astype(
            "f4"
        )
    overall = {lag: _totals(columns, ALL_ROWS, (), lag, past) for lag in {own.lag for own in schema.rates}}
    for rate in schema.rates:
        derived |= _rates(
            _totals(columns, rate.name, rate.by, rate.lag, past), overall[rate.lag], rate, schema
        )
    return derived


def _earlier(
    columns: Columns, name: str, by: tuple[str, ...], lag: int, past: Past
) -> tuple[np.ndarray, np.ndarray]:
    times = columns[TIME]
    return past.timelines[name].earlier(joint_key([columns[key] for key in by], len(times)), times - lag)


def _history(columns: Columns, history: History, past: Past) -> dict[str, Any]:
    timeline = past.timelines[history.name]
    starts, stops = _earlier(columns, history.name, history.by, history.lag, past)
    lengths = np.minimum(stops - starts, history.length)
    events = np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)
    parts = [timeline.items.take(events)]
    if history.ages:
        parts.append(
            ((np.repeat(columns[TIME], lengths) - timeline.times.take(events)) / SECOND).astype("f4")
        )
    parts += list(np.ascontiguousarray(timeline.values.take(events, axis=0).T))
    return {
        name: make_bags(lengths, own)
        for name, own in zip((history.name, *history.extras), parts, strict=True)
    }


def _totals(columns: Columns, name: str, by: tuple[str, ...], lag: int, past: Past) -> np.ndarray:
    """`[1 + 2 * labels, rows]`."""
    starts, stops = _earlier(columns, name, by, lag, past)
    running = past.timelines[name].values
    return (running.take(stops, axis=0) - running.take(starts, axis=0)).T


def _rates(own: np.ndarray, overall: np.ndarray, rate: Rate, schema: Schema) -> dict[str, np.ndarray]:
    """How far each label has been above that of all earlier rows. For a new key, that is 0."""
    rates, rated = {f"{rate.name}_count": own[0]}, schema.rated_labels
    for index, label in enumerate(rate.of):
        rows, total = own[1 + index], own[1 + len(rate.of) + index] / LABEL_STEPS
        at = 1 + rated.index(label)
        expected = rows * (overall[at + len(rated)] / LABEL_STEPS / np.maximum(overall[at], 1))
        if schema.targets[label] in FRACTIONS:
            above = np.log(_odds(total, rows) / _odds(expected, rows))
        else:
            above = (total - expected) / (rows + _PRIOR_ROWS)
        rates[f"{rate.name}_{label}"] = above
    return {name: values.astype(np.float32) for name, values in rates.items()}


def _odds(positives: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (positives + _PRIOR_EVENTS) / (rows - positives + _PRIOR_EVENTS)
