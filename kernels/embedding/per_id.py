"""Backward kernels that take the ids one by one, unsorted."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import tiles
from ..common.arguments import Trace, compute_dtype
from ..common.geometry import (
    BY_FREQUENCY,
    COLUMN,
    EVERY_ID,
    FIRST_KEY,
    MEAN,
    MODE,
    RESIDENT_ROWS,
    SELECTED,
    WEIGHT,
    Geometry,
    Places,
    aligned,
    dim_of,
    distances,
    field,
    keep_if_captured,
    locate,
    place,
    slot_at,
)
from ..common.launch import launch


@triton.jit(do_not_specialize=["num_ids", "num_keys", "row_stride", "batch_size"])
def per_id_kernel(
    features,
    places,
    tables,
    keys,
    bags,
    scales,
    frequencies,  # [num_keys]
    counts,
    gradient,
    winners,
    slots,
    products,  # [num_ids]; None to add the gradients into the tables instead
    num_ids,
    num_keys: tl.int64,
    row_stride: tl.int64,
    batch_size,
    NUM_FEATURES: tl.constexpr,
    COMMON_DIM: tl.constexpr,
    WIDEST: tl.constexpr,
    ALIGN: tl.constexpr,
    IDS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    COMPUTE: tl.constexpr = tl.float64 if tables.dtype.element_ty == tl.float64 else tl.float32
    position = tl.program_id(0) * IDS + tl.arange(0, IDS)[:, None]
    live = position < num_ids
    key = tl.load(keys + position, live, 0)
    bag = tl.load(bags + position, live, 0)
    feature = bag % NUM_FEATURES
    example = bag // NUM_FEATURES
    used = live & (key < num_keys) & (place(places, feature, SELECTED) != 0)
    dim = dim_of(features, feature, COMMON_DIM, ALIGN)
    row = key - field(features, feature, FIRST_KEY)
    if slots is not None:
        row, used = slot_at(slots, position, field(features, feature, RESIDENT_ROWS), used)
        row = row.to(tl.int64)
    rows = tables + aligned(place(places, feature, WEIGHT), ALIGN) + row * dim
    source = aligned(example.to(tl.int64) * row_stride + field(features, feature, COLUMN), ALIGN)

    scale = tl.full([IDS, 1], 1, COMPUTE)
    if scales is not None:
        scale = tl.load(scales + position, used, 0.0)
    if frequencies is not None:
        scale /= tl.load(frequencies + key, used & (field(features, feature, BY_FREQUENCY) != 0), 1).to(
            COMPUTE
        )
    if counts is not None:
        averaged = used & (field(features, feature, MODE) == MEAN)
        scale /= tl.maximum(tl.load(counts + feature * batch_size + example, averaged, 1), 1).to(COMPUTE)

    product = tl.zeros([IDS, WIDTH], COMPUTE)
    for first in range(0, WIDEST, WIDTH):
        columns = first + tl.arange(0, WIDTH)[None, :]
        mask = used & (columns < dim)
        term = tl.load(gradient + source + columns, mask, 0.0).to(COMPUTE)
        if winners is not None:
            winner = tl.load(winners + source + columns, mask, -1)
            term = tl.where((winner == EVERY_ID) | (winner == position), term, 0.0)
        if products is None:
            tl.atomic_add(rows + columns, term * scale, mask, sem="relaxed")
        else:
            product += term * tl.load(rows + columns, mask, 0.0).to(COMPUTE)
    if products is not None:
        tl.store(products + position, tl.sum(product, 1, keep_dims=True) * scale, live)


def _launch(
    geometry: Geometry, places: Places, base: Tensor, gradient: Tensor, **tensors: Tensor | None
) -> None:
    keys = tensors["keys"]
    assert keys is not None
    before, after = ("keys", "bags", "scales", "frequencies", "counts"), ("winners", "slots", "products")
    ids, width = tiles.for_each_id(places.widest)
    keep_if_captured(geometry, places)
    launch(
        per_id_kernel, 4, -(-keys.shape[0] // ids),
        (geometry.matrix, places.matrix, base, *map(tensors.get, before), gradient, *map(tensors.get, after)),
        keys.shape[0], geometry.num_keys, gradient.stride(0), gradient.shape[0],
        NUM_FEATURES=len(geometry.features), COMMON_DIM=places.common_dim, WIDEST=places.widest,
        ALIGN=math.gcd(places.align, gradient.stride(0)), IDS=ids, WIDTH=width,
    )  # fmt: skip


def add_atomically(
    geometry: Geometry, places: Places, target: Tensor, trace: Trace, gradient: Tensor, winners: Tensor | None
) -> None:
    """Add each id's gradient to its row of the fp32 or fp64 `target`, in no fixed order."""
    frequencies = None
    if geometry.by_frequency:
        frequencies = trace.bags.new_zeros(geometry.num_keys + 1)
        frequencies.index_add_(0, trace.keys, torch.ones_like(trace.bags))
    _launch(geometry, places, target, gradient, **trace._asdict(), frequencies=frequencies, winners=winners)


def per_sample_gradient(
    geometry: Geometry,
    weights: Sequence[Tensor],
    trace: Trace,
    counts: Tensor | None,
    gradient: Tensor,
    winners: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    """The gradient of the per-sample weights: each id's row times its bag's output gradient."""
    base, starts = distances(weights)
    places = locate(geometry, geometry.tables, starts)
    products = torch.empty_like(trace.keys, dtype=compute_dtype(base.dtype))
    _launch(
        geometry, places, base, gradient,
        keys=trace.keys, bags=trace.bags, counts=counts, winners=winners, slots=slots, products=products,
    )  # fmt: skip
    return products
