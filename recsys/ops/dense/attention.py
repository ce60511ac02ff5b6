"""Target attention over jagged lists. Key k of example b, whose query is q, scores

    head . relu(bias[b] + weights[0] @ k + weights[1] @ (q * k))

and the result is the sum of the example's keys, weighted by the softmax of their scores.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.library import custom_op

from recsys.ops.backends import dense_kernels, is_on_kernels
from recsys.ops.dense.torch import attend as attend_in_torch
from recsys.ops.dense.towers import Tensors
from recsys.torch_private import constant_when_compiled


def attend(
    query: Tensor, keys: Tensor, offsets: Tensor, bias: Tensor, weights: Tensor, head: Tensor
) -> Tensor:
    """`[batch, dim]`, in fp32 or fp64. `bias` is `[batch, hidden]`, and `weights` `[2, hidden, dim]`."""
    kind = keys.device.type
    if keys.dtype == torch.float64 or not _on_kernels(keys.device):
        return attend_in_torch(query, keys, offsets.long(), bias, weights, head)
    operand = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else keys.dtype
    return _Attention.apply(operand, query, keys, offsets, bias, weights, head)


@constant_when_compiled
def _on_kernels(device: torch.device) -> bool:
    """An exported program must run without this package."""
    return not torch.compiler.is_exporting() and is_on_kernels(device)


def _results(inputs: Tensors, operand: torch.dtype) -> Tensors:
    """The output, and the log of each softmax's denominator."""
    query = inputs[0]
    return [query.new_empty(shape, dtype=torch.float32) for shape in (query.shape, query.shape[:1])]


def _forward(inputs: Tensors, operand: torch.dtype) -> Tensors:
    results = _results(inputs, operand)
    dense_kernels().attend(operand, *inputs, *results)
    return results


def _gradients(saved: Tensors, gradient: Tensor, operand: torch.dtype) -> Tensors:
    """Of the query, the keys and the bias, then of the weights and the head in one row."""
    query, keys, _, bias, weights, head = saved[:6]
    of_parameters = head.new_empty(weights.numel() + head.numel(), dtype=torch.float32)
    return [*map(torch.empty_like, (query, keys, bias)), of_parameters]


def _backward(saved: Tensors, gradient: Tensor, operand: torch.dtype) -> Tensors:
    gradients = _gradients(saved, gradient, operand)
    dense_kernels().attend_backward(operand, *saved, gradient, *gradients)
    return gradients


# For compiled graphs only: an eager call is bound by the host, and spares itself an op's cost.
_forward_op = custom_op("recsys::attend", _forward, mutates_args=())
_backward_op = custom_op("recsys::attend_backward", _backward, mutates_args=())
_forward_op.register_fake(_results)
_backward_op.register_fake(_gradients)


class _Attention(torch.autograd.Function):
    """Keeps nothing for each key: backward finds the hidden layer again."""

    @staticmethod
    def forward(ctx: Any, operand: torch.dtype, *tensors: Tensor) -> Tensor:
        inputs = [tensor.contiguous() for tensor in tensors]
        ctx.operand, ctx.traced = operand, torch.compiler.is_compiling()
        output, log_totals = (_forward_op if ctx.traced else _forward)(inputs, operand)
        ctx.save_for_backward(*inputs, output, log_totals)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, run = list(ctx.saved_tensors), _backward_op if ctx.traced else _backward
        of_query, of_keys, of_bias, of_parameters = run(saved, gradient.contiguous(), ctx.operand)
        of_weights, of_head = of_parameters.split(saved[4].numel())
        return None, of_query, of_keys, None, of_bias, of_weights.view_as(saved[4]), of_head
