"""What the launches of one call share: its counts, its list of moves, and which ids each program takes.

`workspace` starts as zeros. It holds a header, a row for each table, and the set of new ids, which has two
entries for each id.
"""

import triton
import triton.language as tl

from . import arguments as e

MOVE_FIELDS = tl.constexpr(4)
TABLE, SLOT, NEW_ID, OLD_ID = map(tl.constexpr, range(4))
HEADER, MOVED, REFUSED = tl.constexpr(8), tl.constexpr(0), tl.constexpr(1)
CLASSES = tl.constexpr(e.AGE_CLASSES)
# A table's row counts the surveyed slots above each class of age, and then has these.
UNUSED = tl.constexpr(0)
NEEDED, HELD, GRANTED, WINDOW = map(tl.constexpr, range(e.AGE_CLASSES, e.AGE_CLASSES + 4))
ROW_FIELDS = tl.constexpr(e.AGE_CLASSES + 8)


@triton.jit
def row_of(workspace, table):
    return workspace + HEADER + table * ROW_FIELDS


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
