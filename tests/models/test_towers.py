"""What each tower computes, and what all of them promise. test_dlrm.py has the plain DLRM."""

from functools import partial
from itertools import combinations

import pytest
import torch

from recsys.models import DLRM, DCNv2, DeepFM

SHAPE = {"num_sparse": 3, "embedding_dim": 4, "bottom_mlp": [8], "top_mlp": [8]}
TOWERS = {
    "dlrm": partial(DLRM, concat_vectors=True, **SHAPE),
    "dcn_v2": partial(DCNv2, cross_layers=2, **SHAPE),
    "dcn_v2_low_rank": partial(DCNv2, cross_layers=2, cross_rank=2, **SHAPE),
    "deepfm": partial(DeepFM, **SHAPE),
}
each_tower = pytest.mark.parametrize("build", TOWERS.values(), ids=TOWERS)


def inputs(rows=5, num_dense=2):
    return torch.randn(rows, num_dense), torch.randn(rows, 12)


@pytest.mark.parametrize("rank", [None, 2])
def test_cross_layers_follow_the_papers_formula(rank):
    tower, (dense, pooled) = TOWERS["dcn_v2"](num_dense=2, cross_rank=rank), inputs()
    first = crossed = torch.cat([tower.bottom(dense), pooled], dim=1)
    for layer in tower.cross:
        matrix = layer.weight if rank is None else layer[1].weight @ layer[0].weight
        assert torch.linalg.matrix_rank(matrix) == (rank or 16)
        crossed = first * (crossed @ matrix.T + (layer if rank is None else layer[1]).bias) + crossed
    torch.testing.assert_close(tower(dense, pooled), tower.head(tower.top(crossed)))


def test_deepfm_adds_each_pairs_dot_product_once():
    tower, (dense, pooled) = TOWERS["deepfm"](num_dense=2), inputs()
    joined = torch.cat([tower.bottom(dense), pooled], dim=1)
    pairs = sum((a * b).sum(1) for a, b in combinations(joined.split(4, dim=1), 2))
    expected = tower.first_order(joined) + pairs / 4 + tower.head(tower.top(joined))
    torch.testing.assert_close(tower(dense, pooled), expected)


@each_tower
@pytest.mark.parametrize("num_dense", [0, 2])
def test_under_autocast_every_weight_learns_and_logits_are_fp32(build, num_dense, device):
    tower, (dense, pooled) = build(num_dense=num_dense).to(device), inputs(64, num_dense)
    with torch.autocast(device, torch.bfloat16):
        logits = tower(dense.to(device), pooled.to(device, torch.bfloat16))
    assert logits.shape == (64,)
    assert not torch.equal(logits, logits.bfloat16().float())
    logits.sum().backward()
    assert all(weight.grad.any() for weight in tower.parameters())


@each_tower
def test_it_exports_as_one_graph_for_any_batch(build):
    tower, batch = build(num_dense=2, dropout=0.5).eval(), torch.export.Dim("batch")
    program = torch.export.export(tower, inputs(), dynamic_shapes=({0: batch}, {0: batch}), strict=True)
    row = inputs(1)
    torch.testing.assert_close(program.module()(*row), tower(*row))
