"""Find the runs of equal keys in a sorted trace. Each run is one row's share of the gradient."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .arguments import Trace, index_dtype
from .geometry import COLUMN, SELECTED, Geometry, Places, field, place

IDS_PER_PROGRAM = 1024


class Runs(NamedTuple):
    """A run is packed as `start << 32 | feature << 8 | length`; a long run's length is not stored.

    The lists are in no fixed order, which does not matter as each run goes to a row of its own.
    """

    short: Tensor
    long: Tensor
    totals: Tensor  # [2]: how much of each list is filled
    sources: Tensor  # per sorted id: where its gradient starts, in units of the alignment
    scales: Tensor | None  # per sorted id


@triton.jit
def unpack_run(run):
    """Start, feature and length."""
    low = run.to(tl.int32)
    return (run >> 32).to(tl.int32), low >> 8, low & 0xFF


@triton.jit
def _append(runs, total, run, chosen):
    count = tl.sum(chosen.to(tl.int32))
    if count > 0:
        first = tl.atomic_add(total, count, sem="relaxed")
        tl.store(runs + first + tl.cumsum(chosen.to(tl.int32), 0) - 1, run, chosen)


@triton.jit(do_not_specialize=["num_ids", "num_keys", "row_stride"])
def find_runs_kernel(
    features,
    places,
    sorted_keys,
    order,
    bags,
    scales,
    hold,
    short_runs,
    long_runs,
    totals,
    sorted_sources,
    sorted_scales,
    num_ids,
    num_keys,
    row_stride,
    NUM_FEATURES: tl.constexpr,
    ALIGN: tl.constexpr,
    LONGEST_SHORT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < num_ids
    key = tl.load(sorted_keys + index, live, 0)
    position = tl.load(order + index, live, 0)
    bag = tl.load(bags + position)
    feature = bag % NUM_FEATURES
    source = (bag // NUM_FEATURES).to(tl.int64) * row_stride + field(features, feature, COLUMN)
    tl.store(sorted_sources + index, source // ALIGN, live)
    if scales is not None:
        tl.store(sorted_scales + index, tl.load(scales + position), live)

    starts = live & (key != tl.load(sorted_keys + index - 1, live & (index > 0), -1))
    starts &= (key < num_keys) & (place(places, feature, SELECTED) != 0)
    if hold is not None:
        starts &= tl.load(hold) == 0
    length = tl.full([BLOCK], 1, tl.int32)
    for ahead in tl.static_range(1, LONGEST_SHORT + 1):
        length += (tl.load(sorted_keys + index + ahead, index + ahead < num_ids, -1) == key).to(tl.int32)
    run = (index.to(tl.int64) << 32) | ((feature << 8) | length).to(tl.int64)
    _append(short_runs, totals, run, starts & (length <= LONGEST_SHORT))
    _append(long_runs, totals + 1, run, starts & (length > LONGEST_SHORT))


def find_runs(
    geometry: Geometry,
    places: Places,
    trace: Trace,
    sorted_keys: Tensor,
    order: Tensor,
    gradient: Tensor,
    align: int,
    hold: Tensor | None,
) -> Runs:
    """The runs of the tables in `places`; none at all if `hold` is non-zero on the device."""
    num_ids = order.shape[0]
    runs = Runs(
        order.new_empty(min(num_ids, geometry.num_keys)),
        order.new_empty(num_ids // (tiles.LONGEST_SHORT_RUN + 1) + 1),
        order.new_zeros(2, dtype=torch.int32),
        torch.empty_like(order, dtype=index_dtype(gradient.shape[0] * gradient.stride(0) // align)),
        None if trace.scales is None else torch.empty_like(trace.scales),
    )
    find_runs_kernel[(-(-num_ids // IDS_PER_PROGRAM),)](
        geometry.matrix,
        places.matrix,
        sorted_keys,
        order,
        trace.bags,
        trace.scales,
        hold,
        *runs,
        num_ids,
        geometry.num_keys,
        gradient.stride(0),
        NUM_FEATURES=len(geometry.features),
        ALIGN=align,
        LONGEST_SHORT=tiles.LONGEST_SHORT_RUN,
        BLOCK=IDS_PER_PROGRAM,
        num_warps=8,
    )
    return runs
