"""Permutation importance: how much worse a model scores once a feature is shuffled between the rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from recsys.data import Batch, read_batches
from recsys.data.arrays import spread_ranges
from recsys.display import progress_bar
from recsys.inference.predictor import Predictor
from recsys.jagged import JaggedBatch
from recsys.metrics.scores import Scores, TaskScores

MOST_ROWS = 200_000
_BATCH_ROWS = 8192


def permutation_importance(
    predictor: Predictor, rows: Any, form: Mapping[str, Any]
) -> dict[str, dict[str, float]]:
    """By feature, the most important first, and then by label: `advantage_over` the shuffled rows' scores.

    All that comes from one column, history or rate is shuffled together. The first `MOST_ROWS` rows count.
    """
    batches: list[Batch] = []
    for batch in read_batches(rows, predictor.encoder, labels=True, form=form):
        predictor.require_labels(batch)
        batches.append(batch)
        if sum(map(len, batches)) >= MOST_ROWS:
            break
    held, tasks = _Rows(batches), predictor.model.tasks
    others = torch.randperm(held.count, generator=torch.Generator().manual_seed(0))

    def score(dense: Sequence[str] = (), sparse: Sequence[str] = ()) -> Scores:
        metrics = tasks.metrics(sync_on_compute=False)
        for positions in torch.arange(held.count).split(_BATCH_ROWS):
            batch = held.take(positions, others[positions], dense, sparse)
            metrics.update(predictor.run(batch), batch)
        return metrics.compute()

    labels, unshuffled, found = predictor.encoder.schema.targets, score().per_task, {}
    for name, parts in progress_bar(predictor.encoder.sources.items(), desc="Shuffling features", delay=2):
        drops = map(TaskScores.advantage_over, unshuffled, score(*parts).per_task)
        found[name] = dict(zip(labels, drops, strict=True))
    return dict(sorted(found.items(), key=lambda item: -next(iter(item[1].values()))))


class _Rows:
    """Batches, joined so that a row can take some of its features from another."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._first, self.count = batches[0], min(sum(map(len, batches)), MOST_ROWS)
        self._parts = _joined(batches, "dense", "labels", "weights")
        bags = [batch.sparse for batch in batches]
        self._ids = _joined(bags, "values", "weights")
        # Each bag's length and its start among the joined ids, `[features, rows]`.
        self._lengths = torch.cat([part.lengths for part in bags], dim=1)
        placed = zip(accumulate((len(part.values) for part in bags), initial=0), bags, strict=False)
        starts = [first + part.offsets[:-1].view_as(part.lengths).long() for first, part in placed]
        self._starts = torch.cat(starts, dim=1)

    def take(self, rows: Tensor, others: Tensor, dense: Sequence[str], sparse: Sequence[str]) -> Batch:
        """`rows`, but with these dense and sparse features of `others`."""

        def source_rows(keys: Sequence[str] | None, swapped: Sequence[str]) -> Tensor:
            is_swapped = torch.tensor([key in swapped for key in keys or ()], dtype=torch.bool)
            return torch.where(is_swapped[:, None], others, rows)

        first, bags = self._first, source_rows(self._first.sparse.keys, sparse)
        lengths, starts = self._lengths.gather(1, bags), self._starts.gather(1, bags)
        places = spread_ranges(starts.flatten().numpy(), lengths.flatten().numpy())
        ids: Any = {name: part[places] for name, part in self._ids.items()}
        parts: Any = {name: part[rows] for name, part in self._parts.items()}
        parts["dense"] = self._parts["dense"].gather(0, source_rows(first.dense_keys, dense).T)
        parts["sparse"] = JaggedBatch.from_lengths(lengths=lengths, keys=first.sparse.keys, **ids)
        return replace(first, groups=None, **parts)


def _joined(owners: Sequence[object], *names: str) -> dict[str, Tensor]:
    present = [name for name in names if getattr(owners[0], name) is not None]
    return {name: torch.cat([getattr(owner, name) for owner in owners]) for name in present}
