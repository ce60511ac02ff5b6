"""The contenders for the forward pass on 8-bit and 4-bit tables."""

import torch

from bench.lookups import Entry, Job, our_tables
from recsys.layers import QuantizedEmbeddingBagCollection


def _bits(job: Job) -> int:
    return int(job.case.removeprefix("int"))


def _packed(job: Job) -> QuantizedEmbeddingBagCollection:
    return QuantizedEmbeddingBagCollection.from_float(our_tables(job), bits=_bits(job))


def ours(job: Job) -> Entry:
    tables = _packed(job)
    return Entry(lambda index: tables(job.batches[index]), lambda: tables(job.batches[0]))


def fbgemm(job: Job) -> Entry:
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
