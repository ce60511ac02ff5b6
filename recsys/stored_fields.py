"""A stored class's fields as JSON, and JSON as typed values again."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin


class Fields:
    """The stored fields of a class, spelled out, so that changing the class changes no file's meaning.

    Args:
        required: Those that every file has.
        defaults: What the others mean in a file that lacks them.
    """

    def __init__(self, *required: str, **defaults: Any) -> None:
        self._names, self._defaults = (*required, *defaults), defaults

    def of(self, value: object) -> dict[str, Any]:
        return {name: getattr(value, name) for name in self._names}

    def read(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := [name for name in stored if name not in self._names]:
            raise ValueError(f"the field {unknown[0]!r} is from a newer recsys; upgrade it")
        return {name: {**self._defaults, **stored}[name] for name in self._names}


def conforming(kind: Any, value: Any) -> Any:
    """JSON's `value` as a `kind`: a dataclass, a container or plain types. Otherwise a `TypeError`."""
    if kind is Any:
        return value
    if value is not None and get_origin(kind) is UnionType and is_dataclass(get_args(kind)[0]):
        kind = get_args(kind)[0]
    if get_origin(kind) is dict:
        return {key: conforming(get_args(kind)[1], item) for key, item in conforming(dict, value).items()}
    if is_dataclass(kind) and isinstance(kind, type):
        # A subclass is told by the fields that it adds.
        kinds: Any = (kind, *kind.__subclasses__())
        kind = next((one for one in kinds if value.keys() <= one.__dataclass_fields__.keys()), kind)
        types = {field.name: field.type for field in fields(kind)}
        return kind(**{name: conforming(types.get(name, object), item) for name, item in value.items()})
    if get_origin(kind) is list:
        return [conforming(get_args(kind)[0], item) for item in conforming(list, value)]
    if get_origin(kind) is tuple:
        items, kinds = conforming(list | tuple, value), get_args(kind)
        return (
            tuple(map(conforming, kinds[:1] * len(items), items))
            if ... in kinds
            else tuple(conforming(*pair) for pair in zip(kinds, items, strict=True))
        )
    if not isinstance(value, kind | int if float in (kind, *get_args(kind)) else kind):
        raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {value!r:.60}")
    return value
