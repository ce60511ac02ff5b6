"""Time raw Criteo text to a ready cache, beside `datasets`' CSV loader parsing the same file.

With --histories, it times a shuffled Parquet log to a cache that has each user's last 50 clicks, and then
also rates by user and by item. A user has 100 rows on average, and one of them may have a tenth of all.

Rows are generated, and every file is removed afterwards. Each case runs in a fresh process, and its clock
starts after the imports. Memory is read from /proc, so this needs Linux.
"""

import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks import runner
from benchmarks.runner import Options, Result, Row
from recsys.config.columns import HistorySettings, RateSettings
from recsys.data import DatasetConfig, Loader, prepare
from recsys.data.schema import CRITEO
from recsys.data.sources import synthetic

LOADER_BATCH_SIZE = 8192
ROWS_PER_USER = 100


def write_rows(path: Path, rows: int) -> None:
    options = pa.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for chunk in synthetic.generate(rows, seed=0):
            pa.csv.write_csv(chunk, file, options)


def write_log(path: Path, rows: int, *, heavy_share: float) -> None:
    """A month of impressions, 30% of them clicked. User 0 has `heavy_share` of them."""
    draw = np.random.default_rng(0)
    users = draw.integers(1, rows // ROWS_PER_USER + 2, rows)
    log = {
        "user": np.where(draw.random(rows) < heavy_share, 0, users),
        "item": draw.zipf(1.2, rows) % 100_000,
        "time": 1_700_000_000_000 + draw.integers(30 * 86_400_000, size=rows),
        "click": draw.random(rows) < 0.3,
        "like": draw.random(rows) < 0.02,
    }
    pa.parquet.write_table(pa.table(log), path)


def build_histories(path: Path, cache: str, *, rates: tuple[str, ...]) -> Callable[[], object]:
    config = DatasetConfig(
        name="custom",
        path=str(path),
        cache_dir=cache,
        labels=["click", "like"],
        time="time",
        time_unit="ms",
        lag_seconds=0,  # So that a row sees all earlier events.
        histories={"clicked": HistorySettings(of="item", by="user", where="click", length=50)},
        rates={key: RateSettings(by=key) for key in rates},
    )
    import_module("duckdb")
    return partial(prepare, config)


def parse_with_datasets(path: Path, cache: str) -> Callable[[], object]:
    datasets.disable_progress_bars()
    kinds = {CRITEO.label: "int64"} | dict.fromkeys(CRITEO.dense, "float64")
    features = datasets.Features(
        {name: datasets.Value(kinds.get(name, "string")) for name in CRITEO.headerless_columns}
    )
    # Unlike `load_dataset("csv")`, this sends no request to count the download.
    return partial(
        datasets.Dataset.from_csv,
        str(path),
        features=features,
        cache_dir=cache,
        sep="\t",
        names=list(features),
    )


def build_cache(path: Path, cache: str, *, encoding: str) -> Callable[[], object]:
    return partial(prepare, DatasetConfig(path=str(path), cache_dir=cache, encoding=encoding))


def load_an_epoch(path: Path, cache: str) -> Callable[[], object]:
    data = prepare(DatasetConfig(path=str(path), cache_dir=cache, encoding="hash"))
    loaders = [
        Loader(split, LOADER_BATCH_SIZE, shuffle=True) for split in (data.train, data.valid, data.test)
    ]
    return lambda: sum(len(batch) for loader in loaders for batch in loader.epoch(0))


# Each is a step that is not timed, and returns the one that is. Cases in one group share a cache.
Case = Callable[[Path, str], Callable[[], object]]
GROUPS: list[dict[str, Case]] = [
    {"datasets, parsing only": parse_with_datasets},
    {"cache, vocabulary": partial(build_cache, encoding="vocabulary")},
    {"cache, hash": partial(build_cache, encoding="hash"), "shuffled epoch": load_an_epoch},
]
HISTORY_GROUPS: list[dict[str, Case]] = [
    {"history": partial(build_histories, rates=())},
    {"history and two rates": partial(build_histories, rates=("user", "item"))},
]
LOGS: dict[str, Callable[[Path, int], None]] = {
    "even users": partial(write_log, heavy_share=0),
    "one user has a tenth": partial(write_log, heavy_share=0.1),
}


def _gigabytes(field: str) -> float:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e9


def _time(case: Case, path: Path, cache: str) -> Row:
    """CPU time is over all threads. The resident peak includes the mapped files."""
    work, finished, peak = case(path, cache), threading.Event(), 0.0

    def watch_memory() -> None:
        nonlocal peak
        while not finished.wait(0.02):
            peak = max(peak, _gigabytes("RssAnon"))

    threading.Thread(target=watch_memory, daemon=True).start()
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    finished.set()
    seconds = {"wall_s": time.perf_counter() - wall, "cpu_s": time.process_time() - cpu}
    return seconds | {"anonymous_gb": peak, "resident_gb": _gigabytes("VmHWM")}


def measure(options: Options) -> Iterator[Result]:
    logs, groups = (LOGS, HISTORY_GROUPS) if options.histories else ({"criteo": write_rows}, GROUPS)
    for (log, write), rows in product(logs.items(), options.rows):
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            write(path := Path(folder, "rows"), rows)
            for group in groups:
                with tempfile.TemporaryDirectory(dir=folder) as cache:
                    for name, case in group.items():
                        figures = runner.in_new_process(_time, case, path, cache)
                        figures["rows_per_s"] = rows / figures["wall_s"]
                        yield {"log": log, "rows": rows, "case": name}, figures


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__, device=False)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--histories", action="store_true", help="time histories and rates instead")
    parser.add_argument("--scratch", help="where to write; needs about 0.8 GB for each million rows")
    options = parser.parse_args(arguments)
    if min(options.rows) < 10:
        parser.error("--rows must be at least 10")
    runner.report(measure(options), options)


if __name__ == "__main__":
    main()
