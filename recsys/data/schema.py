"""The role of each column, and how to find the columns among a file's names."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from recsys.config.columns import MAX_BAG_IDS, TIME_UNITS, FileForm, SideTableSettings
from recsys.data.errors import DataError

BINARY = "binary"
FRACTIONS = (BINARY, "soft")
ALL_ROWS = ""  # The rate that has one key for every row. No setting can name another like it.
MAX_COLUMNS = 10_000
RECBOLE_TYPE = re.compile(r"(?<=.):(token|float)(_seq)?$")
_CRITEO_LONG_NAME = re.compile(r"^(?:(i)nteger|(c)ategorical)feature(?=\d+$)")


@dataclass(frozen=True)
class SideTable:
    """`columns` are those that it adds, without its key."""

    name: str
    key: str
    columns: tuple[str, ...]


class _Lagged:
    lag_seconds: float | None

    @property
    def lag(self) -> int | None:
        """In nanoseconds. With None, no event reaches a model once it is deployed."""
        return None if self.lag_seconds is None else round(Decimal(str(self.lag_seconds)) * TIME_UNITS["s"])


@dataclass(frozen=True)
class History(_Lagged):
    """One of `dataset.histories`, with the columns' own names."""

    name: str
    of: str
    by: tuple[str, ...]
    where: str | None
    length: int
    lag_seconds: float | None
    ages: bool
    outcomes: tuple[str, ...]

    def __post_init__(self) -> None:
        if not 1 <= self.length <= MAX_BAG_IDS:
            raise ValueError(f"the history {self.name} cannot have the length {self.length}")

    @property
    def extras(self) -> tuple[str, ...]:
        """The lists that run beside its ids."""
        return tuple(f"{self.name}_{part}" for part in ("age",) * self.ages + self.outcomes)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name, *self.extras)


@dataclass(frozen=True)
class Rate(_Lagged):
    """One of `dataset.rates`, with the columns' own names."""

    name: str
    by: tuple[str, ...]
    of: tuple[str, ...]
    lag_seconds: float | None

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"{self.name}_{part}" for part in ("count", *self.of))


@dataclass(frozen=True)
class Schema:
    """All that it takes to read rows as the training rows were read. It is stored with the encoder.

    Attributes:
        categorical: Columns with one id in each row.
        lists: Columns with a bag of ids in each row.
        list_weights: For a column of `lists`, the column that holds a weight for each of its ids.
            If that is the column itself, its items are `id:weight`.
        label_threshold: The least label that counts as 1. With None, labels are 0 or 1 already.
        headerless_columns: The columns, in order, of a text file that has no header.
        criteo: Whether Criteo's long column names are understood, and numbers in text must be whole.
        negatives: The other values of a label that has a `form.positive`, where they are known.
        padding: For a column of `lists` that is padded to one length, the id that fills it.
        id_rules: The version of the rules that bring ids into one spelling.
        labels: Those of `dataset.labels`, which may be empty in a row. `label` is then the first.
        weight: The column with each row's weight, and `group` the one whose rows are ranked together.
        keys: Columns with one id in each row, which are read but are no feature.
        vectors: The width of each column that holds a list of numbers.
        sequences: Pairs of one of `lists` and the one of `categorical` that attends to it.
        side_tables: In the order in which they are joined. Their columns are among the others here.
        weighted_rates: Whether rates count a row as often as it stands for, or once.
        weight_unit: The weight that rates count as one row.
    """

    label: str
    dense: tuple[str, ...]
    categorical: tuple[str, ...]
    lists: tuple[str, ...] = ()
    list_separator: str = "|"
    list_weights: dict[str, str] = field(default_factory=dict)
    label_threshold: float | None = None
    headerless_columns: tuple[str, ...] = ()
    criteo: bool = False
    form: FileForm = field(default_factory=FileForm)
    negatives: tuple[str, ...] = ()
    padding: dict[str, str] = field(default_factory=dict)
    id_rules: int = 2
    labels: tuple[str, ...] = ()
    label_kinds: tuple[str, ...] = ()
    weight: str | None = None
    group: str | None = None
    keys: tuple[str, ...] = ()
    time: str | None = None
    time_unit: str = "auto"
    time_features: tuple[str, ...] = ()
    vectors: dict[str, int] = field(default_factory=dict)
    sequences: tuple[tuple[str, str], ...] = ()
    side_tables: tuple[SideTable, ...] = ()
    histories: tuple[History, ...] = ()
    rates: tuple[Rate, ...] = ()
    weighted_rates: bool = True
    weight_unit: float = 1.0

    @cached_property
    def targets(self) -> dict[str, str]:
        """The kind of each label, be there one or several."""
        if self.labels:
            return dict(zip(self.labels, self.label_kinds, strict=True))
        return {self.label: BINARY} if self.label else {}

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The columns that the model learns from as they are."""
        return (*self.dense, *self.categorical, *self.lists, *self.list_weights.values(), *self.vectors)

    @cached_property
    def id_columns(self) -> tuple[str, ...]:
        """Those whose ids a table looks up, histories too."""
        return (*self.categorical, *self.lists, *(history.name for history in self.histories))

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a prediction needs."""
        keys = (
            *(table.key for table in self.side_tables),
            *(by for timeline in self.timelines for by in timeline.by),
        )
        return _distinct((*self.features, *keys, self.time), but=self.optional)

    @cached_property
    def optional(self) -> tuple[str, ...]:
        """Those that it may bring, in the place of what is stored."""
        side_columns = (name for table in self.side_tables for name in table.columns)
        return (*side_columns, *self.history_lists, *self.rate_values)

    @cached_property
    def outcomes(self) -> tuple[str, ...]:
        """The further columns that training and scoring need."""
        names = (*self.targets, self.weight, self.group, *(history.where for history in self.histories))
        return _distinct(names, but=(*self.inputs, *self.optional))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """All that are read."""
        return (*self.outcomes, *self.inputs, *self.optional)

    @cached_property
    def amounts(self) -> tuple[str, ...]:
        """The columns whose numbers may have a fraction."""
        labels = (name for name, kind in self.targets.items() if kind != BINARY)
        return _distinct((*self.dense, *labels, self.weight, *self.rate_values))

    @cached_property
    def number_lists(self) -> tuple[str, ...]:
        """The columns that hold lists of numbers."""
        return (
            *self.list_weights.values(),
            *self.vectors,
            *(name for history in self.histories for name in history.extras),
        )

    @cached_property
    def history_lists(self) -> tuple[str, ...]:
        return tuple(name for history in self.histories for name in history.columns)

    @cached_property
    def rate_values(self) -> tuple[str, ...]:
        return tuple(name for rate in self.rates for name in rate.columns)

    @cached_property
    def attended(self) -> tuple[tuple[str, str], ...]:
        """`sequences`, and the pairs that the histories make."""
        return (*self.sequences, *((history.name, history.of) for history in self.histories))

    @cached_property
    def rated_labels(self) -> tuple[str, ...]:
        return _distinct([label for rate in self.rates for label in rate.of])

    @cached_property
    def timelines(self) -> tuple[History | Rate, ...]:
        """All that is read from earlier rows. Rates are compared with those of `ALL_ROWS`."""
        lags = [rate.lag_seconds for rate in self.rates if rate.lag_seconds is not None]
        overall = Rate(ALL_ROWS, (), self.rated_labels, max(lags, default=None))
        return (*self.histories, *self.rates, *[overall] * bool(self.rates))

    @cached_property
    def lagged(self) -> tuple[History | Rate, ...]:
        """Those of `timelines` that serving will be fed events for."""
        return tuple(timeline for timeline in self.timelines if timeline.lag is not None)

    def of_side_table(self, table: SideTable, settings: SideTableSettings) -> "Schema":
        """For the table's own files, which have no label."""

        def of_table(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(name for name in names if name in table.columns)

        return Schema(
            "",
            of_table(self.dense),
            (table.key, *of_table((*self.categorical, *self.keys))),
            of_table(self.lists),
            self.list_separator,
            {name: self.list_weights[name] for name in of_table(self.list_weights)},
            headerless_columns=tuple(settings.columns),
            form=settings.form(self.form),
            padding={name: self.padding[name] for name in of_table(self.padding)},
            id_rules=self.id_rules,
            vectors={name: self.vectors[name] for name in of_table(self.vectors)},
        )

    def with_form(self, changes: Mapping[str, Any]) -> Self:
        """For files that were saved otherwise. A key that is None keeps its value."""
        form = replace(self.form, **{key: value for key, value in changes.items() if value is not None})
        negatives = self.negatives if form.positive == self.form.positive else ()
        return replace(self, form=form, negatives=negatives)

    def key(self, name: str) -> str:
        """Equal for names that mean the same column."""
        return _CRITEO_LONG_NAME.sub(r"\1\2", name_key(name)) if self.criteo else name_key(name)

    def select(self, rows: pa.Table) -> pa.Table:
        """This schema's columns among `rows`, under its names."""
        return pa.table({name: rows.column(at) for name, at in self.find_columns(rows.column_names).items()})

    def find_columns(self, names: Sequence[str]) -> dict[str, int]:
        """The position in `names` of each input, and of the other columns that are there."""
        wanted = self.columns
        spellings: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            spellings.setdefault(self.key(name), []).append(position)
        positions = {}
        for column in wanted:
            alike = spellings.get(self.key(column), [])
            matches = [at for at in alike if names[at].strip() == column] or [
                at for at in alike if names[at].strip() not in wanted
            ]
            if len(matches) > 1:
                raise DataError(f"column {column!r} appears more than once; rename or remove one")
            if matches:
                positions[column] = matches[0]
        if missing := [column for column in self.inputs if column not in positions]:
            subject = "column {} is" if len(missing) == 1 else "columns {} are"
            raise DataError(f"{subject.format(listed(missing))} missing")
        return positions


def _distinct(names: Iterable[str | None], *, but: Iterable[str] = ()) -> tuple[str, ...]:
    left_out = set(but)
    return tuple(name for name in dict.fromkeys(names) if name is not None and name not in left_out)


_COUNTS = tuple(f"I{number}" for number in range(1, 14))
_IDS = tuple(f"C{number}" for number in range(1, 27))
CRITEO = Schema("label", _COUNTS, _IDS, headerless_columns=("label", *_COUNTS, *_IDS), criteo=True)


def name_key(name: str) -> str:
    """`User ID`, `user_id`, `userId` and RecBole's `user_id:token` are one name."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", RECBOLE_TYPE.sub("", name)).casefold())


def find_column(name: str, columns: Sequence[str], setting: str) -> str:
    """The one of `columns` that `name`, given in `dataset.<setting>`, means."""
    matches = [name] if name in columns else [other for other in columns if name_key(other) == name_key(name)]
    if len(matches) != 1:
        raise DataError(f"dataset.{setting} names {name!r}, which is not one of {listed(columns)}")
    return matches[0]


def check_column_count(count: int, place: object) -> None:
    if count > MAX_COLUMNS:
        raise DataError(f"{place}: {count:,} columns; the limit is {MAX_COLUMNS:,}")


def natural_order(name: str) -> list[str]:
    """A sort key that puts `day_2` before `day_10`."""
    return [part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
