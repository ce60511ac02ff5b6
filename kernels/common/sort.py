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
FIRST_GROUPS = tl.constexpr(8)  # whose counts are read together with those of a tile's own group
# The time that a tile spends on the counts of earlier groups grows with their number.
MOST_KEYS = 1 << 24
# Above a published count lies the number of tiles that it covers, which tells when it is complete.
COUNT_BITS = tl.constexpr(22)
ONE_TILE = tl.constexpr(1 << COUNT_BITS.value)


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
        tl.atomic_add(workspace + thread + place * DIGITS, count, count > 0, sem="relaxed")


@triton.jit
def _publish(published, tile, count):
    """`published` has a row for each tile, and then one for each group."""
    digits = published + tl.arange(0, DIGITS)
    tl.atomic_add(digits + tile * DIGITS, count + ONE_TILE, sem="relaxed")
    tl.atomic_add(digits + (tl.num_programs(0) + tile // GROUP) * DIGITS, count + ONE_TILE, sem="relaxed")


@triton.jit
def _await_sum(tiles, num_tiles, groups, num_groups, TILES: tl.constexpr, GROUPS: tl.constexpr):
    """The sum of the counts of up to `TILES` tiles and `GROUPS` groups, once all have been published."""
    total, missing = tl.zeros([DIGITS], tl.int32), True
    expected = tl.minimum(num_tiles, TILES) + tl.minimum(num_groups, GROUPS) * GROUP
    while missing:
        total = tl.zeros([DIGITS], tl.int32)
        for row in tl.static_range(TILES):
            total += tl.load(tiles + row * DIGITS, row < num_tiles, 0, volatile=True)
        for row in tl.static_range(GROUPS):
            total += tl.load(groups + row * DIGITS, row < num_groups, 0, volatile=True)
        missing = tl.min(total >> COUNT_BITS) < expected
    return total & (ONE_TILE - 1)


@triton.jit
def _in_earlier_tiles(published, tile):
    """How many keys of each digit the tiles before this one hold.

    A GPU starts programs in order, as CUB's scans also assume, so this only waits for those that run.
    """
    digits = published + tl.arange(0, DIGITS)
    group, groups = tile // GROUP, digits + tl.num_programs(0) * DIGITS
    earlier = _await_sum(
        digits + group * GROUP * DIGITS, tile % GROUP, groups, group, GROUP - 1, FIRST_GROUPS
    )
    for first in range(FIRST_GROUPS, group, GROUP):
        earlier += _await_sum(digits, 0, groups + first * DIGITS, group - first, 0, GROUP)
    return earlier


@triton.jit
def _rank_in_warp(words, tile_keys, shift, ready):
    """For each key, how many of its warp's earlier keys have its digit, above where that digit is counted.

    Two warps share a row of words, and each counts in one half of them.
    """
    thread = tl.arange(0, DIGITS)
    counters = thread // 64 * (4 * DIGITS) + thread // 32 % 2 * 2
    turns = (ready, ready)
    for item in tl.static_range(len(tile_keys)):
        # This adds 0. Without it the assembler would take all votes first, and run out of registers.
        digit = _digit(tile_keys[item], shift + (turns[item].to(tl.uint32) >> 31).to(tl.int32))
        counter = counters + 4 * digit
        turns += (ptx.join(counter, ptx.take_turns(words, counter, ptx.lanes_agreeing(digit))),)
    return turns[2:]


@triton.jit(do_not_specialize=["num_keys", "place", "passes"])
def sort_pass_kernel(
    keys,
    positions,  # None in the first pass
    moved_keys,
    moved_positions,
    workspace,  # rows: each pass's totals; each pass's published counts
    num_keys,
    place,
    passes,
    ITEMS: tl.constexpr,
):
    # The first words are each warp's counters and later the tile; the last are each digit's output offset.
    words, thread = ptx.shared_words(), tl.arange(0, DIGITS)
    OUTPUT_OFFSETS: tl.constexpr = ptx.SHARED_WORDS - DIGITS
    tl.static_assert(ITEMS * DIGITS <= OUTPUT_OFFSETS and (GROUP + 1) * GROUP * ITEMS * DIGITS < ONE_TILE)
    tile, num_tiles, shift = tl.program_id(0), tl.num_programs(0), place * BITS
    published = workspace + (passes + place * (num_tiles + tl.cdiv(num_tiles, GROUP))) * DIGITS
    # A warp takes a stretch of the tile 32 keys at a time, so equal digits keep their order.
    first = tile * (ITEMS * DIGITS) + thread // 32 * (32 * ITEMS) + thread % 32
    tile_keys, left = (), num_keys - first  # type: tuple, tl.tensor
    for item in tl.static_range(ITEMS):
        tile_keys += (tl.load(keys + first + 32 * item, 32 * item < left, -1),)
    total = tl.load(workspace + thread + place * DIGITS)
    for pair in tl.static_range(WARPS // 2):
        ptx.store(words, thread + pair * DIGITS, thread * 0)
    output_offset = tl.cumsum(total, 0) - total
    tl.debug_barrier()
    turns = _rank_in_warp(words, tile_keys, shift, output_offset)
    tl.debug_barrier()

    pairs, count = (), tl.zeros([DIGITS], tl.int32)  # type: tuple, tl.tensor
    for pair in tl.static_range(WARPS // 2):
        pairs += (ptx.load(words, thread + pair * DIGITS),)
        count += pairs[pair]
    count = (count & 0xFFFF) + (count >> 16)
    _publish(published, tile, count)
    start = tl.cumsum(count, 0) - count
    output_offset -= start
    for pair in tl.static_range(WARPS // 2):
        second = start + (pairs[pair] & 0xFFFF)
        ptx.store(words, thread + pair * DIGITS, start + (second << 16))
        start = second + (pairs[pair] >> 16)
    tl.debug_barrier()
    ranks = ()  # type: tuple
    for item in tl.static_range(ITEMS):
        ranks += ((turns[item] >> 16) + ptx.load_half(words, turns[item] & 0xFFFF),)
    tl.debug_barrier()

    # Keys and then positions go to their ranks, after which neighbouring threads write neighbouring places.
    joined = ()  # type: tuple
    for item in tl.static_range(ITEMS):
        ptx.store(words, ranks[item], tile_keys[item])
        if item % 2 == 0:
            joined += (ptx.join(ranks[item], ranks[min(item + 1, ITEMS - 1)]),)
    origins = ()  # type: tuple
    for item in tl.static_range(ITEMS):
        at = 32 * item
        origins += (first + at if positions is None else tl.load(positions + first + at, at < left, 0),)
    tl.debug_barrier()
    tile_keys = ()
    for item in tl.static_range(ITEMS):
        tile_keys += (ptx.load(words, thread + item * DIGITS),)
    tl.debug_barrier()
    for item in tl.static_range(ITEMS):
        ptx.store(words, (joined[item // 2] >> 16 * (item % 2)) & 0xFFFF, origins[item])
    ptx.store(words, thread + OUTPUT_OFFSETS, output_offset + _in_earlier_tiles(published, tile))
    tl.debug_barrier()
    left = num_keys - tile * (ITEMS * DIGITS) - thread
    for item in tl.static_range(ITEMS):
        target = thread + item * DIGITS + ptx.load(words, _digit(tile_keys[item], shift) + OUTPUT_OFFSETS)
        tl.store(moved_keys + target, tile_keys[item], item * DIGITS < left)
        tl.store(moved_positions + target, ptx.load(words, thread + item * DIGITS), item * DIGITS < left)


def can_sort(keys: Tensor) -> bool:
    on_nvidia = keys.is_cuda and torch.version.hip is None
    return on_nvidia and keys.dtype == torch.int32 and 0 < keys.shape[0] <= MOST_KEYS and keys.is_contiguous()


def radix_sort(keys: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """The `keys`, none negative or above `largest`, in order, and the position each came from."""
    num_keys = keys.shape[0]
    items = tiles.keys_per_thread(num_keys)
    counter, passes = _launchers(largest.bit_length(), items, keys.device, forms(keys))
    num_tiles = -(-num_keys // (items * DIGITS.value))
    workspace = keys.new_zeros(len(passes) * (1 + num_tiles + -(-num_tiles // GROUP.value)) * DIGITS.value)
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
    passes = [
        Launcher(sort_pass_kernel, WARPS.value, tiles.SORT_REGISTERS, ITEMS=items)
        for _ in range(0, bits or 1, BITS.value)
    ]
    return Launcher(count_digits_kernel, WARPS.value, PASSES=len(passes), ITEMS=items), passes
