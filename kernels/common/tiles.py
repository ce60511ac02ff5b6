"""Tile sizes, by rules fitted on an H100. Autotuning would run an in-place update more than once.

For tables, small programs win throughout: mostly one warp, holding a few hundred values.
"""

from typing import Literal, NamedTuple

# Only the device knows where the hot runs are, so at most this many programs look for them.
MOST_HOT_PROGRAMS = 4096
MANY_IDS = 1 << 19
MULTIPROCESSORS = 132
SORT_REGISTERS = 64  # so that two programs fit on a multiprocessor

Sizes = Literal["one", "fixed", "ragged"]  # of each feature's bags


class Tile(NamedTuple):
    """`lanes` threads share a row, and each holds `vector` neighbouring values of it, `parts` times."""

    rows: int  # per program. If `rows * lanes` exceeds its threads, each does the work of several.
    lanes: int
    vector: int
    parts: int
    unroll: int
    warps: int
    # Whether neighbouring programs sort their bags by length. Needs `rows * lanes == 32` and `lanes > 1`.
    by_length: bool = False
    from_both_ends: bool = False  # whether programs take the features from the first and the last in turn

    @property
    def width(self) -> int:
        return self.lanes * self.vector * self.parts


class Reduction(NamedTuple):
    short: Tile  # a run for each row
    long: Tile  # all rows share a run. It has as many warps
    hot: Tile
    longest_short: int
    chunk: int  # sorted ids
    fold: int  # how many pieces of one run an extra launch adds up; 0 for no such launch


class Product(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # at most, for each thread


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _tile(width: int, vector: int, per_thread: int, *, warps: int = 1, unroll: int = 1) -> Tile:
    """Threads hold up to `per_thread` values, but a row is read at least eight vectors at a time."""
    vector = min(vector, width)
    lanes = min(width // vector, max(width // per_thread, 8), 512)
    warps = max(warps, lanes // 32)
    return Tile(32 * warps // lanes, lanes, vector, width // (vector * lanes), unroll, warps)


def _slice_width(dims: tuple[int, ...]) -> int:
    """The width that wastes the least, counting each slice's pass over the ids as 32 columns."""

    def cost(width: int) -> int:
        return sum(-(-dim // width) * (width + 32) for dim in dims)

    return min((1 << shift for shift in range(9)), key=cost)


def guess_sizes(num_ids: int, num_features: int, batch_size: int) -> Sizes:
    """Only the device knows the offsets. A wrong guess costs a little time."""
    return "one" if num_ids <= num_features * batch_size else "ragged" if num_ids % batch_size else "fixed"


def for_pooling(dims: tuple[int, ...], vector: int, sizes: Sizes) -> Tile:
    width = _slice_width(dims)
    if sizes == "one":
        tile = _tile(width, vector, 16)
        return tile._replace(rows=min(512 // width, 32))
    # A tile runs as long as its longest bag, so it holds few.
    tile = _tile(width, vector, 8, unroll=3 if width >= 128 else 4)
    return tile._replace(by_length=sizes == "ragged" and tile.lanes > 1, from_both_ends=sizes == "fixed")


def for_decoding(dims: tuple[int, ...], sizes: Sizes) -> Tile:
    width = min(max(power_of_two(sum(dims) // len(dims)), 4), 256)
    # 4 codes are one 16-byte store; 8 halve the loads, but must be shuffled before the store.
    codes = 8 if width >= (8 if sizes == "one" else 64) else 4
    lanes = min(width // codes, max(width // 16, 8))
    parts = width // (codes * lanes)
    if sizes == "one":
        return Tile(64 // lanes, lanes, codes, parts, unroll=1, warps=2)
    return Tile(
        32 // lanes,
        lanes,
        codes,
        parts,
        unroll=32 // codes,
        warps=1,
        by_length=sizes == "ragged" and lanes > 1,
    )


def for_reduction(dim: int, align: int, many_ids: bool) -> Reduction:
    """With few ids the longest chain of loads sets the time; with many, the number of hot runs."""
    width, vector = power_of_two(dim), min(align, 4)
    short = _tile(width, vector, 8, unroll=2) if width <= 256 else _tile(width, vector, 16)
    long = _tile(width, vector, max(4, width // (32 * short.warps)), warps=short.warps)
    # A thread awaits 32 values at once, unless a window of 32 ids has fewer.
    long = long._replace(unroll=max(min(32 // (long.parts * long.vector), 32 // long.rows, 8), 1))
    hot = _tile(width, vector, 8, warps=4, unroll=4)
    return Reduction(short, long, hot, 8, 128, 64 if many_ids else 0)


def reduction_registers(plan: Reduction, words: int) -> int:
    """For `words` of each column. Without a budget, the assembler saves registers by making loads wait."""
    tile = plan.short
    return min(8 * -(-(56 + words * max(tile.parts * tile.vector, 8)) // 8), 255, 2048 // tile.warps)


def for_each_id(dim: int) -> tuple[int, int]:
    """The ids and columns that four warps hold."""
    width = min(power_of_two(dim), 256)
    return min(1024 // width, 64), width


def keys_per_thread(num_keys: int) -> int:
    """For sorting: an even number up to 16, which gives every multiprocessor as many tiles, and few."""
    pairs = -(-num_keys // (MULTIPROCESSORS * 1024))
    return 2 * -(-pairs // -(-pairs // 8))


def share_a_launch(widest: int, dim: int) -> bool:
    """Whether padding rows of `dim` to the widest costs less than reducing them in launches of their own."""
    return power_of_two(widest) <= max(4 * power_of_two(dim), 64)


def atomics_are_faster(dim: int, num_ids: int) -> bool:
    """Sorting has a high fixed cost; atomic adds cost more per value, and queue up on hot rows."""
    return num_ids * max(dim, 16) <= 1 << 23


def product_rows(batch: int) -> int:
    return 128 if batch > 4096 else 64


def for_product(kind: str, batch: int, width: int, depth: int) -> Product:
    """Two or three programs fit on a multiprocessor, so that some multiply while others load and store."""
    rows, step = product_rows(batch), min(power_of_two(depth or 16), 64)
    fills_the_gpu = depth > 0 and batch * width >= 120 * 128 * rows
    # The more matrices a kernel moves beside its product, the fewer values a thread can hold.
    is_narrow = kind == "cross_input" or (kind == "cross" and rows == 64)
    columns = min(power_of_two(width), 128 if fills_the_gpu and not is_narrow else 64)
    if rows == 64 or columns < 64:
        return Product(rows, columns, step, 4, 4)
    if kind == "cross_input":
        return Product(64, columns, step, 4, 4, 168)
    return Product(rows, columns, step, 4, 3, 168 if columns == 64 else None)


def for_interaction(vectors: int, dim: int, backward: bool) -> tuple[int, int, int]:
    """The vectors and columns that a program holds, and its warps."""
    block, columns = min(max(power_of_two(vectors), 16), 64), min(max(power_of_two(dim), 16), 128)
    return block, columns, 4 if block == 64 else 2 if block * columns > 2048 and backward else 1


# These two rules come from the compiler's reports. At dims 64 and 128, in bf16, they were timed too.
def for_softmax(dim: int, value_bytes: int, is_sorted: bool = False) -> tuple[Product, int]:
    """And how many programs fit on a multiprocessor, where some multiply while others exponentiate."""
    depth = min(max(power_of_two(dim), 128 // value_bytes), 512 // value_bytes)
    if value_bytes == 4 or depth > 128:
        return Product(64, 32, depth, 4, 2), 2
    if depth == 64:
        return Product(64, 128, depth, 4, 3, 168), 3
    return Product(64, 128, depth, 4, 2) if is_sorted else Product(128, 64, depth, 4, 3), 2


def for_maxima(count: int, dim: int, value_bytes: int) -> Product:
    """Two or three programs fit on a multiprocessor, and one within the 99 KiB of the smallest GPUs."""
    if value_bytes == 4:
        return Product(64, 128, 32, 4, 2)
    rows = 128 if count > 64 else 64
    return Product(rows, 128, 128, 4, 2) if 64 < dim <= 128 else Product(rows, 128, 64, 4, 3)
