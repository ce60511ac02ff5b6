import copy

import pytest
import torch
from torch import nn

from recsys import JaggedBatch, TableSpec
from recsys.layers import Embedding, EmbeddingBag, EmbeddingBagCollection, MultiEmbedding
from recsys.optim import RowWiseAdagrad, SparseAdam, clip_grad_norm_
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


@pytest.mark.parametrize("part", ["backward", "clip", "step", "all"])
def test_any_part_of_a_fused_step_may_be_compiled(device, part):
    ids = torch.tensor([[0, 1, 1], [2, 3, 1]], device=device)

    def train(bag, compiled):
        optimizer = SparseAdam(bag.parameters(), lr=0.1)

        def run(name, function):
            return (torch.compile(function, backend="aot_eager") if name == compiled else function)()

        def backward():
            bag(ids).square().sum().backward()

        def everything():
            run("backward", backward)
            bag.zero_grad()
            run("backward", backward)
            run("backward", backward)
            norm = run("clip", lambda: clip_grad_norm_(bag.parameters(), 0.1))
            run("step", optimizer.step)
            return norm

        return torch.stack([run("all", everything) for _ in range(2)])

    eager = EmbeddingBag(5, 4, device=device)
    twin = copy.deepcopy(eager)
    assert_close(train(twin, part), train(eager, None))
    assert_close(twin.weight, eager.weight)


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
