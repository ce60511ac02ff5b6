"""Find the runs of equal keys in a sorted trace. Each run is one row's share of the gradient."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .arguments import index_dtype
from .geometry import COLUMN, SELECTED, Geometry, Places, field, place
from .launch import launch

IDS_PER_PROGRAM = 256


class Runs(NamedTuple):
    """Lists of `start << 32 | feature << 8 | length`. Only a short run's length is meaningful.

    They are in no fixed order, which does not matter as each entry has a result of its own.
    """

    sources: Tensor  # per sorted id: where its gradient starts, in units of the alignment
    short: Tensor
    long: Tensor
    windows: Tensor  # aligned spans that lie inside one run
    totals: Tensor  # [3]: how much of each list is filled


@triton.jit
def unpack_run(run):
    """Start, feature and length."""
    low = run.to(tl.int32)
    return (run >> 32).to(tl.int32), low >> 8, low & 0xFF


@triton.jit(do_not_specialize=["num_ids", "num_keys", "row_stride"])
def find_runs_kernel(
    features,
    places,
    keys,
    order,
    bags,
    hold,
    sources,
    short_runs,
    long_runs,
    windows,
    totals,
    num_ids,
    num_keys,
    row_stride,
    NUM_FEATURES: tl.constexpr,
    ALIGN: tl.constexpr,
    LONGEST_SHORT: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < num_ids
    key = tl.load(keys + index, live, 0)
    bag = tl.load(bags + tl.load(order + index, live, 0)).to(tl.uint32)
    feature = (bag % NUM_FEATURES).to(tl.int32)
    source = (bag // NUM_FEATURES).to(tl.int64) * row_stride + field(features, feature, COLUMN)
    tl.store(sources + index, source // ALIGN, live)

    used = live & (key < num_keys) & (place(places, feature, SELECTED) != 0)
    if hold is not None:
        used &= tl.load(hold) == 0
    starts = used & (key != tl.load(keys + index - 1, live & (index > 0), -1))
    length = tl.full([BLOCK], 1, tl.int32)
    for ahead in tl.static_range(1, LONGEST_SHORT + 1):
        length += (tl.load(keys + index + ahead, index + ahead < num_ids, -1) == key).to(tl.int32)
    short, long = starts & (length <= LONGEST_SHORT), starts & (length > LONGEST_SHORT)
    last = index + WINDOW - 1
    window = used & (key == tl.load(keys + last, (index % WINDOW == 0) & (last < num_ids), -1))

    # One scan counts for all three lists: in 12, 10 and 9 bits.
    tl.static_assert(BLOCK <= 2048 and BLOCK // LONGEST_SHORT <= 1023 and BLOCK // WINDOW <= 511)
    members = short.to(tl.int32) + (long.to(tl.int32) << 12) + (window.to(tl.int32) << 22)
    ahead_of, found = tl.cumsum(members, 0) - members, tl.sum(members)
    run = (index.to(tl.int64) << 32) | ((feature << 8) | length).to(tl.int64)
    first_short = tl.atomic_add(totals, found & 0xFFF, (found & 0xFFF) > 0, sem="relaxed")
    tl.store(short_runs + first_short + (ahead_of & 0xFFF), run, short)
    if found >> 12 > 0:
        first_long = tl.atomic_add(totals + 1, (found >> 12) & 0x3FF, sem="relaxed")
        first_window = tl.atomic_add(totals + 2, found >> 22, sem="relaxed")
        tl.store(long_runs + first_long + ((ahead_of >> 12) & 0x3FF), run, long)
        tl.store(windows + first_window + (ahead_of >> 22), run, window)


def find_runs(
    geometry: Geometry,
    places: Places,
    bags: Tensor,
    sorted_keys: Tensor,
    order: Tensor,
    gradient: Tensor,
    hold: Tensor | None,
    align: int,
    plan: tiles.Reduction,
) -> Runs:
    """The runs of the tables in `places`; none at all if `hold` is non-zero on the device."""
    num_ids = order.shape[0]
    runs = Runs(
        order.new_empty(num_ids, dtype=index_dtype(gradient.shape[0] * gradient.stride(0) // align)),
        order.new_empty(min(num_ids, geometry.num_keys)),
        order.new_empty(num_ids // (plan.longest_short + 1) + 1),
        order.new_empty(num_ids // plan.window),
        order.new_zeros(3, dtype=torch.int32),
    )
    values = (
        geometry.matrix,
        places.matrix,
        sorted_keys,
        order,
        bags,
        hold,
        *runs,
        num_ids,
        geometry.num_keys,
        gradient.stride(0),
    )
    constants = {
        "NUM_FEATURES": len(geometry.features),
        "ALIGN": align,
        "LONGEST_SHORT": plan.longest_short,
        "WINDOW": plan.window,
        "BLOCK": IDS_PER_PROGRAM,
    }
    launch(
        find_runs_kernel, -(-num_ids // IDS_PER_PROGRAM), geometry.device.index, values, constants, warps=8
    )
    return runs
