"""From the settings of a retriever to its events and its features, by way of the cache."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from recsys.config.dataset import DatasetSettings, SourceSettings
from recsys.config.settings import TrainSettings
from recsys.data.arrays import MISSING_HASH, as_columns, count_distinct
from recsys.data.derive.side_tables import SideRows, join
from recsys.data.encode.counting import count_ids
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.fitting import fit_encoder, group_columns, refit_encoder, scan_numbers
from recsys.data.encode.lookups import Vocabulary
from recsys.data.entries import CACHE_VERSION, build_shared, cache_root, entry_name, shared_cache
from recsys.data.errors import DataError, warn
from recsys.data.events.loader import Entities, EventSplit
from recsys.data.events.log import EVENTS_FILE, TEST, TRAIN, VALID, Events, Ids
from recsys.data.events.reading import id_columns, read_log, schema_of_events, with_side_tables
from recsys.data.events.splitting import split_events
from recsys.data.infer.roles import find_roles, unread_columns
from recsys.data.readers.row_file import Findings
from recsys.data.schema import Schema, listed
from recsys.data.sources.files import Source, find_side_files, find_source
from recsys.data.sources.memory import naming_spooled_rows
from recsys.data.spread import send_entry
from recsys.data.workers import Workers
from recsys.storage import file_digest


class EventEncoder(FeatureEncoder):
    """Of the items and their side tables, and the users'. A checkpoint holds the events with it."""

    events: Events

    def save(self, directory: str | os.PathLike[str]) -> dict[str, str]:
        digests = super().save(directory)
        self.events.save(Path(directory))
        return digests

    @classmethod
    def load(cls, directory: str | os.PathLike[str], *, mapped: bool = False) -> Self:
        encoder = super().load(directory, mapped=mapped)
        encoder.events = Events.load(Path(directory), mapped=mapped)
        return encoder


@dataclass(frozen=True)
class PreparedEvents:
    """What `PreparedData` is to a ranker. `columns` are the user's and the item's."""

    encoder: EventEncoder
    columns: tuple[str, str]
    entities: Entities
    train: EventSplit
    valid: EventSplit
    test: EventSplit
    bag_sizes: dict[str, float]
    source: str
    fingerprint: dict[str, Any]
    table: str
    notice: None = None


def prepare_events(settings: TrainSettings, stored: Path | None, *, resumes: bool) -> PreparedEvents:
    """Processes may call this at once. `stored` is the encoder's folder in the checkpoint to start from."""
    config = settings.dataset
    source = find_source(config, config.side_tables)
    built: dict[str, Any]
    if resumes:
        assert stored is not None
        folder, built = stored, {"content": source.digests(), "warnings": [], "notes": []}
    else:
        folder, built = find_events(source, config, stored)
    for warning in built["warnings"]:
        warn(warning)
    encoder = EventEncoder.load(folder)
    events, columns = encoder.events, id_columns(encoder.schema, config)
    train, valid, test = (EventSplit(events, split) for split in (TRAIN, VALID, TEST))
    entities = _encode(encoder, columns, train.counts)
    batch_size = settings.for_rows(len(train)).trainer.batch_size
    looked_up = entities.in_a_step(batch_size, settings.model.negatives) / batch_size
    bag_sizes = {name: size * looked_up for name, size in entities.bag_sizes.items()}
    table = "\nnote: ".join([_describe(encoder, columns), *built["notes"]])
    return PreparedEvents(
        encoder, columns, entities, train, valid, test, bag_sizes, source.description, built["content"], table
    )


def find_events(
    source: Source, config: DatasetSettings, stored: Path | None, ranks: Workers | None = None
) -> tuple[Path, dict[str, Any]]:
    """Their folder in the cache, and its manifest. If the log is in a store, `ranks` share the reading."""
    source = replace(source, side_files=find_side_files(config.side_tables, config.cache_dir))
    chosen = {key: value for key, value in asdict(config).items() if not hasattr(SourceSettings, key)}
    earlier = stored and [file_digest(stored / name) for name in (EVENTS_FILE, "encoder.json")]
    key = [CACHE_VERSION, source.signatures(), chosen, earlier]
    folder = cache_root(config.cache_dir) / "events" / entry_name(key)
    with naming_spooled_rows(source.files, source.side_files):
        ranks = ranks if source.is_in_a_store else None
        build = partial(_build, source=source, config=config, stored=stored, ranks=ranks)
        built = build_shared(folder, build, shared := shared_cache(config.cache_dir))
    if ranks and not shared:
        send_entry(folder, folder, ranks)
    return folder, built


def _build(
    folder: Path, source: Source, config: DatasetSettings, stored: Path | None, ranks: Workers | None
) -> dict[str, Any]:
    earlier, findings = None if stored is None else EventEncoder.load(stored), Findings()
    known, before = (None, None) if earlier is None else (earlier.schema, earlier.events)
    roles = find_roles(source.files["train"], source.side_files, config, {}, known, first_rows=False)
    schema = replace(roles.schema, time_features=())
    user, item = names = id_columns(schema, config)
    _check_features(schema, user, item)
    of_events = schema_of_events(names, schema)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, Workers(Path(scratch)) as workers:
        logs = {
            split: read_log(paths, of_events, findings, ranks or workers, f"Reading {split}")
            for split, paths in source.files.items()
        }
    unread = unread_columns(findings.names, replace(schema, categorical=(user, *schema.categorical)), config)
    sources: list[Any] = [*logs.values(), *([] if before is None else [before])]
    ids = {
        user: Ids.joined([log.user_ids for log in sources]),
        item: Ids.joined([log.item_ids for log in sources]),
    }
    stored_rows = {} if earlier is None else earlier.side_rows
    side_rows, ids = with_side_tables(source.side_files, roles, config, ids, stored_rows, findings)
    is_listed = np.zeros(len(ids[item]), bool)
    for side in (side_rows[table.name] for table in schema.side_tables if table.key == item):
        is_listed |= side.find(ids[item].hashes) < len(side.keys)
    # Counters, such as positions, get no features of the time.
    has_clock = bool(roles.schema.time_features) if before is None else before.has_clock
    events = split_events(logs, before, ids[user], ids[item], is_listed, config, has_clock=has_clock)
    del logs, sources
    _fit(events, schema, names, side_rows, earlier, config).save(folder)
    events.save(folder)
    notes = [f"a retriever's features come from side tables, so {listed(unread)} is not read"] * bool(unread)
    warnings = [*roles.warnings, *findings.warnings.values()]
    return {"content": source.digests(), "warnings": warnings, "notes": [*roles.notes, *notes]}


def _owners(schema: Schema, user: str, item: str) -> dict[str, str]:
    """For each column, which of these two it tells of."""
    owners = {user: user, item: item}
    for table in (table for table in schema.side_tables if table.key in owners):
        owners |= dict.fromkeys(table.columns, owners[table.key])
    return owners


def _check_features(schema: Schema, user: str, item: str) -> None:
    owners = _owners(schema, user, item)
    for name in (*schema.features, *(table.key for table in schema.side_tables)):
        if name not in owners:
            raise DataError(
                f"a retriever cannot use the log's column {name!r}: its features must be in side tables "
                f"whose key is {user!r} or {item!r}"
            )


def _parsed(
    events: Events, schema: Schema, names: tuple[str, str], side_rows: Mapping[str, SideRows]
) -> pa.Table:
    """A row for each item, and then for each user if users have features."""
    (user, item), items = names, events.item_ids.hashes
    has_features = any(table.key == user for table in schema.side_tables)
    users = events.user_ids.hashes[: None if has_features else 0]
    keys = {
        item: np.pad(items, (0, len(users)), constant_values=MISSING_HASH),
        user: np.pad(users, (len(items), 0), constant_values=MISSING_HASH),
    }
    return join(pa.table(keys), schema, side_rows)


def _fit(
    events: Events,
    schema: Schema,
    names: tuple[str, str],
    side_rows: Mapping[str, SideRows],
    earlier: FeatureEncoder | None,
    config: DatasetSettings,
) -> FeatureEncoder:
    """On the items and users that training sees, each once. All those items get a row."""
    parsed, train = _parsed(events, schema, names, side_rows), EventSplit(events, TRAIN)
    is_trained = np.append(train.counts, train.histories.lengths)[: len(parsed)] > 0
    is_item, owners = np.arange(len(parsed)) < len(train.counts), _owners(schema, *names)
    numbers = [scan_numbers(parsed, np.flatnonzero(is_trained), schema, int(is_trained.sum()), config.seed)]
    counts = {}
    for group in group_columns(schema, config):
        sides = (is_trained & (is_item == (owners[name] == names[1])) for name in group)
        found = [count_ids(parsed[name], rows).trained for name, rows in zip(group, sides, strict=True)]
        hashes, times = count_distinct(np.repeat(*map(np.concatenate, zip(*found, strict=True))))
        counts[group] = hashes, times * (config.min_count if names[1] in group else 1)
    if earlier is None:
        encoder = fit_encoder(numbers, counts, schema, config)
    else:
        encoder = refit_encoder(earlier.uncounted(schema), numbers, counts, config)
    return FeatureEncoder(schema, encoder.tables, encoder.scaling, side_rows=side_rows)


def _encode(encoder: EventEncoder, names: tuple[str, str], counts: np.ndarray) -> Entities:
    (user, item), schema = names, encoder.schema
    parsed = _parsed(encoder.events, schema, names, encoder.side_rows)
    dense, columns = encoder.look_up(as_columns(parsed), len(parsed))
    owners, is_item = _owners(schema, user, item), np.arange(len(parsed)) < len(counts)
    sides = [owners[feature.column] for feature, _ in encoder.features if feature.column != item]
    features = {}
    for (feature, table), column in zip(encoder.features, columns, strict=True):
        kept, scale = is_item == (owners[feature.column] == item), 1.0
        if feature.column == item:  # An item that training never saw has only its features.
            kept[: len(counts)] = counts > 0
            kept &= (column.values > 0) | (not isinstance(table, Vocabulary))
        else:  # Together they weigh as much as the id, however many there are.
            scale = sides.count(owners[feature.column]) ** -0.5
        features[feature.name] = (
            column.only(kept if column.lengths is None else kept.repeat(column.lengths)),
            scale,
        )
    id_feature = next(feature.name for feature, _ in encoder.features if feature.column == item)
    has_features = any(table.key == item for table in schema.side_tables)
    return Entities.of(features, dense.T, counts, id_feature if has_features else None)


def _describe(encoder: EventEncoder, names: tuple[str, str]) -> str:
    events, owners = encoder.events, _owners(encoder.schema, *names)
    lines = []
    for name, kind, ids in (names[0], "users", events.user_ids), (names[1], "items", events.item_ids):
        features = [column for column in encoder.schema.features if owners[column] == name != column]
        lines.append(f"{name!r} has {len(ids):,} {kind}" + f", with {listed(features)}" * bool(features))
    seen = (
        "users come back to items, so seen ones stay in" if events.repeats else "seen items are left out of"
    )
    return "\n".join([*lines, f"note: {seen} the lists; dataset.repeats settles that"])
