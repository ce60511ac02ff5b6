import copy

import pytest
import torch
from torch import nn

from recsys import JaggedBatch, TableSpec
from recsys.layers import Embedding, EmbeddingBag, EmbeddingBagCollection, MultiEmbedding
from recsys.optim import RowWiseAdagrad
from tests.reference import assert_close


class TwoLookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = EmbeddingBagCollection(
            TableSpec(mode, num_embeddings=9, embedding_dim=4, mode=mode, scale_grad_by_freq=True)
            for mode in ("sum", "mean", "max")
        )
        self.tower = nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12))

    def forward(self, first, second):
        return self.tower(self.tower(self.tables(first)) * self.tables(second).tanh()).square().sum()


def batch_of(longest, device):
    lengths = torch.randint(1, longest + 1, (3, 5))
    count = int(lengths.sum())
    weights = torch.rand(count, device=device, requires_grad=True)
    return JaggedBatch.from_lengths(torch.randint(9, (count,), device=device), lengths.to(device), weights)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("fused", [False, True])
def test_compiled_training_equals_eager_without_recompiling(device, fused):
    eager = TwoLookups().to(device)
    twin = copy.deepcopy(eager)
    optimizers = [
        (RowWiseAdagrad if fused else torch.optim.SGD)(model.tables.parameters(), lr=0.1)
        for model in (eager, twin)
    ]
    compiled = torch.compile(twin, fullgraph=not fused)
    for step in range(4):
        batches = batch_of(2 + step, device), batch_of(7 + step, device)
        per_sample = []
        for model, optimizer in zip((eager, compiled), optimizers, strict=True):
            batches[0].weights.grad = None
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                model(*batches).backward()
            optimizer.step()
            optimizer.zero_grad()
            per_sample.append(batches[0].weights.grad)
        assert_close(*per_sample)
    for name, weight in eager.state_dict().items():
        assert_close(twin.state_dict()[name], weight)
    assert_close(twin.tower[0].weight.grad, eager.tower[0].weight.grad)


def test_inference_is_one_graph_even_under_a_fused_optimizer(device):
    model = TwoLookups().to(device)
    optimizer = RowWiseAdagrad(model.tables.parameters())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    batches = batch_of(2, device), batch_of(5, device)
    with torch.no_grad():
        assert_close(compiled(*batches), model(*batches))
    assert not optimizer.state


@pytest.mark.parametrize("layer", [Embedding, EmbeddingBag, MultiEmbedding])
def test_single_table_layers_are_one_graph(on, layer):
    eager = layer(9, 4, max_norm=1.0, padding_idx=1, device=on)
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, rows in enumerate((3, 6)):
        ids = torch.randint(9, (rows, 4), device=on)
        arguments = (
            (ids.flatten().clone(), torch.tensor([0, 5], device=on)) if layer is EmbeddingBag else (ids,)
        )
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            compiled(*arguments).square().sum().backward()
        eager(*arguments).square().sum().backward()
    assert_close(twin.weight, eager.weight)
    assert_close(twin.weight.grad, eager.weight.grad)
