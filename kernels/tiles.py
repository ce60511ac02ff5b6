"""Tile sizes, by rules fitted on an H100. Autotuning would run an in-place update more than once."""

from functools import cache
from typing import NamedTuple

INTERLEAVE = True
# A run of one id is short up to this length, and then shares a program with other runs.
LONGEST_SHORT_RUN = 8
# Long runs are split across programs at multiples of this many sorted ids.
WINDOW = 128
MOST_PROGRAMS = 132 * 128
MOST_LONG_PROGRAMS = 132 * 32


class Tile(NamedTuple):
    rows: int
    width: int
    unroll: int
    warps: int


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@cache
def _slice_width(dims: tuple[int, ...]) -> int:
    """The width that wastes the least, counting each slice's pass over the ids as 32 columns."""

    def cost(width: int) -> int:
        return sum(-(-dim // width) * (width + 32) for dim in dims)

    return min((1 << shift for shift in range(9)), key=cost)


def _tile(width: int, values: int, *, most_rows: int, unroll: int = 1, warps: int = 1) -> Tile:
    rows = min(max(values // width, 1), most_rows)
    return Tile(rows, width, unroll, min(max(warps, width // 512), 16))


def for_pooling(dims: tuple[int, ...], num_ids: int, num_bags: int) -> Tile:
    if num_ids <= num_bags:
        return _tile(_slice_width(dims), 512, most_rows=32)
    return _tile(_slice_width(dims), 256, most_rows=32, unroll=4)


def for_short_runs(dim: int) -> Tile:
    return _tile(power_of_two(dim), 512, most_rows=32, unroll=1)


def for_long_runs(dim: int) -> Tile:
    return _tile(power_of_two(dim), 2048, most_rows=WINDOW, warps=4)


def for_windows(dim: int) -> Tile:
    return _tile(power_of_two(dim), 2048, most_rows=WINDOW, warps=4)


def for_each_id(dim: int) -> Tile:
    return _tile(min(power_of_two(dim), 256), 1024, most_rows=128, warps=4)


def share_a_launch(widest: int, dim: int) -> bool:
    """Whether padding rows of `dim` to the widest costs less than reducing them in launches of their own."""
    return power_of_two(widest) <= max(4 * power_of_two(dim), 64)


def atomics_are_faster(dim: int, num_ids: int) -> bool:
    """Sorting has a high fixed cost; atomic adds a higher cost per value, and queue up on hot rows."""
    return num_ids * max(dim, 16) <= 1 << 22
