"""What the interpreter cannot show: full-size batches, 64-bit addresses, repeatability and CUDA graphs."""

import copy

import pytest
import torch

from recsys import JaggedBatch, TableSpec, optim
from recsys.kernels.common.arguments import MOST_IDS
from recsys.layers import EmbeddingBag, EmbeddingBagCollection, QuantizedEmbeddingBag
from tests.reference import assert_close


def skewed_batch(specs, size, longest, device):
    lengths = torch.randint(longest + 1, (len(specs), size))
    ids = [
        (spec.num_embeddings * torch.rand(int(row.sum())) ** 6).int()
        for spec, row in zip(specs, lengths, strict=True)
    ]
    return JaggedBatch.from_lengths(torch.cat(ids), lengths.int()).to(device)


@pytest.mark.parametrize("dim", [8, 48, 128, 1024])
@pytest.mark.parametrize("name", ["SparseSGD", "RowWiseAdagrad", "SparseAdam"])
def test_a_large_step_repeats_exactly_and_equals_the_cpu_in_fp64(gpu, dim, name):
    specs = [
        TableSpec(f"t{rows}", num_embeddings=rows, embedding_dim=dim, scale_grad_by_freq=rows < 100)
        for rows in (1, 50, 20_000)
    ]
    start, batch = EmbeddingBagCollection(specs), skewed_batch(specs, 3001, 30, "cpu")
    gradient, results = torch.randn(3001, 3 * dim), []
    for device, dtype in ((gpu, torch.float32), (gpu, torch.float32), ("cpu", torch.float64)):
        tables = copy.deepcopy(start).to(device, dtype)
        options = {} if name == "SparseSGD" else {"eps": 0.1}
        optimizer = getattr(optim, name)(tables.parameters(), lr=0.1, **options)
        for _ in range(2):
            output = tables(batch.to(device))
            output.backward(gradient.to(device, dtype))
            optimizer.step()
        results.append([output, *tables.state_dict().values()])
    for first, second, expected in zip(*results, strict=True):
        assert torch.equal(first, second)
        assert_close(first, expected)


@pytest.mark.parametrize(("rows", "dim"), [(2**24 + 1, 128), (2**31 + 1, 1)])
def test_the_last_row_of_a_huge_table(gpu, rows, dim):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    bag = EmbeddingBag.from_pretrained(torch.zeros(rows, dim, device=gpu), freeze=False, mode="sum")
    bag.weight.data[-1] = 3
    optimizer = optim.SparseSGD(bag.parameters(), lr=1.0)
    output = bag(torch.tensor([[rows - 1]], dtype=torch.int32 if rows < 2**31 else torch.int64, device=gpu))
    output.sum().backward()
    optimizer.step()
    assert output.eq(3).all()
    assert bag.weight[-1].eq(2).all()
    assert bag.weight.sum() == 2 * dim
    del bag, optimizer, output
    torch.cuda.empty_cache()


def test_a_step_replays_as_a_cuda_graph_with_any_number_of_ids(gpu):
    specs = [TableSpec(mode, num_embeddings=99, embedding_dim=16, mode=mode) for mode in ("sum", "mean")]
    batches = [skewed_batch(specs, 64, longest, gpu) for longest in (4, 9, 2, 6)]
    eager = EmbeddingBagCollection(specs, device=gpu, dtype=torch.bfloat16)
    replayed, lr = copy.deepcopy(eager), torch.tensor(0.1, device=gpu)
    optimizers = {tables: optim.SparseAdam(tables.parameters(), lr=lr) for tables in (eager, replayed)}

    def step(tables, batch):
        tables(batch).square().sum().backward()
        optim.clip_grad_norm_(tables.parameters(), 1e6)
        optimizers[tables].step()

    buffer, graph = batches[0].with_capacity(2 * 64 * 9), torch.cuda.CUDAGraph()
    step(eager, batches[0])
    step(replayed, buffer)
    with torch.cuda.graph(graph):
        step(replayed, buffer)
    for batch in batches[1:]:
        lr *= 0.5
        buffer.copy_(batch)
        graph.replay()
        step(eager, batch)
    torch.testing.assert_close(replayed.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_a_remembered_launch_is_not_reused_for_a_tensor_that_lies_differently(gpu):
    memory, ids = torch.randn(8 * 16 + 1, device=gpu), torch.tensor([9, 1, 2, 7], device=gpu)
    for shift in (0, 0, 1, 1):
        weight = memory[shift : shift + 8 * 16].view(8, 16)
        for bag_ids in (ids[2:], ids[1:3], ids[2:].int()):
            output = EmbeddingBag.from_pretrained(weight, mode="sum")(bag_ids[None])
            assert_close(output[0], weight[bag_ids].sum(0))


def test_millions_of_ids_on_a_few_rows(gpu):
    repeats = torch.tensor([5, 2_000_003, 8191, 8192, 70_000, 16_385, 1, 99_223], device=gpu)
    ids = torch.repeat_interleave(repeats)
    bag = EmbeddingBag.from_pretrained(torch.zeros(8, 24, device=gpu), freeze=False, mode="sum")
    optimizer = optim.SparseSGD(bag.parameters(), lr=1.0)
    bag(ids[torch.randperm(len(ids), device=gpu)].view(-1, 10)).sum().backward()
    optimizer.step()
    assert torch.equal(bag.weight, -repeats[:, None].expand(8, 24).float())


def test_a_long_bag_beside_one_that_starts_near_the_last_position(gpu):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    ids = torch.zeros(MOST_IDS, dtype=torch.int32, device=gpu)
    # Bags of about 131,000 ids, then one of a single id.
    offsets = torch.linspace(0, MOST_IDS - 1, 2**14, dtype=torch.float64, device=gpu).int()
    bag = EmbeddingBag.from_pretrained(torch.ones(1, 4, device=gpu), mode="sum")
    lengths = offsets.diff(append=offsets.new_tensor([MOST_IDS])).float()
    for layer in (bag, QuantizedEmbeddingBag.from_float(bag, bits=8)):
        assert torch.equal(layer(ids, offsets)[:, 0], lengths)
    bag.check_ids()
    del ids
    torch.cuda.empty_cache()
