"""A vectorised 64-bit hash of text. Saved encoders depend on its exact values: it must never change."""

import numpy as np
import pyarrow as pa


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output for each uint64 state in `values`."""
    mixed = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_text(text: pa.StringArray) -> np.ndarray:
    """`mix(sum(mix(256 * position + byte)))` over the UTF-8 bytes of each string, modulo 2^64."""
    if len(text) == 0:
        return np.empty(0, np.uint64)
    _, offset_buffer, byte_buffer = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(text) + 1, 4 * text.offset).astype(np.int64)
    data = np.frombuffer(byte_buffer, np.uint8)[offsets[0] : offsets[-1]]
    offsets -= offsets[0]
    positions = np.arange(len(data)) - np.repeat(offsets[:-1], np.diff(offsets))
    sums = np.zeros(len(data) + 1, np.uint64)
    np.cumsum(mix((256 * positions + data).view(np.uint64)), out=sums[1:])
    return mix(np.diff(sums[offsets]))
