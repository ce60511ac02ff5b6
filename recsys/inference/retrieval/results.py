"""From a file of users to a file of recommendations."""

from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from recsys.config.columns import FileForm
from recsys.config.commands import RecommendSettings
from recsys.data.arrays import plain
from recsys.data.errors import DataError, warn
from recsys.data.events.log import as_integers
from recsys.data.events.reading import read_id_columns
from recsys.data.readers.row_file import Findings
from recsys.data.schema import Schema
from recsys.data.sources.files import find_files
from recsys.display import progress_bar
from recsys.errors import ConfigError
from recsys.inference.results import check_output
from recsys.inference.retrieval.recommender import Recommender
from recsys.storage import write_output
from recsys.urls import locate

_DEFAULT_OUTPUT = Path("recommendations.parquet")


def write_recommendations(model: Recommender, settings: RecommendSettings) -> tuple[Path, int, int]:
    """Returns the file's path, the number of users, and how many of them got popular items."""
    output = None if settings.output is None else locate(settings.output)
    if output is not None:
        check_output(output, ["user", "item", "score", "rank"])
        inputs = (find_files(path) for path in (settings.users, settings.allowed) if path is not None)
        if output.exists() and any(output.samefile(path) for paths in inputs for path in paths):
            raise ConfigError(f"output {str(output)!r} is part of the input; name another file")
    form = FileForm(separator=settings.separator, text_encoding=settings.text_encoding)
    users, allowed = (
        None if path is None else _read_ids(path, column, form)
        for path, column in zip((settings.users, settings.allowed), model.columns, strict=True)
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


def _read_ids(location: str, column: str, form: FileForm) -> pa.Array:
    findings = Findings()
    try:
        pieces = read_id_columns(find_files(location), Schema("", (), (column,), form=form), findings)
        ids = pa.concat_arrays([plain(rows[1]) for rows in pieces])
    except DataError as error:
        raise DataError(str(error).replace("dataset.", "")) from None
    for warning in findings.warnings.values():
        warn(warning)
    return ids
