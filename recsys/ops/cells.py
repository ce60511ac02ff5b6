"""Gradients of a lookup in which each column has its own id.

Seen as a table of one column with a row per cell, it is an ordinary lookup of one-id bags.
"""

import torch
from torch import Tensor

from recsys.kernels.arguments import Trace, index_dtype
from recsys.ops.gradient import Gradient
from recsys.ops.layout import Layout, cached_with_first, layout_of


@cached_with_first
def _flattened(layout: Layout) -> Layout:
    (table,) = layout.tables
    return layout_of([table._replace(rows=table.rows * table.dim, dim=1, padding_idx=None)])


def key_dtype(layout: Layout) -> torch.dtype:
    """The type of the keys in a trace, for any layout."""
    return index_dtype((_flattened(layout) if layout.cells else layout).num_keys)


def gradient_of(layout: Layout, trace: Trace, output_gradient: Tensor, winners: Tensor | None) -> Gradient:
    """The gradient of a lookup, for any layout."""
    if layout.cells:
        return Gradient(_flattened(layout), trace, output_gradient.reshape(-1, 1))
    return Gradient(layout, trace, output_gradient, winners)


def by_rows(layout: Layout, gradient: Gradient, dtype: torch.dtype) -> Gradient:
    """A gradient of cells as one of whole rows, for an optimizer whose state is per row.

    Each id then reaches the one column that it "won", as in max pooling.
    """
    (table,) = layout.tables
    keys, positions, _ = gradient.trace
    return Gradient(
        layout_of([table._replace(mode="max")]),
        Trace(keys // table.dim, positions // table.dim, gradient.full_scales(dtype)),
        gradient.output_gradient.reshape(-1, table.dim),
        positions.view(-1, table.dim),
        by_frequency=False,
    )
