"""Ingest from a store against ingest from disk, and how ranks share it.

Each rank is a process with a cache of its own, as on a machine of its own, and works on threads. `--store` is
a folder that may be written to. What is put there is removed afterwards.
"""

import os
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from unittest import mock

import loky
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
import torch.distributed as dist

from benchmarks.common.logs import write_criteo
from benchmarks.common.runner import Options, Parser, Result, report
from recsys import urls
from recsys.api.starting import prepare_data
from recsys.config.composing import Request
from recsys.data import workers
from recsys.data.schema import CRITEO
from recsys.storage import remove_folder, temporary_folder, upload
from recsys.training.warm_start import Start
from recsys.training.world import joined_world


def _write_log(folder: Path, options: Options) -> int:
    folder.mkdir()
    for number in range(options.files):
        write_criteo(text := folder / f"{number}.tsv", options.rows // options.files, number)
        if options.format == "parquet":
            rows = pa.csv.read_csv(
                text,
                pa.csv.ReadOptions(column_names=CRITEO.columns),
                pa.csv.ParseOptions(delimiter="\t"),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(CRITEO.categorical, pa.string())),
            )
            pa.parquet.write_table(rows, text.with_suffix(".parquet"))
            text.unlink()
    return sum(file.stat().st_size for file in folder.iterdir())


def _ingest(log: str, cache: str | None, folder: Path, rank: int, size: int) -> dict[str, float]:
    os.environ |= {"RECSYS_CACHE_DIR": str(folder / str(rank)), "LOCAL_WORLD_SIZE": str(size)}
    settings = Request.of({"dataset": {"name": "criteo_kaggle", "path": log, "cache_dir": cache}})
    fetched, get = [], urls.Ranges._get

    def counted(reader: urls.Ranges, start: int, stop: int) -> bytes:
        fetched.append(len(data := get(reader, start, stop)))
        return data

    urls._blocks.clear()
    urls.locate(log).exists()  # The client starts once for a whole job.
    dist.init_process_group("gloo", f"file://{folder / 'ranks'}", world_size=size, rank=rank)
    with (
        joined_world(torch.device("cpu")) as world,
        mock.patch.object(urls.Ranges, "_get", counted),
        mock.patch.object(workers, "_LARGE_BYTES", sys.maxsize),
    ):
        wall, cpu = time.perf_counter(), time.process_time()
        prepare_data(settings.from_scratch(), Start(), world)
        figures = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    dist.destroy_process_group()
    held = sum(file.stat().st_size for file in (folder / str(rank)).rglob("*.records"))
    return figures | {"fetched_mb": sum(fetched) / 1e6, "held_mb": held / 1e6}


def _run(pool: Executor, log: Path, cache: str | None, size: int) -> list[dict[str, float]]:
    with temporary_folder() as folder:
        ranks = [pool.submit(_ingest, str(log), cache, folder, at, size) for at in range(size)]
        return [rank.result() for rank in ranks]


def measure(options: Options) -> Iterator[Result]:
    store = urls.locate(options.store) / secrets.token_hex(4)
    with temporary_folder() as folder, loky.ProcessPoolExecutor(1) as alone:
        log_mb = _write_log(folder / "log", options) / 1e6
        try:
            upload(folder / "log", store / "log")
            for repeat in range(options.repeats):
                for case, log in (("disk", folder / "log"), ("store", store / "log")):
                    (figures,) = _run(alone, log, None, 1)
                    yield {"case": case, "repeat": repeat}, figures | {"log_mb": log_mb}
            with loky.ProcessPoolExecutor(max(options.ranks)) as pool:
                for size in options.ranks:
                    for rank, figures in enumerate(_run(pool, store / "log", f"{store}/cache-{size}", size)):
                        yield {"case": "store and its cache", "ranks": size, "rank": rank}, figures
        finally:
            remove_folder(store)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__, device=False)
    parser.add_argument("--store", required=True, help="such as s3://BUCKET/benchmarks")
    parser.add_argument("--rows", type=int, default=2**21)
    parser.add_argument("--files", type=int, default=16)
    parser.add_argument("--format", choices=["parquet", "text"], default="parquet")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    report(measure(options), options)


if __name__ == "__main__":
    main()
