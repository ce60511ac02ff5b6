"""How well rows are ordered within their groups. The rows wait on disk, and the engine sorts them."""

from collections.abc import Iterator
from itertools import chain
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import Tensor

from recsys.engine import connect

NDCG_DEPTH = 10
_ROW = np.dtype([("key", "<i8"), ("score", "<f4"), ("label", "<f4"), ("weight", "<f4")])
_SCHEMA = pa.schema([(name, pa.from_numpy_dtype(_ROW[name])) for name in _ROW.names or ()])
_PIECE_ROWS = 1 << 18
# Rows of one score share the places that they take. `$reach[n + 1]` is the first n places' summed discount.
_QUERY = f"""
WITH ties AS (
    SELECT key, score, count(*) AS n, sum(label::DOUBLE) AS gain,
        sum(weight::DOUBLE * label) AS positive, sum(weight::DOUBLE * (1 - label::DOUBLE)) AS negative
    FROM scored GROUP BY key, score
), placed AS (
    SELECT *, (sum(n) OVER above)::BIGINT AS last, sum(positive) OVER above - positive / 2 AS beaten_by
    FROM ties WINDOW above AS (PARTITION BY key ORDER BY score DESC ROWS UNBOUNDED PRECEDING)
), found AS (
    SELECT key, sum(n) AS n, sum(positive) AS positive, sum(negative) AS negative,
        sum(negative * beaten_by) AS ordered_pairs,
        sum(gain / n * ($reach[least(last, {NDCG_DEPTH}) + 1] - $reach[least(last - n, {NDCG_DEPTH}) + 1]))
            AS dcg
    FROM placed GROUP BY key
), ideal AS (
    SELECT key, sum(label / log2(place + 1)) AS best
    FROM (
        SELECT key, label, row_number() OVER (PARTITION BY key ORDER BY label DESC) AS place
        FROM scored WHERE label > 0
    )
    WHERE place <= {NDCG_DEPTH} GROUP BY key
), judged AS (
    SELECT key, positive + negative AS weight, dcg / best AS ndcg,
        CASE WHEN n > 1 AND positive > 0 AND negative > 0 THEN ordered_pairs / positive / negative END AS auc
    FROM found LEFT JOIN ideal USING (key)
)
"""
# The engine would rank a NaN first.
_MEANS = """
SELECT weighted_avg(auc, weight), avg(ndcg), count(auc) FROM judged
WHERE NOT EXISTS (FROM scored WHERE isnan(score))
"""


class GroupScores(NamedTuple):
    """A metric is None if no group counts in it, or a score is NaN. `groups` is how many count in `gauc`."""

    gauc: float | None
    ndcg: float | None
    groups: int


class GroupRanking:
    """GAUC and NDCG at 10, exact for any number of rows, however ranks divide a group between them.

    GAUC is each group's AUC, weighted by its rows' weights, over groups with both classes. NDCG is the plain
    mean over groups with a positive, with ties averaged. Rows that weigh 0 count in neither.

    Args:
        sync_on_compute: Whether all ranks of `process_group`, which must take CPU tensors, score together.
    """

    def __init__(
        self, *, process_group: dist.ProcessGroup | None = None, sync_on_compute: bool = True
    ) -> None:
        self._group, self._syncs = process_group, sync_on_compute
        self._file = TemporaryFile()  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def update(self, scores: Tensor, labels: Tensor, groups: Tensor, weights: Tensor | None = None) -> None:
        """All are `[rows]`. The labels are from 0 to 1, and the groups whole numbers."""
        parts = (groups, scores, labels, torch.ones_like(scores) if weights is None else weights)
        if scores.dim() != 1 or any(part.shape != scores.shape for part in parts):
            raise ValueError(f"all must be [rows], got {[list(part.shape) for part in parts]}")
        if groups.is_floating_point() or not ((labels >= 0) & (labels <= 1)).all():
            raise ValueError("groups must be whole numbers, and labels from 0 to 1")
        columns = [groups.cpu().numpy(), *(part.detach().float().cpu().numpy() for part in parts[1:])]
        rows = np.rec.fromarrays(columns, dtype=_ROW)
        self._file.write(rows[rows["weight"] > 0].tobytes())

    def reset(self) -> None:
        self._file.seek(0)
        self._file.truncate()

    def compute(self) -> GroupScores:
        if not (self._syncs and dist.is_available() and dist.is_initialized()):
            return _score(self._pieces())
        # The first rank takes the others' rows a piece at a time.
        first, *others = dist.get_process_group_ranks(self._group or dist.group.WORLD)
        result: list[GroupScores | None] = [None]
        if dist.get_rank() == first:
            result[0] = _score(chain(self._pieces(), *map(self._received, others)))
        else:
            for piece in chain(self._pieces(), [b""]):
                dist.send_object_list([piece], first, self._group)
        dist.broadcast_object_list(result, first, self._group)
        assert result[0] is not None
        return result[0]

    def by_group(self) -> dict[str, np.ndarray]:
        """Each group's `key`, `weight`, `auc` and `ndcg`, of this rank's rows. NaN is undefined."""
        table = _query(self._pieces(), "FROM judged ORDER BY key")
        return {name: table[name].to_numpy() for name in table.column_names}

    def _pieces(self) -> Iterator[bytes]:
        self._file.seek(0)
        yield from iter(lambda: self._file.read(_PIECE_ROWS * _ROW.itemsize), b"")

    def _received(self, rank: int) -> Iterator[bytes]:
        message = [b""]
        while True:
            dist.recv_object_list(message, rank, self._group)
            if not message[0]:
                return
            yield message[0]


def _score(pieces: Iterator[bytes]) -> GroupScores:
    return GroupScores(*(column[0].as_py() for column in _query(pieces, _MEANS).columns))


def _query(pieces: Iterator[bytes], select: str) -> pa.Table:
    reach = np.cumsum([0, *1 / np.log2(np.arange(2, NDCG_DEPTH + 2))]).tolist()
    with connect() as engine:
        engine.execute("SET threads = 1")  # Sums in one order, so that a resumed run keeps the same epoch.
        engine.from_arrow(_SCHEMA.empty_table()).create("scored")
        for piece in pieces:
            rows = np.frombuffer(piece, _ROW)
            engine.from_arrow(pa.table({name: rows[name] for name in _SCHEMA.names})).insert_into("scored")
        return engine.sql(_QUERY + select, params={"reach": reach}).to_arrow_table()
