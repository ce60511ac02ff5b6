"""Raw rows in the one form that fitting and encoding take, so that text is worked on once."""

import pyarrow as pa

from recsys.data.bags import read_bags
from recsys.data.columns import plain, read_ids, read_labels, read_numbers
from recsys.data.errors import BadValueError
from recsys.data.hashing import hash_text
from recsys.data.schema import Schema


def parse_rows(rows: pa.Table, schema: Schema) -> pa.Table:
    """Labels and numbers become float32, ids their uint64 hashes, and bags lists of those.

    `rows` has the schema's own column names. The label may be absent.
    """
    raw = {name: plain(column) for name, column in zip(rows.column_names, rows.columns, strict=True)}
    parsed = {}
    if schema.label in raw:
        parsed[schema.label] = read_labels(raw[schema.label], schema.label, schema.label_threshold)
    for name in schema.dense:
        try:
            parsed[name] = read_numbers(
                raw[name], name, whole=schema.criteo and raw[name].type == pa.string()
            )
        except BadValueError as error:
            remedy = "; if it holds ids, train with it in dataset.categorical or dataset.lists"
            raise BadValueError(error.row, error.cause + ("" if schema.criteo else remedy)) from None
    for name in schema.categorical:
        parsed[name] = hash_text(read_ids(raw[name], name))
    for name in schema.lists:
        weight_name = schema.list_weights.get(name)
        weights = None if weight_name is None else (raw[weight_name], weight_name)
        parsed[name], bag_weights = read_bags(raw[name], name, schema.list_separator, weights)
        if bag_weights is not None:
            parsed[weights_column(name)] = bag_weights
    return pa.table(parsed)


def weights_column(name: str) -> str:
    """Where parsed rows keep a list's weights. No raw column has this name, as those are trimmed."""
    return f" {name} weights"
