import gc
import random
import weakref

import pytest
import torch
from torch import nn

from recsys import JaggedBatch, TableSpec, optim
from recsys.layers import Embedding, EmbeddingBag, MultiEmbedding, QuantizedEmbeddingBag
from tests import reference
from tests.reference import SMALL_TABLE, assert_close, exact


def small_bag(on, dtype=torch.float32, **options):
    return EmbeddingBag.from_pretrained(
        torch.tensor(SMALL_TABLE, device=on, dtype=dtype), freeze=False, **options
    )


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("options", "ids", "offsets", "output", "gradient"),
    [
        ({"mode": "sum", "scale_grad_by_freq": True}, [0, 0, 1, 2, 2, 2], [0], [[16, 160]], [1, 1, 1, 0]),
        ({"mode": "mean"}, [0, 1, 2], [0, 1, 1, 3], [[1, 10], [0, 0], [3, 30], [0, 0]], [1, 0.5, 0.5, 0]),
        ({"mode": "mean"}, [], [0], [[0, 0]], [0, 0, 0, 0]),
        ({"mode": "mean", "padding_idx": 1}, [[0, 1, 2]], None, [[2.5, 25]], [0.5, 0, 0.5, 0]),
        ({"mode": "mean", "padding_idx": -3}, [[1, 1]], None, [[0, 0]], [0, 0, 0, 0]),
        ({"mode": "max"}, [0, 2], [0], [[4, 40]], [0, 0, 1, 0]),
        ({"mode": "max"}, [[], []], None, [[0, 0], [0, 0]], [0, 0, 0, 0]),
        (
            {"mode": "sum", "include_last_offset": True},
            [0, 1, 3],
            [0, 1, 3],
            [[1, 10], [10, 100]],
            [1, 1, 0, 1],
        ),
        ({"mode": "sum"}, [], [], [], [0, 0, 0, 0]),
    ],
)
def test_small_cases(on, sparse, options, ids, offsets, output, gradient):
    bag = small_bag(on, sparse=sparse, **options)
    result = bag(
        *(None if x is None else torch.tensor(x, dtype=torch.int64, device=on) for x in (ids, offsets))
    )
    result.sum().backward()
    assert result.tolist() == output
    assert_close(exact(bag.weight.grad)[:, 0], gradient)


def test_a_tie_goes_to_the_first_position_and_nan_spreads(on):
    weight = torch.tensor([[5.0, -1.0], [5.0, float("nan")], [5.0, -torch.inf]], device=on)
    bag = EmbeddingBag.from_pretrained(weight, freeze=False, mode="max")
    output = bag(torch.tensor([[2, 1, 0], [2, 2, 2]], device=on))
    output.backward(torch.ones_like(output))
    assert output.nan_to_num(7).tolist()[0] == [5, 7]
    assert output[1].tolist() == [5, -torch.inf]
    assert bag.weight.grad.tolist() == [[0, 0], [0, 1], [2, 1]]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_bf16_gradient_is_summed_in_fp32(on, sparse):
    bag = small_bag(on, torch.bfloat16, mode="sum", sparse=sparse)
    bag(torch.zeros((50, 20), dtype=torch.int64, device=on)).sum().backward()
    assert exact(bag.weight.grad)[0].tolist() == [1000, 1000]


def test_one_column(on):
    bag = EmbeddingBag.from_pretrained(torch.tensor([[1.0], [2.0]], device=on), mode="sum")
    assert bag(torch.tensor([[0, 1]], device=on)).tolist() == [[3]]


@pytest.mark.parametrize("layer", [Embedding, EmbeddingBag, MultiEmbedding])
def test_max_norm_scales_a_repeated_row_once(on, layer):
    table = layer.from_pretrained(torch.tensor([[3.0, 4.0], [0.3, 0.4], [6.0, 8.0]], device=on), max_norm=1.0)
    table(torch.tensor([[0, 0]] * 1000 + [[1, 1]], device=on))
    assert_close(table.weight, [[0.6, 0.8], [0.3, 0.4], [6, 8]])


@pytest.mark.parametrize("seed", range(16))
def test_random_bags_match_float64_indexing(on, seed):
    draw = random.Random(seed)
    mode, last, dtype = (
        draw.choice(["sum", "sum", "mean", "max"]),
        seed % 2,
        draw.choice([*reference.TOLERANCE]),
    )
    options = {
        "mode": mode,
        "padding_idx": draw.choice([None, -2]),
        "scale_grad_by_freq": draw.random() < 0.5,
    }
    max_norm, weighted = draw.choice([None, None, 1.5]), mode == "sum" and draw.random() < 0.7
    spec = TableSpec("t", num_embeddings=11, embedding_dim=draw.choice([1, 5, 32]), **options)
    bag = EmbeddingBag(
        11, spec.embedding_dim, max_norm, include_last_offset=last, device=on, dtype=dtype, **options
    )
    bag.weight.requires_grad_(not weighted or draw.random() < 0.6)
    ids = torch.randint(11, (3, 4), device=on).T
    lengths = torch.full((1, 4), 3) if seed % 4 < 2 else torch.tensor([[5, 0, 7, 0]])
    scales = torch.randn(4, 3, device=on, requires_grad=True) if weighted else None
    batch = JaggedBatch.from_lengths(ids.flatten(), lengths.to(on), scales.flatten() if weighted else None)
    renormed = exact(bag.weight)
    if max_norm:
        renormed[ids.cpu().unique()] = renormed[ids.cpu().unique()].renorm(2, 0, max_norm)

    if seed % 4 < 2:
        output = bag(ids, per_sample_weights=scales)
    else:
        output = bag(batch.values, batch.offsets if last else batch.offsets[:-1], batch.weights)
    output_gradient = torch.randn_like(output)
    output.backward(output_gradient)
    expected, (gradient,), _, per_sample = reference.lookup([spec], [bag.weight], batch, output_gradient)
    torch.testing.assert_close(exact(bag.weight), renormed, atol=1e-6, rtol=reference.TOLERANCE[dtype])
    assert_close(output, expected, dtype)
    if bag.weight.requires_grad:
        assert_close(bag.weight.grad, gradient, dtype)
    if weighted:
        assert_close(scales.grad.flatten(), per_sample)


@pytest.mark.parametrize(("ours", "theirs"), [(Embedding, nn.Embedding), (EmbeddingBag, nn.EmbeddingBag)])
def test_a_drop_in_starts_and_saves_as_torch_does(ours, theirs):
    layer = ours(7, 3, padding_idx=2)
    torch.manual_seed(0)
    original = theirs(7, 3, padding_idx=2)
    assert torch.equal(layer.weight, original.weight)
    assert repr(layer) == repr(original)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    original.load_state_dict(layer.state_dict())
    ids = torch.tensor([[1, 2, 5]])
    assert_close(layer(ids), original(ids))


def test_attributes_can_be_changed_later(on):
    bag, ids = small_bag(on, mode="sum"), torch.tensor([[0, 1, 2]], device=on)
    bag.mode, bag.padding_idx = "mean", 1
    assert bag(ids).tolist() == [[2.5, 25]]
    bag.weight = nn.Parameter(torch.ones(3, 1, device=on))
    assert bag(ids).tolist() == [[1]]


def test_a_transposed_pretrained_table_and_nested_input(on):
    bag = EmbeddingBag.from_pretrained(torch.tensor(SMALL_TABLE, device=on).T, mode="sum")
    ids = torch.nested.nested_tensor([[0], [0, 1]], dtype=torch.int64, layout=torch.jagged, device=on)
    assert bag(ids).tolist() == [[1, 2, 4, 8], [11, 22, 44, 88]]


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("layer", [Embedding, MultiEmbedding])
def test_unpooled_lookups_match_float64_indexing(on, layer, seed, deterministic):
    draw = random.Random(seed)
    dim, dtype = draw.choice([1, 3, 16, 70]), draw.choice([*reference.TOLERANCE])
    padding, by_frequency, ignore = draw.choice([None, 2]), draw.random() < 0.5, draw.random() < 0.3
    table = layer.from_pretrained(
        torch.randn(6, dim, device=on).to(dtype),
        freeze=False,
        padding_idx=padding,
        scale_grad_by_freq=by_frequency,
        sparse=draw.random() < 0.4,
        out_of_range="ignore" if ignore else "error",
    )
    shape = draw.choice([(), (0,), (7,), (2, 3)]) + ((dim,) if layer is MultiEmbedding else ())
    ids = torch.randint(-ignore, 6 + ignore, shape, dtype=draw.choice([torch.int32, torch.int64]))
    deterministic(seed % 2 == 0)
    output = table(ids.to(on))
    output_gradient = torch.randn_like(output)
    output.backward(output_gradient)

    cells = (ids if layer is MultiEmbedding else ids[..., None].expand(*shape, dim)).reshape(-1, dim).long()
    valid = (cells >= 0) & (cells < 6)
    trained, cells = valid & (cells != (-5 if padding is None else padding)), cells * valid
    zeros = torch.zeros(6, dim, dtype=torch.float64)
    gradient = zeros.scatter_add(0, cells, exact(output_gradient).view(-1, dim) * trained)
    if by_frequency:
        gradient /= zeros.scatter_add(0, cells, trained.double()).clamp(min=1)
    assert output.shape == (shape if layer is MultiEmbedding else (*shape, dim))
    assert torch.equal(exact(output).view(-1, dim), exact(table.weight).gather(0, cells) * valid)
    assert_close(table.weight.grad, gradient, dtype)


@pytest.mark.parametrize("name", ["SparseSGD", "SparseAdagrad", "RowWiseAdagrad", "SparseAdam"])
def test_multi_embedding_under_a_fused_optimizer(on, name):
    table = MultiEmbedding(5, 3, scale_grad_by_freq=True, padding_idx=4, device=on)
    optimizer = getattr(optim, name)(
        table.parameters(), lr=0.1, **({} if name == "SparseSGD" else {"eps": 1e-3})
    )
    rule = reference.Rule(name, table.weight, lr=0.1)
    for _ in range(3):
        total, touched = torch.zeros(5, 3).double(), torch.zeros(5, 3, dtype=torch.bool)
        for _ in range(2):
            ids, gradient = torch.randint(5, (3, 3)), torch.randn(3, 3)
            table(ids.to(on)).backward(gradient.to(on))
            counts = torch.zeros(5, 3).scatter_add(0, ids, (ids != 4).float())
            total += torch.zeros(5, 3).scatter_add(0, ids, gradient * (ids != 4)) / counts.clamp(min=1)
            touched |= counts > 0
        optimizer.step()
        rule.step(total, touched.any(1) if name == "RowWiseAdagrad" else touched)
    assert_close(table.weight, rule.weight)


@pytest.mark.parametrize("layer", [EmbeddingBag, MultiEmbedding])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_torch_optimizers_accept_sparse_gradients(on, layer, optimizer):
    table = layer(4, 2, sparse=True, device=on)
    before = table.weight.detach().clone()
    table(torch.tensor([[1, 1], [3, 3]], device=on)).sum().backward()
    optimizer(table.parameters(), lr=0.5).step()
    assert_close(before - table.weight, [[0, 0], [0.5, 0.5], [0, 0], [0.5, 0.5]])


@pytest.mark.parametrize("layer", [Embedding, EmbeddingBag, MultiEmbedding])
def test_skip_init(layer):
    table = nn.utils.skip_init(layer, 4, 2)
    nn.init.ones_(table.weight)
    assert table(torch.tensor([[1, 3]])).eq(1).all()


def test_embedding_of_a_nested_tensor(on):
    table = Embedding.from_pretrained(torch.tensor(SMALL_TABLE, device=on).float(), freeze=False)
    ids = torch.nested.nested_tensor([[0, 2], [2]], layout=torch.jagged, device=on)
    output = table(ids)
    assert output.shape == (*ids.shape, 2)
    assert [part.tolist() for part in output.unbind()] == [[[1, 10], [4, 40]], [[4, 40]]]
    output.values().sum().backward()
    assert table.weight.grad[:, 0].tolist() == [1, 0, 2, 0]


@pytest.mark.parametrize("kind", [EmbeddingBag, MultiEmbedding])
def test_what_is_cached_for_a_layer_is_freed_with_it(on, kind):
    layer, ids = kind(37, 3, scale_grad_by_freq=True, device=on), torch.tensor([[0, 1, 1]], device=on)
    optimizer = optim.RowWiseAdagrad(layer.parameters())
    (layer(ids) + layer(ids)).sum().backward()
    optimizer.step()
    if kind is EmbeddingBag:
        QuantizedEmbeddingBag.from_float(layer)(ids)
    cached = [value for cache in layer._tables.layout.caches.values() for value in cache.values()]
    held = [weakref.ref(value) for value in [layer._tables.layout, *cached] if not isinstance(value, list)]
    assert len(held) > 1
    del layer, optimizer, cached
    gc.collect()
    assert [ref() for ref in held] == [None] * len(held)


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_from_pretrained_differs_from_torch_only_as_documented(kind):
    table = torch.rand(4, 4)
    assert kind.from_pretrained(embeddings=table, padding_idx=-1).weight.data_ptr() == table.data_ptr()
    assert torch.equal(kind.from_pretrained(table.T).weight, table.T)
    with pytest.raises(TypeError, match="dtype must be one of"):
        kind.from_pretrained(table.to(torch.int64 if kind is Embedding else torch.complex64))
