"""A 64-bit hash of text, and seeded orders. Stored runs depend on their values, which must never change."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import text_bytes, text_offsets

MISSING_HASH = np.uint64(0xE220A8397B1DCDAF)  # The hash of "".
_LENGTH_FACTOR = np.uint64(0xD6E8FEB86659FD93)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output for each uint64 state in `values`."""
    mixed = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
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
    data = text_bytes(text)
    # A word starts at every byte, so that one gather fetches the next word of every string.
    words = np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=(1,))
    offsets = text_offsets(text)
    starts = np.subtract(offsets[:-1], offsets[0], dtype=np.int64)
    lengths = pc.binary_length(text).fill_null(0).to_numpy().astype(np.int64)
    first_words = words[starts] & _FIRST_BYTES.take(lengths, mode="clip")
    hashes = mix(lengths.view(np.uint64) * _LENGTH_FACTOR ^ first_words)
    longer, done = np.flatnonzero(lengths > 8), 8
    while len(longer):
        left = lengths[longer] - done
        next_words = words[starts[longer] + done] & _FIRST_BYTES.take(left, mode="clip")
        hashes[longer] = mix(hashes[longer] ^ next_words)
        longer, done = longer[left > 8], done + 8
    return hashes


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
