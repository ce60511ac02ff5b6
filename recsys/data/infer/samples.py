"""Some values of each column of a user's files, from which its role is guessed."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from recsys.config.columns import FORM_SETTINGS, TEXT_SETTINGS, ColumnSettings
from recsys.data.arrays import is_blank, plain
from recsys.data.errors import DataError
from recsys.data.infer.guessing import fraction_count
from recsys.data.infer.relations import named_columns
from recsys.data.parse.values import MISSING_NUMBERS, label_words, positive_words
from recsys.data.readers.reading import no_rows, open_files, read_files
from recsys.data.readers.row_file import INDEX_NAME, Findings
from recsys.data.schema import RECBOLE_TYPE, Schema, SideTable, find_column, listed, name_key
from recsys.data.sources.partitions import folder_values

_MOST_LABEL_VALUES = 1000
_RECBOLE_ROLES = {":token": "categorical", ":token_seq": "lists", ":float": "dense"}


class RolesChangedError(Exception):
    """Later rows have columns or kinds of values that the first ones lack."""


@dataclass(frozen=True)
class Sample:
    """`labels` are those of the same rows, which a side table lacks."""

    values: pa.Array
    typed: bool
    labels: tuple[pa.Array, ...] = ()

    @cached_property
    def evidence(self) -> int:
        """How much the values say of their column's role. Of several files' samples, the best decides."""
        if is_blank(self.values):
            return 0
        if not pa.types.is_floating(self.values.type):
            return 2
        return 3 if fraction_count(self.values) else 1


@dataclass
class Sampler:
    """Gathers what the log and the side tables hold. A column is spelled as the first of them spells it.

    Attributes:
        named: The `name_key` of each column that a setting asks for.
        seen: Every column, ignored or not.
        declared: The roles that a RecBole header gives.
    """

    config: ColumnSettings
    named: Collection[str]
    samples: dict[str, Sample] = field(default_factory=dict)
    seen: list[str] = field(default_factory=list)
    declared: dict[str, str] = field(default_factory=dict)

    def add(
        self,
        paths: Sequence[Path],
        known: Schema,
        needed: tuple[str, str],
        *,
        first_rows: bool,
        ignore: Sequence[str] = (),
        only_named: bool = False,
    ) -> list[str]:
        """Sample one table, and return those of its columns that are not ignored.

        Args:
            known: Tells the header from other lines.
            needed: A column that every file must have, and the setting that says so.
            hasty: Go by the first rows. Otherwise look at every file, and search for each column's values.
            ignore: Columns to leave out of this table alone.
            only_named: Leave out every column that no setting asks for.
        """
        samples, label_keys = self.samples, set(map(name_key, self.config.label_names))
        found: dict[str, None] = {}
        dropped, every = set(map(name_key, ignore)), []
        for file in open_files(paths, known, Findings()):
            if not first_rows:
                file.find_all_names()
            file.locate(replace(known, categorical=()))
            spelled = [name.strip() for name in file.names]
            spelled_keys = set(map(name_key, spelled))
            folders = [
                name for name in folder_values(file.path) if name_key(name) in {*self.named} - spelled_keys
            ]
            earlier = {name_key(name): name for name in samples}
            names = []
            every += spelled
            for name in (name for name in (*spelled, *folders) if name_key(name) not in dropped):
                bare = RECBOLE_TYPE.sub("", name)
                self.seen.append(column := bare if bare in samples else earlier.get(name_key(name), bare))
                is_wanted = name_key(name) in self.named or not (
                    only_named or is_ignored(name, spelled, self.config)
                )
                if is_wanted and not INDEX_NAME.fullmatch(name):
                    names.append(column)
                    if not file.typed and (role := _RECBOLE_ROLES.get(name.removeprefix(bare))):
                        self.declared[column] = role
            names = list(dict.fromkeys(names))
            for key in ("user", "item") if only_named else ():
                find_column(getattr(self.config, key), list(dict.fromkeys((*spelled, *folders))), key)
            anchor = find_column(needed[0], names, needed[1])
            file.locate(replace(known, label=known.label and anchor, categorical=tuple(names)))
            for rows in filter(len, map(file.table, file.pieces())):
                found |= dict.fromkeys(names)
                labels = tuple(plain(rows[name]) for name in names if name_key(name) in label_keys)
                for name in names:
                    sample = Sample(plain(rows[name]), file.typed and name not in folders, labels)
                    if name not in samples or _outweighs(sample, samples[name]):
                        samples[name] = sample
                if first_rows or all(samples[name].evidence for name in names):
                    break
            if first_rows and found:
                break
        if not found:
            raise no_rows(paths)
        for name in ignore:
            find_column(name, list(dict.fromkeys(every)), needed[1].removesuffix("key") + "ignore")
        self.seen += [name for path in paths for name in folder_values(path)]
        return list(found)


def sample_tables(
    paths: Sequence[Path], side_files: Mapping[str, Sequence[Path]], config: ColumnSettings, first_rows: bool
) -> tuple[Sampler, list[str], list[SideTable]]:
    """The samples, the log's own columns, and the side tables with all of theirs."""
    sampler, label = (
        Sampler(config, named_columns(config)),
        config.label_names[0] if config.label_names else "",
    )
    others = config.columns or filter(None, (config.user, config.item))
    known = as_saved(
        Schema(label, (), tuple(name for name in others if name_key(name) != name_key(label))), config
    )
    needed = (label, "labels" if config.labels else "label") if label else (str(config.user), "user")
    log_columns = sampler.add(paths, known, needed, first_rows=first_rows, only_named=config.retrieves)
    tables = []
    for name, table in sorted(config.side_tables.items()):
        setting = f"side_tables.{name}.key"
        if name_key(table.key) in map(name_key, table.ignore):
            raise DataError(f"dataset.side_tables.{name}.ignore must not name its key {table.key!r}")
        names = tuple(table.columns)
        form = Schema("", (), names or (table.key,), headerless_columns=names, form=table.form(config))
        with naming_side_table(name):
            columns = sampler.add(
                side_files[name], form, (table.key, setting), first_rows=False, ignore=table.ignore
            )
        tables.append(SideTable(name, find_column(table.key, columns, setting), tuple(columns)))
    if first_rows and not {*sampler.named, *map(name_key, config.ignore)} <= set(map(name_key, sampler.seen)):
        raise RolesChangedError
    for name in config.ignore:
        find_column(name, list(dict.fromkeys(sampler.seen)), "ignore")
    return sampler, log_columns, tables


def as_saved(schema: Schema, config: ColumnSettings) -> Schema:
    """`schema` for files of the configured form, and with no header if there are `dataset.columns`."""
    schema = schema.with_form({key: getattr(config, key) for key in FORM_SETTINGS})
    if not config.columns:
        return schema
    spelled = {find_column(name, config.columns, "label"): name for name in schema.targets}
    return replace(schema, headerless_columns=tuple(spelled.get(name, name) for name in config.columns))


def find_negatives(
    paths: Sequence[Path], sample: Sample, schema: Schema, *, first_rows: bool
) -> tuple[str, ...]:
    """The values of the label that are not in `form.positive`, all of which must occur."""
    name, positives = schema.label, positive_words(schema)
    found = {*label_words(sample.values, name).unique().to_pylist()}
    if not first_rows:

        def distinct(rows: pa.Table) -> pa.Table:
            return pa.table({name: label_words(plain(rows[name]), name).unique()})

        for words in read_files(paths, schema, distinct, Findings()):
            found.update(words[name].to_pylist())
            if len(found) > _MOST_LABEL_VALUES:
                break
    if len(found) > _MOST_LABEL_VALUES:
        raise DataError(
            f"column {name!r} has over {_MOST_LABEL_VALUES:,} values, too many for dataset.positive; for "
            "numbers, set dataset.label_threshold"
        )
    if absent := [word for word in positives if word not in found]:
        if first_rows:
            raise RolesChangedError
        raise DataError(
            f"dataset.positive names {listed(absent)}, which column {name!r} never holds; its values are "
            f"{listed(sorted(found - {''}))}"
        )
    others = found - {*positives, ""}
    # Beside another value, NA is a missing label, which reading refuses with its line.
    return tuple(sorted(others - ({*MISSING_NUMBERS} - {"none"}) or others))


@contextmanager
def naming_side_table(name: str) -> Iterator[None]:
    """An error in a side table's files names the table's own settings, as the log's would change the log."""
    try:
        yield
    except DataError as error:
        keys = rf"\bdataset\.({'|'.join((*TEXT_SETTINGS, 'columns'))})\b"
        raise DataError(
            re.sub(keys, lambda key: f"dataset.side_tables.{name}.{key[1]}", str(error))
        ) from None


def _outweighs(sample: Sample, first: Sample) -> bool:
    return sample.evidence > first.evidence and (first.evidence == 0 or (sample.typed and first.typed))


def is_ignored(name: str, names: Sequence[str], config: ColumnSettings) -> bool:
    """Where two columns differ only in their spelling, a setting means the one that it spells."""
    ignored = (
        setting == name if setting in names else name_key(setting) == name_key(name)
        for setting in config.ignore
    )
    return config.ignore_others or any(ignored)
