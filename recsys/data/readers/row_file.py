"""What the readers of all file formats have in common."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar

import pyarrow as pa

from recsys.data.errors import DataError
from recsys.data.schema import Schema, check_column_count, listed
from recsys.data.sources.partitions import folder_values
from recsys.urls import Ranges, Url

Piece = TypeVar("Piece")
INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")


class Part(NamedTuple):
    """A stretch of a file that can be read without the rest: bytes of text, or row groups of Parquet.

    Attributes:
        first: The number of its first line or row. For text that takes a count, so only errors get it right.
    """

    start: int = 0
    stop: int | None = None
    first: int = 1


WHOLE = Part()


class EmptyFileError(DataError):
    """A file with nothing in it, which is passed over among others."""


@dataclass
class Findings:
    """What any thread notices while files are read.

    Attributes:
        names: The columns that the files have, whether or not they are read.
        warnings: The first of each kind.
    """

    names: dict[str, None] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)


class RowFile(ABC, Generic[Piece]):
    """An opened file, read in pieces of neighbouring rows, which any thread may parse.

    Attributes:
        names: The columns, as the file spells them.
        names_place: The file, and the line if one gives the names.
        typed: Whether columns have types of their own. Otherwise every value is text.
        positions: The columns to read, set by `locate`: their names in a schema, and places in `names`.
        is_scored: Whether each row is to get a prediction, which only its position ties to it.
    """

    typed = False

    def __init__(
        self, path: Path, names: Sequence[str], findings: Findings, names_line: int | None = None
    ) -> None:
        self.path, self.names, self.findings = path, list(names), findings
        self.names_place = f"{path}, line {names_line}" if names_line else str(path)
        check_column_count(len(names), self.names_place)
        findings.names.update(dict.fromkeys(names))

    def with_new_findings(self) -> Self:
        """A copy for reading one part. Its findings must be sent back, as that may be another process."""
        (file := copy.copy(self)).findings = Findings()
        return file

    def locate(
        self,
        schema: Schema,
        *,
        require_label: bool = True,
        elsewhere: Callable[[], Iterable[Collection[str]]] = tuple,
    ) -> None:
        """A column that the file lacks may come from a folder's name, or be empty if other files have it.

        Args:
            elsewhere: Gives the columns of each of the files that are read together.
        """
        folders = {schema.key(name): value for name, value in folder_values(self.path).items()}

        def lacking() -> list[str]:
            present = set(map(schema.key, self.names))
            return [name for name in schema.columns if schema.key(name) not in present]

        constants = {name: folders[schema.key(name)] for name in lacking() if schema.key(name) in folders}
        if set(lacking()) - {*constants, *(() if require_label else schema.outcomes)}:
            self.find_all_names()
            never_empty = (name for name in schema.outcomes if name not in schema.labels)
            others = {schema.key(name) for names in elsewhere() for name in names} - {
                *folders,
                *map(schema.key, (*never_empty, *schema.optional)),
            }
            for name in (name for name in lacking() if schema.key(name) in others):
                self._refuse_renamed(name, schema, elsewhere())
                constants[name] = None
                warning = f"column {name!r} is in other files, but not in {self.path}; it is empty there"
                self.findings.warnings.setdefault(f"no {name}", warning)
        try:
            found = schema.find_columns([*self.names, *constants])
        except DataError as error:
            raise DataError(f"{self.names_place}: {error}") from None
        if require_label and (absent := [name for name in schema.outcomes if name not in found]):
            raise DataError(
                f"{self.names_place}: no {'label ' * (absent[0] in schema.targets)}column {absent[0]!r}, "
                f"which training needs; the columns are {listed(self.names)}"
            )
        self.schema, self.constants = schema, constants
        self.is_scored = bool(schema.targets) and not require_label
        self.positions = {name: at for name, at in found.items() if name not in constants}
        if schema.inputs and not self.positions:
            raise DataError(f"{self.names_place}: none of {listed(schema.inputs)} is in the file itself")

    def _refuse_renamed(self, lacking: str, schema: Schema, files: Iterable[Collection[str]]) -> None:
        """A column may have been added or dropped. One that is only there in place of another was renamed."""
        keys = ({*map(schema.key, names)} for names in files)
        accompanying = {*map(schema.key, schema.outcomes)}.union(
            *(key for key in keys if schema.key(lacking) in key)
        )
        new = [name for name in self.names if schema.key(name) not in accompanying]
        if new := [name for name in new if not INDEX_NAME.fullmatch(name.strip())]:
            raise DataError(f"{self.names_place}: {renamed(lacking, new)}")

    def table(self, piece: Piece) -> pa.Table:
        """The located columns, under the schema's names."""
        columns = dict(zip(self.positions, self._columns(piece), strict=True))
        size = len(next(iter(columns.values())))
        constants = {
            name: pa.repeat(pa.scalar(value, pa.string()), size) for name, value in self.constants.items()
        }
        return pa.table(columns | constants)

    def find_all_names(self) -> None:
        """Complete `names`, in a format whose columns may first appear anywhere."""

    @abstractmethod
    def parts(self) -> Iterator[Part]:
        """They depend on the file alone. One that cannot be entered in the middle is a single part."""

    @abstractmethod
    def pieces(self, part: Part = WHOLE) -> Iterator[Piece]: ...

    @abstractmethod
    def place(self, piece: Piece, row: int) -> str:
        """File and line of a row of `table(piece)`, counted from 0."""

    @abstractmethod
    def _columns(self, piece: Piece) -> Sequence[pa.Array | pa.ChunkedArray]:
        """Those at `positions`."""


def open_input(path: Path, *, reads_ahead: bool = True) -> pa.NativeFile:
    if isinstance(path, Url):
        return pa.PythonFile(Ranges(path, reads_ahead=reads_ahead), mode="r")
    return pa.OSFile(str(path))


def renamed(lacking: str, new: Sequence[str]) -> str:
    return (
        f"column {lacking!r} is missing, and seems to be renamed, as the rows that have it lack "
        f"{listed(new)}; give it one name, or if these are different columns, add an empty {lacking!r}"
    )
