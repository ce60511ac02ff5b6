"""Reading a hash map from any kernel: its fields, buckets and chains. `arguments.py` has the layout."""

import os

import triton
import triton.language as tl

from ..common.rounding import mix
from . import arguments as e

SECTION_FIELDS, COUNTER_FIELDS = tl.constexpr(len(e.Section._fields)), tl.constexpr(len(e.Counters._fields))
SLOTS, FIRST_NODE, FIRST_ROW, LIMIT, HAS_PADDING, PADDING, ADMIT_AFTER, FIRST_FLAG = map(
    tl.constexpr, range(8)
)
FILLED, CURSOR, CLOCK, ADMISSIONS, EVICTIONS = map(tl.constexpr, range(5))
BUCKETS, STEP_MASK = tl.constexpr(e.BUCKETS_PER_SLOT), tl.constexpr(e.STEP_MASK)
PROBATION, RECENT = tl.constexpr(e.PROBATION), tl.constexpr(e.RECENT)
EVICTED = tl.constexpr(-1)  # as a last-used step
INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
# One thread's walk. A loop of Triton's runs until the whole program is done, and loads a node in two parts.
_WALK = tl.constexpr("""{
    .reg .pred p; .reg .b64 node, held, halves; .reg .b32 slot, link, last_used;
    mov.b32 slot, $1; mov.b32 last_used, 0;
NEXT:
    setp.lt.s32 p, slot, 0; @p bra DONE;
    mad.wide.s32 node, slot, 16, $2;
    ld.global.v2.b64 {held, halves}, [node];
    mov.b64 {link, last_used}, halves;
    setp.ne.b64 p, held, $3; @p mov.b32 slot, link; @p bra NEXT;
DONE:
    mov.b64 $0, {slot, last_used};
}""")


@triton.jit
def section(sections, table, FIELD: tl.constexpr):
    return tl.load(sections + table * SECTION_FIELDS + FIELD)


@triton.jit
def counter(counters, table, FIELD: tl.constexpr):
    return tl.load(counters + table * COUNTER_FIELDS + FIELD).to(tl.int32)


@triton.jit
def now_of(counters, table):
    return ((tl.load(counters + table * COUNTER_FIELDS + CLOCK) + 1) & STEP_MASK).to(tl.int32)


@triton.jit
def hash_of(id):
    return mix(mix((id >> 32).to(tl.uint32)) ^ id.to(tl.uint32))


@triton.jit
def bucket_of(id, count):
    """Where `id` falls among `count` places."""
    return (((hash_of(id) >> 1).to(tl.int64) * count) >> 31).to(tl.int32)


@triton.jit
def head_of(sections, heads, table, id):
    return (
        heads
        + BUCKETS * section(sections, table, FIRST_NODE)
        + bucket_of(id, BUCKETS * section(sections, table, SLOTS))
    )


@triton.jit
def halves_of(nodes, node):
    """A node's link. Its last-used step follows."""
    return (nodes + 2 * node + 1).to(tl.pointer_type(tl.int32))


@triton.jit
def walk(sections, heads, nodes, table, id, wanted, PER_THREAD: tl.constexpr = False):
    """The slot of each `id`, or -1, and its last-used step.

    `PER_THREAD` is faster, but Triton 3.6 fails to compile it where the slots then index rows of a matrix.
    """
    table_nodes = nodes + 2 * section(sections, table, FIRST_NODE)
    at = tl.load(head_of(sections, heads, table, id), wanted, -1)
    if INTERPRETED or not PER_THREAD:
        slot, last_used = tl.full(at.shape, -1, tl.int32), tl.zeros_like(at)
        while tl.max(at) >= 0:
            node = table_nodes + 2 * at.to(tl.int64)
            hit = (at >= 0) & (tl.load(node, at >= 0, 0) == id)
            halves = tl.load(node + 1, at >= 0, -1)
            slot, last_used = tl.where(hit, at, slot), tl.where(hit, (halves >> 32).to(tl.int32), last_used)
            at = tl.where(hit, -1, halves.to(tl.int32))
    else:
        both = tl.inline_asm_elementwise(
            _WALK, "=l,r,l,l", [at, table_nodes.to(tl.int64), id], tl.int64, False, 1
        )
        slot, last_used = both.to(tl.int32), (both >> 32).to(tl.int32)
    return slot, last_used
