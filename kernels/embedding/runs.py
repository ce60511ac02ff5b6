"""List the runs of equal keys in a sorted trace, chunk by chunk. Each run is one row's share of the gradient.

A run belongs to the chunk in which it starts. Only a hot run, which reaches into a third chunk, is cut into
a piece per chunk, so that many programs can share it.
"""

import torch
import triton
import triton.language as tl

from ..common.arguments import index_dtype
from ..common.geometry import COLUMN, SELECTED, Geometry, field, place
from ..common.launch import Launcher
from ..common.tiles import Reduction

WHOLE, FIRST_PIECE, LATER_PIECE = (tl.constexpr(kind) for kind in range(3))
FEATURE_SHIFT = tl.constexpr(20)


@triton.jit
def sections(runs, num_ids, CHUNK: tl.constexpr):
    """The three arrays in `runs`.

    Per sorted id, where its gradient starts, in units of the alignment. Per chunk, CHUNK places for its
    entries: long ones, which include all pieces, then short ones, with single ids last. Per chunk, a header.
    """
    size = tl.cdiv(num_ids, CHUNK) * CHUNK
    return runs, runs + size, runs + size + size


@triton.jit
def unpack_entry(entry):
    """The start within the chunk, the length, the kind and the feature."""
    low = entry.to(tl.int32)
    return low & 0xFF, (low >> 8) & 0x3FF, (low >> 18) & 3, (entry >> FEATURE_SHIFT).to(tl.int32)


@triton.jit
def unpack_header(header):
    """The numbers of long and of short entries, and whether the last long one begins a hot run."""
    header = header.to(tl.int32)
    return header & 0x7F, ((header >> 7) & 0xFF) + ((header >> 15) & 0x1FF), header >> 24


@triton.jit
def _key_at(keys, index, num_ids):
    return tl.load(keys + index, index.to(tl.uint32) < num_ids.to(tl.uint32), -1)


@triton.jit(
    do_not_specialize=["num_ids", "num_keys", "row_stride"],
    # Known alignment would give some loads a wider layout, and cost shuffles between the two.
    do_not_specialize_on_alignment=["keys", "order", "runs"],
)
def find_runs_kernel(
    features,
    places,
    keys,
    order,
    bags,
    hold,
    runs,
    num_ids,
    num_keys: tl.int64,
    row_stride: tl.int64,
    NUM_FEATURES: tl.constexpr,
    ALIGN: tl.constexpr,
    LONGEST_SHORT: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """Lists the runs of the tables in `places`; none at all if `hold` is non-zero."""
    tl.static_assert(CHUNK <= 256 and CHUNK // (LONGEST_SHORT + 1) + 2 < 128)
    sources, entries, headers = sections(runs, num_ids, CHUNK)
    first, within = tl.program_id(0) * CHUNK, tl.arange(0, CHUNK)
    index = first + within
    live = index < num_ids
    unused = num_keys.to(keys.dtype.element_ty)
    key = tl.load(keys + index, live, unused)
    bag = tl.load(bags + tl.load(order + index, live, 0))
    bag = bag.to(tl.uint32 if bag.dtype == tl.int32 else tl.uint64)

    starts = key != _key_at(keys, index - 1, num_ids)
    first_piece = starts & (key == _key_at(keys, first + 2 * CHUNK, num_ids))
    around = (key == _key_at(keys, first + CHUNK, num_ids)) | (
        key == _key_at(keys, first - CHUNK - 1, num_ids)
    )
    later_piece = (within == 0) & ~starts & around
    listed = (starts | later_piece) & (key < unused)
    if hold is not None:
        listed &= tl.load(hold) == 0
    last, limit = index, tl.minimum(tl.where(first_piece | later_piece, CHUNK, 2 * CHUNK) + first, num_ids)
    repeats = listed & (key == _key_at(keys, index + 1, num_ids))
    for bit in tl.static_range(8, -1, -1):
        if 1 << bit <= CHUNK:
            probe = last + (1 << bit)
            last = tl.where(tl.load(keys + probe, repeats & (probe < limit), -1) == key, probe, last)
    length = last - index + 1

    feature = (bag % NUM_FEATURES).to(tl.int32)
    source = (bag // NUM_FEATURES).to(tl.int64) * row_stride + field(features, feature, COLUMN)
    tl.store(sources + index, source // ALIGN)
    listed &= place(places, feature, SELECTED) != 0
    kind = tl.where(first_piece, FIRST_PIECE, tl.where(later_piece, LATER_PIECE, WHOLE))
    # One scan counts all classes, each in its own bits of the header.
    shift = tl.where((kind != WHOLE) | (length > LONGEST_SHORT), 0, tl.where(length > 1, 7, 15))
    member = tl.where(listed, (1 << shift) + (first_piece.to(tl.int32) << 24), 0)
    header, earlier = tl.sum(member), tl.cumsum(member, 0) - member
    num_long, num_several = header & 0x7F, (header >> 7) & 0xFF
    among_short = tl.where(length > 1, (earlier >> 7) & 0xFF, num_several + ((earlier >> 15) & 0x1FF))
    slot = tl.where(shift == 0, earlier & 0x7F, num_long + among_short)
    entry = (feature.to(runs.dtype.element_ty) << FEATURE_SHIFT) | (kind << 18) | (length << 8) | within
    tl.store(entries + first + slot, entry, listed)
    tl.store(headers + tl.program_id(0), header)


def runs_dtype(geometry: Geometry, gradient_units: int) -> torch.dtype:
    """For a gradient that spans this many units of the alignment."""
    return index_dtype(max(gradient_units, len(geometry.features) << FEATURE_SHIFT.value))


def run_finder(geometry: Geometry, align: int, plan: Reduction) -> Launcher:
    """Each chunk takes a program, and `2 * plan.chunk + 1` elements of `runs`."""
    return Launcher(
        find_runs_kernel,
        2,
        NUM_FEATURES=len(geometry.features),
        ALIGN=align,
        LONGEST_SHORT=plan.longest_short,
        CHUNK=plan.chunk,
    )
