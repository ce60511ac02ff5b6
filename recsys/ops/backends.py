"""Which backend serves a device."""

import os
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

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
def _load(name: str) -> Any:
    return import_module(f"recsys.ops.{name}")


_of_gpus: dict[torch.device, Any] = {}


def backend_for(device: torch.device) -> Any:
    """The module `torch_backend` or `triton_backend`. Both have the same functions."""
    if (backend := _of_gpus.get(device)) is None:
        backend = _load(f"{backend_name(device)}_backend")
        if device.type == "cuda":
            _of_gpus[device] = backend
    return backend


def is_on_kernels(device: torch.device) -> bool:
    return backend_for(device).__name__.endswith("triton_backend")


def routing_for(device: torch.device) -> Any:
    """Likewise, `torch_routing` or `triton_routing`."""
    return _load("triton_routing" if is_on_kernels(device) else "torch_routing")


def directory_for(device: torch.device) -> Any:
    """Likewise, `torch_directory` or `triton_directory`."""
    return _load("triton_directory" if is_on_kernels(device) else "torch_directory")
