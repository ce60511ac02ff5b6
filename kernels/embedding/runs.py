"""The runs of equal keys in a sorted trace, and their sums, as a warp sees them: 32 ids, one in each lane.

A run is one row's share of the gradient, and belongs to the window of ids in which it starts. Only a hot
run, which reaches into a third chunk of ids, is cut into a piece per chunk, so that many programs share it.

`addends` is the tuple (gradient, row_stride, order, bags, scales, winners). A `window` has, for each lane,
the position of its id, where the id's gradient starts in units of the alignment, and its scale.
"""

import triton
import triton.language as tl

from ..common.geometry import COLUMN, EVERY_ID, field
from ..common.rows import spread, sum_of_rows, thread_columns, thread_row

WINDOW = tl.constexpr(32)


@triton.jit
def key_at(keys, index, num_ids):
    """-1 outside the trace."""
    return tl.load(keys + index, tl.cast(index, tl.uint32) < tl.cast(num_ids, tl.uint32), -1)


@triton.jit
def lanes_with(flag):
    """A bit for each lane whose `flag` is set."""
    return tl.sum(flag.to(tl.int32) << tl.arange(0, WINDOW))


@triton.jit
def lowest_lane(lanes):
    """The place of the lowest bit that is set, read from its exponent as a float."""
    return (((lanes & -lanes).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127


@triton.jit
def find_runs(keys, first, num_ids, CHUNK: tl.constexpr):
    """For each id of the window at `first`, its key and the run or piece that starts there.

    That is its length within the window, or 0 if none starts; whether it goes on into the next window;
    and whether it is the first or a later piece of a hot run.
    """
    lane = tl.arange(0, WINDOW)
    index, chunk_start = first + lane, first // CHUNK * CHUNK
    key = key_at(keys, index, num_ids)
    starts = key != key_at(keys, index - 1, num_ids)
    goes_on = key == key_at(keys, first + WINDOW, num_ids)
    first_piece = starts & (key == key_at(keys, chunk_start + 2 * CHUNK, num_ids))
    ahead, behind = key_at(keys, chunk_start + CHUNK, num_ids), key_at(keys, chunk_start - CHUNK - 1, num_ids)
    later_piece = (index == chunk_start) & ~starts & ((key == ahead) | (key == behind))
    later_starts = (lanes_with(starts) >> lane) >> 1
    length = tl.where(later_starts == 0, WINDOW - lane, lowest_lane(later_starts) + 1)
    return key, tl.where((starts | later_piece) & (key >= 0), length, 0), goes_on, first_piece, later_piece


@triton.jit
def _unsigned(bag):
    """Divides faster, and gives a feature that exists even for the unwritten bag of an unused id."""
    return bag.to(tl.uint32 if bag.dtype == tl.int32 else tl.uint64)


@triton.jit
def feature_of(bag, OPTIONS: tl.constexpr):
    return (_unsigned(bag) % OPTIONS.num_features).to(tl.int32)


@triton.jit
def read_ids(addends, position, live):
    """The bags and the scales of the ids at `position`."""
    _gradient, _row_stride, _order, bags, scales, _winners = addends
    bag = tl.load(bags + position, live, 0)
    return bag, bag if scales is None else tl.load(scales + position, live, 0.0)


@triton.jit
def window_of(addends, features, position, bag, scale, OPTIONS: tl.constexpr):
    column = field(features, feature_of(bag, OPTIONS), COLUMN).to(tl.uint64) // OPTIONS.align
    source = (_unsigned(bag) // OPTIONS.num_features).to(tl.int64) * addends[1] + column.to(tl.int64)
    return position, source if OPTIONS.far_sources else source.to(tl.int32), scale


@triton.jit
def load_term(addends, window, lane, live, dim, OPTIONS: tl.constexpr, TILE: tl.constexpr):
    """The output gradient of the id in each `lane`. Apart from `scaled`, so that loads need not wait."""
    gradient, _row_stride, _order, _bags, _scales, winners = addends
    columns, lane = thread_columns(TILE), lane & (WINDOW - 1)
    mask = spread(live, TILE) & (columns < dim)
    start = spread(tl.gather(window[1], lane, 0), TILE).to(tl.int64) * OPTIONS.align
    term = tl.load(gradient + columns + start, mask, 0.0)
    if winners is not None:
        winner = tl.load(winners + columns + start, mask, -1)
        won = (winner == EVERY_ID) | (winner == spread(tl.gather(window[0], lane, 0), TILE))
        term = tl.where(won, term, tl.zeros_like(term))
    return term


@triton.jit
def scaled(addends, window, term, lane, live, TILE: tl.constexpr, COMPUTE: tl.constexpr):
    term = term.to(COMPUTE)
    if addends[4] is not None:
        term *= spread(tl.where(live, tl.gather(window[2], lane & (WINDOW - 1), 0), 0.0), TILE)
    return term


@triton.jit
def add_terms(
    total, addends, window, lane, count, most, dim,
    STRIDE: tl.constexpr, OPTIONS: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    """Add the term of every `STRIDE`th of the `count` ids from `lane` on. No `count` exceeds `most`."""
    for step in range(0, most, TILE.unroll * STRIDE):
        terms = ()  # type: tuple
        for ahead in tl.static_range(tl.constexpr(TILE.unroll)):
            at = step + ahead * STRIDE
            terms += (load_term(addends, window, lane + at, at < count, dim, OPTIONS, TILE),)
        for ahead in tl.static_range(tl.constexpr(TILE.unroll)):
            at = step + ahead * STRIDE
            total += scaled(addends, window, terms[ahead], lane + at, at < count, TILE, total.dtype)
    return total


@triton.jit
def sum_long_run(
    addends, features, keys, window, run, dim,
    OPTIONS: tl.constexpr, TILE: tl.constexpr, COMPUTE: tl.constexpr
):  # fmt: skip
    """A run's sum, in every row, and its length.

    It has `count` ids from `lane` on, and then any with its `key` from the index `following` to `end`.
    """
    key, lane, count, following, end = run
    order, slot, index = addends[2], thread_row(TILE), following + tl.arange(0, WINDOW)
    total, length = tl.zeros(thread_columns(TILE).shape, COMPUTE), count
    next_key, next_position = tl.load(keys + index, index < end, -1), tl.load(order + index, index < end, 0)
    while count > 0:
        # Each of the two loads that lead to a gradient is made a window before it is needed.
        position, in_run = next_position, next_key == key
        bag, scale = read_ids(addends, position, in_run)
        index += WINDOW
        next_key = tl.load(keys + index, in_run & (index < end), -1)
        next_position = tl.load(order + index, in_run & (index < end), 0)
        total = add_terms(
            total, addends, window, lane + slot, count - slot, count, dim, TILE.rows, OPTIONS, TILE
        )
        window = window_of(addends, features, position, bag, scale, OPTIONS)
        lane, count = lane * 0, tl.sum(in_run.to(tl.int32))
        length += count
    return sum_of_rows(total, TILE), length
