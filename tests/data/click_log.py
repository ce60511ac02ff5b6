"""A made-up click log with a column of each kind, and ways to save and compare it."""

import csv
import io
import json
import warnings

from recsys.data import DatasetConfig, Loader, prepare

LOG = [
    {
        "clicked": row % 3 % 2,
        "user_id": None if row % 7 == 0 else 9007199254740993 + row % 4,
        "city": ["Paris", "New York, NY", "Malmö", 'the "Bay"', "007"][row % 5],
        "price": None if row % 11 == 0 else row * 1.1 + 0.3,
        "views": row % 4 * 260,
        "tags": ["red", "big", "7"][: row % 4],
    }
    for row in range(40)
]


def as_csv(log=LOG, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerow(log[0])
    for row in log:
        writer.writerow("|".join(map(str, v)) if isinstance(v, list) else v for v in row.values())
    return text.getvalue()


def as_json_lines(log=LOG):
    return "".join(f"{json.dumps(row)}\n" for row in log)


def changed(row, **values):
    return [entry | values if at == row else entry for at, entry in enumerate(LOG)]


def custom(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    defaults = {"label": "clicked", "lists": ["tags"], "min_count": 1, "split": "ordered", "grow": False}
    return DatasetConfig(name="custom", path=str(path), **defaults | settings)


def whole(split):
    return next(Loader(split, len(split), shuffle=False).epoch(0))


def contents(batch):
    sparse = batch.sparse
    parts = (batch.dense, sparse.values, sparse.offsets, sparse.weights, batch.labels)
    return [None if part is None else part.tolist() for part in parts]


def shown(config):
    """What a run says of its columns: their table, and then a line for each warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        table = prepare(config).table
    return "\nwarning: ".join([table, *(str(warning.message) for warning in caught)])
