"""What to give up for a smaller artifact: which rows, and how many bits of each table."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from recsys.data import FeatureEncoder
from recsys.display import progress_bar
from recsys.errors import ConfigError
from recsys.jagged import JaggedBatch
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.ops import packing
from recsys.tables import TableSpec

Bits = dict[str, int]


def frequent_rows(specs: Sequence[TableSpec], encoder: FeatureEncoder, min_count: int) -> dict[str, Tensor]:
    """For each table with rows that training saw fewer than `min_count` times, a mask of the others."""
    masks = {}
    for spec in specs if min_count > 0 else ():
        counts = torch.from_numpy(encoder.row_counts(spec.name))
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
        tables: EmbeddingBagCollection,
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
            pruned = worth_pruning(self.specs, self.uniform(bits), masks)
            self.sizes[bits] = {
                spec.name: stored_bytes(spec, bits, pruned.get(spec.name)) for spec in self.specs
            }
            keep = seen | {name: seen[name] & mask for name, mask in pruned.items()}
            self._states[bits] = QuantizedEmbeddingBagCollection.from_float(
                tables, bits, search_range=search_range, keep=keep
            ).state_dict()

    def uniform(self, bits: int) -> Bits:
        return {spec.name: bits for spec in self.specs}

    def build(self, bits: Bits) -> QuantizedEmbeddingBagCollection:
        tables = QuantizedEmbeddingBagCollection(self.specs, bits=bits, device="meta")
        state = {key: self._states[own][key] for name, own in bits.items() for key in tables._keys_of(name)}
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
            f"even 8 bits lose {drop:.2g} of validation AUC, more than max_auc_drop={max_auc_drop}; "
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
