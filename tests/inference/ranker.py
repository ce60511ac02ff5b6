"""A model of several labels, with every kind of column that the shop lacks."""

from unittest import mock

import pyarrow as pa

import recsys
from tests.api.test_ranking import feed, with_histories


def ranked_rows(count, seed=0):
    rows = feed(count, seed).append_column("image", pa.array([[n % 3, 0.5] for n in range(count)]))
    return rows.append_column("tags", pa.array([["tag1", "tag2"][: n % 3] for n in range(count)]))


def export_ranker(folder):
    items = {"item": [f"i{n}" for n in range(9)], "parity": ["even", "odd", "odd"] * 3}
    items["like_it"] = [[f"i{item}" for item in range(n % 3)] for n in range(9)]
    dataset = {
        "vectors": ["image"],
        "hashed": ["tags"],
        "hash_rows": 50,
        "dense_buckets": 0,
        "time_features": ["weekday"],
        "sequences": [["like_it", "item"]],
        "side_tables": {"items": {"path": pa.table(items), "key": "item"}},
        "histories": {
            "seen": {"of": "item", "by": "user", "length": 5, "outcomes": ["ms"]},
            "viewers": {"of": "user", "by": "item", "length": 3, "outcomes": [], "ages": False},
        },
        "rates": {"pair": {"by": ["user", "parity"], "of": ["ms", "like"], "lag_seconds": 600}},
    }
    keys = with_histories(dataset=dataset, trainer={"epochs": 1})
    with mock.patch("recsys.api.fitting.write_summary_plot"):
        run = recsys.fit(ranked_rows(400), **keys, output_dir=folder / "run", device="cpu")
    return run.export(onnx=True, output_dir=folder / "artifact")
