"""Target attention against one list at a time in float64."""

import copy

import pytest
import torch
from torch.export import Dim

from recsys.models import TargetAttention
from recsys.ops.backends import backend_name


def list_by_list(module, query, keys, offsets):
    layer = torch.cat([module.from_query.weight, *module.from_key_and_product], dim=1)
    rows = []
    for candidate, listed in zip(
        query, keys[offsets[0] : offsets[-1]].split(offsets.diff().tolist()), strict=True
    ):
        inputs = torch.cat([candidate.expand_as(listed), listed, candidate * listed], dim=1)
        scores = (inputs @ layer.T + module.from_query.bias).relu() @ module.head
        rows.append(scores.softmax(0) @ listed)
    return torch.stack(rows)


def draw(lengths, dim, hidden=32, device="cpu", before=3, after=5):
    """A module and its inputs. The room around the lists holds NaN."""
    module = TargetAttention(dim, hidden)
    torch.nn.init.normal_(module.from_query.bias, std=0.3)
    torch.nn.init.normal_(module.head, std=3 * hidden**-0.5)
    offsets = torch.tensor([before, *lengths]).cumsum(0)
    keys = torch.nn.functional.pad(torch.randn(sum(lengths), dim), (0, 0, before, after), value=torch.nan)
    return [part.to(device) for part in (module, torch.randn(len(lengths), dim), keys, offsets)]


def results(module, query, keys, offsets, call=None):
    """The output and every gradient."""
    query, keys = query.detach().requires_grad_(), keys.detach().requires_grad_()
    output = (module if call is None else call)(query, keys, offsets)
    factors = torch.arange(output.numel(), device=output.device).view_as(output) % 7 / 4 - 0.5
    return [output, *torch.autograd.grad(output, [query, keys, *module.parameters()], factors.to(output))]


def exact_results(module, query, keys, offsets):
    module, inputs = copy.deepcopy(module).cpu().double(), (query.cpu().double(), keys.cpu().double())
    return results(module, *inputs, offsets, lambda *inputs: list_by_list(module, *inputs))


def assert_near(found, expected, tolerance):
    for actual, exact in zip(found, expected, strict=True):
        assert actual.shape == exact.shape
        assert (actual.cpu() - exact.cpu()).norm() <= tolerance * (exact.norm() + 0.01)


def test_equal_scores_give_the_mean_and_an_empty_list_zeros(on):
    module, query = TargetAttention(2).to(on), torch.ones(2, 2, device=on)
    torch.nn.init.zeros_(module.head)
    keys = torch.tensor([[2.0, 20], [4, 40]], device=on)
    assert module(query, keys, torch.tensor([0, 0, 2], device=on)).tolist() == [[0, 0], [3, 30]]
    for room in (keys, keys[:0]):
        found = results(module, query, room, torch.zeros(3, dtype=torch.int32, device=on))
        assert not any(part.any() for part in found)
    found = results(module, query[:0], keys, torch.tensor([1], device=on))
    assert found[0].shape == (0, 2)
    assert not any(part.any() for part in found)


@pytest.mark.parametrize(("dim", "hidden"), [(1, 3), (16, 32), (21, 36), (150, 8)])
def test_it_equals_one_list_at_a_time(on, dim, hidden, deterministic):
    inputs = draw([0, 1, 70, 0, 5], dim, hidden, on)
    expected = exact_results(*inputs)
    deterministic(on == "cpu")
    assert_near(results(*inputs), expected, 1e-4)


def test_scores_beyond_the_range_of_exp(on):
    module, query, keys, offsets = draw([40, 3, 2], 4, device=on)
    inputs = (module, query * 30, keys * 30, offsets)
    assert_near(results(*inputs)[:1], exact_results(*inputs)[:1], 1e-4)


def test_it_compiles_into_one_graph(on):
    inputs = draw([2, 0, 9], 5, device=on)
    torch.compiler.reset()  # A graph keeps the backend that it was traced with.
    compiled = torch.compile(inputs[0], fullgraph=True, backend="aot_eager")
    assert_near(results(*inputs, compiled), exact_results(*inputs), 1e-4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results(*inputs, compiled)
    ours = {event.name for event in profile.events()} & {"recsys::attend", "recsys::attend_backward"}
    assert len(ours) == 2 * (backend_name(on) == "triton")


def test_autocast_keeps_the_types_of_the_inputs(on):
    inputs = draw([30, 0, 9, 50], 16, device=on)
    with torch.autocast(on, torch.float16):  # The interpreter gets bf16 wrong.
        found = results(*inputs)
    assert {part.dtype for part in found} == {torch.float32}
    assert_near(found, exact_results(*inputs), 0.05)


def test_it_exports_with_dynamic_sizes():
    module, *inputs = draw([2, 0, 9], 5)
    batch = Dim("batch")
    program = torch.export.export(
        module, tuple(inputs), dynamic_shapes=({0: batch}, {0: Dim("ids")}, {0: batch + 1})
    )
    assert "recsys" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    for lengths, room in (([4, 1, 0, 0, 30], 2), ([1], 0), ([0, 0], 0)):
        inputs = draw(lengths, 5, before=room, after=room)[1:]
        torch.testing.assert_close(program.module()(*inputs), list_by_list(module, *inputs))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([-1, 1, 2], "offset 0 is -1"),
        ([0, 2, 1], "offset 2 is 1"),
        ([0, 1, 4], "3 keys, but offset 2 is 4"),
        ([0, 3], r"got \[2, 4\], \[3, 4\] and torch.int64 \[2\]"),
        ([0.0, 1.0, 3.0], "torch.float32"),
    ],
)
def test_bad_offsets_are_named(offsets, message):
    with pytest.raises(ValueError, match=message):
        TargetAttention(4)(torch.ones(2, 4), torch.ones(3, 4), torch.tensor(offsets))


@pytest.mark.parametrize("on", ["triton"], indirect=True)
def test_a_program_takes_several_lists_and_reads_only_the_keys(on, monkeypatch, deterministic):
    monkeypatch.setattr("recsys.kernels.dense.attention.MOST_BACKWARD_PROGRAMS", 2)
    module, query, keys, offsets = draw([3, 0, 2, 4, 1], 4, device=on, before=40, after=70)
    expected = exact_results(module, query, keys, offsets)
    deterministic(on == "cpu")
    assert_near(results(module, query.T.contiguous().T, keys, offsets.int()), expected, 1e-4)
    bad = torch.tensor([-9, 3, 3, 5, 9, 2**40], device=on)
    assert_near(results(module, query, keys[40:50], bad)[:1], expected[:1], 1e-4)


@pytest.mark.parametrize(("dim", "hidden"), [(16, 32), (64, 32), (300, 80), (24, 256)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.1)])
def test_long_lists_on_a_gpu_repeat_bit_for_bit(gpu, dim, hidden, dtype, tolerance):
    module, query, keys, offsets = draw([1000, *torch.randint(20, (1500,)).tolist()], dim, hidden, gpu)
    inputs = (module, query.to(dtype), keys.to(dtype), offsets)
    found = results(*inputs)
    assert all(map(torch.equal, found, results(*inputs)))
    assert_near(found, exact_results(*inputs), tolerance)


def test_a_compiled_pass_is_replayed_on_other_lists(gpu):
    module, *inputs = draw([70, 0, 9], 16, device=gpu)
    compiled = torch.compile(module, fullgraph=True)

    def both_passes():
        with torch.autocast(gpu, torch.bfloat16, cache_enabled=False):
            return [part.detach() for part in results(module, *inputs, compiled)]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        both_passes()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = both_passes()
    for buffer, other in zip(inputs, draw([5, 30, 20], 16, after=29)[1:], strict=True):
        buffer.copy_(other)
    graph.replay()
    assert_near(found, exact_results(module, *inputs), 0.1)
