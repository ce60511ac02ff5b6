import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from recsys import JaggedBatch, TableSpec
from recsys.layers import (
    EmbeddingBag,
    EmbeddingBagCollection,
    QuantizedEmbeddingBag,
    QuantizedEmbeddingBagCollection,
)
from tests import reference
from tests.reference import SMALL_TABLE, assert_close

each_width = pytest.mark.parametrize("bits", [8, 4, 2])


def decode(packed, dim, bits, index_map=None):
    """The float64 table that packed rows stand for, read without the code under test."""
    data, size = packed.cpu().numpy(), -(-dim * bits // 8)
    columns = np.arange(dim) * bits
    codes = (data[:, columns // 8] >> (columns % 8)) & (2**bits - 1)
    pair = data[:, size:].copy().view("<f4" if bits == 8 else "<f2").astype(np.float64)
    values = torch.from_numpy(codes * pair[:, :1] + pair[:, 1:])
    return values if index_map is None else torch.cat([values, values.new_zeros(1, dim)])[index_map.cpu()]


def decode_all(tables):
    return [
        decode(tables.table(name), spec.embedding_dim, bits, tables.index_map(name))
        for spec, (name, bits) in zip(tables.specs, tables.bits.items(), strict=True)
    ]


def normal(block, spec):
    block.normal_()


def small_bag(on, bits=8, **options):
    """Two columns are a row's extremes, so they come back almost exactly."""
    bag = EmbeddingBag.from_pretrained(torch.tensor(SMALL_TABLE, device=on), **options)
    return QuantizedEmbeddingBag.from_float(bag, bits=bits)


def call(layer, on, *arguments):
    output = layer(*(None if values is None else torch.tensor(values, device=on) for values in arguments))
    layer.check_ids()
    return output


@pytest.mark.parametrize("seed", range(20))
def test_a_collection_matches_float64_decoding(on, seed):
    draw = random.Random(seed)
    specs, ignore = reference.draw_specs(draw), draw.random() < 0.3
    source = EmbeddingBagCollection(specs, init=normal, out_of_range="ignore" if ignore else "error")
    bits = {spec.name: draw.choice([8, 4, 2]) for spec in specs}
    keep = {spec.name: torch.rand(spec.num_embeddings) < 0.6 for spec in specs if draw.random() < 0.3}
    tables = QuantizedEmbeddingBagCollection.from_float(source.to(on), bits, keep=keep)
    batch = reference.draw_batch(draw, specs, weighted=draw.random() < 0.4, bad_ids=ignore)
    output = tables(batch.to(on))
    assert output.dtype == torch.float32
    assert_close(output, reference.lookup(specs, decode_all(tables), batch, torch.zeros_like(output))[0])


@each_width
@pytest.mark.parametrize(("dim", "size"), [(16, 1), (128, 1), (64, 5)])
def test_a_bag_matches_float64_decoding(on, bits, dim, size):
    bag = QuantizedEmbeddingBag.from_float(nn.EmbeddingBag(30, dim, mode="sum", device=on), bits)
    ids, scales = torch.randint(30, (11, size)), torch.randn(11, size)
    expected = (decode(bag.weight, dim, bits)[ids] * scales[..., None]).sum(1)
    assert_close(bag(ids.to(on), per_sample_weights=scales.to(on).requires_grad_()), expected)


def test_rows_need_not_start_at_an_aligned_address(on):
    bag = QuantizedEmbeddingBag.from_float(nn.EmbeddingBag(5, 16, device=on))
    ids = torch.tensor([[4, 0], [1, 2]], device=on)
    expected = decode(bag.weight, 16, 8)[ids.cpu()].mean(1)
    for shift in (1, 4):
        bag.weight = bag.weight.new_empty(120 + shift)[shift:].view(5, 24).copy_(bag.weight)
        assert_close(bag(ids), expected)


def test_from_float_keeps_mode_padding_and_offsets(on):
    bag = small_bag(on, 2, mode="mean", padding_idx=1, include_last_offset=True)
    assert (bag.mode, bag.padding_idx, bag.bits) == ("mean", 1, 2)
    assert_close(call(bag, on, [0, 1, 2, 3], [0, 3, 3, 4]), [[2.5, 25], [0, 0], [8, 80]])


def test_from_float_applies_max_norm():
    source = nn.EmbeddingBag.from_pretrained(torch.tensor([[3.0, 4.0]]), max_norm=1)
    assert_close(call(QuantizedEmbeddingBag.from_float(source), "cpu", [[0]]), [[0.6, 0.8]])
    assert source.weight.tolist() == [[3, 4]]


def test_no_ids_give_zeros(on):
    ids = torch.zeros(0, dtype=torch.int64, device=on)
    assert small_bag(on)(ids, torch.tensor([0], device=on)).tolist() == [[0, 0]]


@pytest.mark.parametrize(("mode", "expected"), [("sum", -4), ("mean", -2), ("max", 0)])
@pytest.mark.parametrize("kept", [True, False])
def test_a_pruned_row_reads_as_zeros(on, mode, expected, kept):
    source = nn.EmbeddingBag.from_pretrained(torch.tensor([[-1.0], [-4.0]], device=on), mode=mode)
    bag = QuantizedEmbeddingBag.from_float(source, keep=torch.tensor([False, kept]))
    assert len(bag.weight) == kept
    assert call(bag, on, [[0, 1]]).item() == expected * kept


@pytest.mark.parametrize(
    ("ids", "offsets", "error", "message"),
    [
        ([0, 4], [0], IndexError, r"id 4 is outside the valid range \[0, 4\)"),
        ([-1, 0], [0], IndexError, "id -1 is outside"),
        ([0, 1], [0, 5], ValueError, "offset 5 is outside"),
        ([0, 1], [0, 2, 1], ValueError, "offsets fall from 2 to 1"),
    ],
)
def test_bad_ids_and_offsets_are_named(on, ids, offsets, error, message):
    bag = small_bag(on, mode="sum")
    with pytest.raises(error, match=message):
        call(bag, on, ids, offsets)
    assert_close(call(bag, on, [0, 1], [0]), [[3, 30]])


def test_an_id_past_one_table_does_not_reach_the_next(on):
    specs = [TableSpec(name, num_embeddings=2, embedding_dim=4) for name in ("first", "type")]
    tables = QuantizedEmbeddingBagCollection(specs, bits={"first": 4, "type": 8}, device=on)
    with pytest.raises(IndexError, match="table 'first': id 2"):  # noqa: PT012 - a GPU reports later
        tables(JaggedBatch.from_lists([[[2]], [[0]]]).to(on))
        tables.check_ids()


@pytest.mark.parametrize(("bits", "name"), [(8, "byte"), (4, "4bit"), (2, "2bit")])
def test_packed_tables_move_to_and_from_pytorch(bits, name):
    weight = torch.randn(9, 8)
    bag = QuantizedEmbeddingBag(9, 8, bits=bits)
    bag.load_state_dict({"weight": getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(weight)})
    theirs = getattr(torch.ops.quantized, f"embedding_bag_{name}_unpack")(bag.state_dict()["weight"])
    assert_close(bag(torch.arange(9)[:, None]), theirs)


def test_the_state_carries_the_pruning():
    specs = [TableSpec(name, num_embeddings=4, embedding_dim=3) for name in ("a", "b")]
    source, batch = EmbeddingBagCollection(specs), JaggedBatch.from_lists([[[0, 1], [3]], [[2], [1]]])
    whole = QuantizedEmbeddingBagCollection.from_float(source)
    pruned = QuantizedEmbeddingBagCollection.from_float(source, keep={"a": torch.arange(4) % 2 == 1})
    assert list(pruned.state_dict()) == ["a", "_index_map_a", "b"]
    target = QuantizedEmbeddingBagCollection(specs)
    for saved in (pruned, whole):
        target.load_state_dict(saved.state_dict())
        assert torch.equal(copy.deepcopy(target).half()(batch), saved(batch))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": torch.zeros(4, 10)}, "use from_float"),
        ({"weight": torch.zeros(4, 5, dtype=torch.uint8)}, r"shape \(4, 10\).*check the bits"),
        (
            {"weight": torch.zeros(2, 10, dtype=torch.uint8), "index_map": torch.arange(4).int()},
            r"4 int32 values in \[-1, 2\)",
        ),
    ],
)
def test_a_state_that_does_not_fit_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        QuantizedEmbeddingBag(4, 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "table 'a': bits must be 8, 4 or 2, got 3"),
        ({"bits": {}}, "table 'a': bits must be 8, 4 or 2, got None"),
        ({"bits": {"a": 8, "b": 8}}, r"bits names \['b'\]"),
        ({"keep": {"a": torch.ones(4)}}, r"keep must be a bool tensor of shape \(4,\)"),
    ],
)
def test_bad_options_are_named(options, message):
    source = EmbeddingBagCollection([TableSpec("a", num_embeddings=4, embedding_dim=2)])
    with pytest.raises(ValueError, match=message):
        QuantizedEmbeddingBagCollection.from_float(source, **options)


def test_a_lookup_compiles_into_one_graph(device):
    bag, ids = small_bag(device, mode="sum"), torch.tensor([[0, 1]], device=device)
    assert_close(torch.compile(bag, fullgraph=True, backend="aot_eager")(ids), [[3, 30]])


@pytest.mark.parametrize("longest", [1, 40])
@pytest.mark.parametrize("dims", [(128, 128, 128), (48, 8, 256)])
def test_a_large_batch_equals_the_cpu_and_replays_as_a_cuda_graph(gpu, dims, longest):
    specs = [TableSpec(f"t{at}", num_embeddings=20_000, embedding_dim=dim) for at, dim in enumerate(dims)]
    source = EmbeddingBagCollection(specs, init=normal)
    tables = QuantizedEmbeddingBagCollection.from_float(source, {"t0": 8, "t1": 4, "t2": 2})
    lengths = torch.randint(longest + 1, (3, 3001))
    batch = JaggedBatch.from_lengths(torch.randint(20_000, (int(lengths.sum()),)), lengths)
    expected, batch = tables(batch), batch.to(gpu)
    assert_close(tables.to(gpu)(batch), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = tables(batch)
    graph.replay()
    assert_close(output, expected)


def test_the_last_row_of_a_huge_table(gpu):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    weight = torch.zeros(2**24 + 1, 128, device=gpu)
    weight[-1] = torch.arange(128) * 2
    weight[-1, -1] = 255
    bag = QuantizedEmbeddingBag.from_float(EmbeddingBag.from_pretrained(weight, mode="sum"))
    assert torch.equal(bag(torch.tensor([[2**24]], dtype=torch.int32, device=gpu))[0], weight[-1])
    del bag, weight
    torch.cuda.empty_cache()
