import copy
import functools
import pickle
import random
from importlib import import_module

import pytest
import torch

from recsys import JaggedBatch, TableSpec
from recsys.kernels.common import tiles
from recsys.layers import (
    EmbeddingBagCollection,
    QuantizedEmbeddingBagCollection,
    ShardedEmbeddingBagCollection,
    initialization,
)
from recsys.ops import backends
from recsys.ops.backends import backend_name
from recsys.ops.layout import Table
from recsys.optim import SparseSGD
from tests import reference
from tests.reference import SMALL_TABLE, assert_close


def check_against_reference(tables, batch, output_gradient):
    weights = [tables.table(spec.name) for spec in tables.specs]
    expected, gradients, _, per_sample = reference.lookup(tables.specs, weights, batch, output_gradient)
    dtype, weighs = weights[0].dtype, batch.weights is not None and batch.weights.requires_grad
    output = tables(batch)
    assert_close(output, expected, output.dtype)
    with torch.no_grad():
        assert_close(tables(batch), expected, output.dtype)
    if output.requires_grad:
        output.backward(output_gradient)
    for weight, gradient in zip(weights, gradients, strict=True):
        if weight.requires_grad:
            assert weight.grad.is_sparse == tables.sparse
            assert_close(weight.grad, gradient, dtype)
        else:
            assert weight.grad is None
    if weighs:
        assert_close(batch.weights.grad, per_sample)
    tables.check_ids()


@pytest.mark.parametrize("seed", range(60))
def test_random_lookups_match_float64_indexing(on, seed, deterministic):
    draw = random.Random(seed)
    specs, dtype = reference.draw_specs(draw), draw.choice([torch.float32, *reference.TOLERANCE])
    ignore, weighted = draw.random() < 0.3, draw.random() < 0.5
    tables = EmbeddingBagCollection(
        specs,
        device=on,
        dtype=dtype,
        output_dtype=draw.choice([None, None, torch.float32, torch.bfloat16]),
        sparse=draw.random() < 0.3,
        out_of_range="ignore" if ignore else "error",
    )
    for weight in tables.parameters():
        weight.requires_grad_(draw.random() < 0.85)
        weight.data.copy_(torch.randint(-40, 40, weight.shape) / 8)  # with ties for max pooling
    batch = reference.draw_batch(draw, specs, weighted=weighted, bad_ids=ignore).to(on)
    if weighted:
        batch.weights.requires_grad_(draw.random() < 0.6)
    wide = torch.randn(batch.batch_size, tables.output_dim + 3, device=on).to(tables.output_dtype or dtype)
    gradient = draw.choice([wide[:, 3:], wide[:, 3:].contiguous(), wide[:, :1].expand(-1, tables.output_dim)])
    deterministic(draw.random() < 0.6)
    check_against_reference(tables, batch, gradient)


@pytest.mark.parametrize("dims", [(1,), (4096,), (4099, 2)])
def test_narrow_and_wide_tables(on, dims, deterministic):
    specs = [TableSpec(f"t{dim}", num_embeddings=5, embedding_dim=dim) for dim in dims]
    batch = JaggedBatch.from_lists([[[0, 4, 4], [1] * 10]] * len(dims)).to(on)
    deterministic(True)
    check_against_reference(EmbeddingBagCollection(specs, device=on), batch, torch.randn(2, sum(dims)).to(on))


@pytest.mark.parametrize(("mode", "fold"), [("sum", 0), ("mean", 0), ("max", 0), ("sum", 2), ("sum", 4)])
def test_runs_of_every_length_class(on, mode, fold, deterministic, monkeypatch):
    """Runs that end on, before and after the limits at which the backward changes its method."""
    plan = tiles.for_reduction(6, 2, False)._replace(fold=fold)
    monkeypatch.setattr(tiles, "for_reduction", lambda *_: plan)
    if backend_name(on) == "triton":
        reduce = import_module("recsys.kernels.embedding.reduce")
        monkeypatch.setattr(reduce, "_plan", reduce._plan.__wrapped__)
    short, chunk = plan.longest_short, plan.chunk
    repeats = [chunk, 2 * chunk, 2 * chunk + 1, 1, short, short + 1, chunk - 2 * short - 4, chunk + 2]
    repeats = torch.tensor([*repeats, 9 * chunk + 7, 2, 2 * chunk - 1, 3 * chunk, 2])
    ids = torch.repeat_interleave(repeats)
    lengths = torch.tensor([[len(ids) // 40] * 40 + [len(ids) % 40]])
    batch = JaggedBatch.from_lengths(
        ids[torch.randperm(len(ids))], lengths, torch.randint(1, 9, ids.shape) / 4
    )
    spec = TableSpec("t", num_embeddings=14, embedding_dim=6, mode=mode, scale_grad_by_freq=mode == "mean")
    deterministic(True)
    check_against_reference(
        EmbeddingBagCollection([spec], device=on), batch.to(on), torch.randn(41, 6).to(on)
    )


@pytest.mark.parametrize("lengths", [[1] * 700, [1] * 600 + [0, 2] * 50])
def test_as_many_ids_as_bags(on, lengths):
    batch = JaggedBatch.from_lengths(torch.randint(50, (700,)), torch.tensor([lengths]))
    tables = EmbeddingBagCollection([TableSpec("t", num_embeddings=50, embedding_dim=2)], device=on)
    check_against_reference(tables, batch.to(on), torch.randn(700, 2).to(on))


@pytest.mark.parametrize("dim", [8, 64])
def test_bags_that_are_dealt_out_by_length(on, dim, deterministic):
    lengths = torch.randint(7, (2, 75))
    lengths[1, :32] = 3
    count = int(lengths.sum())
    batch = JaggedBatch.from_lengths(torch.randint(9, (count,)), lengths, torch.rand(count))
    specs = [TableSpec(mode, num_embeddings=9, embedding_dim=dim, mode=mode) for mode in ("mean", "max")]
    deterministic(True)
    tables = EmbeddingBagCollection(specs, device=on)
    check_against_reference(tables, batch.to(on), torch.randn(75, 2 * dim).to(on))
    packed = QuantizedEmbeddingBagCollection.from_float(tables, bits=8)
    torch.testing.assert_close(packed(batch.to(on)), tables(batch.to(on)), rtol=0, atol=1 / 3 / 255)


def test_features_that_share_a_table(on):
    spec = TableSpec("t", num_embeddings=4, embedding_dim=2, features=("a", "b"))
    tables = EmbeddingBagCollection([spec], device=on)
    tables.load_state_dict({"t": torch.tensor(SMALL_TABLE)})
    output = tables(JaggedBatch.from_lists({"a": [[0]], "b": [[0, 1]]}).to(on))
    output.sum().backward()
    assert output.tolist() == [[1, 10, 3, 30]]
    assert tables.table("t").grad[:, 0].tolist() == [2, 1, 0, 0]


def test_editing_the_inputs_after_the_call_is_safe(on):
    tables = EmbeddingBagCollection([TableSpec("t", num_embeddings=4, embedding_dim=1)], device=on)
    batch = JaggedBatch.from_lists([[[0], [1, 2]]], [[[2.0], [3.0, 4.0]]]).to(on)
    output = tables(batch)
    for tensor in (batch.values, batch.offsets, batch.weights):
        tensor.zero_()
    output.mul_(2).sum().backward()
    assert tables.table("t").grad.flatten().tolist() == [4, 6, 8, 0]


def test_it_behaves_as_a_module(on):
    specs = [TableSpec(name, num_embeddings=9, embedding_dim=4) for name in ("item", "type")]
    tables, batch = EmbeddingBagCollection(specs), JaggedBatch.from_lists([[[1, 2]], [[3]]]).to(on)
    assert list(dict(tables.named_parameters())) == ["item", "type"]
    optimizer = SparseSGD(tables.parameters(), lr=1.0)
    assert list(tables.state_dict()) == ["item", "type"]
    before = tables.to(on, torch.float64)(batch)
    before.sum().backward()

    loaded, assigned = (EmbeddingBagCollection(specs, device=where).double() for where in (on, "meta"))
    loaded.load_state_dict(tables.state_dict())
    assigned.load_state_dict(copy.deepcopy(tables.state_dict()), assign=True)
    copies = [copy.deepcopy(tables), pickle.loads(pickle.dumps(tables)), loaded, assigned]
    optimizer.step()
    assert_close(tables(batch), before - torch.tensor([2.0] * 4 + [1.0] * 4, device=on))
    for other in copies:
        assert torch.equal(other(batch), before)
        other(batch).sum().backward()
        assert other.table("type").grad[3].tolist() == [1] * 4
    tables.load_state_dict(loaded.state_dict())
    assert torch.equal(tables(batch), before)


@pytest.mark.parametrize("name", ["features", "specs", "sparse", "output_dim", "output_dtype", "plan"])
@pytest.mark.parametrize("kind", [EmbeddingBagCollection, ShardedEmbeddingBagCollection])
def test_a_table_may_be_named_like_an_attribute(kind, name):
    tables = kind([TableSpec(name, num_embeddings=4, embedding_dim=2)], device="meta")
    tables.load_state_dict({name: torch.tensor(SMALL_TABLE).float()}, assign=True)
    tables.output_dtype, tables.sparse = torch.float64, False
    batch = JaggedBatch.from_lists({name: [[0, 1]]})
    tables(batch).sum().backward()
    assert tables.table(name).grad[:, 0].tolist() == [1, 1, 0, 0]
    small = QuantizedEmbeddingBagCollection.from_float(tables)
    small.load_state_dict(small.state_dict(), assign=True)
    for layer in (tables, small):
        assert_close(layer(batch), [[3, 30]], torch.float32)
        assert layer.output_dim == 2
        assert f"{name}: 4 x 2" in repr(layer)


def test_initial_values(device):
    specs = [TableSpec(name, num_embeddings=400, embedding_dim=8, padding_idx=-1) for name in "ab"]
    tables = EmbeddingBagCollection(specs, device=device)
    assert 0.049 < tables.table("a").abs().max() <= 0.05
    assert not tables.table("a")[-1].any()
    assert not torch.equal(tables.table("a"), tables.table("b"))
    torch.manual_seed(0)
    assert torch.equal(EmbeddingBagCollection(specs, device=device).table("b"), tables.table("b"))
    assert not torch.equal(EmbeddingBagCollection(specs, device=device).table("b"), tables.table("b"))
    normal = EmbeddingBagCollection(specs, device=device, init=lambda block, spec: block.normal_())
    assert 0.9 < normal.table("a").std() < 1.1


def test_a_part_of_a_table_starts_as_the_whole_does(device, monkeypatch):
    monkeypatch.setattr(initialization, "VALUES_PER_BLOCK", 60)
    spec = TableSpec("t", num_embeddings=47, embedding_dim=6)
    whole, part = torch.empty(47, 6, device=device), torch.empty(20, 2, device=device)
    for weight, table in (
        (whole, Table.from_spec(spec)),
        (part, Table("t", 20, 2, first_row=13, first_column=3)),
    ):
        initialization.initialize(weight, table, spec, initialization.uniform_by_rows, 5, weight.device)
    assert torch.equal(part, whole[13:33, 3:5])
    assert not torch.equal(whole[:10], whole[10:20])


@pytest.mark.parametrize(
    ("target", "value", "cause"),
    [
        ("torch.version.hip", "6.4", "NVIDIA"),
        ("recsys.ops.backends.find_spec", lambda _: None, "not installed"),
    ],
)
def test_a_gpu_that_the_kernels_do_not_serve_gets_the_other_backend(
    device, target, value, cause, monkeypatch
):
    monkeypatch.setattr(target, value)
    monkeypatch.setattr(
        backends, "_kernels_serve_gpus", functools.cache(backends._kernels_serve_gpus.__wrapped__)
    )
    monkeypatch.setattr(backends, "_of_gpus", {})
    with pytest.warns(match=cause) as caught:
        assert backend_name("cuda") == backend_name("cuda:1") == "torch"
    assert len(caught) == 1
    specs = [TableSpec(mode, num_embeddings=9, embedding_dim=4, mode=mode) for mode in ("sum", "mean", "max")]
    batch, layers = reference.draw_batch(random.Random(0), specs, size=5), [EmbeddingBagCollection(specs)]
    layers.append(copy.deepcopy(layers[0]).to(device))
    for layer, where in zip(layers, ("cpu", device), strict=True):
        optimizer = SparseSGD(layer.parameters())
        layer(batch.to(where)).square().sum().backward()
        optimizer.step()
    packed = [QuantizedEmbeddingBagCollection.from_float(layers[0]).to(where) for where in ("cpu", device)]
    torch.testing.assert_close(layers[1].state_dict(), layers[0].state_dict(), check_device=False)
    torch.testing.assert_close(packed[1](batch.to(device)).cpu(), packed[0](batch))


def test_only_a_gpu_that_is_too_old_gets_the_other_backend(monkeypatch):
    pytest.importorskip("triton")
    capabilities = {"cuda:0": (7, 5), "cuda:1": (8, 0)}
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.get)
    monkeypatch.setattr(backends, "_kernels_serve", functools.cache(backends._kernels_serve.__wrapped__))
    with pytest.warns(match=r"capability 8\.0 or more, and this GPU has 7\.5.*PyTorch backend") as caught:
        assert list(map(backend_name, ("cuda:0", "cuda:1", "cuda:0"))) == ["torch", "triton", "torch"]
    assert len(caught) == 1
