"""Columns that tell a row's label, as outcomes do. A model that has one scores well until it is served."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from recsys.config.columns import ColumnSettings
from recsys.data.arrays import MISSING_HASH, Draw, bag_lengths, bag_values, is_placeholder, plain
from recsys.data.errors import DataError
from recsys.data.infer.guessing import names_ids
from recsys.data.infer.relations import named_columns
from recsys.data.schema import FRACTIONS, Schema, listed, name_key

_PERFECT_AUC = 0.99
_FEWEST_OF_A_CLASS = 20
_MOST_FLAG_VALUES = 8
# An outcome has values that come with so much of one class, and with at most `_STRAY_SHARE` of the other.
# The bar is higher for an amount, since the far end of any strong one is nearly pure.
_FLAG_SHARE, _AMOUNT_SHARE, _STRAY_SHARE = 0.6, 0.9, 0.01


def draw_classes(draw: Draw, label: str, kind: str) -> list[pa.Table]:
    """Rows with a high label, and rows with a low one. They are drawn apart, since one class may be rare."""

    def where(test: Callable[..., np.ndarray], *limit: float) -> pa.Table:
        return draw(lambda rows: test(rows[label].to_numpy(), *limit))

    known = np.empty(0) if kind in FRACTIONS else where(np.isfinite)[label].to_numpy()
    middle = np.median(known) if len(known) else 0.5
    if len(high := where(np.greater, middle)) >= _FEWEST_OF_A_CLASS:
        return [high, where(np.less_equal, middle)]
    return [where(np.greater_equal, middle), where(np.less, middle)]  # Most ratings may be the highest one.


def check_leakage(
    drawn: Mapping[str, Sequence[pa.Table]], schema: Schema, config: ColumnSettings, *, may_refuse: bool
) -> list[str]:
    """Refuse those that a new model would take unasked. Return a warning for each other that is perfect.

    Args:
        drawn: For each label, what `draw_classes` gives.
    """
    named = named_columns(config)
    refused: dict[str, str] = {}
    warnings: dict[str, str] = {}
    for label, samples in drawn.items():
        if min(map(len, samples)) < _FEWEST_OF_A_CLASS:
            continue
        rows = pa.concat_tables(samples)
        classes = np.arange(len(rows)) < len(samples[0])
        for name in (*schema.dense, *schema.categorical, *schema.lists):
            can_refuse = may_refuse and name_key(name) not in named
            for clue, found in _clues(rows, name, schema):
                # That each item has a rate of its own is no leak. That it has an id only after a click is.
                is_named_id = names_ids(name) and not name_key(name).endswith("code")
                are_ids = found.dtype == np.uint64 and (name in schema.lists or is_named_id)
                if can_refuse and _is_an_outcome(_is_no_id(found) if are_ids else found, classes):
                    refused.setdefault(name, label)
                elif any(_auc(scores, classes) >= _PERFECT_AUC for scores in _scores(found, classes)):
                    which = f"the label {label!r}" if schema.labels else "the label"
                    remedy = "" if schema.criteo else "; unless serving knows it, name it in dataset.ignore"
                    text = f"column {name!r} gives {which} away: {clue} predicts it almost perfectly{remedy}"
                    warnings.setdefault(name, text)
    if refused:
        roles = [
            role for role in ("dense", "categorical", "lists") if refused.keys() & {*getattr(schema, role)}
        ]
        subject = "column {} gives" if len(refused) == 1 else "columns {} give"
        raise DataError(
            f"{subject.format(listed([*refused]))} the label {listed(sorted({*refused.values()}))} away, as "
            "an outcome does; name a column in dataset.ignore unless it is known when a row is scored, and "
            f"otherwise in {' or '.join(f'dataset.{role}' for role in roles)}"
        )
    return [*warnings.values()]


def _clues(rows: pa.Table, name: str, schema: Schema) -> Iterator[tuple[str, np.ndarray]]:
    if name in schema.lists:
        yield from _list_clues(rows, name, schema.categorical)
    else:
        yield "alone it", rows[name].to_numpy()


def _list_clues(rows: pa.Table, name: str, singles: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """What about a list may tell the label, as when a history was made after its row's outcome."""
    bags = plain(rows[name])
    lengths, items = bag_lengths(bags), np.append(bag_values(bags), MISSING_HASH)
    ends = lengths.cumsum()
    first, last = (items[np.where(lengths > 0, at, -1)] for at in (ends - lengths, ends - 1))
    yield from {"its length": lengths.astype(np.float32), "its first id": first, "its last id": last}.items()
    owners, known = np.repeat(np.arange(len(lengths)), lengths), np.unique(np.concatenate([first, last]))
    for other in singles:
        ids = rows[other].to_numpy()
        if np.isin(ids[ids != MISSING_HASH], known).any():
            holds = np.bincount(owners[items[:-1] == ids[owners]], minlength=len(ids)) > 0
            for verb, clue in (("ends in", last == ids), ("starts with", first == ids), ("holds", holds)):
                yield f"whether it {verb} the row's own {other!r}", clue


def _is_no_id(hashes: np.ndarray) -> np.ndarray:
    """Among many ids, the most common one may stand for none, as 0 or -1 does."""
    ids, counts = np.unique(hashes, return_counts=True)
    return is_placeholder(hashes) | ((hashes == ids[counts.argmax()]) & (len(ids) > _MOST_FLAG_VALUES))


def _scores(values: np.ndarray, classes: np.ndarray) -> list[np.ndarray]:
    """Ways to rank rows by one column: by each value's rate in the rows' other half, and by its order."""
    codes = np.unique(values, return_inverse=True)[1]
    halves = np.random.RandomState(0).randint(2, size=len(codes))
    cells, size = 2 * codes + halves, 2 * codes.max() + 2
    rates = (np.bincount(cells, classes, size) + classes.mean()) / (np.bincount(cells, None, size) + 1)
    return [rates[cells ^ 1], *((codes, -codes) if values.dtype.kind == "f" else ())]


def _is_an_outcome(values: np.ndarray, classes: np.ndarray) -> bool:
    """Of many values that have no order, only the two most common count."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_flag = len(counts) <= _MOST_FLAG_VALUES
    if values.dtype.kind == "f" and any(
        _separates(scores, classes, _AMOUNT_SHARE) for scores in (codes, -codes)
    ):
        return True
    common = np.argsort(-counts, kind="stable")[: None if is_flag else 2]
    flags = np.where(np.isin(codes, common), codes + 1, 0)
    rates = np.bincount(flags, classes) / np.maximum(np.bincount(flags), 1)
    return _separates(rates[flags], classes, _FLAG_SHARE)


def _separates(scores: np.ndarray, classes: np.ndarray, share: float) -> bool:
    for of_class, others in ((scores[classes], scores[~classes]), (-scores[~classes], -scores[classes])):
        # Less two, so that a few rows, among which no stray turns up by luck, are not enough.
        strays = int(_STRAY_SHARE * len(others)) - 2
        if strays >= 0 and (of_class > np.sort(others)[-1 - strays]).mean() >= share:
            return True
    return _auc(scores, classes) >= _PERFECT_AUC


def _auc(scores: np.ndarray, classes: np.ndarray) -> float:
    negatives, positives = np.sort(scores[~classes]), np.sort(scores[classes])
    wins = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(wins.mean() / (2 * len(negatives)))
