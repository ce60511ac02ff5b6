"""The steady rate of scripts/train.py from its on-disk cache, on a benchmark workload's ids and tower."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from bench.training import NUM_DENSE
from bench.workloads import MAIN, NUM_BATCHES, Workload

MODELS = {
    "kaggle": ["model=dlrm_kaggle"],
    "onehot": ["model=dlrm_1tb", "model.embedding_dim=128", "model.top_mlp=[1024,1024,512,256]"],
    "multihot": ["model=dcn_v2_mlperf"],
}


def write_rows(workload: Workload, rows: int, folder: Path) -> None:
    """Parquet files with the workload's ids, and random numbers and labels."""
    folder.mkdir(parents=True)
    size, random = -(-rows // NUM_BATCHES), np.random.default_rng(0)
    for part, batch in enumerate(replace(workload, batch_size=size).batches(torch.device("cpu"))):
        columns: dict[str, object] = {"label": random.integers(2, size=size)}
        columns |= {f"x{index}": random.random(size, np.float32) for index in range(NUM_DENSE)}
        for index, ids in enumerate(batch.values.split([size * bag for bag in workload.bags])):
            bag = workload.bags[index]
            lists = pa.ListArray.from_arrays(np.arange(size + 1, dtype=np.int32) * bag, ids.numpy())
            columns[f"t{index}"] = lists if bag > 1 else ids.numpy()
        pq.write_table(pa.table(columns), folder / f"part{part}.parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=list(MODELS))
    parser.add_argument("folder", type=Path, help="where the rows and their cache are kept between calls")
    parser.add_argument("--rows", type=int, default=4_000_000)
    options = parser.parse_args()

    workload, rows = MAIN[options.workload], options.folder / f"{options.workload}-{options.rows}"
    if not rows.exists():
        write_rows(workload, options.rows, rows)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        settings = {
            "dataset.path": json.dumps(str(rows), ensure_ascii=False),
            "dataset.cache_dir": json.dumps(str(options.folder / "cache"), ensure_ascii=False),
            "dataset.label": "label",
            "dataset.encoding": "hash",
            "dataset.dense_buckets": 0,
            "dataset.valid_fraction": 0.005,
            "dataset.test_fraction": 0.005,
            "trainer.batch_size": workload.batch_size,
            "trainer.epochs": 2,
            "trainer.compile": torch.cuda.is_available(),
            "trainer.cuda_graph": torch.cuda.is_available(),
            "output_dir": json.dumps(str(run), ensure_ascii=False),
        }
        command = [sys.executable, Path(__file__).with_name("train.py"), "dataset=custom"]
        command += [*MODELS[options.workload], *(f"{key}={value}" for key, value in settings.items())]
        subprocess.run(command, check=True, stdout=sys.stderr)  # type: ignore[arg-type]
        rate = json.loads((run / "metrics.json").read_text())["epochs"][-1]["samples_per_second"]
    step = workload.batch_size / rate * 1e6
    print(f"{options.workload}, second epoch: {rate:,.0f} samples/s, {step:,.0f} µs a step")


if __name__ == "__main__":
    main()
