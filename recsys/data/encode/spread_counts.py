"""The counts of a log's ids, spread among ranks by hash, so that no rank has to go through them all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recsys.data.encode.counting import Group, HashCounts, total_counts, trained_counts
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.growth import ColdStarts, RowCounts
from recsys.data.prefetch import map_ahead
from recsys.data.workers import Workers


@dataclass(frozen=True)
class SpreadCounts:
    """For each rank, `paths` has a file for each part of the log, with the counts of that rank's hashes."""

    paths: Sequence[Sequence[Path]]
    groups: Sequence[Group]
    workers: Workers

    def totals(self, least: int, known: Sequence[np.ndarray]) -> dict[Group, HashCounts]:
        """As `total_counts`."""
        folder, ranks = self.workers.folder, self.workers.ranks
        add_up = partial(
            total_counts, groups=self.groups, least=least, known=known, folder=folder, ranks=ranks
        )
        return _joined(self.workers.on_each_rank(add_up, self.paths))

    def due(self, encoder: FeatureEncoder) -> Iterator[RowCounts]:
        """For each part, `ColdStarts.due`."""
        walk = partial(_due, encoder, self.groups)
        if self.workers.ranks == 1:
            return walk(self.paths[0])
        found = self.workers.on_each_rank(lambda paths: list(walk(paths)), self.paths)
        return map(_joined, zip(*found, strict=True))


def _due(encoder: FeatureEncoder, groups: Sequence[Group], paths: Sequence[Path]) -> Iterator[RowCounts]:
    cold_starts = ColdStarts(encoder)
    found = map_ahead(lambda path: cold_starts.found(trained_counts(path, groups)), paths)
    return map_ahead(cold_starts.due, found, share_of_cores=0)  # One thread, in order.


def _joined(pieces: Sequence[Mapping[Any, tuple[np.ndarray, np.ndarray]]]) -> Any:
    """The ranks' pairs of arrays, by key."""
    if len(pieces) == 1:
        return pieces[0]
    return {
        key: tuple(map(np.concatenate, zip(*(piece[key] for piece in pieces), strict=True)))
        for key in pieces[0]
    }
