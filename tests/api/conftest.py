from functools import partial
from unittest.mock import Mock

import pytest

import recsys
from tests.inference.shop import shop_rows

SMALL = {
    "label": "clicked",
    "dataset": {"list_weights": [["history", "recency"]], "shared_tables": [["item", "history"]]},
    "model": {"embedding_dim": 4, "bottom_mlp": [4], "top_mlp": [8]},
    "trainer": {"epochs": 1, "batch_size": 64},
}


@pytest.fixture
def rows():
    return shop_rows(600)


@pytest.fixture
def fit(tmp_path, monkeypatch, device):
    """A small `fit`, in an empty folder. The plot takes longer than a tiny run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("recsys.api.fitting.write_summary_plot", Mock())
    return partial(recsys.fit, **SMALL, device=device, verbose=False)


@pytest.fixture
def default_fit(fit):
    """`fit` of the label `y`, with every default."""
    return partial(recsys.fit, label="y", verbose=False)
