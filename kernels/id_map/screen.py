"""Checking a call's ids and offsets on the device, so that a bad batch changes no hash map."""

import triton
import triton.language as tl
from torch import Tensor

from ..common.arguments import Bags
from ..common.launch import launch
from ..common.tiles import power_of_two
from .arguments import MapTensors
from .chains import CLOCK, COUNTER_FIELDS, LIMIT, SECTION_FIELDS

# For each table: its first feature, its rows if its ids are to be checked, and whether it admits raw ids.
FIRST_FEATURE, CHECKED_ROWS, ADMITS, INFO_FIELDS = map(tl.constexpr, range(4))
FAULTY = tl.constexpr(1 << 16)  # in `progress`, above the number of programs that have finished
SCREEN_BLOCK, MOST_SCREENERS = 2048, 1024


@triton.jit
def _close_if(bad, sections, counters, table, admits):
    tl.store(sections + table * SECTION_FIELDS + LIMIT, tl.where(bad, -1, 0), admits)
    clock = counters + table * COUNTER_FIELDS + CLOCK
    tl.store(clock, tl.load(clock, admits & bad, 0) - 1, admits & bad)


@triton.jit(do_not_specialize=["batch_size", "num_ids", "padded"])
def screen_kernel(
    ids,
    offsets,
    table_info,  # [TABLES + 1, FACTS]
    progress,  # a zero, which it leaves so
    sections,
    counters,
    waiting_sections,
    waiting_counters,
    batch_size,
    num_ids,
    padded,
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """If a lookup will find bad input, have the hash maps' next call pass over all ids and not count.

    Otherwise open them again. It reports nothing, since the lookup does.
    """
    table, part, parts = tl.program_id(0) % TABLES, tl.program_id(0) // TABLES, tl.num_programs(0) // TABLES
    first_bag = tl.load(table_info + table * INFO_FIELDS + FIRST_FEATURE) * batch_size
    last_bag = tl.load(table_info + (table + 1) * INFO_FIELDS + FIRST_FEATURE) * batch_size
    start, end = tl.load(offsets + first_bag).to(tl.int64), tl.load(offsets + last_bag).to(tl.int64)
    faults = tl.zeros([BLOCK], tl.int32)
    for step in range(first_bag + part * BLOCK, last_bag, parts * BLOCK):
        bag = step + tl.arange(0, BLOCK)
        left, right = tl.load(offsets + bag, bag < last_bag, 0), tl.load(offsets + bag + 1, bag < last_bag, 0)
        faults |= ((left > right) | (right > num_ids)).to(tl.int32)
    rows = tl.load(table_info + table * INFO_FIELDS + CHECKED_ROWS)
    if (rows > 0) & (start >= 0) & (start <= end) & (end <= num_ids):
        for step in range(start + part * BLOCK, end, parts * BLOCK):
            position = step + tl.arange(0, BLOCK)
            id = tl.load(ids + position, position < end, 0).to(tl.int64)
            faults |= ((id < 0) | (id >= rows)).to(tl.int32)
    loose_ends = ((table == 0) & (start != 0)) | ((table == TABLES - 1) & (padded == 0) & (end != num_ids))
    increment = 1 + FAULTY * (tl.max(faults) | loose_ends.to(tl.int32)).to(tl.int64)
    total = tl.atomic_add(progress, increment) + increment
    if total % FAULTY == tl.num_programs(0):
        tl.store(progress, 0)
        tables = tl.arange(0, LANES)
        admits = tl.load(table_info + tables * INFO_FIELDS + ADMITS, tables < TABLES, 0) != 0
        bad = tl.zeros([LANES], tl.int64) + total >= FAULTY
        _close_if(bad, sections, counters, tables, admits)
        if waiting_sections is not None:
            _close_if(bad, waiting_sections, waiting_counters, tables, admits)


def screen(
    bags: Bags, table_info: Tensor, progress: Tensor, entries: MapTensors, waiting: MapTensors | None
) -> None:
    """`bags` have all their offsets."""
    tables, num_ids = table_info.shape[0] - 1, bags.ids.shape[0]
    parts = min(max(num_ids, bags.batch_size) // (tables * SCREEN_BLOCK), MOST_SCREENERS // tables) + 1
    tensors = (bags.ids, bags.offsets, table_info, progress, *entries[:2], *(waiting or (None, None))[:2])
    numbers = (bags.batch_size, num_ids, int(bags.padded))
    constants = {"TABLES": tables, "LANES": power_of_two(tables), "BLOCK": SCREEN_BLOCK}
    launch(screen_kernel, 4, tables * parts, tensors, *numbers, **constants)
