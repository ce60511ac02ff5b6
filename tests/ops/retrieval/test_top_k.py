import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from recsys import JaggedBatch, TableSpec
from recsys.layers import (
    EmbeddingBagCollection,
    QuantizedEmbeddingBag,
    QuantizedEmbeddingBagCollection,
    top_k,
)


def in_float64(queries, items, k, exclude=()):
    scores = F.pad(queries.double() @ items.double().T, (0, k), value=-math.inf)
    for row, indices in zip(scores, exclude, strict=False):
        row[indices] = -math.inf
    scores, indices = (part[:, :k] for part in scores.sort(dim=1, descending=True, stable=True))
    return scores.float(), indices.masked_fill(scores == -math.inf, -1)


def check(found, right):
    assert torch.equal(found[1], right[1])
    torch.testing.assert_close(found[0], right[0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("count", "num_items", "dim", "k", "dtypes"),
    [
        (1, 1, 1, 1, (torch.float32, torch.float32)),
        (0, 5, 4, 2, (torch.float32, torch.float32)),
        (2, 0, 4, 2, (torch.float32, torch.float32)),
        (3, 33, 5, 40, (torch.float32, torch.float16)),
        (5, 300, 17, 2, (torch.float16, torch.float16)),
        (2, 2100, 100, 1, (torch.bfloat16, torch.bfloat16)),
        (2, 4500, 24, 33, (torch.float16, torch.float32)),
        (2, 200, 300, 3, (torch.float32, torch.float32)),
        (2, 1500, 3, 1100, (torch.float32, torch.float32)),
        (2, 50, 3, 4, (torch.float32, torch.float64)),
    ],
)
def test_it_matches_float64(on, deterministic, count, num_items, dim, k, dtypes):
    deterministic(on == "cpu")
    queries, items = (
        torch.randn(rows, dim).to(on, dtype) for rows, dtype in zip((count, num_items), dtypes, strict=True)
    )
    best = in_float64(queries, items, k)
    with torch.autocast(on):
        check(top_k(queries, items, k), best)
    # Half of the best, some of them twice, and a few others.
    exclude = [
        [at for at in [*row[::2], *row[::4], *range(0, num_items, 31)] if at >= 0] for row in best[1].tolist()
    ]
    check(top_k(queries, items, k, exclude), in_float64(queries, items, k, exclude))


@pytest.mark.parametrize(("num_items", "k"), [(100, 7), (3000, 2), (34_000, 9)])
def test_ties_go_to_the_lower_index(on, monkeypatch, num_items, k):
    """Also across runs of queries, and through a third level of maxima."""
    monkeypatch.setattr("recsys.kernels.retrieval.top_k.MOST_MAXIMA", 4096 if num_items > 100 else 512)
    monkeypatch.setattr("recsys.kernels.retrieval.top_k.WIDEST_TOP", 32)
    items = torch.randint(-2, 3, (num_items, 4), device=on).float()
    queries = torch.tensor([[1, 1, -1, 1], [0, 0, 0, 0], [0, -1, 0, 0]], device=on).float()
    items[-2] = 3
    exclude = [[num_items - 2], [0, 2], []]
    check(top_k(queries, items, k, exclude), in_float64(queries, items, k, exclude))


def test_scores_that_tf32_would_round_together_are_told_apart(on):
    items = torch.ones(2000, 16, device=on)
    items[:, 0] += torch.randperm(2000, device=on) * 2**-22
    check(top_k(torch.eye(16, device=on)[:1], items, 3), in_float64(torch.eye(16, device=on)[:1], items, 3))


def test_every_form_of_exclusions_filters_before_the_cut(on):
    queries, items = torch.ones(4, 1, device=on), torch.tensor([[-1.0], [-2], [-3], [-4], [-5]], device=on)
    lists = [[0, 1], [3, 2, 1, 0], [0, 1, 2, 3, 4], []]
    jagged = JaggedBatch.from_lists([lists])
    padded = torch.tensor([row + [-1] * (5 - len(row)) for row in lists], dtype=torch.int32)
    tensors = [torch.tensor(row) for row in lists]
    for exclude in (
        lists,
        jagged,
        jagged.with_capacity(20),
        padded,
        padded.numpy(),
        tensors,
        map(set, lists),
    ):
        scores, indices = top_k(queries, items, np.int64(3), exclude)
        assert indices.tolist() == [[2, 3, 4], [4, -1, -1], [-1, -1, -1], [0, 1, 2]]
        assert scores[1].tolist() == [-5, -math.inf, -math.inf]


def test_float16_scores_are_summed_in_float32(on):
    user, items = (torch.tensor(rows, device=on).half() for rows in ([[200, 200]], [[200, 199], [200, 200]]))
    assert [part.tolist() for part in top_k(user, items, 2)] == [[[80_000, 79_800]], [[1, 0]]]


@pytest.mark.parametrize(("bits", "dim"), [(8, 64), (8, 7), (4, 32), (4, 13), (2, 150)])
def test_quantized_items_rank_as_their_values(on, bits, dim):
    tables = EmbeddingBagCollection([TableSpec("item", num_embeddings=300, embedding_dim=dim)], device=on)
    small = QuantizedEmbeddingBagCollection.from_float(tables, bits)
    bag = QuantizedEmbeddingBag(300, dim, bits=bits, device=on)
    bag.weight.copy_(small.table("item"))
    queries, values = torch.randn(2, dim, device=on), small.vectors("item", torch.arange(300, device=on))[0]
    check(top_k(queries, small, 4), in_float64(queries, values, 4))
    check(top_k(queries.half(), bag, 4), in_float64(queries.half(), values, 4))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("nan", [math.nan, -math.nan])
def test_a_nan_score_is_an_error_unless_it_is_excluded(on, nan):
    queries, items = torch.randn(2, 4, device=on), torch.randn(2500, 4, device=on)
    items[2100, 1] = nan
    with pytest.raises(ValueError, match="score of query 1 and item 2100 is NaN"):
        top_k(queries, items, 1, [[2100], []])
    check(top_k(queries, items, 1, [[2100]] * 2), in_float64(queries, items, 1, [[2100]] * 2))


PRUNED = QuantizedEmbeddingBag.from_float(torch.nn.EmbeddingBag(3, 4), keep=torch.arange(3) > 0)
TWO_TABLES = QuantizedEmbeddingBagCollection(
    TableSpec(name, num_embeddings=3, embedding_dim=4) for name in "ab"
)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 0}, ValueError, "k must be a whole number of at least 1, got 0"),
        ({"k": 2.0}, ValueError, "k must be a whole number"),
        ({"items": torch.ones(3, 5)}, ValueError, "same positive dim, got 4 and 5"),
        ({"items": PRUNED}, ValueError, "pruned table"),
        ({"items": TWO_TABLES}, ValueError, r"one table, but the collection has \['a', 'b'\]"),
        ({"exclude": [[0]]}, ValueError, "each of the 2 queries, got 1 lists"),
        ({"exclude": [0, 1]}, TypeError, "a list of item indices for each query"),
        ({"exclude": [[0.5], []]}, TypeError, "a list of item indices for each query"),
        ({"exclude": torch.ones(2, 3, dtype=torch.bool)}, TypeError, "exclude must be an int32 or int64"),
        ({"exclude": np.ones((2, 3), dtype=bool)}, TypeError, "a list of item indices for each query"),
        ({"exclude": [[3], []]}, IndexError, r"index 3 is outside the valid range \[0, 3\)"),
        (
            {"exclude": JaggedBatch(torch.arange(2), torch.tensor([0, 3, 2]), num_features=1)},
            ValueError,
            "must rise",
        ),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        top_k(**{"queries": torch.ones(2, 4), "items": torch.ones(3, 4), "k": 1} | change)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_on_a_gpu_a_graph_finds_the_same_items(gpu, dtype):
    queries, items = (torch.randint(-9, 9, (rows, 64), device=gpu).to(dtype) for rows in (300, 150_001))
    exclude = in_float64(queries, items, 20)[1][:, ::3]
    right = in_float64(queries, items, 100, exclude)
    check(top_k(queries, items, 100, exclude), right)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = top_k(queries, items, 100, exclude)
    graph.replay()
    check(found, right)
