"""What a row adds to a history or a rate, be it in a log or posted to a server, and how it is known again.

`rows` are parsed, in an Arrow table or as `Columns`.
"""

from typing import Any

import numpy as np

from recsys.data.arrays import MISSING_HASH, is_placeholder, mix, signed_log
from recsys.data.derive.event_log import LABEL_STEPS, EventLog, joint_key
from recsys.data.parse.rows import TIME, WEIGHT, where_column
from recsys.data.parse.times import SECOND
from recsys.data.schema import FRACTIONS, History, Rate, Schema
from recsys.data.spread import Each

MOST_EVENT_IDS = 2**20  # A late event is one of the newest, so a model need not know the others again.
_SAMPLE_STEP = 256
_HASH_BITS, _FIRST_SECOND = np.uint64(30), -(2**31)


def row_weights(rows: Any, schema: Schema) -> np.ndarray:
    """How many rows each one counts as in a rate."""
    if schema.weighted_rates and schema.weight is not None:
        return np.asarray(rows[WEIGHT], np.float64) / schema.weight_unit
    return np.ones(len(rows[TIME]))


def events_of(
    rows: Any, weights: np.ndarray, spec: History | Rate, schema: Schema
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Each row's key, its values, and whether it is an event: all users with no id are not one user."""
    ids = [np.asarray(rows[name]) for name in spec.by]
    keys, kept = joint_key(ids, len(weights)), np.ones(len(weights), bool)
    for hashes in ids:
        kept &= ~is_placeholder(hashes)
    if isinstance(spec, History):
        values = [np.asarray(rows[name]) for name in (spec.of, *spec.outcomes)]
        kept &= values[0] != MISSING_HASH
        if spec.where is not None:
            kept &= (
                np.asarray(rows[spec.where if spec.where in schema.targets else where_column(spec.where)]) > 0
            )
    else:
        labels = {label: np.asarray(rows[label]) for label in spec.of}
        counts = np.rint(weights * (LABEL_STEPS if schema.weighted_rates else 1)).astype(np.int64)
        values = [counts, *(counts * ~np.isnan(y) for y in labels.values())]
        for label, y in labels.items():
            terms = y if schema.targets[label] in FRACTIONS else signed_log(y)
            values.append(np.rint(np.where(np.isnan(y), 0, terms) * LABEL_STEPS * weights).astype(np.int64))
    return keys, values, kept


def source_columns(schema: Schema) -> dict[str, str]:
    """For each id column of a history or rate, and each key on the way to it, the log's column behind it."""
    keys = {name: table.key for table in schema.side_tables for name in table.columns}
    names = [history.of for history in schema.histories] + [by for spec in schema.timelines for by in spec.by]
    sources: dict[str, str] = {}
    for name in names:
        path = [name]
        while path[-1] in keys:
            path.append(keys[path[-1]])
        sources |= dict.fromkeys(path, path[-1])
    return sources


def event_ids(rows: Any, schema: Schema) -> np.ndarray:
    """The second of each row, and then a hash of its time and ids. Labels may be brought up to date."""
    times = np.asarray(rows[TIME])
    ids = [np.asarray(rows[name]) for name in sorted({*source_columns(schema).values()})]
    hashes = mix(joint_key([times.view(np.uint64), *ids], len(times)))
    return _first_id(times) | hashes >> (np.uint64(64) - _HASH_BITS)


def newest_ids(each: Each, schema: Schema, stored: EventLog) -> np.ndarray:
    """`EventLog.event_ids`, once a log has been added to `stored`. `each` goes through its rows."""
    earlier = stored.event_ids
    if not len(earlier):
        earlier = _first_id(stored.bounds[-1:] + SECOND) if len(stored.bounds) else np.zeros(1, np.uint64)
    # An id of the sample stands for `step` ids from itself on, so no id below `bound` is among the newest.
    step, count = _SAMPLE_STEP, MOST_EVENT_IDS // _SAMPLE_STEP + 1
    sample = np.concatenate([*each(lambda rows: np.sort(event_ids(rows, schema))[-step::-step].copy())])
    bound = np.sort(sample)[-count] if len(sample) >= count else np.uint64(0)
    newest = each(lambda rows: (ids := event_ids(rows, schema))[ids >= bound])
    ids, least, earlier = np.sort(np.concatenate([*newest])), earlier[0], earlier[1:]
    is_repeated = copy_numbers(earlier) < ids.searchsorted(earlier, "right") - ids.searchsorted(earlier)
    ids = np.sort(np.concatenate([ids, earlier[~is_repeated]]))
    if len(ids) > MOST_EVENT_IDS:
        least = max(least, ids[-MOST_EVENT_IDS - 1] + np.uint64(1))
    return np.append(least, ids[ids >= least])


def presumed_until(stored: EventLog) -> int:
    """Up to this time, an event is taken to be in the model's log, which no longer tells them apart."""
    if len(stored.event_ids):
        return (int(stored.event_ids[0] >> _HASH_BITS) + _FIRST_SECOND) * SECOND - 1
    return stored.bounds.item(-1) if len(stored.bounds) else -(2**63)


def copy_numbers(ordered: np.ndarray) -> np.ndarray:
    """For each of some sorted values, how many equal ones come before it."""
    return np.arange(len(ordered)) - ordered.searchsorted(ordered)


def _first_id(times: np.ndarray) -> np.ndarray:
    return (times // SECOND - _FIRST_SECOND).astype(np.uint64) << _HASH_BITS
