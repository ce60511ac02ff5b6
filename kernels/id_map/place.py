"""Give each id of a call a slot, in all tables at once and the same way on every run.

`arguments.py` has the layout. A call is five launches: find the ids, and collect the distinct new ones in a
set; count those, and survey the ages of slots; pair them, in the order of their first positions (their
leaders), with free and then old slots; unlink the old ids; link the new. Races decide only the order within
a chain, which nothing sees.
"""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import ptx
from ..common.launch import Forms, Launcher, forms
from ..common.tiles import power_of_two
from .arguments import Admission, Found, Ids, MapTensors, Moves, Overflow
from .chains import (
    ADMISSIONS,
    ADMIT_AFTER,
    CLOCK,
    COUNTER_FIELDS,
    CURSOR,
    EVICTED,
    EVICTIONS,
    FILLED,
    FIRST_FLAG,
    FIRST_NODE,
    FIRST_ROW,
    HAS_PADDING,
    INTERPRETED,
    LIMIT,
    PADDING,
    PROBATION,
    RECENT,
    SLOTS,
    STEP_MASK,
    halves_of,
    head_of,
    now_of,
    section,
    walk,
)
from .slots import pair_kernel, survey_kernel
from .workspace import (
    CLASSES,
    GRANTED,
    HEADER,
    HELD,
    MOVE_FIELDS,
    MOVED,
    NEEDED,
    REFUSED,
    ROW_FIELDS,
    SLOT,
    WINDOW,
    block_within,
    collect,
    find_block,
    move_at,
    row_of,
)

# Ids and warps of a program.
FIND_TILE, PAIR_TILE, UNLINK_TILE, LINK_TILE = (512, 8), (512, 4), (128, 4), (256, 4)
MOST_UNLINKED = 2**18  # at once
SEEN_SLOTS = tl.constexpr(2048)
_SEEN = tl.constexpr(f"{{ .shared .align 4 .b32 seen[{SEEN_SLOTS.value}]; mov.u32 $0, seen; }}")


@triton.jit
def _without_repeats(slot, mask):
    """`mask`, less most repeats of each slot in this program, which a table in shared memory finds."""
    if not INTERPRETED:
        seen = tl.inline_asm_elementwise(_SEEN, "=r", [], tl.int32, False, 1)
        ptx.store(seen, tl.arange(0, SEEN_SLOTS), -1)
        tl.debug_barrier()
        code: tl.constexpr = (
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.b32 $0, $2; @p atom.shared.exch.b32 $0, [$1], $2; }"
        )
        arguments = [seen + 4 * (slot & (SEEN_SLOTS - 1)), slot, mask.to(tl.int32)]
        mask = tl.inline_asm_elementwise(code, "=&r,r,r,r", arguments, tl.int32, False, 1) != slot
    return mask


@triton.jit(do_not_specialize=["stride", "num_ids"])
def find_kernel(
    sections,
    counters,
    heads,
    nodes,
    ids,
    offsets,
    firsts,
    known,  # ids for which this is not 0 are passed over
    count_rows,
    counts,
    workspace,  # None to change nothing
    rows,  # a new id gets -2 less its entry in the set
    bounds,
    stride,
    num_ids,
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tables = tl.arange(0, LANES)
    first, last, listed = tables, tables + 1, tables < TABLES
    if firsts is not None:
        first, last = tl.load(firsts + first, listed, 0), tl.load(firsts + last, listed, 0)
    starts, ends = tl.load(offsets + first * stride, listed, 0), tl.load(offsets + last * stride, listed, 0)
    # The lookup reports bad offsets.
    sound = tl.max(((starts < 0) | (starts > ends) | (ends > num_ids)).to(tl.int32)) == 0
    starts, ends = tl.where(sound, starts, 0).to(tl.int32), tl.where(sound, ends, 0).to(tl.int32)
    if tl.program_id(0) == 0:
        tl.store(bounds + tables, starts, listed)
        tl.store(bounds + tables + 1, ends, tables == TABLES - 1)
    table, start, end, first_program = find_block(starts, ends, BLOCK)
    position = start + (tl.program_id(0) - first_program) * BLOCK + tl.arange(0, BLOCK)
    live = position < end
    id = tl.load(ids + position, live, 0).to(tl.int64)
    row = id
    if (start < end) & (section(sections, table, SLOTS) > 0):
        limit, first_row = section(sections, table, LIMIT), section(sections, table, FIRST_ROW)
        padding = (section(sections, table, HAS_PADDING) != 0) & (id == section(sections, table, PADDING))
        wanted = live & ~padding & ((limit == 0) | ((id >= 0) & (id < limit)))
        if known is not None:
            wanted &= tl.load(known + position, live, 0) == 0
        slot, last_used = walk(sections, heads, nodes, table, id, wanted, True)
        row = tl.where(
            slot >= 0, first_row + slot, tl.where(padding, first_row, tl.minimum(first_row, 1)) - 1
        )
        if workspace is not None:
            now = now_of(counters, table)
            node = section(sections, table, FIRST_NODE) + slot
            age = (now - last_used) & STEP_MASK
            mark = tl.where(age < RECENT, last_used & PROBATION, 0)
            # Stores to one address queue up, so few of the threads that share a hot id make one.
            stamp, stale = halves_of(nodes, node) + 1, _without_repeats(slot, (slot >= 0) & (age > 0))
            stale &= tl.load(stamp, stale, 0, cache_modifier=".cg") == last_used
            tl.store(stamp, now | mark, stale)
            new = wanted & (slot < 0)
            if count_rows is not None:
                after = section(sections, table, ADMIT_AFTER)
                count_row = tl.load(count_rows + position, new & (after > 1), 0)
                new &= tl.load(counts + count_row - 1, count_row > 0, 1) >= after
            entry, added = collect(ids, row_of(workspace, TABLES) + 2 * start, id, position, new, start, end)
            row = tl.where(new, -2 - entry.to(tl.int64), row)
            if added > 0:
                tl.atomic_add(row_of(workspace, table) + NEEDED, added, sem="relaxed")
    tl.store(rows + position, row, live)


@triton.jit
def hold_kernel(
    sections,
    counters,
    nodes,
    rows,
    bounds,
    workspace,
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Count the `rows` of an earlier call as used by this one."""
    table, start, end, first_program, position = block_within(bounds, TABLES, LANES, BLOCK)
    if (start < end) & (section(sections, table, SLOTS) > 0):
        slot = tl.load(rows + position, position < end, -1) - section(sections, table, FIRST_ROW)
        last_used = halves_of(nodes, section(sections, table, FIRST_NODE) + slot) + 1
        tl.store(
            last_used, now_of(counters, table) | (tl.load(last_used, slot >= 0, 0) & PROBATION), slot >= 0
        )
        if tl.program_id(0) == first_program:
            tl.atomic_add(row_of(workspace, table) + HELD, end - start, sem="relaxed")


@triton.jit
def unlink_kernel(
    sections, counters, heads, nodes, counts, workspace, moves,
    TABLES: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each evicted id bridges every gap in its chain. Those that share a chain write the same links."""
    count = tl.load(workspace + MOVED)
    for step in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        index = step + tl.arange(0, BLOCK)
        table, slot, _new, old = move_at(moves, index, index < count)
        first_node = section(sections, table, FIRST_NODE)
        if counts is not None:
            tl.store(counts + first_node + slot, 0, index < count)
        evicted = tl.load(halves_of(nodes, first_node + slot) + 1, index < count, 0) == EVICTED
        link = head_of(sections, heads, table, old)
        at, in_gap = tl.load(link, evicted, -1), tl.zeros([BLOCK], tl.int1)
        while tl.max(at) >= 0:
            halves = tl.load(nodes + 2 * (first_node + at) + 1, at >= 0, 0)
            stays = (at >= 0) & ((halves >> 32) != EVICTED)
            tl.store(link, at, stays & in_gap)
            in_gap = tl.where(at >= 0, ~stays, in_gap)
            link = tl.where(stays, halves_of(nodes, first_node + at), link)
            at = tl.where(at >= 0, halves.to(tl.int32), -1)
        tl.store(link, -1, in_gap)

    if tl.program_id(0) == tl.num_programs(0) - 1:
        tables = tl.arange(0, LANES)
        clamped, listed = tl.minimum(tables, TABLES - 1), tables < TABLES
        record, granted = counters + clamped * COUNTER_FIELDS, tl.load(row_of(workspace, clamped) + GRANTED)
        filled, cursor, clock = tl.load(record + FILLED), tl.load(record + CURSOR), tl.load(record + CLOCK)
        admissions, evictions = tl.load(record + ADMISSIONS), tl.load(record + EVICTIONS)
        unfilled = tl.minimum(section(sections, clamped, SLOTS) - filled, granted)
        tl.debug_barrier()
        tl.store(record + FILLED, filled + unfilled, listed)
        tl.store(
            record + CURSOR,
            (cursor + tl.load(row_of(workspace, clamped) + WINDOW)) % tl.maximum(filled, 1),
            listed,
        )
        tl.store(record + CLOCK, clock + 1, listed)
        tl.store(record + ADMISSIONS, admissions + granted, listed)
        tl.store(record + EVICTIONS, evictions + granted - unfilled, listed)


@triton.jit
def link_kernel(
    sections,
    counters,
    heads,
    nodes,
    slot_counts,
    rows,
    bounds,
    workspace,
    moves,
    count_rows,
    counts,
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Also gives the new ids their rows, and keeps the counts."""
    table, start, end, _first_program, position = block_within(bounds, TABLES, LANES, BLOCK)
    if (start < end) & (section(sections, table, SLOTS) > 0):
        row = tl.load(rows + position, position < end, 0)
        new, first_row = row < -1, section(sections, table, FIRST_ROW)
        number = -1 - tl.load(row_of(workspace, TABLES) + 2 * start - 2 - row, new, 0)
        placed = number >= 0
        slot = tl.load(moves + number.to(tl.int64) * MOVE_FIELDS + SLOT, placed, 0)
        row = tl.where(new, tl.where(placed, first_row + slot, tl.minimum(first_row, 1) - 1), row)
        tl.debug_barrier()
        tl.store(rows + position, row, new)
        if slot_counts is not None:
            node = section(sections, table, FIRST_NODE) + row - first_row
            tl.atomic_add(slot_counts + node, 1, row >= first_row, sem="relaxed")
        if count_rows is not None:
            count_row = tl.load(
                count_rows + position, (position < end) & (section(sections, table, ADMIT_AFTER) > 1), 0
            )
            tl.store(counts + count_row - 1, 0, (count_row > 0) & placed)
            # A call that is refused has not occurred.
            tl.atomic_add(
                counts + count_row - 1,
                -1,
                (count_row > 0) & (tl.load(workspace + REFUSED) != 0),
                sem="relaxed",
            )

    # Every move has a position of its own, so there are enough programs.
    count = tl.load(workspace + MOVED)
    if tl.program_id(0) * BLOCK < count:
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        owner, taken, id, _old = move_at(moves, index, index < count)
        following = tl.atomic_xchg(
            head_of(sections, heads, owner, id), taken.to(tl.int32), index < count, sem="relaxed"
        )
        at = nodes + 2 * (section(sections, owner, FIRST_NODE) + taken)
        last_used = tl.load(counters + owner * COUNTER_FIELDS + CLOCK) & STEP_MASK
        last_used |= section(sections, owner, FIRST_FLAG)
        tl.store(at, id, index < count)
        tl.store(at + 1, (last_used << 32) | following.to(tl.uint32).to(tl.int64), index < count)


@cache
def _launcher(kernel, tile: tuple[int, ...], tables: int, _: Forms) -> Launcher:
    return Launcher(kernel, tile[1], TABLES=tables, LANES=power_of_two(tables), BLOCK=tile[0])


def _run(kernel, tile: tuple[int, ...], form: Forms, num_ids: int, tensors: tuple, *numbers: int) -> None:
    """`form` has the device, and tells apart all types of the `tensors` that can vary."""
    tables = tensors[0].shape[0]
    _launcher(kernel, tile, tables, form).launch(num_ids // tile[0] + tables, tensors, *numbers)


def _find(entries: MapTensors, ids: Ids, dtype: torch.dtype, form: Forms, *options: Tensor | None) -> Found:
    values, offsets, firsts, stride = ids
    bounds = entries.heads.new_empty(entries.sections.shape[0] + 1)
    found, count = Found(torch.empty_like(values, dtype=dtype), bounds), values.shape[0]
    tensors = (*entries[:4], values, offsets, firsts, *options, *found)
    _run(find_kernel, FIND_TILE, form, count, tensors, stride, count)
    return found


def find(entries: MapTensors, ids: Ids, dtype: torch.dtype) -> Found:
    return _find(entries, ids, dtype, (ids.values.device, dtype, *forms(*ids[:3])), None, None, None, None)


def place(
    entries: MapTensors,
    ids: Ids,
    dtype: torch.dtype,
    held: Sequence[Found],
    overflow: Overflow,
    known: Tensor | None = None,
    admission: Admission | None = None,
) -> tuple[Found, Moves]:
    sections, counters, heads, nodes, slot_counts = entries
    count, tables, device = ids.values.shape[0], sections.shape[0], sections.device
    count_rows, counts = admission or (None, None)
    form = (device, dtype, *forms(*ids[:3], slot_counts, known, count_rows, overflow.flag, overflow.mailbox))
    workspace = heads.new_zeros(HEADER.value + tables * ROW_FIELDS.value + 2 * count)
    surveys = heads.new_empty((CLASSES.value + 1) * (count // PAIR_TILE[0] + tables))
    moves = nodes.new_empty((max(min(count, nodes.shape[0]), 1), MOVE_FIELDS.value))
    for rows, bounds in held:
        _run(
            hold_kernel,
            LINK_TILE,
            (device, rows.dtype),
            len(rows),
            (sections, counters, nodes, rows, bounds, workspace),
        )
    found = _find(entries, ids, dtype, form, known, count_rows, counts, workspace)
    _run(survey_kernel, PAIR_TILE, form, count, (sections, counters, nodes, *found, workspace, surveys))
    paired = (sections, counters, nodes, ids.values, *found, workspace, surveys, moves, *overflow[:2])
    _run(pair_kernel, PAIR_TILE, form, count, paired, *overflow[2:])
    _run(unlink_kernel, UNLINK_TILE, form, min(count // 4, MOST_UNLINKED), (*entries, workspace, moves))
    _run(link_kernel, LINK_TILE, form, count, (*entries, *found, workspace, moves, count_rows, counts))
    return found, Moves(moves, workspace)
