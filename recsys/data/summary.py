"""The schema as it is printed, with warnings about columns that will mislead a model."""

from collections.abc import Iterator, Sequence

import numpy as np

from recsys.data.encoder import FeatureEncoder
from recsys.data.profile import Profile

_GIVEAWAY_AUC = 0.99
_FEWEST_OF_A_CLASS = 10
_FEWEST_ROWS = 20


def summarize(profile: Profile, encoder: FeatureEncoder, warnings: Sequence[str]) -> str:
    lines = [("Column", "Role", "Distinct", "Missing", "Table"), *_describe(profile, encoder)]
    widths = [max(len(line[at]) for line in lines) for at in range(4)]
    table = [
        f"{name:<{widths[0]}}  {role:<{widths[1]}}  {distinct:>{widths[2]}}  {missing:>{widths[3]}}  {rows}"
        for name, role, distinct, missing, rows in lines
    ]
    notes = [f"warning: {warning}" for warning in (*warnings, *_warnings(profile))]
    return "\n".join(line.rstrip() for line in (*table, *notes))


def _describe(profile: Profile, encoder: FeatureEncoder) -> Iterator[tuple[str, str, str, str, str]]:
    schema = profile.schema
    rule = "" if schema.label_threshold is None else f" >= {schema.label_threshold:g}"
    yield _shown(schema.label), f"label{rule}, {profile.positives / profile.rows:.1%} positive", "", "", ""
    tables = {column: table for table in encoder.tables for column in table.columns}
    for name, column in profile.columns.items():
        role = "dense" if name in schema.dense else "categorical"
        if name in schema.lists:
            kind = "weighted list" if name in schema.list_weights else "list"
            role = f"{kind}, mean {column.values / profile.rows:.1f} ids"
        size = ""
        if table := tables.get(name):
            rows = f"{table.num_embeddings:,} {'hashed ' * (table.kind == 'hash')}row"
            size = f"{table.name}: {rows}{'s' * (table.num_embeddings != 1)}"
        distinct = f"{'' if column.is_exact else '~'}{column.distinct:,}"
        yield _shown(name), role, distinct, f"{column.missing / profile.rows:.1%}", size


def _shown(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _warnings(profile: Profile) -> Iterator[str]:
    schema, sample = profile.schema, profile.sample()
    labels = sample[schema.label].to_numpy() > 0
    remedy = "" if schema.criteo else "; leave it out with dataset.ignore"
    if profile.positives in (0, profile.rows):
        yield f"every label is {int(profile.positives > 0)}, so there is nothing to learn"
    for name, column in profile.columns.items():
        if column.values == 0:
            yield f"column {name!r} has no values{remedy}"
        elif name in schema.lists:
            if column.longest == 1:
                yield f"column {name!r} never holds two ids; check dataset.list_separator"
        elif name in schema.categorical and column.distinct >= max(0.97 * profile.rows, _FEWEST_ROWS):
            amounts = "" if schema.criteo else ", or name it in dataset.dense if it holds amounts"
            yield f"column {name!r} is unique per row, or nearly, so its ids teach nothing{remedy}{amounts}"
        elif _auc_alone(sample[name].to_numpy(), labels) >= _GIVEAWAY_AUC:
            yield f"column {name!r} gives the label away: alone it predicts it almost perfectly{remedy}"


def _auc_alone(values: np.ndarray, labels: np.ndarray) -> float:
    """How well one column ranks half of the rows: by its own order, or by its click rates in the others."""
    held_out = np.random.RandomState(0).rand(len(labels)) < 0.5
    if min(labels[held_out].sum(), (~labels[held_out]).sum()) < _FEWEST_OF_A_CLASS:
        return 0.5
    _, codes = np.unique(values, return_inverse=True)
    clicks, seen = np.bincount(codes, labels & ~held_out), np.bincount(codes, ~held_out)
    rates = (clicks + labels.mean()) / (seen + 1)
    by_rate = _auc(rates[codes[held_out]], labels[held_out])
    if values.dtype.kind != "f":
        return by_rate
    by_order = _auc(codes[held_out], labels[held_out])
    return max(by_rate, by_order, 1 - by_order)


def _auc(scores: np.ndarray, labels: np.ndarray) -> float:
    negatives, positives = np.sort(scores[~labels]), scores[labels]
    wins = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(wins.mean() / (2 * len(negatives)))
