"""Give each column of a user's files its role, from the settings and the first rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.config.dataset import DatasetSettings
from recsys.data.arrays import is_list, plain, text_bytes
from recsys.data.errors import DataError
from recsys.data.features.parsing import refuse, tidy_numbers
from recsys.data.readers.reading import no_rows, open_file
from recsys.data.schema import CRITEO, Schema, listed, name_key, natural_order

_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]\d+)?$"
# Such as 12,5 or $1,234.50. These are refused as numbers, where they would pass unnoticed as ids.
_DRESSED_NUMBER = (
    r"^[-+(\x{2212}]?[$€£¥]? ?(\d+|\d{1,3}([.,'\x{a0}\x{202f}]\d{3})+)([.,]\d+)?[ \x{a0}]?[%$€£¥)]?$"
    r"|^-?\d+\.\d+ ?[a-z]{1,3}$"
)


@dataclass(frozen=True)
class Roles:
    """A schema, and what is in doubt about it.

    Attributes:
        whole_so_far: Text columns that were taken for ids because their first rows hold no fraction.
    """

    schema: Schema
    warnings: tuple[str, ...] = ()
    whole_so_far: tuple[str, ...] = ()

    def check_guesses(self, rows: pa.Table) -> None:
        """Refuse rows that would have given a column another role, had they come first."""
        for name in self.whole_so_far:
            column = plain(rows[name])
            if column.type == pa.string() and b"." in text_bytes(column):
                expected = (
                    "a whole number like its first rows; name it in dataset.dense or dataset.categorical"
                )
                refuse(_fractions(tidy_numbers(column)), column, name, expected)


def find_column(name: str, columns: Sequence[str], setting: str) -> str:
    """The one of `columns` that `name`, given in `dataset.<setting>`, means."""
    matches = [name] if name in columns else [other for other in columns if name_key(other) == name_key(name)]
    if len(matches) != 1:
        raise DataError(f"dataset.{setting} names {name!r}, which is not one of {listed(columns)}")
    return matches[0]


def find_roles(paths: Sequence[Path], config: DatasetSettings, given: Schema | None) -> Roles:
    """Those of a `given` model, if there is one."""
    if given is None:
        return _infer_roles(paths, config) if config.name == "custom" else Roles(CRITEO)
    if config.label is not None and name_key(config.label) != name_key(given.label):
        raise DataError(f"dataset.label is {config.label!r}, but the model's label is {given.label!r}")
    if (threshold := config.label_threshold) not in (None, given.label_threshold):
        raise DataError(f"dataset.label_threshold is {threshold}, but the model has {given.label_threshold}")
    return Roles(with_given_columns(given, config))


def _infer_roles(paths: Sequence[Path], config: DatasetSettings) -> Roles:
    if config.label is None:
        raise DataError("dataset=custom needs dataset.label, the name of the column to predict")
    names, sample, typed = _first_rows(paths, config, config.label)
    given = _given_roles(names, config, config.label)
    roles, warnings, whole_so_far = dict(given), [], []
    for name in names:
        if name not in given:
            column = plain(sample[name])
            roles[name], doubt = _guess(column, name, typed, config.list_separator)
            warnings += [f"column {name!r} {doubt}"] if doubt else []
            if (
                roles[name] == "categorical"
                and not typed
                and _share(tidy_numbers(column), _PLAIN_NUMBER) > 0.5
            ):
                whole_so_far.append(name)

    def columns(role: str) -> tuple[str, ...]:
        # Sorted, so that the order of a file's columns does not change the model.
        found = [name for name in names if roles[name] == role]
        return tuple(sorted(found, key=lambda name: natural_order(name_key(name))))

    schema = Schema(
        columns("label")[0],
        columns("dense"),
        columns("categorical"),
        columns("lists"),
        config.list_separator,
        {
            find_column(ids, names, "list_weights"): find_column(weights, names, "list_weights")
            for ids, weights in config.list_weights
        },
        config.label_threshold,
    )
    if not schema.inputs:
        raise DataError(f"{paths[0]} has no column to learn from besides the label {schema.label!r}")
    if not (schema.categorical or schema.lists or config.dense_buckets):
        raise DataError(f"{paths[0]} has only numbers, so dataset.dense_buckets must not be 0")
    return Roles(with_given_columns(schema, config), tuple(warnings), tuple(whole_so_far))


def with_given_columns(schema: Schema, config: DatasetSettings) -> Schema:
    """`schema`, for files with no header whose columns are `dataset.columns`."""
    if not config.columns:
        return schema
    label = find_column(schema.label, config.columns, "label")
    columns = tuple(schema.label if name == label else name for name in config.columns)
    return replace(schema, headerless_columns=columns)


def _first_rows(
    paths: Sequence[Path], config: DatasetSettings, label: str
) -> tuple[list[str], pa.Table, bool]:
    """The names of the columns, the first rows of those not ignored, and whether they have types."""
    others = tuple(name for name in config.columns if name_key(name) != name_key(label))
    known = with_given_columns(Schema(label, (), others), config)
    for path in paths:
        file = open_file(path, known)
        file.locate(replace(known, categorical=()))
        names = [name.strip() for name in file.names if not _INDEX_NAME.fullmatch(name.strip())]
        ignored = {find_column(name, [n.strip() for n in file.names], "ignore") for name in config.ignore}
        names = [
            name for name in dict.fromkeys(names) if name not in ignored or name_key(name) == name_key(label)
        ]
        file.locate(Schema(find_column(label, names, "label"), (), tuple(names)))
        for sample in filter(len, map(file.table, file.pieces())):
            return names, sample, file.typed
    raise no_rows(paths)


def _given_roles(names: Sequence[str], config: DatasetSettings, label: str) -> dict[str, str]:
    settings = [
        ("label", "label", [label]),
        ("dense", "dense", config.dense),
        ("categorical", "categorical", config.categorical),
        ("lists", "lists", config.lists),
        ("list_weights", "lists", [ids for ids, _ in config.list_weights]),
        ("list_weights", "list_weights", [weights for _, weights in config.list_weights]),
    ]
    roles: dict[str, str] = {}
    for setting, role, given in settings:
        for name in given:
            if name_key(name) in map(name_key, config.ignore):
                raise DataError(f"column {name!r} is in both dataset.{setting} and dataset.ignore")
            column = find_column(name, names, setting)
            if roles.setdefault(column, role) != role:
                raise DataError(f"column {column!r} is in both dataset.{roles[column]} and dataset.{setting}")
    return roles


def _guess(column: pa.Array, name: str, typed: bool, separator: str) -> tuple[str, str | None]:
    """A role, and the reason to doubt it if there is one."""
    kind = column.type
    if is_list(kind):
        items = plain(column.flatten())
        if pa.types.is_nested(items.type) or _guess(items, name, False, separator)[0] == "dense":
            raise DataError(
                f"column {name!r} holds lists of something other than ids; name it in dataset.list_weights, "
                "dataset.lists or dataset.ignore"
            )
        return "lists", None
    if pa.types.is_nested(kind):
        raise DataError(f"column {name!r} has type {kind}; flatten it, or name it in dataset.ignore")
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale > 0):
        numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if (numbers > np.floor(numbers)).any():
            return "dense", None
        doubt = "holds whole numbers stored as floats; if they are ids, name it in dataset.categorical"
        return "dense" if typed else "categorical", doubt
    if kind != pa.string():
        return "categorical", None

    text = tidy_numbers(column)
    if not typed and _share(text, f"{_PLAIN_NUMBER}|{_DRESSED_NUMBER}") > 0.5:
        dressed = _share(text, f"{_PLAIN_NUMBER}|{_DRESSED_NUMBER}") > _share(text, _PLAIN_NUMBER)
        if dressed or _fractions(text).any():
            return "dense", None
        if b"." in text_bytes(text):
            doubt = (
                "holds only whole numbers and is read as ids; if they are amounts, name it in dataset.dense"
            )
            return "categorical", doubt
    for mark in dict.fromkeys((separator, "|", "^")):
        if text.null_count < len(text) and _share(text, rf"\Q{mark}\E|^\[.*\]$") > 0.05:
            joined = "" if mark == separator else f" and set dataset.list_separator to {mark!r}"
            return (
                "categorical",
                f"is read as one id a row; if it holds lists, name it in dataset.lists{joined}",
            )
    return "categorical", None


def _share(text: pa.StringArray, pattern: str) -> float:
    """Of the values that are there, or 1 if there are none."""
    share = pc.mean(pc.match_substring_regex(text, pattern)).as_py()
    return 1.0 if share is None else share


def _fractions(text: pa.StringArray) -> np.ndarray:
    plain_numbers = pc.if_else(pc.match_substring_regex(text, _PLAIN_NUMBER), text, None)
    numbers = plain_numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return numbers > np.floor(numbers)
