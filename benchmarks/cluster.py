"""Ingest from a store against ingest from disk, and how ranks share it.

Each rank is a process with a cache of its own, as on a machine of its own, and works on threads. Imports are
timed apart, and a small log shows the cost that does not depend on the rows. `--store` is a folder that may
be written to. What is put there is removed afterwards.
"""

import os
import secrets
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from itertools import accumulate, pairwise, product
from pathlib import Path
from unittest import mock

import loky
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
import torch.distributed as dist

from benchmarks.common.logs import write_criteo, write_feed
from benchmarks.common.runner import Options, Parser, Result, Row, report
from recsys import urls
from recsys.api.starting import prepare_data
from recsys.config.composing import Request
from recsys.data import workers
from recsys.data.schema import CRITEO
from recsys.storage import remove_folder, temporary_folder, upload
from recsys.training.warm_start import Start
from recsys.training.world import joined_world

_SMALL_ROWS = 2**14
# With a history and a rate.
_FEED = {
    "name": "custom",
    "labels": ["click", "like"],
    "time": "time",
    "histories": {"clicked": {"of": "item", "by": "user", "where": "click"}},
    "rates": {"item": {"by": "item"}},
}
Fetch = tuple[str, int, int]  # An object, and a range of its bytes.


def _write_log(folder: Path, rows: int, options: Options) -> None:
    if options.log == "feed":
        return write_feed(folder, rows)
    folder.mkdir()
    for number in range(options.files):
        write_criteo(text := folder / f"{number}.tsv", rows // options.files, number)
        if options.log == "parquet":
            table = pa.csv.read_csv(
                text,
                pa.csv.ReadOptions(column_names=CRITEO.columns),
                pa.csv.ParseOptions(delimiter="\t"),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(CRITEO.categorical, pa.string())),
            )
            pa.parquet.write_table(table, text.with_suffix(".parquet"))
            text.unlink()


def _ingest(dataset: Row, folder: Path, rank: int, size: int) -> tuple[Row, list[Fetch]]:
    os.environ |= {"RECSYS_CACHE_DIR": str(folder / str(rank)), "LOCAL_WORLD_SIZE": str(size)}
    settings, fetches, get = Request.of({"dataset": dataset}).from_scratch(), [], urls.Ranges._get

    def counted(reader: urls.Ranges, start: int, stop: int) -> bytes:
        data = get(reader, start, stop)
        fetches.append((reader._url.name, start, start + len(data)))
        return data

    urls._blocks.clear()
    dist.init_process_group("gloo", f"file://{folder / 'ranks'}", world_size=size, rank=rank)
    with (
        joined_world(torch.device("cpu")) as world,
        mock.patch.object(urls.Ranges, "_get", counted),
        mock.patch.object(workers, "_LARGE_BYTES", sys.maxsize),
        warnings.catch_warnings(action="ignore"),
    ):
        wall, cpu = time.perf_counter(), time.process_time()
        prepare_data(settings, Start(), world)
        figures = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    dist.destroy_process_group()
    held = sum(file.stat().st_size for file in (folder / str(rank)).rglob("*.records"))
    fetched = sum(stop - start for _, start, stop in fetches)
    return figures | {"fetched_mb": fetched / 1e6, "held_mb": held / 1e6}, fetches


def _bytes_fetched_thrice(fetches: Sequence[Fetch]) -> int:
    """Or more often."""
    edges = sorted(
        (name, at, step) for name, *ends in fetches for at, step in zip(ends, (1, -1), strict=True)
    )
    depths = accumulate(step for *_, step in edges)
    return sum(b[1] - a[1] for (a, b), depth in zip(pairwise(edges), depths, strict=False) if depth > 2)


def _run(pools: Sequence[Executor], log: Path, cache: Path | None, options: Options) -> list[Row]:
    dataset = _FEED if options.log == "feed" else {"name": "criteo_kaggle"}
    places = {"path": str(log), "cache_dir": cache and str(cache)}
    with temporary_folder() as folder:
        started = [
            pool.submit(_ingest, dataset | places, folder, at, len(pools)) for at, pool in enumerate(pools)
        ]
        ranks = [rank.result() for rank in started]
    if cache is not None:
        remove_folder(cache)
    thrice = _bytes_fetched_thrice([fetch for _, fetches in ranks for fetch in fetches])
    return [figures | {"thrice_mb": thrice / 1e6} for figures, _ in ranks]


def measure(options: Options) -> Iterator[Result]:
    store = urls.locate(options.store) / secrets.token_hex(4)
    with ExitStack() as held:
        held.callback(remove_folder, store)
        folder = held.enter_context(temporary_folder())
        for name, rows in {"small": _SMALL_ROWS, "log": options.rows}.items():
            _write_log(folder / name, rows, options)
        upload(folder, store)
        log_mb = sum(file.stat().st_size for file in (folder / "log").iterdir()) / 1e6
        pools = [
            held.enter_context(loky.ProcessPoolExecutor(1, env=workers._ENVIRONMENT))
            for _ in range(max(options.ranks))
        ]
        _run(pools, store / "small", store / "cache", options)
        yield (
            {"case": "imports and a first small log"},
            {"cpu_seconds": pools[0].submit(time.process_time).result()},
        )
        for repeat in range(options.repeats):
            for case, top in (("disk", folder), ("store", store)):
                (figures,) = _run(pools[:1], top / "log", None, options)
                yield {"case": case, "repeat": repeat}, figures | {"log_mb": log_mb}
        for size, name in product(options.ranks, ("small", "log")):
            for rank, figures in enumerate(_run(pools[:size], store / name, store / "cache", options)):
                yield {"case": f"{name}, cache in the store", "ranks": size, "rank": rank}, figures


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__, device=False)
    parser.add_argument("--store", required=True, help="such as s3://BUCKET/benchmarks")
    parser.add_argument("--rows", type=int, default=2**25)
    parser.add_argument("--files", type=int, default=64)
    parser.add_argument("--log", choices=["parquet", "text", "feed"], default="parquet")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    report(measure(options), options)


if __name__ == "__main__":
    main()
