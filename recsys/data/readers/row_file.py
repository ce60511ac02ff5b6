"""What the readers of all file formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import pyarrow as pa

from recsys.data.errors import DataError
from recsys.data.schema import MAX_COLUMNS, Schema, listed

Piece = TypeVar("Piece")


class RowFile(ABC, Generic[Piece]):
    """An opened file, read in pieces of neighbouring rows, which any thread may parse.

    Attributes:
        names: The columns, as the file spells them.
        names_place: The file, and the line if one gives the names.
        typed: Whether columns have types of their own. Otherwise every value is text.
        positions: The columns to read, set by `locate`: their names in a schema, and places in `names`.
    """

    typed = False

    def __init__(self, path: Path, names: Sequence[str], names_line: int | None = None) -> None:
        self.path, self.names = path, names
        self.names_place = f"{path}, line {names_line}" if names_line else str(path)
        self.positions: dict[str, int] = {}
        if len(names) > MAX_COLUMNS:
            raise DataError(f"{self.names_place}: {len(names):,} columns; the limit is {MAX_COLUMNS:,}")

    def locate(self, schema: Schema, *, require_label: bool = True) -> None:
        try:
            self.positions = schema.find_columns(self.names)
        except DataError as error:
            raise DataError(f"{self.names_place}: {error}") from None
        if require_label and schema.label not in self.positions:
            raise DataError(
                f"{self.names_place}: no label column {schema.label!r}, which training needs; "
                f"the columns are {listed(self.names)}"
            )

    @abstractmethod
    def pieces(self) -> Iterator[Piece]: ...

    @abstractmethod
    def table(self, piece: Piece) -> pa.Table: ...

    @abstractmethod
    def place(self, piece: Piece, row: int) -> str:
        """File and line of a row of `table(piece)`, counted from 0."""
