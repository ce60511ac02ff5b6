"""600 made-up rows, in which `y` mostly says whether `item` is odd, and the ways to save them."""

import csv
import io
import random
import warnings

import pyarrow as pa
import pyarrow.parquet

from recsys.data import DatasetConfig, DataWarning, prepare
from tests.data.click_log import contents, whole


def _rows(draw):
    for _ in range(600):
        item = draw.randrange(20)
        y = item % 2 if draw.random() < 0.85 else 1 - item % 2
        yield {"y": y, "item": item, "user": f"u{draw.randrange(30)}", "price": draw.randrange(4000) / 8}


ROWS = list(_rows(random.Random(0)))


def edited(rows=ROWS, **columns):
    """Each of `columns` makes a value from a row's number and the row."""
    return [row | {name: make(at, row) for name, make in columns.items()} for at, row in enumerate(rows)]


def as_csv(rows=ROWS, **dialect):
    writer = csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect)
    writer.writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def joined(rows, separator):
    """With no quotes at all."""
    return "".join(separator.join(map(str, row)) + "\n" for row in [rows[0], *(r.values() for r in rows)])


def as_parquet(rows=ROWS, **options):
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    pa.parquet.write_table(table, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def saved(path, content):
    """A file, or a folder of a dict of them."""
    if isinstance(content, dict):
        for name, part in content.items():
            saved(path / name, part)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def prepared(path, content=None, *, encoder=None, add_counts=False, **settings):
    path = path if content is None else saved(path, content)
    config = DatasetConfig(name="custom", path=str(path), **{"label": "y"} | settings)
    return prepare(config, encoder=encoder, add_counts=add_counts)


def seen_by_model(data):
    """Where this is equal, so are a run's weights and metrics."""
    tables = [(table.name, table.num_embeddings) for table in data.encoder.tables]
    return tables, [contents(whole(split)) for split in (data.train, data.valid, data.test)]


def with_warnings(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        result = work()
    return result, [str(warning.message) for warning in caught if warning.category is DataWarning]
