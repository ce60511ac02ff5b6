"""The rate of scripts/train.py's loop, reading from its on-disk cache, beside that of its step alone.

The loader, the loop, the TensorBoard log and the settings are those of a long run of that command. The
tables have the workload's full sizes, since its ids are written straight into the cache's format.
Checkpoints, which a run's rate leaves out too, are not written.

The contenders for the whole step, which `benchmarks.embedding` times as its case `train`, are here too.
"""

import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.common import runner
from benchmarks.common.runner import Options, Result
from benchmarks.common.workloads import EPS, LEARNING_RATE, MAIN, NUM_BATCHES, Entry, Job, Workload
from recsys.config.composing import Request
from recsys.config.settings import OptimizerSettings, TrainerSettings, TrainSettings
from recsys.data import Batch, Loader, Split
from recsys.data.cache.split import SplitWriter
from recsys.data.encode.records import Column, EncodedRows, RecordLayout
from recsys.data.entries import CACHE_VERSION, build_once, entry_name
from recsys.devices import choose_device
from recsys.models import DLRM, ClickModel, DCNv2
from recsys.models.description import ModelDescription
from recsys.training.callbacks import Callbacks
from recsys.training.loop import Trainer, evaluate
from recsys.training.optimizers import Optimizers, Schedule
from recsys.training.progress import Progress
from recsys.training.reporting.scalars import TensorBoardLog
from recsys.training.step import TrainStep
from recsys.training.stopping import StopRequest
from recsys.training.world import ALONE, World

NUM_DENSE = 13
DENSE_LEARNING_RATE = 1e-4
MODELS = {
    "kaggle": {"name": "dlrm_kaggle"},
    "onehot": {"name": "dlrm_1tb", "embedding_dim": 128, "top_mlp": [1024, 1024, 512, 256]},
    "multihot": {"name": "dcn_v2_mlperf"},
}
ROWS = {"kaggle": 16_000_000, "onehot": 14_000_000, "multihot": 5_000_000}
PIECE_ROWS = 16_384


def _host_batches(job: Job) -> list[Batch]:
    generator, size = torch.Generator().manual_seed(2), job.workload.batch_size
    batches = [
        Batch(
            torch.rand(size, NUM_DENSE, generator=generator),
            sparse.to("cpu"),
            torch.randint(2, (size,), generator=generator).float(),
        )
        for sparse in job.batches
    ]
    return [batch.pin_memory() for batch in batches] if job.device.type == "cuda" else batches


def _our_tower(job: Job) -> nn.Module:
    workload, tower = job.workload, job.workload.tower
    assert tower is not None
    shape: dict[str, Any] = {
        "num_dense": NUM_DENSE,
        "num_sparse": len(workload.rows),
        "embedding_dim": workload.dim,
        "bottom_mlp": tower.bottom[:-1],
        "top_mlp": tower.top,
    }
    torch.manual_seed(3)
    if tower.cross_layers:
        return DCNv2(**shape, cross_layers=tower.cross_layers, cross_rank=tower.cross_rank)
    return DLRM(**shape)


def _spread(logits: Tensor) -> Tensor:
    """A fresh model's logits are mostly its last bias, which would hide any disagreement."""
    return logits - logits.mean()


def ours(job: Job, tables: Any = None, world: World = ALONE) -> Entry:
    """The step of `scripts/train.py` on a long run."""
    tables = job.our_tables() if tables is None else tables
    model, batches = ClickModel(tables, _our_tower(job).to(job.device)), _host_batches(job)
    config = OptimizerSettings(job.workload.optimizer, LEARNING_RATE, 0.0, DENSE_LEARNING_RATE, 0.0)
    step = TrainStep(model, Optimizers(model, config), device=job.device, seed=0, world=world)
    size, on_gpu = job.workload.batch_size, job.device.type == "cuda"
    step.speed_up(size, compiled=on_gpu, replayed=on_gpu)
    first = batches[0].to(job.device)
    return Entry(
        lambda index: step([(batches[index], world.rank * size)], size),
        torch.no_grad()(lambda: _spread(model(first.dense, first.sparse))),
    )


@torch.no_grad()
def _copy_tower(job: Job, model: Any) -> None:
    """Give TorchRec's `model` the dense weights of our tower."""
    tower = _our_tower(job)
    cross = getattr(model.inter_arch, "crossnet", None)
    layers = () if cross is None else zip(cross.V_kernels, cross.W_kernels, cross.bias, strict=True)
    theirs = [*model.dense_arch.parameters(), *itertools.chain(*layers), *model.over_arch.parameters()]
    for target, source in zip(theirs, tower.parameters(), strict=True):
        target.copy_(source)
    if cross is None:
        # They list the pairs of vectors by the upper triangle, and we by the lower.
        vectors, dim = len(job.workload.rows) + 1, job.workload.dim
        low, high = torch.triu_indices(vectors, vectors, offset=1)
        first_top = next(model.over_arch.parameters())
        first_top[:, dim:] = first_top[:, dim + high * (high - 1) // 2 + low]


def torchrec(job: Job) -> Entry:
    """One rank, table-wise and fused, under the pipeline that overlaps copies with compute."""
    import torchrec as rec
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import BoundsCheckMode
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.datasets.utils import Batch as TheirBatch
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, planner
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.models import dlrm
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    workload, tower, on_gpu = job.workload, job.workload.tower, job.device.type == "cuda"
    assert tower is not None
    device = torch.empty(0, device=job.device).device
    if not dist.is_initialized():
        store = f"file://{tempfile.mkdtemp()}/store"
        dist.init_process_group("nccl" if on_gpu else "gloo", init_method=store, rank=0, world_size=1)
    names = [spec.name for spec in workload.specs()]
    configs = [
        rec.EmbeddingBagConfig(
            name=name, num_embeddings=rows, embedding_dim=workload.dim, feature_names=[name]
        )
        for name, rows in zip(names, workload.rows, strict=True)
    ]
    shape = (
        rec.EmbeddingBagCollection(configs, device=torch.device("meta")),
        NUM_DENSE,
        [*tower.bottom],
        [*tower.top, 1],
    )
    if tower.cross_layers:
        model = dlrm.DLRM_DCN(*shape, tower.cross_layers, tower.cross_rank, dense_device=device)
    else:
        model = dlrm.DLRM(*shape, dense_device=device)
    _copy_tower(job, model)
    _apply_optimizer_in_backward(
        RowWiseAdagrad, model.sparse_arch.parameters(), {"lr": LEARNING_RATE, "eps": EPS}
    )

    checks = BoundsCheckMode.V2_IGNORE if on_gpu else BoundsCheckMode.IGNORE
    sharders, trained = [EmbeddingBagCollectionSharder()], dlrm.DLRMTrain(model)
    fused = planner.ParameterConstraints(["table_wise"], ["fused"], bounds_check_mode=checks)
    plan = planner.EmbeddingShardingPlanner(
        planner.Topology(world_size=1, compute_device=device.type, hbm_cap=2**40 if on_gpu else None),
        batch_size=workload.batch_size,
        constraints=dict.fromkeys(names, fused),
    ).plan(trained, sharders)
    # With one rank there is nothing for DDP to average.
    sharded = DistributedModelParallel(
        trained, device=device, plan=plan, sharders=sharders, init_data_parallel=False
    )
    model.inter_arch.to(device)
    tables = model.sparse_arch.embedding_bag_collection.state_dict()
    for index, name in enumerate(names):
        workload.fill(tables[f"embedding_bags.{name}.weight"].local_shards()[0].tensor, index)

    dense = [parameter for name, parameter in model.named_parameters() if not name.startswith("sparse_arch")]
    optimizer = torch.optim.AdamW(dense, lr=DENSE_LEARNING_RATE, weight_decay=0.0, fused=True)
    batches = [
        TheirBatch(
            batch.dense,
            rec.KeyedJaggedTensor(names, batch.sparse.values, lengths=batch.sparse.lengths.flatten()),
            batch.labels,
        )
        for batch in _host_batches(job)
    ]
    stream: Iterator[Any] = itertools.cycle([batch.pin_memory() for batch in batches] if on_gpu else batches)
    pipeline = TrainPipelineSparseDist(sharded, optimizer, device)

    def call(_: int) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            pipeline.progress(stream)

    return Entry(call, torch.no_grad()(lambda: _spread(sharded(batches[0].to(device))[1][1])))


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
        whole = {
            name: column.view(size, -1).numpy() for name, column in zip(layout.features, columns, strict=True)
        }
        for start in range(0, size, PIECE_ROWS):
            ids = {name: column[start : start + PIECE_ROWS] for name, column in whole.items()}
            count = min(PIECE_ROWS, size - start)
            labels = {"labels": random.integers(2, size=count).astype(np.float32)}
            features = [
                Column(each.ravel(), np.full(count, each.shape[1]) if name in layout.bags else None)
                for name, each in ids.items()
            ]
            encoded = EncodedRows(random.random((count, NUM_DENSE), np.float32), features, labels)
            for writer in (train, valid) if part == start == 0 else (train,):
                writer.write(encoded)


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
    for batch in itertools.islice(itertools.cycle(batches), steps):
        step([(batch, 0)], len(batch))
    step.count.item()  # Waits for the device.
    return steps * len(batches[0]) / (time.perf_counter() - start)


def measure(workload: Workload, options: Options) -> Iterator[Result]:
    name, rows, device = options.workload, options.rows, choose_device(str(options.device))
    config = Request.of({"model": MODELS[name]}).from_scratch().for_rows(rows)
    entry = options.folder / f"{name}-{entry_name([CACHE_VERSION, repr(workload), rows])}"
    build_once(entry, partial(write_rows, workload, rows, device))
    loader = partial(Loader, batch_size=workload.batch_size, pin_memory=device.type == "cuda")
    train = loader(Split(entry / "train.records", record_layout(workload)), shuffle=True)
    valid = loader(Split(entry / "valid.records", record_layout(workload)), shuffle=False)

    step, ready = build_step(config, workload, device), list(itertools.islice(train.epoch(0), NUM_BATCHES))
    step_rate(step, ready, NUM_BATCHES)  # Compiles and captures.
    rows_on = "device" if not options.from_host and step.feed_from_device(train) else "host"
    schedule = Schedule(len(train), config.trainer.warmup_steps, config.trainer.decay_fraction)
    progress = Progress()
    with (
        tempfile.TemporaryDirectory() as logs,
        closing(TensorBoardLog(Path(logs), progress, data_source="synthetic")) as scalars,
    ):
        trainer = Trainer(
            step, progress, StopRequest(), lambda state: None, None, 1, schedule, Callbacks([scalars])
        )
        trainer.run(
            train, lambda: evaluate(step.model, valid, device).compute(), TrainerSettings(options.epochs)
        )

    alone = step_rate(step, ready, len(train))
    rates = {"step alone": alone} | {
        f"epoch {result.epoch}": result.samples_per_second for result in progress.history
    }
    for title, rate in rates.items():
        figures = {"samples_per_s": rate, "step_us": workload.batch_size / rate * 1e6, "share": rate / alone}
        yield {"workload": name, "rows": len(train.split), "rows_on": rows_on, "case": title}, figures


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_argument("workload", choices=list(MODELS))
    parser.add_argument("folder", type=Path, help="where the cache is kept between calls")
    parser.add_argument("--rows", type=int, help=f"in an epoch; by default {ROWS}")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--table-rows", type=int, help="cap each table, for a machine with less memory")
    parser.add_argument("--from-host", action="store_true", help="as for rows that do not fit on the GPU")
    options = parser.parse_args(arguments)

    workload, options.rows = MAIN[options.workload], options.rows or ROWS[options.workload]
    if options.rows < NUM_BATCHES * workload.batch_size:
        parser.error(f"--rows must be at least {NUM_BATCHES * workload.batch_size}")
    note = "Epoch 1 also opens the log, and from the host maps the cache's pages and pins memory."
    if options.table_rows:
        workload = workload.capped(options.table_rows)
        note += f" Tables have at most {options.table_rows:,} rows."
    runner.report(measure(workload, options), options, note)


if __name__ == "__main__":
    main()
