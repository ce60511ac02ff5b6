"""The quantized lookup on PyTorch's vectorised ops."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.kernels.arguments import Bags
from recsys.ops.layout import Layout
from recsys.ops.packing import unpack
from recsys.ops.torch_pooling import checked_offsets, ids_in_table, without_padding

_SUM_OPS = {
    8: "embedding_bag_byte_rowwise_offsets",
    4: "embedding_bag_4bit_rowwise_offsets",
    2: "embedding_bag_2bit_rowwise_offsets",
}


def pool(
    layout: Layout,
    tables: Sequence[Tensor],
    bits: Sequence[int],
    index_maps: Sequence[Tensor | None],
    bags: Bags,
    output: Tensor,
) -> None:
    """Fill `output`. The batch is not empty."""
    all_ids, all_offsets = bags.ids.long(), checked_offsets(layout, bags)
    all_scales = None if bags.per_sample_weights is None else bags.per_sample_weights.float()
    first_bags = [feature * bags.batch_size for feature in layout.first_features]
    spans = pairwise(all_offsets[first_bags].tolist())

    for index, (table, (first, last)) in enumerate(zip(layout.tables, spans, strict=True)):
        rows, scales = all_ids[first:last], None if all_scales is None else all_scales[first:last]
        offsets = all_offsets[first_bags[index] : first_bags[index + 1] + 1] - first
        used = without_padding(table, rows, ids_in_table(layout, table, rows))
        if used is not None:
            rows, scales = rows[used], None if scales is None else scales[used]
            offsets = F.pad(used.cumsum(0), (1, 0))[offsets]
        packed, index_map = tables[index], index_maps[index]
        if index_map is not None:
            # A pruned row reads as zeros: any stored row, with weight 0.
            rows = index_map[rows].long()
            stored = (rows >= 0) & (rows < len(packed))
            rows, scales = rows * stored, stored.float() if scales is None else scales * stored

        pooled = _pool_table(packed, table.dim, bits[index], table.mode, rows, offsets, scales)
        target = output[:, slice(*layout.first_columns[index : index + 2])]
        target.unflatten(1, (-1, table.dim)).copy_(pooled.unflatten(0, (-1, bags.batch_size)).transpose(0, 1))


def _pool_table(
    packed: Tensor, dim: int, bits: int, mode: str, rows: Tensor, offsets: Tensor, scales: Tensor | None
) -> Tensor:
    if len(rows) == 0 or len(packed) == 0:
        return rows.new_zeros((len(offsets) - 1, dim), dtype=torch.float32)
    if mode == "max" or not packed.is_cpu:
        values = unpack(packed.index_select(0, rows), dim, bits)
        values = values if scales is None else values * scales[:, None]
        positions = torch.arange(len(rows), device=rows.device)
        return F.embedding_bag(positions, values, offsets[:-1], mode=mode)
    # These ops sum whatever mode they are given, and decode the spare codes of a last byte too.
    add_up = getattr(torch.ops.quantized, _SUM_OPS[bits])
    pooled = add_up(packed, rows, offsets, per_sample_weights=scales, include_last_offset=True)[:, :dim]
    return pooled / offsets.diff().clamp_(min=1)[:, None] if mode == "mean" else pooled
