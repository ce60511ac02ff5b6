"""What to give up for a smaller artifact, which rows and how many bits, and what that costs."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recsys.config.commands import ExportSettings
from recsys.data import Batch, DataError, Loader, PreparedData, Split
from recsys.data.prefetch import map_ahead
from recsys.devices import choose_device
from recsys.display import progress_bar
from recsys.errors import ConfigError
from recsys.jagged import JaggedBatch
from recsys.layers import QuantizedEmbeddingBagCollection
from recsys.layers.collection import TrainableCollection
from recsys.metrics.scores import METRICS, Scores
from recsys.models import ClickModel
from recsys.ops.embedding import packing
from recsys.stored_fields import conforming
from recsys.tables import TableSpec

Bits = dict[str, int]
_BATCH_ROWS = 8192


def frequent_rows(
    specs: Sequence[TableSpec], row_counts: Callable[[str], np.ndarray], min_count: int
) -> dict[str, Tensor]:
    """For each table with rows that training saw fewer than `min_count` times, a mask of the others."""
    masks = {}
    for spec in specs if min_count > 0 else ():
        counts = torch.from_numpy(row_counts(spec.name))
        keep = counts >= min_count
        keep[counts.argmax()] = True  # The exported program reads some row even for a pruned id.
        if not keep.all():
            masks[spec.name] = keep
    return masks


def stored_bytes(spec: TableSpec, bits: int, keep: Tensor | None) -> int:
    size = packing.row_bytes(spec.embedding_dim, bits)
    if keep is None:
        return spec.num_embeddings * size
    return int(keep.count_nonzero()) * size + spec.num_embeddings * torch.int32.itemsize


def worth_pruning(specs: Sequence[TableSpec], bits: Bits, masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `masks` that save more bytes than their index map takes."""
    return {
        spec.name: masks[spec.name]
        for spec in specs
        if stored_bytes(spec, bits[spec.name], masks.get(spec.name))
        < stored_bytes(spec, bits[spec.name], None)
    }


def relative_error(weight: Tensor, tables: QuantizedEmbeddingBagCollection, name: str) -> float:
    """The norm of what a table lost, pruned rows included, over the norm of the table."""
    packed, index_map, bits = tables.table(name), tables.index_map(name), tables.bits[name]
    lost = total = 0.0
    for chunk in packing.row_chunks(weight):
        rows = packed[chunk] if index_map is None else packed[index_map[chunk]]
        decoded, exact = packing.unpack(rows, weight.shape[1], bits), weight[chunk].float()
        if index_map is not None:
            decoded *= index_map[chunk, None] >= 0
        lost += float(torch.dist(decoded, exact)) ** 2
        total += float(torch.linalg.vector_norm(exact)) ** 2
    return (lost / total) ** 0.5 if total else 0.0


class Candidates:
    """Quantized tables at any mix of bits. They hold only the rows that `batches` look up."""

    def __init__(
        self,
        tables: TrainableCollection,
        batches: Sequence[JaggedBatch],
        masks: Mapping[str, Tensor],
        *,
        search_range: bool,
    ) -> None:
        self.specs = tables.specs
        self.sizes: dict[int, dict[str, int]] = {}
        self._states = {}
        seen = _rows_seen(self.specs, batches)
        for bits in packing.BIT_WIDTHS:
            pruned = worth_pruning(self.specs, dict.fromkeys(seen, bits), masks)
            self.sizes[bits] = {
                spec.name: stored_bytes(spec, bits, pruned.get(spec.name)) for spec in self.specs
            }
            keep = seen | {name: seen[name] & mask for name, mask in pruned.items()}
            self._states[bits] = QuantizedEmbeddingBagCollection.from_float(
                tables, bits, search_range=search_range, keep=keep
            ).state_dict()

    def build(self, bits: Bits) -> QuantizedEmbeddingBagCollection:
        tables = QuantizedEmbeddingBagCollection(self.specs, bits=bits, device="meta")
        state = {
            key: self._states[width][key] for name, width in bits.items() for key in tables._keys_of(name)
        }
        tables.load_state_dict(state, assign=True)
        return tables


def _rows_seen(specs: Sequence[TableSpec], batches: Sequence[JaggedBatch]) -> dict[str, Tensor]:
    seen = {spec.name: torch.zeros(spec.num_embeddings, dtype=torch.bool) for spec in specs}
    owners = [spec.name for spec in specs for _ in spec.features]
    for batch in batches:
        for name, (start, end) in zip(owners, pairwise(batch.offsets[:: batch.batch_size]), strict=True):
            seen[name][batch.values[start:end]] = True
    return seen


def choose_bits(
    sizes: Mapping[int, Mapping[str, int]],
    auc_drop: Callable[[Bits], float],
    disturbance: Callable[[Bits], float],
    max_auc_drop: float,
) -> Bits:
    """A greedy search for the fewest bytes at which `auc_drop` is within the budget.

    Args:
        sizes: The bytes of each table, by bits and then by name.
        disturbance: How far the logits move. It orders the steps, being far less noisy than AUC.
    """
    names = list(sizes[8])
    for start in sorted(packing.BIT_WIDTHS):
        chosen = dict.fromkeys(names, start)
        if (drop := auc_drop(chosen)) <= max_auc_drop:
            break
    else:
        raise ConfigError(
            f"even 8 bits lose {drop:.2g} of a validation score, more than max_auc_drop={max_auc_drop}; "
            "raise it, or lower prune_below if that is set"
        )

    # One step takes one table to the next width. Those that disturb least per byte saved go first.
    widths = [bits for bits in packing.BIT_WIDTHS if bits <= start]
    steps, floor = [], disturbance(chosen)
    for name in progress_bar(names, desc="Probing tables", delay=2):
        before, price = floor, 0.0
        for wide, narrow in pairwise(widths):
            if (saved := sizes[wide][name] - sizes[narrow][name]) > 0:
                after = disturbance(chosen | {name: narrow})
                before, price = after, max(price, (after - before) / saved)
                steps.append((price, name, narrow))
    steps.sort(key=lambda step: step[0])
    for _, name, bits in progress_bar(steps, desc="Choosing bits", delay=2):
        if auc_drop(trial := chosen | {name: bits}) <= max_auc_drop:
            chosen = trial
    return chosen


class Scorer:
    """Lookups stay on the CPU, where the tables are, and only the tower runs on `device`.

    Args:
        recorded: The run's scores, under "valid" and "test". Rows that do not give them are a `DataError`.

    Attributes:
        before: The scores with the run's tables, by split.
    """

    def __init__(
        self, model: ClickModel, data: PreparedData, recorded: Mapping[str, Any], settings: ExportSettings
    ) -> None:
        self._model, self._settings, self._device = model, settings, choose_device(settings.device)
        self._tower = copy.deepcopy(model.tower).to(self._device)
        self._batches: dict[str, list[Batch]] = {}
        self._down_sampled = recorded.get("down_sampled", ())
        self.before: dict[str, Scores] = {}
        for name, split in (("valid", data.valid), ("test", data.test)):
            if recorded[name] is None:
                continue
            then = conforming(Scores, recorded[name])
            if not then.tasks and len(split) != then.rows:
                raise DataError(
                    f"{data.source} has changed: it gives {len(split):,} {name} rows, "
                    f"and the run had {then.rows:,}"
                )
            self._batches[name] = _sample(split, settings.max_rows)
            self.before[name] = now = self.scores(model.tables, name)
            (_, found), (error, known) = now.metric(then.error), then.metric(then.error)
            if (
                len(split) <= settings.max_rows
                and error
                and not math.isclose(found or 0, known or 0, rel_tol=1e-3)
            ):
                raise DataError(
                    f"the data has changed: its {name} rows give a {METRICS[error][0]} of {found or 0:.4f}, "
                    f"and the run recorded {known:.4f}"
                )

    def scores(self, tables: nn.Module, split: str, *, grouped: bool = True) -> Scores:
        metrics = self._model.tasks.metrics(down_sampled=split in self._down_sampled, sync_on_compute=False)
        batches = progress_bar(self._batches[split], desc=f"Scoring {split}", delay=2)
        for batch, logits in zip(batches, self._logits(tables, self._batches[split]), strict=True):
            metrics.update(logits, batch if grouped else replace(batch, groups=None))
        return metrics.compute()

    def compare(self, tables: nn.Module, split: str) -> dict[str, Any] | None:
        """None for a split that the run did not have."""
        if split not in self.before:
            return None
        return {"before": self.before[split].as_dict(), "after": self.scores(tables, split).as_dict()}

    def choose_bits(self, masks: Mapping[str, Tensor]) -> Bits:
        if "valid" not in self.before:
            raise ConfigError("bits=auto needs validation rows, but the run had none; give bits=8")
        before, batches, tables = self.before["valid"], self._batches["valid"], self._model.tables
        if cause := _why_no_auc(before):
            raise ConfigError(f"bits=auto needs a validation AUC, but {cause}; give bits=8")
        bags = [self._model.bags(batch.sparse) for batch in batches]
        candidates = Candidates(tables, bags, masks, search_range=self._settings.search_range)
        probe = batches[:1]  # Enough to order the steps of the search.
        exact = torch.cat([*self._logits(tables, probe)])

        def auc_drop(bits: Bits) -> float:
            return before.largest_drop(self.scores(candidates.build(bits), "valid", grouped=False))

        def disturbance(bits: Bits) -> float:
            return float((torch.cat([*self._logits(candidates.build(bits), probe)]) - exact).square().mean())

        assert self._settings.max_auc_drop is not None
        return choose_bits(candidates.sizes, auc_drop, disturbance, self._settings.max_auc_drop)

    def check_budget(self, tables: nn.Module) -> None:
        """Refuse tables that lose over `max_auc_drop` on the validation rows, or else on the test rows."""
        if (budget := self._settings.max_auc_drop) is None:
            return
        split = next(iter(self.before), None)
        if split is None or _why_no_auc(self.before[split]):
            cause = "the run had none" if split is None else _why_no_auc(self.before[split])
            raise ConfigError(f"max_auc_drop needs an AUC on held-out rows, but {cause}; leave it out")
        drop = self.before[split].largest_drop(self.scores(tables, split, grouped=False))
        if not drop <= budget:
            title = "validation" if split == "valid" else split
            raise ConfigError(
                f"bits={self._settings.bits} loses {drop:.2g} of a {title} score, more than "
                f"max_auc_drop={budget}; raise it, give bits=auto, or lower prune_below if that is set"
            )

    @torch.no_grad()
    def _logits(self, tables: nn.Module, batches: Sequence[Batch]) -> Iterator[Tensor]:
        def look_up(batch: Batch) -> tuple[Tensor, Any]:
            return batch.dense, tables(self._model.bags(batch.sparse))

        device = self._device
        # A tower on the CPU needs the cores itself.
        ahead = map if device.type == "cpu" else partial(map_ahead, share_of_cores=0.25)
        for dense, pooled in ahead(look_up, batches):  # type: ignore[operator]
            yield self._tower(dense.to(device), pooled.to(device)).cpu()


def _why_no_auc(scores: Scores) -> str | None:
    """None if every task has an AUC or, for a regression, an error."""
    for label, task in (scores.tasks or {"": scores}).items():
        if task.auc_undefined or not task.error:
            return f"{label and f'for {label} '}{task.auc_undefined or 'there are no rows'}"
    return None


def _sample(split: Split, max_rows: int) -> list[Batch]:
    if len(split) <= max_rows:
        return list(Loader(split, _BATCH_ROWS, shuffle=False).epoch(0))
    count = -(-max_rows // _BATCH_ROWS)
    return list(islice(Loader(split, max_rows // count, shuffle=True).epoch(0), count))
