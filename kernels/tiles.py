"""Tile sizes, by rules fitted on an H100. Autotuning would run an in-place update more than once.

Small programs win throughout: mostly one warp, holding a few hundred values.
"""

from functools import cache
from typing import NamedTuple

# Caps on the programs that share a list whose length only the device knows.
MOST_PROGRAMS = 8448
MOST_LONG_PROGRAMS = 8192


class Tile(NamedTuple):
    rows: int
    width: int
    unroll: int
    warps: int


class Reduction(NamedTuple):
    short: Tile  # its rows are runs
    long: Tile  # its rows are ids of one run
    longest_short: int
    window: int  # hot runs are split across programs at multiples of this many sorted ids
    fold: int  # how many window sums of one run an extra launch adds up; 0 for no such launch


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _tile(width: int, per_warp: int, *, warps: int = 1, unroll: int = 1, most_rows: int = 32) -> Tile:
    rows = min(max(per_warp * warps // width, 1), most_rows)
    return Tile(rows, width, unroll, min(max(warps, width // 512), 16))


def _slice_width(dims: tuple[int, ...]) -> int:
    """The width that wastes the least, counting each slice's pass over the ids as 32 columns."""

    def cost(width: int) -> int:
        return sum(-(-dim // width) * (width + 32) for dim in dims)

    return min((1 << shift for shift in range(9)), key=cost)


def for_pooling(dims: tuple[int, ...], num_ids: int, num_bags: int) -> Tile:
    return _for_pooling(dims, num_ids <= num_bags)


@cache
def _for_pooling(dims: tuple[int, ...], one_id_bags: bool) -> Tile:
    width = _slice_width(dims)
    if one_id_bags:
        return _tile(width, 512)
    # A tile runs as long as its longest bag, so it holds few.
    return _tile(width, 256, unroll=3) if width >= 128 else _tile(width, 128, unroll=4)


def for_reduction(dim: int, num_ids: int) -> Reduction:
    return _for_reduction(power_of_two(dim), num_ids > 1 << 19)


@cache
def _for_reduction(width: int, many_ids: bool) -> Reduction:
    """With few ids the longest chain of loads sets the time; with many, the number of long runs."""
    short = _tile(width, 256)
    long = _tile(width, 256, warps=4, unroll=4, most_rows=64)
    return Reduction(short, long, 16, 128, 64) if many_ids else Reduction(short, long, 8, 64, 0)


def for_each_id(dim: int) -> Tile:
    return _tile(min(power_of_two(dim), 256), 256, warps=4, most_rows=64)


def share_a_launch(widest: int, dim: int) -> bool:
    """Whether padding rows of `dim` to the widest costs less than reducing them in launches of their own."""
    return power_of_two(widest) <= max(4 * power_of_two(dim), 64)


def atomics_are_faster(dim: int, num_ids: int) -> bool:
    """Sorting has a high fixed cost; atomic adds cost more per value, and queue up on hot rows."""
    return num_ids * max(dim, 16) <= 1 << 23
