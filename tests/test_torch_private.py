"""A failure here means that torch has moved or changed something that `recsys.torch_private` relies on."""

import inspect

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as torch_optimizers

from recsys import torch_private


def test_a_call_outside_the_graph_is_not_traced():
    def model(x):
        return x + 1, torch_private.outside_the_graph(lambda: torch.compiler.is_compiling())

    assert torch.compile(model, backend="eager")(torch.ones(1))[1] is False


def test_a_constant_function_is_called_only_when_compiling():
    calls = []
    count = torch_private.constant_when_compiled(lambda: calls.append(1) or len(calls))
    model = torch.compile(lambda x: x + count(), backend="eager")
    assert model(torch.ones(1)) == model(torch.ones(1))


def test_an_assertion_stays_in_an_exported_program():
    class Checked(torch.nn.Module):
        def forward(self, x):
            torch_private.assert_in_graph(x > 0, "not positive")
            return x + 1

    program = torch.export.export(Checked(), (torch.ones(()),)).module()
    assert program(torch.ones(())) == 2
    with pytest.raises(RuntimeError, match="not positive"):
        program(torch.zeros(()))


def test_backward_knows_which_nodes_it_will_reach():
    wanted, other = (torch.ones(1, requires_grad=True) for _ in range(2))
    product, reached = wanted * other, []
    node = product.grad_fn.next_functions[1][0]
    product.register_hook(lambda _: reached.append(torch_private.will_reach(node)))
    torch.autograd.grad(product, wanted, retain_graph=True)
    product.backward()
    assert reached == [False, True]


def test_backward_knows_whether_it_keeps_its_graph():
    product, kept = torch.ones(1, requires_grad=True) * 2, []
    product.grad_fn.register_prehook(lambda _: kept.append(torch_private.graph_is_kept()))
    product.backward(retain_graph=True)
    product.backward()
    assert kept == [True, False]


def test_backward_is_told_from_forward():
    product, told = torch.ones(1, requires_grad=True) * 2, [torch_private.in_backward()]
    product.register_hook(lambda _: told.append(torch_private.in_backward()))
    product.backward()
    assert told == [False, True]


def test_changes_in_place_are_made_and_counted():
    values = torch.tensor([2.0])
    before = torch_private.version_of(values)
    torch_private.add_each_([values], [torch.tensor([3.0])])
    torch_private.multiply_each_([values], torch.tensor(4.0))
    assert values.item() == 20
    assert torch_private.version_of(values) > before


@pytest.mark.parametrize("when", ["pre", "post"])
def test_hooks_and_profilers_of_a_step_are_seen(when):
    optimizer = torch.optim.SGD([torch.ones(1)])
    for register in (
        getattr(optimizer, f"register_step_{when}_hook"),
        getattr(torch_optimizers, f"register_optimizer_step_{when}_hook"),
    ):
        with register(print):
            assert torch_private.step_is_observed(optimizer)
        assert not torch_private.step_is_observed(optimizer)
    with torch.autograd.profiler.profile():
        assert torch_private.step_is_observed(optimizer)


def test_a_dynamic_length_is_compiled_once():
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in (3, 5):
        torch_private.mark_length_dynamic(values := torch.ones(length))
        double(values)
    assert len(graphs) == 1


def test_a_matcher_sees_every_difference_that_matters_to_a_kernel():
    matches = torch_private.matcher_of([torch.ones(1), square := torch.ones(2, 2)])
    assert matches(torch.zeros(1), torch.zeros(2, 2))
    for other in (square.T, square[:1], square.flatten(), square.double(), square.to("meta")):
        assert not matches(torch.ones(1), other)


def test_ddp_says_when_it_is_running():
    assert torch_private.running_ddp() is None
    assert "_active_ddp_module = self" in inspect.getsource(DistributedDataParallel)


def test_cublas_workspaces_are_freed(gpu):
    square = torch.ones(8, 8, device=gpu)
    square @ square
    before = torch.cuda.memory_allocated()
    torch_private.clear_cublas_workspaces()
    assert torch.cuda.memory_allocated() < before


def test_a_function_in_forward_is_told_from_no_grad():
    class Looking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            seen.append(torch_private.nodes_in_forward())
            return values + 1

    seen, values = [], torch.ones(1, requires_grad=True)
    node = Looking.apply(values).grad_fn
    with torch.no_grad():
        Looking.apply(values)
        seen.append(torch_private.nodes_in_forward())
    assert seen == [[node], [], []]


def test_a_clipping_function_is_rerouted_under_every_name():
    clip, originals = torch.nn.utils.clip_grad_value_, []
    torch_private.reroute(clip, lambda original: originals.append(original) or (lambda: "rerouted"))
    try:
        assert clip() == "rerouted"
    finally:
        torch_private.reroute(clip, lambda _: originals[0])


def test_the_inputs_of_a_backward_pass_are_seen(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    seen, values = [], torch.ones(1, requires_grad=True)
    torch_private.check_backward_inputs(seen.extend)
    (2 * values).backward()
    torch.autograd.grad(2 * values, values)
    (2 * values).backward(inputs=values)
    assert list(map(id, seen)) == [id(values)]
    assert values.grad.item() == 4


def test_operators_are_seen_only_while_watched():
    seen = []
    with torch_private.watching_operators(lambda operator, _, result: seen.append((operator.name(), result))):
        assert torch_private.operators_are_watched()
        torch.ones(1).neg()
    torch.ones(1).abs()
    assert not torch_private.operators_are_watched()
    assert (seen[0], seen[-1]) == (("aten::ones", 1), ("aten::neg", -1))


def test_an_allocator_makes_new_tensors(device):
    allocate = torch_private.allocator(torch.device(device), (2, 3), (3, 1), torch.int32)
    first, second = allocate(), allocate()
    assert (first.shape, first.dtype, first.device.type) == ((2, 3), torch.int32, device)
    assert first.data_ptr() != second.data_ptr()
