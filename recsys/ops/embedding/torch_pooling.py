"""The forward pass on PyTorch's vectorised ops."""

from collections.abc import Container, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.kernels.common.arguments import EVERY_ID_WINS, Bags, Packing, Trace, compute_dtype
from recsys.ops.embedding.gradient import Pooled, key_dtype
from recsys.ops.embedding.packing import unpack
from recsys.ops.faults import bad_id, bad_offsets
from recsys.ops.layout import Layout, Table


def checked_offsets(layout: Layout, bags: Bags) -> Tensor:
    """All `features * batch + 1` offsets, as int64."""
    num_bags, num_ids = layout.num_features * bags.batch_size, bags.ids.shape[0]
    if bags.offsets is None:
        return torch.arange(num_bags + 1, device=bags.ids.device) * (num_ids // num_bags)
    offsets = bags.offsets.long()
    if offsets.shape[0] == num_bags:
        offsets = F.pad(offsets, (0, 1), value=num_ids)
    bad = (offsets[:-1] > offsets[1:]) | (offsets[1:] > num_ids)
    bad[0] |= offsets[0] != 0
    if not bags.padded:
        bad[-1] |= offsets[-1] != num_ids
    if bad.any():
        bag = int(bad.nonzero()[0])
        start, end = offsets[bag : bag + 2].tolist()
        raise bad_offsets(layout.feature_tables[bag // bags.batch_size], bag, start, end, num_ids)
    return offsets


def ids_in_table(layout: Layout, table: Table, ids: Tensor) -> Tensor | None:
    """Which int64 `ids` are rows of the table, or None if all are. Raises unless bad ids are ignored."""
    if ids.numel() == 0:
        return None
    lowest, highest = map(int, ids.aminmax())
    if lowest >= 0 and highest < table.rows:
        return None
    if layout.out_of_range == "error":
        raise bad_id(table, lowest if lowest < 0 else highest)
    return (ids >= 0) & (ids < table.rows)


def check_bags(layout: Layout, bags: Bags, unchecked: Container[str] = ()) -> None:
    """Raise what a lookup of these bags would raise, but for the ids of the tables named in `unchecked`."""
    offsets = checked_offsets(layout, bags)[:: bags.batch_size].tolist()
    for table, (first, last) in zip(layout.tables, pairwise(layout.first_features), strict=True):
        if table.name not in unchecked:
            ids_in_table(layout, table, bags.ids[offsets[first] : offsets[last]].long())


def without_padding(table: Table, ids: Tensor, kept: Tensor | None) -> Tensor | None:
    if table.padding_idx is None:
        return kept
    return ids != table.padding_idx if kept is None else kept & (ids != table.padding_idx)


def sum_bags(source: Tensor, rows: Tensor, starts: Tensor, scales: Tensor | None) -> Tensor:
    """Sum `source[rows] * scales` over the bags that begin at `starts`, in fp32 or fp64."""
    dtype = compute_dtype(source.dtype) if scales is None else scales.dtype
    if source.numel() == 0 or rows.numel() == 0:
        return source.new_zeros((starts.shape[0], source.shape[1]), dtype=dtype)
    if source.dtype != dtype:
        source, rows = source.index_select(0, rows).to(dtype), torch.arange(len(rows), device=rows.device)
    # Detached, because a source that requires a gradient makes torch prepare for a backward pass.
    return F.embedding_bag(rows, source.detach(), starts, mode="sum", per_sample_weights=scales)


def max_bags(weight: Tensor, rows: Tensor, offsets: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """The maximum of each bag, and the index in `rows` that first reaches it: `len(rows)` in an empty bag."""
    values = weight.index_select(0, rows).to(compute_dtype(weight.dtype))
    if scales is not None:
        values *= scales[:, None]
    bag = torch.repeat_interleave(offsets.diff())[:, None].expand_as(values)
    pooled = values.new_zeros((len(offsets) - 1, weight.shape[1]))
    pooled.scatter_reduce_(0, bag, values, "amax", include_self=False)
    indices = torch.arange(len(rows), device=rows.device)[:, None]
    candidates = torch.where((values == pooled.gather(0, bag)) | values.isnan(), indices, len(rows))
    winners = torch.full_like(pooled, len(rows), dtype=torch.int64)
    return pooled, winners.scatter_reduce_(0, bag, candidates, "amin")


def packed_bags(
    table: Table,
    packed: Tensor,
    bits: int,
    index_map: Tensor | None,
    rows: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
) -> Tensor:
    if len(rows) == 0 or len(packed) == 0:
        return rows.new_zeros((len(offsets) - 1, table.dim), dtype=torch.float32)
    if index_map is not None:
        # A pruned row reads as zeros: any stored row, with weight 0.
        rows = index_map[rows].long()
        stored = (rows >= 0) & (rows < len(packed))
        rows, scales = rows * stored, stored.float() if scales is None else scales * stored
    if table.mode == "max" or not packed.is_cpu:
        values = unpack(packed.index_select(0, rows), table.dim, bits)
        values = values if scales is None else values * scales[:, None]
        positions = torch.arange(len(rows), device=rows.device)
        return F.embedding_bag(positions, values, offsets[:-1], mode=table.mode)
    # These ops sum whatever mode they are given, and decode the spare codes of a last byte too.
    width = "byte" if bits == 8 else f"{bits}bit"
    add_up = getattr(torch.ops.quantized, f"embedding_bag_{width}_rowwise_offsets")
    pooled = add_up(packed, rows, offsets, per_sample_weights=scales, include_last_offset=True)[
        :, : table.dim
    ]
    return pooled / offsets.diff().clamp_(min=1)[:, None] if table.mode == "mean" else pooled


def _example_major(per_bag: Tensor, table: Table, batch_size: int) -> Tensor:
    """`[features * batch, dim]` as `[batch, features * dim]`."""
    if table.num_features == 1:
        return per_bag
    return per_bag.view(table.num_features, batch_size, table.dim).transpose(0, 1).flatten(1)


def pool(
    layout: Layout,
    weights: Sequence[Tensor],
    packing: Packing | None,
    bags: Bags,
    result: Pooled,
    traced: bool,
    side_stream: object,
    slots: Tensor | None,
) -> Pooled:
    """Fill the tensors of `result`, and return it with the trace if that is asked for."""
    batch_size, device = bags.batch_size, bags.ids.device
    dtype = compute_dtype(weights[0].dtype)
    all_ids, all_offsets = bags.ids.long(), checked_offsets(layout, bags)
    all_scales = None if bags.per_sample_weights is None else bags.per_sample_weights.to(dtype)
    first_bags = [feature * batch_size for feature in layout.first_features]
    spans = pairwise(all_offsets[first_bags].tolist())
    keys = torch.full_like(all_ids, layout.num_keys, dtype=key_dtype(layout)) if traced else None

    for index, (table, weight, (first, last)) in enumerate(zip(layout.tables, weights, spans, strict=True)):
        ids, scales = all_ids[first:last], None if all_scales is None else all_scales[first:last]
        offsets = all_offsets[first_bags[index] : first_bags[index + 1] + 1] - first
        valid = ids_in_table(layout, table, ids)
        trained = without_padding(table, ids, valid)
        if keys is not None:
            table_keys = ids + layout.first_keys[index]
            keys[first:last] = table_keys if trained is None else table_keys.where(trained, layout.num_keys)
        kept = valid if layout.reads_padding else trained
        if slots is not None:
            ids = slots[first:last].long()
        if kept is not None:
            ids, scales = ids[kept], None if scales is None else scales[kept]
            offsets = F.pad(kept.cumsum(0), (1, 0))[offsets]

        columns = slice(*layout.first_columns[index : index + 2])
        if packing is not None:
            pooled = packed_bags(
                table, weight, packing.bits[index], packing.index_maps.get(index), ids, offsets, scales
            )
        elif table.mode == "max":
            pooled, winners = max_bags(weight, ids, offsets, scales)
            if result.winners is not None:
                positions = torch.arange(first, last, device=device)
                positions = F.pad(positions if kept is None else positions[kept], (0, 1), value=-1)
                result.winners[:, columns] = _example_major(positions[winners], table, batch_size)
        else:
            pooled = sum_bags(weight, ids, offsets[:-1], scales)
            if table.mode == "mean":
                pooled /= offsets.diff().clamp_(min=1)[:, None]
            if result.winners is not None:
                result.winners[:, columns] = EVERY_ID_WINS
        result.output[:, columns] = _example_major(pooled, table, batch_size)
        if result.counts is not None:
            result.counts[first_bags[index] : first_bags[index + 1]] = offsets.diff()

    if keys is None:
        return result
    return result._replace(trace=_trace(layout, bags, keys, all_offsets, result.counts, dtype))


def mean_divisors(layout: Layout, counts: Tensor) -> Tensor:
    """What each bag's sum is divided by, `[features, batch]`."""
    averaged = torch.tensor([table.mode == "mean" for table in layout.feature_tables], device=counts.device)
    return counts.view(layout.num_features, -1).clamp(min=1).where(averaged[:, None], 1)


def _trace(
    layout: Layout, bags: Bags, keys: Tensor, offsets: Tensor, counts: Tensor | None, dtype: torch.dtype
) -> Trace:
    bag = torch.repeat_interleave(offsets.diff())
    bag = F.pad(bag, (0, len(keys) - len(bag)))
    numbers = torch.arange(len(offsets) - 1, dtype=torch.int32, device=keys.device)
    example_major = numbers.view(bags.batch_size, layout.num_features).T.flatten()
    scales = None if bags.per_sample_weights is None else bags.per_sample_weights.to(dtype, copy=True)
    if counts is not None:
        scales = (1 if scales is None else scales) / mean_divisors(layout, counts).flatten()[bag].to(dtype)
    return Trace(keys, example_major.index_select(0, bag), scales)


def gather_cells(layout: Layout, weight: Tensor, ids: Tensor, output: Tensor, keys: Tensor | None) -> None:
    """Fill `output[n, d] = weight[ids[n, d], d]`, and `keys` with each cell's flat index."""
    (table,) = layout.tables
    ids = ids.view(output.shape).long()
    valid = ids_in_table(layout, table, ids)
    output.copy_(weight.gather(0, ids) if valid is None else weight.gather(0, ids * valid).where(valid, 0))
    if keys is not None:
        cells = ids * table.dim + torch.arange(table.dim, device=ids.device)
        trained = without_padding(table, ids, valid)
        keys.copy_((cells if trained is None else cells.where(trained, weight.numel())).flatten())
