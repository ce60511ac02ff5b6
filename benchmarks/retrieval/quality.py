"""Score the default retriever on a log, beside implicit's ALS and RecTools' SASRec on the same splits.

Each peer's settings or epoch are chosen by validation NDCG, as ours are, and a user that it cannot serve gets
popular items. The time is that of training and validating, and for us of reading, testing and saving too.
"""

import tempfile
import time
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

import recsys
from benchmarks.common import runner
from benchmarks.common.runner import Options, Result, Row
from recsys.api.arguments import read_arguments
from recsys.data.events.log import TEST, TRAIN, VALID, Events, Histories, is_among
from recsys.data.events.preparation import prepare_events
from recsys.inference.retrieval.evaluation import targets_of
from recsys.metrics.retrieval import list_metrics

K = 10
ALS_GRID = {"factors": (32, 128), "regularization": (1.0, 30.0), "alpha": (1.0, 10.0)}
PATIENCE = 3


def score(events: Events, split: int, lists: np.ndarray) -> Row:
    """`lists` are `[users, K]`, with -1 where there is no item."""
    known = events.histories(split - 1)
    lists = np.where(lists < 0, (-np.bincount(known.items, minlength=K)).argsort()[:K], lists)
    targets, _ = targets_of(events, split, known)
    users = np.flatnonzero(targets.lengths)
    is_target = is_among((users[:, None] << 32 | lists[users]).ravel(), targets.pairs).reshape(-1, K)
    ranks = -torch.arange(float(K)).expand(len(users), K)
    metrics, _ = list_metrics([ranks], torch.tensor(is_target), torch.tensor(targets.lengths[users]), K)
    return dict(zip(("recall", "ndcg"), metrics[0].mean(0).tolist(), strict=False))


def als(events: Events, options: Options) -> Iterator[Row]:
    """The best of a grid, fitted again with the validation events. The time is that of the last fit."""
    from implicit.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix

    def attempt(split: int, values: tuple[float, ...]) -> Row:
        known, start = events.histories(split - 1), time.perf_counter()
        shape = len(events.user_ids), len(events.item_ids)
        matrix = csr_matrix((np.ones(len(known.items), np.float32), (known.owners, known.items)), shape)
        model = AlternatingLeastSquares(
            **dict(zip(ALS_GRID, values, strict=True)), use_gpu=False, random_state=0
        )
        model.fit(matrix, show_progress=False)
        lists = model.recommend(np.arange(shape[0]), matrix, K, not events.repeats)[0]
        figures = {"seconds": time.perf_counter() - start, "chosen": str(values)}
        return score(events, split, np.where(known.lengths[:, None] > 0, lists, -1)) | figures

    yield attempt(TEST, max(product(*ALS_GRID.values()), key=lambda values: attempt(VALID, values)["ndcg"]))


def sasrec(events: Events, options: Options) -> Iterator[Row]:
    """With the full softmax. Gives the best so far every few epochs, until that stays or time is up."""
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    def dataset(known: Histories) -> Any:
        order = pd.to_datetime(np.arange(len(known.items)), unit="s")
        columns = {"user_id": known.owners, "item_id": known.items, "weight": 1.0, "datetime": order}
        return Dataset.construct(pd.DataFrame(columns))

    def scores(split: int) -> Row:
        users, lists = known[split].user_id_map.external_ids, np.full((len(events.user_ids), K), -1)
        found = model.recommend(users, known[split], K, not events.repeats, on_unsupported_targets="ignore")
        lists[found["user_id"], found["rank"] - 1] = found["item_id"]
        return score(events, split, lists)

    known = {VALID: dataset(events.histories(TRAIN)), TEST: dataset(events.histories(VALID))}
    torch.manual_seed(0)
    model = SASRecModel(
        **{key: float(value) if "." in value else int(value) for key, value in options.rectools}
    )
    history, seconds, best = list[float](), 0.0, {}
    while seconds < options.seconds and (not history or len(history) - 1 - np.argmax(history) < PATIENCE):
        start = time.perf_counter()
        model.fit_partial(known[VALID], options.every, options.every)
        history.append(scores(VALID)["ndcg"])
        seconds += time.perf_counter() - start
        if history[-1] == max(history):
            best = scores(TEST) | {"valid_ndcg": history[-1], "best_epoch": len(history) * options.every}
        yield best | {"seconds": seconds, "epochs": len(history) * options.every}


def ours(settings: dict[str, Any], seed: int, options: Options) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = recsys.fit(
            options.log, **settings, seed=seed, device=str(options.device), output_dir=folder, verbose=False
        )
        seconds, metrics = time.perf_counter() - start, run.metrics
    test = metrics["test"]
    figures = {"recall": test["recall"], "ndcg": test["ndcg"], "valid_ndcg": metrics["valid"]["ndcg"]}
    parts = {
        name: scores["ndcg"] for name, scores in ({"network": test["network"]} | test["baselines"]).items()
    }
    return (
        figures
        | {"best_epoch": metrics["best_epoch"], "seconds": seconds, "epochs": len(metrics["epochs"])}
        | parts
    )


def measure(options: Options) -> Iterator[Result]:
    dataset = {key: getattr(options, key) for key in ("time", "split", "label") if getattr(options, key)}
    settings = {"user": options.user, "item": options.item, "dataset": dataset}
    for seed in options.seeds:
        yield {"model": "recsys", "seed": seed}, ours(settings, seed, options)
    for peer in options.peers:
        chosen = read_arguments(options.log, None, None, None, None, (), dict(settings))[0]
        events = prepare_events(chosen, None, resumes=False).encoder.events
        for figures in {"implicit": als, "rectools": sasrec}[peer](events, options):
            yield {"model": peer, "seed": 0}, figures


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_argument("log")
    for key, default in {
        "user": "user",
        "item": "item",
        "time": "position",
        "split": "last",
        "label": "",
    }.items():
        parser.add_argument(f"--{key}", default=default, help=f"dataset.{key}")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--peers", nargs="*", choices=["implicit", "rectools"], default=[])
    parser.add_argument(
        "--rectools", nargs="*", type=lambda text: text.split("="), default=[], metavar="KEY=NUMBER"
    )
    parser.add_argument("--every", type=int, default=5, help="RecTools' epochs between validations")
    parser.add_argument("--seconds", type=float, default=3600, help="after which RecTools stops")
    options = parser.parse_args(arguments)
    runner.report(measure(options), options)


if __name__ == "__main__":
    main()
