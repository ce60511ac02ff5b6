"""From a dataset's settings to encoded splits, by way of the cache."""

import json
import math
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from recsys.config.dataset import DatasetSettings, SourceSettings
from recsys.config.settings import TASK_KINDS
from recsys.data.cache.partition import SPLITS, Partition, partition_rows
from recsys.data.cache.scanning import scan_log
from recsys.data.cache.shards import (
    ShardedSplit,
    entry_beside_shards,
    has_its_shards,
    ranks_have_shards,
    store_shards,
)
from recsys.data.cache.split import Split
from recsys.data.cache.staged import StagedRows
from recsys.data.cache.staging import read_parts
from recsys.data.cache.summary import misleading_columns, summarize
from recsys.data.cache.writing import write_splits
from recsys.data.derive.event_log import EventLog
from recsys.data.derive.point_in_time import PointInTimeJoin, weight_unit
from recsys.data.derive.seen_rows import Overlap, SeenRows
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.fitting import fit_encoder, group_columns, refit_encoder
from recsys.data.encode.growth import describe_growth
from recsys.data.encode.lookups import Vocabulary
from recsys.data.encode.records import Extent
from recsys.data.entries import CACHE_VERSION, build_shared, cache_root, entry_name, find_shared, shared_cache
from recsys.data.errors import DataError, warn
from recsys.data.infer.leakage import check_leakage, draw_classes
from recsys.data.parse.fingerprints import ROW
from recsys.data.parse.rows import WEIGHT
from recsys.data.prefetch import Threads
from recsys.data.schema import BINARY, name_key
from recsys.data.sources.files import Source, find_side_files, find_source
from recsys.data.sources.memory import naming_spooled_rows
from recsys.data.sources.partitions import digest_of_values
from recsys.data.spread import send_entry
from recsys.data.workers import Workers
from recsys.errors import require_choice
from recsys.storage import Manifest, temporary_folder

if TYPE_CHECKING:
    from recsys.distributed.ranks import Ranks

_KEY_SETTINGS = [
    key.name for key in fields(DatasetSettings) if key.name not in SourceSettings.__annotations__
]


@dataclass(frozen=True)
class PreparedData:
    """A dataset that is ready to train on.

    Attributes:
        source: "synthetic", or where the rows came from.
        notice: A warning to show prominently, when generated rows stand in for real ones.
        fingerprint: A flat, JSON-able record of the content and settings. It holds no paths, so it is the
            same wherever the files and the cache are.
        table: The columns and their roles, as a table to print.
    """

    encoder: FeatureEncoder
    train: Split
    valid: Split
    test: Split
    source: str
    notice: str | None
    fingerprint: dict[str, Any]
    table: str

    @property
    def bag_sizes(self) -> dict[str, float]:
        """The mean number of ids in a training row, by feature."""
        return self.train.bag_sizes


def prepare(
    config: DatasetSettings,
    *,
    encoder: FeatureEncoder | None = None,
    add_counts: bool = False,
    kinds: Mapping[str, str] | None = None,
) -> PreparedData:
    """Find, split and encode the rows, or reuse an earlier call's work. Processes may call this at once.

    A given `encoder` is used as it is, with its own column roles. Otherwise one is fitted on the training
    split.

    Args:
        add_counts: For a model that goes on to train on these rows: return a copy of `encoder` whose
            `row_counts` take them in, so that pruning keeps what they teach. It has their form of files,
            the side tables that `config` names, histories and rates that go on to their end, and with
            `config.grow` their new ids.
        kinds: The kind of each of `dataset.labels`, which sets its range: binary, the default, soft,
            regression or log_regression.
    """
    return open_entry(find_entry(config, encoder, add_counts, kinds or {}), config, encoder, add_counts)


class Entry(NamedTuple):
    """One of the cache, and all else that another rank needs to open it."""

    name: str
    built: Manifest
    settings: dict[str, Any]
    source: str
    notice: str | None


def find_entry(
    config: DatasetSettings,
    encoder: FeatureEncoder | None,
    add_counts: bool,
    kinds: Mapping[str, str],
    ranks: Workers | None = None,
) -> Entry:
    """The first half of `prepare`. If the log is in a store, `ranks` share the work."""
    kinds = _checked_kinds(kinds, config, encoder)
    source = find_source(config, config.side_tables)
    # Through JSON, so that a fingerprint equals its stored copy.
    settings = json.loads(
        json.dumps({f"dataset.{key}": getattr(config, key) for key in _KEY_SETTINGS}, default=asdict)
    )
    for table in settings["dataset.side_tables"].values():
        del table["path"]
    settings |= {f"tasks.{name}.kind": kind for name, kind in kinds.items() if kind != BINARY}
    trains = encoder is None or add_counts
    # Otherwise the encoder's own rows are joined, and the files only help to find the entry that has them.
    with suppress(*(() if trains else [DataError])):
        source = replace(source, side_files=find_side_files(config.side_tables, config.cache_dir))
    cache, shared = cache_root(config.cache_dir), shared_cache(config.cache_dir)
    key, is_usable = [CACHE_VERSION, source.signatures(), settings], partial(has_its_shards, shared)
    ranks = ranks if source.is_in_a_store else None
    if ranks and not shared:  # The shards stay where they are made, so only as many ranks can read them.
        key, is_usable = [*key, ranks.ranks], partial(ranks_have_shards, cache, ranks)
    entry, digest = cache / "encoded" / entry_name(key), None if encoder is None else encoder.digest()
    # A resumed run brings the encoder that was fitted here, and so finds its rows already encoded.
    built = None if trains else find_shared(entry, shared, is_usable)
    if built is None or built["content"]["encoder"] != digest:
        if source.side_files and not trains:
            source = replace(source, side_files={})
            key[1] = source.signatures()
        entry = entry if digest is None else entry.with_name(entry_name([key, digest, trains]))
        build = partial(
            build_entry, source=source, config=config, kinds=kinds, stored=encoder, trains=trains, ranks=ranks
        )
        built = build_shared(entry, build, shared, is_usable)
    if ranks and not shared:
        send_entry(entry, entry_beside_shards(cache, built), ranks)
    return Entry(entry.name, built, settings, source.description, source.notice)


def open_entry(
    found: Entry,
    config: DatasetSettings,
    encoder: FeatureEncoder | None,
    add_counts: bool,
    ranks: "Ranks | None" = None,
) -> PreparedData:
    """The second half. Any `ranks` each hold only their own shards, and so must read together."""
    cache, shared, built = cache_root(config.cache_dir), shared_cache(config.cache_dir), found.built
    entry = (
        entry_beside_shards(cache, built)
        if "shards" in built and not shared
        else cache / "encoded" / found.name
    )
    # One whose rows are in shards cannot stand in for one that holds them.
    if shared and not find_shared(entry, shared, lambda other: "shards" in built or "shards" not in other):
        raise DataError(f"{shared / 'encoded' / found.name} was deleted while it was in use; run again")
    if encoder is None:
        encoder = FeatureEncoder.load(entry, mapped=True)
    elif add_counts:
        encoder = FeatureEncoder.load(entry).with_counts_of(encoder)
    open_split: Any = Split
    if "shards" in built:
        open_split = partial(ShardedSplit, shards=built["shards"], cache=cache, shared=shared, ranks=ranks)
    layout = replace(encoder.layout, extent=Extent(*built["extent"]))
    train, valid, test = (open_split(entry / f"{name}.records", layout) for name in SPLITS)
    for warning in built["warnings"]:
        warn(warning)
    fingerprint = found.settings | built["content"] | ({"encoder": encoder.digest()} if add_counts else {})
    return PreparedData(encoder, train, valid, test, found.source, found.notice, fingerprint, built["table"])


def _checked_kinds(
    kinds: Mapping[str, str], config: DatasetSettings, stored: FeatureEncoder | None
) -> dict[str, str]:
    """By the names in `dataset.labels`. Those that are not given are the model's, if there is one."""
    known = {} if stored is None else {name_key(name): kind for name, kind in stored.schema.targets.items()}
    found = {name: known.get(name_key(name), BINARY) for name in config.labels}
    for name, kind in kinds.items():
        require_choice(f"tasks.{name}.kind", kind, TASK_KINDS)
        if config.labels or kind != BINARY:
            labels = [label for label in config.labels if name_key(label) == name_key(name)]
            if not labels:
                raise DataError(f"tasks.{name} names none of dataset.labels, which are {config.labels}")
            found[name if name in labels else labels[0]] = kind
    return found


def build_entry(
    folder: Path,
    *,
    source: Source,
    config: DatasetSettings,
    kinds: Mapping[str, str],
    stored: FeatureEncoder | None,
    trains: bool,
    ranks: Workers | None,
) -> dict[str, Any]:
    """Parse the rows once, scan them, merge what was found into an encoder, and encode every split.

    Args:
        trains: Whether a model is about to learn these rows. Otherwise they are dealt as in `stored`'s run.
    """
    signatures = source.signatures()

    def check_unchanged() -> None:
        if source.signatures() != signatures:
            raise DataError(f"the data at {source.description} changed while it was read; run again")

    # Hashing takes one core a long time, so it goes on beside the rest.
    with Threads(2) as hasher, ExitStack() as held:
        staging = held.enter_context(temporary_folder(folder)) if ranks is None else ranks.folder
        held.enter_context(naming_spooled_rows(source.files, source.side_files))
        workers, hashing = ranks or held.enter_context(Workers(staging)), hasher.submit(source.digests)
        roles, side_rows, staged, sample, draw, warnings = read_parts(
            source, config, kinds, stored, staging, workers
        )
        schema = roles.schema
        check_unchanged()
        if stored is None and schema.rates and schema.weight is not None:
            weights = staged["train"].map_column(WEIGHT, workers, partial(np.sum, dtype=np.float64))
            schema = replace(schema, weight_unit=weight_unit(math.fsum(weights), staged["train"].rows))
        earlier = SeenRows() if stored is None else stored.seen_rows
        may_refuse = stored is None and config.is_custom
        drawn = {label: draw_classes(draw, label, kind) for label, kind in schema.targets.items()}
        with ThreadPoolExecutor(1) as beside:
            leaks = beside.submit(check_leakage, drawn, schema, config, may_refuse=may_refuse)
            try:
                partition, seen, repeats = partition_rows(
                    staged, sample, schema, config, earlier, workers, trains
                )
            finally:
                warnings += leaks.result()  # Its error comes first.
        warnings += repeats

        if stored is None:
            growing = []
            groups = [group for group, rows in group_columns(schema, config).items() if rows is None]
        else:
            growing = [table for table in stored.tables if config.grow and isinstance(table, Vocabulary)]
            groups = [table.columns for table in growing]
        scan = scan_log(staged, partition, schema, groups, config.seed, staging, workers)
        if trains:
            counts = scan.counts.totals(config.min_count, [table.keys for table in growing])
        if stored is None:
            encoder = fit_encoder(scan.numbers, counts, schema, config)
        elif trains:
            encoder = refit_encoder(stored.uncounted(schema), scan.numbers, counts, config)
        else:
            encoder = stored.uncounted(schema)
        event_log, event_logs, is_repeated = _join_events(encoder, partition, staged, config, workers)
        if trains and len(earlier.keys):
            overlap = Overlap(earlier, schema)
            overlap.add(sample)
            seen = seen.after(earlier, overlapping=is_repeated or overlap.share > 0)
        encoder = encoder.replaced(side_rows=side_rows, event_log=event_log, seen_rows=seen)
        digesting = hasher.submit((stored or encoder).digest)
        # The model that must know the ids of these rows, unless it is about to learn them.
        trained = None if trains and config.grow else stored
        rows_folder, shards = folder if ranks is None else staging / "shards", {}
        layout, unfamiliar = write_splits(
            folder, rows_folder, scan, encoder, trained, event_logs, workers, grow=config.grow
        )
        if ranks is not None:
            np.add.at(rows := np.zeros((ranks.ranks, len(SPLITS)), np.int64), scan.owners, scan.sizes[..., 0])
            cache, shared = cache_root(config.cache_dir), shared_cache(config.cache_dir)
            # With no store, another try that deals the same rows finds the shards of this one.
            name = secrets.token_hex(12) if shared else entry_name([folder.name, rows.tolist()])
            shards["shards"] = store_shards(name, rows_folder, rows, layout, cache, shared, ranks)
        saving = hasher.submit(encoder.save, folder)
        held.close()
        digests, digest = hashing.result(), digesting.result()
        saving.result()
    check_unchanged()

    content = {
        "content": digests["train"],
        "valid_content": digests.get("valid"),
        "test_content": digests.get("test"),
        "partitions": digest_of_values((path for paths in source.files.values() for path in paths), schema),
        **{f"{name}_rows": size for name, size in partition.sizes.items()},
        "encoder": digest,
    }
    warnings += [*unfamiliar, *misleading_columns(scan.profile, sample, roles.rounded)]
    notes = [*roles.notes, *(describe_growth(encoder) if stored and trains else ())]
    if seen.has_copies:
        notes.append("rows repeat more often than by chance, so no held-out row has a copy in training")
    table = summarize(scan.profile, encoder, notes)
    return {"content": content, "table": table, "warnings": warnings, "extent": layout.extent, **shards}


def _join_events(
    encoder: FeatureEncoder,
    partition: Partition,
    staged: Mapping[str, StagedRows],
    config: DatasetSettings,
    workers: Workers,
) -> tuple[EventLog, dict[int, EventLog], bool]:
    """The histories and rates at the end of the rows, those that each split sees, and whether rows repeat."""
    if encoder.schema.time is None:
        return encoder.event_log, {}, False

    eras = {name: at + 1 for at, name in enumerate(SPLITS)}
    if {"valid", "test"} <= {*staged} and _have_the_same_rows(staged["valid"], staged["test"], workers):
        eras["test"] = eras["valid"]  # One file that serves as both counts once.
    counted = [name for name in staged if eras[name] == SPLITS.index(name) + 1]
    separate_eras = [eras[name] for name in counted if name != "train"]
    rates = {era: config.negative_rate for era in (1, 2, 3) if era not in separate_eras}
    events = PointInTimeJoin(
        partition.chunks(counted), encoder.schema, encoder.event_log, encoder.seen_rows, negative_rates=rates
    )
    event_logs = {at: events.seen_by(eras[name]) for at, name in enumerate(SPLITS) if partition.sizes[name]}
    return events.ending(separate_eras, config.forget_after), event_logs, events.has_repeats


def _have_the_same_rows(first: StagedRows, second: StagedRows, workers: Workers) -> bool:
    def fingerprints(rows: StagedRows) -> np.ndarray:
        return np.concatenate([*rows.map_column(ROW, workers, np.asarray)])

    return first.rows == second.rows and np.array_equal(fingerprints(first), fingerprints(second))
