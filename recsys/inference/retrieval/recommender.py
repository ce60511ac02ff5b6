"""Recommendations and similar items, in the users' own ids."""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import torch

from recsys.data.arrays import bag_lengths, is_binary, is_list, kept_lengths, offsets_of, plain
from recsys.data.errors import DataError
from recsys.data.events.log import TEST, Histories, Ids
from recsys.data.parse.values import read_ids
from recsys.data.schema import listed
from recsys.data.sources.memory import as_tables
from recsys.devices import plain_modes
from recsys.errors import ConfigError, require
from recsys.inference.predictor import Predictor
from recsys.inference.retrieval.search import Search, read_vectors
from recsys.inference.retrieval.stored import StoredRetriever
from recsys.layers import top_k
from recsys.models.retrieval import unit
from recsys.models.stored import NOT_A_RANKER
from recsys.storage import fetched

if TYPE_CHECKING:
    import pandas as pd

_PIECE_ROWS = 2**20  # Of recommendations.


class NotARankerError(ConfigError, AttributeError):
    """A `Predictor`'s attribute was asked of a `Recommender`."""


class Recommender:
    """A trained retriever, which knows every event of its log. Get one from `load`.

    Ids are given as a list, an array or a Series, and come back as the log had them.
    """

    def __init__(self, folder: Path, device: torch.device, *, mapped: bool = False) -> None:
        with plain_modes(), fetched(folder) as local:
            stored = StoredRetriever.read(local, device, mapped=mapped)
        self._schema = stored.schema
        self.data_source, self.columns, self.device = stored.data_source, stored.columns, device
        self._weights, self._events, self._histories = (
            stored.weights,
            stored.events,
            stored.events.histories(TEST),
        )
        counts = np.bincount(self._histories.items, minlength=len(self._events.item_ids))
        vectors, every = stored.vectors, np.ones(len(counts), bool)
        self._search = Search(
            stored.tower,
            vectors["items"],
            vectors.get("users"),
            stored.neighbours,
            counts,
            every,
            self._events.is_ordered,
        )

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and (hasattr(Predictor, name) or name in ("model", "encoder")):
            raise NotARankerError(NOT_A_RANKER)
        raise AttributeError(f"'Recommender' object has no attribute {name!r}")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        raise NotARankerError(NOT_A_RANKER)

    @property
    def user_ids(self) -> pa.Array:
        return self._events.user_ids.values

    @property
    def known_ids(self) -> tuple[Ids, Ids]:
        return self._events.user_ids, self._events.item_ids

    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        exclude_seen: bool | None = None,
        allowed: Any = None,
        histories: Any = None,
    ) -> "pd.DataFrame":
        """The columns `user`, `item`, `score` and `rank`, from 1. A list is short if too few items are left.

        Args:
            users: By default all. One of whom nothing is known gets popular items, with a null score.
            exclude_seen: By default true, unless users come back to items.
            allowed: The items to choose from.
            histories: In place of `users`, lists of items, oldest first. `user` is then a list's index.
        """
        pieces = self.recommend_in_pieces(
            users, k, exclude_seen=exclude_seen, allowed=allowed, histories=histories
        )
        return pa.concat_tables(table for table, _ in pieces).to_pandas(integer_object_nulls=True)

    def recommend_in_pieces(
        self, users: Any, k: int, *, exclude_seen: bool | None, allowed: Any, histories: Any = None
    ) -> Iterator[tuple[pa.Table, int]]:
        """Tables of bounded size, each with the number of users that it is for. There is at least one."""
        search, k = self._search, min(_checked_k(k), len(self._events.item_ids))
        require("exclude_seen", exclude_seen, exclude_seen in (None, True, False), "true, false or null")
        exclude_seen = not self._events.repeats if exclude_seen is None else exclude_seen
        if allowed is not None:
            search = replace(search, allowed=self._allowed(allowed))
        names, owners, lists, source = self._queries_of(users, histories)
        step = _PIECE_ROWS // k + 1
        for start in range(0, max(len(names), 1), step):
            piece, piece_owners = source.take(lists[start : start + step]), owners[start : start + step]
            items, scores = np.zeros((len(piece), k), np.int64), np.full((len(piece), k), -np.inf, np.float32)
            for batch in search.batches(piece.lengths, k):
                with plain_modes():
                    found = search.candidates(
                        piece.take(batch), piece_owners[batch], k, exclude_seen=exclude_seen
                    )
                    # `topk` would choose anyhow among equal scores.
                    ranked = found.scores(self._weights).sort(dim=1, descending=True, stable=True)
                best, places = ranked.values[:, :k], ranked.indices[:, :k]
                best = best.masked_fill(found.is_new[:, None] & (best > -math.inf), math.nan)
                items[batch, : best.shape[1]] = found.items.gather(1, places).cpu().numpy()
                scores[batch, : best.shape[1]] = best.cpu().numpy()
            yield self._table(("user", "item"), names[start : start + step], items, scores), len(piece)

    def similar(self, items: Any, k: int = 10, *, allowed: Any = None) -> "pd.DataFrame":
        """The columns `item`, `similar`, `score` and `rank`. The score is the cosine of the two vectors."""
        ids, k = _as_ids(items, "items"), min(_checked_k(k), len(self._events.item_ids))
        rows = self._events.item_ids.find(ids, "items")
        if (rows < 0).any():
            unknown = listed([str(item) for item in ids.filter(pa.array(rows < 0))[:12].to_pylist()])
            raise DataError(f"the model does not know the item {unknown}")
        among = self._search.allowed if allowed is None else self._allowed(allowed)
        vectors, others = self._directions, np.flatnonzero(among)
        itself = torch.from_numpy(np.where(among, among.cumsum() - 1, -1)[rows, None])
        with plain_modes():
            scores, found = top_k(vectors[rows], vectors if allowed is None else vectors[others], k, itself)
        cosines = scores.clamp(max=1).cpu().numpy()
        return self._table(("item", "similar"), ids, others[found.cpu().numpy()], cosines).to_pandas()

    def item_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and float32 `[items, dim]`. Their products with `user_vectors` are the logits."""
        rows = torch.arange(len(self._events.item_ids), device=self.device)
        ids = self._events.item_ids.values.to_numpy(zero_copy_only=False).copy()
        return ids, read_vectors(self._search.items, rows).cpu().numpy()

    def user_vectors(self, users: Any = None, *, histories: Any = None) -> np.ndarray:
        """Float32 `[users, dim]`, for the `users` or `histories` that `recommend` takes."""
        _, owners, lists, source = self._queries_of(users, histories)
        vectors = np.empty((len(lists), len(self._search.tower.start)), np.float32)
        for batch in self._search.batches(np.where(lists < 0, 0, source.lengths[lists]), 1):
            with plain_modes():
                vectors[batch] = self._search.queries(source.take(lists[batch]), owners[batch]).cpu().numpy()
        return vectors

    @cached_property
    def _directions(self) -> torch.Tensor:
        return unit(torch.from_numpy(self.item_vectors()[1]).to(self.device))

    def _queries_of(self, users: Any, histories: Any) -> tuple[pa.Array, np.ndarray, np.ndarray, Histories]:
        """Who asks: by name, by position among the users, and by position among the histories returned."""
        if histories is None:
            names = self.user_ids if users is None else _as_ids(users, "users")
            owners = np.arange(len(names)) if users is None else self._events.user_ids.find(names, "users")
            return names, owners, owners, self._histories
        if users is not None:
            raise ConfigError("give users or histories, not both")
        lists = _as_column(histories, "histories")
        if not is_list(lists.type) and lists.null_count < len(lists):
            raise DataError('histories must be a list of lists of items, such as [["hat", "cap"]]')
        lists = lists if is_list(lists.type) else lists.cast(pa.list_(pa.string()))
        items = self._events.item_ids.find(plain(lists.flatten()), "histories")
        offsets, items = offsets_of(kept_lengths(items >= 0, bag_lengths(lists))), items[items >= 0]
        numbers = np.arange(len(lists))
        events = Histories(offsets, items, np.zeros(len(items), np.uint8))
        return pa.array(numbers), np.full(len(lists), -1), numbers, events

    def _allowed(self, allowed: Any) -> np.ndarray:
        rows = self._events.item_ids.find(_as_ids(allowed, "allowed"), "allowed")
        if not (rows >= 0).any():
            raise DataError(f"allowed has no item that the model knows, among its {len(rows):,}")
        return np.bincount(rows[rows >= 0], minlength=len(self._events.item_ids)) > 0

    def _table(
        self, names: tuple[str, str], query_ids: pa.Array, items: np.ndarray, scores: np.ndarray
    ) -> pa.Table:
        """From `[queries, k]`, where a score of -inf is no item, and NaN is none for the item."""
        rows, ranks = (scores != -np.inf).nonzero()
        found = self._events.item_ids.values.take(items[rows, ranks])
        columns = query_ids.take(rows), found, pa.array(scores[rows, ranks], from_pandas=True), ranks + 1
        return pa.table(list(columns), [*names, "score", "rank"])


def _checked_k(k: Any) -> int:
    require(
        "k", k, hasattr(k, "__index__") and not isinstance(k, bool) and k >= 1, "a whole number of at least 1"
    )
    return operator.index(k)


def _as_column(values: Any, name: str) -> pa.Array:
    if getattr(values, "ndim", 1) == 0:
        values = values.reshape(1)
    elif isinstance(values, str | bytes | int | float | UUID):
        values = [values]
    elif isinstance(values, Mapping) or getattr(values, "columns", None) is not None:
        raise DataError(f"{name} must be a list, an array or one column, got a {type(values).__name__}")
    elif hasattr(values, "__iter__") and not hasattr(values, "__getitem__"):  # A set, or a generator.
        values = list(values)
    (table,) = as_tables({name: values})
    return plain(table[0])


def _as_ids(values: Any, name: str) -> pa.Array:
    ids = _as_column(values, name)
    return read_ids(ids, name) if ids.type == pa.null() or is_binary(ids.type) else ids
