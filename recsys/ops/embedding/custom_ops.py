"""The lookup as `torch.library` ops, for `torch.compile`. Eager calls avoid them: each costs over 10 µs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recsys.kernels.common.arguments import Bags, Packing, Trace, compute_dtype
from recsys.ops.backends import backend_for
from recsys.ops.embedding import passes
from recsys.ops.embedding.gradient import Gradient, Pooled, gradient_of
from recsys.ops.layout import Layout, layout_from_text


def lookup(layout: Layout, weights: Sequence[Tensor], bags: Bags, output_dtype: torch.dtype) -> Tensor:
    """A lookup with dense gradients that a compiled graph can hold."""
    inputs = [*weights, bags.per_sample_weights]
    traced = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    return _pool(layout.text, list(weights), *bags, output_dtype, traced)[0]


def _flatten(pooled: Pooled) -> list[Tensor]:
    """Ops cannot return None, so what is absent is left out; `_unflatten` knows from the layout."""
    parts = (pooled.output, pooled.counts, pooled.winners, *(pooled.trace or ()))
    return [part for part in parts if part is not None]


def _unflatten(text: str, saved: list[Tensor], output_gradient: Tensor) -> tuple[Gradient, Tensor | None]:
    layout, rest = layout_from_text(text), iter(saved)
    counts = next(rest) if layout.has_mean else None
    winners = next(rest) if layout.has_max else None
    trace = Trace(next(rest), next(rest), next(rest, None))
    return gradient_of(layout, trace, output_gradient, winners), counts


@torch.library.custom_op("recsys::pool", mutates_args=())
def _pool(
    layout: str,
    weights: list[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    batch_size: int,
    padded: bool,
    output_dtype: torch.dtype,
    traced: bool,
) -> list[Tensor]:
    bags = Bags(ids, offsets, per_sample_weights, batch_size, padded)
    return _flatten(passes.pool(layout_from_text(layout), weights, bags, output_dtype, traced=traced))


@_pool.register_fake
def _(text: str, weights: list[Tensor], *arguments: Any) -> list[Tensor]:
    *fields, output_dtype, traced = arguments
    layout, bags = layout_from_text(text), Bags(*fields)
    pooled = passes.allocate(layout, bags.ids, bags.batch_size, output_dtype, traced)
    return _flatten(
        pooled._replace(trace=passes.blank_trace(layout, bags, weights[0].dtype) if traced else None)
    )


@torch.library.custom_op("recsys::quantized_pool", mutates_args=())
def pool_packed(
    layout: str,
    tables: list[Tensor],
    bits: list[int],
    pruned: list[int],
    index_maps: list[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    batch_size: int,
    padded: bool,
) -> Tensor:
    bags, packing = (
        Bags(ids, offsets, per_sample_weights, batch_size, padded),
        Packing(tuple(bits), dict(zip(pruned, index_maps, strict=True))),
    )
    return passes.pool(
        layout_from_text(layout), tables, bags, torch.float32, traced=False, packing=packing
    ).output


@pool_packed.register_fake
def _(layout: str, tables: Any, bits: Any, pruned: Any, index_maps: Any, *fields: Any) -> Tensor:
    bags = Bags(*fields)
    return bags.ids.new_empty((bags.batch_size, layout_from_text(layout).output_dim), dtype=torch.float32)


@torch.library.custom_op("recsys::dense_gradient", mutates_args=())
def _dense_gradient(
    layout: str, saved: list[Tensor], output_gradient: Tensor, tables: list[int], dtype: torch.dtype
) -> Tensor:
    return passes.dense_gradient(_unflatten(layout, saved, output_gradient)[0], tables, dtype).view(-1)


@_dense_gradient.register_fake
def _(
    layout: str, saved: list[Tensor], output_gradient: Tensor, tables: list[int], dtype: torch.dtype
) -> Tensor:
    shapes = layout_from_text(layout).shapes
    return output_gradient.new_empty(
        sum(shapes[index][0] * shapes[index][1] for index in tables), dtype=dtype
    )


@torch.library.custom_op("recsys::per_sample_gradient", mutates_args=())
def _per_sample_gradient(
    layout: str, saved: list[Tensor], output_gradient: Tensor, weights: list[Tensor]
) -> Tensor:
    gradient, counts = _unflatten(layout, saved, output_gradient)
    return backend_for(output_gradient.device).per_sample_gradient(gradient, weights, counts)


@_per_sample_gradient.register_fake
def _(layout: str, saved: list[Tensor], output_gradient: Tensor, weights: list[Tensor]) -> Tensor:
    return torch.empty_like(saved[-1], dtype=compute_dtype(weights[0].dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.layout, weights, _, _, per_sample_weights, *_ = inputs
    ctx.trained = [index for index, weight in enumerate(weights) if weight.requires_grad]
    ctx.table_dtype, ctx.num_saved = weights[0].dtype, len(output) - 1
    weighs = per_sample_weights is not None and per_sample_weights.requires_grad
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:], *(weights if weighs else ()))


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    layout, tensors = layout_from_text(ctx.layout), list(ctx.saved_tensors)
    saved, weights = tensors[: ctx.num_saved], tensors[ctx.num_saved :]
    by_table: dict[int, Tensor] = {}
    if ctx.trained:
        flat = _dense_gradient(ctx.layout, saved, gradients[0], ctx.trained, ctx.table_dtype)
        parts = passes.split_dense(flat, [layout.shapes[index] for index in ctx.trained])
        by_table = dict(zip(ctx.trained, parts, strict=True))
    per_sample = _per_sample_gradient(ctx.layout, saved, gradients[0], weights) if weights else None
    tables = [by_table.get(index) for index in range(len(layout.tables))]
    return None, tables, None, None, per_sample, None, None, None, None


_pool.register_autograd(_backward, setup_context=_save)

renormalize = torch.library.custom_op("recsys::renormalize", passes.renormalize, mutates_args=("weight",))
