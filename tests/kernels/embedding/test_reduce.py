"""Runs that start and end anywhere in the reduction's windows and chunks. Whole numbers make sums exact."""

import random

import pytest
import torch

pytest.importorskip("triton")

from recsys import JaggedBatch, TableSpec, optim
from recsys.kernels.common import tiles
from recsys.kernels.embedding import reduce
from recsys.layers import EmbeddingBag, EmbeddingBagCollection

LENGTHS = (1, 1, 1, 2, 3, 8, 9, 30, 31, 32, 33, 63, 64, 65, 97, 200)


def check(device, seed, dim, rows, run_lengths):
    draw, names = random.Random(seed), ("first", "frozen", "last")
    specs = [TableSpec(name, num_embeddings=rows, embedding_dim=dim, padding_idx=1) for name in names]
    tables = EmbeddingBagCollection(specs, device=device)
    weights = [weight.detach().zero_() for weight in tables.parameters()]
    list(tables.parameters())[1].requires_grad_(False)
    ids = [torch.repeat_interleave(torch.tensor(draw.choices(run_lengths, k=rows))) for _ in names]
    ids = [part[torch.randperm(len(part))] for part in ids]
    lengths = torch.tensor([[len(part) // 4] * 3 + [len(part) - len(part) // 4 * 3] for part in ids])
    gradient = torch.randint(-9, 10, (4, 3, dim)).float()
    expected = torch.zeros(3, rows, dim)
    for table in (0, 2):
        expected[table].index_add_(0, ids[table], gradient[:, table].repeat_interleave(lengths[table], 0))
    expected[:, 1] = 0

    trained = [weight for weight in tables.parameters() if weight.requires_grad]
    optimizer = optim.SparseSGD(trained, lr=1.0)
    output = tables(JaggedBatch.from_lengths(torch.cat(ids), lengths).to(device))
    output.backward(gradient.flatten(1).to(device))
    norm = optim.clip_grad_norm_(trained, 1e30)
    optimizer.step()
    assert float(norm) == pytest.approx(float(expected.double().norm()), rel=1e-5)
    assert torch.equal(torch.stack(weights).cpu(), -expected)


@pytest.mark.parametrize("seed", range(2))
def test_runs_at_the_edges_of_windows_and_chunks(device, seed, monkeypatch):
    """With chunks of one window, few ids make a hot run."""
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    plan = tiles.for_reduction(4, 4, False)._replace(chunk=32, fold=2)
    monkeypatch.setattr(tiles, "for_reduction", lambda *_: plan)
    monkeypatch.setattr(reduce, "_plan", reduce._plan.__wrapped__)
    check(device, seed, 4, 7, LENGTHS)


@pytest.mark.parametrize("dim", [1, 16, 100, 512, 1030])
def test_many_runs_with_the_real_tiles(gpu, dim):
    check(gpu, dim, dim, 100_000 // (dim + 30), (*LENGTHS, 127, 128, 129, 255, 256, 257, 700))


def test_a_gradient_whose_rows_lie_more_than_31_bits_apart(gpu):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    gradient = torch.empty(2**31 + 4, device=gpu).as_strided((2, 3), (2**31 + 1, 1))
    gradient.copy_(torch.arange(6).view(2, 3))
    bag = EmbeddingBag.from_pretrained(torch.zeros(2, 3, device=gpu), freeze=False, mode="sum")
    optimizer = optim.SparseSGD(bag.parameters(), lr=1.0)
    bag(torch.tensor([[1], [0]], device=gpu)).backward(gradient)
    optimizer.step()
    assert torch.equal(bag.weight, -gradient.flip(0))
    del gradient
    torch.cuda.empty_cache()
