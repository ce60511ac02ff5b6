"""Small models with a lag, each trained once in a session."""

import warnings
from functools import cache
from unittest import mock

import numpy as np
import pyarrow as pa

import recsys
from recsys.data.derive.seen_rows import Overlap

ITEMS = {"item": list("abcxyz"), "brand": ["b1", "b2"] * 3, "price": [1.0, 2, 3, 4, 5, 6]}
START = 1_700_000_000


def event(item, at, user="u7", clicked=1):
    return {"user": user, "item": item, "at": at, "clicked": clicked}


def fit(rows, folder, **keys):
    with mock.patch("recsys.api.fitting.write_summary_plot"), warnings.catch_warnings(action="ignore"):
        options = {"trainer": {"epochs": 1}, "device": "cpu", "verbose": False}
        return recsys.fit(pa.Table.from_pylist(rows), output_dir=folder, **options, **keys).path


@cache
def counter(base, *later):
    """Its log ends at 5 s, and has nothing of u7, but for the `later` events: item, time and user."""
    rows = [event("abcxyz"[n % 6], n / 40, f"u{n % 5}", int(n % 7 < 3)) for n in range(201)]
    dataset = {
        "time": "at",
        "lag_seconds": 0,
        "side_tables": {"items": {"path": pa.table(ITEMS), "key": "item"}},
        "histories": {"seen": {"of": "item", "by": "user", "length": 2, "outcomes": []}},
        "rates": {"shown": {"by": "user", "of": []}},
    }
    rows += [event(*each) for each in later]
    return fit(rows, base / f"counter{len(later)}", label="clicked", dataset=dataset)


def feed(count, seed, start):
    """Some share a second, and some lack a user or a label. Item 11 is in no side table."""
    draw = np.random.default_rng(seed)
    return [
        {
            "user": None if draw.random() < 0.05 else f"u{draw.integers(8)}",
            "item": int(draw.integers(12)),
            "at": start + 20 * (n // 2),
            "page": f"p{seed}-{n}",
            "click": int(draw.integers(2)),
            "ms": None if draw.random() < 0.1 else float(draw.integers(9000)),
            "bought": int(draw.integers(2)),
            "weight": float(draw.choice([0.5, 1, 3])),
        }
        for n in range(count)
    ]


FIRST = feed(300, 100, START)


@cache
def feed_model(base):
    """Of `FIRST`."""
    items = pa.table({"item": range(11), "author": [f"a{n % 4}" for n in range(11)]})
    authors = pa.table({"author": ["a0", "a1", "a2"], "country": ["fr", "fr", "de"]})
    dataset = {
        "time": "at",
        "weight": "weight",
        "categorical": ["user", "item", "page"],
        "side_tables": {
            "items": {"path": items, "key": "item"},
            "authors": {"path": authors, "key": "author"},
        },
        "histories": {
            "seen": {"of": "item", "by": "user", "length": 4, "lag_seconds": 0},
            "buyers": {"of": "user", "by": "author", "length": 3, "where": "bought", "lag_seconds": 45},
        },
        "rates": {
            "fan": {"by": ["user", "country"], "lag_seconds": 0},
            "slow": {"by": "item", "of": "ms", "lag_seconds": 300},
            "frozen": {"by": "user", "of": "click"},
        },
    }
    tasks = {"ms": {"kind": "log_regression"}}
    return fit(FIRST, base / "feed", labels=["click", "ms"], tasks=tasks, dataset=dataset)


def replayed(predictor, rows):
    """The predictions that `evaluate` scores."""
    overlap = Overlap(predictor.encoder.seen_rows, predictor.encoder.schema)
    with warnings.catch_warnings(action="ignore"):
        outputs = [each for each, _ in predictor.outputs(pa.Table.from_pylist(rows), {}, overlap)]
    return np.concatenate([predictor.model.tasks.predict(each) for each in outputs])
