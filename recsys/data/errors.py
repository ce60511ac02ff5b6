"""Failures that the user can put right, and doubts that they should hear of."""

import warnings

from recsys.errors import UserError


class DataError(UserError, ValueError):
    """Data that cannot be found, read or used. The message is one line."""

    def __init__(self, message: str) -> None:
        # Messages quote other libraries, which may use several lines.
        super().__init__(" ".join(message.splitlines()))


class BadValueError(DataError):
    """One unusable value. A reader turns `row`, counted from 0, into a place in the input."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(f"row {row + 1}: {cause}")
        self.row = row
        self.cause = cause

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.row, self.cause), {"args": self.args}


class DataWarning(UserWarning):
    """Rows that can be used, but probably do not mean to the model what they mean to the user."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)
