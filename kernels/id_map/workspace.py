"""What the launches of one call share: its counts, its list of moves, and which ids each program takes.

`workspace` starts as zeros. It holds a header, a row for each table, and the set of new ids, which has two
entries for each id.
"""

import triton
import triton.language as tl

from . import arguments as e
from .chains import INTERPRETED, bucket_of

MOVE_FIELDS = tl.constexpr(4)
TABLE, SLOT, NEW_ID, OLD_ID = map(tl.constexpr, range(4))
HEADER, MOVED, REFUSED = tl.constexpr(8), tl.constexpr(0), tl.constexpr(1)
CLASSES = tl.constexpr(e.AGE_CLASSES)
# A table's row counts the surveyed slots above each class of age, and then has these.
UNUSED = tl.constexpr(0)
NEEDED, HELD, GRANTED, WINDOW = map(tl.constexpr, range(e.AGE_CLASSES, e.AGE_CLASSES + 4))
ROW_FIELDS = tl.constexpr(e.AGE_CLASSES + 8)
# One thread's part of `collect`, for ids of so many bytes and bits. Triton's own `atomic_cas` has no mask.
_COLLECT = """{
    .reg .pred p; .reg .b64 at, other; .reg .b32 entry, added, held;
    mov.b32 entry, $1; mov.b32 added, 0;
    setp.lt.s32 p, entry, 0; @p bra DONE;
NEXT:
    mad.wide.s32 at, entry, 4, $2;
    atom.relaxed.gpu.global.cas.b32 held, [at], 0, $3;
    setp.eq.s32 p, held, 0; @p mov.b32 added, 1; @p bra DONE;
    mad.wide.s32 other, held, -%d, $4;
    ld.global.s%d other, [other];
    setp.eq.b64 p, other, $5; @p bra SAME;
    add.s32 entry, entry, 1; setp.eq.s32 p, entry, $6; @p mov.b32 entry, 0; bra NEXT;
SAME:
    setp.gt.s32 p, $3, held; @p red.relaxed.gpu.global.max.s32 [at], $3;
DONE:
    mov.b64 $0, {entry, added};
}"""
_COLLECT_32, _COLLECT_64 = (tl.constexpr(_COLLECT % (size, 8 * size)) for size in (4, 8))


@triton.jit
def row_of(workspace, table):
    return workspace + HEADER + table * ROW_FIELDS


@triton.jit
def collect(ids, members, id, position, new, start, end):
    """Each `new` id's entry in the set, which comes to hold how far before `end` the id first occurs.

    Also returns the number of entries that were empty.
    """
    size, mine = 2 * (end - start), end - position
    entry, added = bucket_of(id, size), tl.zeros_like(position)
    if INTERPRETED:
        while tl.max(new.to(tl.int32)) > 0:
            held = tl.atomic_cas(members + entry, tl.zeros_like(mine), tl.where(new, mine, 0))
            taken = new & (held > 0)
            same = taken & (tl.load(ids + end - held, taken, 0) == id)
            tl.atomic_max(members + entry, mine, same)
            added += (new & ~taken).to(tl.int32)
            new = taken & ~same
            entry = tl.where(new, (entry + 1) % size, entry)
    else:
        code: tl.constexpr = _COLLECT_64 if ids.dtype.element_ty == tl.int64 else _COLLECT_32
        arguments = [tl.where(new, entry, -1), members.to(tl.int64), mine, (ids + end).to(tl.int64), id, size]
        both = tl.inline_asm_elementwise(code, "=l,r,l,r,l,l,r", arguments, tl.int64, False, 1)
        entry, added = both.to(tl.int32), (both >> 32).to(tl.int32)
    return entry, tl.sum(added)


@triton.jit
def find_block(starts, ends, BLOCK: tl.constexpr):
    """Each table's ids are cut into blocks, one for a program. Those left over have `start == end`.

    Returns the table, where its ids start and end, and its first program.
    """
    blocks = (ends - starts + BLOCK - 1) // BLOCK
    through = tl.cumsum(blocks, 0)
    is_here = (through - blocks <= tl.program_id(0)) & (tl.program_id(0) < through)
    return (
        tl.sum(tl.where(is_here, tl.arange(0, starts.shape[0]), 0)),
        tl.sum(tl.where(is_here, starts, 0)),
        tl.sum(tl.where(is_here, ends, 0)),
        tl.sum(tl.where(is_here, through - blocks, 0)),
    )


@triton.jit
def block_within(bounds, TABLES: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr):
    tables = tl.arange(0, LANES)
    starts, ends = (
        tl.load(bounds + tables, tables < TABLES, 0),
        tl.load(bounds + tables + 1, tables < TABLES, 0),
    )
    table, start, end, first_program = find_block(starts, ends, BLOCK)
    position = start + (tl.program_id(0) - first_program) * BLOCK + tl.arange(0, BLOCK)
    return table, start, end, first_program, position


@triton.jit
def move_at(moves, index, live):
    """The table, the slot, the new id and the old one."""
    move = moves + index.to(tl.int64) * MOVE_FIELDS
    table, slot = tl.load(move + TABLE, live, 0), tl.load(move + SLOT, live, 0)
    return table, slot, tl.load(move + NEW_ID, live, 0), tl.load(move + OLD_ID, live, -1)
