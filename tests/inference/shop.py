"""Generated clicks with every kind of column, and running the commands on them in this process."""

import io
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from importlib import import_module
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run_command(name, folder, *arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    argv = ["recsys-" + name.replace("_", "-"), *arguments]
    with chdir(folder), mock.patch.object(sys, "argv", argv), redirect_stdout(out), redirect_stderr(err):
        try:
            import_module(f"recsys.cli.{name}").main()
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, out.getvalue(), err.getvalue())


def shop_rows(count, seed=0):
    draw = np.random.default_rng(seed)
    users, items = (200 * draw.random(count) ** 3).astype(int), draw.integers(12, size=count)
    prices = draw.lognormal(size=count).round(2)
    tags = [[f"tag{tag}" for tag in draw.integers(6, size=size)] for size in draw.integers(4, size=count)]
    history = [draw.integers(12, size=size).tolist() for size in draw.integers(3, size=count)]
    logits = 2 * (items % 2) + (users % 3) - np.log(prices + 0.1) - 2
    return pa.table(
        {
            "clicked": (draw.logistic(size=count) < logits).astype(int),
            "user": [f"u{user}" for user in users],
            "item": items,
            "price": pa.array(prices, mask=draw.random(count) < 0.1),
            "tags": pa.array(tags, pa.list_(pa.string())),
            "history": pa.array(history, pa.list_(pa.int64())),
            "recency": pa.array([draw.random(len(bag)).round(2) for bag in history], pa.list_(pa.float64())),
        }
    )


def train_shop(folder):
    """Train in `folder`, and return the run's path."""
    pa.parquet.write_table(shop_rows(3000), folder / "shop.parquet")
    outcome = run_command(
        "train",
        folder,
        "dataset=custom",
        "dataset.path=shop.parquet",
        "dataset.label=clicked",
        "dataset.list_weights=[[history,recency]]",
        "dataset.shared_tables=[[item,history]]",
        "+tables.per_table.tags.mode=mean",
        "model.embedding_dim=8",
        "model.bottom_mlp=[8]",
        "model.top_mlp=[16]",
        "optimizer.dense_lr=0.01",
        # On 300 validation rows the cost of 2 bits is mostly chance. With these it is plain: 0.01 AUC.
        *("optimizer.lr=0.3", "optimizer.weight_decay=0", "seed=1"),
        "device=cpu",
    )
    assert outcome.status == 0, outcome.err
    return next((folder / "outputs").iterdir())
