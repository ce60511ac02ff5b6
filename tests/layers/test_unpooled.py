import copy
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from recsys import JaggedBatch, TableSpec, optim
from recsys.jagged import OffsetsError
from recsys.layers import (
    EmbeddingBagCollection,
    QuantizedEmbeddingBagCollection,
    ShardedEmbeddingBagCollection,
)
from tests import reference
from tests.reference import assert_close, exact

SPECS = [
    TableSpec("user", num_embeddings=5, embedding_dim=4, mode="max", features=["u", "v"], unpooled=["u"]),
    TableSpec(
        "item",
        num_embeddings=30,
        embedding_dim=8,
        features=["shown", "seen", "liked", "bought"],
        unpooled=["seen", "bought"],
        mode="mean",
        padding_idx=2,
        scale_grad_by_freq=True,
    ),
    TableSpec("age", num_embeddings=3, embedding_dim=8, unpooled=["age"]),
]
FEATURES = [(spec, name) for spec in SPECS for name in spec.features]


def draw_lists(seed, size, longest):
    draw = random.Random(seed)
    return {
        name: [
            [draw.randrange(spec.num_embeddings) for _ in range(draw.randint(0, longest))]
            for _ in range(size)
        ]
        for spec, name in FEATURES
    }


def expected_of(lists, weights, scales=None):
    """Each feature's vectors by plain indexing."""
    results, first = {}, 0
    for spec, name in FEATURES:
        vectors = [weights[spec.name][:0]]
        for bag in lists[name]:
            rows, used = weights[spec.name][bag], torch.tensor([at != spec.padding_idx for at in bag]).bool()
            rows, first = (
                rows if scales is None else rows * scales[first : first + len(bag), None],
                first + len(bag),
            )
            if name in spec.unpooled:
                vectors.append(rows * used[:, None])
            else:
                pool = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[spec.mode]
                vectors.append((pool(rows[used], 0) if used.any() else rows[:0].sum(0))[None])
        results[name] = torch.cat(vectors)
    return results


def by_name(embeddings, lists):
    """Likewise from a collection's results, whose form is checked."""
    pooled = {name: spec.embedding_dim for spec, name in FEATURES if name not in spec.unpooled}
    results = dict(zip(pooled, embeddings.pooled.split(list(pooled.values()), 1), strict=True))
    for name, (values, offsets) in embeddings.unpooled.items():
        assert offsets[0] == 0
        assert offsets.diff().tolist() == list(map(len, lists[name]))
        assert values.is_contiguous()
        assert not values[offsets[-1] :].any()
        results[name] = values[: offsets[-1]]
    return results


def loss_of(results):
    return sum((vectors * (vectors + 1)).sum() * len(name) for name, vectors in results.items())


def gradients_of(lists, weights):
    weights = {name: exact(weight).requires_grad_() for name, weight in weights.items()}
    loss_of(expected_of(lists, weights)).backward()
    ids = torch.tensor([at for name in SPECS[1].features for bag in lists[name] for at in bag]).long()
    weights["item"].grad /= ids.bincount(minlength=30).clamp(min=1)[:, None]
    return {name: weight.grad for name, weight in weights.items()}


def shaped(lists, form):
    batch = JaggedBatch.from_lists(lists)
    if form == "exact":
        return batch
    most = batch.most_ids_in_a_feature() if form == "tight" else None
    return batch.with_capacity(len(batch.values) + 3, most)


@pytest.mark.parametrize("form", ["exact", "padded", "tight"])
@pytest.mark.parametrize(("size", "longest"), [(0, 1), (3, 0), (4, 3), (2, 150)])
def test_vectors_and_dense_gradients(device, form, size, longest):
    tables, lists = EmbeddingBagCollection(SPECS, device=device), draw_lists(0, size, longest)
    weights = dict(tables.named_parameters())
    embeddings = tables(shaped(lists, form).to(device))
    assert embeddings.pooled.shape == (size, tables.output_dim) == (size, 20)
    if form == "exact":
        assert all(len(values) == offsets[-1] for values, offsets in embeddings.unpooled.values())
    results = by_name(embeddings, lists)
    torch.testing.assert_close(
        tables.by_feature(embeddings.pooled), {at: results[at] for at in ("v", "shown", "liked")}
    )
    for name, expected in expected_of(lists, {name: exact(part) for name, part in weights.items()}).items():
        assert_close(results[name], expected)
    loss_of(results).backward()
    for name, expected in gradients_of(lists, weights).items():
        assert_close(weights[name].grad, expected)


def take_a_step(tables, calls, weight_of, device, ranks=1):
    """`calls` have the lists of every rank. They are accumulated, clipped, and applied once."""
    rank = dist.get_rank() if ranks > 1 else 0
    optimizer = optim.RowWiseAdagrad(tables.parameters(), lr=0.5, eps=1e-3)
    before = {spec.name: exact(weight_of(spec.name)) for spec in SPECS}
    total = dict.fromkeys(before, 0)
    for form, by_rank in zip(["exact", "tight"], calls, strict=True):
        results = by_name(tables(shaped(by_rank[rank], form).to(device)), by_rank[rank])
        for name, expected in expected_of(by_rank[rank], before).items():
            assert_close(results[name], expected)
        (loss_of(results) * ranks).backward()
        joined = {name: [bag for lists in by_rank for bag in lists[name]] for _, name in FEATURES}
        total = {name: total[name] + part for name, part in gradients_of(joined, before).items()}
    norm = torch.cat([part.flatten() for part in total.values()]).norm()
    assert_close(optim.clip_grad_norm_(tables.parameters(), 1.0), norm)
    optimizer.step()
    for name, gradient in total.items():
        rule = reference.Rule("RowWiseAdagrad", before[name], lr=0.5)
        rule.step(gradient / norm, gradient.any(1))
        assert_close(weight_of(name), rule.weight)


def test_a_row_is_updated_once(on):
    tables = EmbeddingBagCollection(SPECS, device=on)
    take_a_step(tables, [[draw_lists(1, 1, 3)], [draw_lists(2, 1, 45)]], tables.table, on)


def step_on_every_sharding(device):
    ranks = dist.get_world_size()
    calls = [[draw_lists(rank, 3 * rank, 3) for rank in range(ranks)]]
    calls.append([draw_lists(rank, 2, 100 - 95 * rank) for rank in range(ranks)])
    mixed = {"user": "replicated", "item": "row", "age": "column"}
    for plan in ("table", "row", "interleaved", "column", "replicated", mixed, None):
        tables = ShardedEmbeddingBagCollection(SPECS, plan=plan, device=device)
        take_a_step(tables, calls, tables.full_weight, device, ranks)
    batch = JaggedBatch.from_lists(calls[1][dist.get_rank()]).to(device)
    expected = tables(batch)
    tables.prefetch(batch)
    torch.testing.assert_close(tables(batch), expected, rtol=0, atol=0)
    with pytest.raises(OffsetsError, match=r"^rank 0: .*feature_capacity"):
        tables(replace(batch, feature_capacity=20))


def test_weights_multiply_and_get_a_gradient(device):
    tables, lists = EmbeddingBagCollection(SPECS, device=device), draw_lists(3, 2, 50)
    batch = JaggedBatch.from_lists(lists).to(device)
    scales = torch.rand(len(batch.values), device=device, requires_grad=True)
    loss_of(by_name(tables(replace(batch, weights=scales)), lists)).backward()
    exact_scales = exact(scales).requires_grad_()
    weights = {name: exact(weight) for name, weight in tables.named_parameters()}
    loss_of(expected_of(lists, weights, exact_scales)).backward()
    assert_close(scales.grad, exact_scales.grad)


def test_quantized(device):
    tables, lists = EmbeddingBagCollection(SPECS, device=device), draw_lists(4, 1, 40)
    quantized, batch = (
        QuantizedEmbeddingBagCollection.from_float(tables),
        JaggedBatch.from_lists(lists).to(device),
    )
    assert quantized.output_dim == tables.output_dim
    results = by_name(quantized(batch), lists)
    for name, expected in expected_of(
        lists, {name: exact(part) for name, part in tables.named_parameters()}
    ).items():
        torch.testing.assert_close(exact(results[name]), expected, rtol=0, atol=0.003)


def test_it_compiles_whole(device):
    tables = EmbeddingBagCollection(SPECS, device=device)
    compiled = torch.compile(tables, backend="eager", fullgraph=True)
    for longest in (2, 60, 3):
        lists = draw_lists(5, 2, longest)
        batch = JaggedBatch.from_lists(lists).to(device)
        torch.testing.assert_close(by_name(compiled(batch), lists), by_name(tables(batch), lists))


def test_bad_input(on):
    tables = EmbeddingBagCollection([SPECS[2]], device=on)

    def call(ids, offsets, **options):
        ids, offsets = torch.tensor(ids, device=on), torch.tensor(offsets, device=on)
        embeddings = tables(JaggedBatch(ids, offsets, num_features=1, **options))
        values, offsets = embeddings.unpooled["age"]
        assert 0 <= offsets.min() <= offsets.max() <= len(values)
        tables.check_ids()
        return embeddings

    assert call([0, 1], [0, 2]).pooled.shape == (1, 0)
    for offsets, options in [([0, 2, 1, 2], {}), ([0, 2**40], {}), ([0, 2], {"feature_capacity": 1})]:
        with pytest.raises(OffsetsError, match="table 'age': "):
            call([0, 1], offsets, **options)
    for offsets, cause in [([1, 2], "first offset is 1"), ([0, 1], "last offset is 1")]:
        with pytest.raises(OffsetsError, match=cause):
            call([0, 1], offsets)
    with pytest.raises(IndexError, match="table 'age': id 3"):
        call([0, 3], [0, 2])
    with pytest.raises(ValueError, match="some of its features"):
        TableSpec("item", num_embeddings=1, embedding_dim=1, unpooled=["seen"])


def replay_steps(sharded):
    options = {"process_group": dist.group.WORLD} if sharded else {}
    tables = ShardedEmbeddingBagCollection(SPECS, device="cuda", **options)
    layers = (tables, copy.deepcopy(tables))
    optimizers = [optim.RowWiseAdagrad(layer.parameters()) for layer in layers]

    def step(which, batch):
        pooled, unpooled = layers[which](batch)
        loss_of({"pooled": pooled, **{name: part.values for name, part in unpooled.items()}}).backward()
        optimizers[which].step()

    batches = [JaggedBatch.from_lists(draw_lists(6, 8, longest)).to("cuda") for longest in (90, 3, 40)]
    buffer, graph = batches[0].with_capacity(6000, 800), torch.cuda.CUDAGraph()
    step(0, buffer)
    with torch.cuda.graph(graph):
        step(0, buffer)
    for batch in batches[1:]:
        buffer.copy_(batch)
        graph.replay()
    for batch in batches:
        step(1, batch)
    tables.check_ids()
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))


def test_a_graph_holds_the_step(gpu):
    replay_steps(sharded=False)
