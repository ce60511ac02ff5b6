"""Arrow's arrays as the plain buffers that NumPy works on, a 64-bit hash of text, and seeded orders.

Stored runs depend on the values of the hash and of the orders, which must never change.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.prefetch import map_ahead

Columns = dict[str, Any]  # Parsed columns: NumPy's arrays, and Arrow's for lists and vectors.
Among = Callable[[pa.Table], np.ndarray]  # Marks some rows.
Draw = Callable[[Among | None], pa.Table]  # Samples a log's rows, or those that are marked.

MISSING_HASH = np.uint64(0xE220A8397B1DCDAF)  # The hash of "".
_LENGTH_FACTOR = np.uint64(0xD6E8FEB86659FD93)
_MIX_START, _MIX_ROUNDS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_UINT64 = 2**64 - 1
_FEWEST_VECTORISED = 10
_SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 1 << 26
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output for each uint64 state in `values`."""
    mixed = values + np.uint64(_MIX_START)
    for shift, factor in _MIX_ROUNDS:
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_text(text: pa.StringArray) -> np.ndarray:
    """Start from `length * _LENGTH_FACTOR`, then take `mix(state ^ word)` for each word, modulo 2^64.

    The words are the UTF-8 bytes in little-endian eights, padded with zeros to at least one. Null is "".
    """
    if len(text) == 0:
        return np.empty(0, np.uint64)
    data, offsets = text_bytes(text), text_offsets(text)
    lengths = offsets[1:] - offsets[:-1]
    if text.null_count:
        lengths *= np.asarray(text.is_valid())
    if len(text) > _FEWEST_VECTORISED and (present := int(np.count_nonzero(lengths))):
        width, spare = divmod(len(data), present)
        if not spare and lengths.max() == width and (not text.null_count or lengths.sum() == len(data)):
            return _hash_one_width(data, width, lengths)
    # A word starts at every byte, so that one gather fetches the next word of every string.
    words = np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=(1,))
    starts, lengths = np.subtract(offsets[:-1], offsets[0], dtype=np.int64), lengths.astype(np.int64)
    first_words = words[starts] & _FIRST_BYTES.take(lengths, mode="clip")
    hashes = mix(lengths.view(np.uint64) * _LENGTH_FACTOR ^ first_words)
    longer, done = np.flatnonzero(lengths > 8), 8
    while len(longer) > _FEWEST_VECTORISED:
        left = lengths[longer] - done
        next_words = words[starts[longer] + done] & _FIRST_BYTES.take(left, mode="clip")
        hashes[longer] = mix(hashes[longer] ^ next_words)
        longer, done = longer[left > 8], done + 8
    for at in longer:
        rest = data[starts[at] + done : starts[at] + lengths[at]]
        hashes[at] = _hash_on(int(hashes[at]), np.frombuffer(rest + bytes(-len(rest) % 8), "<u8").tolist())
    return hashes


def _hash_one_width(data: bytes, width: int, lengths: np.ndarray) -> np.ndarray:
    """Hex ids and UUIDs are all as long, unless they are missing, so their words need no gather."""
    shape = len(data) // width, -(-width // 8)
    *words, last = np.ndarray(shape, "<u8", data + bytes(-width % 8), strides=(width, 8)).T
    hashes = np.full(1, width, np.uint64) * _LENGTH_FACTOR
    for word in (*words, last & _FIRST_BYTES[width % 8] if width % 8 else last):
        hashes = mix(hashes ^ word)
    if len(hashes) == len(lengths):
        return hashes
    every = np.full(len(lengths), MISSING_HASH)
    every[lengths > 0] = hashes
    return every


def _hash_on(state: int, words: list[int]) -> int:
    """`mix` of each word in turn. For one value, NumPy's calls would take far longer than the work."""
    for word in words:
        state = (state ^ word) + _MIX_START & _UINT64
        for shift, factor in _MIX_ROUNDS:
            state = (state ^ state >> shift) * factor & _UINT64
        state ^= state >> 31
    return state


def find_hashes(keys: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """The position of each hash among the sorted `keys`, or else `len(keys)`."""
    if len(keys) == 0:
        return np.zeros(len(hashes), np.int64)
    # In order, one search finds in the processor's cache most of what the one before it read.
    order, found = hashes.argsort(), np.empty(len(hashes), np.int64)
    found[order] = keys.searchsorted(hashes[order])
    return np.where(keys.take(found, mode="clip") == hashes, found, len(keys))


def permutation(size: int, *key: int) -> np.ndarray:
    """A random order of `range(size)` that depends on `key` alone.

    NumPy keeps a bit generator's output the same across releases, but not `Generator.permutation`'s,
    and a resumed run must see the order it started with.
    """
    index_mask = np.uint64((1 << size.bit_length()) - 1)
    draws = np.random.PCG64([part % 2**64 for part in key]).random_raw(size)
    draws &= ~index_mask
    draws |= np.arange(size, dtype=np.uint64)
    draws.sort()
    draws &= index_mask
    return draws.view(np.int64)


def sample_step(rows: int, size: int, share: float) -> int:
    """One in how many is drawn of a `share` of the rows of a table of `size` bytes."""
    return int(share * max(rows / _SAMPLE_ROWS, size / _SAMPLE_BYTES)) + 1


def sample_rows(rows: pa.Table, among: np.ndarray | None, first: int, step: int) -> pa.Table:
    """From all over, or from the rows that a mask marks. `first` is where they begin in their log."""
    pieces = rows.to_batches()  # `take` would first join the pieces of a mapped table.

    def drawn(placed: tuple[int, pa.RecordBatch]) -> pa.RecordBatch:
        start, piece = placed
        places = np.flatnonzero(
            mix(np.arange(first + start, first + start + len(piece), dtype="u8"))
            <= np.uint64(_UINT64 // step)
        )
        return piece.take(places if among is None else places[among[start + places]])

    placed = zip(accumulate(map(len, pieces), initial=0), pieces, strict=False)
    return pa.Table.from_batches(
        (map_ahead if pieces[1:] else map)(drawn, placed), rows.schema
    ).combine_chunks()


def in_pieces(parts: Iterable[Any], size_of: Callable[[Any], int], least: int) -> Iterator[pa.Table]:
    """Neighbouring tables or batches, joined until they have the size `least`."""
    waiting, size = [], 0
    for part in filter(len, parts):
        waiting.append(pa.table(part))
        if (size := size + size_of(part)) >= least:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting).combine_chunks()


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array that is not dictionary-coded, with text as `pa.string()`."""
    if isinstance(column, pa.ChunkedArray):
        if pa.types.is_dictionary(column.type) and column.num_chunks > 1:  # Joining dictionaries is slow.
            return pa.concat_arrays(list(map(plain, column.chunks)))
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = plain(column.dictionary).take(column.indices)
    if isinstance(column, pa.ExtensionArray) and column.type != pa.bool8():
        column = column.storage
    return column.cast(pa.string()) if column.type in (pa.large_string(), pa.string_view()) else column


def as_column(values: pa.Array | pa.ChunkedArray) -> Any:
    """As `Columns` holds it."""
    return plain(values) if pa.types.is_nested(values.type) else values.to_numpy()


def as_columns(parsed: pa.Table) -> Columns:
    return dict(zip(parsed.column_names, map(as_column, parsed.columns), strict=True))


def null_where(mask: pa.BooleanArray, text: pa.StringArray) -> pa.StringArray:
    # Given a scalar None, older releases of Arrow garble a slice of text (GH-49410).
    return pc.if_else(mask, pa.nulls(len(text), text.type), text)


def is_coded_text(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) and kind.value_type in (pa.string(), pa.large_string())


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def is_blank(column: pa.Array) -> bool:
    """Whether there are rows, and none of them has a value."""
    empty = pc.is_null(column, nan_is_null=True)
    if column.type == pa.string():
        empty = pc.or_kleene(empty, pc.equal(pc.utf8_trim_whitespace(column), ""))
    return bool(pc.all(empty).as_py())


def text_bytes(text: pa.StringArray) -> bytes:
    """All the strings end to end."""
    if len(text) == 0:
        return b""
    offsets = text_offsets(text)
    return text.buffers()[2][int(offsets[0]) : int(offsets[-1])].to_pybytes()


def text_offsets(text: pa.StringArray) -> np.ndarray:
    return np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, 4 * text.offset)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum(dtype=np.int64)])


def make_bags(lengths: np.ndarray, values: np.ndarray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(offsets_of(lengths), values)


def bag_lengths(bags: pa.Array) -> np.ndarray:
    if isinstance(bags, pa.LargeListArray) and not bags.null_count:  # Arrow's own calls slow a request.
        offsets = bags.offsets.to_numpy()
        return offsets[1:] - offsets[:-1]
    return pc.list_value_length(bags).fill_null(0).to_numpy()


def bag_values(bags: pa.Array) -> np.ndarray:
    return bags.flatten().to_numpy()


def spread_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Every position of each range, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts + lengths - lengths.cumsum(), lengths)


def count_distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted values and their counts. `np.unique` may hash them first, which is far slower."""
    ordered = np.sort(values)
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(ordered)])
    return ordered[starts], np.diff(starts, append=len(ordered))


def kept_lengths(kept: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many items of each bag the mask `kept` marks."""
    return np.diff(offsets_of(kept)[lengths.cumsum()], prepend=0)


def bags_of_kept(lengths: np.ndarray, values: np.ndarray, kept: np.ndarray) -> pa.LargeListArray:
    return make_bags(lengths, values) if kept.all() else make_bags(kept_lengths(kept, lengths), values[kept])


def choose_rows(takes_first: np.ndarray, first: pa.Array, second: pa.Array) -> pa.Array:
    """`np.where` for any type of column. Any of the three may have one row, which stands for all."""
    rows = np.where(takes_first, np.arange(len(first)), len(first) + np.arange(len(second)))
    return pa.concat_arrays([first, second.cast(first.type)]).take(rows)


def is_placeholder(hashes: np.ndarray) -> np.ndarray:
    """Which ids are empty, or say that there is none."""
    placeholders, has_top_bits = _placeholders()
    found = has_top_bits.take((hashes >> np.uint64(48)).view(np.int64))
    if found.any():  # `isin` would sort the placeholders even for no hash, which a few events would feel.
        found[found] = np.isin(hashes[found], placeholders)
    return found


@cache
def _placeholders() -> tuple[np.ndarray, np.ndarray]:
    """Their hashes, and which values their first 16 bits have, which rules out nearly all other ids."""
    words = r"NA N/A #N/A <NA> NaN Null (null) None (none) Nil Undefined Unknown Missing Anonymous Guest \N"
    marks = ["", "-", "?", "-1", "(not set)", "00000000-0000-0000-0000-000000000000"]
    hashes = hash_text(pa.array([*marks, *f"{words} {words.lower()} {words.upper()}".split()]))
    return hashes, np.bincount((hashes >> np.uint64(48)).view(np.int64), minlength=1 << 16) > 0


def make_vectors(values: np.ndarray) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def vector_values(vectors: pa.Array) -> np.ndarray:
    """`[rows, width]`."""
    return vectors.flatten().to_numpy().reshape(-1, vectors.type.list_size)


def signed_log(numbers: np.ndarray) -> np.ndarray:
    # For float32 values, `log` in float64 is exact enough, and several times faster than `log1p`.
    logs = np.add(np.abs(numbers), 1, dtype=np.float64)
    return np.copysign(np.log(logs, out=logs), numbers, out=logs)


def with_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {prefix + name: array for name, array in arrays.items()}


def without_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those that have it."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class PackedLists:
    """Many lists of numbers in one array, with int64 offsets in bytes, from 0."""

    byte_offsets: np.ndarray
    items: np.ndarray

    def take(self, lists: np.ndarray) -> Self:
        """Runs without the GIL. Arrow copies a byte string whole, but a list item by item."""
        buffers = [None, pa.py_buffer(self.byte_offsets), pa.py_buffer(self.items)]
        strings = pa.Array.from_buffers(pa.large_binary(), len(self.byte_offsets) - 1, buffers)
        _, offsets, items = pc.take(strings, lists).buffers()
        byte_offsets = np.frombuffer(offsets, np.int64, len(lists) + 1)
        return type(self)(
            byte_offsets, np.frombuffer(items, self.items.dtype, byte_offsets[-1] // self.items.itemsize)
        )

    def cut(self, size: int) -> list[np.ndarray]:
        """The items of each run of `size` lists."""
        bounds = (self.byte_offsets[::size] // self.items.itemsize).tolist()
        return [self.items[start:stop] for start, stop in pairwise(bounds)]
