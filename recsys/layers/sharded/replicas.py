"""The gradient of replicated tables: summed over ranks as a dense one, so that no ids travel."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from recsys.distributed.ranks import Ranks
from recsys.kernels.common.arguments import Trace, index_dtype
from recsys.ops.embedding import passes
from recsys.ops.embedding.gradient import Gradient
from recsys.ops.layout import Layout, Table, cached_with_first, layout_of


def layout_of_sums(tables: Sequence[Table]) -> Layout:
    """A layout in which a dense gradient is the output gradient of a lookup with each row in its own bag."""
    return layout_of((table._replace(num_features=1, mode="sum") for table in tables), stacked=True)


@cached_with_first
def _every_row(layout: Layout, device: torch.device) -> tuple[Trace, Tensor, int]:
    """The trace of that lookup, whether each row is scaled by frequency, and the unit of its output."""
    unit = math.gcd(*(table.dim for table in layout.tables))
    facts = torch.tensor([(table.rows, table.dim // unit, table.by_frequency) for table in layout.tables])
    tables = torch.repeat_interleave(facts[:, 0])
    units = facts[tables, 1]
    bags = (units.cumsum(0) - units) * len(facts) + tables
    keys = torch.arange(layout.num_keys, dtype=index_dtype(layout.num_keys), device=device)
    return Trace(keys, bags.to(device), None), facts[tables, 2].to(device, torch.bool), unit


def average_over_ranks(ranks: Ranks, local: Gradient, layout: Layout) -> Gradient:
    """The mean of every rank's `local` gradient, in the `layout_of_sums`. One all-reduce."""
    dtype, keys = local.output_gradient.dtype, local.trace.keys
    # Frequencies are known only once the ranks' counts are added.
    unscaled = replace(local, by_frequency=False)
    ascending, _ = unscaled.sort()
    sums = passes.dense_gradient(unscaled, range(len(layout.tables)), dtype).view(-1)
    every_row, by_frequency, unit = _every_row(layout, keys.device)
    counts = torch.searchsorted(ascending, every_row.keys, right=True).diff(prepend=keys.new_zeros(1))
    sums, counts = ranks.sum_(torch.cat([sums, counts.to(dtype)])).split([len(sums), len(counts)])
    trace = Trace(
        every_row.keys.where(counts > 0, layout.num_keys),
        every_row.bags,
        1 / (ranks.size * counts.clamp(min=1).where(by_frequency, 1)),
    )
    return Gradient(layout, trace, sums.view(-1, unit), by_frequency=False)
