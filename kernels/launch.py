"""Launching a kernel with less Python than `kernel[grid](...)` takes. An eager step is bound by the host."""

from typing import Any

import triton
from torch import Tensor

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    programs: int,
    device_index: int | None,
    values: tuple[Any, ...],
    constants: dict[str, Any],
    warps: int,
) -> None:
    """Run `kernel(*values, **constants)` on the current device and stream. `constants` are its constexprs.

    The compiled kernel is remembered by all that Triton specialises on: the type and alignment of each
    tensor, and the width of each integer. Integers must be non-negative and listed in `do_not_specialize`.
    """
    traits, arguments = [id(kernel), device_index, warps, *constants.values()], []
    for value in values:
        if isinstance(value, Tensor):
            dtype, value = value.dtype, value.data_ptr()
            traits.append((dtype, value % 16 == 0))
        else:
            traits.append(value < 2**31 if type(value) is int else type(value))
        arguments.append(value)
    key = tuple(traits)
    if (compiled := _compiled.get(key)) is not None:
        stream = triton.runtime.driver.active.get_current_stream(device_index)
        compiled[programs, 1, 1](*arguments, *constants.values(), stream=stream)
        return
    compiled = kernel[(programs,)](*values, **constants, num_warps=warps)
    if compiled is not None:  # the interpreter compiles nothing
        assert list(constants) == kernel.arg_names[len(values) :]
        for parameter, value in zip(kernel.params, values, strict=False):
            assert type(value) is not int or parameter.do_not_specialize, parameter.name
        _compiled[key] = compiled
