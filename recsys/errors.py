"""The failures that are not bugs, and how a setting is refused, from Python and the command line alike."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_IN_A_URL = r"""(?:(?!://)[^\s"'])"""  # Stopping at the next one keeps the search linear.
# A password may hold a slash. Over HTTP, a token may stand alone in the user's place.
_USER = re.compile(rf"(://(?=[^/\s:]*:(?!\d+/))|https?://(?=[^/\s]*@)){_IN_A_URL}*(?=@)", re.IGNORECASE)
_QUERY = re.compile(rf"(://{_IN_A_URL}*?\?)[\w-]+={_IN_A_URL}*")


class UserError(Exception):
    """One that the user can put right. The commands print its message alone, without a traceback."""

    def __str__(self) -> str:
        # A message quotes the value at fault, and a URL may have been given to any setting.
        return without_credentials(super().__str__())


class ConfigError(UserError, ValueError):
    """A setting that cannot be used. The message names its key."""


def without_credentials(text: str) -> str:
    """Those of the URLs in it."""
    return _QUERY.sub(r"\1***", _USER.sub(r"\1***", text))


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the import of code that needs one of the package's extras."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error.name} is not installed; install recsys with its extra [{extra}]"
        ) from error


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
