"""A stable radix sort of a trace's keys.

`torch.sort` orders all 32 bits in four passes and carries 64-bit positions. This one orders only the bits
that keys can have, nine to a pass, with 32-bit positions. One launch counts every digit. Then in each pass
a program ranks its tile of keys, learns from the tiles before it where each digit's keys go, and moves them.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import ptx, tiles
from .launch import Forms, Launcher, forms

BITS = tl.constexpr(9)
DIGITS = tl.constexpr(1 << BITS.value)  # and threads: each one keeps the counts of one digit
WARPS = tl.constexpr(DIGITS.value // 32)
GROUP = tl.constexpr(16)  # tiles whose counts are also published as one sum
# The time that a tile spends on the counts of earlier groups grows with their number.
MOST_KEYS = 1 << 24


@triton.jit
def _digit(key, shift):
    return (key >> shift) & (DIGITS - 1)


@triton.jit(do_not_specialize=["num_keys"])
def count_digits_kernel(keys, workspace, num_keys, PASSES: tl.constexpr, ITEMS: tl.constexpr):
    words, thread = ptx.shared_words(), tl.arange(0, DIGITS)
    tile_keys = ()  # type: tuple
    for item in tl.static_range(ITEMS):
        index = (tl.program_id(0) * ITEMS + item) * DIGITS + thread
        # What lies past the end counts as the highest digit, whose total places no other.
        tile_keys += (tl.load(keys + index, index < num_keys, -1),)
    for place in tl.static_range(PASSES):
        ptx.store(words, thread + place * DIGITS, thread * 0)
    tl.debug_barrier()
    for item in tl.static_range(ITEMS):
        for place in tl.static_range(PASSES):
            ptx.increment(words, _digit(tile_keys[item], place * BITS) + place * DIGITS)
    tl.debug_barrier()
    for place in tl.static_range(PASSES):
        count = ptx.load(words, thread + place * DIGITS)
        tl.atomic_add(workspace + thread + (1 + place) * DIGITS, count, count > 0, sem="relaxed")


@triton.jit
def _await_sum(rows, count):
    """The sum of up to GROUP `rows` of counts, once earlier programs have published them."""
    total, missing = tl.zeros([DIGITS], tl.int32), count > 0
    while missing:
        total, least = tl.zeros([DIGITS], tl.int32), tl.zeros([DIGITS], tl.int32)
        for row in tl.static_range(GROUP):
            published = tl.load(rows + row * DIGITS, row < count, 1, volatile=True) - 1
            total += published
            least = tl.minimum(least, published)
        missing = tl.min(least) < 0
    return total


@triton.jit
def _in_earlier_tiles(published_counts, tile, count):
    """How many keys of each digit the tiles before this one hold, given its own `count`.

    `published_counts` has a row for each tile and then for each group: one more than the count, or 0
    until that is known.
    """
    digits = published_counts + tl.arange(0, DIGITS)
    group, groups = tile // GROUP, digits + tl.num_programs(0) * DIGITS
    earlier = _await_sum(digits + group * GROUP * DIGITS, tile % GROUP)
    if tile % GROUP == GROUP - 1:
        tl.atomic_add(groups + group * DIGITS, earlier + count + 1, sem="relaxed")
    for first in range(0, group, GROUP):
        earlier += _await_sum(groups + first * DIGITS, group - first)
    return earlier


@triton.jit
def _reorder(words, values, ranks):
    """Put each value at its rank in the tile. Afterwards neighbouring threads hold neighbouring ranks."""
    tl.debug_barrier()
    for item in tl.static_range(len(values)):
        ptx.store(words, ranks[item], values[item])
    tl.debug_barrier()
    ordered = ()  # type: tuple
    for item in tl.static_range(len(values)):
        ordered += (ptx.load(words, tl.arange(0, DIGITS) + item * DIGITS),)
    return ordered


@triton.jit(do_not_specialize=["num_keys", "place", "passes"])
def sort_pass_kernel(
    keys,
    positions,  # None in the first pass
    moved_keys,
    moved_positions,
    workspace,  # rows: the tiles taken in each pass; each pass's totals; each pass's notices
    num_keys,
    place,
    passes,
    ITEMS: tl.constexpr,
):
    # The first words are each warp's counters and later the tile; the last are each digit's output offset.
    words, thread = ptx.shared_words(), tl.arange(0, DIGITS)
    OUTPUT_OFFSETS: tl.constexpr = WARPS * DIGITS
    tl.static_assert(ITEMS <= WARPS and OUTPUT_OFFSETS + DIGITS <= ptx.SHARED_WORDS)
    # Tiles are taken in the order in which programs start, so one only ever waits for those that have.
    tile, num_tiles, shift = (
        tl.atomic_add(workspace + place, 1, sem="relaxed"),
        tl.num_programs(0),
        place * BITS,
    )
    published_counts = workspace + (1 + passes + place * (num_tiles + num_tiles // GROUP)) * DIGITS
    counters = thread // 32 * DIGITS
    # A warp takes a stretch of the tile 32 keys at a time, so equal digits keep their order.
    first = tile * (ITEMS * DIGITS) + thread // 32 * (32 * ITEMS) + thread % 32
    tile_keys = ()  # type: tuple
    for item in tl.static_range(ITEMS):
        tile_keys += (tl.load(keys + first + 32 * item, first + 32 * item < num_keys, -1),)
    total = tl.load(workspace + thread + (1 + place) * DIGITS)
    for warp in tl.static_range(WARPS):
        ptx.store(words, thread + warp * DIGITS, thread * 0)
    tl.debug_barrier()

    in_warp = ()  # type: tuple
    for item in tl.static_range(ITEMS):
        digit, peers = _digit(tile_keys[item], shift), tl.full([DIGITS], -1, tl.int32)
        for bit in tl.static_range(BITS):
            peers &= ptx.lanes_agreeing(digit & (1 << bit))
        in_warp += (ptx.take_turns(words, counters + digit, peers),)
    tl.debug_barrier()

    count = tl.zeros([DIGITS], tl.int32)
    for warp in tl.static_range(WARPS):
        count += ptx.load(words, thread + warp * DIGITS)
    tl.atomic_add(published_counts + tile * DIGITS + thread, count + 1, sem="relaxed")
    start = tl.cumsum(count, 0) - count
    output_offset = tl.cumsum(total, 0) - total - start
    for warp in tl.static_range(WARPS):
        in_this_warp = ptx.load(words, thread + warp * DIGITS)
        ptx.store(words, thread + warp * DIGITS, start)
        start += in_this_warp
    tl.debug_barrier()

    ranks = ()  # type: tuple
    for item in tl.static_range(ITEMS):
        ranks += (in_warp[item] + ptx.load(words, counters + _digit(tile_keys[item], shift)),)
    origins = ()  # type: tuple
    for item in tl.static_range(ITEMS):
        index = first + 32 * item
        origins += (index if positions is None else tl.load(positions + index, index < num_keys, 0),)
    tile_keys = _reorder(words, tile_keys, ranks)
    ptx.store(
        words, thread + OUTPUT_OFFSETS, output_offset + _in_earlier_tiles(published_counts, tile, count)
    )
    origins = _reorder(words, origins, ranks)
    for item in tl.static_range(ITEMS):
        rank = thread + item * DIGITS
        target = rank + ptx.load(words, _digit(tile_keys[item], shift) + OUTPUT_OFFSETS)
        live = rank < num_keys - tile * (ITEMS * DIGITS)
        tl.store(moved_keys + target, tile_keys[item], live)
        tl.store(moved_positions + target, origins[item], live)


def can_sort(keys: Tensor) -> bool:
    on_nvidia = keys.is_cuda and torch.version.hip is None
    return on_nvidia and keys.dtype == torch.int32 and 0 < keys.shape[0] <= MOST_KEYS and keys.is_contiguous()


def radix_sort(keys: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """The `keys`, none negative or above `largest`, in order, and the position each came from."""
    num_keys = keys.shape[0]
    items = tiles.keys_per_thread(num_keys)
    counter, passes = _launchers(largest.bit_length(), items, keys.device, forms(keys))
    num_tiles = -(-num_keys // (items * DIGITS.value))
    workspace = keys.new_zeros((1 + len(passes) * (1 + num_tiles + num_tiles // GROUP.value)) * DIGITS.value)
    counter.launch(num_tiles, (keys, workspace), num_keys)
    buffers = [(torch.empty_like(keys), torch.empty_like(keys)) for _ in passes[:2]]
    source: tuple[Tensor, Tensor | None] = (keys, None)
    for place, one_pass in enumerate(passes):
        target = buffers[place % 2]
        one_pass.launch(num_tiles, (*source, *target, workspace), num_keys, place, len(passes))
        source = target
    return target


@cache
def _launchers(bits: int, items: int, *_: torch.device | Forms) -> tuple[Launcher, list[Launcher]]:
    passes = [Launcher(sort_pass_kernel, WARPS.value, ITEMS=items) for _ in range(0, bits or 1, BITS.value)]
    return Launcher(count_digits_kernel, WARPS.value, PASSES=len(passes), ITEMS=items), passes
