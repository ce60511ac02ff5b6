"""From a file of users to a file of recommendations."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from recsys.config.columns import FileForm
from recsys.config.commands import RecommendSettings
from recsys.data.arrays import plain
from recsys.data.errors import DataError, warn
from recsys.data.events.log import Ids, as_integers
from recsys.data.events.reading import read_id_columns
from recsys.data.readers.row_file import Findings
from recsys.data.schema import Schema
from recsys.data.sources.files import find_files
from recsys.display import progress_bar
from recsys.inference.results import check_output
from recsys.inference.retrieval.recommender import Recommender
from recsys.storage import write_output
from recsys.urls import locate

_DEFAULT_OUTPUT = Path("recommendations.parquet")
_FORM_KEYS = ("separator", "quote", "escape", "text_encoding")


def write_recommendations(model: Recommender, settings: RecommendSettings) -> tuple[Path, int, int]:
    """Returns the file's path, the number of users, and how many of them got popular items."""
    output = None if settings.output is None else locate(settings.output)
    if output is not None:
        check_output(output, ["user", "item", "score", "rank"], settings.users, settings.allowed)
    form = FileForm(**{key: getattr(settings, key) for key in _FORM_KEYS})
    sides = zip((settings.users, settings.allowed), model.columns, model.known_ids, strict=True)
    users, allowed = (
        None if path is None else _read_ids(find_files(path), Schema("", (), (column,), form=form), known)
        for path, column, known in sides
    )
    if users is not None and pa.types.is_integer(model.user_ids.type):
        users = as_integers(users)
    count, unknown = len(model.user_ids if users is None else users), 0

    def write(draft: Path) -> None:
        nonlocal unknown
        pieces = model.recommend_in_pieces(
            users, settings.k, exclude_seen=settings.exclude_seen, allowed=allowed
        )
        with progress_bar(desc="Recommending", total=count, unit=" users", unit_scale=True, delay=2) as bar:
            first = next(pieces)
            with draft.open("wb") as file, pa.parquet.ParquetWriter(file, first[0].schema) as writer:
                for table, done in chain([first], pieces):
                    writer.write_table(table)
                    unknown += table["score"].filter(table["rank"].to_numpy() == 1).null_count
                    bar.update(done)

    return write_output(output or _DEFAULT_OUTPUT, write, replace=output is not None), count, unknown


def _read_ids(paths: Sequence[Path], schema: Schema, known: Ids) -> pa.Array:
    """From the column of `schema`, or from a list with no header, which is told by its first id."""
    (column,) = schema.categorical
    try:
        return _read_column(paths, schema)
    except DataError as error:
        with suppress(DataError):
            ids = _read_column(paths, replace(schema, headerless_columns=(column,)))
            # pandas writes 0 above a column that has no name.
            if not paths[1:] and ids[0].as_py() != "0" and _is_an_id(ids[:1], known):
                return ids
        message = re.sub(r"to train on files with no header.*", "name it in a header line", str(error))
        raise DataError(re.sub(rf"(?<= )dataset\.(?={'|'.join(_FORM_KEYS)})", "", message)) from None


def _is_an_id(first: pa.Array, known: Ids) -> bool:
    """A known one, or one that differs from known ones only in its numbers."""
    word, *others = (
        re.sub(r"[\da-f-]{12,}|\d+", "0", text, flags=re.IGNORECASE)
        for text in (*first.to_pylist(), *known.text[:1000].to_pylist())
    )
    return word in others or bool(known.find(first, "")[0] >= 0)


def _read_column(paths: Sequence[Path], schema: Schema) -> pa.Array:
    findings = Findings()
    ids = pa.concat_arrays([plain(rows[1]) for rows in read_id_columns(paths, schema, findings)])
    for warning in findings.warnings.values():
        warn(warning)
    return ids
