"""Give each column of a user's files its role, from the settings and the first rows."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import pyarrow as pa

from recsys.config.dataset import FORM_SETTINGS, DatasetSettings
from recsys.data.arrays import is_blank, plain, text_bytes
from recsys.data.errors import DataError
from recsys.data.features.guessing import (
    WHOLE_FLOATS,
    doubt_of_pairs,
    fraction_count,
    guess_role,
    has_fraction,
    is_mostly_numbers,
    is_rounded,
)
from recsys.data.features.values import label_words, refuse
from recsys.data.readers.reading import no_rows, open_files
from recsys.data.readers.row_file import Findings, folder_values
from recsys.data.schema import BINARY, CRITEO, RECBOLE_TYPE, Schema, listed, name_key, natural_order

_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_RECBOLE_ROLES = {":token": "categorical", ":token_seq": "lists", ":float": "dense"}


class HastyRolesError(Exception):
    """Later rows have columns or kinds of values that the first ones lack."""


@dataclass(frozen=True)
class _Sample:
    values: pa.Array
    typed: bool

    @cached_property
    def evidence(self) -> int:
        """How much the values say of their column's role. Of several files' samples, the best decides."""
        if is_blank(self.values):
            return 0
        if not pa.types.is_floating(self.values.type):
            return 2
        return 3 if fraction_count(self.values) else 1


@dataclass(frozen=True)
class Roles:
    """A schema, and what is in doubt about it.

    Attributes:
        notes: Choices that are usually right, to be shown with the schema.
        whole_so_far: Text columns that were taken for ids because their first rows hold no fraction.
        rounded: Dense columns whose first rows lose most of their distinct values in float32.
        hasty: If only the first rows were looked at, the samples from which roles were guessed.
    """

    schema: Schema
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    whole_so_far: tuple[str, ...] = ()
    rounded: tuple[str, ...] = ()
    hasty: Mapping[str, _Sample] | None = None

    def check_guesses(self, rows: pa.Table) -> None:
        """Refuse rows that would have given a column another role, had they come first."""
        for name, first in (self.hasty or {}).items():
            may_differ = first.evidence == 0 or (first.typed and first.values.type != rows[name].type)
            is_comparable = first.evidence == 0 or rows[name].type != pa.string()
            if may_differ and is_comparable and _Sample(plain(rows[name]), True).evidence > first.evidence:
                raise HastyRolesError
        for name in self.whole_so_far:
            column = plain(rows[name])
            if column.type == pa.string() and b"." in text_bytes(column):
                expected = (
                    "a whole number like its first rows; name it in dataset.dense or dataset.categorical"
                )
                refuse(has_fraction(column), column, name, expected)


def unread_columns(names: Iterable[str], schema: Schema, config: DatasetSettings) -> list[str]:
    """Those of a user's files that have no role, and are not meant to be left out."""
    known = set(map(schema.key, (*schema.columns, *config.ignore)))
    others = [name for name in list(names) if schema.key(name) not in known]
    reads_all = config.name == "custom" and not config.ignore_others
    return [name for name in others if reads_all and not _INDEX_NAME.fullmatch(name.strip())]


def find_column(name: str, columns: Sequence[str], setting: str) -> str:
    """The one of `columns` that `name`, given in `dataset.<setting>`, means."""
    matches = [name] if name in columns else [other for other in columns if name_key(other) == name_key(name)]
    if len(matches) != 1:
        raise DataError(f"dataset.{setting} names {name!r}, which is not one of {listed(columns)}")
    return matches[0]


def find_roles(
    paths: Sequence[Path],
    config: DatasetSettings,
    kinds: Mapping[str, str],
    given: Schema | None,
    *,
    hasty: bool,
) -> Roles:
    """Those of a `given` model, if there is one.

    Args:
        kinds: Of those of `dataset.labels` that are not binary.
        hasty: Go by the first rows. Otherwise look at every file, and search for each column's values.
    """
    if given is None and config.name == "custom":
        return _infer_roles(paths, config, kinds, hasty)
    schema = given or CRITEO
    if config.label is not None and (schema.labels or name_key(config.label) != name_key(schema.label)):
        raise DataError(f"dataset.label is {config.label!r}, but the model's {_labels_of(schema)}")
    if config.labels and [*map(name_key, config.labels)] != [*map(name_key, schema.labels)]:
        raise DataError(f"dataset.labels are {listed(config.labels)}, but the model's {_labels_of(schema)}")
    for name, kind in kinds.items():
        if kind != (own := schema.targets[find_column(name, list(schema.targets), "labels")]):
            raise DataError(f"tasks.{name}.kind is {kind}, but the model has {own}")
    if (threshold := config.label_threshold) not in (None, schema.label_threshold):
        raise DataError(f"dataset.label_threshold is {threshold}, but the model has {schema.label_threshold}")
    return Roles(_as_saved(schema, config), tuple(_overruled_settings(schema, config)))


def _labels_of(schema: Schema) -> str:
    return f"labels are {listed(schema.labels)}" if schema.labels else f"label is {schema.label!r}"


def _overruled_settings(schema: Schema, config: DatasetSettings) -> Iterator[str]:
    """A model reads its columns as it was trained to."""

    def keys(*names: str) -> tuple[str, ...]:
        return tuple(map(name_key, names))

    inputs, pairs = set(keys(*schema.inputs)), {keys(*pair) for pair in schema.list_weights.items()}
    overruled = {
        "ignore": [name for name in config.ignore if name_key(name) in inputs],
        "list_weights": [pair[0] for pair in config.list_weights if keys(*pair) not in pairs],
    }
    for role in ("dense", "categorical", "lists"):
        others = inputs - set(keys(*getattr(schema, role)))
        overruled[role] = [name for name in getattr(config, role) if name_key(name) in others]
    for role in ("weight", "group"):
        if (name := getattr(config, role)) and name_key(name) != name_key(getattr(schema, role) or ""):
            overruled[role] = [name]
    if config.list_separator not in (schema.list_separator, DatasetSettings.list_separator):
        overruled["list_separator"] = list(schema.lists)
    for setting, names in overruled.items():
        if names:
            yield (
                f"dataset.{setting} has no effect on {listed(names)}, which the model goes on reading as it "
                "was trained to; to change that, train a new model"
            )


def _infer_roles(
    paths: Sequence[Path], config: DatasetSettings, kinds: Mapping[str, str], hasty: bool
) -> Roles:
    if not config.label_names:
        raise DataError("dataset=custom needs dataset.label, the name of the column to predict")
    samples, declared = _find_samples(paths, config, config.label_names[0], hasty)
    names = list(samples)
    given = declared | _given_roles(names, config)
    roles, doubts, whole_so_far = dict(given), {}, []
    for name, sample in samples.items():
        if name not in given:
            roles[name], doubts[name] = guess_role(sample.values, name, sample.typed, config.list_separator)
            is_text = not sample.typed and roles[name] == "categorical"
            if is_text and is_mostly_numbers(sample.values):
                whole_so_far.append(name)

    def columns(role: str) -> tuple[str, ...]:
        # Sorted, so that the order of a file's columns does not change the model.
        found = [name for name in names if roles[name] == role]
        return tuple(sorted(found, key=lambda name: natural_order(name_key(name))))

    def found(setting: str) -> str | None:
        return getattr(config, setting) and find_column(getattr(config, setting), names, setting)

    labels = tuple(find_column(name, names, "labels") for name in config.labels)
    if len(set(labels)) < len(labels):
        raise DataError(f"dataset.labels names a column more than once: {listed(config.labels)}")
    schema = Schema(
        (labels or columns("label"))[0],
        columns("dense"),
        columns("categorical"),
        columns("lists"),
        config.list_separator,
        {
            find_column(ids, names, "list_weights"): find_column(weights, names, "list_weights")
            for ids, weights in config.list_weights
        },
        config.label_threshold,
        labels=labels,
        label_kinds=tuple(kinds.get(name, BINARY) for name in config.labels),
        weight=found("weight"),
        group=found("group"),
        keys=columns("key"),
    )
    if not schema.inputs:
        raise DataError(f"{paths[0]} has no column to learn from besides the label {schema.label!r}")
    if not (schema.categorical or schema.lists or config.dense_buckets):
        raise DataError(f"{paths[0]} has only numbers, so dataset.dense_buckets must not be 0")
    schema = _as_saved(schema, config)
    if config.positive is not None:
        words, positive = label_words(samples[schema.label].values, schema)
        others = Counter(word for word in words.to_pylist() if word not in (positive, ""))
        schema = replace(schema, negative=max(others, key=others.__getitem__, default=None))
    for name in schema.lists:
        doubts[name] = (
            None if name in schema.list_weights else doubt_of_pairs(samples[name].values, name, schema)
        )
    return Roles(
        schema,
        tuple(
            f"column {name!r} {doubt}" for name, doubt in doubts.items() if doubt not in (None, WHOLE_FLOATS)
        ),
        tuple(_notes(paths, config, schema, [name for name in doubts if doubts[name] == WHOLE_FLOATS])),
        tuple(whole_so_far),
        tuple(name for name in schema.dense if is_rounded(samples[name].values)),
        {name: samples[name] for name in names if name not in given} if hasty else None,
    )


def _notes(paths: Sequence[Path], config: DatasetSettings, schema: Schema, whole: list[str]) -> Iterator[str]:
    if amounts := [name for name in whole if name in schema.dense]:
        yield f"whole floats are read as amounts in {listed(amounts)}; name any ids in dataset.categorical"
    if ids := [name for name in whole if name not in schema.dense]:
        yield f"whole numbers with a point are read as ids in {listed(ids)}; name amounts in dataset.dense"
    pairs = Counter(name for name, _ in {pair for path in paths for pair in folder_values(path).items()})
    if unread := unread_columns(sorted(name for name in pairs if pairs[name] > 1), schema, config):
        yield f"the folders' names give {listed(unread)}; to read one, name it in dataset.categorical"


def _as_saved(schema: Schema, config: DatasetSettings) -> Schema:
    """`schema` for files of the configured form, and with no header if there are `dataset.columns`."""
    schema = schema.with_form({key: getattr(config, key) for key in FORM_SETTINGS})
    if not config.columns:
        return schema
    spelled = {find_column(name, config.columns, "label"): name for name in schema.targets}
    return replace(schema, headerless_columns=tuple(spelled.get(name, name) for name in config.columns))


def _find_samples(
    paths: Sequence[Path], config: DatasetSettings, label: str, hasty: bool
) -> tuple[dict[str, _Sample], dict[str, str]]:
    """Some values of each column that is not ignored, and the roles that a RecBole header declares."""
    others = tuple(name for name in config.columns if name_key(name) != name_key(label))
    known = _as_saved(Schema(label, (), others), config)
    groups = (config.dense, config.categorical, config.lists, config.hashed, *config.list_weights)
    others = tuple(filter(None, (*config.label_names, config.weight, config.group)))
    named = {name_key(name) for name in chain(others, *groups, *config.shared_tables)}
    samples: dict[str, _Sample] = {}
    declared: dict[str, str] = {}
    seen: list[str] = []
    for file in open_files(paths, known, Findings()):
        if not hasty:
            file.find_all_names()
        file.locate(replace(known, categorical=()))
        spelled = [name.strip() for name in file.names]
        own = set(map(name_key, spelled))
        folders = [name for name in folder_values(file.path) if name_key(name) in named - own]
        earlier = {name_key(name): name for name in samples}
        names = []
        for name in (*spelled, *folders):
            bare = RECBOLE_TYPE.sub("", name)
            seen.append(bare if bare in samples else earlier.get(name_key(name), bare))
            if not _INDEX_NAME.fullmatch(name) and (
                name_key(name) in named or not _is_ignored(name, spelled, config)
            ):
                names.append(seen[-1])
                if not file.typed and (role := _RECBOLE_ROLES.get(name.removeprefix(bare))):
                    declared[seen[-1]] = role
        names = list(dict.fromkeys(names))
        own_label = find_column(label, names, "labels" if config.labels else "label")
        file.locate(replace(known, label=own_label, categorical=tuple(names)))
        for rows in filter(len, map(file.table, file.pieces())):
            for name in names:
                sample = _Sample(plain(rows[name]), file.typed and name not in folders)
                if name not in samples or _outweighs(sample, samples[name]):
                    samples[name] = sample
            if hasty or all(samples[name].evidence for name in names):
                break
        if hasty and samples:
            break
    if not samples:
        raise no_rows(paths)
    seen += [name for path in paths for name in folder_values(path)]
    if hasty and not {*named, *map(name_key, config.ignore)} <= set(map(name_key, seen)):
        raise HastyRolesError
    for name in config.ignore:
        find_column(name, list(dict.fromkeys(seen)), "ignore")
    return samples, {name: role for name, role in declared.items() if name in samples}


def _outweighs(sample: _Sample, first: _Sample) -> bool:
    return sample.evidence > first.evidence and (first.evidence == 0 or (sample.typed and first.typed))


def _is_ignored(name: str, names: Sequence[str], config: DatasetSettings) -> bool:
    """Where two columns differ only in their spelling, a setting means the one that it spells."""
    ignored = (own == name if own in names else name_key(own) == name_key(name) for own in config.ignore)
    return config.ignore_others or any(ignored)


def _given_roles(names: Sequence[str], config: DatasetSettings) -> dict[str, str]:
    settings = [
        ("label", "label", [] if config.labels else config.label_names),
        ("labels", "labels", config.labels),
        ("dense", "dense", config.dense),
        ("categorical", "categorical", config.categorical),
        ("lists", "lists", config.lists),
        ("list_weights", "lists", [ids for ids, _ in config.list_weights]),
        (
            "list_weights",
            "list_weights",
            [own for ids, own in config.list_weights if name_key(own) != name_key(ids)],
        ),
    ]
    roles: dict[str, str] = {}
    for setting, role, given in settings:
        for name in given:
            if name_key(name) in map(name_key, config.ignore):
                raise DataError(f"column {name!r} is in both dataset.{setting} and dataset.ignore")
            column = find_column(name, names, setting)
            if roles.setdefault(column, role) != role:
                raise DataError(f"column {column!r} is in both dataset.{roles[column]} and dataset.{setting}")
    if config.weight is not None:
        # It often follows from the labels, so it is a feature only where a setting says so.
        roles.setdefault(find_column(config.weight, names, "weight"), "weight")
    features = set(map(name_key, chain(config.hashed, *config.shared_tables)))
    for setting, name in (("group", config.group),) if config.group else ():
        if name is not None:
            column = find_column(name, names, setting)
            is_feature = name_key(name) in features or not _is_ignored(column, names, config)
            if roles.setdefault(column, "categorical" if is_feature else "key") not in ("categorical", "key"):
                raise DataError(
                    f"dataset.{setting} needs single ids, but {column!r} is in dataset.{roles[column]}"
                )
    return roles
