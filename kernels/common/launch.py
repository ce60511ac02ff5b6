"""Launching a kernel with less Python than `kernel[grid](...)` takes. An eager step is bound by the host.

This is all that we use of Triton's private interfaces. A test says when one has moved.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

Forms = tuple[object, ...]
_ALREADY_THERE = nullcontext()
_ONE_GPU = torch.cuda.device_count() == 1
_instead_of_launching: ContextVar[Callable[..., None] | None] = ContextVar("dry_run", default=None)
_note: ContextVar[Callable[..., None] | None] = ContextVar("note_launch", default=None)
STREAM_ARGUMENT = 3  # of a compiled kernel's `run`


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, whatever its arguments'."""
    there = device.index is None or _ONE_GPU or device.index == torch.cuda.current_device()
    return _ALREADY_THERE if there else torch.cuda.device(device)


def stream_getter(index: int | None) -> Callable[[], int]:
    """Gives a device's current stream, as a compiled kernel takes it."""
    return partial(triton.runtime.driver.active.get_current_stream, index)


def is_immediate(device: torch.device) -> bool:
    """Whether a launch would run, outside any dry run or capture of a CUDA graph."""
    captured = device.index is not None and torch.cuda.is_current_stream_capturing()
    return not captured and _instead_of_launching.get() is None


@contextmanager
def noting_launches(note: Callable[..., None]) -> Iterator[None]:
    """Call `note(run, arguments)` for this thread's launches. `run` takes addresses in place of tensors.

    It is None for a launch that goes through Triton.
    """

    def hook(_: object) -> None:
        if _note.get() is note:
            note(None, [])

    token = _note.set(note)
    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        yield
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
        _note.reset(token)


def forms(*tensors: Tensor | None) -> Forms:
    """All that Triton specialises on in these tensors: their types, and whether they are aligned."""
    return tuple([None if at is None else (at.dtype,) if at.data_ptr() & 15 else at.dtype for at in tensors])


def on_grid(kernel: Any, *grid: int) -> Callable[..., Any]:
    """`kernel[grid]`, for a kernel that `dry_run` may meet."""
    return kernel[grid] if (instead := _instead_of_launching.get()) is None else partial(instead, kernel)


def dry_run(work: Callable[[], object], threads: int) -> None:
    """Compile the kernels of `work` side by side, and launch none. It must not rely on what they write.

    A kernel that does not compile fails at its real launch.
    """

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        if hasattr(pending := kernel.warmup(*arguments, grid=(1,), **options), "result"):
            pool.submit(build_launcher, pending)

    def build_launcher(pending: Any) -> None:
        # Up to Triton 3.6 that takes a C compiler, whose result goes to the cache on disk.
        triton.runtime.driver.active.launcher_cls(pending.result().src, pending.result().metadata)

    def run() -> None:
        _instead_of_launching.set(compile_only)
        # Backward must stay in this context. Other threads go on launching.
        with (
            triton.AsyncCompileMode(pool, ignore_errors=True),
            torch.autograd.set_multithreading_enabled(False),
        ):
            work()

    with ThreadPoolExecutor(threads, thread_name_prefix="recsys-compile") as pool:
        copy_context().run(run)


def start_triton() -> None:
    """What a first launch would begin with: building the driver's module, and hashing the compiler."""
    triton.runtime.driver.active.get_current_target()
    triton.runtime.cache.triton_key()


class Launcher:
    """One compiled form of a kernel, on one device. `constants` are its constexprs.

    `registers` is the most that a thread may use, and `stages` the depth of its loops' pipelines. With 0, the
    compiler chooses.

    Its tensors must have the same `forms` in every call, so keep launchers in a cache that is keyed on those
    of all tensors but fresh allocations. Nor may numbers change the code: integers must be listed in
    `do_not_specialize`, and be annotated unless they always fit in 32 bits. Tensor descriptors go among the
    numbers, and must keep their types and blocks, or stay None.
    """

    def __init__(
        self, kernel: Any, warps: int, registers: int = 0, stages: int = 0, **constants: Any
    ) -> None:
        self._kernel, self._constants = kernel, constants
        self._options = {"num_warps": warps, "maxnreg": registers or None}
        if stages:
            self._options["num_stages"] = stages
        self._forms: Forms | None = None
        self.launch: Callable[..., None] = self._through_triton

    def _through_triton(self, programs: int, tensors: tuple[Any, ...], *numbers: float) -> None:
        """Run `kernel(*tensors, *numbers, **constants)` on the current stream. Some tensors may be None."""
        # The interpreter compiles nothing and so always comes this way, which lets tests check the caches.
        assert self._forms in (None, forms(*tensors))
        self._forms, kernel = forms(*tensors), self._kernel
        if (note := _note.get()) is not None:  # The interpreter calls no hook.
            note(None, [])
        compiled = on_grid(kernel, programs)(*tensors, *numbers, **self._constants, **self._options)
        if compiled is not None:
            assert list(self._constants) == kernel.arg_names[len(tensors) + len(numbers) :]
            for parameter, number in zip(kernel.params[len(tensors) :], numbers, strict=False):
                if not isinstance(number, TensorDescriptor | None):
                    assert parameter.do_not_specialize or parameter.annotation_type == "fp64", parameter.name
            self.launch = _directly(compiled, tensors[0].get_device(), tuple(self._constants.values()))


def _directly(compiled: Any, device_index: int, constants: tuple[Any, ...]) -> Callable[..., None]:
    current_stream = stream_getter(device_index)
    # The three None stand for Triton's launch hooks and what it tells them.
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)

    def launch(programs: int, tensors: tuple[Any, ...], *numbers: float) -> None:
        if _instead_of_launching.get() is None:
            addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
            run(programs, 1, 1, stream := current_stream(), *fixed, *addresses, *numbers, *constants)
            if (note := _note.get()) is not None:
                note(run, [programs, 1, 1, stream, *fixed, *tensors, *numbers, *constants])

    return launch


_launchers: dict[tuple[object, ...], Launcher] = {}


def launch(
    kernel: Any, warps: int, programs: int, tensors: tuple[Any, ...], *numbers: float, **constants: Any
) -> None:
    """Launch on the device of the first tensor, for callers with no other plan to keep a `Launcher` in."""
    device = tensors[0].device
    key = (id(kernel), device, warps, forms(*tensors), *constants.values())
    if (launcher := _launchers.get(key)) is None:
        launcher = _launchers[key] = Launcher(kernel, warps, **constants)
    if programs:
        with on_device(device):
            launcher.launch(programs, tensors, *numbers)
