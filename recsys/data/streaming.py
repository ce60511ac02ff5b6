"""Rows to be scored, in their order and past the cache."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.batch import Batch
from recsys.data.errors import warn
from recsys.data.features.encoder import FeatureEncoder
from recsys.data.features.parsing import parse_rows, without_unused_label
from recsys.data.readers.reading import read_files, read_tables
from recsys.data.sources.files import find_files
from recsys.data.sources.memory import as_tables, is_path


def read_batches(
    rows: Any, encoder: FeatureEncoder, *, labels: bool, max_rows: int = 8192
) -> Iterator[Batch]:
    """Stream a file, folder or glob, or rows in memory. A table with no rows gives one empty batch.

    A bad value raises `DataError` with its file and line, or its row.

    Args:
        labels: Whether to read the label where the rows have it. Otherwise its column is ignored.
    """
    schema = encoder.schema

    def parse(table: pa.Table) -> pa.Table:
        return parse_rows(without_unused_label(table, schema, wanted=labels), schema)

    if is_path(rows):
        pieces = read_files(find_files(os.fspath(rows)), schema, parse, require_label=False)
    else:
        pieces = read_tables(as_tables(rows), schema, parse, max_rows)
    for index, parsed in enumerate(pieces):
        encoded = encoder.encode_parsed(parsed)
        for warning in encoder.unfamiliar_columns(encoded) if index == 0 else ():
            warn(f"{rows}: {warning}" if is_path(rows) else warning)
        for start in range(0, max(len(encoded), 1), max_rows):
            own = encoded.take(np.arange(start, min(start + max_rows, len(encoded))))
            yield encoder.layout.batch(own, labelled=schema.label in parsed.column_names)


def read_rows(path: str | os.PathLike[str], encoder: FeatureEncoder) -> Iterator[pa.Table]:
    """Stream a file, folder or glob in order, as tables that `encoder.encode` takes.

    The tables hold the encoder's columns under its names, and the label if the file has labels. Every value
    has been checked, and a bad one raises `DataError` with its file and line.
    """
    schema = encoder.schema

    def checked(rows: pa.Table) -> pa.Table:
        parse_rows(rows := without_unused_label(rows, schema), schema)
        return rows

    paths = find_files(os.fspath(path))
    for index, rows in enumerate(read_files(paths, schema, checked, require_label=False)):
        if index == 0:
            for warning in encoder.unfamiliar_columns(encoder.encode_parsed(parse_rows(rows, schema))):
                warn(f"{path}: {warning}")
        yield rows
