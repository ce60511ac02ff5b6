"""Time the whole job, from generated files to a model and its predictions, beside DuckDB's ingest.

Every case is a process of its own, timed from its start to its exit, and each starts with an empty cache
unless it follows `train`. Memory is read from /proc, so this needs Linux. Full size takes 45 GB of disk.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks.common import logs, runner
from benchmarks.common.runner import Options, Result, Row
from recsys.data.schema import CRITEO

SCRIPTS = Path(__file__).parents[1] / "scripts"
PREDICTED_SHARE = 0.105
CRITEO_SETTINGS = ("dataset=criteo_kaggle", "dataset.path=criteo.tsv")
FEED_SETTINGS = (
    *("dataset=custom", "dataset.path=feed", "dataset.labels=[click,like]", "dataset.time=time"),
    *("+dataset.histories.clicked={of:item,by:user,where:click}", "+dataset.rates.item={by:item}"),
    *("trainer.epochs=1", "trainer.batch_size=8192"),
)
_RUN_SQL = "import duckdb, sys; duckdb.execute(sys.argv[1])"
_PREPARE = """
from recsys.config.composing import Request
from recsys.data import prepare
prepare(Request.of({"dataset": {"name": "criteo_kaggle", "path": "criteo.tsv"}}).from_scratch().dataset)
"""


def duckdb_ingest() -> str:
    """Hash the ids, number those seen ten times or more, join them back, and write Parquet."""
    types = dict.fromkeys(("label", *CRITEO.dense), "INTEGER") | dict.fromkeys(CRITEO.categorical, "VARCHAR")
    hashed = ", ".join(f"hash({name}) AS {name}" for name in CRITEO.categorical)
    vocabularies = "".join(
        f"CREATE TABLE v{name} AS SELECT {name} AS key, (row_number() OVER ())::INTEGER AS id "
        f"FROM log GROUP BY {name} HAVING count(*) >= 10;"
        for name in CRITEO.categorical
    )
    columns = [f"ln(greatest(coalesce({name}, 0), 0) + 1)::FLOAT AS {name}" for name in CRITEO.dense]
    columns += [f"coalesce(v{name}.id, 0) AS {name}" for name in CRITEO.categorical]
    joins = " ".join(f"LEFT JOIN v{name} ON log.{name} = v{name}.key" for name in CRITEO.categorical)
    return (
        "SET preserve_insertion_order = false; SET enable_progress_bar = false;"
        f"CREATE TABLE log AS SELECT * REPLACE ({hashed}) "
        f"FROM read_csv('criteo.tsv', delim = '\t', header = false, columns = {types}); {vocabularies}"
        f"COPY (SELECT label, {', '.join(columns)} FROM log {joins}) "
        "TO 'cache/duckdb.parquet' (COMPRESSION uncompressed)"
    )


def cases(device: str) -> dict[str, list[str]]:
    """The arguments of Python for each."""

    def command(script: str, *settings: str) -> list[str]:
        return [str(SCRIPTS / f"{script}.py"), *settings, f"device={device}"]

    return {
        "duckdb": ["-c", _RUN_SQL, duckdb_ingest()],
        "import": ["-c", "import torch"],
        "ingest": ["-c", _PREPARE],
        "train": command("train", *CRITEO_SETTINGS, "output_dir=run"),
        "export": command("quantize_export", "run=run", "output_dir=artifact"),
        "predict": command("predict", "run=artifact", "input=later.tsv", "output=scores.parquet"),
        "feed": command("train", *FEED_SETTINGS, "output_dir=feed_run"),
    }


def _anonymous_bytes(pid: int) -> int:
    """Of a process and of those that it started."""
    total = 0
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError, IndexError):  # It has ended meanwhile.
            if re.search(rf"^P?Pid:\s*{pid}$", status := path.read_text(), re.MULTILINE):
                total += 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0])
    return total


def time_process(arguments: list[str], folder: Path) -> Row:
    """Its workers count too. Anonymous memory leaves out mapped files, which the system can drop."""
    environment = os.environ | {"RECSYS_CACHE_DIR": str(folder / "cache")}
    start, before, peak = time.perf_counter(), os.times(), 0
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, env=environment, stdout=sys.__stderr__
    ) as job:
        while job.poll() is None:
            peak = max(peak, _anonymous_bytes(job.pid))
            time.sleep(0.1)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, job.args)
    wall, after = time.perf_counter() - start, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    cache = sum(file.stat().st_size for file in (folder / "cache").rglob("*") if file.is_file())
    return {"wall_s": wall, "cpu_s": cpu, "anonymous_gb": peak / 1e9, "cache_gb": cache / 1e9}


def measure(options: Options, folder: Path) -> Iterator[Result]:
    logs.write_criteo(folder / "criteo.tsv", options.rows)
    if "predict" in options.cases:
        logs.write_criteo(folder / "later.tsv", round(options.rows * PREDICTED_SHARE), seed=1)
    if "feed" in options.cases:
        logs.write_feed(folder / "feed", options.rows * logs.FEED_ROWS // logs.CRITEO_ROWS)
    peer = None
    for name, arguments in cases(str(options.device)).items():
        if name in options.cases:
            if name not in ("export", "predict"):
                shutil.rmtree(folder / "cache", ignore_errors=True)
                (folder / "cache").mkdir()
            os.sync()  # No case waits for the disk to take another's files.
            figures = time_process(arguments, folder)
            peer = figures["wall_s"] if name == "duckdb" else peer
            yield {"case": name}, figures | ({"times_duckdb": figures["wall_s"] / peer} if peer else {})


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_choices("--cases", cases(""))
    parser.add_argument("--rows", type=int, default=logs.CRITEO_ROWS, help="the feed log has half as many")
    parser.add_argument("--scratch", help="where to write")
    options = parser.parse_args(arguments)
    if options.rows < 1000:
        parser.error("--rows must be at least 1000")
    if {"export", "predict"} & {*options.cases} and not {"train", "export"} <= {*options.cases}:
        parser.error("export needs the case train, and predict needs both")
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        runner.report(measure(options, Path(folder)), options)


if __name__ == "__main__":
    main()
