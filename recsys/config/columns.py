"""The `dataset.*` settings that say how files were saved, and what their columns are."""

import math
from dataclasses import MISSING, dataclass, field
from string import punctuation
from typing import Any

from recsys.errors import ConfigError, require

TEXT_SETTINGS = ("separator", "quote", "escape", "decimal", "text_encoding")
FORM_SETTINGS = (*TEXT_SETTINGS, "positive", "time_format")
MAX_TABLE_ROWS = 2**31 - 1  # Rows are cached as int32.
MAX_BAG_IDS = 65_536
TIME_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}  # In nanoseconds.
_MAX_LAG_SECONDS = 10**9


@dataclass(frozen=True, kw_only=True)
class SettingsPart:
    """The keys of `dataset` that one stage needs. Each part checks its own, after those of its bases."""

    def __post_init__(self) -> None:
        pass

    def is_set(self, key: str) -> bool:
        declared, value = self.__dataclass_fields__[key], getattr(self, key)
        default = declared.default if declared.default_factory is MISSING else declared.default_factory()
        return (list(value) if isinstance(value, tuple) else value) != default

    def _require(self, key: str, holds: bool, expected: str) -> None:
        require(key, getattr(self, key), holds, expected)

    def _require_choice(self, key: str, *choices: str) -> None:
        self._require(key, getattr(self, key) in choices, f"one of {', '.join(choices)}")

    def _require_names(self, *keys: str) -> None:
        for key in keys:
            self._require(key, _are_names(getattr(self, key)), "a list of column names, such as [age,price]")


@dataclass(frozen=True, kw_only=True)
class FileForm(SettingsPart):
    """How a file was saved. Prediction takes these settings too, without the `dataset.`."""

    #: Any text, such as `::` or `\t`. With `null`, the header shows which of tab, comma, semicolon, `|`,
    #: Ctrl-A and space it is.
    separator: str | None = None
    #: The mark around values, or `none` for files whose values are not quoted.
    quote: str = '"'
    #: `backslash` for `\"` within quotes, as Spark writes it.
    escape: str = "none"
    #: Or `comma`, in delimited text. A point in a dense column is then refused.
    decimal: str = "point"
    #: Any that Python knows, such as `latin-1`. It is never guessed.
    text_encoding: str = "utf-8"
    #: The value, or values, of `label` that count as 1.
    positive: Any = None
    #: A `strptime` pattern, such as `%Y%m%d%H`, for dates that are numbers, or ambiguous.
    time_format: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_mark = isinstance(self.quote, str) and len(self.quote) == 1 and self.quote in punctuation
        self._require("quote", is_mark or self.quote == "none", "one punctuation mark, or none")
        self._require_choice("escape", "none", "backslash")
        self._require_choice("decimal", "point", "comma")
        if (separator := self.separator) is not None:
            is_free = isinstance(separator, str) and not {*separator} & {"\n", "\r", "\0", self.quote}
            self._require("separator", is_free and separator != "", "text with no line break or quote in it")
        if self.positive is not None:
            is_list = isinstance(self.positive, list | tuple)
            values = self.positive if is_list else [self.positive]
            are_values = all(isinstance(value, str | int | float) and str(value).strip() for value in values)
            expected = "a label's value, a list of them, or null"
            self._require("positive", are_values and len(values) > 0, expected)
            object.__setattr__(self, "positive", tuple(map(str, values)) if is_list else str(self.positive))
        is_pattern = self.time_format is None or "%" in str(self.time_format)
        self._require("time_format", is_pattern, "a strptime pattern, such as %Y%m%d%H, or null")
        try:
            "".encode(self.text_encoding)
        except (LookupError, TypeError, ValueError):
            self._require("text_encoding", False, "a text encoding's name, such as latin-1 or utf-16")

    @property
    def positives(self) -> tuple[str, ...]:
        """The label's values that count as 1, if they are named."""
        return (self.positive,) if isinstance(self.positive, str) else self.positive or ()


@dataclass(frozen=True)
class SideTableSettings:
    """One of `dataset.side_tables`."""

    #: A file, folder or glob.
    path: str | None = None
    #: The column to join by, in the log or another side table.
    key: str = ""
    #: Columns of this table to leave out.
    ignore: list[str] = field(default_factory=list)
    #: Its column names, if it has no header.
    columns: list[str] = field(default_factory=list)
    #: With `null`, the log's.
    separator: str | None = None
    #: With `null`, the log's.
    quote: str | None = None
    #: With `null`, the log's.
    escape: str | None = None
    #: With `null`, the log's.
    decimal: str | None = None
    #: With `null`, the log's.
    text_encoding: str | None = None

    def form(self, of_log: FileForm) -> FileForm:
        values = {key: getattr(self if getattr(self, key) else of_log, key) for key in TEXT_SETTINGS}
        return FileForm(**values)

    def checks(self) -> dict[str, tuple[bool, str]]:
        """For each key, whether it is right, and what it must be."""
        lists = {key: (_are_names(getattr(self, key)), "a list of names") for key in ("ignore", "columns")}
        path = (bool(self.path), "the table's file, folder or glob")
        return {"path": path, "key": _is_column(self.key), **lists}


@dataclass(frozen=True, kw_only=True)
class _EarlierRows:
    #: The column or columns that the earlier rows share.
    by: Any = field(default_factory=list)
    #: With `null`, `dataset.lag_seconds`.
    lag_seconds: float | None = None

    def __post_init__(self) -> None:
        self._listed("by")

    def _listed(self, key: str) -> None:
        if isinstance(names := getattr(self, key), str):
            object.__setattr__(self, key, [names])

    def checks(self) -> dict[str, tuple[bool, str]]:
        return {
            "by": (_are_names(self.by) and len(self.by) > 0, "a column, or a list of them"),
            "lag_seconds": _is_lag(self.lag_seconds),
        }


@dataclass(frozen=True, kw_only=True)
class HistorySettings(_EarlierRows):
    """One of `dataset.histories`."""

    #: The column whose ids are listed, which also attends to them.
    of: str = ""
    #: List only the rows where this label or column is above 0. Such a column is a feature only if a setting
    #: gives it a role.
    where: str | None = None
    #: Keep the newest so many. Events at one time are ordered by their ids' hashes.
    length: int = 50
    #: Tell the model how long ago each event was.
    ages: bool = True
    #: The labels that tell how each event ended. With `null` all do, but for a binary `where`.
    outcomes: list[str] | None = None

    def checks(self) -> dict[str, tuple[bool, str]]:
        return super().checks() | {
            "of": _is_column(self.of),
            "length": (1 <= self.length <= MAX_BAG_IDS, f"from 1 to {MAX_BAG_IDS}"),
            "outcomes": (_are_names(self.outcomes or []), "a list of labels, or null"),
        }


@dataclass(frozen=True, kw_only=True)
class RateSettings(_EarlierRows):
    """One of `dataset.rates`."""

    #: The labels to follow. `null` is all, and `[]` gives only the count.
    of: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._listed("of")

    def checks(self) -> dict[str, tuple[bool, str]]:
        is_right = self.of is None or _are_names(self.of)
        return super().checks() | {"of": (is_right, "a label, a list of them, or null")}


_ENTRIES = {"side_tables": SideTableSettings, "histories": HistorySettings, "rates": RateSettings}


@dataclass(frozen=True, kw_only=True)
class TableColumns(SettingsPart):
    """The columns whose tables are not a vocabulary of their own. Naming one here makes it a feature."""

    #: Columns to hash whatever `encoding` is.
    hashed: list[str] = field(default_factory=list)
    #: Hash a column into so many rows: `+dataset.hash_sizes.user_id=5000000`.
    hash_sizes: dict[str, int] = field(default_factory=dict)
    #: Columns whose ids get their rows during training, with no vocabulary.
    raw: list[str] = field(default_factory=list)
    #: Groups of columns that share a table, which is named after the first: `[[item,history]]`.
    shared_tables: list[list[str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_names("hashed", "raw")
        for name, rows in self.hash_sizes.items():
            is_size = 1 <= rows <= MAX_TABLE_ROWS
            require(f"dataset.hash_sizes.{name}", rows, is_size, f"from 1 to {MAX_TABLE_ROWS}")
        are_groups = all(_are_names(group) and len(group) >= 2 for group in self.shared_tables)
        self._require("shared_tables", are_groups, "groups of columns, such as [[item,history]]")


@dataclass(frozen=True, kw_only=True)
class ColumnSettings(TableColumns, FileForm):
    """All that the columns' roles are inferred from, beside their values."""

    #: The column to predict, which holds 0 or 1.
    label: str | None = None
    #: The least value of `label` that counts as 1.
    label_threshold: float | None = None
    #: [Several columns](ranking.md#labels) to predict, in place of `label`.
    labels: list[str] = field(default_factory=list)
    #: With `item`, this trains a [retriever](retrieval.md).
    user: str | None = None
    #: The column of the items to recommend.
    item: str | None = None
    #: Whether seen items may be recommended. With `null`, the log shows it.
    repeats: bool | None = None
    #: Columns of numbers.
    dense: list[str] = field(default_factory=list)
    #: Columns with one id in each row.
    categorical: list[str] = field(default_factory=list)
    #: Columns with a bag of ids in each row.
    lists: list[str] = field(default_factory=list)
    #: What joins the items of a list in text. If it is left out and no list holds `|`, the values show it.
    list_separator: str = "|"
    #: Pairs of a list and its ids' weights: `[[history,scores]]`. `[[history,history]]` reads items written
    #: `id:weight`.
    list_weights: list[list[str]] = field(default_factory=list)
    #: Columns of equally long lists of numbers, such as embeddings.
    vectors: list[str] = field(default_factory=list)
    #: Pairs of a list, oldest first, and the column that attends to it: `[[watch_seq,video_id]]`.
    sequences: list[list[str]] = field(default_factory=list)
    #: Columns to leave out.
    ignore: list[str] = field(default_factory=list)
    #: Leave out every column that no setting names.
    ignore_others: bool = False
    #: All column names, in order, for text files with no header.
    columns: list[str] = field(default_factory=list)
    #: A column with each row's weight, at least 0. It is a feature only if a setting gives it a role.
    weight: str | None = None
    #: A column of ids whose rows are ranked together, and a feature unless ignored. Empty, `NA` and the like
    #: are no group.
    group: str | None = None
    #: A column of timestamps, dates in text, or numbers since 1970. It is no feature.
    time: str | None = None
    #: `s`, `ms`, `us` or `ns`. `auto` goes by [the number's size](encoder.md#1-cells).
    time_unit: str = "auto"
    #: Which of the features `TIME_hour` and `TIME_weekday` to add, in UTC.
    time_features: list[str] = field(default_factory=lambda: ["hour", "weekday"])
    #: How long an event takes to [become known](ranking.md#what-a-row-sees) in serving. `null` is never.
    lag_seconds: float | None = None
    #: Tables to join to the log, by name.
    side_tables: dict[str, SideTableSettings] = field(default_factory=dict)
    #: Lists of a key's earlier events, by name.
    histories: dict[str, HistorySettings] = field(default_factory=dict)
    #: Running counts and label rates of a key's earlier rows, by name.
    rates: dict[str, RateSettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_roles()
        self._check_relations()

    @property
    def label_names(self) -> list[str]:
        return [*self.labels] if self.label is None else [self.label]

    @property
    def retrieves(self) -> bool:
        return self.user is not None or self.item is not None

    def _check_roles(self) -> None:
        self._require_names("labels", "vectors", "dense", "categorical", "lists", "ignore", "columns")
        are_pairs = all(_are_names(pair) and len(pair) == 2 for pair in self.list_weights)
        self._require("list_weights", are_pairs, "pairs of columns, such as [[history,scores]]")
        weighted = [ids for ids, _ in self.list_weights]
        self._require("list_weights", len(set(weighted)) == len(weighted), "one pair for each list")
        self._require("list_separator", self.list_separator != "", "at least one character")
        for key in ("label", "weight", "group", "time", "user", "item"):
            self._require(key, str(getattr(self, key)).strip() != "", "a column's name")
        for key in ("label", "label_threshold", "positive") if self.labels else ():
            self._require(key, getattr(self, key) is None, "left out with dataset.labels")
        self._require("label_threshold", math.isfinite(self.label_threshold or 0), "a finite number or null")
        self._require(
            "positive", None in (self.positive, self.label_threshold), "null with a label_threshold"
        )

    def _check_relations(self) -> None:
        are_pairs = all(_are_names(pair) and len(pair) == 2 for pair in self.sequences)
        self._require("sequences", are_pairs, "pairs of a list and a column, such as [[history,item]]")
        are_parts = _are_names(self.time_features) and {*self.time_features} <= {"hour", "weekday"}
        self._require("time_features", are_parts, "a list of any of hour, weekday")
        self._require_choice("time_unit", "auto", *TIME_UNITS)
        if self.time is None:
            for key in filter(self.is_set, ("time_format", "time_features", "histories", "rates")):
                raise ConfigError(f"dataset.{key} needs dataset.time, the column with each row's time")
        for key, kind in _ENTRIES.items():
            entries = {
                name: kind(**entry) if isinstance(entry, dict) else entry
                for name, entry in getattr(self, key).items()
            }
            object.__setattr__(self, key, entries)
            for name, entry in entries.items():
                self._require(key, name != "" and name == name.strip(), "named, with no space at either end")
                for part, check in entry.checks().items():
                    require(f"dataset.{key}.{name}.{part}", getattr(entry, part), *check)
        self._require("lag_seconds", *_is_lag(self.lag_seconds))
        for name, table in self.side_tables.items():
            try:
                table.form(self)
            except ConfigError as error:
                raise ConfigError(f"dataset.side_tables.{name}.{error}") from None
        if both := sorted(self.histories.keys() & self.rates.keys()):
            raise ConfigError(f"dataset.histories and dataset.rates both have {both[0]!r}; rename one")


def _is_column(name: object) -> tuple[bool, str]:
    return isinstance(name, str) and name.strip() != "", "a column's name"


def _is_lag(seconds: float | None) -> tuple[bool, str]:
    return 0 <= (seconds or 0) <= _MAX_LAG_SECONDS, f"from 0 to {_MAX_LAG_SECONDS}, or null"


def _are_names(names: object) -> bool:
    return isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
