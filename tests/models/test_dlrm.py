import pytest
import torch

from recsys.models import DLRM
from recsys.models.dropout import keyed_dropout


def tower(num_dense=2, num_sparse=3, **options):
    torch.manual_seed(0)
    options = {"embedding_dim": 4, "bottom_mlp": [8], "top_mlp": [8]} | options
    return DLRM(num_dense=num_dense, num_sparse=num_sparse, **options)


def test_the_top_mlp_sees_the_bottom_vector_and_each_pair_once():
    model = tower(num_dense=2, num_sparse=2, embedding_dim=2, bottom_mlp=[], top_mlp=[])
    model.load_state_dict(
        {
            "bottom.0.weight": torch.eye(2),
            "bottom.0.bias": torch.zeros(2),
            "head.weight": torch.tensor([[0.1, 0.01, 1.0, 100.0, 10000.0]]),
            "head.bias": torch.zeros(1),
        }
    )
    # The vectors are [1, 2], [3, 4] and [5, 6], so the dot products are 11, 17 and 39.
    logit = model.double()(torch.tensor([[1.0, 2.0]]).double(), torch.tensor([[3.0, 4.0, 5.0, 6.0]]).double())
    assert logit.tolist() == pytest.approx([391711.12], abs=1e-4)


@pytest.mark.parametrize("num_sparse", [1, 3])
def test_with_no_dense_feature_every_pooled_vector_counts(device, num_sparse):
    pooled = torch.randn(16, num_sparse * 4, device=device, requires_grad=True)
    tower(0, num_sparse).to(device)(torch.empty(16, 0, device=device), pooled).sum().backward()
    assert pooled.grad.abs().sum(0).all()


def test_logits_keep_full_precision_under_autocast(device):
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        logits = tower().to(device)(torch.randn(64, 2, device=device), torch.randn(64, 12, device=device))
    assert logits.shape == (64,)
    assert not torch.equal(logits, logits.bfloat16().float())


def test_a_wrong_width_is_named():
    with pytest.raises(ValueError, match=r"3 pooled vectors of width 4 .* \(5, 11\)"):
        tower()(torch.zeros(5, 2), torch.zeros(5, 11))


@pytest.mark.parametrize("num_dense", [0, 2])
def test_exports_with_a_dynamic_batch(num_dense):
    model, batch = tower(num_dense, dropout=0.5).eval(), torch.export.Dim("batch")
    example = (torch.randn(5, num_dense), torch.randn(5, 12))
    program = torch.export.export(model, example, dynamic_shapes=({0: batch}, {0: batch})).module()
    for rows in (1, 9):
        inputs = (torch.randn(rows, num_dense), torch.randn(rows, 12))
        torch.testing.assert_close(program(*inputs), model(*inputs))


def test_compiles_once_and_follows_the_dropout_key():
    model, inputs, graphs = tower(dropout=0.5), (torch.randn(9, 2), torch.randn(9, 12)), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for step in range(3):
        with keyed_dropout(model, seed=0, step=torch.tensor(step), first_row=step):
            torch.testing.assert_close(compiled(*inputs), model(*inputs))
    assert len(graphs) == 1
