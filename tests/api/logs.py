"""Made-up logs whose best score is known."""

import numpy as np
import pandas as pd
import torch

from recsys.metrics import AUC

START, DAY = 1_700_006_400, 86_400


def coin_flips(rows, seed=0, **sizes):
    """A column of so many ids for each of `sizes`, and a label `y` that nothing predicts."""
    draw = np.random.default_rng(seed)
    return pd.DataFrame({name: draw.integers(size, size=rows) for name, size in (sizes | {"y": 2}).items()})


def plain_log(rows=4000, seed=0):
    """The best AUC is 0.75."""
    log = coin_flips(rows, seed, user=60, item=40)
    return log.assign(y=(np.random.default_rng([seed, 1]).random(rows) < 0.25 + log["item"] % 2 / 2) * 1)


def auc(model, rows):
    metric = AUC()
    metric.update(torch.from_numpy(model.predict(rows)), torch.tensor(rows["y"].to_numpy(np.float32)))
    return float(metric.compute())
