"""Scoring a run's tower on its held-out rows, with its own tables or with quantized ones."""

import copy
import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from recsys.data import Batch, DataError, Loader, PreparedData, Split
from recsys.errors import ConfigError
from recsys.inference.tradeoffs import Bits, Candidates, choose_bits
from recsys.metrics import Scores
from recsys.models import ClickModel

_BATCH_ROWS = 4096
# Enough to order the steps of the search.
_PROBE_BATCHES = 2


class Scorer:
    """Lookups stay on the CPU, where the tables are, and only the tower runs on `device`.

    Args:
        recorded: The run's scores, under "valid" and "test". Rows that do not give them are a `DataError`.
        max_rows: A larger split is scored on a seeded sample of this size.

    Attributes:
        before: The scores with the run's tables, by split.
    """

    def __init__(
        self,
        model: ClickModel,
        data: PreparedData,
        recorded: Mapping[str, Any],
        max_rows: int,
        device: torch.device,
    ) -> None:
        self._model, self._device = model, device
        self._tower = copy.deepcopy(model.tower).to(device)
        self._batches: dict[str, list[Batch]] = {}
        self.before: dict[str, Scores] = {}
        for name, split in (("valid", data.valid), ("test", data.test)):
            rows, logloss = recorded[name]["rows"], recorded[name]["logloss"]
            if len(split) != rows:
                raise DataError(
                    f"{data.source} has changed: it gives {len(split):,} {name} rows, "
                    f"and the run had {rows:,}"
                )
            self._batches[name] = _sample(split, max_rows)
            self.before[name] = found = self.scores(model.tables, name)
            if rows <= max_rows and not math.isclose(found.logloss, logloss, rel_tol=1e-3):
                raise DataError(
                    f"the data has changed: its {name} rows give a log loss of {found.logloss:.4f}, "
                    f"and the run recorded {logloss:.4f}"
                )

    def scores(self, tables: nn.Module, split: str) -> Scores:
        batches, task = self._batches[split], self._model.task
        metrics = task.metrics(sync_on_compute=False)
        metrics.update(
            self._logits(tables, batches), torch.cat([batch.label(task.label) for batch in batches])
        )
        return metrics.compute()

    def choose_bits(self, masks: Mapping[str, Tensor], *, search_range: bool, max_auc_drop: float) -> Bits:
        before, batches, tables = self.before["valid"], self._batches["valid"], self._model.tables
        if before.auc is None:
            raise ConfigError(f"bits=auto needs a validation AUC, but {before.auc_undefined}; give bits=8")
        bags = [self._model.bags(batch.sparse) for batch in batches]
        candidates = Candidates(tables, bags, masks, search_range=search_range)
        auc, probe = before.auc, batches[:_PROBE_BATCHES]
        exact = self._logits(tables, probe)

        def auc_drop(bits: Bits) -> float:
            return auc - (self.scores(candidates.build(bits), "valid").auc or 0)

        def disturbance(bits: Bits) -> float:
            return float((self._logits(candidates.build(bits), probe) - exact).square().mean())

        return choose_bits(candidates.sizes, auc_drop, disturbance, max_auc_drop)

    @torch.no_grad()
    def _logits(self, tables: nn.Module, batches: Sequence[Batch]) -> Tensor:
        inputs = ((batch.dense, tables(self._model.bags(batch.sparse))) for batch in batches)
        device = self._device
        return torch.cat([self._tower(dense.to(device), pooled.to(device)) for dense, pooled in inputs]).cpu()


def _sample(split: Split, max_rows: int) -> list[Batch]:
    if len(split) <= max_rows:
        return list(Loader(split, _BATCH_ROWS, shuffle=False).epoch(0))
    count = -(-max_rows // _BATCH_ROWS)
    return list(islice(Loader(split, max_rows // count, shuffle=True).epoch(0), count))
