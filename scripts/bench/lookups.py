"""The contenders for lookups and for the lookup + backward + row-wise Adagrad step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.workloads import Workload
from recsys import JaggedBatch, layers
from recsys.optim import RowWiseAdagrad

LEARNING_RATE, EPS = 0.01, 1e-8


class Job(NamedTuple):
    case: str
    workload: Workload
    batches: list[JaggedBatch]
    device: torch.device

    @property
    def table_dtype(self) -> torch.dtype:
        """Outputs and their gradients are fp32 either way."""
        return torch.float16 if self.case.endswith("fp16") else torch.float32


class Entry(NamedTuple):
    call: Callable[[int], object]  # what is timed, given the number of a batch
    result: Callable[[], Tensor] | None  # what contenders must agree on; None if this one does other work


def _forward_or_step(job: Job, forward: Callable[[int], Tensor], update: Callable[[], object]) -> Entry:
    infer = torch.no_grad()(forward)
    if job.case == "forward":
        return Entry(infer, lambda: infer(0))
    gradient = job.workload.output_gradient(job.device)

    def step(index: int) -> None:
        forward(index).backward(gradient)
        update()

    def output_after_a_step() -> Tensor:
        step(0)
        return infer(0)

    return Entry(step, output_after_a_step)


def our_tables(job: Job, **options: Any) -> layers.EmbeddingBagCollection:
    with torch.device("meta"):
        tables = layers.EmbeddingBagCollection(job.workload.specs(), **options)
    for index, weight in enumerate(tables.to_empty(device=job.device).parameters()):
        job.workload.fill(weight, index)
    return tables


def ours(job: Job) -> Entry:
    tables = our_tables(job, dtype=job.table_dtype, output_dtype=torch.float32)
    optimizer = RowWiseAdagrad(tables.parameters(), lr=LEARNING_RATE)
    return _forward_or_step(job, lambda index: tables(job.batches[index]), optimizer.step)


def fbgemm_tables(job: Job, cache_fraction: float | None = None) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    on_gpu = job.device.type == "cuda"
    where = (
        (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        if on_gpu
        else (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    )
    cache = {}
    if cache_fraction is not None:
        # Without `uvm_host_mapped` it takes managed memory, which can hang a GPU.
        cache = {"cache_load_factor": cache_fraction, "uvm_host_mapped": True}
        where = (tbe.EmbeddingLocation.MANAGED_CACHING, tbe.ComputeDevice.CUDA)
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, job.workload.dim, *where) for rows in job.workload.rows],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
        eps=EPS,
        weights_precision=tbe.SparseType.from_dtype(job.table_dtype),
        bounds_check_mode=tbe.BoundsCheckMode.V2_IGNORE if on_gpu else tbe.BoundsCheckMode.IGNORE,
        embedding_table_index_type=torch.int32,
        embedding_table_offset_type=torch.int32,
        device=job.device,
        **cache,
    )


def _fused_peer(job: Job, tables: Any) -> Entry:
    """Both peers update their tables in backward."""
    for index, weight in enumerate(tables.split_embedding_weights()):
        job.workload.fill(weight, index)
    inputs = [(batch.values, batch.offsets, batch.weights) for batch in job.batches]
    return _forward_or_step(job, lambda index: tables(*inputs[index]), lambda: None)


def fbgemm(job: Job) -> Entry:
    return _fused_peer(job, fbgemm_tables(job))


def torchrec_triton(job: Job) -> Entry:
    """At its fastest, which is with no bounds check."""
    from torchrec.distributed.triton_tbe import triton_table_batched_embeddings as tbe

    tables = tbe.TritonTableBatchedEmbeddingBags(
        [(rows, job.workload.dim) for rows in job.workload.rows],
        weights_precision=job.table_dtype,
        learning_rate=LEARNING_RATE,
        eps=EPS,
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        device=job.device,
        bag_size_hints=list(job.workload.bags),
        enable_triton_tbe_optimizations=True,
    )
    tables.bounds_check_mode = tbe.BoundsCheckMode.NONE
    return _fused_peer(job, tables)


def _by_table(batch: JaggedBatch) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    counts = batch.lengths.sum(1).tolist()
    offsets = batch.offsets[:-1].view(batch.num_features, -1)
    weights = [None] * len(counts) if batch.weights is None else batch.weights.split(counts)
    return list(zip(batch.values.split(counts), offsets - offsets[:, :1], weights, strict=True))


def pytorch(job: Job) -> Entry:
    """A loop of `nn.EmbeddingBag`. Lacking row-wise Adagrad, a GPU steps with SGD and a CPU with Adagrad."""
    bags = nn.ModuleList()
    for index, rows in enumerate(job.workload.rows):
        job.workload.fill(weight := torch.empty(rows, job.workload.dim, device=job.device), index)
        bags.append(nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True))
    rule = torch.optim.Adagrad if job.device.type == "cpu" and job.case == "step" else torch.optim.SGD
    optimizer, inputs = rule(bags.parameters(), lr=LEARNING_RATE), list(map(_by_table, job.batches))

    def forward(index: int) -> Tensor:
        return torch.cat([bag(*arguments) for bag, arguments in zip(bags, inputs[index], strict=True)], 1)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    entry = _forward_or_step(job, forward, update)
    return entry._replace(result=None) if job.case == "step" else entry


def drop_in(namespace: Any, job: Job) -> Entry:
    """Forward and dense backward of one table, with the layers of `recsys.layers` or of `torch.nn`."""
    workload, pooled = job.workload, job.case.startswith("bag")
    workload.fill(weight := torch.empty(workload.rows[0], workload.dim, device=job.device), 0)
    kind, options = (namespace.EmbeddingBag, {"mode": "sum"}) if pooled else (namespace.Embedding, {})
    by_frequency = job.case.endswith("freq")
    layer = kind.from_pretrained(weight, freeze=False, scale_grad_by_freq=by_frequency, **options)
    ids = [batch.values.long().view(workload.batch_size, -1) for batch in job.batches]
    gradient = workload.output_gradient(job.device)
    if not pooled:
        gradient = gradient[:, None].repeat(1, ids[0].shape[1], 1)

    def call(index: int) -> Tensor:
        return torch.autograd.grad(layer(ids[index]), layer.weight, gradient)[0]

    # On a CPU, nn.EmbeddingBag scales by the wrong frequencies.
    comparable = not (by_frequency and pooled and job.device.type == "cpu")
    return Entry(call, (lambda: call(0)) if comparable else None)
