"""A retriever's batches: the users' events end to end, cut into rows, and the items to score them against.

Every full batch has the same shapes and no padding, however long the histories are, so a step can be
replayed as a CUDA graph. The cuts move with each epoch's order of users.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from recsys.data.arrays import mix, offsets_of, permutation, spread_ranges
from recsys.data.batch import Batch
from recsys.data.cache.loader import BaseLoader
from recsys.data.encode.records import Column
from recsys.data.events.log import Events, Histories
from recsys.data.prefetch import map_ahead
from recsys.jagged import JaggedBatch

# In training, so many items are known only by their features, as a new one will be.
_WITHOUT_ID = 0.1
# And so many users by their items alone, as in `recommend(histories=...)`.
_WITHOUT_CONTEXT = 0.25
# Primes above any history's length: steps of one reach each of its places once.
_STRIDES = np.array([2147483647, 2147483629, 2147483587, 2147483579, 2147483563, 2147483549, 2147483543])


class EventSplit:
    """The events of one split."""

    def __init__(self, events: Events, split: int) -> None:
        self.events, self.split, self._size = events, split, int(np.count_nonzero(events.splits == split))

    def __len__(self) -> int:
        return self._size

    @cached_property
    def histories(self) -> Histories:
        return self.events.histories(self.split, self.split)

    @cached_property
    def counts(self) -> np.ndarray:
        """Of each item."""
        return np.bincount(self.histories.items, minlength=len(self.events.item_ids))


class _Bags(NamedTuple):
    offsets: np.ndarray
    rows: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class Entities:
    """The encoded features of all items, and after them of all users if they have any. -1 has none.

    Attributes:
        trained: The items that have a training event.
        optional: The feature of the item's id, if items have others.
    """

    features: Mapping[str, _Bags]
    dense: np.ndarray
    num_items: int
    trained: np.ndarray
    optional: str | None

    @classmethod
    def of(
        cls,
        columns: Mapping[str, tuple[Column, float]],
        dense: np.ndarray,
        counts: np.ndarray,
        optional: str | None,
    ) -> Self:
        """Each column comes with its weight, which the ids of a list share."""
        features = {}
        for name, (column, scale) in columns.items():
            lengths = np.ones(len(dense), np.int64) if column.lengths is None else column.lengths
            weights = (
                scale * lengths.repeat(lengths) ** -0.5 * (1 if column.weights is None else column.weights)
            )
            features[name] = _Bags(offsets_of(lengths), column.values, weights.astype(np.float32))
        dense = np.pad(dense, ((0, 1), (0, 0))) * np.float32(max(dense.shape[1], 1) ** -0.5)
        return cls(features, np.ascontiguousarray(dense), len(counts), np.flatnonzero(counts), optional)

    def __len__(self) -> int:
        return len(self.dense) - 1

    @property
    def has_users(self) -> bool:
        return len(self) > self.num_items

    @property
    def bag_sizes(self) -> dict[str, float]:
        return {name: max(len(bags.rows) / len(self), 1) for name, bags in self.features.items()}

    def candidates(self, batch_size: int, negatives: int) -> int:
        """How many items a step scores: all, unless a sample is smaller."""
        return min(len(self.trained), batch_size + 1 + negatives)

    def in_a_step(self, batch_size: int, negatives: int) -> int:
        return self.candidates(batch_size, negatives) + batch_size * self.has_users

    def read(self, entities: np.ndarray, without_id: np.ndarray | None = None) -> Batch:
        lengths, rows, weights = [], [], []
        for name, bags in self.features.items():
            starts = bags.offsets[entities]
            lengths.append(np.where(entities < 0, 0, bags.offsets[entities + 1] - starts))
            if name == self.optional and without_id is not None:
                lengths[-1][without_id] = 0
            places = spread_ranges(starts, lengths[-1])
            rows.append(bags.rows[places])
            weights.append(bags.weights[places])
        sparse = JaggedBatch(
            torch.from_numpy(np.concatenate(rows, dtype=np.int64)),
            torch.from_numpy(offsets_of(np.concatenate(lengths))),
            num_features=len(lengths),
            weights=torch.from_numpy(np.concatenate(weights)) if len(lengths) > 1 else None,
            keys=tuple(self.features),
        )
        return Batch(torch.from_numpy(self.dense[entities]), sparse)


@dataclass(frozen=True, eq=False, kw_only=True)
class EventBatch(Batch):
    """`dense` and `sparse` are of the candidates and then, if users have features, of each place's user.

    Attributes:
        sequences: `[3, rows, length]`. For each place, the candidate that its user took before, or -1; a
            number that is equal for one user's places; and the gap before that earlier event.
        labels: `[events]`, the candidate that was taken at each place. Any further places are padding.
        weights: `[2, candidates]`: how often each was drawn, and the log of its chance in a draw. None if the
            candidates are the whole catalogue.
    """

    sequences: Tensor

    @property
    def more_inputs(self) -> tuple[Tensor, ...]:
        return (self.sequences,)


class EventLoader(BaseLoader):
    """Yields every event once per epoch. Each rank gets whole rows of the batch, and all its candidates."""

    split: EventSplit

    def __init__(
        self,
        split: EventSplit,
        entities: Entities,
        batch_size: int,
        length: int,
        negatives: int,
        **options: Any,
    ) -> None:
        super().__init__(split, batch_size, **options)
        self._entities, self._length, self._negatives = entities, min(length, batch_size), negatives

    def _places(self, step: int) -> int:
        """Of each rank, with any padding."""
        return -(-self.global_rows(step) // (self._length * self.world_size)) * self._length

    def _slice(self, step: int) -> slice:
        places, events = self._places(step), self.global_rows(step)
        return slice(min(self.rank * places, events), min((self.rank + 1) * places, events))

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[Batch]:
        histories = self.split.histories
        users = permutation(len(histories), self.seed, epoch)
        bounds = offsets_of(histories.lengths[users])
        device = torch.cuda.current_device() if self.pin_memory else None

        def read(step: int) -> Batch:
            places = step * self.batch_size + np.arange(self.global_rows(step))
            turns = bounds.searchsorted(places, "right") - 1
            batch = self._batch(epoch, step, users[turns], places - bounds[turns])
            if device is not None:
                torch.cuda.set_device(device)
            return batch if device is None else batch.pin_memory()

        return map_ahead(read, range(start_step, len(self)), share_of_cores=0.5)

    def _draw(self, values: np.ndarray, *key: int) -> np.ndarray:
        """From 0 to 2**32, for each of `values`."""
        start = np.random.PCG64([self.seed, *key]).random_raw(1)
        return (mix(values.astype(np.uint64) + start) >> np.uint64(32)).astype(np.int64)

    def _batch(self, epoch: int, step: int, users: np.ndarray, positions: np.ndarray) -> EventBatch:
        histories, entities = self.split.histories, self._entities
        steps = np.stack([positions, positions - 1])
        if not self.split.events.is_ordered:
            shuffle = self._draw(users, epoch, 0, 1)
            steps = (steps * _STRIDES[shuffle % len(_STRIDES)] + (shuffle >> 4)) % histories.lengths[users]
        events, earlier = histories.offsets[users] + steps
        is_first, has_context = positions == 0, self._draw(users, epoch, 0, 2) >= _WITHOUT_CONTEXT * 2**32
        targets = histories.items[events]
        inputs = np.where(is_first, targets, histories.items[earlier])
        candidates, draws = self._candidates(targets, inputs[0], epoch, step)
        inputs = np.where(is_first, -1, candidates.searchsorted(inputs))
        sequences = np.stack([inputs, users, histories.gaps[earlier] * (has_context & ~is_first)])

        local = self._slice(step)
        padding = (0, self._places(step) - (local.stop - local.start))
        sequences = np.pad(sequences[:, local], ((0, 0), padding), constant_values=-1)
        unused = entities.candidates(self.batch_size, self._negatives) - len(candidates)
        looked_up = np.pad(candidates, (0, unused), constant_values=-1)
        if entities.has_users:
            owners = np.where(has_context, users + entities.num_items, -1)[local]
            looked_up = np.append(looked_up, np.pad(owners, padding, constant_values=-1))
        batch = entities.read(looked_up, self._draw(looked_up, epoch, step, 3) < _WITHOUT_ID * 2**32)
        return EventBatch(
            batch.dense,
            batch.sparse,
            sequences=torch.from_numpy(sequences.reshape(3, -1, self._length)),
            labels=torch.from_numpy(candidates.searchsorted(targets[local])),
            weights=None if draws is None else torch.from_numpy(np.pad(draws, ((0, 0), (0, unused)))),
        )

    def _candidates(
        self, targets: np.ndarray, first_input: int, epoch: int, step: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Sorted. A sample is the batch's own items, which are drawn by popularity, and uniform ones."""
        trained, negatives = self._entities.trained, self._negatives
        if self._entities.candidates(self.batch_size, negatives) == len(trained):
            return trained, None
        uniform = trained[self._draw(np.arange(negatives), epoch, step, 4) * len(trained) >> 32]
        candidates, times = np.unique(np.concatenate([targets, uniform, [first_input]]), return_counts=True)
        times[candidates.searchsorted(first_input)] -= 1
        expected = self.split.counts[candidates] * len(targets) / len(self.split) + negatives / len(trained)
        return candidates, np.stack([times, np.log(expected / times.sum())]).astype(np.float32)
