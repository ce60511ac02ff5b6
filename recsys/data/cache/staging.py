"""Parse a dataset's files once, join their side tables, and keep the rows in a mapped file."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from recsys.config.dataset import DatasetSettings
from recsys.data.derive.side_tables import (
    SideRows,
    check_keys,
    check_values,
    join_in_pieces,
    read_side_table,
)
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.fitting import group_columns
from recsys.data.entries import stage
from recsys.data.errors import DataError
from recsys.data.infer.roles import Roles, find_roles, unread_columns
from recsys.data.infer.samples import RolesChangedError, naming_side_table
from recsys.data.parse.fingerprints import with_fingerprints
from recsys.data.parse.rows import parse_rows, without_timelines
from recsys.data.prefetch import map_ahead
from recsys.data.readers.reading import read_files
from recsys.data.readers.row_file import Findings
from recsys.data.schema import CRITEO, listed
from recsys.data.sources import synthetic
from recsys.data.sources.files import Source
from recsys.display import progress_bar

Rows = TypeVar("Rows", bound=Sized)


class ParsedRows(NamedTuple):
    roles: Roles
    side_rows: dict[str, SideRows]
    parts: dict[str, pa.Table]  # "train", and the held-out splits that have files of their own
    warnings: list[str]


def read_parts(
    source: Source,
    config: DatasetSettings,
    kinds: Mapping[str, str],
    stored_encoder: FeatureEncoder | None,
    folder: Path,
) -> ParsedRows:
    """The columns' roles come from their first rows or, if later ones contradict those, from a search."""

    schema = stored_encoder.schema if stored_encoder else None if config.is_custom else CRITEO
    if config.split == "time" and schema is not None and schema.time is None:
        raise DataError("dataset.split=time needs a model that was trained with dataset.time")

    def read(*, first_rows: bool) -> ParsedRows:
        paths = source.files.get("train", [])
        roles = find_roles(paths, source.side_files, config, kinds, schema, first_rows=first_rows)
        return _read(source, config, roles, stored_encoder, folder / f"first-rows-{first_rows}")

    try:
        return read(first_rows=True)
    except RolesChangedError:
        return read(first_rows=False)


def _read(
    source: Source, config: DatasetSettings, roles: Roles, stored_encoder: FeatureEncoder | None, prefix: Path
) -> ParsedRows:
    schema, findings = roles.schema, Findings()
    if stored_encoder is None:
        group_columns(schema, config)  # A mistyped name is refused before the long read.

    def parse(rows: pa.Table) -> pa.Table:
        if roles.first_rows is not None and unread_columns(findings.names, schema, config):
            raise RolesChangedError
        rows = without_timelines(roles.check_guesses(rows), schema.timelines)
        return with_fingerprints(parse_rows(rows, schema), schema)

    # The other parts' columns do not matter.
    others = Findings(warnings=findings.warnings)
    streams: dict[str, Iterator[pa.Table]] = {
        name: read_files(paths, schema, parse, findings if name == "train" else others)
        for name, paths in source.files.items()
    }
    if source.generated:
        streams["train"] = map_ahead(parse, map(schema.select, synthetic.generate(*source.generated)))
    first = next(streams["train"])
    streams["train"] = chain([first], streams["train"])
    side_rows, keys = (
        {} if stored_encoder is None else dict(stored_encoder.side_rows),
        dict(zip(first.column_names, first.columns, strict=True)),
    )
    for table in schema.side_tables:
        if paths := source.side_files.get(table.name):
            table_schema, stored = (
                schema.of_side_table(table, config.side_tables[table.name]),
                side_rows.get(table.name),
            )
            wanted = np.concatenate([keys[table.key].to_numpy(), *([stored.keys] if stored else [])])
            with naming_side_table(table.name):
                side = read_side_table(
                    paths, table, table_schema, replace(roles, first_rows=None).check_guesses, others, wanted
                )
            side_rows[table.name] = side.over(stored) if stored else side
        keys = dict(side_rows[table.name].columns) | keys
    parts = {
        name: stage(
            join_in_pieces(with_progress(chunks, f"Reading {name}"), schema, side_rows),
            Path(f"{prefix}-{name}"),
        )
        for name, chunks in streams.items()
    }
    for table in schema.side_tables:
        if table.name in source.side_files:
            check_keys(parts["train"], table, side_rows[table.name])
        if stored_encoder is None:
            check_values(parts["train"], table, side_rows[table.name])
    warnings = [*roles.warnings, *findings.warnings.values()]
    if unread := unread_columns(findings.names, schema, config):
        warnings.append(
            f"the model has no feature for {listed(unread)}; train anew, or name it in dataset.ignore"
        )
    return ParsedRows(roles, side_rows, parts, warnings)


def with_progress(chunks: Iterable[Rows], title: str, rows: int | None = None) -> Iterator[Rows]:
    with progress_bar(desc=title, total=rows, unit=" rows", unit_scale=True, delay=2) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))
