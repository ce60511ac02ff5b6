import copy
import os
import random
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch
from torch import nn

from recsys import JaggedBatch, TableSpec, optim
from recsys.layers import EmbeddingBag, EmbeddingBagCollection
from recsys.optim import RowWiseAdagrad, SparseAdam, SparseSGD, clip_grad_norm_
from tests import reference
from tests.reference import assert_close, exact

OPTIMIZERS = ["SparseSGD", "SparseAdagrad", "RowWiseAdagrad", "SparseAdam"]


def zero_bag(on, dim=2, dtype=None, **options):
    weight = torch.zeros(4, dim, device=on, dtype=dtype)
    return EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", **options)


def backward(bag, ids, scale=1.0):
    (bag(torch.tensor([ids], device=bag.weight.device)).sum() * scale).backward()


def column(bag):
    return bag.weight[:, 0].tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_many_steps_match_the_unfused_formula(on, name, seed):
    """Seed 0 is plain, seed 1 accumulates and decays, seed 2 also clips, in fp64."""
    draw, dtype = random.Random(f"{name}{seed}"), torch.float64 if seed == 2 else torch.float32
    specs, weighted = reference.draw_specs(draw, dims=(1, 6, 16)), draw.random() < 0.5
    tables = EmbeddingBagCollection(specs, device=on, dtype=dtype)
    weights = list(tables.parameters())
    options = {"lr": 0.1, "weight_decay": 0.05 * seed} | ({} if name == "SparseSGD" else {"eps": 1e-3})
    optimizer = getattr(optim, name)(weights, **options)
    rules = [reference.Rule(name, weight, **options) for weight in weights]
    for _ in range(7 if "TRITON_INTERPRET" in os.environ else 20):
        calls = []
        for _ in range(draw.randint(1, 2) if seed else 1):
            batch = reference.draw_batch(draw, specs, weighted=weighted, size=draw.choice([0, 2, 2, 3]))
            output = tables(batch.to(on))
            output.backward(output_gradient := torch.randn_like(output))
            calls.append(reference.lookup(specs, weights, batch, output_gradient))
        gradients, counts = (
            [sum(parts) for parts in zip(*(call[at] for call in calls), strict=True)] for at in (1, 2)
        )
        if seed == 2:
            norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
            assert_close(clip_grad_norm_(tables.parameters(), 2.0), norm, dtype)
            gradients = [gradient * min(2.0 / (norm + 1e-6), 1) for gradient in gradients]
        assert all(weight.grad is None for weight in weights)
        optimizer.step()
        for rule, gradient, count in zip(rules, gradients, counts, strict=True):
            rule.step(gradient, count > 0)
    for weight, rule in zip(weights, rules, strict=True):
        assert_close(weight, rule.weight, dtype)


@pytest.mark.parametrize("dim", [4, 4096])
def test_row_wise_adagrad_by_hand(on, dim):
    bag = EmbeddingBag.from_pretrained(torch.ones(1, dim, device=on), freeze=False, mode="sum")
    optimizer = RowWiseAdagrad(bag.parameters(), lr=0.1)
    bag(torch.tensor([[0, 0]], device=on)).backward(torch.tensor([[1.0, 2, 2, 4] * (dim // 4)], device=on))
    assert bag.weight.eq(1).all()
    optimizer.step()
    assert optimizer.state[bag.weight]["sum"].tolist() == [25]
    assert_close(bag.weight, [[0.96, 0.92, 0.92, 0.84] * (dim // 4)])


def test_state_that_is_replaced_between_steps_is_used(on):
    bag = zero_bag(on)
    optimizer = RowWiseAdagrad(bag.parameters(), lr=1.0)
    for change in (
        lambda: None,
        lambda: optimizer.state[bag.weight].update(sum=torch.full((4,), 3.0).double()),
        optimizer.state.clear,
    ):
        change()
        backward(bag, [0])
        optimizer.step()
    assert_close(bag.weight[:, 0], [-2.5, 0, 0, 0])
    assert optimizer.state[bag.weight]["sum"].tolist() == [1, 0, 0, 0]


def test_a_step_follows_parameters_that_change_layer_or_group():
    bag, heir, late = (zero_bag("cpu") for _ in range(3))
    optimizer = SparseSGD(bag.parameters(), lr=1.0)
    weight, other = bag.weight, SparseSGD(late.parameters())
    for layer, change in (
        (bag, lambda: None),
        (heir, lambda: setattr(heir, "weight", weight)),
        (late, lambda: optimizer.param_groups[0]["params"].extend(other.param_groups[0]["params"])),
    ):
        backward(layer, [1])
        layer.zero_grad()
        change()
        backward(layer, [0])
        optimizer.step()
    assert (weight[:, 0].tolist(), column(late)) == ([-2, 0, 0, 0], [-1, 0, 0, 0])


def test_changing_a_setting_loses_no_gradient(on):
    bag = zero_bag(on)
    optimizer = SparseSGD(bag.parameters(), lr=1.0)
    backward(bag, [0, 1])
    bag.mode = "mean"
    optimizer.step()
    assert column(bag) == [-1, -1, 0, 0]
    backward(bag, [0])
    bag.mode = "max"
    backward(bag, [0])
    with pytest.raises(RuntimeError, match="settings changed between calls"):
        optimizer.step()


def test_frequency_is_counted_per_call(on):
    bag = zero_bag(on, scale_grad_by_freq=True)
    optimizer = SparseSGD(bag.parameters(), lr=1.0)
    (bag(torch.tensor([[0, 0]], device=on)) + bag(torch.tensor([[0]], device=on))).sum().backward()
    optimizer.step()
    assert column(bag) == [-2, 0, 0, 0]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["model", "optimizer"])
def test_zero_grad_drops_the_records(on, through, set_to_none):
    bag = zero_bag(on)
    optimizer = SparseSGD(bag.parameters(), lr=1.0)
    zeroed = nn.Sequential(nn.Sequential(bag)) if through == "model" else optimizer
    backward(bag, [0])
    zeroed.zero_grad(set_to_none)
    with pytest.warns(match="dropped the tables' gradients") if through == "model" else nullcontext():
        optimizer.step()
    assert column(bag) == [0, 0, 0, 0]
    backward(bag, [1])
    output = bag(torch.tensor([[2]], device=on))
    zeroed.zero_grad(set_to_none)
    output.sum().backward()
    optimizer.step()
    optimizer.step()
    assert column(bag) == [0, 0, -1, 0]


def test_groups_schedulers_frozen_tables_and_mixed_optimizers(on):
    specs = [TableSpec(name, num_embeddings=2, embedding_dim=2) for name in "abcde"]
    tables = EmbeddingBagCollection(specs, device=on, init=lambda block, spec: block.zero_())
    a, b, c, d, e = tables.parameters()
    d.requires_grad_(False)
    groups = SparseSGD([{"params": [a, d]}, {"params": [b], "lr": torch.tensor(2.0, device=on)}], lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(groups, 0.5)
    rare, dense = SparseSGD([c], lr=10.0), torch.optim.SGD([e], lr=100.0)
    for _ in range(2):
        tables(JaggedBatch.from_lists([[[1]]] * 5).to(on)).sum().backward()
        groups.step()
        groups.zero_grad()
        schedule.step()
    rare.step()
    dense.step()
    assert [weight[1, 0].item() for weight in (a, b, c, d, e)] == [-1.5, -3, -20, 0, -200]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_dict_resumes_a_bf16_table_exactly(on, name):
    bag = EmbeddingBag(4, 8, mode="sum", device=on, dtype=torch.bfloat16)
    optimizer = getattr(optim, name)(bag.parameters(), lr=0.013, seed=3)
    backward(bag, [0, 1], 0.37)
    optimizer.step()
    twin = copy.deepcopy(bag)
    resumed = getattr(optim, name)(twin.parameters(), lr=5.0)
    resumed.load_state_dict(optimizer.state_dict())
    for layer, stepper in ((bag, optimizer), (twin, resumed)):
        backward(layer, [1, 2], 0.71)
        stepper.step()
    assert torch.equal(twin.weight, bag.weight)
    torch.testing.assert_close(resumed.state[twin.weight], optimizer.state[bag.weight], rtol=0, atol=0)
    assert {value.dtype for value in resumed.state[twin.weight].values()} <= {torch.float32, torch.int64}


@pytest.mark.parametrize(
    ("dtype", "start"), [(torch.bfloat16, 1.0), (torch.float16, -1.0), (torch.float16, 2**-20)]
)
def test_updates_below_one_step_of_the_type_add_up(on, dtype, start):
    spacing = max(torch.finfo(dtype).eps * abs(start), 2**-24)
    bag = EmbeddingBag.from_pretrained(torch.full((1, 2048), start, dtype=dtype, device=on), freeze=False)
    optimizer = SparseSGD(bag.parameters(), lr=spacing / 10)
    for _ in range(20):
        backward(bag, [0], -1 if start > 0 else 1)
        optimizer.step()
    assert (exact(bag.weight).abs().mean() - abs(start)) / spacing == pytest.approx(2, abs=0.12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_depends_on_the_seed_and_not_on_the_backend(on, dtype, monkeypatch):
    def trained(device, seed):
        bag = EmbeddingBag.from_pretrained(torch.ones(4, 64, device=device, dtype=dtype), freeze=False)
        optimizer = SparseSGD(bag.parameters(), lr=2**-13, seed=seed)
        for _ in range(3):
            backward(bag, [0, 3], 14)
            optimizer.step()
        return bag.weight.cpu()

    result = trained(on, 1)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert torch.equal(result, trained("cpu", 1))
    assert not torch.equal(result, trained("cpu", 2))


def test_a_non_finite_step_can_be_skipped(on):
    bag = zero_bag(on)
    optimizer = SparseAdam(bag.parameters(), lr=1.0)
    for scale in (float("inf"), 1.0):
        backward(bag, [0], scale)
        optimizer.step(skip=~clip_grad_norm_(bag.parameters(), 5.0).isfinite())
    assert_close(bag.weight[:, 0], [-1, 0, 0, 0])
    assert optimizer.state[bag.weight]["step"] == 1


@pytest.mark.parametrize("kind", ["fused", "sparse", "dense"])
def test_clipping_covers_dense_and_table_gradients(on, kind):
    bag, bias = zero_bag(on, 1, sparse=kind == "sparse"), nn.Parameter(torch.zeros(1, device=on))
    optimizer = (SparseSGD if kind == "fused" else torch.optim.SGD)(bag.parameters(), lr=1.0)
    (3 * bias).sum().backward()
    backward(bag, [2, 2], 2.0)
    assert_close(clip_grad_norm_([bias, *bag.parameters()], 1.0), 5)
    assert_close(clip_grad_norm_([bias, *bag.parameters()], 7.0), 1)
    backward(bag, [0])
    optimizer.step()
    assert_close(bias.grad, [0.6])
    assert_close(bag.weight[:, 0], [-1, 0, -0.8, 0])


def test_a_gradient_taken_for_another_input_is_not_recorded(on):
    bag, scales = zero_bag(on), torch.ones(1, 1, device=on, requires_grad=True)
    optimizer = SparseSGD(bag.parameters(), lr=1.0)
    torch.autograd.grad(bag(torch.tensor([[0]], device=on), per_sample_weights=scales).sum(), scales)
    optimizer.step()
    assert column(bag) == [0, 0, 0, 0]


def test_editing_what_a_step_or_backward_needs_raises(on):
    bag, ids = zero_bag(on), torch.tensor([[0]], device=on)
    optimizer = SparseSGD(bag.parameters(), lr=1.0)
    bag(ids).backward(gradient := torch.ones(1, 2, device=on))
    gradient.zero_()
    with pytest.raises(RuntimeError, match="modified in place between backward"):
        optimizer.step()
    optimizer.zero_grad()
    stale = bag(ids, per_sample_weights=torch.ones(1, 1, device=on, requires_grad=True))
    backward(bag, [0])
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.sum().backward()


def test_gradients_are_ordinary_again_once_the_optimizer_is_gone():
    bag = zero_bag("cpu")
    SparseSGD(bag.parameters())
    backward(bag, [1])
    assert bag.weight.grad[:, 0].tolist() == [0, 1, 0, 0]


def test_misuse_is_refused():
    bag, tied = zero_bag("cpu"), zero_bag("cpu")
    with pytest.raises(ValueError, match=r"shape \(3, 2\) is not one"):
        SparseSGD(nn.Linear(2, 3).parameters())
    with pytest.raises(ValueError, match="lr must be at least 0"):
        SparseSGD(bag.parameters(), lr=-1)
    with pytest.raises(ValueError, match="betas"):
        SparseAdam(bag.parameters(), betas=(0.9, 1.0))
    optimizer = RowWiseAdagrad(bag.parameters())
    with pytest.raises(ValueError, match=r"needs the state \{'sum': \(4,\)\}"):
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: {"sum": torch.zeros(4, 2)}}})

    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(bag(torch.tensor([[0]])).sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    tied.weight = bag.weight
    backward(tied, [0])
    with pytest.raises(RuntimeError, match="two layers share one table"):
        optimizer.step()
    bag.weight.sum().backward()
    with pytest.raises(RuntimeError, match=r"has an ordinary \.grad"):
        optimizer.step()
    assert column(bag) == [0, 0, 0, 0]


@pytest.mark.parametrize(("ours", "theirs"), [("SparseAdagrad", "Adagrad"), ("SparseAdam", "SparseAdam")])
def test_it_continues_from_the_state_of_a_torch_optimizer(on, ours, theirs):
    def step(bag, optimizer):
        bag(torch.tensor([[0, 1, 1]], device=on)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    bag = EmbeddingBag(4, 2, sparse=True, device=on)
    optimizer = getattr(torch.optim, theirs)(bag.parameters(), lr=0.1)
    step(bag, optimizer)
    twin = copy.deepcopy(bag)
    fused = getattr(optim, ours)(twin.parameters())
    fused.load_state_dict(optimizer.state_dict())
    step(bag, optimizer)
    step(twin, fused)
    assert_close(twin.weight, bag.weight)


@pytest.mark.parametrize("kind", ["pre", "post"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_step_hooks_run(kind, everywhere):
    bag = zero_bag("cpu")
    optimizer, seen = SparseSGD(bag.parameters()), []
    register = getattr(optimizer, f"register_step_{kind}_hook")
    if everywhere:
        register = getattr(import_module("torch.optim.optimizer"), f"register_optimizer_step_{kind}_hook")
    with register(lambda stepping, *_: seen.append(stepping)):
        optimizer.step()
    optimizer.step()
    assert seen == [optimizer]


def test_a_profile_names_the_step():
    bag = zero_bag("cpu")
    optimizer = SparseSGD(bag.parameters())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#SparseSGD.step" in [event.name for event in profile.events()]


def test_accumulating_more_ids_than_kernels_can_number_is_refused(monkeypatch):
    monkeypatch.setattr("recsys.ops.embedding.gradient.MOST_IDS", 5)
    bag = zero_bag("cpu")
    optimizer = SparseSGD(bag.parameters())
    for _ in range(2):
        bag(torch.tensor([[0, 1, 2]])).sum().backward()
    with pytest.raises(RuntimeError, match="accumulated calls hold more than 5 ids"):
        optimizer.step()


def test_state_may_hold_plain_numbers_and_be_replaced(on):
    bag = zero_bag(on)
    optimizer = RowWiseAdagrad(bag.parameters(), lr=1.0, eps=0.0)
    for total in (3.0, 15.0):
        optimizer.state[bag.weight] = {"step": 5, "sum": torch.full((4,), total, device=on)}
        bag(torch.tensor([[0]], device=on)).sum().backward()
        optimizer.step()
    assert_close(bag.weight[0], torch.tensor([-1 / 2 - 1 / 4] * 2))
