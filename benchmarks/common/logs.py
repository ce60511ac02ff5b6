"""The generated logs of the whole job. Each part depends on its number alone, so threads can write them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.common.workloads import KAGGLE_ROWS
from recsys.data.arrays import mix
from recsys.data.prefetch import map_ahead
from recsys.data.schema import CRITEO

CRITEO_ROWS, FEED_ROWS = 45_840_617, 23_000_000
_PART_ROWS = 65_536
_FEED_FILES, _USERS, _ITEMS = 48, 2_000_000, 1_000_000
_FIRST_SECOND, _FILE_SECONDS = 1_700_006_400, 3600


def _power_law(draw: np.random.Generator, size: int, rows: int, exponent: float = 1.05) -> np.ndarray:
    """Ranks from 1 to `size`, by the inverse of the continuous distribution."""
    power = 1 - exponent
    return ((1 + draw.random(rows) * ((size + 1) ** power - 1)) ** (1 / power)).astype(np.uint64)


def _effects(hashes: np.ndarray) -> np.ndarray:
    """A fixed number for each id, with mean 0 and variance 1."""
    return (mix(hashes) / 2.0**64 - 0.5) * 12**0.5


def _criteo_text(part: int, rows: int, seed: int) -> pa.Buffer:
    draw = np.random.default_rng([seed, part])
    counts = [
        pa.array(draw.lognormal(2, 1.5, rows).astype(np.int64), mask=draw.random(rows) < 0.2)
        for _ in CRITEO.dense
    ]
    ids = [mix(_power_law(draw, size, rows) + np.uint64(at << 32)) for at, size in enumerate(KAGGLE_ROWS)]
    logits = -2.05 + 0.2 * sum(map(_effects, ids))
    logits += 0.4 * sum(_effects(~ids[left]) * _effects(~ids[left + 3]) for left in (1, 5, 13))
    digits = (np.frombuffer(column.astype("<u4").tobytes().hex().encode(), "S8") for column in ids)
    clicks = (draw.logistic(size=rows) < logits).astype(np.int8)
    table = pa.table([clicks, *counts, *(pa.array(column, pa.string()) for column in digits)], CRITEO.columns)
    options = pa.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pa.csv.write_csv(table, text := pa.BufferOutputStream(), options)
    return text.getvalue()


def write_criteo(path: Path, rows: int, seed: int = 0) -> None:
    """Criteo Kaggle's form and table sizes. Clicks follow planted effects of ids and of their pairs."""
    parts = enumerate(min(_PART_ROWS, rows - start) for start in range(0, rows, _PART_ROWS))
    with path.open("wb") as file:
        file.writelines(map_ahead(lambda part: _criteo_text(*part, seed), parts))


def write_feed(folder: Path, rows: int) -> None:
    """A Parquet file for each hour of two days. A smaller log has fewer users and items in proportion."""
    folder.mkdir()
    users, items = (max(size * rows // FEED_ROWS, 10) for size in (_USERS, _ITEMS))

    def write(hour: int) -> None:
        draw, size = np.random.default_rng(hour), rows // _FEED_FILES
        user, item = _power_law(draw, users, size, 0.5), _power_law(draw, items, size)
        logits = 0.7 * _effects(item) + 0.5 * _effects(~user)
        log = {
            "user": user.astype(np.int32),
            "item": item.astype(np.int32),
            "time": _FIRST_SECOND + hour * _FILE_SECONDS + np.sort(draw.integers(_FILE_SECONDS, size=size)),
            "click": draw.logistic(size=size) < logits - 1,
            "like": draw.logistic(size=size) < logits - 4,
        }
        pa.parquet.write_table(pa.table(log), folder / f"hour_{hour}.parquet")

    list(map_ahead(write, range(_FEED_FILES)))
