"""Time one epoch of 16,000 cached rows on the CPU as a whole process: idle, and with half the cores taken.

Cases take turns, and each reports its median. Run it on an idle machine, with OMP_NUM_THREADS unset.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.common import logs, runner
from benchmarks.common.runner import Result, Row
from benchmarks.job import SCRIPTS, time_process
from recsys.host import available_cores

ROWS = 20_000  # A fifth are held out.
TRAIN = [str(SCRIPTS / "train.py"), "dataset.path=criteo.tsv", "trainer.epochs=1", "device=cpu"]


def train(folder: Path, busy_cores: int) -> Row:
    with ExitStack() as held:
        for _ in range(busy_cores):
            other = held.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            held.callback(other.kill)
        run = Path(held.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        figures = time_process([*TRAIN, f"output_dir={run.name}"], folder)
        (epoch,) = json.loads((run / "metrics.json").read_text())["epochs"]
    return figures | {"samples_per_s": epoch["samples_per_second"]}


def measure(folder: Path, repeats: int) -> Iterator[Result]:
    logs.write_criteo(folder / "criteo.tsv", ROWS)
    train(folder, 0)  # It fills the cache.
    taken = max(available_cores() // 2, 1)
    turns = [
        (time_process(["-c", "import torch"], folder), train(folder, 0), train(folder, taken))
        for _ in range(repeats)
    ]
    imported, idle, shared = (
        {
            key: median(run[key] for run in runs)
            for key in ("wall_s", "cpu_s", "samples_per_s")
            if key in runs[0]
        }
        for runs in zip(*turns, strict=True)
    )
    yield {"case": "import torch"}, imported
    yield {"case": "idle"}, idle | {"times_import": idle["wall_s"] / imported["wall_s"]}
    yield {"case": "half taken"}, shared | {"of_idle_rate": shared["samples_per_s"] / idle["samples_per_s"]}


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__, device=False)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        runner.report(measure(Path(folder), options.repeats), options)


if __name__ == "__main__":
    main()
