"""Compile every kernel for the GPU architecture given as argument, without a GPU, and print their names.

The layers make the launches, so each kernel is compiled with arguments that it really gets. For sm_90 that is
every set of them, and for another architecture the first.
"""

import sys
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver
from triton.tools.tensor_descriptor import TensorDescriptor

from recsys import JaggedBatch, TableSpec, optim
from recsys.distributed.ranks import Ranks
from recsys.kernels.common.launch import Launcher
from recsys.kernels.common.sort import radix_sort
from recsys.layers import (
    EmbeddingBag,
    EmbeddingBagCollection,
    MultiEmbedding,
    QuantizedEmbeddingBagCollection,
    ShardedEmbeddingBagCollection,
    softmax_loss,
)
from recsys.layers.sharded.capacities import Capacities
from recsys.models.attention import TargetAttention
from recsys.models.mlp import fused
from recsys.ops.backends import retrieval_for
from recsys.optim.dense import RoundingAdamW
from tests.models.test_fused_towers import build, results

COMPILED = set()


def compile_instead(kernel, *arguments, grid, warmup, launch=JITFunction.run, **options):
    if sys.argv[1] == "90" or kernel.__name__ not in COMPILED:
        assert launch(kernel, *arguments, grid=grid, warmup=True, **options).asm["cubin"]
    COMPILED.add(kernel.__name__)
    print(kernel.__name__)
    return mock.Mock()  # `Launcher` checks the order of the arguments only for a kernel that was compiled.


def with_plain_numbers(launcher, programs, tensors, *numbers, launch=Launcher._through_triton):
    """`Launcher` checks the parameters, but Triton would specialise on the dtype of a tensor all the same."""
    assert all(isinstance(number, int | float | TensorDescriptor | None) for number in numbers), numbers
    launch(launcher, programs, tensors, *numbers)


def train(layer, inputs, optimizer=None, clip=False):
    layer(inputs).sum().backward()
    if clip:
        optim.clip_grad_norm_(layer.parameters(), 1.0)
    if optimizer:
        optimizer.step()


def launch_everything():
    ids, lengths = torch.zeros(600, dtype=torch.int32), torch.full((3, 50), 4)
    specs = [
        TableSpec(
            mode, num_embeddings=9, embedding_dim=dim, mode=mode, padding_idx=1, scale_grad_by_freq=True
        )
        for mode, dim in (("sum", 3), ("mean", 16), ("max", 33))
    ]
    batch = JaggedBatch.from_lengths(ids, lengths, torch.ones(600, requires_grad=True))
    train(EmbeddingBagCollection(specs), batch)
    tables = EmbeddingBagCollection(specs, dtype=torch.bfloat16)
    train(tables, batch, optim.SparseAdam(tables.parameters(), weight_decay=0.1), clip=True)
    for dim, dtype, optimizer, lr in (
        (128, torch.float32, optim.RowWiseAdagrad, torch.tensor(0.1)),
        (1, torch.float64, optim.SparseSGD, 0.1),
        (4096, torch.float16, optim.SparseAdagrad, 0.1),
    ):
        bag = EmbeddingBag(9, dim, mode="sum", dtype=dtype)
        train(bag, ids.long().view(-1, 1 if dim == 1 else 4), optimizer(bag.parameters(), lr=lr))
    bag, hot = EmbeddingBag(9, 8), torch.zeros(1000, 600, dtype=torch.int32)
    train(bag, hot, optim.SparseSGD(bag.parameters()))
    train(MultiEmbedding(9, 4, dtype=torch.bfloat16), ids.view(-1, 4))
    radix_sort(hot.flatten(), 10**6)
    bits, keep = {"sum": 2, "mean": 4, "max": 8}, {"sum": torch.arange(9) < 4}
    # One id a bag: unrolled for longer ones, three bit widths take half a minute to compile.
    singles = JaggedBatch.from_lengths(ids, torch.ones(3, 200, dtype=torch.int32), torch.ones(600))
    QuantizedEmbeddingBagCollection.from_float(tables, bits, keep=keep)(singles)
    wide = QuantizedEmbeddingBagCollection([TableSpec("wide", num_embeddings=9, embedding_dim=128)])
    for size in (1, 4):
        wide(JaggedBatch.from_lengths(ids, torch.full((1, 600 // size), size)))
    for name in ("odd", "many", "low-rank"):
        tower, copies = build(name, "cpu", torch.bfloat16)
        with (
            fused(copies),
            mock.patch("torch.mm", lambda left, right, out_dtype: (left @ right).to(out_dtype)),
        ):
            results(tower, 2)
    for dim, hidden, dtype in ((5, 3, torch.float32), (150, 8, torch.bfloat16)):
        keys = torch.ones(9, dim, dtype=dtype)
        TargetAttention(dim, hidden)(keys[:2], keys, ids[:3]).sum().backward()
    weight = torch.ones(3, 5, requires_grad=True)
    optimizer, weight.grad = RoundingAdamW([weight], torch.tensor(0.1), 0.1), torch.ones(3, 5)
    optimizer.copy_of(weight, torch.bfloat16)
    optimizer.step(skip=torch.tensor(False))


def retrieve_everything():
    for dim, dtype, biased in (
        (64, torch.bfloat16, False),
        (300, torch.float16, True),
        (5, torch.float32, True),
    ):
        vectors, ids = torch.ones(70, dim, dtype=dtype, requires_grad=True), torch.zeros(71).long()
        for least in (1, 2**31):
            with mock.patch("recsys.kernels.retrieval.softmax.LEAST_SORTED_LOGITS", least):
                softmax_loss(vectors, vectors, ids[:70], vectors[:, 0] if biased else None).sum().backward()
        items, bits = (torch.zeros(9, 6, dtype=torch.uint8), 2) if dim == 5 else (vectors, 0)
        retrieval_for(vectors).top_k(vectors, items, bits, 3, (ids, ids) if biased else None)


def map_everything():
    spec = TableSpec("t", num_embeddings=9, embedding_dim=8, raw_ids=True, admit_after=2, cache_rows=4)
    tables = EmbeddingBagCollection([spec])
    optimizer = optim.RowWiseAdagrad(tables.parameters())
    batch = JaggedBatch.from_lengths(torch.zeros(6).long(), torch.full((1, 3), 2))
    with mock.patch("recsys.ops.id_map.triton.TRANSLATED_PAGES", 0):
        train(tables, batch, optimizer)
        tables(batch).sum().backward()
        tables(batch)


def route_everything():
    """As rank 0 of two, in a CUDA graph. No kernel runs to write the headers, so the room is given."""
    ranks = mock.Mock(rank=0, size=2, gather_numbers=lambda numbers, device: [numbers] * 2)
    ranks.all_to_all = lambda message, sent, received: message.new_zeros(sum(received))
    specs = [
        TableSpec(name, num_embeddings=9, embedding_dim=dim, mode=mode)
        for name, dim, mode in (("row", 3, "max"), ("interleaved", 6, "mean"), ("column", 4, "sum"))
    ]
    with mock.patch.object(Ranks, "of", return_value=ranks):
        tables = ShardedEmbeddingBagCollection(specs, plan={spec.name: spec.name for spec in specs})
    router = tables._tables.router
    router._capacities = Capacities(router.routes, [50, 50], [[600] * 6] * 2, weighted=1)
    router.route = lambda input: router._send(router._pack(input.read(), 3, is_captured=True))
    batch = JaggedBatch.from_lengths(torch.zeros(600).int(), torch.full((3, 50), 4), torch.ones(600))
    tables.table("column").requires_grad_(False)
    train(tables, batch, optim.SparseSGD(tables.parameters()))
    router._pack(tables._bags(batch)._replace(per_sample_weights=None), 3)


if __name__ == "__main__":
    driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32)))
    with (
        mock.patch.object(JITFunction, "run", compile_instead),
        mock.patch.object(Launcher, "_through_triton", with_plain_numbers),
        mock.patch("torch.empty_like", torch.zeros_like),  # no kernel runs to fill the indices
        mock.patch("recsys.ops.backends.backend_name", return_value="triton"),
    ):
        launch_everything()
        retrieve_everything()
        map_everything()
        route_everything()
