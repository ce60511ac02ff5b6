"""From a dataset's settings to encoded splits, by way of the cache."""

import json
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from recsys.config.dataset import (
    COLUMN_SETTINGS,
    ENCODING_SETTINGS,
    FORM_SETTINGS,
    RANKING_SETTINGS,
    SPLIT_SETTINGS,
    DatasetSettings,
)
from recsys.config.settings import TASK_KINDS
from recsys.data.cache.split import SPLITS, TRAIN, Chunk, Partition, Split, SplitWriter
from recsys.data.entries import build_once, cache_root, entry_name, read_entry, stage
from recsys.data.errors import DataError, warn
from recsys.data.features.encoder import FeatureEncoder
from recsys.data.features.fitting import Share, fit_encoder, group_columns
from recsys.data.features.growth import ColdStarts, describe_growth, grow_encoder
from recsys.data.features.parsing import parse_rows, without_histories
from recsys.data.features.past import Past
from recsys.data.features.records import EncodedRows
from recsys.data.features.replay import Replay
from recsys.data.features.roles import Roles, find_roles, unread_columns
from recsys.data.features.samples import HastyRolesError
from recsys.data.features.side_tables import (
    SideRows,
    join_in_pieces,
    read_side_table,
    rows_at_once,
    unjoined_tables,
)
from recsys.data.features.summary import Profile, misleading_columns, summarize
from recsys.data.prefetch import map_ahead
from recsys.data.readers.reading import read_files
from recsys.data.readers.row_file import Findings
from recsys.data.schema import BINARY, listed, name_key
from recsys.data.sources import synthetic
from recsys.data.sources.files import Source, find_side_files, find_source
from recsys.data.sources.memory import naming_spooled_rows
from recsys.display import progress_bar
from recsys.engine import connect
from recsys.errors import require_choice

# Raise it when the same source and settings would be read, split, encoded or stored differently.
CACHE_VERSION = 9
# A fingerprint has these only where they are set, so that those of earlier runs stay as they are.
_LATER_SETTINGS = (
    *FORM_SETTINGS,
    "test_first",
    "hash_sizes",
    "raw",
    "grow",
    "forget_after",
    "time_unit",
    *RANKING_SETTINGS,
)

Rows = TypeVar("Rows", bound=Sized)


@dataclass(frozen=True)
class PreparedData:
    """A dataset that is ready to train on.

    Attributes:
        source: "synthetic", or where the rows came from.
        notice: A warning to show prominently, when generated rows stand in for real ones.
        fingerprint: A flat, JSON-able record of the content and settings. It holds no paths, so it is the
            same wherever the files and the cache are.
        summary: The schema as a table to print, followed by any warnings about the columns.
    """

    encoder: FeatureEncoder
    train: Split
    valid: Split
    test: Split
    source: str
    notice: str | None
    fingerprint: dict[str, Any]
    summary: str

    @property
    def table(self) -> str:
        """`summary` without its warnings, which `prepare` has also raised as `DataWarning`."""
        return self.summary.partition("\nwarning: ")[0]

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
    kinds = _checked_kinds(kinds or {}, config, encoder)
    source = find_source(config)
    keys = SPLIT_SETTINGS + ENCODING_SETTINGS + (COLUMN_SETTINGS if config.is_custom else ())
    keys += tuple(key for key in _LATER_SETTINGS if config.is_set(key))
    # Through JSON, so that a fingerprint equals its stored copy.
    settings = json.loads(
        json.dumps({f"dataset.{key}": getattr(config, key) for key in keys}, default=asdict)
    )
    for table in settings.get("dataset.side_tables", {}).values():
        del table["path"]
    settings |= {f"tasks.{name}.kind": kind for name, kind in kinds.items() if kind != BINARY}
    reads_side_files = encoder is None or add_counts
    # Otherwise the encoder's own rows are joined, and the files only help to find the entry that has them.
    with suppress(*(() if reads_side_files else [DataError])):
        source = replace(source, side_files=find_side_files(config))
    key = [CACHE_VERSION, source.stamps(), settings]
    entry = cache_root(config.cache_dir) / "encoded" / entry_name(key)
    digest = None if encoder is None else encoder.digest()
    # A resumed run brings the encoder that was fitted here, and so finds its rows already encoded.
    grows = config.grow and (encoder is None or add_counts)
    built = None if digest is None or grows else read_entry(entry)
    if built is None or built["content"]["encoder"] != digest:
        if source.side_files and not reads_side_files:
            source = replace(source, side_files={})
            key[1] = source.stamps()
        entry = entry if digest is None else entry.with_name(entry_name([key, digest, *["grown"] * grows]))
        built = build_once(
            entry, partial(build_entry, source=source, config=config, kinds=kinds, given=encoder, grows=grows)
        )
    if encoder is None:
        encoder = FeatureEncoder.load(entry)
    elif add_counts:
        encoder = FeatureEncoder.load(entry).with_counts_of(encoder)
    train, valid, test = (Split(entry / f"{name}.records", encoder.layout) for name in SPLITS)
    for warning in built["warnings"]:
        warn(warning)
    summary = "\nwarning: ".join([built["table"], *built["warnings"]])
    fingerprint = settings | built["content"] | ({"encoder": encoder.digest()} if add_counts else {})
    return PreparedData(encoder, train, valid, test, source.description, source.notice, fingerprint, summary)


def _checked_kinds(
    kinds: Mapping[str, str], config: DatasetSettings, given: FeatureEncoder | None
) -> dict[str, str]:
    """By the names in `dataset.labels`. Those that are not given are the model's, if there is one."""
    known = {} if given is None else {name_key(name): kind for name, kind in given.schema.targets.items()}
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
    given: FeatureEncoder | None,
    grows: bool = False,
) -> dict[str, Any]:
    """Parse the rows once, fit an encoder, then encode every split."""
    stamps = source.stamps()

    def check_unchanged() -> None:
        if source.stamps() != stamps:
            raise DataError(f"the data at {source.description} changed while it was read; run again")

    with (
        tempfile.TemporaryDirectory(dir=folder) as staging,
        naming_spooled_rows(source.files, source.side_files),
    ):
        read = partial(_read, source, config, kinds, given, Path(staging))
        try:
            roles, side_rows, parts, doubts = read(hasty=True)
        except HastyRolesError:
            roles, side_rows, parts, doubts = read(hasty=False)
        schema = roles.schema
        check_unchanged()
        # Beside the fitting, which leaves cores idle at times. An error in that does not wait for it.
        hashing = (hasher := ThreadPoolExecutor(1)).submit(source.digests)
        hasher.shutdown(wait=False)
        partition, total = Partition(parts, config, Path(staging)), len(parts["train"])

        def shares() -> Iterator[Share]:
            chunks = _with_progress(partition.chunks("train"), "Fitting", total)
            return ((chunk.table, chunk.rows_of(TRAIN)) for chunk in chunks)

        if given is None:
            encoder = fit_encoder(shares(), partition.sizes["train"], schema, config)
        else:
            encoder = given.uncounted(schema)
        if grows:
            encoder = grow_encoder(encoder, shares(), config, is_first=given is None)
        # The model that must know the ids of these rows, unless it is about to learn them.
        trained, cold_starts = None if grows else given, ColdStarts(encoder)
        encoder, pasts = _with_past(
            encoder.replaced(side_rows=side_rows), partition, parts, Path(staging), doubts
        )
        profile = Profile(schema, total)
        unknown: dict[str, np.ndarray] = {}
        writers = [SplitWriter(folder / f"{name}.records", encoder.layout) for name in SPLITS]
        for name, rows in parts.items():
            chunks = _with_progress(
                partition.chunks(name, rows_at_once(schema, side_rows)), f"Encoding {name}", len(rows)
            )
            for split, encoded in _encode(chunks, encoder, pasts, profile if name == "train" else None):
                if split == TRAIN and config.grow:
                    encoded = cold_starts.apply(encoded)
                writers[split].write(encoded)
                if split == TRAIN:
                    encoder.count_training_rows(encoded)
                if trained is not None or split != TRAIN:
                    found = (trained or encoder).count_unknown(encoded, hashed=trained is not None)
                    unknown[SPLITS[split]] = found + unknown.get(SPLITS[split], 0)
    digests = hashing.result()
    check_unchanged()
    encoder.save(folder)

    unfamiliar: dict[str, str] = {}
    for name in filter(unknown.__contains__, SPLITS):
        for column, warning in (trained or encoder).unknown_ids.warnings(unknown[name]).items():
            unfamiliar.setdefault(column, f"{name} rows: {warning}")
    doubts += unfamiliar.values()
    for name, digest in digests.items():
        if name != "train" and digest == digests["train"]:
            doubts.append(f"dataset.{name}_path holds the training rows, so its metrics mean little")
    content = {
        "content": digests["train"],
        "valid_content": digests.get("valid"),
        "test_content": digests.get("test"),
        **{f"{name}_rows": size for name, size in partition.sizes.items()},
        "encoder": (given or encoder).digest(),
    }
    doubts += misleading_columns(profile, roles.rounded)
    notes = [*roles.notes, *(describe_growth(encoder, given) if grows and given else ())]
    return {"content": content, "table": summarize(profile, encoder, notes), "warnings": doubts}


def _read(
    source: Source,
    config: DatasetSettings,
    kinds: Mapping[str, str],
    given: FeatureEncoder | None,
    staging: Path,
    *,
    hasty: bool,
) -> tuple[Roles, dict[str, SideRows], dict[str, pa.Table], list[str]]:
    """The columns' roles, the side tables, the parsed and joined rows of each part, and warnings."""
    roles = find_roles(
        source.files.get("train", []),
        source.side_files,
        config,
        kinds,
        None if given is None else given.schema,
        hasty=hasty,
    )
    schema, findings = roles.schema, Findings()
    if given is None:
        group_columns(schema, config)  # A mistyped name is refused before the long read.

    def parse(rows: pa.Table) -> pa.Table:
        if roles.hasty is not None and unread_columns(findings.names, schema, config):
            raise HastyRolesError
        return parse_rows(without_histories(roles.check_guesses(rows), schema), schema)

    # The other parts' columns do not matter.
    others = Findings(warnings=findings.warnings)
    side_rows = {} if given is None else dict(given.side_rows)
    for table in schema.side_tables:
        if paths := source.side_files.get(table.name):
            own = schema.of_side_table(table, config.side_tables[table.name])
            side_rows[table.name] = read_side_table(
                paths, table, own, replace(roles, hasty=None).check_guesses, others
            )
    streams = {
        name: read_files(paths, schema, parse, findings if name == "train" else others)
        for name, paths in source.files.items()
    }
    if source.generated:
        streams["train"] = map_ahead(parse, map(schema.select, synthetic.generate(*source.generated)))
    parts = {
        name: stage(
            join_in_pieces(_with_progress(chunks, f"Reading {name}"), schema, side_rows),
            staging / f"{name}-{hasty}",
        )
        for name, chunks in streams.items()
    }
    doubts = [
        *roles.warnings,
        *findings.warnings.values(),
        *unjoined_tables(parts["train"], schema, side_rows),
    ]
    if unread := unread_columns(findings.names, schema, config):
        doubts.append(
            f"the model has no feature for {listed(unread)}; train anew, or name it in dataset.ignore"
        )
    return roles, side_rows, parts, doubts


def _with_past(
    encoder: FeatureEncoder, partition: Partition, parts: Collection[str], staging: Path, doubts: list[str]
) -> tuple[FeatureEncoder, dict[int, Past]]:
    """The encoder with its histories and rates brought to the end of the rows, and what each split sees."""
    if not encoder.schema.timelines:
        return encoder, {}

    def log() -> Iterator[tuple[pa.Table, np.ndarray]]:
        return ((chunk.table, chunk.splits + 1) for name in parts for chunk in partition.chunks(name))

    own_files = [SPLITS.index(name) + 1 for name in parts if name != "train"]
    with connect(staging) as engine:
        replay = Replay(log, encoder.schema, encoder.past, engine, staging)
        if replay.cuts_a_split:
            doubts.append(
                "these rows start amid those that the model has seen, so histories and rates lose part of "
                "what came before them; to keep it, give only the rows that follow"
            )
        pasts = {at: replay.seen_by(at + 1) for at, name in enumerate(SPLITS) if partition.sizes[name]}
        return encoder.replaced(past=replay.ending(own_files)), pasts


def _encode(
    chunks: Iterable[Chunk], encoder: FeatureEncoder, pasts: Mapping[int, Past], profile: Profile | None
) -> Iterator[tuple[int, EncodedRows]]:
    """Each chunk's rows, split by split."""

    def encode(numbered: tuple[int, Chunk]) -> list[tuple[int, EncodedRows]]:
        index, chunk = numbered
        parsed = chunk.table.combine_chunks()
        if profile is not None:
            profile.add(index, parsed)
        shares = [(split, rows) for split in range(len(SPLITS)) if len(rows := chunk.rows_of(split))]
        if pasts:
            return [(split, encoder.encode_parsed(parsed.take(rows), pasts[split])) for split, rows in shares]
        encoded = encoder.encode_parsed(parsed)
        return [(split, encoded.take(rows)) for split, rows in shares]

    for shares in map_ahead(encode, enumerate(chunks)):
        yield from shares


def _with_progress(chunks: Iterable[Rows], title: str, rows: int | None = None) -> Iterator[Rows]:
    with progress_bar(desc=title, total=rows, unit=" rows", unit_scale=True, delay=2) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))
