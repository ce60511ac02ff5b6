"""Retrieval on our Triton kernels. `torch.py` documents the functions."""

import torch
from torch import Tensor

from recsys.kernels.common.launch import on_device
from recsys.kernels.retrieval import softmax
from recsys.kernels.retrieval import top_k as selection
from recsys.ops.faults import raise_reported, report_channel
from recsys.ops.retrieval.torch import top_k as top_k_in_torch


def softmax_results(queries: Tensor, items: Tensor, to_queries: bool, to_items: bool) -> list[Tensor]:
    """The logs are padded to whole tiles. The last is for the targets, once they are checked."""
    count, dim = queries.shape
    shapes = (count,), ((count + 127) // 128 * 128,), (count * to_queries, dim)
    floats = [queries.new_empty(shape, dtype=torch.float32) for shape in shapes]
    return [*floats, queries.new_empty(count, dtype=torch.int32)]


def softmax_forward(
    queries: Tensor, items: Tensor, targets: Tensor, bias: Tensor | None, to_queries: bool, to_items: bool
) -> list[Tensor]:
    device, results = queries.device, softmax_results(queries, items, to_queries, to_items)
    raise_reported(device)
    if len(queries):
        with on_device(device):
            softmax.forward(queries, items, targets, bias, results, report_channel(device))
    if queries.is_cpu:
        raise_reported(device)
    return results


def softmax_backward(
    queries: Tensor,
    items: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    log_totals: Tensor,
    checked: Tensor,
    gradient: Tensor,
    to_bias: bool,
) -> list[Tensor]:
    if not len(queries):
        return [gradient.new_zeros(items.shape), gradient.new_zeros(len(items) * to_bias)]
    unit = gradient.abs().amax().clamp_(min=1e-30) if items.dtype == torch.float16 else None
    with on_device(items.device):
        factors = gradient if unit is None else gradient / unit
        results = softmax.backward(queries, items, bias, (checked, log_totals), factors, to_bias)
    return results if unit is None else [result.mul_(unit) for result in results]


def top_k(
    queries: Tensor, items: Tensor, bits: int, k: int, excluded: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    if k > selection.MOST_K:
        # In fp64, since torch may have been allowed to round fp32 factors to tf32.
        return top_k_in_torch(queries.double(), items, bits, k, excluded)
    queries = queries if queries.dtype == items.dtype else queries.float()
    with on_device(items.device):
        return selection.top_k(queries.contiguous(), items.contiguous(), bits, k, excluded)
