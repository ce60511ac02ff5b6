"""The tensors of the hash map that gives ids slots. Importing this needs no Triton.

Each table has its own buckets and chains, whose nodes are the slots themselves. So a table fills to
its last slot, any int64 can be an id, and an evicted id leaves no tombstone. A node is 16 bytes: the id, the
next slot of its chain or -1, and the step at which it was last used.
"""

from typing import NamedTuple

from torch import Tensor

BUCKETS_PER_SLOT = 2
# The set that finds a call's distinct new ids has two entries for each id, numbered in 31 bits.
MOST_PLACED = 2**30 - 2**16
STEP_MASK = 2**30 - 1
# Slots are evicted by the class of their age: 0 for those in use, then one for each age up to 7 calls, then
# four for each doubling.
AGE_CLASSES = 64
# Most rows that a cache fetches are not wanted again. Until its id comes back, a slot has this bit in its
# last-used step, and counts as so many classes older. Neither applies within `RECENT` calls, which a prefetch
# spans. On skewed ids this saves about an eighth of the fetches; where hot ids change fast, it adds a tenth.
PROBATION, PROBATION_CLASSES, RECENT = 2**30, 12, 4
# A call that evicts `n` slots takes the oldest in a window of this many times `n`, and at least this many.
WINDOW_FACTOR, LEAST_WINDOW = 8, 4096
# A first value is one of this many, chosen by the id anew for each group of this many columns.
FIRST_VALUES, COLUMN_GROUP = 256, 4


class Section(NamedTuple):
    """One table's part of a hash map."""

    slots: int  # 0 if its ids pass through as they are
    first_node: int = 0
    first_row: int = 0  # the result for slot 0. An id with no slot gives 0, or -1 if this is 0
    limit: int = 0  # ids outside `[0, limit)` get no slot; 0 for no limit
    has_padding: int = 0
    padding: int = 0  # gets no slot, and gives `first_row - 1`
    admit_after: int = 1
    first_flag: int = 0  # `PROBATION`, if new ids start so


class Counters(NamedTuple):
    """What a hash map keeps of each table. Slots fill from the first on, and are never emptied."""

    filled: int
    cursor: int  # where the next window starts
    clock: int  # calls so far
    admissions: int
    evictions: int


class MapTensors(NamedTuple):
    sections: Tensor  # int64 [tables, fields]
    counters: Tensor  # int64 [tables, fields]
    heads: Tensor  # int32 [buckets]
    nodes: Tensor  # int64 [slots, 2]
    counts: Tensor | None  # int32 [slots]: how often the id has occurred since it got its slot


class Ids(NamedTuple):
    """Table `t` has the `values` from `offsets[firsts[t] * stride]` to where those of the next begin."""

    values: Tensor
    offsets: Tensor
    firsts: Tensor | None = None  # None for 0, 1, 2 and so on
    stride: int = 1


class Admission(NamedTuple):
    """Admits an id of a table with `admit_after` once `counts[counters[position] - 1]` has reached that."""

    count_rows: Tensor
    counts: Tensor


class Overflow(NamedTuple):
    """What a call does if not all of its ids fit.

    With the `flag` and `mailbox` of a `FaultChannel`, it places none and reports that. Otherwise it places
    the first ones, and writes `sender` into any `mailbox` if those were all.
    """

    flag: Tensor | None = None
    mailbox: Tensor | None = None
    sender: int = 0
    is_cache: int = 0  # for the report


class Found(NamedTuple):
    rows: Tensor  # for each id, `first_row` plus its slot
    bounds: Tensor  # int32 [tables + 1]: where each table's ids begin


class Moves(NamedTuple):
    """The slots that one call has given to new ids."""

    records: Tensor  # int64 [room, 4]: the table, the slot, the new id, and the old one or -1
    total: Tensor  # int32; its first element is their number


class RowStore(NamedTuple):
    """A table's weights, or one kind of its optimizer's state, as moves see it. It may be a shard."""

    rows: Tensor
    cached: Tensor | None = None
    # The rest is for renewing.
    section: int = -1  # in the cache's hash map
    first_row: int = 0  # as a slot, so less the rows that no id owns
    row_step: int = 1
    first_column: int = 0
    first_values: Tensor | None = None  # [FIRST_VALUES, columns of the whole table]
