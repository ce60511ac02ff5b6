"""Generated logs of events, and a retriever small enough to train in a moment."""

from pathlib import Path

import numpy as np
import pandas as pd

import recsys

FIXTURES = Path(__file__).parents[1] / "fixtures"
GROUPS, PER_GROUP = 4, 12
SMALL = {"embedding_dim": 8, "layers": 1, "history": 16}


def events(count=800, users=80, seed=0, taken=PER_GROUP):
    """Each user keeps to one group of items, and takes none twice. Item `i` is in group `i // PER_GROUP`."""
    draw = np.random.default_rng(seed)
    user = draw.integers(users, size=count)
    item = user % GROUPS * PER_GROUP + draw.integers(taken, size=count)
    at = 1_700_000_000 + seed * 10**7 + draw.permutation(count) * 1000
    rows = pd.DataFrame({"user": [f"u{number}" for number in user], "item": item, "at": at})
    return rows.drop_duplicates(["user", "item"], ignore_index=True)


def side_tables(users=84):
    items = np.arange(GROUPS * PER_GROUP)
    kinds = [f"k{item // PER_GROUP}" for item in items]
    tags = [[kind, f"t{item % 3}"] for item, kind in zip(items, kinds, strict=True)]
    of_items = pd.DataFrame({"item": items, "kind": kinds, "tags": tags, "price": items % 7 + 0.5})
    of_users = pd.DataFrame({"user": [f"u{user}" for user in range(users)]})
    of_users["taste"] = [f"k{user % GROUPS}" for user in range(users)]
    return {"items": {"path": of_items, "key": "item"}, "users": {"path": of_users, "key": "user"}}


def fit(rows, folder, *, model=(), trainer=(), **settings):
    model, trainer = SMALL | dict(model), {"epochs": 1, "batch_size": 128} | dict(trainer)
    settings = {"user": "user", "item": "item", "device": "cpu", "verbose": False} | settings
    return recsys.fit(rows, model=model, trainer=trainer, output_dir=folder, **settings)


def lists(frame):
    return {user: rows["item"].tolist() for user, rows in frame.groupby("user", sort=False)}
