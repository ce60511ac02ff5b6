import os
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("TRITON_INTERPRET", None)
HAS_GPU = torch.cuda.is_available()
HAS_TRITON = find_spec("triton") is not None

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if HAS_TRITON and not HAS_GPU:
    # Triton chooses between compiler and interpreter when a kernel is defined, its own library included.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import_module("recsys.ops.triton_backend")
        import_module("recsys.ops.triton_towers")
        import_module("recsys.ops.triton_routing")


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
