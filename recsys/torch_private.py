"""All that we use of torch's private interfaces. tests/test_torch_private.py says when one has moved."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# The lazy form of `torch.compiler.disable`, which spares every import of the layers that of Dynamo.
never_compiled = torch._disable_dynamo
# Whether the running backward pass will reach a node: `autograd.grad` passes over some.
will_reach = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
# Whether the running backward pass was asked to retain its graph.
graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
version_of = attrgetter("_version")  # counts a tensor's in-place changes
running_ddp = DistributedDataParallel._get_active_ddp_module
add_each_, multiply_each_ = torch._foreach_add_, torch._foreach_mul_
# Raises a message unless a bool tensor is true. Unlike `assert`, it stays in an exported program.
assert_in_graph = torch._assert_async
# A block in which subclasses of `Tensor` intercept nothing, and so cost nothing.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# Whether a dispatch mode, such as that of selective checkpointing, sees this thread's operators.
operators_are_watched = torch._C._len_torch_dispatch_stack
_GLOBAL_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1  # type: ignore[attr-defined]


def nodes_in_forward() -> list[Any]:
    """The autograd functions whose `forward` is running, and that will get a backward pass.

    Such a `forward`, like the first pass of reentrant checkpointing, looks as if it were under `no_grad()`.
    """
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():  # `no_grad()` leaves it on.
        return []
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_argcount)
    firsts = (frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in frames)
    return [first for first in firsts if isinstance(first, BackwardCFunction) and first.next_functions]  # type: ignore[attr-defined]


def called_by_checkpoint_loader() -> bool:
    """Whether the caller's caller is the check that a tensor's `size()` is that of the stored whole."""
    return sys._getframe(2).f_code.co_name == "create_default_local_load_plan"


@never_compiled
def outside_the_graph(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


def without_dynamo(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of torch's optimizers, less the wrappers that would import Dynamo only to keep it out.

    That import takes about as long as torch's, and nothing can be compiling before it.
    """
    return method if "torch._dynamo" in sys.modules else inspect.unwrap(method)


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    function._dynamo_marked_constant = True
    return function


def step_is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a profiler waits for this optimizer's steps."""
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
    return bool(hooked) or torch.autograd._profiler_enabled()


def matcher_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that its arguments have the devices, types, shapes and strides of `tensors`.

    It holds none of them. It may also fail for other reasons, such as a change of autocast mode.
    """
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


class _Watcher:
    """A dispatch mode. A `TorchDispatchMode` would import Dynamo, and set flags that all threads share."""

    def __init__(self, note: Callable[..., None]) -> None:
        self._note = note

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        self._note(operator, arguments, result := operator(*arguments, **options or {}))
        return result


@contextmanager
def watching_operators(note: Callable[..., None]) -> Iterator[None]:
    """Call `note(operator, arguments, result)` for this thread's operators."""
    torch._C._push_on_torch_dispatch_stack(_Watcher(note))  # type: ignore[arg-type]
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def allocator(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """`torch.empty_strided` as compiled graphs do it, with less overhead. A GPU must be the current one."""
    return partial(getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}"), shape, strides, dtype)


def mark_length_dynamic(tensor: Tensor | None) -> None:
    """Spare compiled models a recompile when the length changes."""
    # Dynamo is slow to import, and nothing can have been compiled without it.
    if tensor is not None and "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def hide_from_ddp(model: torch.nn.Module, names: set[str]) -> None:
    earlier = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, {*earlier, *names})


def all_to_all(incoming: Tensor, message: Tensor, received: list[int], sent: list[int], group: Any) -> None:
    """`dist.all_to_all_single`, less the wrappers that take a quarter of its time on the host."""
    options = torch._C._distributed_c10d.AllToAllOptions()
    options.asyncOp = False
    if (work := group.alltoall_base(incoming, message, received, sent, options)) is not None:
        work.wait()


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def reroute(function: Any, wrapper: Callable[[Any], Callable[..., Any]]) -> None:
    """Wrap one of torch's clipping functions from within, so that names imported earlier follow too."""
    (cell,) = function.__closure__  # That of the decorator which runs it under `no_grad()`.
    cell.cell_contents = wrapper(cell.cell_contents)


def check_backward_inputs(check: Callable[[Sequence[Any]], None]) -> None:
    """From now on, call `check` with the `inputs` of each `backward()` that names any."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def checked(*arguments: Any, **options: Any) -> Any:
        # `autograd.grad` comes through here too, and accumulates nothing.
        if arguments[4:] and arguments[4] and options.get("accumulate_grad"):
            check(arguments[4])
        return run(*arguments, **options)

    torch.autograd._engine_run_backward = checked  # type: ignore[attr-defined]
