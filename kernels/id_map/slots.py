"""Choosing a slot for each new id: a free one if there is any, or else one of the least recently used."""

import triton
import triton.language as tl

from ..common.arguments import NO_ROOM_REPORT
from ..common.faults import report
from . import arguments as e
from .chains import (
    CURSOR,
    EVICTED,
    FILLED,
    FIRST_NODE,
    PROBATION,
    RECENT,
    SLOTS,
    STEP_MASK,
    counter,
    halves_of,
    now_of,
    section,
)
from .workspace import (
    CLASSES,
    GRANTED,
    HELD,
    MOVE_FIELDS,
    MOVED,
    NEEDED,
    NEW_ID,
    OLD_ID,
    REFUSED,
    SLOT,
    TABLE,
    UNUSED,
    WINDOW,
    block_within,
    row_of,
)

WINDOW_FACTOR, LEAST_WINDOW = tl.constexpr(e.WINDOW_FACTOR), tl.constexpr(e.LEAST_WINDOW)
PROBATION_CLASSES, NO_ROOM = tl.constexpr(e.PROBATION_CLASSES), tl.constexpr(NO_ROOM_REPORT)


@triton.jit
def _leaders(rows, members, position, end):
    """Whether each position is the first of a new id, and its entry in the set."""
    entry = -2 - tl.load(rows + position, position < end, 0)
    return (entry >= 0) & (tl.load(members + entry, entry >= 0, 0) == end - position), entry


@triton.jit
def _window_part(sections, counters, workspace, table, start, end, first_program, BLOCK: tl.constexpr):
    """The size of the table's window, and this program's part of it.

    It is larger by all slots that may be in use, so it has enough others unless it is the whole table.
    """
    filled = counter(counters, table, FILLED)
    lacking = tl.load(row_of(workspace, table) + NEEDED) - (section(sections, table, SLOTS) - filled)
    size = WINDOW_FACTOR * lacking + LEAST_WINDOW + (end - start) + tl.load(row_of(workspace, table) + HELD)
    size = tl.where(lacking > 0, tl.minimum(size, filled), 0).to(tl.int32)
    share = tl.cdiv(size, tl.cdiv(end - start, BLOCK))
    first = tl.minimum((tl.program_id(0) - first_program) * share, size)
    return size, first, tl.minimum(first + share, size)


@triton.jit
def _ages(sections, counters, nodes, table, place, last):
    """The slots at these places of the window, their nodes, and the classes of their ages."""
    filled, slot = counter(counters, table, FILLED), counter(counters, table, CURSOR) + place
    slot = tl.where(slot < filled, slot, slot - filled)
    node, now = section(sections, table, FIRST_NODE) + slot, now_of(counters, table)
    last_used = tl.load(halves_of(nodes, node) + 1, place < last, now)
    age = (now - last_used) & STEP_MASK
    # A float's exponent and the top two bits of its mantissa.
    coarse = (age.to(tl.float32).to(tl.int32, bitcast=True) >> 21) - 128 * 4
    coarse += tl.where((last_used & PROBATION) != 0, PROBATION_CLASSES, 0)
    return slot, node, tl.where(age < RECENT, age, tl.minimum(coarse, CLASSES - 1))


@triton.jit
def survey_kernel(
    sections,
    counters,
    nodes,
    rows,
    bounds,
    workspace,
    surveys,  # [CLASSES + 1, programs]: the leaders, then the slots of at least each class from 1 on
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    table, start, end, first_program, position = block_within(bounds, TABLES, LANES, BLOCK)
    if (start < end) & (tl.load(row_of(workspace, table) + NEEDED) > 0):
        leads, _entry = _leaders(rows, row_of(workspace, TABLES) + 2 * start, position, end)
        size, first, last = _window_part(
            sections, counters, workspace, table, start, end, first_program, BLOCK
        )
        if size > 0:
            classes, members = tl.arange(0, CLASSES), tl.zeros([CLASSES], tl.int32)
            for step in range(first, last, BLOCK):
                _slot, _node, age = _ages(sections, counters, nodes, table, step + tl.arange(0, BLOCK), last)
                members += tl.histogram(age, CLASSES)
            older = tl.sum(members) - tl.cumsum(members, 0)
            tl.store(surveys + (classes + 1) * tl.num_programs(0) + tl.program_id(0), older)
            tl.atomic_add(row_of(workspace, table) + classes, older, older > 0, sem="relaxed")
        tl.store(surveys + tl.program_id(0), tl.sum(leads.to(tl.int32)))


@triton.jit
def _in_earlier_programs(surveys, line, first_program, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.int32)
    for step in range(first_program, tl.program_id(0), BLOCK):
        program = step + tl.arange(0, BLOCK)
        total += tl.load(surveys + line * tl.num_programs(0) + program, program < tl.program_id(0), 0)
    return tl.sum(total)


@triton.jit
def _ranks(flags):
    """How many are set before each one, and in all."""
    counted = flags.to(tl.int32)
    return tl.cumsum(counted, 0) - counted, tl.sum(counted)


@triton.jit(do_not_specialize=["sender", "is_cache"])
def pair_kernel(
    sections,
    counters,
    nodes,
    ids,
    rows,
    bounds,
    workspace,  # a leader's entry in the set becomes -1 less the number of its move
    surveys,
    moves,
    flag,  # this and the next three are the `Overflow`
    mailbox,
    sender,
    is_cache,
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tables = tl.arange(0, LANES)
    clamped = tl.minimum(tables, TABLES - 1)
    needed = tl.where(tables < TABLES, tl.load(row_of(workspace, clamped) + NEEDED), 0)
    free = section(sections, clamped, SLOTS).to(tl.int32) - counter(counters, clamped, FILLED)
    granted = tl.minimum(needed, free + tl.load(row_of(workspace, clamped) + UNUSED))
    culprit = tl.min(tl.where(granted < needed, tables, TABLES))
    if flag is not None:
        if (culprit < TABLES) & (tl.program_id(0) == 0):
            excess = tl.sum(tl.where(tables == culprit, needed - granted, 0))
            slots = section(sections, culprit, SLOTS)
            report(flag, mailbox, NO_ROOM, sender, culprit, slots + excess, slots, is_cache)
            tl.store(workspace + REFUSED, 1)
        granted = tl.where(culprit < TABLES, 0, granted)
    elif mailbox is not None:
        tl.store(mailbox, sender, (culprit == TABLES) & (tl.program_id(0) == 0))
    if tl.program_id(0) == 0:
        tl.store(workspace + MOVED, tl.sum(granted))
        tl.store(row_of(workspace, clamped) + GRANTED, granted, tables < TABLES)

    table, start, end, first_program, position = block_within(bounds, TABLES, LANES, BLOCK)
    first_move, count = (
        tl.sum(tl.where(tables < table, granted, 0)),
        tl.sum(tl.where(tables == table, granted, 0)),
    )
    if (start < end) & (count > 0):
        members, filled = row_of(workspace, TABLES) + 2 * start, counter(counters, table, FILLED)
        unfilled = tl.minimum(section(sections, table, SLOTS).to(tl.int32) - filled, count)
        leads, entry = _leaders(rows, members, position, end)
        id = tl.load(ids + position, leads, 0)
        rank, _total = _ranks(leads)
        rank += _in_earlier_programs(surveys, 0, first_program, BLOCK)
        leads &= rank < count
        move = moves + (first_move + rank).to(tl.int64) * MOVE_FIELDS
        tl.store(members + entry, -1 - first_move - rank, leads)
        tl.store(move + TABLE, table, leads)
        tl.store(move + NEW_ID, id, leads)
        tl.store(move + SLOT, filled + rank, leads & (rank < unfilled))
        tl.store(move + OLD_ID, -1, leads & (rank < unfilled))

        if count > unfilled:
            # All slots above the class `cut` are evicted, and then the first of that class.
            size, first, last = _window_part(
                sections, counters, workspace, table, start, end, first_program, BLOCK
            )
            cut = tl.sum(
                (tl.load(row_of(workspace, table) + tl.arange(0, CLASSES)) >= count - unfilled).to(tl.int32)
            )
            above = _in_earlier_programs(surveys, cut + 1, first_program, BLOCK)
            level = _in_earlier_programs(surveys, cut, first_program, BLOCK) - above
            level += unfilled + tl.load(row_of(workspace, table) + cut)
            above += unfilled
            for step in range(first, last, BLOCK):
                slot, node, age = _ages(sections, counters, nodes, table, step + tl.arange(0, BLOCK), last)
                # One scan counts both kinds.
                earlier, total = _ranks(tl.where(age > cut, 1 << 16, tl.where(age == cut, 1, 0)))
                turn = tl.where(age > cut, above + (earlier >> 16), level + (earlier & 0xFFFF))
                evicted = (age >= cut) & (turn < count)
                target = moves + (first_move + turn).to(tl.int64) * MOVE_FIELDS
                tl.store(target + SLOT, slot, evicted)
                tl.store(target + OLD_ID, tl.load(nodes + 2 * node, evicted, 0), evicted)
                tl.store(halves_of(nodes, node) + 1, EVICTED, evicted)
                above, level = above + (total >> 16), level + (total & 0xFFFF)
            if tl.program_id(0) == first_program:
                tl.store(row_of(workspace, table) + WINDOW, size)
