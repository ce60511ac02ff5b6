"""Train on KuaiRand one day at a time, in three ways, and score each model on the day after.

docs/quality.md gives the results.
"""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import recsys
from benchmarks.common import runner
from benchmarks.common.runner import Options, Result
from recsys.data import DataWarning

COLUMNS = ["is_click", "user_id", "video_id", "tab", "duration_ms"]
DATASET = {"dense": ["duration_ms"], "categorical": COLUMNS[1:4], "group": "user_id", "test_fraction": 0.0}
WAYS = ("growing", "fixed vocabulary", "from scratch")
SCORES = ("auc", "gauc", "logloss")


def read_days(paths: list[Path]) -> dict[str, pa.Table]:
    """By the date in Beijing, where the log was taken."""
    log = pq.read_table(paths, columns=[*COLUMNS, "time_ms"])
    dates = (log["time_ms"].to_numpy().astype("M8[ms]") + np.timedelta64(8, "h")).astype("M8[D]")
    days = {str(date): log.select(COLUMNS).filter(dates == date) for date in np.unique(dates)}
    # The log begins just before a midnight, and those few rows would fix the vocabulary.
    return {date: rows for date, rows in days.items() if len(rows) >= 1000}


def next_day_scores(
    days: list[pa.Table], way: str, folder: Path, device: str, seed: int
) -> Iterator[list[float]]:
    """From scratch, each model gets all days so far."""
    dataset, run = DATASET | {"grow": way != "fixed vocabulary", "cache_dir": folder / "cache"}, None
    fit = partial(recsys.fit, label="is_click", dataset=dataset, device=device, seed=seed, verbose=False)
    for at, tomorrow in enumerate(days[1:]):
        output_dir = folder / f"{way}-{seed}-{at}"
        if run is None or way == "from scratch":
            run = fit(pa.concat_tables(days[: at + 1]), output_dir=output_dir)
        else:
            run = fit(days[at], init_from=run.path, output_dir=output_dir)
        scores = run.evaluate(tomorrow)
        yield [scores[name] for name in SCORES]


def measure(days: dict[str, pa.Table], options: Options, folder: Path) -> Iterator[Result]:
    """Means over the seeds, for each day and over the days."""
    for way in WAYS:
        score = partial(next_day_scores, [*days.values()], way, folder, str(options.device))
        scores = np.array([list(score(seed)) for seed in range(options.seeds)])
        for date, means in zip([*days][1:], scores.mean(0), strict=True):
            yield {"way": way, "day": date, "rows": len(days[date])}, dict(zip(SCORES, means, strict=True))
        by_seed = scores[:, 1:].mean(1)  # On the first day all three train from scratch.
        overall = dict(zip(SCORES, by_seed.mean(0), strict=True))
        yield {"way": way, "day": "mean"}, overall | {"auc_range_over_seeds": np.ptp(by_seed[:, 0])}


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_argument("logs", nargs="+", type=Path, help="Parquet files")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    # That a fixed vocabulary knows few of the later ids is what this measures.
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore", category=DataWarning),
    ):
        runner.report(measure(read_days(options.logs), options, Path(folder)), options)


if __name__ == "__main__":
    main()
