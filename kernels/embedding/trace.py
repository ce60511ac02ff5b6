"""Note, for each id of a lookup, all that the backward pass needs to know about it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.arguments import Bags, Trace, index_dtype
from ..common.caches import cached_with_first
from ..common.geometry import FIRST_KEY, MEAN, MODE, PADDING, ROWS, Geometry, field
from ..common.launch import Forms, Launcher, forms
from ..common.search import first_greater

IDS_PER_PROGRAM, WARPS = 512, 4


@triton.jit
def bags_of(offsets, position, first, num_offsets, num_bags, num_ids, BLOCK: tl.constexpr):
    """The bag that holds each position, and whether one really does."""
    low = first_greater(offsets, tl.full([], 1, tl.int32), num_bags, first, 128) - 1
    # One round of probes, each twice as far on, bounds the number of bags that start within the block.
    steps = 1 << tl.minimum(tl.arange(0, 32), 30)
    inside = steps < num_bags - low
    doublings = tl.sum((inside & (tl.load(offsets + low + steps, inside, 0) < first + BLOCK)).to(tl.int32))
    span = tl.minimum(1 << doublings.to(tl.int64), num_bags - low).to(tl.int32)
    bag = tl.full([BLOCK], 0, tl.int32) + low
    while span > 1:
        half = span // 2
        bag = tl.where(tl.load(offsets + bag + half) <= position, bag + half, bag)
        span -= half
    end = tl.load(offsets + bag + 1, bag + 1 < num_offsets, num_ids)
    return bag, position < end


@triton.jit
def _one_id_each(offsets, position, live, num_offsets, num_ids):
    """Whether each of these ids is the bag of the same number, which spares the search."""
    start = tl.load(offsets + position, live, 0)
    end = tl.load(offsets + position + 1, position + 1 < num_offsets, num_ids)
    return tl.max((live & ((start != position) | (end != position + 1))).to(tl.int32)) == 0


@triton.jit(do_not_specialize=["batch_size", "num_offsets", "num_ids", "num_keys"])
def trace_kernel(
    features,
    ids,
    offsets,
    per_sample_weights,
    counts,
    keys,
    bags,
    scales,
    batch_size,
    num_offsets,
    num_ids,
    num_keys: tl.int64,
    NUM_FEATURES: tl.constexpr,
    ONE_ID_BAGS: tl.constexpr,  # a guess, from the number of ids
    BLOCK: tl.constexpr,
):
    # One thread writes both the key and the bag of an id, so they agree even if the offsets are bad.
    first = tl.program_id(0) * BLOCK
    position = first + tl.arange(0, BLOCK)
    live = position < num_ids
    row = tl.load(ids + position, live, 0).to(tl.int64)
    num_bags = NUM_FEATURES * batch_size
    if offsets is None:
        bag = tl.where(live, position // (num_ids // num_bags), 0)
        used = live
    elif ONE_ID_BAGS and _one_id_each(offsets, position, live, num_offsets, num_ids):
        bag = tl.where(live, position, 0)
        used = live
    else:
        bag, used = bags_of(offsets, position, first, num_offsets, num_bags, num_ids, BLOCK)
    feature = bag // batch_size
    used &= (row >= 0) & (row < field(features, feature, ROWS)) & (row != field(features, feature, PADDING))
    tl.store(keys + position, tl.where(used, field(features, feature, FIRST_KEY) + row, num_keys), live)
    tl.store(bags + position, (bag - feature * batch_size) * NUM_FEATURES + feature, live)
    if scales is not None:
        scale = tl.full([BLOCK], 1, scales.dtype.element_ty)
        if per_sample_weights is not None:
            scale = tl.load(per_sample_weights + position, live, 0.0).to(scale.dtype)
        if counts is not None:
            count = tl.load(counts + bag, field(features, feature, MODE) == MEAN, 1)
            scale /= tl.maximum(count, 1).to(scale.dtype)
        tl.store(scales + position, scale, live)


def trace(geometry: Geometry, bags: Bags, counts: Tensor | None, scale_dtype: torch.dtype) -> Trace:
    """`counts` are those of `pool`, if a feature takes the mean."""
    ids, offsets, per_sample_weights, batch_size, _ = bags
    num_ids = ids.shape[0]
    scaled = counts is not None or per_sample_weights is not None
    result = Trace(
        torch.empty_like(ids, dtype=index_dtype(geometry.num_keys)),
        torch.empty_like(ids, dtype=torch.int32),
        torch.empty_like(ids, dtype=scale_dtype) if scaled else None,
    )
    if num_ids:
        inputs = (ids, offsets, per_sample_weights, counts)
        _launcher(
            geometry, num_ids == len(geometry.features) * batch_size, scale_dtype, forms(*inputs)
        ).launch(
            -(-num_ids // IDS_PER_PROGRAM),
            (geometry.matrix, *inputs, *result),
            batch_size,
            0 if offsets is None else offsets.shape[0],
            num_ids,
            geometry.num_keys,
        )
    return result


@cached_with_first
def _launcher(geometry: Geometry, one_id_bags: bool, *_: torch.dtype | Forms) -> Launcher:
    features = len(geometry.features)
    return Launcher(
        trace_kernel, WARPS, NUM_FEATURES=features, ONE_ID_BAGS=one_id_bags, BLOCK=IDS_PER_PROGRAM
    )
