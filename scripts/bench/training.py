"""The contenders for a whole training step, from batches in pinned host memory to updated weights."""

import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.lookups import LEARNING_RATE, Entry, Job, our_tables
from recsys.config.settings import OptimizerSettings
from recsys.data import Batch
from recsys.models import DLRM, ClickModel, DCNv2
from recsys.training.optimizers import Optimizers
from recsys.training.step import TrainStep
from recsys.training.world import ALONE, World

NUM_DENSE = 13
DENSE_LEARNING_RATE = 1e-4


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
    tables = our_tables(job) if tables is None else tables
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
        RowWiseAdagrad, model.sparse_arch.parameters(), {"lr": LEARNING_RATE, "eps": 1e-8}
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
