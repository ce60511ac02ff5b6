"""A lookup in packed tables, on whichever backend serves them. It has no gradient."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from recsys.kernels.arguments import Bags
from recsys.ops import backends
from recsys.ops.faults import raise_reported
from recsys.ops.layout import Layout, layout_from_text
from recsys.ops.packing import row_bytes
from recsys.ops.passes import all_alike, checked_bags


def lookup(
    layout: Layout,
    tables: Sequence[Tensor],
    bits: tuple[int, ...],
    index_maps: Sequence[Tensor | None],
    bags: Bags,
) -> Tensor:
    """fp32 `[batch, output_dim]`. An index map holds each id's row, or -1 for one that reads as zeros."""
    if bags.per_sample_weights is not None:
        bags = bags._replace(per_sample_weights=bags.per_sample_weights.detach())
    if torch.compiler.is_compiling():
        return _pool_in_graph(layout.text, list(tables), list(bits), list(index_maps), *bags)
    return _pool(layout, tables, bits, index_maps, bags)


def _pool(
    layout: Layout,
    tables: Sequence[Tensor],
    bits: tuple[int, ...],
    index_maps: Sequence[Tensor | None],
    bags: Bags,
) -> Tensor:
    device = bags.ids.device
    shapes = _packed_shapes(layout, bits)
    if any(index_map is not None for index_map in index_maps) or not all_alike(
        tables, shapes, torch.uint8, device
    ):
        for table, (rows, size), packed, index_map in zip(
            layout.tables, shapes, tables, index_maps, strict=True
        ):
            if index_map is not None:
                _check(table.name, "index map", index_map, torch.int32, (rows,), device)
                rows = len(packed)
            _check(table.name, "packed rows", packed, torch.uint8, (rows, size), device)
    bags = checked_bags(layout, bags)
    raise_reported(device)
    output = bags.ids.new_empty((bags.batch_size, layout.output_dim), dtype=torch.float32)
    if bags.batch_size:
        _backend(backends.backend_name(device)).pool(layout, tables, bits, index_maps, bags, output)
    if output.is_cpu:
        raise_reported(device)
    return output


def _check(
    name: str, part: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    """The kernel trusts the layout, so this is what keeps it inside the tables."""
    if tensor.device != device:
        raise ValueError(f"table {name!r} is on {tensor.device}, but the ids are on {device}")
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"table {name!r}: the {part} must be a contiguous {dtype} tensor of shape {shape}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        )


@cache
def _packed_shapes(layout: Layout, bits: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(table.rows, row_bytes(table.dim, own)) for table, own in zip(layout.tables, bits, strict=True)]


@cache
def _backend(name: str) -> Any:
    return import_module(f"recsys.ops.quantized_{name}")


@torch.library.custom_op("recsys::quantized_pool", mutates_args=())
def _pool_in_graph(
    layout: str,
    tables: list[Tensor],
    bits: list[int],
    index_maps: list[Tensor | None],
    ids: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    batch_size: int,
    padded: bool,
) -> Tensor:
    bags = Bags(ids, offsets, per_sample_weights, batch_size, padded)
    return _pool(layout_from_text(layout), tables, tuple(bits), index_maps, bags)


@_pool_in_graph.register_fake
def _(layout: str, tables: Any, bits: Any, index_maps: Any, *fields: Any) -> Tensor:
    bags = Bags(*fields)
    return bags.ids.new_empty((bags.batch_size, layout_from_text(layout).output_dim), dtype=torch.float32)
