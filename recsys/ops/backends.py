"""Which backend serves a device."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def backend_name(device: torch.device | str) -> str:
    """`"triton"` or `"torch"`."""
    kind = torch.device(device).type
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if kind == "cuda" and interpreted:
        raise RuntimeError("TRITON_INTERPRET=1 runs the kernels on CPU tensors only; unset it to use a GPU")
    if kind == "cuda" and not _has_triton():
        raise RuntimeError("tables on a GPU need Triton, which is not installed: pip install triton")
    return "triton" if kind == "cuda" or (kind == "cpu" and interpreted) else "torch"


@cache
def _load(name: str) -> Any:
    return import_module(f"recsys.ops.{name}_backend")


_of_gpus: dict[torch.device, Any] = {}


def backend_for(device: torch.device) -> Any:
    """The module `torch_backend` or `triton_backend`. Both have the same functions."""
    if (backend := _of_gpus.get(device)) is None:
        backend = _load(backend_name(device))
        if device.type == "cuda":
            _of_gpus[device] = backend
    return backend
