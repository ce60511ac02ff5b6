"""Which backend serves a device."""

import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from recsys.host import available_cores

# The oldest that Triton supports, and that the kernels are compiled for in the tests.
LEAST_CAPABILITY = (8, 0)


def _announce_fallback(cause: str) -> None:
    warnings.warn(f"{cause}, so tables on this GPU use the slower PyTorch backend", stacklevel=1)


@cache
def _kernels_serve_gpus() -> bool:
    # On ROCm a GPU is "cuda" too, but its warps have 64 lanes, with which the kernels give wrong results.
    if torch.version.hip is None and find_spec("triton") is not None:
        return True
    _announce_fallback(
        "Triton is not installed" if torch.version.hip is None else "the kernels are for NVIDIA's GPUs only"
    )
    return False


@cache
def _kernels_serve(capability: tuple[int, int]) -> bool:
    if capability < LEAST_CAPABILITY:
        found, least = (f"{major}.{minor}" for major, minor in (capability, LEAST_CAPABILITY))
        _announce_fallback(f"the kernels need compute capability {least} or more, and this GPU has {found}")
    return capability >= LEAST_CAPABILITY


def backend_name(device: torch.device | str) -> str:
    """`"triton"` or `"torch"`."""
    kind = torch.device(device).type
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if kind == "cuda" and interpreted:
        raise RuntimeError("TRITON_INTERPRET=1 runs the kernels on CPU tensors only; unset it to use a GPU")
    served = _kernels_serve_gpus() if kind == "cuda" else kind == "cpu" and interpreted
    if served and kind == "cuda":
        with suppress(AssertionError, RuntimeError):  # There is no such GPU to ask.
            served = _kernels_serve(torch.cuda.get_device_capability(device))
    return "triton" if served else "torch"


@cache
def _load(feature: str, backend: str) -> Any:
    return import_module(f"recsys.ops.{feature}.{backend}")


_of_gpus: dict[torch.device, str] = {}


def _name_for(device: torch.device) -> str:
    """Every call asks, and a GPU's answer never changes."""
    if (name := _of_gpus.get(device)) is None:
        name = backend_name(device)
        if device.type == "cuda":
            _of_gpus[device] = name
    return name


def is_on_kernels(device: torch.device) -> bool:
    return _name_for(device) == "triton"


@cache
def launching() -> Any:
    """The module `kernels.common.launch`, which needs Triton."""
    return import_module("recsys.kernels.common.launch")


@contextmanager
def starting(device: torch.device) -> Iterator[None]:
    """Beside the block, start a GPU and its libraries. What fails here will fail again when it is used."""

    def start() -> None:
        torch.cuda.set_device(device)
        square = torch.ones(16, 16, device=device)
        torch.addmm(square[0], square, square)
        if is_on_kernels(device):
            launching().start_triton()

    with ThreadPoolExecutor(1, thread_name_prefix="recsys-start") as pool:
        if device.type == "cuda":
            pool.submit(start)
        yield


def dry_run(work: Callable[[], object]) -> None:
    """Compile the kernels that `work` would launch, on all cores, and launch none."""
    launching().dry_run(work, available_cores())


def backend_for(device: torch.device) -> Any:
    """The module `embedding.torch` or `embedding.triton`. Both have the same functions."""
    return _load("embedding", _name_for(device))


def routing_for(device: torch.device) -> Any:
    """Likewise, `sharding.torch` or `sharding.triton`."""
    return _load("sharding", _name_for(device))


def id_map_for(device: torch.device) -> Any:
    """Likewise, `id_map.torch` or `id_map.triton`."""
    return _load("id_map", _name_for(device))


def retrieval_for(queries: torch.Tensor) -> Any:
    """The module `retrieval.torch` or, short of fp64, `retrieval.triton`."""
    return _load("retrieval", "torch" if queries.dtype == torch.float64 else _name_for(queries.device))


def dense_kernels() -> Any:
    """The module `dense.triton`, for callers that have found the kernels to serve their device."""
    return _load("dense", "triton")
