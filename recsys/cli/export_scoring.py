"""Scoring a run's tower on its held-out rows, with its own tables or with quantized ones."""

import copy
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from recsys.cli.finished_run import HeldOut
from recsys.cli.launch import ConfigError
from recsys.data import Batch, DataError
from recsys.inference.tradeoffs import Bits, Candidates, choose_bits
from recsys.models import ClickModel
from recsys.training.metrics import ClickMetrics, Scores

# Enough to order the steps of the search.
_PROBE_BATCHES = 2


class Scorer:
    """Lookups stay on the CPU, where the tables are, and only the tower runs on `device`."""

    def __init__(self, model: ClickModel, held_out: Mapping[str, HeldOut], device: torch.device) -> None:
        self._tables, self._held_out, self._device = model.tables, held_out, device
        self._tower = copy.deepcopy(model.tower).to(device)
        self._before = {name: self._scores(model.tables, rows.batches) for name, rows in held_out.items()}
        for name, rows in held_out.items():
            found = self._before[name].logloss
            if rows.logloss is not None and not math.isclose(found, rows.logloss, rel_tol=1e-3):
                raise DataError(
                    f"the data has changed: its {name} rows give a log loss of {found:.4f}, "
                    f"and the run recorded {rows.logloss:.4f}"
                )

    def compare(self, tables: nn.Module) -> dict[str, tuple[Scores, Scores]]:
        """For each split, the scores with the run's tables and with these."""
        return {
            name: (self._before[name], self._scores(tables, rows.batches))
            for name, rows in self._held_out.items()
        }

    def choose_bits(self, masks: Mapping[str, Tensor], *, search_range: bool, max_auc_drop: float) -> Bits:
        before, batches = self._before["valid"], self._held_out["valid"].batches
        if before.auc is None:
            raise ConfigError(f"bits=auto needs a validation AUC, but {before.auc_undefined}; give bits=8")
        candidates = Candidates(self._tables, batches, masks, search_range=search_range)
        auc, probe = before.auc, batches[:_PROBE_BATCHES]
        exact = self._logits(self._tables, probe)

        def auc_drop(bits: Bits) -> float:
            return auc - (self._scores(candidates.build(bits), batches).auc or 0)

        def disturbance(bits: Bits) -> float:
            return float((self._logits(candidates.build(bits), probe) - exact).square().mean())

        return choose_bits(candidates.sizes, auc_drop, disturbance, max_auc_drop)

    @torch.no_grad()
    def _logits(self, tables: nn.Module, batches: Sequence[Batch]) -> Tensor:
        device = self._device
        parts = [self._tower(batch.dense.to(device), tables(batch.sparse).to(device)) for batch in batches]
        return torch.cat(parts).cpu()

    def _scores(self, tables: nn.Module, batches: Sequence[Batch]) -> Scores:
        metrics = ClickMetrics()
        labels = [batch.labels for batch in batches if batch.labels is not None]
        metrics.update(self._logits(tables, batches), torch.cat(labels))
        return metrics.compute()
