"""Print prediction latency at batch 1 and 1,024: from raw rows, and for the model alone."""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors.torch import load_file

from recsys.data import Batch, read_rows
from recsys.data.sources import synthetic
from recsys.inference import load
from recsys.models.stored import PROGRAM_FILE, WEIGHTS_FILE

BATCH_SIZES = (1, 1024)
BATCHES = 8
WARM_UP_CALLS = 2 * BATCHES
Input = TypeVar("Input")


def latency(call: Callable[[Input], object], inputs: list[Input], repeats: int) -> str:
    milliseconds = []
    for _, given in zip(range(WARM_UP_CALLS + repeats), cycle(inputs)):
        start = time.perf_counter()
        call(given)
        milliseconds.append(1000 * (time.perf_counter() - start))
    timed = milliseconds[WARM_UP_CALLS:]
    return f"median {statistics.median(timed):7.2f} ms, 99th percentile {np.percentile(timed, 99):7.2f} ms"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path, help="the folder of an artifact, or of a run")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--input", help="a file of rows to score; by default, generated Criteo rows")
    parser.add_argument("--repeats", type=int, default=200)
    arguments = parser.parse_args()

    device = torch.device(arguments.device)
    predictor = load(arguments.artifact, device=device)
    if arguments.input is None:
        rows = next(synthetic.generate(BATCHES * max(BATCH_SIZES), 0))
    else:
        rows = next(read_rows(arguments.input, predictor.encoder))
    program = None
    if device.type == "cpu" and (arguments.artifact / PROGRAM_FILE).exists():
        program = torch.export.load(arguments.artifact / PROGRAM_FILE).module()
        weights = load_file(arguments.artifact / WEIGHTS_FILE)
        tables = [weights[name] for name in predictor.model.tables.state_dict(prefix="tables.")]

    def model_alone(batch: Batch) -> object:
        batch = batch.to(device)
        return predictor.model(batch.dense, batch.sparse).sigmoid().cpu()

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}; host to host")
    for size in BATCH_SIZES:
        raw = [rows.take(np.arange(at * size, (at + 1) * size) % len(rows)) for at in range(BATCHES)]
        encoded = [predictor.encoder.encode(table) for table in raw]
        print(f"batch {size:>5,}  raw rows     {latency(predictor, raw, arguments.repeats)}")
        print(f"batch {size:>5,}  model alone  {latency(model_alone, encoded, arguments.repeats)}")
        if program is not None:
            inputs = [(*predictor.encode(table), tables) for table in raw]
            measured = latency(lambda given: program(*given), inputs, arguments.repeats)
            print(f"batch {size:>5,}  {PROGRAM_FILE}  {measured}")


if __name__ == "__main__":
    main()
