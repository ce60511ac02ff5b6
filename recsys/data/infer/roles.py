"""Give each column of a user's files its role, from the settings and the first rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from recsys.config.columns import ColumnSettings
from recsys.data.arrays import is_coded_text, plain, text_bytes
from recsys.data.errors import DataError
from recsys.data.infer.guessing import (
    Guess,
    find_padding,
    find_separator,
    guess_role,
    has_fraction,
    holds_ids,
    is_mostly_numbers,
    is_rounded,
    warning_of_pairs,
)
from recsys.data.infer.relations import (
    check_relations,
    join_order,
    key_columns,
    other_columns,
    overruled_relations,
    related,
    table_columns,
)
from recsys.data.infer.samples import (
    RolesChangedError,
    Sample,
    as_saved,
    find_negatives,
    is_ignored,
    sample_tables,
)
from recsys.data.parse.rows import split_items
from recsys.data.parse.times import find_time_format, is_counter
from recsys.data.parse.values import label_words, positive_words, refuse
from recsys.data.readers.row_file import INDEX_NAME
from recsys.data.schema import (
    BINARY,
    Schema,
    find_column,
    listed,
    name_key,
    natural_order,
)
from recsys.data.sources.partitions import folder_values


@dataclass(frozen=True)
class Roles:
    """A schema, and what is in doubt about it.

    Attributes:
        notes: Choices that are usually right, to be shown with the schema.
        whole_so_far: Text columns that were taken for ids because their first rows hold no fraction.
        rounded: Dense columns whose first rows lose most of their distinct values in float32.
        first_rows: If only the first rows were looked at, the samples from which roles were guessed.
    """

    schema: Schema
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    whole_so_far: tuple[str, ...] = ()
    rounded: tuple[str, ...] = ()
    first_rows: Mapping[str, Sample] | None = None

    @property
    def guesses(self) -> str:
        """Equal for roles of one schema whose `check_guesses` refuse the same rows of text."""
        samples = [(name, first.evidence, first.typed) for name, first in (self.first_rows or {}).items()]
        return repr((self.whole_so_far, self.first_rows is None, samples))

    def check_guesses(self, rows: pa.Table) -> pa.Table:
        """Refuse rows that would have given a column another role, had they come first."""
        names, schema = set(rows.column_names), self.schema
        if self.first_rows is not None and schema.form.positives:
            words = label_words(plain(rows[schema.label]), schema.label).unique().to_pylist()
            if {*words} - {*positive_words(schema), *schema.negatives}:
                raise RolesChangedError
        for name, first in (self.first_rows or {}).items():
            if name not in names:
                continue
            kind = pa.string() if is_coded_text(rows[name].type) else rows[name].type
            may_differ = first.evidence == 0 or (first.typed and first.values.type != kind)
            is_comparable = first.evidence == 0 or kind != pa.string()
            if may_differ and is_comparable and Sample(plain(rows[name]), True).evidence > first.evidence:
                raise RolesChangedError
        for name in filter(names.__contains__, self.whole_so_far):
            column = plain(rows[name])
            if column.type == pa.string() and b"." in text_bytes(column):
                expected = (
                    "a whole number like its first rows; name it in dataset.dense or dataset.categorical"
                )
                refuse(has_fraction(column), column, name, expected)
        return rows


def unread_columns(names: Iterable[str], schema: Schema, config: ColumnSettings) -> list[str]:
    """Those of a user's files that have no role, and are not meant to be left out."""
    known = set(map(schema.key, (*schema.columns, *config.ignore)))
    others = [name for name in list(names) if schema.key(name) not in known]
    reads_all = not (schema.criteo or config.ignore_others)
    return [name for name in others if reads_all and not INDEX_NAME.fullmatch(name.strip())]


def find_roles(
    paths: Sequence[Path],
    side_files: Mapping[str, Sequence[Path]],
    config: ColumnSettings,
    kinds: Mapping[str, str],
    earlier: Schema | None,
    *,
    first_rows: bool,
) -> Roles:
    """Those of `earlier`, which a model or a preset has fixed, if it is there.

    Args:
        kinds: Of those of `dataset.labels` that are not binary.
        first_rows: Go by the first rows. Otherwise look at every file, and search for each column's values.
    """
    if earlier is None:
        return _infer_roles(paths, side_files, config, kinds, first_rows)
    schema = earlier
    if config.label is not None and (schema.labels or name_key(config.label) != name_key(schema.label)):
        raise DataError(f"dataset.label is {config.label!r}, but the model's {_labels_of(schema)}")
    if config.labels and [*map(name_key, config.labels)] != [*map(name_key, schema.labels)]:
        raise DataError(f"dataset.labels are {listed(config.labels)}, but the model's {_labels_of(schema)}")
    for name, kind in kinds.items():
        if kind != (stored := schema.targets[find_column(name, list(schema.targets), "labels")]):
            raise DataError(f"tasks.{name}.kind is {kind}, but the model has {stored}")
    if (threshold := config.label_threshold) not in (None, schema.label_threshold):
        raise DataError(f"dataset.label_threshold is {threshold}, but the model has {schema.label_threshold}")
    if config.is_set("time_unit") and schema.time is not None:
        schema = replace(schema, time_unit=config.time_unit)
    return Roles(as_saved(schema, config), tuple(_overruled_settings(schema, config)))


def _labels_of(schema: Schema) -> str:
    return f"labels are {listed(schema.labels)}" if schema.labels else f"label is {schema.label!r}"


def _overruled_settings(schema: Schema, config: ColumnSettings) -> Iterator[str]:
    """A model reads its columns as it was trained to."""

    def keys(*names: str) -> tuple[str, ...]:
        return tuple(map(name_key, names))

    inputs, pairs = set(keys(*schema.features)), {keys(*pair) for pair in schema.list_weights.items()}
    overruled = {
        "ignore": [name for name in config.ignore if name_key(name) in inputs],
        "list_weights": [pair[0] for pair in config.list_weights if keys(*pair) not in pairs],
    }
    for role in ("dense", "categorical", "lists", "vectors"):
        others = inputs - set(keys(*getattr(schema, role)))
        overruled[role] = [name for name in getattr(config, role) if name_key(name) in others]
    overruled |= overruled_relations(schema, config)
    if not config.is_set("time_features"):
        overruled["time_features"] = []
    if config.list_separator not in (schema.list_separator, ColumnSettings.list_separator):
        overruled["list_separator"] = list(schema.lists)
    for setting, names in overruled.items():
        if names:
            yield (
                f"dataset.{setting} has no effect on {listed(names)}, which the model goes on reading as it "
                "was trained to; to change that, train a new model"
            )


def _infer_roles(
    paths: Sequence[Path],
    side_files: Mapping[str, Sequence[Path]],
    config: ColumnSettings,
    kinds: Mapping[str, str],
    first_rows: bool,
) -> Roles:
    if not (config.label_names or config.retrieves):
        raise DataError(
            "dataset=custom needs dataset.label, the name of the column to predict, or for a retriever "
            "dataset.user and dataset.item"
        )
    sampler, log_columns, tables = sample_tables(paths, side_files, config, first_rows)
    samples, names = sampler.samples, list(sampler.samples)
    set_roles = {
        name: role for name, role in sampler.declared.items() if name in samples
    } | _roles_by_setting(names, config)
    guesses, separator = _guess_roles(samples, set_roles, config)
    roles = set_roles | {name: guess.role for name, guess in guesses.items()}
    warnings = {name: guess.warning for name, guess in guesses.items()}

    def columns(role: str) -> tuple[str, ...]:
        # Sorted, so that the order of a file's columns does not change the model.
        found = [name for name in names if roles[name] == role]
        return tuple(sorted(found, key=lambda name: natural_order(name_key(name))))

    labels = tuple(find_column(name, names, "labels") for name in config.labels)
    if len(set(labels)) < len(labels):
        raise DataError(f"dataset.labels names a column more than once: {listed(config.labels)}")
    schema = Schema(
        (*labels, *columns("label"), "")[0],
        columns("dense"),
        columns("categorical"),
        columns("lists"),
        separator,
        {
            find_column(ids, names, "list_weights"): find_column(weights, names, "list_weights")
            for ids, weights in config.list_weights
        },
        config.label_threshold,
        labels=labels,
        label_kinds=tuple(kinds.get(name, BINARY) for name in config.labels),
        keys=columns("key"),
    )
    widths = {name: _vector_width(samples[name], name, schema, first_rows) for name in columns("vectors")}
    schema = related(replace(schema, vectors=widths), config, lambda name, key: find_column(name, names, key))
    # Labels, weights, times and conditions are the log's own, whatever a side table holds.
    log_only = {*schema.targets, *(find_column(name, names, key) for key, name in other_columns(config))}
    if absent := sorted(log_only - {*log_columns}):
        raise DataError(f"column {absent[0]!r} must be in {paths[0]} itself, not in a side table")
    keys = {table.key for table in tables} & {*log_columns}
    tables = [
        replace(table, columns=tuple(sorted({*table.columns} - log_only - keys - {table.key})))
        for table in tables
    ]
    schema = replace(schema, side_tables=join_order(tables, log_columns))
    schema = _with_time(as_saved(schema, config), samples, config)
    ignored = set(map(name_key, config.ignore))
    check_relations(schema, names, (name for name in sampler.seen if name_key(name) not in ignored))
    if not (schema.features or schema.rates):
        raise DataError(f"{paths[0]} has no column to learn from besides the label {schema.label!r}")
    has_ids = schema.categorical or schema.lists or schema.time_features
    if not (has_ids or schema.dense or schema.rates):
        raise DataError(f"{paths[0]} has only vectors, and a model needs a column of ids or of numbers too")
    fillers = {name: find_padding(samples[name].values, name, schema) for name in schema.lists}
    schema = replace(schema, padding={name: filler for name, filler in fillers.items() if filler})
    if config.positive is not None:
        schema = replace(
            schema, negatives=find_negatives(paths, samples[schema.label], schema, first_rows=first_rows)
        )
    for name in schema.lists:
        warnings[name] = (
            None if name in schema.list_weights else warning_of_pairs(samples[name].values, name, schema)
        )
    whole_so_far = (
        name
        for name in guesses.keys() & schema.categorical
        if not samples[name].typed
        and samples[name].values.type == pa.string()
        and is_mostly_numbers(samples[name].values)
        and not holds_ids(samples[name].values, name)
    )
    return Roles(
        schema,
        tuple(f"column {name!r} {warning}" for name, warning in warnings.items() if warning),
        tuple(_notes(paths, config, schema, [name for name, guess in guesses.items() if guess.is_whole])),
        tuple(sorted(whole_so_far)),
        tuple(name for name in schema.dense if is_rounded(samples[name].values)),
        {name: samples[name] for name in log_columns if name not in set_roles} if first_rows else None,
    )


def _guess_roles(
    samples: Mapping[str, Sample], set_roles: Mapping[str, str], config: ColumnSettings
) -> tuple[dict[str, Guess], str]:
    """For the columns that no setting gives a role, and the one separator of all lists in text."""
    separator, tabled = config.list_separator, set(map(name_key, table_columns(config)))
    guesses = {}
    for name in (name for name in samples if name not in set_roles):
        sample = samples[name]
        guess = guess_role(sample.values, name, sample.typed, separator, sample.labels)
        guesses[name] = Guess("categorical") if guess.is_whole and name_key(name) in tabled else guess
    named = [
        samples[name].values
        for name, role in set_roles.items()
        if role in ("lists", "vectors", "list_weights") and samples[name].values.type == pa.string()
    ]
    if not config.is_set("list_separator") and not any(
        separator.encode() in text_bytes(values) for values in named
    ):
        # The settings' lists come first, and then the column that has the most to lose as single ids.
        joined = sorted(
            (name for name in guesses if guesses[name].separator),
            key=lambda name: (-len(samples[name].values.unique()), name_key(name)),
        )
        found = [*(find_separator(values, separator, is_named=True) for values in named)]
        separator = next(filter(None, (*found, *(guesses[name].separator for name in joined))), separator)
    for name, guess in guesses.items():
        if guess.separator not in (None, separator):
            values = samples[name].values
            cause = (
                f"seems to hold lists joined by {guess.separator!r}, but lists are joined by {separator!r}"
            )
            remedy = (
                "join all of them by dataset.list_separator and name it in dataset.lists or dataset.vectors"
            )
            if len(values.unique()) > len(values) / 2:
                raise DataError(f"column {name!r} {cause}; {remedy}, or name it in dataset.categorical")
            guesses[name] = Guess("categorical", f"{cause}, so it is one id a row; for lists, {remedy}")
    return guesses, separator


def _with_time(schema: Schema, samples: Mapping[str, Sample], config: ColumnSettings) -> Schema:
    if schema.time is None:
        return schema
    times = samples[schema.time].values
    schema = schema.with_form({"time_format": find_time_format(times, schema)})
    is_order_only = is_counter(times, schema) and not config.is_set("time_features")
    return replace(schema, time_features=()) if is_order_only else schema


def _vector_width(sample: Sample, name: str, schema: Schema, first_rows: bool) -> int:
    """That of most rows. Reading the file refuses any other, with its line."""
    lengths = split_items(sample.values, name, schema)[0]
    if not lengths.any():
        if first_rows:
            raise RolesChangedError
        raise DataError(f"dataset.vectors names {name!r}, which has no values")
    return Counter(lengths[lengths > 0].tolist()).most_common(1)[0][0]


def _notes(paths: Sequence[Path], config: ColumnSettings, schema: Schema, whole: list[str]) -> Iterator[str]:
    if amounts := [name for name in whole if name in schema.dense]:
        yield f"whole numbers are read as amounts in {listed(amounts)}; name any ids in dataset.categorical"
    if ids := [name for name in whole if name not in schema.dense]:
        yield f"whole numbers with a point are read as ids in {listed(ids)}; name amounts in dataset.dense"
    if len(schema.negatives) > 1:
        yield f"the label counts as 0 where it is {listed(schema.negatives)}"
    for name, filler in schema.padding.items():
        yield f"the lists in {name!r} are padded with {filler}, which is left out"
    pairs = Counter(name for name, _ in {pair for path in paths for pair in folder_values(path).items()})
    if unread := unread_columns(sorted(name for name in pairs if pairs[name] > 1), schema, config):
        yield f"the folders' names give {listed(unread)}; to read one, name it in dataset.categorical"


def _roles_by_setting(names: Sequence[str], config: ColumnSettings) -> dict[str, str]:
    settings = [
        ("label", "label", [] if config.labels else config.label_names),
        ("labels", "labels", config.labels),
        ("dense", "dense", config.dense),
        ("categorical", "categorical", config.categorical),
        ("lists", "lists", config.lists),
        ("vectors", "vectors", config.vectors),
        ("sequences", "lists", [name for name, _ in config.sequences]),
        ("sequences", "categorical", [query for _, query in config.sequences]),
        *(
            (f"histories.{name}.of", "categorical", [history.of])
            for name, history in config.histories.items()
        ),
        ("list_weights", "lists", [ids for ids, _ in config.list_weights]),
        (
            "list_weights",
            "list_weights",
            [weights for ids, weights in config.list_weights if name_key(weights) != name_key(ids)],
        ),
    ]
    roles: dict[str, str] = {}
    for setting, role, columns in settings:
        for name in columns:
            if name_key(name) in map(name_key, config.ignore):
                raise DataError(f"column {name!r} is in both dataset.{setting} and dataset.ignore")
            column = find_column(name, names, setting)
            if roles.setdefault(column, role) != role:
                raise DataError(f"column {column!r} is in both dataset.{roles[column]} and dataset.{setting}")
    features = set(map(name_key, table_columns(config)))
    for setting, name in key_columns(config):
        column = find_column(name, names, setting)
        is_feature = name_key(name) in features or not is_ignored(column, names, config)
        if config.retrieves:  # A user is known by their events and features, and an item by its id too.
            is_feature = name_key(name) != name_key(str(config.user)) and (is_feature or setting == "item")
        if roles.setdefault(column, "categorical" if is_feature else "key") not in ("categorical", "key"):
            raise DataError(
                f"dataset.{setting} needs single ids, but {column!r} is in dataset.{roles[column]}"
            )
    for setting, name in other_columns(config):
        roles.setdefault(find_column(name, names, setting), setting)
    return roles
