"""How a program holds table rows: as `[parts * threads, vector]`, with `TILE.lanes` threads to a row.

A thread's work on an id then serves several loads. Per-row values have one entry per thread: given
`[rows, 1]`, the compiler picks several layouts, and repeats loads or shuffles between them inside loops.
"""

import triton
import triton.language as tl


@triton.jit
def thread_row(TILE: tl.constexpr):
    """Which of the program's rows each thread works on."""
    return tl.arange(0, TILE.rows * TILE.lanes) // TILE.lanes


@triton.jit
def thread_columns(TILE: tl.constexpr):
    THREADS: tl.constexpr = TILE.rows * TILE.lanes
    index = tl.arange(0, TILE.parts * THREADS)[:, None]
    vectors = index // THREADS * TILE.lanes + index % TILE.lanes
    return vectors * TILE.vector + tl.arange(0, TILE.vector)[None, :]


@triton.jit
def spread(per_thread, TILE: tl.constexpr):
    """As a column beside the rows. The compiler forgets what the values are multiples of."""
    THREADS: tl.constexpr = TILE.rows * TILE.lanes
    return per_thread[None, :].broadcast_to(TILE.parts, THREADS).reshape(TILE.parts * THREADS)[:, None]


@triton.jit
def sum_each_row(values, TILE: tl.constexpr):
    """Gives each thread the sum of its row."""
    THREADS: tl.constexpr = TILE.rows * TILE.lanes
    by_lane = tl.sum(tl.sum(values, 1).reshape(TILE.parts, THREADS), 0).reshape(TILE.rows, TILE.lanes)
    return tl.sum(by_lane, 1, keep_dims=True).broadcast_to(by_lane.shape).reshape(THREADS)


@triton.jit
def sum_of_rows(values, TILE: tl.constexpr):
    """Replaces every row with the sum of all."""
    by_row = values.reshape(TILE.parts, TILE.rows, TILE.lanes, TILE.vector)
    return tl.sum(by_row, 1, keep_dims=True).broadcast_to(by_row.shape).reshape(values.shape)
