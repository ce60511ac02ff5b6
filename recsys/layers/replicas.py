"""The gradient of replicated tables: summed over ranks as a dense one, so that no ids travel."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.distributed.ranks import Ranks
from recsys.kernels.arguments import Trace
from recsys.ops import passes
from recsys.ops.gradient import Gradient
from recsys.ops.layout import Layout, Table, cached_with_first, layout_of
from recsys.torch_private import copy_each_


def _height(tables: Sequence[Table]) -> int:
    return -(-sum(table.rows for table in tables) // len(tables))


def layout_of_sums(tables: Sequence[Table]) -> Layout:
    """A layout in which a dense gradient is the output gradient of a lookup with each row in its own bag.

    The batch is as tall as the mean table, and a taller table is folded over several features.
    """
    height = _height(tables)
    return layout_of(table._replace(num_features=-(-table.rows // height), mode="sum") for table in tables)


@cached_with_first
def _every_row(layout: Layout, device: torch.device) -> tuple[Trace, Tensor]:
    """The trace of that lookup, and whether each row is scaled by frequency."""
    bags, by_frequency = [], []
    for table, first_feature in zip(layout.tables, layout.first_features, strict=False):
        rows = torch.arange(table.rows, dtype=torch.int32, device=device)
        bags.append(
            rows // table.num_features * layout.num_features + rows % table.num_features + first_feature
        )
        by_frequency.append(torch.full_like(rows, table.by_frequency, dtype=torch.bool))
    keys = torch.arange(layout.num_keys, dtype=torch.int32, device=device)
    return Trace(keys, torch.cat(bags), None), torch.cat(by_frequency)


def average_over_ranks(ranks: Ranks, local: Gradient, tables: Sequence[int], layout: Layout) -> Gradient:
    """The mean of every rank's `local` gradient of `tables`, in the `layout_of_sums`. One all-reduce."""
    dtype, keys = local.output_gradient.dtype, local.trace.keys
    # Frequencies are known only once the ranks' counts are added.
    sums = passes.dense_gradient(
        Gradient(local.layout, local.trace, local.output_gradient, local.winners, by_frequency=False),
        tables,
        dtype,
    )
    counts = keys.new_zeros(layout.num_keys + 1).index_add_(0, keys, torch.ones_like(keys)).to(dtype)
    per_table = counts.split([*(table.rows for table in layout.tables), 1])
    trained_counts = [per_table[index] for index in tables]
    sums, *totals = ranks.sum_(torch.cat([sums, *trained_counts])).split(
        [len(sums), *map(len, trained_counts)]
    )
    copy_each_(trained_counts, totals)

    height, zero = _height(layout.tables), sums.new_zeros(())
    blocks = [zero.expand(height, table.num_features * table.dim) for table in layout.tables]
    sizes = [layout.tables[index].rows * layout.tables[index].dim for index in tables]
    for index, flat in zip(tables, sums.split(sizes), strict=True):
        blocks[index] = F.pad(flat, (0, blocks[index].numel() - len(flat))).view(height, -1)
    every_row, by_frequency = _every_row(layout, keys.device)
    counts = counts[:-1]
    trace = Trace(
        every_row.keys.where(counts > 0, layout.num_keys),
        every_row.bags,
        1 / (ranks.size * counts.clamp(min=1).where(by_frequency, 1)),
    )
    return Gradient(layout, trace, torch.cat(blocks, 1), by_frequency=False)
