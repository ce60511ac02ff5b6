"""A training step's lookup, with a built-in tower's bottom MLP beside it and no copy to join the two."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from recsys.models.towers import Tower
from recsys.ops.embedding.passes import offered_output
from recsys.ops.streams import SideStream


class _Joined(torch.autograd.Function):
    """`torch.cat` of two parts that already lie side by side."""

    @staticmethod
    def forward(ctx: Any, whole: list[Tensor], *parts: Tensor) -> Tensor:
        ctx.widths = [part.shape[1] for part in parts]
        return whole[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.widths, 1)


@contextmanager
def ready_inputs(
    tower: Tower,
    dense: Tensor,
    look_up: Callable[[], Any],
    autocast: torch.autocast,
    dtype: torch.dtype | None,
) -> Iterator[Any]:
    """Yields what `look_up` gives. In the block, `tower` must be called with `dense` and with that.

    Args:
        dtype: The lookup's, if it is to be offered its columns in the result of `tower.embed`.
    """
    joined = offered = None
    if dtype is not None:
        joined = dense.new_empty((len(dense), (1 + tower.num_sparse) * tower.embedding_dim), dtype=dtype)
    # The bottom's small kernels would wait for the end of a local lookup, and level 1 is its sort's.
    with SideStream(dense.device, urgent=0 if joined is None else 2) as side_stream:
        with side_stream.branch(), autocast:
            bottom = tower.bottom(dense)
            if joined is not None and joined.dtype == bottom.dtype:
                joined[:, : bottom.shape[1]] = bottom.detach()
                offered = joined[:, bottom.shape[1] :].detach()
        token = offered_output.set(offered)
        try:
            pooled = look_up()
        finally:
            offered_output.reset(token)
    tower.ready_bottom = bottom
    is_joined = offered is not None and pooled.data_ptr() == offered.data_ptr()
    tower.ready_joined = _Joined.apply([joined], bottom, pooled) if is_joined else None
    try:
        yield pooled
    finally:
        del tower.ready_bottom, tower.ready_joined
