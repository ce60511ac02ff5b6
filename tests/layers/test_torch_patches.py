"""torch's own clipping and optimizers, beside fused tables."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_

from recsys.layers import EmbeddingBag
from recsys.optim import SparseSGD
from tests.reference import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning:recsys")


class Model(nn.Module):
    """The table's gradient is 4, and the bias's 3."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.bag = EmbeddingBag.from_pretrained(torch.zeros(1, 1, device=device), freeze=False)
        self.bias = nn.Parameter(torch.zeros(1, device=device))
        self.optimizer = SparseSGD(self.bag.parameters(), lr=1)

    def backward(self, **options):
        (4 * self.bag(torch.tensor([[0]], device=self.bias.device)) + 3 * self.bias).sum().backward(**options)


@pytest.mark.parametrize(
    ("chosen", "norm", "weight", "bias"),
    [
        (lambda model: model.parameters(), 5, -0.8, 0.6),
        (lambda model: model.optimizer.param_groups[0]["params"], 4, -1, 3),
        (lambda model: model.bag.weight, 4, -1, 3),
        (lambda model: [model.bias], 3, -4, 1),
    ],
    ids=["model", "optimizer", "table", "others"],
)
def test_torchs_clip_grad_norm_clips_the_tables_that_it_is_given(device, chosen, norm, weight, bias):
    model = Model(device)
    model.backward()
    assert_close(clip_grad_norm_(chosen(model), max_norm=1.0, foreach=None), norm)
    model.optimizer.step()
    assert_close(torch.cat([model.bag.weight[0], model.bias.grad]), [weight, bias])


@pytest.mark.parametrize("with_tables", [False, True])
def test_it_compiles_and_breaks_the_graph_only_for_tables(with_tables):
    model = Model()
    model.backward()
    parameters = [model.bias, model.bag.weight][: 1 + with_tables]
    torch.compiler.reset()
    clip = torch.compile(lambda: clip_grad_norm_(parameters, 1.0), fullgraph=not with_tables, backend="eager")
    assert_close(clip(), 5 if with_tables else 3)
    model.optimizer.step()
    assert_close(model.bag.weight, [[-0.8 if with_tables else -4]])


def test_clipping_that_cannot_reach_the_tables_is_refused():
    model = Model()
    model.backward()
    with pytest.raises(ValueError, match="only the 2-norm"):
        clip_grad_norm_(model.parameters(), 1.0, norm_type=1)
    with pytest.raises(RuntimeError, match="clip_grad_value_ cannot clip tables"):
        clip_grad_value_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="clip_grads_with_norm_ cannot clip tables"):
        clip_grads_with_norm_(model.parameters(), 1.0, torch.tensor(3.0))
    clip_grad_value_(model.bias, clip_value=1.0)
    assert model.bias.grad.item() == 1


@pytest.mark.parametrize("in_place", [False, True])
def test_scaling_by_hand_is_refused(in_place):
    model = Model()
    model.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.div_(2) if in_place else parameter.grad / 2
    with pytest.raises(RuntimeError, match="cannot reach the gradients of fused tables"):
        model.optimizer.step()
    model.optimizer.zero_grad()
    model.backward()
    model.optimizer.step()
    assert model.bag.weight.item() == -4


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_another_optimizers_zero_grad_leaves_the_tables_gradients(device, set_to_none, options):
    model = Model(device)
    other = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        model.backward()
        other.step()
        other.zero_grad(set_to_none)
        assert not model.bias.grad
    model.optimizer.step()
    assert model.bag.weight.item() == -8


def test_a_backward_pass_that_lists_a_fused_table_is_refused():
    model = Model()
    with pytest.raises(RuntimeError, match=r"backward\(inputs=...\) cannot reach a table"):
        model.backward(inputs=[model.bias, model.bag.weight])
    model.backward(inputs=[model.bias])
    model.optimizer.step()
    assert (model.bag.weight.item(), model.bias.grad.item()) == (0, 3)
