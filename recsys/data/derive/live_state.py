"""What a model has been told since its log ended: later events, and new rows of its side tables.

Events go into further timelines, which `derive` reads together with the stored ones. Each new layer is merged
with those before it that are not much larger, so there are few layers, and adding to them costs little.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from recsys.data.arrays import Columns, mix, spread_ranges, with_prefix, without_prefix
from recsys.data.derive.event_log import EventLog, Layer, Timeline
from recsys.data.derive.events import (
    copy_numbers,
    event_ids,
    events_of,
    presumed_until,
    row_weights,
    source_columns,
)
from recsys.data.derive.periods import NEVER
from recsys.data.derive.side_tables import SideRows, join_columns
from recsys.data.parse.rows import TIME
from recsys.data.parse.times import SECOND
from recsys.data.schema import History, Rate, Schema

_SMALL_LAYER, _GROWTH = 1024, 8
_FEWEST_FOLDED = 2**16
_SLACK = 600 * SECOND  # By so much a request's time may be behind those of the events.


class _Events(NamedTuple):
    """As in a `Timeline`, but in any order, each with its key, and for a rate with its own terms."""

    keys: np.ndarray
    times: np.ndarray
    items: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, timeline: Timeline, spec: History | Rate) -> Self:
        starts, values = timeline.starts, timeline.values
        keys = timeline.keys.repeat(starts[1:] - starts[:-1])
        terms = values if isinstance(spec, History) else values[1:] - values[:-1]
        return cls(keys, timeline.times, timeline.items, terms)

    @property
    def moments(self) -> np.ndarray:
        """A hash of each one's key and time."""
        return mix(self.keys) + self.times.view(np.uint64)

    def take(self, events: np.ndarray) -> Self:
        return type(self)(*(part.take(events, axis=0) if len(part) else part for part in self))


@dataclass(frozen=True, eq=False)
class LiveState:
    """A value: each change gives another.

    Attributes:
        folded: At most one layer, of the older events, which keeps only what later rows need of them.
        recent: The layers after it.
        matched: How many posted events were found to be each of the `stored.event_ids`, or empty for none.
    """

    schema: Schema
    stored: EventLog
    side_rows: Mapping[str, SideRows]
    folded: tuple[Layer, ...] = ()
    recent: tuple[Layer, ...] = ()
    matched: np.ndarray = field(default_factory=partial(np.empty, 0, np.int32))

    @cached_property
    def event_log(self) -> EventLog:
        return replace(self.stored, posted=(*self.folded, *self.recent))

    def with_events(self, rows: Columns, *, lacks_ids: bool = False, most_merged: float = np.inf) -> Self:
        """An event that the model's log holds counts once, from its own time, as it does in `evaluate`.

        Args:
            rows: Parsed, with their outcomes.
            lacks_ids: They were posted for another model, without some column that tells an event here.
            most_merged: The size of the largest layer to make now.
        """
        schema, stored = self.schema, self.stored
        if not schema.lagged or not len(times := rows[TIME]):
            return self
        is_new, is_held, matched = times > presumed_until(stored), np.zeros(len(times), bool), self.matched
        if lacks_ids:
            is_new = times > stored.bounds.max(initial=-NEVER)
        elif len(stored.event_ids) > 1 and times.min() < stored.periods[-1]:
            ids = event_ids(rows, schema)
            is_new &= ids >= stored.event_ids[0]
            is_held, matched = self._match(ids)
        rows = join_columns(rows, schema, self.side_rows, only=source_columns(schema))
        weights, layer = row_weights(rows, schema), {}
        for spec in schema.lagged:
            keys, values, kept = events_of(rows, weights, spec, schema)
            if isinstance(spec, History):
                outcomes = np.array(values[1:], np.float32).reshape(-1, len(keys)).T
                events = _Events(keys, times, values[0], outcomes)
            else:
                events = _Events(keys, times, keys[:0], np.array(values).T)
            kept &= is_new
            parts = [events if kept.all() else events.take(np.flatnonzero(kept))]
            if is_held.any() and spec.name in stored.timelines:
                parts = _once(parts[0], is_held[kept], stored.timelines[spec.name], spec)
            layer[spec.name] = parts
        recent = self._merged(self.recent, layer, len(times), most_merged)
        return replace(self, recent=recent, matched=matched)

    def with_side_rows(self, name: str, keys: np.ndarray, columns: Mapping[str, pa.Array]) -> Self:
        """A key's last row counts. The columns that are not given keep their values."""
        side = self.side_rows[name]
        distinct, from_end = np.unique(keys[::-1], return_index=True)
        found = side.take(distinct, [column for column in side.columns if column not in columns])
        found |= {column: values.take(len(keys) - 1 - from_end) for column, values in columns.items()}
        ends = {column: values[-1:] for column, values in side.columns.items()}
        rows = SideRows(
            distinct, {at: pa.concat_arrays([found[at].cast(end.type), end]) for at, end in ends.items()}
        )
        posted = rows if side.posted is None else rows.over(side.posted)
        return replace(self, side_rows={**self.side_rows, name: replace(side, posted=posted)})

    def merged(self) -> Self:
        """With the layers merged that `most_merged` kept apart."""
        layers = self.recent[:1]
        for layer in self.recent[1:]:
            if _goes_with(_size(layers[-1]), _size(layer)):
                layers = self._merged(layers, self._as_events(layer), _size(layer), np.inf)
            else:
                layers = (*layers, layer)
        return replace(self, recent=layers) if len(layers) < len(self.recent) else self

    def should_fold(self, patience: int = 1) -> bool:
        due = max(_FEWEST_FOLDED, sum(map(_size, self.folded)) // _GROWTH)
        return sum(map(_size, self.recent)) > patience * due

    def fold(self) -> Self:
        """With one layer, whose size goes by its keys and not its events. Later rows see the same."""
        if not self.recent:
            return self
        layer = {}
        for spec in self.schema.lagged:
            timelines = [each[spec.name] for each in self.event_log.posted]
            whole = _timeline([_Events.of(timeline, spec) for timeline in timelines], spec)
            # The median, so that one wrong clock moves nothing.
            times = np.concatenate([each[spec.name].times for each in self.recent])
            horizon = int(np.median(times)) - _SLACK - (spec.lag or 0) if len(times) else -(2**63)
            layer[spec.name] = _folded(whole, spec, horizon, self.stored.periods[-1:].tolist())
        return replace(self, folded=(layer,), recent=())

    def erasable(self) -> Self:
        """For one with no events yet. Further histories say whose each key and each event is.

        They hold the ids that a key of several columns is made of, and those of a history's events in the
        other columns that something is kept by, such as the user of a session's events.
        """
        schema, sources = self.schema, source_columns(self.schema)
        joint = dict.fromkeys(spec.by for spec in schema.lagged if len(spec.by) > 1)
        parts = [History(_part(by, name), name, by, None, 1, 0, False, ()) for by in joint for name in by]
        owners = dict.fromkeys(name for spec in schema.lagged for name in spec.by if sources[name] == name)
        parts += [
            replace(spec, name=_owners(spec, name), of=name, ages=False, outcomes=())
            for spec in schema.lagged
            for name in owners
            if isinstance(spec, History) and name not in (*spec.by, spec.of)
        ]
        return replace(self, schema=replace(schema, histories=(*schema.histories, *parts)))

    def without(self, column: str, ids: np.ndarray) -> Self:
        """For a folded, `erasable` one. The keys and the histories' events with these hashes are left out."""
        layer = {}
        for spec in self.schema.lagged if self.folded else ():
            events = _Events.of(self.folded[0][spec.name], spec)
            keys = ids if column in spec.by else ids[:0]
            if column in spec.by and len(spec.by) > 1:
                parts = self.folded[0][_part(spec.by, column)]
                keys = parts.keys.repeat(np.diff(parts.starts))[np.isin(parts.items, ids)]
            kept = ~np.isin(events.keys, keys)
            if isinstance(spec, History) and spec.of == column:
                kept &= ~np.isin(events.items, ids)
            elif (owners := self.folded[0].get(_owners(spec, column))) is not None:
                owned = _Events.of(owners, spec)
                kept &= ~np.isin(events.moments, owned.moments[np.isin(owned.items, ids)])
            layer[spec.name] = _timeline([events.take(np.flatnonzero(kept))], spec)
        return replace(self, folded=(layer,)) if layer else self

    def arrays(self) -> dict[str, np.ndarray]:
        """Of one that has just been folded."""
        arrays = {"matched": self.matched}
        for name, timeline in self.folded[0].items() if self.folded else ():
            arrays |= with_prefix(f"events/{name.encode().hex()}/", vars(timeline))
        for at, side in enumerate(self.side_rows.values()):
            arrays |= with_prefix(f"side/{at}/", side.posted.arrays() if side.posted else {})
        return arrays

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        layer = {
            spec.name: Timeline(**found)
            for spec in self.schema.lagged
            if (found := without_prefix(f"events/{spec.name.encode().hex()}/", arrays))
        }
        side_rows = dict(self.side_rows)
        for at, (name, side) in enumerate(self.side_rows.items()):
            posted = without_prefix(f"side/{at}/", arrays)
            side_rows[name] = replace(side, posted=SideRows.from_arrays(posted) if posted else None)
        folded = (layer,) if layer else ()
        return replace(self, side_rows=side_rows, folded=folded, recent=(), matched=arrays["matched"])

    def _match(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which events the log holds, and `matched`. If it has one twice, the third that is posted is new."""
        known, order = self.stored.event_ids[1:], ids.argsort(kind="stable")
        matched = self.matched if len(self.matched) else np.zeros(len(known) + 1, np.int32)
        first, stop = (known.searchsorted(ids[order], side) for side in ("left", "right"))  # type: ignore[call-overload]
        is_held = np.empty(len(ids), bool)
        is_held[order] = found = first + matched[first] + copy_numbers(ids[order]) < stop
        if not found.any():
            return is_held, self.matched
        np.add.at(matched := matched.copy(), first[found], 1)
        return is_held, matched

    def _as_events(self, layer: Layer) -> dict[str, list[_Events]]:
        return {spec.name: [_Events.of(layer[spec.name], spec)] for spec in self.schema.lagged}

    def _merged(
        self, layers: tuple[Layer, ...], events: dict[str, list[_Events]], size: int, most: float
    ) -> tuple[Layer, ...]:
        while layers and _goes_with(last := _size(layers[-1]), size) and last + size <= most:
            events = {name: parts + events[name] for name, parts in self._as_events(layers[-1]).items()}
            layers, size = layers[:-1], size + last
        return (*layers, {spec.name: _timeline(events[spec.name], spec) for spec in self.schema.lagged})


def _part(by: tuple[str, ...], name: str) -> str:
    return f" {by.index(name)} " + "\0".join(by)


def _owners(spec: History | Rate, column: str) -> str:
    """The same name for a history and for those that `erasable` adds to it."""
    return spec.name.partition("\n")[0] + f"\n{column}"


def _size(layer: Layer) -> int:
    return max(len(timeline.times) for timeline in layer.values())


def _goes_with(earlier: int, later: int) -> bool:
    return earlier < max(_SMALL_LAYER, _GROWTH * later)


def _once(events: _Events, is_held: np.ndarray, stored: Timeline, spec: History | Rate) -> list[_Events]:
    """Those that are held leave a rate's stored totals, and are left out if a stored history lists them."""
    held = events.take(places := np.flatnonzero(is_held))
    if isinstance(spec, Rate):
        times, is_found = stored.holders(held.keys, held.times)
        return [events, held._replace(times=times, values=-held.values).take(np.flatnonzero(is_found))]
    starts = stored.earlier(held.keys, held.times)[1]
    lengths = stored.earlier(held.keys, held.times + 1)[1] - starts
    is_same = stored.items[spread_ranges(starts, lengths)] == held.items.repeat(lengths)
    return [events.take(np.setdiff1d(np.arange(len(is_held)), places.repeat(lengths)[is_same]))]


def _timeline(parts: list[_Events], spec: History | Rate) -> Timeline:
    """In the order that `PointInTimeJoin` gives."""
    events, is_history = _Events(*map(np.concatenate, zip(*parts, strict=True))), isinstance(spec, History)
    # Sorted parts merge in linear time, and most events come in time order. Only the other keys are sorted.
    order = events.keys.argsort(kind="stable")
    keys, times = events.keys[order], events.times[order]
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    starts, is_wrong = np.append(np.flatnonzero(is_first), len(keys)), times[1:] < times[:-1]
    if is_history:
        is_wrong |= (times[1:] == times[:-1]) & (events.items[order[1:]] <= events.items[order[:-1]])
    if len(wrong := np.flatnonzero(is_wrong & ~is_first[1:])):
        owners = np.unique(starts.searchsorted(wrong, "right") - 1)
        places = spread_ranges(starts[owners], starts[owners + 1] - starts[owners])
        some = events.take(order[places])
        ties = [*some.values.T[::-1], some.items] if is_history else []
        order[places] = order[places][np.lexsort([*ties, some.times, some.keys])]
    _, times, items, values = events.take(order)
    if not is_history:
        terms, values = values, np.zeros((len(values) + 1, values.shape[1]), np.int64)
        terms.cumsum(axis=0, out=values[1:])
    return Timeline(keys[is_first], starts, times, np.zeros(len(times), np.uint8), items, values)


def _folded(timeline: Timeline, spec: History | Rate, horizon: int, ends: list[int]) -> Timeline:
    """Before `horizon`, each key's newest events or its totals. Those of rates also break off at `ends`."""
    keys, starts = timeline.keys, timeline.starts
    stops = timeline.earlier(keys, np.full(len(keys), horizon))[1]
    firsts = stops - (spec.length if isinstance(spec, History) else 1)
    kept = np.arange(len(timeline.times)) >= firsts.repeat(np.diff(starts))
    if isinstance(spec, History):
        items, values = timeline.items[kept], timeline.values[kept]
    else:
        for end in ends:  # A rate with no lag compares with all rows up to there.
            stops = timeline.earlier(keys, np.full(len(keys), end))[1]
            kept[stops[stops > 0] - 1] = True
        items, values = timeline.items, timeline.values[np.append(True, kept)]
    starts = np.append(0, kept.cumsum())[starts]
    return Timeline(keys, starts, timeline.times[kept], timeline.eras[kept], items, values)
