"""Which rows to train on, and how to split and encode them."""

import math
from dataclasses import MISSING, dataclass, field
from string import punctuation
from typing import Any

from recsys.errors import ConfigError, require

SPLIT_SETTINGS = ("seed", "split", "valid_fraction", "test_fraction")
ENCODING_SETTINGS = ("encoding", "min_count", "hashed", "hash_rows", "dense_buckets", "shared_tables")
COLUMN_SETTINGS = (
    "label",
    "label_threshold",
    "dense",
    "categorical",
    "lists",
    "list_separator",
    "list_weights",
    "ignore",
    "columns",
)
RANKING_SETTINGS = (
    *("labels", "weight", "group", "ignore_others", "time", "time_features", "vectors"),
    *("sequences", "side_tables", "histories", "rates", "lag_seconds"),
)
TEXT_SETTINGS = ("separator", "quote", "escape", "decimal", "text_encoding")
FORM_SETTINGS = (*TEXT_SETTINGS, "positive", "time_format")
MAX_TABLE_ROWS = 2**31 - 1  # Rows are cached as int32.
MAX_BAG_IDS = 65_536
NO_GROUP = -(2**63)  # In a batch, the group of a row whose `dataset.group` is empty.
TIME_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}  # In nanoseconds.

_MAX_LAG_SECONDS = 10**9
_CHOICES = {
    "name": ("criteo_small", "criteo_kaggle", "criteo_1tb", "custom", "kuairand", "synthetic"),
    "split": ("auto", "random", "ordered", "time"),
    "time_unit": ("auto", *TIME_UNITS),
    "encoding": ("vocabulary", "hash"),
}


@dataclass(frozen=True, kw_only=True)
class FileForm:
    """How a file was saved. Prediction takes these settings too, without the `dataset.`."""

    separator: str | None = None
    quote: str = '"'
    escape: str = "none"
    decimal: str = "point"
    text_encoding: str = "utf-8"
    positive: Any = None  # One value or several: text, or from then on a tuple of text.
    time_format: str | None = None

    def __post_init__(self) -> None:
        is_mark = isinstance(self.quote, str) and len(self.quote) == 1 and self.quote in punctuation
        self._require("quote", is_mark or self.quote == "none", "one punctuation mark, or none")
        self._require("escape", self.escape in ("none", "backslash"), "one of none, backslash")
        self._require("decimal", self.decimal in ("point", "comma"), "one of point, comma")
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

    def _require(self, key: str, holds: bool, expected: str) -> None:
        require(key, getattr(self, key), holds, expected)


@dataclass(frozen=True)
class SideTableSettings:
    """One of `dataset.side_tables`. A key of its files' form that is None has the log's value."""

    path: str | None = None
    key: str = ""
    ignore: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    separator: str | None = None
    quote: str | None = None
    escape: str | None = None
    decimal: str | None = None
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
    by: Any = field(default_factory=list)  # A column or a list of them, and a list from then on.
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

    of: str = ""
    where: str | None = None
    length: int = 50
    ages: bool = True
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

    of: Any = None  # As `by`, or null.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._listed("of")

    def checks(self) -> dict[str, tuple[bool, str]]:
        is_right = self.of is None or _are_names(self.of)
        return super().checks() | {"of": (is_right, "a label, a list of them, or null")}


_ENTRIES = {"side_tables": SideTableSettings, "histories": HistorySettings, "rates": RateSettings}


@dataclass(frozen=True)
class DatasetSettings(FileForm):
    """The `dataset.*` settings, which docs/data.md describes."""

    name: str = "criteo_small"
    path: str | None = None
    valid_path: str | None = None
    test_path: str | None = None
    allow_synthetic: bool = True
    synthetic_rows: int = 100_000
    cache_dir: str | None = None

    label: str | None = None
    label_threshold: float | None = None
    dense: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    list_separator: str = "|"
    list_weights: list[list[str]] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)

    seed: int = 0
    split: str = "auto"
    valid_fraction: float = 0.1
    test_fraction: float = 0.1

    encoding: str = "vocabulary"
    min_count: int = 2
    hashed: list[str] = field(default_factory=list)
    hash_rows: int = 100_000
    dense_buckets: int = 16
    shared_tables: list[list[str]] = field(default_factory=list)

    test_first: bool = False
    ignore_others: bool = False
    raw: list[str] = field(default_factory=list)
    grow: bool = True
    forget_after: int | None = None

    labels: list[str] = field(default_factory=list)
    weight: str | None = None
    group: str | None = None
    negative_rate: float = 1.0
    time: str | None = None
    time_unit: str = "auto"
    lag_seconds: float | None = None
    time_features: list[str] = field(default_factory=lambda: ["hour", "weekday"])
    vectors: list[str] = field(default_factory=list)
    sequences: list[list[str]] = field(default_factory=list)
    hash_sizes: dict[str, int] = field(default_factory=dict)
    side_tables: dict[str, SideTableSettings] = field(default_factory=dict)
    histories: dict[str, HistorySettings] = field(default_factory=dict)
    rates: dict[str, RateSettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, choices in _CHOICES.items():
            self._require(key, getattr(self, key) in choices, f"one of {', '.join(choices)}")
        for key in ("path", "valid_path", "test_path", "cache_dir"):
            self._require(key, getattr(self, key) != "", "a path or null")
        for key in ("synthetic_rows", "min_count"):
            self._require(key, getattr(self, key) >= 1, "at least 1")
        for key in ("valid_fraction", "test_fraction"):
            self._require(key, 0 <= getattr(self, key) < 1, "at least 0 and below 1")
        self._require("negative_rate", 0 < self.negative_rate <= 1, "above 0 and at most 1")
        self._require(
            "test_first", self.split == "ordered" or not self.test_first, f"false with split={self.split}"
        )
        self._require("seed", self.seed >= 0, "at least 0")
        sizes = {f"hash_sizes.{name}": rows for name, rows in self.hash_sizes.items()}
        for key, rows in {"hash_rows": self.hash_rows, **sizes}.items():
            require(f"dataset.{key}", rows, 1 <= rows <= MAX_TABLE_ROWS, f"from 1 to {MAX_TABLE_ROWS}")
        self._require("dense_buckets", self.dense_buckets == 0 or self.dense_buckets >= 2, "0, or at least 2")
        if (
            self.valid_path is None
            and self.test_path is None
            and self.valid_fraction + self.test_fraction >= 1
        ):
            raise ConfigError(
                "dataset.valid_fraction and dataset.test_fraction must add up to less than 1, "
                f"got {self.valid_fraction} and {self.test_fraction}"
            )
        if self.name == "synthetic":
            for key in ("path", "valid_path", "test_path"):
                self._require(key, getattr(self, key) is None, "null with dataset=synthetic")
            self._require("allow_synthetic", self.allow_synthetic, "true with dataset=synthetic")
        for key in ("valid_path", "test_path"):
            if getattr(self, key) is not None and self.path is None:
                raise ConfigError(f"dataset.{key} needs dataset.path, the file to train on")
        if self.is_custom and self.path is None:
            raise ConfigError("dataset.path must name the file, folder, glob or hub dataset to train on")
        if self.forget_after is not None:
            self._require("forget_after", self.forget_after >= 1, "at least 1, or null")
            self._require("forget_after", self.grow, "null unless dataset.grow is true")
        self._check_columns()
        self._check_relations()

    @property
    def is_custom(self) -> bool:
        """Whether the settings say what the columns are. Otherwise they are Criteo's."""
        return self.name in ("custom", "kuairand")

    @property
    def label_names(self) -> list[str]:
        return [*self.labels] if self.label is None else [self.label]

    def is_set(self, key: str) -> bool:
        declared, value = self.__dataclass_fields__[key], getattr(self, key)
        default = declared.default if declared.default_factory is MISSING else declared.default_factory()
        return (list(value) if isinstance(value, tuple) else value) != default

    def _check_columns(self) -> None:
        for key in (
            "labels",
            "vectors",
            "dense",
            "categorical",
            "lists",
            "ignore",
            "columns",
            "hashed",
            "raw",
        ):
            self._require(key, _are_names(getattr(self, key)), "a list of column names, such as [age,price]")
        are_pairs = all(_are_names(pair) and len(pair) == 2 for pair in self.list_weights)
        self._require("list_weights", are_pairs, "pairs of columns, such as [[history,scores]]")
        weighted = [ids for ids, _ in self.list_weights]
        self._require("list_weights", len(set(weighted)) == len(weighted), "one pair for each list")
        are_groups = all(_are_names(group) and len(group) >= 2 for group in self.shared_tables)
        self._require("shared_tables", are_groups, "groups of columns, such as [[item,history]]")
        self._require("list_separator", self.list_separator != "", "at least one character")
        for key in ("label", "weight", "group", "time"):
            self._require(key, str(getattr(self, key)).strip() != "", "a column's name")
        for key in ("label", "label_threshold", "positive") if self.labels else ():
            self._require(key, getattr(self, key) is None, "left out with dataset.labels")
        self._require("label_threshold", math.isfinite(self.label_threshold or 0), "a finite number or null")
        self._require(
            "positive", None in (self.positive, self.label_threshold), "null with a label_threshold"
        )
        if not self.is_custom:
            for key in filter(self.is_set, COLUMN_SETTINGS + RANKING_SETTINGS):
                self._require(key, False, f"left out with dataset={self.name}; it is for dataset=custom")

    def _check_relations(self) -> None:
        are_pairs = all(_are_names(pair) and len(pair) == 2 for pair in self.sequences)
        self._require("sequences", are_pairs, "pairs of a list and a column, such as [[history,item]]")
        are_parts = _are_names(self.time_features) and {*self.time_features} <= {"hour", "weekday"}
        self._require("time_features", are_parts, "a list of any of hour, weekday")
        if self.time is None:
            self._require("split", self.split != "time", "random or ordered, unless dataset.time is given")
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

    def _require(self, key: str, holds: bool, expected: str) -> None:
        require(f"dataset.{key}", getattr(self, key), holds, expected)


def _is_column(name: object) -> tuple[bool, str]:
    return isinstance(name, str) and name.strip() != "", "a column's name"


def _is_lag(seconds: float | None) -> tuple[bool, str]:
    return 0 <= (seconds or 0) <= _MAX_LAG_SECONDS, f"from 0 to {_MAX_LAG_SECONDS}, or null"


def _are_names(names: object) -> bool:
    return isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
