"""Generated rows with Criteo's columns, skewed ids, missing values and a planted signal."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from recsys.data.arrays import mix
from recsys.data.schema import CRITEO

VERSION = 1  # Part of the cache key: raise it when the rows change.
_CHUNK_ROWS = 65_536

_CARDINALITIES = np.resize(
    [1_500, 500, 1_000_000, 200_000, 300, 20, 12_000, 600, 3, 90_000, 5_000, 30, 10], 26
)
_MISSING_IDS = np.resize([0, 0, 0.04, 0.04, 0, 0.12, 0, 0, 0, 0.45], 26)
_MISSING_COUNTS = np.resize([0.45, 0, 0.2, 0.2, 0.03, 0.22, 0.04], 13)

# Most of the signal is in effects drawn at random for each id, which only embeddings can learn.
_BASE_LOGIT = -1.6
_ID_WEIGHTS = np.resize([0.55, 0.4, 0.1, 0.1, 0.3], 26)
_PAIR_WEIGHT = 0.6
_INTERACTING_PAIRS = ((5, 11), (8, 12), (18, 25))
_COUNT_WEIGHTS = np.resize([0.15, -0.1, 0, 0.05], 13)


def generate(rows: int, seed: int) -> Iterator[pa.Table]:
    """Chunks of `rows` rows in all, the same for the same seed."""
    # RandomState's streams, unlike Generator's, are the same in every NumPy release.
    random = np.random.RandomState(np.random.PCG64(seed))
    salts = random.randint(0, 2**63, (len(CRITEO.categorical), 1), dtype=np.uint64)
    for start in range(0, rows, _CHUNK_ROWS):
        yield _chunk(min(_CHUNK_ROWS, rows - start), random, salts)


def _chunk(rows: int, random: np.random.RandomState, salts: np.ndarray) -> pa.Table:
    # A log-uniform rank follows Zipf's law. Rank 0 stands for a missing id.
    ranks = ((_CARDINALITIES[:, None] + 1) ** random.rand(len(salts), rows)).astype(np.uint64)
    ranks[random.rand(*ranks.shape) < _MISSING_IDS[:, None]] = 0
    ids = mix(ranks + salts)
    effects = _unit_variance(mix(ids))
    factors = _unit_variance(mix(~ids))

    levels = random.randn(len(CRITEO.dense), rows)
    counts = np.floor(np.exp(1.5 * levels + np.linspace(0.5, 6, len(levels))[:, None]))
    counts[1] -= 2  # Criteo's I2 goes below zero.
    counts[random.rand(*counts.shape) < _MISSING_COUNTS[:, None]] = np.nan

    logits = _BASE_LOGIT + _ID_WEIGHTS @ effects + _COUNT_WEIGHTS @ levels
    for left, right in _INTERACTING_PAIRS:
        logits += _PAIR_WEIGHT * factors[left] * factors[right]
    columns = {CRITEO.label: pa.array((random.logistic(size=rows) < logits).astype(np.float64))}
    for name, values in zip(CRITEO.dense, counts, strict=True):
        columns[name] = pa.array(values, from_pandas=True)
    for name, values, rank in zip(CRITEO.categorical, ids, ranks, strict=True):
        digits = np.frombuffer(values.astype("<u4").tobytes().hex().encode(), "S8")
        columns[name] = pa.array(digits, pa.string(), mask=rank == 0)
    return pa.table(columns)


def _unit_variance(bits: np.ndarray) -> np.ndarray:
    """Random uint64 values as uniform numbers with mean 0 and variance 1."""
    return (bits / 2.0**64 - 0.5) * np.sqrt(12)
