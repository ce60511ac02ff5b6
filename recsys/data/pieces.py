"""What the readers of all file formats have in common."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import pyarrow as pa


class Piece(Protocol):
    """Neighbouring rows of a file, which any thread may parse."""

    def table(self) -> pa.Table: ...

    def place(self, row: int) -> str:
        """File and line of a row of `table`, counted from 0."""


class RowFile(Protocol):
    """An opened file.

    Attributes:
        names: The columns, as the file spells them.
        names_place: The file, and the line if one gives the names.
        typed: Whether columns have types of their own. Otherwise every value is text.
    """

    names: Sequence[str]
    names_place: str
    typed: bool

    def pieces(self, positions: Mapping[str, int]) -> Iterator[Piece]:
        """The columns at `positions` in `names`, under the names that are its keys."""
