"""The counts of a log's ids, spread among ranks by hash, so that no rank has to go through them all."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np

from recsys.data.encode.counting import Group, HashCounts, total_counts, trained_counts
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.growth import ColdStarts, RowCounts
from recsys.data.entries import map_table, write_tables
from recsys.data.prefetch import map_ahead
from recsys.data.workers import Workers
from recsys.storage import remove_folder


@dataclass(frozen=True)
class SpreadCounts:
    """For each rank, `paths` has a file for each part of the log, with the counts of that rank's hashes."""

    paths: Sequence[Sequence[Path]]
    groups: Sequence[Group]
    workers: Workers

    @classmethod
    def of(
        cls, paths: Sequence[Path], owners: Sequence[int], groups: Sequence[Group], workers: Workers
    ) -> Self:
        """From each part's file, which its owner has. The pieces pass through the store."""
        if (ranks := workers.ranks) == 1:
            return cls([paths], groups, workers)
        passage, pieces = (
            workers.store / "counts" / secrets.token_hex(12),
            [_pieces(at, ranks) for at in paths],
        )
        parts = list(zip(paths, owners, strict=True))
        sent = [(at, rank) for rank, at in product(range(ranks), range(len(paths))) if owners[at] != rank]
        arriving, receivers = (pieces[at][rank] for at, rank in sent), [rank for _, rank in sent]
        try:
            list(workers.map(partial(_send, passage, ranks), parts, parts=len(parts), size=0, owners=owners))
            list(workers.map(partial(_receive, passage), arriving, parts=len(sent), size=0, owners=receivers))
        except BaseException:
            with suppress(Exception):  # The store may be what has failed.
                remove_folder(passage)
            raise
        return cls(list(zip(*pieces, strict=True)), groups, workers)

    def totals(self, least: int, known: Sequence[np.ndarray]) -> dict[Group, HashCounts]:
        """As `total_counts`."""
        add_up = partial(
            total_counts, groups=self.groups, least=least, known=known, folder=self.workers.folder
        )
        return _joined(self._on_each_rank(add_up))

    def due(self, encoder: FeatureEncoder) -> Iterator[RowCounts]:
        """For each part, `ColdStarts.due`."""
        walk = partial(_due, encoder, self.groups)
        if self.workers.ranks == 1:
            return walk(self.paths[0])
        return map(_joined, zip(*self._on_each_rank(lambda paths: list(walk(paths))), strict=True))

    def _on_each_rank(self, function: Any) -> list[Any]:
        ranks = self.workers.ranks
        return list(self.workers.map(function, self.paths, parts=ranks, size=0, owners=range(ranks)))


def _pieces(path: Path, ranks: int) -> list[Path]:
    return [path.with_name(f"{path.name}-{rank}") for rank in range(ranks)]


def _send(passage: Any, ranks: int, part: tuple[Path, int]) -> None:
    path, owner = part
    counts = map_table(path)
    receivers = counts["hash"].to_numpy().astype(np.uint32) % np.uint32(ranks)
    for rank, piece in enumerate(_pieces(path, ranks)):
        write_tables([counts.filter(receivers == rank)], piece)
        if rank != owner:
            (passage / piece.name).put(piece, replace=True)
            piece.unlink()


def _receive(passage: Any, piece: Path) -> None:
    (passage / piece.name).download(piece)
    (passage / piece.name).unlink()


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
