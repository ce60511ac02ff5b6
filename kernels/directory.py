"""Give each id of a call a slot, in all tables at once and the same way on every run.

`entries.py` has the layout. A call is five launches: find the ids, and collect the distinct new ones in a
set; count those, and survey the ages of slots; pair them, in the order of their first positions (their
leaders), with free and then old slots; unlink the old ids; link the new. Races decide only the order within
a chain, which nothing sees.

`tally` starts as zeros. It holds a header, a row for each table, and the set, with two entries for each id.
"""

import os
from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import entries as e
from .arguments import NO_ROOM_REPORT
from .entries import Answer, Entries, Found, Gate, Ids, Moves
from .faults import report
from .launch import Forms, Launcher, forms
from .rounding import mix

SECTION_FIELDS, BOOK_FIELDS = tl.constexpr(len(e.Section._fields)), tl.constexpr(len(e.Books._fields))
SLOTS, FIRST_NODE, FIRST_ROW, LIMIT, HAS_PADDING, PADDING, ADMIT_AFTER, FIRST_MARK = map(
    tl.constexpr, range(8)
)
FILLED, HAND, CLOCK, ADMISSIONS, EVICTIONS = map(tl.constexpr, range(5))
MOVE_FIELDS = tl.constexpr(4)
TABLE, SLOT, NEW_ID, OLD_ID = map(tl.constexpr, range(4))
HEADER, MOVED, REFUSED = tl.constexpr(8), tl.constexpr(0), tl.constexpr(1)
CLASSES = tl.constexpr(e.AGE_CLASSES)
# A table's row counts the surveyed slots above each class of age, and then has these.
UNUSED = tl.constexpr(0)
NEEDED, HELD, GRANTED, WINDOW = map(tl.constexpr, range(e.AGE_CLASSES, e.AGE_CLASSES + 4))
TALLY_FIELDS = tl.constexpr(e.AGE_CLASSES + 8)
BUCKETS, STAMP_MASK = tl.constexpr(e.BUCKETS_PER_SLOT), tl.constexpr(e.STAMP_MASK)
WINDOW_FACTOR, LEAST_WINDOW = tl.constexpr(e.WINDOW_FACTOR), tl.constexpr(e.LEAST_WINDOW)
ON_TRIAL, TRIAL_CLASSES, RECENT = map(tl.constexpr, (e.ON_TRIAL, e.TRIAL_CLASSES, e.RECENT))
EVICTED = tl.constexpr(-1)  # as a stamp
NO_ROOM = tl.constexpr(NO_ROOM_REPORT)
INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
# Ids and warps of a program.
FIND_TILE, PAIR_TILE, UNLINK_TILE, LINK_TILE = (1024, 8), (512, 4), (128, 4), (256, 4)
MOST_UNLINKED = 2**18  # at once


@triton.jit
def section(sections, table, FIELD: tl.constexpr):
    return tl.load(sections + table * SECTION_FIELDS + FIELD)


@triton.jit
def _book(books, table, FIELD: tl.constexpr):
    return tl.load(books + table * BOOK_FIELDS + FIELD).to(tl.int32)


@triton.jit
def _now(books, table):
    return ((tl.load(books + table * BOOK_FIELDS + CLOCK) + 1) & STAMP_MASK).to(tl.int32)


@triton.jit
def _row(tally, table):
    return tally + HEADER + table * TALLY_FIELDS


@triton.jit
def hash_of(id):
    return mix(mix((id >> 32).to(tl.uint32)) ^ id.to(tl.uint32))


@triton.jit
def _below(id, count):
    """Where `id` falls among `count` places."""
    return (((hash_of(id) >> 1).to(tl.int64) * count) >> 31).to(tl.int32)


@triton.jit
def _head(sections, heads, table, id):
    return (
        heads
        + BUCKETS * section(sections, table, FIRST_NODE)
        + _below(id, BUCKETS * section(sections, table, SLOTS))
    )


@triton.jit
def _halves(nodes, node):
    """A node's link. Its stamp follows."""
    return (nodes + 2 * node + 1).to(tl.pointer_type(tl.int32))


@triton.jit
def walk(sections, heads, nodes, table, id, wanted):
    """The slot of each `id`, or -1, and its stamp."""
    own = nodes + 2 * section(sections, table, FIRST_NODE)
    at = tl.load(_head(sections, heads, table, id), wanted, -1)
    slot, stamp = tl.full(at.shape, -1, tl.int32), tl.zeros_like(at)
    while tl.max(at) >= 0:
        node = own + 2 * at.to(tl.int64)
        hit = (at >= 0) & (tl.load(node, at >= 0, 0) == id)
        halves = tl.load(node + 1, at >= 0, -1)
        slot, stamp = tl.where(hit, at, slot), tl.where(hit, (halves >> 32).to(tl.int32), stamp)
        at = tl.where(hit, -1, halves.to(tl.int32))
    return slot, stamp


@triton.jit
def _own_block(starts, ends, BLOCK: tl.constexpr):
    """Each table's ids are cut into blocks, one for a program. Those left over have `start == end`.

    Returns the table, where its ids start and end, and its first program.
    """
    blocks = (ends - starts + BLOCK - 1) // BLOCK
    through = tl.cumsum(blocks, 0)
    own = (through - blocks <= tl.program_id(0)) & (tl.program_id(0) < through)
    return (
        tl.sum(tl.where(own, tl.arange(0, starts.shape[0]), 0)),
        tl.sum(tl.where(own, starts, 0)),
        tl.sum(tl.where(own, ends, 0)),
        tl.sum(tl.where(own, through - blocks, 0)),
    )


@triton.jit
def _block_within(bounds, TABLES: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr):
    tables = tl.arange(0, LANES)
    starts, ends = (
        tl.load(bounds + tables, tables < TABLES, 0),
        tl.load(bounds + tables + 1, tables < TABLES, 0),
    )
    table, start, end, first_program = _own_block(starts, ends, BLOCK)
    position = start + (tl.program_id(0) - first_program) * BLOCK + tl.arange(0, BLOCK)
    return table, start, end, first_program, position


@triton.jit
def _take_if_empty(entry, value, mask):
    """Write `value` where `entry` is 0, and return what it held. Triton's own has no mask."""
    if INTERPRETED:
        held = tl.atomic_cas(entry, tl.zeros_like(value), tl.where(mask, value, 0))
    else:
        code: tl.constexpr = (
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.b32 $0, 0; "
            "@p atom.relaxed.gpu.global.cas.b32 $0, [$1], 0, $2; }"
        )
        arguments = [entry.to(tl.int64), value, mask.to(tl.int32)]
        held = tl.inline_asm_elementwise(code, "=&r,l,r,r", arguments, tl.int32, False, 1)
    return held


@triton.jit
def _collect(ids, members, id, position, new, start, end):
    """Each `new` id's entry in the set, which comes to hold how far before `end` the id first occurs.

    Also returns the number of entries that were empty.
    """
    size, mine = 2 * (end - start), end - position
    entry, added = _below(id, size), tl.zeros_like(position)
    while tl.max(new.to(tl.int32)) > 0:
        held = _take_if_empty(members + entry, mine, new)
        taken = new & (held > 0)
        same = taken & (tl.load(ids + end - held, taken, 0) == id)
        tl.atomic_max(members + entry, mine, same & (mine > held), sem="relaxed")
        added += (new & ~taken).to(tl.int32)
        new = taken & ~same
        entry = tl.where(new, tl.where(entry + 1 < size, entry + 1, 0), entry)
    return entry, tl.sum(added)


@triton.jit(do_not_specialize=["stride", "num_ids"])
def find_kernel(
    sections,
    books,
    heads,
    nodes,
    ids,
    offsets,
    firsts,
    known,  # ids for which this is not 0 are passed over
    counters,
    counts,
    tally,  # None to change nothing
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
    table, start, end, first_program = _own_block(starts, ends, BLOCK)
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
        slot, stamp = walk(sections, heads, nodes, table, id, wanted)
        row = tl.where(
            slot >= 0, first_row + slot, tl.where(padding, first_row, tl.minimum(first_row, 1)) - 1
        )
        if tally is not None:
            now = _now(books, table)
            node = section(sections, table, FIRST_NODE) + slot
            age = (now - stamp) & STAMP_MASK
            mark = tl.where(age < RECENT, stamp & ON_TRIAL, 0)
            tl.store(_halves(nodes, node) + 1, now | mark, (slot >= 0) & (age > 0))
            new = wanted & (slot < 0)
            if counters is not None:
                after = section(sections, table, ADMIT_AFTER)
                counter = tl.load(counters + position, new & (after > 1), 0)
                new &= tl.load(counts + counter - 1, counter > 0, 1) >= after
            entry, added = _collect(ids, _row(tally, TABLES) + 2 * start, id, position, new, start, end)
            row = tl.where(new, -2 - entry.to(tl.int64), row)
            if added > 0:
                tl.atomic_add(_row(tally, table) + NEEDED, added, sem="relaxed")
    tl.store(rows + position, row, live)


@triton.jit
def hold_kernel(
    sections,
    books,
    nodes,
    rows,
    bounds,
    tally,
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Count the `rows` of an earlier call as used by this one."""
    table, start, end, first_program, position = _block_within(bounds, TABLES, LANES, BLOCK)
    if (start < end) & (section(sections, table, SLOTS) > 0):
        slot = tl.load(rows + position, position < end, -1) - section(sections, table, FIRST_ROW)
        stamp = _halves(nodes, section(sections, table, FIRST_NODE) + slot) + 1
        tl.store(stamp, _now(books, table) | (tl.load(stamp, slot >= 0, 0) & ON_TRIAL), slot >= 0)
        if tl.program_id(0) == first_program:
            tl.atomic_add(_row(tally, table) + HELD, end - start, sem="relaxed")


@triton.jit
def _leaders(rows, members, position, end):
    """Whether each position is the first of a new id, and its entry in the set."""
    entry = -2 - tl.load(rows + position, position < end, 0)
    return (entry >= 0) & (tl.load(members + entry, entry >= 0, 0) == end - position), entry


@triton.jit
def _own_stretch(sections, books, tally, table, start, end, first_program, BLOCK: tl.constexpr):
    """The size of the table's window, and this program's part of it.

    It is larger by all slots that may be in use, so it has enough others unless it is the whole table.
    """
    filled = _book(books, table, FILLED)
    lacking = tl.load(_row(tally, table) + NEEDED) - (section(sections, table, SLOTS) - filled)
    size = WINDOW_FACTOR * lacking + LEAST_WINDOW + (end - start) + tl.load(_row(tally, table) + HELD)
    size = tl.where(lacking > 0, tl.minimum(size, filled), 0).to(tl.int32)
    share = tl.cdiv(size, tl.cdiv(end - start, BLOCK))
    first = tl.minimum((tl.program_id(0) - first_program) * share, size)
    return size, first, tl.minimum(first + share, size)


@triton.jit
def _ages(sections, books, nodes, table, place, last):
    """The slots at these places of the window, their nodes, and the classes of their ages."""
    filled, slot = _book(books, table, FILLED), _book(books, table, HAND) + place
    slot = tl.where(slot < filled, slot, slot - filled)
    node, now = section(sections, table, FIRST_NODE) + slot, _now(books, table)
    stamp = tl.load(_halves(nodes, node) + 1, place < last, now)
    age = (now - stamp) & STAMP_MASK
    # A float's exponent and the top two bits of its mantissa.
    coarse = (age.to(tl.float32).to(tl.int32, bitcast=True) >> 21) - 128 * 4
    coarse += tl.where((stamp & ON_TRIAL) != 0, TRIAL_CLASSES, 0)
    return slot, node, tl.where(age < RECENT, age, tl.minimum(coarse, CLASSES - 1))


@triton.jit
def survey_kernel(
    sections,
    books,
    nodes,
    rows,
    bounds,
    tally,
    surveys,  # [CLASSES + 1, programs]: the leaders, then the slots of at least each class from 1 on
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    table, start, end, first_program, position = _block_within(bounds, TABLES, LANES, BLOCK)
    if (start < end) & (tl.load(_row(tally, table) + NEEDED) > 0):
        leads, _entry = _leaders(rows, _row(tally, TABLES) + 2 * start, position, end)
        size, first, last = _own_stretch(sections, books, tally, table, start, end, first_program, BLOCK)
        if size > 0:
            classes, members = tl.arange(0, CLASSES), tl.zeros([CLASSES], tl.int32)
            for step in range(first, last, BLOCK):
                _slot, _node, age = _ages(sections, books, nodes, table, step + tl.arange(0, BLOCK), last)
                members += tl.histogram(age, CLASSES)
            older = tl.sum(members) - tl.cumsum(members, 0)
            tl.store(surveys + (classes + 1) * tl.num_programs(0) + tl.program_id(0), older)
            tl.atomic_add(_row(tally, table) + classes, older, older > 0, sem="relaxed")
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
    books,
    nodes,
    ids,
    rows,
    bounds,
    tally,  # a leader's entry in the set becomes -1 less the number of its move
    surveys,
    moves,
    flag,  # this and the next three are the `Answer`
    mailbox,
    sender,
    is_cache,
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tables = tl.arange(0, LANES)
    own = tl.minimum(tables, TABLES - 1)
    needed = tl.where(tables < TABLES, tl.load(_row(tally, own) + NEEDED), 0)
    free = section(sections, own, SLOTS).to(tl.int32) - _book(books, own, FILLED)
    granted = tl.minimum(needed, free + tl.load(_row(tally, own) + UNUSED))
    culprit = tl.min(tl.where(granted < needed, tables, TABLES))
    if flag is not None:
        if (culprit < TABLES) & (tl.program_id(0) == 0):
            excess = tl.sum(tl.where(tables == culprit, needed - granted, 0))
            slots = section(sections, culprit, SLOTS)
            report(flag, mailbox, NO_ROOM, sender, culprit, slots + excess, slots, is_cache)
            tl.store(tally + REFUSED, 1)
        granted = tl.where(culprit < TABLES, 0, granted)
    elif mailbox is not None:
        tl.store(mailbox, sender, (culprit == TABLES) & (tl.program_id(0) == 0))
    if tl.program_id(0) == 0:
        tl.store(tally + MOVED, tl.sum(granted))
        tl.store(_row(tally, own) + GRANTED, granted, tables < TABLES)

    table, start, end, first_program, position = _block_within(bounds, TABLES, LANES, BLOCK)
    first_move, count = (
        tl.sum(tl.where(tables < table, granted, 0)),
        tl.sum(tl.where(tables == table, granted, 0)),
    )
    if (start < end) & (count > 0):
        members, filled = _row(tally, TABLES) + 2 * start, _book(books, table, FILLED)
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
            size, first, last = _own_stretch(sections, books, tally, table, start, end, first_program, BLOCK)
            cut = tl.sum(
                (tl.load(_row(tally, table) + tl.arange(0, CLASSES)) >= count - unfilled).to(tl.int32)
            )
            above = _in_earlier_programs(surveys, cut + 1, first_program, BLOCK)
            level = _in_earlier_programs(surveys, cut, first_program, BLOCK) - above
            level += unfilled + tl.load(_row(tally, table) + cut)
            above += unfilled
            for step in range(first, last, BLOCK):
                slot, node, age = _ages(sections, books, nodes, table, step + tl.arange(0, BLOCK), last)
                # One scan counts both kinds.
                earlier, total = _ranks(tl.where(age > cut, 1 << 16, tl.where(age == cut, 1, 0)))
                turn = tl.where(age > cut, above + (earlier >> 16), level + (earlier & 0xFFFF))
                evicted = (age >= cut) & (turn < count)
                target = moves + (first_move + turn).to(tl.int64) * MOVE_FIELDS
                tl.store(target + SLOT, slot, evicted)
                tl.store(target + OLD_ID, tl.load(nodes + 2 * node, evicted, 0), evicted)
                tl.store(_halves(nodes, node) + 1, EVICTED, evicted)
                above, level = above + (total >> 16), level + (total & 0xFFFF)
            if tl.program_id(0) == first_program:
                tl.store(_row(tally, table) + WINDOW, size)


@triton.jit
def move_at(moves, index, live):
    """The table, the slot, the new id and the old one."""
    move = moves + index.to(tl.int64) * MOVE_FIELDS
    table, slot = tl.load(move + TABLE, live, 0), tl.load(move + SLOT, live, 0)
    return table, slot, tl.load(move + NEW_ID, live, 0), tl.load(move + OLD_ID, live, -1)


@triton.jit
def unlink_kernel(
    sections, books, heads, nodes, counts, tally, moves,
    TABLES: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each evicted id bridges every gap in its chain. Those that share a chain write the same links."""
    count = tl.load(tally + MOVED)
    for step in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        index = step + tl.arange(0, BLOCK)
        table, slot, _new, old = move_at(moves, index, index < count)
        first_node = section(sections, table, FIRST_NODE)
        if counts is not None:
            tl.store(counts + first_node + slot, 0, index < count)
        evicted = tl.load(_halves(nodes, first_node + slot) + 1, index < count, 0) == EVICTED
        link = _head(sections, heads, table, old)
        at, in_gap = tl.load(link, evicted, -1), tl.zeros([BLOCK], tl.int1)
        while tl.max(at) >= 0:
            halves = tl.load(nodes + 2 * (first_node + at) + 1, at >= 0, 0)
            stays = (at >= 0) & ((halves >> 32) != EVICTED)
            tl.store(link, at, stays & in_gap)
            in_gap = tl.where(at >= 0, ~stays, in_gap)
            link = tl.where(stays, _halves(nodes, first_node + at), link)
            at = tl.where(at >= 0, halves.to(tl.int32), -1)
        tl.store(link, -1, in_gap)

    if tl.program_id(0) == tl.num_programs(0) - 1:
        tables = tl.arange(0, LANES)
        own, listed = tl.minimum(tables, TABLES - 1), tables < TABLES
        book, granted = books + own * BOOK_FIELDS, tl.load(_row(tally, own) + GRANTED)
        filled, hand, clock = tl.load(book + FILLED), tl.load(book + HAND), tl.load(book + CLOCK)
        admissions, evictions = tl.load(book + ADMISSIONS), tl.load(book + EVICTIONS)
        unfilled = tl.minimum(section(sections, own, SLOTS) - filled, granted)
        tl.debug_barrier()
        tl.store(book + FILLED, filled + unfilled, listed)
        tl.store(book + HAND, (hand + tl.load(_row(tally, own) + WINDOW)) % tl.maximum(filled, 1), listed)
        tl.store(book + CLOCK, clock + 1, listed)
        tl.store(book + ADMISSIONS, admissions + granted, listed)
        tl.store(book + EVICTIONS, evictions + granted - unfilled, listed)


@triton.jit
def link_kernel(
    sections,
    books,
    heads,
    nodes,
    own_counts,
    rows,
    bounds,
    tally,
    moves,
    counters,
    counts,
    TABLES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Also gives the new ids their rows, and keeps the counts."""
    table, start, end, _first_program, position = _block_within(bounds, TABLES, LANES, BLOCK)
    if (start < end) & (section(sections, table, SLOTS) > 0):
        row = tl.load(rows + position, position < end, 0)
        new, first_row = row < -1, section(sections, table, FIRST_ROW)
        number = -1 - tl.load(_row(tally, TABLES) + 2 * start - 2 - row, new, 0)
        placed = number >= 0
        slot = tl.load(moves + number.to(tl.int64) * MOVE_FIELDS + SLOT, placed, 0)
        row = tl.where(new, tl.where(placed, first_row + slot, tl.minimum(first_row, 1) - 1), row)
        tl.debug_barrier()
        tl.store(rows + position, row, new)
        if own_counts is not None:
            node = section(sections, table, FIRST_NODE) + row - first_row
            tl.atomic_add(own_counts + node, 1, row >= first_row, sem="relaxed")
        if counters is not None:
            counter = tl.load(
                counters + position, (position < end) & (section(sections, table, ADMIT_AFTER) > 1), 0
            )
            tl.store(counts + counter - 1, 0, (counter > 0) & placed)
            # A call that is refused has not occurred.
            tl.atomic_add(
                counts + counter - 1, -1, (counter > 0) & (tl.load(tally + REFUSED) != 0), sem="relaxed"
            )

    # Every move has a position of its own, so there are enough programs.
    count = tl.load(tally + MOVED)
    if tl.program_id(0) * BLOCK < count:
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        owner, taken, id, _old = move_at(moves, index, index < count)
        following = tl.atomic_xchg(
            _head(sections, heads, owner, id), taken.to(tl.int32), index < count, sem="relaxed"
        )
        at = nodes + 2 * (section(sections, owner, FIRST_NODE) + taken)
        stamp = tl.load(books + owner * BOOK_FIELDS + CLOCK) & STAMP_MASK
        stamp |= section(sections, owner, FIRST_MARK)
        tl.store(at, id, index < count)
        tl.store(at + 1, (stamp << 32) | following.to(tl.uint32).to(tl.int64), index < count)


@cache
def _launcher(kernel, tile: tuple[int, int], tables: int, _: Forms) -> Launcher:
    return Launcher(kernel, tile[1], TABLES=tables, LANES=1 << (tables - 1).bit_length(), BLOCK=tile[0])


def _run(kernel, tile: tuple[int, int], form: Forms, num_ids: int, tensors: tuple, *numbers: int) -> None:
    """`form` has the device, and tells apart all types of the `tensors` that can vary."""
    tables = tensors[0].shape[0]
    _launcher(kernel, tile, tables, form).launch(num_ids // tile[0] + tables, tensors, *numbers)


def _find(entries: Entries, ids: Ids, dtype: torch.dtype, form: Forms, *options: Tensor | None) -> Found:
    values, offsets, firsts, stride = ids
    bounds = entries.heads.new_empty(entries.sections.shape[0] + 1)
    found, count = Found(torch.empty_like(values, dtype=dtype), bounds), values.shape[0]
    tensors = (*entries[:4], values, offsets, firsts, *options, *found)
    _run(find_kernel, FIND_TILE, form, count, tensors, stride, count)
    return found


def find(entries: Entries, ids: Ids, dtype: torch.dtype) -> Found:
    return _find(entries, ids, dtype, (ids.values.device, dtype, *forms(*ids[:3])), None, None, None, None)


def place(
    entries: Entries,
    ids: Ids,
    dtype: torch.dtype,
    held: Sequence[Found],
    answer: Answer,
    known: Tensor | None = None,
    gate: Gate | None = None,
) -> tuple[Found, Moves]:
    sections, books, heads, nodes, own_counts = entries
    count, tables, device = ids.values.shape[0], sections.shape[0], sections.device
    counters, counts = gate or (None, None)
    form = (device, dtype, *forms(*ids[:3], own_counts, known, counters, answer.flag, answer.mailbox))
    tally = heads.new_zeros(HEADER.value + tables * TALLY_FIELDS.value + 2 * count)
    surveys = heads.new_empty((CLASSES.value + 1) * (count // PAIR_TILE[0] + tables))
    moves = nodes.new_empty((max(min(count, nodes.shape[0]), 1), MOVE_FIELDS.value))
    for rows, bounds in held:
        _run(
            hold_kernel,
            LINK_TILE,
            (device, rows.dtype),
            len(rows),
            (sections, books, nodes, rows, bounds, tally),
        )
    found = _find(entries, ids, dtype, form, known, counters, counts, tally)
    _run(survey_kernel, PAIR_TILE, form, count, (sections, books, nodes, *found, tally, surveys))
    paired = (sections, books, nodes, ids.values, *found, tally, surveys, moves, *answer[:2])
    _run(pair_kernel, PAIR_TILE, form, count, paired, *answer[2:])
    _run(unlink_kernel, UNLINK_TILE, form, min(count // 4, MOST_UNLINKED), (*entries, tally, moves))
    _run(link_kernel, LINK_TILE, form, count, (*entries, *found, tally, moves, counters, counts))
    return found, Moves(moves, tally)
