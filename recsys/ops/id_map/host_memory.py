"""Where a cached table lives: memory that kernels can reach, in tensors that keep up with the cache."""

import ctypes
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from recsys.ops.backends import is_on_kernels
from recsys.torch_private import as_plain_tensors, version_of

if TYPE_CHECKING:
    from recsys.ops.id_map.cache import Cache

_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91  # a `CUdevice_attribute`


class _Pinned(mmap.mmap):
    """torch's own pinned memory comes in powers of two, is never given back, and takes far longer to pin."""

    address = 0

    def __del__(self) -> None:
        if self.address:
            with suppress(AttributeError, TypeError):  # Python is shutting down.
                torch.cuda.cudart().cudaHostUnregister(self.address)


@cache
def _reaches_registered_memory(device: torch.device) -> bool:
    """At the host's address, which kernels are given. Under WSL2 only memory that CUDA allocates has it."""
    if not is_on_kernels(device):
        return True
    index = torch.cuda.current_device() if device.index is None else device.index
    driver, handle, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    # If either call fails, the answer stays 0.
    if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(handle), index) == 0:
        driver.cuDeviceGetAttribute(ctypes.byref(answer), _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, handle)
    return bool(answer.value)


@torch.inference_mode(False)
def host_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor on the host that kernels on `device` can reach."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cuda" or not size:
        return torch.zeros(shape, dtype=dtype, device="meta" if device.type == "meta" else "cpu")
    if not (hasattr(mmap, "MADV_HUGEPAGE") and _reaches_registered_memory(device)):
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)
    memory = _Pinned(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)  # A data loader's fork would copy every pinned page.
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(memory, dtype=dtype).zero_()
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, 1))
    memory.address = tensor.data_ptr()
    return tensor.view(tuple(shape)).detach()


caches: WeakSet["Cache"] = WeakSet()  # those in use

# These use none of a tensor's values, so they must not wait for the device. Nor do properties, but for views.
_METADATA = {
    "__get__", "__set__", "__hash__", "__len__", "dim", "numel", "nelement", "size", "stride", "element_size",
    "is_complex", "is_contiguous", "is_floating_point", "is_inference", "is_pinned", "requires_grad_",
    "new_empty", "new_zeros", "empty_like", "zeros_like",
}  # fmt: skip


class HostRows(Tensor):
    """A cached table, or a view of it. An operation sees the cached rows, and one in place changes them too.

    The layers and optimizers themselves work `as_plain_tensors`.
    """

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with as_plain_tensors():
            if getattr(function, "__name__", "") in _METADATA:
                result = function(*args, **kwargs)
                is_view = isinstance(result, Tensor) and function.__name__ == "__get__"
                return _watch_views(result, _addresses(args)) if is_view else result
            return _run(function, args, kwargs)

    # Copies are ordinary tensors, until a cache follows them.
    def __reduce_ex__(self, protocol: Any) -> Any:
        return _run(_plain, (self,), {}, watch_views=False).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return deepcopy(_run(_plain, (self,), {}, watch_views=False), memo)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(_run(_plain, (self,), {}, watch_views=False))


class HostParameter(HostRows, nn.Parameter):
    pass


def watch(host: Tensor) -> None:
    """In place, because optimizers and users hold this very object."""
    if type(host) is nn.Parameter:
        host.__class__ = HostParameter


def up_to_date(tensor: Tensor) -> Tensor:
    """A plain, detached tensor with the same memory, for many reads in a row. It misses later steps."""
    return _run(Tensor.detach, (tensor,), {}, watch_views=False)


def _plain(tensor: Tensor) -> Tensor:
    plain = tensor.detach()
    if isinstance(tensor, nn.Parameter):
        plain = nn.Parameter(plain, tensor.requires_grad)
    plain.__dict__.update(tensor.__dict__)
    return plain


def _run(function: Callable[..., Any], args: Any, kwargs: Any, *, watch_views: bool = True) -> Any:
    with as_plain_tensors():
        watched = list(_watched((args, *kwargs.values())))
        followed = [
            (tensor, _version(tensor), table_cache, hosts)
            for tensor in watched
            for table_cache in caches
            if (hosts := table_cache.tensors_in(_address(tensor)))
        ]
        for _, _, table_cache, hosts in followed:
            table_cache.notice_writes()
            table_cache.write_back(hosts)
        result = function(*args, **kwargs)
        for tensor, version, table_cache, hosts in followed:
            if version is None or _version(tensor) != version:
                table_cache.read_again(hosts)
        if followed and function in (Tensor.numpy, Tensor.__array__) and not result.flags.owndata:
            result.flags.writeable = False  # No write through NumPy could be noticed.
        return _watch_views(result, _addresses(watched)) if watch_views and followed else result


def _watched(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, HostRows):
            yield value
        elif isinstance(value, list | tuple):
            yield from _watched(value)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _addresses(values: Any) -> set[int]:
    return set(map(_address, _watched(values)))


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)


def _watch_views(result: Any, addresses: set[int]) -> Any:
    for part in result if isinstance(result, list | tuple) else (result,):
        if type(part) is Tensor and part.layout == torch.strided and _address(part) in addresses:
            part.__class__ = HostRows
    return result
