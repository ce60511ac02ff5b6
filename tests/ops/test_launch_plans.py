"""A plan must give the bits that its pass gives, whatever changes between calls."""

import copy
import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from recsys import JaggedBatch, TableSpec, optim
from recsys.layers import EmbeddingBag, EmbeddingBagCollection, MultiEmbedding
from recsys.ops import launch_plans
from recsys.ops.launch_plans import LaunchPlans

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from recsys.kernels.common import launch  # noqa: E402

SPECS = [TableSpec(mode, num_embeddings=11, embedding_dim=4, mode=mode) for mode in ("sum", "mean")]


def interpret_addresses(launcher, programs, tensors, *numbers):
    """Give the interpreter what a compiled kernel has: a `run` that takes addresses."""
    from triton.runtime.interpreter import _implicit_cvt

    types = [None if tensor is None else tensor.dtype for tensor in tensors]

    def run(programs, *arguments):
        pointers = [
            dtype and _implicit_cvt(SimpleNamespace(dtype=dtype, data_ptr=lambda address=address: address))
            for dtype, address in zip(types, arguments[8:], strict=False)
        ]
        launcher._kernel[(programs,)](*pointers, *arguments[8 + len(types) :])

    compiled = SimpleNamespace(run=run, function=None, packed_metadata=None)
    launch._directly(compiled, -1, tuple(launcher._constants.values()))(programs, tensors, *numbers)


@pytest.fixture
def follow(device, monkeypatch):
    """Plans are recorded in a form's second call. Counts the calls that follow one."""
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(launch, "stream_getter", lambda index: lambda: 0)
        direct = property(lambda launcher: interpret_addresses.__get__(launcher), lambda *_: None)
        monkeypatch.setattr(launch.Launcher, "launch", direct, raising=False)
        monkeypatch.setattr(launch, "_launchers", {})
    monkeypatch.setattr(launch_plans, "LEAST_REPEATS", 1)
    plan = launch_plans._Plan
    with mock.patch.object(plan, "follow", autospec=True, side_effect=plan.follow) as spy:
        yield spy
        spy.reset_mock()


def without_plans():
    return mock.patch.object(launch_plans, "operators_are_watched", return_value=True)


def draw(device, size=3, shift=0):
    """The ids and offsets share a buffer, and lie `shift` elements into it."""
    lengths = torch.tensor([0, 1, 4] * (2 * size // 3))[torch.randperm(2 * size)].view(2, size)
    batch = JaggedBatch.from_lengths(torch.randint(11, (int(lengths.sum()),)), lengths)
    parts = [batch.values[:shift], batch.values, batch.offsets]
    _, ids, offsets = torch.cat(parts).to(device).split(list(map(len, parts)))
    return JaggedBatch(ids, offsets, num_features=2)


def train(tables, batches, rule, change):
    optimizer, outputs = rule(tables.parameters(), lr=0.1, seed=0), []
    for at, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = (0.0, 0.0, 0.3, 0.2)[at % 4]
        change(at, tables, optimizer)
        outputs.append(tables(batch))
        outputs[-1].square().sum().backward()
        if batch.values.is_cpu:  # This sorts. There torch does, which no plan can hold.
            optim.clip_grad_norm_(tables.parameters(), float("inf"))
        optimizer.step()
    return outputs, tables.state_dict(), optimizer.state_dict()["state"]


def move_a_table(at, tables, optimizer):
    if at == 3:
        tables.table("mean").data = tables.table("mean").data + 1


def reload_the_state(at, tables, optimizer):
    if at == 3:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def start_to_decay(at, tables, optimizer):
    optimizer.param_groups[0]["weight_decay"] = 0.5 * (at >= 3)


def accumulate(at, tables, optimizer):
    if at >= 3:
        tables(JaggedBatch.from_lists([[[at]], [[1]]]).to(tables._device)).sum().backward()


def freeze_a_table(at, tables, optimizer):
    tables.table("sum").requires_grad_(at < 3)


@pytest.mark.parametrize(
    "change", [move_a_table, reload_the_state, start_to_decay, accumulate, freeze_a_table]
)
def test_training_gives_the_same_bits(device, follow, change):
    tables, batches = EmbeddingBagCollection(SPECS, device=device), [draw(device) for _ in range(6)]
    with without_plans():
        expected = train(copy.deepcopy(tables), batches, optim.RowWiseAdagrad, change)
    torch.testing.assert_close(train(tables, batches, optim.RowWiseAdagrad, change), expected, rtol=0, atol=0)
    assert follow.call_count >= 4


def test_other_shapes_and_alignments_get_plans_of_their_own(device, follow):
    tables = EmbeddingBagCollection(SPECS, device=device, dtype=torch.float16)
    batches = [draw(device, *form) for form in [(3, 0), (3, 1), (6, 0)] * 3]
    with without_plans():
        expected = train(copy.deepcopy(tables), batches, optim.SparseAdam, lambda *_: None)
    trained = train(tables, batches, optim.SparseAdam, lambda *_: None)
    torch.testing.assert_close(trained, expected, rtol=0, atol=0)
    assert follow.call_count == 3 + 5


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_dense_gradients(device, follow, deterministic, is_deterministic):
    deterministic(is_deterministic)
    bag = EmbeddingBag(7, 4, mode="sum", device=device)
    ids = torch.randint(7, (4, 4, 2), device=device)
    gradients = [torch.autograd.grad(bag(part).sum(), bag.weight)[0] for part in ids]
    for part, gradient in zip(ids, gradients, strict=True):
        assert gradient[:, 0].tolist() == torch.bincount(part.flatten(), minlength=7).tolist()
    assert follow.call_count == (2 if is_deterministic and device == "cpu" else 4)


def test_bad_input_is_still_found(device, follow):
    bag, ids = EmbeddingBag(7, 4, device=device), torch.tensor([[1, 2]], device=device)
    for _ in range(3):
        bag(ids)
    with pytest.raises(IndexError, match="id 7"):  # noqa: PT012
        bag(ids + 5)
        bag.check_ids()
    assert follow.call_count == 2
    bag.weight.data = bag.weight.data[:2]
    with pytest.raises(ValueError, match="must be a contiguous tensor of shape"):
        bag(ids)


def test_a_plan_keeps_no_table_alive(device, follow):
    bag, other = (EmbeddingBag(7, 4, device=device) for _ in range(2))
    for _ in range(3):
        bag(torch.tensor([[1, 2]], device=device))
    assert follow.call_count == 1
    assert bag._tables.layout is other._tables.layout
    weight = weakref.ref(bag.weight)
    del bag
    gc.collect()
    assert weight() is None


def test_a_recording_keeps_no_result_alive(device, scaled):
    plans, values = LaunchPlans(), torch.ones(1, device=device)
    gc.disable()
    try:
        for _ in range(3):
            memory = weakref.ref(plans.run(scaled, values.device, values, 2.0).untyped_storage())
            assert memory() is None
    finally:
        gc.enable()


def test_a_steady_form_gets_a_plan_after_many_that_never_repeat(device, follow, scaled, monkeypatch):
    monkeypatch.setattr(launch_plans, "MOST_MISSES", 3)
    plans, values = LaunchPlans(), torch.ones(1, device=device)
    for factor in [*range(2, 9), *[1] * 25]:
        assert plans.run(scaled, values.device, values, float(factor)) == factor
    assert follow.call_count == 5  # The 14th call counts it, the 21st records it, and the 28th follows.


def test_a_kernel_that_goes_through_triton_is_not_left_out(gpu, follow):
    table = MultiEmbedding(5, 2, device=gpu)
    with torch.no_grad():
        for row in range(5):
            assert torch.equal(table(torch.full((2,), row, device=gpu)), table.weight[row])
    assert not follow.called


def test_selective_checkpointing_sees_the_same_operators_twice(device, follow):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)

    bag, ids = EmbeddingBag(7, 4, mode="sum", device=device), torch.tensor([[1, 1]], device=device)
    for _ in range(3):
        checkpoint(bag, ids, use_reentrant=False, context_fn=contexts).sum().backward()
    assert bag.weight.grad[:, 0].tolist() == [0, 6, 0, 0, 0, 0, 0]


def scale_kernel(source, target, factor: tl.float64):
    tl.store(target, tl.load(source) * tl.full([], factor, tl.float64).to(tl.float32))


@pytest.fixture
def scaled(device, follow):
    kernel = triton.jit(scale_kernel)

    def scaled(source, factor):
        launch.launch(kernel, 1, 1, (source, target := torch.empty_like(source)), factor)
        return target

    return scaled


@pytest.mark.parametrize(
    ("work", "is_planned"),
    [
        (lambda scaled, values, factor: scaled(scaled(values[1:], factor), 0.5), True),
        (lambda scaled, values, factor: scaled(values[1:] + 1, factor), False),
        (lambda scaled, values, factor: scaled(values[1:], factor * 2), False),
        (lambda scaled, values, factor: scaled(values[1:], factor).view(()), False),
        (lambda scaled, values, factor: (scaled(values[1:], factor), values), False),
    ],
)
def test_only_what_can_be_repeated_is_planned(device, follow, scaled, work, is_planned):
    plans = LaunchPlans()
    for at in range(4):
        values, factor = torch.tensor([0.0, at + 1], device=device), 1 / (at + 1)
        result = plans.run(work, values.device, scaled, values, factor=factor)
        torch.testing.assert_close(result, work(scaled, values, factor), rtol=0, atol=0)
    assert follow.call_count == 2 * is_planned


def test_arguments_that_were_one_tensor_may_come_apart(device, scaled):
    plans, work = LaunchPlans(), lambda first, second: (scaled(first, 1.0), scaled(second, 1.0))
    one, two = (torch.tensor([value], device=device) for value in (1.0, 2.0))
    for second in (one, one, two):
        assert plans.run(work, one.device, one, second) == (1, second)


def test_an_argument_may_leave_the_buffer_that_it_shared_with_a_table(device, scaled):
    plans, work = LaunchPlans(), lambda tables, other: (scaled(tables[0], 1.0), scaled(other, 1.0))
    buffer = torch.arange(12.0, device=device)
    for other in (buffer[4:5], buffer[4:5], buffer[8:9]):
        assert plans.run(work, buffer.device, [buffer[:1]], other) == (0, other)


def test_streams_and_cuda_graphs(gpu, follow):
    def step(tables, batch):
        tables(batch).square().sum().backward()
        optimizers[tables].step()

    tables = EmbeddingBagCollection(SPECS, device=gpu)
    twin, batches = copy.deepcopy(tables), [draw(gpu) for _ in range(8)]
    optimizers = {layer: optim.RowWiseAdagrad(layer.parameters(), lr=0.1) for layer in (tables, twin)}
    buffer, graph, stream = copy.deepcopy(batches[0]), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with without_plans():
        for batch in batches:
            step(twin, batch)
    for batch in batches[:3]:
        step(tables, batch)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # A launch on another stream would run ahead of the copies.
        for batch in batches[3:6]:
            step(tables, buffer.copy_(batch))
    with torch.cuda.graph(graph):
        step(tables, buffer)
    for batch in batches[6:]:
        buffer.copy_(batch)
        graph.replay()
    assert follow.call_count == 2 * 4
    torch.testing.assert_close(tables.state_dict(), twin.state_dict(), rtol=0, atol=0)
