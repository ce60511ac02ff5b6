"""A lookup in eager autograd: dense gradients, sparse gradients, or records for a fused optimizer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recsys.kernels.common.arguments import Bags, Trace
from recsys.ops.backends import backend_for
from recsys.ops.embedding import passes
from recsys.ops.embedding.gradient import Gradient, gradient_of
from recsys.ops.layout import Layout
from recsys.ops.streams import sort_stream
from recsys.torch_private import will_reach

# Stands in for fused tables in the graph, so that autograd has no gradient to deliver to them.
ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class GradientPlan(NamedTuple):
    """Where the gradients of a lookup's tables go."""

    returned: Sequence[int]  # tables whose gradient goes to autograd
    sparse: bool
    record: Callable[[Gradient], None] | None  # takes it for the fused tables, if there are any


def lookup(
    layout: Layout,
    weights: Sequence[Tensor],
    bags: Bags,
    output_dtype: torch.dtype,
    plan: GradientPlan,
    slots: Tensor | None,
) -> Tensor:
    call, returned = (
        (layout, weights, bags, output_dtype, plan, slots),
        map(weights.__getitem__, plan.returned),
    )
    return _Lookup.apply(None if plan.record is None else ANCHOR, bags.per_sample_weights, call, *returned)


def differentiable_once(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`once_differentiable`, at no cost unless backward creates a graph. Python is slow on its thread."""
    guarded = once_differentiable(backward)
    return lambda ctx, gradient: (guarded if torch.is_grad_enabled() else backward)(ctx, gradient)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor | None, per_sample_weights: Tensor | None, call: Any, *_: Tensor
    ) -> Tensor:
        layout, weights, bags, output_dtype, plan, slots = call
        output, trace, counts, winners, ctx.sorted = passes.pool(
            layout, weights, bags, output_dtype, traced=True, side_stream=sort_stream.get(), slots=slots
        )
        assert trace is not None
        ctx.layout, ctx.plan, ctx.table_dtype = layout, plan, weights[0].dtype
        ctx.save_for_backward(
            *trace, winners, slots, *((counts, *weights) if ctx.needs_input_grad[1] else ())
        )
        return output

    @staticmethod
    @differentiable_once
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        keys, bags, scales, winners, slots, *for_per_sample = ctx.saved_tensors
        plan: GradientPlan = ctx.plan
        gradient = gradient_of(
            ctx.layout, Trace(keys, bags, scales), output_gradient, winners, ctx.sorted, slots
        )
        per_sample = None
        if for_per_sample:
            counts, *weights = for_per_sample
            per_sample = backend_for(keys.device).per_sample_gradient(gradient, weights, counts)
        returned: list[Tensor] = []
        if plan.returned:
            returned = table_gradients(ctx.layout, gradient, plan.returned, ctx.table_dtype, plan.sparse)
        if plan.record is not None and will_reach(ctx.next_functions[0][0]):
            plan.record(gradient)
        return None, per_sample, None, *returned


def table_gradients(
    layout: Layout, gradient: Gradient, tables: Sequence[int], dtype: torch.dtype, sparse: bool
) -> list[Tensor]:
    if not sparse:
        shapes = [layout.shapes[index] for index in tables]
        return passes.split_dense(passes.dense_gradient(gradient, tables, dtype), shapes)
    results = []
    for index, (rows, values) in zip(tables, passes.row_gradients(gradient, tables, dtype), strict=True):
        shape, indices = layout.shapes[index], rows[None]
        if layout.cells:
            indices, values = torch.stack([rows // shape[1], rows % shape[1]]), values.flatten()
        results.append(
            torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)
        )
    return results
