import math

import pytest
import torch
import torch.nn.functional as F

from recsys.layers import softmax_loss
from recsys.ops import fault_flag
from recsys.ops.faults import raise_reported

# The first sweep overflows on purpose, which NumPy remarks on in the interpreter.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 0.01}


def draw(device, count, num_items, dim, dtype=torch.float32, biased=True, spread=1.0):
    queries = (torch.randn(count, dim) * spread / dim**0.5).to(dtype)
    items, targets = torch.randn(num_items, dim).to(dtype), torch.randint(num_items, (count,))
    bias = torch.randn(num_items).masked_fill(torch.rand(num_items) < 0.3, -math.inf)
    bias[targets] = torch.randn(num_items)[targets]
    queries, items, bias = (tensor.to(device).requires_grad_() for tensor in (queries, items, bias))
    return queries, items, targets.to(device), bias if biased else None


def in_float64(queries, items, targets, bias):
    logits = queries.double() @ items.double().T + (0 if bias is None else bias.double())
    return F.cross_entropy(logits, targets.long(), reduction="none")


def results(loss, inputs, gradient):
    losses = loss(*inputs)
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    return [losses.detach(), *torch.autograd.grad(losses, wanted, gradient.to(losses))]


def check(inputs, gradient, tolerance=1e-5, loss=softmax_loss):
    found = results(loss, inputs, gradient)
    assert found[0].dtype == torch.float32
    for ours, right in zip(found, results(in_float64, inputs, gradient), strict=True):
        assert ours.shape == right.shape
        assert (ours.double() - right).norm() <= tolerance * right.double().norm() + 1e-6
    return found


@pytest.mark.parametrize(
    ("count", "num_items", "dim", "dtype", "biased"),
    [
        (1, 1, 1, torch.float32, False),
        (0, 5, 8, torch.float32, True),
        (131, 77, 5, torch.float32, True),
        (3, 1100, 33, torch.float32, False),
        (1100, 3, 16, torch.float32, True),
        (9, 70, 300, torch.float32, True),
        (70, 256, 64, torch.float16, False),
        (70, 1300, 50, torch.bfloat16, True),
        (131, 128, 100, torch.bfloat16, False),
        (33, 150, 530, torch.float16, True),
    ],
)
def test_it_matches_float64(on, deterministic, count, num_items, dim, dtype, biased):
    deterministic(on == "cpu")
    inputs = draw(on, count, num_items, dim, dtype, biased)
    for gradient in (torch.randn(count), torch.full((count,), 0.3)):
        check(inputs, gradient, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("count", "num_items", "dim", "biased"), [(1301, 70, 50, True), (390, 200, 100, False)]
)
def test_many_logits_are_summed_by_target(on, monkeypatch, count, num_items, dim, biased):
    monkeypatch.setattr("recsys.kernels.retrieval.softmax.LEAST_SORTED_LOGITS", 1)
    inputs = draw(on, count, num_items, dim, torch.bfloat16, biased)
    for gradient in (torch.randn(count), torch.randn(count).relu()):
        first, again = (check(inputs, gradient, 0.01) for _ in range(2))
        assert all(map(torch.equal, first, again))


def test_chunks_of_queries_add_up():
    inputs = draw("cpu", 70, 40_000, 3)
    for gradient in (torch.randn(70), torch.ones(70)):
        check(inputs, gradient)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.01)])
def test_logits_far_from_the_targets_do_not_overflow(on, dtype, tolerance):
    queries, items, targets, _ = draw(on, 40, 600, 8, dtype, spread=300.0)
    bias = torch.zeros(600, device=on)
    bias[:300], bias[400] = -math.inf, 500
    check([queries, items, targets.clamp(min=300), bias.requires_grad_()], torch.randn(40), tolerance)


def test_float16_has_room_for_neither_the_logits_nor_the_shares(on):
    user, items = (
        torch.tensor(rows, device=on).half() for rows in ([[200, 200]] * 2, [[200, 200], [200, 199]])
    )
    assert softmax_loss(user, items, torch.tensor([0, 1], device=on)).tolist() == [0, 200]
    inputs = draw(on, 20, 300, 8)
    with torch.autocast(on, torch.float16):
        found = results(softmax_loss, inputs, torch.full((20,), 1e-7))
    for ours, right in zip(found, results(in_float64, inputs, torch.full((20,), 1e-7)), strict=True):
        assert 1e-5 < (ours - right).norm() / right.norm() < 2e-3


def test_a_bias_corrects_for_sampling_and_masks_items(on):
    vectors, targets = torch.zeros(3, 4, device=on), torch.tensor([0, 1, 2], device=on)
    queries = vectors.clone().requires_grad_()
    losses = softmax_loss(queries, vectors, targets, -torch.tensor([0.75, 0.25, math.inf], device=on).log())
    assert losses.tolist() == pytest.approx([math.log(4), 0.28768207, math.inf])
    assert torch.autograd.grad(losses[:2].sum(), queries)[0].isfinite().all()


@pytest.mark.parametrize("wanted", [0, 1, 3])
def test_one_gradient_alone_from_strided_and_unaligned_inputs(on, wanted):
    inputs = [tensor.detach().repeat_interleave(2, -1)[..., 1::2] for tensor in draw(on, 5, 19, 8)]
    inputs[1], inputs[2] = F.pad(inputs[1].flatten(), (1, 0))[1:].view(19, 8), inputs[2].int()
    inputs[wanted].requires_grad_()
    losses, _ = check(inputs, torch.randn(5))
    with torch.no_grad():
        assert torch.equal(softmax_loss(*inputs), losses)


def test_it_compiles_into_one_graph(on):
    check(
        draw(on, 5, 19, 6),
        torch.randn(5),
        loss=torch.compile(softmax_loss, backend="aot_eager", fullgraph=True),
    )


def test_float64_stays_float64(on):
    queries, items, targets, _ = draw(on, 3, 4, 2, torch.float64)
    assert torch.autograd.gradcheck(lambda *vectors: softmax_loss(*vectors, targets), (queries, items))


@pytest.mark.parametrize("target", [-1, 19, 2**32 + 3])
def test_a_bad_target_is_reported(on, target):
    queries, items, targets, bias = draw(on, 5, 19, 8)
    targets[3] = target

    def run():
        softmax_loss(queries, items, targets, bias).sum().backward()
        raise_reported(queries.device, wait=True)

    with pytest.raises(IndexError, match=rf"target {target} of query 3 is outside the valid range \[0, 19\)"):
        run()
    assert not fault_flag(on)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"queries": torch.ones(4)}, ValueError, "queries must be 2-D"),
        ({"items": torch.ones(3, 4).long()}, TypeError, "items must be a floating-point tensor"),
        ({"items": torch.ones(3, 5)}, ValueError, "same positive dim, got 4 and 5"),
        ({"items": torch.ones(0, 4)}, ValueError, "at least one item"),
        ({"items": torch.ones(3, 4, device="meta")}, ValueError, "on cpu, but items on meta"),
        ({"targets": torch.ones(2)}, TypeError, "targets must be an int32 or int64 tensor"),
        ({"targets": torch.ones(3).long()}, ValueError, "got 3 for 2 queries"),
        ({"bias": torch.ones(2)}, ValueError, "got 2 for 3 items"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"queries": torch.ones(2, 4), "items": torch.ones(3, 4), "targets": torch.ones(2).long()}
    with pytest.raises(error, match=message):
        softmax_loss(**arguments | change)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("dim", "spread"), [(50, 3.0), (128, 60.0)])
def test_on_a_gpu_a_graph_repeats_it_bit_for_bit(gpu, dtype, dim, spread):
    inputs, gradient = draw(gpu, 3001, 5003, dim, dtype, spread=spread), torch.randn(3001, device=gpu)
    eager = check(inputs, gradient, max(TOLERANCES[dtype], 1e-4))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = results(softmax_loss, inputs, gradient)
    graph.replay()
    assert all(map(torch.equal, eager, replayed))
