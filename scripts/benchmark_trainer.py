"""The rate of scripts/train.py's loop, reading from its on-disk cache, beside that of its step alone.

The loader, the loop, the TensorBoard log and the settings are those of a long run of that command. The
tables have the workload's full sizes, since its ids are written straight into the cache's format.
Checkpoints, which a run's rate leaves out too, are not written.
"""

import argparse
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from bench.training import NUM_DENSE
from bench.workloads import MAIN, NUM_BATCHES, Workload
from recsys.config.composing import Request
from recsys.config.settings import TrainerSettings, TrainSettings
from recsys.data import Batch, Loader, Split
from recsys.data.arrays import make_bags
from recsys.data.cache.preparation import CACHE_VERSION
from recsys.data.cache.split import SplitWriter
from recsys.data.entries import build_once, entry_name
from recsys.data.features.records import EncodedRows, RecordLayout
from recsys.devices import choose_device
from recsys.models.description import ModelDescription
from recsys.training.callbacks import Callbacks
from recsys.training.loop import Schedule, StopRequest, Trainer
from recsys.training.optimizers import Optimizers
from recsys.training.progress import Progress
from recsys.training.reporting.scalars import TensorBoardLog
from recsys.training.step import TrainStep

MODELS = {
    "kaggle": {"name": "dlrm_kaggle"},
    "onehot": {"name": "dlrm_1tb", "embedding_dim": 128, "top_mlp": [1024, 1024, 512, 256]},
    "multihot": {"name": "dcn_v2_mlperf"},
}
ROWS = {"kaggle": 16_000_000, "onehot": 14_000_000, "multihot": 5_000_000}
PIECE_ROWS = 16_384


def record_layout(workload: Workload) -> RecordLayout:
    features = tuple(spec.name for spec in workload.specs())
    bags = tuple(feature for feature, bag in zip(features, workload.bags, strict=True) if bag > 1)
    return RecordLayout(NUM_DENSE, features, bags)


def write_rows(workload: Workload, rows: int, device: torch.device, folder: Path) -> None:
    """The workload's ids, with random numbers and labels. The first piece is for validation too."""
    layout, random = record_layout(workload), np.random.default_rng(0)
    train, valid = (SplitWriter(folder / f"{name}.records", layout) for name in ("train", "valid"))
    size = -(-rows // NUM_BATCHES)
    for part, batch in enumerate(replace(workload, batch_size=size).batches(device)):
        columns = batch.values.cpu().split([size * bag for bag in workload.bags])
        whole = {name: own.view(size, -1).numpy() for name, own in zip(layout.features, columns, strict=True)}
        for start in range(0, size, PIECE_ROWS):
            ids = {name: own[start : start + PIECE_ROWS] for name, own in whole.items()}
            records = np.empty(min(PIECE_ROWS, size - start), layout.dtype)
            records["label"] = random.integers(2, size=len(records))
            records["dense"] = random.random((len(records), NUM_DENSE), np.float32)
            records["ids"] = np.hstack([ids[name] for name in layout.singles])
            bags = {
                name: make_bags(np.full(len(records), ids[name].shape[1]), ids[name].ravel())
                for name in layout.bags
            }
            for writer in (train, valid) if part == start == 0 else (train,):
                writer.write(EncodedRows(records, bags))


def build_step(config: TrainSettings, workload: Workload, device: torch.device) -> TrainStep:
    options, tables = config.model.tower_options(), tuple(workload.specs())
    torch.manual_seed(config.seed)
    model = ModelDescription(config.model.name, options, num_dense=NUM_DENSE, tables=tables).build(device)
    step = TrainStep(model, Optimizers(model, config.optimizer), device=device, seed=config.seed)
    step.speed_up(workload.batch_size, compiled=device.type == "cuda", replayed=device.type == "cuda")
    return step


def step_rate(step: TrainStep, batches: list[Batch], steps: int) -> float:
    """Samples a second, from batches that are ready in host memory."""
    step.model.train()
    start = time.perf_counter()
    for batch in islice(cycle(batches), steps):
        step([(batch, 0)], len(batch))
    step.count.item()  # Waits for the device.
    return steps * len(batches[0]) / (time.perf_counter() - start)


def measure(name: str, workload: Workload, folder: Path, *, rows: int, epochs: int) -> None:
    start, device = time.perf_counter(), choose_device("auto")
    config = Request.of({"model": MODELS[name]}).from_scratch()
    entry = folder / f"{name}-{entry_name([CACHE_VERSION, repr(workload), rows])}"
    build_once(entry, partial(write_rows, workload, rows, device))
    loader = partial(Loader, batch_size=workload.batch_size, pin_memory=device.type == "cuda")
    train = loader(Split(entry / "train.records", record_layout(workload)), shuffle=True)
    valid = loader(Split(entry / "valid.records", record_layout(workload)), shuffle=False)
    prepared = time.perf_counter()

    step, ready = build_step(config, workload, device), list(islice(train.epoch(0), NUM_BATCHES))
    step_rate(step, ready, NUM_BATCHES)  # Compiles and captures.
    print(
        f"{name} on {device}: {len(train.split):,} rows in batches of {workload.batch_size:,}; "
        f"{len(workload.rows)} tables of {sum(workload.rows):,} rows in all, the largest "
        f"{max(workload.rows):,}, by {workload.dim}\n"
        f"data {prepared - start:.1f} s, model and warm-up {time.perf_counter() - prepared:.1f} s",
        flush=True,
    )
    schedule = Schedule(len(train), config.trainer.warmup_steps, config.trainer.decay_fraction)
    progress = Progress()
    with (
        tempfile.TemporaryDirectory() as logs,
        closing(TensorBoardLog(Path(logs), progress, data_source="synthetic")) as scalars,
    ):
        trainer = Trainer(
            step, progress, StopRequest(), lambda state: None, None, 1, schedule, Callbacks([scalars])
        )
        trainer.run(train, valid, TrainerSettings(epochs))

    alone = step_rate(step, ready, len(train))
    rates = {"step alone": alone} | {f"epoch {own.epoch}": own.samples_per_second for own in progress.history}
    for title, rate in rates.items():
        micros = workload.batch_size / rate * 1e6
        print(f"{title}: {rate:,.0f} samples/s, {micros:,.0f} µs a step, {rate / alone:.0%}")
    print("Epoch 1 also maps the cache's pages, pins memory, opens the log and compiles for the short batch.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=list(MODELS))
    parser.add_argument("folder", type=Path, help="where the cache is kept between calls")
    parser.add_argument("--rows", type=int, help=f"in an epoch; by default {ROWS}")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--table-rows", type=int, help="cap each table, for a machine with less memory")
    options = parser.parse_args()

    workload = MAIN[options.workload]
    rows = ROWS[options.workload] if options.rows is None else options.rows
    if rows < NUM_BATCHES * workload.batch_size:
        parser.error(f"--rows must be at least {NUM_BATCHES * workload.batch_size}")
    if options.table_rows:
        workload = workload.capped(options.table_rows)
    measure(options.workload, workload, options.folder, rows=rows, epochs=options.epochs)


if __name__ == "__main__":
    main()
