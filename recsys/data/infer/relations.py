"""The settings that relate columns to each other, as parts of a schema: time, side tables and histories."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from recsys.config.columns import ColumnSettings
from recsys.data.derive.columns import derived_columns
from recsys.data.errors import DataError
from recsys.data.schema import BINARY, History, Rate, Schema, SideTable, listed, name_key

# From a name and the setting that gives it to the column.
Find = Callable[[str, str], str]


def key_columns(config: ColumnSettings) -> Iterator[tuple[str, str]]:
    """Each setting that needs a column of single ids, be it a feature or not, and that column."""
    for setting in ("group", "user", "item"):
        if (column := getattr(config, setting)) is not None:
            yield setting, column
    for name, table in config.side_tables.items():
        yield f"side_tables.{name}.key", table.key
    for name, history in config.histories.items():
        yield from ((f"histories.{name}.by", by) for by in history.by)
    for name, rate in config.rates.items():
        yield from ((f"rates.{name}.by", by) for by in rate.by)


def other_columns(config: ColumnSettings) -> Iterator[tuple[str, str]]:
    """Likewise those that are a feature only if a setting says so, as they may follow from the labels."""
    named = {"weight": config.weight, "time": config.time}
    named |= {f"histories.{name}.where": history.where for name, history in config.histories.items()}
    return ((setting, name) for setting, name in named.items() if name is not None)


def table_columns(config: ColumnSettings) -> list[str]:
    """Those whose tables a setting tells of, which makes them features."""
    histories = set(map(name_key, config.histories))
    return [
        name
        for name in chain(config.hashed, config.raw, config.hash_sizes, *config.shared_tables)
        if name_key(name) not in histories
    ]


def named_columns(config: ColumnSettings) -> set[str]:
    """The `name_key` of each column that a setting asks for."""
    roles = (config.label_names, config.dense, config.categorical, config.lists, config.vectors)
    needed = [name for _, name in (*key_columns(config), *other_columns(config))]
    needed += [history.of for history in config.histories.values()]
    return set(
        map(name_key, chain(needed, table_columns(config), *roles, *config.list_weights, *config.sequences))
    )


def related(schema: Schema, config: ColumnSettings, find: Find) -> Schema:
    """`schema`, which has its labels, with all that `config` builds on its columns but for side tables."""

    def optional(name: str | None, setting: str) -> str | None:
        return None if name is None else find(name, setting)

    def columns(names: Sequence[str], setting: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(find(name, setting) for name in names))

    def labels(names: Sequence[str] | None, setting: str, but: str | None = None) -> tuple[str, ...]:
        found = (
            tuple(name for name in schema.targets if name != but)
            if names is None
            else columns(names, setting)
        )
        if others := [name for name in found if name not in schema.targets]:
            raise DataError(f"dataset.{setting} names {others[0]!r}, which is not a label")
        return found

    def lag(seconds: float | None) -> float | None:
        return config.lag_seconds if seconds is None else seconds

    histories, rates = [], []
    for name, history in sorted(config.histories.items()):
        at = f"histories.{name}"
        of, by, where = (
            find(history.of, f"{at}.of"),
            columns(history.by, f"{at}.by"),
            optional(history.where, f"{at}.where"),
        )
        told = where if schema.targets.get(where or "") == BINARY else None  # It is 1 in every event.
        outcomes = labels(history.outcomes, f"{at}.outcomes", told)
        histories.append(
            History(name, of, by, where, history.length, lag(history.lag_seconds), history.ages, outcomes)
        )
    for name, rate in sorted(config.rates.items()):
        at = f"rates.{name}"
        rates.append(
            Rate(name, columns(rate.by, f"{at}.by"), labels(rate.of, f"{at}.of"), lag(rate.lag_seconds))
        )
    return replace(
        schema,
        weight=optional(config.weight, "weight"),
        group=optional(config.group, "group"),
        time=optional(config.time, "time"),
        time_unit=config.time_unit,
        time_features=tuple(sorted(set(config.time_features))) if config.time else (),
        sequences=tuple(
            (find(name, "sequences"), find(query, "sequences")) for name, query in config.sequences
        ),
        histories=tuple(histories),
        rates=tuple(rates),
    )


def join_order(tables: Sequence[SideTable], log_columns: Sequence[str]) -> tuple[SideTable, ...]:
    """A table's key is among `log_columns`, or comes from a table that is joined before it."""
    ordered: list[SideTable] = []
    waiting = sorted(tables, key=lambda table: table.name)
    while waiting:
        known = {*log_columns, *(name for table in ordered for name in table.columns)}
        if not (ready := [table for table in waiting if table.key in known]):
            name, key = waiting[0].name, waiting[0].key
            raise DataError(
                f"dataset.side_tables.{name}.key names {key!r}, which is not one of {listed(log_columns)}"
            )
        ordered += ready
        waiting = [table for table in waiting if table not in ready]
    return tuple(ordered)


def check_relations(schema: Schema, read: Iterable[str], passed_over: Iterable[str]) -> None:
    """`read` are the files' columns that are used, and `passed_over` those that no setting names."""
    if schema.time in schema.targets:
        raise DataError(f"column {schema.time!r} is a label, so it cannot be dataset.time")
    sources: dict[str, str] = {}
    for table in schema.side_tables:
        if not table.columns:
            raise DataError(
                f"dataset.side_tables.{table.name} adds no column; remove it, or name its columns"
            )
        for name in table.columns:
            if sources.setdefault(name, table.name) != table.name:
                raise DataError(
                    f"column {name!r} is in the side tables {sources[name]} and {table.name}; rename one, or "
                    "name it in dataset.ignore"
                )
    for ids, weights in schema.list_weights.items():
        if sources.get(ids) != sources.get(weights):
            raise DataError(f"dataset.list_weights needs {ids!r} and {weights!r} in one table")
    attended = [name for name, _ in schema.sequences]
    for name in attended:
        if name in schema.list_weights or attended.count(name) > 1:
            raise DataError(f"dataset.sequences must name {name!r} once, and dataset.list_weights not at all")
    # Prediction would take a column with the name of a history or a rate for that.
    optional = {*map(name_key, (*schema.history_lists, *schema.rate_values))}
    taken = {*map(name_key, read), *({*map(name_key, passed_over)} & optional)}
    for name in (
        *(history.name for history in schema.histories),
        *(column.name for column in derived_columns(schema)),
    ):
        if name_key(name) in taken:
            raise DataError(
                f"two columns would be called {name!r}, and one of them is worked out from the others; "
                "rename the history or the rate, or if the file's column means the same, name it in "
                "dataset.ignore"
            )
        taken.add(name_key(name))


def overruled_relations(schema: Schema, config: ColumnSettings) -> dict[str, list[str]]:
    """By setting, what `config` asks for and a trained model's `schema` does otherwise."""
    known = {name_key(name): name for name in schema.columns}
    wanted = related(schema, config, lambda name, _: known.get(name_key(name), name))
    overruled = {
        "sequences": [pair[0] for pair in wanted.sequences if pair not in schema.sequences],
        "histories": [history.name for history in wanted.histories if history not in schema.histories],
        "rates": [rate.name for rate in wanted.rates if rate not in schema.rates],
    }
    keys = {table.name: name_key(table.key) for table in schema.side_tables}
    overruled["side_tables"] = [
        name for name, table in config.side_tables.items() if keys.get(name) != name_key(table.key)
    ]
    for setting in ("weight", "group", "time"):
        if getattr(wanted, setting) not in (None, getattr(schema, setting)):
            overruled[setting] = [getattr(wanted, setting)]
    if wanted.time is not None and wanted.time_features != schema.time_features:
        overruled["time_features"] = [wanted.time]
    return overruled
