"""A failure here means that Triton has changed something that `kernels/common/launch.py` relies on."""

import inspect
import re

import pytest

triton = pytest.importorskip("triton")

from triton.compiler import CompiledKernel  # noqa: E402
from triton.runtime import JITFunction  # noqa: E402


def test_triton_calls_a_compiled_kernel_as_we_do():
    call = re.search(r"kernel\.run\((.*?)\)\n", inspect.getsource(JITFunction.run), re.DOTALL)
    assert [argument.strip().split(".")[-1] for argument in call[1].split(",")] == [
        *("grid_0", "grid_1", "grid_2", "stream", "function", "packed_metadata"),
        *("launch_metadata", "launch_enter_hook", "launch_exit_hook", "values()"),
    ]
    assert "driver.active.get_current_stream(device)" in inspect.getsource(JITFunction.run)
    assert "knobs.runtime.launch_enter_hook" in call[1]
    assert {"add", "remove"} <= set(dir(triton.knobs.runtime.launch_enter_hook))


def test_a_kernel_describes_its_parameters():
    def kernel(count, rate: triton.language.float64):
        pass

    compiled = JITFunction(kernel, do_not_specialize=["count"])
    assert compiled.arg_names == ["count", "rate"]
    assert [parameter.do_not_specialize for parameter in compiled.params] == [True, False]
    assert compiled.params[1].annotation_type == "fp64"


def test_triton_has_what_a_dry_run_and_its_start_call():
    assert "driver.active.launcher_cls(self.src, self.metadata)" in inspect.getsource(CompiledKernel)
    assert "ignore_errors" in inspect.signature(triton.AsyncCompileMode).parameters
    assert hasattr(triton.runtime.cache.triton_key, "cache_info")
