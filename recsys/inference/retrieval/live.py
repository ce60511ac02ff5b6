"""A retriever in a server, which adds a user's posted events to those of its log."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from recsys.data.arrays import find_hashes, hash_text, mix
from recsys.data.derive.columns import newest_events
from recsys.data.derive.event_log import EventLog
from recsys.data.derive.events import copy_numbers
from recsys.data.derive.live_state import LiveState
from recsys.data.derive.periods import NEVER
from recsys.data.events.log import TEST, Histories
from recsys.data.events.reading import schema_of_events
from recsys.data.parse.rows import TIME
from recsys.data.parse.values import read_ids
from recsys.data.schema import History, Schema
from recsys.inference.retrieval.recommender import Recommender

_MOST_POSTED = 1000  # Of one user's events.


class LiveRecommender(Recommender):
    """
    Attributes:
        state: It has one history, of each user's posted events.
    """

    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__(folder, device, mapped=True)
        (user, item), times = self.columns, self._events.times
        schema = schema_of_events(self.columns, self._schema or Schema("", (), ()))
        self._posted = History(" posted", item, (user,), schema.label or None, _MOST_POSTED, 0, False, ())
        bounds = np.array([times.min(), times.max()] if schema.time else [], np.int64)
        # Its log has every event, so `_queries_of` tells which posted ones are new, and none is presumed.
        stored = EventLog(bounds=bounds, event_ids=np.zeros(1, np.uint64))
        self.state = LiveState(replace(schema, histories=(self._posted,)), stored, {})

    @property
    def synthetic_mark(self) -> dict[str, str]:
        return {}

    def follow(self, state: LiveState) -> None:
        self.state = state

    def warm_up(self, _: int) -> np.ndarray:
        """Build what the first call would. Returns a user's vector."""
        self.best(self.user_ids[0].as_py(), None, 1)
        return self.user_vectors(self.user_ids[:1])

    def best(
        self,
        user: Any,
        history: list[Any] | None,
        k: int,
        exclude_seen: bool | None = None,
        allowed: Any = None,
    ) -> tuple[list[Any], list[float | None]]:
        """One user's items and their scores. A `history` takes the place of the user's own."""
        users, histories = ([user], None) if history is None else (None, [history])
        ((found, _),) = self.recommend_in_pieces(
            users, k, exclude_seen=exclude_seen, allowed=allowed, histories=histories
        )
        return found["item"].to_pylist(), found["score"].to_pylist()

    def _queries_of(self, users: Any, histories: Any) -> tuple[pa.Array, np.ndarray, np.ndarray, Histories]:
        names, owners, *_ = queries = super()._queries_of(users, histories)
        if histories is not None or not self.state.event_log.posted:
            return queries
        key = {self.columns[0]: hash_text(read_ids(names, "user")), TIME: np.array([NEVER])}
        _, times, hashes, _ = newest_events(key, self._posted, self.state.event_log)[0]
        events, (owner,) = self._events, owners
        stored = slice(*events.offsets[owner : owner + 2]) if owner >= 0 else slice(0)
        items, stored_items = find_hashes(events.item_ids.hashes, hashes), events.items[stored]
        stored_times = events.times[stored]
        if self.state.schema.time is None:  # The posted ones then follow the others, in their order.
            times, stored_times = np.zeros_like(items), np.zeros(len(stored_items), np.int64)
        ids, known = _ids(items, times), np.sort(_ids(stored_items, stored_times))
        order, is_new = ids.argsort(kind="stable"), items < len(events.item_ids)
        copies = known.searchsorted(ids[order], "right") - known.searchsorted(ids[order])
        is_new[order] &= copy_numbers(ids[order]) >= copies
        if not is_new.any():
            return queries
        order = (times := np.append(stored_times, times[is_new])).argsort(kind="stable")
        merged = replace(
            events,
            offsets=np.array([0, len(order)]),
            items=np.append(stored_items, items[is_new])[order],
            times=times[order],
            splits=np.zeros(len(order), np.uint8),
        )
        return names, owners, np.zeros(1, np.int64), merged.histories(TEST)


def _ids(items: np.ndarray, times: np.ndarray) -> np.ndarray:
    return mix(items.astype(np.uint64)) ^ times.view(np.uint64)
