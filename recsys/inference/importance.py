"""Permutation importance: how much worse a model scores once a feature is shuffled between the rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsys.data import Batch, read_batches
from recsys.display import progress_bar
from recsys.inference.predictor import Predictor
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
        self._ids = _joined([batch.sparse for batch in batches], "values", "weights")
        lengths = [batch.sparse.lengths.long() for batch in batches]
        # Each bag's length and its start among the joined ids, `[features, rows]`.
        ends = (
            torch.cat([part.flatten() for part in lengths])
            .cumsum(0)
            .split([part.numel() for part in lengths])
        )
        self._lengths = torch.cat(lengths, dim=1)
        self._starts = torch.cat(
            [end.view_as(part) - part for end, part in zip(ends, lengths, strict=True)], dim=1
        )

    def take(self, rows: Tensor, others: Tensor, dense: Sequence[str], sparse: Sequence[str]) -> Batch:
        """`rows`, but with these dense and sparse features of `others`."""

        def source_rows(keys: Sequence[str] | None, swapped: Sequence[str]) -> Tensor:
            return torch.where(
                torch.tensor([key in swapped for key in keys or ()], dtype=torch.bool)[:, None], others, rows
            )

        first, bags = self._first, source_rows(self._first.sparse.keys, sparse)
        lengths, starts = (part.gather(1, bags).flatten() for part in (self._lengths, self._starts))
        offsets = pad(lengths.cumsum(0), (1, 0))
        places = torch.arange(int(offsets[-1])) + (starts - offsets[:-1]).repeat_interleave(lengths)
        ids: Any = {name: part[places] for name, part in self._ids.items()}
        parts: Any = {name: part[rows] for name, part in self._parts.items()}
        parts["dense"] = self._parts["dense"].gather(0, source_rows(first.dense_keys, dense).T)
        sparse_part = replace(first.sparse, offsets=offsets.to(ids["values"].dtype), **ids)
        return replace(first, sparse=sparse_part, groups=None, **parts)


def _joined(owners: Sequence[object], *names: str) -> dict[str, Tensor]:
    present = [name for name in names if getattr(owners[0], name) is not None]
    return {name: torch.cat([getattr(owner, name) for owner in owners]) for name in present}
