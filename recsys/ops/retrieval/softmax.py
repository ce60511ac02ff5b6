"""The cross-entropy of each query over all items: validation and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.library import custom_op

from recsys.jagged import check_indices, kind_of
from recsys.kernels.common.arguments import compute_dtype
from recsys.ops.backends import retrieval_for

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_floats(name: str, tensor: Tensor, dims: int) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be a floating-point tensor, got {kind_of(tensor)}")
    if tensor.dim() != dims:
        raise ValueError(f"{name} must be {dims}-D, got shape {tuple(tensor.shape)}")


def check_beside(queries: Tensor, dim: int, **others: Tensor | None) -> None:
    """`dim` is that of the items."""
    if not queries.shape[1] == dim > 0:
        raise ValueError(
            f"queries and items must have the same positive dim, got {queries.shape[1]} and {dim}"
        )
    for name, tensor in others.items():
        if tensor is not None and tensor.device != queries.device:
            raise ValueError(f"queries are on {queries.device}, but {name} on {tensor.device}")


def softmax_loss(queries: Tensor, items: Tensor, targets: Tensor, bias: Tensor | None = None) -> Tensor:
    """`cross_entropy(queries @ items.T + bias, targets, reduction="none")`, without storing the logits.

    Args:
        queries: `[Q, D]`.
        items: `[N, D]`.
        targets: `[Q]`, each query's index in `items`.
        bias: `[N]`. An item whose bias is `-inf` is left out.

    Returns:
        `[Q]`, in fp32, or fp64 for fp64. Autocast rounds the queries and items, but not the logits.
    """
    check_floats("queries", queries, 2)
    check_floats("items", items, 2)
    check_indices("targets", targets, dims=1)
    if bias is not None:
        check_floats("bias", bias, 1)
        if len(bias) != len(items):
            raise ValueError(f"bias must have one entry per item: got {len(bias)} for {len(items)} items")
    if len(targets) != len(queries):
        raise ValueError(
            f"targets must have one entry per query: got {len(targets)} for {len(queries)} queries"
        )
    if not len(items):
        raise ValueError("a softmax needs at least one item")
    check_beside(queries, items.shape[1], items=items, targets=targets, bias=bias)
    kind, operand = queries.device.type, torch.promote_types(queries.dtype, items.dtype)
    if torch.is_autocast_enabled(kind) and operand != torch.float64:
        operand = torch.get_autocast_dtype(kind)
    wanted = [
        torch.is_grad_enabled() and at is not None and at.requires_grad for at in (queries, items, bias)
    ]
    bias = None if bias is None else bias.to(compute_dtype(operand)).contiguous()
    return _SoftmaxLoss.apply(queries, items, targets.contiguous(), bias, operand, *wanted)


def _forward(
    queries: Tensor, items: Tensor, targets: Tensor, bias: Tensor | None, to_queries: bool, to_items: bool
) -> list[Tensor]:
    """The losses, the logs of their denominators, the queries' gradient, and what else the backend keeps."""
    return retrieval_for(queries).softmax_forward(queries, items, targets, bias, to_queries, to_items)


def _backward(
    queries: Tensor,
    items: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    kept: list[Tensor],
    gradient: Tensor,
    to_bias: bool,
) -> list[Tensor]:
    return retrieval_for(queries).softmax_backward(queries, items, targets, bias, *kept, gradient, to_bias)


# For compiled graphs only: an eager call spares itself an op's cost.
_forward_op = custom_op("recsys::softmax_loss", _forward, mutates_args=())
_backward_op = custom_op("recsys::softmax_loss_backward", _backward, mutates_args=())
_forward_op.register_fake(
    lambda queries, items, targets, bias, *wanted: retrieval_for(queries).softmax_results(
        queries, items, *wanted
    )
)
_backward_op.register_fake(
    lambda queries, items, targets, bias, kept, gradient, to_bias: [
        gradient.new_empty(shape) for shape in (items.shape, (items.shape[0] * to_bias,))
    ]
)


class _SoftmaxLoss(torch.autograd.Function):
    """Forward finds the queries' gradient too, since each loss depends on one query only."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        items: Tensor,
        targets: Tensor,
        bias: Tensor | None,
        operand: torch.dtype,
        to_queries: bool,
        to_items: bool,
        to_bias: bool,
    ) -> Tensor:
        ctx.wanted, ctx.traced = (to_queries, to_items, to_bias), torch.compiler.is_compiling()
        inputs = queries.to(operand).contiguous(), items.to(operand).contiguous(), targets, bias
        run = _forward_op if ctx.traced else _forward
        losses, log_totals, of_queries, kept = run(*inputs, to_queries, to_items or to_bias)
        ctx.save_for_backward(*inputs, log_totals, kept, of_queries)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, log_totals, kept, of_queries), (to_queries, to_items, to_bias) = (
            ctx.saved_tensors,
            ctx.wanted,
        )
        of_items = of_bias = None
        if to_items or to_bias:
            run: Any = _backward_op if ctx.traced else _backward
            of_items, of_bias = run(*inputs, [log_totals, kept], gradient.contiguous(), to_bias)
        of_queries = of_queries * gradient[:, None] if to_queries else None
        return of_queries, of_items if to_items else None, None, of_bias if to_bias else None, *[None] * 4
