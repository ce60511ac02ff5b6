"""Parse a dataset's files once, part by part, join their side tables, and keep the rows in mapped files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from recsys.config.dataset import DatasetSettings
from recsys.data.arrays import Draw, as_columns, in_pieces
from recsys.data.cache.staged import StagedFile, StagedRows, sampler
from recsys.data.derive.side_tables import SideRows, check_keys, check_values, join_in_pieces, read_side_table
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.fitting import group_columns
from recsys.data.entries import CACHE_VERSION, build_once, cache_root, entry_name, write_tables
from recsys.data.errors import DataError
from recsys.data.infer.roles import Roles, find_roles, unread_columns
from recsys.data.infer.samples import RolesChangedError, naming_side_table
from recsys.data.parse.fingerprints import with_fingerprints
from recsys.data.parse.rows import parse_rows, without_timelines
from recsys.data.prefetch import map_ahead
from recsys.data.readers.reading import (
    deal_parts,
    expected_bytes,
    located_files,
    no_rows,
    read_files,
    read_part,
    unchanged,
)
from recsys.data.readers.row_file import Findings, Part, RowFile
from recsys.data.schema import CRITEO, Schema, listed
from recsys.data.sources import synthetic
from recsys.data.sources.files import Source, signatures
from recsys.data.workers import Workers
from recsys.display import progress_bar
from recsys.storage import Manifest, discard

_ROWS_FILE = "rows.arrow"
_BATCH_BYTES = 1 << 24


class ParsedRows(NamedTuple):
    roles: Roles
    side_rows: dict[str, SideRows]
    staged: dict[str, StagedRows]  # "train", and the held-out splits that have files of their own
    sample: pa.Table  # Of "train", as is what `draw` gives.
    draw: Draw
    warnings: list[str]


def read_parts(
    source: Source,
    config: DatasetSettings,
    kinds: Mapping[str, str],
    stored_encoder: FeatureEncoder | None,
    folder: Path,
    workers: Workers,
) -> ParsedRows:
    """The columns' roles come from their first rows or, if later ones contradict those, from a search."""

    schema = stored_encoder.schema if stored_encoder else None if config.is_custom else CRITEO
    if config.split == "time" and schema is not None and schema.time is None:
        raise DataError("dataset.split=time needs a model that was trained with dataset.time")

    def read(*, first_rows: bool) -> ParsedRows:
        paths = source.files.get("train", [])
        roles = find_roles(paths, source.side_files, config, kinds, schema, first_rows=first_rows)
        (attempt := folder / f"first-rows-{first_rows}").mkdir()
        return _read(source, config, roles, stored_encoder, attempt, workers)

    try:
        return read(first_rows=True)
    except RolesChangedError:
        return read(first_rows=False)


def _read(
    source: Source,
    config: DatasetSettings,
    roles: Roles,
    stored_encoder: FeatureEncoder | None,
    folder: Path,
    workers: Workers,
) -> ParsedRows:
    schema, findings = roles.schema, Findings()
    if stored_encoder is None:
        group_columns(schema, config)  # A mistyped name is refused before the long read.

    def check_names(names: Iterable[str]) -> None:
        if roles.first_rows is not None and unread_columns(names, schema, config):
            raise RolesChangedError

    # The other parts' columns do not matter.
    others = Findings(warnings=findings.warnings)
    stored = {} if stored_encoder is None else stored_encoder.side_rows
    keys = {}
    if schema.side_tables:
        keys = as_columns(
            next(read_files(source.files["train"], schema, partial(_parse_rows, roles), Findings()))
        )
    side_rows, _ = read_side_tables(source.side_files, config, roles, keys, stored, others)
    staged = {}
    for name, paths in source.files.items():
        parse = _Parse(roles, cache_root(config.cache_dir) / "parsed", folder / name)
        found, check = (findings, check_names) if name == "train" else (others, lambda names: None)
        with rows_bar(f"Reading {name}") as bar:
            staged[name] = _parse_files(paths, parse, found, check, workers, bar)
    if source.generated:
        generated = map_ahead(
            partial(_parse_rows, roles), map(schema.select, synthetic.generate(*source.generated))
        )
        staged["train"] = StagedRows.of([_stage(generated, folder / _ROWS_FILE)], [0])
    if schema.side_tables:
        staged = {
            name: _joined(rows, schema, side_rows, folder / name, workers) for name, rows in staged.items()
        }
    sample = (draw := sampler(staged["train"], workers))(None)
    for table in schema.side_tables:
        if table.name in source.side_files:
            check_keys(partial(staged["train"].map_column, table.key, workers), table, side_rows[table.name])
        if stored_encoder is None:
            check_values(sample, table, side_rows[table.name])
    warnings = [*roles.warnings, *findings.warnings.values()]
    if unread := unread_columns(findings.names, schema, config):
        warnings.append(
            f"the model has no feature for {listed(unread)}; train anew, or name it in dataset.ignore"
        )
    return ParsedRows(roles, side_rows, staged, sample, draw, warnings)


def _stage(tables: Iterable[pa.Table], path: Path) -> StagedFile:
    return StagedFile.at(path, write_tables(tables, path))


def _parse_rows(roles: Roles, rows: pa.Table) -> pa.Table:
    rows = without_timelines(roles.check_guesses(rows), roles.schema.timelines)
    return with_fingerprints(parse_rows(rows, roles.schema), roles.schema)


@dataclass(frozen=True)
class _Parse:
    """Parses one part of a file, to a file of its own.

    Attributes:
        kept: Where parsed text stays for later runs. Parquet and Arrow are quick to read again.
        advance: Is told of the rows as they are parsed.
    """

    roles: Roles
    kept: Path
    temporary: Path
    advance: Callable[[int], object] | None = None

    def __call__(self, task: tuple[int, RowFile, Part]) -> tuple[StagedFile, list[str]]:
        """The file, and the names of the columns that the part has."""
        number, file, part = task
        build = partial(self._build, file, part)
        if file.typed:
            (folder := self.temporary / str(number)).mkdir(parents=True, exist_ok=True)
            found = build(folder)
        else:
            key = CACHE_VERSION, repr([file.schema, file.positions, file.constants]), self.roles.guesses, part
            found = build_once(folder := self.folder_of(file.path) / entry_name(key), build, rebuildable=True)
        return StagedFile.at(folder / _ROWS_FILE, found["rows"]), found["names"]

    def folder_of(self, path: Path) -> Path:
        ((name, *state),) = signatures([path])
        return self.kept / entry_name(name) / entry_name(state)

    def _build(self, file: RowFile, part: Part, folder: Path) -> Manifest:
        file = file.with_new_findings()
        tables = map(self._counted, read_part(file, part, partial(_parse_rows, self.roles)))
        # Into few batches, since each one that is mapped takes a kilobyte of memory for each column.
        rows = write_tables(
            in_pieces(tables, pa.Table.get_total_buffer_size, _BATCH_BYTES), folder / _ROWS_FILE
        )
        return {"rows": rows, "names": list(file.findings.names)}

    def _counted(self, table: pa.Table) -> pa.Table:
        if self.advance is not None:
            self.advance(len(table))
        return table


def _parse_files(
    paths: Sequence[Path],
    parse: _Parse,
    findings: Findings,
    check_names: Callable[[Iterable[str]], None],
    workers: Workers,
    bar: tqdm,
) -> StagedRows:
    with unchanged(paths):
        files = list(located_files(paths, parse.roles.schema, findings))
        check_names(findings.names)
        for current in (parse.folder_of(file.path) for file in files if not file.typed):
            with suppress(OSError):  # As a rule there is no folder, since the file is new.
                for outdated in {*current.parent.iterdir()} - {current}:
                    discard(outdated)
        tasks, owners = deal_parts(files, workers)
        if workers.ranks == 1 and workers.takes_turns(len(tasks)):
            parse = replace(parse, advance=bar.update)
        numbered = ((number, *task) for number, task in enumerate(tasks))
        staged, rows = [], 0
        results = workers.map(parse, numbered, parts=len(tasks), size=expected_bytes(files), owners=owners)
        for found, names in results:
            staged.append(found)
            findings.names.update(dict.fromkeys(names))
            check_names(names)
            bar.update((rows := rows + found.rows) - bar.n)
    if not rows:
        raise no_rows(paths)
    return StagedRows.of(staged, owners)


def read_side_tables(
    files: Mapping[str, Sequence[Path]],
    config: DatasetSettings,
    roles: Roles,
    keys: Mapping[str, np.ndarray],
    stored: Mapping[str, SideRows],
    findings: Findings,
) -> tuple[dict[str, SideRows], dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Their rows over the `stored` ones. Also, for each that has files, the keys sought and those found.

    `keys` are the hashes of some of the log's ids, by column. A table's keys are brought into their spelling.
    """
    schema, side_rows, read = roles.schema, dict(stored), {}
    for table in schema.side_tables:
        if paths := files.get(table.name):
            table_schema = schema.of_side_table(table, config.side_tables[table.name])
            earlier = stored.get(table.name)
            wanted = np.concatenate([keys[table.key], *([earlier.keys] if earlier else [])])
            check = replace(roles, first_rows=None).check_guesses
            with naming_side_table(table.name):
                side = read_side_table(paths, table, table_schema, check, findings, wanted)
            side_rows[table.name] = side.over(earlier) if earlier else side
            read[table.name] = keys[table.key], side.keys
        keys = {**as_columns(pa.table(dict(side_rows[table.name].columns))), **keys}
    return side_rows, read


def _joined(
    rows: StagedRows, schema: Schema, side_rows: Mapping[str, SideRows], prefix: Path, workers: Workers
) -> StagedRows:
    def join(task: tuple[int, StagedFile]) -> StagedFile:
        pieces = map(pa.table, task[1].table().to_batches())
        return _stage(join_in_pieces(pieces, schema, side_rows), Path(f"{prefix}-{task[0]}"))

    return StagedRows.of(rows.map(join, enumerate(rows.files), workers), [file.owner for file in rows.files])


def rows_bar(title: str, rows: int | None = None) -> tqdm:
    return progress_bar(desc=title, total=rows, unit=" rows", unit_scale=True, delay=2)
