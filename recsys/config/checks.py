"""How a setting is refused, in the same words from Python and from the command line."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from recsys.errors import ConfigError


def require(key: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise ConfigError(f"{key} must be {expected}, got {value!r}")


def require_positive(key: str, value: float | None) -> None:
    """Null passes, where the setting's type allows it."""
    require(key, value, value is None or 0 < value < math.inf, "a positive number")


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    require(key, value, value in choices, f"one of {', '.join(choices)}")


def describe_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Empty if `now` has all the values of `before`."""
    return ", ".join(
        f"{key} was {value!r} and is now {now.get(key)!r}"
        for key, value in before.items()
        if now.get(key) != value
    )
