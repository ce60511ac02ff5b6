"""From nested plain values to typed settings, and to and from a run's config.yaml."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recsys.errors import ConfigError

Settings = TypeVar("Settings")
# Nested dicts, in whose text OmegaConf resolves `${key}`.
Values = dict[str, Any]


def instantiate(schema: type[Settings], values: Values) -> Settings:
    """Keys that `values` lacks have their defaults."""
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(_completed(schema, values)), resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(explain(error)) from error
    return _typed(schema, resolved, "")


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
        stored = _unescaped(OmegaConf.to_container(OmegaConf.load(path)))
        del stored["data_source"]
    except Exception as error:  # OmegaConf passes on the errors of its YAML parser.
        raise ConfigError(f"{path} is damaged, or is not the config of a run") from error
    return stored


def unknown_key(key: str, known: Collection[str]) -> ConfigError:
    close = get_close_matches(key.rpartition(".")[2], known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else "--help lists the keys"
    return ConfigError(f"unknown key {key!r}; {hint}")


def explain(error: OmegaConfBaseException, group: str = "") -> str:
    first_line = str(error).partition("\n")[0]
    return f"{group}{error.full_key}: {first_line}" if error.full_key else first_line


def _completed(schema: Any, values: Any) -> Any:
    if is_dataclass(schema) and isinstance(values, dict):
        values = defaults_of(schema) | values
        return values | {field.name: _completed(field.type, values[field.name]) for field in fields(schema)}
    if (entry := _entry_schema(schema)) and isinstance(values, dict):
        return {name: _completed(entry, inner) for name, inner in values.items()}
    return values


def _typed(schema: Any, values: Any, group: str) -> Any:
    """Group by group, since OmegaConf cannot merge into a frozen class within another."""
    if not isinstance(values, dict):
        raise ConfigError(f"{group[:-1]} must be a group of settings, got {values!r}")
    if entry := _entry_schema(schema):
        return {str(name): _typed(entry, inner, f"{group}{name}.") for name, inner in values.items()}
    types = {field.name: field.type for field in fields(schema)}
    checked, node = {}, OmegaConf.structured(schema)
    OmegaConf.set_readonly(node, False)
    for key, value in values.items():
        if key not in types:
            raise unknown_key(f"{group}{key}", types)
        if is_dataclass(types[key]) or _entry_schema(types[key]):
            checked[key] = _typed(types[key], value, f"{group}{key}.")
            continue
        try:
            node[key] = as_literal(value)
            checked[key] = OmegaConf.to_object(node[key]) if OmegaConf.is_config(node[key]) else node[key]
        except OmegaConfBaseException as error:
            raise ConfigError(explain(error, group)) from error
    return schema(**checked)


def _entry_schema(schema: Any) -> Any:
    """The class of the entries, if `schema` is a dict of groups."""
    return get_args(schema)[1] if get_origin(schema) is dict and is_dataclass(get_args(schema)[1]) else None


def _unescaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unescaped(item) for item in value]
    return re.sub(r"(?<!\\)(\\*)\1\\\$\{", r"\1${", value) if isinstance(value, str) else value
