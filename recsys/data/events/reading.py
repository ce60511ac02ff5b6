"""Read a log's users, items and times, and its side tables, with the readers of all other rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.config.dataset import DatasetSettings
from recsys.data.arrays import MISSING_HASH, hash_text, plain
from recsys.data.cache.staging import read_side_tables
from recsys.data.derive.side_tables import SPELLINGS, SideRows, check_keys
from recsys.data.errors import DataError
from recsys.data.events.log import Ids
from recsys.data.infer.roles import Roles
from recsys.data.parse.rows import TIME, parse_rows
from recsys.data.parse.values import read_ids, refuse
from recsys.data.prefetch import map_ahead
from recsys.data.readers.reading import (
    deal_parts,
    expected_bytes,
    located_files,
    no_rows,
    open_files,
    read_files,
    read_part,
    unchanged,
)
from recsys.data.readers.row_file import Findings, Part, RowFile
from recsys.data.schema import Schema, find_column
from recsys.data.spread import each_of
from recsys.data.workers import Workers
from recsys.display import progress_bar

_TEXT = " text"  # After a column's name, its ids as they were given.


class Log(NamedTuple):
    """The rows that are events, in the files' order. Users and items are hashes."""

    users: np.ndarray
    items: np.ndarray
    times: np.ndarray
    user_ids: Ids
    item_ids: Ids


def id_columns(schema: Schema, config: DatasetSettings) -> tuple[str, str]:
    """The user's and the item's, as the schema spells them."""
    names = (*schema.keys, *schema.categorical)
    user, item = (find_column(getattr(config, key), names, key) for key in ("user", "item"))
    return user, item


def schema_of_ids(names: Sequence[str], like: Schema) -> Schema:
    return Schema("", (), tuple(names), headerless_columns=like.headerless_columns, form=like.form)


def schema_of_events(names: Sequence[str], like: Schema) -> Schema:
    kept = ("label", "label_threshold", "negatives", "time", "time_unit")
    return replace(schema_of_ids(names, like), **{key: getattr(like, key) for key in kept})


def read_log(paths: Sequence[Path], schema: Schema, findings: Findings, workers: Workers, title: str) -> Log:
    """`schema` is from `schema_of_events`. The workers read the files part by part."""

    def noted(result: tuple[Log | None, list[str]]) -> Log | None:
        findings.names.update(dict.fromkeys(result[1]))
        return result[0]

    with unchanged(paths):
        files = list(located_files(paths, schema, findings))
        (tasks, owners), size = deal_parts(files, workers), expected_bytes(files)
        parts = workers.map(partial(_read_part, schema), tasks, parts=len(tasks), size=size, owners=owners)
        with progress_bar(parts, desc=title, total=len(tasks), unit=" parts", delay=2) as counted:
            log = _joined(filter(None, map(noted, counted)))
    if log is None:
        raise no_rows(paths)
    if not len(log.users):
        raise DataError(
            f"{paths[0]} has no event: the label {schema.label!r} is positive in none of its rows"
        )
    return log


def _read_part(schema: Schema, task: tuple[RowFile, Part]) -> tuple[Log | None, list[str]]:
    """Also the names of the columns, of which JSON Lines may bring more in any row."""

    def as_log(rows: pa.Table) -> Log:
        rows = rows.filter(pc.equal(rows[schema.label], 1)) if schema.label else rows
        user, item = schema.categorical
        times = rows[TIME].to_numpy() if schema.time else np.empty(0, np.int64)
        return Log(
            rows[user].to_numpy(), rows[item].to_numpy(), times, _distinct(rows, user), _distinct(rows, item)
        )

    file, part = task[0].with_new_findings(), task[1]
    pieces = read_part(file, part, partial(_with_spellings, schema=schema, is_typed=file.typed))
    return _joined(map_ahead(as_log, pieces)), list(file.findings.names)


def _joined(logs: Iterable[Log]) -> Log | None:
    columns, users, items = [], list[Ids](), list[Ids]()
    for log in logs:
        columns.append(log[:3])
        for parts, ids in (users, log.user_ids), (items, log.item_ids):
            parts.append(ids)
            # Merging only when the new parts outweigh the merged one keeps the work near linear.
            if sum(map(len, parts)) > 4 * len(parts[0]):
                parts[:] = [Ids.joined(parts)]
    if not columns:
        return None
    of_users, of_items, times = map(np.concatenate, zip(*columns, strict=True))
    return Log(of_users, of_items, times, Ids.joined(users), Ids.joined(items))


def read_id_columns(paths: Sequence[Path], schema: Schema, findings: Findings) -> Iterator[pa.Table]:
    """Parsed rows, and after their columns the ids as they were given."""
    is_typed = next((file.typed for file in open_files(paths, schema, Findings())), False)
    return read_files(paths, schema, partial(_with_spellings, schema=schema, is_typed=is_typed), findings)


def _with_spellings(rows: pa.Table, schema: Schema, is_typed: bool) -> pa.Table:
    parsed = parse_rows(rows, schema)
    is_event = parsed[schema.label].to_numpy() == 1 if schema.label else True
    for name in schema.categorical:
        raw = plain(rows[name])
        refuse((parsed[name].to_numpy() == MISSING_HASH) & is_event, raw, name, "an id")
        is_text = raw.type == pa.string()
        if not is_text:
            raw = read_ids(raw, name)
        elif not is_typed:
            raw = pc.replace_substring_regex(pc.utf8_trim_whitespace(raw), r"^(-?\d+)\.0+$", r"\1")
        kind = {"is_text": "true"} if is_text and is_typed else None
        parsed = parsed.append_column(pa.field(name + _TEXT, pa.string(), metadata=kind), raw)
    return parsed


def _distinct(rows: pa.Table, name: str) -> Ids:
    is_text = bool(rows.schema.field(name + _TEXT).metadata)
    return Ids.of(rows[name].to_numpy(), plain(rows[name + _TEXT]), is_text)


def with_side_tables(
    files: Mapping[str, Sequence[Path]],
    roles: Roles,
    config: DatasetSettings,
    ids: Mapping[str, Ids],
    stored: Mapping[str, SideRows],
    findings: Findings,
) -> tuple[dict[str, SideRows], dict[str, Ids]]:
    """Their rows over the `stored` ones, and `ids`, the users and items by column, with those they add."""
    keys, ids = {name: known.hashes for name, known in ids.items()}, dict(ids)
    side_rows, read = read_side_tables(files, config, roles, keys, stored, findings)
    for table in (table for table in roles.schema.side_tables if table.name in read):
        sought, found = read[table.name]
        check_keys(partial(each_of, [sought]), table, side_rows[table.name])
        if table.key in ids:
            of_table = roles.schema.of_side_table(table, config.side_tables[table.name])
            added = _keys_of(found, files[table.name], schema_of_ids([table.key], of_table))
            ids[table.key] = Ids.joined([ids[table.key], added])
    return side_rows, ids


def _keys_of(hashes: np.ndarray, paths: Sequence[Path], schema: Schema) -> Ids:
    """In the spelling that the table's keys were brought into."""
    (name,) = schema.categorical
    keys = Ids.joined([_distinct(rows, name) for rows in read_id_columns(paths, schema, Findings())])
    if np.array_equal(keys.hashes, hashes):
        return keys
    spellings = (spell(read_ids(plain(keys.text), name)) for spell in SPELLINGS)
    respelled = (Ids.of(hash_text(text), text) for text in spellings)
    return next(ids for ids in respelled if np.array_equal(ids.hashes, hashes))
