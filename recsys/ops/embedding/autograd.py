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
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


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
    call, per_sample_weights = (layout, weights, bags, output_dtype, plan, slots), bags.per_sample_weights
    if not plan.returned and (per_sample_weights is None or not per_sample_weights.requires_grad):
        return _RecordedLookup.apply(_ANCHOR, None, call)
    returned = [weights[index] for index in plan.returned]
    return _Lookup.apply(None if plan.record is None else _ANCHOR, per_sample_weights, call, *returned)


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
    @once_differentiable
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
            form = sparse_gradients if plan.sparse else dense_gradients
            returned = form(ctx.layout, gradient, plan.returned, ctx.table_dtype)
        if plan.record is not None and will_reach(ctx.next_functions[0][0]):
            plan.record(gradient)
        return None, per_sample, None, *returned


class _RecordedLookup(_Lookup):
    """Returns no gradient, so it needs no `once_differentiable`: Python is slow on autograd's thread."""

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[None, ...]:
        if will_reach(ctx.next_functions[0][0]):
            keys, bags, scales, winners, slots = ctx.saved_tensors
            ctx.plan.record(
                gradient_of(
                    ctx.layout, Trace(keys, bags, scales), output_gradient, winners, ctx.sorted, slots
                )
            )
        return None, None, None


def split_by_table(layout: Layout, flat: Tensor, tables: Sequence[int]) -> list[Tensor]:
    shapes = [layout.shapes[index] for index in tables]
    parts = flat.split_with_sizes([rows * dim for rows, dim in shapes]) if len(shapes) > 1 else [flat]
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def dense_gradients(
    layout: Layout, gradient: Gradient, tables: Sequence[int], dtype: torch.dtype
) -> list[Tensor]:
    return split_by_table(layout, passes.dense_gradient(gradient, tables, dtype), tables)


def sparse_gradients(
    layout: Layout, gradient: Gradient, tables: Sequence[int], dtype: torch.dtype
) -> list[Tensor]:
    results = []
    for index, (rows, values) in zip(tables, passes.row_gradients(gradient, tables, dtype), strict=True):
        shape, indices = layout.shapes[index], rows[None]
        if layout.cells:
            indices, values = torch.stack([rows // shape[1], rows % shape[1]]), values.flatten()
        results.append(
            torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)
        )
    return results
