"""The collectives that sharded tables use, for tensors on any device and a group of any backend."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor

from recsys.jagged import OffsetsError
from recsys.torch_private import all_to_all

# What a check of a call's arguments can raise.
INPUT_ERRORS = (OffsetsError, IndexError, TypeError, ValueError)


class Ranks:
    """A process group. Every rank must make the same calls in the same order."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the process_group it was given")
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None") -> Self | None:
        """By default all ranks, or None if there is just this one."""
        if group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            group = dist.group.WORLD
        return None if group is None else cls(group)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a layer that is sharded over ranks cannot be pickled; save its full_weight()")

    def _transport(self, device: torch.device) -> torch.device:
        """The device through which a tensor on `device` travels."""
        # Gloo takes CUDA tensors in some collectives only, and then copies them to the host as well.
        if self._backends.get(device.type, "gloo") != "gloo":
            return device
        return torch.device("cpu" if "cpu" in self._backends else next(iter(self._backends)))

    def all_to_all(
        self, message: Tensor, sent: Sequence[int], received: Sequence[int], into: Tensor | None = None
    ) -> Tensor:
        """Cut the 1-D `message` into the sizes `sent`, and join the pieces that arrive."""
        device = message.device
        if (transport := self._transport(device)) != device:
            incoming = self.all_to_all(message.to(transport), sent, received)
            return incoming.to(device) if into is None else into.copy_(incoming)
        incoming = message.new_empty(sum(received)) if into is None else into
        all_to_all(incoming, message.contiguous(), list(received), list(sent), self.group)
        return incoming

    def all_gather(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        """Every rank's 1-D `tensor`, joined. `sizes` are their lengths."""
        return self.all_to_all(tensor.repeat(self.size), [len(tensor)] * self.size, sizes)

    def _in_place(self, collective: Callable[..., object], tensor: Tensor, **options: Any) -> Tensor:
        if tensor.numel():
            moved = tensor.to(self._transport(tensor.device)).contiguous()
            collective(moved, group=self.group, **options)
            if moved is not tensor:
                tensor.copy_(moved)
        return tensor

    def sum_(self, tensor: Tensor) -> Tensor:
        return self._in_place(dist.all_reduce, tensor)

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        return self._in_place(dist.broadcast, tensor, group_src=source)

    def gather_numbers(self, numbers: Sequence[int], device: torch.device) -> list[list[int]]:
        """Every rank's `numbers`. `device` is that of the tables."""
        table = torch.zeros((self.size, len(numbers)), dtype=torch.int64, device=self._transport(device))
        table[self.rank] = table.new_tensor(numbers)
        return self.sum_(table).tolist()

    def raise_from(
        self,
        source: int,
        error: Exception | None,
        device: torch.device,
        as_type: type[Exception] | None = None,
    ) -> NoReturn:
        """Raise, on every rank, the `error` that rank `source` has: of `INPUT_ERRORS`, or `as_type`."""
        text = str(error).encode()
        local_kind = next((at for at, kind in enumerate(INPUT_ERRORS) if isinstance(error, kind)), 0)
        kind, length = self.gather_numbers([local_kind, len(text)], device)[source]
        letters = torch.tensor(list(text.ljust(length)[:length]), dtype=torch.uint8, device=device)
        message = bytes(self.broadcast_(letters, source).tolist()).decode()
        raise (as_type or INPUT_ERRORS[kind])(f"rank {source}: {message}") from error
