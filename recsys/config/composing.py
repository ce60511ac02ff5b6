"""How values become settings: presets or an earlier run's, then those that the user names, all checked."""

import dataclasses
import io
import os
import re
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial, reduce
from importlib.resources import files
from pathlib import Path
from typing import Any, Self, TypeVar, get_args, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recsys.config.settings import AUTO, PRESET_GROUPS, TaskSettings, TrainerSettings, TrainSettings
from recsys.errors import ConfigError, describe_differences
from recsys.urls import StoreError, refuse_credentials

Settings = TypeVar("Settings")
# Nested dicts, in whose text OmegaConf resolves `${key}`.
Values = dict[str, Any]
FREE_ON_RESUME = (
    # Where the rows are found may change: the checkpoint knows them by their content.
    "dataset.*path",
    "dataset.name",
    "dataset.cache_dir",
    "dataset.allow_synthetic",
    "cluster.*",
    "device",
    "output_dir",
    "resume",
    "checkpoint.*",
    "tables.*sharding",
    "tables.cache_fraction",
    "optimizer.*lr",
    "optimizer.*weight_decay",
    "trainer.compile",
    "trainer.cuda_graph",
    "trainer.decay_fraction",
    "trainer.epochs",
    "trainer.max_grad_norm",
    "trainer.mlflow",
    "trainer.patience",
    "trainer.precision",
    "trainer.warmup_steps",
)
FIXED_BY_INIT = (
    *("model.*", "tables.*", "optimizer.name", "tasks.*.kind", "dataset.hash_sizes.*", "dataset.raw"),
    *("dataset.shared_tables", "dataset.user", "dataset.item"),
    *(f"dataset.{key}" for key in ("encoding", "min_count", "hashed", "hash_rows", "dense_buckets")),
)
FREE_ON_INIT = ("model.dropout", "tables.*sharding", "tables.cache_fraction", "tables.*scale_grad_by_freq")
_UNVALIDATED_EPOCHS = 2
_RETRIEVER_EPOCHS, _RETRIEVER_PATIENCE = 10, 3
_SETTLED_BY_THE_ROWS = (
    ("trainer", "batch_size"),
    *(("optimizer", key) for key in ("lr", "dense_lr", "weight_decay")),
)
# What runs did before these keys existed, where that is not today's default.
_BEFORE_THE_KEY: Values = {"trainer": {"patience": None, "decay_fraction": 0.0}, "dataset": {"grow": False}}


def instantiate(schema: type[Settings], values: Values) -> Settings:
    """Keys that `values` lacks have their defaults."""
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(merged(defaults_of(schema), values)), resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(explain(error)) from error
    return _typed(schema, resolved, "")


def assignable(schema: Any) -> type:
    """A twin of `schema` for Hydra, which can neither assign to a frozen class nor add to a typed dict."""
    members, defaults = [], defaults_of(schema)
    for field in fields(schema):
        kind: Any = dict[str, Any] if get_origin(field.type) is dict else field.type
        default: Any = partial(copy, defaults[field.name])
        if is_dataclass(kind):
            kind = default = assignable(kind)
        members.append((field.name, kind, dataclasses.field(default_factory=default)))
    return dataclasses.make_dataclass(schema.__name__, members)


def defaults_of(schema: Any) -> Values:
    values: Values = {}
    for field in fields(schema):
        if is_dataclass(field.type):
            values[field.name] = defaults_of(field.type)
        elif field.default_factory is not MISSING:
            values[field.name] = field.default_factory()
        else:
            values[field.name] = "???" if field.default is MISSING else field.default
    return values


def merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from leaves(inner, (*path, name))
    else:
        yield path, value


def as_literal(value: Any) -> Any:
    """A Python value as plain data, escaped so that OmegaConf takes no `${` in it for an interpolation."""
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, and a frame's columns.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: as_literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_literal(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
    return value


def config_text(settings: Any, data_source: str) -> str:
    return OmegaConf.to_yaml(as_literal({"data_source": data_source, **asdict(settings)}))


def read_config(path: Path) -> dict[str, Any]:
    """A run's settings, as they were written. Nothing is resolved, since the run may be someone else's."""
    try:
        loaded = OmegaConf.load(io.StringIO(path.read_text("utf-8")))
        stored = _substituted(r"(?<!\\)(\\*)\1\\\$\{", r"\1${", OmegaConf.to_container(loaded))
        del stored["data_source"]
    except StoreError:
        raise
    except Exception as error:  # OmegaConf passes on the errors of its YAML parser.
        raise ConfigError(f"{path} is damaged, or is not the config of a run") from error
    return stored


def unknown_key(key: str, schema: Any) -> ConfigError:
    """`schema` is that of the group in which the last part of `key` was sought."""
    name, known = key.rpartition(".")[2], [field.name for field in fields(schema)]
    hint = "--help lists the keys"
    if groups := [
        field.name for field in fields(schema) if name in getattr(field.type, "__dataclass_fields__", ())
    ]:
        hint = f"{name!r} belongs in the group {' or '.join(groups)}"
    elif close := get_close_matches(name, known, n=1):
        hint = f"did you mean {close[0]!r}?"
    return ConfigError(f"unknown key {key!r}; {hint}")


def explain(error: OmegaConfBaseException, group: str = "", key: str = "") -> str:
    """`key` is the setting at fault, should the error not know."""
    first_line, key = str(error).partition("\n")[0], error.full_key or key
    return f"{group}{key}: {first_line}" if key else first_line


def _typed(schema: Any, values: Any, group: str) -> Any:
    """Group by group, since OmegaConf cannot merge into a frozen class within another."""
    if not isinstance(values, dict):
        raise ConfigError(f"{group[:-1]} must be a group of settings, got {values!r}")
    types = {field.name: field.type for field in fields(schema)}
    checked, node = {}, OmegaConf.structured(schema)
    OmegaConf.set_readonly(node, False)
    for key, value in values.items():
        if key not in types:
            raise unknown_key(f"{group}{key}", schema)
        if key.endswith(("path", "_dir", "resume", "init_from", "address")):
            refuse_credentials(value)  # Used or not, it would be in a run's config.
        if is_dataclass(types[key]):
            checked[key] = _typed(types[key], value, f"{group}{key}.")
            continue
        if (
            get_origin(types[key]) is dict
            and is_dataclass(entry := get_args(types[key])[1])
            and isinstance(value, dict)
        ):
            # An entry's keys that have no default follow the group's own.
            shared = {name: values[name] for name, default in defaults_of(entry).items() if default == "???"}
            checked[key] = {
                str(name): _typed(entry, merged(shared, entry_values), f"{group}{key}.{name}.")
                for name, entry_values in value.items()
                if entry_values is not None  # Null drops an entry of a preset or of an earlier run.
            }
            continue
        try:
            # OmegaConf lets text with `${` stand for a list or a dict, so check the type without it.
            if (harmless := _substituted(r"\$\{", "$ {", value)) != value:
                node[key] = harmless
            node[key] = as_literal(value)
            checked[key] = OmegaConf.to_object(node[key]) if OmegaConf.is_config(node[key]) else node[key]
        except OmegaConfBaseException as error:
            raise ConfigError(explain(error, group, key)) from error
    return schema(**checked)


def _substituted(pattern: str, replacement: str, value: Any) -> Any:
    """In all the text that `value` holds."""
    if isinstance(value, dict):
        return {key: _substituted(pattern, replacement, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_substituted(pattern, replacement, item) for item in value]
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Request:
    """What a command line or a call of `fit` asks for.

    Attributes:
        fresh: All the values of a run from scratch.
        named: Those that the user gave. They alone replace an earlier run's.
        presets: The presets that the user chose, by group.
    """

    fresh: Values
    named: Values
    presets: Mapping[str, str]

    @classmethod
    def of(cls, keywords: Mapping[str, Any], implied: Mapping[str, str] | None = None) -> Self:
        """A group's `name` chooses its preset. One that is `implied` holds for a run from scratch only."""
        named, presets = as_literal(keywords), {}
        for group in PRESET_GROUPS:
            if isinstance(named.get(group), dict) and "name" in named[group]:
                presets[group] = named[group].pop("name")
        chosen = _defaults_list(read_conf("train")) | dict(implied or {}) | presets
        chosen |= _defaults_list(_preset("dataset", chosen["dataset"])) | presets
        # A data set's preset comes last, as it may also give settings of the other groups.
        found = (_preset(group, chosen[group]) for group in reversed(PRESET_GROUPS))
        base = reduce(merged, found, defaults_of(TrainSettings))
        base.pop("defaults", None)
        return cls(merged(base, named), named, presets)

    def folder(self, key: str) -> str | None:
        """`resume`, `init_from` or `output_dir`, which decide where the other settings come from."""
        values = OmegaConf.create(self.fresh, flags={"allow_objects": True})
        found = OmegaConf.select(values, key, throw_on_resolution_failure=False)
        return None if found in (None, "") else str(found)

    def from_scratch(self) -> TrainSettings:
        return instantiate(TrainSettings, self._with_an_end(self._with_a_retriever()))

    def _with_a_retriever(self) -> Values:
        """`fresh`, where `dataset.user` and `item` have changed the defaults."""
        found, named = dict(leaves(self.fresh)), dict(leaves(self.named))
        if found.get(("dataset", "user")) is None and found.get(("dataset", "item")) is None:
            return self.fresh
        values, usual = dict(self.fresh), _defaults_list(read_conf("train"))["model"]
        if found.get(("model", "name")) == usual and "model" not in self.presets:
            name = "two_tower" if found.get(("dataset", "time")) is None else "sasrec"
            values["model"] = merged(_preset("model", name)["model"], self.named.get("model", {}))
        if ("trainer", "patience") not in named and found.get(
            ("trainer", "patience")
        ) == TrainerSettings.patience:
            values = merged(values, {"trainer": {"patience": _RETRIEVER_PATIENCE}})
        return values

    def resuming(self, path: Path, stored: dict[str, Any], trained_with: dict[str, Any]) -> TrainSettings:
        """`stored` has what the last resume changed, and `trained_with` is the checkpoint's."""
        values = self._over(stored, self._fresh_values("resume", "output_dir"))
        # The command that began the run may be given again, and the run has settled what it left open.
        for group, key in _SETTLED_BY_THE_ROWS:
            if dict(leaves(self.named)).get((group, key)) == AUTO:
                values[group][key] = stored[group].get(key, AUTO)
        settings = instantiate(TrainSettings, values)
        if changes := _changes(trained_with, settings, fixed=("*",), free=FREE_ON_RESUME):
            raise ConfigError(
                f"cannot resume {path} with other settings: {changes}; leave them out, or begin a new run"
            )
        return settings

    def starting_from(self, path: Path, stored: dict[str, Any]) -> TrainSettings:
        # The earlier run's rows are never reused. A config file that gives init_from gives the new ones too.
        new_dataset = {} if "init_from" in self.named else self.fresh["dataset"]
        paths = {key: new_dataset.get(key) for key in stored["dataset"] if key.endswith("path")}
        values = self._over(
            stored, {"dataset": paths} | self._fresh_values("resume", "init_from", "output_dir")
        )
        settings = instantiate(TrainSettings, self._with_an_end(values))
        if changes := _changes(stored, settings, fixed=FIXED_BY_INIT, free=FREE_ON_INIT):
            raise ConfigError(
                f"init_from takes the model, optimizer and encoder of {path} as they are, but {changes}"
            )
        return settings

    def _fresh_values(self, *keys: str) -> Values:
        """For keys that a config file may give as well as the user."""
        return {key: self.fresh.get(key) for key in keys}

    def _over(self, stored: dict[str, Any], replaced: Values) -> Values:
        values = upgraded(stored) | {"cluster": self.fresh.get("cluster", {})}
        for group, name in self.presets.items():
            # Naming the kind that a run already has, such as optimizer=adam, does not reset its other keys.
            if values[group].get("name") != name:
                values[group] = self.fresh[group]
        return merged(merged(values, replaced), self.named)

    def _with_an_end(self, values: Values) -> Values:
        """Validation ends `epochs=auto`. Where it cannot, and the user did not ask for it, a number does."""
        found = dict(leaves(values))
        validates = found.get(("dataset", "valid_fraction")) != 0 or found.get(("dataset", "valid_path"))
        can_stop = validates and found.get(("trainer", "patience")) is not None
        if (
            can_stop
            or found.get(("trainer", "epochs")) != AUTO
            or ("trainer", "epochs") in dict(leaves(self.named))
        ):
            return values
        retrieves = found.get(("dataset", "user")) is not None
        return merged(
            values, {"trainer": {"epochs": _RETRIEVER_EPOCHS if retrieves else _UNVALIDATED_EPOCHS}}
        )


def presets_of(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (files("recsys.conf") / group).iterdir())


def read_conf(name: str) -> Any:
    return OmegaConf.to_container(
        OmegaConf.create((files("recsys.conf") / f"{name}.yaml").read_text("utf-8"))
    )


def _defaults_list(config: Values) -> dict[str, str]:
    """The preset of each group that a config chooses in Hydra's way."""
    entries = (entry for entry in config.get("defaults", ()) if isinstance(entry, dict))
    return {group.removeprefix("override /"): name for entry in entries for group, name in entry.items()}


def _preset(group: str, name: object) -> Values:
    if name not in presets_of(group):
        raise ConfigError(
            f"no config named {f'{group}/{name}'!r}; choose from {', '.join(presets_of(group))}"
        )
    values = read_conf(f"{group}/{name}")
    return values if group in values else {group: values}  # The first is Hydra's `@package _global_`.


def upgraded(stored: dict[str, Any]) -> Values:
    """A run's stored settings as today's values."""
    return merged(_BEFORE_THE_KEY, as_literal(stored))


def _changes(
    stored: dict[str, Any], settings: TrainSettings, *, fixed: tuple[str, ...], free: tuple[str, ...]
) -> str:
    usual = {("tasks", key): value for key, value in defaults_of(TaskSettings).items()}
    before = usual | dict(leaves(asdict(instantiate(TrainSettings, upgraded(stored)))))
    now = usual | dict(leaves(asdict(settings)))

    def matches(key: tuple[str, ...], patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(".".join(key), pattern) for pattern in patterns)

    def held(values: dict[tuple[str, ...], Any]) -> dict[str, Any]:
        return {
            # A table or task with no settings of its own follows those for all.
            ".".join(key): values.get(key, values.get((key[0], key[-1])))
            for key in before | now
            if matches(key, fixed) and not matches(key, free)
        }

    return describe_differences(held(before), held(now))
