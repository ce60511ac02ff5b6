"""Encode each part of a scanned log alone, straight into its place in the splits' files."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.arrays import Columns, as_columns, count_distinct, in_pieces
from recsys.data.cache.partition import SPLITS, TRAIN
from recsys.data.cache.scanning import LogPart, Scan
from recsys.data.cache.split import Position, SplitWriter, write_events
from recsys.data.cache.staging import rows_bar
from recsys.data.derive.columns import derive, starts_column
from recsys.data.derive.event_log import EventLog
from recsys.data.derive.seen_rows import SeenRows
from recsys.data.derive.side_tables import rows_at_once
from recsys.data.encode.counting import counted_columns
from recsys.data.encode.drift import MissingNumbers
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.growth import PartColdStarts, RowCounts
from recsys.data.encode.records import EncodedRows, Extent, RecordLayout
from recsys.data.parse.rows import TIME
from recsys.data.prefetch import map_ahead
from recsys.data.workers import Workers

_EVENTS_AT_ONCE = 1 << 18
_PIECE_ROWS = 65_536  # A column of so many stays in the processor's cache.
_SHARED_PIECE_ROWS = 16_384


class _Tally(NamedTuple):
    """What one split's rows of a part held."""

    uses: RowCounts  # Those that training looks up.
    missing: MissingNumbers
    unknown: np.ndarray


def write_splits(
    folder: Path,
    rows_folder: Path,
    scan: Scan,
    encoder: FeatureEncoder,
    trained: FeatureEncoder | None,
    event_logs: Mapping[int, EventLog],
    workers: Workers,
    *,
    grow: bool,
) -> tuple[RecordLayout, list[str]]:
    """Encode them and count the training rows. Also returns a warning for each column of unknown ids.

    Args:
        rows_folder: `folder` too, or where each of several ranks writes its shards.
        trained: The encoder of a model that must know the ids of these rows.
        event_logs: What each split that has rows sees, if the log has a time.
    """
    first_events, events = _write_events(folder, encoder, event_logs)
    first, last, tick = scan.times
    layout = replace(encoder.layout, extent=Extent(tick, first // tick, last // tick, events))
    for name in SPLITS:
        SplitWriter(folder / f"{name}.records", layout)
    # Workers are sent only what they read.
    unread = {"side_rows": {}, "seen_rows": SeenRows(), "event_log": replace(encoder.event_log, timelines={})}
    encode = _Encoder(
        rows_folder,
        layout.extent,
        encoder.with_merged_counts().replaced(**unread),
        trained and trained.replaced(**unread),
        event_logs,
        first_events,
        min(rows_at_once(encoder.schema, encoder.side_rows), _PIECE_ROWS),
    )
    starts = np.empty_like(scan.sizes)
    for is_own in (np.equal(scan.owners, rank) for rank in range(workers.ranks)):
        starts[is_own] = scan.sizes[is_own].cumsum(0) - scan.sizes[is_own]
    due = scan.counts.due(encoder.replaced(**unread)) if grow else repeat({})
    tasks = zip(scan.parts, starts.tolist(), due, strict=False)
    missing = [encoder.missing_numbers() for _ in SPLITS]
    unknown = np.zeros((len(SPLITS), len(encoder.features), 2), np.int64)
    with rows_bar("Encoding", sum(part.rows.rows for part in scan.parts)) as bar:
        results = workers.map(encode, tasks, parts=len(scan.parts), size=scan.size, owners=scan.owners)
        for part, tallies in zip(scan.parts, results, strict=True):
            for split, tally in tallies.items():
                for name, uses in tally.uses.items():
                    encoder.add_counts(name, *uses)
                missing[split].merge(tally.missing)
                unknown[split] += tally.unknown
            bar.update(part.rows.rows)
    unfamiliar: dict[str, str] = {}
    for name, numbers, counts in zip(SPLITS, missing, unknown, strict=True):
        numbers.check(f"dataset.{name}_path: ")
        warnings = (trained or encoder).unknown_ids.warnings(counts)
        unfamiliar = {column: f"{name} rows: {warning}" for column, warning in warnings.items()} | unfamiliar
    return layout, [*unfamiliar.values()]


def _write_events(
    folder: Path, encoder: FeatureEncoder, event_logs: Mapping[int, EventLog]
) -> tuple[list[list[int]], int]:
    """Returns where the events that each split sees of each history begin, and the most that one has."""
    tables = {feature.column: table for feature, table in encoder.features}
    first_events, most = [[0] * len(encoder.schema.histories) for _ in SPLITS], 0
    for at, history in enumerate(encoder.schema.histories):
        written, firsts = 0, {}
        for split, event_log in event_logs.items():
            if (timeline := event_log.timelines[history.name]) not in firsts:  # Most splits share theirs.
                firsts[timeline], written = written, written + len(timeline.times)
                for start in range(0, max(len(timeline.times), 1), _EVENTS_AT_ONCE):
                    events = slice(start, start + _EVENTS_AT_ONCE)
                    outcomes = zip(history.extras[history.ages :], timeline.values[events].T, strict=True)
                    values = [tables[history.name].rows(timeline.items[events])]
                    values += [timeline.times[events]] * history.ages
                    values += [tables[name].rows(np.ascontiguousarray(column)) for name, column in outcomes]
                    write_events(folder, encoder.layout, at, values, firsts[timeline] + start)
            first_events[split][at] = firsts[timeline]
        most = max(most, written)
    return first_events, most


@dataclass(frozen=True)
class _Encoder:
    folder: Path
    extent: Extent
    encoder: FeatureEncoder
    trained: FeatureEncoder | None
    event_logs: Mapping[int, EventLog]
    first_events: Sequence[Sequence[int]]
    piece_rows: int

    def __call__(self, task: tuple[LogPart, list[list[int]], RowCounts]) -> dict[int, _Tally]:
        part, starts, due = task
        rows, tallies, layout = part.rows.table(), {}, replace(self.encoder.layout, extent=self.extent)
        self.folder.mkdir(exist_ok=True)
        for split, start in enumerate(starts):
            if (is_in_split := part.splits == split).any():
                path = self.folder / f"{SPLITS[split]}.records"
                writer = SplitWriter(path, layout, Position(*start), self.first_events[split])
                kept = rows if is_in_split.all() else rows.filter(is_in_split)
                tallies[split] = self._encode(kept, split, writer, due, has_own_files=part.name != "train")
        return tallies

    def _encode(
        self, rows: pa.Table, split: int, writer: SplitWriter, due: RowCounts, *, has_own_files: bool
    ) -> _Tally:
        encoder, used = self.encoder, defaultdict(list)
        cold_starts = PartColdStarts(encoder, due if split == TRAIN else {})
        missing, unknown = encoder.missing_numbers(), np.zeros((len(encoder.features), 2), np.int64)
        for columns, encoded in self._encoded(rows, self.event_logs.get(split, encoder.event_log)):
            cold_starts.apply_(encoded.features)
            starts = [columns[starts_column(history.name)] for history in encoder.schema.histories]
            writer.write(encoded, columns.get(TIME), starts)
            if split == TRAIN:
                for (_, table), feature in zip(encoder.features, encoded.features, strict=True):
                    used[table].append(table.counted(feature.values))
            if has_own_files:
                missing.add(encoded.dense)
            if self.trained is not None or split != TRAIN:
                known_by = self.trained or encoder
                unknown += known_by.unknown_ids.count(encoded.features, hashed=self.trained is not None)
        uses = {
            table.name: _count_rows(np.concatenate(ids), table.num_embeddings) for table, ids in used.items()
        }
        return _Tally(uses, missing, unknown)

    def _encoded(self, rows: pa.Table, event_log: EventLog) -> Iterator[tuple[Columns, EncodedRows]]:
        def encode(piece: pa.Table) -> tuple[Columns, EncodedRows]:
            columns = as_columns(piece)
            columns |= derive(columns, self.encoder.schema, event_log)
            return columns, self.encoder.encode_derived(columns, len(piece))

        if any(counted_columns(table.columns, self.encoder.schema)[1:] for table in self.encoder.tables):
            # Columns take turns at their table's cold starts piece by piece, so files must not move the cuts.
            step = min(self.piece_rows, _SHARED_PIECE_ROWS)
            return map_ahead(encode, (rows.slice(start, step) for start in range(0, len(rows), step)))
        # To follow the stored batches spares a copy.
        return map_ahead(encode, in_pieces(rows.to_batches(self.piece_rows), len, self.piece_rows // 4))


def _count_rows(ids: np.ndarray, table_rows: int) -> tuple[np.ndarray, np.ndarray]:
    if table_rows > 2 * len(ids):
        rows, counts = count_distinct(ids)
    else:
        every = np.bincount(ids)
        counts = every[rows := np.flatnonzero(every > 0)]
    return rows.astype(np.int32), counts.astype(np.uint32)
