"""Time lookups, updates and whole steps beside FBGEMM, TorchRec and plain PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import chain, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import training
from benchmarks.common import chart, runner, timing
from benchmarks.common.runner import Result, Row
from benchmarks.common.workloads import (
    DROP_IN,
    EPS,
    LEARNING_RATE,
    MAIN,
    OTHERS,
    Entry,
    Job,
    Workload,
    scaled_down,
)
from recsys import JaggedBatch, layers
from recsys.optim import RowWiseAdagrad

Contenders = dict[str, Callable[[Job], Entry]]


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


def ours(job: Job) -> Entry:
    tables = job.our_tables(dtype=job.table_dtype, output_dtype=torch.float32)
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
        stochastic_rounding=job.table_dtype == torch.float16,  # Or it rounds fp32 tables to fp16 too.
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


def _bits(job: Job) -> int:
    return int(job.case.removeprefix("int"))


def _packed(job: Job) -> layers.QuantizedEmbeddingBagCollection:
    return layers.QuantizedEmbeddingBagCollection.from_float(job.our_tables(), bits=_bits(job))


def ours_quantized(job: Job) -> Entry:
    tables = _packed(job)
    return Entry(lambda index: tables(job.batches[index]), lambda: tables(job.batches[0]))


def fbgemm_quantized(job: Job) -> Entry:
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    bits, dim, sources = _bits(job), job.workload.dim, _packed(job).state_dict()
    where = tbe.EmbeddingLocation.DEVICE if job.device.type == "cuda" else tbe.EmbeddingLocation.HOST
    tables = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(name, len(rows), dim, tbe.SparseType(f"int{bits}"), where) for name, rows in sources.items()],
        device=torch.cuda.current_device() if job.device.type == "cuda" else "cpu",
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        output_dtype=tbe.SparseType.FP32,
    )
    tables.initialize_weights()
    for (codes, scale_and_bias), rows in zip(tables.split_embedding_weights(), sources.values(), strict=True):
        code_bytes = dim * bits // 8
        codes.copy_(rows[:, :code_bytes])
        tail = rows[:, code_bytes:].contiguous()
        scale_and_bias.copy_(tail.view(torch.float32).half().view(torch.uint8) if bits == 8 else tail)
    inputs = [(batch.values, batch.offsets, batch.weights) for batch in job.batches]
    return Entry(lambda index: tables(*inputs[index]), lambda: tables(*inputs[0]))


_FUSED: Contenders = {
    "recsys": ours,
    "fbgemm": fbgemm,
    "torchrec-triton": torchrec_triton,
}
_LOOKUPS: Contenders = _FUSED | {"pytorch": pytorch}
_DROP_INS: Contenders = {"recsys": partial(drop_in, layers), "pytorch": partial(drop_in, nn)}
_QUANTIZED: Contenders = {"recsys": ours_quantized, "fbgemm": fbgemm_quantized}
DROP_IN_CASES = ("bag", "bag-freq", "embedding", "embedding-freq")
CASES: dict[str, Contenders] = {
    "forward": _LOOKUPS,
    "step": _LOOKUPS,
    "step-fp16": _FUSED,
    **dict.fromkeys(("int8", "int4"), _QUANTIZED),
    "train": {"recsys": training.ours, "torchrec": training.torchrec},
    **dict.fromkeys(DROP_IN_CASES, _DROP_INS),
}
PEER_MODULES = {
    "fbgemm": "fbgemm_gpu",
    "torchrec": "torchrec",
    "torchrec-triton": "torchrec.distributed.triton_tbe",
}
# Relative error. On a GPU, FBGEMM decodes quantized rows to fp16. Updates to fp16 are rounded at random.
TOLERANCES = {"step-fp16": 1e-3, "int8": 2e-3, "int4": 2e-3, "train": 1e-3}
# FBGEMM computes a gradient for per-sample weights even if nobody asks for one.
UNREQUESTED_KERNEL = "grad_indice_weights"


def _applies(case: str, name: str, workload: Workload) -> bool:
    return (case in DROP_IN_CASES) == (name in DROP_IN) and (case != "train" or workload.tower is not None)


def _can_run(contender: str, device: torch.device) -> bool:
    if contender == "torchrec-triton" and (device.type != "cuda" or not _can_run("torchrec", device)):
        return False
    return contender not in PEER_MODULES or find_spec(PEER_MODULES[contender]) is not None


def _check_and_time(job: Job, contender: str, expected: Tensor | None) -> tuple[Row, Tensor | None]:
    """Also returns the result that later contenders must agree with."""
    baseline, row = timing.free_memory(job.device), {}
    entry = CASES[job.case][contender](job)
    if entry.result is not None:
        result = entry.result().detach().float()
        if expected is None:
            expected = result
            baseline += result.nbytes
        else:
            row["error"] = error = float((result - expected).norm() / expected.norm())
            if not error <= TOLERANCES.get(job.case, 1e-4):
                raise AssertionError(f"{contender} differs by {error:.2g} on {job.case}")
        del result
    return row | timing.measure(entry.call, job.device, profiled=False, baseline=baseline), expected


def _profile(job: Job, contender: str) -> Row:
    timing.free_memory(job.device)
    call = CASES[job.case][contender](job).call
    return timing.measure(call, job.device, profiled=True, apart=UNREQUESTED_KERNEL)


def measure(
    workloads: dict[str, Workload], cases: list[str], contenders: list[str], device: torch.device
) -> Iterator[Result]:
    rate = timing.copy_rate(device)
    for profiled, (name, workload) in product(runner.passes(device), workloads.items()):
        batches = workload.batches(device)
        for case in (case for case in cases if _applies(case, name, workload)):
            job, expected = Job(case, workload, batches, device), None
            floor = workload.floor_bytes(case, batches[0])
            for contender in (contender for contender in CASES[case] if contender in contenders):
                key = {"workload": name, "case": case, "contender": contender}
                if not _can_run(contender, device):
                    yield key, {"status": "absent"}
                elif profiled:
                    yield key, _profile(job, contender)
                else:
                    figures, expected = _check_and_time(job, contender, expected)
                    yield key, figures | ({"floor_us": floor / rate} if floor else {})


def main(arguments: list[str] | None = None) -> None:
    known, parser = MAIN | DROP_IN | OTHERS, runner.Parser(__doc__)
    parser.add_choices("--workloads", [*known, "others"], [*MAIN, *DROP_IN])
    parser.add_choices("--cases", CASES)
    parser.add_choices("--contenders", chain(*CASES.values()))
    parser.add_argument("--full-size", action="store_true", help="do not scale the workloads down on a CPU")
    parser.add_argument("--one-thread", action="store_true", help="run backward on the calling thread")
    parser.add_argument("--chart", type=Path, help="also draw the GPU times into this picture")
    options = parser.parse_args(arguments)
    if options.chart and options.device.type != "cuda":
        parser.error("--chart shows GPU times, so it needs --device cuda")

    torch.autograd.set_multithreading_enabled(not options.one_thread)
    names = [name for choice in options.workloads for name in (OTHERS if choice == "others" else [choice])]
    workloads, note = {name: known[name] for name in names}, ""
    if options.device.type == "cpu" and not options.full_size:
        workloads, note = scaled_down(workloads, 20_000, 128)
    rows = runner.report(measure(workloads, options.cases, options.contenders, options.device), options, note)
    if options.chart:
        chart.draw(options.chart, rows)


if __name__ == "__main__":
    main()
