import gc
import os
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("TRITON_INTERPRET", None)
# Inductor would try each vector instruction set in a Python process of its own.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# An earlier test's graph must not be collected while a test captures one of its own.
torch.compiler.config.force_cudagraph_gc = True
HAS_GPU = torch.cuda.is_available()
HAS_TRITON = find_spec("triton") is not None


def _speed_up_the_interpreter():
    """Most of its time goes on two things that change no result."""
    from triton.runtime import interpreter

    # It works out whether each integer operation overflows, and outside debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It patches the language in every call of a device function. Once a launch is enough.
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _cache_the_interpreters_types():
    """It derives the same few types and shapes anew for every operation."""
    from triton.language import block_type, tensor
    from triton.runtime import interpreter

    init_block, init_tensor, numpy_type = block_type.__init__, tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, numpy_types = {}, {}, {}

    def cached_block(self, element_ty, shape):
        if (key := (element_ty.name, *shape)) not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def cached_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def cached_numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    block_type.__init__, tensor.__init__ = cached_block, cached_tensor
    interpreter._get_np_dtype = cached_numpy_type


def _mend_the_interpreter():
    """It spreads a scalar comparison out in its operands' type, which Triton 3.9 then refuses as a mask."""
    from triton.language import int1
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    splat = interpreter_builder.create_splat
    interpreter_builder.create_splat = lambda kind, value: splat(
        kind, TensorHandle(value.data, int1) if value.data.dtype == bool else value
    )


def _give_the_interpreter_bfloat16_products():
    """It would multiply their bits as integers."""
    from triton.language import bfloat16, float32
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def widened(at):
        return (
            TensorHandle((at.data.astype("uint32") << 16).view("float32"), float32)
            if at.dtype == bfloat16
            else at
        )

    dot = interpreter_builder.create_dot
    interpreter_builder.create_dot = lambda left, right, *others: dot(widened(left), widened(right), *others)


if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For the commands that tests start.
if HAS_TRITON and not HAS_GPU:
    # Triton chooses between compiler and interpreter when a kernel is defined, its own library included.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import_module("recsys.kernels.id_map.screen")
        import_module("recsys.ops.embedding.triton")
        import_module("recsys.ops.dense.triton")
        import_module("recsys.ops.sharding.triton")
        import_module("recsys.ops.id_map.triton")
        import_module("recsys.ops.retrieval.triton")
    _speed_up_the_interpreter()
    _cache_the_interpreters_types()
    _mend_the_interpreter()
    _give_the_interpreter_bfloat16_products()


def pytest_addoption(parser):
    parser.addoption(
        "--require-packages", action="store_true", help="fail where a missing package would skip"
    )


def pytest_configure(config):
    if config.getoption("--require-packages"):
        pytest.importorskip = import_module


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all that torch and the rest have imported.
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def _temporary_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, RECSYS_CACHE_DIR=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def gpu():
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(params=["torch", "triton"])
def on(request, monkeypatch):
    """The device to test a backend on. Without a GPU, the kernels run in Triton's interpreter."""
    if request.param == "torch":
        return "cpu"
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    if HAS_GPU:
        return "cuda"
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return "cpu"


@pytest.fixture
def deterministic():
    """A switch for deterministic algorithms, under which new tensors also start as NaN."""
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    """`worlds(size)` gives the same processes to every test."""
    from tests.worlds import World

    started = []

    @cache
    def world(*arguments):
        started.append(World(tmp_path_factory, *arguments))
        return started[-1]

    yield world
    for each in started:
        each.stop()
