"""The fused kernels against the plain towers in float64. The interpreter runs them in fp32."""

import copy

import pytest
import torch

from recsys.models import DLRM, DCNv2, DeepFM
from recsys.models.dropout import keyed_dropout
from recsys.models.mlp import copies_for, fused
from recsys.optim.dense import RoundingAdamW

pytestmark = pytest.mark.parametrize("on", ["triton"], indirect=True)

TOWERS = {
    "dlrm": (DLRM, 13, 26, 16, {"bottom_mlp": [32], "top_mlp": [80, 16]}),
    "odd": (DLRM, 3, 4, 5, {"bottom_mlp": [7], "top_mlp": [9, 3], "dropout": 0.3, "concat_vectors": True}),
    "many": (DLRM, 0, 70, 8, {"bottom_mlp": [], "top_mlp": [16], "concat_vectors": True}),
    "wide": (DLRM, 2, 1, 136, {"bottom_mlp": [], "top_mlp": [16]}),
    "low-rank": (DCNv2, 2, 4, 16, {"bottom_mlp": [8], "top_mlp": [16], "cross_layers": 3, "cross_rank": 5}),
    "full-rank": (DCNv2, 0, 2, 7, {"bottom_mlp": [], "top_mlp": [8], "cross_layers": 2, "dropout": 0.5}),
    "large": (
        DCNv2,
        2,
        3,
        128,
        {"bottom_mlp": [], "top_mlp": [400, 528], "cross_layers": 2, "cross_rank": 80},
    ),
    "deepfm": (DeepFM, 2, 3, 4, {"bottom_mlp": [8], "top_mlp": [8]}),
}


def build(name, device, dtype):
    kind, num_dense, num_sparse, dim, options = TOWERS[name]
    tower = kind(num_dense=num_dense, num_sparse=num_sparse, embedding_dim=dim, **options).to(device)
    optimizer = RoundingAdamW(tower.parameters(), torch.tensor(0.1, device=device), 0.0)
    copies = copies_for(tower, lambda weight: optimizer.copy_of(weight, dtype))
    optimizer.refresh_copies()
    return tower, copies


def results(tower, batch, call=None):
    """The logits and every gradient."""
    like, generator = tower.head.weight, torch.Generator().manual_seed(1)
    dense, pooled, factors = (
        torch.randn(batch, width, generator=generator).half().to(like) / 2
        for width in (tower.num_dense, tower.num_sparse * tower.embedding_dim, 1)
    )
    with keyed_dropout(tower, seed=3, step=torch.tensor(5, device=like.device), first_row=2**32 - 4):
        logits = (tower if call is None else call)(dense, pooled.requires_grad_())
    return [logits, *torch.autograd.grad(logits, [pooled, *tower.parameters()], factors[:, 0].abs())]


def assert_near(found, expected, tolerance):
    for actual, exact in zip(found, expected, strict=True):
        assert actual.shape == exact.shape
        assert (actual - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("name", TOWERS)
def test_a_fused_tower_equals_the_plain_one(on, name, deterministic):
    # A rounding that flips a ReLU changes its whole gradient, so errors are about the root of the precision.
    cases = [(torch.float16, 5001, 0.04), (torch.bfloat16, 1000, 0.15)]
    if on == "cpu":
        cases = [(torch.float32, 67 if "rank" in name else 3, 1e-5)]
    for dtype, batch, tolerance in cases:
        tower, copies = build(name, on, dtype)
        expected = results(copy.deepcopy(tower).double(), batch)
        deterministic(on == "cpu")
        with fused(copies):
            found = results(tower, batch)
            assert on == "cpu" or all(map(torch.equal, found, results(tower, batch)))
        assert_near(found, expected, tolerance)


@pytest.mark.parametrize("name", ["odd", "low-rank"])
def test_it_compiles_into_one_graph(on, name):
    tower, copies = build(name, on, torch.float16 if on == "cuda" else torch.float32)
    with fused(copies):
        compiled = torch.compile(tower, fullgraph=True, backend="aot_eager")
        assert_near(results(tower, 2, compiled), results(tower, 2), 0)


def test_adamw_equals_torchs_and_keeps_its_copies(on):
    shapes = [(), (3,), (5, 7), (16, 80), *[(2,)] * 30]
    weights = [torch.randn(shape, device=on, requires_grad=True) for shape in shapes]
    theirs = [weight.detach().double().requires_grad_() for weight in weights]
    optimizer = RoundingAdamW(weights, torch.tensor(0.125, device=on), 0.1)
    reference = torch.optim.AdamW(theirs, lr=0.125, weight_decay=0.1)
    copies = {at: optimizer.copy_of(weights[at], torch.float16) for at in (2, 3)}
    for skip in (False, True, False):
        for weight, other in list(zip(weights, theirs, strict=True))[:-1]:
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.double()
        optimizer.step(skip=torch.tensor(skip, device=on))
        if not skip:
            reference.step()
    close = {"rtol": 1e-5, "atol": 1e-5, "check_dtype": False, "check_device": False}
    torch.testing.assert_close(weights, theirs, **close)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], **close)
    assert torch.equal(copies[2], torch.nn.functional.pad(weights[2].half(), (0, 9, 0, 11)))
    assert torch.equal(copies[3], weights[3].half())
    weights[3].detach().fill_(2)
    optimizer.refresh_copies()
    assert (copies[3] == 2).all()
