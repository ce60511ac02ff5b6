"""Time raw Criteo text to a ready cache, beside `datasets`' CSV loader parsing the same file.

    python scripts/benchmark_data.py --rows 1000000 10000000

Rows are generated, and every file is removed afterwards. Each case runs in a fresh process, and its clock
starts after the imports. Memory is read from /proc, so this needs Linux.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.csv

from recsys.data import DatasetConfig, Loader, prepare
from recsys.data.schema import CRITEO
from recsys.data.sources import synthetic

LOADER_BATCH_SIZE = 8192


def write_rows(path: Path, rows: int) -> None:
    options = pa.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for chunk in synthetic.generate(rows, seed=0):
            pa.csv.write_csv(chunk, file, options)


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


def measure(case: Case, path: Path, cache: str) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds over all threads, and the peak of anonymous memory in bytes."""
    work, finished, peak = case(path, cache), threading.Event(), 0

    def watch_memory() -> None:
        nonlocal peak
        while not finished.wait(0.02):
            kibibytes = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]
            peak = max(peak, 1024 * int(kibibytes))

    threading.Thread(target=watch_memory, daemon=True).start()
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    finished.set()
    return time.perf_counter() - wall, time.process_time() - cpu, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--scratch", help="where to write; needs about 0.8 GB for each million rows")
    arguments = parser.parse_args()
    if min(arguments.rows) < 10:
        parser.error("--rows must be at least 10")

    print("| Rows | Case | Wall s | CPU s | Rows/s | Anonymous GB |\n|---:|---|---:|---:|---:|---:|")
    spawn = multiprocessing.get_context("spawn")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            path = Path(folder, "rows.tsv")
            write_rows(path, rows)
            for group in GROUPS:
                with tempfile.TemporaryDirectory(dir=folder) as cache:
                    for name, case in group.items():
                        with ProcessPoolExecutor(1, spawn) as process:
                            wall, cpu, peak = process.submit(measure, case, path, cache).result()
                        figures = f"{wall:.2f} | {cpu:.2f} | {rows / wall:,.0f} | {peak / 1e9:.2f}"
                        print(f"| {rows:,} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
