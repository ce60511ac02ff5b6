"""Train on KuaiRand one day at a time, in three ways, and score each model on the day after.

docs/quality.md gives the results.
"""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tabulate import tabulate

import recsys
from recsys.data import DataWarning

COLUMNS = ["is_click", "user_id", "video_id", "tab", "duration_ms"]
DATASET = {"dense": ["duration_ms"], "group": "user_id", "test_fraction": 0.0}
WAYS = ("Growing", "Fixed vocabulary", "From scratch")


def read_days(paths: list[Path]) -> dict[str, pa.Table]:
    """By the date in Beijing, where the log was taken."""
    log = pq.read_table(paths, columns=[*COLUMNS, "time_ms"])
    dates = (log["time_ms"].to_numpy().astype("M8[ms]") + np.timedelta64(8, "h")).astype("M8[D]")
    days = {str(date): log.select(COLUMNS).filter(dates == date) for date in np.unique(dates)}
    # The log begins just before a midnight, and those few rows would fix the vocabulary.
    return {date: rows for date, rows in days.items() if len(rows) >= 1000}


def next_day_scores(days: list[pa.Table], way: str, seed: int, folder: Path) -> Iterator[list[float]]:
    """AUC, GAUC and log loss. From scratch, each model gets all days so far."""
    dataset, run = DATASET | {"grow": way == "Growing", "cache_dir": folder / "cache"}, None
    fit = partial(recsys.fit, label="is_click", dataset=dataset, seed=seed, verbose=False)
    for at, tomorrow in enumerate(days[1:]):
        output_dir = folder / f"{way}-{seed}-{at}"
        if run is None or way == "From scratch":
            run = fit(pa.concat_tables(days[: at + 1]), output_dir=output_dir)
        else:
            run = fit(days[at], init_from=run.path, output_dir=output_dir)
        scores = run.evaluate(tomorrow)
        yield [scores[name] for name in ("auc", "gauc", "logloss")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, help="Parquet files")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    days = read_days(options.logs)
    # That a fixed vocabulary knows few of the later ids is what this measures.
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore", category=DataWarning),
    ):
        scores = np.array(
            [
                [list(next_day_scores([*days.values()], way, seed, Path(folder))) for way in WAYS]
                for seed in range(options.seeds)
            ]
        )
    by_day = [
        [date, len(days[date]), *aucs] for date, aucs in zip([*days][1:], scores.mean(0).T[0], strict=True)
    ]
    print(tabulate(by_day, ["AUC on", "Rows", *WAYS], "github", floatfmt=".4f", intfmt=","), end="\n\n")
    # On the first day all three train from scratch.
    by_seed = scores[:, :, 1:].mean(2)
    overall = [
        [way, *own.mean(0), np.ptp(own[:, 0])] for way, own in zip(WAYS, by_seed.swapaxes(0, 1), strict=True)
    ]
    print(
        tabulate(overall, ["", "AUC", "GAUC", "Log loss", "AUC's range over seeds"], "github", floatfmt=".4f")
    )


if __name__ == "__main__":
    main()
