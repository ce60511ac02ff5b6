"""The forward and backward passes as plain functions of tensors, on whichever backend serves them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from recsys.kernels.common.arguments import Bags, Packing, Trace, compute_dtype
from recsys.ops.backends import backend_for
from recsys.ops.embedding.gradient import Gradient, Pooled, key_dtype
from recsys.ops.embedding.packing import row_bytes
from recsys.ops.faults import raise_reported
from recsys.ops.id_map.rows import checked_bags
from recsys.ops.launch_plans import plans_of
from recsys.ops.layout import Layout, cached_with_first
from recsys.ops.streams import SideStream
from recsys.torch_private import matcher_of

TABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# Columns of a wider matrix, which the next lookup that trains may fill in place of a new output.
offered_output: ContextVar[Tensor | None] = ContextVar("offered_output", default=None)


def check_weights(
    layout: Layout,
    tables: range | tuple[int, ...],
    weights: Sequence[Tensor],
    device: torch.device,
    packing: Packing | None = None,
) -> None:
    """Kernels trust the layout, so this is what keeps them inside the `tables`. It runs on every call."""
    bits, index_maps = packing or ((), {})
    tensors = (*weights, *index_maps.values())
    passed = _last_passed(layout, id(weights[0]), tables, device, bits, *index_maps)
    if passed and passed[0](*tensors):
        return
    dtype = torch.uint8 if bits else weights[0].dtype
    for index, weight in zip(tables, weights, strict=True):
        (rows, width), what = layout.resident_shapes[index], f"table {layout.tables[index].name!r}"
        if not bits and (weight.dtype != dtype or dtype not in TABLE_DTYPES):
            raise TypeError(f"{what} is {weight.dtype}, but tables must share one of {TABLE_DTYPES}")
        if index in index_maps:
            _check(f"the index map of {what}", index_maps[index], (rows,), torch.int32, device)
            rows = len(weight)
        _check(what, weight, (rows, row_bytes(width, bits[index]) if bits else width), dtype, device)
    passed[:] = [matcher_of(tensors)]


@cached_with_first
def _last_passed(layout: Layout, *_: object) -> list[Callable[..., bool]]:
    return []


def _check(
    what: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.device != device:
        raise ValueError(f"{what} is on {tensor.device}, but the ids are on {device}")
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"{what} must be a contiguous tensor of shape {shape} and type {dtype}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        )


def allocate(layout: Layout, ids: Tensor, batch_size: int, output_dtype: torch.dtype, traced: bool) -> Pooled:
    shape = (batch_size, layout.output_dim)
    # Winners would need the same strides.
    output = offered_output.get() if traced and not layout.has_max else None
    if output is None or (output.shape, output.dtype) != (shape, output_dtype):
        output = ids.new_empty(*shape, dtype=output_dtype)  # A tuple takes torch longer to parse.
    counts = winners = None
    if traced and layout.has_mean:
        counts = ids.new_empty(layout.num_features * batch_size, dtype=torch.int32)
    if traced and layout.has_max:
        winners = torch.empty_like(output, dtype=torch.int32)
    return Pooled(output, None, counts, winners)


def blank_trace(layout: Layout, bags: Bags, table_dtype: torch.dtype) -> Trace:
    """A trace in which no id is used."""
    scaled = layout.has_mean or bags.per_sample_weights is not None
    return Trace(
        bags.ids.new_full(bags.ids.shape, layout.num_keys, dtype=key_dtype(layout)),
        bags.ids.new_zeros(bags.ids.shape, dtype=torch.int32),
        bags.ids.new_zeros(bags.ids.shape, dtype=compute_dtype(table_dtype)) if scaled else None,
    )


def pool(
    layout: Layout,
    weights: Sequence[Tensor],
    bags: Bags,
    output_dtype: torch.dtype,
    *,
    traced: bool,
    packing: Packing | None = None,
    side_stream: SideStream | None = None,
    slots: Tensor | None = None,
) -> Pooled:
    """Look up and pool, outside autograd. `traced` gathers what backward needs, and `side_stream` sorts it.

    With a cache, `weights` are the resident ones, and `slots` says where in them each id's row lies.
    """
    device = bags.ids.device
    check_weights(layout, range(len(weights)), weights, device, packing)
    bags = checked_bags(layout, bags)
    raise_reported(device)
    if packing is None and side_stream is None:
        result = plans_of(layout).run(_pool, device, layout, list(weights), bags, output_dtype, traced, slots)
    else:
        result = _pool(layout, weights, bags, output_dtype, traced, slots, packing, side_stream)
    if bags.ids.is_cpu:
        raise_reported(device)
    return result


def _pool(
    layout: Layout,
    weights: Sequence[Tensor],
    bags: Bags,
    output_dtype: torch.dtype,
    traced: bool,
    slots: Tensor | None,
    packing: Packing | None = None,
    side_stream: SideStream | None = None,
) -> Pooled:
    device, result = bags.ids.device, allocate(layout, bags.ids, bags.batch_size, output_dtype, traced)
    if bags.batch_size == 0:
        result = result._replace(trace=blank_trace(layout, bags, weights[0].dtype) if traced else None)
    elif layout.cells:
        keys = torch.empty_like(bags.ids, dtype=key_dtype(layout)) if traced else None
        backend_for(device).gather_cells(layout, weights[0], bags.ids, result.output, keys)
        if keys is not None:
            positions = torch.arange(len(keys), dtype=torch.int32, device=device)
            result = result._replace(trace=Trace(keys, positions, None))
    else:
        result = backend_for(device).pool(layout, weights, packing, bags, result, traced, side_stream, slots)
    return result


def dense_gradient(gradient: Gradient, tables: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The gradient of one table in its shape, or those of several, flat and one after another."""
    if len(tables) < len(gradient.layout.tables):
        gradient.sort()  # for the others too
    any_order = gradient.by_frequency and not torch.are_deterministic_algorithms_enabled()
    arguments = (gradient.fields(), tuple(tables), dtype, any_order)
    return plans_of(gradient.layout).run(_dense_gradient, gradient.output_gradient.device, *arguments)


def _dense_gradient(
    fields: tuple[Any, ...], tables: Sequence[int], dtype: torch.dtype, any_order: bool
) -> Tensor:
    gradient = Gradient(*fields)
    shapes = [gradient.layout.shapes[index] for index in tables]
    shape = shapes[0] if len(shapes) == 1 else (sum(rows * dim for rows, dim in shapes),)
    whole = gradient.output_gradient.new_zeros(shape, dtype=dtype)
    targets = dict(zip(tables, split_dense(whole, shapes), strict=True))
    backend_for(whole.device).store(gradient, targets, any_order=any_order)
    return whole


def split_dense(whole: Tensor, shapes: Sequence[tuple[int, int]]) -> list[Tensor]:
    """The result of `dense_gradient` by table. That of cells is a column, which gets its table's shape."""
    if whole.shape == shapes[0]:
        return [whole]
    parts = whole.view(-1).split_with_sizes([rows * dim for rows, dim in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def row_gradients(
    gradient: Gradient, tables: Sequence[int], dtype: torch.dtype
) -> list[tuple[Tensor, Tensor]]:
    """For each of `tables`, the rows that were looked up, ascending, and their gradients. Syncs."""
    layout, (sorted_keys, order) = gradient.layout, gradient.sort()
    keys, runs = sorted_keys.unique_consecutive(return_inverse=True)
    first_keys = keys.new_tensor(layout.first_keys)
    first_runs = torch.searchsorted(keys, first_keys)
    spans = list(pairwise(first_runs.tolist()))
    # Renumber each table's rows from 0 without gaps; then storing them gives the compact values.
    owners = torch.searchsorted(first_keys, sorted_keys, right=True) - 1
    renumbered = (runs + (first_keys - first_runs)[owners]).to(keys.dtype)
    values = {
        index: keys.new_empty((spans[index][1] - spans[index][0], layout.tables[index].dim), dtype=dtype)
        for index in tables
    }
    backend_for(keys.device).store(replace(gradient, sorted=(renumbered, order), slots=None), values)
    return [(keys[slice(*spans[index])].long() - layout.first_keys[index], values[index]) for index in tables]


def renormalize(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    """Scale each row in `ids` down to at most `max_norm`, once, in place. Bad ids are passed over. Syncs."""
    rows = ids.unique().long()
    rows = rows[(rows >= 0) & (rows < weight.shape[0])]
    values = weight[rows].to(compute_dtype(weight.dtype))
    norms = torch.linalg.vector_norm(values, norm_type, dim=1, keepdim=True)
    weight[rows] = torch.where(norms > max_norm, values * (max_norm / (norms + 1e-7)), values).to(
        weight.dtype
    )


def check_dtype(argument: str, dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in TABLE_DTYPES:
        raise TypeError(f"{argument} must be one of {TABLE_DTYPES}, got {dtype}")
