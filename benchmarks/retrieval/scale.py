"""Train a retriever for one epoch on a large generated log, and write every user's list to Parquet.

The two are processes of their own, timed as in `benchmarks.job`. Full size takes 20 GB of disk.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.common import runner
from benchmarks.common.runner import Options, Result
from benchmarks.job import SCRIPTS, time_process
from recsys.data.prefetch import map_ahead

GROUP_ITEMS, FILES = 500, 50
FIRST_SECOND = 1_700_000_000
# Runs a script, and then notes the most that it has had of the GPU.
_RUN = """
import atexit, pathlib, runpy, sys, torch
atexit.register(lambda: pathlib.Path("gpu_gb").write_text(str(torch.cuda.max_memory_allocated() / 1e9)))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def write_log(folder: Path, events: int, num_users: int, num_items: int) -> None:
    """Each user takes from two groups of items, within which some are more popular."""
    groups, rows = max(num_items // GROUP_ITEMS, 1), events // FILES

    def write(part: int) -> None:
        draw = np.random.default_rng(part)
        users = draw.integers(num_users, size=rows)
        group = (users + draw.integers(2, size=rows) * (users // groups + 1)) % groups
        items = group * GROUP_ITEMS + (draw.random(rows) ** 2 * GROUP_ITEMS).astype(np.int64)
        times = FIRST_SECOND + (part * rows + np.arange(rows)) // 10
        pa.parquet.write_table(
            pa.table({"user": users, "item": items, "at": times}), folder / f"{part:02}.parquet"
        )

    folder.mkdir()
    list(map_ahead(write, range(FILES)))


def measure(options: Options, folder: Path) -> Iterator[Result]:
    def run(script: str, *settings: str) -> runner.Row:
        arguments = ["-c", _RUN, str(SCRIPTS / f"{script}.py"), *settings, f"device={options.device}"]
        return time_process(arguments, folder) | {"gpu_gb": float((folder / "gpu_gb").read_text())}

    write_log(folder / "log", options.events, options.users, options.items)
    columns = (
        "dataset=custom",
        "dataset.path=log",
        "dataset.user=user",
        "dataset.item=item",
        "dataset.time=at",
    )
    figures = run("train", *columns, "trainer.epochs=1", "output_dir=run", *options.settings)
    metrics = json.loads((folder / "run/metrics.json").read_text())
    yield {"case": "train"}, figures | {"events_per_s": metrics["epochs"][0]["samples_per_second"]}
    figures = run("recommend", "run=run", "output=lists.parquet")
    yield (
        {"case": "recommend"},
        figures | {"rows": pa.parquet.read_metadata(folder / "lists.parquet").num_rows},
    )


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    for name, default in {"events": 100_000_000, "users": 1_000_000, "items": 5_000_000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--scratch", help="where to write")
    parser.add_argument("settings", nargs="*", help="further ones of train.py")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        runner.report(measure(options, Path(folder)), options)


if __name__ == "__main__":
    main()
